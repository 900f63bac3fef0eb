//! Counts that a model must split among its ranks.

use serde::{Deserialize, Serialize};

/// A count that is split among ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Division {
    /// What is counted.
    pub what: Divided,
    /// How many there are.
    pub count: u32,
    /// Among how many they are split.
    pub among: u32,
}

impl Division {
    /// Whether the count can be split so. If not, the rule `indivisible` refuses the model.
    pub const fn divides(self) -> bool {
        let Self { what, count, among } = self;
        if count == 0 || among == 0 {
            return false;
        }
        match what {
            Divided::KvHeads => count.is_multiple_of(among) || among.is_multiple_of(count),
            Divided::NonEmptyMicroBatches => count >= among,
            _ => count.is_multiple_of(among),
        }
    }
}

/// What a [`Division`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Divided {
    /// A pool's ranks, into groups.
    Ranks,
    /// Attention heads.
    Heads,
    /// KV heads, which may instead be replicated evenly.
    KvHeads,
    /// The sequences of a batch or mini-batch, among data-parallel ranks.
    Sequences,
    /// One rank's sequences, into micro-batches of one size.
    MicroBatches,
    /// One rank's sequences, among a number of micro-batches that each need at least one.
    NonEmptyMicroBatches,
    /// Layers, among the chunks of a pipeline.
    Layers,
    /// Routed experts, among expert-parallel ranks.
    Experts,
    /// The inner width of an MLP, among tensor-parallel ranks.
    Width,
    /// The rows of the embedding, likewise.
    Vocabulary,
    /// The micro-batches of a step, into the rounds of an interleaved pipeline.
    PipelineRounds,
    /// The blocks of an MLP that each have one FP8 scale, among tensor-parallel ranks.
    ScaleBlocks,
}
