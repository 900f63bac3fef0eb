use super::{Consequence, Proposal, Text};
use crate::{Contents, Rule, Violation};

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
`sync only=adapter` does not bring back a dropped base.",
    advice: "`sync` the engine after it wakes, or `fill` or `resume` the model",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let change = proposal.find(|change| change.reads() && change.from.contents == Contents::Undefined)?;
    let reason = match proposal.model(change.part.model)?.spec.is_engine() {
        true => "`{part}` holds garbage: dummy, dropped or half-written weights that no full sync has replaced",
        false => "`{part}` holds garbage: it was never filled, or a failure left it half written",
    };
    Some(Violation::new(Rule::UndefinedWeights, reason).on(change.part))
}
