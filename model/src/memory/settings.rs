//! How a model is held and run.

use shardlock_core::Bytes;

use super::{Optimizer, ParallelDims, Quantization, ZeroConfig};
use crate::Dtype;

/// How a trained or frozen model is held and run. The default is verl's FSDP2 actor on one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// Which library divides the state among ranks.
    pub strategy: Strategy,
    /// The dtype of the weights between passes, and of their gradients and moments.
    pub storage: Dtype,
    /// The dtype of gathered weights and activations.
    pub compute: Dtype,
    /// The dtype in which gradients are reduced.
    pub reduce: Dtype,
    /// The ranks that share whatever the strategy shards.
    pub shards: u32,
    /// How many such groups there are. More than one is HSDP.
    pub replicas: u32,
    /// Whether it has gradients and an optimizer.
    pub trained: bool,
    /// The rank of an adapter on all linear layers, which then is all that trains; or 0.
    pub lora_rank: u32,
    /// Tokens in a micro-batch without gradients, before Ulysses divides them.
    pub forward_tokens: u64,
    /// Tokens in a training micro-batch, likewise.
    pub backward_tokens: u64,
    /// Micro-batches in a step. From the second on, all gradients exist throughout the pass.
    pub micro_batches: u32,
    /// Whether FSDP reduces gradients only after the last micro-batch (`no_sync`). Until then
    /// every rank holds all of them.
    pub deferred_reduce: bool,
    /// Whether each layer keeps only its input, and runs again in backward.
    pub checkpointing: bool,
    /// How log-probs are taken from the head.
    pub logprob: Logprob,
    /// Whether dividing by the temperature makes new logits, as in verl 0.9.0. Dividing in
    /// place, as verl 0.5 does, saves that copy in forward and costs two more in backward.
    pub copies_logits: bool,
    /// Whether the logits are divided by the temperature at all.
    pub scales_logits: bool,
    /// The entropy in a pass without gradients.
    pub forward_entropy: Entropy,
    /// Whether that is compiled. It then holds one buffer as large as the logits, at most.
    pub compiled_entropy: bool,
    /// The entropy in the loss.
    pub backward_entropy: Entropy,
    /// The thousandths of the tokens from whose logits the loss is taken, where padded prompts are
    /// sliced off first.
    pub scored_thousandths: u32,
    /// Whether PyTorch's allocator grows its segments, rather than adding more of them.
    pub expandable_segments: bool,
    /// Whether a unit is freed after forward and gathered again for backward.
    pub reshard_after_forward: bool,
    /// Whether an untied head is a unit of its own, rather than part of the root.
    pub separate_head: bool,
    /// The Ulysses ranks that share one micro-batch.
    pub sequence_parallel: u32,
    /// Whether weights, gradients and optimizer stay on the host and units pass through the GPU.
    pub streamed: bool,
    /// Whether the optimizer's state stays on the host and passes through the GPU by unit.
    pub streamed_optimizer: bool,
    /// Whether AdamW updates in one fused kernel, which needs no scratch copy.
    pub fused_optimizer: bool,
    /// The bucket that a sync packs tensors into. With zero, each is handed over as gathered,
    /// or under shardlock's executor the bucket is 32 MiB.
    pub sync_bucket: Bytes,
    /// Under shardlock's executor: whether the trainer gathers the next unit, and reduces the last,
    /// while it computes on this one. It then holds two units, and the gradients of two.
    pub overlaps: bool,
    /// Which matrices of the base are quantised. `storage` is then the dtype of the rest.
    pub quantization: Option<Quantization>,
    /// What updates the trained weights.
    pub optimizer: Optimizer,
    /// Whether the moments that it keeps in unified memory have left the GPU.
    pub optimizer_paged_out: bool,
    /// Under DDP and FSDP1: the dtype of the adapter and of its gradients, if that is not `storage`.
    pub adapter_storage: Option<Dtype>,
    /// Whether each adapter drops out its input, and so keeps a copy of it and a mask.
    pub lora_dropout: bool,
    /// Whether attention holds its whole score matrix.
    pub eager_attention: bool,
    /// The tokens in one row of a padded micro-batch. With none, a micro-batch is one row.
    pub sequence_length: Option<u64>,
    /// The most tokens of a micro-batch that reach the head, where the prompts make no logits.
    pub logit_tokens: Option<u64>,
    /// Whether rotations and gated MLPs are Liger's kernels.
    pub fused_layers: bool,
    /// Whether norms are.
    pub fused_norms: bool,
    /// Liger's GRPO loss, which takes the place of `logprob` in a training pass.
    pub liger_loss: Option<LigerLoss>,
    /// The tokens of a micro-batch without gradients that come from a vision or audio encoder, if
    /// that is known.
    pub forward_image_tokens: Option<u64>,
    /// The same in a training micro-batch.
    pub backward_image_tokens: Option<u64>,
    /// Whether those encoders are neither trained nor adapted.
    pub frozen_towers: bool,
    /// DeepSpeed's configuration. With none, only its default bucket and sub-group are counted.
    pub zero: Option<ZeroConfig>,
    /// Under FSDP2, the ranks that divide the routed experts. Each gathers and reduces only its own.
    pub expert_ranks: u32,
    /// How many times its even share of the routed tokens a rank's experts are sent.
    pub expert_load: u32,
}

