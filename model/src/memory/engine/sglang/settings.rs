//! The server arguments that only SGLang has.

use shardlock_core::Bytes;

/// How SGLang is started, beyond what every engine is told. The defaults are its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SglangSettings {
    /// Groups of ranks that each have all attention heads, and a KV pool of their own (`dp_size`
    /// with `enable_dp_attention`).
    pub attention_groups: u32,
    /// Each of those groups has the whole head too (`enable_dp_lm_head`).
    pub head_in_each_group: bool,
    /// Each rank has the whole of every dense MLP (`moe_dense_tp_size = 1`).
    pub whole_dense_mlps: bool,
    /// Groups of ranks that divide the routed experts (`ep_size`).
    pub expert_groups: u32,
    /// With DeepEP, the tokens of one rank that its low-latency buffers hold. Normal mode has 0.
    pub deepep_tokens: Option<u64>,
    /// The most requests that run at once (`max_running_requests`).
    pub requests: Option<u64>,
    /// The most tokens in its KV pool (`max_total_tokens`).
    pub pool_tokens: Option<u64>,
    /// The width of its table of requests (`context_length`), if that is not the model's positions.
    pub context_length: Option<u64>,
    /// It prefills a long prompt in chunks.
    pub chunked_prefill: bool,
    /// The largest batch that gets a CUDA graph (`cuda_graph_max_bs`).
    pub graph_batch: Option<u64>,
    /// How many batch sizes get one, if they are listed (`cuda_graph_bs`).
    pub graph_count: Option<u64>,
    /// Whether it captures prefills too, if that is not left to its version.
    pub prefill_graphs: Option<bool>,
    /// The tensors of its graphs sleep and wake with its KV pool.
    pub releases_graphs: bool,
    /// What the emptiest of its GPUs holds when it starts, if it insists that they are balanced.
    pub emptiest_gpu: Option<Bytes>,
}

impl Default for SglangSettings {
    fn default() -> Self {
        Self {
            attention_groups: 1,
            head_in_each_group: false,
            whole_dense_mlps: false,
            expert_groups: 1,
            deepep_tokens: None,
            requests: None,
            pool_tokens: None,
            context_length: None,
            chunked_prefill: true,
            graph_batch: None,
            graph_count: None,
            prefill_graphs: None,
            releases_graphs: false,
            emptiest_gpu: None,
        }
    }
}
