//! The keys of a job file, as people write them. `docs/job-files.md` is the reference.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use shardlock_model::Dtype;

use super::keywords::{
    AllocatorName, EngineName, EntropyName, GatherName, LogprobName, OptimizerName,
    QuantizationName, StrategyName,
};
use super::{Entry, Format, MegatronTable, Memory, Range, Rate, SglangTable};

/// A job file, before any model is looked up. An absent key is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct JobFile {
    /// `format`
    #[serde(default)]
    pub format: Format,
    /// `[cluster]`
    pub cluster: ClusterTable,
    /// `[pools.NAME]`: GPUs set apart from the rest.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub pools: IndexMap<String, PoolTable>,
    /// `[batch]`
    #[serde(default)]
    pub batch: BatchTable,
    /// `[models.NAME]`
    pub models: IndexMap<String, ModelTable>,
    /// `[phases.NAME]`
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub phases: IndexMap<String, PhaseTable>,
    /// `[seconds]`: how long each piece of work takes, by its transition.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub seconds: IndexMap<String, f64>,
    /// `[schedule]`
    #[serde(default)]
    pub schedule: ScheduleTable,
}

/// The machines.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ClusterTable {
    /// GPUs in all pools together.
    pub gpus: u32,
    /// GPUs in a node. The default is 8, or all of them if there are fewer.
    pub gpus_per_node: Option<u32>,
    /// The memory of one GPU.
    pub gpu_memory: Memory,
    /// The memory of one node. Left out, the need is reported and not judged.
    pub host_memory: Option<Memory>,
    /// Who allocates the trainer's memory.
    pub allocator: Option<AllocatorName>,
    /// What the training process holds on a GPU before any tensor.
    pub floor: Option<Range<Memory>>,
    /// What every allocation on a GPU is rounded up to.
    pub granule: Option<Memory>,
    /// The unit in which a part may leave a GPU in part. Left out, parts only move whole.
    pub offload_chunk: Option<Memory>,
    /// The host link of one GPU, towards the GPU.
    pub upload_rate: Option<Rate>,
    /// The same, towards the host.
    pub download_rate: Option<Rate>,
}

/// GPUs that are set apart. Models that name no pool share the rest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct PoolTable {
    /// How many of the cluster's GPUs it takes.
    pub gpus: u32,
    /// The memory of one GPU, if it differs from the cluster's.
    pub gpu_memory: Option<Memory>,
}

/// The size of the work.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct BatchTable {
    /// Tokens in a micro-batch, before sequence parallelism divides them.
    pub tokens: Option<Range<u64>>,
    /// The same for passes without gradients, if it differs.
    pub forward_tokens: Option<Range<u64>>,
    /// Micro-batches that one `backward` stands for.
    pub micro_batches: Option<u32>,
    /// Micro-batches that one `forward` stands for, if that differs.
    pub forward_micro_batches: Option<u32>,
    /// Sequences in a batch, over all ranks.
    pub sequences: Option<u32>,
    /// Sequences in one optimizer step, over all ranks.
    pub mini_batch_sequences: Option<u32>,
    /// Sequences in a micro-batch, on one rank.
    pub micro_batch_sequences: Option<u32>,
}

impl BatchTable {
    pub(crate) const DEFAULT_TOKENS: u64 = 4096;
}

