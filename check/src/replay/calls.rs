//! What one rank asked of its machine, and what it saw meanwhile.

use shardlock_core::journal::{Note, Record, Replay, Replayed};
use shardlock_core::{Bytes, DecodeError, Machine, Names, Op, Phase, Transition, Violation};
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
    pub(crate) seen: Seen,
}

/// What a journal's notes say of the run as a whole.
#[derive(Clone, Debug, Default)]
pub(crate) struct Seen {
    /// The collectives that the rank entered, if it only watched a trainer. The `at` of each is the
    /// position of the latest call by then.
    pub(crate) collectives: Option<Vec<Call>>,
    pub(crate) gpu_size: Option<Bytes>,
    /// The last failed allocation.
    pub(crate) exhaustion: Option<Exhaustion>,
}

/// An allocation that failed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Exhaustion {
    pub(crate) during: Option<Transition>,
    pub(crate) step: u64,
    pub(crate) calls_before: usize,
}

/// The measured peaks of a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Peaks {
    pub(crate) allocated: Bytes,
    pub(crate) reserved: Bytes,
    pub(crate) used: Bytes,
}

impl Peaks {
    pub(crate) fn max(self, other: Self) -> Self {
        Self {
            allocated: self.allocated.max(other.allocated),
            reserved: self.reserved.max(other.reserved),
            used: self.used.max(other.used),
        }
    }
}

/// A transition that a rank asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    pub(crate) mark: Mark,
    pub(crate) ending: Ending,
    /// The rule that it breaks when it is checked again.
    pub(crate) violation: Option<Violation>,
    /// How long it took, if it was timed.
    pub(crate) microseconds: Option<u64>,
    pub(crate) peaks: Option<Peaks>,
}

impl Call {
    const fn new(mark: Mark, ending: Ending, violation: Option<Violation>) -> Self {
        Self { mark, ending, violation, microseconds: None, peaks: None }
    }

    pub(crate) fn seconds(&self) -> Option<f64> {
        Some(self.microseconds? as f64 / 1e6)
    }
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
        Ok(Self {
            machine,
            names: replay.names().clone(),
            calls: log.calls,
            damage,
            seen: log.seen,
        })
    }

    /// Whether the two have the same models and number of ranks, as journals of one run do.
    pub fn is_of_same_job(&self, other: &Self) -> bool {
        // A guard may add models as a run goes on, so a shorter journal may know fewer.
        let mut models = self.names.models().zip(other.names.models());
        models.all(|(ours, theirs)| ours == theirs) && self.ranks() == other.ranks()
    }

    /// Whether a guard wrote it. A guarded run may have processes of several kinds, each with models
    /// of its own.
    pub fn is_observed(&self) -> bool {
        self.seen.collectives.is_some()
    }

    /// The failed allocation after which the rank got no more work done.
    pub(crate) fn fatal_exhaustion(&self) -> Option<Exhaustion> {
        let exhaustion = self.seen.exhaustion?;
        let is_work = |call: &Call| call.mark.transition.phase(self.machine.spec()).is_some();
        let mut later = self.calls.iter().skip(exhaustion.calls_before);
        (!later.any(|call| is_work(call) && call.ending == Ending::Done)).then_some(exhaustion)
    }

    /// The most that its GPU was seen to hold.
    pub(crate) fn gpu_used(&self) -> Option<Bytes> {
        self.calls.iter().filter_map(|call| Some(call.peaks?.used)).max()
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
    seen: Seen,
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
            (Record::Note(note), _) => self.note(note),
            _ => {}
        }
    }

    fn note(&mut self, note: Note) {
        let (step, calls_before) = (self.step, self.calls.len());
        match (note, self.calls.last_mut()) {
            (Note::Observer, _) => self.seen.collectives = Some(Vec::new()),
            (Note::Collective(transition), _) => {
                let mark = Mark { step, at: calls_before.saturating_sub(1), transition };
                if let Some(collectives) = &mut self.seen.collectives {
                    collectives.push(Call::new(mark, Ending::Done, None));
                }
            }
            (Note::Took { microseconds }, Some(call)) => {
                call.microseconds =
                    Some(microseconds.saturating_add(call.microseconds.unwrap_or(0)));
            }
            (Note::Peaks { allocated, reserved, used }, Some(call)) => {
                let peaks = Peaks { allocated, reserved, used };
                call.peaks = Some(peaks.max(call.peaks.unwrap_or_default()));
            }
            (Note::GpuSize(bytes), _) => self.seen.gpu_size = Some(bytes),
            (Note::OutOfMemory(during), _) => {
                self.seen.exhaustion = Some(Exhaustion { during, step, calls_before });
            }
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
        self.calls.push(Call::new(mark, Ending::Open, violation));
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
