//! What starting, sleeping, waking and generating in the background do to an engine.

use shardlock_core::{Cost, ModelId, Part, PartId, Rule, Target};

use super::attempt::{DryRun, Tried};
use super::bytes::wide;
use super::moves::{download, upload};
use super::{Policy, Rows, Slot, Transfer, Value};

const PARTS: [Part; 2] = [Part::Weights, Part::Kv];

impl DryRun<'_> {
    pub(super) fn start(&mut self, engine: ModelId, dummy: bool) -> Tried {
        let (spec, model) = self.engine(engine)?;
        self.divide(spec);
        self.forbid(model.is_started, "starts an engine twice");
        let needed = wide(spec.sizes.weights.shard) + wide(spec.sizes.kv);
        let outgrows = spec.share.is_some_and(|share| needed > wide(share));
        self.harm_if(outgrows, Rule::GpuOverBudget, "overflows the engine's share");
        self.attempt.takes[spec.pool.index()].floors += wide(spec.floor);
        self.spend(spec, Cost { buffers: spec.costs.gather_or_start, ..Cost::default() });
        if !dummy {
            self.stage(spec);
        }
        let value = if dummy { Value::Garbage } else { Value::Source };
        self.place(engine.part(Part::Weights), |slot| *slot = Slot::new(false, Rows::Own, value))?;
        self.map_kv(engine).map(drop)
    }

    pub(super) fn sleep(&mut self, target: Target, deep: bool) -> Tried {
        self.toggle(target, |dry_run, id| {
            dry_run.place(id, |slot| match slot.gpu {
                Some(_) if deep || id.part == Part::Kv => *slot = Slot::default(),
                _ => download(slot, false),
            })
        })
    }

    pub(super) fn wake(&mut self, target: Target, keep_host: Option<bool>) -> Tried {
        let keeps_host = self.keeps_host(target.model.part(Part::Weights), keep_host)?;
        self.toggle(target, |dry_run, id| {
            if id.part == Part::Kv {
                return dry_run.map_kv(id.model);
            }
            dry_run.place(id, |slot| {
                if slot.exists() {
                    upload(slot, keeps_host, false)
                } else {
                    *slot = Slot::new(false, Rows::Own, Value::Garbage)
                }
            })
        })
    }

    /// Leaves the requests of a generation running on all that it has read.
    pub(super) fn leave_running(&mut self, engine: ModelId) -> Tried {
        self.engine(engine)?;
        for touch in &mut self.attempt.touches {
            touch.after.transfer = Some(Transfer::Generation);
        }
        Ok(())
    }

    pub(super) fn abort(&mut self, engine: ModelId) -> Tried {
        self.engine(engine)?;
        for part in PARTS {
            self.place(engine.part(part), |slot| {
                slot.transfer.take_if(|kind| *kind == Transfer::Generation);
            })?;
        }
        Ok(())
    }

    /// Compares what an engine samples from with all that its actor has learnt by now.
    pub(super) fn judge_samples(&mut self, engine: ModelId) -> Tried {
        let (spec, model) = self.model(engine)?;
        let Some(actor) = spec.serves else { return Ok(()) };
        let updates = &self.model(actor)?.1.updates;
        let supplied = self.reference.spec.supplied_batches;
        let is_stale = |policy| {
            let Policy::After(known) = policy else { return true };
            let missed = &updates[known..];
            let batches = missed.chunk_by(|a, b| a.batch == b.batch && !supplied).count();
            batches > spec.max_lag.into() || missed.iter().any(|update| update.is_resume)
        };
        self.harm_if(is_stale(model.synced), Rule::StaleRollout, "samples from an old policy");
        self.harm_if(model.cached.is_some_and(is_stale), Rule::StaleKv, "reuses old prefixes");
        Ok(())
    }

    /// An empty pool holds nothing wrong, and nothing that could be lost.
    fn map_kv(&mut self, engine: ModelId) -> Tried<bool> {
        let value = self.fresh();
        self.place(engine.part(Part::Kv), |slot| {
            if !slot.exists() {
                *slot = Slot::new(false, Rows::Own, value);
                slot.back_up();
            }
        })
    }

    /// Sleeps or wakes each part that `target` names. `shift` says whether it found work to do.
    fn toggle(
        &mut self,
        target: Target,
        mut shift: impl FnMut(&mut Self, PartId) -> Tried<bool>,
    ) -> Tried {
        let (spec, model) = self.engine(target.model)?;
        self.slot(target.model.part(target.part.unwrap_or(Part::Weights)))?;
        let (mut any_moved, mut all_moved) = (false, true);
        for part in PARTS.into_iter().filter(|&part| target.part.is_none_or(|it| it == part)) {
            let has_moved = shift(self, target.model.part(part))?;
            any_moved |= has_moved;
            all_moved &= has_moved;
        }
        self.forbid(!model.is_started, "talks to an engine that has not started");
        if model.is_started {
            self.harm_if(spec.strict_moves && !all_moved, Rule::RedundantMove, "kills the engine");
            self.harm_if(!any_moved, Rule::DoubleSleep, "has lost track of the engine");
        }
        Ok(())
    }
}
