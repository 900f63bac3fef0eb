//! Where a model's first values come from.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::LazyLock;

use shardlock_core::Bytes;
use shardlock_model::layout::{Layout, Run, buckets};
use shardlock_model::{Checkpoint, Dtype, Extent, Tensor};
use twox_hash::XxHash3_64;

use crate::device::{Card, Piece, Span, Stream};
use crate::error::{Error, Result, at, invalid};

/// Elements that are converted at a time, few enough to stay in the cache in between.
const CHUNK: u64 = 1 << 18;

/// The values that `load`, `fill` and `start` read. Each rank asks only for what it needs.
pub trait Source: Send + Sync {
    /// Writes `elements` of `tensor`, in row-major order, to `into` as `dtype`. `into` is exactly
    /// that long, and aligned for it.
    fn read(
        &self,
        tensor: &Tensor,
        elements: Range<u64>,
        dtype: Dtype,
        into: &mut [u8],
    ) -> Result<()>;
}

/// Reads safetensors files. A value head that they lack is [`Initial`].
impl Source for Checkpoint {
    fn read(
        &self,
        tensor: &Tensor,
        range: Range<u64>,
        dtype: Dtype,
        into: &mut [u8],
    ) -> Result<()> {
        match self.get(&tensor.name) {
            Some(stored) if stored.shape == tensor.shape => {
                read_extents(stored.extents(range), stored.dtype, dtype, into)
            }
            None if tensor.name.starts_with("score.") => {
                Initial(0).read(tensor, range, dtype, into)
            }
            _ => invalid(format!(
                "the weight files hold no {:?} of shape {:?}",
                tensor.name, tensor.shape
            )),
        }
    }
}

/// New parameters, which depend on this seed and their names alone: uniform within one over the
/// root of a row's length, as `torch.nn.Linear` has them, and zero for LoRA's `B`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Initial(pub u64);

impl Source for Initial {
    fn read(
        &self,
        tensor: &Tensor,
        range: Range<u64>,
        dtype: Dtype,
        into: &mut [u8],
    ) -> Result<()> {
        if tensor.name.contains(".lora_B.") {
            into.fill(0);
            return Ok(());
        }
        let key = XxHash3_64::oneshot_with_seed(self.0, tensor.name.as_bytes());
        let bound = (tensor.columns().max(1) as f32).sqrt().recip();
        let value = |index| ((random(key, index) >> 40) as f32 / (1 << 23) as f32 - 1.0) * bound;
        let chunks = into.chunks_mut(dtype.bytes(CHUNK).0 as usize);
        buckets(range, CHUNK).zip(chunks).try_for_each(|(elements, into)| {
            let values: Vec<f32> = elements.map(value).collect();
            cast(bytemuck::cast_slice(&values), Dtype::F32, into, dtype)
        })
    }
}

pub(crate) fn random(key: u64, index: u64) -> u64 {
    XxHash3_64::oneshot(bytemuck::bytes_of(&[key, index]))
}

/// Writes what `rank` holds of `layout` from byte `offset` on, with zeros as padding.
pub(crate) fn read_flat(
    source: &dyn Source,
    layout: &Layout,
    rank: u32,
    offset: u64,
    into: &mut [u8],
) -> Result<()> {
    let dtype = layout.dtype();
    let width = layout.dtype().width();
    let first = offset / width;
    let runs: Vec<Run> = layout.runs(rank, first..first + into.len() as u64 / width).collect();
    let bytes =
        |start: u64, run: &Run| (start * width) as usize..((start + run.length()) * width) as usize;
    let mut written = 0;
    for runs in runs.chunk_by(|a, b| a.tensor == b.tensor) {
        let head = &runs[0];
        let last = &runs[runs.len() - 1];
        let tensor = &layout.tensors()[head.tensor];
        let place = bytes(head.at - first, head);
        into[written..place.start].fill(0);
        written = bytes(last.at - first, last).end;
        if runs.len() == 1 {
            source.read(tensor, head.elements.clone(), dtype, &mut into[place])?;
            continue;
        }
        // One read of whole rows is far quicker than one for each row's columns.
        let covered = head.elements.start..last.elements.end;
        let mut rows = Aligned::zeroed((covered.end - covered.start) * width);
        source.read(tensor, covered.clone(), dtype, &mut rows)?;
        for run in runs {
            let from = bytes(run.elements.start - covered.start, run);
            into[bytes(run.at - first, run)].copy_from_slice(&rows[from]);
        }
    }
    into[written..].fill(0);
    Ok(())
}

/// Fills `into` from runs of `stored` elements in files.
pub(crate) fn read_extents(
    extents: impl IntoIterator<Item = Extent>,
    stored: Dtype,
    dtype: Dtype,
    mut into: &mut [u8],
) -> Result<()> {
    for Extent { file: path, offset, bytes } in extents {
        let length = dtype.bytes(bytes / stored.width()).0 as usize;
        let Some((here, rest)) = std::mem::take(&mut into).split_at_mut_checked(length) else {
            return invalid("a source was given too little room for what it was asked to read");
        };
        into = rest;
        let mut file = File::open(&path).map_err(at(&path))?;
        file.seek(SeekFrom::Start(offset)).map_err(at(&path))?;
        let mut read =
            |into: &mut [u8]| file.read_exact(into).map_err(shortened).map_err(at(&path));
        if stored == dtype {
            read(here)?;
            continue;
        }
        let mut raw = Aligned::zeroed(bytes.min(stored.bytes(CHUNK).0));
        for here in here.chunks_mut(dtype.bytes(CHUNK).0 as usize) {
            let raw = &mut raw[..stored.bytes(here.len() as u64 / dtype.width()).0 as usize];
            read(raw)?;
            cast(raw, stored, here, dtype)?;
        }
    }
    if into.is_empty() { Ok(()) } else { invalid("a source was asked for more than a tensor has") }
}

fn shortened(error: io::Error) -> io::Error {
    match error.kind() {
        kind @ io::ErrorKind::UnexpectedEof => {
            io::Error::new(kind, "it has been cut short since it was opened; copy it again")
        }
        _ => error,
    }
}

/// Converts on the CPU, with the rounding that every backend has.
pub(crate) fn cast(from: &[u8], from_dtype: Dtype, to: &mut [u8], to_dtype: Dtype) -> Result<()> {
    static CPU: LazyLock<Card> = LazyLock::new(|| Card::host(Bytes::ZERO));
    let from = Span::of(from).floats(from_dtype);
    let to = Span::of_mut(to).floats(to_dtype);
    CPU.convert(Stream::Compute, &[Piece::new(from, to)]).map_err(Error::from)
}

/// Bytes that are aligned for any dtype.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Aligned {
    words: Vec<u32>,
    len: usize,
}

impl Aligned {
    pub(crate) fn zeroed(len: u64) -> Self {
        Self { words: vec![0; len.div_ceil(4) as usize], len: len as usize }
    }
}

impl std::ops::Deref for Aligned {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }
}

impl std::ops::DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len]
    }
}
