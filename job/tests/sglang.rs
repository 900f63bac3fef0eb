//! SGLang in job files: what it finds when it starts, and what it holds outside its fraction.

#![cfg(test)]

use std::path::Path;

use shardlock_core::{Bytes, Divided, ModelSpec, Op, Transition};
use shardlock_job::file::Document;
use shardlock_job::{End, Job, JobError};
use shardlock_model::memory::Floor;

const JOB: &str = r#"
[cluster]
gpus = 4
gpu_memory = "80GiB"
allocator = "torch"
[models.actor]
source = "Qwen/Qwen3-8B"
[models.rollout]
engine = "sglang"
memory_fraction = 0.5
batched_sequences = 256
[schedule]
init = ["start rollout", "shard actor", "fill actor"]
step = []
"#;
const TRAINER_FIRST: &str = "schedule.init=['shard actor', 'fill actor', 'trim', 'start rollout']";
/// An int32 for each position of each request.
const REQUESTS: Bytes = Bytes(4 * 256 * 40_960);

fn read(text: &str, assignments: &[&str]) -> Result<Job, JobError> {
    let mut document = Document::new(Path::new("job.toml"), text);
    for assignment in assignments {
        document.set((*assignment).to_owned());
    }
    Job::read(&document)
}

fn engine(end: End, assignments: &[&str]) -> ModelSpec {
    read(JOB, assignments).unwrap().spec(end).models[1].clone()
}

fn held(engine: &ModelSpec) -> Bytes {
    engine.sizes.weights.shard + engine.sizes.kv
}

#[test]
fn it_takes_its_fraction_of_what_the_schedule_has_left_free() {
    let free = Bytes::gib(80) - Floor::process(1).low;
    assert_eq!(held(&engine(End::Low, &[])), Bytes(free.0 / 2) + REQUESTS);

    let job = read(JOB, &[TRAINER_FIRST]).unwrap();
    let spec = job.spec(End::Low);
    let free = free - spec.pools[0].floor - spec.models[0].sizes.weights.shard;
    assert_eq!(held(&spec.models[1]), Bytes(free.0 / 2) + REQUESTS);
}

#[test]
fn another_schedule_sizes_it_again() {
    let (job, other) = (read(JOB, &[]).unwrap(), read(JOB, &[TRAINER_FIRST]).unwrap());
    assert!(job.sized_for(job.schedule.as_ref().unwrap()).is_none());
    let resized = job.sized_for(other.schedule.as_ref().unwrap()).unwrap();
    assert_eq!(resized.spec(End::High), other.spec(End::High));
}

#[test]
fn a_second_engine_finds_the_first() {
    let judge = ["engine='sglang'", "source='Qwen/Qwen3-8B'", "memory_fraction=0.5"]
        .map(|it| format!("models.reward.{it}"));
    let order = "schedule.init=['start reward', 'start rollout']";
    let beside = engine(End::Low, &[&judge[0], &judge[1], &judge[2], order]);
    assert!((Bytes::gib(18)..Bytes::gib(20)).contains(&held(&beside)), "{}", held(&beside));
}

#[test]
fn it_starts_with_any_pool_but_should_hold_a_sequence() {
    let fits = |end, fraction: f64| {
        let fraction = format!("models.rollout.memory_fraction={fraction}");
        let engine = engine(end, &[&fraction, "models.rollout.max_length=32768"]);
        held(&engine) <= engine.share.unwrap()
    };
    // The weights take 15.3 GiB, and such a sequence 4.5 GiB.
    let verdicts = [0.19, 0.2, 0.26].map(|it| [fits(End::Low, it), fits(End::High, it)]);
    assert_eq!(verdicts, [[false, false], [true, false], [true, true]]);
}

#[test]
fn released_graphs_sleep_with_the_pool() {
    let kept = engine(End::High, &[]);
    let released = engine(End::High, &["models.rollout.sglang.releases_graphs=true"]);
    assert_eq!(kept.floor - released.floor, Bytes::mib(2 * 256));
    assert_eq!(released.sizes.kv - kept.sizes.kv, Bytes::mib(2 * 256));
    assert!(engine(End::High, &["models.rollout.cuda_graphs=false"]).floor < released.floor);
}

