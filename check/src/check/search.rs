//! Visits every state that a schedule can reach on one machine.
//!
//! The search goes a step at a time, so the first breach that it finds is in the earliest step.
//! Between steps it holds one *path* for each distinct state. Within a step a path forks at each
//! `maybe` block, and paths that come to the same place in the same state merge again. A path ends
//! when it begins a step as an earlier path did, since nothing new can follow.
//!
//! Take the step `["backward actor", "step actor", { maybe = ["offload actor"] }]`. Step 1 ends on two
//! paths. In step 2 the path that kept the actor on the GPU ends in the same two states, and the
//! other is refused at `backward actor`. Step 3 would begin as step 2 did, so the search is complete.

use std::collections::HashSet;

use shardlock_core::{Block, Machine, Op, Rule, State, Violation};
use shardlock_job::{End, Job, Schedule};

use super::history::{Event, History, Latest};
use super::periods::Periods;
use super::usage::{Phases, Running, Usage};
use super::{CheckError, Choice, Finding, Mark, Severity, Share};
use crate::loops::{Item, Position, Program, Round, Rounds};

/// Limits on one search. Real schedules need a few hundred transitions and a handful of states.
const TRANSITIONS_MAX: usize = 1_000_000;
const STATES_MAX: usize = 50_000;
const PATHS_MAX: usize = 2_000;
/// Passing over this many items of a schedule counts as one transition.
const ITEMS_PER_TRANSITION: usize = 16;

#[derive(Default)]
pub(crate) struct SearchResult {
    /// The first refusal under each rule, in the order of steps.
    pub(crate) refusals: Vec<Refused>,
    pub(crate) usage: Usage,
    /// The work that the search took.
    pub(crate) transitions: usize,
}

pub(crate) struct Refused {
    pub(crate) finding: Finding,
    /// The machine that refused.
    pub(crate) machine: Box<Machine>,
}

impl SearchResult {
    pub(crate) fn first_error(&self) -> Option<&Refused> {
        self.refusals.iter().find(|refused| refused.finding.severity == Severity::Error)
    }

    fn breaks(&self, rule: Rule) -> bool {
        self.refusals.iter().any(|refused| refused.finding.violation.rule == rule)
    }
}

pub(super) fn run(
    job: &Job,
    end: End,
    start: &Machine,
    schedule: &Schedule,
) -> Result<SearchResult, CheckError> {
    if !Periods::of(schedule).has_rare_blocks() {
        return search(job, end, start, schedule, None);
    }
    // With `maybe` in place of `every`, a schedule can do all that it could before, and has no long
    // period. If even that breaks no rule, nor does the real one.
    let mut loose = schedule.clone();
    for op in loose.step.iter_mut().filter(|op| matches!(op, Op::Begin(Block::Every(2..)))) {
        *op = Op::Begin(Block::Maybe);
    }
    match search(job, end, start, &loose, None) {
        Ok(worst) if worst.refusals.is_empty() => Ok(worst),
        worst => search(job, end, start, schedule, worst.ok()),
    }
}

fn search(
    job: &Job,
    end: End,
    start: &Machine,
    schedule: &Schedule,
    worst: Option<SearchResult>,
) -> Result<SearchResult, CheckError> {
    let mut search = StateSearch {
        job,
        end,
        program: Program::new(schedule)?,
        phases: Phases::of(schedule, start.spec()),
        worst,
        history: History::default(),
        items_passed: 0,
        result: SearchResult::default(),
    };
    let finished = search.all_steps(start, Periods::of(schedule));
    // Steps are searched in order, so an error stands even if later steps are out of reach.
    if search.result.first_error().is_none() {
        finished?;
    }
    Ok(SearchResult { transitions: search.history.length(), ..search.result })
}

struct StateSearch<'a> {
    job: &'a Job,
    end: End,
    program: Program<'a>,
    phases: Phases,
    /// The result if `every` blocks could run in any step, where that is known.
    worst: Option<SearchResult>,
    history: History,
    /// Blocks that are skipped or empty leave no event, and still take time.
    items_passed: usize,
    result: SearchResult,
}

