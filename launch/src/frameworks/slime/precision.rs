//! The copies of its weights that a trainer holds to compute in FP8, or as if in INT4.
//!
//! Transformer Engine makes them, and it has not been measured. So they count only at the high end.

use shardlock_core::{Bytes, ModelId};
use shardlock_model::{Tensor, UnitKind};

use crate::Refusal;
use crate::backends::megatron::Layout;
use crate::recipe::builder::JobBuilder;
use crate::recipe::models::FoundModel;

pub(super) const FP8: &str = "fp8_format";
const INT4: &str = "OPEN_TRAINING_INT4_FAKE_QAT_FLAG";

/// Two FP8 copies of a weight, by rows and by columns, are as large as one in bf16.
const BYTES_EACH: u64 = 2;

/// The most that the copies take on one rank of the trained model `id`.
pub(super) fn copies(
    job: &mut JobBuilder<'_>,
    id: ModelId,
    model: &FoundModel,
    layout: &Layout,
) -> Result<Bytes, Refusal> {
    let keys = job.keys;
    let (is_fp8, is_int4) = (keys.is_set(FP8), keys.variable(INT4) == Some("1"));
    if !is_fp8 && !is_int4 {
        return Ok(Bytes::ZERO);
    }
    let width_ranks = keys.positive("expert_tensor_parallel_size")?.unwrap_or(layout.tp);
    let expert_ranks = u64::from(layout.ep) * u64::from(width_ranks);
    // Experts are stacked, and so have three dimensions.
    let experts = largest_layer(model, 3).div_ceil(expert_ranks.max(1));
    let others = largest_layer(model, 2).div_ceil(layout.tp.max(1).into());
    let layers = fullest_stage(job, id, model, layout);

    let mut elements = 0;
    if is_fp8 {
        elements = experts.saturating_add(others).saturating_mul(layers);
        job.assume("at the high end, training in FP8 keeps two FP8 copies of each layer's weights");
    }
    if is_int4 {
        // A layer's rounded copy lasts until its backward, once for each micro-batch in flight.
        let lasting = if keys.word("recompute_granularity")? == "full"
            && keys.word("recompute_method")? == "uniform"
        {
            keys.positive("recompute_num_layers")?.map_or(1, u64::from)
        } else {
            layers.saturating_mul(layout.pp.into())
        };
        elements = elements.saturating_add(experts.saturating_mul(lasting));
        job.assume(format!("at the high end, {INT4} keeps a rounded copy of the experts in use"));
    }
    Ok(Bytes(elements.saturating_mul(BYTES_EACH)))
}

/// The most elements that a layer has in tensors with that many `dimensions`.
fn largest_layer(model: &FoundModel, dimensions: usize) -> u64 {
    let layers = model.architecture.units.iter().filter(|unit| unit.kind == UnitKind::Layer);
    let sizes = layers.map(|layer| {
        let tensors = layer.tensors.iter().filter(|tensor| tensor.shape.len() == dimensions);
        tensors.map(Tensor::elements).fold(0, u64::saturating_add)
    });
    sizes.max().unwrap_or(0)
}

/// No stage has more layers than this.
fn fullest_stage(
    job: &mut JobBuilder<'_>,
    id: ModelId,
    model: &FoundModel,
    layout: &Layout,
) -> u64 {
    let layers = model.architecture.dimensions.layers;
    let table = job.table_mut(id).megatron.get_or_insert_default();
    if table.layout.is_some() {
        return layers;
    }
    let ends = [table.first_stage_layers, table.last_stage_layers].into_iter().flatten();
    let ends: Vec<u64> = ends.map(u64::from).collect();
    let between = u64::from(layout.pp).saturating_sub(ends.len() as u64).max(1);
    let each = layers.saturating_sub(ends.iter().sum()).div_ceil(between);
    ends.into_iter().fold(each, u64::max)
}
