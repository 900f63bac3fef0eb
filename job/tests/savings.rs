//! The keys for quantised weights, optimizers, kernels and DeepSpeed, each against the job without it.

#![cfg(test)]

use std::path::Path;

use shardlock_core::{Bytes, ModelSpec, PoolId};
use shardlock_job::file::Document;
use shardlock_job::{End, Job, JobError, Term};

const ACTOR: usize = 0;
const ROLLOUT: usize = 2;

/// The parameters of Qwen2.5-7B, and those in the matrices of its layers.
const WHOLE: u64 = 7_615_616_512;
const MATRICES: u64 = 28 * 3584 * (2 * 3584 + 2 * 512 + 3 * 18_944);

fn read(assignments: &[&str]) -> Result<Job, JobError> {
    let mut document = Document::new(Path::new("job.toml"), include_str!("format-1/savings.toml"));
    for assignment in assignments {
        document.set(format!("models.{assignment}"));
    }
    Job::read(&document)
}

fn model(index: usize, end: End, assignments: &[&str]) -> ModelSpec {
    read(assignments).unwrap().spec(end).models[index].clone()
}

#[test]
fn an_engine_holds_four_bits_and_a_scale_and_an_adapter_only_in_a_slot() {
    let weights = |assignments| model(ROLLOUT, End::Low, assignments).sizes.weights.shard.0;
    assert_eq!(weights(&[]), MATRICES / 2 + MATRICES / 16 + 2 * (WHOLE - MATRICES));
    let adapter = model(ACTOR, End::Low, &["actor.adapter_dtype='bf16'"]).adapters[0].size.whole;
    assert_eq!(weights(&["rollout.adapter_slot=true"]), weights(&[]) + adapter.0);
    assert_eq!(model(ACTOR, End::Low, &[]).sizes.grads, adapter * 2);
}

#[test]
fn experts_that_do_not_divide_leave_the_first_rank_one_more() {
    let weights = |ranks: u32, parallel: bool| {
        let assignments = [
            "actor.source='Qwen/Qwen3-30B-A3B'".to_owned(),
            format!("rollout.tensor_parallel={ranks}"),
            format!("rollout.expert_parallel={parallel}"),
        ];
        model(ROLLOUT, End::Low, &assignments.each_ref().map(String::as_str)).sizes.weights.shard
    };
    assert_eq!(weights(4, true), weights(4, false));
    assert!(weights(3, true) > weights(3, false));
}

#[test]
fn paged_moments_are_on_the_gpu_only_at_the_high_end() {
    let state = |end, paged: &str| model(ACTOR, end, &[paged]).sizes.optimizer;
    let unpaged = state(End::Low, "actor.paged_optimizer=false");
    assert_eq!(state(End::High, "actor.paged_optimizer=true"), unpaged);
    assert!(state(End::Low, "actor.paged_optimizer=true") < unpaged);
}

#[test]
fn whole_sub_groups_of_an_optimizer_stay_with_their_gradients() {
    let staying = |assignments| {
        let terms = read(assignments).unwrap().lasting_terms(End::Low, PoolId(0));
        terms.into_iter().find(|(term, _)| *term == Term::Optimizer).map(|(_, bytes)| bytes)
    };
    // A rank's 1.77 billion weights make 18 sub-groups, and its norms one more. Nine are half.
    assert_eq!(staying(&[]), Some(Bytes(9 * 100_000_000 * 16)));
    assert_eq!(staying(&["critic.zero.offload_ratio=1.0"]), None);
}

#[test]
fn keys_that_could_do_nothing_are_refused() {
    for (assignment, expected) in [
        ("actor.lora_rank=0", "cannot be trained"),
        ("actor.optimizer='sgd'", "are paged"),
        ("actor.strategy='fsdp2'", "only DDP and FSDP1"),
        ("critic.strategy='fsdp2'", "DeepSpeed's settings"),
        ("critic.strategy='zero2'", "only ZeRO-3"),
        ("critic.zero.offload_ratio=1.5", "not a fraction"),
        ("critic.quantizes_towers=true", "nothing is quantised"),
    ] {
        let error = read(&[assignment]).unwrap_err().to_string();
        assert!(error.contains(expected), "{assignment}: {error}");
    }
}
