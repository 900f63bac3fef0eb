//! A model's tensors, grouped into the units that are gathered together.

use std::collections::BTreeSet;

use shardlock_core::Size;

use crate::tensor::LoraTarget;
use crate::{Dtype, Tensor};

/// Everything about a model that does not depend on the values of its weights.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Architecture {
    /// The `model_type` of its config.
    pub model_type: String,
    /// The module that holds the language model's embedding and layers, such as `thinker.model`.
    pub backbone: String,
    /// The language model's sizes.
    pub dimensions: Dimensions,
    /// Every tensor once, by unit. The embedding comes before the layers, and the root is last.
    pub units: Vec<Unit>,
    /// Names that stand for a tensor listed under another name.
    pub ties: Vec<Tie>,
    /// The dtype that the config says its checkpoint has.
    pub dtype: Option<Dtype>,
    /// The config's quantisation method. Sizes here are always those of unquantised weights.
    pub quantization: Option<String>,
    /// The config's `quantization_config`, as it is.
    pub(crate) quantization_config: Option<serde_json::Value>,
    /// The tensors that this config leaves as they are, by name.
    pub(crate) unquantized: BTreeSet<String>,
    /// Whether working memory is only an estimate: that of a Llama layer with the same widths.
    pub approximate: bool,
    /// The main sizes that the config lacks, which therefore have transformers' defaults.
    pub defaulted: Vec<String>,
    /// The name of the token embedding.
    pub embedding: String,
    /// The name of the matrix that gives logits or values. It may be the alias of a tie.
    pub head: String,
    /// Whether the head gives values rather than logits.
    pub value_head: bool,
    /// Whether its config stretches its rotary positions by a factor, as YaRN does.
    pub stretches_positions: bool,
    /// The layers for multi-token prediction that its config names. `units` leaves them out.
    pub mtp_layers: u64,
    /// Whether logits pass through a `tanh`.
    pub(crate) soft_capped: bool,
    /// The head's output is divided by a constant, into a copy.
    pub(crate) divides_logits: bool,
    /// Whether norms apply their weight before they cast back from fp32, as Gemma's do.
    pub(crate) fp32_norms: bool,
}

/// The sizes of a language model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dimensions {
    /// Rows of the token embedding.
    pub vocabulary: u64,
    /// Width of the residual stream.
    pub hidden: u64,
    /// Decoder layers.
    pub layers: u64,
    /// Query heads.
    pub heads: u64,
    /// Key and value heads in an engine's cache. Latent attention has one.
    pub kv_heads: u64,
    /// Width of one query head.
    pub head_size: u64,
    /// The longest sequence that the config allows.
    pub positions: u64,
    /// Routed experts in a sparse layer, or 0.
    pub experts: u64,
}

/// Tensors that are gathered, and whose gradients are reduced, together.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unit {
    /// The module's path, such as `model.layers.3`. The root's is `root`.
    pub name: String,
    /// When it runs.
    pub kind: UnitKind,
    /// Its tensors. An adapter's unit may have none.
    pub tensors: Vec<Tensor>,
    pub(crate) stages: Vec<Stage>,
}

/// The place of a [`Unit`] in a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum UnitKind {
    /// The token embedding, unless it is tied.
    Embedding,
    /// A decoder layer of the language model.
    Layer,
    /// A block outside the language model, such as one of a vision encoder.
    Tower,
    /// All that is left: the final norm, the head, and a tied embedding.
    Root,
}

/// Two names for one tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tie {
    /// The name that is listed.
    pub tensor: String,
    /// The name that is not.
    pub alias: String,
}

/// One piece of a layer's computation. Widths are in elements per token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// An RMS norm.
    Norm,
    /// Attention. `normed` has a norm on queries and keys; an engine keeps `cached` per KV head.
    Attention { query: u64, key: u64, value: u64, output: u64, normed: bool, cached: u64 },
    /// A gated MLP.
    Mlp { width: u64 },
    /// `active` gated MLPs for each token.
    Experts { width: u64, active: u64 },
}

impl Unit {
    /// A unit for a model that is described by hand.
    pub fn new(name: impl Into<String>, kind: UnitKind, tensors: Vec<Tensor>) -> Self {
        Self { name: name.into(), kind, tensors, stages: Vec::new() }
    }

