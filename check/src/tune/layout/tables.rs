//! Writes a layout into a job file, with as few changes as it takes.

use shardlock_job::file::{JobFile, MegatronTable, RecomputeName};
use shardlock_job::{End, Job};
use shardlock_model::memory::megatron::{Config, LayerSplit, Recompute};

use super::Choice;
use super::queue::layout_of;

/// Makes `choice` in `file`, which is that of `job`.
///
/// The other models are divided as the first is. Where that keeps its division, they keep theirs if
/// they can.
pub fn set_layout(file: &mut JobFile, job: &Job, Choice { models, layout }: &Choice) {
    let mut first: Option<(MegatronTable, bool)> = None;
    for &id in models {
        let Some(model) = job.models.get(id.index()) else { continue };
        let Some((own, settings)) = layout_of(job, id, End::High) else { continue };
        let Some(table) = file.models.get_mut(&model.name) else { continue };
        let table = table.megatron.get_or_insert_default();
        let is_sparse = model.architecture.dimensions.experts > 0;
        match &first {
            None => {
                set_sizes(table, layout, is_sparse);
                if (&own.split, own.virtual_stages) != (&layout.split, layout.virtual_stages) {
                    set_split(table, &layout.split);
                }
                let division = |it: &Config| (it.tp, it.pp, it.cp, it.ep, it.etp, it.split.clone());
                first = Some((table.clone(), division(&own) == division(layout)));
            }
            Some((first, is_kept)) => {
                if !(*is_kept && own.divisions(&model.architecture).iter().all(|it| it.divides())) {
                    set_sizes(table, layout, is_sparse);
                    copy_split(table, first);
                }
            }
        }
        if settings.trained {
            set_savings(table, &own, layout);
        }
    }
}

fn set_sizes(table: &mut MegatronTable, layout: &Config, is_sparse: bool) {
    let set = |key: &mut Option<u32>, default: u32, size: u32| {
        if key.unwrap_or(default) != size {
            *key = Some(size);
        }
    };
    set(&mut table.tensor_parallel, 1, layout.tp);
    set(&mut table.pipeline_parallel, 1, layout.pp);
    set(&mut table.context_parallel, 1, layout.cp);
    set(&mut table.expert_parallel, 1, layout.ep);
    // Megatron makes the experts' groups for a dense model too, so their size must divide a stage.
    let stage_ranks = layout.ranks / layout.pp.max(1);
    if is_sparse || table.expert_tensor_parallel.is_some_and(|it| !stage_ranks.is_multiple_of(it)) {
        set(&mut table.expert_tensor_parallel, layout.tp, layout.etp);
    }
    if layout.tp > 1 && table.sequence_parallel == Some(false) {
        table.sequence_parallel = Some(true);
    }
}

fn set_split(table: &mut MegatronTable, split: &LayerSplit) {
    copy_split(table, &MegatronTable::default());
    if let LayerSplit::Ends { first, last } = *split {
        (table.first_stage_layers, table.last_stage_layers) = (first, last);
    }
}

fn copy_split(table: &mut MegatronTable, other: &MegatronTable) {
    table.virtual_stages = other.virtual_stages;
    table.layers_per_virtual_stage = other.layers_per_virtual_stage;
    table.first_stage_layers = other.first_stage_layers;
    table.last_stage_layers = other.last_stage_layers;
    table.layout.clone_from(&other.layout);
    table.embedding_as_layer = other.embedding_as_layer;
    table.loss_as_layer = other.loss_as_layer;
}

fn set_savings(table: &mut MegatronTable, own: &Config, layout: &Config) {
    let full = match layout.recompute {
        Recompute::Uniform(layers) => Some((RecomputeName::Uniform, layers)),
        Recompute::Block(layers) => Some((RecomputeName::Block, layers)),
        _ => None,
    };
    if let Some((method, layers)) = full.filter(|_| own.recompute != layout.recompute) {
        table.recompute = Some(method);
        table.recompute_modules = None;
        if table.recompute_layers.unwrap_or(1) != layers {
            table.recompute_layers = Some(layers);
        }
    }
    if layout.distributed_optimizer && !own.distributed_optimizer {
        table.distributed_optimizer = Some(true);
    }
    if layout.offloaded_thousandths > own.offloaded_thousandths {
        table.optimizer_offload = Some(f64::from(layout.offloaded_thousandths) / 1000.0);
        table.precision_aware_optimizer = Some(true);
    }
}
