//! verl 0.1 to main, on FSDP, FSDP2, Megatron or VeOmni, with vLLM or SGLang.
//!
//! This file is the order of moves where the engine shares the trainer's GPUs, and `apart` that
//! where it has its own. `releases` says how the releases differ, and `code` where in verl each
//! move is made.

mod apart;
mod async_flow;
mod batches;
mod code;
mod engine;
mod entry;
mod export;
mod fsdp;
mod idle_keys;
mod kernels;
mod keys;
mod loops;
mod loss;
mod megatron;
mod micro_batches;
mod models;
mod precision;
mod prime;
mod releases;
mod rollout;
mod servers;
mod sglang;
mod traces;
mod trainers;
mod veomni;

use std::sync::LazyLock;

use self::batches::{StepBatch, length_limit};
use self::engine::Place;
use self::entry::Entry;
use self::loops::Loop;
use self::models::Models;
use self::releases::{RewardModel, Verl, Workers};
use self::rollout::Rollout;
use super::{Framework, Recipe, Style};
use crate::Refusal;
use crate::read::{Setting, Value};
use crate::recipe::builder::{JobBuilder, Nodes};
use crate::recipe::citation::{Citation, Function};
use crate::recipe::images::Images;
use crate::recipe::keys::Keys;
use crate::recipe::steps::Steps;
use crate::recipe::table::Table;
use crate::recipe::translation::ClusterKeys;

const CLUSTER: ClusterKeys =
    ClusterKeys { nodes: "trainer.nnodes", gpus_each: "trainer.n_gpus_per_node" };

pub(super) static VERL: Framework = Framework {
    names: &["verl"],
    tools: &[],
    signs: &["trainer.main", ".main_", "actor_rollout_ref"],
    releases: releases::RELEASES,
    table: LazyLock::new(|| {
        let with = |first| {
            Table::new(&[first, keys::KEYS, megatron::KEYS, veomni::KEYS, idle_keys::IDLE_KEYS])
        };
        with(&[]).or_with(entry::MEGATRON_FILE, with(megatron::FILE_DEFAULTS))
    }),
    engine_key: Some("actor_rollout_ref.rollout.name"),
    style: Style::Hydra,
    traces: traces::TRACES,
    recognises: entry::recognises,
    settings: entry::settings,
};

impl Recipe for Verl {
    fn write(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let program = &job.invocation.program;
        let entry = Entry::of(job.invocation);
        if entry == Entry::AsyncFlow {
            return async_flow::write(job, self);
        }
        let driver = Loop::add(job, self)?;
        if entry == Entry::Other {
            let model = if driver == Loop::FullyAsync { "fully asynchronous" } else { "PPO" };
            job.warn(format!(
                "{program} is taken to move its models as verl's {model} trainer does"
            ));
        }
        job.set_cluster(nodes(job.keys))?;
        job.out.cluster_keys = Some(CLUSTER);
        warn_of_too_few_visible_gpus(job);
        // verl starts its own engines, so any server of the script's is a judge or a teacher.
        crate::backends::servers::find_rollout(job, false)?;
        job.expands_segments = self.expands_segments;
        let batch = StepBatch::add(job, self, driver)?;
        let models = Models::add(job, self, &batch)?;
        if driver != Loop::Shared {
            return apart::write(job, self, driver, &models, &batch);
        }
        let rollout = Rollout::add(job, self, &models, &batch, Place::SHARED)?;
        let servers = servers::add_reward_and_teachers(job, self, &models, &batch)?;

        count_images(job, &models, &batch)?;
        precision::count_copies(job, &models, Some(rollout.id))?;

        let mut start = models.load();
        start.append(rollout.trim_before_start());
        start.append(servers.start);
        start.append(rollout.start());
        start.append(models.resume(job.keys)?);
        let mut learn = servers.score;
        learn.append(models.learn(driver.bypasses_old_log_probs(job.keys, self)?));
        self.write_schedule(job, &models, &rollout, start, learn)
    }
}

impl Verl {
    fn cite(&self, function: Function) -> Citation {
        function.read_in(self.read_in)
    }

    fn uses_legacy_workers(&self, keys: &Keys<'_>) -> Result<bool, Refusal> {
        Ok(match self.workers {
            Workers::Legacy => true,
            Workers::LegacyUnlessDisabled => {
                keys.word("trainer.use_legacy_worker_impl")? != "disable"
            }
            Workers::Engine => false,
        })
    }

