//! What ms-swift generates with: the actor itself, a server, or an engine of the trainer's own.

use shardlock_core::{ModelId, Role};
use shardlock_job::file::Range;

use super::engines::Engines;
use super::releases::{
    ENGINE_GENERATE, ENGINE_START, EnginePlace, GENERATE, GKD_OFFLOAD, GRPO_OFFLOAD, Swift,
};
use super::sequences::Generator;
use super::{Method, Run, is_given};
use crate::Refusal;
use crate::backends::processes::visible_gpus;
use crate::backends::servers::Server;
use crate::backends::trainer::Generation;
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::steps::Steps;
use crate::recipe::tunables::Override;

const DEVICE: &str = "vllm_device";
const WORKERS: &str = "num_infer_workers";

/// Where the sequences come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// GKD on a fixed data set.
    Data,
    Actor,
    Server,
    /// An engine on every one of the trainer's GPUs.
    Colocated,
    /// This many engines in each node, which the trainer's processes run on further GPUs.
    Workers(u32),
}

impl Source {
    /// The source of a launch that generates, once its cluster is known.
    pub(super) fn find(job: &mut JobBuilder<'_>, release: &Swift) -> Result<Self, Refusal> {
        let keys = job.keys;
        let has_address =
            is_given(keys, "vllm_server_host") || is_given(keys, "vllm_server_base_url");
        if !keys.flag("use_vllm")? {
            return Ok(Self::Actor);
        }
        if Self::names_workers(job) {
            require_own_devices(job)?;
        }
        match release.engine_place {
            EnginePlace::Mode => Self::of_mode(keys),
            _ if !["", "server", "colocate"].contains(&keys.word("vllm_mode")?.as_str()) => {
                Err(keys.bad("vllm_mode", "expected colocate or server"))
            }
            _ if has_address => Ok(Self::Server),
            EnginePlace::Address => Ok(Self::Colocated),
            EnginePlace::Workers => Self::of_workers(job),
        }
    }

    pub(super) const fn generator(self, server: Option<&Server>) -> Generator<'_> {
        match self {
            Self::Data => Generator::None,
            Self::Actor => Generator::Actor,
            Self::Server => Generator::Server(server),
            Self::Colocated | Self::Workers(_) => Generator::Engine,
        }
    }

    pub(super) fn of_mode(keys: &Keys<'_>) -> Result<Self, Refusal> {
        match keys.word("vllm_mode")?.as_str() {
            "server" => Ok(Self::Server),
            "colocate" => Ok(Self::Colocated),
            _ => Err(keys.bad("vllm_mode", "expected colocate or server")),
        }
    }

    /// Whether the launch places engines as only 3.4 and earlier do.
    pub(super) fn names_workers(job: &JobBuilder<'_>) -> bool {
        let keys = job.keys;
        let has_spare = visible_gpus(keys).ok().flatten() == job.gpus_per_node().checked_add(1);
        let has_mode = is_given(keys, "vllm_server_host") || keys.is_set("vllm_mode");
        let is_named = has_spare || keys.is_set(WORKERS) || is_given(keys, DEVICE);
        is_named && !has_mode && keys.flag("use_vllm").is_ok_and(|uses| uses)
    }

    /// The workers take either all of a node's GPUs, or exactly those that the trainer leaves.
    fn of_workers(job: &mut JobBuilder<'_>) -> Result<Self, Refusal> {
        let keys = job.keys;
        let (workers, ranks) = (keys.count(WORKERS)?, job.gpus_per_node());
        let visible = visible_gpus(keys)?;
        let has_spare = visible == Some(ranks.saturating_add(workers));
        match visible {
            _ if has_spare => Ok(Self::Workers(workers)),
            None if workers != ranks => Ok(Self::Workers(workers)),
            Some(visible) if workers != ranks || visible != ranks => {
                let message = format!(
                    "{visible} GPUs are neither the {workers} workers' alone, nor those and the \
                     trainer's {ranks}"
                );
                if !keys.is_set(WORKERS) {
                    return Err(keys.bad(WORKERS, message));
                }
                let cure = if visible > ranks { visible - ranks } else { ranks };
                job.add_conflict(message, Override::new(WORKERS, cure));
                Ok(Self::Workers(workers))
            }
            _ => Ok(Self::Colocated),
        }
    }
}

/// Refuses workers that `vllm_device` puts on only some of the trainer's GPUs.
fn require_own_devices(job: &JobBuilder<'_>) -> Result<(), Refusal> {
    let keys = job.keys;
    if keys.positive(WORKERS)?.unwrap_or(1) == job.gpus_per_node() {
        return Ok(());
    }
    for key in keys.settings.under(DEVICE).map(|(key, _)| key).chain([DEVICE]) {
        let device = keys.settings.get(key).and_then(|it| it.value.written());
        let index = device.and_then(|device| device.strip_prefix("cuda:")?.parse::<u32>().ok());
        if index.is_some_and(|index| index < job.gpus_per_node()) {
            return Err(keys.unmodelled(key, "an engine on some of the trainer's GPUs"));
        }
    }
    Ok(())
}

/// The moves of generating, by where they go in the schedule.
#[derive(Default)]
pub(super) struct Rollout {
    pub before_loading: Steps,
    pub after_loading: Steps,
    pub after_preparing: Steps,
    /// Makes one batch.
    pub generate: Steps,
}

impl From<Generation> for Rollout {
    fn from(Generation { start, generate }: Generation) -> Self {
        Self { before_loading: start, generate, ..Self::default() }
    }
}

impl Run<'_> {
    pub(super) fn add_generation(
        &self,
        job: &mut JobBuilder<'_>,
        reference: Option<ModelId>,
        server: Option<Server>,
    ) -> Result<Rollout, Refusal> {
        if self.source == Source::Actor {
            let source = self.cite(GENERATE);
            self.describe_prefill(job, self.rank_sequences());
            let own = self.actor.add_own_generation(job, source, &self.batches, self.lengths)?;
            return Ok(own.into());
        }
        let offload = if self.method == Method::Grpo { GRPO_OFFLOAD } else { GKD_OFFLOAD };
        let engines = Engines {
            release: self.release,
            actor: &self.actor,
            reference,
            rank_sequences: Some(self.rank_sequences()),
            starts_in: self.cite(ENGINE_START),
            generates_in: self.cite(ENGINE_GENERATE),
            offloads_in: self.cite(offload),
        };
        // GKD starts a colocated engine even if it will never generate.
        if self.source == Source::Data && has_idle_engine(job, self.release)? {
            let rollout = engines.add_colocated(job)?;
            // In a job, an engine that makes no batch and is never synced has the role of a judge.
            if let Some(table) = job.out.file.models.get_mut("rollout") {
                table.role = Some(Role::Reward.name().into());
                table.source = Some(self.actor.model.source.clone());
                (table.serves, table.adapter_slot) = (None, None);
            }
            return Ok(Rollout { generate: Steps::default(), ..rollout });
        }
        engines.add(job, self.source, server)
    }

    /// The prompts of all the `sequences` that the actor generates at once take one pass.
    pub(super) fn describe_prefill(&self, job: &mut JobBuilder<'_>, sequences: u64) {
        let prompt = self.longest_prompt.unwrap_or(u64::MAX).min(self.lengths.longest);
        let high = prompt.saturating_mul(sequences);
        job.table_mut(self.actor.id).prefill_tokens =
            Some(Range { low: sequences.min(high), high });
    }
}

fn has_idle_engine(job: &mut JobBuilder<'_>, release: &Swift) -> Result<bool, Refusal> {
    Ok(Source::find(job, release)? == Source::Colocated)
}
