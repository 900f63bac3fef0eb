//! The live bytes of a simulated pass, and the highest that they have been.

use shardlock_core::Bytes;

use crate::memory::{Moment, Peak, Term};

/// The highest moments of a pass.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Heights {
    pub(super) peak: Peak,
    /// The most that activations and logits take, whenever that is.
    pub(super) working: Bytes,
    /// The most that each term takes, whenever that is.
    pub(super) each_term: Peak,
}

pub(super) struct Tracker {
    live: Peak,
    /// The sum of `live`, and that of `heights.peak`. They are wide so that they never saturate.
    live_total: u128,
    peak_total: u128,
    pub(super) heights: Heights,
    /// The input of the last reduction, where that lives until the next one starts.
    pub(super) reduce_input: Bytes,
}

impl Tracker {
    pub(super) fn new(live: Peak) -> Self {
        Self {
            live,
            live_total: live.terms().map(|(_, bytes)| u128::from(bytes.0)).sum(),
            peak_total: 0,
            heights: Heights::default(),
            reduce_input: Bytes::ZERO,
        }
    }

    pub(super) fn set(&mut self, term: Term, bytes: Bytes) {
        let before = std::mem::replace(&mut self.live[term], bytes);
        self.live_total = self.live_total - u128::from(before.0) + u128::from(bytes.0);
    }

    pub(super) fn held(&self, term: Term) -> Bytes {
        self.live[term]
    }

    pub(super) fn hold(&mut self, term: Term, bytes: Bytes) {
        self.set(term, self.live[term] + bytes);
    }

    pub(super) fn free(&mut self, term: Term, bytes: Bytes) {
        self.set(term, self.live[term] - bytes);
    }

    /// Records a moment at which `passing` is held beside what is live.
    pub(super) fn note(&mut self, moment: Moment, passing: &[(Term, Bytes)]) {
        let mut total = self.live_total;
        let mut working = self.live.working();
        for &(term, bytes) in passing {
            total += u128::from(bytes.0);
            if Term::WORKING.contains(&term) {
                working += bytes;
            }
        }
        self.heights.working = self.heights.working.max(working);
        let now = self.live.with(moment, passing);
        self.heights.each_term.raise(&now);
        if total > self.peak_total {
            self.peak_total = total;
            self.heights.peak = now;
        }
    }
}
