//! Job files of format 1 open, and mean what they meant when it was released.
//!
//! What is expected here may follow a rename in Rust, and must never change otherwise.

#![cfg(test)]

use std::path::Path;

use shardlock_core::{AdapterChoice, AdapterId, Allocator, Block, Bytes, Divided, HostCopy};
use shardlock_core::{ModelId, Op, Part, PartSet, PhaseId, Role, Rule, SaveMode, Streaming};
use shardlock_core::{SyncOptions, Transition as T};
use shardlock_job::file::{Document, JobFile};
use shardlock_job::{End, Job, JobError, ModelKind};
use shardlock_model::Dtype;
use shardlock_model::memory::{EngineSettings, Entropy, Logprob, Settings, Strategy};

const EVERY_KEY: &str = include_str!("format-1/every-key.toml");
const DEFAULTS: &str = include_str!("format-1/defaults.toml");

const ACTOR: ModelId = ModelId(0);
const REF: ModelId = ModelId(1);
const CRITIC: ModelId = ModelId(2);
const ROLLOUT: ModelId = ModelId(6);

fn read(text: &str) -> Result<Job, JobError> {
    Job::read(&Document::new(Path::new("job.toml"), text))
}

fn trainer(job: &Job, model: usize, end: End) -> Settings {
    let ModelKind::Trainer { settings, .. } = &job.models[model].kind else { panic!("an engine") };
    settings.at(end)
}

fn engine(job: &Job, model: usize) -> EngineSettings {
    let ModelKind::Engine(settings) = job.models[model].kind else { panic!("no engine") };
    settings
}

/// Compares fields with their values, and names the one that differs.
macro_rules! assert_fields {
    ($value:expr; $($field:ident: $expected:expr),* $(,)?) => {{
        let value = &$value;
        $(assert_eq!(value.$field, $expected, stringify!($field));)*
    }};
}

#[test]
fn the_cluster_means_the_same() {
    let job = read(EVERY_KEY).unwrap();
    let low = job.spec(End::Low);
    let high = job.spec(End::High);
    assert_eq!(job.pool_names(), ["main", "apart"]);
    assert_fields!(low.pools[0]; ranks: 8, ranks_per_node: 4, capacity: Some(Bytes::gib(80)),
        floor: Bytes::mib(512), granule: Bytes(1024), allocator: Allocator::Caching);
    assert_fields!(high.pools[1]; ranks: 4, node: 1, capacity: Some(Bytes(40_000_000_000)),
        floor: Bytes::gib(2));
    assert_eq!(low.host_capacity, Some(Bytes(1_500_000_000_000)));
    assert_fields!(job; upload_rate: Bytes(20_000_000_000), download_rate: Bytes::gib(10));
}

