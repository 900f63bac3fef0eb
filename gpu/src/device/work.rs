//! The work that a [`Card`] queues, checked before it reaches the device.

use shardlock_model::Dtype;

use super::backend::{LANES, Memory, Op, OwnStream, RawMatrix, RawPiece, RawProduct};
use super::error::{require, same_len};
use super::overlap::{TouchedRows, any_collide};
use super::{AdamW, AdamWState, Card, Device, Floats, Piece, Result, Rows, Span, Stream};
use super::{Matrix, Product};

impl Card {
    /// Copies bytes between any two kinds of memory. The spans are equally long and disjoint.
    pub fn copy(&self, stream: Stream, from: Span<'_>, to: Span<'_>) -> Result<()> {
        self.copy_own(stream.into(), from, to)
    }

    pub(crate) fn copy_own(&self, stream: OwnStream, from: Span<'_>, to: Span<'_>) -> Result<()> {
        same_len("copy", from.len, to.len)?;
        let op = Op::Copy { from: from.address, to: to.address, len: to.len };
        self.submit(stream, "copy", &[Operand::read(from), Operand::written(to)], op)
    }

    /// Fills GPU memory with zeros.
    pub fn zero(&self, stream: Stream, span: Span<'_>) -> Result<()> {
        on_card("zero", span)?;
        let op = Op::Zero { at: span.address.at, len: span.len };
        self.submit(stream.into(), "zero", &[Operand::written(span)], op)
    }

