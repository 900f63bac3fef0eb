//! Trinity-RFT: verl's workers on some GPUs, and inference engines on the others.

mod explorers;
mod keys;
mod workers;

use std::sync::LazyLock;

use shardlock_core::limits::LAG_MAX;
use shardlock_core::{Bytes, ModelId, Transition};
use shardlock_job::file::Memory;

use self::explorers::GpuSplit;
use self::workers::Trainer;
use super::{Framework, Recipe, Release, Style};
use crate::backends::engines::vllm::vllm;
use crate::backends::verl_worker::{ENGINE_WORKER_INIT, Worker};
use crate::recipe::builder::{JobBuilder, Nodes};
use crate::recipe::citation::{Citation, Function};
use crate::recipe::images::Images;
use crate::recipe::keys::Keys;
use crate::recipe::steps::{Steps, sync_with};
use crate::recipe::table::Table;
use crate::recipe::translation::ClusterKeys;
use crate::versions::Traces;
use crate::{Refusal, Version};

const CLUSTER: ClusterKeys =
    ClusterKeys { nodes: "cluster.node_num", gpus_each: "cluster.gpu_per_node" };
const ENGINES: &str = "explorer.rollout_model.engine_num";
const FRACTION: &str = "explorer.rollout_model.gpu_memory_utilization";

const ENGINE_START: Function =
    Function::new("trinity/common/models/vllm_model.py", "vLLMRolloutModel.prepare");
const GENERATE: Function = Function::new("trinity/explorer/explorer.py", "Explorer.explore_step");
const SYNC: Function = Function::new("trinity/trainer/trainer.py", "Trainer.sync_weight");

pub(super) static TRINITY: Framework = Framework {
    names: &["trinity", "trinity-rft"],
    tools: &["trinity"],
    signs: &["trinity run"],
    releases: &[Release {
        name: "0.6",
        since: Version([0, 6, 0]),
        engines: &[vllm([0, 11, 0])],
        only_by_name: false,
        recipe: &Trinity { read_in: "trinity-rft 0.6.0", verl_read_in: "verl 0.8.0" },
    }],
    table: LazyLock::new(|| Table::new(&[keys::KEYS])),
    engine_key: Some("explorer.rollout_model.engine_type"),
    style: Style::File,
    traces: Traces::NONE,
    recognises: |run| {
        run.program == "trinity run"
            || ["explorer.", "buffer.", "synchronizer."].iter().any(|key| run.mentions(key))
    },
    settings: |run| Ok(run.flags()?),
};

/// What one release of Trinity-RFT does.
struct Trinity {
    /// The published version whose source the moves cite.
    read_in: &'static str,
    /// The same for verl, whose workers it trains with.
    verl_read_in: &'static str,
}

impl Recipe for Trinity {
    fn write(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let keys = job.keys;
        let Algorithm { has_critic, has_kl } = algorithm(keys)?;
        let longest = longest(keys)?;
        job.set_cluster(nodes(keys))?;
        job.out.cluster_keys = Some(CLUSTER);
        let split = GpuSplit::add(job)?;
        let trainer = Trainer::add(job, self, &split, longest)?;
        let actor = trainer.add_actor(job)?;
        let critic = if has_critic { Some(trainer.add_critic(job)?) } else { None };
        // An actor with an adapter is its own reference.
        let reference =
            if has_kl && !actor.lora { Some(trainer.add_reference(job)?) } else { None };
        let (rollout, start) = explorers::add_engines(job, self, &split, &actor, longest)?;
        if actor.model.has_tower() {
            // A workflow can put images anywhere in a sequence.
            let budgeted = keys.flag("trainer.use_dynamic_bsz")?;
            job.count_images(Images { budgeted, ..Images::default() })?;
        }
        let sync = self.add_sync(job, &actor, rollout, &split)?;
        let sync_period = keys.count(interval_key(keys))?.min(LAG_MAX.into());
        job.table_mut(rollout).max_lag = u8::try_from(sync_period - 1).ok();

        let workers = critic.iter().chain(&reference).chain([&actor]);
        let mut init: Steps = workers.map(Worker::load).collect();
        init.add(ENGINE_WORKER_INIT.read_in(self.verl_read_in), Transition::Trim);
        init.append(start);
        init.append(sync.clone());

        let mut step = Steps::default();
        step.add_because(self.cite(GENERATE), Transition::Generate(rollout), FRACTION);
        if !keys.flag("algorithm.bypass_old_logprobs")? {
            step.append(actor.forward());
        }
        if let Some(reference) = &reference {
            step.append(reference.forward());
        } else if has_kl {
            step.append(actor.forward_without_adapter());
        }
        if let Some(critic) = &critic {
            step.append(critic.forward());
            step.append(critic.update());
        }
        step.append(actor.update());
        step.every(Some(sync_period), sync);
        job.set_schedule(init, step);
        Ok(())
    }
}