#[test]
fn models_in_the_trainer_mean_the_same() {
    let job = read(EVERY_KEY).unwrap();
    let models = &job.spec(End::Low).models;
    let kinds = [
        (Role::Actor, Strategy::Fsdp2),
        (Role::Reference, Strategy::Fsdp1),
        (Role::Critic, Strategy::Ddp),
        (Role::Reward, Strategy::Zero1),
        (Role::Teacher, Strategy::Zero2),
        (Role::Reference, Strategy::Zero3),
    ];
    for (model, kind) in kinds.into_iter().enumerate() {
        assert_eq!((models[model].role, trainer(&job, model, End::Low).strategy), kind);
    }
    let layers = job.models.iter().map(|model| model.architecture.dimensions.layers);
    assert!(layers.eq([24, 24, 24, 24, 28, 24, 24, 24]));

    assert_fields!(trainer(&job, 0, End::High); storage: Dtype::Bf16, compute: Dtype::F16,
        shards: 4, replicas: 2, lora_rank: 8, sequence_parallel: 2, backward_tokens: 200,
        forward_tokens: 400, micro_batches: 5, checkpointing: false, reshard_after_forward: false,
        logprob: Logprob::LogSoftmax, forward_entropy: Entropy::Whole,
        backward_entropy: Entropy::Chunked, copies_logits: true, deferred_reduce: true,
        separate_head: true, fused_optimizer: true, sync_bucket: Bytes::mib(64));
    assert_fields!(trainer(&job, 0, End::Low); backward_tokens: 100, forward_tokens: 300,
        forward_entropy: Entropy::Off, backward_entropy: Entropy::Off, deferred_reduce: false);
    assert_fields!(trainer(&job, 1, End::High); storage: Dtype::F32, logprob: Logprob::Chunked,
        forward_entropy: Entropy::Off);
    assert_fields!(trainer(&job, 2, End::High); logprob: Logprob::Fused, backward_tokens: 2048,
        forward_tokens: 8192, micro_batches: 3);
    assert_fields!(models[0]; streaming: Streaming::Optimizer, derived_buffers: true, clipped: true);
    assert_fields!(models[1]; streaming: Streaming::All, refreshed: true);

    let ModelKind::Trainer { adapter_ranks, clip, .. } = &job.models[0].kind else { panic!() };
    assert_eq!((&adapter_ranks[..], *clip), (&[8, 16][..], Some(0.5)));
    assert!(models[0].adapters.iter().map(|it| it.role).eq([Role::Actor, Role::Reward]));
    let divisions: Vec<_> =
        models[0].divisions.iter().map(|it| (it.what, it.count, it.among)).collect();
    for division in
        [(Divided::Sequences, 256, 4), (Divided::Sequences, 64, 4), (Divided::MicroBatches, 16, 2)]
    {
        assert!(divisions.contains(&division), "{division:?}");
    }
}

#[test]
fn engines_mean_the_same() {
    let job = read(EVERY_KEY).unwrap();
    assert_fields!(engine(&job, 6); tensor_parallel: 2, memory_fraction: 0.25, batched_tokens: 4096,
        sequences: 32, lora_rank: 8, sync_bucket: Bytes::mib(64));
    assert_fields!(job.spec(End::Low).models[6]; serves: Some(ACTOR), max_lag: 3,
        floor: Bytes::mib(100));
    assert_eq!(job.spec(End::High).models[6].floor, Bytes::mib(200));
    let far = &job.spec(End::Low).models[7];
    assert_eq!((far.role, far.serves, far.pool.index()), (Role::Rollout, Some(ACTOR), 1));
    // A key and a value, in 24 layers, for one head of 64 elements in bf16.
    assert_eq!(job.spec(End::Low).models[6].sizes.kv, Bytes(2 * 24 * 64 * 2) * 100_000_000);
}

/// By differences, since a later release may size the rest more exactly.
#[test]
fn extra_memory_means_the_same() {
    let job = read(EVERY_KEY).unwrap();
    let without = |file: &mut JobFile| {
        let actor = &mut file.models["actor"];
        actor.extra_forward = None;
        actor.extra_backward = None;
        actor.extra_sync = None;
        actor.extra_generate = None;
        file.models["rollout"].charged_for = None;
    };
    let plain = job.with(without).unwrap();
    for (end, mebibytes) in [(End::Low, [1, 2, 4, 5]), (End::High, [1, 3, 4, 5])] {
        let [more, less] = [&job, &plain].map(|job| {
            let costs = job.spec(end).models[0].costs;
            [costs.forward, costs.backward, costs.sync, costs.generate].map(|cost| cost.buffers)
        });
        assert_eq!([0, 1, 2, 3].map(|at| more[at] - less[at]), mebibytes.map(Bytes::mib));
        let share = |job: &Job| job.spec(end).models[6].share.unwrap();
        let spec = job.spec(end);
        let charged = spec.models[4].sizes.weights.shard + spec.pools[0].floor;
        assert_eq!(share(&plain) - share(&job), charged);
    }
}

