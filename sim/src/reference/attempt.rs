//! Tries one transition on copies of the buffers, and notes what it takes and what harm it does.

use shardlock_core::limits::{CHANGES_MAX, TICKETS_MAX};
use shardlock_core::{Cost, ModelId, ModelSpec, Part, PartId, PoolId, Rule, Transition};

use super::bytes::{Held, PerPool, overflows, sum, wide};
use super::{ModelRecord, ReferenceModel, Rows, Slot, Transfer, Value};

/// Why a transition must not run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Harm {
    /// The name that a refusal must give it. Nonsense, such as waking a critic, may go by any.
    pub rule: Option<Rule>,
    pub what: &'static str,
}

#[derive(Clone, Debug)]
pub(crate) struct Attempt {
    pub transition: Transition,
    harm: Option<Harm>,
    pub(super) touches: Vec<Touch>,
    /// What it holds until it ends.
    pub takes: PerPool<Held>,
    /// The copy that a staged save leaves on the host.
    pub(super) stages: u128,
    pub(super) ends_staged_saves: Vec<ModelId>,
    pub gpu_peaks: PerPool<u128>,
    pub host_peak: u128,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Touch {
    pub id: PartId,
    pub after: Slot,
    /// In place, so that stopping half way leaves garbage.
    pub writes: bool,
    /// It is only read, and from the host.
    pub spares_gpu: bool,
}

/// What work needs of a part.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Location {
    /// It is on the GPU, or streams through it.
    Gpu,
    /// It has a copy on the host.
    Host,
    Anywhere,
}

/// A transition that means nothing in this job.
pub(super) struct Meaningless;

pub(super) type Tried<T = ()> = Result<T, Meaningless>;

pub(super) struct DryRun<'a> {
    pub reference: &'a ReferenceModel,
    pub attempt: Attempt,
}

impl ReferenceModel {
    pub(crate) fn attempt(&self, transition: Transition) -> Attempt {
        let attempt = Attempt {
            transition,
            harm: None,
            touches: Vec::new(),
            takes: PerPool::default(),
            stages: 0,
            ends_staged_saves: Vec::new(),
            gpu_peaks: PerPool::default(),
            host_peak: 0,
        };
        let mut dry_run = DryRun { reference: self, attempt };
        if dry_run.carry_out().is_err() || dry_run.attempt.touches.len() > CHANGES_MAX {
            dry_run.attempt.harm = Some(Harm { rule: None, what: "means nothing in this job" });
        }
        let mut attempt = dry_run.attempt;
        let peak = sum(self.in_use(), &attempt.takes);
        for (id, pool) in self.spec.each_pool() {
            attempt.gpu_peaks[id.index()] = self.on_gpu(&peak, id);
            attempt.host_peak = attempt.host_peak.max(self.on_node(&peak, pool.node));
        }
        attempt
    }

    /// The harm that `attempt` does on a rank of `home` whose GPU has `leaked`.
    pub(crate) fn harm(&self, attempt: &Attempt, home: PoolId, leaked: u128) -> Option<Harm> {
        let overflows_gpu = self.spec.each_pool().any(|(id, pool)| {
            let peak = attempt.gpu_peaks[id.index()] + if id == home { leaked } else { 0 };
            attempt.takes[id.index()].gpu() > 0 && overflows(peak, pool.capacity)
        });
        let (rule, what) = match attempt.harm {
            Some(harm) => return Some(harm),
            None if overflows_gpu => (Rule::GpuOverBudget, "overflows a GPU"),
            None if overflows(attempt.host_peak, self.spec.host_capacity) => {
                (Rule::HostOverBudget, "overflows a node")
            }
            None if self.open.len() == TICKETS_MAX => (Rule::IllegalTransition, "has no ticket"),
            None => return None,
        };
        Some(Harm { rule: Some(rule), what })
    }
}

impl Attempt {
    pub(crate) fn allocates(&self) -> bool {
        self.takes.iter().any(|held| held.gpu() + held.host > 0)
    }

