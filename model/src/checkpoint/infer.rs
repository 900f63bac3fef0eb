//! An architecture that has no family, read from the names and shapes in its weight files.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::error::Fault;
use super::{CheckpointError, Header, header};
use crate::architecture::Stage;
use crate::config::Config;
use crate::tensor::LoraTarget;
use crate::{Architecture, Dimensions, Split, Tensor, Tie, Unit, UnitKind};

/// Heads of this width are assumed when the config does not count them.
const USUAL_HEAD_SIZE: u64 = 128;

/// The numbered blocks of each list of modules, by the list's path.
type Lists = BTreeMap<String, BTreeMap<u64, Vec<Tensor>>>;

impl Architecture {
    /// Describes any model by its weight files, for a `config` whose type is not built in.
    ///
    /// Parameter and shard sizes are exact for the tensors as saved. The largest list of numbered
    /// blocks is taken for the language model, and its working memory is
    /// [`approximate`](Self::approximate). Errors name `folder`.
    pub fn from_headers(
        config: &str,
        folder: &Path,
        headers: &[Header],
    ) -> Result<Self, CheckpointError> {
        let (mut lists, mut rest) = (Lists::new(), Vec::new());
        for (name, entry) in header::merge(headers)? {
            let tensor = Tensor::new(name, entry.shape.clone());
            match numbered(name) {
                Some((list, index)) => {
                    lists
                        .entry(list.to_owned())
                        .or_default()
                        .entry(index)
                        .or_default()
                        .push(tensor);
                }
                None => rest.push(tensor),
            }
        }
        let config = Config::parse(config).unwrap_or_default();
        assemble(&config, lists, rest).ok_or_else(|| Fault::NoLanguageModel.at(folder))
    }
}

/// Splits `model.layers.7.mlp.weight` into `model.layers` and 7.
fn numbered(name: &str) -> Option<(&str, u64)> {
    name.match_indices('.').find_map(|(dot, _)| {
        let (list, rest) = name.split_at(dot);
        Some((list, rest.split('.').nth(1)?.parse().ok()?))
    })
}

fn assemble(config: &Config, mut lists: Lists, mut rest: Vec<Tensor>) -> Option<Architecture> {
    let weight = |blocks: &BTreeMap<u64, Vec<Tensor>>| {
        blocks.values().flatten().map(Tensor::elements).fold(0, u64::saturating_add)
    };
    let path = lists.iter().max_by_key(|(_, blocks)| weight(blocks))?.0.clone();
    let layers = lists.remove(&path)?;
    let (embedding, head) = embedding_and_head(&rest)?;
    let dimensions = dimensions(config, &embedding, layers.len() as u64);
    let mut model = Architecture {
        model_type: config.model_type().unwrap_or("unknown").to_owned(),
        backbone: path.rsplit_once('.').map_or("", |(backbone, _)| backbone).to_owned(),
        dimensions,
        dtype: config.dtype(),
        quantization: config.quantization(),
        approximate: true,
        embedding: embedding.name.clone(),
        head: head.clone().unwrap_or_else(|| "lm_head.weight".to_owned()),

        ..Architecture::default()
    };
    for tensor in rest.iter_mut().filter(|tensor| tensor.shape == embedding.shape) {
        tensor.split = Split::Rows;
    }
    for (list, blocks) in lists {
        let unit = |(index, tensors)| block(format!("{list}.{index}"), UnitKind::Tower, tensors);
        model.units.extend(blocks.into_iter().map(unit));
    }
    if head.is_some() {
        let own = rest.extract_if(.., |tensor| tensor.name == embedding.name).collect();
        let name = embedding.name.trim_end_matches(".weight");
        model.units.push(Unit::new(name, UnitKind::Embedding, own));
    } else {
        model.ties.push(Tie { tensor: embedding.name, alias: model.head.clone() });
    }
    let active = config.size(&["num_experts_per_tok"]).unwrap_or(1);
    for (index, tensors) in layers {
        let mut layer = block(format!("{path}.{index}"), UnitKind::Layer, tensors);
        assume_llama_stages(&mut layer, &dimensions, active);
        model.units.push(layer);
    }
    model.units.push(Unit::new("root", UnitKind::Root, rest));
    Some(model)
}

