//! A parameter that candle owns, or one that is read where it lies.

use candle_core::{Device, Tensor};

use crate::error::{Result, invalid};

/// Decoding reads every weight for each token, so a copy for candle would double its time.
#[derive(Clone)]
pub(crate) enum Matrix<'a> {
    Owned(Tensor),
    /// Rows in host memory.
    InPlace {
        values: &'a [f32],
        columns: usize,
    },
}

impl Matrix<'_> {
    pub(crate) fn tensor(&self) -> Result<&Tensor> {
        match self {
            Self::Owned(tensor) => Ok(tensor),
            Self::InPlace { .. } => invalid("an engine's weights serve no backward pass"),
        }
    }

    pub(crate) fn rows(&self, indices: &[u32]) -> Result<Tensor> {
        match *self {
            Self::Owned(ref tensor) => {
                Ok(tensor.index_select(&Tensor::new(indices, tensor.device())?, 0)?)
            }
            Self::InPlace { values, columns } => {
                let row = |&index: &u32| values.chunks_exact(columns).nth(index as usize);
                let rows = Vec::from_iter(indices.iter().filter_map(row)).concat();
                Ok(Tensor::from_vec(rows, (indices.len(), columns), &Device::Cpu)?)
            }
        }
    }

    /// `x` times the transpose of this.
    pub(crate) fn apply(&self, x: &Tensor) -> Result<Tensor> {
        match *self {
            Self::Owned(ref tensor) => Ok(x.matmul(&tensor.t()?)?),
            Self::InPlace { values, columns } => apply_in_place(values, columns, x),
        }
    }
}

/// Computes the transpose of the result, for which `gemm` streams the weights without packing them.
#[expect(unsafe_code, reason = "candle multiplies only what it owns, and `gemm` takes pointers")]
fn apply_in_place(weights: &[f32], inputs: usize, x: &Tensor) -> Result<Tensor> {
    let rows = x.dim(0)?;
    let outputs = weights.len() / inputs;
    let x: Vec<f32> = x.t()?.reshape(inputs * rows)?.to_vec1()?;
    let mut y = vec![0_f32; outputs * rows];
    let threads = match candle_core::utils::get_num_threads() {
        1 => gemm::Parallelism::None,
        threads => gemm::Parallelism::Rayon(threads),
    };
    let y_at = y.as_mut_ptr();
    let x_at = x.as_ptr();
    let weights_at = weights.as_ptr();
    let tall = rows as isize;
    let wide = inputs as isize;
    // SAFETY: by columns, `y` is rows x outputs, `x` rows x inputs and `weights` inputs x outputs.
    // Each slice is at least that long, and only `y` is written.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            rows, outputs, inputs,
            y_at, tall, 1, false,
            x_at, tall, 1,
            weights_at, wide, 1,
            0.0, 1.0, false, false, false, threads,
        );
    };
    Ok(Tensor::from_vec(y, (outputs, rows), &Device::Cpu)?.t()?.contiguous()?)
}
