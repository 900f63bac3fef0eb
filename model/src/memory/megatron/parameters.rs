//! One rank's part of each of a model's tensors.

use std::ops::{Add, Mul};

use super::config::{Config, share};
use super::layout::Chunk;
use crate::architecture::Stage as Piece;
use crate::memory::Settings;
use crate::{Architecture, Split, Tensor, Unit, UnitKind};

/// Numbers on one rank, by the buffer that they are in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Elements {
    pub(super) dense: u64,
    pub(super) expert: u64,
}

/// What one rank has of some tensors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Parameters {
    pub(super) base: Elements,
    /// The part of `base` that is not trained even without an adapter.
    pub(super) frozen: u64,
    pub(super) adapter: Elements,
}

/// A model's parameters on one rank, by where the pipeline puts them.
pub(super) struct Sliced<'a> {
    /// One layer of each kind. Most models have one or two kinds.
    pub(super) kinds: Vec<(&'a Unit, Parameters)>,
    /// The kind of each layer.
    pub(super) layers: Vec<usize>,
    /// The elements of the embedding.
    pub(super) table: u64,
    pub(super) is_tied: bool,
    /// What goes with the embedding: encoders, and their projections.
    front: Parameters,
    /// The final norm, and a head that is not tied.
    back: Parameters,
    /// What a layer for multi-token prediction has beside a copy of the last layer.
    mtp: Parameters,
}

impl Elements {
    pub(super) fn total(self) -> u64 {
        self.dense.saturating_add(self.expert)
    }
}

impl Add for Elements {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self {
            dense: self.dense.saturating_add(other.dense),
            expert: self.expert.saturating_add(other.expert),
        }
    }
}

impl Mul<u64> for Elements {
    type Output = Self;
    fn mul(self, times: u64) -> Self {
        Self { dense: self.dense.saturating_mul(times), expert: self.expert.saturating_mul(times) }
    }
}

impl Add for Parameters {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self {
            base: self.base + other.base,
            frozen: self.frozen.saturating_add(other.frozen),
            adapter: self.adapter + other.adapter,
        }
    }
}

impl Parameters {
    fn dense(dense: u64) -> Self {
        Self { base: Elements { dense, expert: 0 }, ..Self::default() }
    }

    fn times(self, times: u32) -> Self {
        let times = u64::from(times);
        Self { base: self.base * times, adapter: self.adapter * times, ..self }
    }

    /// Those that get gradients.
    pub(super) fn trained(self, settings: &Settings) -> Elements {
        if settings.trains_base() {
            Elements { dense: self.base.dense.saturating_sub(self.frozen), ..self.base }
        } else {
            self.adapter
        }
    }
}

impl<'a> Sliced<'a> {
    pub(super) fn new(model: &'a Architecture, config: &Config, settings: &Settings) -> Self {
        let hidden = model.dimensions.hidden;
        let table = config.vocabulary_slice(model.dimensions.vocabulary).saturating_mul(hidden);
        // A projection from two hidden states to one, and three norms.
        let mtp = share(hidden.saturating_mul(2), config.tp).saturating_add(3);
        let mut sliced = Self {
            kinds: Vec::new(),
            layers: Vec::new(),
            table,
            is_tied: model.ties.iter().any(|tie| tie.alias == model.head),
            front: Parameters::default(),
            back: Parameters::default(),
            mtp: Parameters::dense(mtp.saturating_mul(hidden)),
        };
        let head_module = model.head.trim_end_matches("weight");
        for unit in &model.units {
            if unit.kind == UnitKind::Layer {
                sliced.add_layer(unit, config, settings);
                continue;
            }
            for tensor in unit.tensors.iter().filter(|tensor| tensor.name != model.embedding) {
                let is_head = tensor.name == model.head;
                let is_language = unit.kind == UnitKind::Root
                    && [&model.backbone, head_module].iter().any(|it| tensor.name.starts_with(it));
                if is_head && !model.value_head {
                    sliced.back = sliced.back + Parameters::dense(table);
                } else if is_language {
                    sliced.back = sliced.back + Parameters::dense(tensor.elements());
                } else {
                    sliced.front = sliced.front + tower_slice(tensor, config, settings);
                }
            }
        }
        sliced
    }

