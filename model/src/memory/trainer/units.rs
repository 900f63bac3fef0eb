//! The elements of each unit, grouped as a strategy wraps them.

use shardlock_core::Bytes;

use crate::architecture::Stage;
use crate::memory::activations::layer::StageWeights;
use crate::memory::optimizer::Parameter;
use crate::memory::quantization::Packed;
use crate::memory::{Optimizer, ParallelDims, Settings};
use crate::tensor::{product, shard_elements};
use crate::{Architecture, Tensor, Unit, UnitKind};

/// How a strategy groups tensors and cuts them into shards.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Wrapping {
    /// Each tensor is cut into whole rows, with padding. Otherwise flat buffers are cut, with next
    /// to none.
    pub(super) shards_by_rows: bool,
    /// An untied embedding is part of the root.
    pub(super) embedding_in_root: bool,
    /// An untied head is not.
    pub(super) separate_head: bool,
}

/// The elements of some tensors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Elements {
    pub(super) whole: u64,
    /// On each rank, padding included.
    pub(super) shard: u64,
    /// In the largest of the tensors.
    pub(super) largest: u64,
    /// Of `whole`, the experts that only other expert-parallel ranks gather.
    remote: u64,
}

/// The tensors that are gathered together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct UnitGroup {
    /// The tensors that are not quantised.
    pub(super) base: Elements,
    pub(super) packed: Packed,
    /// It is a tower that takes no gradients.
    is_frozen: bool,
    pub(super) adapter: Elements,
    pub(super) stages: Vec<(Stage, StageWeights)>,
}

/// A model as one strategy has wrapped it. A group that the strategy does not form is empty.
#[derive(Debug)]
pub(super) struct WrappedModel<'a> {
    pub(super) architecture: &'a Architecture,
    pub(super) settings: &'a Settings,
    pub(super) dims: ParallelDims,
    pub(super) root: UnitGroup,
    pub(super) embedding: UnitGroup,
    pub(super) head: UnitGroup,
    pub(super) layers: Vec<UnitGroup>,
    towers: Vec<UnitGroup>,
}

impl Elements {
    fn of(shape: &[u64], shards: u32, wrapping: Wrapping) -> Self {
        let whole = product(shape);
        let shard = if wrapping.shards_by_rows {
            shard_elements(shape, shards)
        } else {
            whole.div_ceil(shards.into())
        };
        Self { whole, shard, largest: whole, remote: 0 }
    }

    /// Routed experts that are first divided among `ranks`, and only then sharded.
    fn of_experts(whole: u64, shards: u32, ranks: u32) -> Self {
        let local = whole.div_ceil(ranks.into());
        Self { whole, shard: whole.div_ceil(shards.into()), largest: local, remote: whole - local }
    }

    fn and(self, other: Self) -> Self {
        Self {
            whole: self.whole.saturating_add(other.whole),
            shard: self.shard.saturating_add(other.shard),
            largest: self.largest.max(other.largest),
            remote: self.remote.saturating_add(other.remote),
        }
    }

    /// Those that one rank gathers.
    pub(super) fn local(self) -> u64 {
        self.whole.saturating_sub(self.remote)
    }

    /// The same with the padding of every shard.
    pub(super) fn padded(self, dims: ParallelDims) -> u64 {
        self.shard.saturating_mul(dims.dp_shard.into()).saturating_sub(self.remote)
    }
}

