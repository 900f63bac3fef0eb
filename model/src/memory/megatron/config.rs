//! Megatron's settings that decide memory.

use shardlock_core::Bytes;

use crate::Dtype;

/// A ratio, in thousandths, of 1.
pub(super) const WHOLE: u32 = 1000;

/// How Megatron divides and runs a model. The default is one GPU with Megatron's own defaults.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// All of the model's ranks.
    pub ranks: u32,
    /// Ranks that each have a slice of every matrix but the routed experts'.
    pub tp: u32,
    /// Pipeline stages.
    pub pp: u32,
    /// Ranks that share the tokens of a micro-batch.
    pub cp: u32,
    /// Ranks that share a layer's routed experts.
    pub ep: u32,
    /// Ranks that each have a slice of a routed expert.
    pub etp: u32,
    /// Chunks of layers on each stage. More than one interleaves the pipeline.
    pub virtual_stages: u32,
    /// Which layers each stage has.
    pub split: LayerSplit,
    /// Whether tensor-parallel ranks also share the tokens of the residual stream.
    pub sequence_parallel: bool,
    /// Layers for multi-token prediction.
    pub mtp_layers: u32,
    /// The vocabulary is padded to a multiple of this times `tp`, or with 0 not at all.
    pub vocabulary_multiple: u32,
    /// The dtype of the gradient buffer.
    pub gradients: Dtype,
    /// Whether data-parallel ranks share the master weights and the moments.
    pub distributed_optimizer: bool,
    /// The dtypes of the two moments under the precision-aware optimizer, if that is used.
    pub precision_aware: Option<[Dtype; 2]>,
    /// The thousandths of the parameters that an optimizer on the CPU updates.
    pub offloaded_thousandths: u32,
    /// Whether the master weights may stay on the GPU when the optimizer is offloaded.
    pub master_stays: bool,
    /// What is computed again in backward.
    pub recompute: Recompute,
    /// The micro-batches that one `backward` feeds the pipeline. With none, enough to fill it.
    pub micro_batches: Option<u32>,
    /// The rows that the busiest rank's experts get, in thousandths of the mean.
    pub load_thousandths: u32,
    /// Whether every expert's input is padded to that load before it is sent.
    pub pads_experts: bool,
    /// Whether DeepEP sends tokens to their experts, through buffers of its own.
    pub deepep: bool,
    /// Whether the last stage casts its logits to fp32.
    pub fp32_logits: bool,
    /// Whether the logits are divided by a temperature.
    pub divides_logits: bool,
    /// Whether the entropy is taken of a copy of the logits.
    pub entropy_copies_logits: bool,
    /// The tokens whose log-probs and entropy are taken at a time. With none, all.
    pub loss_chunk: Option<u64>,
    /// What a framework's own loss holds on the last stage in a pass without gradients.
    pub extra_loss_forward: Bytes,
    /// The same with gradients.
    pub extra_loss_backward: Bytes,
    /// Whether the layers are Transformer Engine's, which keep latent attention's down-projections
    /// whole on each rank.
    pub transformer_engine: bool,
    /// Whether activations, weight gradients and the dispatch to experts take the least that fused
    /// kernels can. Only unfused ones have been measured.
    pub fused_kernels: bool,
    /// Whether tensor parallelism divides a vision or audio encoder too.
    pub splits_towers: bool,
    /// Whether NCCL's communicators are destroyed between pieces of work.
    pub releases_communicators: bool,
}

/// How layers are dealt to pipeline stages.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LayerSplit {
    /// In equal parts.
    Even {
        /// The embedding takes the place of a layer.
        embedding: bool,
        /// The head and the loss do.
        loss: bool,
    },
    /// In equal parts, but for the stages whose layers are given.
    Ends {
        /// The first stage's layers.
        first: Option<u32>,
        /// The last stage's.
        last: Option<u32>,
    },
    /// As a layout string says.
    Layout(super::Layout),
}

/// What is computed again in backward, rather than kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recompute {
    /// Nothing.
    #[default]
    None,
    /// Some modules of every layer.
    Selective(Modules),
    /// Every layer, in runs of this many that keep only their input.
    Uniform(u32),
    /// The first so many layers of each chunk, one by one.
    Block(u32),
}