#[test]
fn moves_mean_the_same() {
    let schedule = read(EVERY_KEY).unwrap().schedule.unwrap();
    let load = |model, by| T::Load { model, by };
    let start = |dummy| T::Start { engine: ROLLOUT, dummy };
    let init = [
        load(ACTOR, HostCopy::WholePerGroup),
        load(REF, HostCopy::WholePerGroup),
        load(CRITIC, HostCopy::Whole),
        load(CRITIC, HostCopy::Shard),
        T::Shard(ACTOR),
        T::Fill(ACTOR),
        T::Tie(ACTOR),
        T::RebuildBuffers(ACTOR),
        T::BuildOptimizer(ACTOR),
        start(false),
        start(true),
    ];
    assert_eq!(schedule.init, init.map(Op::Do));

    let part = |part| ACTOR.part(part).into();
    let onload = |target, asynchronous, keep_host| T::Onload { target, asynchronous, keep_host };
    let sleep = |deep| T::Sleep { engine: ROLLOUT, deep };
    let wake = |part, keep| T::Wake { target: ROLLOUT.part(part).into(), keep_host: Some(keep) };
    let moves = [
        onload(ACTOR.into(), false, None),
        onload(part(Part::Optimizer), true, Some(true)),
        onload(part(Part::Adapter(AdapterId(0))), false, Some(false)),
        T::Offload { target: part(Part::Weights), asynchronous: false },
        T::Offload { target: part(Part::Adapter(AdapterId(1))), asynchronous: true },
        T::Discard(part(Part::Grads)),
        T::Gather(ACTOR),
        T::Reshard(ACTOR),
        T::ResetOptimizer(ACTOR),
        sleep(false),
        sleep(false),
        sleep(true),
        T::Wake { target: ROLLOUT.into(), keep_host: None },
        wake(Part::Weights, true),
        wake(Part::Kv, false),
        T::Wait(None),
        T::Wait(Some(ACTOR.into())),
        T::Trim,
    ];
    assert_eq!(schedule.step[..18], moves.map(Op::Do));
}

#[test]
fn work_and_blocks_mean_the_same() {
    let job = read(EVERY_KEY).unwrap();
    let sync = |change: fn(&mut SyncOptions)| {
        let mut options = SyncOptions::default();
        change(&mut options);
        T::Sync { from: ACTOR, to: ROLLOUT, options }
    };
    let reload = |checkpoint| T::Reload { engine: ROLLOUT, checkpoint };
    let forward = |adapter, purpose| T::Forward { model: ACTOR, adapter, purpose };
    let backward = |adapter, defer| T::Backward { model: ACTOR, adapter, defer };
    let save = |mode| T::Save { model: ACTOR, mode };
    let work = [
        sync(|_| {}),
        sync(|it| (it.only_adapter, it.keep_kv) = (true, true)),
        sync(|it| (it.only_weights, it.via_host) = (true, true)),
        reload(false),
        reload(false),
        reload(true),
        T::Merge(ACTOR),
        T::Unmerge(ACTOR),
        T::Generate(ROLLOUT),
        T::Validate(ROLLOUT),
        forward(AdapterChoice::Own, None),
        forward(AdapterChoice::Named(AdapterId(1)), None),
        forward(AdapterChoice::Off, Some(Role::Teacher)),
        backward(AdapterChoice::Own, false),
        backward(AdapterChoice::Named(AdapterId(0)), true),
        T::Clip(ACTOR),
        T::Step(ACTOR),
        save(SaveMode::Blocking),
        save(SaveMode::Async),
        save(SaveMode::Staged),
        T::Resume(ACTOR),
    ];
    let parts = |model: ModelId, parts: &[Part]| -> PartSet {
        parts.iter().map(|&part| model.part(part)).collect()
    };
    let [own, judge] = [0, 1].map(|id| Part::Adapter(AdapterId(id)));
    let scope = Block::Offloaded(parts(ACTOR, &[Part::Weights, own, judge]));
    let blocks = [Block::Maybe, Block::Repeat(4), Block::Every(10), scope].map(Op::Begin);
    let ops = [&work.map(Op::Do)[..], &blocks, &[Op::Do(T::Run(PhaseId(0)))], &[Op::End; 4]];
    assert_eq!(job.schedule.as_ref().unwrap().step[18..], ops.concat());

    let phase = job.spec(End::Low).phases[0];
    assert_fields!(phase; reads: parts(CRITIC, &[Part::Weights, Part::Optimizer]),
        writes: parts(REF, &[Part::Weights]));
    assert_eq!(phase.cost.working, Bytes::gib(3));
    assert_eq!(job.tolerated, [Rule::DoubleSleep]);
}

