//! `check --all`, and flags that are written down.

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use super::assert_says;

const FAILS: &str = include_str!("../../../examples/grpo-verl.sh");
const JOB: &str = include_str!("../../../examples/adam-state-fixed.toml");
const CONFIG: (&str, &str) = (".shardlock.toml", "flags = \"--gpu h100 --from verl@0.6\"\n");

fn fits() -> String {
    FAILS.replace("14B", "7B")
}

struct Repository(TempDir);

impl Repository {
    fn new(files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = folder.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap_or(Path::new(""))).unwrap();
            std::fs::write(path, text).unwrap();
        }
        Self(folder)
    }

    /// The exit status, and all that is printed.
    fn check(&self, arguments: &str) -> (i32, String) {
        let output = Command::new(env!("CARGO_BIN_EXE_shardlock"))
            .arg("check")
            .args(arguments.split_whitespace())
            .current_dir(&self.0)
            .envs([("HF_HUB_OFFLINE", "1"), ("PRIVATE", "not for a report")])
            .env("HF_HOME", self.0.path())
            .output()
            .unwrap();
        let printed = if output.stdout.is_empty() { output.stderr } else { output.stdout };
        (output.status.code().unwrap(), String::from_utf8(printed).unwrap())
    }

    /// The exit status, and each listed file with its outcome.
    fn outcomes(&self, arguments: &str) -> (i32, String) {
        let (status, text) = self.check(&format!("--all --json {arguments}"));
        let report: Value = serde_json::from_str(&text).unwrap();
        let outcome = |it: &Value| {
            let word = it["verdict"].as_str().or(it["error"]["kind"].as_str()).unwrap();
            format!("{} {word}", it["input"].as_str().unwrap())
        };
        let results = report["results"].as_array().unwrap_or_else(|| panic!("{text}"));
        (status, results.iter().map(outcome).collect::<Vec<_>>().join(", "))
    }
}

#[test]
fn each_outcome_is_told_apart_and_has_its_status() {
    let repository = Repository::new(&[
        CONFIG,
        ("a/fits.sh", &fits()),
        ("a/job.toml", JOB),
        ("b/fails.sh", FAILS),
        ("c/quote.sh", "python -m verl.trainer.main_ppo 'data.train_batch_size=8"),
        ("d/unset.sh", &fits().replace("=128", "=$BATCH")),
        ("e/other.sh", "python -m skyrl_train.entrypoints.main_base"),
        ("f/install.sh", "pip install verl\npython prepare.py"),
        ("f/odd.sh", "if then fi '"),
        ("f/pyproject.toml", "[project]\nname = \"verl\"\n"),
        ("f/ds.json", "{\"zero_optimization\": {\"stage\": 3}}"),
        ("f/README.md", "verl"),
    ]);
    let all = "a/fits.sh ok, a/job.toml ok, b/fails.sh fails, c/quote.sh broken, \
               d/unset.sh incomplete, e/other.sh not-modelled";
    assert_eq!(repository.outcomes(""), (1, all.into()));
    for (arguments, status) in [("a f", 0), ("a c", 2), ("a d", 2), ("a e", 0), ("a e --strict", 2)]
    {
        assert_eq!(repository.outcomes(arguments).0, status, "{arguments}");
    }
    assert_eq!(repository.outcomes("f/odd.sh"), (0, "f/odd.sh not-a-launch".into()));
    assert_eq!(repository.check("--all f").0, 2);
    assert_eq!(repository.check("--all a missing").0, 2);
    let summary = "10 files: 2 ok, 1 fails, 1 broken, 1 incomplete, 1 not-modelled, 4 not-a-launch";
    assert_says(&repository.check("--all").1, summary);

    for (file, kind) in [("c/quote.sh", "broken"), ("e/other.sh", "not-modelled")] {
        let (status, text) = repository.check(&format!("{file} --json"));
        assert_eq!(status, 2);
        assert_says(&text, &format!("\"kind\": \"{kind}\""));
    }
}

#[test]
fn the_command_line_is_over_a_comment_and_that_over_the_config() {
    let config = "flags = '--gpu h100 --from verl@0.6'\nexclude = ['old/']\n\
                  [[launches]]\npaths = ['big/*.sh']\nflags = '--gpu h200 --env GPUS=8'\n";
    let commented = |flags: &str| format!("# shardlock: {flags}\n{FAILS}");
    let repository = Repository::new(&[
        (".shardlock.toml", config),
        (".gitignore", "outputs\n"),
        ("big/a.sh", FAILS),
        ("big/b.sh", &commented("--gpu-memory 24GiB")),
        ("c.sh", &commented("-- actor_rollout_ref.actor.fsdp_config.optimizer_offload=true")),
        ("d.sh", &commented("--skip")),
        ("old/e.sh", FAILS),
        ("outputs/f.sh", FAILS),
    ]);
    assert_eq!(repository.outcomes("").1, "big/a.sh ok, big/b.sh fails, c.sh ok");
    assert_eq!(repository.outcomes("big old/e.sh --gpu b200").1, "big/a.sh ok, big/b.sh ok");
    let (status, text) = repository.check("big/b.sh");
    assert_eq!(status, 1);
    assert_says(&text, "assumed: big/b.sh:1 gives `--gpu-memory 24GiB`");
}

