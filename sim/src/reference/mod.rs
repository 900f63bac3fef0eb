//! What really happens to the memory of a job, worked out with no help from a machine.
//!
//! The reference model reads the job's `Spec` and nothing else of `core`. Where a machine keeps flags and
//! saturating lags, it keeps each buffer's value and a log of every update. It tries a transition on
//! those buffers and notes the harm that would be done, so it says both what must be refused and what
//! must not. Ranks commit together or not at all, so one reference model serves them all.

mod attempt;
mod bytes;
mod engines;
mod moves;
mod pauses;
mod record;
mod slot;
mod work;

use shardlock_core::{Part, PartId, Spec, Transition};

pub(crate) use attempt::{Attempt, Harm};
use bytes::{BufferSizes, Held, PerPool};
pub(crate) use bytes::{left_by, narrow};
pub(crate) use slot::{Rows, Slot, Transfer, Value};

#[derive(Clone, Debug)]
pub(crate) struct ReferenceModel {
    pub spec: Spec,
    models: Vec<ModelRecord>,
    /// Transitions under way.
    pub open: Vec<Attempt>,
    /// How many have begun.
    begun: u64,
    /// How many batches have been generated.
    batches: u64,
    validations: u64,
    /// What its buffers hold between transitions.
    pub lasting: PerPool<Held>,
    /// What each pool's caching allocator holds, in use or not.
    reserved: PerPool<u128>,
}

#[derive(Clone, Debug, Default)]
struct ModelRecord {
    parts: Vec<Stored>,
    /// Host bytes under a staged save.
    staged: u128,
    /// Counts the times that its trained parameters were replaced by new objects.
    objects: u64,
    /// The objects that its optimizer points at.
    optimizer: Option<u64>,
    /// Its optimizer's saved state was thrown away, and nothing has stood in for it since.
    has_dropped_state: bool,
    /// Its newest checkpoint was made after the optimizer's state was thrown away.
    has_saved_without_state: bool,
    /// Its newest checkpoint was made before it had an optimizer.
    has_saved_before_optimizer: bool,
    /// It was resumed from a checkpoint with optimizer state, which it had nowhere to put.
    has_skipped_state: bool,
    /// How many times it has been resumed.
    resumes: u64,
    /// The same, when it last had no gradients.
    resumes_before_gradients: u64,
    /// Each rank has gradients of its own, in a buffer beside the reduced ones.
    is_unreduced: bool,
    /// The gradients as the last `clip` left them.
    clipped: Option<Value>,
    is_untied: bool,
    has_lost_buffers: bool,
    /// Its weights are not the plain base that its own, or its actor's, adapter is applied to.
    is_merged: bool,
    updates: Vec<Update>,
    /// What its newest whole checkpoint holds.
    checkpoint: Option<Policy>,
    is_started: bool,
    /// Nothing is mapped under the GPU tensors of its process.
    is_paused: bool,
    /// What an engine's weights hold.
    synced: Policy,
    /// What computed the oldest entry of an engine's prefix cache.
    cached: Option<Policy>,
}

/// A moment in an actor's training.
#[derive(Clone, Copy, Debug)]
enum Policy {
    /// After this many of its updates.
    After(usize),
    /// Its source, taken up again after training had begun.
    Forsaken,
}

impl Default for Policy {
    fn default() -> Self {
        Self::After(0)
    }
}

impl ModelRecord {
    /// After a failed save, nobody can say which checkpoint is whole.
    fn lose_checkpoint(&mut self) {
        self.checkpoint = None;
        self.has_saved_before_optimizer = false;
    }

    fn latest(&self) -> Policy {
        Policy::After(self.updates.len())
    }

    fn source(&self) -> Policy {
        if self.updates.is_empty() { Policy::After(0) } else { Policy::Forsaken }
    }
}

#[derive(Clone, Debug)]
struct Stored {
    part: Part,
    sizes: BufferSizes,
    slot: Slot,
}

#[derive(Clone, Copy, Debug)]
struct Update {
    batch: u64,
    is_resume: bool,
}

impl ReferenceModel {
    /// `spec` is one that a machine has accepted.
    pub(crate) fn new(spec: Spec) -> Self {
        let models = spec.models.iter().map(|model| {
            let pool = &spec.pools[model.pool.index()];
            let stored = |part| Stored {
                part,
                sizes: BufferSizes::of(model, part, pool),
                slot: Slot::default(),
            };
            ModelRecord { parts: model.parts().map(stored).collect(), ..ModelRecord::default() }
        });
        let models = models.collect();
        let (lasting, reserved, open) = Default::default();
        Self { spec, models, open, begun: 0, batches: 0, validations: 0, lasting, reserved }
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = (PartId, &Slot)> {
        self.spec.each_model().zip(&self.models).flat_map(|((id, _), model)| {
            model.parts.iter().map(move |stored| (id.part(stored.part), &stored.slot))
        })
    }

    pub(crate) fn begin(&mut self, attempt: Attempt) {
        self.begun += 1;
        self.open.push(attempt);
    }

    /// Ends the open attempt at `index`, which has done nothing.
    pub(crate) fn cancel(&mut self, index: usize) {
        self.open.remove(index);
    }

    /// Ends the open attempt at `index` half way.
    pub(crate) fn fail(&mut self, index: usize) {
        self.reserve();
        let attempt = self.open.remove(index);
        for touch in &attempt.touches {
            let Some(slot) = self.slot_mut(touch.id) else { continue };
            if touch.writes {
                slot.write(Value::Garbage);
            }
            if let Transition::Wait(_) = attempt.transition {
                let was_saving = slot.transfer == Some(Transfer::Save);
                slot.lose_transfer();
                if was_saving {
                    self.models[touch.id.model.index()].lose_checkpoint();
                }
            }
        }
        for id in attempt.ends_staged_saves {
            let model = &mut self.models[id.index()];
            model.staged = 0;
            model.lose_checkpoint();
            let saved = [self.spec.models[id.index()].trained_part(), Part::Optimizer];
            let parts = model.parts.iter_mut().filter(|stored| saved.contains(&stored.part));
            for stored in parts {
                stored.slot.elsewhere = None;
            }
        }
        self.recount();
    }

    /// Ends the open attempt at `index`, which has done all that it set out to.
    pub(crate) fn finish(&mut self, index: usize) {
        self.reserve();
        let attempt = self.open.remove(index);
        self.remember(&attempt);
        for touch in &attempt.touches {
            if let Some(slot) = self.slot_mut(touch.id) {
                *slot = touch.after;
            }
        }
        for id in &attempt.ends_staged_saves {
            self.models[id.index()].staged = 0;
        }
        self.recount();
    }

    fn stored(&self, id: PartId) -> Option<&Stored> {
        self.models.get(id.model.index())?.parts.iter().find(|stored| stored.part == id.part)
    }

    fn slot_mut(&mut self, id: PartId) -> Option<&mut Slot> {
        let parts = &mut self.models.get_mut(id.model.index())?.parts;
        parts.iter_mut().find(|stored| stored.part == id.part).map(|stored| &mut stored.slot)
    }
}
