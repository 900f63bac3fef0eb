use super::{Consequence, Proposal, Text};
use crate::{Facts, Rule, Violation};

pub(super) const TEXT: Text = Text {
    name: "ranks-diverge",
    consequence: Consequence::Hang,
    summary: "ranks that would issue different collectives",
    explanation: "\
A collective waits for every rank. If one rank skips a pass, runs an extra micro-batch or raises
an error, the others wait until a watchdog kills them, far from the cause.

Ranks therefore exchange a vote first: their verdict, and a digest of every transition so far.
Any difference is an error on all of them.",
    advice: "make the decision on one rank and broadcast it, or agree on the largest count",
};

/// One rank's view cannot show this. [`Vote::tally`](crate::Vote::tally) finds it.
pub(super) fn check(_: &Proposal<'_>) -> Option<Violation> {
    None
}

pub(crate) const fn violation(rank: u32, refused: Option<Rule>) -> Violation {
    Violation::new(Rule::RanksDiverge, "{facts}").with(Facts::Rank { rank, refused })
}