#[test]
fn a_slip_in_written_flags_is_named() {
    for (flags, said) in [
        ("--gpu h1000", "unknown GPU"),
        ("--gpuu h100", "--gpuu"),
        ("--gpu 'h100", "a quote is not closed"),
        ("--env PRIVATE", "only the command line"),
    ] {
        let repository = Repository::new(&[("run.sh", &format!("\n#shardlock: {flags}\n{FAILS}"))]);
        let (status, text) = repository.check("--all");
        assert_eq!(status, 2);
        assert_says(&text, "broken        run.sh: run.sh:2: ");
        assert_says(&text, said);
    }
    let repository = Repository::new(&[(".shardlock.toml", "gpu = 'h100'"), ("run.sh", FAILS)]);
    assert_says(&repository.check("--all").1, "unknown field `gpu`");
}

#[test]
fn a_config_is_checked_with_the_script_that_completes_it() {
    let repository = Repository::new(&[
        (
            "grpo.yaml",
            "model_name_or_path: Qwen/Qwen2.5-0.5B\nnum_generations: 16\nmax_completion_length: 64\n",
        ),
        ("run.sh", "trl grpo --config grpo.yaml --num_processes 2"),
    ]);
    assert_eq!(repository.outcomes("--gpu h100 --max-tokens 256").1, "run.sh ok");
    assert_says(&repository.check("--all --gpu h100 --verbose").1, "checked as a part of run.sh");
}

#[test]
fn annotations_mark_the_line_and_keep_names_as_text() {
    let repository = Repository::new(&[CONFIG, ("a,b%\n::c.sh", FAILS), ("fits.sh", &fits())]);
    let (_, text) = repository.check("--all --github");
    let commands: Vec<&str> =
        text.lines().filter(|line| line.trim_start().starts_with("::")).collect();
    assert_eq!(commands.len(), 1, "{text}");
    assert_says(commands[0], "::error file=a%2Cb%25%0A%3A%3Ac.sh,line=22,title=");
    assert_says(commands[0], "::a GPU is 7.0 GiB short");
}

#[test]
fn the_other_files_of_a_project_do_not_fail_its_run() {
    let repository = Repository::new(&[
        CONFIG,
        ("fits.sh", &fits()),
        ("eval.sh", "# after grpo\n[ -z \"$1\" ] && exit 1\npython eval.py --run grpo"),
        ("setup.sh", "wget -O conda.sh.run x\nbash conda.sh.run\npip install verl"),
        ("serve.toml", "[[models]]\ngpu_memory_utilization = 0.9\n"),
    ]);
    assert_eq!(repository.outcomes(""), (0, "fits.sh ok".into()));
    let usage = "[ -z \"$1\" ] && exit 1\npython src/train_grpo.py";
    assert_eq!(Repository::new(&[("a.sh", usage)]).outcomes("a.sh"), (2, "a.sh incomplete".into()));
}

#[test]
fn a_script_that_another_only_borrows_from_is_still_checked() {
    let script = |head: &str, batch: u32| {
        format!(
            "{head}\nif __name__ == '__main__':\n  import trl\n  trl.GRPOTrainer('Qwen/Qwen2.5-0.5B', \
             args=trl.GRPOConfig(per_device_train_batch_size={batch}, **COMMON))"
        )
    };
    let repository = Repository::new(&[
        ("a.py", &script("COMMON = dict(num_generations=4)", 3)),
        ("b.py", &script("from a import COMMON", 4)),
    ]);
    assert_eq!(repository.outcomes("--gpu h100 --max-tokens 512").1, "a.py fails, b.py ok");
}

#[test]
fn an_annotation_names_its_file_from_the_root_of_the_repository() {
    let repository =
        Repository::new(&[CONFIG, (".git/HEAD", ""), ("a/fails.sh", FAILS), ("b/x", "")]);
    assert_says(&repository.check("--all b/../a --github").1, "::error file=a/fails.sh,");
}

#[test]
fn the_settings_of_every_comment_count() {
    let offload = "actor_rollout_ref.actor.fsdp_config.optimizer_offload=true";
    let script = format!("# Shardlock: -- {offload}\n# shardlock: -- trainer.seed=1\n{FAILS}");
    assert_eq!(Repository::new(&[CONFIG, ("a.sh", &script)]).outcomes("").1, "a.sh ok");

    let code = "import trl\n# shardlock: --gpu h100 --max-tokens 512\ntrl.GRPOTrainer('Qwen/Qwen2.5-0.5B')";
    let cells = serde_json::json!({ "cells": [
        { "cell_type": "markdown", "source": ["# shardlock: a heading"] },
        { "cell_type": "code", "source": code },
    ]});
    assert_eq!(Repository::new(&[("a.ipynb", &cells.to_string())]).outcomes("").1, "a.ipynb ok");
}
