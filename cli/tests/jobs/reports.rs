//! The terminal's report and the page.

use std::fs;
use std::process::Command;

use crate::{Job, PROGRAM, assert_says, example, tiny};

#[test]
fn colour_is_only_for_those_who_ask() {
    let job = Job::new(example("adam-state"));
    let is_coloured = |variables: &[&str]| {
        let mut program = Command::new(PROGRAM);
        program.env_remove("NO_COLOR").env_remove("CLICOLOR_FORCE");
        program.envs(variables.iter().map(|name| (name, "1")));
        job.run_as(program, "check").stdout.contains(&0x1b)
    };
    assert!(!is_coloured(&[]));
    assert!(is_coloured(&["CLICOLOR_FORCE"]));
    assert!(!is_coloured(&["CLICOLOR_FORCE", "NO_COLOR"]));
}

#[test]
fn the_page_holds_the_whole_report_and_loads_nothing() {
    let job = Job::new(example("adam-state"));
    job.run("check --html page.html");
    let page = fs::read_to_string(job.path("page.html")).unwrap();
    assert_says(&page, &["<svg", "gpu-over-budget", "actor.optimizer", "wake rollout.kv"]);
    for outside in ["<script", "<link", " src=", "url(http", "@import"] {
        assert!(!page.contains(outside), "{outside}");
    }
}

#[test]
fn names_stay_text_on_the_page() {
    let markup = r#"<img src=x onerror='alert(1)'>"#;
    let job = tiny::job(&format!(
        r#"cluster = {{ gpus = 2, gpu_memory = "64MiB" }}
        pools."{markup}".gpus = 1
        models.actor = {{ source = "tiny", pool = "{markup}" }}
        schedule.step = ["backward actor"]  # {markup}"#
    ));
    assert_eq!(job.run("check --html page.html").status.code(), Some(1));
    job.run("plan --html plan.html");
    let pages = ["page.html", "plan.html"].map(|name| fs::read_to_string(job.path(name)).unwrap());
    assert!(pages.concat().contains("&lt;img") && !pages.concat().contains("<img"));
}

#[test]
fn no_control_character_reaches_the_page_or_the_terminal() {
    let job = tiny::job(
        r#"cluster = { gpus = 2, gpu_memory = "64MiB" }
        pools."p\u001b]0;x\u0007\u009b".gpus = 1
        models.actor.source = "tiny"
        schedule.step = ["backward actor"]"#,
    );
    let name = "a\u{1b}]0;x\u{7}\r.toml";
    fs::rename(job.path("job.toml"), job.path(name)).unwrap();
    let mut program = Command::new(PROGRAM);
    program.args(["check", name, "--html", "page.html"]);
    program.env_remove("NO_COLOR").env("CLICOLOR_FORCE", "1");
    let text = String::from_utf8(job.confine(&mut program).output().unwrap().stdout).unwrap();
    assert!(text.contains("]0;x") && !text.contains("\u{1b}]"), "{text:?}");
    let page = fs::read_to_string(job.path("page.html")).unwrap();
    assert_says(&page, &["a\u{fffd}]0;x", "pool p\u{fffd}]0;x"]);
    assert_eq!(page.chars().find(|&c| c.is_control() && c != '\n'), None);
}

#[test]
fn a_page_replaces_only_a_page() {
    let job = Job::new(example("adam-state"));
    fs::copy(job.path("job.toml"), job.path("run.sbatch")).unwrap();
    for name in ["job.toml", "run.sbatch"] {
        assert_says(&job.refusal(&format!("check --html {name}")), &["report.html"]);
        assert_eq!(fs::read_to_string(job.path(name)).unwrap(), example("adam-state"));
    }
    for (command, verdict) in [("check", "shardlock: fails"), ("plan", "shardlock: ok")] {
        job.run(&format!("{command} --html page"));
        assert_says(&fs::read_to_string(job.path("page")).unwrap(), &[verdict]);
    }
}