/// Megatron's `recompute_modules`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Modules(u8);

impl Modules {
    /// Megatron's word for each.
    pub const NAMES: [&str; 7] =
        ["core_attn", "mlp", "moe", "moe_act", "layernorm", "mla_up_proj", "shared_experts"];
    /// Attention itself, which is Megatron's default.
    pub const CORE_ATTENTION: Self = Self(1);
    pub(super) const MLP: Self = Self(1 << 1);
    pub(super) const MOE: Self = Self(1 << 2);
    pub(super) const EXPERT_ACTIVATION: Self = Self(1 << 3);
    pub(super) const NORMS: Self = Self(1 << 4);
    pub(super) const UP_PROJECTIONS: Self = Self(1 << 5);
    pub(super) const SHARED_EXPERTS: Self = Self(1 << 6);

    /// These and the one called `name`, if that is among the [`NAMES`](Self::NAMES).
    pub fn and(self, name: &str) -> Option<Self> {
        Some(Self(self.0 | 1 << Self::NAMES.iter().position(|known| *known == name)?))
    }
}

impl Recompute {
    pub(super) fn has(self, module: Modules) -> bool {
        matches!(self, Self::Selective(modules) if modules.0 & module.0 != 0)
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            ranks: 1,
            tp: 1,
            pp: 1,
            cp: 1,
            ep: 1,
            etp: 1,
            virtual_stages: 1,
            split: LayerSplit::Even { embedding: false, loss: false },
            sequence_parallel: true,
            mtp_layers: 0,
            vocabulary_multiple: 0,
            gradients: Dtype::F32,
            distributed_optimizer: true,
            precision_aware: None,
            offloaded_thousandths: 0,
            master_stays: false,
            recompute: Recompute::None,
            micro_batches: None,
            load_thousandths: WHOLE,
            pads_experts: false,
            deepep: false,
            fp32_logits: true,
            entropy_copies_logits: true,
            divides_logits: false,
            loss_chunk: None,
            extra_loss_forward: Bytes::ZERO,
            extra_loss_backward: Bytes::ZERO,
            transformer_engine: true,
            fused_kernels: false,
            splits_towers: false,
            releases_communicators: false,
        }
    }
}

impl Config {
    /// These settings after `change`.
    #[must_use]
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// The ranks that work on one micro-batch.
    pub fn model_ranks(&self) -> u32 {
        product([self.tp, self.cp, self.pp])
    }

    /// The ranks that hold one copy of the routed experts.
    pub fn expert_ranks(&self) -> u32 {
        product([self.etp, self.ep, self.pp])
    }

    /// How many micro-batches are worked on side by side.
    pub fn data_parallel(&self) -> u32 {
        (self.ranks / self.model_ranks()).max(1)
    }

    /// The ranks that have the same dense weights. Context parallelism divides none.
    pub(super) fn dense_copies(&self) -> u32 {
        (self.ranks / product([self.tp, self.pp, 1])).max(1)
    }

    /// The ranks that have the same routed experts.
    pub(super) fn expert_copies(&self) -> u32 {
        (self.ranks / self.expert_ranks()).max(1)
    }

    /// One rank's rows of the embedding and of the head.
    pub(super) fn vocabulary_slice(&self, vocabulary: u64) -> u64 {
        let multiple = u64::from(self.vocabulary_multiple.max(1));
        share(vocabulary, self.tp).div_ceil(multiple).saturating_mul(multiple)
    }
}

fn product(degrees: [u32; 3]) -> u32 {
    degrees.into_iter().fold(1, u32::saturating_mul).max(1)
}

/// The largest part of `count` among `ranks`.
pub(super) fn share(count: u64, ranks: u32) -> u64 {
    count.div_ceil(ranks.max(1).into())
}

/// `thousandths` of `count`, rounded up.
pub(super) fn scaled(count: u64, thousandths: u32) -> u64 {
    let exact = (u128::from(count) * u128::from(thousandths)).div_ceil(WHOLE.into());
    u64::try_from(exact).unwrap_or(u64::MAX)
}
