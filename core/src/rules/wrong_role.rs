use super::{Consequence, Proposal, Subject, Text};
use crate::machine::progress::rewrites_parameters;
use crate::{Contents, ModelId, Part, Phase, Role, Rule, SyncOptions, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "wrong-role",
    consequence: Consequence::SilentlyWrong,
    summary: "training a frozen model, or a reference that is not the original weights",
    explanation: "\
References, reward models, teachers and engines are frozen: they take no optimizer, gradients or
steps. A rollout engine gets its weights only from the actor that it serves. A reward or teacher
server makes no samples: its work is `forward`.

Reference log-probs must come from the source's weights. If they come from a trained or resumed
copy, the KL term measures the distance to the wrong policy and nothing fails. A reference may be
copied from its actor by `sync` before any step or resume. A job that replaces it later on purpose
says `refreshed = true`.",
    advice: "name the model that has this role, or declare the refresh",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    if let Transition::Run(_) = proposal.transition {
        let is_frozen =
            |id| proposal.spec.model(id).is_some_and(|m| !m.role.is_trained() && !m.refreshed);
        let change = proposal.find(|c| rewrites_parameters(c) && is_frozen(c.part.model))?;
        return refuse(change.part.model, "`{model}` is frozen, and this phase writes it");
    }
    let model = proposal.subject?;
    match proposal.transition {
        Transition::BuildOptimizer(_)
        | Transition::ResetOptimizer(_)
        | Transition::Backward { .. }
        | Transition::Clip(_)
        | Transition::Step(_)
            if !model.spec.role.is_trained() =>
        {
            refuse(model.id, "`{model}` is frozen, so it cannot be trained")
        }
        Transition::Validate(_) if model.spec.role == Role::Critic => None,
        Transition::Generate(_) | Transition::GenerateAsync(_) | Transition::Validate(_)
            if !matches!(model.spec.role, Role::Rollout | Role::Actor) =>
        {
            refuse(
                model.id,
                "`{model}` is neither a rollout engine nor the policy, so it cannot generate",
            )
        }
        Transition::Forward { purpose, .. } => pass(proposal, model, purpose),
        Transition::Sync { to, options, .. } => sync(model, proposal.model(to)?, options),
        _ => None,
    }
}

fn pass(proposal: &Proposal<'_>, model: Subject<'_>, purpose: Option<Role>) -> Option<Violation> {
    if model.spec.role == Role::Rollout {
        return refuse(model.id, "`{model}` is an engine: it generates, and runs no passes");
    }
    // With adapters, a purpose that does not match is `wrong-adapter`.
    let is_foreign =
        |role| role != model.spec.role && (role, model.spec.role) != (Role::Reference, Role::Actor);
    if purpose.is_some_and(is_foreign) && model.spec.adapters.is_empty() {
        return refuse(model.id, "`{model}` does not have the role that this pass is for");
    }
    let has_moved_on =
        matches!(model.state.part(Part::Weights).contents, Contents::Trained | Contents::Copied);
    if proposal.effects.phase == Some(Phase::ReferenceLogProbs)
        && has_moved_on
        && !model.spec.refreshed
    {
        return refuse(
            model.id,
            "`{model}` no longer holds the original weights, so it is no reference",
        );
    }
    None
}

fn sync(sender: Subject<'_>, receiver: Subject<'_>, options: SyncOptions) -> Option<Violation> {
    let is_first_copy = (sender.spec.role, receiver.spec.role) == (Role::Actor, Role::Reference);
    match receiver.spec.serves {
        Some(served) if served == sender.id => None,
        Some(_) => refuse(sender.id, "`{model}` is not the model that this engine serves"),
        None if receiver.spec.role.is_trained() => {
            refuse(receiver.id, "`{model}` is under training, and a sync would overwrite it")
        }
        None if is_first_copy && sender.state.sends_source(sender.spec, options) => None,
        None if is_first_copy && !receiver.spec.refreshed => refuse(
            receiver.id,
            "`{model}` must keep the original weights, and the actor has moved on from them",
        ),
        None if !receiver.spec.refreshed => {
            refuse(receiver.id, "`{model}` is frozen, and no refresh of it is declared")
        }
        None if !sender.spec.role.is_trained() => {
            refuse(sender.id, "`{model}` is not trained, so it has nothing to send")
        }
        None => None,
    }
}

fn refuse(model: ModelId, reason: &'static str) -> Option<Violation> {
    Some(Violation::new(Rule::WrongRole, reason).on(model.part(Part::Weights)))
}
