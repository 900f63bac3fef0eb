//! What a `[models]` table declares: a role, a pool, a source, and the actor that it belongs to.

use std::sync::Arc;

use shardlock_core::{ModelId, Names, Pool, PoolId, Role, SpecError};
use shardlock_model::{Architecture, Dtype};

use super::cluster::Cluster;
use super::library::Library;
use crate::error::{JobError, Key};
use crate::file::{EngineName, JobFile, ModelTable, StrategyName};
use crate::range::Range;
use crate::source::Source;
use crate::words::suggest;

/// The keys that both an engine and a model in the trainer take.
const COMMON_KEYS: &[&str] = &[
    "role",
    "source",
    "pool",
    "dtype",
    "sync_bucket",
    "extra_generate",
    "derived_buffers",
    "own_process",
    "quantization",
    "expert_ranks",
];

/// The keys that only an engine takes. All others are only for a model in the trainer.
const ENGINE_KEYS: &[&str] = &[
    "engine",
    "engine_version",
    "serves",
    "tensor_parallel",
    "memory_fraction",
    "max_lag",
    "max_length",
    "batched_tokens",
    "batched_sequences",
    "charged_for",
    "floor",
    "cuda_graphs",
    "never_sleeps",
    "optimizer_pins_segment",
    "may_ignore_charge",
    "expert_parallel",
    "fraction_of_free",
    "encoded_tokens",
    "adapter_slot",
    "fp8_kv",
    "draft_tokens",
    "sglang",
];

/// The keys that mean nothing to an engine that serves no actor.
const ROLLOUT_KEYS: &[&str] = &["serves", "max_lag", "sync_bucket", "adapter_slot"];

pub(super) struct Declared<'a> {
    pub id: ModelId,
    pub name: &'a str,
    pub key: Key,
    pub role: Role,
    pub table: &'a ModelTable,
    pub pool_id: PoolId,
    pub pool: Range<Pool>,
    /// Whether a model that is no engine has the same pool.
    pub has_trainer_beside: bool,
}

impl<'a> Declared<'a> {
    fn new(
        name: &'a str,
        table: &'a ModelTable,
        cluster: &Cluster,
        names: &mut Names,
    ) -> Result<Self, JobError> {
        let key = Key::of(["models", name]);
        let id = names
            .add_model(name)
            .map_err(|error| key.error(format!("cannot call a model {name:?}: {error}")))?;
        let serving = table.serves.as_ref().map(|_| Role::Rollout.name());
        let role = role(table.role.as_deref().or(serving), name, &key)?;
        if table.engine.is_some() && !matches!(role, Role::Rollout | Role::Reward | Role::Teacher) {
            let message = format!("a model with the role `{}` cannot be an engine", role.name());
            let error = key.name("engine").error(message);
            return Err(error.help("an engine's role is `rollout`, `reward` or `teacher`"));
        }
        let (pool_id, pool) = cluster.find(table.pool.as_deref(), &key.name("pool"))?;
        Ok(Self { id, name, key, role, table, pool_id, pool, has_trainer_beside: false })
    }

    /// Every table of `file`, in order.
    pub(super) fn all(
        file: &'a JobFile,
        cluster: &Cluster,
        names: &mut Names,
    ) -> Result<Vec<Self>, JobError> {
        let each = file.models.iter().map(|(name, table)| Self::new(name, table, cluster, names));
        let mut all = each.collect::<Result<Vec<_>, _>>()?;
        let trainers = all.iter().filter(|model| !model.is_engine());
        let pools: Vec<PoolId> = trainers.map(|model| model.pool_id).collect();
        for model in &mut all {
            model.has_trainer_beside = pools.contains(&model.pool_id);
        }
        Ok(all)
    }

    pub(super) fn is_engine(&self) -> bool {
        self.role == Role::Rollout || self.table.engine.is_some()
    }

    /// The dtype of its stored weights.
    pub(super) fn dtype(&self) -> Dtype {
        let is_own_master = self.role.is_trained() && !self.is_megatron();
        self.table.dtype.unwrap_or(if is_own_master { Dtype::F32 } else { Dtype::Bf16 })
    }

    pub(super) fn is_megatron(&self) -> bool {
        self.table.strategy == Some(StrategyName::Megatron)
    }

    pub(super) fn is_sglang(&self) -> bool {
        self.table.engine == Some(EngineName::Sglang)
    }