/// A model or an engine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ModelTable {
    /// What it is for. The default is its name.
    pub role: Option<String>,
    /// A folder, a `config.json` or a hub id. An engine, reference or critic defaults to its actor's.
    pub source: Option<String>,
    /// The pool that it runs on.
    pub pool: Option<String>,
    /// The dtype of its stored weights: fp32 when trained, otherwise bf16.
    pub dtype: Option<Dtype>,
    /// How the matrices of its blocks are quantised. `dtype` is then that of the rest.
    pub quantization: Option<QuantizationName>,

    /// The dtype of gathered weights and activations: bf16.
    pub compute_dtype: Option<Dtype>,
    /// Ranks that share one copy: all in its pool.
    pub shards: Option<u32>,
    /// The library that shards it under PyTorch.
    pub strategy: Option<StrategyName>,
    /// The rank of the adapter, named `lora`, that is trained in place of the weights.
    pub lora_rank: Option<u32>,
    /// The modules that take an adapter, by the ends of their names: all linear ones.
    pub lora_targets: Option<Vec<String>>,
    /// The norm that gradients are clipped to.
    pub clip: Option<f64>,
    /// It stays on the host, and passes through the GPU a unit at a time.
    pub streamed: Option<bool>,
    /// Only its optimizer state does.
    pub streamed_optimizer: Option<bool>,
    /// A frozen model whose weights are replaced on purpose.
    pub refreshed: Option<bool>,
    /// Pinned copies of its parameters that stay on the host: 0, or 1 with `swaps_into`.
    pub backups: Option<u8>,
    /// The model in whose process and weight buffer this frozen one runs.
    pub swaps_into: Option<String>,
    /// Sharding from meta or a deep sleep loses its buffers, until `rebuild-buffers`.
    pub derived_buffers: Option<bool>,
    /// Ulysses ranks that share one micro-batch.
    pub sequence_parallel: Option<u32>,
    /// In place of `batch.tokens`.
    pub tokens: Option<Range<u64>>,
    /// In place of `batch.forward_tokens`.
    pub forward_tokens: Option<Range<u64>>,
    /// In place of `batch.micro_batches`.
    pub micro_batches: Option<u32>,
    /// In place of `batch.forward_micro_batches`.
    pub forward_micro_batches: Option<u32>,
    /// Layers are run again in backward: true.
    pub checkpointing: Option<bool>,
    /// Units are freed after forward and gathered again for backward: true.
    pub reshard_after_forward: Option<bool>,
    /// How log-probs are taken from the head.
    pub logprob: Option<LogprobName>,
    /// The fused cross-entropy may be missing, so the high end takes `log_softmax` by rows.
    pub may_lack_fused_loss: Option<bool>,
    /// The fraction of the tokens that are left when prompts are sliced off the logits: 1.
    pub scored_fraction: Option<f64>,
    /// The entropy in passes without gradients.
    pub forward_entropy: Option<EntropyName>,
    /// The entropy in the loss.
    pub backward_entropy: Option<EntropyName>,
    /// The entropy is compiled, which may fuse its temporaries away: the low end has none.
    pub compiled_entropy: Option<bool>,
    /// The logits are divided by the temperature into a copy, not in place.
    pub copies_logits: Option<bool>,
    /// They may be, so the high end has the copy.
    pub may_copy_logits: Option<bool>,
    /// The logits are divided by a temperature: true.
    pub scales_logits: Option<bool>,
    /// Gradients are reduced only after the last micro-batch, and are held whole until then.
    pub defers_reduce: Option<bool>,
    /// Gradients may be reduced only after the last micro-batch: the high end holds them whole.
    pub may_defer_reduce: Option<bool>,
    /// An untied head is gathered as a unit of its own, not with the embedding.
    pub separate_head: Option<bool>,
    /// AdamW updates in one fused kernel, with no scratch copy.
    pub fused_optimizer: Option<bool>,
    /// What updates its weights: AdamW.
    pub optimizer: Option<OptimizerName>,
    /// Its moments are in unified memory: the low end has them on the host.
    pub paged_optimizer: Option<bool>,
    /// `quantization` covers its vision and audio encoders: true.
    pub quantizes_towers: Option<bool>,
    /// Under DDP and FSDP1, the dtype of its adapter, if that is not `dtype`.
    pub adapter_dtype: Option<Dtype>,
    /// Its adapter drops out its inputs.
    pub lora_dropout: Option<bool>,
    /// Attention holds its whole score matrix.
    pub eager_attention: Option<bool>,
    /// The tokens in one row of a padded micro-batch: all of its tokens.
    pub sequence_length: Option<Range<u64>>,
    /// The most tokens of a micro-batch that reach the head: all.
    pub logit_tokens: Option<Range<u64>>,
    /// Its norms, rotations and gated MLPs are Liger's kernels.
    pub fused_layers: Option<bool>,
    /// A `backward` takes Liger's GRPO loss, whatever `logprob` is.
    pub liger_loss: Option<bool>,
    /// The tokens of a micro-batch that come from a vision or audio encoder: none to all.
    pub image_tokens: Option<Range<u64>>,
    /// The same for passes without gradients, if it differs.
    pub forward_image_tokens: Option<Range<u64>>,
    /// Those encoders are not trained.
    pub frozen_towers: Option<bool>,
    /// It may be wrapped as one unit: at the high end a `forward` gathers all of it.
    pub single_unit: Option<bool>,
    /// The model that it distils from: at the high end a `backward` holds that model's logits.
    pub teacher: Option<String>,
    /// What a `sync` gathers at once.
    pub sync_gathers: Option<GatherName>,
    /// The groups in which a sync by unit gathers the layers: one for each layer.
    pub sync_groups: Option<u32>,
    /// At the high end a `sync` copies this rank's shard, as FSDP1's state dict does.
    pub sync_copies_shard: Option<bool>,
    /// A `gather` holds a second whole copy.
    pub gather_copies_model: Option<bool>,
    /// Its shards stay where FSDP1 first put them, and pin the segments that they were cut from.
    pub pins_segments: Option<bool>,
    /// PyTorch's allocator has expandable segments while it works.
    pub expandable_segments: Option<bool>,
    /// Its FSDP1 root stays gathered after a `forward`.
    pub root_stays_gathered: Option<bool>,
    /// Its engine is outside the job, so its own `generate` holds what a sync gathers.
    pub external_engine: Option<bool>,
    /// The tokens in its KV cache, when it generates for itself.
    pub generate_tokens: Option<Range<u64>>,
    /// Those of them that are prompts, and pass through it in one forward: 0.
    pub prefill_tokens: Option<Range<u64>>,
    /// It gathers all of its weights to generate for itself.
    pub generate_gathers_model: Option<bool>,
    /// At the high end its fp32 master weights stay on the GPU while its engine generates.
    pub master_stays: Option<bool>,
    /// What else a `forward` holds.
    pub extra_forward: Option<Range<Memory>>,
    /// What else a `backward` holds.
    pub extra_backward: Option<Range<Memory>>,
    /// What else a `sync` holds.
    pub extra_sync: Option<Range<Memory>>,
    /// What else a `generate` holds.
    pub extra_generate: Option<Range<Memory>>,
    /// The bucket that a sync packs tensors into.
    pub sync_bucket: Option<Memory>,

    /// The library that serves it. With the role `reward` or `teacher`, this makes it a server.
    pub engine: Option<EngineName>,
    /// That library's version, as three numbers. It decides the graphs and the start-up check.
    pub engine_version: Option<[u32; 3]>,
    /// The actor that an engine generates for.
    pub serves: Option<String>,
    /// Ranks that share one copy of an engine: 1.
    pub tensor_parallel: Option<u32>,
    /// An engine's fraction for weights and KV. vLLM's is of the whole GPU: 0.5. SGLang's is of
    /// what is free when it starts: its own choice.
    pub memory_fraction: Option<f64>,
    /// Trained batches that an engine's weights may be behind: 0.
    pub max_lag: Option<u8>,
    /// The longest sequence, which an engine's KV pool must hold.
    pub max_length: Option<u64>,
    /// The most tokens in one forward of an engine. Their activations come out of its fraction.
    pub batched_tokens: Option<u64>,
    /// The most sequences in one forward of an engine.
    pub batched_sequences: Option<u64>,
    /// Earlier models whose weights, with the process's floor, come out of an engine's fraction,
    /// as they do in vLLM before 0.9.1.
    pub charged_for: Option<Vec<String>>,
    /// An engine has a process, and so a CUDA context, of its own.
    pub own_process: Option<bool>,
    /// An engine captures CUDA graphs.
    pub cuda_graphs: Option<bool>,
    /// An engine may count only its own memory, so at the low end `charged_for` cannot stop it.
    pub may_ignore_charge: Option<bool>,
    /// At the high end, an engine generates beside a segment that its actor's optimizer pins.
    pub optimizer_pins_segment: Option<bool>,
    /// An engine stays awake, so at the high end its process keeps its activations cached.
    pub never_sleeps: Option<bool>,
    /// An engine's fraction is for its KV pool alone, and is of what all else leaves free.
    pub fraction_of_free: Option<bool>,
    /// The most tokens that an engine's vision or audio tower makes in one forward: 0.
    pub encoded_tokens: Option<u64>,
    /// Each rank of an engine has whole experts.
    pub expert_parallel: Option<bool>,
    /// An engine has a slot for its actor's adapter, and is not only sent merged weights: true.
    pub adapter_slot: Option<bool>,
    /// An engine's KV cache is in FP8.
    pub fp8_kv: Option<bool>,
    /// The ranks that divide its routed experts: under FSDP2, or where vLLM's replicas share them.
    pub expert_ranks: Option<u32>,
    /// An engine drafts with its model's MTP layer, and verifies this many tokens at once.
    pub draft_tokens: Option<u32>,
    /// What else an engine holds outside its fraction, even asleep.
    pub floor: Option<Range<Memory>>,

    /// `[models.NAME.megatron]`
    pub megatron: Option<MegatronTable>,
    /// `[models.NAME.sglang]`
    pub sglang: Option<SglangTable>,
    /// `[models.NAME.zero]`
    pub zero: Option<ZeroTable>,
    /// `[models.NAME.adapters.NAME]`: further, frozen adapters on the same base.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub adapters: IndexMap<String, AdapterTable>,
}

