//! Keys that say what a framework does become named terms, and the rest of a job follows its counts.

#![cfg(test)]

use std::path::Path;

use shardlock_core::{Bytes, HostCopy, Machine, ModelId, Part, PhaseId, PoolId, Role, Rule};
use shardlock_core::{Transition as T, Violation};
use shardlock_job::file::Document;
use shardlock_job::{End, Job, JobError, Term};
use shardlock_model::memory::Floor;
use shardlock_model::spec::CostKind;

const NAMED_TERMS: &str = include_str!("format-1/named-terms.toml");

const ACTOR: ModelId = ModelId(0);
const CRITIC: ModelId = ModelId(1);
const REF: ModelId = ModelId(2);
const ANCHOR: ModelId = ModelId(3);
const ROLLOUT: ModelId = ModelId(4);
const TEACHER: ModelId = ModelId(5);

/// The parameters of Qwen2.5-7B: all, in one layer, and in the embedding or the head.
const WHOLE: u64 = 7_615_616_512;
const LAYER: u64 = 233_057_792;
const TABLE: u64 = 152_064 * 3584;

fn read(text: &str) -> Result<Job, JobError> {
    Job::read(&Document::new(Path::new("job.toml"), text))
}

/// A job of one actor on four GPUs, with `cluster` and `actor` keys added, and `more` after it.
fn small(cluster: &str, actor: &str, more: &str) -> Result<Job, JobError> {
    read(&format!(
        "[cluster]\ngpus = 4\ngpu_memory = '80GiB'\n{cluster}\n\
         [models.actor]\nsource = 'Qwen/Qwen2.5-3B'\n{actor}\n{more}"
    ))
}

fn terms(job: &Job, end: End, transition: T) -> Vec<(Term, Bytes)> {
    let spec = job.spec(end);
    let costs = spec.model(transition.model().unwrap()).unwrap().costs;
    let cost = match CostKind::of(transition).unwrap() {
        CostKind::Forward => costs.forward,
        CostKind::Backward => costs.backward,
        CostKind::Sync => costs.sync,
        CostKind::Step => costs.step,
        _ => costs.generate,
    };
    let buffers = cost.buffers.round_up(spec.pools[0].granule);
    let terms = job.buffer_terms(end, PoolId(0), transition, buffers);
    assert_eq!(terms.iter().map(|&(_, bytes)| bytes).sum::<Bytes>(), buffers);
    terms
}

/// The bytes of `term` at the low and at the high end, with nothing rounded up.
fn range(job: &Job, transition: T, term: Term) -> [u64; 2] {
    let job = job.with(|file| file.cluster.granule = Some("1B".parse().unwrap())).unwrap();
    [End::Low, End::High].map(|end| {
        let found = terms(&job, end, transition).into_iter().find(|&(name, _)| name == term);
        found.map_or(0, |(_, bytes)| bytes.0)
    })
}

fn first_refusal(job: &Job, transitions: &[T]) -> Option<Violation> {
    let mut machine = job.machine(End::Low).clone();
    transitions.iter().find_map(|&transition| machine.apply(transition).err())
}

#[test]
fn what_a_sync_gathers_is_named() {
    let job = read(NAMED_TERMS).unwrap();
    let sync = |from| T::sync(from, ROLLOUT);
    assert_eq!(range(&job, sync(ACTOR), Term::SyncWeights), [2 * (TABLE + 14 * LAYER); 2]);
    assert_eq!(range(&job, sync(ACTOR), Term::StateDictCopy), [0, 2 * WHOLE / 8]);
    assert_eq!(range(&job, sync(ANCHOR), Term::SyncWeights), [2 * TABLE; 2]);
    // Outside a critic's layers are the embedding, the final norm and the value head.
    let outside = TABLE + 3584 + 3585;
    let layered = [4 * (TABLE + LAYER), 4 * (TABLE + LAYER + outside)];
    assert_eq!(range(&job, sync(CRITIC), Term::SyncWeights), layered);
    assert_eq!(range(&job, sync(CRITIC), Term::SyncBucket), [1 << 20, 2 << 20]);
    assert_eq!(range(&job, T::Generate(REF), Term::SyncWeights), [2 * WHOLE; 2]);
}

