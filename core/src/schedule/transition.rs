//! Everything that can happen to a job, and the phases that its work belongs to.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{AdapterId, HostCopy, ModelId, ModelSpec, Part, PartId, PhaseId, Role, Spec};

/// One move or one piece of work. Each variant's doc begins with its text form, which
/// [`Names`](crate::Names) reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)] // Fields are described with their variant.
pub enum Transition {
    /// `load M [by=first|all|shard]`: meta to host, from the source.
    Load { model: ModelId, by: HostCopy },
    /// `shard M`: whole, or meta, to one shard per rank. Frees the whole copy.
    Shard(ModelId),
    /// `fill M`: writes the source's values into parameters sharded from meta.
    Fill(ModelId),
    /// `tie M`: ties again what sharding from meta separated.
    Tie(ModelId),
    /// `onload M.P [async] [host=keep|drop]`: host to GPU, keeping the extent. `keep_host`
    /// overrides what the pool's allocator does with the host copy.
    Onload { target: Target, asynchronous: bool, keep_host: Option<bool> },
    /// `offload M.P [async]`: GPU to host. A part with a host copy only frees the GPU.
    Offload { target: Target, asynchronous: bool },
    /// `gather M`: the whole model on every GPU, beside its shard.
    Gather(ModelId),
    /// `reshard M`: frees what `gather` took.
    Reshard(ModelId),
    /// `discard M.P`: to meta.
    Discard(Target),
    /// `build-optimizer M`: binds an optimizer to the parameters as they are now.
    BuildOptimizer(ModelId),
    /// `reset-optimizer M`: clears the optimizer's state on purpose.
    ResetOptimizer(ModelId),
    /// `start E [weights=dummy]`: leaves the engine awake, with the source's or undefined weights.
    Start { engine: ModelId, dummy: bool },
    /// `sleep E [level=1|2]`: frees the GPU. `deep` is level 2, which drops the weights.
    Sleep { engine: ModelId, deep: bool },
    /// `wake E[.weights|.kv] [host=keep|drop]`: a bare engine wakes both.
    Wake { target: Target, keep_host: Option<bool> },
    /// `wait [M.P]`: finishes pending copies, saves and generations.
    Wait(Option<Target>),
    /// `trim`: gives cached blocks back to the driver.
    Trim,
    /// `sync M E [only=adapter|weights] [keep-kv] [via=host]`: writes the weights of an engine, or
    /// of a frozen model.
    Sync { from: ModelId, to: ModelId, options: SyncOptions },
    /// `generate E`: makes a training batch. An actor can also generate for itself.
    Generate(ModelId),
    /// `validate E`: generates without making a batch. Of a critic, it is a pass whose values
    /// no update uses.
    Validate(ModelId),
    /// `forward M [adapter=NAME|off] [as=ROLE]`: a pass with no gradients. `purpose` declares
    /// whose result the caller means to compute.
    Forward { model: ModelId, adapter: AdapterChoice, purpose: Option<Role> },
    /// `backward M [adapter=NAME] [defer]`: forward and backward, accumulating gradients. `defer`
    /// leaves them whole and unreduced, as `no_sync` does, until a `backward` without it.
    Backward { model: ModelId, adapter: AdapterChoice, defer: bool },
    /// `clip M`: clips the gradients.
    Clip(ModelId),
    /// `step M`: updates the parameters and clears the gradients.
    Step(ModelId),
    /// `save M [async|staged]`: writes the trained parameters and the optimizer from where they are.
    Save { model: ModelId, mode: SaveMode },
    /// `resume M`: reads them back, as a new version.
    Resume(ModelId),
    /// `run PHASE`: a phase that the embedder declared.
    Run(PhaseId),
    /// `merge M`: adds the model's own adapter into its weights.
    Merge(ModelId),
    /// `unmerge M`: takes it out again.
    Unmerge(ModelId),
    /// `reload E [from=source|checkpoint]`: an engine reads its weights from disk: the source's, or
    /// what its actor last saved or resumed.
    Reload { engine: ModelId, checkpoint: bool },
    /// `rebuild-buffers M`: computes [derived buffers](ModelSpec::derived_buffers) again.
    RebuildBuffers(ModelId),
    /// `sleep E.weights|E.kv [level=1|2]`: a [`Sleep`](Self::Sleep) of one part alone.
    Release { part: PartId, deep: bool },
    /// `generate E async`: starts a batch. It holds the engine until `wait` or `abort`.
    GenerateAsync(ModelId),
    /// `abort E`: ends a generation in flight, if there is one, and makes no batch.
    Abort(ModelId),
    /// `backup M`: copies the parameters to the host, and keeps them on the GPU.
    Backup(ModelId),
    /// `pause M`: takes the model's whole process off the GPU, as torch_memory_saver does. That
    /// drops its gradients and gives back its cached blocks.
    Pause(ModelId),
    /// `unpause M`: brings back its parameters, its optimizer state and any gradient buffer.
    Unpause(ModelId),
    /// `offload M.P chunks=N [async]`: an [`Offload`](Self::Offload) of the part's last `chunks`
    /// [chunks](crate::Pool::offload_chunk). The part is of no use until an `onload` makes it whole.
    OffloadChunks { part: PartId, chunks: u16, asynchronous: bool },
}

