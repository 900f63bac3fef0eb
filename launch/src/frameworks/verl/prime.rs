//! The reward model of the PRIME recipe: a language model that is trained in every step, beside a
//! frozen copy of its own.

use shardlock_core::{Role, Transition};
use shardlock_model::Dtype;

use super::batches::StepBatch;
use super::code::PRIME_REWARD;
use super::fsdp::REWARD;
use super::micro_batches::SizeKeys;
use crate::Refusal;
use crate::backends::verl_worker::{Worker, WorkerSetup};
use crate::recipe::builder::JobBuilder;
use crate::recipe::lengths::job_count;
use crate::recipe::steps::Steps;

const FROZEN: &str = "reward_ref";

pub(super) struct Prime {
    trained: Worker,
    frozen: Worker,
    /// It is updated, and not only run.
    learns: bool,
    /// It scores in a pass of its own, and not only as it learns.
    scores: bool,
}

impl Prime {
    /// `None` where the launch turns the reward model off.
    pub(super) fn add(
        job: &mut JobBuilder<'_>,
        batch: &StepBatch,
    ) -> Result<Option<Self>, Refusal> {
        let keys = job.keys;
        if !keys.flag("reward_model.enable")? {
            return Ok(None);
        }
        let set_up = |job: &mut JobBuilder<'_>, name, path_key| {
            Ok::<_, Refusal>(WorkerSetup {
                name,
                model: job.find_model("reward", path_key)?,
                strategy_key: "reward_model.strategy",
                shards: batch.gpus,
                code: &PRIME_REWARD,
                read_in: "verl-recipe",
            })
        };
        let setup = set_up(job, FROZEN, "reward_model.model.ref_path")?;
        let mut frozen = Worker::add_frozen(job, setup)?;
        frozen.keep_whole(job, &format!("{}.param_offload", REWARD.fsdp))?;
        let setup = set_up(job, "reward", "reward_model.model.path")?;
        let mut trained = Worker::add_trained(job, setup, REWARD.fsdp, None)?;

        for (worker, role) in [(&mut frozen, Role::Teacher), (&mut trained, Role::Actor)] {
            let cut =
                batch.divide_for(job, worker.id, REWARD)?.cut_forward(job, &SizeKeys::reward())?;
            let tokens = job.token_range(cut.tokens);
            let table = job.table_mut(worker.id);
            table.role = Some(role.name().into());
            table.dtype = Some(Dtype::F32);
            table.tokens = Some(tokens);
            table.forward_micro_batches = Some(cut.count);
            table.scales_logits = Some(false);
            worker.keys.forward = Some(cut.key);
        }
        let mini_batch = u64::from(keys.count("reward_model.mini_batch_size")?);
        trained.optimizer_steps = job_count(batch.sequences().div_ceil(mini_batch));
        trained.keys.backward = trained.keys.forward.clone();
        let checkpoints = keys.flag("reward_model.model.enable_gradient_checkpointing")?;
        let table = job.table_mut(trained.id);
        table.checkpointing = Some(checkpoints);
        table.micro_batches =
            table.forward_micro_batches.map(|all| all.div_ceil(trained.optimizer_steps.max(1)));
        // The frozen copy runs inside each forward of the trained one.
        table.teacher = Some(FROZEN.into());
        let update = keys.word("reward_model.model.update")?;
        let learns = !["", "none"].contains(&update.as_str());
        Ok(Some(Self { trained, frozen, learns, scores: update != "after" }))
    }

    pub(super) fn workers(&self) -> [&Worker; 2] {
        [&self.trained, &self.frozen]
    }

    /// Both models are on the GPU for all of it. Scoring after the update holds the same as scoring
    /// before the next, so the schedule has one order for both.
    pub(super) fn score(&self) -> Steps {
        let source = self.frozen.cite(PRIME_REWARD.forward);
        let mut steps = Steps::default();
        self.frozen.onload_weights(&mut steps, source);
        let key = self.frozen.keys.forward.as_deref();
        steps.add_because(source, Transition::forward(self.frozen.id), key);
        if self.scores {
            steps.append(self.trained.forward());
        }
        if self.learns {
            steps.append(self.trained.update());
        }
        self.frozen.offload_weights(&mut steps, source);
        steps
    }
}
