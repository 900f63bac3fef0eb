//! The copies of its weights that a trainer holds to compute in FP8, or as if in INT4.
//!
//! Transformer Engine makes them, and it has not been measured. So they count only at the high end.

use shardlock_core::{Bytes, ModelId};

use crate::Refusal;
use crate::backends::megatron::{LayerShare, Layout};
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
    let table = job.table_mut(id).megatron.get_or_insert_default();
    let LayerShare { experts, others, layers } = LayerShare::of(&model.architecture, table);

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
