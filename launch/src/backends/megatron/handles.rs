//! The keys through which a plan changes a model's layout.

use std::collections::BTreeMap;

use shardlock_core::ModelId;
use shardlock_job::file::{MegatronTable, RecomputeName};

use super::spelling::{Reader, Spelling};
use crate::recipe::builder::JobBuilder;
use crate::recipe::tunables::Override;

/// Flags that stand for selective recomputation, and win over `recompute_granularity`.
const SHORTHANDS: [&str; 2] = ["recompute_activations", "moe_layer_recompute"];

/// One model's keys, for each setting that the launch can change.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Handles {
    pub model: ModelId,
    /// Each with the value that it has, which is empty if it has none.
    keys: BTreeMap<&'static str, Vec<Override>>,
}

impl Handles {
    /// The overrides that turn the table `from` into `to`, unless the launch lacks a key for one.
    pub(crate) fn overrides(
        &self,
        from: &MegatronTable,
        to: &MegatronTable,
    ) -> Option<Vec<Override>> {
        let mut overrides = Vec::new();
        for ((name, old), (_, new)) in settings(from).into_iter().zip(settings(to)) {
            let keys = self.keys.get(name).map_or(&[][..], Vec::as_slice);
            if old == new {
                continue;
            }
            // Some frameworks turn sequence parallelism on by themselves.
            if keys.is_empty() && name != "sequence_parallel" {
                return None;
            }
            overrides.extend(keys.iter().map(|key| Override { value: new.clone(), ..key.clone() }));
        }
        if from.recompute != to.recompute {
            let keys = SHORTHANDS.iter().filter_map(|name| self.keys.get(name)).flatten();
            let on = keys.filter(|key| key.value.eq_ignore_ascii_case("true"));
            overrides.extend(on.map(|key| Override { value: "false".into(), ..key.clone() }));
        }
        Some(overrides)
    }
}

/// What a plan may change in `table`, as Megatron's settings.
fn settings(table: &MegatronTable) -> Vec<(&'static str, String)> {
    let size = |size: Option<u32>| size.unwrap_or(1).to_string();
    let or_null = |text: Option<String>| text.unwrap_or_else(|| "null".into());
    let count = |count: Option<u32>| or_null(count.map(|count| count.to_string()));
    let flag = |flag: Option<bool>, default: bool| flag.unwrap_or(default).to_string();
    let (granularity, method, layers) = match table.recompute {
        Some(RecomputeName::Uniform) => ("full", "uniform", size(table.recompute_layers)),
        Some(RecomputeName::Block) => ("full", "block", size(table.recompute_layers)),
        _ => ("null", "null", "null".into()),
    };
    let offload = table.optimizer_offload;
    vec![
        ("tensor_model_parallel_size", size(table.tensor_parallel)),
        ("pipeline_model_parallel_size", size(table.pipeline_parallel)),
        ("context_parallel_size", size(table.context_parallel)),
        ("expert_model_parallel_size", size(table.expert_parallel)),
        ("expert_tensor_parallel_size", count(table.expert_tensor_parallel)),
        ("sequence_parallel", flag(table.sequence_parallel, true)),
        ("virtual_pipeline_model_parallel_size", count(table.virtual_stages)),
        ("num_layers_per_virtual_pipeline_stage", count(table.layers_per_virtual_stage)),
        ("num_layers_in_first_pipeline_stage", count(table.first_stage_layers)),
        ("num_layers_in_last_pipeline_stage", count(table.last_stage_layers)),
        ("pipeline_model_parallel_layout", or_null(table.layout.clone())),
        ("account_for_embedding_in_pipeline_split", flag(table.embedding_as_layer, false)),
        ("account_for_loss_in_pipeline_split", flag(table.loss_as_layer, false)),
        ("recompute_granularity", granularity.into()),
        ("recompute_method", method.into()),
        ("recompute_num_layers", layers),
        ("use_distributed_optimizer", flag(table.distributed_optimizer, true)),
        ("use_precision_aware_optimizer", flag(table.precision_aware_optimizer, false)),
        ("optimizer_cpu_offload", offload.is_some().to_string()),
        ("optimizer_offload_fraction", or_null(offload.map(|fraction| format!("{fraction:?}")))),
    ]
}

/// Lets a plan search for one layout for all of `models`, which have been described. The first is
/// trained.
pub(crate) fn offer(job: &mut JobBuilder<'_>, models: &[(ModelId, &Spelling)]) {
    let keys = job.keys;
    let names = settings(&MegatronTable::default()).into_iter().map(|(name, _)| name);
    let names: Vec<&str> = names.chain(SHORTHANDS).collect();
    let handles = models.iter().map(|&(model, spelling)| {
        let reader = Reader { keys, spelling };
        let valued = |key: Override| Override { value: keys.setting(&key.key).value, ..key };
        let of = |&name| (name, reader.handles(name).into_iter().map(valued).collect());
        Handles { model, keys: names.iter().map(of).collect() }
    });
    job.offer_layout(handles.collect());
}
