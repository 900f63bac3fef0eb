//! Visits every state that a schedule can reach, a step at a time, so that the first breach
//! found is in the earliest step.

use std::collections::HashSet;

use shardlock_core::{Block, Facts, Machine, Op, PartId, PartSet, Rule};
use shardlock_core::{State, Tick, Violation};
use shardlock_job::{End, Job, Schedule};

use super::periods::Periods;
use super::usage::{Phases, Running, Usage};
use super::{CheckError, Choice, Finding, Mark, Severity};
use crate::loops::{Item, Position, Program, Round, Rounds};

/// Limits on one search. Real schedules need a few hundred transitions and a handful of states.
const TRANSITIONS_MAX: usize = 1_000_000;
const STATES_MAX: usize = 50_000;
const PATHS_MAX: usize = 2_000;
/// Passing over this many items of a schedule counts as one transition.
const ITEMS_PER_TRANSITION: usize = 16;

#[derive(Default)]
pub(crate) struct SearchResult {
    pub(crate) breaches: Vec<Refused>,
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
    fn breaks(&self, rule: Rule) -> bool {
        self.breaches.iter().any(|breach| breach.finding.violation.rule == rule)
    }
}

pub(crate) fn run(job: &Job, end: End, schedule: &Schedule) -> Result<SearchResult, CheckError> {
    if !Periods::of(schedule).has_rare_blocks() {
        return search(job, end, schedule, None);
    }
    // Blocks that run on time can do nothing that they could not do if they ran at any time.
    let mut loose = schedule.clone();
    for op in loose.step.iter_mut().filter(|op| matches!(op, Op::Begin(Block::Every(2..)))) {
        *op = Op::Begin(Block::Maybe);
    }
    match search(job, end, &loose, None) {
        Ok(worst) if worst.breaches.is_empty() => Ok(worst),
        worst => search(job, end, schedule, worst.ok()),
    }
}

fn search(
    job: &Job,
    end: End,
    schedule: &Schedule,
    worst: Option<SearchResult>,
) -> Result<SearchResult, CheckError> {
    let phases = Phases::of(schedule, job.spec(end));
    let (events, items_passed, outcome) = Default::default();
    let mut search = StateSearch {
        job,
        schedule,
        program: Program::new(schedule)?,
        phases,
        worst,
        events,
        items_passed,
        outcome,
    };
    let finished = search.all_steps(job.machine(end));
    // Steps are searched in order, so an error stands even if later steps are out of reach.
    if !search.outcome.breaches.iter().any(|breach| breach.finding.severity == Severity::Error) {
        finished?;
    }
    Ok(SearchResult { transitions: search.events.len(), ..search.outcome })
}

struct StateSearch<'a> {
    job: &'a Job,
    schedule: &'a Schedule,
    program: Program<'a>,
    phases: Phases,
    /// The outcome if `every` blocks could run in any step, where that is known.
    worst: Option<SearchResult>,
    /// What happened on all paths, each event with the one before it.
    events: Vec<(Event, Option<usize>)>,
    /// Blocks that are skipped or empty leave no event, and still take time.
    items_passed: usize,
    outcome: SearchResult,
}

#[derive(Clone, Copy)]
enum Event {
    Ran(Mark, Tick, PartSet),
    Chose(Choice),
}

#[derive(Clone)]
struct Path {
    machine: Box<Machine>,
    last_event: Option<usize>,
}

