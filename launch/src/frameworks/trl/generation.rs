//! How TRL generates: with the actor itself, a server, or an engine on the trainer's GPUs.

use shardlock_core::{ModelId, Part, Rule, Transition};
use shardlock_job::file::{GatherName, StrategyName};

use super::releases::{ENGINE_GENERATE, ENGINE_START, ENGINE_SYNC, GENERATE, Trl};
use super::{is_placed_before_engine, max_length};
use crate::Refusal;
use crate::backends::trainer::{Actor, Batches, ENGINE_FRACTION, Generation, add_colocated_engine};
use crate::recipe::builder::JobBuilder;
use crate::recipe::lengths::Lengths;
use crate::recipe::steps::start;
use crate::recipe::tunables::Override;

const SLEEP: &str = "vllm_enable_sleep_mode";
/// TRL fixes this.
const BATCHED_TOKENS: u32 = 4096;

impl Trl {
    pub(super) fn add_generation(
        &self,
        job: &mut JobBuilder<'_>,
        actor: &Actor,
        batches: &Batches,
        lengths: Lengths,
    ) -> Result<Generation, Refusal> {
        let keys = job.keys;
        let mode = keys.word("vllm_mode")?;
        if !keys.flag("use_vllm")? {
            return actor.add_own_generation(job, self.cite(GENERATE), batches, lengths);
        }
        job.table_mut(actor.id).sync_gathers = sync_gathers(actor);
        match mode.as_str() {
            "server" => Ok(actor.add_external_server(job, self.cite(ENGINE_SYNC), None)),
            "colocate" => self.add_colocated(job, actor, batches),
            _ => Err(keys.bad("vllm_mode", "expected colocate or server")),
        }
    }

    fn add_colocated(
        &self,
        job: &mut JobBuilder<'_>,
        actor: &Actor,
        batches: &Batches,
    ) -> Result<Generation, Refusal> {
        let max_length = max_length(job.keys, &actor.model)?;
        let (engine, mut arguments) = add_colocated_engine(job, batches, max_length)?;
        arguments.batched_tokens = Some(BATCHED_TOKENS);
        if is_placed_before_engine(actor.sharding) && !actor.sharding.streamed {
            arguments.neighbours.push(actor.id);
        }
        job.set_rollout_engine(engine, &arguments);

        job.offer_flag(SLEEP);
        let sleeps = job.keys.flag(SLEEP)?;
        if sleeps && self.reloads_checkpoint_after_sync {
            job.out.cures.push((Rule::StaleRollout, Override::new(SLEEP, false)));
            return Ok(self.generation_from_checkpoint(engine));
        }
        if sleeps {
            job.warn(
                "with sleep mode, TRL 1.9 and earlier generate from the original checkpoint; later \
                 ones do not",
            );
        }
        Ok(self.synced_generation(actor, engine, sleeps))
    }

    fn started(&self, engine: ModelId) -> Generation {
        let source = self.cite(ENGINE_START);
        let mut generation = Generation::default();
        // The engine empties the allocator's cache as it starts.
        generation.start.add(source, Transition::Trim);
        generation.start.add_because(source, start(engine), ENGINE_FRACTION);
        generation
    }

    fn synced_generation(&self, actor: &Actor, engine: ModelId, sleeps: bool) -> Generation {
        let Generation { mut start, mut generate } = self.started(engine);
        let wake = |part| Transition::wake(engine.part(part));
        let sleep = Transition::Sleep { engine, deep: true };
        let source = self.cite(ENGINE_SYNC);
        if sleeps {
            start.add(self.cite(ENGINE_START), sleep);
            generate.add(source, Transition::Trim);
            generate.add_because(source, wake(Part::Weights), ENGINE_FRACTION);
        }
        let sync_key = if actor.lora_rank.is_some() { "use_peft" } else { ENGINE_FRACTION };
        generate.add_because(source, Transition::sync(actor.id, engine), sync_key);

        let source = self.cite(ENGINE_GENERATE);
        if sleeps {
            generate.add_because(source, wake(Part::Kv), ENGINE_FRACTION);
        }
        generate.add_because(source, Transition::Generate(engine), ENGINE_FRACTION);
        if sleeps {
            generate.add(source, sleep);
        }
        Generation { start, generate }
    }

    /// Reloading the checkpoint after each sync leaves the engine as if it had never been synced,
    /// and had kept its first weights through a sleep at level 1.
    fn generation_from_checkpoint(&self, engine: ModelId) -> Generation {
        let Generation { mut start, mut generate } = self.started(engine);
        let sleep = Transition::Sleep { engine, deep: false };
        start.add(self.cite(ENGINE_START), sleep);
        let source = self.cite(ENGINE_GENERATE);
        generate.add(source, Transition::Trim);
        generate.add_because(source, Transition::wake(engine), ENGINE_FRACTION);
        generate.add_because(source, Transition::Generate(engine), SLEEP);
        generate.add(source, sleep);
        Generation { start, generate }
    }
}

/// What a sync gathers at once, if that is more than one tensor.
fn sync_gathers(actor: &Actor) -> Option<GatherName> {
    match actor.sharding.strategy {
        // Merging an adapter takes every parameter at once.
        StrategyName::Zero3 if actor.lora_rank.is_some() => Some(GatherName::Model),
        StrategyName::Fsdp1 => Some(GatherName::Unit),
        _ => None,
    }
}
