//! The keys of `[models.NAME.megatron]`. `docs/megatron.md` is the reference.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use shardlock_model::Dtype;

use super::{Memory, Range};

/// How Megatron divides and runs a model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MegatronTable {
    /// Ranks that each have a slice of every matrix: 1.
    pub tensor_parallel: Option<u32>,
    /// Pipeline stages: 1.
    pub pipeline_parallel: Option<u32>,
    /// Ranks that share the tokens of a micro-batch: 1.
    pub context_parallel: Option<u32>,
    /// Ranks that share a layer's routed experts: 1.
    pub expert_parallel: Option<u32>,
    /// Ranks that each have a slice of a routed expert: `tensor_parallel`.
    pub expert_tensor_parallel: Option<u32>,
    /// Chunks of layers on each stage: 1.
    pub virtual_stages: Option<u32>,
    /// The layers of one chunk, in place of `virtual_stages`.
    pub layers_per_virtual_stage: Option<u32>,
    /// The layers of the first stage, if not an equal part.
    pub first_stage_layers: Option<u32>,
    /// Those of the last.
    pub last_stage_layers: Option<u32>,
    /// Megatron's `pipeline_model_parallel_layout`.
    pub layout: Option<String>,
    /// The embedding takes the place of a layer on the first stage.
    pub embedding_as_layer: Option<bool>,
    /// The head and the loss do on the last.
    pub loss_as_layer: Option<bool>,
    /// Tensor-parallel ranks share the tokens of the residual stream: true.
    pub sequence_parallel: Option<bool>,
    /// Layers for multi-token prediction: 0.
    pub mtp_layers: Option<u32>,
    /// The vocabulary is padded to a multiple of this times `tensor_parallel`.
    pub vocabulary_multiple: Option<u32>,
    /// Data-parallel ranks share the master weights and the moments: true.
    pub distributed_optimizer: Option<bool>,
    /// The dtype of the gradient buffer: fp32.
    pub gradient_dtype: Option<Dtype>,
    /// The optimizer keeps only the bits of the master weights that the weights lack.
    pub precision_aware_optimizer: Option<bool>,
    /// The dtype of its first moment: fp32.
    pub exp_avg_dtype: Option<Dtype>,
    /// That of its second.
    pub exp_avg_sq_dtype: Option<Dtype>,
    /// The fraction of the parameters that an optimizer on the CPU updates: 0.
    pub optimizer_offload: Option<f64>,
    /// What is computed again in backward: nothing.
    pub recompute: Option<RecomputeName>,
    /// The layers of a uniform run, or of the block: 1.
    pub recompute_layers: Option<u32>,
    /// What selective recomputation covers: `core_attn`.
    pub recompute_modules: Option<Vec<String>>,
    /// The micro-batches that one `backward` feeds the pipeline.
    pub micro_batches: Option<Range<u32>>,
    /// The rows that the busiest rank's experts get, over the mean: 1 to 2.
    pub expert_load: Option<Range<Factor>>,
    /// The load past which tokens are dropped.
    pub expert_capacity: Option<Factor>,
    /// Every expert's input is padded to that.
    pub pads_to_capacity: Option<bool>,
    /// DeepEP sends tokens to their experts.
    pub deepep: Option<bool>,
    /// The last stage casts its logits to fp32: true.
    pub fp32_logits: Option<bool>,
    /// The logits are divided by a temperature.
    pub divides_logits: Option<bool>,
    /// The entropy is taken of a copy of the logits: true.
    pub entropy_copies_logits: Option<bool>,
    /// The tokens whose log-probs and entropy are taken at a time: all.
    pub loss_chunk: Option<u64>,
    /// What a framework's own loss holds beyond that on the last stage, without gradients.
    pub extra_loss_forward: Option<Range<Memory>>,
    /// The same with gradients.
    pub extra_loss_backward: Option<Range<Memory>>,
    /// NCCL's communicators are destroyed between pieces of work.
    pub releases_communicators: Option<bool>,
    /// The layers are Transformer Engine's: true.
    pub transformer_engine: Option<bool>,
}

impl MegatronTable {
    /// The `KEY=VALUE` arguments that make this table of `before`, which is at `key`. No argument
    /// removes a key, so where one must go, a single argument replaces the whole table.
    #[doc(hidden)]
    pub fn assignments(&self, key: &str, before: &Self) -> Vec<String> {
        let [new, old] = [self, before].map(|it| toml::Table::try_from(it).unwrap_or_default());
        let written = |(name, value): (&String, &toml::Value)| match value {
            toml::Value::Array(_) => format!("{name}={}", value.to_string().replace(' ', "")),
            _ => format!("{name}={value}"),
        };
        if old.keys().any(|name| !new.contains_key(name)) {
            let all: Vec<String> = new.iter().map(written).collect();
            return vec![format!("{key}={{{}}}", all.join(","))];
        }
        let changed = new.iter().filter(|(name, value)| old.get(*name) != Some(value));
        changed.map(|entry| format!("{key}.{}", written(entry))).collect()
    }
}

/// The values of `recompute`. The last two are Megatron's granularity `full`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum RecomputeName {
    None,
    Selective,
    Uniform,
    Block,
}

/// A ratio that is not negative, to three decimal places.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Factor(u32);

impl Factor {
    const MAX: f64 = 4096.0;

    /// The nearest to `ratio`.
    pub const fn new(ratio: f64) -> Self {
        Self((ratio.clamp(0.0, Self::MAX) * 1000.0 + 0.5) as u32)
    }

    /// It, in thousandths.
    pub const fn thousandths(self) -> u32 {
        self.0
    }
}

impl Serialize for Factor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(f64::from(self.0) / 1000.0)
    }
}

impl<'de> Deserialize<'de> for Factor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let ratio = f64::deserialize(deserializer)?;
        if !(0.001..=Self::MAX).contains(&ratio) {
            return Err(D::Error::custom("a factor is above 0 and up to 4096, such as 1.5"));
        }
        Ok(Self::new(ratio))
    }
}