    pub(crate) fn has_parts(&self) -> bool {
        !self.touches.is_empty()
    }
}

impl<'a> DryRun<'a> {
    fn carry_out(&mut self) -> Tried {
        let transition = self.attempt.transition;
        let is_work = self.work()?;
        if !is_work {
            self.shift()?;
        }
        self.share_buffer()?;
        self.avoid_paused()?;
        let uses_whole = matches!(
            transition,
            Transition::Gather(_)
                | Transition::Reshard(_)
                | Transition::Wait(_)
                | Transition::Sync { .. }
                | Transition::Forward { .. }
                | Transition::Generate(_)
                | Transition::Validate(_)
                | Transition::Save { .. }
                | Transition::Merge(_)
                | Transition::Unmerge(_)
        );
        for (id, _) in self.reference.slots().filter(|(_, slot)| slot.is_gathered) {
            let intrudes = if transition.model() == Some(id.model) { !uses_whole } else { is_work };
            self.harm_if(intrudes, Rule::LeftGathered, "runs beside a gathered copy");
        }
        Ok(())
    }

    /// Keeps the harm that comes first in the table of rules.
    pub(super) fn harm_if(&mut self, is_done: bool, rule: Rule, what: &'static str) {
        let known = self.attempt.harm.and_then(|harm| harm.rule);
        if is_done && known.is_none_or(|known| rule < known) {
            self.attempt.harm = Some(Harm { rule: Some(rule), what });
        }
    }

    pub(super) fn model(&self, id: ModelId) -> Tried<(&'a ModelSpec, &'a ModelRecord)> {
        self.reference.spec.model(id).zip(self.reference.models.get(id.index())).ok_or(Meaningless)
    }

    /// A model that is not an engine.
    pub(super) fn trainers(&self, id: ModelId) -> Tried<(&'a ModelSpec, &'a ModelRecord)> {
        self.model(id).ok().filter(|(spec, _)| !spec.is_engine()).ok_or(Meaningless)
    }

    pub(super) fn slot(&self, id: PartId) -> Tried<Slot> {
        self.reference.stored(id).map(|stored| stored.slot).ok_or(Meaningless)
    }

    /// A value that no buffer has held before.
    pub(super) fn fresh(&self) -> Value {
        Value::Written(self.reference.begun)
    }

    /// Locks a part, and lets `change` move, make or free its buffers. Says whether it did.
    pub(super) fn place(&mut self, id: PartId, change: impl FnOnce(&mut Slot)) -> Tried<bool> {
        let stored = self.reference.stored(id).ok_or(Meaningless)?;
        let before = &stored.slot;
        let mut after = stored.slot;
        change(&mut after);
        let mut open = self.reference.open.iter().flat_map(|attempt| &attempt.touches);
        self.harm_if(open.any(|touch| touch.id == id), Rule::CopyInFlight, "races a transition");
        let is_changed = after != *before;
        if is_changed
            && !matches!(self.attempt.transition, Transition::Wait(_) | Transition::Abort(_))
        {
            self.race(before);
        }

        let (spec, _) = self.model(id.model)?;
        let takes = &mut self.attempt.takes[spec.pool.index()];
        let sizes = &stored.sizes;
        takes.take_gpu(spec.is_engine(), sizes.gpu(&after).saturating_sub(sizes.gpu(before)));
        let host_rows = |slot: &Slot| slot.host.map(|buffer| buffer.rows);
        takes.host += if host_rows(&after) != host_rows(before) && sizes.pinned == 0 {
            sizes.host_copy(&after) + sizes.with_cpu(&after).saturating_sub(sizes.with_cpu(before))
        } else {
            sizes.host(&after).saturating_sub(sizes.host(before))
        };
        self.attempt.touches.push(Touch { id, after, writes: false, spares_gpu: false });
        Ok(is_changed)
    }

    /// As [`place`](Self::place), for a `change` that writes values in place.
    pub(super) fn write(&mut self, id: PartId, change: impl FnOnce(&mut Slot)) -> Tried {
        self.race(&self.slot(id)?);
        self.place(id, change)?;
        if let Some(touch) = self.attempt.touches.last_mut() {
            touch.writes = true;
        }
        Ok(())
    }

