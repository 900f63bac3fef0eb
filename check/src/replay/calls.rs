//! What one rank asked of its machine, and the first place where ranks asked different things.

use shardlock_core::journal::{Record, Replay, Replayed};
use shardlock_core::{DecodeError, Machine, Names, Op, Phase, Transition, Violation};
use shardlock_job::{Schedule, Section};

use crate::{Finding, Mark, Severity};

/// One rank's journal, as far as it is valid.
#[derive(Clone, Debug)]
pub struct Recording {
    /// The machine at its end.
    pub(crate) machine: Box<Machine>,
    /// The names at its end.
    pub(crate) names: Names,
    /// Every transition that was asked for, in order. A mark's `at` is its position here.
    pub(crate) calls: Vec<Call>,
    /// Why it ends before its bytes do, and where.
    pub(crate) damage: Option<DecodeError>,
}

/// A transition that a rank asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    pub(crate) mark: Mark,
    pub(crate) ending: Ending,
    /// The rule that it breaks when it is checked again.
    pub(crate) violation: Option<Violation>,
}

/// How a [`Call`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Done,
    /// It was refused, or cancelled before it wrote anything.
    Declined,
    /// It failed or was abandoned, perhaps half way.
    Failed,
    /// The journal ends with it under way.
    Open,
}

/// The first place where journals differ.
#[derive(Clone, Debug)]
pub(crate) struct Divergence {
    /// The position among each rank's calls.
    pub(crate) at: usize,
    /// At least two.
    pub(crate) sides: Vec<DivergentSide>,
}

/// Ranks that do the same thing at a [`Divergence`].
#[derive(Clone, Debug)]
pub(crate) struct DivergentSide {
    /// `None` if their journals have ended.
    pub(crate) call: Option<Call>,
    /// The positions of their journals, of which there is at least one.
    pub(crate) journals: Vec<usize>,
}

impl Recording {
    /// Runs a journal through a fresh machine. It is an error only if its opening is damaged.
    pub fn read(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut replay = Replay::new(bytes)?;
        let mut log = CallLog::default();
        let mut damage = None;
        for record in replay.by_ref() {
            match record {
                Ok(replayed) => log.add(&replayed),
                Err(error) => {
                    damage = Some(error);
                    break;
                }
            }
        }
        let machine = Box::new(replay.machine().clone());
        Ok(Self { machine, names: replay.names().clone(), calls: log.calls, damage })
    }

    /// Whether the two have the same models and number of ranks, as journals of one run do.
    pub fn is_of_same_job(&self, other: &Self) -> bool {
        // A guard may add models as a run goes on, so a shorter journal may know fewer.
        let mut models = self.names.models().zip(other.names.models());
        models.all(|(ours, theirs)| ours == theirs) && self.ranks() == other.ranks()
    }

    pub(crate) fn ranks(&self) -> u64 {
        self.machine.spec().pools.iter().map(|pool| u64::from(pool.ranks)).sum()
    }

    /// The phase that each call counts towards.
    pub(crate) fn phases(&self) -> Vec<Phase> {
        let mut phases = Vec::new();
        for calls in self.calls.chunk_by(|a, b| a.mark.step == b.mark.step) {
            let section = calls.first().map_or(Section::Init, |call| call.mark.section());
            let mut schedule = Schedule::default();
            schedule.ops_mut(section).extend(calls.iter().map(|call| Op::Do(call.mark.transition)));
            phases.extend(schedule.phases(section, self.machine.spec()));
        }
        phases
    }

    /// An error at one of the calls.
    pub(crate) fn finding(&self, violation: Violation, mark: Mark) -> Finding {
        Finding {
            severity: Severity::Error,
            violation,
            mark,
            phase: self.phases().get(mark.at).copied().unwrap_or_default(),
            group: None,
            shares: Vec::new(),
            cause: None,
            choices: Vec::new(),
        }
    }
}

/// Puts records together into calls.
#[derive(Default)]
pub(super) struct CallLog {
    pub(super) calls: Vec<Call>,
    /// The calls that have been committed, in that order.
    pub(super) committed: Vec<Mark>,
    open: Vec<usize>,
    step: u64,
}

impl CallLog {
    pub(super) fn add(&mut self, &Replayed { record, transition, violation, .. }: &Replayed) {
        match (record, transition) {
            (Record::Begin(transition), _) => self.begin(transition, violation),
            (Record::Refused(transition), _) => {
                self.begin(transition, violation);
                self.end(transition, Ending::Declined, violation);
            }
            (Record::Witness(transition), _) => {
                self.begin(transition, violation);
                self.end(transition, Ending::Done, violation);
            }
            (Record::Commit { .. }, Some(ended)) => self.end(ended, Ending::Done, violation),
            (Record::Cancel { .. }, Some(ended)) => self.end(ended, Ending::Declined, violation),
            (Record::Fail { .. }, Some(ended)) => self.end(ended, Ending::Failed, violation),
            (Record::Abandon, _) => {
                for at in self.open.drain(..) {
                    self.calls[at].ending = Ending::Failed;
                }
            }
            (Record::Step(step), _) => self.step = step,
            _ => {}
        }
    }

    /// The last call for `transition`.
    pub(super) fn latest(&self, transition: Transition) -> Option<Mark> {
        self.calls.iter().map(|call| call.mark).rfind(|mark| mark.transition == transition)
    }

    fn begin(&mut self, transition: Transition, violation: Option<Violation>) {
        let mark = Mark { step: self.step, at: self.calls.len(), transition };
        self.open.push(mark.at);
        self.calls.push(Call { mark, ending: Ending::Open, violation });
    }

    /// Two tickets for one transition can be open only if it touches nothing, so either will do.
    fn end(&mut self, transition: Transition, ending: Ending, violation: Option<Violation>) {
        let is_it = |&at: &usize| self.calls[at].mark.transition == transition;
        if let Some(index) = self.open.iter().rposition(is_it) {
            let call = &mut self.calls[self.open.remove(index)];
            call.ending = ending;
            call.violation = call.violation.or(violation);
            if ending == Ending::Done {
                self.committed.push(call.mark);
            }
        }
    }
}

/// Where ranks first ask for different transitions, or one gets done what another does not.
///
/// A damaged journal is left out past its damage, since nobody knows what it held there.
pub(crate) fn divergence(recordings: &[Recording]) -> Option<Divergence> {
    let longest = recordings.iter().map(|recording| recording.calls.len()).max()?;
    let compared =
        |call: Option<Call>| call.map(|call| (call.mark.transition, call.ending == Ending::Done));
    (0..longest).find_map(|at| {
        let mut sides: Vec<DivergentSide> = Vec::new();
        for (index, recording) in recordings.iter().enumerate() {
            let call = recording.calls.get(at).copied();
            if recording.damage.is_some() && call.is_none_or(|call| call.ending == Ending::Open) {
                continue;
            }
            match sides.iter_mut().find(|side| compared(side.call) == compared(call)) {
                Some(side) => side.journals.push(index),
                None => sides.push(DivergentSide { call, journals: vec![index] }),
            }
        }
        (sides.len() > 1).then_some(Divergence { at, sides })
    })
}
