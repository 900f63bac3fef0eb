//! `sync`: from FSDP shards to an engine's slices, or to a frozen model's shards.
//!
//! A rollout engine keeps an adapter beside its base weights. Any other receiver has no place for
//! the sender's adapter, so that is merged into the weights while they are in the buckets.

use std::ops::Range;

use shardlock_core::{HostCopy, ModelId, Part, PartId, SyncOptions};
use shardlock_model::{Dtype, Tensor};

use super::Executor;
use super::active::ActiveTransition;
use super::delta::Delta;
use super::merge::{Factors, Segment, factors_room, segments};
use super::moves::supply;
use super::relay::{Relay, Supply};
use super::store::present;
use crate::device::{Backend, Span};
use crate::error::{Result, invalid};

/// One part that is sent, or some offsets of it.
struct Transfer<'b, 'a> {
    part: PartId,
    offsets: Range<u64>,
    /// The index of the part's first tensor in the receiver.
    first_tensor: usize,
    /// The dtype in the buckets.
    dtype: Dtype,
    buckets: Span<'a>,
    merged_in: Option<&'b Delta<'a>>,
}

impl Executor {
    /// Refuses a sync for which the setup lacks something.
    pub(super) fn validate_sync(
        &self,
        from: ModelId,
        to: ModelId,
        options: SyncOptions,
    ) -> Result<()> {
        self.validate_receiver(from, to)?;
        self.scale_on_the_way(from, to, options).map(drop)
    }

    /// Refuses a receiver whose tensors are not those of `from`.
    pub(super) fn validate_receiver(&self, from: ModelId, to: ModelId) -> Result<()> {
        let mut sent: Vec<_> = self.layout(from.part(Part::Weights))?.tensors().iter().collect();
        if let Some(adapter) = self.own_adapter(from).filter(|_| self.takes_adapter(to)) {
            sent.extend(self.layout(adapter)?.tensors());
        }
        let wanted = self.layout(to.part(Part::Weights))?.tensors();
        let is_alike = |(a, b): (&&Tensor, &Tensor)| a.name == b.name && a.shape == b.shape;
        if sent.len() != wanted.len() || !sent.iter().zip(wanted).all(is_alike) {
            let [from, to] = [from, to].map(|model| self.names.show(&model).to_string());
            return invalid(format!("`{to}` does not have the tensors that `{from}` would send"));
        }
        Ok(())
    }

    pub(super) fn sync(
        &mut self,
        active: &ActiveTransition<'_>,
        from: ModelId,
        to: ModelId,
        options: SyncOptions,
    ) -> Result<()> {
        let spec = self.machine.spec();
        let sender = present(spec.model(from))?;
        let receiver = present(spec.model(to))?;
        let receives = self.topology.holds(spec, to);
        // One copy of the sender is enough for another pool.
        let is_first_copy = self.topology.holds(spec, from) && self.topology.rank < sender.shards;
        if !receives && !is_first_copy {
            return Ok(());
        }
        let rooms = [sender.pool, receiver.pool].map(|pool| active.effects.cost(pool).buffers.0);
        let adapter = self.own_adapter(from);
        if let Some(adapter) = adapter.filter(|_| !self.takes_adapter(to) && !options.only_weights)
        {
            let scale = self.scale_on_the_way(from, to, options)?;
            return self.sync_merging(active, adapter, to, rooms, scale);
        }

        let base = from.part(Part::Weights);
        let in_base = self.layout(base)?.tensors().len();
        let mut parts = Vec::new();
        if !options.only_adapter {
            parts.push((base, 0));
        }
        if !options.only_weights {
            parts.extend(adapter.map(|adapter| (adapter, in_base)));
        }
        let dtype = self.layout(to.part(Part::Weights))?.dtype();
        let buckets = active.scratch.span(0..rooms[0].min(rooms[1]))?;
        let mut outcome = Ok(());
        for (part, first_tensor) in parts {
            let offsets = 0..self.layout(part)?.elements();
            let transfer =
                Transfer { part, offsets, first_tensor, dtype, buckets, merged_in: None };
            outcome = outcome.and(self.send(active, to, transfer));
        }
        // An older adapter would stay in use, or a merged one would be applied twice.
        let is_base_alone =
            options.only_weights || self.machine.is_merged(from) && !options.only_adapter;
        if receives && is_base_alone {
            outcome = outcome.and_then(|()| self.zero_tensors_from(to, in_base));
        }
        outcome
    }

    /// Whether `receiver` keeps the sender's adapter beside the base.
    fn takes_adapter(&self, receiver: ModelId) -> bool {
        self.machine.spec().model(receiver).is_some_and(|spec| spec.serves.is_some())
    }

