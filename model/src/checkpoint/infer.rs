//! An architecture that has no family, read from the names and shapes in its weight files.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::error::CheckpointFault;
use super::{CheckpointError, Header, header};
use crate::architecture::Stage;
use crate::config::Config;
use crate::tensor::LoraTarget;
use crate::{Architecture, Dimensions, Split, Tensor, Tie, Unit, UnitKind};

/// Heads of this width are assumed when the config does not count them.
const USUAL_HEAD_SIZE: u64 = 128;

/// The numbered blocks of each list of modules, by the list's path.
type BlockLists = BTreeMap<String, Blocks>;
type Blocks = BTreeMap<u64, Vec<Tensor>>;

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
        let mut lists = BlockLists::new();
        let mut rest = Vec::new();
        // Positions and masks are saved too, and are no parameters.
        let entries = header::merge(headers)?.into_iter();
        for (name, entry) in entries.filter(|(_, entry)| !["I64", "BOOL"].contains(&&*entry.dtype))
        {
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
        let model = assemble(&config, lists, rest);
        if model.parameters() == 0 { Err(CheckpointFault::Empty.at(folder)) } else { Ok(model) }
    }
}

/// Splits `model.layers.7.mlp.weight` into `model.layers` and 7.
fn numbered(name: &str) -> Option<(&str, u64)> {
    name.match_indices('.').find_map(|(dot, _)| {
        let (list, rest) = name.split_at(dot);
        Some((list, rest.split('.').nth(1)?.parse().ok()?))
    })
}

fn assemble(config: &Config, mut lists: BlockLists, rest: Vec<Tensor>) -> Architecture {
    let weight = |blocks: &Blocks| {
        blocks.values().flatten().map(Tensor::elements).fold(0, u64::saturating_add)
    };
    let largest = lists.iter().max_by_key(|(_, blocks)| weight(blocks)).map(|(path, _)| path);
    let path = largest.cloned().unwrap_or_default();
    let layers = lists.remove(&path).unwrap_or_default();
    let mut model = Architecture {
        model_type: config.model_type().unwrap_or("unknown").to_owned(),
        backbone: path.rsplit_once('.').map_or("", |(backbone, _)| backbone).to_owned(),
        dimensions: dimensions(config, embedding(&rest), layers.len() as u64),
        dtype: config.dtype(),
        quantization: config.quantization(),
        approximate: true,
        ..Architecture::default()
    };
    for (list, blocks) in lists {
        let unit = |(index, tensors)| block(format!("{list}.{index}"), UnitKind::Tower, tensors);
        model.units.extend(blocks.into_iter().map(unit));
    }
    let root = place_embedding(&mut model, config, rest);
    let active = config.size(&["num_experts_per_tok"]).unwrap_or(1);
    for (index, tensors) in layers {
        let mut layer = block(format!("{path}.{index}"), UnitKind::Layer, tensors);
        assume_llama_stages(&mut layer, &model.dimensions, active);
        model.units.push(layer);
    }
    model.units.push(Unit::new("root", UnitKind::Root, root));
    model
}

/// The tallest matrix outside the layers.
fn embedding(tensors: &[Tensor]) -> Option<&Tensor> {
    let matrices = tensors.iter().filter(|tensor| tensor.shape.len() == 2);
    matrices.max_by_key(|tensor| (tensor.rows(), !is_named_like_a_head(tensor)))
}

fn is_named_like_a_head(tensor: &Tensor) -> bool {
    ["head", "out", "unembed"].iter().any(|word| tensor.name.contains(word))
}

/// Ties the embedding or gives it a unit, and returns what is left for the root. The head is a
/// matrix of the same shape, and is tied where there is none or the config says so.
fn place_embedding(
    model: &mut Architecture,
    config: &Config,
    mut rest: Vec<Tensor>,
) -> Vec<Tensor> {
    let Some(Tensor { name, shape, .. }) = embedding(&rest).cloned() else { return rest };
    rest.iter_mut().filter(|tensor| tensor.shape == shape).for_each(|t| t.split = Split::Rows);
    let twins = rest.iter().filter(|tensor| tensor.shape == shape && tensor.name != name);
    let head = twins.max_by_key(|twin| is_named_like_a_head(twin)).map(|head| head.name.clone());
    let tied = head.is_none() || config.keys.get("tie_word_embeddings") == Some(&Value::Bool(true));
    model.head = head.unwrap_or_else(|| "lm_head.weight".to_owned());
    if !tied {
        let own = rest.extract_if(.., |tensor| tensor.name == name).collect();
        model.units.push(Unit::new(name.trim_end_matches(".weight"), UnitKind::Embedding, own));
    } else if model.head != name {
        rest.retain(|tensor| tensor.name != model.head);
        model.ties.push(Tie { tensor: name.clone(), alias: model.head.clone() });
    }
    model.embedding = name;
    rest
}

fn dimensions(config: &Config, embedding: Option<&Tensor>, layers: u64) -> Dimensions {
    let hidden =
        embedding.map(Tensor::columns).or(config.size(&["hidden_size"])).unwrap_or(0).max(1);
    let heads = config.size(&["num_attention_heads", "n_head", "n_heads", "num_heads"]);
    let heads = heads.unwrap_or(hidden.div_ceil(USUAL_HEAD_SIZE));
    Dimensions {
        vocabulary: embedding.map_or(0, Tensor::rows),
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
            tensor.lora = Some(LoraTarget {
                inputs: *inputs,
                outputs: *outputs,
                stacked: 1,
                transposed: false,
            });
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
    let query = heads.saturating_mul(head_size);
    let key = kv_heads.saturating_mul(head_size);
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
