//! What an executor is told about a job, and the checks that it hangs together.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use shardlock_core::{
    Allocator, Bytes, Division, ModelId, ModelSpec, Names, Part, Pool, Role, Spec,
};
use shardlock_model::layout::{Layout, Partition};
use shardlock_model::memory::{EngineSettings, Settings};
use shardlock_model::spec::{End, EnginePurpose, SizedModel};
use shardlock_model::{Architecture, Dimensions, Dtype, Tensor};

use crate::checkpoint::Checkpoints;
use crate::error::{Error, Result, invalid, text};
use crate::source::{Initial, Source};

/// A job: what the machine is told, and what the bytes are. Every rank is given the same.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    /// The pools and sizes, the latter from [`shardlock_model::layout`]. Ranks are numbered pool by
    /// pool. The executor replaces each pool's granule by its GPU's.
    pub spec: Spec,
    /// The names of the models and adapters.
    pub names: Names,
    /// One for each model of the spec.
    pub models: Vec<Model>,
    /// Where `save` and `resume` work.
    pub checkpoints: Option<Checkpoints>,
}

/// The tensors of one model or engine.
#[derive(Clone)]
#[non_exhaustive]
pub struct Model {
    /// Its weights, without adapters.
    pub architecture: Architecture,
    /// Their first values, which must be the same on every rank. Nothing compares them.
    pub source: Arc<dyn Source>,
    /// The dtype that they are kept in.
    pub storage: Dtype,
    /// The dtype that passes get them in.
    pub compute: Dtype,
    /// The rank and first values of each adapter. An engine has the one that its actor trains.
    pub adapters: Vec<(u32, Arc<dyn Source>)>,
    /// What the product of its own adapter's `B` and `A` is multiplied by: PEFT's `lora_alpha / r`.
    /// `merge`, `unmerge` and a `sync` to a frozen model need it. A wrong one would go unnoticed, so
    /// there is no default.
    pub lora_scale: Option<f32>,
    /// The norm that `clip` limits the gradients to. With one, a step without a clip is refused.
    pub clip: Option<f32>,
}

impl Model {
    /// A trained or frozen model, with a new adapter if `settings` has a rank for one.
    pub fn new(architecture: Architecture, settings: &Settings, source: Arc<dyn Source>) -> Self {
        let Settings { storage, compute, lora_rank, .. } = *settings;
        let adapter = (lora_rank > 0).then(|| (lora_rank, Arc::new(Initial(0)) as _));
        Self {
            architecture,
            source,
            storage,
            compute,
            adapters: Vec::from_iter(adapter),
            lora_scale: None,
            clip: None,
        }
    }

    /// An engine with the tensors and source of `served`.
    pub fn engine(served: &Self, settings: &EngineSettings) -> Self {
        let EngineSettings { dtype, lora_rank, .. } = *settings;
        let settings = Settings::default().with(|it| {
            it.storage = dtype;
            it.compute = dtype;
            it.lora_rank = lora_rank;
        });
        Self::new(served.architecture.clone(), &settings, served.source.clone())
    }

    /// The layout of `part`, and where its first values come from.
    pub(crate) fn part(&self, spec: &ModelSpec, part: Part) -> (Layout, Option<Arc<dyn Source>>) {
        let shards = Partition::Shards(spec.shards);
        let lora = |&(rank, _): &(u32, _)| self.architecture.lora(rank);
        match part {
            Part::Weights if spec.is_engine() => {
                let adapter = self.adapters.first().map(lora);
                let tensors = std::iter::once(&self.architecture).chain(&adapter);
                let layout =
                    Layout::new(tensors, Partition::TensorParallel(spec.shards), self.storage);
                (layout, Some(Arc::new(Served(self.source.clone()))))
            }
            Part::Weights => {
                (Layout::new([&self.architecture], shards, self.storage), Some(self.source.clone()))
            }
            Part::Adapter(id) => {
                let adapter = self.adapters.get(id.index());
                let layout = Layout::new(&adapter.map(lora), shards, self.storage);
                (layout, adapter.map(|(_, source)| source.clone()))
            }
            Part::Grads => (self.part(spec, spec.trained_part()).0.typed(Dtype::F32), None),
            Part::Optimizer => (self.part(spec, spec.trained_part()).0.moments(), None),
            _ => (Layout::new([], shards, self.storage), None),
        }
    }
}

/// An engine's source: the base model, with an adapter that changes nothing.
struct Served(Arc<dyn Source>);

impl Source for Served {
    fn read(
        &self,
        tensor: &Tensor,
        elements: Range<u64>,
        dtype: Dtype,
        into: &mut [u8],
    ) -> Result<()> {
        let source = if tensor.name.contains(".lora_") { &Initial(0) } else { &*self.0 };
        source.read(tensor, elements, dtype, into)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Model").field(&self.architecture.model_type).field(&self.storage).finish()
    }
}

impl Setup {
    /// A job on one pool, with no models yet.
    pub fn colocated(pool: Pool) -> Self {
        Self::new(Spec::colocated(pool), Names::default(), Vec::new())
    }

    /// A job whose spec was made elsewhere, such as from a job file.
    pub fn new(spec: Spec, names: Names, models: Vec<Model>) -> Self {
        Self { spec, names, models, checkpoints: None }
    }

