use super::{Consequence, Proposal, Text};
use crate::{Access, Change, HostCopy, Part, Placement, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "not-resident",
    consequence: Consequence::Crash,
    summary: "work on a part that is on meta, offloaded or asleep",
    explanation: "\
Work needs its parts on the GPU: the weights for a pass, the gradients and any optimizer state
for a step, an engine's weights for a sync, and its KV pool too for generation. Otherwise
PyTorch reports tensors on two devices, and an engine touches unmapped memory.

A streamed part counts as resident once it is sharded. `save`, `resume`, `fill` and the sender
of `sync via=host` work wherever the part is, as long as it exists. A phase that declares
that it reads a host copy needs that copy. A part that is offloaded in part is in neither place,
so all of these need it whole in one of them first.",
    advice: "`onload` or `wake` the part before this work",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    proposal.effects.changes.iter().find_map(|change| {
        let reason = absence(proposal, change)?;
        Some(Violation::new(Rule::NotResident, reason).on(change.part))
    })
}

fn absence(proposal: &Proposal<'_>, change: &Change) -> Option<&'static str> {
    if change.access == Access::ReadHost {
        let lacks_some = change.from.host.is_none() || change.from.host_chunks > 0;
        return lacks_some.then_some("`{part}` has no host copy: offload it first");
    }
    if change.from.is_on_card() {
        return None;
    }
    let is_needed = change.access != Access::Move
        || matches!(
            proposal.transition,
            Transition::Gather(_) | Transition::Tie(_) | Transition::RebuildBuffers(_)
        );
    // Gradients and optimizer state come into being when they are first written.
    let appears = !change.from.exists()
        && change.access == Access::Overwrite
        && matches!(change.part.part, Part::Grads | Part::Optimizer);
    if !is_needed || appears {
        return None;
    }
    let model = proposal.model(change.part.model)?;
    match change.from.placement() {
        _ if model.spec.is_engine() && !model.state.started => {
            Some("`{model}` has not been started")
        }
        _ if model.spec.is_engine() => Some("`{part}` is asleep"),
        _ if change.from.is_split() => Some("the last chunks of `{part}` are on the host"),
        Placement::Meta => Some("`{part}` is on meta: it was never loaded, or was discarded"),
        _ if works_on_host(proposal.transition, change) => None,
        Placement::Cpu(HostCopy::Shard) if model.spec.streams(change.part.part) => None,
        Placement::Cpu(HostCopy::Shard) => Some("`{part}` is on the host"),
        _ if model.spec.shards == 1 && !model.spec.streams(change.part.part) => {
            Some("`{part}` is on the host")
        }
        _ => Some("`{part}` is on the host, and not sharded yet"),
    }
}

pub(crate) fn works_on_host(transition: Transition, change: &Change) -> bool {
    match transition {
        Transition::Save { .. }
        | Transition::Resume(_)
        | Transition::Fill(_)
        | Transition::Tie(_)
        | Transition::RebuildBuffers(_) => true,
        Transition::Sync { options, .. } => options.via_host && change.access == Access::Read,
        _ => change.access == Access::ReadHost,
    }
}
