use super::{Consequence, Proposal, Text};
use crate::{AdapterChoice, ModelSpec, Part, Rule, Transition, Violation};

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
role. An actor with its adapters off is the reference, unless one of its adapters has that role.

While an adapter is merged it cannot be switched off, swapped or trained. An engine that was sent
merged weights cannot be sent the adapter alone afterwards, since it would apply it twice.",
    advice: "run the pass under the adapter that has its role, and `unmerge` first",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    misfit(proposal).or_else(|| merged(proposal))
}

fn merged(proposal: &Proposal<'_>) -> Option<Violation> {
    let refuse = |part, reason| Some(Violation::new(Rule::WrongAdapter, reason).on(part));
    let merged = |id| proposal.model(id).filter(|model| model.state.merged);
    if let Some(engine) = proposal.transition.adapter_receiver(proposal.spec) {
        let reason =
            "`{model}` holds merged or outdated base weights, which the adapter does not fit";
        return refuse(merged(engine)?.id.part(Part::Weights), reason);
    }
    let change = proposal.find(|change| {
        merged(change.part.model).is_some_and(|model| match proposal.transition {
            Transition::Forward { adapter, .. } => {
                adapter.of(model.spec) != model.spec.own_adapter()
            }
            Transition::Backward { .. } | Transition::Step(_) | Transition::Resume(_) => true,
            Transition::Run(_) => change.writes() && change.part.part.is_parameters(),
            _ => false,
        }) && proposal.spec.model(change.part.model).is_some_and(|model| !model.is_engine())
    })?;
    refuse(change.part, "the adapter of `{model}` is still merged into its weights")
}

fn misfit(proposal: &Proposal<'_>) -> Option<Violation> {
    let model = proposal.subject?;
    let (adapter, reason) = match proposal.transition {
        Transition::Backward { adapter, .. }
            if adapter.of(model.spec) != model.spec.own_adapter() =>
        {
            (adapter, "gradients would flow through `{part}` alone, and it is frozen")
        }
        Transition::Forward { adapter, purpose: Some(purpose), .. }
            if !model.spec.adapters.is_empty() && purpose != adapter.role(model.spec) =>
        {
            (adapter, "this pass would run under `{part}`, which has another role")
        }
        Transition::Forward { adapter: AdapterChoice::Off, .. } if base_has_no_role(model.spec) => {
            (
                AdapterChoice::Off,
                "this pass would run on `{part}` alone, and an adapter has its role",
            )
        }
        _ => return None,
    };
    let part = adapter.of(model.spec).map_or(Part::Weights, Part::Adapter);
    Some(Violation::new(Rule::WrongAdapter, reason).on(model.id.part(part)))
}

/// Whether an adapter has the role that the bare weights would otherwise have.
fn base_has_no_role(model: &ModelSpec) -> bool {
    let role = AdapterChoice::Off.role(model);
    model.adapters.iter().any(|adapter| adapter.role == role)
}