    fn uses_v1_driver(&self, keys: &Keys<'_>) -> Result<bool, Refusal> {
        Ok(self.has_v1_driver && keys.flag("trainer.use_v1")?)
    }

    /// The token budget of the critic's update.
    fn critic_budget_key(&self, keys: &Keys<'_>) -> Result<&'static str, Refusal> {
        Ok(if self.uses_v1_driver(keys)? {
            self.critic_keys.forward_budget
        } else {
            "critic.ppo_max_token_len_per_gpu"
        })
    }

    /// Whether a reward model would be a server, and not an FSDP worker.
    fn serves_reward(&self, keys: &Keys<'_>) -> Result<bool, Refusal> {
        match self.reward_model {
            RewardModel::FsdpWorker => Ok(false),
            RewardModel::ServerUnlessDisabled => keys.flag("reward_model.use_reward_loop"),
            RewardModel::Server => Ok(true),
        }
    }

    /// Puts generation, validation and saves around `learn`. `init` leaves the engine asleep.
    fn write_schedule(
        &self,
        job: &mut JobBuilder<'_>,
        models: &Models,
        rollout: &Rollout<'_>,
        mut init: Steps,
        learn: Steps,
    ) -> Result<(), Refusal> {
        let keys = job.keys;
        let validates_first = keys.flag("trainer.val_before_train")?;
        let validation_period = keys.positive("trainer.test_freq")?;
        let save_period = keys.positive("trainer.save_freq")?;
        let mut step = Steps::default();
        if validates_first && keys.flag("trainer.val_only")? {
            job.assume("`val_only` ends the run after one validation, which is shown as its step");
            step.append(rollout.awake_for(rollout.validate()));
        } else if self.syncs_at_end_of_step {
            // Each step begins with the engine awake.
            init.append(rollout.hand_over());
            if validates_first {
                init.append(rollout.validate());
            }
            step.append(rollout.generate());
            step.append(rollout.sleep());
            step.append(learn);
            step.every(save_period, models.save());
            step.append(rollout.hand_over());
            step.every(validation_period, rollout.validate());
        } else {
            // Each generation has a hand-over of its own.
            if validates_first {
                init.append(rollout.awake_for(rollout.validate()));
            }
            step.append(rollout.awake_for(rollout.generate()));
            step.append(learn);
            step.every(validation_period, rollout.awake_for(rollout.validate()));
            step.every(save_period, models.save());
        }
        job.set_schedule(init, step);
        Ok(())
    }
}

fn nodes(keys: &Keys<'_>) -> Result<Nodes, Refusal> {
    let count = keys.count(CLUSTER.nodes)?;
    Ok(Nodes { count, gpus_each: keys.count(CLUSTER.gpus_each)? })
}

fn count_images(
    job: &mut JobBuilder<'_>,
    models: &Models,
    batch: &StepBatch,
) -> Result<(), Refusal> {
    if !models.actor.model.has_tower() {
        return Ok(());
    }
    let keys = job.keys;
    // A tool can answer with images.
    let has_tools = keys.flag("actor_rollout_ref.rollout.multi_turn.enable")?;
    job.count_images(Images {
        prompt_tokens: if has_tools { None } else { Some(length_limit(keys, "prompt")?) },
        per_prompt: keys.positive("actor_rollout_ref.rollout.limit_images")?.map(u64::from),
        // The other workers have this key, and never read it.
        frozen: batch.legacy
            && !models.actor.is_megatron()
            && keys.flag("actor_rollout_ref.actor.freeze_vision_tower")?,
        budgeted: keys.flag("actor_rollout_ref.actor.use_dynamic_bsz")?,
        ..Images::default()
    })
}

fn warn_of_too_few_visible_gpus(job: &mut JobBuilder<'_>) {
    let per_node = job.gpus_per_node();
    if let Some(Setting { value: Value::Text(visible), origin }) =
        job.keys.environment.get("CUDA_VISIBLE_DEVICES")
        && visible.split(',').count() < per_node as usize
    {
        job.warn(format!(
            "{origin}: CUDA_VISIBLE_DEVICES has fewer than {per_node} GPUs, which works only if \
             Ray is already running with more"
        ));
    }
}
