//! Writes down the moves that a scheduler asks for, by running the work on a machine.
//!
//! The scheduler says where each part should be at each point of the cycle, and the moves depend on
//! where the parts are. So the step is run until it repeats, and its last run is the one written down.

use shardlock_core::{Machine, Op, Pending, Point, Scheduler, Transition};
use shardlock_job::Schedule;

use super::work::{Cycle, Saves, Task, is_loop};

/// By then the optimizer's state exists, and has been wherever the plan sends it.
const STEADY_STEP: usize = 3;

pub(super) fn schedule(
    machine: &Machine,
    init: &[Task],
    cycle: &Cycle,
    scheduler: &Scheduler,
) -> Schedule {
    let mut writer =
        MoveWriter { machine: machine.clone(), scheduler, ops: Vec::new(), keeps_weights: false };
    let start = Point::Before(0);
    // The plan drops an engine's weights ahead of the cycle's sync, but init may generate with them.
    let generates = |work| matches!(work, Transition::Generate(_) | Transition::Validate(_));
    for task in init {
        task.each(&mut |work| writer.keeps_weights |= generates(work));
    }
    writer.go_to(start);
    writer.keeps_weights = false;
    for task in init {
        writer.outside(task, start);
    }
    writer.go_to(start);
    let init = std::mem::take(&mut writer.ops);

    for _ in 0..STEADY_STEP {
        writer.ops.clear();
        let mut slot = 0_usize;
        for (task, is_planned) in &cycle.tasks {
            if *is_planned {
                writer.planned(task, &mut slot);
            } else if cycle.saves == Saves::Late && task.is_save() {
                let next = Point::Before(if slot < cycle.slots.len() { slot } else { 0 });
                writer.go_to(next);
                writer.outside(task, next);
            } else {
                writer.outside(task, slot.checked_sub(1).map_or(start, Point::After));
            }
        }
        writer.go_to(start);
    }
    Schedule { init, step: writer.ops }
}

struct MoveWriter<'a> {
    machine: Machine,
    scheduler: &'a Scheduler,
    ops: Vec<Op>,
    keeps_weights: bool,
}

impl MoveWriter<'_> {
    fn planned(&mut self, task: &Task, slot: &mut usize) {
        let first = Point::Before(*slot);
        self.go_to(first);
        match task {
            Task::Do(work) => {
                self.run(*work);
                *slot += 1;
            }
            // Nothing is moved inside, but a `trim` or a `wait` may be due.
            Task::Block(block, body) => self.block(*block, |writer| {
                for task in body {
                    writer.planned(task, slot);
                }
                writer.go_to(first);
            }),
        }
    }

    /// Runs work that the cycle leaves out. A block may be skipped, so it must end as it began, with
    /// every part where the plan has it at the point `back`.
    fn outside(&mut self, task: &Task, back: Point) {
        match task {
            Task::Do(work) => {
                self.moves(|scheduler, machine| scheduler.next_move_outside(machine, *work));
                self.run(*work);
            }
            Task::Block(block, body) => {
                self.settle_at(back);
                self.block(*block, |writer| {
                    for task in body {
                        writer.outside(task, back);
                    }
                    writer.settle_at(back);
                });
            }
        }
    }

    fn block(&mut self, block: shardlock_core::Block, body: impl FnOnce(&mut Self)) {
        let begin = self.ops.len();
        self.ops.push(Op::Begin(block));
        body(self);
        let trims = self.ops.iter().skip(begin).any(|op| *op == Op::Do(Transition::Trim));
        self.ops.push(Op::End);
        // Later moves were planned for a trimmed cache, so trim even if the block is skipped.
        if trims && !is_loop(block) {
            self.run(Transition::Trim);
        }
    }

    fn go_to(&mut self, point: Point) {
        self.moves(|scheduler, machine| scheduler.next_move_to(machine, point));
    }

    /// The same with no move left under way, since a block that is skipped would not wait for it.
    fn settle_at(&mut self, point: Point) {
        self.go_to(point);
        let parts = self.machine.spec().parts().map(|id| self.machine.part(id).pending);
        let mut pending = parts.flatten();
        if pending.any(|it| matches!(it, Pending::Onload { .. } | Pending::Offload)) {
            drop(pending);
            self.run(Transition::Wait(None));
        }
    }

    fn moves(&mut self, next: impl Fn(&Scheduler, &Machine) -> Option<Transition>) {
        while let Some(next) = next(self.scheduler, &self.machine) {
            let next = match next {
                Transition::Start { engine, .. } if self.keeps_weights => {
                    Transition::Start { engine, dummy: false }
                }
                Transition::Sleep { engine, .. } if self.keeps_weights => {
                    Transition::Sleep { engine, deep: false }
                }
                Transition::Release { part, .. } if self.keeps_weights => {
                    Transition::Release { part, deep: false }
                }
                other => other,
            };
            if !self.run(next) {
                return;
            }
        }
    }

    /// Writes a transition down even if it is refused, so that the check reports it.
    fn run(&mut self, transition: Transition) -> bool {
        self.ops.push(Op::Do(transition));
        if self.machine.apply(transition).is_ok() {
            return true;
        }
        self.machine = self.machine.unbounded();
        self.machine.apply(transition).is_ok()
    }
}
