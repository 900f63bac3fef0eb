//! The keys of `[models.NAME.sglang]`. `docs/job-files.md` is the reference.

use serde::{Deserialize, Serialize};

/// The server arguments that only SGLang has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct SglangTable {
    /// Groups of ranks that each have all attention heads, and a KV pool of their own: 1.
    pub attention_groups: Option<u32>,
    /// Each of those groups has the whole head too.
    pub head_in_each_group: Option<bool>,
    /// Each rank has the whole of every dense MLP.
    pub whole_dense_mlps: Option<bool>,
    /// Groups of ranks that divide the routed experts: 1, or with `expert_parallel` every rank.
    pub expert_groups: Option<u32>,
    /// DeepEP carries tokens to experts, with low-latency buffers for this many of a rank's.
    pub deepep_tokens: Option<u64>,
    /// The most tokens in the KV pool.
    pub pool_tokens: Option<u64>,
    /// The width of the table of requests: the model's positions.
    pub context_length: Option<u64>,
    /// A long prompt is prefilled in chunks: true.
    pub chunked_prefill: Option<bool>,
    /// The largest batch that gets a CUDA graph.
    pub graph_batch: Option<u64>,
    /// How many batch sizes get one.
    pub graph_count: Option<u64>,
    /// Prefills get graphs too.
    pub prefill_graphs: Option<bool>,
    /// The tensors of the graphs sleep and wake with the KV pool.
    pub releases_graphs: Option<bool>,
    /// It refuses to start on GPUs whose free memory differs by more than a tenth: true.
    pub checks_balance: Option<bool>,
}
