use super::{Consequence, Proposal, Subject, Text};
use crate::machine::lifecycle::Meaningless;
use crate::machine::state::Binding;
use crate::{CardCopy, HostCopy, Part, PartState, Placement, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "illegal-transition",
    consequence: Consequence::Crash,
    summary: "a move that is not valid in the part's current state",
    explanation: "\
A model is loaded from meta, sharded once, and then moved between host and GPU. An engine is
started once, and then sleeps and wakes. Anything else has no meaning: loading or sharding
twice, onloading what was never loaded, offloading an engine, waking a model, merging an
adapter twice, or reloading a checkpoint that was never saved.

Moves that find nothing to do are not errors: `onload`, `offload`, `gather`, `reshard`, `backup`,
`abort`, `wait` and `trim` may be repeated, and may name an optimizer that has no state yet.",
    advice: "remove the transition, or use the one that the part's placement allows",
};

const fn illegal(reason: &'static str) -> Violation {
    Violation::new(Rule::IllegalTransition, reason)
}

pub(crate) const UNKNOWN_TICKET: Violation = illegal("this ticket is not open on this machine");
pub(crate) const TOO_MANY_TICKETS: Violation = illegal("too many tickets are open: end one first");

pub(crate) const fn meaningless(why: Meaningless) -> Violation {
    illegal(match why {
        Meaningless::UnknownId => "it names a model, part or phase that the job does not have",
        Meaningless::TooManyParts => "too many copies are pending: wait for some of them by name",
    })
}

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let model = proposal.subject?;
    let refuse = |part, reason| Some(illegal(reason).on(part));
    let verb_fault = if model.spec.is_engine() {
        engine_fault(proposal.transition, model)
    } else {
        model_fault(proposal, model)
    };
    if let Some(reason) = verb_fault {
        return refuse(model.id.part(Part::Weights), reason);
    }
    let mut own = proposal.effects.changes.iter().filter(|change| change.part.model == model.id);
    own.find_map(|change| {
        refuse(change.part, edge_fault(proposal.transition, change.part.part, change.from)?)
    })
}

fn engine_fault(transition: Transition, engine: Subject<'_>) -> Option<&'static str> {
    let started = engine.state.started;
    match transition {
        Transition::Forward { .. } if engine.spec.server => None,
        Transition::Reload { checkpoint: true, .. } if engine.spec.server => {
            Some("`{model}` serves no actor, so it has no checkpoint to read")
        }
        Transition::Reload { checkpoint: true, .. } if engine.state.checkpoint.is_none() => {
            Some("the actor of `{model}` has saved no checkpoint for it to read")
        }
        Transition::Start { .. } if started => Some("`{model}` has already been started"),
        Transition::Sleep { .. } | Transition::Release { .. } | Transition::Wake { .. }
            if !started =>
        {
            Some("`{model}` has not been started")
        }
        Transition::Start { .. }
        | Transition::Sleep { .. }
        | Transition::Wake { .. }
        | Transition::Release { .. }
        | Transition::Generate(_)
        | Transition::GenerateAsync(_)
        | Transition::Abort(_)
        | Transition::Validate(_)
        | Transition::Reload { .. }
        | Transition::RebuildBuffers(_)
        | Transition::Wait(_) => None,
        _ if engine.spec.server => Some(
            "`{model}` is a server, which only starts, sleeps, wakes, reloads and runs `forward`",
        ),
        _ => {
            Some("`{model}` is an engine, which only starts, sleeps, wakes, reloads and generates")
        }
    }
}

fn model_fault(proposal: &Proposal<'_>, model: Subject<'_>) -> Option<&'static str> {
    match proposal.transition {
        Transition::Start { .. }
        | Transition::Sleep { .. }
        | Transition::Wake { .. }
        | Transition::Release { .. }
        | Transition::Reload { .. } => {
            Some("`{model}` is not an engine: it is loaded, offloaded and onloaded")
        }
        Transition::GenerateAsync(_) | Transition::Abort(_) => {
            Some("`{model}` is not an engine, so it cannot generate while other work goes on")
        }
        Transition::Pause(_) | Transition::Unpause(_) if !model.spec.has_trainer_process() => {
            Some("`{model}` has no process of its own: name the model that it swaps into")
        }
        Transition::Merge(_) if model.state.merged => {
            Some("the adapter of `{model}` is already merged")
        }
        Transition::Unmerge(_) if !model.state.merged => {
            Some("the adapter of `{model}` is not merged")
        }
        Transition::Sync { options, .. } if options.only_adapter && options.only_weights => {
            Some("a sync of `{model}` cannot leave out both its weights and its adapter")
        }
        Transition::ResetOptimizer(_) if model.state.optimizer == Binding::None => {
            Some("`{model}` has no optimizer to reset")
        }
        Transition::Sync { to, options, .. }
            if options.only_adapter && proposal.spec.model(to)?.serves.is_none() =>
        {
            Some("only a rollout engine can take the adapter of `{model}` alone")
        }
        _ => None,
    }
}

fn edge_fault(transition: Transition, part: Part, from: PartState) -> Option<&'static str> {
    let is_sharded =
        from.host == Some(HostCopy::Shard) || from.card.is_some_and(|copy| copy != CardCopy::Whole);
    match transition {
        Transition::Load { .. } if from.exists() => Some("`{part}` is already loaded"),
        Transition::Shard(_) if is_sharded => Some("`{part}` is already sharded"),
        Transition::OffloadChunks { .. } if from.card == Some(CardCopy::Whole) => {
            Some("`{part}` has no chunks until it is sharded")
        }
        Transition::Onload { .. }
            if part.is_parameters() && from.placement() == Placement::Meta =>
        {
            Some("`{part}` is on meta, so there is nothing to bring to the GPU")
        }
        _ => None,
    }
}