/// DeepSpeed's `zero_optimization`, with its names and defaults. Sizes are in elements.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ZeroTable {
    /// The gradients that are reduced together.
    pub reduce_bucket_size: Option<u64>,
    /// That bucket is allocated whole.
    pub contiguous_gradients: Option<bool>,
    /// Stages 1 and 2 have two of them.
    pub overlap_comm: Option<bool>,
    /// What stage 3 updates at a time.
    pub sub_group_size: Option<u64>,
    /// What it gathers ahead.
    pub prefetch_bucket_size: Option<u64>,
    /// The most that it gathers ahead.
    pub max_live_parameters: Option<u64>,
    /// It keeps a tensor gathered whose next use comes within this many.
    pub max_reuse_distance: Option<u64>,
    /// It keeps tensors of up to this size gathered for good.
    pub param_persistence_threshold: Option<u64>,
    /// It keeps at most this many in that way.
    pub model_persistence_threshold: Option<u64>,
    /// The part of a streamed optimizer that is on the host.
    pub offload_ratio: Option<f64>,
}

/// A named adapter.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AdapterTable {
    /// Its LoRA rank.
    pub rank: u32,
    /// What a pass under it computes. The default is its name.
    pub role: Option<String>,
}

/// A phase of the job's own, for `run NAME`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PhaseTable {
    /// Parts that it reads on the GPU.
    pub reads: Vec<String>,
    /// Parts that it updates on the GPU.
    pub writes: Vec<String>,
    /// Parts whose host copy it reads.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub host_reads: Vec<String>,
    /// What it holds on a GPU while it runs.
    pub memory: Option<Memory>,
}

/// The order of transitions. With neither `init` nor `step`, the scheduler writes both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ScheduleTable {
    /// Runs once, as step 0.
    pub init: Option<Vec<Entry>>,
    /// Runs in every step from 1 on.
    pub step: Option<Vec<Entry>>,
    /// The work of a step, with no moves, for the scheduler to plan around.
    pub work: Option<Vec<Entry>>,
    /// Rules whose breach the framework ignores. Only those that merely waste can be listed.
    pub tolerate: Option<Vec<String>>,
}
