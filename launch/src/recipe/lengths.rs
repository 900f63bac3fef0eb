//! How many tokens a micro-batch may hold, when a launch only bounds its sequences.

use crate::Options;

/// The low end of a sequence when nothing says how long they are: a chat template and a short
/// exchange.
pub(crate) const SHORTEST: u64 = 32;

/// The fewest and the most tokens in the fullest micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tokens {
    pub low: u64,
    pub high: u64,
}

impl Tokens {
    pub(crate) fn exactly(tokens: u64) -> Self {
        Self { low: tokens, high: tokens }
    }
}

/// What is known of the lengths of sequences, prompt and response together.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lengths {
    pub longest: u64,
    mean: Option<u64>,
    /// Each rank sorts this many sequences by length, so that the longest share a micro-batch.
    sorted_among: Option<u64>,
}

/// How a framework spreads sequences over the micro-batches of a token budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Balancing {
    /// It evens out their tokens. The budget bounds only their average.
    Tokens,
    /// It evens out their work, so those of short sequences get more tokens.
    Work,
    /// It adds micro-batches until none is over the budget.
    Strict,
}

/// The length at which verl's estimate of a sequence's work is half attention.
const ATTENTION_BREAK_EVEN: u64 = 24576;

impl Lengths {
    /// `allowed` is the most that the launch lets through.
    pub(crate) fn new(allowed: u64, options: &Options) -> Self {
        let longest = options.max_tokens.map_or(allowed, |given| given.min(allowed)).max(1);
        let mean = options.mean_tokens.map(|mean| mean.clamp(1, longest));
        Self { longest, mean, sorted_among: None }
    }

    /// The same, where each rank first sorts its `sequences` by length.
    pub(crate) fn sorted_among(self, sequences: u64) -> Self {
        Self { sorted_among: Some(sequences), ..self }
    }

    fn least(self, sequences: u64) -> u64 {
        self.mean.unwrap_or(SHORTEST.min(self.longest)).saturating_mul(sequences)
    }

    /// Sequences that are padded to the longest among them.
    pub(crate) fn padded(self, sequences: u64) -> Tokens {
        Tokens { low: self.least(sequences), high: self.longest.saturating_mul(sequences) }
    }

    /// Sequences with no padding. With a mean, the high end is one longest sequence, and the rest
    /// three standard deviations above their mean, taking a deviation as half the mean.
    /// If they were sorted, it is all that the rank has, or else every one at the longest.
    pub(crate) fn packed(self, sequences: u64) -> Tokens {
        let Tokens { low, high } = self.padded(sequences);
        let Some(mean) = self.mean else { return Tokens { low, high } };
        let others = self.sorted_among.unwrap_or(0).max(sequences).saturating_sub(1);
        let spread = (mean.saturating_mul(3) / 2).saturating_mul(others.isqrt());
        let likely =
            mean.saturating_mul(others).saturating_add(spread).saturating_add(self.longest);
        Tokens { low, high: high.min(likely) }
    }

    /// The most tokens when as many of `sequences` as `budget` allows are padded to `width`.
    pub(crate) fn padded_to(self, width: u64, sequences: u64, budget: u64) -> u64 {
        (budget / self.least(1).max(1) + 1).min(sequences).saturating_mul(width)
    }

    /// Sequences that are balanced among as few micro-batches as `budget` allows on average.
    pub(crate) fn balanced(self, sequences: u64, budget: u64, balancing: Balancing) -> Tokens {
        let all = self.packed(sequences);
        let budget = budget.max(1);
        let low = all.low / all.low.div_ceil(budget).max(1);
        let most = budget.saturating_add(self.overshoot(budget, balancing));
        Tokens { low, high: all.high.min(most).max(low) }
    }

    /// How far one micro-batch can be over the budget. Karmarkar-Karp errs by a part of a typical
    /// sequence, and the part is smaller the more of them a micro-batch holds. Evening out work adds
    /// to that: the average token costs more than one of a short sequence, by its share of attention.
    fn overshoot(self, budget: u64, balancing: Balancing) -> u64 {
        let typical = self.mean.unwrap_or(self.longest);
        let for_tokens = (typical.saturating_mul(typical) / budget).min(typical / 2);
        let for_work =
            budget.saturating_mul(typical) / ATTENTION_BREAK_EVEN.saturating_add(typical);
        let overshoot = match balancing {
            Balancing::Tokens => for_tokens,
            Balancing::Work => for_tokens.saturating_add(for_work / 2),
            Balancing::Strict => 0,
        };
        overshoot.min(self.longest)
    }

    /// The fewest micro-batches that [`Self::balanced`] makes.
    pub(crate) fn least_balanced_count(self, sequences: u64, budget: u64) -> u64 {
        self.least(sequences).div_ceil(budget.max(1)).clamp(1, sequences.max(1))
    }

    /// The most micro-batches that [`Self::balanced`] makes, none of which is empty.
    pub(crate) fn balanced_count(self, sequences: u64, budget: u64) -> u64 {
        self.packed(sequences).high.div_ceil(budget.max(1)).clamp(1, sequences.max(1))
    }
}

/// A count of micro-batches or optimizer steps, as a job file holds it.
pub(crate) fn job_count(count: u64) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lengths(mean_tokens: Option<u64>, max_tokens: Option<u64>) -> Lengths {
        Lengths::new(1000, &Options { mean_tokens, max_tokens, ..Options::default() })
    }

    #[test]
    fn what_the_user_knows_narrows_the_range() {
        let range = |low, high| Tokens { low, high };
        assert_eq!(lengths(None, None).packed(101), range(3232, 101_000));
        assert_eq!(lengths(Some(200), None).packed(101), range(20_200, 24_000));
        assert_eq!(lengths(Some(200), None).padded(101), range(20_200, 101_000));
        assert_eq!(lengths(Some(200), Some(200)).packed(101), range(20_200, 20_200));
        assert_eq!(lengths(None, Some(5000)).balanced(2, 8000, Balancing::Work), range(64, 2000));
    }

    #[test]
    fn the_longest_share_a_micro_batch_once_they_are_sorted() {
        let known = lengths(Some(200), None);
        assert_eq!(known.packed(10).high, 3700);
        assert_eq!(known.sorted_among(101).packed(10), Tokens { low: 2000, high: 10_000 });
        assert_eq!(known.sorted_among(101).packed(50).high, known.packed(101).high);
    }

    #[test]
    fn a_budget_is_overshot_by_less_than_a_sequence() {
        let high = |balancing| lengths(Some(200), None).balanced(100, 8000, balancing).high;
        let all = [Balancing::Strict, Balancing::Tokens, Balancing::Work];
        assert_eq!(all.map(high), [8000, 8005, 8037]);
    }

    #[test]
    fn micro_batches_are_counted_at_the_high_end() {
        assert_eq!(lengths(None, None).balanced_count(100, 8000), 13);
        assert_eq!(lengths(Some(200), Some(200)).balanced_count(100, 8000), 3);
        assert_eq!(lengths(None, None).balanced_count(4, 10), 4);
    }
}
