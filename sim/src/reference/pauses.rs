//! A trainer whose process leaves the GPU as a whole, and the host backups that it relies on.

use shardlock_core::{ModelId, Part, PartId, Rule, Transition};

use super::attempt::{DryRun, Meaningless, Tried};
use super::moves::{download, upload};
use super::{Rows, Slot, Value};

impl DryRun<'_> {
    pub(super) fn backup(&mut self, id: PartId) -> Tried {
        self.place(id, |slot| {
            if slot.stays_on_gpu() {
                (slot.host, slot.not_on_host) = (slot.host.or(slot.gpu), 0);
            }
        })
        .map(drop)
    }

    pub(super) fn pause(&mut self, owner: ModelId) -> Tried {
        let is_paused = self.own_process(owner)?;
        self.harm_if(is_paused, Rule::RedundantMove, "unmaps what is not mapped");
        for id in self.reference.slots().map(|(id, _)| id) {
            let is_guest = self.model(id.model)?.0.swaps_into == Some(owner);
            if id == owner.part(Part::Grads) {
                self.harm_if(self.slot(id)?.is_used(), Rule::StaleBackup, "drops gradients");
                self.place(id, |slot| *slot = Slot::default())?;
            } else if id.model == owner || is_guest && id.part.is_parameters() {
                self.trust_backup(id)?;
                self.place(id, |slot| {
                    slot.finish_transfer();
                    download(slot, false);
                    slot.is_gathered = false;
                })?;
            }
        }
        Ok(())
    }

    pub(super) fn unpause(&mut self, owner: ModelId) -> Tried {
        let is_paused = self.own_process(owner)?;
        self.harm_if(!is_paused, Rule::RedundantMove, "maps what is mapped");
        let (spec, _) = self.model(owner)?;
        let has_buffer = spec.preallocates && self.slot(owner.part(Part::Optimizer))?.exists();
        for id in spec.parts().map(|part| owner.part(part)) {
            let keeps_host = self.keeps_host(id, None)?;
            self.place(id, |slot| {
                let is_unsharded =
                    spec.shards > 1 && slot.host.is_some_and(|b| b.rows != Rows::Own);
                if spec.streams(id.part) || is_unsharded {
                    return;
                }
                if id.part == Part::Grads && has_buffer && !slot.exists() {
                    *slot = Slot::new(false, Rows::Own, Value::Source);
                }
                upload(slot, keeps_host, false);
            })?;
        }
        Ok(())
    }

    /// Takes the pinned buffer of a part, if it has one, for the part's values.
    pub(super) fn trust_backup(&mut self, id: PartId) -> Tried {
        let stored = self.reference.stored(id).ok_or(Meaningless)?;
        let is_behind =
            stored.sizes.pinned > 0 && stored.slot.exists() && stored.slot.host.is_none();
        self.harm_if(is_behind, Rule::StaleBackup, "takes old values for new ones");
        Ok(())
    }

    /// Weights that arrive on the GPU overwrite whichever others are in their process's buffer.
    pub(super) fn share_buffer(&mut self) -> Tried {
        let Some(model) = self.attempt.transition.model() else { return Ok(()) };
        let weights = model.part(Part::Weights);
        let ends_on_gpu =
            self.attempt.touches.iter().any(|it| it.id == weights && it.after.gpu.is_some());
        if !ends_on_gpu || self.slot(weights)?.gpu.is_some() {
            return Ok(());
        }
        for (other, _) in self.reference.spec.each_model() {
            if other != model && self.owner(other)? == self.owner(model)? {
                let id = other.part(Part::Weights);
                let is_there = self.slot(id)?.gpu.is_some();
                self.harm_if(is_there, Rule::ModeConflict, "overwrites another model");
                self.place(id, |_| {})?;
            }
        }
        Ok(())
    }

    pub(super) fn avoid_paused(&mut self) -> Tried {
        if let Transition::Unpause(_) | Transition::Wait(_) = self.attempt.transition {
            return Ok(());
        }
        let mut is_unmapped = false;
        for touch in self.attempt.touches.iter().filter(|touch| !touch.spares_gpu) {
            is_unmapped |= self.model(self.owner(touch.id.model)?)?.1.is_paused;
        }
        self.harm_if(is_unmapped, Rule::PausedTrainer, "touches memory that is not mapped");
        Ok(())
    }

    fn owner(&self, id: ModelId) -> Tried<ModelId> {
        Ok(self.model(id)?.0.swaps_into.unwrap_or(id))
    }

    /// Whether the process of a model that has its own is paused.
    fn own_process(&self, id: ModelId) -> Tried<bool> {
        let (spec, model) = self.trainers(id)?;
        if spec.swaps_into.is_some() { Err(Meaningless) } else { Ok(model.is_paused) }
    }
}
