use super::{Consequence, Proposal, Text};
use crate::{Divided, Division, Facts, Part, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "indivisible",
    consequence: Consequence::Crash,
    summary: "batches, heads or meshes that do not divide among their ranks",
    explanation: "\
Shard groups must tile their pool, attention heads must split evenly under tensor or sequence
parallelism, and every data-parallel rank needs the same number of sequences. Each of its
micro-batches needs at least one. Frameworks find this out at the first reshape or the first
dispatch, after loading everything.

KV heads may instead be replicated, when the ranks are a multiple of them. The rule is applied
when a model is first loaded, sharded or started.",
    advice: "change the count or the number of ranks, so that one is a multiple of the other",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let (Transition::Load { .. } | Transition::Shard(_) | Transition::Start { .. }) =
        proposal.transition
    else {
        return None;
    };
    let model = proposal.subject?;
    let ranks = proposal.spec.pools.get(model.spec.pool.index())?.ranks;
    let mesh = Division { what: Divided::Ranks, count: ranks, among: model.spec.shards };
    let division = model.spec.divisions.iter().copied().chain([mesh]).find(|d| !d.divides())?;
    let violation = Violation::new(Rule::Indivisible, "`{model}` cannot split {facts}");
    Some(violation.on(model.id.part(Part::Weights)).with(Facts::Division(division)))
}
