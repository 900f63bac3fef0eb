//! What a framework holds around a model's passes: to sync it, to generate with it, or to distil.

use shardlock_core::Bytes;

use super::sized::{CostKind, End, SizedModel};
use crate::memory::{
    EngineSettings, Logprob, Quantization, Settings, Strategy, Term, held_bytes, kv_per_token,
    pinned_bytes, working,
};
use crate::{Architecture, Dtype, Tensor, Unit, UnitKind};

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
    /// Those of them that are prompts, and pass through the model in one forward; or 0.
    pub prefill_tokens: u64,
    /// It gathers all of its weights to generate, as under `ds3_gather_for_generation`.
    pub generate_gathers_model: bool,
    /// It may be wrapped as one unit, so that a forward gathers all of it.
    pub single_unit: bool,
    /// A teacher whose logits, in this dtype, may stay while this model's loss is taken.
    pub teacher: Option<(&'a Architecture, Dtype)>,
    /// A gather makes a second whole copy, as verl does to send the base under an adapter.
    pub gather_copies_model: bool,
    /// Its shards stay where FSDP1 first put them, and pin the segments that they were cut from.
    pub pins_segments: bool,
    /// Its FSDP1 root stays gathered after a forward.
    pub root_stays_gathered: bool,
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
    /// A unit at a time, from which FSDP1's state dict keeps a copy of this rank's shard.
    StateDict,
}

/// The whole sizes of a model's weights.
struct Wholes {
    model: Bytes,
    largest_layer: Bytes,
    largest_tensor_of_layer: Bytes,
    outside_layers: Bytes,
}