    /// The actor that an engine serves, or that another model may take its source from.
    pub(super) fn actor<'d>(&self, all: &'d [Declared<'a>]) -> Result<Option<&'d Self>, JobError> {
        let actors = || all.iter().filter(|model| model.role == Role::Actor);
        if let Some(name) = &self.table.serves {
            return actors().find(|actor| actor.name == name).map(Some).ok_or_else(|| {
                let message = format!("there is no actor called `{name}`");
                let known = suggest(name, actors().map(|actor| actor.name));
                self.key.name("serves").error(message).help(known)
            });
        }
        let only = actors().next().filter(|_| actors().count() == 1);
        match self.role {
            Role::Rollout if only.is_none() => {
                let message = format!("`{}` does not say which actor it serves", self.name);
                Err(self.key.error(message).help("add `serves = \"NAME\"`"))
            }
            Role::Rollout | Role::Reference | Role::Critic => Ok(only),
            _ => Ok(None),
        }
    }

    pub(super) fn find(
        &self,
        all: &[Declared<'a>],
        library: &Library,
    ) -> Result<(Source, Arc<Architecture>), JobError> {
        let owner = self.actor(all)?.filter(|_| self.table.source.is_none()).unwrap_or(self);
        let key = owner.key.name("source");
        let name = owner.table.source.as_deref().ok_or_else(|| {
            key.error(format!("`{key}` is missing"))
                .help("add `source = \"...\"`: a folder, a config.json or a hub id")
        })?;
        let (source, architecture) =
            library.find(name).map_err(|error| key.error(error.to_string()))?;
        let adapted = if self.role == Role::Rollout { self.actor(all)? } else { Some(self) };
        let architecture = match adapted.and_then(|it| Some((it, it.table.lora_targets.as_ref()?)))
        {
            Some((adapted, targets)) => {
                adapted.refuse_unknown_targets(&architecture, targets)?;
                library.with_lora_targets(name, &source, &architecture, targets)
            }
            None => architecture,
        };
        // An engine serves a model as it was published, so a generative judge keeps its logits.
        if matches!(self.role, Role::Critic | Role::Reward) && !self.is_engine() {
            return Ok((source, Arc::new(architecture.with_value_head())));
        }
        Ok((source, architecture))
    }

    fn refuse_unknown_targets(
        &self,
        architecture: &Architecture,
        targets: &[String],
    ) -> Result<(), JobError> {
        let key = self.key.name("lora_targets");
        let help = "name linear modules, such as \"q_proj\", or leave the key out for all of them";
        if targets.is_empty() {
            return Err(key.error("`lora_targets` is empty").help(help));
        }
        for (index, name) in targets.iter().enumerate() {
            if !architecture.tensors().any(|tensor| tensor.is_lora_target(name)) {
                let message = format!("the model has no linear module called `{name}`");
                return Err(key.index(index).error(message).help(help));
            }
        }
        Ok(())
    }

    /// A key that would be ignored is a mistake that the user wants to hear of.
    pub(super) fn refuse_foreign_keys(&self) -> Result<(), JobError> {
        let is_server = self.is_engine() && self.role != Role::Rollout;
        let given = toml::Table::try_from(self.table).unwrap_or_default();
        for key in given.keys().map(String::as_str) {
            let (kind, help) = if key == "megatron" && !self.is_engine() && !self.is_megatron() {
                ("is not run by Megatron", "add `strategy = \"megatron\"`, or remove it")
            } else if key == "sglang" && self.is_engine() && !self.is_sglang() {
                ("is not served by SGLang", "add `engine = \"sglang\"`, or remove it")
            } else if is_server && ROLLOUT_KEYS.contains(&key) {
                ("serves no actor", "remove it")
            } else if COMMON_KEYS.contains(&key) || ENGINE_KEYS.contains(&key) == self.is_engine() {
                continue;
            } else if key == "shards" {
                ("is an engine", "use `tensor_parallel`")
            } else if key == "tensor_parallel" && self.is_megatron() {
                ("is not an engine", "use `megatron.tensor_parallel`")
            } else if key == "tensor_parallel" {
                ("is not an engine", "use `shards`")
            } else if is_server {
                ("is an engine", "remove it")
            } else if self.is_engine() {
                ("is an engine", "move it to the table of the model that the engine serves")
            } else {
                ("is not an engine", "move it to the engine's table")
            };
            let message = format!("`{}` {kind}, so it takes no `{key}`", self.name);
            return Err(self.key.name(key).error(message).help(help));
        }
        Ok(())
    }

    /// The rank of the adapter that it trains, and that its engine needs a slot for; or 0.
    pub(super) fn own_rank(&self) -> u32 {
        if let Some(rank @ 1..) = self.table.lora_rank {
            return rank;
        }
        let is_own = |name: &str, word| role(word, name, &self.key).ok() == Some(self.role);
        let mut adapters = self.table.adapters.iter();
        let own = adapters.find(|(name, adapter)| is_own(name, adapter.role.as_deref()));
        own.map_or(0, |(_, adapter)| adapter.rank)
    }

    /// Blames this table for a limit of the machine.
    pub(super) fn blame(&self, error: SpecError) -> JobError {
        self.key.error(format!("`{}`: {error}", self.key))
    }
}

/// The role that the `word` of a table gives, or else its `name`.
pub(super) fn role(word: Option<&str>, name: &str, key: &Key) -> Result<Role, JobError> {
    let found = match word.unwrap_or(name) {
        "reference" => Some(Role::Reference),
        "policy" => Some(Role::Actor),
        other => Role::from_name(other),
    };
    let known = || Role::ALL.iter().map(|role| role.name());
    found.ok_or_else(|| match word {
        Some(word) => {
            key.name("role").error(format!("unknown role `{word}`")).help(suggest(word, known()))
        }
        None => key
            .error(format!("`{name}` has no `role`, and its name is not one"))
            .help(format!("rename it or add `role = \"...\"`; {}", suggest(name, known()))),
    })
}