#[test]
fn what_is_left_out_means_the_same() {
    let job = read(DEFAULTS).unwrap();
    let spec = job.spec(End::High);
    let rollout = ModelId(2);
    assert_fields!(spec.pools[0]; ranks: 16, ranks_per_node: 8, granule: Bytes::mib(2),
        allocator: Allocator::Exact);
    assert_eq!(spec.host_capacity, None);
    assert_fields!(job; upload_rate: Bytes(25_000_000_000), download_rate: Bytes(25_000_000_000));
    assert_fields!(trainer(&job, 0, End::High); strategy: Strategy::Fsdp2, storage: Dtype::F32,
        compute: Dtype::Bf16, shards: 16, lora_rank: 0, sequence_parallel: 1, backward_tokens: 4096,
        forward_tokens: 4096, micro_batches: 1, checkpointing: true, reshard_after_forward: true,
        logprob: Logprob::Fused, forward_entropy: Entropy::Off, backward_entropy: Entropy::Off,
        copies_logits: false, deferred_reduce: false, separate_head: false, fused_optimizer: false);
    assert_fields!(spec.models[0]; role: Role::Actor, streaming: Streaming::Off, clipped: false,
        derived_buffers: false);
    assert_eq!(trainer(&job, 1, End::High).storage, Dtype::Bf16);
    assert_eq!((spec.models[1].refreshed, spec.models[1].adapters[0].role), (false, Role::Reward));
    assert_fields!(engine(&job, 2); dtype: Dtype::Bf16, tensor_parallel: 1, memory_fraction: 0.5,
        batched_tokens: 0, sequences: 1024);
    assert_fields!(spec.models[2]; serves: Some(ACTOR), max_lag: 0, floor: Bytes::ZERO);
    let work = [T::sync(ACTOR, rollout), T::Generate(rollout), T::backward(ACTOR), T::Step(ACTOR)];
    assert_fields!(job; schedule: None, work: Some(work.map(Op::Do).to_vec()), tolerated: []);
}

#[test]
fn a_job_is_written_with_its_format_and_reads_back_the_same() {
    for text in [EVERY_KEY, DEFAULTS] {
        let file = read(text).unwrap().file;
        let written = file.to_string();
        assert!(written.starts_with("format = 1\n"), "{written}");
        assert_eq!(read(&written).unwrap().file, file);
    }
}

#[test]
fn a_newer_format_is_refused_ahead_of_its_keys() {
    let text = "novelty = true\nformat = 2\n[cluster]\ngpus = 'all'";
    let mut document = Document::new(Path::new("job.toml"), text);
    document.set("novelty.inner=1");
    let error = Job::read(&document).unwrap_err().to_string();
    for part in ["job.toml:2:1", "is of format 2", "reads only format 1", "upgrade"] {
        assert!(error.contains(part), "{error}");
    }
}

#[test]
fn what_is_no_format_says_how_to_write_one() {
    for value in ["0", "-1", "1.0", "'1'", "[1]"] {
        let error = read(&format!("format = {value}\n{DEFAULTS}")).unwrap_err().to_string();
        assert!(error.contains("write `format = 1`"), "{error}");
    }
    let error = read(&format!("{DEFAULTS}format = 1")).unwrap_err().to_string();
    assert!(error.contains("above its first table"), "{error}");
}

#[test]
fn utf16_with_no_mark_is_named_as_the_cause() {
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes = DEFAULTS.encode_utf16().flat_map(unit).collect();
        let error = read(&String::from_utf8(bytes).unwrap()).unwrap_err().to_string();
        assert!(error.contains("UTF-16"), "{error}");
    }
}
