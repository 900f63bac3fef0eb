//! The edits that are offered for mistakes around checkpoints and adapters.

#![cfg(test)]

use std::path::Path;

use shardlock_check::report::CheckedJob;
use shardlock_job::Job;
use shardlock_job::file::Document;

const BUILT: &str = "'load actor', 'shard actor', 'build-optimizer actor'";
const UPDATE: &str = "'backward actor', 'step actor'";

/// The first finding's rule, and its first help on one line.
fn advice(keys: &str, init: &str, step: &str) -> String {
    let text = format!(
        "cluster = {{ gpus = 2, gpu_memory = '80GiB' }}
        models.actor.source = 'Qwen/Qwen2.5-0.5B'
        schedule.init = [{init}]
        schedule.step = [{step}]
        {keys}"
    );
    let document = Document::new(Path::new("job.toml"), &text);
    let report =
        CheckedJob::new(Job::read(&document).unwrap(), Some(&document)).unwrap().to_report();
    let first = &report.findings[0];
    format!("{}: {}", first.rule, first.help[0].replace("\n  ", " "))
}

#[test]
fn gradients_from_before_a_resume_are_discarded() {
    assert_eq!(
        advice("", &format!("{BUILT}, 'backward actor', 'resume actor'"), UPDATE),
        "step-order: it passes if you add `discard actor.grads` at the end of `init`"
    );
}

#[test]
fn a_resume_that_had_no_optimizer_is_made_again() {
    let init = "'load actor', 'shard actor', 'resume actor', 'build-optimizer actor'";
    assert_eq!(
        advice("", init, UPDATE),
        "lost-update: it passes if you add `resume actor` at the end of `init`"
    );
}

#[test]
fn a_staged_save_is_waited_for() {
    let init = format!("{BUILT}, {UPDATE}, 'save actor staged', 'discard actor.optimizer'");
    let advice = advice("", &init, "");
    assert!(advice.starts_with("save-in-flight: it passes if you insert `wait "), "{advice}");
}

#[test]
fn a_merged_adapter_is_taken_out_before_training() {
    assert_eq!(
        advice("models.actor.lora_rank = 8", BUILT, &format!("'merge actor', {UPDATE}")),
        "wrong-adapter: it passes if you insert `unmerge actor` before `backward actor` (line 4)"
    );
}
