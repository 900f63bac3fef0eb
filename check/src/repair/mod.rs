//! Finds a few edits with which a failing schedule passes.
//!
//! Each rule suggests edits near its breach. They are tried fewest first, and where one leads to
//! another breach, that is mended in turn. Nothing is offered that has not passed the check.
//!
//! Say that `step actor` is refused because the optimizer is on the host. The suggestion is to insert
//! `onload actor.optimizer` ahead of it. That candidate is checked, and now `wake rollout` overflows
//! in step 2. Each large holder suggests an offload ahead of the wake, which makes several candidates
//! of two edits. The first of them that passes is the fix.

mod site;
mod suggestions;

use std::collections::{BTreeMap, HashSet};

use shardlock_core::{Op, Transition};
use shardlock_job::{End, Job, Schedule, Section};

use crate::check::groups;

/// Bounds on the search, which must stay well within the time of a check.
const EDITS_MAX: usize = 10;
const TRIES_MIN: usize = 8;
const TRIES_MAX: usize = 300;
const TRANSITIONS_MAX: usize = 30_000;

/// A schedule that passes, and how it differs from one that did not.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fix {
    /// The edits, in the order of the schedule.
    pub edits: Vec<Edit>,
    /// The schedule with them made.
    pub schedule: Schedule,
}

/// One change to a schedule: before position `at`, or in place of what is there.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Edit {
    /// The list.
    pub section: Section,
    /// A position in the original list, or its length for the end.
    pub at: usize,
    /// The transition there, if it goes.
    pub removed: Option<Transition>,
    /// What comes in.
    pub inserted: Vec<Transition>,
}

/// The fewest edits found with which `schedule` passes at `end`, if it does not as it is.
pub fn fix(job: &Job, end: End, schedule: &Schedule) -> Option<Fix> {
    fix_with(job, end, schedule, |_| true)
}

/// The same, with edits only of the transitions that are `editable`.
pub(crate) fn fix_with(
    job: &Job,
    end: End,
    schedule: &Schedule,
    editable: impl Fn(&Transition) -> bool,
) -> Option<Fix> {
    let uneditable = |schedule: &Schedule| -> Vec<Transition> {
        let ops = schedule.init.iter().chain(&schedule.step);
        ops.filter_map(transition).filter(|it| !editable(it)).collect()
    };
    let must_remain = uneditable(schedule);
    let origins = |ops: &[Op]| (0..ops.len()).map(Some).collect();
    let start = Candidate {
        schedule: schedule.clone(),
        origins: [origins(&schedule.init), origins(&schedule.step)],
        edits: 0,
    };
    // Ordered by the number of edits, and then by when each was suggested.
    let mut queue = BTreeMap::from([((0, 0), start)]);
    let mut seen = HashSet::from([schedule.fingerprint()]);
    let mut transitions = 0;
    // Each try copies the schedule, however early it fails.
    let length = schedule.init.len() + schedule.step.len();
    let tries = (TRANSITIONS_MAX / length.max(1)).clamp(TRIES_MIN + 1, TRIES_MAX);
    for tries_left in (0..tries).rev() {
        let (_, candidate) = queue.pop_first()?;
        let result = groups::search(job, end, &candidate.schedule).ok()?;
        let Some(refused) = result.first_error() else {
            return (candidate.edits > 0).then(|| candidate.into_fix(schedule));
        };
        // Small jobs get many tries, and any job gets a few, however many groups of ranks it has.
        transitions += (result.transitions / job.groups().len()).min(TRANSITIONS_MAX / TRIES_MIN);
        if transitions > TRANSITIONS_MAX {
            return None;
        }
        for next in suggestions::suggest(&candidate, refused) {
            if next.edits <= EDITS_MAX
                && uneditable(&next.schedule) == must_remain
                && seen.insert(next.schedule.fingerprint())
            {
                queue.insert((next.edits, seen.len()), next);
            }
            if queue.len() > tries_left {
                queue.pop_last();
            }
        }
    }
    None
}

/// A schedule under repair.
#[derive(Clone)]
struct Candidate {
    schedule: Schedule,
    /// For each op of init and of step, its position in the original.
    origins: [Vec<Option<usize>>; 2],
    edits: usize,
}

/// A position in a [`Candidate`].
type Position = (Section, usize);

impl Candidate {
    fn lists(&mut self, section: Section) -> (&mut Vec<Op>, &mut Vec<Option<usize>>) {
        let [init, step] = &mut self.origins;
        (self.schedule.ops_mut(section), if section == Section::Init { init } else { step })
    }

    /// Puts `new` in place of `count` ops.
    fn splice(mut self, (section, at): Position, count: usize, new: &[Transition]) -> Self {
        let (ops, origins) = self.lists(section);
        let range = at.min(ops.len())..(at + count).min(ops.len());
        ops.splice(range.clone(), new.iter().copied().map(Op::Do));
        origins.splice(range, new.iter().map(|_| None));
        self.edits += new.len().max(count);
        self
    }

    /// Compares the candidate with the `original`. An op with no origin was inserted, and a position
    /// that is nobody's origin was removed.
    fn into_fix(self, original: &Schedule) -> Fix {
        let mut edits = Vec::new();
        for (section, origins) in [Section::Init, Section::Step].into_iter().zip(&self.origins) {
            let old = original.ops(section);
            let mut next = 0;
            let mut inserted = Vec::new();
            let ops = self.schedule.ops(section).iter().zip(origins.iter().copied());
            // An op past the end collects the edits that come after the last real one.
            for (op, origin) in ops.chain([(&Op::End, Some(old.len()))]) {
                let Some(origin) = origin else {
                    inserted.extend(transition(op));
                    continue;
                };
                for at in next..=origin {
                    let removed = old.get(at).filter(|_| at < origin).and_then(transition);
                    if removed.is_some() || !inserted.is_empty() {
                        edits.push(Edit {
                            section,
                            at,
                            removed,
                            inserted: std::mem::take(&mut inserted),
                        });
                    }
                }
                next = origin + 1;
            }
        }
        Fix { edits, schedule: self.schedule }
    }
}

fn transition(op: &Op) -> Option<Transition> {
    if let Op::Do(transition) = *op { Some(transition) } else { None }
}
