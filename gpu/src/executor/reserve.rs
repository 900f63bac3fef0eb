//! Pins host memory ahead of its use. Pinning is many times slower than the copy that follows it.

use std::collections::BTreeMap;

use shardlock_core::{Bytes, Change, HostCopy, Machine, ModelId, SaveMode, Transition};

use super::Executor;
use super::arena::ALIGNMENT;
use crate::device::Backend;
use crate::error::Result;

impl Executor {
    /// Grows the host arena now, until `bytes` of it are free. Pinning is slow, so this keeps it
    /// out of the first offload or staged save, and a node that lacks the memory finds out early.
    ///
    /// Each host copy takes a multiple of 64 bytes. Call it after any `load` of a whole copy, which
    /// gives the arena's free memory back. [`expect`](Self::expect) works out the size for you.
    pub fn reserve_host(&mut self, bytes: Bytes) -> Result<()> {
        let taken = self.arena.take(bytes)?;
        // The host backend has no pages until they are written.
        if self.card().description().backend == Backend::Host {
            self.link.zero((&taken).into())?;
        }
        Ok(())
    }

    /// Says which transitions are coming, from the present state on, and pins now the most host
    /// memory that their offloads and staged saves will hold at once.
    ///
    /// Give it a step that saves, or all of the schedule. It is only a forecast: any transitions may
    /// follow, and those of `schedule` that would be refused are passed over. It looks no further
    /// than a `load` of a whole copy, and involves no other rank.
    pub fn expect(&mut self, schedule: &[Transition]) -> Result<()> {
        let mut machine = self.machine.clone();
        let now = self.host_copies(&machine, &[]);
        let mut staged = BTreeMap::<ModelId, Bytes>::new();
        let mut most = now;
        for &transition in schedule {
            let Ok(effects) = machine.check(transition) else { continue };
            let changes = effects.changes();
            match transition {
                Transition::Load { by, .. } if by != HostCopy::Shard => break,
                Transition::Save { model, mode: SaveMode::Staged } => {
                    staged.insert(model, self.staged_copy(changes));
                }
                Transition::Wait(_) => staged.retain(|&model, _| {
                    changes.iter().all(|change| change.part != self.trained_part(model))
                }),
                _ => {}
            }
            most = most.max(self.host_copies(&machine, changes) + staged.values().copied().sum());
            let _ = machine.apply(transition);
        }
        self.reserve_host(most - now)
    }

    /// What this rank's parts hold on the host while `changes` are made to `machine`.
    fn host_copies(&self, machine: &Machine, changes: &[Change]) -> Bytes {
        let ours = self.stores.0.iter().filter(|(id, _)| self.holds(id.model));
        let held = ours.map(|(&id, store)| {
            let change = changes.iter().find(|change| change.part == id);
            let after = change.map_or(Bytes::ZERO, |change| store.host_bytes(change.to));
            store.host_bytes(machine.part(id)).max(after).round_up(ALIGNMENT)
        });
        held.sum()
    }

    /// What this rank copies for a staged save. Replicas copy nothing.
    fn staged_copy(&self, changes: &[Change]) -> Bytes {
        let saved = changes.iter().filter(|it| it.from.exists() && self.holds(it.part.model));
        let layouts = saved.filter_map(|change| self.layout(change.part).ok());
        let written = layouts.filter(|layout| self.topology.rank < layout.partition().ranks());
        written.map(|layout| layout.bytes().round_up(ALIGNMENT)).sum()
    }

    fn holds(&self, model: ModelId) -> bool {
        self.topology.holds(self.machine.spec(), model)
    }
}
