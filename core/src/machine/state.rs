//! Everything that a verdict can depend on.
//!
//! Nothing here counts without bound: versions are reduced to where values came from and how far
//! an engine lags. A job therefore has finitely many states, and all of its steps can be checked.

use serde::{Deserialize, Serialize};

use crate::format::tables::by_id;
use crate::limits::{MODELS_MAX, POOLS_MAX};
use crate::machine::packed::PartStates;
use crate::{Bytes, ModelId, ModelSpec, Part, PartId, Spec, SyncOptions};

/// Where a part is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Placement {
    /// Nowhere: it has a shape and no storage.
    Meta,
    /// On the host. Its first chunks may [still be on the GPU](PartState::absent_chunks).
    Cpu(HostCopy),
    /// One shard on each GPU.
    ShardedGpu,
    /// All of it on each GPU.
    FullGpu,
}

/// What the host holds of a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum HostCopy {
    /// All of it, on the first rank of each shard group (`by=first`).
    WholePerGroup,
    /// All of it, on every rank (`by=all`).
    Whole,
    /// Each rank's own rows (`by=shard`).
    Shard,
}

/// What a GPU holds of a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CardCopy {
    /// This rank's rows.
    Shard,
    /// All of a replicated model.
    Whole,
    /// This rank's rows, and a gathered copy of all of them.
    Gathered,
}

/// Where the values in a part came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Contents {
    /// Never written, dropped, or half written.
    #[default]
    Undefined,
    /// The model's source. For gradients or optimizer state, an allocation that nothing has used.
    Source,
    /// Training, and this is the only copy.
    Trained,
    /// Somewhere that still has them: a checkpoint, or the model that was synced.
    Copied,
}

/// Work on a part that goes on until `wait`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Pending {
    /// A copy to the GPU.
    Onload {
        /// Whether the host copy outlives it.
        keep_host: bool,
    },
    /// A copy to the host, after which the GPU is freed.
    Offload,
    /// A save that reads the part in place.
    Save,
    /// A generation, which reads an engine's weights and fills its KV pool.
    Generate,
}

/// The state of one part. The default is meta.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PartState {
    /// What the GPU holds.
    pub card: Option<CardCopy>,
    /// What the host holds. A write on the GPU frees this copy, so it is always current.
    pub host: Option<HostCopy>,
    /// Where the values came from.
    pub contents: Contents,
    /// What `wait` has yet to finish.
    pub pending: Option<Pending>,
    /// If it has left the GPU only in part, how many of its last chunks have. The others are still
    /// there, although `card` is `None`. While a copy is pending, these are the chunks under way.
    #[serde(skip)]
    pub absent_chunks: u16,
    /// If the host's copy is only of its last chunks, how many.
    #[serde(skip)]
    pub host_chunks: u16,
}

impl PartState {
    pub(crate) const META: Self = Self {
        card: None,
        host: None,
        contents: Contents::Undefined,
        pending: None,
        absent_chunks: 0,
        host_chunks: 0,
    };

    /// Where the part is, or will be once a pending copy ends.
    pub const fn placement(self) -> Placement {
        match (self.card, self.host) {
            (None, None) => Placement::Meta,
            (None, Some(copy)) => Placement::Cpu(copy),
            (_, Some(copy)) if matches!(self.pending, Some(Pending::Offload)) => {
                Placement::Cpu(copy)
            }
            (Some(CardCopy::Shard), _) => Placement::ShardedGpu,
            (Some(_), _) => Placement::FullGpu,
        }
    }

    /// Whether it has storage anywhere.
    pub const fn exists(self) -> bool {
        self.card.is_some() || self.host.is_some()
    }

    /// Whether it is on the GPU and not leaving.
    pub const fn is_on_card(self) -> bool {
        matches!(self.placement(), Placement::ShardedGpu | Placement::FullGpu)
    }

    /// Whether some of it is on the GPU and some is not, or will be so once a pending copy ends.
    pub const fn is_split(self) -> bool {
        self.absent_chunks > 0 && !self.is_on_card()
    }

    /// Whether it takes any GPU memory.
    pub const fn holds_card(self) -> bool {
        self.card.is_some() || self.absent_chunks > 0
    }

    /// The state once the host's copy is freed.
    pub(crate) const fn without_host(self) -> Self {
        Self { host: None, host_chunks: 0, ..self }
    }

    /// For gradients or optimizer state, whether it is more than an allocation.
    pub(crate) const fn has_values(self) -> bool {
        self.exists() && !matches!(self.contents, Contents::Source)
    }

