//! Seeded properties of what a report leads with, over jobs that are near their budgets.

#![cfg(test)]

mod seeded;

use std::path::Path;

use proptest::prelude::*;
use shardlock_check::Verdict;
use shardlock_check::report::{CheckedJob, Fact, JobReport};
use shardlock_core::Bytes;
use shardlock_job::Job;
use shardlock_job::file::Document;

const SCHEDULE: &str = "
    schedule.init = ['load actor', 'shard actor', 'build-optimizer actor', 'trim', 'start rollout']
    schedule.step = [
        'sync actor rollout', 'generate rollout', 'sleep rollout', 'forward actor',
        'backward actor', 'step actor', 'trim', 'wake rollout',
    ]";

/// Lines of a job file, of which some are ranges and some leave a term open.
fn keys() -> impl Strategy<Value = String> {
    let lines: [&[&str]; 8] = [
        &["batch.tokens = 2048", "batch.tokens = [512, 1024]", "batch.tokens = [512, 16384]"],
        &["batch.micro_batches = 1", "batch.micro_batches = 4"],
        &["", "cluster.floor = '1GiB'", "cluster.floor = ['1GiB', '9GiB']"],
        &["", "models.actor.strategy = 'fsdp1'", "models.actor.may_defer_reduce = true"],
        &["", "", "models.actor.extra_forward = ['0B', '20GiB']"],
        &["models.rollout.memory_fraction = 0.3", "models.rollout.memory_fraction = 0.6"],
        &["", "models.rollout.own_process = true", "models.rollout.max_length = 32768"],
        &["", SCHEDULE, SCHEDULE, SCHEDULE],
    ];
    lines.map(prop::sample::select).prop_map(|lines| lines.join("\n"))
}

fn report(keys: &str, gpu: Bytes) -> JobReport {
    let text = format!(
        "cluster.gpus = 4\ncluster.gpu_memory = '{}B'\ncluster.allocator = 'torch'
        models.actor.source = 'Qwen/Qwen2.5-1.5B'\n{keys}",
        gpu.0
    );
    let job = Job::read(&Document::new(Path::new("job.toml"), &text)).unwrap();
    CheckedJob::new(job, None).unwrap().to_report()
}

#[test]
fn every_risk_names_a_fact_that_is_open() {
    seeded::run(40, (keys(), 1..8_u64), |(keys, eighths)| {
        let first = report(&keys, Bytes::gib(20));
        let (low, high) = (first.gpu_peak_bytes, first.gpu_peak_high_bytes);
        let found = report(&keys, low + Bytes((high - low).0 / 8 * eighths));
        prop_assert_eq!(found.settled_by.is_some(), found.verdict == Verdict::AtRisk);
        prop_assert_eq!(found.margin_bytes.is_some(), found.verdict == Verdict::Ok);
        let Some(open) = found.settled_by else { return Ok(false) };
        prop_assert!(open.fact != Fact::Lengths || keys.contains("tokens = ["), "{open:?}");
        let has_one_floor = keys.contains("floor = '") && !keys.contains("own_process");
        prop_assert!(open.fact != Fact::Floors || !has_one_floor, "{open:?}");
        Ok(true)
    });
}

#[test]
fn no_peak_is_further_over_than_the_worst_overflow() {
    seeded::run(40, (keys(), 10..24_u64), |(keys, gib)| {
        let found = report(&keys, Bytes::gib(gib));
        let Some(worst) = &found.worst_overflow else { return Ok(false) };
        let is_certain = found.verdict == Verdict::Fails;
        let peak = if is_certain { found.gpu_peak_bytes } else { found.gpu_peak_high_bytes };
        prop_assert!(worst.short_bytes >= Some(peak - Bytes::gib(gib)), "{found:#?}");
        prop_assert!(worst.short_bytes >= found.findings[0].short_bytes);
        Ok(true)
    });
}