/// The tallest matrix outside the layers is the embedding. If it has a twin, one is the head.
fn embedding_and_head(tensors: &[Tensor]) -> Option<(Tensor, Option<String>)> {
    let matrices = || tensors.iter().filter(|t| t.shape.len() == 2 && t.elements() > 0);
    let is_head = |t: &Tensor| ["head", "out"].iter().any(|word| t.name.contains(word));
    let embedding = matrices().max_by_key(|tensor| (tensor.rows(), !is_head(tensor)))?;
    let head = matrices().find(|t| t.shape == embedding.shape && t.name != embedding.name);
    Some((embedding.clone(), head.map(|head| head.name.clone())))
}

fn dimensions(config: &Config, embedding: &Tensor, layers: u64) -> Dimensions {
    let hidden = embedding.columns();
    let heads = config.size(&["num_attention_heads", "n_head", "n_heads", "num_heads"]);
    let heads = heads.unwrap_or(hidden.div_ceil(USUAL_HEAD_SIZE));
    Dimensions {
        vocabulary: embedding.rows(),
        hidden,
        layers,
        heads,
        kv_heads: config.size(&["num_key_value_heads", "num_kv_heads"]).unwrap_or(heads),
        head_size: config.size(&["head_dim"]).unwrap_or(hidden.div_ceil(heads)),
        positions: config.size(&["max_position_embeddings", "n_positions"]).unwrap_or(0),
        experts: config
            .size(&["num_experts", "num_local_experts", "n_routed_experts"])
            .unwrap_or(0),
    }
}

/// A unit in which an engine splits every matrix, and every plain one takes an adapter.
fn block(name: String, kind: UnitKind, mut tensors: Vec<Tensor>) -> Unit {
    for tensor in tensors.iter_mut().filter(|tensor| tensor.shape.len() > 1) {
        tensor.split = Split::Rows;
        if let ([outputs, inputs], true) =
            (tensor.shape.as_slice(), tensor.name.ends_with(".weight"))
        {
            tensor.lora = Some(LoraTarget { inputs: *inputs, outputs: *outputs, stacked: 1 });
        }
    }
    Unit::new(name, kind, tensors)
}

/// Attention, then a gated MLP as wide as the parameters that a token meets outside attention.
fn assume_llama_stages(layer: &mut Unit, dimensions: &Dimensions, active_experts: u64) {
    let mut met = 0_u64;
    for tensor in &mut layer.tensors {
        let attends = ["attn", "attention"].iter().any(|word| tensor.name.contains(word));
        tensor.stage = Some(if attends { 1 } else { 3 });
        let routed = tensor.name.contains(".experts.") && dimensions.experts > 0;
        met = met.saturating_add(match (attends, routed) {
            (true, _) => 0,
            (_, true) => (tensor.elements() / dimensions.experts).saturating_mul(active_experts),
            _ => tensor.elements(),
        });
    }
    let Dimensions { heads, kv_heads, head_size, hidden, .. } = *dimensions;
    let (query, key) = (heads.saturating_mul(head_size), kv_heads.saturating_mul(head_size));
    let cached = head_size.saturating_mul(2);
    let attention =
        Stage::Attention { query, key, value: key, output: query, normed: false, cached };
    let mlp = Stage::Mlp { width: met / 3 / hidden.max(1) };
    layer.stages = vec![Stage::Norm, attention, Stage::Norm, mlp];
}

impl Config {
    /// The first of `names` that holds a positive number, in the language model's section.
    fn size(&self, names: &[&str]) -> Option<u64> {
        let nested = ["text_config", "llm_config", "language_config"].iter();
        let sections = nested.filter_map(|name| self.keys.get(*name)?.as_object());
        let values =
            sections.chain([&self.keys]).flat_map(|keys| names.iter().map(|n| keys.get(*n)));
        values.flatten().filter_map(Value::as_u64).find(|&size| size > 0)
    }
}
