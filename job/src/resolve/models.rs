//! Each `[models]` table: its role, its architecture, and its sizes at both ends.

use std::sync::Arc;

use shardlock_core::limits::{LAG_MAX, MODELS_MAX};
use shardlock_core::{Adapter, Allocator, Bytes, Divided, Division, ModelId, ModelSpec, Names};
use shardlock_core::{Pool, PoolId, Role, Streaming};
use shardlock_model::memory::{self, EngineSettings, Settings};
use shardlock_model::{Architecture, Dtype, layout};

use super::cluster::Pools;
use super::{End, Job, Library, extras, positive};
use crate::error::{JobError, Key, suggest};
use crate::file::{EntropyName, JobFile, ModelTable, Range};
use crate::source::Source;

/// The name of the adapter that `lora_rank` makes.
const OWN_ADAPTER: &str = "lora";
/// With no `max_length`, a KV pool must still hold one of vLLM's blocks.
const KV_BLOCK_TOKENS: u64 = 16;

/// A model or an engine of a [`Job`](super::Job).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Model {
    /// The name of its table.
    pub name: String,
    /// Where its files are.
    pub source: Source,
    /// What it is made of. A critic or a reward model has its value head here.
    pub architecture: Arc<Architecture>,
    /// How it is run.
    pub kind: ModelKind,
    specs: [ModelSpec; 2],
}

/// How a [`Model`] is run.
#[derive(Clone, Debug)]
pub enum ModelKind {
    /// In the trainer.
    Trainer {
        /// Its settings at each end.
        settings: Range<Settings>,
        /// The rank of each of its adapters, in the order of their ids.
        adapter_ranks: Vec<u32>,
        /// The norm that its gradients are clipped to.
        clip: Option<f64>,
    },
    /// As an inference engine.
    Engine(EngineSettings),
}

impl Model {
    pub(super) fn specs(&self) -> [ModelSpec; 2] {
        self.specs.clone()
    }
}

pub(super) fn resolve(
    file: &JobFile,
    pools: &Pools,
    library: &Library,
    names: &mut Names,
    notes: &mut Vec<String>,
) -> Result<Vec<Model>, JobError> {
    if !(1..=MODELS_MAX).contains(&file.models.len()) {
        let message = format!("a job has 1 to {MODELS_MAX} models, not {}", file.models.len());
        return Err(Key::of(["models"]).error(message));
    }
    let declared = file.models.iter().map(|(name, table)| Declared::new(name, table, names));
    let declared = declared.collect::<Result<Vec<_>, _>>()?;
    let mut models = Vec::new();
    for model in &declared {
        model.refuse_foreign_keys()?;
        let actor = model.actor(&declared)?;
        let (source, architecture) = model.find(actor, library)?;
        let (pool_id, pool) = pools.find(model.table.pool.as_deref(), &model.key.name("pool"))?;
        let sizing = Sizing { file, model, architecture: &architecture, pool_id, pool };
        let (kind, mut specs) = match actor.filter(|_| model.role == Role::Rollout) {
            Some(actor) => {
                let charged = extras::charged(model.table, &model.key, &models, |end| {
                    pools.spec(file, end).pools.get(pool_id.index()).map(|pool| pool.floor)
                })?;
                sizing.engine(actor, charged)?
            }
            None => sizing.trainer(names, notes)?,
        };
        extras::add(model.table, &mut specs);
        specs
            .iter_mut()
            .for_each(|spec| spec.derived_buffers = model.table.derived_buffers == Some(true));
        models.push(Model { name: model.name.to_owned(), source, architecture, kind, specs });
    }
    Ok(models)
}

struct Declared<'a> {
    id: ModelId,
    name: &'a str,
    key: Key,
    role: Role,
    table: &'a ModelTable,
}

impl<'a> Declared<'a> {
    fn new(name: &'a str, table: &'a ModelTable, names: &mut Names) -> Result<Self, JobError> {
        let key = Key::of(["models", name]);
        let id = names.add_model(name);
        let id = id.map_err(|error| key.error(format!("cannot call a model {name:?}: {error}")))?;
        let serving = table.serves.as_ref().map(|_| Role::Rollout.name());
        let role = role(table.role.as_deref().or(serving), name, &key)?;
        Ok(Self { id, name, key, role, table })
    }