/// What a move names: `M.P`, or a bare `M` for its weights and adapters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Target {
    /// The model.
    pub model: ModelId,
    /// One part, if it is not bare.
    pub part: Option<Part>,
}

impl Target {
    pub(crate) fn names(self, part: Part) -> bool {
        self.part.map_or(part.is_parameters(), |named| named == part)
    }
}

impl From<ModelId> for Target {
    fn from(model: ModelId) -> Self {
        Self { model, part: None }
    }
}

impl From<PartId> for Target {
    fn from(id: PartId) -> Self {
        Self { model: id.model, part: Some(id.part) }
    }
}

/// The options of `sync`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct SyncOptions {
    /// `only=adapter`: the engine keeps the base weights that it has.
    pub only_adapter: bool,
    /// `only=weights`: the adapter is not sent, so the engine gets it only if it is merged.
    pub only_weights: bool,
    /// `keep-kv`: the engine keeps its prefix cache.
    pub keep_kv: bool,
    /// `via=host`: the source may be on the host.
    pub via_host: bool,
}

impl SyncOptions {
    /// The options by their stored bit, so that a later one changes no stored `sync`.
    const fn by_bit(&mut self) -> [&mut bool; 4] {
        [&mut self.only_adapter, &mut self.only_weights, &mut self.keep_kv, &mut self.via_host]
    }
}

impl Serialize for SyncOptions {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bits = { *self }.by_bit().into_iter().rfold(0, |bits, on| bits << 1 | u32::from(*on));
        serializer.serialize_u32(bits)
    }
}

impl<'de> Deserialize<'de> for SyncOptions {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut options = Self::default();
        let mut bits = u32::deserialize(deserializer)?;
        for on in options.by_bit() {
            *on = bits & 1 == 1;
            bits >>= 1;
        }
        if bits == 0 { Ok(options) } else { Err(D::Error::custom("no such option")) }
    }
}

/// The adapter that a pass runs under.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum AdapterChoice {
    /// The one with the model's own role, if there is one.
    #[default]
    Own,
    /// None.
    Off,
    /// This one.
    Named(AdapterId),
}

impl AdapterChoice {
    /// The adapter that is on.
    pub fn of(self, model: &ModelSpec) -> Option<AdapterId> {
        match self {
            Self::Own => model.own_adapter(),
            Self::Off => None,
            Self::Named(id) => Some(id),
        }
    }

    /// Whose result such a pass computes. An actor without its adapter is its own reference.
    pub(crate) fn role(self, model: &ModelSpec) -> Role {
        match self {
            Self::Off if model.role == Role::Actor => Role::Reference,
            Self::Own | Self::Off => model.role,
            Self::Named(id) => model.adapters.get(id.index()).map_or(model.role, |a| a.role),
        }
    }
}

/// How a save treats its source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum SaveMode {
    /// Done when the transition is.
    #[default]
    Blocking,
    /// Holds its source until `wait`.
    Async,
    /// Copies its source to the host, and holds that copy until `wait` or the next save.
    Staged,
}

/// What a job is doing. It follows from the last piece of work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)] // The names say it.
pub enum Phase {
    #[default]
    Init,
    WeightSync,
    Rollout,
    Reward,
    OldLogProbs,
    ReferenceLogProbs,
    Values,
    CriticUpdate,
    ActorUpdate,
    Validation,
    Save,
    Resume,
    Custom(PhaseId),
}

impl Transition {
    /// `load M`.
    pub const fn load(model: ModelId) -> Self {
        Self::Load { model, by: HostCopy::WholePerGroup }
    }

    /// `onload M.P`.
    pub fn onload(target: impl Into<Target>) -> Self {
        Self::Onload { target: target.into(), asynchronous: false, keep_host: None }
    }

