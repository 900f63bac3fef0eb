//! Results that every rank needs, such as tokens and log-probs.

use bytemuck::Pod;
use shardlock_gpu::collectives::{Collectives, NOTE_BYTES_MAX};

use crate::error::Result;

/// All the ranks, in a group of the worker's own.
pub(crate) struct Team(pub Option<Box<dyn Collectives>>);

impl Team {
    pub(crate) fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, |group| group.rank())
    }

    /// This rank's share of so many things.
    pub(crate) fn share_of(&self, count: usize) -> std::ops::Range<usize> {
        let rank = self.rank();
        let ranks = self.0.as_ref().map_or(1, |group| group.size());
        rank * count / ranks..(rank + 1) * count / ranks
    }

    /// Every rank's values, one rank after another.
    pub(crate) fn join<T: Pod>(&mut self, ours: &[T]) -> Result<Vec<T>> {
        let Some(group) = &mut self.0 else { return Ok(ours.to_vec()) };
        let mut notes = bytemuck::cast_slice::<T, u8>(ours).chunks(NOTE_BYTES_MAX);
        let mut received = vec![Vec::new(); group.size()];
        loop {
            let round = group.exchange(notes.next().unwrap_or_default())?;
            for (bytes, note) in received.iter_mut().zip(&round) {
                bytes.extend_from_slice(note);
            }
            if round.iter().all(|note| note.len() < NOTE_BYTES_MAX) {
                let bytes = received.concat();
                let values = bytes.chunks_exact(size_of::<T>());
                return Ok(values.map(bytemuck::pod_read_unaligned).collect());
            }
        }
    }
}
