//! Visits every state that a schedule can reach, a step at a time, so that the first breach
//! found is in the earliest step.

use std::collections::HashSet;

use shardlock_core::{Block, Cursor, Facts, Machine, Next, Op, PartId, PartSet, Phase};
use shardlock_core::{State, Tick, Violation};
use shardlock_job::{End, Job, Schedule, Section};

use super::usage::{Running, Usage};
use super::{CheckError, Choice, Finding, Mark, Severity};

/// Limits on one search. Real schedules need a few hundred transitions and a handful of states.
const TRANSITIONS_MAX: usize = 1_000_000;
const STATES_MAX: usize = 50_000;
const PATHS_MAX: usize = 2_000;
/// Past this common period of its `every` blocks, a schedule is first tried with them as `maybe`.
const PERIOD_EXACT_MAX: u64 = 1_000;

#[derive(Default)]
pub(super) struct Outcome {
    pub(super) breaches: Vec<Breach>,
    pub(super) usage: Usage,
    /// The work that the search took.
    pub(super) transitions: usize,
}

pub(super) struct Breach {
    pub(super) finding: Finding,
    /// The machine that refused.
    pub(super) machine: Box<Machine>,
}

pub(super) fn run(job: &Job, end: End, schedule: &Schedule) -> Result<Outcome, CheckError> {
    if common_period(&periods(schedule)) > PERIOD_EXACT_MAX {
        // What is safe whenever its blocks run is safe when they run on time.
        let mut loose = schedule.clone();
        for op in loose.step.iter_mut().filter(|op| matches!(op, Op::Begin(Block::Every(2..)))) {
            *op = Op::Begin(Block::Maybe);
        }
        if let Ok(outcome) = run(job, end, &loose)
            && outcome.breaches.is_empty()
        {
            return Ok(outcome);
        }
    }
    let spec = job.spec(end);
    let phases = [Section::Init, Section::Step].map(|section| schedule.phases(section, spec));
    let mut search =
        Search { job, schedule, phases, events: Vec::new(), outcome: Outcome::default() };
    let finished = search.all_steps(job.machine(end));
    // Steps are searched in order, so an error stands even if later steps are out of reach.
    if !search.outcome.breaches.iter().any(|breach| breach.finding.severity == Severity::Error) {
        finished?;
    }
    Ok(Outcome { transitions: search.events.len(), ..search.outcome })
}

struct Search<'a> {
    job: &'a Job,
    schedule: &'a Schedule,
    phases: [Vec<Phase>; 2],
    /// What happened on all paths, each event with the one before it.
    events: Vec<(Event, Option<usize>)>,
    outcome: Outcome,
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

impl Search<'_> {
    fn all_steps(&mut self, machine: &Machine) -> Result<(), CheckError> {
        let periods = periods(self.schedule);
        let period = common_period(&periods);
        let start = Path { machine: Box::new(machine.clone()), last_event: None };
        let mut paths = self.one_step(vec![start], 0)?;
        let mut seen = HashSet::new();
        let mut step = 1_u64;
        loop {
            paths.retain(|path| seen.insert((path.machine.state().clone(), step % period)));
            if paths.is_empty() {
                return Ok(());
            }
            if seen.len() > STATES_MAX {
                return Err(CheckError::TooManyStates);
            }
            let before = states(&paths);
            paths = self.one_step(paths, step)?;
            // Ordinary steps that change nothing need not be run one by one.
            let is_ordinary = !periods.iter().any(|&period| step.is_multiple_of(period));
            let next_due = periods.iter().map(|period| (step / period + 1) * period).min();
            step = next_due.filter(|_| is_ordinary && states(&paths) == before).unwrap_or(step + 1);
        }
    }

    /// Every distinct way in which `paths` can end the step.
    fn one_step(&mut self, paths: Vec<Path>, step: u64) -> Result<Vec<Path>, CheckError> {
        let ops = self.schedule.ops(Section::of_step(step));
        let mut open: Vec<_> =
            paths.into_iter().rev().map(|path| (Cursor::default(), path)).collect();
        let (mut forks, mut ends, mut ended) = (HashSet::new(), HashSet::new(), Vec::new());
        while let Some((mut cursor, mut path)) = open.pop() {
            loop {
                if self.events.len() > TRANSITIONS_MAX
                    || forks.len() > STATES_MAX
                    || open.len() + ended.len() > PATHS_MAX
                {
                    return Err(CheckError::TooManyStates);
                }
                match cursor.next(ops, step, &path.machine)? {
                    Next::Do { at, transition } => {
                        if !self.advance(&mut path, Mark { step, at, transition }) {
                            break;
                        }
                    }
                    Next::Choice { at } => {
                        if !forks.insert((cursor.clone(), path.machine.state().clone())) {
                            break;
                        }
                        let (mut inside, mut entered) = (cursor.clone(), path.clone());
                        inside.enter();
                        self.record(&mut entered, Event::Chose(Choice { step, at, entered: true }));
                        self.record(&mut path, Event::Chose(Choice { step, at, entered: false }));
                        open.push((inside, entered));
                    }
                    Next::Done => {
                        if ends.insert(path.machine.state().clone()) {
                            ended.push(path);
                        }
                        break;
                    }
                }
            }
        }
        Ok(ended)
    }

    /// Runs one transition, and says whether the path goes on.
    fn advance(&mut self, path: &mut Path, mark: Mark) -> bool {
        let phase = self.phase(mark);
        let effects = match path.machine.check(mark.transition) {
            Ok(effects) => effects,
            Err(violation) => {
                let tolerated = self.job.tolerated.contains(&violation.rule);
                self.report(path, mark, violation, tolerated);
                let unbounded = path.machine.unbounded();
                if !matches!(violation.facts, Facts::Budget { .. }) || unbounded == *path.machine {
                    self.record(path, Event::Ran(mark, Tick(u32::MAX), PartSet::EMPTY));
                    return tolerated;
                }
                // Go on without limits, to report what the whole job would need.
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
        if self
            .outcome
            .breaches
            .iter()
            .any(|breach| breach.finding.violation.rule == violation.rule)
        {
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
            phase: self.phase(mark),
            shares: self.shares(path, mark, violation).unwrap_or_default(),
            cause: violation.part.and_then(|part| last_change(&self.events, path, part)),
            choices,
        };
        self.outcome.breaches.push(Breach { finding, machine: path.machine.clone() });
    }

    fn shares(&self, path: &Path, mark: Mark, violation: Violation) -> Option<Vec<super::Share>> {
        let before = path.machine.unbounded();
        let effects = before.check(mark.transition).ok()?;
        let recall = |tick| recall(&self.events, path, tick);
        Running { before: &before, effects: &effects, mark, recall: &recall }.blamed(violation)
    }

    fn phase(&self, mark: Mark) -> Phase {
        let [init, step] = &self.phases;
        if mark.step == 0 { init } else { step }.get(mark.at).copied().unwrap_or_default()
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

/// The periods of the `every` blocks that some steps skip.
fn periods(schedule: &Schedule) -> Vec<u64> {
    let period = |op: &Op| match *op {
        Op::Begin(Block::Every(period @ 2..)) => Some(u64::from(period)),
        _ => None,
    };
    schedule.step.iter().filter_map(period).collect()
}

fn common_period(periods: &[u64]) -> u64 {
    fn gcd(a: u64, b: u64) -> u64 {
        if b == 0 { a } else { gcd(b, a % b) }
    }
    periods.iter().fold(1, |common, &period| (common / gcd(common, period)).saturating_mul(period))
}