    /// Adds a model to the first pool. If it has an adapter, that is named `lora`.
    pub fn add_model(
        &mut self,
        name: &str,
        role: Role,
        architecture: &Architecture,
        settings: &Settings,
        source: Arc<dyn Source>,
    ) -> Result<ModelId> {
        let settings = &settings.with(|it| it.trained = role.is_trained());
        let adapter = (settings.lora_rank > 0).then_some((role, settings.lora_rank));
        let sized =
            SizedModel::trainer(role, architecture, settings, Allocator::Exact, adapter.as_slice());
        let model = Model::new(architecture.clone(), settings, source);
        let id = self.add(name, sized.map_err(text)?.spec, model)?;
        if adapter.is_some() {
            self.names.add_adapter(id, "lora").map_err(text)?;
        }
        Ok(id)
    }

    /// Adds an engine for the actor that it `serves` to the first pool.
    pub fn add_engine(
        &mut self,
        name: &str,
        serves: ModelId,
        settings: &EngineSettings,
    ) -> Result<ModelId> {
        let Some(served) = self.models.get(serves.index()) else {
            return invalid(format!("add the actor before `{name}`, which serves it"));
        };
        let architecture = &served.architecture;
        let ranks = settings.parallel_dims().head_ranks();
        if !architecture.head_divisions(ranks).all(Division::divides) {
            let Dimensions { heads, kv_heads, .. } = architecture.dimensions;
            return invalid(format!(
                "`{name}` cannot split {heads} attention heads and {kv_heads} KV heads among \
                 {ranks} ranks; choose another `tensor_parallel`"
            ));
        }
        let settings = &settings.with(|it| it.lora_rank = self.trained_rank(serves));
        let purpose = EnginePurpose::Rollout(serves);
        let sized =
            SizedModel::engine(purpose, architecture, settings, Allocator::Exact, End::High);
        self.add(name, sized.map_err(text)?.spec, Model::engine(served, settings))
    }

    /// The rank of the adapter that `model` trains, or 0.
    pub(crate) fn trained_rank(&self, model: ModelId) -> u32 {
        let own = self.spec.model(model).and_then(ModelSpec::own_adapter);
        let adapter = own.and_then(|own| self.models.get(model.index())?.adapters.get(own.index()));
        adapter.map_or(0, |&(rank, _)| rank)
    }

    /// What changes the numbers, and is not in the spec.
    pub(super) fn arithmetic(&self) -> String {
        let models = self.models.iter().map(|it| (it.storage, it.compute, it.clip, it.lora_scale));
        format!("{:?}", Vec::from_iter(models))
    }

    fn add(&mut self, name: &str, spec: ModelSpec, model: Model) -> Result<ModelId> {
        self.names.add_model(name).map_err(|error| Error::Invalid(format!("{name:?}: {error}")))?;
        self.models.push(model);
        self.spec.add(spec).map_err(text)
    }

    /// Refuses what the machine would not notice.
    pub(super) fn validate(&self, ranks: usize) -> Result<()> {
        let wanted: u64 = self.spec.pools.iter().map(|pool| u64::from(pool.ranks)).sum();
        if wanted != ranks as u64 {
            return invalid(format!("the job has {wanted} ranks, but {ranks} were started"));
        }
        if self.models.len() != self.spec.models.len() {
            return invalid("the setup needs one `Model` for each model of its spec");
        }
        for ((id, spec), model) in self.spec.each_model().zip(&self.models) {
            let name = self.names.show(&id);
            let ranks = self.spec.pools.get(spec.pool.index()).map_or(0, |pool| pool.ranks);
            if !ranks.is_multiple_of(spec.shards) {
                return invalid(format!(
                    "`{name}`: {ranks} ranks do not divide into groups of {}",
                    spec.shards
                ));
            }
            let sizes = &spec.sizes;
            let foreign = [
                ("preallocates", spec.preallocates),
                ("host_optimizer", sizes.host_optimizer + sizes.built_host_optimizer > Bytes::ZERO),
                ("backups", spec.backups > 0 && spec.swaps_into.is_none()),
                ("swaps_into", spec.swaps_into.is_some()),
            ];
            if let Some((field, _)) = foreign.into_iter().find(|&(_, is_set)| is_set) {
                return invalid(format!(
                    "`{name}`: this executor cannot run a model with `{field}`"
                ));
            }
            if model.clip.is_some_and(|norm| norm.is_nan() || norm <= 0.0) {
                return invalid(format!("`{name}`: the norm to clip to must be above zero"));
            }
            if model.lora_scale.is_some_and(|scale| !scale.is_finite()) {
                return invalid(format!("`{name}`: `lora_scale` must be a finite number"));
            }
        }
        Ok(())
    }
}

/// Refuses a part whose size in the spec is not what the executor would allocate.
pub(super) fn check_size(name: impl fmt::Display, told: Bytes, layout: &Layout) -> Result<()> {
    match layout.bytes() {
        // A frozen model has no gradients or moments, and a KV pool has no tensors.
        real if real == told || told == Bytes::ZERO || layout.tensors().is_empty() => Ok(()),
        real => invalid(format!(
            "`{name}` takes {} bytes, but the spec says {}; take sizes from `shardlock_model::layout`",
            real.0, told.0
        )),
    }
}
