//! From the `[schedule]` table to lists of transitions.

use shardlock_core::{Consequence, Op, Rule, Transition};

use crate::error::{JobError, Key};
use crate::file::{Entry, ScheduleTable};
use crate::schedule::Schedule;
use crate::schedule::reader::Reader;
use crate::words::suggest;

/// A written schedule, or the work for the scheduler to plan around, or neither.
pub(crate) struct Lists {
    pub(crate) schedule: Option<Schedule>,
    pub(crate) work: Option<Vec<Op>>,
}

impl Lists {
    pub(crate) fn read(table: &ScheduleTable, reader: &Reader<'_>) -> Result<Self, JobError> {
        let read = |name, entries: &Option<Vec<Entry>>| {
            entries.as_ref().map(|entries| reader.list(name, entries)).transpose()
        };
        let init = read("init", &table.init)?;
        let step = read("step", &table.step)?;
        let work = read("work", &table.work)?;
        let key = Key::of(["schedule", "work"]);
        if init.is_some() || step.is_some() {
            if work.is_some() {
                let error =
                    key.error("`work` is for the scheduler, which `init` and `step` replace");
                return Err(error.help("keep either `work`, or `init` and `step`"));
            }
            let schedule =
                Schedule { init: init.unwrap_or_default(), step: step.unwrap_or_default() };
            return Ok(Self { schedule: Some(schedule), work: None });
        }
        let lists = Self { schedule: None, work };
        if let Some(moved) = lists.transitions().find(|it| it.phase(reader.spec).is_none()) {
            let message = format!("`{}` is a move, not work", reader.names.show(&moved));
            return Err(key.error(message).help("remove it: the scheduler writes the moves"));
        }
        Ok(lists)
    }

    /// Every transition that is written, once.
    pub(crate) fn transitions(&self) -> impl Iterator<Item = Transition> {
        let scheduled = self.schedule.iter().flat_map(|schedule| [&schedule.init, &schedule.step]);
        scheduled.chain(&self.work).flatten().filter_map(|op| match op {
            Op::Do(transition) => Some(*transition),
            _ => None,
        })
    }
}

/// The rules that `tolerate` names.
pub(crate) fn tolerated(table: &ScheduleTable) -> Result<Vec<Rule>, JobError> {
    let harmless = || Rule::ALL.iter().filter(|rule| rule.consequence() == Consequence::Waste);
    let read = |(index, name): (usize, &String)| {
        harmless().copied().find(|rule| rule.name() == name).ok_or_else(|| {
            let key = Key::of(["schedule", "tolerate"]).index(index);
            let known = suggest(name, harmless().map(|rule| rule.name()));
            key.error(format!("`{name}` is not a rule whose breach is harmless")).help(known)
        })
    };
    table.tolerate.iter().flatten().enumerate().map(read).collect()
}