    /// Looks for a part where work needs it.
    pub(super) fn find(&mut self, id: PartId, location: Location) -> Tried<Slot> {
        let slot = self.slot(id)?;
        let (spec, _) = self.model(id.model)?;
        let is_streamed =
            spec.streams(id.part) && slot.host.is_some_and(|buffer| buffer.rows == Rows::Own);
        let is_there = match location {
            Location::Gpu => slot.stays_on_gpu() || is_streamed,
            Location::Host => slot.host.is_some() && slot.not_on_host == 0,
            Location::Anywhere => slot.exists() && !slot.is_split(),
        };
        self.harm_if(!is_there, Rule::NotResident, "works on memory that is not there");
        Ok(slot)
    }

    /// Looks at the values that work is about to read.
    pub(super) fn inspect(&mut self, id: PartId, location: Location) -> Tried {
        let slot = self.find(id, location)?;
        let (spec, model) = self.model(id.model)?;
        self.race(&slot);
        self.harm_if(slot.value() == Value::Garbage, Rule::UndefinedWeights, "reads garbage");
        self.harm_if(
            model.is_untied && id.part == Part::Weights,
            Rule::BrokenTie,
            "reads a split tie",
        );
        let computes = matches!(
            self.attempt.transition,
            Transition::Forward { .. }
                | Transition::Backward { .. }
                | Transition::Generate(_)
                | Transition::GenerateAsync(_)
                | Transition::Validate(_)
                | Transition::Run(_)
        );
        let lacks_buffers = computes && model.has_lost_buffers && id.part == Part::Weights;
        self.harm_if(lacks_buffers, Rule::UndefinedWeights, "computes with garbage buffers");
        let has_learnt = spec.role.is_trained() || spec.refreshed;
        let is_behind = slot.value() == Value::Source && !model.updates.is_empty();
        let base = self.slot(id.model.part(Part::Weights))?.value();
        let has_new_base = !matches!(base, Value::Source | Value::Garbage);
        let forgets = has_learnt && is_behind && !has_new_base && id.part == spec.trained_part();
        self.harm_if(forgets, Rule::LostUpdate, "goes back to before training");
        Ok(())
    }

    pub(super) fn read(&mut self, id: PartId, location: Location) -> Tried {
        self.inspect(id, location)?;
        self.place(id, |_| {})?;
        if let Some(touch) = self.attempt.touches.last_mut() {
            touch.spares_gpu = location != Location::Gpu;
        }
        if location == Location::Anywhere {
            self.trust_backup(id)?;
        }
        Ok(())
    }

    pub(super) fn update(&mut self, id: PartId) -> Tried {
        self.inspect(id, Location::Gpu)?;
        let value = self.fresh();
        self.write(id, |slot| slot.write(value))
    }

    /// Takes working memory on the GPUs of a model's pool.
    pub(super) fn spend(&mut self, spec: &ModelSpec, cost: Cost) {
        let pool = &self.reference.spec.pools[spec.pool.index()];
        self.attempt.takes[spec.pool.index()].take_cost(spec.is_engine(), cost, pool);
    }

    /// Takes a staging buffer on the host for each of a model's ranks.
    pub(super) fn stage(&mut self, spec: &ModelSpec) {
        let ranks = self.reference.spec.pools[spec.pool.index()].ranks_per_node;
        self.attempt.takes[spec.pool.index()].host +=
            wide(spec.costs.host_staging) * u128::from(ranks);
    }

    fn race(&mut self, slot: &Slot) {
        let (rule, what) = match slot.transfer {
            None => return,
            Some(Transfer::Up { .. } | Transfer::Down) => (Rule::CopyInFlight, "races a copy"),
            Some(Transfer::Save) => (Rule::SaveInFlight, "races a save"),
            Some(Transfer::Generation) => (Rule::GenerationInFlight, "races a generation"),
        };
        self.harm_if(true, rule, what);
    }
}
