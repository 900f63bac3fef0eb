//! The header of one safetensors file.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;

use super::error::{CheckpointError, CheckpointFault};
use crate::Dtype;
use crate::tensor::product;

/// The format's own limit on the length of a header.
const HEADER_BYTES_MAX: u64 = 100_000_000;
/// The header's length comes first, as a little-endian `u64`.
const PREFIX_BYTES: u64 = 8;

/// The tensors that one safetensors file lists, each known to lie within the file.
#[derive(Clone, Debug)]
pub struct Header {
    entries: BTreeMap<String, HeaderEntry>,
}

#[derive(Clone, Debug)]
pub(super) struct HeaderEntry {
    pub(super) dtype: String,
    pub(super) shape: Vec<u64>,
    pub(super) extent: Extent,
}

/// A run of bytes in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The file.
    pub file: Arc<Path>,
    /// Where the run starts, from the start of the file.
    pub offset: u64,
    /// Its length.
    pub bytes: u64,
}

pub(super) type Entries<'a> = BTreeMap<&'a str, &'a HeaderEntry>;

#[derive(Deserialize)]
struct Listed {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

impl Header {
    /// Reads the header from the start of `file`, which is at `path` and holds `length` bytes.
    pub fn read(path: &Path, file: impl Read, length: u64) -> Result<Self, CheckpointError> {
        Self::parse(path.into(), file, length).map_err(|fault| fault.at(path))
    }

    fn parse(path: Arc<Path>, file: impl Read, length: u64) -> Result<Self, CheckpointFault> {
        let json = read_json(file, length)?;
        let data_start = PREFIX_BYTES + json.len() as u64;
        let mut listed: BTreeMap<String, serde_json::Value> = serde_json::from_slice(&json)
            .map_err(|error| {
                CheckpointFault::Malformed(format!("its header is not JSON ({error})"))
            })?;
        listed.remove("__metadata__");
        let mut entries = BTreeMap::new();
        for (name, value) in listed {
            let malformed =
                |why: &str| CheckpointFault::Malformed(format!("the entry for {name:?} {why}"));
            let Listed { dtype, shape, data_offsets: [start, end] } =
                Listed::deserialize(value).map_err(|error| malformed(&format!("has {error}")))?;
            let bytes = end.checked_sub(start).ok_or_else(|| malformed("ends before it starts"))?;
            // Other dtypes pack up to 8 elements in a byte.
            let agrees = match dtype.parse::<Dtype>() {
                Ok(dtype) => dtype.bytes(product(&shape)).0 == bytes,
                Err(_) => product(&shape) <= bytes.saturating_mul(8),
            };
            if !agrees {
                return Err(malformed(&format!("gives {bytes} bytes to {dtype:?} {shape:?}")));
            }
            let extent =
                Extent { file: path.clone(), offset: data_start.saturating_add(start), bytes };
            entries.insert(name, HeaderEntry { dtype, shape, extent });
        }
        let ends =
            entries.iter().map(|(name, e)| (e.extent.offset.saturating_add(e.extent.bytes), name));
        match ends.filter(|&(end, _)| end > length).min() {
            Some((needed, name)) => {
                Err(CheckpointFault::Truncated { length, what: format!("{name:?}"), needed })
            }
            None => Ok(Self { entries }),
        }
    }
}

fn read_json(mut file: impl Read, length: u64) -> Result<Vec<u8>, CheckpointFault> {
    let truncated =
        |needed| CheckpointFault::Truncated { length, what: "its header".to_owned(), needed };
    if length < PREFIX_BYTES {
        return Err(truncated(PREFIX_BYTES));
    }
    let mut prefix = [0; PREFIX_BYTES as usize];
    file.read_exact(&mut prefix).map_err(CheckpointFault::Unreadable)?;
    let size = u64::from_le_bytes(prefix);
    if &prefix == b"version " {
        return Err(CheckpointFault::LfsPointer);
    }
    if size > HEADER_BYTES_MAX {
        let problem = "it does not start with the length of a header, which is at most 100 MB";
        return Err(CheckpointFault::Malformed(problem.to_owned()));
    }
    if PREFIX_BYTES + size > length {
        return Err(truncated(PREFIX_BYTES + size));
    }
    let mut json = Vec::new();
    file.take(size).read_to_end(&mut json).map_err(CheckpointFault::Unreadable)?;
    Ok(json)
}

/// The entries of all files by name.
pub(super) fn merge(headers: &[Header]) -> Result<Entries<'_>, CheckpointError> {
    let mut merged = Entries::new();
    for (name, entry) in headers.iter().flat_map(|header| &header.entries) {
        if let Some(first) = merged.insert(name, entry) {
            let other = first.extent.file.to_path_buf();
            return Err(
                CheckpointFault::Duplicate { tensor: name.clone(), other }.at(&entry.extent.file)
            );
        }
    }
    Ok(merged)
}
