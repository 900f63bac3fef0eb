//! TRL's GRPO. Nothing but the engine ever leaves the GPU.

mod generation;
mod keys;
mod releases;

use std::sync::LazyLock;

use shardlock_core::Transition;
use shardlock_job::file::{LogprobName, StrategyName};
use shardlock_model::Dtype;

use self::releases::{INIT, LOG_PROBS, REWARDS, Trl};
use super::{Framework, Recipe, Style};
use crate::Refusal;
use crate::backends::sharding::{Sharding, add_deepspeed_file, load_in_place};
use crate::backends::trainer::{Actor, Algorithm, Batches, FrozenModels, MICRO_BATCH, PREPARE};
use crate::backends::trainer::{require_a_group, require_whole_groups_to_evaluate};
use crate::backends::{accelerate, transformers_keys};
use crate::read::{Invocation, Settings};
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::{Citation, Function};
use crate::recipe::keys::Keys;
use crate::recipe::lengths::{Lengths, Tokens};
use crate::recipe::models::FoundModel;
use crate::recipe::steps::{Steps, forward_without_adapter, load_on_every_rank};
use crate::recipe::table::Table;
use crate::recipe::tunables::ChangeKind;
use crate::versions::Traces;

const MODEL: &str = "model_name_or_path";
const PROMPT_LIMIT: &str = "max_prompt_length";
const REWARD_MODEL: &str = "reward_model_name_or_path";

pub(super) static TRL: Framework = Framework {
    names: &["trl"],
    tools: &["trl"],
    releases: releases::RELEASES,
    table: LazyLock::new(|| Table::new(&[keys::KEYS, transformers_keys::KEYS])),
    engine_key: None,
    style: Style::Flags,
    traces: Traces {
        checkout: Some(("trl/trainer", "VERSION")),
        prompt_limit_key: PROMPT_LIMIT,
        ..Traces::NONE
    },
    recognises,
    settings,
};

/// What every model of a run has in common.
struct Workload {
    /// The dtype that models are loaded in.
    dtype: Dtype,
    lengths: Lengths,
    /// The tokens of a micro-batch.
    tokens: Tokens,
}

impl Recipe for Trl {
    fn write(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let program = &job.invocation.program;
        if program.ends_with(".py") && !program.ends_with("scripts/grpo.py") {
            job.warn(format!(
                "settings made inside {program} are not seen; it is taken to do what `trl grpo` \
                 does"
            ));
        }
        job.set_cluster(accelerate::nodes(job.keys, job.invocation))?;
        let sharding = accelerate::find_sharding(job)?;
        let model = job.find_model("actor", MODEL)?;
        let batches = Batches::add(job, Algorithm::Grpo)?;
        require_a_group(job)?;
        if !["", "no"].contains(&job.keys.word("eval_strategy")?.as_str()) {
            require_whole_groups_to_evaluate(job)?;
        }
        if job.keys.is_set(PROMPT_LIMIT) {
            job.warn(format!(
                "TRL 1.x has no `{PROMPT_LIMIT}`, so it bounds nothing; --max-tokens gives the \
                 longest sequence"
            ));
        }
        let workload = self.read_workload(job, &model, sharding, &batches)?;
        job.set_lengths(workload.lengths);
        let actor = add_actor(job, model, sharding, &batches, &workload)?;
        let frozen = self.add_frozen_models(job, &actor, &batches, &workload)?;
        if self.chunks_logits {
            for table in job.out.file.models.values_mut() {
                table.logprob = Some(LogprobName::Chunked);
            }
        }
        let generation = self.add_generation(job, &actor, &batches, workload.lengths)?;

        let mut init = self.load_actor(job, &actor)?;
        init.append(generation.start);
        init.append(frozen.load);
        if !is_placed_before_engine(sharding) {
            init.add_because(PREPARE, Transition::Shard(actor.id), MODEL);
        }
        init.add(PREPARE, Transition::BuildOptimizer(actor.id));

        let mut step = generation.generate;
        let has_engine = job.keys.flag("use_vllm")?;
        if !batches.is_on_policy() || has_engine && self.scores_engine_batches {
            step.add_because(self.cite(LOG_PROBS), Transition::forward(actor.id), MICRO_BATCH);
        }
        step.append(frozen.passes);
        step.append(frozen.rewards);
        step.append(batches.update(actor.id, MODEL));
        job.set_schedule(init, step);
        Ok(())
    }
}

impl Trl {
    fn cite(&self, function: Function) -> Citation {
        function.read_in(self.read_in)
    }

    fn read_workload(
        &self,
        job: &JobBuilder<'_>,
        model: &FoundModel,
        sharding: Sharding,
        batches: &Batches,
    ) -> Result<Workload, Refusal> {
        let keys = job.keys;
        let loaded = keys.dtype("dtype")?.or(model.architecture.dtype).unwrap_or(Dtype::F32);
        // DeepSpeed casts the weights to bf16.
        let dtype = if sharding.is_zero() { Dtype::Bf16 } else { loaded };
        let completion = u64::from(keys.count("max_completion_length")?);
        let lengths = Lengths::new(max_length(keys, model)?, job.options);
        let mut tokens = lengths.padded(batches.micro_batch_sequences);
        if !self.chunks_logits {
            tokens = batches.with_completion_logits(tokens, completion);
        }
        Ok(Workload { dtype, lengths, tokens })
    }

