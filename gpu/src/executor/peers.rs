//! The groups that a rank belongs to, and the votes that keep them in step.

use std::collections::{BTreeSet, HashMap};

use shardlock_core::{Bytes, Names, Vote};

use crate::collectives::{Call, Collectives, NOTE_BYTES_MAX};
use crate::device::{Card, DeviceError, Span, Stream};
use crate::error::{Error, Result};

/// One of this rank's groups. In a group of one, every collective is already done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Group(Option<usize>);

impl Group {
    pub(super) const ALONE: Self = Self(None);
}

pub(super) struct Peers {
    /// The world first.
    groups: Vec<Box<dyn Collectives>>,
    /// Each rank's colour in every split so far, so that no communicator is made twice.
    splits: HashMap<Vec<Option<u32>>, Group>,
    /// The groups that have had collectives queued since the last verdict.
    unjudged: BTreeSet<usize>,
}

impl Peers {
    pub(super) fn new(world: Box<dyn Collectives>) -> Self {
        Self { groups: vec![world], splits: HashMap::new(), unjudged: BTreeSet::new() }
    }

    /// This rank's index in the world, and the world's size.
    pub(super) fn rank_and_size(&self) -> (usize, usize) {
        (self.groups[0].rank(), self.groups[0].size())
    }

    pub(super) fn world(&self) -> Group {
        Group((self.groups[0].size() > 1).then_some(0))
    }

    /// The ranks that have the same `color` as this one. Every rank makes the same calls.
    pub(super) fn split(&mut self, color: impl Fn(u32) -> Option<u32>) -> Result<Group> {
        let (rank, size) = self.rank_and_size();
        // Numbering colours by their first rank makes equal partitions equal keys.
        let mut firsts = HashMap::new();
        let colors: Vec<_> = (0..size as u32)
            .map(|rank| color(rank).map(|color| *firsts.entry(color).or_insert(rank)))
            .collect();
        if colors.iter().all(|&color| color == Some(0)) {
            return Ok(self.world());
        }
        if colors.iter().flatten().count() == firsts.len() {
            return Ok(Group::ALONE);
        }
        if let Some(&known) = self.splits.get(&colors) {
            return Ok(known);
        }
        let made = self.groups[0].split(colors[rank])?;
        let group = Group(made.is_some().then_some(self.groups.len()));
        self.groups.extend(made);
        self.splits.insert(colors, group);
        Ok(group)
    }

    /// Queues a collective. Before anything relies on its result, the stream has to finish it and
    /// [`verdict`](Self::verdict) has to succeed.
    pub(super) fn queue(
        &mut self,
        group: Group,
        call: Call,
        stream: Stream,
        span: Span<'_>,
    ) -> Result<()> {
        self.unjudged.extend(group.0);
        self.call(group, |group| group.queue(call, stream, span))
    }

    /// Waits for the compute stream, which follows every collective, and says whether they worked.
    pub(super) fn finish(&mut self, card: &Card) -> Result<()> {
        card.synchronize(Stream::Compute)?;
        self.verdict().inspect(|()| self.unjudged.clear())
    }

    /// Whether the collectives that have ended so far did their work.
    pub(super) fn verdict(&mut self) -> Result<()> {
        for index in self.unjudged.clone() {
            self.call(Group(Some(index)), |group| group.verdict())?;
        }
        Ok(())
    }

    pub(super) fn warm_up(&mut self, group: Group, call: Call, bytes: Bytes) -> Result<()> {
        self.call(group, |group| group.warm_up(call, bytes))
    }

    /// A rank that loses one group breaks the rest, so that it waits out one timeout and not one
    /// for each. Other failures are left to the next vote.
    fn call(
        &mut self,
        group: Group,
        collective: impl FnOnce(&mut dyn Collectives) -> Result<(), DeviceError>,
    ) -> Result<()> {
        let outcome = group.0.map_or(Ok(()), |index| collective(&mut *self.groups[index]));
        if let Err(DeviceError::Timeout { .. } | DeviceError::GroupBroken { .. }) = outcome {
            self.abort();
        }
        Ok(outcome?)
    }

    fn abort(&mut self) {
        for group in &mut self.groups {
            group.abort();
        }
    }

