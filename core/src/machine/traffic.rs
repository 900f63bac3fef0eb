//! What a transition sends over the link between the host and the GPU.

use super::ledger::{head_left, held_size};
use crate::{Access, Bytes, Change, HostCopy, ModelSpec, Part, Pool, Spec, Traffic, Transition};

/// How many times a part crosses the link in each direction.
#[derive(Clone, Copy, Default)]
struct Crossings {
    up: u64,
    down: u64,
}

impl Crossings {
    fn once(up: bool, down: bool) -> Self {
        Self { up: up.into(), down: down.into() }
    }
}

/// What one change sends over the link of the busiest rank.
pub(super) fn traffic(
    spec: &Spec,
    model: &ModelSpec,
    pool: &Pool,
    transition: Transition,
    change: &Change,
) -> Traffic {
    if change.writes()
        && matches!(transition, Transition::Reload { .. })
        && transition.adapter_receiver(spec).is_some()
    {
        // The checkpoint holds the adapter alone.
        return Traffic { up: model.sizes.adapter, down: Bytes::ZERO };
    }
    let sent = if change.writes() { change.to } else { change.from };
    let size = held_size(model, change.part.part, sent);
    // Only one rank of a group has a `WholePerGroup` copy, so it sends everybody's rows.
    let uploaded =
        if change.from.host == Some(HostCopy::WholePerGroup) { size.whole } else { size.shard };
    let Crossings { up, down } = crossings(model, transition, change);
    if change.access != Access::Move {
        return Traffic { up: uploaded * up, down: size.shard * down };
    }
    // Only the absent chunks come up, and only those that the host lacks go down.
    let head = |chunks| head_left(model, pool, change.part.part, chunks);
    let lacking =
        if change.from.host_chunks > 0 { head(change.from.host_chunks) } else { size.shard };
    Traffic {
        up: (uploaded - head(change.from.absent_chunks)) * up,
        down: (lacking - head(change.to.host_chunks)) * down,
    }
}

fn crossings(model: &ModelSpec, transition: Transition, change: &Change) -> Crossings {
    let Change { from, to, .. } = *change;
    let ends_on_gpu = to.card.is_some();
    match transition {
        Transition::Start { dummy: false, .. } => {
            Crossings::once(change.part.part == Part::Weights, false)
        }
        Transition::Fill(_) | Transition::Resume(_) => Crossings::once(ends_on_gpu, false),
        Transition::Reload { .. } => Crossings::once(change.writes(), false),
        Transition::Save { .. } => Crossings::once(false, ends_on_gpu),
        Transition::Shard(_) if from.host.is_none() => Crossings::default(),
        // Ranks reach each other only through their GPUs, so even a streamed model passes there.
        Transition::Shard(_) if !ends_on_gpu => Crossings::once(model.shards > 1, model.shards > 1),
        _ if change.access == Access::Move => Crossings::once(change.uploads(), change.downloads()),
        _ if change.access == Access::ReadHost => Crossings::default(),
        _ if from.card.is_some() || ends_on_gpu => Crossings::default(),
        _ => streamed(model, transition, change),
    }
}

/// Work on a part that stays on the host, and so passes through the GPU.
fn streamed(model: &ModelSpec, transition: Transition, change: &Change) -> Crossings {
    let micro_batches = u64::from(model.micro_batches);
    match transition {
        Transition::Forward { .. } => Crossings { up: model.forward_micro_batches.into(), down: 0 },
        // Parameters come up once on the way forward, and again on the way back.
        Transition::Backward { .. } if change.access == Access::Read => {
            Crossings { up: 2 * micro_batches, down: 0 }
        }
        // Gradients come up to be added to. New ones have nothing to add to at first.
        Transition::Backward { .. } if change.access == Access::Overwrite => {
            Crossings { up: micro_batches.saturating_sub(1), down: micro_batches }
        }
        Transition::Backward { .. } => Crossings { up: micro_batches, down: micro_batches },
        // The scale that clipping finds is applied in the step, so nothing is written back.
        Transition::Clip(_) => Crossings::once(true, false),
        _ => Crossings::once(change.reads(), change.writes()),
    }
}
