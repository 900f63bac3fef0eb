//! The edits that are offered for mistakes around checkpoints, adapters, pauses and generations.

#![cfg(test)]

use std::path::Path;

use shardlock_check::report::CheckedJob;
use shardlock_check::{PlanError, Verdict, plan};
use shardlock_core::{Op, Transition};
use shardlock_job::Job;
use shardlock_job::file::Document;

const BUILT: &str = "'load actor', 'shard actor', 'build-optimizer actor'";
const UPDATE: &str = "'backward actor', 'step actor'";

fn document(keys: &str, init: &str, step: &str) -> Document {
    let text = format!(
        "cluster.gpus = 2
        cluster.gpu_memory = '80GiB'
        models.actor.source = 'Qwen/Qwen2.5-0.5B'
        schedule.init = [{init}]
        schedule.step = [{step}]
        {keys}"
    );
    Document::new(Path::new("job.toml"), &text)
}

/// The first finding's rule, and its first help on one line.
fn advice(keys: &str, init: &str, step: &str) -> String {
    let document = document(keys, init, step);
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
        "wrong-adapter: it passes if you insert `unmerge actor` before `backward actor` (line 5)"
    );
}

const SWAPPED: &str = "models.actor.backups = 1\nmodels.ref.swaps_into = 'actor'";
const SGLANG: &str = "cluster.allocator = 'torch'\nmodels.rollout.engine = 'sglang'";
const ONE_OFF: &str = "models.rollout.max_lag = 1";

#[test]
fn a_pause_gets_its_backup_and_a_swap_its_offload() {
    let init = format!("{BUILT}, 'load ref by=shard'");
    for (step, expected) in [
        (
            format!("{UPDATE}, 'pause actor', 'unpause actor'"),
            "stale-backup: it passes if you insert `backup actor` before `pause actor`",
        ),
        (
            format!("'backup actor', 'pause actor', {UPDATE}"),
            "paused-trainer: it passes if you insert `unpause actor` before `backward actor`",
        ),
        (
            format!("'onload ref', 'forward ref', 'offload ref', 'onload actor', {UPDATE}"),
            "mode-conflict: it passes if you insert `offload actor` before `onload ref`",
        ),
    ] {
        let advice = advice(SWAPPED, &init, &step);
        assert!(advice.starts_with(expected), "{advice}");
    }
}

#[test]
fn a_generation_in_flight_is_waited_for_and_not_aborted() {
    let init = format!("{BUILT}, 'start rollout', 'generate rollout'");
    let step = format!("'generate rollout async', {UPDATE}, 'sync actor rollout'");
    let advice = advice(ONE_OFF, &init, &step);
    let expected = "generation-in-flight: it passes if you insert `wait rollout` before `sync";
    assert!(advice.starts_with(expected), "{advice}");
}

#[test]
fn sglang_is_told_only_of_the_part_that_has_yet_to_move() {
    let step = "'sleep rollout.kv', 'sleep rollout', 'wake rollout', 'generate rollout'";
    let advice = advice(SGLANG, "'start rollout'", step);
    assert!(advice.starts_with("redundant-move: it passes if you"), "{advice}");
    assert!(advice.contains("`sleep rollout.weights`"), "{advice}");
}

#[test]
fn a_plan_keeps_a_generation_in_the_background_and_mends_its_moves() {
    let init = format!("{BUILT}, 'start rollout', 'generate rollout'");
    let with_step = |step: String| Job::read(&document(ONE_OFF, &init, &step)).unwrap();
    let forgetful = with_step(format!("'generate rollout async', {UPDATE}, 'sync actor rollout'"));
    let sound = with_step(format!(
        "'generate rollout async', {UPDATE}, 'wait rollout', 'sync actor rollout'"
    ));
    for job in [&forgetful, &sound] {
        let planned = plan(job).unwrap();
        assert_eq!(
            (planned.report.verdict, Some(planned.schedule)),
            (Verdict::Ok, sound.schedule.clone())
        );
    }

    let swapped = Job::read(&document(SWAPPED, BUILT, UPDATE)).unwrap();
    let unscheduled = swapped.with(|file| file.schedule = Default::default()).unwrap();
    assert_eq!(plan(&unscheduled).err(), Some(PlanError::NeedsSchedule("`swaps_into`")));
}

#[test]
fn a_plan_puts_half_of_sglang_to_sleep_by_name() {
    // The engine's weights are synced ahead of an update that has no room for them.
    let text = format!(
        "cluster.gpus = 1
        models.actor.source = 'Qwen/Qwen2.5-1.5B'
        {SGLANG}
        {ONE_OFF}
        schedule.work = ['generate rollout', 'forward actor', 'sync actor rollout', {UPDATE}]"
    );
    let mut releases = 0;
    for gib in (28..44).step_by(2) {
        let mut document = Document::new(Path::new("job.toml"), &text);
        document.set(format!("cluster.gpu_memory={gib}GiB"));
        let planned = plan(&Job::read(&document).unwrap()).unwrap();
        let mut rules = planned.report.findings.iter().map(|it| it.violation.rule.name());
        assert!(rules.all(|rule| rule == "gpu-over-budget"), "{gib} GiB");
        let is_release = |op: &&Op| matches!(op, Op::Do(Transition::Release { .. }));
        releases += planned.schedule.step.iter().filter(is_release).count();
    }
    assert!(releases > 0);
}
