//! What a cycle of work uses and holds when nothing ever moves.
//!
//! It is read off a copy of the machine, so the scheduler has no idea of its own of what a
//! transition needs.

use heapless::Vec;

use super::slots::Slots;
use super::{NoPlan, PlanOptions};
use crate::limits::{CYCLE_MAX, POOLS_MAX};
use crate::machine::ledger::Demand;
use crate::machine::lifecycle;
use crate::machine::state::Binding;
use crate::rules::not_resident::works_on_host;
use crate::spec::ids::PARTS_MAX;
use crate::{Access, Bytes, Contents, Effects, Machine, Part, PartId, State, Transition};

pub(super) struct Profile {
    /// Every part that can be moved.
    pub(super) parts: Vec<Uses, PARTS_MAX>,
    pub(super) loads: Vec<Load, CYCLE_MAX>,
    /// The boundaries at which nothing may move.
    pub(super) unbroken: Slots,
}

/// How the cycle uses one part.
#[derive(Clone, Copy, Debug)]
pub(super) struct Uses {
    pub(super) id: PartId,
    /// Where it must be on the GPU.
    pub(super) needed: Slots,
    /// Where work reads its host copy.
    pub(super) read_on_host: Slots,
    /// Where a save reads it, from the GPU or from the host.
    pub(super) saved: Slots,
    /// Where it changes, which outdates a host copy.
    pub(super) written: Slots,
    /// Where all of it is replaced, so that what it held before does not matter.
    pub(super) replaced: Slots,
    /// The boundaries at which it exists. Gradients do only for a while.
    pub(super) exists: Slots,
}

/// Memory around one piece of work, with every part on the GPU.
#[derive(Clone, Copy, Debug)]
pub(super) struct Load {
    /// The peak, by pool.
    pub(super) gpus: [Bytes; POOLS_MAX],
    /// The peak, by node.
    pub(super) hosts: [Bytes; POOLS_MAX],
    /// At the boundary before it, by node.
    pub(super) hosts_before: [Bytes; POOLS_MAX],
}

impl Profile {
    #[inline(never)] // Its machines are then off the stack during the search.
    pub(super) fn of(
        machine: &Machine,
        cycle: &[Transition],
        options: &PlanOptions,
    ) -> Result<Self, NoPlan> {
        if cycle.len() > CYCLE_MAX {
            return Err(NoPlan::TooLong);
        }
        let unbroken = Slots::from_bits(options.unbroken).without(Slots::only(0));
        let mut machine = all_resident(machine);
        let spec = &machine.spec;
        let movable =
            spec.parts().filter(|id| spec.model(id.model).is_some_and(|m| !m.streams(id.part)));
        let none = Slots::NONE;
        let parts = movable.map(|id| Uses {
            id,
            needed: none,
            read_on_host: none,
            saved: none,
            written: none,
            replaced: none,
            exists: none,
        });
        let mut profile =
            Self { parts: parts.take(PARTS_MAX).collect(), loads: Vec::new(), unbroken };
        // The first lap creates the optimizer's state, and the second is like every later one.
        for is_steady in [false, true] {
            for (slot, &work) in cycle.iter().enumerate() {
                let mut effects = Effects::empty(work, &machine.spec);
                let is_work = match work {
                    Transition::ResetOptimizer(_) => true,
                    // It lasts until a `wait`, which no cycle has.
                    Transition::GenerateAsync(_) => false,
                    _ => effects.phase.is_some(),
                };
                if !is_work || machine.work_out(&mut effects).is_err() {
                    return Err(NoPlan::NotWork { slot });
                }
                if is_steady {
                    profile.record(&machine, slot, &effects, options)?;
                }
                machine.set_parts(&effects);
                machine.settle_outside_parts(&effects);
            }
        }
        for uses in &mut profile.parts {
            uses.widen(unbroken, cycle.len());
        }
        Ok(profile)
    }

    fn record(
        &mut self,
        machine: &Machine,
        slot: usize,
        effects: &Effects,
        options: &PlanOptions,
    ) -> Result<(), NoPlan> {
        let only_adapter = effects.transition.adapter_receiver(&machine.spec).is_some();
        for uses in &mut self.parts {
            let when = |holds: bool| if holds { Slots::only(slot) } else { Slots::NONE };
            uses.exists |= when(machine.part(uses.id).exists());
            if let Some(change) = effects.changes.iter().find(|change| change.part == uses.id) {
                let is_saved =
                    change.reads() && matches!(effects.transition, Transition::Save { .. });
                let needed = is_saved && options.saves_from_gpu
                    || change.access != Access::Move && !works_on_host(effects.transition, change);
                uses.needed |= when(needed);
                uses.saved |= when(is_saved);
                uses.read_on_host |= when(change.access == Access::ReadHost);
                uses.written |= when(change.writes());
                uses.replaced |=
                    when(needed && change.access == Access::Overwrite && !only_adapter);
            }
        }
        let hosts = |extra| machine.ledger.host_totals(&machine.spec, extra);
        let load = Load {
            gpus: effects.gpu_peaks,
            hosts: hosts(&effects.demands),
            hosts_before: hosts(&[Demand::default(); POOLS_MAX]),
        };
        self.loads.push(load).map_err(|_| NoPlan::TooLong)
    }
}

impl Uses {
    /// What one piece of an unbroken run needs, all of them do.
    fn widen(&mut self, unbroken: Slots, length: usize) {
        let mut run = Slots::NONE;
        for slot in 0..length {
            run |= Slots::only(slot);
            if slot + 1 == length || !unbroken.has(slot + 1) {
                if let Some((first_use, start)) = (self.needed & run).next(0).zip(run.next(0)) {
                    self.needed |= run;
                    if self.replaced.has(first_use) {
                        self.replaced |= Slots::only(start);
                    }
                }
                run = Slots::NONE;
            }
        }
    }
}

/// The job after its start-up, with everything that can be on a GPU there.
fn all_resident(machine: &Machine) -> Machine {
    let mut state = State::new(&machine.spec);
    state.leaked = machine.state.leaked;
    for (spec, model) in machine.spec.models.iter().zip(&mut state.models) {
        model.started = spec.is_engine();
        model.optimizer = if spec.role.is_trained() { Binding::Live } else { Binding::None };
        for part in spec.parts().filter(|&part| part.is_parameters() || part == Part::Kv) {
            let held = lifecycle::new_shard(spec.streams(part)).written(Contents::Source);
            model.parts.set(part, held);
        }
    }
    let mut spec = machine.spec.clone();
    for model in &mut spec.models {
        // The scheduler frees an empty gradient buffer at once, since that copies nothing.
        model.preallocates = false;
    }
    Machine::from_parts(spec, state, Default::default())
}