    /// Every rank's note. A rank that cannot hear them no longer knows what the others will do
    /// next, so it breaks its groups, and they fail at once instead of waiting for it.
    pub(super) fn exchange(&mut self, group: Group, note: &[u8]) -> Result<Vec<Vec<u8>>> {
        let Some(index) = group.0 else { return Ok(vec![note.to_vec()]) };
        let notes = self.groups[index].exchange(note);
        if notes.is_err() {
            self.abort();
        }
        Ok(notes?)
    }

    /// Every rank's number. One that cannot be read is the default.
    pub(super) fn share<T: bytemuck::Pod + Default>(
        &mut self,
        group: Group,
        ours: T,
    ) -> Result<Vec<T>> {
        let notes = self.exchange(group, bytemuck::bytes_of(&ours))?;
        Ok(notes
            .iter()
            .map(|note| bytemuck::try_pod_read_unaligned(note).unwrap_or_default())
            .collect())
    }
}

/// The votes of one transition. The first that fails does so on every rank, and is the last.
pub(super) struct Voting {
    pub group: Group,
    vote: Vote,
    lost: Option<Error>,
}

impl Voting {
    pub(super) fn new(group: Group, vote: Vote) -> Self {
        Self { group, vote, lost: None }
    }

    /// Succeeds if every rank has come to the same `stage` with no error.
    pub(super) fn cast<T>(&mut self, peers: &mut Peers, stage: &str, ours: Result<T>) -> Result<T> {
        if let Some(lost) = &self.lost {
            return Err(lost.clone());
        }
        let problem = ours.as_ref().err().map(Error::to_string).unwrap_or_default();
        let mut note = [&self.vote.to_bytes(), stage.as_bytes(), &[0], problem.as_bytes()].concat();
        note.truncate(NOTE_BYTES_MAX);
        let theirs = peers.exchange(self.group, &note).and_then(|notes| tally(stage, &notes));
        ours.and_then(|value| theirs.map(|()| value)).inspect_err(|e| self.lost = Some(e.clone()))
    }
}

fn tally(ours: &str, notes: &[Vec<u8>]) -> Result<()> {
    let notes = notes.iter().map(|note| {
        let (vote, text) = note.split_first_chunk().unwrap_or((&[0; Vote::BYTES], &[]));
        let text = String::from_utf8_lossy(text);
        let (stage, problem) = text.split_once('\0').unwrap_or_default();
        (Vote::from_bytes(*vote), stage.to_owned(), problem.to_owned())
    });
    let notes: Vec<_> = notes.collect();
    Vote::tally(notes.iter().map(|note| note.0)).map_err(|it| Error::refused(it, Names::NONE))?;
    if let Some(rank) = notes.iter().position(|(_, _, problem)| !problem.is_empty()) {
        return Err(Error::Peer { rank, message: notes[rank].2.clone() });
    }
    match notes.iter().position(|(_, stage, _)| stage != ours) {
        Some(rank) => {
            Err(Error::Diverged { ours: ours.to_owned(), rank, theirs: notes[rank].1.clone() })
        }
        None => Ok(()),
    }
}

/// The first error in a series of collectives. A rank that has one stops its own work but still
/// makes every call, so that no other rank is left waiting before the next vote.
#[derive(Default)]
pub(super) struct FirstError(Option<Error>);

impl FirstError {
    pub(super) fn attempt(&mut self, work: impl FnOnce() -> Result<()>) {
        if self.0.is_none() {
            self.0 = work().err();
        }
    }

    /// Makes a collective call whatever has happened so far.
    pub(super) fn regardless(&mut self, card: &Card, call: impl FnOnce() -> Result<()>) {
        if self.0.is_some() {
            // A wait may have been skipped, and the call would be refused as unordered.
            let _ = card.synchronize_all();
        }
        let outcome = call();
        self.attempt(|| outcome);
    }

    pub(super) fn end(self) -> Result<()> {
        self.0.map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::collectives::InProcess;

    #[test]
    fn a_timeout_in_one_group_breaks_the_others() {
        let [mut world, mut shards] = [(); 2].map(|()| InProcess::group(2, Duration::ZERO));
        let mut peers = Peers::new(Box::new(world.remove(0)));
        peers.groups.push(Box::new(shards.remove(0)));
        assert!(peers.call(Group(Some(1)), |group| group.exchange(b"").map(drop)).is_err());
        assert!(matches!(world[0].exchange(b""), Err(DeviceError::GroupBroken { .. })));
    }
}