#[test]
fn an_engine_across_uneven_stages_is_refused_unless_it_skips_the_check() {
    let starts = |more: &[&str]| -> Vec<bool> {
        let layout = [
            "models.actor.strategy='megatron'",
            "models.actor.megatron.pipeline_parallel=2",
            "models.actor.megatron.first_stage_layers=30",
            "schedule.init=['shard actor', 'fill actor', 'build-optimizer actor', 'trim', 'start rollout']",
        ];
        let job = read(JOB, &[&layout, more].concat()).unwrap();
        let init = &job.schedule.as_ref().unwrap().init;
        let moves = init.iter().filter_map(|op| match op {
            Op::Do(transition) => Some(*transition),
            _ => None,
        });
        let moves: Vec<Transition> = moves.collect();
        let starts = |class: &shardlock_job::RankGroup| {
            let mut machine = class.machine(End::Low).clone();
            moves.iter().all(|it| machine.apply(*it).is_ok())
        };
        job.groups().iter().take(2).map(starts).collect()
    };
    assert_eq!(starts(&["models.rollout.tensor_parallel=2"]), [true, true]);
    let across = "models.rollout.tensor_parallel=4";
    assert_eq!(starts(&[across]), [false, true]);
    assert_eq!(starts(&[across, "models.rollout.sglang.checks_balance=false"]), [true, true]);
}

#[test]
fn every_key_is_read() {
    let job = read(include_str!("format-1/sglang.toml"), &[]).unwrap();
    let [_, rollout, reward, _] = &job.spec(End::Low).models[..] else { panic!() };
    // 48 layers and the draft's, with 2 of 4 heads in FP8, and 48 requests in 4 groups.
    assert_eq!(rollout.sizes.kv.0, 500_000 * 49 * 2 * 256 + 4 * 12 * 32_768);
    // An eighth of 29B experts' weights, and half of 1.5B others.
    assert!((Bytes::gib(4)..Bytes::gib(5)).contains(&reward.sizes.weights.shard));
}

#[test]
fn a_key_that_could_do_nothing_is_an_error() {
    for (assignment, expected) in [
        ("cluster.allocator='shardlock'", "has no SGLang"),
        ("models.rollout.sglang.head_in_each_group=true", "only one group"),
        ("models.rollout.sglang.graph_batch=0", "at least 1"),
        ("models.rollout.fraction_of_free=true", "only for vLLM"),
        ("models.actor.quantization='fp8'", "only an engine"),
        ("models.actor.sglang.graph_batch=8", "is not an engine"),
    ] {
        let error = read(JOB, &[assignment]).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    let on_vllm = ["models.rollout.engine='vllm'", "models.rollout.sglang.graph_batch=8"];
    assert!(read(JOB, &on_vllm).unwrap_err().to_string().contains("not served by SGLang"));
}

#[test]
fn what_does_not_divide_is_named() {
    let uneven = |keys: &[&str]| {
        let mut all = vec!["models.actor.source='Qwen/Qwen3-30B-A3B'".to_owned()];
        all.extend(
            ["tensor_parallel=4"].iter().chain(keys).map(|it| format!("models.rollout.{it}")),
        );
        let engine = engine(End::Low, &all.iter().map(String::as_str).collect::<Vec<_>>());
        engine.divisions.iter().find(|it| !it.divides()).map(|it| it.what)
    };
    assert_eq!(uneven(&["sglang.attention_groups=3"]), Some(Divided::Ranks));
    // An expert is 768 wide, which is six blocks.
    assert_eq!(uneven(&["quantization='fp8'"]), Some(Divided::ScaleBlocks));
    assert_eq!(uneven(&["quantization='fp8'", "sglang.expert_groups=2"]), None);
    assert_eq!(uneven(&["quantization='fp8-rows'"]), None);
}
