use super::{Consequence, Proposal, Text};
use crate::{Part, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "mode-conflict",
    consequence: Consequence::Crash,
    summary: "hand moves of a part that streams itself, and settings that cannot work together",
    explanation: "\
A streamed part stays on the host and passes through the card a unit at a time, as under FSDP's
CPU offload. Its placement has one owner. Moving it by hand as well leaves parameters and
gradients on different devices, and fails somewhere else.

Likewise, `sync only=adapter` needs a model that trains an adapter: with full fine-tuning it
would send nothing.",
    advice: "remove the move, or stop streaming the model",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let model = proposal.subject?;
    let refuse = |part, reason| Some(Violation::new(Rule::ModeConflict, reason).on(part));
    match proposal.transition {
        Transition::Onload { .. } | Transition::Offload { .. } | Transition::Gather(_) => {
            let change = proposal.find(|change| model.spec.streams(change.part.part))?;
            refuse(change.part, "`{part}` is streamed, so it cannot also be moved by hand")
        }
        Transition::Sync { options, .. } if options.only_adapter && model.spec.own_adapter().is_none() => {
            refuse(model.id.part(Part::Weights), "`{model}` trains no adapter to send")
        }
        _ => None,
    }
}
