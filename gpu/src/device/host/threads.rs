//! Spreads the tasks of one operation over threads that last as long as it does.

use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::thread;

use crate::device::lock;

/// Starting a thread costs about as much as moving a tenth of this.
const BYTES_PER_THREAD_MIN: u64 = 2 << 20;

/// Runs `work` on every task, with as many of `threads` as `bytes` of memory traffic can repay.
pub(super) fn spread<T>(
    threads: NonZeroUsize,
    bytes: u64,
    tasks: impl Iterator<Item = T> + Send,
    work: impl Fn(T) + Sync,
) {
    let tasks = Mutex::new(tasks);
    let next = || lock(&tasks).next();
    let drain = || std::iter::from_fn(next).for_each(&work);
    thread::scope(|scope| {
        for _ in 1..threads.get().min((bytes / BYTES_PER_THREAD_MIN) as usize) {
            // If no thread can be had, the caller does its share.
            let _ = thread::Builder::new().spawn_scoped(scope, drain);
        }
        drain();
    });
}