    /// The scale with which this sync merges the sender's adapter into what it sends, if it does.
    fn scale_on_the_way(
        &self,
        from: ModelId,
        to: ModelId,
        options: SyncOptions,
    ) -> Result<Option<f32>> {
        let needs_adapter = self.own_adapter(from).is_some() && !options.only_weights;
        if needs_adapter && !self.takes_adapter(to) && !self.machine.is_merged(from) {
            return self.lora_scale(from).map(Some);
        }
        Ok(None)
    }

    /// Gives `to` what `merge` and then `sync only=weights` would, and leaves the sender as it is.
    /// `rooms` are the scratch buffers of the sender's and the receiver's pools.
    fn sync_merging(
        &mut self,
        active: &ActiveTransition<'_>,
        adapter: PartId,
        to: ModelId,
        rooms: [u64; 2],
        scale: Option<f32>,
    ) -> Result<()> {
        let base = adapter.model.part(Part::Weights);
        let layout = self.layout(base)?.clone();
        let change = active.changes.iter().find(|change| change.part == adapter);
        let room = factors_room(self.stores.get(adapter)?);
        let start = if change.is_some() { room } else { 0 };
        let buckets =
            active.scratch.span(start..start + rooms[0].saturating_sub(room).min(rooms[1]))?;
        let mut outcome = Ok(());
        for Segment { offsets, adapted } in segments(&layout) {
            let mut delta = None;
            if let (Some(change), Some(adapted)) = (change, adapted) {
                let store = self.stores.get(adapter)?;
                let factors = Factors {
                    adapter: store,
                    change,
                    holders: self.topology.mesh(adapter.model).shards,
                    room: active.scratch.span(0..room)?,
                    buckets,
                };
                outcome = outcome.and(factors.gather(&self.link, &mut self.peers, adapted));
                if let Some(scale) = scale {
                    delta = Some(Delta::new(adapted, &store.layout, active.scratch, scale)?);
                }
            }
            let transfer = Transfer {
                part: base,
                offsets,
                first_tensor: 0,
                // The sum is rounded as the sender would store it, and only then cast.
                dtype: layout.dtype(),
                buckets,
                merged_in: delta.as_ref(),
            };
            outcome = outcome.and(self.send(active, to, transfer));
        }
        outcome
    }

    fn send(
        &mut self,
        active: &ActiveTransition<'_>,
        to: ModelId,
        transfer: Transfer<'_, '_>,
    ) -> Result<()> {
        let Transfer { part, offsets, first_tensor, dtype, buckets, merged_in } = transfer;
        let spec = self.machine.spec();
        let sender_pool = present(spec.model(part.model))?.pool;
        let receiver_pool = present(spec.model(to))?.pool;
        let sent = self.stores.get(part)?;
        let received = self.stores.get(to.part(Part::Weights))?;
        let receives = self.topology.holds(spec, to);
        let change = active.changes.iter().find(|change| change.part == part);
        let block = |tensor| received.shard()?.block(first_tensor + tensor);
        let relay = Relay {
            layout: &sent.layout,
            rank: sent.rank,
            supply: change.map_or(Ok(Supply::Nothing), |change| supply(sent, change))?,
            holders: self.topology.mesh(part.model).shards,
            keeps_rows: sender_pool == receiver_pool
                && sent.layout.partition() == received.layout.partition(),
            bridge: self.topology.bridge(spec, sender_pool, receiver_pool),
            dtype,
            scratch: buckets,
            landing: self.landing(part, dtype)?,
            merged_in,
            targets: receives.then_some(&block),
        };
        relay.run(&self.link, &mut self.peers, offsets)
    }

    /// Clears the tensors of `model` from index `first` on, which are an engine's adapter.
    fn zero_tensors_from(&self, model: ModelId, first: usize) -> Result<()> {
        let held = self.stores.get(model.part(Part::Weights))?.shard()?;
        let offsets = held.layout.span(first..held.layout.tensors().len());
        self.link.zero(held.region.elements(offsets, held.layout.dtype())?)
    }

    /// The [`Relay::landing`] for sending `part` as `dtype`, which is the same on every rank.
    fn landing(&self, part: PartId, dtype: Dtype) -> Result<u64> {
        let state = self.machine.part(part);
        let layout = self.layout(part)?;
        // A CPU casts as it copies.
        let has_link = self.card().description().backend != Backend::Host;
        if !has_link || state.card.is_some() || layout.dtype() == dtype {
            return Ok(0);
        }
        let is_from_one_rank = state.host == Some(HostCopy::WholePerGroup);
        let chunks = if is_from_one_rank { layout.partition().ranks() } else { 1 };
        Ok(layout.dtype().width() * u64::from(chunks))
    }
}
