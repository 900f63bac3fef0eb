//! An onload that takes over the memory of an offload, a chunk at a time, so that both directions
//! of the link run at once on a full GPU.
//!
//! The offload's chunks are all queued. As each reaches the host it is unmapped, and the *heir*, the
//! part that comes next, maps as much and starts to fill it. The GPU never holds more than at first.
//!
//! This is the one place where memory is freed before a transition's last vote. So an offload that
//! fails has *lent* chunks, whose values are safe on the host, and it takes them back.

use shardlock_core::{Bytes, Change, HostCopy, PartId, Transition};

use super::Executor;
use super::store::Store;
use crate::device::backend::OwnStream;
use crate::device::{Event, Stream};
use crate::error::{Result, invalid};

impl Executor {
    /// Runs `transition`, which `next` will follow at once. Where those are an offload and an onload
    /// of parts in chunks, and neither is `async`, the onload's copy begins beside the offload's.
    /// It still has to be [`run`](Self::run).
    pub fn run_before(&mut self, transition: Transition, next: Transition) -> Result<()> {
        self.heir = self.heir_of(transition, next);
        let outcome = self.run(transition);
        self.awaited = self.heir.take().and(outcome.is_ok().then_some(next));
        outcome
    }

    fn heir_of(&self, transition: Transition, next: Transition) -> Option<Change> {
        let (
            Transition::Offload { asynchronous: false, .. }
            | Transition::OffloadChunks { asynchronous: false, .. },
            Transition::Onload { asynchronous: false, .. },
        ) = (transition, next)
        else {
            return None;
        };
        let mut machine = self.machine.clone();
        let leaving = machine.apply(transition).ok()?;
        let spec = machine.spec();
        machine.check(next).ok()?.changes().iter().copied().find(|it| {
            it.uploads()
                && it.from.host == Some(HostCopy::Shard)
                && spec.moves_in_chunks(it.part)
                && self.topology.holds(spec, it.part.model)
                && leaving.changes().iter().all(|other| other.part != it.part)
        })
    }

    /// The download of `change`, with the heir's upload beside it.
    pub(super) fn hand_over(&mut self, change: &Change, heir: &Change) -> Result<()> {
        let most = self.link.card.used();
        let copies = self.queue_chunks(change)?;
        for copy in copies {
            copy.synchronize()?;
            self.store_mut(change.part)?.lend_last_chunk()?;
            while self.fill_next_chunk(heir, most)? {}
        }
        Ok(())
    }

    /// Queues the copy of each chunk that leaves, from the last, and returns their ends.
    fn queue_chunks(&self, change: &Change) -> Result<Vec<Event>> {
        let store = self.stores.get(change.part)?;
        let copied = change.from.host.map_or(u64::MAX, |_| store.head(change.from.host_chunks));
        let queue = |chunk: std::ops::Range<u64>| {
            let end = chunk.end.min(copied);
            if chunk.start < end {
                let [card, host] = store.ends_of_copy(chunk.start, Some(end))?;
                self.link.copy(Stream::Download, card, host)?;
            }
            Ok(self.link.card.record(Stream::Download)?)
        };
        store.chunks_after(store.head(change.to.absent_chunks)).map(queue).collect()
    }

    /// Maps one more chunk of the heir and queues its copy, if the GPU then holds at most `most`.
    fn fill_next_chunk(&mut self, heir: &Change, most: Bytes) -> Result<bool> {
        let card = self.link.card.clone();
        let Some(chunk) = self.store_mut(heir.part)?.map_ahead(&card, most - card.used())? else {
            return Ok(false);
        };
        let [to, from] = self.stores.get(heir.part)?.ends_of_copy(chunk.start, Some(chunk.end))?;
        // It counts as the onload's traffic.
        let moved = self.link.moved.get();
        self.link.copy(OwnStream::Upload, from, to)?;
        self.link.moved.set(moved);
        self.store_mut(heir.part)?.filled_ahead += Bytes(chunk.end - chunk.start);
        Ok(true)
    }

    /// Brings back the chunks that failed offloads have lent. After an error they are still on the
    /// host, and no transition runs until a later try succeeds.
    pub(super) fn take_back_loans(&mut self) -> Result<()> {
        let lenders = self.stores.0.iter().filter(|(_, store)| store.lent.is_some());
        for id in Vec::from_iter(lenders.map(|(&id, _)| id)) {
            let state = self.machine.part(id);
            let lent = self.store_mut(id)?.map_lent_chunks(state)?;
            let [card, host] = self.stores.get(id)?.ends_of_copy(lent.start, Some(lent.end))?;
            self.link.copy(Stream::Upload, host, card)?;
            self.link.card.synchronize(Stream::Upload)?;
            let store = self.store_mut(id)?;
            store.lent = None;
            store.settle(state)?;
        }
        Ok(())
    }

    fn store_mut(&mut self, id: PartId) -> Result<&mut Store> {
        self.stores.0.get_mut(&id).map_or_else(|| invalid("the job has no such part"), Ok)
    }
}
