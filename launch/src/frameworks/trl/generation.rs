//! How TRL generates: with the actor itself, a server, or an engine inside the trainer's process.

use shardlock_core::{ModelId, Part, Rule, Transition};
use shardlock_job::file::{GatherName, Range, StrategyName};

use super::Run;
use super::ppo::ROLLOUT_BATCH;
use super::releases::{EnginePlace, Sleep, Trl};
use super::trainers::Trainer;
use super::workload::{completion_key, engine_limit};
use crate::Refusal;
use crate::backends::engines::EngineArguments;
use crate::backends::processes::visible_gpus;
use crate::backends::savings;
use crate::backends::servers::{self, Server};
use crate::backends::trainer::{ENGINE_FRACTION, Generation, add_colocated_engine};
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::steps::start;
use crate::recipe::tunables::{ChangeKind, Override};

const SLEEP: &str = "vllm_enable_sleep_mode";
const DEVICE: &str = "vllm_device";

/// What generates in one launch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Actor,
    Server,
    /// An engine on every trainer's GPU.
    Colocated,
    /// The first rank's engine, on the GPU of a trainer or on one of its own.
    Device {
        is_shared: bool,
    },
}

impl Place {
    /// The key of the engine's longest sequence.
    pub(super) fn length_key(self) -> Option<&'static str> {
        match self {
            Self::Actor | Self::Server => None,
            Self::Colocated => Some("vllm_max_model_length"),
            Self::Device { .. } => Some("vllm_max_model_len"),
        }
    }
}

impl Trl {
    /// Finds what generates. It leaves the cluster at the GPUs that train.
    pub(super) fn place_engine(
        &self,
        job: &mut JobBuilder<'_>,
        trainer: Trainer,
    ) -> Result<Place, Refusal> {
        let keys = job.keys;
        if trainer == Trainer::AsyncGrpo {
            return Ok(Place::Server);
        }
        if !trainer.takes_engine() || !keys.flag("use_vllm")? {
            return Ok(Place::Actor);
        }
        if trainer == Trainer::OnlineDpo && self.sleep == Sleep::Never {
            return Err(keys.unmodelled("use_vllm", "online DPO's engine before TRL 0.23"));
        }
        match (self.engine, keys.word("vllm_mode")?.as_str()) {
            (EnginePlace::Device, _) => Ok(Place::Device { is_shared: shares_device(job)? }),
            (EnginePlace::Server, _) | (_, "server") => Ok(Place::Server),
            (_, "colocate") => Ok(Place::Colocated),
            _ => Err(keys.bad("vllm_mode", "expected colocate or server")),
        }
    }
}

/// `auto` is the GPU after the trainers', unless the machine has only one.
fn shares_device(job: &mut JobBuilder<'_>) -> Result<bool, Refusal> {
    let (keys, gpus) = (job.keys, job.gpus());
    let device = keys.word(DEVICE)?;
    let is_counted = job.options.gpus.is_some();
    let is_shared = match device.strip_prefix("cuda:").map(str::parse::<u32>) {
        Some(Ok(index)) => gpus == 1 && index == 0 || index + u32::from(is_counted) < gpus,
        _ if device != "auto" => return Err(keys.bad(DEVICE, "expected auto, or such as cuda:1")),
        _ => gpus == 1 && (is_counted || visible_gpus(keys)?.unwrap_or(1) == 1),
    };
    if !is_shared && is_counted {
        if gpus == 1 {
            return Err(keys.bad(DEVICE, "the job has only one GPU, which is cuda:0"));
        }
        job.assume("one of the GPUs is the engine's, and the others train");
        job.out.file.cluster.gpus -= 1;
    }
    Ok(is_shared)
}

