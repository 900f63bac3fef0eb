use super::{Consequence, Proposal, Text};
use crate::machine::state::Binding;
use crate::{Part, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "step-order",
    consequence: Consequence::SilentlyWrong,
    summary: "a step with no optimizer, with missing or outdated gradients, or with no clip where \
        one is configured",
    explanation: "\
An update is one or more `backward`, then `clip` if the model has a clip norm, then `step`,
which clears the gradients. A step without gradients skips the update or only applies momentum
and decay. A `backward` after the clip makes it necessary again.

The last `backward` must not say `defer`: until gradients are reduced, each rank has only its
own, and the ranks would drift apart.

A `resume` replaces the weights and leaves the gradients, which then belong to other weights.
They must be discarded before the next update.",
    advice: "order the update as `backward`, `clip`, `step`, with `build-optimizer` in init",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let (Transition::Backward { .. } | Transition::Clip(_) | Transition::Step(_)) =
        proposal.transition
    else {
        return None;
    };
    let model = proposal.subject?;
    let is_step = proposal.transition == Transition::Step(model.id);
    let (part, reason) = if is_step && model.state.optimizer == Binding::None {
        (Part::Optimizer, "`{model}` has no optimizer")
    } else if model.state.grads_stale {
        (Part::Grads, "`{part}` are from before the `resume`: discard them first")
    } else if let Transition::Backward { .. } = proposal.transition {
        return None;
    } else if !model.state.part(Part::Grads).has_values() {
        (Part::Grads, "`{model}` has no gradients")
    } else if model.state.grads_unreduced {
        (
            Part::Grads,
            "the gradients of `{model}` have not been reduced: its last `backward` deferred that",
        )
    } else if is_step && model.spec.clipped && !model.state.grads_clipped {
        (Part::Grads, "the gradients of `{model}` have not been clipped")
    } else {
        return None;
    };
    Some(Violation::new(Rule::StepOrder, reason).on(model.id.part(part)))
}
