//! Ranks as threads of one process.

use std::thread;

use crate::device::{DeviceError, Result};

/// Runs `body` on a thread for each input, and returns the results in order.
pub(crate) fn on_threads<T: Send, R: Send>(
    inputs: impl IntoIterator<Item = T>,
    body: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let failed = |reason| DeviceError::Unavailable { library: "a thread", reason };
    thread::scope(|scope| {
        let start = |input| thread::Builder::new().spawn_scoped(scope, || body(input));
        let threads: Vec<_> = inputs.into_iter().map(start).collect();
        let results = threads.into_iter().map(|thread| {
            let thread = thread.map_err(|error| failed(error.to_string()))?;
            thread.join().map_err(|_| failed("it panicked".to_owned()))?
        });
        results.collect::<Vec<_>>().into_iter().collect()
    })
}