impl Trinity {
    fn cite(&self, function: Function) -> Citation {
        function.read_in(self.read_in)
    }

    /// Sets the size of the sync's bucket, and returns one sync.
    fn add_sync(
        &self,
        job: &mut JobBuilder<'_>,
        actor: &Worker,
        rollout: ModelId,
        split: &GpuSplit,
    ) -> Result<Steps, Refusal> {
        let keys = job.keys;
        let megabytes = keys.count("explorer.rollout_model.weight_sync_buffer_size")?;
        job.table_mut(actor.id).sync_bucket = Some(Memory(Bytes::mib(megabytes.into())));
        // NCCL carries no adapter, and cannot send from a GPU to itself.
        let uses_nccl = keys.word("synchronizer.sync_method")? == "nccl"
            && !actor.lora
            && !split.is_colocated();
        let sync = sync_with(actor.id, rollout, |options| options.via_host = !uses_nccl);
        Ok(actor.with_weights(self.cite(SYNC), sync, Some(FRACTION)))
    }
}

/// The models that an algorithm needs beside the actor.
struct Algorithm {
    has_critic: bool,
    /// It needs a reference's log-probs.
    has_kl: bool,
}

fn algorithm(keys: &Keys<'_>) -> Result<Algorithm, Refusal> {
    let key = "algorithm.algorithm_type";
    match keys.word(key)?.as_str() {
        "ppo" => Ok(Algorithm { has_critic: true, has_kl: true }),
        "grpo" | "grpo_verl" | "multi_step_grpo" | "gigpo" | "gspo" | "sapo" | "cispo" | "rloo"
        | "reinforceplusplus" | "opmd" | "topr" | "rec" | "mix" | "mix_chord" => {
            Ok(Algorithm { has_critic: false, has_kl: true })
        }
        "dapo" | "asymre" | "raft" | "sppo" | "jsd" | "on_policy_distill" => {
            Ok(Algorithm { has_critic: false, has_kl: false })
        }
        _ => Err(keys.unmodelled(key, "an algorithm without rollouts, or one of your own")),
    }
}

fn interval_key(keys: &Keys<'_>) -> &'static str {
    let own = "synchronizer.trainer_sync_interval";
    if keys.is_set(own) { own } else { "synchronizer.sync_interval" }
}

/// The tokens of the longest sequence.
fn longest(keys: &Keys<'_>) -> Result<u64, Refusal> {
    let prompt = keys.positive("model.max_prompt_tokens")?;
    let response = keys.positive("model.max_response_tokens")?;
    match (keys.positive("model.max_model_len")?, prompt, response) {
        (Some(whole), ..) => Ok(whole.into()),
        (None, Some(prompt), Some(response)) => Ok(u64::from(prompt) + u64::from(response)),
        _ => Err(keys.missing("model.max_model_len")),
    }
}

fn nodes(keys: &Keys<'_>) -> Result<Nodes, Refusal> {
    let count = keys.positive(CLUSTER.nodes)?;
    match count.zip(keys.positive(CLUSTER.gpus_each)?) {
        Some((count, gpus_each)) => Ok(Nodes { count, gpus_each }),
        None => Err(keys.bad(CLUSTER.gpus_each, "the cluster is found at run time; give --gpus")),
    }
}