impl UnitGroup {
    fn add(
        &mut self,
        tensor: &Tensor,
        packed: Option<Packed>,
        settings: &Settings,
        wrapping: Wrapping,
    ) {
        let shards = settings.parallel_dims().dp_shard;
        let trained_before = self.trained(settings).local();
        match packed {
            Some(packed) => self.packed = self.packed.and(packed),
            None if settings.expert_ranks > 1 && tensor.is_routed_experts() => {
                let experts =
                    Elements::of_experts(tensor.elements(), shards, settings.expert_ranks);
                self.base = self.base.and(experts);
            }
            None => self.base = self.base.and(Elements::of(&tensor.shape, shards, wrapping)),
        }
        let lora = tensor.lora_shapes(settings.lora_rank).filter(|_| !self.is_frozen);
        for shape in lora.iter().flatten() {
            self.adapter = self.adapter.and(Elements::of(shape, shards, wrapping));
        }
        let gradient =
            settings.compute.bytes(self.trained(settings).local().saturating_sub(trained_before));
        if let Some((_, trained)) = tensor.stage.and_then(|stage| self.stages.get_mut(stage)) {
            trained.gradient += gradient;
            trained.quantized = trained.quantized.max(packed.unwrap_or_default().largest);
            if let Some([[_, inputs], _]) = lora {
                trained.lora_ranks += u64::from(settings.lora_rank);
                // Stacked experts are adapted through their weights, with no dropout.
                if tensor.shape.len() == 2 {
                    trained.lora_inputs = trained.lora_inputs.saturating_add(inputs);
                }
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.base.whole == 0 && self.packed.largest == 0
    }

    pub(super) fn all(&self) -> Elements {
        self.base.and(self.adapter)
    }

    pub(super) fn trained(&self, settings: &Settings) -> Elements {
        if settings.trains_base() && !self.is_frozen { self.base } else { self.adapter }
    }
}

impl<'a> WrappedModel<'a> {
    pub(super) fn new(
        architecture: &'a Architecture,
        settings: &'a Settings,
        wrapping: Wrapping,
    ) -> Self {
        let mut model = Self {
            architecture,
            settings,
            dims: settings.parallel_dims(),
            root: UnitGroup::default(),
            embedding: UnitGroup::default(),
            head: UnitGroup::default(),
            layers: Vec::new(),
            towers: Vec::new(),
        };
        for unit in &architecture.units {
            let loaded = |&stage: &Stage| match stage {
                Stage::Experts { width, active } => Stage::Experts {
                    width,
                    active: active.saturating_mul(settings.expert_load.into()),
                },
                other => other,
            };
            let stages =
                unit.stages.iter().map(|it| (loaded(it), StageWeights::default())).collect();
            let mut own =
                UnitGroup { stages, is_frozen: is_frozen(unit, settings), ..UnitGroup::default() };
            for tensor in &unit.tensors {
                let is_separate_head = wrapping.separate_head && tensor.name == architecture.head;
                let group = match unit.kind {
                    UnitKind::Layer | UnitKind::Tower => &mut own,
                    UnitKind::Embedding if !wrapping.embedding_in_root => &mut model.embedding,
                    UnitKind::Root if is_separate_head => &mut model.head,
                    UnitKind::Embedding | UnitKind::Root => &mut model.root,
                };
                let quantization =
                    settings.quantization.filter(|it| it.covers(architecture, unit, tensor));
                let packed = quantization.map(|it| it.pack(tensor, tensor.elements()));
                group.add(tensor, packed, settings, wrapping);
            }
            match unit.kind {
                UnitKind::Layer => model.layers.push(own),
                UnitKind::Tower => model.towers.push(own),
                UnitKind::Embedding | UnitKind::Root => {}
            }
        }
        model
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = &UnitGroup> {
        [&self.root, &self.embedding, &self.head]
            .into_iter()
            .chain(&self.layers)
            .chain(&self.towers)
    }

    /// The sum of `part` over all groups.
    pub(super) fn sum(&self, part: impl Fn(&UnitGroup) -> Elements) -> Elements {
        self.groups().map(part).fold(Elements::default(), Elements::and)
    }

    /// The elements that get gradients.
    pub(super) fn trained(&self) -> Elements {
        self.sum(|group| group.trained(self.settings))
    }

    /// All quantised matrices.
    pub(super) fn packed(&self) -> Packed {
        self.groups().map(|group| group.packed).fold(Packed::default(), Packed::and)
    }

    /// The optimizer's state, where each trained tensor is cut among `shards` ranks.
    pub(super) fn optimizer_state(&self, shards: u32, wrapping: Wrapping) -> Bytes {
        let settings = self.settings;
        let dtype = settings.trained_storage();
        if settings.optimizer == Optimizer::AdamW {
            let Elements { whole, shard, .. } = self.trained();
            return dtype.bytes(if shards > 1 { shard } else { whole }) * 2;
        }
        let state = |shape: &[u64], is_embedding| {
            let mut part = shape.to_vec();
            match part.first_mut() {
                Some(rows) if wrapping.shards_by_rows => *rows = rows.div_ceil(shards.into()),
                _ => part = vec![product(shape).div_ceil(shards.into())],
            }
            let parameter = Parameter { shape: &part, dtype, is_embedding };
            settings.optimizer.state(parameter, settings.optimizer_paged_out)
        };
        let units = self.architecture.units.iter().filter(|unit| !is_frozen(unit, settings));
        let tensors = units.flat_map(|unit| &unit.tensors);
        if settings.trains_base() {
            tensors.map(|it| state(&it.shape, it.name == self.architecture.embedding)).sum()
        } else {
            let shapes = tensors.filter_map(|it| it.lora_shapes(settings.lora_rank)).flatten();
            shapes.map(|shape| state(&shape, false)).sum()
        }
    }

    /// The bytes of `group` while it is gathered.
    pub(super) fn gathered(&self, group: &UnitGroup) -> Bytes {
        self.settings.compute.bytes(group.all().padded(self.dims)) + group.packed.codes
    }

    /// What `elements` of a streamed model take as they arrive on the GPU, before they are cast.
    pub(super) fn arriving(&self, elements: u64) -> Bytes {
        if self.settings.streamed { self.settings.storage.bytes(elements) } else { Bytes::ZERO }
    }
}

fn is_frozen(unit: &Unit, settings: &Settings) -> bool {
    settings.frozen_towers && unit.kind == UnitKind::Tower
}