/// What Liger's GRPO loss takes logits of at a time, which depends on its version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LigerLoss {
    /// 2,048 tokens by 4,096 columns of the vocabulary, as in 0.8.7.
    Tiles,
    /// One sequence, as in 0.7.0.
    Sequences,
}

/// The library that divides a model's state among ranks. All but FSDP2 are approximate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Strategy {
    /// PyTorch's `fully_shard`.
    #[default]
    Fsdp2,
    /// PyTorch's `FullyShardedDataParallel`, with the embedding and head in the root.
    Fsdp1,
    /// PyTorch's `DistributedDataParallel`: nothing is sharded.
    Ddp,
    /// DeepSpeed with a sharded optimizer. Under ZeRO, `storage` is usually bf16, and the fp32
    /// master weights count as optimizer state.
    Zero1,
    /// DeepSpeed with sharded gradients too.
    Zero2,
    /// DeepSpeed with sharded weights too.
    Zero3,
    /// megatron-core. Its sizes come from [`megatron::stages`](super::megatron::stages), which is
    /// also told the layout. [`footprint`](super::footprint) is not, and takes it for DDP.
    Megatron,
}

/// How log-probs are taken from the head.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Logprob {
    /// A fused cross-entropy whose backward overwrites the logits, as in flash-attn.
    #[default]
    Fused,
    /// `logits.float().log_softmax(-1).gather(...)`.
    LogSoftmax,
    /// The head and the loss together, a chunk of tokens at a time, as in verl's fused kernels and
    /// Liger. [`Entropy::Chunked`] is then taken from the same chunks, and [`Entropy::Whole`] needs all
    /// the logits after all. Approximate.
    Chunked,
    /// `log_softmax` a row at a time, as in verl without flash-attn. Autocast keeps it in fp32.
    ByRows,
    /// The head runs on tiles of tokens and vocabulary, with the entropy, as in TRL from 1.15.
    Tiled,
    /// All logits are cast to fp32 for a fused cross-entropy that leaves them, as in OpenRLHF.
    Upcast,
}

/// Whether and how the entropy is taken from the logits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Entropy {
    /// Not at all.
    #[default]
    Off,
    /// `logsumexp(logits) - (softmax(logits) * logits).sum()`, all tokens at once.
    /// In a compiled loss this is an upper bound, and `Off` the lower one.
    Whole,
    /// The same in fp32, 2,048 tokens at a time.
    Chunked,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            strategy: Strategy::Fsdp2,
            storage: Dtype::F32,
            compute: Dtype::Bf16,
            reduce: Dtype::F32,
            shards: 1,
            replicas: 1,
            trained: true,
            lora_rank: 0,
            forward_tokens: 0,
            backward_tokens: 0,
            micro_batches: 1,
            deferred_reduce: false,
            checkpointing: true,
            logprob: Logprob::Fused,
            copies_logits: false,
            scales_logits: true,
            forward_entropy: Entropy::Off,
            compiled_entropy: false,
            backward_entropy: Entropy::Off,
            scored_thousandths: 1000,
            expandable_segments: false,
            reshard_after_forward: true,
            separate_head: false,
            sequence_parallel: 1,
            streamed: false,
            streamed_optimizer: false,
            fused_optimizer: false,
            sync_bucket: Bytes::ZERO,
            overlaps: false,
            quantization: None,
            optimizer: Optimizer::AdamW,
            optimizer_paged_out: false,
            adapter_storage: None,
            lora_dropout: false,
            eager_attention: false,
            sequence_length: None,
            logit_tokens: None,
            fused_layers: false,
            fused_norms: false,
            liger_loss: None,
            forward_image_tokens: None,
            backward_image_tokens: None,
            frozen_towers: false,
            zero: None,
            expert_ranks: 1,
            expert_load: 1,
        }
    }
}

impl Settings {
    /// These settings after `change`, as in `Settings::default().with(|it| it.shards = 8)`.
    #[must_use]
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// How ranks divide the model and its batch.
    pub fn parallel_dims(&self) -> ParallelDims {
        ParallelDims::new(self.replicas, self.shards, self.sequence_parallel, 1)
    }

    /// The dtype of the weights that are trained, and of their gradients.
    pub(super) fn trained_storage(&self) -> Dtype {
        self.adapter_storage.filter(|_| !self.trains_base()).unwrap_or(self.storage)
    }

    /// The tokens in one row of a micro-batch of which a rank has `tokens`.
    pub(super) fn row_tokens(&self, tokens: u64) -> u64 {
        let all = tokens.saturating_mul(self.parallel_dims().cp.into());
        self.sequence_length.unwrap_or(all).min(all)
    }

    /// Whether the base weights get gradients.
    pub(super) fn trains_base(&self) -> bool {
        self.lora_rank == 0
    }
}
