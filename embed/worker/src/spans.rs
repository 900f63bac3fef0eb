//! candle's tensors as the spans that the executor reads and writes, on either device.
//!
//! A tensor's span goes only to a copy of [`Compute`], or to a pass that it has ordered.

use candle_core::{DType, Device, Layout, Shape, Storage, Tensor};
use shardlock_gpu::device::{Piece, Span};
use shardlock_model::Dtype;

use crate::compute::Compute;
use crate::error::{Result, invalid};

/// New tensors of `shapes`, whose own storage `fill` writes. It starts as zeros.
pub(crate) fn filled(
    device: &Device,
    shapes: Vec<Shape>,
    fill: impl FnOnce(&[Span<'_>]) -> Result<()>,
) -> Result<Vec<Tensor>> {
    if !device.is_cpu() {
        let zeros = shapes.into_iter().map(|shape| Tensor::zeros(shape, DType::F32, device));
        let tensors = zeros.collect::<Result<Vec<_>, _>>()?;
        return lend(&tensors, fill).map(|()| tensors);
    }
    let mut values: Vec<_> = shapes.iter().map(|shape| vec![0_f32; shape.elem_count()]).collect();
    fill(&Vec::from_iter(values.iter_mut().map(|values| Span::of_mut(values))))?;
    let tensors = values.into_iter().zip(shapes);
    tensors.map(|(values, shape)| Ok(Tensor::from_vec(values, shape, device)?)).collect()
}

/// One new tensor, which `fill` writes.
pub(crate) fn filled_one(
    device: &Device,
    shape: impl Into<Shape>,
    fill: impl FnOnce(Span<'_>) -> Result<()>,
) -> Result<Tensor> {
    Ok(filled(device, vec![shape.into()], |spans| fill(spans[0]))?.remove(0))
}

/// Shows `tensors` to `with`.
pub(crate) fn lend<R>(
    tensors: &[Tensor],
    with: impl FnOnce(&[Span<'_>]) -> Result<R>,
) -> Result<R> {
    let tensors = tensors.iter().map(Tensor::contiguous).collect::<Result<Vec<_>, _>>()?;
    let locked: Vec<_> = tensors.iter().map(Tensor::storage_and_layout).collect();
    let spans = locked.iter().map(|(storage, layout)| span_of(storage, layout));
    with(&spans.collect::<Result<Vec<_>>>()?)
}

/// Shows one tensor to `with`.
pub(crate) fn lend_one<R>(tensor: &Tensor, with: impl FnOnce(Span<'_>) -> Result<R>) -> Result<R> {
    lend(std::slice::from_ref(tensor), |spans| with(spans[0]))
}

fn span_of<'a>(storage: &'a Storage, layout: &Layout) -> Result<Span<'a>> {
    let whole = match storage {
        Storage::Cpu(storage) => Span::of(storage.as_slice::<f32>()?),
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => crate::cuda::span_of(storage)?,
        _ => return invalid("this tensor is on a device that the executor does not have"),
    };
    elements(whole, layout.start_offset(), layout.shape().elem_count())
}

/// `count` floats of `span`, from the one at `start`.
pub(crate) fn elements(span: Span<'_>, start: usize, count: usize) -> Result<Span<'_>> {
    Ok(span.span(start as u64 * 4..(start + count) as u64 * 4)?)
}

/// Rows of floats: where the first starts, and how far each is from the next.
#[derive(Clone, Copy)]
pub(crate) struct Pitched {
    pub start: usize,
    pub pitch: usize,
}

/// `count` rows of `len` floats.
pub(crate) struct Rows {
    pub count: usize,
    pub len: usize,
    pub from: Pitched,
    pub to: Pitched,
}

/// Copies all of `rows` in one call.
pub(crate) fn copy_rows(
    compute: &Compute,
    from: Span<'_>,
    to: Span<'_>,
    rows: impl Iterator<Item = Rows>,
) -> Result<()> {
    let pieces = rows.map(|rows| {
        let from = from.span(rows.from.start as u64 * 4..from.len())?.floats(Dtype::F32);
        let to = to.span(rows.to.start as u64 * 4..to.len())?.floats(Dtype::F32);
        let [count, len, from_pitch, to_pitch] =
            [rows.count, rows.len, rows.from.pitch, rows.to.pitch].map(|it| it as u64);
        let shape = shardlock_gpu::device::Rows { count, len, from_pitch, to_pitch };
        Ok(Piece::strided(from, to, shape))
    });
    compute.copy_pieces(&pieces.collect::<Result<Vec<_>>>()?)
}

/// The shape of a parameter.
pub(crate) fn shape_of(tensor: &shardlock_model::Tensor) -> Shape {
    Vec::from_iter(tensor.shape.iter().map(|&size| size as usize)).into()
}
