//! From the keys of an SGLang engine to its settings.

use shardlock_model::Architecture;
use shardlock_model::memory::EngineSettings;

use super::count::positive;
use super::declared::Declared;
use super::savings::require_torch;
use crate::error::JobError;

/// Before this version its graphs cannot be released.
const RELEASES_GRAPHS: [u32; 3] = [0, 5, 4];

/// Applies those keys to `settings`, which has the keys of every engine.
pub(super) fn apply(
    declared: &Declared<'_>,
    architecture: &Architecture,
    settings: &mut EngineSettings,
) -> Result<(), JobError> {
    require_torch(declared, "engine")?;
    let table = declared.table;
    let given = table.sglang.clone().unwrap_or_default();
    let key = declared.key.name("sglang");
    let count = |value: Option<u64>, name: &str| match value {
        Some(0) => Err(key.name(name).error(format!("`{name}` must be at least 1"))),
        value => Ok(value),
    };
    let all_ranks = settings.tensor_parallel;
    let has_whole_experts = settings.expert_parallel || given.deepep_tokens.is_some();
    settings.cuda_graphs = table.cuda_graphs != Some(false);
    let own = &mut settings.sglang;
    own.attention_groups =
        positive(given.attention_groups, &key.name("attention_groups"))?.unwrap_or(1);
    own.head_in_each_group = given.head_in_each_group == Some(true);
    own.whole_dense_mlps =
        given.whole_dense_mlps == Some(true) && architecture.dimensions.experts > 0;
    own.expert_groups = positive(given.expert_groups, &key.name("expert_groups"))?
        .unwrap_or(if has_whole_experts { all_ranks } else { 1 });
    own.deepep_tokens = given.deepep_tokens.filter(|_| architecture.dimensions.experts > 0);
    own.requests = table.batched_sequences;
    own.pool_tokens = count(given.pool_tokens, "pool_tokens")?;
    own.context_length = count(given.context_length, "context_length")?;
    own.chunked_prefill = given.chunked_prefill != Some(false);
    own.graph_batch = count(given.graph_batch, "graph_batch")?;
    own.graph_count = count(given.graph_count, "graph_count")?;
    own.prefill_graphs = given.prefill_graphs;
    own.releases_graphs = given.releases_graphs == Some(true);
    refuse_conflicts(declared, architecture, settings)
}

/// A key that could do nothing beside the others is a mistake.
fn refuse_conflicts(
    declared: &Declared<'_>,
    architecture: &Architecture,
    settings: &EngineSettings,
) -> Result<(), JobError> {
    let table = declared.table;
    let own = settings.sglang;
    for (name, is_given) in [
        ("fraction_of_free", table.fraction_of_free.is_some()),
        ("may_ignore_charge", table.may_ignore_charge.is_some()),
        ("expert_ranks", table.expert_ranks.is_some()),
    ] {
        if is_given {
            let message = format!("`{name}` is only for vLLM");
            return Err(declared.key.name(name).error(message).help("remove it"));
        }
    }
    // Its other dense models divide their heads among all ranks, whatever it is told.
    let has_groups =
        architecture.dimensions.experts > 0 || architecture.model_type.starts_with("qwen3");
    let conflicts = [
        (
            own.attention_groups > 1 && !has_groups,
            "attention_groups",
            "data-parallel attention is modelled only for Qwen3 and for models with routed experts",
            "lower `tensor_parallel` instead",
        ),
        (
            own.head_in_each_group && own.attention_groups == 1,
            "head_in_each_group",
            "there is only one group",
            "add `attention_groups`",
        ),
        (
            own.deepep_tokens.is_some() && own.expert_groups != settings.tensor_parallel,
            "expert_groups",
            "under DeepEP every rank has whole experts",
            "make it equal to `tensor_parallel`",
        ),
        (
            own.releases_graphs && settings.version.is_some_and(|it| it < RELEASES_GRAPHS),
            "releases_graphs",
            "SGLang before 0.5.4 cannot release its graphs",
            "raise `engine_version`",
        ),
    ];
    match conflicts.into_iter().find(|conflict| conflict.0) {
        Some((_, name, message, fix)) => {
            let key = declared.key.name("sglang").name(name);
            Err(key.error(message).help(format!("{fix}, or remove it")))
        }
        None => Ok(()),
    }
}
