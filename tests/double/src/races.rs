//! Counts work that could race on a GPU, whether or not it does harm in the order that we run it.
//!
//! Two tasks race if they touch the same bytes, one of them writes, and no chain of streams, events
//! and waits by the CPU puts one before the other.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use crate::{control, lock};

/// For each stream, how many of its tasks are known to come before some point.
pub(crate) type Past = BTreeMap<usize, u64>;

#[derive(Clone)]
pub(crate) struct Access {
    bytes: Range<usize>,
    writes: bool,
}

impl Access {
    pub(crate) fn new(at: usize, len: usize, writes: bool) -> Self {
        Self { bytes: at..at.saturating_add(len), writes }
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let overlap = self.bytes.start.max(other.bytes.start)..self.bytes.end.min(other.bytes.end);
        (self.writes || other.writes) && !overlap.is_empty()
    }
}

/// For each stream, the accesses that the CPU has not seen finish, after their task's position.
static PENDING: Mutex<BTreeMap<usize, Vec<(u64, Access)>>> = Mutex::new(BTreeMap::new());

/// Notes the task at `position` of `stream`, which comes after `past`.
pub(crate) fn queue(stream: usize, position: u64, past: &Past, accesses: &[Access]) {
    check(past, accesses);
    let positioned = accesses.iter().map(|access| (position, access.clone()));
    lock(&PENDING).entry(stream).or_default().extend(positioned);
}

/// Counts a race if `accesses` conflict with pending work that is not in `past`.
pub(crate) fn check(past: &Past, accesses: &[Access]) {
    for (stream, pending) in lock(&PENDING).iter() {
        let unordered = &pending[ordered(pending, past.get(stream))..];
        let conflicts = |earlier| accesses.iter().any(|access| access.conflicts_with(earlier));
        if unordered.iter().any(|(_, earlier)| conflicts(earlier)) {
            control::adjust("races", 1);
        }
    }
}

/// Notes that the CPU has waited for `past`.
pub(crate) fn finish(past: &Past) {
    lock(&PENDING).retain(|stream, pending| {
        pending.drain(..ordered(pending, past.get(stream)));
        !pending.is_empty()
    });
}

/// How many of a stream's pending accesses belong to its first `known` tasks.
fn ordered(pending: &[(u64, Access)], known: Option<&u64>) -> usize {
    pending.partition_point(|(position, _)| Some(position) <= known)
}
