//! The keys for what a real process holds beside its parts, each against the job without it.

#![cfg(test)]

use std::path::Path;

use shardlock_core::{Bytes, ModelSpec, PoolId};
use shardlock_job::file::Document;
use shardlock_job::{End, Job, JobError, Term};
use shardlock_model::memory::Floor;

const ACTOR: usize = 0;
const CRITIC: usize = 1;
const ROLLOUT: usize = 3;

/// The parameters of Qwen2.5-7B, and of its embedding or its head.
const WHOLE: u64 = 7_615_616_512;
const TABLE: u64 = 152_064 * 3584;
/// The bf16 logits of a micro-batch.
const LOGITS: u64 = 2 * 152_064 * 4096;

fn read(assignments: &[&str]) -> Result<Job, JobError> {
    let text = include_str!("format-1/process-terms.toml");
    let mut document = Document::new(Path::new("job.toml"), text);
    for assignment in assignments {
        document.set(format!("models.{assignment}"));
    }
    Job::read(&document)
}

fn model(index: usize, end: End, assignments: &[&str]) -> ModelSpec {
    read(assignments).unwrap().spec(end).models[index].clone()
}

#[test]
fn an_adapter_is_only_on_its_targets() {
    let adapter = model(ACTOR, End::Low, &[]).adapters[0].size.whole;
    assert_eq!(adapter.0, 4 * 28 * 8 * ((3584 + 3584) + (3584 + 512)));
    for (targets, expected) in [("[]", "is empty"), ("['qproj']", "module called `qproj`")] {
        let error = read(&[&format!("actor.lora_targets={targets}")]).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn pinned_segments_and_a_gathered_root_raise_the_floor() {
    let job = read(&[]).unwrap();
    let [(Term::PinnedSegments, pinned), (Term::GatheredRoot, root)] =
        job.lasting_terms(End::Low, PoolId(0))[..]
    else {
        panic!("{:?}", job.lasting_terms(End::Low, PoolId(0)));
    };
    // RLVRAMBench's A100s held 5,193 MiB more than this model's shards, after `empty_cache`.
    assert!(pinned.0.abs_diff(5193 << 20) < 52 << 20, "{pinned}");
    assert_eq!(root.0, 2 * (2 * TABLE + 3584));
    let process = Floor::process(4).low + Floor::WORKSPACES.low;
    assert_eq!(job.spec(End::Low).pools[0].floor, process + pinned + root);
}

#[test]
fn a_tied_model_pins_segments_only_at_the_high_end() {
    let job = read(&["actor.source='Qwen/Qwen2.5-3B'", "ref.root_stays_gathered=false"]).unwrap();
    let pinned = |end| job.lasting_terms(end, PoolId(0))[0].1;
    assert!(pinned(End::Low) == Bytes::ZERO && pinned(End::High) > Bytes::ZERO);
}

#[test]
fn a_gather_that_copies_holds_a_second_base() {
    let costs = model(ACTOR, End::High, &[]).costs;
    assert_eq!((costs.reshape.buffers + costs.gather_or_start).0, 4 * WHOLE);
}

#[test]
fn deferred_gradients_count_at_the_low_end() {
    let buffers = |assignments| model(CRITIC, End::Low, assignments).costs.backward.buffers;
    assert!(buffers(&[]) - buffers(&["critic.defers_reduce=false"]) > Bytes(WHOLE));
}

#[test]
fn a_copy_that_may_be_made_counts_at_the_high_end() {
    let forward = |end| model(ACTOR, end, &["actor.forward_tokens=65536"]).costs.forward.working.0;
    let logits = 16 * LOGITS;
    assert_eq!([forward(End::Low) / logits, forward(End::High) / logits], [1, 2]);
}

#[test]
fn a_loss_is_taken_from_the_scored_tokens_alone() {
    let backward = |fraction: &str| {
        let assignments = ["actor.logprob='log-softmax'", "actor.tokens=65536", fraction];
        model(ACTOR, End::Low, &assignments).costs.backward.working
    };
    assert!(backward("actor.scored_fraction=0.25") * 2 < backward("actor.scored_fraction=1.0"));
    let error = read(&["ref.scored_fraction=0.0"]).unwrap_err().to_string();
    assert!(error.contains("not a fraction"), "{error}");
}

#[test]
fn a_loss_that_may_not_be_fused_widens_only_the_high_end() {
    let backward = |end, lacks: bool| {
        let lacks = format!("actor.may_lack_fused_loss={lacks}");
        model(ACTOR, end, &["actor.tokens=65536", &lacks]).costs.backward.working
    };
    assert_eq!(backward(End::Low, true), backward(End::Low, false));
    assert!(backward(End::High, true) > backward(End::High, false));
}

#[test]
fn vllm_wants_its_whole_fraction_free_from_0_9_1() {
    let wanted = |version: &str| {
        let version = format!("rollout.engine_version={version}");
        let in_trainer = ["rollout.own_process=false", "rollout.cuda_graphs=false"];
        let assignments = [in_trainer[0], in_trainer[1], "ref.root_stays_gathered=false", &version];
        let engine = model(ROLLOUT, End::Low, &assignments);
        engine.sizes.weights.shard + engine.sizes.kv + engine.costs.gather_or_start
    };
    assert_eq!(wanted("[0, 9, 1]"), Bytes::gib(40));
    assert!(wanted("[0, 9, 0]") < Bytes::gib(39));
}

/// The first figure is from a start-up of vLLM 0.11.0 with this model, which logged 0.65 GiB.
#[test]
fn graphs_follow_the_layers_and_the_captured_sizes() {
    let graphs = |assignments: &[&str]| {
        let plain = ["rollout.own_process=false", "actor.lora_rank=0"];
        model(ROLLOUT, End::Low, &[&plain, assignments].concat()).floor
    };
    assert!(graphs(&[]).0.abs_diff(666 << 20) < 20 << 20, "{}", graphs(&[]));
    assert!(graphs(&["rollout.batched_sequences=64"]) * 3 < graphs(&[]));
    assert_eq!(graphs(&["rollout.cuda_graphs=false"]), Bytes::ZERO);
}

#[test]
fn an_engine_that_never_sleeps_keeps_its_activations() {
    let awake = model(ROLLOUT, End::High, &[]);
    let sleeping = model(ROLLOUT, End::High, &["rollout.never_sleeps=false"]);
    assert!(sleeping.costs.generate.working > Bytes::ZERO);
    // What a leaner sampler would save goes to the pool, which stays too.
    assert!(awake.floor > sleeping.floor && awake.sizes.kv > sleeping.sizes.kv);
    let generating = sleeping.floor + sleeping.sizes.kv + sleeping.costs.generate.working;
    assert_eq!(awake.floor + awake.sizes.kv, generating);
}

#[test]
fn expandable_segments_fragment_less() {
    let buffers = |assignments| model(CRITIC, End::High, assignments).costs.backward.buffers;
    assert!(buffers(&["critic.expandable_segments=false"]) > buffers(&[]) + Bytes::gib(1));
}

#[test]
fn the_optimizer_may_pin_the_segment_of_the_logits() {
    let buffers = |end| model(ROLLOUT, end, &["actor.tokens=16384"]).costs.generate.buffers.0;
    assert_eq!([buffers(End::Low), buffers(End::High)], [0, 4 * LOGITS]);
    assert_eq!(model(ROLLOUT, End::High, &[]).costs.generate.buffers.0, 2 * 2 * TABLE);
}
