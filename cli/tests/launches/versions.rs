//! The versions that a launch gives away, by what it names and by its keys.

use std::fs;

use crate::{Launch, assert_says, words};

const COMMAND: &str = "python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.actor.use_dynamic_bsz=True";

/// The versions that were tried, and the assumptions, for `setup` before the command.
fn tried(setup: &str, files: &[(&str, &str)], more: &str) -> (String, String) {
    let launch = Launch::new(&[("run.sh", &format!("{setup}\n{COMMAND}"))], "--gpu h100");
    for (name, text) in files {
        let path = launch.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let report = launch.json("check", more);
    let versions = report["versions"].as_array().unwrap_or_else(|| panic!("{report}")).iter();
    let mut versions: Vec<_> = versions.map(|it| it["version"].as_str().unwrap()).collect();
    versions.sort_unstable();
    (versions.join(", "), words(&report["assumptions"]))
}

#[test]
fn each_source_names_the_versions_and_the_report_names_the_source() {
    let installed = [
        ("env/bin/activate", ""),
        ("env/lib/python3.12/site-packages/verl-0.6.1.dist-info/METADATA", ""),
        ("env/lib/python3.12/site-packages/vllm-0.10.2.dist-info/METADATA", ""),
    ];
    let lock = "name = \"verl\"\nversion = \"0.6.1\"\n\nname = \"vllm\"\nversion = \"0.10.2\"\n";
    let checkout =
        [("fork/verl/version/version", "0.6.1\n"), ("fork/requirements.txt", "vllm==0.10.2")];
    for (setup, files, source) in [
        ("pip install 'verl[vllm]==0.6.1' vllm==0.10.2", &[][..], "the installation at run.sh:1"),
        ("", &[("requirements.txt", "verl==0.6.1\nvllm==0.10.2\n")], "requirements.txt:1"),
        ("", &[("setup.py", "a = ['verl==0.6.1', \"vllm==0.10.2\"]\nb['verl']")], "setup.py:1"),
        ("", &[("uv.lock", lock)], "uv.lock:2"),
        ("source env/bin/activate", &installed, "the environment env"),
        ("cd fork", &checkout, "the checkout's fork/verl/version/version"),
        ("docker pull team/app:verl0.6.1-vllm0.10.2", &[], "the image's tag at run.sh:1"),
    ] {
        let (versions, assumptions) = tried(setup, files, "");
        assert_eq!(versions, "verl 0.6 with vLLM 0.10.2", "{source}");
        assert_says(&assumptions, &format!("verl is 0.6.1, by {source}"));
    }
}

#[test]
fn a_clue_that_may_be_out_of_date_leaves_the_version_open() {
    let all = tried("", &[], "").0;
    let pinned = [("requirements.txt", "verl==0.5.0\n")];
    let installed =
        [("env/bin/activate", ""), ("env/lib/python3/site-packages/verl-0.5.0.dist-info/M", "")];
    let built = [installed[0], ("env/lib/python3/site-packages/vllm-0.1.dev1+g1.dist-info/M", "")];
    for (setup, files) in [
        ("git clone -b v0.5.0 host/verl\ngit -C verl checkout main", &[][..]),
        ("pip install verl==0.5.0\npip install -U verl", &[]),
        ("pip install verl==0.5.0\npip uninstall -y verl", &[]),
        ("python -c 'import verl' || pip install verl==0.5.0", &[]),
        ("pip install git+ssh://git@host/team/verl.git@main", &pinned),
        ("pip install -e /elsewhere/verl", &pinned),
        ("source env/bin/activate\ndeactivate", &installed),
        ("source env/bin/activate", &built),
        ("", &[("pyproject.toml", "dependencies = [] # was \"verl==0.5.0\"")]),
        ("", &[("pyproject.toml", "dependencies = [\"verl\"]\nold = [\"verl==0.5.0\"]")]),
    ] {
        assert_eq!(tried(setup, files, "").0, all, "{setup} {files:?}");
    }
    let chained = tried("pip install -U pip && pip install verl==0.5.0", &[], "").0;
    assert_eq!(chained, tried("", &pinned, "").0);

    let in_checkout = [installed[0], installed[1], ("verl/version/version", "0.8.0\n")];
    let (versions, _) = tried("source env/bin/activate", &in_checkout, "");
    assert!(versions.contains("verl 0.5") && versions.contains("verl 0.8"), "{versions}");
}

#[test]
fn keys_bound_the_version_from_both_sides() {
    let keys = "trainer.use_legacy_worker_impl=auto reward.reward_manager.name=naive";
    let (versions, assumptions) = tried("", &[], keys);
    assert_eq!(versions, "verl 0.7 with vLLM 0.11.0");
    assert_says(&assumptions, "by the key `reward.reward_manager.name`");
    // Hydra takes any key that is added with a plus.
    assert_eq!(tried("", &[], "+trainer.esi_redundant_time=0").0, tried("", &[], "").0);
}

#[test]
fn a_flag_or_a_key_wins_over_a_stale_file() {
    let stale = [("requirements.txt", "verl==0.5.0\nvllm==0.8.5\n")];
    assert_eq!(tried("", &stale, "--from verl@0.8 --vllm 0.12").0, "verl 0.8 with vLLM 0.12.0");
    let (versions, assumptions) = tried("", &stale, "trainer.use_v1=false");
    assert!(!versions.contains("verl 0.5"), "{versions}");
    assert_says(&assumptions, "verl is not taken to be 0.5.0, in spite of requirements.txt:1");
}

#[test]
fn a_mistyped_version_and_a_framework_for_a_job_file_are_refused() {
    let script = include_str!("../../../examples/grpo-verl.sh");
    let launch = Launch::new(&[("run.sh", script)], "--gpu h100");
    for flag in
        ["--from verl@77x", "--from verl@0.7-oops", "--vllm 0,9", "--vllm 0..9", "--vllm 0.1o.x"]
    {
        assert_says(&launch.outcome(flag), "is not a version");
    }
    for flag in ["--from verl@0.6.x", "--from verl@v0.8.0.dev0", "--vllm 0.10.1RC1+gptoss"] {
        assert_says(&launch.outcome(flag), "gpu-over-budget");
    }
    let job = Launch::new(&[("job.toml", include_str!("../../../examples/adam-state.toml"))], "");
    assert_says(&job.outcome("--from verl"), "are for a launch");
}
