//! What merging an adapter should give, worked out on whole tensors and without the executor.

use shardlock_core::{ModelId, Part, PartId};
use shardlock_model::{Dtype, LoraForm};

use super::executors::{Executors, recast};
use crate::error::Result;
use crate::executor::Setup;
use crate::source::Aligned;

/// Tensor `index` of the weights of `model`, plus `sign` times what its adapter adds to that.
pub(super) fn merged(
    setup: &Setup,
    ranks: &Executors,
    model: ModelId,
    index: usize,
    sign: f32,
) -> Result<Aligned> {
    let weights = model.part(Part::Weights);
    let adapter = model.part(setup.spec.models[model.index()].trained_part());
    let dtype = ranks.layout(weights)?.dtype();
    let tensors = ranks.layout(weights)?.tensors();
    let tensor = &tensors[index];
    // Without a scale, the executor refuses the transition.
    let scale = setup.models[model.index()].lora_scale;
    let (Some(form), Some(scale)) = (tensor.lora_form(), scale) else {
        return ranks.assemble(weights, index);
    };
    let floats = |part: PartId, index: usize| -> Result<Vec<f32>> {
        Ok(bytemuck::cast_slice(&recast(&ranks.assemble(part, index)?, dtype, Dtype::F32)?)
            .to_vec())
    };
    let earlier = tensors[..index].iter().filter(|it| it.lora_form().is_some()).count();
    let lora_a = floats(adapter, 2 * earlier)?;
    let lora_b = floats(adapter, 2 * earlier + 1)?;
    let mut values = floats(weights, index)?;

    let a_tensor = &ranks.layout(adapter)?.tensors()[2 * earlier];
    let rank = a_tensor.rows() as usize;
    let inputs = a_tensor.columns() as usize;
    let outputs = lora_b.len() / rank;
    let experts = if form == LoraForm::Stacked { tensor.rows() as usize } else { 1 };
    for (expert, a_rows) in lora_a.chunks(rank / experts * inputs).enumerate() {
        for (output, b_row) in lora_b.chunks(rank).enumerate() {
            let mut sums = vec![0.0; inputs];
            for (a_row, b) in a_rows.chunks(inputs).zip(b_row[expert..].iter().step_by(experts)) {
                for (sum, a) in sums.iter_mut().zip(a_row) {
                    *sum += b * a;
                }
            }
            for (input, sum) in sums.into_iter().enumerate() {
                let at = match form {
                    LoraForm::Transposed => input * outputs + output,
                    LoraForm::Plain | LoraForm::Stacked => {
                        (expert * outputs + output) * inputs + input
                    }
                };
                values[at] += sign * scale * sum;
            }
        }
    }
    recast(bytemuck::cast_slice(&values), Dtype::F32, dtype)
}
