//! What a framework holds around a model's passes: to sync it, to generate with it, or to distil.

use shardlock_core::Bytes;

use super::sized::{CostKind, End, SizedModel};
use crate::memory::{EngineSettings, Settings, Term, kv_per_token};
use crate::{Architecture, Dtype, UnitKind};

/// How a framework uses a model in the trainer, where that takes memory. The default takes none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extras<'a> {
    /// What a sync gathers at once.
    pub sync_gather: SyncGather,
    /// A sync may copy this rank's shard, as FSDP1's state dict does.
    pub sync_copies_shard: bool,
    /// The engine is outside the job, so a `generate` of this model stands for the sync to it.
    pub external_engine: bool,
    /// The tokens in the KV cache of a model that generates for itself, or 0.
    pub generate_tokens: u64,
    /// It gathers all of its weights to generate, as under `ds3_gather_for_generation`.
    pub generate_gathers_model: bool,
    /// It may be wrapped as one unit, so that a forward gathers all of it.
    pub single_unit: bool,
    /// A teacher whose logits, in this dtype, may stay while this model's loss is taken.
    pub teacher: Option<(&'a Architecture, Dtype)>,
}

/// What a sync gathers at once, beside the tensor that it is sending.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SyncGather {
    /// Nothing more.
    #[default]
    Tensor,
    /// One layer, and at the high end also all that is outside the layers and a second bucket, as
    /// under verl's `layered_summon`.
    Layered,
    /// One layer, or else all that is outside the layers.
    Unit,
    /// One of this many groups of layers, or else all that is outside the layers.
    Groups(u32),
    /// The whole model.
    Model,
}

/// The whole sizes of a model's weights.
struct Wholes {
    model: Bytes,
    largest_layer: Bytes,
    outside_layers: Bytes,
}

impl Wholes {
    fn new(architecture: &Architecture, dtype: Dtype) -> Self {
        let model = dtype.bytes(architecture.parameters());
        let layers = architecture.units.iter().filter(|unit| unit.kind == UnitKind::Layer);
        let layers = layers.map(|layer| dtype.bytes(layer.parameters()));
        Self {
            model,
            largest_layer: layers.clone().max().unwrap_or_default(),
            outside_layers: model - layers.sum(),
        }
    }
}

impl SizedModel {
    /// Adds `extras` to the costs of this [trainer](Self::trainer). What only may be held is added
    /// at the high end alone.
    pub fn add_extras(
        &mut self,
        architecture: &Architecture,
        settings: &Settings,
        extras: &Extras<'_>,
        end: End,
    ) {
        if *extras == Extras::default() {
            return;
        }
        let wholes = Wholes::new(architecture, settings.storage);
        let syncs: &[CostKind] = if extras.external_engine {
            &[CostKind::Generate]
        } else {
            &[CostKind::Sync, CostKind::SyncAdapter]
        };
        let gathered = sync_gathered(architecture, &wholes, extras.sync_gather, end);
        for &work in syncs {
            self.add(work, Term::SyncWeights, gathered);
        }
        if extras.generate_tokens > 0 {
            let per_token = kv_per_token(architecture, &EngineSettings::default());
            self.add(CostKind::Generate, Term::KvCache, per_token * extras.generate_tokens);
        }
        if extras.generate_gathers_model {
            self.add(CostKind::Generate, Term::GatheredUnits, wholes.model);
        } else if extras.generate_tokens > 0 && settings.strategy.shards_weights() {
            self.add(CostKind::Generate, Term::GatheredUnits, wholes.outside_layers);
        }
        if end == End::Low {
            return;
        }

        for &work in syncs {
            if extras.sync_gather == SyncGather::Layered {
                self.add(work, Term::SyncBucket, settings.sync_bucket);
            }
            if extras.sync_copies_shard {
                let shard = architecture.size(settings.storage, settings.shards).shard;
                self.add(work, Term::StateDictCopy, shard);
            }
        }
        if extras.single_unit {
            self.add(CostKind::Forward, Term::GatheredUnits, wholes.model);
        }
        if let Some((teacher, dtype)) = extras.teacher {
            let tokens = settings.parallel_dims().tokens_per_rank(settings.backward_tokens);
            let logits = dtype.bytes(teacher.dimensions.vocabulary) * tokens;
            self.add(CostKind::Backward, Term::TeacherLogits, logits);
        }
    }

    /// Makes this [engine](Self::engine) generate beside the fp32 master weights of its actor, which
    /// `shards` ranks share. Offloading DeepSpeed's optimizer by hand may leave them on the GPU.
    pub fn add_master_weights(&mut self, architecture: &Architecture, shards: u32, end: End) {
        if end == End::High {
            let master = architecture.size(Dtype::F32, shards).shard;
            self.add(CostKind::Generate, Term::MasterWeights, master);
        }
    }
}

fn sync_gathered(
    architecture: &Architecture,
    wholes: &Wholes,
    gather: SyncGather,
    end: End,
) -> Bytes {
    match gather {
        SyncGather::Tensor => Bytes::ZERO,
        SyncGather::Layered if end == End::Low => wholes.largest_layer,
        SyncGather::Layered => wholes.largest_layer + wholes.outside_layers,
        SyncGather::Unit => wholes.largest_layer.max(wholes.outside_layers),
        SyncGather::Groups(groups) => {
            let layers = architecture.dimensions.layers.max(1).div_ceil(groups.max(1).into());
            (wholes.largest_layer * layers).max(wholes.outside_layers)
        }
        SyncGather::Model => wholes.model,
    }
}
