//! How ranks divide a model and its batch.

/// The parallel layout of one model, in torchtitan's words. No degree is below 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParallelDims {
    /// Copies of the model. More than one sharded copy is HSDP.
    pub dp_replicate: u32,
    /// Ranks that share one copy of whatever the strategy shards.
    pub dp_shard: u32,
    /// Ranks that share the tokens of one micro-batch, as under Ulysses. They are drawn from the
    /// data-parallel ranks, so they add none.
    pub cp: u32,
    /// Ranks that each compute with a slice of every matrix.
    pub tp: u32,
}

impl ParallelDims {
    pub(super) fn new(dp_replicate: u32, dp_shard: u32, cp: u32, tp: u32) -> Self {
        Self {
            dp_replicate: dp_replicate.max(1),
            dp_shard: dp_shard.max(1),
            cp: cp.max(1),
            tp: tp.max(1),
        }
    }

    /// The ranks among which the attention heads are divided.
    pub fn head_ranks(self) -> u32 {
        self.cp.saturating_mul(self.tp)
    }

    /// One rank's part of a micro-batch of `tokens`.
    pub fn tokens_per_rank(self, tokens: u64) -> u64 {
        tokens.div_ceil(self.cp.max(1).into())
    }
}
