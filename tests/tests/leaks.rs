//! A thousand rehearsed steps end with what the first few had. This has a process to itself,
//! because it counts every allocation.
#![cfg(test)]
#![cfg(target_os = "linux")]

#[allow(dead_code, reason = "the executor's tests use the rest")]
#[path = "executor/support.rs"]
mod support;

use std::alloc::System;
use std::fs;

use shardlock_core::Bytes;
use shardlock_gpu::ranks::Choice;
use shardlock_model::Architecture;
use shardlock_tests::double::Double;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use support::*;

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const TINY: &str = r#"{ "model_type": "llama", "vocab_size": 5, "hidden_size": 2, "intermediate_size": 3,
    "num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": true }"#;
const STEP: &str = "wake rollout; sync actor rollout; offload actor async; generate rollout; wait;
    sleep rollout; onload actor; forward actor; backward actor; clip actor; onload actor.optimizer;
    step actor; offload actor.optimizer";
const STEPS_BETWEEN_SAVES: usize = 25;
const EARLY: usize = 50;

/// Runs the steps, and compares what is held after the early ones and after the last.
fn assert_steady<T: PartialEq + std::fmt::Debug>(
    choice: Choice,
    steps: usize,
    outside: impl Fn() -> T,
) {
    let tiny = Architecture::from_config(TINY).unwrap();
    let sync_bucket = Bytes(4096);
    let mut setup = setup(2, &tiny, &sharded(2).with(|it| it.sync_bucket = sync_bucket));
    setup.add_engine("rollout", ACTOR, &engine(1).with(|it| it.sync_bucket = sync_bucket)).unwrap();
    let mut job = Job::on(open(choice, &setup), setup);
    job.run(&format!("{INIT}; start rollout; sleep rollout"));
    let mut held_after = |steps: usize| {
        for _ in 0..steps / STEPS_BETWEEN_SAVES {
            for _ in 0..STEPS_BETWEEN_SAVES {
                job.run(STEP);
            }
            job.run("save actor staged; wait");
        }
        let cards = job.rehearsal.executors().map(|it| (it.card().used(), it.card().pinned()));
        let files = fs::read_dir("/proc/self/fd").unwrap().count();
        let counts = (Vec::from_iter(cards), files, outside());
        let heap = HEAP.stats();
        (counts, heap.bytes_allocated - heap.bytes_deallocated)
    };
    let (early, early_heap) = held_after(EARLY);
    let (late, late_heap) = held_after(steps - EARLY);
    assert_eq!(early, late);
    // Less than a word for each step, so that nothing can be kept for each.
    assert!(
        late_heap < early_heap + 8 * (steps - EARLY),
        "the heap grew from {early_heap} to {late_heap}"
    );
}

#[test]
fn a_thousand_steps_leak_nothing() {
    Double::cards(2).run(|driver| {
        assert_steady(Choice::Host, 1000, || ());
        // The double is slower, and counts every handle.
        assert_steady(Choice::Cuda, 100, || (driver.handles(), driver.used(0), driver.pinned()));
    });
}