    /// The actor that an engine serves, or that another model may take its source from.
    fn actor<'d>(&self, all: &'d [Declared<'a>]) -> Result<Option<&'d Self>, JobError> {
        let actors = || all.iter().filter(|model| model.role == Role::Actor);
        let only = actors().next().filter(|_| actors().count() == 1);
        match (&self.table.serves, self.role) {
            (Some(name), _) => {
                actors().find(|actor| actor.name == name).map(Some).ok_or_else(|| {
                    let error =
                        self.key.name("serves").error(format!("there is no actor called `{name}`"));
                    error.help(suggest(name, actors().map(|actor| actor.name)))
                })
            }
            (None, Role::Rollout) if only.is_none() => {
                let error =
                    self.key.error(format!("`{}` does not say which actor it serves", self.name));
                Err(error.help("add `serves = \"NAME\"`"))
            }
            (None, Role::Rollout | Role::Reference | Role::Critic) => Ok(only),
            (None, _) => Ok(None),
        }
    }

    fn find(
        &self,
        actor: Option<&Self>,
        library: &Library,
    ) -> Result<(Source, Arc<Architecture>), JobError> {
        let owner = actor.filter(|_| self.table.source.is_none()).unwrap_or(self);
        let key = owner.key.name("source");
        let name = owner.table.source.as_deref().ok_or_else(|| {
            key.error(format!("`{key}` is missing"))
                .help("add `source = \"...\"`: a folder, a config.json or a hub id")
        })?;
        let (source, architecture) =
            library.find(name).map_err(|error| key.error(error.to_string()))?;
        match self.role {
            Role::Critic | Role::Reward => Ok((source, Arc::new(architecture.with_value_head()))),
            _ => Ok((source, architecture)),
        }
    }

    /// A key that would be ignored is a mistake that the user wants to hear of.
    fn refuse_foreign_keys(&self) -> Result<(), JobError> {
        const ANY: &[&str] = &[
            "role",
            "source",
            "pool",
            "dtype",
            "sync_bucket",
            "extra_generate",
            "derived_buffers",
        ];
        const ENGINE: &[&str] = &[
            "serves",
            "tensor_parallel",
            "memory_fraction",
            "max_lag",
            "max_length",
            "batched_tokens",
            "batched_sequences",
            "charged_for",
            "floor",
        ];
        let is_engine = self.role == Role::Rollout;
        let given = toml::Table::try_from(self.table).unwrap_or_default();
        let mut keys = given.keys().map(String::as_str).filter(|key| !ANY.contains(key));
        let Some(foreign) = keys.find(|key| ENGINE.contains(key) != is_engine) else {
            return Ok(());
        };
        let (kind, help) = match (is_engine, foreign) {
            (true, "shards") => ("is an engine", "use `tensor_parallel`"),
            (true, _) => {
                ("is an engine", "move it to the table of the model that the engine serves")
            }
            (false, "tensor_parallel") => ("is not an engine", "use `shards`"),
            (false, _) => ("is not an engine", "move it to the engine's table"),
        };
        let message = format!("`{}` {kind}, so it takes no `{foreign}`", self.name);
        Err(self.key.name(foreign).error(message).help(help))
    }

    /// The adapter that it trains, and that its engine needs a slot for.
    fn own_rank(&self) -> u32 {
        let is_own = |name: &str, word| role(word, name, &self.key).ok() == Some(self.role);
        let named =
            self.table.adapters.iter().find(|(name, table)| is_own(name, table.role.as_deref()));
        self.table
            .lora_rank
            .filter(|&rank| rank > 0)
            .or(named.map(|(_, table)| table.rank))
            .unwrap_or(0)
    }
}

fn role(word: Option<&str>, name: &str, key: &Key) -> Result<Role, JobError> {
    let known = || Role::ALL.iter().map(|role| role.name());
    match word.unwrap_or(name) {
        "reference" => Ok(Role::Reference),
        "policy" => Ok(Role::Actor),
        other => Role::from_name(other).ok_or_else(|| match word {
            Some(_) => key
                .name("role")
                .error(format!("unknown role `{other}`"))
                .help(suggest(other, known())),
            None => key
                .error(format!("`{name}` has no `role`, and its name is not one"))
                .help(format!("rename it or add `role = \"...\"`; {}", suggest(name, known()))),
        }),
    }
}

struct Sizing<'a> {
    file: &'a JobFile,
    model: &'a Declared<'a>,
    architecture: &'a Architecture,
    pool_id: PoolId,
    pool: Pool,
}

