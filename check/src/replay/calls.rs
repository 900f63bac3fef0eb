//! What one rank asked of its machine, and the first place where ranks asked different things.

use shardlock_core::journal::{Record, Replay, Replayed};
use shardlock_core::{DecodeError, Machine, Names, Transition, Violation};

use crate::Mark;

/// One journal, as far as it is valid.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recording {
    /// The machine at its end.
    pub machine: Box<Machine>,
    /// The names at its end.
    pub names: Names,
    /// Every transition that was asked for, in order. A mark's `at` is its position here.
    pub calls: Vec<Call>,
    /// Why it ends before its bytes do, and where.
    pub damage: Option<DecodeError>,
}

/// A transition that a rank asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// The transition, and when.
    pub mark: Mark,
    /// How it ended.
    pub ending: Ending,
    /// The rule that it breaks when it is checked again.
    pub violation: Option<Violation>,
}

/// How a [`Call`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// It happened.
    Done,
    /// It was refused, or cancelled before it wrote anything.
    Declined,
    /// It failed or was abandoned, perhaps half way.
    Failed,
    /// The journal ends with it under way.
    Open,
}

/// The first place where journals differ.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Divergence {
    /// The position among each rank's calls.
    pub at: usize,
    /// What ranks do there, with the positions of their journals. `None` is a journal that has ended.
    pub sides: Vec<(Option<Call>, Vec<usize>)>,
}

impl Recording {
    /// Runs a journal through a fresh machine.
    pub fn read(bytes: &[u8]) -> Result<Self, DecodeError> {
        let (mut replay, mut log) = (Replay::new(bytes)?, Log::default());
        let damage = replay.by_ref().try_for_each(|next| next.map(|next| log.add(&next))).err();
        let (machine, names) = (Box::new(replay.machine().clone()), replay.names().clone());
        Ok(Self { machine, names, calls: log.calls, damage })
    }
}

/// Puts records together into calls.
#[derive(Default)]
pub(super) struct Log {
    pub(super) calls: Vec<Call>,
    /// The calls that have been committed, in that order.
    pub(super) committed: Vec<Mark>,
    open: Vec<usize>,
    step: u64,
}

impl Log {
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
                self.open.drain(..).for_each(|at| self.calls[at].ending = Ending::Failed)
            }
            (Record::Step(step), _) => self.step = step,
            _ => {}
        }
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
            (call.ending, call.violation) = (ending, call.violation.or(violation));
            self.committed.extend((ending == Ending::Done).then_some(call.mark));
        }
    }
}

/// Where ranks first ask for different transitions, or one gets done what another does not.
///
/// A damaged journal has no say past its damage, since nobody knows what it held there.
pub fn divergence(recordings: &[Recording]) -> Option<Divergence> {
    let longest = recordings.iter().map(|recording| recording.calls.len()).max()?;
    let gist =
        |call: Option<Call>| call.map(|call| (call.mark.transition, call.ending == Ending::Done));
    (0..longest).find_map(|at| {
        let mut sides: Vec<(Option<Call>, Vec<usize>)> = Vec::new();
        for (index, recording) in recordings.iter().enumerate() {
            let call = recording.calls.get(at).copied();
            if recording.damage.is_some() && call.is_none_or(|call| call.ending == Ending::Open) {
                continue;
            }
            match sides.iter_mut().find(|(known, _)| gist(*known) == gist(call)) {
                Some((_, members)) => members.push(index),
                None => sides.push((call, vec![index])),
            }
        }
        (sides.len() > 1).then_some(Divergence { at, sides })
    })
}
