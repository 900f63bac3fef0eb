//! The bytes of each unit, grouped as the strategy wraps them.

use shardlock_core::Bytes;

use super::layer::Trained;
use super::{Settings, Strategy};
use crate::architecture::Stage;
use crate::tensor::{product, shard_elements};
use crate::{Architecture, Tensor, UnitKind};

/// The elements of some tensors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Elements {
    pub(super) whole: u64,
    /// On each rank, padding included.
    pub(super) shard: u64,
    /// In the largest of the tensors.
    pub(super) largest: u64,
}

/// The tensors that are gathered together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Group {
    pub(super) base: Elements,
    pub(super) adapter: Elements,
    pub(super) stages: Vec<(Stage, Trained)>,
}

/// A model's groups. One that the strategy does not form is empty.
#[derive(Debug, Default)]
pub(super) struct Groups {
    pub(super) root: Group,
    pub(super) embedding: Group,
    pub(super) head: Group,
    pub(super) layers: Vec<Group>,
    pub(super) towers: Vec<Group>,
}

impl Elements {
    fn add(&mut self, shape: &[u64], settings: &Settings) {
        let whole = product(shape);
        // Only FSDP2 shards by rows. The others cut flat buffers, with next to no padding.
        let shard = match settings.strategy {
            Strategy::Fsdp2 => shard_elements(shape, settings.shards),
            _ => whole.div_ceil(u64::from(settings.shards.max(1))),
        };
        *self = self.and(Self { whole, shard, largest: whole });
    }

    pub(super) fn and(self, other: Self) -> Self {
        Self {
            whole: self.whole.saturating_add(other.whole),
            shard: self.shard.saturating_add(other.shard),
            largest: self.largest.max(other.largest),
        }
    }

    /// All ranks' shards together.
    pub(super) fn padded(self, settings: &Settings) -> u64 {
        self.shard.saturating_mul(u64::from(settings.shards.max(1)))
    }
}

impl Group {
    fn add(&mut self, tensor: &Tensor, settings: &Settings) {
        let before = self.trained(settings).whole;
        self.base.add(&tensor.shape, settings);
        let lora = tensor.lora_shapes(settings.lora_rank);
        lora.iter().flatten().for_each(|shape| self.adapter.add(shape, settings));
        let gradient = settings.compute.bytes(self.trained(settings).whole - before);
        if let Some((_, trained)) = tensor.stage.and_then(|stage| self.stages.get_mut(stage)) {
            trained.gradient += gradient;
            if lora.is_some() {
                trained.lora_ranks += u64::from(settings.lora_rank);
            }
        }
    }

    pub(super) fn all(&self) -> Elements {
        self.base.and(self.adapter)
    }

    pub(super) fn trained(&self, settings: &Settings) -> Elements {
        if settings.trains_base() { self.base } else { self.adapter }
    }

    /// Its bytes while gathered.
    pub(super) fn gathered(&self, settings: &Settings) -> Bytes {
        settings.compute.bytes(self.all().padded(settings))
    }
}

impl Groups {
    pub(super) fn new(architecture: &Architecture, settings: &Settings) -> Self {
        let mut groups = Self::default();
        let flat_root = settings.strategy == Strategy::Fsdp1;
        // ZeRO 3 gathers by module, so the head never waits in a root.
        let own_head = settings.strategy == Strategy::Zero3 || settings.separate_head && !flat_root;
        for unit in &architecture.units {
            let stages = unit.stages.iter().map(|&stage| (stage, Trained::default())).collect();
            let mut own = Group { stages, ..Group::default() };
            for tensor in &unit.tensors {
                let group = match unit.kind {
                    UnitKind::Layer | UnitKind::Tower => &mut own,
                    UnitKind::Embedding if !flat_root => &mut groups.embedding,
                    UnitKind::Root if own_head && tensor.name == architecture.head => {
                        &mut groups.head
                    }
                    UnitKind::Embedding | UnitKind::Root => &mut groups.root,
                };
                group.add(tensor, settings);
            }
            match unit.kind {
                UnitKind::Layer => groups.layers.push(own),
                UnitKind::Tower => groups.towers.push(own),
                UnitKind::Embedding | UnitKind::Root => {}
            }
        }
        groups
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Group> {
        [&self.root, &self.embedding, &self.head]
            .into_iter()
            .chain(&self.layers)
            .chain(&self.towers)
    }

    /// The sum of `part` over all groups.
    pub(super) fn sum(&self, part: impl Fn(&Group) -> Elements) -> Elements {
        self.iter().map(part).fold(Elements::default(), Elements::and)
    }
}