#[test]
fn what_generating_and_distilling_hold_is_named() {
    let job = read(NAMED_TERMS).unwrap();
    let per_token = 28 * 2 * 4 * 128 * 2;
    assert_eq!(range(&job, T::Generate(ACTOR), Term::KvCache), [100 * per_token, 200 * per_token]);
    assert_eq!(range(&job, T::Generate(ACTOR), Term::GatheredUnits), [2 * WHOLE; 2]);
    assert_eq!(range(&job, T::Generate(ANCHOR), Term::GatheredUnits), [2 * (2 * TABLE + 3584); 2]);
    assert_eq!(range(&job, T::Generate(ROLLOUT), Term::MasterWeights), [0, 4 * WHOLE / 8]);
    assert_eq!(range(&job, T::backward(ACTOR), Term::TeacherLogits), [0, 2 * 151_936 * 2000]);
    let [low, high] = range(&job, T::forward(REF), Term::GatheredUnits);
    assert_eq!(high - low, 2 * WHOLE);
    let floor = Floor::process(1) + Floor::GRAPHS;
    for (end, floor) in [(End::Low, floor.low), (End::High, floor.high)] {
        assert_eq!(job.spec(end).model(ROLLOUT).unwrap().floor, floor + Bytes::mib(1));
    }
}

#[test]
fn every_buffer_under_pytorch_has_a_name_of_its_own() {
    let job = read(include_str!("format-1/every-key.toml")).unwrap();
    let mut named = 0;
    for model in (0..6).map(ModelId) {
        for transition in [T::forward(model), T::backward(model), T::Step(model)] {
            for (term, _) in terms(&job, End::High, transition) {
                assert!(![Term::Buckets, Term::StreamingWindows].contains(&term), "{transition:?}");
                named += 1;
            }
        }
    }
    assert!(named >= 20, "{named}");
    assert_eq!(range(&job, T::backward(ACTOR), Term::Declared), [2 << 20, 3 << 20]);
}

#[test]
fn a_server_gets_neither_the_actors_weights_nor_its_adapter() {
    let server = "[models.reward]\nsource = 'Qwen/Qwen2.5-3B'\nengine = 'vllm'";
    let [plain, adapted] = ["", "lora_rank = 256"]
        .map(|actor| small("", actor, server).unwrap().spec(End::Low).models[1].clone());
    assert_eq!(plain, adapted);
    assert_eq!((plain.role, plain.serves, plain.is_engine()), (Role::Reward, None, true));
    assert!(read(NAMED_TERMS).unwrap().spec(End::Low).model(TEACHER).unwrap().is_engine());
}

