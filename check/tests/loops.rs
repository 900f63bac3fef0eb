//! The count of a `repeat` costs nothing, and its traffic is still exact.
//!
//! Written out, the long loops here would be far past the limit on transitions, so a verdict on
//! them shows that they were not.

#![cfg(test)]

use std::path::Path;

use shardlock_check::{Report, Verdict, Warning, check, eager, plan, timeline};
use shardlock_core::{Block, Op, Rule, Transition};
use shardlock_job::file::Document;
use shardlock_job::{End, Job};

const INIT: &str =
    "schedule.init = ['load actor', 'shard actor', 'build-optimizer actor', 'start rollout']";
const UPDATE: &str = "'onload actor', 'backward actor', 'onload actor.optimizer', 'step actor', \
    'offload actor', 'offload actor.optimizer'";

fn job(keys: &str) -> Job {
    let text = format!(
        "cluster = {{ gpus = 8, gpu_memory = '80GiB' }}
        models.actor.source = 'Qwen/Qwen2.5-0.5B'
        models.rollout.serves = 'actor'
        {keys}"
    );
    Job::read(&Document::new(Path::new("job.toml"), &text)).unwrap()
}

fn training(updates: &str) -> Job {
    job(&format!(
        "{INIT}
        schedule.step = ['onload actor', 'sync actor rollout', 'generate rollout', {updates}]"
    ))
}

fn checked(job: &Job) -> Report {
    check(job, job.schedule.as_ref().unwrap()).unwrap()
}

fn moved(updates: &str) -> u64 {
    let report = checked(&training(updates));
    assert_eq!(report.verdict, Verdict::Ok);
    report.traffic_per_step().total().0
}

fn repeat(times: u64, body: &str) -> String {
    format!("{{ repeat = {times}, do = [{body}] }}")
}

#[test]
fn a_loop_has_the_figures_of_its_rounds_written_out() {
    let scope = "'onload actor', { offloaded = ['actor'], do = ['trim'] }";
    for body in [UPDATE, scope] {
        for (outer, inner) in [(1, 1), (2, 1), (1, 3), (4, 5), (7, 2)] {
            let folded = checked(&training(&repeat(outer, &repeat(inner, body))));
            let written = checked(&training(&vec![body; (outer * inner) as usize].join(",")));
            assert_eq!(folded.verdict, Verdict::Ok);
            assert_eq!(folded.traffic_per_step(), written.traffic_per_step());
            assert_eq!(folded.gpu_peak(End::High), written.gpu_peak(End::High));
            assert_eq!(folded.host_peak(End::High), written.host_peak(End::High));
        }
    }
}

#[test]
fn traffic_is_exact_for_any_count() {
    let two_rounds = moved(&[UPDATE; 2].join(","));
    let one_round = moved(&[UPDATE; 3].join(",")) - two_rounds;
    assert!(one_round > 0);
    let nested = (0..8).fold(UPDATE.to_owned(), |body, _| repeat(10, &body));
    for updates in [repeat(100_000_000, UPDATE), nested] {
        assert_eq!(moved(&updates), two_rounds + 99_999_998 * one_round);
    }
}

#[test]
fn traffic_that_cannot_be_counted_is_pointed_out() {
    let report = checked(&training(&repeat(4_000_000_000, &repeat(4_000_000_000, UPDATE))));
    assert_eq!(report.warnings, [Warning::TrafficOverflows]);
}

#[test]
fn a_maybe_block_in_a_long_loop_is_checked_both_ways() {
    let sound = format!("{UPDATE}, {{ maybe = ['onload actor'] }}");
    assert_eq!(checked(&training(&repeat(4_000_000_000, &sound))).verdict, Verdict::Ok);
    let unsound = "'backward actor', 'step actor', { maybe = ['offload actor'] }";
    let report = checked(&training(&repeat(4_000_000_000, unsound)));
    assert_eq!(report.findings[0].violation.rule, Rule::NotResident);
    assert_eq!(report.findings[0].mark.step, 1);
}

#[test]
fn a_breach_in_a_late_round_is_not_skipped() {
    let verdict = |rounds| {
        let body = repeat(rounds, "'generate rollout', 'backward actor', 'step actor'");
        let keys = format!("{INIT}\nschedule.step = ['sync actor rollout', {body}]");
        checked(&job(&format!("models.rollout.max_lag = 200\n{keys}"))).verdict
    };
    let verdicts = [201, 202, 4_000_000_000].map(verdict);
    assert_eq!(verdicts, [Verdict::Ok, Verdict::Fails, Verdict::Fails]);
}

#[test]
fn the_timeline_counts_every_round_and_reaches_the_next_step() {
    let job = training(&repeat(40_000, UPDATE));
    let moments = timeline(&job, End::Low, job.schedule.as_ref().unwrap(), 2).unwrap();
    let steps = moments.iter().filter(|it| matches!(it.mark.transition, Transition::Step(_)));
    assert_eq!(steps.map(|moment| moment.times).sum::<u64>(), 80_000);
}

#[test]
fn a_plan_keeps_every_round_of_its_work() {
    let updates = repeat(1_000_000, &repeat(1_000_000, "'backward actor', 'step actor'"));
    let saves = repeat(1_000_000, &repeat(1_000_000, "'save actor'"));
    for work in [updates, format!("'backward actor', 'step actor', {saves}")] {
        let job =
            job(&format!("schedule.work = ['sync actor rollout', 'generate rollout', {work}]"));
        for plan in [plan(&job).unwrap(), eager(&job).unwrap()] {
            assert_eq!(plan.report.verdict, Verdict::Ok);
            let is_loop = |op: &&Op| **op == Op::Begin(Block::Repeat(1_000_000));
            assert_eq!(plan.schedule.step.iter().filter(is_loop).count(), 2);
        }
    }
}
