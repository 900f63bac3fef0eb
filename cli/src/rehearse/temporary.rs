//! A temporary folder for checkpoints, which is removed even if the command is interrupted.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};
use tempfile::TempDir;

/// While it exists, SIGINT and SIGTERM only set a flag. Dropping it removes the folder, and then
/// lets a signal that has come end the process as it would have.
///
/// Removing the folder as soon as the signal comes would race with the ranks that write to it.
pub(super) struct TemporaryFolder {
    /// Fields are dropped in order, so the folder goes first.
    folder: TempDir,
    signals: DeferredSignals,
}

#[derive(Default)]
struct DeferredSignals {
    has_come: Arc<AtomicBool>,
    /// The number of the last one, or zero.
    last: Arc<AtomicUsize>,
    /// A handler cannot be taken back, so this makes it do what the default does.
    is_over: Arc<AtomicBool>,
}

impl TemporaryFolder {
    pub(super) fn new() -> io::Result<Self> {
        let signals = DeferredSignals::default();
        for signal in [SIGINT, SIGTERM] {
            flag::register_usize(signal, signals.last.clone(), signal as usize)?;
            flag::register(signal, signals.has_come.clone())?;
            flag::register_conditional_default(signal, signals.is_over.clone())?;
        }
        Ok(Self { folder: tempfile::tempdir()?, signals })
    }

    pub(super) fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Set once a signal has come. Whatever uses the folder should then stop.
    pub(super) fn interruption(&self) -> Arc<AtomicBool> {
        self.signals.has_come.clone()
    }
}

impl Drop for DeferredSignals {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::SeqCst);
        if let signal @ 1.. = self.last.load(Ordering::SeqCst) {
            // It does not return for these two signals.
            let _ = low_level::emulate_default_handler(signal as i32);
        }
    }
}