    /// The state after its values are rewritten where they are.
    pub(crate) const fn written(self, contents: Contents) -> Self {
        let state = Self { contents, ..self };
        if self.card.is_some() { state.without_host() } else { state }
    }
}

/// Whether an optimizer points at the parameters that the model has now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Binding {
    #[default]
    None,
    Live,
    Stale,
}

/// What the newest checkpoint holds of the optimizer's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum SavedOptimizer {
    /// All that there was. A checkpoint of an earlier run is taken to be like this.
    #[default]
    Whole,
    /// Nothing, and nothing is missing: no optimizer had been built.
    NeverBuilt,
    /// Nothing, because the state had been thrown away.
    Dropped,
}

/// How many batches were trained since some values were taken from an actor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Lag {
    /// Stops one past the engine's `max_lag`.
    pub(crate) batches: u8,
    /// The current batch is among them, so further steps on it add nothing.
    pub(crate) counts_current: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct ModelState {
    pub(crate) parts: PartStates,
    /// Host memory per node under a staged save.
    pub(crate) staged: Bytes,
    pub(crate) optimizer: Binding,
    /// Saved optimizer state was thrown away, and has been neither resumed nor reset.
    pub(crate) optimizer_dropped: bool,
    pub(crate) untied: bool,
    pub(crate) buffers_lost: bool,
    /// Its weights have its adapter added in. For an engine: they are not its actor's plain base.
    pub(crate) merged: bool,
    pub(crate) grads_unreduced: bool,
    pub(crate) grads_clipped: bool,
    /// It has moved on from its source.
    pub(crate) trained: bool,
    /// It has moved on from the weights that it had when the current batch was made.
    pub(crate) changed_in_batch: bool,
    pub(crate) started: bool,
    /// An engine's weights. Counted before `start` too, since that loads the source.
    pub(crate) lag: Lag,
    /// The oldest entry of an engine's prefix cache.
    pub(crate) cache: Option<Lag>,
    /// For an engine, the newest checkpoint of its actor.
    pub(crate) checkpoint: Option<Lag>,
    /// Its gradients are of the weights that a `resume` has since replaced.
    #[serde(skip)]
    pub(crate) grads_stale: bool,
    /// It was resumed with no optimizer to take the checkpoint's optimizer state.
    #[serde(skip)]
    pub(crate) optimizer_unread: bool,
    #[serde(skip)]
    pub(crate) saved_optimizer: SavedOptimizer,
    /// Its process is off the GPU, with every model that swaps into it.
    #[serde(skip)]
    pub(crate) paused: bool,
}

impl ModelState {
    pub(crate) fn part(&self, part: Part) -> PartState {
        self.parts.get(part)
    }

    pub(crate) fn is_generating(&self) -> bool {
        self.part(Part::Kv).pending == Some(Pending::Generate)
    }

    /// Everything of an engine's that ages as its actor trains.
    pub(crate) fn lags(&mut self) -> impl Iterator<Item = &mut Lag> {
        core::iter::once(&mut self.lag).chain(&mut self.cache).chain(&mut self.checkpoint)
    }

    /// Whether a sync from this model would carry nothing of its training.
    pub(crate) fn sends_source(&self, spec: &ModelSpec, options: SyncOptions) -> bool {
        let is_plain_base = spec.own_adapter().is_some()
            && !self.merged
            && self.part(Part::Weights).contents == Contents::Source;
        !self.trained || options.only_weights && is_plain_base
    }
}

/// The state of a job. Machines with equal specs and equal states give equal verdicts from then
/// on, so this is the key for exploring a schedule.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct State {
    pub(crate) models: heapless::Vec<ModelState, MODELS_MAX>,
    pub(crate) has_batch: bool,
    /// A `validate` has made samples, which a reward model may score.
    pub(crate) has_validated: bool,
    /// Per pool, freed bytes that a caching allocator still holds.
    #[serde(with = "by_id")]
    pub(crate) cached: [Bytes; POOLS_MAX],
    /// Per pool, bytes that a backend should have freed and did not.
    #[serde(with = "by_id")]
    pub(crate) leaked: [Bytes; POOLS_MAX],
}

impl State {
    pub(crate) fn new(spec: &Spec) -> Self {
        let models = spec.models.iter().map(|_| ModelState::default()).collect();
        Self { models, ..Self::default() }
    }

    /// The state of one part; meta, for one that the job does not have.
    pub fn part(&self, id: PartId) -> PartState {
        self.models.get(id.model.index()).map_or(PartState::META, |model| model.part(id.part))
    }

    pub(crate) fn model_mut(&mut self, id: ModelId) -> Option<&mut ModelState> {
        self.models.get_mut(id.index())
    }
}
