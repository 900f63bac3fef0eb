//! `sync`: from FSDP shards to an engine's slices, or to a refreshed model's shards.

use shardlock_core::{HostCopy, ModelId, Part, PartId, SyncOptions};
use shardlock_model::Dtype;

use super::Executor;
use super::moves::supply;
use super::protocol::Act;
use super::relay::{Relay, Supply};
use super::store::present;
use crate::device::Backend;
use crate::error::{Result, invalid};

impl Executor {
    /// The parts that are sent, each with the index of its first tensor in the receiver.
    pub(super) fn pair_for_sync(
        &self,
        from: ModelId,
        to: ModelId,
        options: SyncOptions,
    ) -> Result<Vec<(PartId, usize)>> {
        let (base, trained) = (from.part(Part::Weights), self.trained_part(from));
        let mut parts = vec![(base, 0)];
        let mut sent: Vec<_> = self.layout(base)?.tensors().iter().collect();
        if trained != base {
            parts.push((trained, sent.len()));
            sent.extend(self.layout(trained)?.tensors());
        }
        let wanted = self.layout(to.part(Part::Weights))?.tensors();
        if !sent
            .iter()
            .map(|it| (&it.name, &it.shape))
            .eq(wanted.iter().map(|it| (&it.name, &it.shape)))
        {
            let [from, to] = [from, to].map(|model| self.names.show(&model).to_string());
            let why = if trained == base { "" } else { " (the executor does not merge adapters)" };
            return invalid(format!(
                "`{to}` does not have the tensors that `{from}` would send{why}"
            ));
        }
        Ok(parts.split_off(usize::from(options.only_adapter)))
    }

    pub(super) fn sync(
        &mut self,
        act: &Act<'_>,
        from: ModelId,
        to: ModelId,
        options: SyncOptions,
    ) -> Result<()> {
        let spec = self.machine.spec();
        let (sender, receiver) = (present(spec.model(from))?, present(spec.model(to))?);
        let (sends, receives) = (self.topology.holds(spec, from), self.topology.holds(spec, to));
        // One copy of the sender is enough for another pool.
        let first_copy = sends && self.topology.rank < sender.shards;
        if !receives && !first_copy {
            return Ok(());
        }
        let room = |pool| act.effects.cost(pool).buffers.0;
        let scratch = act.scratch.span(0..room(sender.pool).min(room(receiver.pool)))?;
        let store = self.stores.get(to.part(Part::Weights))?;
        let target = if receives { Some(store.shard()?) } else { None };
        let mut outcome = Ok(());
        for (part, first) in self.pair_for_sync(from, to, options)? {
            let sent = self.stores.get(part)?;
            let change = act.changes.iter().find(|change| change.part == part);
            let block = |tensor| present(target)?.block(first + tensor);
            let relay = Relay {
                layout: &sent.layout,
                rank: sent.rank,
                supply: change.map_or(Ok(Supply::Nothing), |change| supply(sent, change))?,
                holders: self.topology.mesh(from).shards,
                keeps_rows: sends
                    && receives
                    && sent.layout.partition() == store.layout.partition(),
                bridge: self.topology.bridge(spec, sender.pool, receiver.pool),
                dtype: store.layout.dtype(),
                scratch,
                landing: self.landing(part, store.layout.dtype())?,
                targets: receives.then_some(&block),
            };
            let all = 0..sent.layout.elements();
            outcome = outcome.and(relay.run(&self.link, &mut self.peers, all));
        }
        outcome
    }

    /// The [`Relay::landing`] for sending `part` as `dtype`, which is the same on every rank.
    fn landing(&self, part: PartId, dtype: Dtype) -> Result<u64> {
        let (state, layout) = (self.machine.part(part), self.layout(part)?);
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
