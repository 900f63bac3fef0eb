//! Transitions that bring values in, or move them without changing them.

use shardlock_core::{Bytes, CardCopy, Change, HostCopy, PartId, Traffic};
use shardlock_model::layout::buckets;

use super::Executor;
use super::active::ActiveTransition;
use super::arena::HostBytes;
use super::link::Region;
use super::relay::{Relay, Supply};
use super::store::{PartCopy, Store, present};
use crate::device::backend::OwnStream;
use crate::device::{Event, Stream};
use crate::error::Result;
use crate::source::{Source, read_flat};

impl Executor {
    /// Writes a part's first values wherever it is.
    pub(super) fn fill(&self, part: PartId) -> Result<()> {
        let source = self.stores.get(part)?.source.as_deref();
        source.map_or(Ok(()), |source| self.fill_from(part, 0, source))
    }

    /// Writes the tensors of a part from index `first` on.
    pub(super) fn fill_from(&self, part: PartId, first: usize, source: &dyn Source) -> Result<()> {
        let Some(PartCopy { layout, rank, region }) = self.stores.get(part)?.current() else {
            return Ok(());
        };
        let read = |offset, into: &mut [u8]| read_flat(source, layout, rank, offset, into);
        let wanted = layout.dtype().bytes(layout.span(first..first).start).0..region.len();
        if let Region::Host { bytes, .. } = region {
            return bytes.write(wanted, read);
        }
        // The file is read into one half while the other is on its way to the GPU.
        let staging = self.staging(part)?;
        let half = staging.len() / 2;
        let mut sent = [None, None];
        for (index, range) in buckets(wanted, half).enumerate() {
            let sent = &mut sent[index % 2];
            let start = index as u64 % 2 * half;
            sent.take().map_or(Ok(()), |event: Event| event.synchronize())?;
            let slot = start..start + (range.end - range.start);
            staging.write(slot.clone(), |at, into| read(range.start + (at - start), into))?;
            self.link.copy(
                Stream::Upload,
                Region::from(&staging).bytes(slot)?,
                region.bytes(range)?,
            )?;
            *sent = Some(self.link.card.record(Stream::Upload)?);
        }
        Ok(self.link.card.synchronize(Stream::Upload)?)
    }

    /// The host memory through which a model's files pass: two halves of whole elements.
    pub(super) fn staging(&self, part: PartId) -> Result<HostBytes> {
        let bytes =
            self.machine.spec().model(part.model).map_or(0, |model| model.costs.host_staging.0);
        self.arena.take(Bytes((bytes / 8 * 8).max(8)))
    }

    /// Copies over the link whatever of a part its new place does not have yet.
    pub(super) fn cross(&mut self, change: &Change) -> Result<()> {
        let store = self.stores.get(change.part)?;
        let is_async = change.to.pending.is_some();
        let (stream, from, to) = if change.uploads() {
            let start = store.head(change.from.absent_chunks) + store.filled_ahead.0;
            let [card, host] = store.ends_of_copy(start, None)?;
            self.link.count(Traffic { up: store.filled_ahead, down: Bytes::ZERO });
            (if is_async { OwnStream::Onload } else { OwnStream::Upload }, host, card)
        } else if change.downloads() {
            let is_in_chunks = self.machine.spec().moves_in_chunks(change.part);
            // Chunks that could not be unmapped hold nothing.
            let is_tidy =
                |part| self.stores.get(part).is_ok_and(|it| it.surplus == it.filled_ahead);
            let heir = self.heir.filter(|heir| is_tidy(heir.part) && is_tidy(change.part));
            if let Some(heir) = heir.filter(|_| is_in_chunks) {
                return self.hand_over(change, &heir);
            }
            let copied = change.from.host.map(|_| store.head(change.from.host_chunks));
            let [card, host] = store.ends_of_copy(store.head(change.to.host_chunks), copied)?;
            (if is_async { OwnStream::Offload } else { OwnStream::Download }, card, host)
        } else {
            return Ok(());
        };
        self.link.copy(stream, from, to)?;
        let arrival = self.link.card.record_own(stream)?;
        match self.stores.0.get_mut(&change.part) {
            Some(store) if is_async => store.arrival = Some(arrival),
            _ => arrival.synchronize()?,
        }
        Ok(())
    }

    pub(super) fn wait(&mut self, active: &mut ActiveTransition<'_>) -> Result<()> {
        let arrived = active.changes.iter().try_for_each(|change| {
            let arrival = self.stores.get(change.part)?.arrival.as_ref();
            arrival.map_or(Ok(()), |arrival| Ok(arrival.synchronize()?))
        });
        // A save is one job, and the machine ends it with any wait that touches its model.
        let mut models: Vec<_> = active.changes.iter().map(|change| change.part.model).collect();
        models.dedup();
        self.finish_saves(active, &models, arrived)
    }

    /// `shard` and `gather`. Every rank goes through all parts, whatever fails on the way.
    pub(super) fn reshape(&mut self, active: &ActiveTransition<'_>) -> Result<()> {
        let outcomes: Vec<_> =
            active.changes.iter().map(|change| self.reshape_part(active, change)).collect();
        outcomes.into_iter().collect()
    }

    fn reshape_part(&mut self, active: &ActiveTransition<'_>, change: &Change) -> Result<()> {
        let store = self.stores.get(change.part)?;
        let is_gather = change.to.card == Some(CardCopy::Gathered);
        if change.from == change.to || !change.from.exists() {
            return Ok(());
        }
        let target = if is_gather { present(store.gathered())? } else { store.shard()? };
        if store.layout.partition().ranks() == 1 {
            return if is_gather {
                self.link.copy(Stream::Compute, store.shard()?.region, target.region)
            } else {
                self.cross(change)
            };
        }
        let relay = Relay {
            layout: &store.layout,
            rank: store.rank,
            supply: supply(store, change)?,
            holders: self.topology.mesh(change.part.model).shards,
            keeps_rows: !is_gather,
            bridge: None,
            dtype: store.layout.dtype(),
            scratch: active.scratch,
            landing: 0,
            merged_in: None,
            targets: Some(&|tensor| target.block(tensor)),
        };
        // Padding is stepped along with everything else, so it has to start as a number.
        let is_padded = store.rank > 0
            && store.layout.elements() * u64::from(store.layout.partition().ranks())
                > store.whole.elements();
        let cleared = if is_padded && !is_gather { self.link.zero(target.region) } else { Ok(()) };
        cleared.and(relay.run(&self.link, &mut self.peers, 0..store.layout.elements()))
    }
}

/// What this rank can put into buckets, of a part as it was before `change`.
pub(super) fn supply<'a>(store: &'a Store, change: &Change) -> Result<Supply<'a>> {
    let is_whole = change.from.card.is_none() && store.layout.partition().ranks() > 1;
    Ok(match change.from.host {
        Some(HostCopy::WholePerGroup) if is_whole => Supply::First(store.whole_on_host()),
        Some(HostCopy::Whole) if is_whole => Supply::Whole(present(store.whole_on_host())?),
        _ => Supply::Rows { region: store.shard()?.region, start: 0 },
    })
}