    fn load_actor(&self, job: &JobBuilder<'_>, actor: &Actor) -> Result<Steps, Refusal> {
        let source = self.cite(INIT);
        let is_placed = is_placed_before_engine(actor.sharding);
        if actor.sharding.strategy == StrategyName::Zero3 || is_placed && job.gpus() == 1 {
            return Ok(load_in_place(source, actor.id, &actor.model, MODEL));
        }
        let reads_once = actor.sharding.is_fsdp() && job.keys.flag(accelerate::READS_ONCE)?;
        let load =
            if reads_once { Transition::load(actor.id) } else { load_on_every_rank(actor.id) };
        let mut steps = Steps::default();
        steps.add_because(source, load, MODEL);
        if is_placed {
            steps.add_because(source, Transition::Shard(actor.id), MODEL);
        }
        Ok(steps)
    }

    /// Adds the reference and the reward model.
    fn add_frozen_models(
        &self,
        job: &mut JobBuilder<'_>,
        actor: &Actor,
        batches: &Batches,
        workload: &Workload,
    ) -> Result<FrozenModels, Refusal> {
        let Workload { dtype, tokens, .. } = *workload;
        let mut frozen = FrozenModels::default();
        let has_kl = job.keys.number("beta")? != 0.0;
        if has_kl && actor.lora_rank.is_some() {
            let forward = forward_without_adapter(actor.id);
            frozen.passes.add_because(self.cite(LOG_PROBS), forward, MICRO_BATCH);
        } else if has_kl {
            let model = job.find_model("ref", MODEL)?;
            let id = actor.sharding.frozen().add_model(job, "ref", &model, dtype, tokens)?;
            job.table_mut(id).forward_micro_batches = Some(batches.forward_count());
            // FSDP2 wraps the reference as one unit, so a pass gathers all of it.
            if actor.sharding.strategy == StrategyName::Fsdp2 {
                job.table_mut(id).single_unit = Some(true);
            }
            frozen.load.append(load_in_place(self.cite(INIT), id, &model, MODEL));
            frozen.passes.add_because(self.cite(LOG_PROBS), Transition::forward(id), MICRO_BATCH);
        }
        if job.keys.is_set(REWARD_MODEL) {
            let model = job.find_model("reward", REWARD_MODEL)?;
            // Only DeepSpeed shards a reward model.
            let sharding = if actor.sharding.is_zero() {
                actor.sharding.frozen()
            } else {
                Sharding::of(StrategyName::Ddp)
            };
            let id = sharding.add_model(job, "reward", &model, dtype, tokens)?;
            frozen.load.add_because(self.cite(INIT), Transition::Shard(id), REWARD_MODEL);
            frozen.load.add_because(self.cite(INIT), Transition::Fill(id), REWARD_MODEL);
            frozen.rewards.add_because(self.cite(REWARDS), Transition::forward(id), MICRO_BATCH);
        }
        Ok(frozen)
    }
}

fn add_actor(
    job: &mut JobBuilder<'_>,
    model: FoundModel,
    sharding: Sharding,
    batches: &Batches,
    workload: &Workload,
) -> Result<Actor, Refusal> {
    let keys = job.keys;
    let lora_rank = if keys.flag("use_peft")? { Some(keys.count("lora_r")?) } else { None };
    // Accelerate casts the weights that FSDP trains to fp32.
    let stored =
        if sharding.is_fsdp() && lora_rank.is_none() { Dtype::F32 } else { workload.dtype };
    job.offer(ChangeKind::Precision, "dtype", ["bfloat16"]);
    let id = sharding.add_model(job, "actor", &model, stored, workload.tokens)?;
    let actor = Actor { id, model, sharding, lora_rank };
    let checkpointing = keys.any_flag(&["gradient_checkpointing", accelerate::CHECKPOINTING])?;
    actor.describe_training(job, batches, checkpointing)?;
    Ok(actor)
}

/// Under ZeRO-3 and plain data parallelism, the policy is on the GPUs before the engine starts.
fn is_placed_before_engine(sharding: Sharding) -> bool {
    matches!(sharding.strategy, StrategyName::Zero3 | StrategyName::Ddp)
}

/// The tokens of the longest sequence that the engine takes.
fn max_length(keys: &Keys<'_>, model: &FoundModel) -> Result<u64, Refusal> {
    Ok(keys.positive("vllm_max_model_length")?.map_or(model.positions(), u64::from))
}

fn recognises(run: &Invocation) -> bool {
    let signs = ["num_generations", "reward_", "use_vllm", "max_completion_length"];
    let is_grpo = run.program.contains("grpo") || signs.iter().any(|key| run.mentions(key));
    run.program == "trl grpo" || is_grpo && (run.mentions(MODEL) || run.mentions("config"))
}

fn settings(run: &Invocation) -> Result<Settings, Refusal> {
    let name = run.program.trim_end_matches(".py").rsplit([' ', '/', '.']).next();
    let others = ["sft", "dpo", "online_dpo", "kto", "ppo", "rloo", "reward", "gkd", "vllm-serve"];
    if name.is_some_and(|name| others.contains(&name)) {
        let setting = format!("{}: {}", run.origin, run.program);
        return Err(Refusal::NotModelled { what: "an algorithm other than GRPO".into(), setting });
    }
    let mut settings = run.flags_spelled(&|name| TRL.table.spelled_out(name))?;
    // `trl grpo` takes the launcher's options among its own.
    let is_launcher = run.program == "trl grpo" || run.program.is_empty();
    let mut options = if is_launcher { settings.clone() } else { Settings::default() };
    options.merge("", &run.launcher);
    accelerate::add(run, &mut settings, &options)?;
    add_deepspeed_file(run, &mut settings, "deepspeed", &[])?;
    Ok(settings)
}
