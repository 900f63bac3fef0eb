//! Where the threads of a group hand each other a message and wait for everyone else's.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::device::{DeviceError, Result, lock};

pub(super) struct Meeting<T> {
    /// Who attends, in ascending order.
    ranks: Vec<usize>,
    state: Mutex<MeetingState<T>>,
    changed: Condvar,
}

struct MeetingState<T> {
    arrived: Vec<Option<T>>,
    round: u64,
    /// The last full round. It cannot be replaced before every rank has come back for more.
    minutes: Arc<[T]>,
    broken: Option<String>,
}

impl<T> Meeting<T> {
    pub(super) fn new(ranks: usize) -> Self {
        Self::of((0..ranks).collect())
    }

    /// A meeting of only some ranks of a group.
    pub(super) fn of(mut ranks: Vec<usize>) -> Self {
        ranks.sort_unstable();
        let arrived = ranks.iter().map(|_| None).collect();
        let state = MeetingState { arrived, round: 0, minutes: Arc::new([]), broken: None };
        Self { ranks, state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Returns every rank's message. A round ends the same way for all: complete, or not at all.
    pub(super) fn attend(
        &self,
        operation: &'static str,
        rank: usize,
        message: T,
        timeout: Duration,
    ) -> Result<Arc<[T]>> {
        let mut state = lock(&self.state);
        let round = state.round;
        if let (None, Ok(seat)) = (&state.broken, self.ranks.binary_search(&rank)) {
            state.arrived[seat] = Some(message);
            if state.arrived.iter().all(Option::is_some) {
                state.minutes = state.arrived.iter_mut().filter_map(Option::take).collect();
                state.round += 1;
                self.changed.notify_all();
            }
        }
        let open = |state: &mut MeetingState<T>| state.round == round && state.broken.is_none();
        let woken = self.changed.wait_timeout_while(state, timeout, open);
        let (mut state, _) = woken.unwrap_or_else(PoisonError::into_inner);
        if state.round != round {
            return Ok(Arc::clone(&state.minutes));
        }
        if let Some(reason) = state.broken.clone() {
            return Err(DeviceError::GroupBroken { operation, reason });
        }
        let absent =
            state.arrived.iter().position(Option::is_none).map_or(rank, |seat| self.ranks[seat]);
        state.broken = Some(format!("rank {absent} did not come to {operation} in {timeout:?}"));
        self.changed.notify_all();
        Err(DeviceError::Timeout { operation, waited: timeout })
    }

    /// Fails the open round and all later ones.
    pub(super) fn leave(&self, rank: usize) {
        lock(&self.state).broken.get_or_insert_with(|| format!("rank {rank} has left"));
        self.changed.notify_all();
    }
}
