//! What a LoRA adapter adds to any run of the elements of one tensor.
//!
//! A run may start and end in the middle of a row, so it is cut into rectangles, each of which is
//! one product of two matrices. With rows of 4, elements 2 to 12 are the last two of row 0, all of
//! rows 1 and 2, and the first of row 3. Every element is summed in the same order wherever it lies,
//! so the result does not depend on the ranks, on the bucket size or on the backend.

use std::ops::Range;

use shardlock_model::layout::Layout;
use shardlock_model::{LoraForm, Tensor};

use super::store::present;
use crate::device::{Card, Matrix, Product, Span, Stream};
use crate::error::Result;

/// A tensor that takes an adapter.
#[derive(Clone, Copy)]
pub(super) struct Adapted {
    /// Its index in the weights.
    pub tensor: usize,
    /// The index of its `A` in the adapter. Its `B` is the next.
    pub lora_a: usize,
    pub form: LoraForm,
}

/// What an adapter adds to one tensor.
pub(super) struct Delta<'a> {
    adapted: Adapted,
    lora_a: Span<'a>,
    lora_b: Span<'a>,
    /// The rows of `A`, which are as many as the columns of `B`.
    rank: u64,
    inputs: u64,
    outputs: u64,
    scale: f32,
}

impl<'a> Delta<'a> {
    /// `factors` starts with the whole `A` of `adapted`, and its `B` follows.
    pub(super) fn new(
        adapted: Adapted,
        adapter: &Layout,
        factors: Span<'a>,
        scale: f32,
    ) -> Result<Self> {
        let [a, b]: &[Tensor; 2] =
            present(adapter.tensors().get(adapted.lora_a..).and_then(<[_]>::first_chunk))?;
        let middle = adapter.dtype().bytes(a.elements()).0;
        let end = middle + adapter.dtype().bytes(b.elements()).0;
        Ok(Self {
            adapted,
            lora_a: factors.span(0..middle)?,
            lora_b: factors.span(middle..end)?,
            rank: a.rows(),
            inputs: a.columns(),
            outputs: b.rows(),
            scale,
        })
    }

    /// Adds it to `values`, which are what `rank` holds at `offsets` of `layout`.
    pub(super) fn add_to(
        &self,
        card: &Card,
        stream: Stream,
        (layout, rank): (&Layout, u32),
        offsets: Range<u64>,
        values: Span<'_>,
    ) -> Result<()> {
        let dtype = layout.dtype();
        let tensor = &layout.tensors()[self.adapted.tensor];
        let runs = layout.runs(rank, offsets.clone());
        for run in runs.filter(|run| run.tensor == self.adapted.tensor) {
            let mut done = 0;
            while done < run.length() {
                let first = run.elements.start + done;
                let product = self.product(tensor, first..run.elements.end, dtype.width())?;
                let start = run.at - offsets.start + done;
                let count = product.rows * product.columns;
                let to = values.span(dtype.bytes(start).0..dtype.bytes(start + count).0)?;
                card.add_product(stream, to.floats(dtype), product)?;
                done += count;
            }
        }
        Ok(())
    }

    /// What is added to the longest start of `elements` that is a rectangle of one matrix: the rest
    /// of a row, or else whole rows up to the end of an expert.
    fn product(&self, tensor: &Tensor, elements: Range<u64>, width: u64) -> Result<Product<'a>> {
        let Self { lora_a, lora_b, rank, inputs, outputs, scale, .. } = *self;
        let (height, length) = match self.adapted.form {
            LoraForm::Transposed => (inputs, outputs),
            LoraForm::Plain | LoraForm::Stacked => (outputs, inputs),
        };
        let experts = if self.adapted.form == LoraForm::Stacked { tensor.rows() } else { 1 };
        let depth = rank / experts;
        let expert = elements.start / (height * length);
        let row = elements.start / length % height;
        let column = elements.start % length;
        let wanted = elements.end - elements.start;
        let (rows, columns) = if column > 0 || wanted < length {
            (1, wanted.min(length - column))
        } else {
            ((wanted / length).min(height - row), length)
        };
        let matrix = |span: Span<'a>, first: u64, steps| -> Result<Matrix<'a>> {
            Ok(Matrix { span: span.span(first * width..span.len())?, steps })
        };
        let [left, right] = match self.adapted.form {
            LoraForm::Transposed => {
                [matrix(lora_a, row, [1, inputs])?, matrix(lora_b, column * rank, [1, rank])?]
            }
            LoraForm::Plain | LoraForm::Stacked => [
                matrix(lora_b, row * rank + expert, [rank, experts])?,
                matrix(lora_a, expert * depth * inputs + column, [inputs, 1])?,
            ],
        };
        Ok(Product { left, right, rows, columns, depth, scale })
    }
}
