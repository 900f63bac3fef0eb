//! What candle really allocates, against what the ledger is charged for it.
#![allow(unsafe_code, reason = "an allocator is the only witness")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use serde_json::json;
use shardlock_core::{Bytes, Costs};
use shardlock_worker::{Result, Role, Sampling, Worker};

use crate::fixtures::{Folder, batch_around};

thread_local! {
    /// The bytes that this thread holds, and the most that it has.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(change: isize) {
    let (now, peak) = HELD.get();
    HELD.set((now + change, peak.max(now + change)));
}

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: as for the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: as for the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Runs `work`, which may hold at most `charged`, and not so little that the charge wastes the GPU.
fn within<T>(case: &str, charged: Bytes, work: impl FnOnce() -> Result<T>) -> Result<T> {
    HELD.set((0, 0));
    let outcome = work();
    let peak = Bytes(HELD.get().1 as u64);
    assert!(peak <= charged && charged <= peak * 4, "{case}: took {peak}, was charged {charged}");
    outcome
}

fn costs(worker: &Worker, model: usize) -> Costs {
    worker.executor().machine().spec().models[model].costs
}

#[test]
fn passes_stay_within_their_working_memory() {
    let folder = Folder::new();
    let shapes = [("wordy", 6000, 96, true), ("untied", 3000, 96, false), ("wide", 64, 768, true)];
    for (name, vocabulary, width, is_tied) in shapes {
        let config = json!({
            "model_type": "qwen3", "vocab_size": vocabulary, "hidden_size": 128, "head_dim": 32,
            "intermediate_size": width, "num_hidden_layers": 3, "num_attention_heads": 4,
            "num_key_value_heads": 2, "tie_word_embeddings": is_tied,
        });
        folder.add_model(name, &config);
    }
    let shared = "cluster.ranks=2 cluster.sequence_parallel=2";
    for (model, more) in
        [("wordy", ""), ("untied", "actor.lora_rank=8"), ("wide", ""), ("wide", shared)]
    {
        let job = format!(
            "actor.source={model} {more} data.max_prompt_tokens=90 rollout.max_tokens=70 \
             batch.mini_batch_sequences=4"
        );
        folder.score(&job, &[Role::Actor, Role::Rollout], |worker| {
            let prompts = Vec::from_iter((0..4).map(|token| vec![token; 90]));
            worker.sync_weights()?;
            // The matrix library takes its own scratch once, at the first product.
            worker.validate(&prompts[..2], Sampling::default())?;
            let actor = costs(worker, 0);
            let engine = costs(worker, 1);
            let generate = || worker.generate(&prompts, Sampling::default());
            let batch = within(&format!("generate {job}"), engine.generate.working, generate)?;
            let forward = || worker.compute_log_prob(&batch);
            let old = within(&format!("forward {job}"), actor.forward.working, forward)?.log_probs;
            let batch = batch_around(&batch, &old);
            within(&format!("backward {job}"), actor.backward.working, || {
                worker.update_actor(&batch)
            })
            .map(drop)
        });
    }
}
