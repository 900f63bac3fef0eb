//! `check` and `plan` of jobs whose engine is SGLang.

use crate::{Job, example};

#[test]
fn the_example_passes_and_a_redundant_move_is_fatal() {
    let text = example("qwen3-sglang");
    assert_eq!(Job::new(&text).outcome("check"), "ok");
    let twice = text.replace("\"wake rollout.kv\",", "\"wake rollout\",");
    assert_eq!(Job::new(twice).outcome("check"), "fails: redundant-move at `wake rollout` in 1");
}

#[test]
fn a_plan_is_checked_with_the_pool_that_its_own_order_gives() {
    let text = example("qwen3-sglang");
    let (tables, _) = text.split_once("[schedule]").unwrap();
    let planned = Job::new(tables).text("plan");
    let (schedule, report) = planned.split_once("\n\nhost link").unwrap();
    let checked = Job::new(format!("{tables}{schedule}")).text("check");
    let peaks = |text: &str| -> Vec<String> {
        text.lines().filter(|line| line.contains('│')).map(str::to_owned).collect()
    };
    assert!(!peaks(report).is_empty());
    assert_eq!(peaks(report), peaks(&checked));
    assert!(checked.starts_with("ok"), "{checked}");
}
