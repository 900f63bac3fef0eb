use super::{Consequence, Proposal, Text};
use crate::{Bytes, Part, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "mode-conflict",
    consequence: Consequence::Crash,
    summary: "moving a part that CPU offload already manages, and settings that cannot work \
        together",
    explanation: "\
A streamed part stays on the host and passes through the GPU a unit at a time, as under FSDP's
CPU offload. Its placement has one owner. Moving it by hand as well leaves parameters and
gradients on different devices, and fails somewhere else.

Likewise, `merge` and `sync only=adapter` need a model that trains an adapter. And FSDP1 under
CPU offload replaces gradients where it should add to them, so there every `backward` of a step
but the last must say `defer`.

A model that `swaps_into` another takes turns with it in one buffer, so their weights are never on
the GPU together.

`offload chunks=N` needs a job with an `offload_chunk`, and a model with no `backups`, swapping or
Megatron buffers.",
    advice: "remove the move, or change the setting that it conflicts with",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    conflicting_setting(proposal).or_else(|| occupied_buffer(proposal))
}

fn occupied_buffer(proposal: &Proposal<'_>) -> Option<Violation> {
    let entering = proposal.find(|it| it.part.part == Part::Weights && it.takes_card())?;
    let others = proposal.spec.swapped_with(entering.part.model);
    let occupant = others
        .map(|(other, _)| other.part(Part::Weights))
        .find(|&weights| proposal.state.part(weights).card.is_some())?;
    let reason = "`{model}` is still in the buffer that these weights swap into: offload it first";
    Some(Violation::new(Rule::ModeConflict, reason).on(occupant))
}

fn conflicting_setting(proposal: &Proposal<'_>) -> Option<Violation> {
    let model = proposal.subject?;
    let refuse = |part, reason| Some(Violation::new(Rule::ModeConflict, reason).on(part));
    match proposal.transition {
        Transition::Onload { .. } | Transition::Offload { .. } | Transition::Gather(_) => {
            let change = proposal.find(|change| model.spec.streams(change.part.part))?;
            refuse(change.part, "`{part}` is streamed, so it cannot also be moved by hand")
        }
        Transition::OffloadChunks { part, .. }
            if !model.spec.is_engine() && !proposal.spec.moves_in_chunks(part) =>
        {
            let has_chunks = proposal.spec.placed(model.id)?.1.offload_chunk > Bytes::ZERO;
            if has_chunks {
                refuse(
                    part,
                    "`{part}` only moves whole, as it is streamed or in a framework's own buffer",
                )
            } else {
                refuse(part, "`{part}` only moves whole, as there is no `offload_chunk`")
            }
        }
        Transition::Sync { options, .. }
            if options.only_adapter && model.spec.own_adapter().is_none() =>
        {
            refuse(model.id.part(Part::Weights), "`{model}` trains no adapter to send")
        }
        Transition::Merge(_) | Transition::Unmerge(_) if model.spec.own_adapter().is_none() => {
            refuse(model.id.part(Part::Weights), "`{model}` has no adapter of its own to merge")
        }
        Transition::Backward { .. }
            if model.spec.overwrites_grads
                && model.state.part(Part::Grads).has_values()
                && !model.state.grads_unreduced =>
        {
            refuse(
                model.id.part(Part::Grads),
                "as `{model}` is set up, this would replace `{part}`, not add to them",
            )
        }
        _ => None,
    }
}
