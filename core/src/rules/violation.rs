//! A refusal, with its facts.

use core::fmt;

use crate::spec::names::Named;
use crate::{Bytes, Divided, Division, Names, PartId, PoolId, Rule};

/// Why a transition was refused.
///
/// It prints with ids. [`Names::show`] prints it with the job's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// The rule that it would break.
    pub rule: Rule,
    /// The part at fault, if there is one.
    pub part: Option<PartId>,
    /// The figures behind the verdict.
    pub facts: Facts,
    /// A sentence in which `{part}`, `{model}` and `{facts}` stand for the fields.
    reason: &'static str,
}

/// The figures behind a [`Violation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)] // Fields are described with their variant.
pub enum Facts {
    /// The rule needs none.
    None,
    /// A GPU of `pool`, or its node, would hold `needed` of its `capacity`.
    Budget { pool: PoolId, needed: Bytes, capacity: Bytes },
    /// Values are more than `max_lag` trained batches old.
    Lag { max_lag: u8 },
    /// This does not divide.
    Division(Division),
    /// The GPU holds `observed` where the ledger has `expected`.
    Mismatch { expected: Bytes, observed: Bytes },
    /// `rank` refused under a rule, or else is doing something different.
    Rank { rank: u32, refused: Option<Rule> },
}

impl Violation {
    /// `ranks-diverge`, for a comparison of ranks that is not a [`Vote`](crate::Vote).
    pub const fn diverged(rank: u32) -> Self {
        crate::rules::ranks_diverge::violation(rank, None)
    }

    /// Whether this is `gpu-over-budget` for an engine's own share of the GPU, and not for the whole
    /// GPU. No move cures that.
    pub fn exceeds_engine_share(&self) -> bool {
        self.rule == Rule::GpuOverBudget && self.part.is_some()
    }

    pub(crate) const fn new(rule: Rule, reason: &'static str) -> Self {
        Self { rule, part: None, facts: Facts::None, reason }
    }

    pub(crate) const fn on(self, part: PartId) -> Self {
        Self { part: Some(part), ..self }
    }

    pub(crate) const fn with(self, facts: Facts) -> Self {
        Self { facts, ..self }
    }
}

impl Named for Violation {
    fn write(&self, names: &Names, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.reason.split(['{', '}']).try_for_each(|piece| match (piece, self.part) {
            ("part", Some(part)) => part.write(names, f),
            ("model", Some(part)) => part.model.write(names, f),
            ("facts", _) => write!(f, "{}", self.facts),
            _ => f.write_str(piece),
        })
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.rule, Names::NONE.show(self))
    }
}

impl core::error::Error for Violation {}

impl fmt::Display for Facts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::None => Ok(()),
            Self::Budget { needed, capacity, .. } => {
                write!(f, "{needed} but has {capacity}, which is {} short", needed - capacity)
            }
            Self::Lag { max_lag: 0 } => f.write_str("from before the last update"),
            Self::Lag { max_lag } => write!(f, "older than its max_lag of {max_lag} allows"),
            Self::Division(Division { what, count, among }) => match what {
                Divided::Ranks => write!(f, "{count} GPUs into groups of {among}"),
                Divided::Heads => write!(f, "{count} attention heads among {among} ranks"),
                Divided::KvHeads => write!(f, "{count} KV heads among {among} ranks"),
                Divided::Layers => write!(f, "{count} layers among {among} pipeline chunks"),
                Divided::Experts => write!(f, "{count} experts among {among} ranks"),
                Divided::Width => write!(f, "an MLP that is {count} wide among {among} ranks"),
                Divided::Vocabulary => write!(f, "a vocabulary of {count} among {among} ranks"),
                Divided::PipelineRounds => {
                    write!(f, "{count} micro-batches into rounds of {among}")
                }
                Divided::ScaleBlocks => {
                    write!(f, "an MLP of {count} FP8 blocks among {among} ranks")
                }
                Divided::Sequences => write!(f, "{count} sequences among {among} ranks"),
                Divided::MicroBatches => {
                    write!(f, "{count} sequences into micro-batches of {among}")
                }
                Divided::NonEmptyMicroBatches => {
                    write!(f, "{count} sequences of a rank among {among} micro-batches")
                }
            },
            Self::Mismatch { expected, observed } if observed > expected => {
                write!(f, "{} more than the expected {expected}", observed - expected)
            }
            Self::Mismatch { expected, observed } => {
                write!(f, "{} less than the expected {expected}", expected - observed)
            }
            Self::Rank { rank, refused: Some(rule) } => {
                write!(f, "rank {rank} refused it as {rule}")
            }
            Self::Rank { rank, refused: None } => {
                write!(f, "rank {rank} has not run the same transitions as rank 0")
            }
        }
    }
}
