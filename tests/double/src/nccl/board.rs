//! The shared file through which the ranks of a communicator meet, as threads or as processes.

use std::fs::{self, OpenOptions};
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::{env, io, ptr};

/// What a rank can post in one round.
pub(super) const SLOT_BYTES: usize = 4 << 20;

#[repr(C)]
pub(super) struct Seat {
    /// One more than the rank's physical GPU, once it has joined.
    pub card: AtomicU64,
    /// Twice the rounds that it has finished, and one more while its slot is posted.
    pub progress: AtomicU64,
    /// What it takes the present collective to be.
    pub signature: [AtomicU64; 3],
}

const STRIDE: usize = 4096 + SLOT_BYTES;

pub(super) struct Board {
    start: usize,
    pub size: usize,
}

impl Board {
    pub(super) fn join(name: &str, rank: usize, size: usize, card: u64) -> io::Result<Self> {
        let folder = env::var_os("SHARDLOCK_DOUBLE_DIR").map_or_else(env::temp_dir, Into::into);
        let path = folder.join(name);
        let file =
            OpenOptions::new().read(true).write(true).create(true).truncate(false).open(&path)?;
        file.set_len((size * STRIDE) as u64)?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let fd = file.as_raw_fd();
        // SAFETY: a new mapping of a file that is long enough.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), size * STRIDE, access, libc::MAP_SHARED, fd, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let board = Self { start: start as usize, size };
        board.seat(rank).card.store(card + 1, SeqCst);
        if board.cards().is_some() {
            let _ = fs::remove_file(path);
        }
        Ok(board)
    }

    pub(super) fn seat(&self, rank: usize) -> &Seat {
        // SAFETY: the mapping has a page of atomics there, for which zeros are valid.
        unsafe { &*((self.start + rank * STRIDE) as *const Seat) }
    }

    pub(super) fn slot(&self, rank: usize) -> usize {
        self.start + (rank + 1) * STRIDE - SLOT_BYTES
    }

    /// Every rank's GPU, once all have joined.
    pub(super) fn cards(&self) -> Option<Vec<u64>> {
        (0..self.size).map(|rank| self.seat(rank).card.load(SeqCst).checked_sub(1)).collect()
    }

    pub(super) fn all_reached(&self, progress: u64) -> bool {
        (0..self.size).all(|rank| self.seat(rank).progress.load(SeqCst) >= progress)
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows it.
        unsafe { libc::munmap(self.start as *mut _, self.size * STRIDE) };
    }
}