    fn add_layer(&mut self, unit: &'a Unit, config: &Config, settings: &Settings) {
        let is_alike = |known: &Unit| {
            let shapes = |unit: &'_ Unit| unit.tensors.iter().map(Tensor::elements).sum::<u64>();
            known.stages == unit.stages && shapes(known) == shapes(unit)
        };
        let kind = self.kinds.iter().position(|(known, _)| is_alike(known)).unwrap_or_else(|| {
            let slices = unit.tensors.iter().map(|it| layer_slice(unit, it, config, settings));
            self.kinds.push((unit, slices.fold(Parameters::default(), Add::add)));
            self.kinds.len() - 1
        });
        self.layers.push(kind);
    }

    /// The kinds of the layers of `chunk`. One for multi-token prediction is like the last layer.
    pub(super) fn kinds_in(&self, chunk: &Chunk) -> Vec<usize> {
        let own = self.layers.get(chunk.layers.clone()).unwrap_or_default().iter();
        own.chain(self.layers.last().into_iter().cycle().take(chunk.mtp_layers as usize))
            .copied()
            .collect()
    }

    /// What a rank has of `chunk`.
    pub(super) fn of(&self, chunk: &Chunk) -> Parameters {
        let layers = self.kinds_in(chunk).into_iter().map(|kind| self.kinds[kind].1);
        let mut sum = layers.fold(self.mtp.times(chunk.mtp_layers), Add::add);
        if chunk.has_embedding {
            sum = sum + self.front;
        }
        if chunk.has_head {
            sum = sum + self.back;
        }
        // Whatever else uses the embedding has a copy of it.
        if chunk.has_embedding || chunk.has_head && self.is_tied || chunk.mtp_layers > 0 {
            sum = sum + Parameters::dense(self.table);
        }
        sum
    }
}

impl Architecture {
    /// The routed experts that each token goes to, if it has any.
    pub fn experts_per_token(&self) -> Option<u64> {
        self.layer_stages().into_iter().find_map(|piece| match piece {
            Piece::Experts { active, .. } => Some(active),
            _ => None,
        })
    }

    /// The parameters of all its routed experts.
    pub fn routed_parameters(&self) -> u64 {
        let tensors = self
            .units
            .iter()
            .flat_map(|unit| unit.tensors.iter().filter(move |tensor| is_routed(unit, tensor)));
        tensors.map(Tensor::elements).fold(0, u64::saturating_add)
    }
}

/// Whether `tensor` of `unit` is the stacked weights, or biases, of its routed experts.
pub(super) fn is_routed(unit: &Unit, tensor: &Tensor) -> bool {
    let piece = tensor.stage.and_then(|index| unit.stages.get(index));
    matches!(piece, Some(Piece::Experts { .. })) && tensor.name.contains("experts.")
}

fn layer_slice(unit: &Unit, tensor: &Tensor, config: &Config, settings: &Settings) -> Parameters {
    let adapter = adapter_elements(tensor, settings);
    let is_whole = tensor.split == Split::Replicated;
    if is_routed(unit, tensor) {
        let ranks = config.ep.saturating_mul(if is_whole { 1 } else { config.etp });
        let routed = |all| Elements { dense: 0, expert: share(all, ranks) };
        return Parameters { base: routed(tensor.elements()), frozen: 0, adapter: routed(adapter) };
    }
    let is_down_projection = tensor.name.contains("_a_proj");
    // Ranks that outnumber the KV heads have a part of a head each, where an engine's repeat it.
    let is_split = !is_whole || is_down_projection && !config.transformer_engine;
    let base = share(tensor.elements(), if is_split { config.tp } else { 1 });
    let adapter = Elements { dense: share(adapter, config.tp), expert: 0 };
    Parameters { adapter, ..Parameters::dense(base) }
}

fn tower_slice(tensor: &Tensor, config: &Config, settings: &Settings) -> Parameters {
    let ranks = if config.splits_towers && tensor.shape.len() > 1 { config.tp } else { 1 };
    let base = share(tensor.elements(), ranks);
    if settings.frozen_towers {
        return Parameters { frozen: base, ..Parameters::dense(base) };
    }
    let adapter = Elements { dense: share(adapter_elements(tensor, settings), ranks), expert: 0 };
    Parameters { adapter, ..Parameters::dense(base) }
}

fn adapter_elements(tensor: &Tensor, settings: &Settings) -> u64 {
    let shapes = tensor.lora_shapes(settings.lora_rank).into_iter().flatten();
    shapes.map(|[rows, columns]| rows.saturating_mul(columns)).fold(0, u64::saturating_add)
}
