//! What each move does to the buffers.

use shardlock_core::{Allocator, Cost, Divided, HostCopy, ModelId, ModelSpec, Part, PartId, Rule};
use shardlock_core::{Target, Transition};

use super::attempt::{DryRun, Location, Meaningless, Tried};
use super::bytes::left_by;
use super::{ModelRecord, Rows, Slot, Transfer, Value};

impl<'a> DryRun<'a> {
    pub(super) fn shift(&mut self) -> Tried {
        match self.attempt.transition {
            Transition::Load { model, by } => self.load(model, by),
            Transition::Shard(model) => self.shard(model),
            Transition::Fill(model) => self.fill(model),
            Transition::Tie(model) => self.trainers(model).and_then(|_| self.mend(model)),
            Transition::RebuildBuffers(model) => self.mend(model),
            Transition::Onload { target, asynchronous, keep_host } => {
                self.each(target, |dry_run, id| dry_run.onload(id, asynchronous, keep_host))
            }
            Transition::Offload { target, asynchronous } => self.each(target, |dry_run, id| {
                let is_buffer = dry_run.by_hand(id)?.preallocates && id.part == Part::Grads;
                if is_buffer && !dry_run.slot(id)?.is_used() {
                    return dry_run.place(id, |slot| *slot = Slot::default()).map(drop);
                }
                dry_run.place(id, |slot| download(slot, asynchronous)).map(drop)
            }),
            Transition::OffloadChunks { part, chunks, asynchronous } => {
                self.offload_chunks(part, chunks, asynchronous)
            }
            Transition::Gather(model) => self.gather(model),
            Transition::Reshard(model) => self.each(model.into(), |dry_run, id| {
                dry_run.place(id, |slot| slot.is_gathered = false).map(drop)
            }),
            Transition::Discard(target) => {
                self.each(target, |dry_run, id| dry_run.replace(id, Slot::default()))
            }
            Transition::BuildOptimizer(model) => {
                self.throw_away(model.part(Part::Optimizer))?;
                self.make_optimizer(model)
            }
            Transition::ResetOptimizer(model) => {
                self.forbid(self.model(model)?.1.optimizer.is_none(), "resets no optimizer");
                self.make_optimizer(model)
            }
            Transition::Start { engine, dummy } => self.start(engine, dummy),
            Transition::Sleep { engine, deep } => self.sleep(engine.into(), deep),
            Transition::Release { part, deep } => self.sleep(part.into(), deep),
            Transition::Abort(engine) => self.abort(engine),
            Transition::Backup(model) => self.each(model.into(), Self::backup),
            Transition::Pause(model) => self.pause(model),
            Transition::Unpause(model) => self.unpause(model),
            Transition::Wake { target, keep_host } => self.wake(target, keep_host),
            Transition::Wait(target) => self.wait(target),
            Transition::Trim => Ok(()),
            _ => Err(Meaningless),
        }
    }

    fn load(&mut self, model: ModelId, by: HostCopy) -> Tried {
        let rows = match by {
            HostCopy::WholePerGroup => Rows::AllOnFirst,
            HostCopy::Whole => Rows::All,
            _ => Rows::Own,
        };
        self.divide(self.model(model)?.0);
        self.each(model.into(), |dry_run, id| {
            dry_run.forbid(dry_run.slot(id)?.exists(), "loads over what is there");
            dry_run.replace(id, Slot::new(true, rows, Value::Source))
        })
    }

    fn shard(&mut self, model: ModelId) -> Tried {
        let (spec, _) = self.model(model)?;
        self.divide(spec);
        self.spend(spec, spec.costs.reshape);
        self.each(model.into(), |dry_run, id| {
            let old = dry_run.slot(id)?;
            dry_run.forbid(old.buffer().is_some_and(|b| b.rows == Rows::Own), "shards a shard");
            let new = Slot::new(spec.streams(id.part), Rows::Own, old.value());
            dry_run.place(id, |slot| *slot = Slot { elsewhere: old.elsewhere, ..new }).map(drop)
        })
    }

    fn fill(&mut self, model: ModelId) -> Tried {
        let (spec, _) = self.model(model)?;
        self.spend(spec, spec.costs.reshape);
        self.stage(spec);
        self.each(model.into(), |dry_run, id| {
            dry_run.find(id, Location::Anywhere)?;
            dry_run.throw_away(id)?;
            dry_run.write(id, |slot| slot.write(Value::Source))
        })
    }

