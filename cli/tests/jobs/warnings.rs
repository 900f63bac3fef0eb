//! Jobs that break no rule, and never train or never generate.

use std::fs;

use crate::{Job, assert_says, example};

fn job(step: &str) -> Job {
    Job::new(format!(
        r#"cluster = {{ gpus = 8, gpu_memory = "80GiB" }}
        models.actor.source = "Qwen/Qwen2.5-0.5B"
        models.rollout = {{}}
        phases.evolve.writes = ["actor.weights"]
        schedule.init = ["load actor", "shard actor", "build-optimizer actor", "start rollout"]
        schedule.step = [{step}]"#
    ))
}

#[test]
fn a_warning_is_in_every_form_of_the_report_and_changes_no_verdict() {
    let never_steps = "`actor` is never updated";
    let never_generates = "`rollout` never generates";
    for (step, warning) in [
        ("'generate rollout', 'backward actor'", never_steps),
        ("'generate rollout', 'forward actor', { repeat = 0, do = ['step actor'] }", never_steps),
        (
            "'sync actor rollout', 'validate rollout', 'backward actor', 'step actor'",
            never_generates,
        ),
    ] {
        let job = job(step);
        for command in ["check", "plan"] {
            let report = job.json(&format!("{command} --strict --html page.html"));
            assert_eq!(report["verdict"], "ok", "{step}");
            assert_eq!(report["warnings"].as_array().unwrap().len(), 1, "{step}");
            assert_says(report["warnings"][0].as_str().unwrap(), &[warning]);
            assert_says(&job.text(command), &[&format!("warning: {warning}")]);
            let page = fs::read_to_string(job.path("page.html")).unwrap();
            assert_says(&page.replace("<code>", "`").replace("</code>", "`"), &[warning]);
        }
    }
}

#[test]
fn a_job_that_trains_in_any_way_gets_no_warning() {
    for job in [
        Job::new(example("adam-state-fixed")),
        job("'sync actor rollout', 'generate rollout', 'run evolve'"),
        job(
            "'sync actor rollout', 'generate rollout', 'backward actor', { every = 4, do = ['step actor'] }",
        ),
    ] {
        let report = job.json("check");
        assert_eq!(report["warnings"], serde_json::json!([]), "{report:#}");
    }
}
