use super::{Consequence, Proposal, Text};
use crate::{CardCopy, Part, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "left-gathered",
    consequence: Consequence::Crash,
    summary: "any other transition of a model, or another phase, while it is still gathered",
    explanation: "\
A gathered model holds a whole copy on every GPU. It is meant to last for one sync, forward
pass, generation or save. Left there, it takes the memory that the next phase was sized for, an
offload frees only the shard, and a step updates a shard that the copy no longer matches.

Its adapter may be merged and unmerged meanwhile. Moves of other models, such as waking the
engine's weights, may run in between.",
    advice: "`reshard` the model as soon as the work that needed it whole is done",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let may_stay_gathered = matches!(
        proposal.transition,
        Transition::Sync { .. }
            | Transition::Forward { .. }
            | Transition::Save { .. }
            | Transition::Generate(_)
            | Transition::Validate(_)
            | Transition::Merge(_)
            | Transition::Unmerge(_)
            | Transition::Gather(_)
            | Transition::Reshard(_)
            | Transition::Wait(_)
    );
    let (id, _) = proposal.spec.each_model().map(|(id, _)| id).zip(&proposal.state.models).find(
        |&(id, state)| {
            state.part(Part::Weights).card == Some(CardCopy::Gathered)
                && if proposal.transition.model() == Some(id) {
                    !may_stay_gathered
                } else {
                    proposal.effects.phase.is_some()
                }
        },
    )?;
    Some(
        Violation::new(Rule::LeftGathered, "`{model}` is still gathered")
            .on(id.part(Part::Weights)),
    )
}
