use super::{Consequence, Proposal, Text};
use crate::{Part, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "wrong-adapter",
    consequence: Consequence::SilentlyWrong,
    summary: "a pass under another adapter than its phase needs, or gradients through a frozen \
        adapter",
    explanation: "\
One base model can be the policy, the reference and the reward model, depending on which adapter
is on. Nothing in the tensors says which that is. A backward pass under the reward adapter
trains the reward, or nothing; one with the adapter off has nothing to train.

`forward M as=ROLE` declares what a pass is for, and is refused under an adapter of another
role.",
    advice: "run the pass under the adapter that has its role",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let model = proposal.subject?;
    let (adapter, reason) = match proposal.transition {
        Transition::Backward { adapter, .. } if adapter.of(model.spec) != model.spec.own_adapter() => {
            (adapter, "gradients would flow through `{part}` alone, and it is frozen")
        }
        Transition::Forward { adapter, purpose: Some(purpose), .. } if !model.spec.adapters.is_empty() && purpose != adapter.role(model.spec) => {
            (adapter, "this pass would run under `{part}`, which has another role")
        }
        _ => return None,
    };
    let part = adapter.of(model.spec).map_or(Part::Weights, Part::Adapter);
    Some(Violation::new(Rule::WrongAdapter, reason).on(model.id.part(part)))
}