#[derive(Clone)]
struct Path {
    machine: Box<Machine>,
    latest: Latest,
}

impl StateSearch<'_> {
    fn all_steps(&mut self, start: &Machine, mut periods: Periods) -> Result<(), CheckError> {
        let first = Path { machine: Box::new(start.clone()), latest: Latest::default() };
        let mut paths = self.finish(vec![first], &self.program.start(0))?;
        let mut seen = HashSet::new();
        let mut step = 1_u64;
        loop {
            let count = paths.len();
            let step_mod_period = periods.step_mod_period(step);
            paths.retain(|path| seen.insert((path.machine.state().clone(), step_mod_period)));
            if paths.len() < count {
                periods.forget_last_period();
            }
            if paths.is_empty() || self.has_found_the_worst() {
                return Ok(());
            }
            within(seen.len(), STATES_MAX, "states")?;
            let before = states(&paths);
            step = periods.skip_idle_periods(step, &before);
            paths = self.finish(paths, &self.program.start(step))?;
            step = match periods.next_due(step) {
                // This step ran no block and changed nothing, nor will any until one is due.
                Some(due) if due > step && states(&paths) == before => due,
                _ => step + 1,
            };
        }
    }

    /// Whether every rule that the worst case breaks has been found, so that no later step could
    /// break another. The peaks are then the worst case's, which has run blocks that are not yet due.
    fn has_found_the_worst(&mut self) -> bool {
        let is_found = |refused: &Refused| self.result.breaks(refused.finding.violation.rule);
        let Some(worst) = self.worst.take_if(|worst| worst.refusals.iter().all(is_found)) else {
            return false;
        };
        self.result.usage = worst.usage;
        true
    }

    /// Every distinct way in which `paths` can end the step or the round that begins at `start`.
    fn finish(&mut self, paths: Vec<Path>, start: &Position) -> Result<Vec<Path>, CheckError> {
        let step = start.step();
        let items = (start.length() + 1).saturating_mul(paths.len());
        self.items_passed = self.items_passed.saturating_add(items);
        let mut open: Vec<_> = paths.into_iter().rev().map(|path| (start.clone(), path)).collect();
        // Paths that reach the same block in the same state go on alike, so only the first does.
        let mut reached = HashSet::new();
        let mut end_states = HashSet::new();
        let mut ended = Vec::new();
        while let Some((mut position, mut path)) = open.pop() {
            loop {
                let work = self.history.length() + self.items_passed / ITEMS_PER_TRANSITION;
                within(work, TRANSITIONS_MAX, "transitions")?;
                within(reached.len(), STATES_MAX, "states")?;
                within(open.len() + ended.len(), PATHS_MAX, "paths through one step")?;
                match self.program.next(&mut position, &path.machine)? {
                    Item::Do(mark) => {
                        if !self.advance(&mut path, mark) {
                            break;
                        }
                    }
                    Item::Maybe { .. } | Item::Repeat { .. }
                        if !reached.insert((position.clone(), path.machine.state().clone())) =>
                    {
                        break;
                    }
                    Item::Maybe { at } => {
                        let mut inside = position.clone();
                        inside.enter();
                        let mut entered = path.clone();
                        let chose = |entered| Event::Chose(Choice { step, at, entered });
                        self.history.record(&mut entered.latest, chose(true));
                        self.history.record(&mut path.latest, chose(false));
                        open.push((inside, entered));
                    }
                    Item::Repeat { times, body } => {
                        let after = self.repeat(path, times, &body)?;
                        open.extend(after.into_iter().rev().map(|path| (position.clone(), path)));
                        break;
                    }
                    Item::Done => {
                        if end_states.insert(path.machine.state().clone()) {
                            ended.push(path);
                        }
                        break;
                    }
                }
            }
        }
        Ok(ended)
    }

    /// Every distinct way in which `path` can end a loop. Its `maybe` blocks may go either way in
    /// each round, so what recurs is the set of states that a round can begin in.
    fn repeat(&mut self, path: Path, times: u32, body: &Position) -> Result<Vec<Path>, CheckError> {
        let mut paths = vec![path];
        let mut rounds = Rounds::new(times);
        let mut states_kept = 0;
        while let Some(round) = rounds.next(|| states(&paths)) {
            if round == Round::Single {
                states_kept += paths.len();
                within(states_kept, STATES_MAX, "states")?;
                // Copying and hashing a state takes as long as a transition.
                self.items_passed += paths.len() * ITEMS_PER_TRANSITION;
                paths = self.finish(paths, body)?;
            }
        }
        Ok(paths)
    }

    /// Runs one transition, and says whether the path goes on.
    fn advance(&mut self, path: &mut Path, mark: Mark) -> bool {
        let effects = match path.machine.check(mark.transition) {
            Ok(effects) => effects,
            Err(violation) => return self.refuse(path, mark, violation),
        };
        let recall = |tick| self.history.mark_at(path.latest, tick);
        let running = Running {
            before: &path.machine,
            effects: &effects,
            mark,
            sizing: Some((self.job, self.end)),
            recall: &recall,
        };
        self.result.usage.note(self.phases.at(mark), &running);
        let changes = effects.changes().iter().filter(|change| change.from != change.to);
        let changed = changes.map(|change| change.part).collect();
        self.history
            .record(&mut path.latest, Event::Ran { mark, tick: path.machine.now(), changed });
        path.machine.apply(mark.transition).is_ok()
    }

    /// Reports a refusal, and says whether the path goes on.
    fn refuse(&mut self, path: &mut Path, mark: Mark, violation: Violation) -> bool {
        let is_tolerated = self.job.tolerated.contains(&violation.rule);
        if !self.result.breaks(violation.rule) {
            let severity = if is_tolerated { Severity::Tolerated } else { Severity::Error };
            let finding = self.finding(path, mark, violation, severity);
            self.result.refusals.push(Refused { finding, machine: path.machine.clone() });
        }
        // Go on without the limit that was broken, to report what the whole job would need. The
        // other limit stays, or its own breach would go unreported.
        let unlimited = match violation.rule {
            Rule::GpuOverBudget => Some(path.machine.without_gpu_limits()),
            Rule::HostOverBudget => Some(path.machine.without_host_limit()),
            _ => None,
        };
        if let Some(unlimited) = unlimited.filter(|machine| *machine != *path.machine) {
            *path.machine = unlimited;
            return self.advance(path, mark);
        }
        self.history.record(&mut path.latest, Event::Refused);
        is_tolerated
    }

    fn finding(
        &self,
        path: &Path,
        mark: Mark,
        violation: Violation,
        severity: Severity,
    ) -> Finding {
        Finding {
            severity,
            violation,
            mark,
            phase: self.phases.at(mark),
            group: None,
            shares: self.shares(path, mark, violation).unwrap_or_default(),
            cause: violation.part.and_then(|part| self.history.last_change(path.latest, part)),
            choices: self.history.choices_since(path.latest, mark.step.saturating_sub(1)),
        }
    }

    fn shares(&self, path: &Path, mark: Mark, violation: Violation) -> Option<Vec<Share>> {
        let before = path.machine.unbounded();
        let effects = before.check(mark.transition).ok()?;
        let recall = |tick| self.history.mark_at(path.latest, tick);
        Running {
            before: &before,
            effects: &effects,
            mark,
            sizing: Some((self.job, self.end)),
            recall: &recall,
        }
        .blamed(violation)
    }
}

fn states(paths: &[Path]) -> HashSet<State> {
    paths.iter().map(|path| path.machine.state().clone()).collect()
}

fn within(amount: usize, limit: usize, what: &'static str) -> Result<(), CheckError> {
    if amount > limit { Err(CheckError::Limit { limit, what }) } else { Ok(()) }
}
