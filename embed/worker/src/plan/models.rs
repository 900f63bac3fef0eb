//! Which model computes for which role, and what the executor is told of them.

use std::sync::Arc;

use shardlock_core::{AdapterChoice, Bytes, Division, ModelId, Role, Transition};
use shardlock_gpu::{Initial, Setup};
use shardlock_job::source::{Source, show_progress};
use shardlock_model::memory::{EngineSettings, Settings};
use shardlock_model::{Dtype, layout};

use crate::Config;
use crate::adapter::Adapter;
use crate::config::{Backend, Trained, refusal};
use crate::error::{Error, Result, in_file};
use crate::network::Network;
use crate::network::cost::WorkingMemory;

/// A model under one adapter or none, which is what computes a role's results.
#[derive(Clone)]
pub(crate) struct RoleBinding {
    pub role: Role,
    pub model: ModelId,
    pub choice: AdapterChoice,
    pub network: Arc<Network>,
    pub adapter: Option<Adapter>,
}

impl RoleBinding {
    /// The adapter is an argument of each pass, so there is none to restore after one.
    pub(crate) fn forward(&self) -> Transition {
        Transition::Forward { model: self.model, adapter: self.choice, purpose: Some(self.role) }
    }

    pub(crate) fn lora_scale(&self) -> Option<f64> {
        self.adapter.as_ref().map(|adapter| adapter.scale)
    }

    fn lora_rank(&self) -> u32 {
        self.adapter.as_ref().map_or(0, |adapter| adapter.rank)
    }
}

/// A [`Setup`] in the making. Its models have no weights until [`ModelSet::find_weights`].
pub(super) struct ModelSet<'a> {
    config: &'a Config,
    pub setup: Setup,
    pub bindings: Vec<RoleBinding>,
    /// Where each model of the setup comes from.
    sources: Vec<Source>,
}

impl<'a> ModelSet<'a> {
    pub(super) fn new(config: &'a Config, setup: Setup, roles: &[Role]) -> Result<Self> {
        let mut set = Self { config, setup, bindings: Vec::new(), sources: Vec::new() };
        let has = |role| roles.contains(&role);
        let base = set.open(config.actor.source.as_deref())?;
        if base.1.architecture.value_head {
            return Err(refusal("actor.source", "is a classifier; name a language model").into());
        }
        let reward_adapter = config.reward.adapter.as_ref().filter(|_| has(Role::Reward));
        let needs_actor = has(Role::Actor) || has(Role::Rollout) || reward_adapter.is_some();
        let actor = needs_actor.then(|| set.add(Role::Actor, &base, Some(&config.actor)));
        let actor = actor.transpose()?;
        match actor.clone().filter(|actor| actor.adapter.is_some()) {
            _ if !has(Role::Reference) => {}
            Some(actor) => set.bindings.push(RoleBinding {
                role: Role::Reference,
                choice: AdapterChoice::Off,
                adapter: None,
                ..actor
            }),
            None => drop(set.add(Role::Reference, &base, None)?),
        }
        if has(Role::Critic) {
            let named = config.critic.source.as_deref().map(|name| set.open(Some(name)));
            let (source, network) = named.unwrap_or_else(|| Ok(base.clone()))?;
            let critic = (source, network.with_value_head());
            check_scorer("critic.source", &critic.1, &base.1)?;
            set.add(Role::Critic, &critic, Some(&config.critic))?;
        }
        if let Some((actor, path)) = actor.as_ref().zip(reward_adapter) {
            set.add_reward_adapter(actor, &config.folder.join(path))?;
        } else if has(Role::Reward) {
            let name = config.reward.model.as_deref();
            let reward =
                set.open(Some(name.ok_or_else(|| refusal("reward.model", "is missing"))?))?;
            check_scorer("reward.model", &reward.1, &base.1)?;
            set.add(Role::Reward, &reward, None)?;
        }
        if let Some(actor) = actor.filter(|_| has(Role::Rollout)) {
            set.add_engine(&actor, base.0)?;
        }
        Ok(set)
    }

    fn open(&self, name: Option<&str>) -> Result<(Source, Network)> {
        let Config { cluster, folder, .. } = self.config;
        let source = Source::new(name.unwrap_or_default(), folder)?;
        let network = Network::read(&source)?;
        let ranks = cluster.sequence_parallel;
        if !network.architecture.head_divisions(ranks as u32).all(Division::divides) {
            let Network { heads, kv_heads, .. } = &network;
            let problem =
                format!("is {ranks}, which cannot share {heads} heads and {kv_heads} KV heads");
            return Err(refusal("cluster.sequence_parallel", problem).into());
        }
        let longest = self.config.length_max();
        let most = network.architecture.dimensions.positions;
        if longest as u64 > most {
            let problem = format!("allows {longest} tokens with the prompt; the model has {most}");
            return Err(refusal("rollout.max_tokens", problem).into());
        }
        Ok((source, network))
    }

