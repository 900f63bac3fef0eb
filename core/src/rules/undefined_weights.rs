use super::{Consequence, Proposal, Text};
use crate::{Contents, Part, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "undefined-weights",
    consequence: Consequence::SilentlyWrong,
    summary: "using weights that were never filled, were dropped by a deep sleep, or are half \
        written",
    explanation: "\
Memory can be in the right place and hold garbage: a model sharded from meta and never filled,
an engine started with dummy weights or woken from level 2, or anything that was being written
when a transition failed. Kernels run on it happily.

Only a whole write makes it defined again: `fill`, `resume`, or a `sync` of all the weights.
`sync only=adapter` does not bring back a dropped base.

Buffers such as rotary tables are in no checkpoint and no sync. Where the framework does not
restore them itself, say `derived_buffers = true`: sharding from meta and a deep sleep then lose
them until `rebuild-buffers`.",
    advice: "`sync` the engine after it wakes, or `fill` or `resume` the model",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    garbage(proposal).or_else(|| lost_buffers(proposal))
}

fn lost_buffers(proposal: &Proposal<'_>) -> Option<Violation> {
    let (Transition::Forward { .. }
    | Transition::Backward { .. }
    | Transition::Generate(_)
    | Transition::GenerateAsync(_)
    | Transition::Validate(_)
    | Transition::Run(_)) = proposal.transition
    else {
        return None;
    };
    let are_lost = |id| proposal.model(id).is_some_and(|model| model.state.buffers_lost);
    let change =
        proposal.find(|c| c.reads() && c.part.part == Part::Weights && are_lost(c.part.model))?;
    let reason =
        "the buffers of `{model}` hold garbage: nothing that restores weights restores them";
    Some(Violation::new(Rule::UndefinedWeights, reason).on(change.part))
}

fn garbage(proposal: &Proposal<'_>) -> Option<Violation> {
    let change =
        proposal.find(|change| change.reads() && change.from.contents == Contents::Undefined)?;
    let reason = if proposal.model(change.part.model)?.spec.is_engine() {
        "`{part}` holds garbage: dummy, dropped or half-written weights that no full sync has \
         replaced"
    } else {
        "`{part}` holds garbage: it was never filled, or a failure left it half written"
    };
    Some(Violation::new(Rule::UndefinedWeights, reason).on(change.part))
}
