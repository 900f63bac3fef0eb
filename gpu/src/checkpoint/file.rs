//! One safetensors file, written from the flat buffer of a layout.

use std::fs::File;
use std::hash::Hasher;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use shardlock_model::layout::{Layout, buckets};
use twox_hash::XxHash3_64;

use crate::error::{Result, at};
use crate::source::{Aligned, Source, read_flat};

/// Bytes that are read from a source at a time.
const CHUNK: u64 = 1 << 22;

pub(crate) struct TensorFile<'a> {
    pub(super) path: PathBuf,
    file: BufWriter<File>,
    hasher: XxHash3_64,
    layout: &'a Layout,
    rank: u32,
    /// How many elements of the flat buffer have been seen.
    seen: u64,
}

impl<'a> TensorFile<'a> {
    /// Starts a file of the rows that `rank` holds.
    pub(super) fn create(path: &Path, layout: &'a Layout, rank: u32) -> Result<Self> {
        let file = BufWriter::new(File::create(path).map_err(at(path))?);
        let mut this =
            Self { path: path.to_owned(), file, hasher: XxHash3_64::new(), layout, rank, seen: 0 };
        let mut header = Value::Object(header(layout, rank)).to_string().into_bytes();
        // The data then starts at a multiple of 8, as readers that map the file need.
        header.resize(header.len().next_multiple_of(8), b' ');
        this.write(&(header.len() as u64).to_le_bytes())?;
        this.write(&header)?;
        Ok(this)
    }

    /// Takes the next whole elements of the flat buffer, and leaves out its padding.
    pub(crate) fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let first = self.seen;
        let width = self.layout.dtype().width();
        self.seen += bytes.len() as u64 / width;
        self.layout.runs(self.rank, first..self.seen).try_for_each(|run| {
            let start = ((run.at - first) * width) as usize;
            self.write(&bytes[start..start + (run.length() * width) as usize])
        })
    }

    /// Takes all of the flat buffer from `source`.
    pub(crate) fn append_all(&mut self, source: &dyn Source) -> Result<()> {
        let mut chunk = Aligned::zeroed(CHUNK.min(self.layout.bytes().0));
        buckets(0..self.layout.bytes().0, CHUNK).try_for_each(|range| {
            let chunk = &mut chunk[..(range.end - range.start) as usize];
            read_flat(source, self.layout, self.rank, range.start, chunk)?;
            self.append(chunk)
        })
    }

    /// Flushes it to the disk, and returns its checksum.
    pub(super) fn finish(mut self) -> Result<u64> {
        self.file.flush().and_then(|()| self.file.get_ref().sync_all()).map_err(at(&self.path))?;
        Ok(self.hasher.finish())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.write(bytes);
        self.file.write_all(bytes).map_err(at(&self.path))
    }
}

/// The header of the file of `rank`.
pub(super) fn header(layout: &Layout, rank: u32) -> Map<String, Value> {
    let dtype = layout.dtype().in_safetensors();
    let mut header = Map::from_iter([("__metadata__".to_owned(), json!({ "format": "pt" }))]);
    let offsets = data_offsets(layout, rank);
    for (index, tensor) in layout.tensors().iter().enumerate() {
        let rows = layout.slice(index, rank).rows;
        let mut shape = tensor.shape.clone();
        if rows != (0..tensor.rows()) {
            shape.splice(..shape.len().min(1), [rows.end - rows.start]);
        }
        let entry =
            json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets[index..index + 2] });
        header.insert(tensor.name.clone(), entry);
    }
    header
}

/// Where each tensor starts in the data of that file, then where the data ends.
pub(super) fn data_offsets(layout: &Layout, rank: u32) -> Vec<u64> {
    let ends = (0..layout.tensors().len()).scan(0, |end, index| {
        *end += layout.dtype().bytes(layout.slice(index, rank).elements()).0;
        Some(*end)
    });
    std::iter::once(0).chain(ends).collect()
}