    /// Repairs what lies beside the weights. A sleeping engine runs nothing.
    fn mend(&mut self, model: ModelId) -> Tried {
        let location =
            if self.model(model)?.0.is_engine() { Location::Gpu } else { Location::Anywhere };
        self.find(model.part(Part::Weights), location)?;
        self.place(model.part(Part::Weights), |_| {}).map(drop)
    }

    fn onload(&mut self, id: PartId, asynchronous: bool, keep_host: Option<bool>) -> Tried {
        let slot = self.slot(id)?;
        let spec = self.by_hand(id)?;
        let is_whole = slot.host.is_some_and(|buffer| buffer.rows != Rows::Own);
        self.harm_if(is_whole && spec.shards > 1, Rule::UnshardedReload, "puts all rows on a GPU");
        self.forbid(id.part.is_parameters() && !slot.exists(), "onloads nothing");
        if spec.preallocates && id.part == Part::Grads && !slot.exists() {
            let buffer = Slot::new(spec.streams(id.part), Rows::Own, Value::Source);
            return self.place(id, |slot| *slot = buffer).map(drop);
        }
        let keeps_host = self.keeps_host(id, keep_host)?;
        self.place(id, |slot| upload(slot, keeps_host, asynchronous)).map(drop)
    }

    fn offload_chunks(&mut self, id: PartId, chunks: u16, asynchronous: bool) -> Tried {
        let (spec, _) = self.trainers(id.model)?;
        let all = &self.reference.spec;
        let pool = &all.pools[spec.pool.index()];
        let shares_buffer = spec.swaps_into.is_some()
            || all.models.iter().any(|other| other.swaps_into == Some(id.model));
        let is_another_s = spec.backups > 0 || spec.preallocates || shares_buffer;
        let has_no_chunks = pool.offload_chunk.0 == 0 || is_another_s || spec.streams(id.part);
        self.harm_if(has_no_chunks, Rule::ModeConflict, "unmaps a piece of one mapping");
        let is_unsharded = self.slot(id)?.gpu.is_some_and(|buffer| buffer.rows != Rows::Own);
        self.forbid(is_unsharded, "takes chunks of what is no shard");
        let left = left_by(spec.size(id.part).shard, pool, chunks);
        self.place(id, |slot| {
            if chunks > 0 {
                download_all_but(slot, left, asynchronous);
            }
        })
        .map(drop)
    }

    fn gather(&mut self, model: ModelId) -> Tried {
        let mut communicates = false;
        self.each(model.into(), |dry_run, id| {
            dry_run.by_hand(id)?;
            dry_run.find(id, Location::Gpu)?;
            let has_a_shard = |slot: &Slot| slot.gpu.is_some_and(|b| b.rows == Rows::Own);
            communicates |= dry_run.place(id, |slot| slot.is_gathered = has_a_shard(slot))?;
            Ok(())
        })?;
        let (spec, _) = self.model(model)?;
        if communicates {
            let unit = spec.costs.reshape;
            self.spend(spec, Cost { buffers: unit.buffers + spec.costs.gather_or_start, ..unit });
        }
        Ok(())
    }

    fn wait(&mut self, target: Option<Target>) -> Tried {
        if let Some(Target { model, part }) = target {
            self.slot(model.part(part.unwrap_or(Part::Weights)))?;
        }
        let reference = self.reference;
        for (id, slot) in
            reference.slots().filter(|(id, _)| target.is_none_or(|t| t.model == id.model))
        {
            let (spec, model) = self.model(id.model)?;
            let ends_staged_save = model.staged > 0 && id.part == spec.trained_part();
            if ends_staged_save {
                self.attempt.ends_staged_saves.push(id.model);
            }
            let is_named = target.is_none_or(|target| names(target, id.part));
            let is_kept = matches!(slot.value(), Value::Written(_)) && !slot.is_only_copy();
            let rests_on_it = model.staged > 0 && id.part == Part::Optimizer && is_kept;
            if slot.transfer == Some(Transfer::Generation) {
                self.judge_samples(id.model)?;
            }
            let is_one_job = |kind| matches!(kind, Transfer::Save | Transfer::Generation);
            if ends_staged_save
                || rests_on_it
                || slot.transfer.is_some_and(|kind| is_named || is_one_job(kind))
            {
                self.place(id, Slot::finish_transfer)?;
            }
        }
        Ok(())
    }

    /// Visits the parts that a move names.
    fn each(&mut self, target: Target, mut visit: impl FnMut(&mut Self, PartId) -> Tried) -> Tried {
        let (spec, _) = self.trainers(target.model)?;
        match target.part {
            Some(part) => visit(self, target.model.part(part)),
            None => spec.parameters().try_for_each(|part| visit(self, target.model.part(part))),
        }
    }

