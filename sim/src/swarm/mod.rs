//! Tests the machine itself, with random jobs, orders and faults.
//!
//! The [`Simulator`] audits every verdict and every state. On top of that, a run ends by checking
//! that its journal and a snapshot give back its machine, and that training can go on.

mod generator;
mod jobs;
mod recovery;

use std::collections::BTreeMap;
use std::fmt::{self, Write};

pub use generator::TransitionGenerator;
use shardlock_core::journal::{Record, Replay};
use shardlock_core::{Machine, Role, Rule, SNAPSHOT_BYTES_MAX, Transition};

use crate::{ChoiceSource, Error, Fault, Faults, Simulator, Underway};

/// How many times a run draws something to do, unless its tape ends first.
const TURNS: usize = 400;
/// Getting one piece of work done from any state takes a dozen transitions at most.
const RECOVERY_STEPS_MAX: usize = 100;

/// What some runs have exercised.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// Runs.
    pub runs: u64,
    /// Transitions that ran to their end. Each counts once, whatever the number of ranks.
    pub committed: u64,
    /// The same, counted once for each rank, since each has a machine of its own.
    pub committed_on_ranks: u64,
    /// Runs that trained a whole step after their faults stopped.
    pub recovered: u64,
    /// Refusals under each rule that has had any.
    pub refusals: BTreeMap<Rule, u64>,
    /// Strikes of each fault.
    pub faults: BTreeMap<Fault, u64>,
}

/// A broken property, and the run that broke it.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Failure(String);

/// Tests print this, so it reads as the message does.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

type PropertyResult = Result<(), Box<dyn std::error::Error>>;

/// Draws one job and runs it. Returns the simulator as the run left it.
pub fn run(choices: &mut ChoiceSource<'_>, tally: &mut Tally) -> Result<Simulator, Failure> {
    let sound = choices.one_in(2);
    let launched = jobs::draw(choices, sound).and_then(|(spec, names)| {
        let seed = choices.below(u64::MAX);
        let classes = jobs::classes(spec, &mut ChoiceSource::seeded(!seed));
        Ok(Simulator::with_classes(classes, names, seed)?)
    });
    let job = launched.map_err(|error| Failure(format!("the job is invalid: {error}")))?;
    let mut run = Run { job, choices, tally, underway: Vec::new() };
    let outcome = run.run_randomly().and_then(|()| if sound { run.recover() } else { Ok(()) });
    let outcome = outcome.and_then(|()| stored_forms_agree(&run.job));

    let job = &run.job;
    let counts = run.job.counts();
    run.tally.runs += 1;
    run.tally.committed += counts.committed;
    run.tally.committed_on_ranks += counts.committed * u64::from(job.ranks());
    for fault in Fault::ALL.iter().copied() {
        *run.tally.faults.entry(fault).or_default() += counts.strikes(fault);
    }
    outcome.map_err(|error| {
        Failure(format!("{:?}\n{}{error}", job.machine().spec(), transcript(job)))
    })?;
    Ok(run.job)
}

struct Run<'a, 'tape> {
    job: Simulator,
    choices: &'a mut ChoiceSource<'tape>,
    tally: &'a mut Tally,
    underway: Vec<Underway>,
}

impl Run<'_, '_> {
    fn run_randomly(&mut self) -> PropertyResult {
        let mut generator = TransitionGenerator::new(self.choices);
        self.job.set_faults(faults(self.choices));
        let overlap = self.choices.pick([0, 0, 8, 2]);
        for _ in 0..TURNS {
            if self.choices.is_spent() {
                break;
            }
            let transition = generator.next(self.job.machine(), self.choices);
            let outcome = if self.choices.one_in(64) {
                let stray = self.choices.below(self.job.ranks().into());
                let other = generator.next(self.job.machine(), self.choices);
                self.job
                    .run_each(|rank| [if u64::from(rank) == stray { other } else { transition }])
            } else if self.choices.one_in(overlap) {
                self.job.begin(transition).map(|underway| self.underway.push(underway))
            } else {
                self.job.run(transition)
            };
            self.absorb(outcome)?;
            if !self.underway.is_empty() && self.choices.one_in(3) {
                self.finish_any()?;
            }
        }
        self.job.set_faults(Faults::NONE);
        while !self.underway.is_empty() {
            self.finish_any()?;
        }
        Ok(())
    }