    /// `offload M.P`.
    pub fn offload(target: impl Into<Target>) -> Self {
        Self::Offload { target: target.into(), asynchronous: false }
    }

    /// `wake E.P`.
    pub fn wake(target: impl Into<Target>) -> Self {
        Self::Wake { target: target.into(), keep_host: None }
    }

    /// `sync M E`.
    pub fn sync(from: ModelId, to: ModelId) -> Self {
        Self::Sync { from, to, options: SyncOptions::default() }
    }

    /// `forward M`.
    pub const fn forward(model: ModelId) -> Self {
        Self::Forward { model, adapter: AdapterChoice::Own, purpose: None }
    }

    /// `backward M`.
    pub const fn backward(model: ModelId) -> Self {
        Self::Backward { model, adapter: AdapterChoice::Own, defer: false }
    }

    /// The model that it acts on; for a `sync`, the sender.
    pub const fn model(self) -> Option<ModelId> {
        match self {
            Self::Load { model, .. }
            | Self::Shard(model)
            | Self::Fill(model)
            | Self::Tie(model)
            | Self::Gather(model)
            | Self::Reshard(model)
            | Self::BuildOptimizer(model)
            | Self::ResetOptimizer(model)
            | Self::Start { engine: model, .. }
            | Self::Sleep { engine: model, .. }
            | Self::Sync { from: model, .. }
            | Self::Generate(model)
            | Self::Validate(model)
            | Self::Forward { model, .. }
            | Self::Backward { model, .. }
            | Self::Clip(model)
            | Self::Step(model)
            | Self::Save { model, .. }
            | Self::Resume(model)
            | Self::Merge(model)
            | Self::Unmerge(model)
            | Self::Reload { engine: model, .. }
            | Self::RebuildBuffers(model)
            | Self::Release { part: PartId { model, .. }, .. }
            | Self::OffloadChunks { part: PartId { model, .. }, .. }
            | Self::GenerateAsync(model)
            | Self::Abort(model)
            | Self::Backup(model)
            | Self::Pause(model)
            | Self::Unpause(model) => Some(model),
            Self::Onload { target, .. }
            | Self::Offload { target, .. }
            | Self::Discard(target)
            | Self::Wake { target, .. }
            | Self::Wait(Some(target)) => Some(target.model),
            Self::Wait(None) | Self::Trim | Self::Run(_) => None,
        }
    }

    /// The model that makes a training batch, if this is a `generate`, with or without `async`.
    pub const fn generator(self) -> Option<ModelId> {
        match self {
            Self::Generate(model) | Self::GenerateAsync(model) => Some(model),
            _ => None,
        }
    }

    /// The engine, if this gives one an adapter and leaves it the base weights that it has.
    pub(crate) fn adapter_receiver(self, spec: &Spec) -> Option<ModelId> {
        match self {
            Self::Sync { to, options, .. } if options.only_adapter => Some(to),
            // The checkpoint of a model with an adapter holds nothing else.
            Self::Reload { engine, checkpoint: true } => {
                spec.model(spec.model(engine)?.serves?)?.own_adapter().map(|_| engine)
            }
            _ => None,
        }
    }

    /// The phase that this work belongs to. A move has none.
    pub fn phase(self, spec: &Spec) -> Option<Phase> {
        Some(match self {
            Self::Sync { .. } | Self::Merge(_) | Self::Unmerge(_) | Self::Reload { .. } => {
                Phase::WeightSync
            }
            Self::Generate(_) | Self::GenerateAsync(_) => Phase::Rollout,
            Self::Validate(_) => Phase::Validation,
            Self::Forward { model, adapter, purpose } => {
                match purpose.unwrap_or(adapter.role(spec.model(model)?)) {
                    Role::Actor | Role::Rollout => Phase::OldLogProbs,
                    Role::Reference | Role::Teacher => Phase::ReferenceLogProbs,
                    Role::Critic => Phase::Values,
                    Role::Reward => Phase::Reward,
                }
            }
            Self::Backward { model, .. } | Self::Clip(model) | Self::Step(model) => {
                match spec.model(model)?.role {
                    Role::Critic => Phase::CriticUpdate,
                    _ => Phase::ActorUpdate,
                }
            }
            Self::Save { .. } => Phase::Save,
            Self::Resume(_) => Phase::Resume,
            Self::Run(phase) => Phase::Custom(phase),
            _ => return None,
        })
    }
}
