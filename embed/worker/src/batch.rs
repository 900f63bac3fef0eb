//! Sequences, and how they are dealt out to ranks and micro-batches.

use std::ops::Range;

use crate::Config;

/// A number for each token of each response.
pub type PerToken = Vec<Vec<f32>>;

/// A prompt and a response to it, as token ids.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sequence {
    /// What the model was given.
    pub prompt: Vec<u32>,
    /// What it is scored on.
    pub response: Vec<u32>,
}

/// What an update learns from. Every rank is given all of it, and takes its own share.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Batch {
    /// The sequences. Those with the same prompt are cheapest side by side.
    pub sequences: Vec<Sequence>,
    /// For the actor.
    pub advantages: PerToken,
    /// The actor's, before its first update on this batch. A single update needs none.
    pub old_log_probs: Option<PerToken>,
    /// The reference's. With them, the actor's loss has a KL term.
    pub ref_log_probs: Option<PerToken>,
    /// The critic's, before its first update on this batch.
    pub values: PerToken,
    /// What the critic should have said.
    pub returns: PerToken,
}

impl Batch {
    /// A batch for the actor, with no log-probs and nothing for a critic.
    pub fn new(sequences: Vec<Sequence>, advantages: PerToken) -> Self {
        Self { sequences, advantages, ..Self::default() }
    }
}

impl Sequence {
    /// A prompt and its response.
    pub fn new(prompt: Vec<u32>, response: Vec<u32>) -> Self {
        Self { prompt, response }
    }

    /// Its length, prompt included.
    pub fn tokens(&self) -> usize {
        self.prompt.len() + self.response.len()
    }
}

/// The micro-batches that the data-parallel group `ours` runs of the `chosen` sequences.
///
/// Ranks gather each unit together, so every group runs equally many. Each can see the whole batch,
/// so they need not communicate to agree on how many.
pub(crate) fn micro_batches(
    config: &Config,
    batch: &[Sequence],
    chosen: Range<usize>,
    ours: usize,
) -> Vec<Range<usize>> {
    let each = chosen.len() / config.data_parallel();
    let share = |group| fill(config, batch, chosen.start + group * each, each);
    let count = (0..config.data_parallel()).map(|group| share(group).len()).max().unwrap_or(0);
    let mut micro = share(ours);
    while micro.len() < count {
        let largest = (0..micro.len()).max_by_key(|&index| micro[index].len()).unwrap_or(0);
        let Range { start, end } = micro[largest];
        micro.splice(largest..=largest, [start..start.midpoint(end), start.midpoint(end)..end]);
    }
    micro
}

/// `count` sequences from `first` on, in as few runs as the limits allow.
pub(crate) fn fill(
    config: &Config,
    batch: &[Sequence],
    first: usize,
    count: usize,
) -> Vec<Range<usize>> {
    let mut runs = Vec::<Range<usize>>::new();
    let mut total = 0;
    let mut longest = 0;
    for (index, sequence) in batch.iter().enumerate().skip(first).take(count) {
        total += sequence.tokens();
        longest = longest.max(sequence.tokens());
        let fits = |run: &&mut Range<usize>| {
            let tokens = if config.batch.packed { total } else { longest * (run.len() + 1) };
            let sequences_max = config.batch.micro_batch_sequences.unwrap_or(usize::MAX);
            tokens <= config.micro_tokens() && run.len() < sequences_max
        };
        if let Some(run) = runs.last_mut().filter(fits) {
            run.end += 1;
        } else {
            runs.push(index..index + 1);
            total = sequence.tokens();
            longest = sequence.tokens();
        }
    }
    runs
}
