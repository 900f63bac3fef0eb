//! Operands: borrowed ranges of memory, with or without an element type and a shape.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use shardlock_model::Dtype;

use super::backend::{Address, Array, Float, Memory};
use super::buffer::Allocation;
use super::error::require;
use super::{DeviceError, Result};

/// A range of bytes in a GPU buffer, a pinned buffer, or the embedder's own memory.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    pub(super) owner: Option<&'a Allocation>,
    pub(super) address: Address,
    pub(super) len: u64,
    pub(super) writable: bool,
    /// Copies of a span over a `&mut` slice must stay on one thread.
    borrow: PhantomData<*mut u8>,
}

impl<'a> Span<'a> {
    /// A slice of the caller's, to be read. An operation on it returns only when it has run.
    pub fn of<T: Pod>(slice: &'a [T]) -> Self {
        let at = slice.as_ptr().expose_provenance() as u64;
        let address = Address { memory: Memory::Pageable, at };
        Self { writable: false, ..Self::new(None, address, size_of_val(slice) as u64) }
    }

    /// A slice of the caller's, to be written. An operation on it returns only when it has run.
    pub fn of_mut<T: Pod>(slice: &'a mut [T]) -> Self {
        let len = size_of_val(slice) as u64;
        let at = slice.as_mut_ptr().expose_provenance() as u64;
        Self::new(None, Address { memory: Memory::Pageable, at }, len)
    }

    /// GPU memory that the embedder allocated, such as a tensor's storage.
    ///
    /// # Safety
    ///
    /// `pointer` is good for `len` bytes on the GPU that the span is used with, until the work
    /// queued on it has run. Races on it are not detected: bracket that work with
    /// [`Card::wait_for_foreign`](super::Card::wait_for_foreign) and
    /// [`Card::signal_foreign`](super::Card::signal_foreign).
    pub unsafe fn foreign(pointer: u64, len: u64) -> Self {
        Self::new(None, Address { memory: Memory::Card, at: pointer }, len)
    }

    pub(super) fn new(owner: Option<&'a Allocation>, address: Address, len: u64) -> Self {
        Self { owner, address, len, writable: true, borrow: PhantomData }
    }

    /// Its length in bytes.
    pub fn len(self) -> u64 {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Whether it is in GPU memory.
    pub(crate) fn is_on_gpu(self) -> bool {
        self.address.memory == Memory::Card
    }

    /// The bytes at `range`, counted from the start of this span.
    pub fn span(self, range: Range<u64>) -> Result<Self> {
        if range.start > range.end || range.end > self.len {
            return Err(DeviceError::OutOfRange { range, len: self.len });
        }
        let address = Address { at: self.address.at + range.start, ..self.address };
        Ok(Self { address, len: range.end - range.start, ..self })
    }

    /// The same bytes as elements of `dtype`. Operations check the alignment.
    pub fn floats(self, dtype: Dtype) -> Floats<'a> {
        Floats { span: self, dtype }
    }
}

/// A span with an element type, from [`Span::floats`].
#[derive(Clone, Copy, Debug)]
pub struct Floats<'a> {
    pub(super) span: Span<'a>,
    pub(super) dtype: Dtype,
}

impl Floats<'_> {
    pub(super) fn array(self, operation: &'static str) -> Result<Array> {
        let float = match self.dtype {
            Dtype::F32 => Float::F32,
            Dtype::Bf16 => Float::Bf16,
            Dtype::F16 => Float::F16,
            _ => {
                return Err(DeviceError::Invalid {
                    operation,
                    problem: "no kernel has that dtype",
                });
            }
        };
        let at = self.span.address.at;
        let size = float.size();
        let whole = self.span.is_empty() || (at | self.span.len).is_multiple_of(size);
        require(whole, operation, "a range starts or ends in the middle of an element")?;
        Ok(Array { at, float, count: self.span.len / size })
    }
}

/// A matrix whose first element is at the start of `span`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matrix<'a> {
    pub span: Span<'a>,
    /// The elements from one row to the next, and from one column to the next.
    pub steps: [u64; 2],
}

/// `scale * left * right`, where `left` is `rows` by `depth` and `right` is `depth` by `columns`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Product<'a> {
    pub left: Matrix<'a>,
    pub right: Matrix<'a>,
    pub rows: u64,
    pub columns: u64,
    pub depth: u64,
    pub scale: f32,
}

/// The shape of a two-dimensional copy, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// How many rows there are.
    pub count: u64,
    /// The length of each.
    pub len: u64,
    /// From the start of one source row to the start of the next; at least `len`.
    pub from_pitch: u64,
    /// The same in the destination.
    pub to_pitch: u64,
}

impl Rows {
    /// A single row of `len` elements.
    pub const fn one(len: u64) -> Self {
        Self { count: 1, len, from_pitch: len, to_pitch: len }
    }
}

/// One source and one destination in a batch for [`Card::convert`](super::Card::convert) or
/// [`Card::accumulate`](super::Card::accumulate).
#[derive(Clone, Copy, Debug)]
pub struct Piece<'a> {
    pub(super) from: Floats<'a>,
    pub(super) to: Floats<'a>,
    pub(super) rows: Option<Rows>,
}

impl<'a> Piece<'a> {
    /// All of `from` into `to`, which has as many elements.
    pub fn new(from: Floats<'a>, to: Floats<'a>) -> Self {
        Self { from, to, rows: None }
    }

    /// Rows that begin at the start of each span. The spans may go on past the last row.
    pub fn strided(from: Floats<'a>, to: Floats<'a>, rows: Rows) -> Self {
        Self { from, to, rows: Some(rows) }
    }
}
