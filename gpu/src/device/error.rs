//! What can go wrong below the executor.

use std::ops::Range;
use std::time::Duration;

use shardlock_core::Bytes;

use super::Stream;

/// A failed call to a [`Card`](super::Card) or to [`Collectives`](crate::collectives::Collectives).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum DeviceError {
    #[error("out of GPU memory: {needed} more is needed, with {used} of {capacity} in use")]
    OutOfMemory { needed: Bytes, used: Bytes, capacity: Bytes },

    #[error("cannot get {needed} of host memory or address space: {cause}")]
    OutOfHostMemory { needed: Bytes, cause: String },

    #[error("bytes {range:?} are not within the {len} bytes that are there")]
    OutOfRange { range: Range<u64>, len: u64 },

    #[error("{operation} needs equal lengths, but was given {left} and {right}")]
    LengthMismatch { operation: &'static str, left: u64, right: u64 },

    #[error("{operation} cannot run: {problem}")]
    Invalid { operation: &'static str, problem: &'static str },

    #[error("{operation} touches a GPU buffer that is released; acquire it first")]
    Released { operation: &'static str },

    #[error(
        "{operation} races with an earlier {earlier} on the {stream} stream; \
         wait for an event recorded there first"
    )]
    Unordered { operation: &'static str, earlier: &'static str, stream: Stream },

    #[error("{operation} touches bytes that are still held for {holder}")]
    Busy { operation: &'static str, holder: &'static str },

    #[error("{library} is not usable: {reason}")]
    Unavailable { library: &'static str, reason: String },

    #[error("{call} failed with code {code}: {message}")]
    Driver { call: &'static str, code: i32, message: String },

    #[error("{operation} gave up after {waited:?}: a rank is dead, stuck or was never started")]
    Timeout { operation: &'static str, waited: Duration },

    #[error("{operation} cannot run: {reason}; the group has to be made again")]
    GroupBroken { operation: &'static str, reason: String },

    #[error("{operation} failed on rank {rank}: {cause}")]
    PeerFailed { operation: &'static str, rank: usize, cause: Box<DeviceError> },

    #[error("ranks diverge: this one called {ours}, but rank {rank} called {theirs}")]
    Diverged { ours: String, rank: usize, theirs: String },

    #[error("cannot join the launch: {0}")]
    Launch(String),

    #[doc(hidden)]
    #[error("{call} failed on purpose, as call {index}")]
    Injected { call: &'static str, index: u64 },
}

impl DeviceError {
    /// Whether CUDA has stopped for good in this process, as after an illegal address or a hardware
    /// fault. Nothing can be tried again: restart the process, and resume from a checkpoint.
    pub fn is_fatal(&self) -> bool {
        match self {
            Self::Driver { code, .. } => is_fatal_code(*code),
            // Such a peer is a thread of this process.
            Self::PeerFailed { cause, .. } => cause.is_fatal(),
            _ => false,
        }
    }
}

/// The codes after which every call in a context fails, by `cuda.h` of CUDA 13.0: uncorrectable and
/// contained hardware errors, the faults of a kernel, a lost MPS server and a failed external
/// device. NCCL's own codes are all lower.
pub(super) fn is_fatal_code(code: i32) -> bool {
    matches!(code, 214 | 220 | 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911)
}

/// Refuses `operation` because of `problem`, unless `holds`.
pub(crate) fn require(
    holds: bool,
    operation: &'static str,
    problem: &'static str,
) -> Result<(), DeviceError> {
    if holds { Ok(()) } else { Err(DeviceError::Invalid { operation, problem }) }
}

/// Refuses `operation` unless the two lengths are equal.
pub(crate) fn same_len(operation: &'static str, left: u64, right: u64) -> Result<(), DeviceError> {
    if left == right { Ok(()) } else { Err(DeviceError::LengthMismatch { operation, left, right }) }
}
