//! What a report leads with: the worst overflow, the margin, or the fact that would settle a risk.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::{Job, PROGRAM, assert_says, bytes, example};

const GIB: u64 = 1 << 30;

/// `small` and `large` hold memory of their own, with nothing else on the GPU.
const TWO_PHASES: &str = r#"cluster = { gpus = 1, gpu_memory = "10GiB", floor = "0B" }
models.actor.source = "Qwen/Qwen2.5-0.5B"
phases.small.memory = "11GiB"
phases.fitting.memory = "1GiB"
phases.large.memory = "50GiB"
schedule.step = ["run small", "run fitting", "run large"]"#;

const TRAINER: &str = r#"cluster = { gpus = 8, gpu_memory = "80GiB", floor = "1GiB" }
models.actor.source = "Qwen/Qwen2.5-7B"
schedule.init = ["load actor", "shard actor", "build-optimizer actor"]
schedule.step = ["backward actor", "step actor"]"#;

fn page(job: &Job, arguments: &str) -> String {
    job.run(&format!("{arguments} --html page.html"));
    fs::read_to_string(job.path("page.html")).unwrap()
}

fn held(holders: &Value) -> u64 {
    holders.as_array().unwrap().iter().map(|holder| bytes(holder, "bytes")).sum()
}

#[test]
fn the_worst_overflow_leads_and_the_earliest_keeps_its_place_in_the_json() {
    let job = Job::new(TWO_PHASES);
    let report = job.json("check");
    let (first, worst) = (&report["findings"][0], &report["worst_overflow"]);
    assert_eq!((&first["transition"], bytes(first, "short_bytes")), (&"run small".into(), GIB));
    assert_eq!(
        (&worst["transition"], bytes(worst, "short_bytes")),
        (&"run large".into(), 40 * GIB)
    );
    assert_eq!(worst["earlier"]["transition"], "run small");
    assert_eq!(held(&worst["holders"]), 50 * GIB);

    let headline = report["headline"].as_str().unwrap();
    assert_says(headline, &["40.0 GiB short", "large"]);
    let text = job.text("check");
    assert_eq!(text.lines().next().unwrap(), format!("fails: {headline}"));
    assert_says(&text, &["`run large` is refused", "would stop earlier, at `run small`"]);
    assert_says(&page(&job, "check"), &[headline]);
}

#[test]
fn a_far_larger_overflow_at_the_high_end_is_in_the_headline_too() {
    let job = Job::new(example("adam-state"));
    let headline =
        |tokens| job.json(&format!("check batch.tokens={tokens}"))["headline"].to_string();
    assert_says(&headline("[512,131072]"), &["short in rollout", "high end, actor update is"]);
    assert!(!headline("[512,1024]").contains("high end"));
}