impl Wholes {
    fn new(architecture: &Architecture, dtype: Dtype, quantization: Option<Quantization>) -> Self {
        let bytes = |unit: &Unit| -> Bytes {
            let tensors = unit.tensors.iter();
            tensors
                .map(|it| held_bytes(architecture, quantization, dtype, unit, it, it.elements()))
                .sum()
        };
        let model: Bytes = architecture.units.iter().map(bytes).sum();
        let layers = architecture.units.iter().filter(|unit| unit.kind == UnitKind::Layer);
        let tensors = layers.clone().flat_map(|layer| &layer.tensors);
        let largest_tensor = tensors.map(Tensor::elements).max().unwrap_or(0);
        let layers = layers.map(bytes);
        Self {
            model,
            largest_layer: layers.clone().max().unwrap_or_default(),
            largest_tensor_of_layer: dtype.bytes(largest_tensor),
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
        if *extras == Extras::default() && settings.sync_bucket == Bytes::ZERO {
            return;
        }
        let wholes = Wholes::new(architecture, settings.storage, settings.quantization);
        let syncs: &[CostKind] = if extras.external_engine {
            &[CostKind::Generate]
        } else {
            &[CostKind::Sync, CostKind::SyncAdapter]
        };
        let gathered = sync_gathered(architecture, &wholes, extras.sync_gather, end);
        for &work in syncs {
            self.add(work, Term::SyncWeights, gathered);
        }
        if extras.sync_gather == SyncGather::StateDict {
            self.add_state_dict(&wholes, extras, end);
        }
        self.add_lasting(architecture, settings, extras, end);
        if extras.gather_copies_model {
            // The unit that `reshape` stands for is freed by then.
            let mut copy = wholes.model - self.cost(CostKind::Reshape).buffers;
            if end == End::Low {
                // It is made a tensor at a time, which may fill the pinned segments.
                copy -= self.lasting_bytes(Term::PinnedSegments);
            }
            self.add(CostKind::GatherOrStart, Term::SecondBase, copy);
        }
        if extras.generate_tokens > 0 {
            let per_token = kv_per_token(architecture, &EngineSettings::default());
            self.add(CostKind::Generate, Term::KvCache, per_token * extras.generate_tokens);
            // The prompts' forward has the room of the completions' cache, and makes no logits.
            let completions = extras.generate_tokens.saturating_sub(extras.prefill_tokens);
            let prefill = settings.with(|it| {
                it.forward_tokens = extras.prefill_tokens;
                it.logit_tokens = Some(0);
                it.trained = false;
            });
            let beyond = working(architecture, &prefill).forward - per_token * completions;
            self.add(CostKind::Generate, Term::LayerActivations, beyond);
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
            if extras.sync_gather == SyncGather::StateDict {
                let bucket = [(Term::SyncBucket, settings.sync_bucket)];
                self.raise(work, &bucket);
                continue;
            }
            if extras.sync_gather == SyncGather::Layered || work == CostKind::SyncAdapter {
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

    /// Taking the state dict and sending it are two moments, and a sync is charged the higher.
    /// If the shard is offloaded between them, the copy takes its place, and otherwise it stays.
    fn add_state_dict(&mut self, wholes: &Wholes, extras: &Extras<'_>, end: End) {
        let stays = extras.sync_copies_shard;
        let shards = u64::from(self.spec.shards.max(1));
        let shard_of = |whole: Bytes| Bytes(whole.0 / shards);
        // One rank has nothing to gather.
        let gathered = |whole: Bytes| if shards > 1 { whole } else { Bytes::ZERO };
        let layer = gathered(wholes.largest_layer);
        let root = gathered(wholes.outside_layers);

        // A tied head is copied under both of its names.
        let tied = if self.spec.tied { wholes.outside_layers } else { Bytes::ZERO };
        let copy = shard_of(wholes.model + tied);
        if stays {
            self.add(CostKind::Sync, Term::StateDictCopy, copy);
        }
        // Some frameworks take the state dict before they wake the engine.
        if !stays || end == End::High {
            let taking = [(Term::StateDictCopy, copy), (Term::SyncWeights, layer.max(root))];
            self.raise(CostKind::Sync, &taking);
        }

        // PEFT takes the state dict from inside the root, so only the layers are copied.
        let adapters: Bytes = self.spec.adapters.iter().map(|adapter| adapter.size.shard).sum();
        let copy = shard_of(wholes.model - wholes.outside_layers) + adapters;
        let tensor = gathered(wholes.largest_tensor_of_layer);
        let beside = if end == End::High { tensor + layer } else { tensor };
        let taking = [(Term::StateDictCopy, copy), (Term::SyncWeights, beside)];
        self.raise(CostKind::SyncAdapter, &taking);
        self.raise(CostKind::SyncAdapter, &[(Term::SyncWeights, root)]);
        if !extras.gather_copies_model {
            self.add(
                CostKind::GatherOrStart,
                Term::StateDictCopy,
                copy - self.cost(CostKind::Reshape).buffers,
            );
        }
    }

    fn add_lasting(
        &mut self,
        architecture: &Architecture,
        settings: &Settings,
        extras: &Extras<'_>,
        end: End,
    ) {
        if extras.pins_segments {
            // Tied weights cannot be built on meta. What a rank that builds on the host pins
            // depends on what it has cached before, so that counts only at the high end.
            let on_meta = architecture.ties.is_empty();
            let mut pinned = Bytes::ZERO;
            if on_meta {
                pinned = pinned_bytes(architecture, settings, true);
            }
            if end == End::High {
                pinned = pinned.max(pinned_bytes(architecture, settings, false));
            }
            self.lasting.push((Term::PinnedSegments, pinned));
        }
        if extras.root_stays_gathered {
            let root = Wholes::new(architecture, settings.compute, None).outside_layers;
            self.lasting.push((Term::GatheredRoot, root));
            self.remove(CostKind::Forward, Term::GatheredUnits, root);
        }
    }

    /// Makes this [engine](Self::engine) generate beside a segment that its actor's optimizer pins.
    /// The state is first allocated among the blocks that a backward has freed, smallest first. So
    /// the largest segments may be left mostly empty: that of the logits, or those of the gradients of
    /// the embedding and the head.
    pub fn add_optimizer_segment(&mut self, architecture: &Architecture, actor: &Settings) {
        let tokens = actor.backward_tokens.div_ceil(actor.sequence_parallel.max(1).into());
        let vocabulary = architecture.dimensions.vocabulary;
        let logits = match actor.logprob {
            Logprob::Chunked | Logprob::Tiled => Bytes::ZERO,
            Logprob::LogSoftmax | Logprob::Upcast => Dtype::F32.bytes(vocabulary) * tokens,
            Logprob::Fused | Logprob::ByRows => actor.compute.bytes(vocabulary) * tokens,
        };
        let dtype = if actor.strategy == Strategy::Ddp { actor.storage } else { actor.compute };
        let tables = dtype.bytes(vocabulary) * architecture.dimensions.hidden * 2;
        self.add(CostKind::Generate, Term::OptimizerSegment, logits.max(tables));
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

impl SyncGather {
    /// What it gathers of weights in `dtype`, beside the tensor that is being sent.
    pub(super) fn bytes(self, architecture: &Architecture, dtype: Dtype, end: End) -> Bytes {
        match self {
            Self::Tensor => Bytes::ZERO,
            _ => sync_gathered(architecture, &Wholes::new(architecture, dtype, None), self, end),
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
        SyncGather::Tensor | SyncGather::StateDict => Bytes::ZERO,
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
