use super::{Consequence, Proposal, Text};
use crate::machine::ledger::at;
use crate::{Bytes, Facts, Rule, Violation};

pub(super) const TEXT: Text = Text {
    name: "host-over-budget",
    consequence: Consequence::Crash,
    summary: "a peak above a node's memory",
    explanation: "\
Every rank on a node draws on the same RAM. A whole copy counts once for each rank that loads
it, and a shard once for each rank. Kept host copies, an engine asleep at level 1 and staged
saves count too. The kernel's answer is to kill a process, with no traceback.

A job that states no host memory has its need reported and not judged.",
    advice: "load with `by=shard`, sleep at level 2, or onload with `host=drop`",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let needed = proposal.effects.host_peak;
    let capacity = proposal.spec.host_capacity;
    if needed.fits(capacity) {
        return None;
    }
    let (pool, _) = proposal
        .spec
        .each_pool()
        .find(|&(id, _)| at(&proposal.effects.demands, id).host > Bytes::ZERO)?;
    let facts = Facts::Budget { pool, needed, capacity: capacity.unwrap_or(Bytes::MAX) };
    Some(Violation::new(Rule::HostOverBudget, "the host of a node needs {facts}").with(facts))
}