#[test]
fn a_worst_overflow_in_a_rare_block_is_in_the_step_that_it_is_due() {
    let rare = TWO_PHASES.replace(r#""run large""#, r#"{ every = 500, do = ["run large"] }"#);
    let worst = &Job::new(rare).json("check")["worst_overflow"];
    assert_eq!((&worst["transition"], &worst["step"]), (&"run large".into(), &500.into()));
}

#[test]
fn of_a_gpu_and_a_host_the_more_overfull_leads() {
    let job = Job::new(example("adam-state"));
    for (host, rule) in [("1GiB", "host-over-budget"), ("56GiB", "gpu-over-budget")] {
        let report = job.json(&format!("check --host-memory {host}"));
        assert_eq!(report["findings"].as_array().unwrap().len(), 2, "{host}");
        assert_eq!(report["worst_overflow"]["rule"], rule, "{host}");
    }
}

#[test]
fn the_margin_is_what_can_be_taken_away() {
    let job = Job::new(TRAINER);
    let report = job.json("check --host-memory 1TiB");
    for (field, flag, size) in [
        ("margin_bytes", "--gpu-memory", 80 * GIB),
        ("host_margin_bytes", "--host-memory", 1024 * GIB),
    ] {
        let least = size - bytes(&report, field);
        assert_eq!(job.json(&format!("check {flag} {least}B"))[field], 0);
        assert_eq!(job.json(&format!("check {flag} {}B", least - 1))[field], Value::Null);
    }
    assert_says(job.text("check").lines().next().unwrap(), &["ok: ", "to spare"]);
}

#[test]
fn every_byte_of_the_high_end_has_a_holder() {
    let report = Job::new(example("adam-state")).json("check batch.tokens=[512,8192]");
    let phases = report["phases"].as_array().unwrap();
    for phase in phases {
        assert_eq!(held(&phase["high_holders"]), bytes(phase, "gpu_peak_high_bytes"), "{phase:#}");
    }
    let finding = &report["findings"][0];
    assert!(held(&finding["high_holders"]) > held(&finding["holders"]), "{finding:#}");
}

/// Each job has a wide range in one key and narrow ones in the others, on a GPU between its ends.
#[test]
fn a_risk_names_the_fact_that_settles_it() {
    let job = Job::new(TRAINER);
    let keys = [
        ("lengths", "batch.tokens", ["1024", "1032", "16384"]),
        ("floors", "cluster.floor", [r#""1GiB""#, r#""1030MiB""#, r#""20GiB""#]),
        ("term", "models.actor.extra_backward", [r#""9GiB""#, r#""9220MiB""#, r#""30GiB""#]),
    ];
    for (fact, wide, [least, _, most]) in keys {
        let ranges = keys.map(|(_, key, [low, near, far])| {
            format!("{key}=[{low},{}]", if key == wide { far } else { near })
        });
        let ranges = ranges.join(" ");
        let ends = job.json(&format!("check {ranges}"));
        let (low, high) = (bytes(&ends, "gpu_peak_bytes"), bytes(&ends, "gpu_peak_high_bytes"));
        for quarters in 1..4 {
            let check =
                format!("check --gpu-memory {}B {ranges}", low + (high - low) / 4 * quarters);
            let open = &job.json(&check)["settled_by"];
            assert_eq!((&open["fact"], &open["suffices"]), (&fact.into(), &true.into()), "{check}");
            let supply = open["supply"].as_str().unwrap();
            assert_says(supply, &[wide.rsplit('.').next().unwrap()]);
            assert_says(&job.text(&check), &["what would settle it", supply]);
            assert_eq!(job.json(&format!("{check} {wide}={least}"))["verdict"], "ok");
            assert_eq!(job.json(&format!("{check} {wide}={most}"))["verdict"], "fails");
        }
    }
}

#[test]
fn a_risk_that_no_one_fact_settles_says_so() {
    let job = Job::new(TWO_PHASES.replace("50GiB", "1GiB").replace("11GiB", "1GiB"));
    assert_eq!(job.json("check")["settled_by"], Value::Null);

    // Three doubts of 10 GiB each, and a GPU halfway up them.
    let job = Job::new(TRAINER);
    let tokens = "batch.tokens=[4096,12288]";
    let ends = job.json(&format!("check {tokens}"));
    let (low, high) = (bytes(&ends, "gpu_peak_bytes"), bytes(&ends, "gpu_peak_high_bytes"));
    let each = high - low;
    let others = format!(
        r#"cluster.floor=["1GiB","{}B"] models.actor.extra_backward=["0B","{each}B"]"#,
        GIB + each
    );
    let check = format!("check {tokens} {others} --gpu-memory {}B", low + each * 3 / 2);
    assert_eq!(job.json(&check)["settled_by"]["suffices"], false);
    assert_says(&job.text(&check), &["what would do most to settle it"]);
}

#[test]
fn the_page_names_the_job_and_marks_only_rows_that_do_not_fit() {
    let page = page(&Job::new(TWO_PHASES), "check");
    assert_says(&page, &["job.toml", "Qwen/Qwen2.5-0.5B (actor)"]);
    for (transition, is_marked) in
        [("run small", true), ("run fitting", false), ("run large", true)]
    {
        let code = format!("<code>{transition}</code>");
        let row = page.lines().find(|line| line.starts_with("<tr") && line.contains(&code));
        assert_eq!(row.unwrap().contains("class="), is_marked, "{row:?}");
    }
}

#[test]
fn no_two_series_of_a_chart_are_painted_alike() {
    let job = Job::new(example("adam-state"));
    fs::write(job.path("run.sh"), include_str!("../../../examples/grpo-verl.sh")).unwrap();
    let mut program = Command::new(PROGRAM);
    program.args("check run.sh --gpu h100 --from verl@main --html page.html".split(' '));
    job.confine(&mut program).output().unwrap();
    let page = fs::read_to_string(job.path("page.html")).unwrap();
    let (_, legend) = page.split_once(r#"<ul class="legend">"#).unwrap();
    let entries = legend.split("</ul>").next().unwrap().split("<li>").skip(1);
    let swatches: Vec<_> = entries.map(|entry| entry.split("</svg>").next().unwrap()).collect();
    assert!(swatches.len() > 12, "{swatches:?}");
    assert_eq!(BTreeSet::from_iter(&swatches).len(), swatches.len(), "{swatches:?}");
}

#[test]
fn traffic_past_counting_is_not_shown_as_exact() {
    let moves = r#"{ repeat = 4000000000, do = ["offload actor.weights", "onload actor.weights host=drop"] }"#;
    let job = Job::new(TRAINER.replace(r#""step actor""#, &format!(r#""step actor", {moves}"#)));
    assert_eq!(job.json("check")["moved_is_lower_bound"], true);
    let text = job.text("check");
    assert_says(&text, &["host link: more than 16384.0 PiB per step and rank\n", "> 16384.0 PiB"]);
    assert_says(&page(&job, "check"), &["more than 16384.0 PiB"]);
    assert_eq!(Job::new(TRAINER).json("check")["moved_is_lower_bound"], false);
}

#[test]
fn no_name_turns_the_text_around() {
    let name = "la\u{202e}r\u{2066}ge";
    let text = TWO_PHASES.replace("phases.large", &format!("phases.\"{name}\""));
    let job = Job::new(text.replace("run large", &format!("run {name}")));
    let json = String::from_utf8(job.run("check --json").stdout).unwrap();
    let refusal = job.refusal(&format!("check cluster.{name}=1"));
    for output in [job.text("check"), job.text("plan"), json, refusal, page(&job, "check")] {
        assert!(output.contains("la") && !output.contains(['\u{202e}', '\u{2066}']), "{output}");
    }
    assert_eq!(job.json("check")["worst_overflow"]["transition"], format!("run {name}"));
}

#[test]
fn completions_offer_gpus_and_releases_that_are_accepted() {
    for shell in ["bash", "zsh", "fish"] {
        let output = Command::new(PROGRAM).args(["completions", shell]).output().unwrap();
        assert_says(&String::from_utf8(output.stdout).unwrap(), &["h100", "verl@0.6", "ms-swift"]);
    }
    for name in shardlock_launch::selections() {
        assert!(name.parse::<shardlock_launch::Selection>().is_ok(), "{name}");
    }
}
