//! The ranks of a communicator that are threads of this process.
//!
//! A call such as `cuMemFreeHost` waits for running kernels, and holds up other threads' launches
//! meanwhile. If one of those kernels is NCCL's and waits for the caller, neither ever ends
//! (<https://github.com/NVIDIA/nccl/issues/48>). So threads meet on the CPU before they launch,
//! and again before any of them goes on.

use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use super::NcclId;
use crate::collectives::meeting::Meeting;
use crate::device::{Result, lock};

static VENUES: Mutex<Vec<(NcclId, Weak<Venue>)>> = Mutex::new(Vec::new());

#[derive(Default)]
struct Venue {
    ranks: Mutex<Vec<usize>>,
    meeting: OnceLock<Meeting<()>>,
}

pub(super) struct Neighbours {
    rank: usize,
    venue: Arc<Venue>,
}

impl Neighbours {
    /// Comes before NCCL's own start. That waits for all ranks, so afterwards all have registered.
    pub(super) fn register(id: NcclId, rank: usize) -> Self {
        let mut venues = lock(&VENUES);
        venues.retain(|(_, venue)| venue.strong_count() > 0);
        let known = venues.iter().filter(|entry| entry.0 == id).find_map(|entry| entry.1.upgrade());
        let venue = known.unwrap_or_else(|| {
            let venue = Arc::default();
            venues.push((id, Arc::downgrade(&venue)));
            venue
        });
        lock(&venue.ranks).push(rank);
        Self { rank, venue }
    }

    /// Returns when all of them have come as far.
    pub(super) fn meet(&self, operation: &'static str, timeout: Duration) -> Result<()> {
        self.meeting().attend(operation, self.rank, (), timeout).map(drop)
    }

    pub(super) fn leave(&self) {
        self.meeting().leave(self.rank);
    }

    fn meeting(&self) -> &Meeting<()> {
        self.venue.meeting.get_or_init(|| Meeting::of(lock(&self.venue.ranks).clone()))
    }
}