#[test]
fn keys_that_cannot_apply_are_refused() {
    let server = "[models.reward]\nsource = 'Qwen/Qwen2.5-3B'\nengine = 'vllm'\n";
    let refreshed = "[models.reward]\nsource = 'Qwen/Qwen2.5-3B'\nrefreshed = true\n\
                     [schedule]\nstep = ['sync actor reward']";
    for (actor, more, expected) in [
        ("engine = 'vllm'", "", "`actor` cannot be an engine"),
        ("sync_groups = 2", "", "add `sync_gathers = \"unit\"`"),
        ("teacher = 'acter'", "", "did you mean `actor`?"),
        ("forward_micro_batches = 0", "", "must be at least 1"),
        ("", &format!("{server}max_lag = 1"), "serves no actor"),
        ("", refreshed, "has a value head"),
    ] {
        let error = small("", actor, more).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_streamed_model_crosses_the_link_once_for_each_micro_batch() {
    let uploaded = |counts: &str| {
        let job = small("", &format!("streamed = true\n{counts}"), "").unwrap();
        let mut machine: Machine = job.machine(End::Low).clone();
        machine.apply(T::Load { model: ACTOR, by: HostCopy::Shard }).unwrap();
        let shard = job.spec(End::Low).models[0].sizes.weights.shard;
        machine.check(T::forward(ACTOR)).unwrap().traffic().up.0 / shard.0
    };
    assert_eq!(uploaded(""), 1);
    assert_eq!(uploaded("micro_batches = 64"), 64);
    assert_eq!(uploaded("micro_batches = 4\nforward_micro_batches = 16"), 16);
    let job = read(NAMED_TERMS).unwrap();
    let models = &job.spec(End::Low).models;
    assert_eq!((models[0].micro_batches, models[0].forward_micro_batches), (4, 16));
    assert_eq!(models[REF.index()].forward_micro_batches, 64);
}

#[test]
fn a_micro_batch_needs_a_sequence() {
    for key in ["micro_batches", "forward_micro_batches"] {
        let refusal = |count: u32| {
            let batch = format!("[batch]\nsequences = 12\n{key} = {count}");
            let load = T::Load { model: ACTOR, by: HostCopy::Shard };
            first_refusal(&small("", "", &batch).unwrap(), &[load]).map(|violation| violation.rule)
        };
        assert_eq!([2, 3, 4].map(refusal), [None, None, Some(Rule::Indivisible)], "{key}");
    }
}

#[test]
fn a_phase_that_reads_the_host_copy_waits_for_the_offload() {
    let job = small("", "", "[phases.export]\nhost_reads = ['actor']").unwrap();
    let offloading = [
        T::Load { model: ACTOR, by: HostCopy::WholePerGroup },
        T::Shard(ACTOR),
        T::Offload { target: ACTOR.into(), asynchronous: true },
    ];
    let export = T::Run(PhaseId(0));
    assert!(first_refusal(&job, &[&offloading[..], &[export]].concat()).is_some());
    assert_eq!(first_refusal(&job, &[&offloading[..], &[T::Wait(None), export]].concat()), None);
    let pinned = read(NAMED_TERMS).unwrap().spec(End::Low).phases[0];
    assert!(pinned.host_reads.iter().eq([ACTOR.part(Part::Weights)]));
}

#[test]
fn only_estimates_widen_the_high_end() {
    let allowance = |cluster, actor| {
        range(&small(cluster, actor, "").unwrap(), T::backward(ACTOR), Term::Allowance)
    };
    let torch = "allocator = 'torch'";
    assert_eq!(allowance(torch, ""), [0, 0]);
    assert_eq!(allowance("", "streamed = true"), [0, 0]);
    assert_eq!(allowance(torch, "strategy = 'fsdp1'"), [0, 0]);
    for actor in ["strategy = 'ddp'", "strategy = 'zero3'", "sequence_parallel = 2"] {
        let [low, high] = allowance(torch, actor);
        assert!(low == 0 && high > 500 << 20, "{actor}: {low} to {high}");
    }
}

#[test]
fn a_vision_encoder_widens_the_high_end_by_what_it_can_keep() {
    let job = read(
        "cluster = { gpus = 8, gpu_memory = '80GiB', allocator = 'torch' }\n\
         batch.tokens = 4096\nmodels.actor.source = 'Qwen/Qwen2.5-VL-7B-Instruct'",
    );
    let job = job.unwrap();
    // For each patch: its pixels in fp32 and bf16, the bf16 input of 32 blocks, and what the merger
    // saves. Four patches make a token, with its embedding.
    let kept = (4 * (1176 * 6 + 32 * 1280 * 2 + 1280 * 12) + 3584 * 2) * 4096;
    // A running block has the room of the language model's activations.
    let running = 4 * (1280 * 32 + 3420 * 12 + 128 * 8) * 4096;
    let beyond = running - job.spec(End::High).models[0].costs.backward.working.0;
    assert_eq!(range(&job, T::backward(ACTOR), Term::EncoderActivations), [0, kept + beyond]);
}

#[test]
fn a_forward_has_room_for_the_largest_adapter() {
    let working =
        |actor| small("", actor, "").unwrap().spec(End::Low).models[0].costs.forward.working;
    assert_eq!(working("adapters.reward.rank = 64"), working("lora_rank = 64"));
    assert!(working("adapters.reward.rank = 64") > working(""));
}
