//! The models in verl's trainer, whichever library holds them, and the order of their work.

use shardlock_core::ModelId;

use super::batches::StepBatch;
use super::entry::Entry;
use super::fsdp::FsdpWriter;
use super::megatron::MegatronWriter;
use super::prime::Prime;
use super::releases::Verl;
use super::trainers::{Trainer, chosen_by};
use super::veomni::VeOmniWriter;
use crate::Refusal;
use crate::backends::verl_worker::Worker;
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::models::FoundModel;
use crate::recipe::steps::Steps;

/// Adds the models of one training library to a job. The actor comes first.
pub(super) trait ModelWriter {
    fn add_actor(&mut self) -> Result<Worker, Refusal>;
    fn add_critic(&mut self) -> Result<Worker, Refusal>;
    fn add_reference(&mut self) -> Result<Worker, Refusal>;
    fn add_reward(&mut self) -> Result<Worker, Refusal>;
}

/// What a run needs beside its actor.
#[derive(Clone, Copy)]
pub(super) struct Roles {
    pub has_critic: bool,
    /// The loss or the reward needs a reference's log-probs.
    pub has_kl: bool,
    /// A reward model runs in the trainer, and not as a server.
    pub has_reward: bool,
}

/// The models of a run.
pub(super) struct Models {
    pub actor: Worker,
    critic: Option<Worker>,
    reference: Option<Worker>,
    /// A reward model, or a copy of the actor that takes its old log-probs.
    scorer: Option<Worker>,
    prime: Option<Prime>,
    /// The loss or the reward needs a reference's log-probs.
    has_kl: bool,
}

impl Models {
    pub(super) fn add(
        job: &mut JobBuilder<'_>,
        release: &Verl,
        batch: &StepBatch,
    ) -> Result<Self, Refusal> {
        let keys = job.keys;
        let is_prime = Entry::of(job.invocation) == Entry::Prime;
        let has_reward = !release.serves_reward(keys)? && keys.flag("reward_model.enable")?;
        let kl_keys = ["actor_rollout_ref.actor.use_kl_loss", "algorithm.use_kl_in_reward"];
        let roles = Roles {
            has_critic: has_critic(keys)?,
            has_kl: keys.any_flag(&kl_keys)? || release.always_has_reference,
            has_reward: has_reward && !is_prime,
        };
        let trainer = Trainer::of(keys)?;
        trainer.check_keys(job, roles)?;
        match trainer {
            Trainer::Fsdp => {
                let mut models = Self::written_by(&mut FsdpWriter { job, release, batch }, roles)?;
                if is_prime {
                    models.prime = Prime::add(job, batch)?;
                }
                Ok(models)
            }
            _ if is_prime => {
                Err(keys.unmodelled(chosen_by(keys), &format!("PRIME on {}", trainer.name())))
            }
            Trainer::Megatron => {
                let mut writer = MegatronWriter::new(job, release, batch, roles)?;
                let models = Self::written_by(&mut writer, roles)?;
                writer.offer_layouts();
                Ok(models)
            }
            Trainer::VeOmni => Self::written_by(&mut VeOmniWriter { job, release, batch }, roles),
        }
    }

    fn written_by(writer: &mut impl ModelWriter, roles: Roles) -> Result<Self, Refusal> {
        let Roles { has_critic, has_kl, has_reward } = roles;
        let actor = writer.add_actor()?;
        let critic = has_critic.then(|| writer.add_critic()).transpose()?;
        // An actor with an adapter is its own reference.
        let reference = (has_kl && !actor.lora).then(|| writer.add_reference()).transpose()?;
        let scorer = has_reward.then(|| writer.add_reward()).transpose()?;
        Ok(Self { actor, critic, reference, scorer, prime: None, has_kl })
    }

    /// The actor, a frozen copy of it on `copy_gpus`, and a reference if it has any GPUs.
    pub(super) fn add_apart(
        job: &mut JobBuilder<'_>,
        release: &Verl,
        batch: &StepBatch,
        copy_gpus: u32,
        reference_gpus: u32,
    ) -> Result<Self, Refusal> {
        let actor = FsdpWriter { job, release, batch }.add_actor()?;
        let copy = FsdpWriter { job, release, batch: &batch.on(copy_gpus) }.add_copy(&actor)?;
        let mut writer = FsdpWriter { job, release, batch: &batch.on(reference_gpus) };
        let reference = if reference_gpus > 0 { Some(writer.add_reference()?) } else { None };
        let has_kl = reference.is_some();
        Ok(Self { actor, critic: None, reference, scorer: Some(copy), prime: None, has_kl })
    }

    pub(super) fn frozen(&self) -> impl Iterator<Item = &Worker> {
        self.scorer.iter().chain(&self.reference)
    }

    pub(super) fn trained(&self) -> impl Iterator<Item = &Worker> {
        self.critic.iter().chain([&self.actor])
    }

    /// In the order in which they are loaded.
    pub(super) fn all(&self) -> impl Iterator<Item = &Worker> {
        let others = [&self.critic, &self.reference, &self.scorer].into_iter().flatten();
        others.chain(self.prime.iter().flat_map(Prime::workers)).chain([&self.actor])
    }

    /// The models whose weights are on the GPU when an engine starts.
    pub(super) fn resident(&self) -> Vec<ModelId> {
        self.all().filter(|worker| worker.is_resident()).map(|worker| worker.id).collect()
    }

    pub(super) fn resident_names(&self) -> Vec<String> {
        self.all().filter(|worker| worker.is_resident()).map(|worker| worker.name.into()).collect()
    }

    pub(super) fn load(&self) -> Steps {
        self.all().map(Worker::load).collect()
    }

    /// Nothing, unless the launch resumes from a checkpoint that it names.
    pub(super) fn resume(&self, keys: &Keys<'_>) -> Result<Steps, Refusal> {
        let resumes = keys.word("trainer.resume_mode")? == "resume_path";
        Ok(self.trained().filter(|_| resumes).map(Worker::resume).collect())
    }

    pub(super) fn save(&self) -> Steps {
        self.trained().map(Worker::save).collect()
    }

    /// From a generated batch to updated weights. With `bypass`, the engine's log-probs serve as
    /// the old ones.
    pub(super) fn learn(&self, bypass: bool) -> Steps {
        let mut steps = Steps::default();
        if let Some(scorer) = &self.scorer {
            steps.append(scorer.forward());
        }
        if !bypass {
            steps.append(self.actor.forward());
        }
        if let Some(reference) = &self.reference {
            steps.append(reference.forward());
        } else if self.has_kl {
            steps.append(self.actor.forward_without_adapter());
        }
        if let Some(critic) = &self.critic {
            steps.append(critic.forward());
        }
        if let Some(prime) = &self.prime {
            steps.append(prime.score());
        }
        steps.append(self.trained().map(Worker::update).collect());
        steps
    }
}

fn has_critic(keys: &Keys<'_>) -> Result<bool, Refusal> {
    if keys.is_set("critic.enable") {
        keys.flag("critic.enable")
    } else {
        Ok(keys.word("algorithm.adv_estimator")? == "gae")
    }
}

pub(super) fn find_model(
    job: &mut JobBuilder<'_>,
    name: &str,
    path_key: &str,
) -> Result<FoundModel, Refusal> {
    // A list there would leave the default model in its place.
    if let Some((item, _)) = job.keys.settings.under(path_key).next() {
        return Err(job.keys.bad(item, "expected one path here, and found a list"));
    }
    job.find_model(name, path_key)
}
