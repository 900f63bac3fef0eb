//! The AsyncFlow recipe. The actor, a copy of it for old log-probs, the reference and the engine
//! each have GPUs of their own, and nothing sleeps.

use shardlock_core::limits::LAG_MAX;
use shardlock_core::{Bytes, Transition};
use shardlock_job::file::Memory;

use super::batches::StepBatch;
use super::engine::{FRACTION, Place, Rest, add_engine};
use super::export::BUCKET;
use super::loops::Loop;
use super::models::Models;
use super::releases::Verl;
use super::servers::set_apart;
use super::trainers::{Trainer, chosen_by};
use crate::Refusal;
use crate::recipe::builder::{JobBuilder, Nodes};
use crate::recipe::citation::{Citation, Function};
use crate::recipe::keys::Keys;
use crate::recipe::steps::{Steps, start, sync_with};

const fn driver(name: &'static str) -> Citation {
    Function::new("async_flow/async_flow_trainer.py", name).read_in("verl-recipe")
}

const START: Citation = driver("AsyncFlowGRPOTrainer.init_workers");
const STEP: Citation = driver("AsyncFlowGRPOTrainer.fit");

pub(super) fn write(job: &mut JobBuilder<'_>, release: &Verl) -> Result<(), Refusal> {
    let keys = job.keys;
    if Trainer::of(keys)? != Trainer::Fsdp {
        return Err(keys.unmodelled(chosen_by(keys), "AsyncFlow other than on FSDP"));
    }
    let role = |name| format!("async_resources.{name}");
    let count = keys.count(&role("actor_train.nnodes"))?;
    let gpus_each = keys.count(&role("actor_train.n_gpus_per_node"))?;
    job.set_cluster(Ok(Nodes { count, gpus_each }))?;
    job.expands_segments = release.expands_segments;
    job.warn(
        "AsyncFlow's queues and cached weights are not counted on the host, and the process floors \
         used here are NVIDIA's",
    );
    let batch = StepBatch::add(job, release, Loop::Shared)?;
    keys.count(&role("actor_fwd.nnodes"))?;
    let copy_gpus = gpus_at(keys, &role("actor_fwd"))?;
    let reference_gpus = gpus_at(keys, &role("ref_fwd"))?;
    let models = Models::add_apart(job, release, &batch, copy_gpus, reference_gpus)?;
    let engine_gpus = keys
        .count("trainer.nnodes")?
        .saturating_mul(keys.count("actor_rollout_ref.rollout.n_gpus_per_node")?);
    let place = Place::apart(engine_gpus);
    let engine = add_engine(job, release, &models, &batch, place, Rest::Nothing)?.id;
    super::count_images(job, &models, &batch)?;
    let mut step = Steps::default();
    step.add_because(STEP, Transition::Generate(engine), FRACTION);
    for (worker, gpus) in models.frozen().zip([copy_gpus, reference_gpus]) {
        set_apart(job, worker.id, gpus);
        step.append(worker.forward());
    }

    let actor = &models.actor;
    // One bucket is filled while the other is sent.
    let buckets = Bytes::mib(keys.count(BUCKET)?.into()) * 2;
    job.table_mut(actor.id).sync_bucket = Some(Memory(buckets));
    let staleness = keys.positive("async_flow.staleness")?.unwrap_or(0);
    job.table_mut(engine).max_lag = u8::try_from(staleness.min(LAG_MAX.into())).ok();
    let sync = actor.with_weights(STEP, sync_with(actor.id, engine, |_| {}), Some(FRACTION));

    let mut init = models.load();
    init.add_because(START, start(engine), FRACTION);
    init.append(sync.clone());
    step.append(actor.update());
    step.append(sync);
    step.every(keys.positive("trainer.save_freq")?, actor.save());
    job.set_schedule(init, step);
    Ok(())
}

/// The GPUs of the role whose settings are under `prefix`. With no nodes, it is left out.
fn gpus_at(keys: &Keys<'_>, prefix: &str) -> Result<u32, Refusal> {
    let nodes = keys.positive(&format!("{prefix}.nnodes"))?.unwrap_or(0);
    Ok(nodes.saturating_mul(keys.count(&format!("{prefix}.n_gpus_per_node"))?))
}
