//! Llama, Qwen2 and Qwen3 on candle, one unit at a time.
//!
//! Backward is written out rather than left to autograd. It then computes no gradient for a frozen
//! weight, holds only what [`cost`] says, and can cross ranks in the middle of a layer.

pub(crate) mod attention;
pub(crate) mod cost;
pub(crate) mod head;
pub(crate) mod layer;
pub(crate) mod matrix;
pub(crate) mod packing;
pub(crate) mod rotary;
pub(crate) mod ulysses;
pub(crate) mod weights;

use std::ops::Range;

use serde_json::Value;
use shardlock_job::source::{Source, show_progress};
use shardlock_model::{Architecture, UnitKind};

use crate::error::{Result, in_file};
use crate::files::read_json;

const MODEL_TYPES: [&str; 5] = ["llama", "qwen2", "qwen3", "qwen2_5_omni", "qwen2_5_omni_thinker"];

/// What PEFT puts before the name of a module.
pub(crate) const PEFT_PREFIX: &str = "base_model.model.";

/// A language model, wherever in its checkpoint it is nested.
#[derive(Clone, Debug)]
pub(crate) struct Network {
    /// The backbone and the head. Vision and audio towers are left out.
    pub architecture: Architecture,
    pub vocabulary: usize,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub norm_epsilon: f64,
    /// As in transformers, looking this token up gives its embedding no gradient.
    pub pad_token: Option<u64>,
    /// The rotary angle per position, for each pair of a head's elements.
    pub frequencies: Vec<f32>,
}

impl Network {
    /// Reads the model's `config.json`, and no weights.
    pub(crate) fn read(source: &Source) -> Result<Self> {
        let path = source.file("config.json", &mut show_progress())?;
        Self::new(&read_json(&path)?).map_err(|problem| in_file(&path, problem))
    }

    fn new(config: &Value) -> Result<Self, String> {
        let architecture = Architecture::from_config(&config.to_string());
        let mut architecture = architecture.map_err(|error| error.to_string())?;
        if !MODEL_TYPES.contains(&&*architecture.model_type) {
            let found = &architecture.model_type;
            let known = MODEL_TYPES.join(", ");
            return Err(format!("the worker cannot compute a {found} model; it knows {known}"));
        }
        let text = ["thinker_config", "text_config"].iter().fold(config, |outer, key| {
            outer.get(key).filter(|inner| inner.is_object()).unwrap_or(outer)
        });
        let unsupported = [
            (architecture.quantization.is_some(), "quantised weights"),
            (text["hidden_act"].as_str().is_some_and(|it| it != "silu"), "activations but silu"),
            (text["use_sliding_window"] == true, "sliding-window attention"),
            (architecture.dimensions.head_size % 2 == 1, "heads of an odd size"),
            (architecture.dimensions.layers == 0, "models without layers"),
        ];
        if let Some((_, what)) = unsupported.iter().find(|(holds, _)| *holds) {
            return Err(format!("the worker has no support for {what}"));
        }
        let backbone = format!("{}.", architecture.backbone);
        let head = architecture.head.clone();
        architecture.units.retain(|unit| unit.kind != UnitKind::Tower);
        for unit in &mut architecture.units {
            let head = head.trim_end_matches("weight");
            unit.tensors.retain(|it| it.name.starts_with(&backbone) || it.name.starts_with(head));
        }
        let sizes = architecture.dimensions;
        let theta = if architecture.model_type.contains("omni") { 1e6 } else { 1e4 };
        Ok(Self {
            frequencies: rotary::frequencies(text, theta, sizes.head_size as usize)?,
            architecture,
            vocabulary: sizes.vocabulary as usize,
            hidden: sizes.hidden as usize,
            heads: sizes.heads as usize,
            kv_heads: sizes.kv_heads as usize,
            head_size: sizes.head_size as usize,
            norm_epsilon: text["rms_norm_eps"].as_f64().unwrap_or(1e-6),
            pad_token: text["pad_token_id"].as_u64(),
        })
    }

    /// The same backbone, giving one value per token.
    pub(crate) fn with_value_head(&self) -> Self {
        Self { architecture: self.architecture.with_value_head(), ..self.clone() }
    }

    /// The unit of the embedding, unless that lies in the root.
    pub(crate) fn embedding_unit(&self) -> Option<usize> {
        self.architecture.units.iter().position(|unit| unit.kind == UnitKind::Embedding)
    }

    /// The units of the decoder layers.
    pub(crate) fn layers(&self) -> Range<usize> {
        self.embedding_unit().map_or(0, |unit| unit + 1)..self.root()
    }

    /// The unit of the final norm and the head.
    pub(crate) fn root(&self) -> usize {
        self.architecture.units.len() - 1
    }

    /// What the arithmetic calls a tensor, in whichever layer it is and however deep the backbone
    /// lies: `mlp.up_proj.weight`, `embed_tokens.weight`, `norm.weight` or `head.lora_A.weight`.
    pub(crate) fn local_name(&self, name: &str) -> String {
        let Architecture { backbone, head, .. } = &self.architecture;
        let name = name.strip_prefix(PEFT_PREFIX).unwrap_or(name);
        if let Some(leaf) = name.strip_prefix(head.trim_end_matches("weight")) {
            return format!("head.{leaf}");
        }
        let name = name.strip_prefix(backbone).map_or(name, |rest| rest.trim_start_matches('.'));
        let in_layer = name.strip_prefix("layers.").and_then(|rest| rest.split_once('.'));
        in_layer.map_or(name, |(_, rest)| rest).to_owned()
    }
}
