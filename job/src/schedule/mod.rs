//! A schedule in the machine's terms, and the way back to a job file's entries.

pub(crate) mod reader;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use shardlock_core::{Block, Names, Op, Phase, Spec};

use crate::error::Key;
use crate::file::{Entry, ScheduleTable};

/// The transitions of a job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Schedule {
    /// Runs once, as step 0.
    pub init: Vec<Op>,
    /// Runs in every step from 1 on.
    pub step: Vec<Op>,
}

/// One of the two lists of a [`Schedule`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Section {
    /// [`Schedule::init`]
    Init,
    /// [`Schedule::step`]
    Step,
}

impl Section {
    /// The list that runs in the step with this number.
    pub fn of_step(step: u64) -> Self {
        if step == 0 { Self::Init } else { Self::Step }
    }

    /// Its key in `[schedule]`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Init => "init",
            Self::Step => "step",
        }
    }
}

impl Schedule {
    /// The ops of one list.
    pub fn ops(&self, section: Section) -> &[Op] {
        match section {
            Section::Init => &self.init,
            Section::Step => &self.step,
        }
    }

    /// The ops of one list, to change.
    pub fn ops_mut(&mut self, section: Section) -> &mut Vec<Op> {
        match section {
            Section::Init => &mut self.init,
            Section::Step => &mut self.step,
        }
    }

    /// A hash that stands for the schedule in a search that meets too many to keep them. It may
    /// differ between builds.
    pub fn fingerprint(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one(self)
    }

    /// The phase that each op counts towards. A move in a step belongs to the work that it
    /// prepares, or, at the end of the step, to the work that it follows.
    pub fn phases(&self, section: Section, spec: &Spec) -> Vec<Phase> {
        let own = |op: &Op| if let Op::Do(transition) = op { transition.phase(spec) } else { None };
        let ops = self.ops(section);
        if section == Section::Init {
            return ops.iter().map(|op| own(op).unwrap_or(Phase::Init)).collect();
        }
        let mut next = ops.iter().rev().find_map(own).unwrap_or(Phase::Init);
        let mut phases = vec![next; ops.len()];
        for (op, phase) in ops.iter().zip(&mut phases).rev() {
            next = own(op).unwrap_or(next);
            *phase = next;
        }
        phases
    }

    /// The key, in a job file, of the op at position `at`.
    pub fn key(&self, section: Section, at: usize) -> Key {
        let mut list = Key::of(["schedule", section.name()]);
        let mut index = 0;
        let mut outer = Vec::new();
        for op in self.ops(section).iter().take(at) {
            (list, index) = match op {
                Op::Do(_) => (list, index + 1),
                Op::Begin(block) => {
                    let body =
                        list.index(index).name(if *block == Block::Maybe { "maybe" } else { "do" });
                    outer.push((list, index + 1));
                    (body, 0)
                }
                Op::End => outer.pop().unwrap_or((list, index)),
            };
        }
        list.index(index)
    }

    /// As a job file writes it.
    pub fn table(&self, spec: &Spec, names: &Names) -> ScheduleTable {
        let list = |ops: &[Op]| Some(entries(&mut ops.iter(), spec, names));
        ScheduleTable { init: list(&self.init), step: list(&self.step), ..ScheduleTable::default() }
    }
}

/// Reads entries up to the end of the current block.
fn entries(ops: &mut std::slice::Iter<'_, Op>, spec: &Spec, names: &Names) -> Vec<Entry> {
    let mut list = Vec::new();
    loop {
        list.push(match ops.next() {
            None | Some(Op::End) => return list,
            Some(Op::Do(transition)) => Entry::Do(names.show(transition).to_string()),
            Some(&Op::Begin(block)) => {
                let body = entries(ops, spec, names);
                match block {
                    Block::Repeat(times) => Entry::repeat(times, body),
                    Block::Every(period) => Entry::every(period, body),
                    Block::Offloaded(parts) => {
                        let parts = parts.iter().map(|id| names.show(&spec.target(id)).to_string());
                        Entry::offloaded(parts.collect(), body)
                    }
                    _ => Entry::maybe(body),
                }
            }
        });
    }
}
