//! slime's engines. They start first, on empty GPUs.

use shardlock_core::{ModelId, Part, Transition};

use super::batches::Batch;
use super::placement::{OFFLOAD_ROLLOUT, Placement, ROLLOUT_GPUS};
use super::releases::{self, Slime};
use super::trainers::dtype;
use crate::Refusal;
use crate::backends::engines::{EngineArguments, sglang};
use crate::recipe::builder::JobBuilder;
use crate::recipe::models::FoundModel;
use crate::recipe::steps::{Steps, start};
use crate::recipe::tunables::{ChangeKind, Override, divisors};

pub(super) const FRACTION: &str = "sglang_mem_fraction_static";
const GPUS_EACH: &str = "rollout_num_gpus_per_engine";

pub(super) struct Rollout<'a> {
    pub id: ModelId,
    release: &'a Slime,
    sleeps: bool,
    /// It keeps a host copy of its weights while it sleeps.
    has_host_backup: bool,
}

impl<'a> Rollout<'a> {
    pub(super) fn add(
        job: &mut JobBuilder<'_>,
        release: &'a Slime,
        placement: &Placement,
        model: &FoundModel,
        batch: &Batch,
    ) -> Result<Self, Refusal> {
        let keys = job.keys;
        let gpus = placement.rollout_gpus.unwrap_or(placement.actor_gpus);
        let gpus_each = gpus_each(job, placement, gpus)?;
        let mut arguments = EngineArguments::new(gpus_each, 1.0, batch.lengths.longest);
        arguments.dtype = Some(dtype(keys)?);
        arguments.never_sleeps = !placement.engine_sleeps && placement.rollout_gpus.is_none();
        arguments.sglang.own_fraction = true;
        arguments.sglang.memory_saver = placement.engine_sleeps;
        arguments.sglang.releases_graphs = placement.engine_sleeps;
        arguments.sglang.skips_balance_check = true;
        sglang::follow_checkpoint(job, model, &mut arguments)?;
        sglang::read_arguments(job, "sglang_", &mut arguments)?;

        job.hides_segments_from_engine = release.hides_segments;
        let id = job.add_model("rollout")?;
        job.set_rollout_engine(id, &arguments);
        if let Some(gpus) = placement.rollout_gpus {
            job.add_pool(id, gpus);
        }
        job.offer(ChangeKind::Layout, GPUS_EACH, divisors(gpus.into()).into_iter().rev());
        job.offer_engine_sizes(id, GPUS_EACH, FRACTION);
        let has_host_backup = arguments.sglang.host_backup;
        Ok(Self { id, release, sleeps: placement.engine_sleeps, has_host_backup })
    }

    pub(super) fn start(&self) -> Steps {
        let mut steps = Steps::default();
        steps.add_because(self.release.cite(releases::ENGINE_START), start(self.id), FRACTION);
        steps.append(self.sleep());
        steps
    }

    pub(super) fn generate(&self) -> Steps {
        self.driven(Transition::Generate(self.id), FRACTION)
    }

    pub(super) fn validate(&self) -> Steps {
        self.driven(Transition::Validate(self.id), FRACTION)
    }

    pub(super) fn sleep(&self) -> Steps {
        let sleep = Transition::Sleep { engine: self.id, deep: !self.has_host_backup };
        self.if_it_sleeps(sleep, OFFLOAD_ROLLOUT)
    }

    pub(super) fn wake_weights(&self) -> Steps {
        self.if_it_sleeps(Transition::wake(self.id.part(Part::Weights)), GPUS_EACH)
    }

    pub(super) fn wake_pool(&self) -> Steps {
        self.if_it_sleeps(Transition::wake(self.id.part(Part::Kv)), FRACTION)
    }

    fn if_it_sleeps(&self, transition: Transition, key: &str) -> Steps {
        if self.sleeps { self.driven(transition, key) } else { Steps::default() }
    }

    fn driven(&self, transition: Transition, key: &str) -> Steps {
        let mut steps = Steps::default();
        steps.add_because(self.release.cite(releases::DRIVER), transition, key);
        steps
    }
}

/// The GPUs of one engine. Too many for the `gpus` of all engines is a fault.
fn gpus_each(job: &mut JobBuilder<'_>, placement: &Placement, gpus: u32) -> Result<u32, Refusal> {
    let keys = job.keys;
    let each = keys.count(GPUS_EACH)?;
    if each <= gpus {
        return Ok(each);
    }
    if placement.rollout_gpus.is_none() && keys.positive(ROLLOUT_GPUS)? >= Some(each) {
        return Err(keys.unmodelled(GPUS_EACH, "an engine that is partly on the trainer's GPUs"));
    }
    let message = format!("an engine takes {each} GPUs, and the engines have {gpus}");
    job.add_conflict(message, Override::new(GPUS_EACH, gpus));
    Ok(gpus)
}
