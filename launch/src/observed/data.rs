//! Serialised, this is the `observed` of `--json`.

use serde::Serialize;
use shardlock_core::{Bytes, Names};

use crate::logs::{Failure, FailureKind, LoggedRun};

/// What a log shows of its run. A figure that it does not have is `None`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Observed {
    /// The log, as it was named.
    pub log: String,
    /// The run's position in the log, from 1.
    pub run: usize,
    /// How many runs the log holds.
    pub runs: usize,
    /// The last training step that it completed.
    pub steps: Option<u64>,
    /// The largest of the steps' mean prompt and mean response together.
    pub mean_tokens: Option<u64>,
    /// The longest prompt and the longest response together.
    pub max_tokens: Option<u64>,
    /// False if those two are of responses alone.
    pub includes_prompts: bool,
    /// The peak of PyTorch's live tensors, as the framework logs it.
    pub torch_allocated_bytes: Option<Bytes>,
    /// The peak of what PyTorch's allocator held.
    pub torch_reserved_bytes: Option<Bytes>,
    /// The fullest that a snapshot found the GPU.
    pub gpu_used_bytes: Option<Bytes>,
    /// The size of a GPU.
    pub gpu_memory_bytes: Option<Bytes>,
    /// The most that a node had in use after an update.
    pub host_used_bytes: Option<Bytes>,
    /// The engine's weights on one GPU.
    pub engine_weights_bytes: Option<Bytes>,
    /// Its KV pool on one GPU.
    pub engine_kv_bytes: Option<Bytes>,
    /// The tokens that the pool holds.
    pub engine_kv_tokens: Option<u64>,
    /// How the run died, if that was of memory or by a kill.
    pub failure: Option<FailureReport>,
    /// Where the prediction for that run is at odds with the log.
    pub disagreements: Vec<String>,
}

/// How a run died.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FailureReport {
    /// What ran out.
    pub kind: FailureKind,
    /// The phase, if a traceback shows it.
    pub phase: Option<String>,
    /// The step that was under way; 0 is init.
    pub step: Option<u64>,
    /// What it asked for.
    pub requested_bytes: Option<Bytes>,
    /// What was free.
    pub free_bytes: Option<Bytes>,
    /// The line of the error.
    pub line: usize,
    /// Who held the memory by the error's own account, largest first.
    pub holders: Vec<Held>,
    /// Who holds it in that phase by the prediction, largest first.
    pub predicted_holders: Vec<Held>,
}

/// One holder's share.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Held {
    /// Who.
    pub holder: String,
    /// How much.
    pub bytes: Bytes,
}

impl Observed {
    /// All that `log` shows without any prediction.
    pub fn of(log: &LoggedRun) -> Self {
        let LoggedRun { extremes, readings, .. } = log;
        Self {
            log: log.path.to_string(),
            run: log.number,
            runs: log.runs,
            steps: log.steps_done(),
            mean_tokens: extremes.mean_tokens(),
            max_tokens: extremes.max_tokens(),
            includes_prompts: extremes.has_mean_prompt || extremes.has_longest_prompt(),
            torch_allocated_bytes: extremes.allocated,
            torch_reserved_bytes: extremes.reserved,
            gpu_used_bytes: readings.gpu_used,
            gpu_memory_bytes: log.gpu_memory(),
            host_used_bytes: extremes.host_used,
            engine_weights_bytes: readings.engine_weights,
            engine_kv_bytes: readings.engine_kv,
            engine_kv_tokens: readings.engine_kv_tokens,
            failure: log.failure.as_ref().map(FailureReport::of),
            disagreements: Vec::new(),
        }
    }
}

impl FailureReport {
    fn of(failure: &Failure) -> Self {
        let held =
            |(holder, bytes): &(String, Bytes)| Held { holder: holder.clone(), bytes: *bytes };
        Self {
            kind: failure.kind,
            phase: failure.phase.map(|phase| Names::default().show(&phase).to_string()),
            step: failure.step,
            requested_bytes: failure.requested,
            free_bytes: failure.free,
            line: failure.line,
            holders: failure.holders.iter().map(held).collect(),
            predicted_holders: Vec::new(),
        }
    }
}
