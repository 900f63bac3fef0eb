//! The keys through which a plan changes a model's layout.

use std::collections::BTreeMap;

use shardlock_core::ModelId;

use super::spelling::{Reader, Spelling};
use crate::recipe::builder::JobBuilder;
use crate::recipe::tunables::Override;

/// The settings that a plan may change.
const CHANGED: &[&str] = &[
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "sequence_parallel",
    "virtual_pipeline_model_parallel_size",
    "num_layers_per_virtual_pipeline_stage",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "pipeline_model_parallel_layout",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
    "recompute_granularity",
    "recompute_method",
    "recompute_num_layers",
    "use_distributed_optimizer",
    "use_precision_aware_optimizer",
    "optimizer_cpu_offload",
    "optimizer_offload_fraction",
];

/// One model's keys, for each setting that the launch can change.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Handles {
    pub model: ModelId,
    keys: BTreeMap<&'static str, Vec<Override>>,
}

/// Lets a plan search for one layout for all of `models`, which have been described. The first is
/// trained.
pub(crate) fn offer(job: &mut JobBuilder<'_>, models: &[(ModelId, &Spelling)]) {
    let keys = job.keys;
    let handles = models.iter().map(|&(model, spelling)| {
        let reader = Reader { keys, spelling };
        Handles { model, keys: CHANGED.iter().map(|&name| (name, reader.handles(name))).collect() }
    });
    job.offer_layout(handles.collect());
}
