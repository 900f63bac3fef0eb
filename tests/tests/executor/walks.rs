//! Whatever the machine allows, the executor does: in the predicted memory, with the right bytes.
//! `SHARDLOCK_WALKS` sets how many seeds are tried.

use std::hash::{DefaultHasher, Hash, Hasher};

use shardlock_core::{Bytes, Transition};
use shardlock_model::Dtype;

use crate::support::*;

const CHOICES: &str = "load actor; load actor by=all; load actor by=shard; shard actor; fill actor;
    tie actor; build-optimizer actor; reset-optimizer actor; discard actor; discard actor.grads;
    onload actor; onload actor host=drop; onload actor async; onload actor.weights async host=drop;
    offload actor; offload actor.weights; offload actor async; onload actor.optimizer;
    onload actor.optimizer async; offload actor.optimizer; offload actor.optimizer async;
    offload actor.grads async; onload actor.grads; gather actor; reshard actor; wait; wait actor; trim;
    start rollout; start rollout weights=dummy; sleep rollout; sleep rollout level=2; wake rollout;
    wake rollout.weights host=drop; wake rollout.kv; reload rollout; sync actor rollout;
    sync actor rollout via=host; sync actor rollout only=adapter; generate rollout; generate actor;
    forward actor; forward actor adapter=off; backward actor; backward actor defer; clip actor;
    step actor; save actor; save actor async; save actor staged; resume actor;
    merge actor; unmerge actor; sync actor rollout only=weights; reload rollout from=checkpoint";

struct Random(DefaultHasher);

impl Random {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices.len().hash(&mut self.0);
        choices[self.0.finish() as usize % choices.len()]
    }
}

/// Returns whether it got as far as a step.
fn walk(seed: u64) -> bool {
    let mut random = Random(DefaultHasher::new());
    seed.hash(&mut random.0);
    let (ranks, shards, tensor_parallel) =
        random.pick(&[(1, 1, 1), (2, 1, 2), (2, 2, 1), (3, 3, 1), (4, 2, 4)]);
    let (streamed, streamed_optimizer) =
        random.pick(&[(false, false), (false, false), (false, true), (true, false)]);
    let settings = sharded(shards).with(|it| {
        it.streamed = streamed;
        it.streamed_optimizer = streamed_optimizer;
        it.storage = random.pick(&[Dtype::F32, Dtype::Bf16]);
        it.compute = random.pick(&[Dtype::F32, Dtype::Bf16, Dtype::F16]);
        it.lora_rank = random.pick(&[0, 0, 3]);
        it.sync_bucket = Bytes(random.pick(&[0, 3001, 10_000]));
    });
    println!("seed {seed}: {ranks} ranks, {settings:?}");
    let mut setup = with_engine(ranks, &settings, tensor_parallel);
    setup.models[0].lora_scale = Some(2.0);
    let mut job = Job::new(setup);
    let mut steps = 0;
    job.run(random.pick(&["", INIT, INIT]));
    for _ in 0..40 {
        // Any part can be offloaded again and again; work, which is seldom allowed, counts more.
        let weight = |line: &str| {
            let effects = job.rehearsal.machine().check(job.setup.names.parse(line).unwrap());
            let Ok(effects) = effects else { return 0 };
            match effects.transition() {
                Transition::Step(_) => 100,
                Transition::Clip(_) => 50,
                Transition::Backward { defer: false, .. } => 30,
                Transition::Discard(_) => 1,
                _ if effects.changes().iter().any(|it| it.from != it.to) => 3,
                _ => 1,
            }
        };
        let allowed: Vec<_> = lines(CHOICES).flat_map(|it| vec![it; weight(it)]).collect();
        let line = random.pick(&allowed);
        println!("  {line}");
        job.run(line);
        if line.starts_with("step") {
            steps += 1;
        }
    }
    job.run("wait");
    steps > 0
}

#[test]
fn random_legal_schedules_run_as_predicted() {
    let seeds = std::env::var("SHARDLOCK_WALKS").map_or(24, |count| count.parse().unwrap());
    let trained = (0..seeds).filter(|&seed| walk(seed)).count() as u64;
    assert!(trained * 3 >= seeds, "only {trained} of {seeds} walks took a step");
}
