//! Fields that came after format version 1.
//!
//! Postcard stores a struct's fields by position, so a new field in the middle would shift all
//! that follows it. A new field is marked `#[serde(skip)]` instead, and stored as an [`Entry`] at
//! the end of its frame. There is one entry for each value that is not the default.
//!
//! For example, a job whose model 1 is a server ends its first frame with the bytes `[0, 1]`:
//! the number of [`Entry::Server`], and the model. A frame of version 1 has no entries.

use serde::ser::SerializeTuple;
use serde::{Deserialize, Serialize, Serializer};

use super::wire::Payload;
use crate::machine::state::SavedOptimizer;
use crate::{Bytes, ModelId, PartId, PartSet, PartState, PhaseId, PoolId, Spec, State};

/// One value of one field. A variant's position is its stored tag, so a new one goes last.
#[derive(Serialize, Deserialize)]
enum Entry {
    Server(ModelId),
    MicroBatches(ModelId, u32),
    ForwardMicroBatches(ModelId, u32),
    EngineAdapter(ModelId, Bytes),
    HostReads(PhaseId, PartSet),
    StaleGrads(ModelId),
    UnreadOptimizer(ModelId),
    SavedOptimizer(ModelId, SavedOptimizer),
    GatherOrStart(ModelId, Bytes),
    Preallocates(ModelId),
    BuiltOptimizer(ModelId, Bytes),
    HostOptimizer(ModelId, Bytes),
    BuiltHostOptimizer(ModelId, Bytes),
    StrictMoves(ModelId),
    Backups(ModelId, u8),
    SwapsInto(ModelId, ModelId),
    Paused(ModelId),
    OffloadChunk(PoolId, Bytes),
    /// Those that are absent from the GPU, and those that the host has.
    Chunks(PartId, u16, u16),
}

/// The entries of a job, and of its state if the frame has one.
pub(crate) struct Tail<'a> {
    pub(crate) spec: &'a Spec,
    pub(crate) state: Option<&'a State>,
}

impl Serialize for Tail<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // Postcard stores no length for a tuple. The entries end where the frame does.
        let mut entries = serializer.serialize_tuple(0)?;
        let mut write_if = |is_set: bool, entry: Entry| {
            if is_set { entries.serialize_element(&entry) } else { Ok(()) }
        };
        for (id, model) in self.spec.each_model() {
            write_if(model.server, Entry::Server(id))?;
            let count = model.micro_batches;
            write_if(count != 1, Entry::MicroBatches(id, count))?;
            let count = model.forward_micro_batches;
            write_if(count != 1, Entry::ForwardMicroBatches(id, count))?;
            let bytes = model.sizes.adapter;
            write_if(bytes != Bytes::ZERO, Entry::EngineAdapter(id, bytes))?;
            let bytes = model.costs.gather_or_start;
            write_if(bytes != Bytes::ZERO, Entry::GatherOrStart(id, bytes))?;
            write_if(model.preallocates, Entry::Preallocates(id))?;
            let bytes = model.sizes.built_optimizer;
            write_if(bytes != Bytes::ZERO, Entry::BuiltOptimizer(id, bytes))?;
            let bytes = model.sizes.host_optimizer;
            write_if(bytes != Bytes::ZERO, Entry::HostOptimizer(id, bytes))?;
            let bytes = model.sizes.built_host_optimizer;
            write_if(bytes != Bytes::ZERO, Entry::BuiltHostOptimizer(id, bytes))?;
            write_if(model.strict_moves, Entry::StrictMoves(id))?;
            write_if(model.backups != 0, Entry::Backups(id, model.backups))?;
            if let Some(owner) = model.swaps_into {
                write_if(true, Entry::SwapsInto(id, owner))?;
            }
        }
        for (id, phase) in self.spec.each_phase() {
            write_if(phase.host_reads != PartSet::EMPTY, Entry::HostReads(id, phase.host_reads))?;
        }
        let models = self.state.into_iter().flat_map(|state| &state.models);
        for ((id, _), model) in self.spec.each_model().zip(models) {
            write_if(model.grads_stale, Entry::StaleGrads(id))?;
            write_if(model.optimizer_unread, Entry::UnreadOptimizer(id))?;
            let saved = model.saved_optimizer;
            write_if(saved != SavedOptimizer::default(), Entry::SavedOptimizer(id, saved))?;
            write_if(model.paused, Entry::Paused(id))?;
        }
        for (id, pool) in self.spec.each_pool() {
            write_if(
                pool.offload_chunk != Bytes::ZERO,
                Entry::OffloadChunk(id, pool.offload_chunk),
            )?;
        }
        for id in self.spec.parts() {
            let part = self.state.map_or(PartState::META, |state| state.part(id));
            let (absent, on_host) = (part.absent_chunks, part.host_chunks);
            write_if((absent, on_host) != (0, 0), Entry::Chunks(id, absent, on_host))?;
        }
        entries.end()
    }
}

/// Reads the rest of a frame into `spec` and `state`.
///
/// `None` means that an entry is unknown, or is about something that they do not have.
pub(crate) fn read(payload: &mut Payload<'_>, spec: &mut Spec, state: &mut State) -> Option<()> {
    while !payload.is_empty() {
        match payload.take()? {
            Entry::Server(id) => spec.models.get_mut(id.index())?.server = true,
            Entry::MicroBatches(id, count) => {
                spec.models.get_mut(id.index())?.micro_batches = count;
            }
            Entry::ForwardMicroBatches(id, count) => {
                spec.models.get_mut(id.index())?.forward_micro_batches = count;
            }
            Entry::EngineAdapter(id, bytes) => {
                spec.models.get_mut(id.index())?.sizes.adapter = bytes;
            }
            Entry::HostReads(id, parts) => spec.phases.get_mut(id.index())?.host_reads = parts,
            Entry::StaleGrads(id) => state.model_mut(id)?.grads_stale = true,
            Entry::UnreadOptimizer(id) => state.model_mut(id)?.optimizer_unread = true,
            Entry::SavedOptimizer(id, saved) => state.model_mut(id)?.saved_optimizer = saved,
            Entry::Preallocates(id) => spec.models.get_mut(id.index())?.preallocates = true,
            Entry::BuiltOptimizer(id, bytes) => {
                spec.models.get_mut(id.index())?.sizes.built_optimizer = bytes;
            }
            Entry::HostOptimizer(id, bytes) => {
                spec.models.get_mut(id.index())?.sizes.host_optimizer = bytes;
            }
            Entry::BuiltHostOptimizer(id, bytes) => {
                spec.models.get_mut(id.index())?.sizes.built_host_optimizer = bytes;
            }
            Entry::StrictMoves(id) => spec.models.get_mut(id.index())?.strict_moves = true,
            Entry::Backups(id, count) => spec.models.get_mut(id.index())?.backups = count,
            Entry::SwapsInto(id, owner) => {
                spec.models.get_mut(id.index())?.swaps_into = Some(owner);
            }
            Entry::Paused(id) => state.model_mut(id)?.paused = true,
            Entry::OffloadChunk(id, bytes) => spec.pools.get_mut(id.index())?.offload_chunk = bytes,
            Entry::Chunks(id, absent_chunks, host_chunks) => {
                let model = state.model_mut(id.model).filter(|_| spec.has(id))?;
                let part = PartState { absent_chunks, host_chunks, ..model.part(id.part) };
                model.parts.set(id.part, part);
            }
            Entry::GatherOrStart(id, bytes) => {
                spec.models.get_mut(id.index())?.costs.gather_or_start = bytes;
            }
        }
    }
    Some(())
}