    fn finish_any(&mut self) -> PropertyResult {
        let index = self.choices.below(self.underway.len() as u64) as usize;
        let outcome = self.job.finish(self.underway.swap_remove(index));
        self.absorb(outcome)
    }

    fn absorb(&mut self, outcome: Result<(), Error>) -> PropertyResult {
        match outcome {
            Err(Error::Refused { violation, .. }) => {
                *self.tally.refusals.entry(violation.rule).or_default() += 1
            }
            Err(Error::Fault { fault: Fault::DeadRank, .. }) => self.job.restart()?,
            Ok(()) | Err(Error::Fault { .. } | Error::NotUnderway) => {}
            Err(other) => return Err(other.into()),
        }
        Ok(())
    }

    /// From wherever the run has got to, and with no restart, every model does its work in a step.
    fn recover(&mut self) -> PropertyResult {
        let spec = self.job.machine().spec();
        let work = spec.each_model().map(|(id, model)| match model.role {
            Role::Rollout => Transition::Generate(id),
            role if role.is_trained() => Transition::Step(id),
            _ => Transition::forward(id),
        });
        work.collect::<Vec<_>>().into_iter().try_for_each(|work| self.achieve(work))?;
        self.tally.recovered += 1;
        Ok(())
    }

    fn achieve(&mut self, work: Transition) -> PropertyResult {
        let mut goals = vec![work];
        for _ in 0..RECOVERY_STEPS_MAX {
            let Some(goal) = goals.pop() else { return Ok(()) };
            let outcome = self.job.run(goal);
            if let Err(Error::Refused { rank, violation }) = &outcome {
                let machine = self.job.machine_of(*rank).ok_or("no such rank refused")?;
                let Some(first) = recovery::recovery_step(machine, goal, violation, self.choices)
                else {
                    break;
                };
                // What was asked for may not be needed once its recovery step has run, so start again.
                goals = vec![work, first];
            }
            self.absorb(outcome)?;
        }
        Err(format!("faults have stopped, and `{}` is out of reach", self.job.names().show(&work))
            .into())
    }
}

fn faults(choices: &mut ChoiceSource<'_>) -> Faults {
    let chance = choices.pick([0.0, 0.02, 0.1]);
    Fault::ALL.iter().fold(Faults::NONE, |faults, &fault| {
        let weight = match fault {
            Fault::DeadRank => 0.05,
            Fault::Crash => 0.2,
            Fault::LateCopy | Fault::LostCopy => 4.0,
            _ => 1.0,
        };
        faults.with(fault, if choices.one_in(2) { chance * weight } else { 0.0 })
    })
}

fn stored_forms_agree(job: &Simulator) -> PropertyResult {
    let mut replay = Replay::new(job.journal(0).unwrap_or_default())?;
    replay.by_ref().try_for_each(|replayed| replayed.map(drop))?;
    let mut buffer = [0; SNAPSHOT_BYTES_MAX];
    let (restored, _) = Machine::restore(job.machine().snapshot(job.names(), &mut buffer)?)?;
    if replay.machine() == job.machine() && restored == *job.machine() {
        Ok(())
    } else {
        Err("the journal or the snapshot gives another machine".into())
    }
}

/// What rank 0 did, without the refusals that it got over.
fn transcript(job: &Simulator) -> String {
    let records: Vec<_> =
        Replay::new(job.journal(0).unwrap_or_default()).into_iter().flatten().flatten().collect();
    let mut transcript = String::new();
    for (index, replayed) in records.iter().enumerate() {
        let verb = match replayed.record {
            Record::Refused(_) if index + 4 < records.len() => continue,
            Record::Refused(_) => "refused",
            Record::Begin(_) => "begin",
            Record::Commit { .. } => "commit",
            Record::Cancel { .. } => "cancel",
            Record::Fail { .. } => "fail",
            _ => "abandon",
        };
        let next = records.get(index + 1).and_then(|next| next.transition);
        if verb != "begin" || next != replayed.transition {
            let transition = replayed.transition.map(|t| job.names().show(&t).to_string());
            let why = replayed.violation.map(|v| format!(": {}", job.names().show(&v)));
            let _ = writeln!(
                transcript,
                "{verb:>8} {}{}",
                transition.unwrap_or_default(),
                why.unwrap_or_default()
            );
        }
    }
    transcript
}
