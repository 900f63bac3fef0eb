//! The framing that snapshots and journals share.
//!
//! A file is a four-byte magic, a little-endian `u16` format version, and frames. A frame is a
//! little-endian `u32` length, that many bytes of postcard, and the CRC-32C of both.
//!
//! Postcard stores variants and fields by position, so the order of both in every type that derives
//! `Serialize` is part of the format. A new field goes in the [tail](super::tail) of its frame.

use crc::{CRC_32_ISCSI, Crc};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The version of the journals and snapshots that this release writes. It reads all up to this.
pub const FORMAT_VERSION: u16 = 2;

pub(crate) type Magic = [u8; 4];

const HEADER_BYTES: usize = 6;
const UNDECODABLE: &str = if cfg!(feature = "large-capacities") {
    "it does not decode"
} else {
    "it does not decode, or its job needs the feature `large-capacities` of shardlock-core"
};
static CHECKSUM: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

/// The buffer is too small for what was to be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the buffer is too small")]
pub struct BufferFull;

/// Why stored bytes could not be read. `at` is the offset at which the valid prefix ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // The messages say it.
pub enum DecodeError {
    #[error("this is not a shardlock {expected}")]
    WrongKind { expected: &'static str },
    #[error(
        "it has format version {found}, and this release reads up to version {FORMAT_VERSION}: \
         upgrade shardlock"
    )]
    UnknownVersion { found: u16 },
    #[error("the data is cut short after byte {at}")]
    Truncated { at: usize },
    #[error("the checksum fails after byte {at}")]
    Corrupt { at: usize },
    #[error("the record at byte {at} is invalid: {reason}")]
    Invalid { at: usize, reason: &'static str },
}

/// Writes a header and a first frame, and returns the part of `buffer` that they take.
pub(crate) fn write_opening<'b>(
    magic: Magic,
    value: &impl Serialize,
    buffer: &'b mut [u8],
) -> Result<&'b [u8], BufferFull> {
    let (header, rest) = buffer.split_first_chunk_mut::<HEADER_BYTES>().ok_or(BufferFull)?;
    let [a, b, c, d] = magic;
    let [low, high] = FORMAT_VERSION.to_le_bytes();
    *header = [a, b, c, d, low, high];
    let length = HEADER_BYTES + write_frame(value, rest)?.len();
    buffer.get(..length).ok_or(BufferFull)
}

/// Writes a frame, and returns the part of `buffer` that it takes.
pub(crate) fn write_frame<'b>(
    value: &impl Serialize,
    buffer: &'b mut [u8],
) -> Result<&'b [u8], BufferFull> {
    let (prefix, rest) = buffer.split_first_chunk_mut::<4>().ok_or(BufferFull)?;
    let length = postcard::to_slice(value, rest).map_err(|_| BufferFull)?.len();
    *prefix = u32::try_from(length).map_err(|_| BufferFull)?.to_le_bytes();
    let (covered, rest) = buffer.split_at_mut_checked(4 + length).ok_or(BufferFull)?;
    *rest.first_chunk_mut().ok_or(BufferFull)? = CHECKSUM.checksum(covered).to_le_bytes();
    buffer.get(..length + 8).ok_or(BufferFull)
}

/// The frames of a file that have yet to be read.
#[derive(Clone, Debug)]
pub(crate) struct Frames<'a> {
    rest: &'a [u8],
    pub(crate) at: usize,
}

impl<'a> Frames<'a> {
    pub(crate) fn open(
        magic: Magic,
        expected: &'static str,
        bytes: &'a [u8],
    ) -> Result<Self, DecodeError> {
        let rest = bytes.strip_prefix(&magic).ok_or(DecodeError::WrongKind { expected })?;
        let (&version, rest) = rest.split_first_chunk().ok_or(DecodeError::Truncated { at: 0 })?;
        match u16::from_le_bytes(version) {
            0 => Err(DecodeError::WrongKind { expected }),
            1..=FORMAT_VERSION => Ok(Self { rest, at: HEADER_BYTES }),
            found => Err(DecodeError::UnknownVersion { found }),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    /// Reads the next frame with `decode`, which must take all of it.
    pub(crate) fn read<T>(
        &mut self,
        decode: impl FnOnce(&mut Payload<'a>) -> Option<T>,
    ) -> Result<T, DecodeError> {
        let at = self.at;
        let (covered, checksum, rest) = self.split().ok_or(DecodeError::Truncated { at })?;
        if CHECKSUM.checksum(covered) != checksum {
            return Err(DecodeError::Corrupt { at });
        }
        let mut payload = Payload(covered.get(4..).unwrap_or_default());
        let value = decode(&mut payload).filter(|_| payload.is_empty());
        let value = value.ok_or(DecodeError::Invalid { at, reason: UNDECODABLE })?;
        self.rest = rest;
        self.at = at + covered.len() + 4;
        Ok(value)
    }

    fn split(&self) -> Option<(&'a [u8], u32, &'a [u8])> {
        let length = usize::try_from(u32::from_le_bytes(*self.rest.first_chunk()?)).ok()?;
        let (covered, rest) = self.rest.split_at_checked(length.checked_add(4)?)?;
        let (&checksum, rest) = rest.split_first_chunk()?;
        Some((covered, u32::from_le_bytes(checksum), rest))
    }
}

/// The values of one frame that have yet to be read.
pub(crate) struct Payload<'a>(&'a [u8]);

impl Payload<'_> {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn take<T: DeserializeOwned>(&mut self) -> Option<T> {
        let (value, rest) = postcard::take_from_bytes(self.0).ok()?;
        self.0 = rest;
        Some(value)
    }
}
