use super::{Consequence, Proposal, Text};
use crate::machine::ledger::at;
use crate::{Bytes, Facts, Part, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "gpu-over-budget",
    consequence: Consequence::Crash,
    summary: "a peak above a GPU's capacity",
    explanation: "\
A transition is charged its peak, not its end state: everything on the GPU, what it adds, and
its buffers and working memory. Nothing is credited until it has really been freed.

The first step is often not the worst. Adam's state appears only inside the first `step`, so a
job can start, train once, and fail at the next wake. Under PyTorch's allocator, freed blocks
stay cached until `trim`: the trainer can reuse them, and an engine cannot.

An engine must also fit its weights and a KV pool for one sequence within its own fraction.",
    advice: "offload what this phase does not use, or lower the tokens or the engine's fraction",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    outgrown_share(proposal).or_else(|| overfull_gpu(proposal))
}

fn outgrown_share(proposal: &Proposal<'_>) -> Option<Violation> {
    let Transition::Start { engine, .. } = proposal.transition else { return None };
    let spec = proposal.subject?.spec;
    let needed = spec.sizes.weights.shard + spec.sizes.kv;
    let capacity = spec.share.filter(|&share| needed > share)?;
    let reason = "within its share of the GPU, `{model}` needs {facts}";
    let facts = Facts::Budget { pool: spec.pool, needed, capacity };
    Some(Violation::new(Rule::GpuOverBudget, reason).on(engine.part(Part::Kv)).with(facts))
}

fn overfull_gpu(proposal: &Proposal<'_>) -> Option<Violation> {
    proposal.spec.each_pool().find_map(|(id, pool)| {
        let demand = at(&proposal.effects.demands, id);
        let needed = proposal.effects.gpu_peak(id);
        // A GPU that is already too full must still be able to get rid of things.
        if needed.fits(pool.capacity) || demand.trainer + demand.engines == Bytes::ZERO {
            return None;
        }
        let facts =
            Facts::Budget { pool: id, needed, capacity: pool.capacity.unwrap_or(Bytes::MAX) };
        Some(Violation::new(Rule::GpuOverBudget, "each GPU needs {facts}").with(facts))
    })
}
