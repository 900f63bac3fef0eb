use super::{Consequence, Proposal, Text};
use crate::ledger::at;
use crate::{Bytes, Facts, Rule, Violation};

pub(super) const TEXT: Text = Text {
    name: "gpu-over-budget",
    consequence: Consequence::Crash,
    summary: "a peak above a card's capacity",
    explanation: "\
A transition is charged its peak, not its end state: everything on the card, what it adds, and
its buffers and working memory. Nothing is credited until it has really been freed.

The first step is often not the worst. Adam's state appears only inside the first `step`, so a
job can start, train once, and fail at the next wake. Under PyTorch's allocator, freed blocks
stay cached until `trim`: the trainer can reuse them, and an engine cannot.",
    advice: "offload what this phase does not use, or lower the tokens or the engine's fraction",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    proposal.spec.each_pool().find_map(|(id, pool)| {
        let (demand, needed) = (at(&proposal.effects.demands, id), proposal.effects.gpu_peak(id));
        // A card that is already too full must still be able to get rid of things.
        if needed.fits(pool.capacity) || demand.trainer + demand.engines == Bytes::ZERO {
            return None;
        }
        let facts = Facts::Budget { pool: id, needed, capacity: pool.capacity.unwrap_or(Bytes::MAX) };
        Some(Violation::new(Rule::GpuOverBudget, "each card needs {facts}").with(facts))
    })
}