impl StateSearch<'_> {
    fn all_steps(&mut self, machine: &Machine) -> Result<(), CheckError> {
        let mut periods = Periods::of(self.schedule);
        let start = Path { machine: Box::new(machine.clone()), last_event: None };
        let mut paths = self.finish(vec![start], &self.program.start(0))?;
        let mut seen = HashSet::new();
        let mut step = 1_u64;
        loop {
            let count = paths.len();
            paths.retain(|path| {
                seen.insert((path.machine.state().clone(), periods.step_mod_period(step)))
            });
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
            // Ordinary steps that change nothing need not be run one by one.
            let due = periods.next_due(step).filter(|&due| due > step && states(&paths) == before);
            step = due.unwrap_or(step + 1);
        }
    }

    /// Whether no later step could break another rule. The peaks are then those of the worst case,
    /// which has run the blocks that are not yet due.
    fn has_found_the_worst(&mut self) -> bool {
        let is_found = |breach: &Refused| self.outcome.breaks(breach.finding.violation.rule);
        let Some(worst) = self.worst.take_if(|worst| worst.breaches.iter().all(is_found)) else {
            return false;
        };
        self.outcome.usage = worst.usage;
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
                let work = self.events.len() + self.items_passed / ITEMS_PER_TRANSITION;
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
                        self.record(&mut entered, Event::Chose(Choice { step, at, entered: true }));
                        self.record(&mut path, Event::Chose(Choice { step, at, entered: false }));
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
        let phase = self.phases.at(mark);
        let effects = match path.machine.check(mark.transition) {
            Ok(effects) => effects,
            Err(violation) => {
                let tolerated = self.job.tolerated.contains(&violation.rule);
                self.report(path, mark, violation, tolerated);
                // The other limit stays, or its own breach would go unreported.
                let unbounded = match violation.rule {
                    Rule::HostOverBudget => path.machine.without_host_limit(),
                    _ => path.machine.without_gpu_limits(),
                };
                if !matches!(violation.facts, Facts::Budget { .. }) || unbounded == *path.machine {
                    self.record(path, Event::Ran(mark, Tick(u32::MAX), PartSet::EMPTY));
                    return tolerated;
                }
                // Go on without that limit, to report what the whole job would need.
                *path.machine = unbounded;
                return self.advance(path, mark);
            }
        };
        let recall = |tick| recall(&self.events, path, tick);
        let running = Running { before: &path.machine, effects: &effects, mark, recall: &recall };
        self.outcome.usage.note(phase, &running);
        let changes = effects.changes().iter().filter(|change| change.from != change.to);
        let event =
            Event::Ran(mark, path.machine.now(), changes.map(|change| change.part).collect());
        self.record(path, event);
        path.machine.apply(mark.transition).is_ok()
    }

    fn report(&mut self, path: &Path, mark: Mark, violation: Violation, tolerated: bool) {
        if self.outcome.breaks(violation.rule) {
            return;
        }
        let choices = history(&self.events, path).filter_map(|event| match event {
            Event::Chose(choice) => Some(choice),
            Event::Ran(..) => None,
        });
        let mut choices: Vec<_> =
            choices.take_while(|choice| choice.step + 1 >= mark.step).collect();
        choices.reverse();
        let finding = Finding {
            severity: if tolerated { Severity::Tolerated } else { Severity::Error },
            violation,
            mark,
            phase: self.phases.at(mark),
            shares: self.shares(path, mark, violation).unwrap_or_default(),
            cause: violation.part.and_then(|part| last_change(&self.events, path, part)),
            choices,
        };
        self.outcome.breaches.push(Refused { finding, machine: path.machine.clone() });
    }

    fn shares(&self, path: &Path, mark: Mark, violation: Violation) -> Option<Vec<super::Share>> {
        let before = path.machine.unbounded();
        let effects = before.check(mark.transition).ok()?;
        let recall = |tick| recall(&self.events, path, tick);
        Running { before: &before, effects: &effects, mark, recall: &recall }.blamed(violation)
    }

    fn record(&mut self, path: &mut Path, event: Event) {
        self.events.push((event, path.last_event.replace(self.events.len())));
    }
}

/// The events of a path, latest first.
fn history<'a>(
    events: &'a [(Event, Option<usize>)],
    path: &Path,
) -> impl Iterator<Item = Event> + 'a {
    let get = |index: Option<usize>| events.get(index?);
    std::iter::successors(get(path.last_event), move |(_, before)| get(*before))
        .map(|(event, _)| *event)
}

fn recall(events: &[(Event, Option<usize>)], path: &Path, tick: Tick) -> Option<Mark> {
    history(events, path).find_map(|event| match event {
        Event::Ran(mark, at, _) if at == tick => Some(mark),
        _ => None,
    })
}

fn last_change(events: &[(Event, Option<usize>)], path: &Path, part: PartId) -> Option<Mark> {
    history(events, path).find_map(|event| match event {
        Event::Ran(mark, _, changed) if changed.contains(part) => Some(mark),
        _ => None,
    })
}

fn states(paths: &[Path]) -> HashSet<State> {
    paths.iter().map(|path| path.machine.state().clone()).collect()
}

fn within(amount: usize, limit: usize, what: &'static str) -> Result<(), CheckError> {
    if amount > limit { Err(CheckError::Limit { limit, what }) } else { Ok(()) }
}