type Sized = (ModelKind, [ModelSpec; 2]);

impl Sizing<'_> {
    fn trainer(&self, names: &mut Names, notes: &mut Vec<String>) -> Result<Sized, JobError> {
        let Declared { table, key, role, .. } = self.model;
        if table.clip.is_some_and(|norm| !(norm.is_finite() && norm > 0.0)) {
            let error = key.name("clip").error("`clip` is a norm above zero");
            return Err(error.help("leave it out for no clipping"));
        }
        let settings = Range { low: self.settings(End::Low)?, high: self.settings(End::High)? };
        let adapters = self.adapters(names)?;
        let divisions = self.divisions(&settings.low)?;
        let specs = [settings.low, settings.high].map(|settings| {
            let shards = settings.weight_shards();
            let (sizes, costs, unreduced_grads) = match self.pool.allocator {
                Allocator::Exact => {
                    let footprint = layout::footprint(self.architecture, &settings);
                    (footprint.sizes, footprint.costs, Bytes::ZERO)
                }
                _ => {
                    let footprint = memory::footprint(self.architecture, &settings);
                    (footprint.sizes, footprint.costs, footprint.unreduced_grads)
                }
            };
            let mut spec = ModelSpec::new(*role, shards, sizes);
            (spec.pool, spec.costs, spec.unreduced_grads) = (self.pool_id, costs, unreduced_grads);
            spec.overwrites_grads =
                settings.streamed && settings.strategy == memory::Strategy::Fsdp1;
            spec.adapters.extend(adapters.iter().map(|&(role, rank)| Adapter {
                role,
                size: layout::adapter(self.architecture, &Settings { shards, ..settings }, rank),
            }));
            spec.divisions.extend(divisions.iter().copied());
            spec.streaming = match (settings.streamed, settings.streamed_optimizer) {
                (true, _) => Streaming::All,
                (false, true) => Streaming::Optimizer,
                (false, false) => Streaming::Off,
            };
            spec.tied = !self.architecture.ties.is_empty();
            (spec.clipped, spec.refreshed) = (table.clip.is_some(), table.refreshed == Some(true));
            spec
        });
        self.note(&settings.low, notes);
        let adapter_ranks = adapters.into_iter().map(|(_, rank)| rank).collect();
        Ok((ModelKind::Trainer { settings, adapter_ranks, clip: table.clip }, specs))
    }

    fn settings(&self, end: End) -> Result<Settings, JobError> {
        let (Declared { table, key, role, .. }, batch) = (self.model, &self.file.batch);
        if table.strategy.is_some() && self.pool.allocator == Allocator::Exact {
            let error = key.name("strategy").error("`strategy` names a PyTorch library");
            return Err(error.help("add `allocator = \"torch\"` to [cluster], or remove it"));
        }
        let shards = positive(table.shards, self.pool.ranks, &key.name("shards"))?;
        let tokens = table.tokens.or(batch.tokens).unwrap_or(Job::DEFAULT_TOKENS.into());
        if tokens.high == 0 {
            let key = if table.tokens.is_some() {
                key.name("tokens")
            } else {
                Key::of(["batch", "tokens"])
            };
            return Err(key.error(format!("`{key}` must be at least 1")));
        }
        let forward = table.forward_tokens.or(table.tokens).or(batch.forward_tokens);
        let micro_batches = positive(batch.micro_batches, 1, &Key::of(["batch", "micro_batches"]))?;
        let default = Settings::default();
        let is_fused = end == End::Low && table.compiled_entropy == Some(true);
        let entropy = |name: Option<EntropyName>| name.filter(|_| !is_fused).map(Into::into);
        Ok(Settings {
            strategy: table.strategy.map_or(default.strategy, Into::into),
            storage: table.dtype.unwrap_or(if role.is_trained() {
                Dtype::F32
            } else {
                Dtype::Bf16
            }),
            compute: table.compute_dtype.unwrap_or(default.compute),
            shards,
            replicas: (self.pool.ranks / shards).max(1),
            trained: role.is_trained(),
            lora_rank: self.model.own_rank(),
            forward_tokens: forward.unwrap_or(tokens).at(end),
            backward_tokens: tokens.at(end),
            micro_batches: positive(
                table.micro_batches,
                micro_batches,
                &key.name("micro_batches"),
            )?,
            checkpointing: table.checkpointing.unwrap_or(default.checkpointing),
            logprob: table.logprob.map_or(default.logprob, Into::into),
            forward_entropy: entropy(table.forward_entropy).unwrap_or_default(),
            backward_entropy: entropy(table.backward_entropy).unwrap_or_default(),
            copies_logits: table.copies_logits == Some(true),
            deferred_reduce: end == End::High && table.may_defer_reduce == Some(true),
            fused_optimizer: table.fused_optimizer == Some(true),
            separate_head: table.separate_head == Some(true),
            reshard_after_forward: table.reshard_after_forward.unwrap_or(true),
            sequence_parallel: positive(
                table.sequence_parallel,
                1,
                &key.name("sequence_parallel"),
            )?,
            streamed: table.streamed == Some(true),
            streamed_optimizer: table.streamed_optimizer == Some(true),
            sync_bucket: table.sync_bucket.map_or(default.sync_bucket, |bucket| bucket.0),
            ..default
        })
    }

    /// Names the adapters, and returns the role and rank of each.
    fn adapters(&self, names: &mut Names) -> Result<Vec<(Role, u32)>, JobError> {
        let Declared { id, table, key, .. } = self.model;
        let mut adapters = Vec::new();
        let mut add = |name: &str, key: &Key, role, rank| {
            adapters.push((role, rank));
            let added = names.add_adapter(*id, name);
            added.map_err(|error| key.error(format!("cannot add the adapter {name:?}: {error}")))
        };
        if let Some(rank @ 1..) = table.lora_rank {
            add(OWN_ADAPTER, key, self.model.role, rank)?;
        }
        for (name, adapter) in &table.adapters {
            let key = key.name("adapters").name(name);
            let rank = positive(Some(adapter.rank), 1, &key.name("rank"))?;
            add(name, &key, role(adapter.role.as_deref(), name, &key)?, rank)?;
        }
        Ok(adapters)
    }

    fn divisions(&self, settings: &Settings) -> Result<Vec<Division>, JobError> {
        let (batch, ranks) = (&self.file.batch, self.pool.ranks);
        let count = |value: Option<u32>, name| {
            value.map(|_| positive(value, 1, &Key::of(["batch", name]))).transpose()
        };
        let (sequences, mini) =
            (count(batch.sequences, "sequences")?, count(batch.mini_batch, "mini_batch")?);
        let groups = (ranks / settings.sequence_parallel).max(1);
        let stepped = mini.or(sequences).filter(|_| settings.trained);
        let micro =
            stepped.map(|count| count / groups).zip(count(batch.micro_batch, "micro_batch")?);
        let divisions = [
            (Divided::Ranks, Some((ranks, settings.shards))),
            (Divided::Ranks, Some((ranks, settings.sequence_parallel))),
            (Divided::Sequences, sequences.map(|count| (count, groups))),
            (Divided::Sequences, stepped.map(|count| (count, groups))),
            (Divided::MicroBatches, micro),
        ];
        let divisions = divisions
            .into_iter()
            .filter_map(|(what, pair)| pair.map(|(count, among)| Division { what, count, among }));
        Ok(divisions.chain(self.heads(settings.sequence_parallel)).collect())
    }

    fn heads(&self, among: u32) -> impl Iterator<Item = Division> {
        let dimensions = self.architecture.dimensions;
        // An architecture read from its headers may not know its heads.
        [(Divided::Heads, dimensions.heads), (Divided::KvHeads, dimensions.kv_heads)]
            .into_iter()
            .filter_map(move |(what, count)| {
                Some(Division { what, count: u32::try_from(count).ok().filter(|&n| n > 0)?, among })
            })
    }

    fn note(&self, settings: &Settings, notes: &mut Vec<String>) {
        let Declared { name, table, .. } = self.model;
        let assumed = format!(
            "no `batch.tokens` is given, so a micro-batch is {} tokens",
            Job::DEFAULT_TOKENS
        );
        if table.tokens.or(self.file.batch.tokens).is_none() && !notes.contains(&assumed) {
            notes.push(assumed);
        }
        if let Some(method) = &self.architecture.quantization {
            let dtype = settings.storage;
            notes.push(format!("`{name}` is published quantised ({method}), and held as {dtype}"));
        }
        let is_exact = self.pool.allocator == Allocator::Exact;
        if self.architecture.approximate || !is_exact && settings.is_approximate() {
            notes.push(format!("the working memory of `{name}` is approximate"));
        }
    }

    fn engine(&self, actor: &Declared<'_>, charged: Range<Bytes>) -> Result<Sized, JobError> {
        let Declared { table, key, .. } = self.model;
        let fraction = table.memory_fraction.unwrap_or(0.5);
        if !(fraction > 0.0 && fraction <= 1.0) {
            let error = key
                .name("memory_fraction")
                .error(format!("{fraction} is not a fraction of the card"));
            return Err(error.help("write a number above 0 and up to 1, such as 0.6"));
        }
        if table.max_lag > Some(LAG_MAX) {
            return Err(key.name("max_lag").error(format!("`max_lag` is at most {LAG_MAX}")));
        }
        let default = EngineSettings::default();
        let settings = EngineSettings {
            dtype: table.dtype.unwrap_or(default.dtype),
            tensor_parallel: positive(table.tensor_parallel, 1, &key.name("tensor_parallel"))?,
            card: self.pool.capacity.unwrap_or(Bytes::MAX),
            memory_fraction: fraction,
            batched_tokens: table.batched_tokens.unwrap_or(0),
            sequences: table.batched_sequences.unwrap_or(default.sequences),
            lora_rank: actor.own_rank(),
            sync_bucket: table
                .sync_bucket
                .or(actor.table.sync_bucket)
                .map_or(default.sync_bucket, |b| b.0),
            ..default
        };
        let specs = [End::Low, End::High].map(|end| {
            let settings = EngineSettings { charged: charged.at(end), ..settings };
            let mut engine = match self.pool.allocator {
                Allocator::Exact => layout::engine(self.architecture, &settings),
                _ => {
                    // The machine moves an engine's adapter with its weights.
                    let mut engine = memory::engine(self.architecture, &settings);
                    engine.sizes.weights.shard += engine.adapter.shard;
                    // Its activations are sized for a fuller forward than may ever come.
                    engine.costs.generate.working =
                        engine.costs.generate.working * u64::from(end == End::High);
                    engine
                }
            };
            let share = engine.budget - engine.costs.generate.working - settings.charged;
            let least = engine.kv_per_token * table.max_length.unwrap_or(KV_BLOCK_TOKENS);
            engine.sizes.kv = engine.sizes.kv.max(least);
            let mut spec = ModelSpec::engine(actor.id, settings.tensor_parallel, engine.sizes);
            (spec.pool, spec.costs, spec.share) = (self.pool_id, engine.costs, Some(share));
            spec.divisions.extend(self.heads(settings.tensor_parallel));
            spec.max_lag = table.max_lag.unwrap_or(0);
            spec.floor = table.floor.unwrap_or_default().at(end).0;
            spec
        });
        Ok((ModelKind::Engine(settings), specs))
    }
}