    fn settings(&self, lora_rank: u32, trained: Option<&Trained>) -> Settings {
        let cluster = &self.config.cluster;
        Settings::default().with(|it| {
            it.storage = Dtype::F32;
            it.compute = Dtype::F32;
            it.shards = cluster.shards.unwrap_or(cluster.ranks) as u32;
            it.lora_rank = lora_rank;
            it.streamed = trained.is_some_and(|model| model.streamed);
            it.streamed_optimizer = trained.is_some_and(|model| model.streamed_optimizer);
            // A bucket that stays in the CPU's cache is read back for free.
            it.sync_bucket =
                if cluster.backend == Backend::Host { Bytes::mib(4) } else { Bytes::ZERO };
        })
    }

    fn add(
        &mut self,
        role: Role,
        (source, network): &(Source, Network),
        trained: Option<&Trained>,
    ) -> Result<RoleBinding> {
        let Config { folder, run, .. } = self.config;
        let adapter =
            trained.map(|it| Adapter::trained(network, (role.name(), it), folder, run.seed));
        let adapter = adapter.transpose()?.flatten();
        let lora_rank = adapter.as_ref().map_or(0, |adapter| adapter.rank);
        let settings = self.settings(lora_rank, trained);
        let architecture = &network.architecture;
        let unread = Arc::new(Initial(0));
        let id = self.setup.add_model(role.name(), role, architecture, &settings, unread)?;
        self.sources.push(source.clone());

        let spec = &mut self.setup.spec.models[id.index()];
        let model = &mut self.setup.models[id.index()];
        let costs = WorkingMemory { network, config: self.config, lora_rank };
        spec.costs.forward.working = costs.forward();
        spec.costs.backward.working = costs.backward();
        spec.clipped = trained.is_some();
        model.clip = trained.map(|it| it.clip as f32);
        model.adapters = Vec::from_iter(adapter.iter().map(|it| (it.rank, it.source.clone())));
        let network = Arc::new(network.clone());
        let binding = RoleBinding { role, model: id, choice: AdapterChoice::Own, network, adapter };
        self.bindings.push(binding.clone());
        Ok(binding)
    }

    fn add_reward_adapter(&mut self, actor: &RoleBinding, folder: &std::path::Path) -> Result<()> {
        let adapter = Adapter::read(&actor.network, folder)?;
        if adapter.score.is_none() {
            let problem = "it has no score head; a reward adapter is a SEQ_CLS one with one label";
            return Err(in_file(folder, problem));
        }
        let lora_rank = adapter.rank.max(actor.lora_rank());
        let settings = self.settings(lora_rank, None);
        let size = layout::adapter(&actor.network.architecture, &settings, adapter.rank);
        let role = Role::Reward;
        let index = actor.model.index();
        let id = self.setup.names.add_adapter(actor.model, role.name());
        let choice = AdapterChoice::Named(id.map_err(|error| Error::Invalid(error.to_string()))?);
        let spec = &mut self.setup.spec.models[index];
        spec.adapters.extend([shardlock_core::Adapter::new(role, size)]);
        spec.costs.forward.working =
            WorkingMemory { network: &actor.network, config: self.config, lora_rank }.forward();
        self.setup.models[index].adapters.push((adapter.rank, adapter.source.clone()));
        self.bindings.push(RoleBinding { role, choice, adapter: Some(adapter), ..actor.clone() });
        Ok(())
    }

    fn add_engine(&mut self, actor: &RoleBinding, source: Source) -> Result<()> {
        let settings = EngineSettings::default().with(|it| it.dtype = Dtype::F32);
        let model = self.setup.add_engine(Role::Rollout.name(), actor.model, &settings)?;
        self.sources.push(source);
        let config = self.config;
        let spec = &mut self.setup.spec.models[model.index()];
        let costs = WorkingMemory { network: &actor.network, config, lora_rank: actor.lora_rank() };
        spec.sizes.kv = costs.kv_pool();
        spec.costs.generate.working = costs.generate(config.cluster.backend != Backend::Host);
        self.bindings.push(RoleBinding { role: Role::Rollout, model, ..actor.clone() });
        Ok(())
    }

    /// Downloads what is not at hand, and checks the headers of the weight files.
    pub(super) fn find_weights(&mut self) -> Result<()> {
        let models = self.setup.models.iter_mut().zip(&self.setup.spec.models);
        for ((model, spec), source) in models.zip(&self.sources) {
            let checkpoint = source.checkpoint(&model.architecture, &mut show_progress())?;
            if spec.role == Role::Reward && checkpoint.get(&model.architecture.head).is_none() {
                return Err(refusal("reward.model", "has no `score.weight` in its files").into());
            }
            model.source = Arc::new(super::source::Pretrained(checkpoint));
        }
        Ok(())
    }
}

/// Refuses a critic or a reward model that cannot give one number for the actor's tokens.
fn check_scorer(key: &str, scorer: &Network, actor: &Network) -> Result<()> {
    let architecture = &scorer.architecture;
    let outputs = architecture.tensor(&architecture.head).map_or(0, |head| head.rows());
    let problem = if outputs != 1 {
        format!("has {outputs} outputs; name a classifier with one label")
    } else if scorer.vocabulary < actor.vocabulary {
        format!("knows {} tokens, and the actor {}", scorer.vocabulary, actor.vocabulary)
    } else {
        return Ok(());
    };
    Err(refusal(key, problem).into())
}
