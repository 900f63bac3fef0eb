//! Which GPUs the trainers and the engines get, and who makes room for whom.

use super::releases::Slime;
use crate::Refusal;
use crate::recipe::builder::{JobBuilder, Nodes};
use crate::recipe::keys::Keys;
use crate::recipe::translation::ClusterKeys;
use crate::recipe::tunables::Override;

const ACTOR: ClusterKeys =
    ClusterKeys { nodes: "actor_num_nodes", gpus_each: "actor_num_gpus_per_node" };
pub(super) const ROLLOUT_GPUS: &str = "rollout_num_gpus";
pub(super) const OFFLOAD_TRAIN: &str = "offload_train";
pub(super) const OFFLOAD_ROLLOUT: &str = "offload_rollout";

pub(super) struct Placement {
    pub actor_gpus: u32,
    /// `None` where the engines share the actor's GPUs.
    pub rollout_gpus: Option<u32>,
    /// `None` where there is no critic, or it shares the actor's GPUs.
    pub critic_gpus: Option<u32>,
    pub has_critic: bool,
    /// A trainer pauses whenever it has no work.
    pub pauses: bool,
    /// The engines release their memory while the trainers work.
    pub engine_sleeps: bool,
    /// The driver is `train_async.py`.
    pub is_asynchronous: bool,
}

impl Placement {
    /// Reads the placement, and sets the size of the cluster.
    pub(super) fn add(job: &mut JobBuilder<'_>, release: &Slime) -> Result<Self, Refusal> {
        let keys = job.keys;
        let colocates = keys.flag("colocate")?;
        let has_critic = keys.word("advantage_estimator")? == "ppo";
        let shares_with_critic = has_critic && !release.critic_has_own_gpus;
        let actor =
            Nodes { count: keys.count(ACTOR.nodes)?, gpus_each: keys.count(ACTOR.gpus_each)? };
        let critic_gpus = if has_critic && release.critic_has_own_gpus {
            let nodes = keys.positive("critic_num_nodes")?.unwrap_or(actor.count);
            let each = keys.positive("critic_num_gpus_per_node")?.unwrap_or(actor.gpus_each);
            Some(nodes.saturating_mul(each))
        } else {
            None
        };
        let rollout_gpus = if colocates { None } else { Some(keys.count(ROLLOUT_GPUS)?) };
        let apart = rollout_gpus.unwrap_or(0).saturating_add(critic_gpus.unwrap_or(0));
        let actor_gpus = set_cluster(job, actor, apart)?;
        if colocates && keys.positive(ROLLOUT_GPUS)?.is_some_and(|gpus| gpus != actor_gpus) {
            job.assume("only the GPUs that have both a trainer and an engine are shown");
        }

        let mut is_asynchronous = job.invocation.program.contains("train_async");
        if is_asynchronous && colocates {
            let message = "`train_async.py` cannot share the trainer's GPUs with the engines";
            job.add_conflict(message.into(), Override::new("colocate", false));
            is_asynchronous = false;
        }
        let pauses = offloads(keys, OFFLOAD_TRAIN, colocates)? || shares_with_critic;
        if pauses && !colocates && !shares_with_critic {
            return Err(keys.unmodelled(OFFLOAD_TRAIN, "a paused trainer on GPUs of its own"));
        }
        let engine_sleeps = offloads(keys, OFFLOAD_ROLLOUT, colocates)?;
        if engine_sleeps && is_asynchronous {
            let what = "engines that release their memory under `train_async.py`";
            return Err(keys.unmodelled(OFFLOAD_ROLLOUT, what));
        }
        if colocates {
            for (key, is_on) in [(OFFLOAD_TRAIN, pauses), (OFFLOAD_ROLLOUT, engine_sleeps)] {
                if !is_on {
                    job.offer_flag(key);
                }
            }
        }
        Ok(Self {
            actor_gpus,
            rollout_gpus,
            critic_gpus,
            has_critic,
            pauses,
            engine_sleeps,
            is_asynchronous,
        })
    }
}

fn offloads(keys: &Keys<'_>, key: &str, colocates: bool) -> Result<bool, Refusal> {
    let chosen = if keys.is_set(key) { keys.flag(key)? } else { colocates };
    Ok(keys.flag("offload")? || chosen)
}

/// Returns the actor's GPUs: all but those that are set `apart`.
fn set_cluster(job: &mut JobBuilder<'_>, actor: Nodes, apart: u32) -> Result<u32, Refusal> {
    job.out.cluster_keys = Some(ACTOR);
    job.out.gpus_apart = apart;
    if apart == 0 {
        job.set_cluster(Ok(actor))?;
        return Ok(job.gpus());
    }
    let gpus = actor.count.saturating_mul(actor.gpus_each).saturating_add(apart);
    job.set_cluster(Ok(Nodes { count: 1, gpus_each: gpus }))?;
    let per_node = job.keys.count("num_gpus_per_node")?.min(job.gpus());
    job.out.file.cluster.gpus_per_node = Some(per_node);
    let left = job.gpus().checked_sub(apart).filter(|left| *left > 0);
    left.ok_or_else(|| {
        let reason = format!("that leaves the actor none of the {} GPUs", job.gpus());
        job.keys.bad(ROLLOUT_GPUS, reason)
    })
}
