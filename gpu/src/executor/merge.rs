//! `merge` and `unmerge`, and the arithmetic that a sync shares with them.
//!
//! Merging adds `scale * B A` to each tensor that the adapter adapts. A rank holds only some rows
//! of that tensor, and of its `A` and `B`, but needs more of those two than its own rows. So the
//! weights are taken a segment at a time. A segment ends with one adapted tensor, whose `A` and `B`
//! are first gathered whole into the start of the scratch buffer:
//!
//! ```text
//! weights:   | embedding  norm  q_proj | k_proj | ... | down_proj | norm  head |
//! gathered:           q_proj's A, B      k_proj's       down_proj's   nothing
//! ```

use std::ops::Range;

use shardlock_core::{Bytes, Change, ModelId, Part};
use shardlock_model::layout::Layout;

use super::Executor;
use super::active::ActiveTransition;
use super::delta::{Adapted, Delta};
use super::link::{Link, Region};
use super::moves::supply;
use super::peers::{Group, Peers};
use super::relay::{Relay, TensorBlock};
use super::store::{PartCopy, Store, present};
use super::window::{Operand, sweep};
use crate::device::{Span, Stream};
use crate::error::{Result, invalid};

/// Consecutive offsets of the weights, which hold at most one adapted tensor.
pub(super) struct Segment {
    pub offsets: Range<u64>,
    pub adapted: Option<Adapted>,
}

/// Segments that cover all of `weights`.
pub(super) fn segments(weights: &Layout) -> Vec<Segment> {
    let mut segments = Vec::new();
    let mut start = 0;
    for (index, tensor) in weights.tensors().iter().enumerate() {
        let Some(form) = tensor.lora_form() else { continue };
        let end = weights.span(index..index + 1).end;
        let adapted = Adapted { tensor: index, lora_a: 2 * segments.len(), form };
        segments.push(Segment { offsets: start..end, adapted: Some(adapted) });
        start = end;
    }
    segments.push(Segment { offsets: start..weights.elements(), adapted: None });
    segments
}

/// The bytes at the start of the scratch buffer that hold a gathered `A` and `B`.
pub(super) fn factors_room(adapter: &Store) -> u64 {
    let pairs = adapter.whole.tensors().as_chunks().0.iter();
    let largest = pairs.map(|[a, b]| a.elements().saturating_add(b.elements())).max();
    adapter.whole.dtype().bytes(largest.unwrap_or(0)).round_up(Bytes(128)).0
}

/// Gathers the `A` and `B` of one tensor after another.
pub(super) struct Factors<'a> {
    pub adapter: &'a Store,
    /// What the transition does to the adapter, which says where it is.
    pub change: &'a Change,
    /// The ranks that share it.
    pub holders: Group,
    /// [`factors_room`] bytes, where they are put.
    pub room: Span<'a>,
    pub buckets: Span<'a>,
}

impl Factors<'_> {
    /// Puts the whole `A` and then the whole `B` of `adapted` into the room, on the compute stream.
    pub(super) fn gather(&self, link: &Link, peers: &mut Peers, adapted: Adapted) -> Result<()> {
        let Store { layout, whole, rank, .. } = self.adapter;
        let dtype = layout.dtype();
        let pair = adapted.lora_a..adapted.lora_a + 2;
        let offsets = whole.span(pair.clone());
        let room = Region::from(self.room);
        let block = |tensor| {
            let Range { start, end } = whole.span(tensor..tensor + 1);
            let region = room.elements(start - offsets.start..end - offsets.start, dtype)?;
            Ok(TensorBlock { place: (region, dtype), slice: whole.slice(tensor, 0) })
        };
        let relay = Relay {
            layout,
            rank: *rank,
            supply: supply(self.adapter, self.change)?,
            holders: self.holders,
            keeps_rows: false,
            bridge: None,
            dtype,
            scratch: self.buckets,
            landing: 0,
            merged_in: None,
            targets: Some(&block),
        };
        relay.run(link, peers, layout.span(pair))
    }
}

impl Executor {
    /// What the product of the `B` and `A` of `model` is multiplied by.
    pub(super) fn lora_scale(&self, model: ModelId) -> Result<f32> {
        match self.models[model.index()].lora_scale {
            Some(scale) => Ok(scale),
            None => invalid(format!(
                "merging the adapter of `{}` needs its scale; set `Model::lora_scale` to \
                 `lora_alpha / r`",
                self.names.show(&model)
            )),
        }
    }

    /// Adds `scale` times the adapter's product to every copy of the weights that work reads.
    pub(super) fn merge(
        &mut self,
        active: &ActiveTransition<'_>,
        model: ModelId,
        scale: f32,
    ) -> Result<()> {
        let weights = self.stores.get(model.part(Part::Weights))?;
        let adapter_id = self.trained_part(model);
        let adapter = self.stores.get(adapter_id)?;
        let is_whole_here = |held: &PartCopy<'_>| held.layout.partition().ranks() == 1;
        let in_place = adapter.gathered().or(adapter.on_card().filter(is_whole_here));
        let room = if in_place.is_some() { 0 } else { factors_room(adapter) };
        let factors = Factors {
            adapter,
            change: present(active.changes.iter().find(|change| change.part == adapter_id))?,
            holders: self.topology.mesh(model).shards,
            room: active.scratch.span(0..room)?,
            buckets: active.scratch.span(room..active.scratch.len())?,
        };
        let dtype = adapter.layout.dtype();
        let link = &self.link;
        let mut outcome = Ok(());
        for Segment { offsets, adapted } in segments(&weights.layout) {
            let delta = match (adapted, in_place) {
                (None, _) => None,
                (Some(adapted), Some(PartCopy { layout, region, .. })) => {
                    let pair = layout.span(adapted.lora_a..adapted.lora_a + 2);
                    let span = region.elements(pair, dtype)?.on_card()?;
                    Some(Delta::new(adapted, layout, span, scale)?)
                }
                (Some(adapted), None) => {
                    outcome = outcome.and(factors.gather(link, &mut self.peers, adapted));
                    Some(Delta::new(adapted, &adapter.layout, factors.room, scale)?)
                }
            };
            // After a failure this rank still gathers, so that no other rank is left waiting.
            outcome = outcome
                .and_then(|()| update(link, weights, offsets, delta.as_ref(), factors.buckets));
        }
        outcome
    }
}

/// Adds `delta` to one segment of this rank's shard, and to a gathered copy if there is one.
fn update(
    link: &Link,
    weights: &Store,
    offsets: Range<u64>,
    delta: Option<&Delta<'_>>,
    windows: Span<'_>,
) -> Result<()> {
    let card = &link.card;
    let PartCopy { layout, rank, region } = weights.shard()?;
    let dtype = layout.dtype();
    let region = region.elements(offsets.clone(), dtype)?;
    if region.is_host() {
        // The windows lie where the adapter's buckets did.
        card.follow(Stream::Upload, Stream::Compute)?;
    }
    let operand = Operand { region, dtype, is_new: false, is_written: true };
    sweep(link, offsets.end - offsets.start, [operand], windows, |window, [values]| {
        let Some(delta) = delta else { return Ok(()) };
        let window = offsets.start + window.start..offsets.start + window.end;
        delta.add_to(card, Stream::Compute, (layout, rank), window, values)
    })?;
    if let (Some(delta), Some(PartCopy { layout, region, .. })) = (delta, weights.gathered()) {
        let all = 0..layout.elements();
        delta.add_to(card, Stream::Compute, (layout, 0), all, region.on_card()?)?;
    }
    Ok(())
}