    pub(super) fn engine(&self, id: ModelId) -> Tried<(&'a ModelSpec, &'a ModelRecord)> {
        self.model(id).ok().filter(|(spec, _)| spec.is_engine()).ok_or(Meaningless)
    }

    fn by_hand(&mut self, id: PartId) -> Tried<&'a ModelSpec> {
        let (spec, _) = self.model(id.model)?;
        self.harm_if(spec.streams(id.part), Rule::ModeConflict, "moves what streams itself");
        Ok(spec)
    }

    fn replace(&mut self, id: PartId, new: Slot) -> Tried {
        self.throw_away(id)?;
        self.place(id, |slot| *slot = new).map(drop)
    }

    fn throw_away(&mut self, id: PartId) -> Tried {
        let is_lost = id.part != Part::Grads && self.slot(id)?.is_only_copy();
        self.harm_if(is_lost, Rule::LostUpdate, "loses an update");
        let (spec, model) = self.model(id.model)?;
        let rests_on_staged_save = model.staged > 0
            && [spec.trained_part(), Part::Optimizer].contains(&id.part)
            && matches!(self.slot(id)?.value(), Value::Written(_))
            && !is_lost;
        self.harm_if(rests_on_staged_save, Rule::SaveInFlight, "trusts a save that may fail");
        Ok(())
    }

    /// An optimizer refers to the parameters that it trains. Megatron's allocates beside them.
    fn make_optimizer(&mut self, model: ModelId) -> Tried {
        let (spec, _) = self.trainee(model)?;
        let parameters = model.part(spec.trained_part());
        let state = model.part(Part::Optimizer);
        self.place(parameters, |_| {})?;
        if !spec.preallocates {
            return self.place(state, |slot| *slot = Slot::default()).map(drop);
        }
        let is_on_gpu = self.slot(parameters)?.stays_on_gpu();
        let on_host = !is_on_gpu || spec.streams(Part::Optimizer);
        self.place(state, |slot| *slot = Slot::new(on_host, Rows::Own, Value::Source))?;
        self.place(model.part(Part::Grads), |slot| {
            if is_on_gpu && !slot.exists() {
                *slot = Slot::new(false, Rows::Own, Value::Source);
            }
        })
        .map(drop)
    }

    pub(super) fn keeps_host(&self, id: PartId, choice: Option<bool>) -> Tried<bool> {
        let (spec, _) = self.model(id.model)?;
        let is_pinned = spec.backups > 0 && id.part.is_parameters();
        let allocator = self.reference.spec.pools[spec.pool.index()].allocator;
        Ok(choice.unwrap_or(is_pinned || allocator != Allocator::Caching))
    }

    pub(super) fn divide(&mut self, spec: &ModelSpec) {
        let splits = |count: u32, among: u32| count > 0 && count.checked_rem(among) == Some(0);
        let tiles = splits(self.reference.spec.pools[spec.pool.index()].ranks, spec.shards);
        let all_split = spec.divisions.iter().all(|d| match d.what {
            Divided::KvHeads => splits(d.count, d.among) || splits(d.among, d.count),
            Divided::NonEmptyMicroBatches => d.count.checked_div(d.among).is_some_and(|n| n > 0),
            _ => splits(d.count, d.among),
        });
        self.harm_if(!(tiles && all_split), Rule::Indivisible, "leaves a remainder");
    }

    pub(super) fn forbid(&mut self, is_done: bool, what: &'static str) {
        self.harm_if(is_done, Rule::IllegalTransition, what);
    }
}

fn names(target: Target, part: Part) -> bool {
    target.part == Some(part) || target.part.is_none() && part.is_parameters()
}

pub(super) fn upload(slot: &mut Slot, keeps_host: bool, asynchronous: bool) {
    if slot.host.is_some() && !slot.stays_on_gpu() {
        slot.start_upload(keeps_host);
        if !asynchronous {
            slot.finish_transfer();
        }
    }
}

pub(super) fn download(slot: &mut Slot, asynchronous: bool) {
    download_all_but(slot, 0, asynchronous);
}

fn download_all_but(slot: &mut Slot, left: u128, asynchronous: bool) {
    if slot.stays_on_gpu() || slot.left_on_gpu > left {
        slot.start_download(left);
        if !asynchronous || slot.gpu.is_none() {
            slot.finish_transfer();
        }
    }
}