    /// Copies a batch of pieces between any kinds of memory, rounding to nearest even where the
    /// types differ and keeping every bit where they do not.
    ///
    /// No piece may write what another reads or writes, though their rows may interleave. On CUDA
    /// one launch takes 64 pieces; only a piece with a host slice costs calls of its own.
    pub fn convert(&self, stream: Stream, pieces: &[Piece<'_>]) -> Result<()> {
        self.submit_pieces(stream, "convert", pieces, None)
    }

    /// `to += scale * from` for a batch like [`convert`](Self::convert)'s, with each `to` in `f32`.
    pub fn accumulate(&self, stream: Stream, pieces: &[Piece<'_>], scale: f32) -> Result<()> {
        let into_f32 = pieces.iter().all(|piece| piece.to.dtype == Dtype::F32);
        require(into_f32, "accumulate", "sums are kept in f32")?;
        self.submit_pieces(stream, "accumulate", pieces, Some(scale))
    }

    /// The sum of the squares of all the elements, which are on the GPU. Blocks.
    ///
    /// It is added up in `f64`, in an order that depends on the lengths alone.
    pub fn sum_squares(&self, stream: Stream, inputs: &[Floats<'_>]) -> Result<f64> {
        const NAME: &str = "sum of squares";
        let mut arrays = Vec::with_capacity(inputs.len());
        for input in inputs.iter().filter(|input| !input.span.is_empty()) {
            on_card(NAME, input.span)?;
            arrays.push(input.array(NAME)?);
        }
        let longest = arrays.iter().map(|array| array.count).max().unwrap_or(0);
        let mut lanes = vec![0.0; LANES.min(longest as usize)];
        let operands: Vec<_> = inputs.iter().map(|input| Operand::read(input.span)).collect();
        // SAFETY: `run` has checked the operands, and holds the lock of the `Card`.
        self.run(stream.into(), NAME, &operands, |device| unsafe {
            device.sum_squares(stream, &arrays, &mut lanes)
        })?;
        self.synchronize(stream)?;
        Ok(lanes.iter().fold(0.0, |sum, lane| sum + lane))
    }

    /// One step of AdamW in place, with no scratch memory.
    pub fn adamw(&self, stream: Stream, state: AdamWState<'_>, step: &AdamW) -> Result<()> {
        const NAME: &str = "adamw";
        let AdamWState { params, grads, mean, variance } = state;
        on_card(NAME, params.span)?;
        let array = params.array(NAME)?;
        for span in [grads, mean, variance] {
            on_card(NAME, span)?;
            same_len(NAME, array.count, span.floats(Dtype::F32).array(NAME)?.count)?;
        }
        let op = Op::AdamW {
            params: array,
            grads: grads.address.at,
            mean: mean.address.at,
            variance: variance.address.at,
            factors: step.factors()?,
        };
        let [params, mean, variance] = [params.span, mean, variance].map(Operand::written);
        self.submit(stream.into(), NAME, &[params, Operand::read(grads), mean, variance], op)
    }

    /// Adds `product` to the row-major matrix `to`. All three matrices are on the GPU, in one dtype.
    pub(crate) fn add_product(
        &self,
        stream: Stream,
        to: Floats<'_>,
        product: Product<'_>,
    ) -> Result<()> {
        const NAME: &str = "add a product";
        let Product { left, right, rows, columns, depth, scale } = product;
        let array = to.array(NAME)?;
        same_len(NAME, array.count, rows.saturating_mul(columns))?;
        if array.count == 0 || depth == 0 {
            return Ok(());
        }
        let operands = [
            Operand::written(to.span),
            Operand::matrix(left, [rows, depth], to.dtype)?,
            Operand::matrix(right, [depth, columns], to.dtype)?,
        ];
        for operand in &operands {
            on_card(NAME, operand.span)?;
            operand.span.floats(to.dtype).array(NAME)?;
        }
        let raw =
            |matrix: Matrix<'_>| RawMatrix { at: matrix.span.address.at, steps: matrix.steps };
        let op = Op::AddProduct(RawProduct {
            to: array.at,
            left: raw(left),
            right: raw(right),
            rows,
            columns,
            depth,
            float: array.float,
            scale,
        });
        self.submit(stream.into(), NAME, &operands, op)
    }

    fn submit_pieces(
        &self,
        stream: Stream,
        name: &'static str,
        pieces: &[Piece<'_>],
        scale: Option<f32>,
    ) -> Result<()> {
        let mut raw = Vec::new();
        let mut operands = Vec::new();
        for &Piece { from, to, rows } in pieces {
            let read = from.array(name)?;
            let written = to.array(name)?;
            let rows = match rows {
                Some(rows) if rows.count == 1 => Rows::one(rows.len),
                Some(rows) => rows,
                None => {
                    same_len(name, read.count, written.count).map(|()| Rows::one(read.count))?
                }
            };
            if rows.count > 0 && rows.len > 0 {
                operands.push(Operand::strided(name, from, rows, false)?);
                operands.push(Operand::strided(name, to, rows, true)?);
                let from = (from.span.address, read.float);
                let to = (to.span.address, written.float);
                raw.push(RawPiece { from, to, rows });
            }
        }
        self.submit(stream.into(), name, &operands, Op::Convert { pieces: &raw, scale })
    }

    fn submit(
        &self,
        stream: OwnStream,
        name: &'static str,
        operands: &[Operand<'_>],
        op: Op<'_>,
    ) -> Result<()> {
        // SAFETY: `run` has checked the operands, which are all that `op` names. Buffers wait for
        // their work before they go, and `run` waits before a slice's borrow ends.
        self.run(stream, name, operands, |device| unsafe { device.submit(stream, &op) })
    }

    /// Calls `queue` if there are bytes to work on and nothing can race on them.
    fn run(
        &self,
        stream: OwnStream,
        name: &'static str,
        operands: &[Operand<'_>],
        queue: impl FnOnce(&dyn Device) -> Result<()>,
    ) -> Result<()> {
        if operands.iter().all(|operand| operand.span.is_empty()) {
            return Ok(());
        }
        let collide = any_collide(operands.iter().map(|operand| operand.touched));
        require(!collide, name, "it writes bytes that it also uses elsewhere")?;
        let mut state = self.state();
        let mut accesses = Vec::with_capacity(operands.len());
        for operand in operands {
            if let Some(access) = self.access(name, operand.span, operand.touched.writes)? {
                state.order.check(Some(stream), &access)?;
                accesses.push(access);
            }
        }
        // Noted first, because a call that fails may have queued part of its work.
        state.order.enqueue(stream, accesses);
        let queued = queue(self.device());
        drop(state);
        if operands.iter().any(|operand| operand.span.address.memory == Memory::Pageable) {
            return queued.and(self.synchronize_own(stream));
        }
        queued
    }
}

fn on_card(name: &'static str, span: Span<'_>) -> Result<()> {
    require(span.address.memory == Memory::Card, name, "it works on GPU memory only")
}

/// The bytes that an operation touches, and the shortest span around them.
struct Operand<'a> {
    span: Span<'a>,
    touched: TouchedRows,
}

impl<'a> Operand<'a> {
    fn read(span: Span<'a>) -> Self {
        Self::whole(span, false)
    }

    fn written(span: Span<'a>) -> Self {
        Self::whole(span, true)
    }

    fn whole(span: Span<'a>, writes: bool) -> Self {
        let start = span.address.at;
        let len = span.len;
        Self { span, touched: TouchedRows { start, len, rows: 1, pitch: len, writes } }
    }

    /// Everything from the first to the last element of a matrix that is read, and is not empty.
    fn matrix(matrix: Matrix<'a>, [rows, columns]: [u64; 2], dtype: Dtype) -> Result<Self> {
        let last_row = (rows - 1).saturating_mul(matrix.steps[0]);
        let last_column = (columns - 1).saturating_mul(matrix.steps[1]);
        let reach = last_row.saturating_add(last_column).saturating_add(1);
        Ok(Self::read(matrix.span.span(0..dtype.bytes(reach).0)?))
    }

    /// One side of a piece that has at least one row.
    fn strided(name: &'static str, side: Floats<'a>, rows: Rows, writes: bool) -> Result<Self> {
        let pitch = if writes { rows.to_pitch } else { rows.from_pitch };
        require(pitch >= rows.len, name, "a pitch is shorter than its rows")?;
        let [len, pitch] = [rows.len, pitch].map(|count| count.saturating_mul(side.dtype.width()));
        let span = side.span.span(0..(rows.count - 1).saturating_mul(pitch).saturating_add(len))?;
        let touched = TouchedRows { start: span.address.at, len, rows: rows.count, pitch, writes };
        Ok(Self { span, touched })
    }
}
