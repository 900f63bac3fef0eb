//! The search for settings with which a job fits, for job files and launches alike.
//!
//! A [`Space`] lists its [`Tunable`] settings and scores any set of changes to them. The search
//! sees only numbers: a [`Pick`] is "choice 3 of tunable 1". Every result has been scored, so a
//! wrong guess about how memory responds can miss a fix, but never offers one that fails.

mod cheapest;
mod job;
pub mod layout;
pub mod rates;
mod search;

use std::collections::BTreeSet;

use shardlock_core::{Bytes, Rule, Violation};
use shardlock_job::End;

pub use job::{Adjustment, adjustments};
pub use search::Search;

use crate::{Finding, Report, Severity, Verdict};

/// Settings that can be changed, and what comes of changing them.
pub trait Space {
    /// The settings. A [`Pick`] refers to one by its position here.
    fn tunables(&self) -> Vec<Tunable>;

    /// Checks the job with `picks` made, or gives `None` if that is no valid job. The score may be
    /// incomplete if its verdict is worse than `goal`.
    fn score(&self, picks: &[Pick], goal: Verdict) -> Option<Score>;
}

/// What a change costs the user, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ChangeKind {
    /// Where things stay between phases. It costs only transfer time.
    Placement,
    /// The size of a micro-batch.
    Batch,
    /// An engine's fraction of the GPU.
    Fraction,
    /// How the work is divided among GPUs.
    Layout,
    /// The precision of stored weights, which changes what is learnt.
    Precision,
    /// The number of GPUs.
    Cluster,
}

impl ChangeKind {
    /// Whether a later choice hardly ever needs more GPU memory than an earlier one, and breaks
    /// nothing else.
    fn only_saves(self) -> bool {
        matches!(self, Self::Placement | Self::Batch)
    }
}

/// One setting. Its choices are numbered from the one that takes most memory on a GPU to the one
/// that takes least.
#[derive(Clone, Debug)]
pub struct Tunable {
    kind: ChangeKind,
    choices: usize,
    probing: Probing,
}

/// How the choices of one setting are searched.
#[derive(Clone, Debug)]
enum Probing {
    /// These choices, one after another.
    InTurn(Vec<usize>),
    /// By bisection: if a choice fits, so do all later ones.
    Bisect,
    /// By bisection from one side: early choices overflow the GPU, and late ones starve an engine.
    BisectWindow,
    /// By doubling from this choice, which keeps what divided dividing, and then by bisection.
    Double(usize),
}

impl Tunable {
    /// A setting of which the choices `nearest_first` are tried in that order.
    pub fn listed(kind: ChangeKind, choices: usize, nearest_first: Vec<usize>) -> Self {
        Self { kind, choices, probing: Probing::InTurn(nearest_first) }
    }

    /// The size of a micro-batch.
    pub fn batch(choices: usize) -> Self {
        Self { kind: ChangeKind::Batch, choices, probing: Probing::Bisect }
    }

    /// An engine's fraction of the GPU.
    pub fn fraction(choices: usize) -> Self {
        Self { kind: ChangeKind::Fraction, choices, probing: Probing::BisectWindow }
    }

    /// A number of nodes above `now` and up to `most`. The number of a choice is that of its nodes.
    pub fn nodes(now: usize, most: usize) -> Self {
        let choices = most.saturating_add(1);
        Self { kind: ChangeKind::Cluster, choices, probing: Probing::Double(now.max(1)) }
    }
}

/// One choice of one [`Tunable`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pick {
    /// Its position in [`Space::tunables`].
    pub tunable: usize,
    /// The number of the choice.
    pub choice: usize,
}

/// How a job does. Less is better in every field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Score {
    /// Its verdict.
    pub verdict: Verdict,
    /// What the verdict would be if only an engine that is too large for its fraction counted.
    pub engine_verdict: Verdict,
    /// What it would be if no overflow of a GPU counted.
    pub rule_verdict: Verdict,
    /// By how much its phases exceed the GPU less the headroom.
    pub excess: Bytes,
    /// What a step costs, in any one unit.
    pub cost: u64,
    /// How many keys the user would have to change.
    pub edits: usize,
}

impl Score {
    /// The score of no job at all, to [`add`](Self::add) others to.
    pub const ZERO: Self = Self {
        verdict: Verdict::Ok,
        engine_verdict: Verdict::Ok,
        rule_verdict: Verdict::Ok,
        excess: Bytes::ZERO,
        cost: 0,
        edits: 0,
    };

    /// The score of a checked job whose phases should each stay within `limit` on a GPU at `end`.
    /// Its cost is the bytes that one rank's host link carries in a step.
    pub fn of(report: &Report, end: End, limit: Bytes) -> Self {
        // The allocator's cache carries one phase's peak into the next, and it counts once.
        let peaks: BTreeSet<Bytes> =
            report.usage(end).phases.iter().map(|phase| phase.peak.bytes).collect();
        Self {
            verdict: report.verdict,
            engine_verdict: verdict_by(report, Violation::exceeds_engine_share),
            rule_verdict: verdict_by(report, |violation| violation.rule != Rule::GpuOverBudget),
            excess: peaks.into_iter().map(|peak| peak - limit).sum(),
            cost: report.traffic_per_step().total().0,
            edits: 0,
        }
    }

    /// Adds the score of another job that must pass too, such as the same launch under another
    /// version.
    pub fn add(&mut self, other: Self) {
        self.verdict = self.verdict.max(other.verdict);
        self.engine_verdict = self.engine_verdict.max(other.engine_verdict);
        self.rule_verdict = self.rule_verdict.max(other.rule_verdict);
        self.excess += other.excess;
        self.cost = self.cost.saturating_add(other.cost);
    }
}

/// The verdict by only those findings that `count`.
fn verdict_by(report: &Report, count: impl Fn(&Violation) -> bool) -> Verdict {
    let verdict = |finding: &Finding| match finding.severity {
        Severity::Error => Verdict::Fails,
        Severity::Risk => Verdict::AtRisk,
        Severity::Tolerated => Verdict::Ok,
    };
    let counted = report.findings.iter().filter(|finding| count(&finding.violation));
    counted.map(verdict).max().unwrap_or(Verdict::Ok)
}
