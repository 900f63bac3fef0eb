use super::{Consequence, Proposal, Text};
use crate::{Part, Rule, Violation};

pub(super) const TEXT: Text = Text {
    name: "broken-tie",
    consequence: Consequence::SilentlyWrong,
    summary: "using tied weights that were materialised from meta and not tied again",
    explanation: "\
Giving storage to a model on meta makes a separate tensor for each name, so a tied embedding and
head become two. A checkpoint holds only one of them. The other keeps garbage, or the two drift
apart in training.

A model that was loaded and then sharded keeps its ties.",
    advice: "`tie` the model after sharding it from meta",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let is_untied = |id| proposal.model(id).is_some_and(|model| model.state.untied);
    let change =
        proposal.find(|c| c.reads() && c.part.part == Part::Weights && is_untied(c.part.model))?;
    let reason = "`{model}` was sharded from meta, which separated its tied weights";
    Some(Violation::new(Rule::BrokenTie, reason).on(change.part))
}
