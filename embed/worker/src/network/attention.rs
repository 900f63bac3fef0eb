//! Causal attention over packed rows, a block of queries at a time.

use candle_core::{D, Device, Tensor};

use super::layer::Heads;
use super::packing::QueryBlock;
use crate::error::Result;

pub(crate) struct Attention<'a> {
    blocks: &'a [QueryBlock],
    /// `[queries, 1, keys]` for the largest block. Every block's mask is a lower right corner of it.
    mask: Tensor,
}

/// Heads as `[KV heads, rows, ...]`, so that those which share keys take one product.
pub(crate) struct Grouped {
    /// `[KV heads, rows, group, head size]`, already divided by the root of the head size.
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
}

/// A block's share of [`Grouped`], with the weight that each query gives each key.
struct Weighed {
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    weights: Tensor,
}

impl Grouped {
    pub(crate) fn new([q, k, v]: &Heads) -> Result<Self> {
        Ok(Self {
            queries: (group(q, k.dim(1)?)? * scale(q)?)?,
            keys: k.transpose(0, 1)?.contiguous()?,
            values: v.transpose(0, 1)?.contiguous()?,
        })
    }
}

impl<'a> Attention<'a> {
    pub(crate) fn new(blocks: &'a [QueryBlock], device: &Device) -> Result<Self> {
        let queries = blocks.iter().map(|block| block.queries.len()).max().unwrap_or(0);
        let keys = blocks.iter().map(|it| it.keys[0].len() + it.keys[1].len()).max().unwrap_or(0);
        let mask = mask((0..queries).map(|query| keys - queries + query + 1), keys, device)?;
        Ok(Self { blocks, mask: mask.unsqueeze(1)? })
    }

    /// The output, as `[rows, heads, head size]`.
    pub(crate) fn forward(&self, grouped: &Grouped) -> Result<Tensor> {
        let outputs = self.blocks.iter().map(|block| {
            let Weighed { weights, values, .. } = self.weigh(grouped, block)?;
            Ok(weights.matmul(&values)?)
        });
        ungroup(&outputs.collect::<Result<Vec<_>>>()?, grouped)
    }

    pub(crate) fn backward(&self, grouped: &Grouped, dy: &Tensor) -> Result<Heads> {
        let dy = group(dy, grouped.keys.dim(0)?)?;
        let d_keys = grouped.keys.zeros_like()?;
        let d_values = grouped.values.zeros_like()?;
        let mut d_queries = Vec::new();
        for block in self.blocks {
            let Weighed { queries, keys, values, weights } = self.weigh(grouped, block)?;
            let dy = queries_of(&dy, block)?;
            add_to_keys(&d_values, block, &weights.t()?.matmul(&dy)?)?;
            let d_weights = dy.matmul(&values.t()?)?;
            let mean = (&d_weights * &weights)?.sum_keepdim(D::Minus1)?;
            let d_scores = (d_weights.broadcast_sub(&mean)? * weights)?;
            add_to_keys(&d_keys, block, &d_scores.t()?.matmul(&queries)?)?;
            d_queries.push(d_scores.matmul(&keys)?);
        }
        let by_row = |d: Tensor| d.transpose(0, 1)?.contiguous();
        Ok([(ungroup(&d_queries, grouped)? * scale(&dy)?)?, by_row(d_keys)?, by_row(d_values)?])
    }

    fn weigh(&self, grouped: &Grouped, block: &QueryBlock) -> Result<Weighed> {
        let queries = queries_of(&grouped.queries, block)?;
        let keys = keys_of(&grouped.keys, block)?;
        let values = keys_of(&grouped.values, block)?;
        let scores = queries.matmul(&keys.t()?)?;
        let rows = block.queries.len();
        let (heads, columns, _) = keys.dims3()?;
        let (all_rows, _, all_columns) = self.mask.dims3()?;
        let mask = self.mask.narrow(0, all_rows - rows, rows)?;
        let mask = mask.narrow(2, all_columns - columns, columns)?;
        let masked = scores.reshape((heads, rows, (), columns))?.broadcast_add(&mask)?;
        Ok(Weighed { queries, keys, values, weights: softmax(&masked)?.reshape(scores.shape())? })
    }
}

/// One query for each sequence, `[sequences, heads, head size]`, on keys and values of
/// `[sequences, KV heads, positions, head size]`. `mask` is `[sequences, positions]`.
pub(crate) fn decode(q: &Tensor, keys: &Tensor, values: &Tensor, mask: &Tensor) -> Result<Tensor> {
    let (sequences, heads, positions, size) = keys.dims4()?;
    let queries = (q * scale(q)?)?.reshape((sequences, heads, (), size))?;
    let scores = queries.matmul(&keys.t()?)?;
    let masked = scores.broadcast_add(&mask.reshape((sequences, 1, 1, positions))?)?;
    Ok(softmax(&masked)?.matmul(values)?.reshape(q.shape())?)
}

/// A row of `width` for each of `visible`, which hides all but that many keys.
pub(crate) fn mask(
    visible: impl Iterator<Item = usize>,
    width: usize,
    device: &Device,
) -> Result<Tensor> {
    let row = |seen| (0..width).map(move |key| if key < seen { 0.0 } else { f32::NEG_INFINITY });
    Ok(Tensor::from_iter(visible.flat_map(row), device)?.reshape(((), width))?)
}

fn softmax(scores: &Tensor) -> Result<Tensor> {
    let odds = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
    Ok(odds.broadcast_mul(&odds.sum_keepdim(D::Minus1)?.recip()?)?)
}

fn scale(heads: &Tensor) -> Result<f64> {
    Ok((heads.dim(D::Minus1)? as f64).sqrt().recip())
}

fn group(x: &Tensor, kv_heads: usize) -> Result<Tensor> {
    let (rows, _, size) = x.dims3()?;
    Ok(x.reshape((rows, kv_heads, (), size))?.transpose(0, 1)?.contiguous()?)
}

/// The inverse of [`group`], from a tensor for each block.
fn ungroup(blocks: &[Tensor], like: &Grouped) -> Result<Tensor> {
    let (_, rows, _, size) = like.queries.dims4()?;
    let grouped = Tensor::cat(blocks, 1)?.reshape(like.queries.shape())?;
    Ok(grouped.transpose(0, 1)?.reshape((rows, (), size))?)
}

fn queries_of(grouped: &Tensor, block: &QueryBlock) -> Result<Tensor> {
    Ok(grouped.narrow(1, block.queries.start, block.queries.len())?.flatten(1, 2)?)
}

fn keys_of(all: &Tensor, block: &QueryBlock) -> Result<Tensor> {
    let ranges = block.keys.iter().filter(|rows| !rows.is_empty());
    let parts = ranges.map(|rows| all.narrow(1, rows.start, rows.len())?.contiguous());
    Ok(Tensor::cat(&parts.collect::<Result<Vec<_>, _>>()?, 1)?)
}

/// The backward of [`keys_of`], in place.
fn add_to_keys(all: &Tensor, block: &QueryBlock, terms: &Tensor) -> Result<()> {
    let mut taken = 0;
    for rows in block.keys.iter().filter(|rows| !rows.is_empty()) {
        let sum = (all.narrow(1, rows.start, rows.len())? + terms.narrow(1, taken, rows.len())?)?;
        all.slice_set(&sum, 1, rows.start)?;
        taken += rows.len();
    }
    Ok(())
}