impl Run<'_> {
    pub(super) fn add_generation(
        &self,
        job: &mut JobBuilder<'_>,
        server: Option<Server>,
    ) -> Result<Generation, Refusal> {
        let keys = job.keys;
        let may_read_data = matches!(self.trainer, Trainer::Gkd | Trainer::Gold);
        if self.workload.place != Place::Actor {
            job.table_mut(self.actor.id).sync_gathers = self.sync_gathers();
        } else if may_read_data && keys.number("lmbda")? == 0.0 && !keys.flag("seq_kd")? {
            return Ok(Generation::default());
        }
        match self.workload.place {
            Place::Actor => self.add_own_generation(job),
            Place::Server => {
                servers::add_generation(job, server, &self.actor, self.sources.engine_sync, None)
            }
            Place::Colocated => self.add_colocated(job),
            Place::Device { is_shared } => self.add_on_device(job, is_shared),
        }
    }

    /// The sequences that a rank generates or scores in one call.
    pub(super) fn sequences_at_once(&self, keys: &Keys<'_>) -> Result<u64, Refusal> {
        let all = self.workload.batches.generated_sequences();
        Ok(match self.trainer {
            Trainer::Ppo => all.min(keys.count(ROLLOUT_BATCH)?.into()),
            // Its two completions of each prompt come from two models, in turn.
            Trainer::Xpo => all / 2,
            // An evaluation generates its whole batch too.
            _ => all.max(self.workload.forward_sequences),
        })
    }

    fn add_own_generation(&self, job: &mut JobBuilder<'_>) -> Result<Generation, Refusal> {
        let mut sequences = self.sequences_at_once(job.keys)?;
        if job.keys.any_flag(&["use_transformers_paged", "use_transformers_continuous_batching"])? {
            job.assume("the paged KV cache takes a share of what is free, so it need hold only one sequence");
            sequences = 1;
        }
        let tokens = self.workload.lengths.padded(sequences);
        let high = self.workload.prompt.saturating_mul(sequences);
        job.table_mut(self.actor.id).prefill_tokens =
            Some(Range { low: sequences.min(high), high });
        self.actor.add_generation_of(job, self.sources.generate, tokens)
    }

    fn add_colocated(&self, job: &mut JobBuilder<'_>) -> Result<Generation, Refusal> {
        let max_length = self.engine_length(job)?;
        let (engine, mut arguments) =
            add_colocated_engine(job, &self.workload.batches, max_length)?;
        arguments.batched_tokens = self.release.batched_tokens;
        // An adapter is merged into the weights that are sent.
        arguments.adapter_slot = false;
        if self.release.quantises_engine {
            arguments.quantization = savings::engine_quantization(job, self.actor.id)?;
        }
        if self.is_placed_before_engine() && !self.actor.sharding.streamed {
            arguments.neighbours.push(self.actor.id);
        }
        job.set_rollout_engine(engine, &arguments);

        if self.release.sleep != Sleep::Never {
            job.offer_flag(SLEEP);
        }
        let sleep = match self.release.sleep {
            _ if !job.keys.flag(SLEEP)? => Sleep::Never,
            // Online DPO has a loop of its own, which never reloaded.
            _ if self.trainer == Trainer::OnlineDpo => Sleep::Deep,
            sleep => sleep,
        };
        if sleep == Sleep::DeepAndReloads {
            job.out.cures.push((Rule::StaleRollout, Override::new(SLEEP, false)));
            return Ok(self.generation_from_checkpoint(engine));
        }
        let is_after_reloads =
            self.release.has_generation_module && self.trainer != Trainer::OnlineDpo;
        if sleep == Sleep::Deep && is_after_reloads {
            job.warn(
                "with sleep mode, TRL 0.26 to 1.9 generate from the original checkpoint; later \
                 ones do not",
            );
        }
        Ok(self.synced_generation(engine, sleep))
    }

    /// An engine on a shared GPU is charged to every rank, since the fullest one decides.
    fn add_on_device(
        &self,
        job: &mut JobBuilder<'_>,
        is_shared: bool,
    ) -> Result<Generation, Refusal> {
        let keys = job.keys;
        let engine = job.add_model("rollout")?;
        let mut arguments =
            EngineArguments::new(1, keys.fraction(ENGINE_FRACTION)?, self.engine_length(job)?);
        arguments.adapter_slot = false;
        arguments.dtype = keys.dtype("vllm_dtype")?;
        // It has no chunked prefill, so it measures itself on its longest sequence.
        arguments.batched_tokens = u32::try_from(arguments.max_length).ok();
        job.offer(
            ChangeKind::Fraction,
            ENGINE_FRACTION,
            (1..20).rev().map(|it| f64::from(it) / 20.0),
        );
        job.set_rollout_engine(engine, &arguments);
        if !is_shared {
            servers::add_gpus(job, engine, 1, true);
        }
        Ok(self.synced_generation(engine, Sleep::Never))
    }

    /// The tokens of the longest sequence that the engine takes, which vLLM holds to the model's.
    fn engine_length(&self, job: &mut JobBuilder<'_>) -> Result<u64, Refusal> {
        let (keys, place, model) = (job.keys, self.workload.place, &self.actor.model);
        let positions = model.positions();
        let is_derived = place == Place::Colocated
            && (self.release.bounds_prompts || self.trainer == Trainer::OnlineDpo);
        let given = engine_limit(keys, self.trainer, place)?;
        let length = if is_derived { self.workload.limit } else { given.unwrap_or(positions) };
        let is_allowed = model.architecture.stretches_positions
            || keys.variable("VLLM_ALLOW_LONG_MAX_MODEL_LEN") == Some("1");
        if positions > 0 && length > positions && !is_allowed {
            let message = format!(
                "the engine is to take {length} tokens, and the model has {positions} positions"
            );
            let fix = match place.length_key().filter(|_| !is_derived) {
                Some(key) => Override::new(key, positions),
                None => {
                    let key = completion_key(keys, self.trainer, place);
                    let completion = keys.positive(key)?.map_or(0, u64::from);
                    Override::new(key, completion.saturating_sub(length - positions).max(1))
                }
            };
            job.add_conflict(message, fix);
        }
        Ok(length)
    }

    fn started(&self, engine: ModelId) -> Generation {
        let source = self.sources.engine_start;
        let mut generation = Generation::default();
        // The engine empties the allocator's cache as it starts.
        generation.start.add(source, Transition::Trim);
        generation.start.add_because(source, start(engine), ENGINE_FRACTION);
        generation
    }

    fn synced_generation(&self, engine: ModelId, sleep: Sleep) -> Generation {
        let Generation { mut start, mut generate } = self.started(engine);
        let deep = sleep == Sleep::Deep;
        let source = self.sources.engine_sync;
        if sleep != Sleep::Never {
            start.add(self.sources.engine_start, Transition::Sleep { engine, deep });
            generate.add(source, Transition::Trim);
            let weights = Transition::wake(engine.part(Part::Weights));
            generate.add_because(source, weights, ENGINE_FRACTION);
        }
        let wake_pool = Transition::wake(engine.part(Part::Kv));
        if sleep == Sleep::Shallow {
            generate.add_because(source, wake_pool, ENGINE_FRACTION);
        }
        let sync_key = if self.actor.lora_rank.is_some() { "use_peft" } else { ENGINE_FRACTION };
        generate.add_because(source, Transition::sync(self.actor.id, engine), sync_key);

        let source = self.sources.engine_generate;
        if deep {
            generate.add_because(source, wake_pool, ENGINE_FRACTION);
        }
        generate.add_because(source, Transition::Generate(engine), ENGINE_FRACTION);
        if sleep != Sleep::Never {
            generate.add(source, Transition::Sleep { engine, deep });
        }
        Generation { start, generate }
    }

    /// Reloading the checkpoint after each sync leaves the engine as if it had never been synced,
    /// and had kept its first weights through a sleep at level 1.
    fn generation_from_checkpoint(&self, engine: ModelId) -> Generation {
        let Generation { mut start, mut generate } = self.started(engine);
        let sleep = Transition::Sleep { engine, deep: false };
        start.add(self.sources.engine_start, sleep);
        let source = self.sources.engine_generate;
        generate.add(source, Transition::Trim);
        generate.add_because(source, Transition::wake(engine), ENGINE_FRACTION);
        generate.add_because(source, Transition::Generate(engine), SLEEP);
        generate.add(source, sleep);
        Generation { start, generate }
    }

    /// What a sync gathers at once, if that is more than one tensor.
    fn sync_gathers(&self) -> Option<GatherName> {
        // Merging an adapter takes every parameter at once, and so does a state dict.
        let takes_all =
            self.actor.lora_rank.is_some() || self.release.engine == EnginePlace::Device;
        match self.actor.sharding.strategy {
            StrategyName::Zero3 if takes_all => Some(GatherName::Model),
            StrategyName::Fsdp1 => Some(GatherName::Unit),
            _ => None,
        }
    }
}
