//! A machine and its names, as bytes.

use crate::format::tail::{self, Tail};
use crate::format::wire::{self, Frames, Magic};
use crate::machine::history::History;
use crate::{BufferFull, DecodeError, Machine, Names, Spec, State};

const MAGIC: Magic = *b"SLKS";

impl Machine {
    /// Writes a snapshot into `buffer`, and returns the part that it used.
    ///
    /// A ticket cannot outlive its process, so open ones are stored as [abandoned](Self::abandon).
    ///
    /// # Errors
    /// When `buffer` is too small. [`SNAPSHOT_BYTES_MAX`](crate::SNAPSHOT_BYTES_MAX) never is.
    pub fn snapshot<'b>(
        &self,
        names: &Names,
        buffer: &'b mut [u8],
    ) -> Result<&'b [u8], BufferFull> {
        write(MAGIC, self, names, buffer)
    }

    /// Reads a snapshot.
    ///
    /// # Errors
    /// When it is damaged, of a newer version, or holds a state that breaks an invariant.
    pub fn restore(bytes: &[u8]) -> Result<(Self, Names), DecodeError> {
        let mut frames = Frames::open(MAGIC, "snapshot", bytes)?;
        let restored = read(&mut frames)?;
        if frames.is_empty() {
            Ok(restored)
        } else {
            Err(DecodeError::Invalid { at: frames.at, reason: "bytes follow the snapshot" })
        }
    }
}

pub(crate) fn write<'b>(
    magic: Magic,
    machine: &Machine,
    names: &Names,
    buffer: &'b mut [u8],
) -> Result<&'b [u8], BufferFull> {
    let mut settled = machine.clone();
    settled.abandon();
    let tail = Tail { spec: &settled.spec, state: Some(&settled.state) };
    let stored = (&settled.spec, names, &settled.state, &settled.history, tail);
    wire::write_opening(magic, &stored, buffer)
}

pub(crate) fn read(frames: &mut Frames<'_>) -> Result<(Machine, Names), DecodeError> {
    let at = frames.at;
    let (spec, names, state, history) = frames.read(|payload| {
        let (mut spec, names, mut state, history): (Spec, Names, State, History) =
            payload.take()?;
        tail::read(payload, &mut spec, &mut state)?;
        Some((spec, names, state, history))
    })?;
    let fault = match spec.validate() {
        Ok(()) => state.fault(&spec),
        Err(_) => Some("the job contradicts itself"),
    };
    match fault {
        Some(reason) => Err(DecodeError::Invalid { at, reason }),
        // The ledger is counted afresh, so it cannot disagree with the state.
        None => Ok((Machine::from_parts(spec, state, history), names)),
    }
}
