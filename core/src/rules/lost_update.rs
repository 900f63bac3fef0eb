use super::{Consequence, Proposal, Text};
use crate::{Contents, Part, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "lost-update",
    consequence: Consequence::SilentlyWrong,
    summary: "discarding the only copy of trained state",
    explanation: "\
Trained parameters and optimizer state exist nowhere else until they are saved. `discard`,
`load` and `fill` throw them away, and so does building the optimizer a second time. Training
then carries on from an older point.

After a save they may go, but they must come back by `resume`: a trained model that was read
from its source again is refused at its next use, and an optimizer that lost its state at its
next `step`. Gradients may always be discarded, and `reset-optimizer` and `resume` replace state
on purpose.

A `resume` before `build-optimizer` reads no optimizer state, so the next `step` or `save` is
refused until the model is resumed again. So is a `step` after resuming from a save that was made
without its optimizer's state. `reset-optimizer` says that a fresh optimizer is meant.",
    advice: "`offload` the part instead, or `save` first and `resume` afterwards",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let refuse = |part, reason| Some(Violation::new(Rule::LostUpdate, reason).on(part));
    if discards(proposal.transition) {
        let change = proposal.find(|change| {
            change.from.contents == Contents::Trained
                && change.to.contents != Contents::Trained
                && change.part.part != Part::Grads
        })?;
        return refuse(change.part, "`{part}` is the only copy of what was trained");
    }
    if let Transition::Step(id) = proposal.transition
        && proposal.subject?.state.optimizer_dropped
    {
        return refuse(
            id.part(Part::Optimizer),
            "`{part}` was dropped and not resumed, so it would start from nothing",
        );
    }
    if let Transition::Step(id) | Transition::Save { model: id, .. } = proposal.transition
        && proposal.subject?.state.optimizer_unread
    {
        return refuse(
            id.part(Part::Optimizer),
            "`{model}` was resumed before its optimizer was built, so `{part}` was not read: \
             `resume` after `build-optimizer`, or `reset-optimizer` to do without it",
        );
    }
    let change = proposal.find(|change| {
        change.reads()
            && change.from.contents == Contents::Source
            && proposal.model(change.part.model).is_some_and(|model| {
                // A declared phase may have trained the base, and never the adapter.
                let base = model.state.part(Part::Weights).contents;
                model.state.trained
                    && !matches!(base, Contents::Trained | Contents::Copied)
                    && (model.spec.role.is_trained() || model.spec.refreshed)
                    && model.spec.trained_part() == change.part.part
            })
    })?;
    refuse(change.part, "`{part}` was read from its source again, without what was trained since")
}

/// Whether `transition` throws values away without meaning to replace them by newer ones.
pub(super) fn discards(transition: Transition) -> bool {
    matches!(
        transition,
        Transition::Discard(_)
            | Transition::Load { .. }
            | Transition::Fill(_)
            | Transition::BuildOptimizer(_)
    )
}
