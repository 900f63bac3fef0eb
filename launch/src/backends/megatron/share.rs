//! How much of a model's layers one rank has.

use shardlock_job::file::MegatronTable;
use shardlock_model::{Architecture, Tensor, UnitKind};

/// The most that any rank has of the layers' matrices.
#[derive(Clone, Copy)]
pub(crate) struct LayerShare {
    /// Its elements of one layer's routed experts.
    pub experts: u64,
    /// Its elements of that layer's other matrices.
    pub others: u64,
    /// The layers of the fullest stage.
    pub layers: u64,
}

impl LayerShare {
    pub(crate) fn of(model: &Architecture, table: &MegatronTable) -> Self {
        let size = |size: Option<u32>| u64::from(size.unwrap_or(1).max(1));
        let width_ranks = size(table.expert_tensor_parallel.or(table.tensor_parallel));
        Self {
            // Experts are stacked, and so have three dimensions.
            experts: largest_layer(model, 3).div_ceil(size(table.expert_parallel) * width_ranks),
            others: largest_layer(model, 2).div_ceil(size(table.tensor_parallel)),
            layers: fullest_stage(model.dimensions.layers, table),
        }
    }

    /// Its elements of one layer.
    pub(crate) fn layer(self) -> u64 {
        self.experts.saturating_add(self.others)
    }
}

/// The most elements that a layer has in tensors with that many `dimensions`.
fn largest_layer(model: &Architecture, dimensions: usize) -> u64 {
    let layers = model.units.iter().filter(|unit| unit.kind == UnitKind::Layer);
    let sizes = layers.map(|layer| {
        let tensors = layer.tensors.iter().filter(|tensor| tensor.shape.len() == dimensions);
        tensors.map(Tensor::elements).fold(0, u64::saturating_add)
    });
    sizes.max().unwrap_or(0)
}

/// No stage has more than this many of the `layers`.
fn fullest_stage(layers: u64, table: &MegatronTable) -> u64 {
    if table.layout.is_some() {
        return layers;
    }
    let ends = [table.first_stage_layers, table.last_stage_layers].into_iter().flatten();
    let ends: Vec<u64> = ends.map(u64::from).collect();
    let stages = u64::from(table.pipeline_parallel.unwrap_or(1));
    let between = stages.saturating_sub(ends.len() as u64).max(1);
    let each = layers.saturating_sub(ends.iter().sum()).div_ceil(between);
    ends.into_iter().fold(each, u64::max)
}
