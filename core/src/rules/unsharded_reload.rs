use super::{Consequence, Proposal, Text};
use crate::{CardCopy, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "unsharded-reload",
    consequence: Consequence::Crash,
    summary: "putting a model that is meant to be sharded, and is not yet, whole onto a GPU",
    explanation: "\
Many trainers shard late, inside `train()`. Start-up code that offloads the model to make room
for the engine and then loads it back therefore moves all of it, not a shard, onto each GPU. A
70 GB actor dies there with an out-of-memory error that points at the engine.

The move is refused even if it would fit, since the same code will meet a larger model. A whole
model on a GPU is fine when it has one shard, or as a declared `gather`.",
    advice: "shard the model first: `shard` itself puts each rank's rows on its GPU",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let Transition::Onload { .. } = proposal.transition else { return None };
    proposal.subject.filter(|model| model.spec.shards > 1)?;
    let change = proposal.find(|change| change.to.card == Some(CardCopy::Whole))?;
    let reason = "`{model}` is not sharded yet, so all of it would land on each GPU";
    Some(Violation::new(Rule::UnshardedReload, reason).on(change.part))
}