    /// How many numbers its tensors hold.
    pub fn parameters(&self) -> u64 {
        self.tensors.iter().map(Tensor::elements).fold(0, u64::saturating_add)
    }

    /// Its bytes in `dtype`, whole and as one of `shards` FSDP2 shards.
    pub fn size(&self, dtype: Dtype, shards: u32) -> Size {
        Size {
            whole: dtype.bytes(self.parameters()),
            shard: self.tensors.iter().map(|t| dtype.bytes(t.shard_elements(shards))).sum(),
        }
    }
}

impl Architecture {
    /// Every tensor once, in the order of the units.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.units.iter().flat_map(|unit| &unit.tensors)
    }

    /// The tensor called `name`, or the one that `name` is tied to.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        let name = self.ties.iter().find(|tie| tie.alias == name).map_or(name, |tie| &tie.tensor);
        self.tensors().find(|tensor| tensor.name == name)
    }

    /// How many numbers it holds. A tied tensor counts once.
    pub fn parameters(&self) -> u64 {
        self.units.iter().map(Unit::parameters).fold(0, u64::saturating_add)
    }

    /// Its bytes in `dtype`, whole and as one of `shards` FSDP2 shards.
    pub fn size(&self, dtype: Dtype, shards: u32) -> Size {
        self.units.iter().map(|unit| unit.size(dtype, shards)).fold(Size::default(), |sum, unit| {
            Size { whole: sum.whole + unit.whole, shard: sum.shard + unit.shard }
        })
    }

    /// The tensors that PEFT adds for `target_modules="all-linear"`, in the same units as the base.
    #[must_use]
    pub fn lora(&self, rank: u32) -> Self {
        let mut adapter = Self { ties: Vec::new(), ..self.clone() };
        for unit in &mut adapter.units {
            let pairs = unit.tensors.iter().filter_map(|tensor| tensor.lora_tensors(rank));
            unit.tensors = pairs.flatten().collect();
        }
        adapter
    }

    /// The same model, in which only the modules that end in one of `names` take an adapter, as
    /// under PEFT's `target_modules`. Stacked experts take one if a projection of theirs is named.
    #[must_use]
    pub fn with_lora_targets(&self, names: &[String]) -> Self {
        let mut model = self.clone();
        for tensor in model.units.iter_mut().flat_map(|unit| &mut unit.tensors) {
            if !names.iter().any(|name| tensor.is_lora_target(name)) {
                tensor.lora = None;
            }
        }
        model
    }

    /// The critic or reward model on this backbone: `score.weight` and `score.bias` give one value
    /// per token, in place of the logits. A model that already gives values is returned as it is.
    #[must_use]
    pub fn with_value_head(&self) -> Self {
        let mut critic = self.clone();
        if !self.value_head {
            critic.replace_head(1, true);
        }
        critic
    }

    /// Whether an engine caches a latent vector for each token, as under DeepSeek's MLA.
    pub(crate) fn has_latent_attention(&self) -> bool {
        let last = self.units.iter().rfind(|unit| unit.kind == UnitKind::Layer);
        last.is_some_and(|layer| layer.tensors.iter().any(|it| it.name.contains(".kv_b_proj.")))
    }

    /// The stages of all decoder layers, in order.
    pub(crate) fn layer_stages(&self) -> impl Iterator<Item = Stage> {
        let layers = self.units.iter().filter(|unit| unit.kind == UnitKind::Layer);
        layers.flat_map(|layer| layer.stages.iter().copied())
    }

    pub(crate) fn replace_head(&mut self, labels: u64, bias: bool) {
        let old = std::mem::replace(&mut self.head, "score.weight".to_owned());
        self.value_head = true;
        self.soft_capped = false;
        self.ties.retain(|tie| tie.alias != old);
        if let Some(root) = self.units.last_mut() {
            root.tensors.retain(|tensor| tensor.name != old);
            let inputs = self.dimensions.hidden;
            let lora = Some(LoraTarget { inputs, outputs: labels, stacked: 1, transposed: false });
            root.tensors.push(Tensor { lora, ..Tensor::new(&self.head, [labels, inputs]) });
            root.tensors.extend(bias.then(|| Tensor::new("score.bias", [labels])));
        }
    }
}
