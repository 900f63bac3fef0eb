//! ms-swift's GRPO and GKD.

mod frozen;
mod generation;
mod keys;
mod releases;
mod traces;

use std::sync::LazyLock;

use shardlock_core::{ModelId, Transition};
use shardlock_job::file::StrategyName;
use shardlock_model::Dtype;

use self::releases::{LOAD_ACTOR, LOG_PROBS, Swift};
use super::{Framework, Recipe, Style};
use crate::Refusal;
use crate::backends::servers::{self, Server};
use crate::backends::sharding::{DEEPSPEED_FILE_KEYS, Sharding, add_deepspeed_file, load_in_place};
use crate::backends::trainer::{Actor, Algorithm, Batches, MICRO_BATCH, PREPARE};
use crate::backends::trainer::{require_a_group, require_whole_groups_to_evaluate};
use crate::backends::{accelerate, processes, transformers_keys};
use crate::read::{Invocation, Settings};
use crate::recipe::builder::{JobBuilder, Nodes};
use crate::recipe::citation::{Citation, Function};
use crate::recipe::keys::Keys;
use crate::recipe::lengths::{Lengths, Tokens};
use crate::recipe::models::FoundModel;
use crate::recipe::steps::{Steps, load_on_every_rank};
use crate::recipe::table::Table;
use crate::recipe::tunables::ChangeKind;

const PRESETS: [&str; 6] = ["zero0", "zero1", "zero2", "zero2_offload", "zero3", "zero3_offload"];

pub(super) static SWIFT: Framework = Framework {
    names: &["ms-swift", "swift"],
    tools: &["swift", "megatron", "vllm serve"],
    releases: releases::RELEASES,
    table: LazyLock::new(|| Table::new(&[keys::KEYS, transformers_keys::KEYS])),
    engine_key: None,
    style: Style::Flags,
    traces: traces::TRACES,
    recognises: |run| {
        run.program.ends_with(" rlhf")
            || run.program.contains("swift") && run.program.contains("rlhf")
            || run.mentions("rlhf_type")
    },
    settings,
};

impl Recipe for Swift {
    fn write(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        job.hides_segments_from_engine = true;
        let (run, server) = Run::add(job, self)?;
        let frozen = run.add_frozen_models(job)?;
        offer_deepspeed_presets(job, run.actor.sharding);
        let generation = run.add_generation(job, frozen.reference, server)?;
        let actor = run.actor.id;

        let load = [run.load_actor(job)?, frozen.load].into_iter().collect();
        let mut init: Steps = if uses_server(job.keys)? {
            [generation.start, load]
        } else {
            [load, generation.start]
        }
        .into_iter()
        .collect();
        if run.actor.sharding.is_fsdp() {
            init.add_because(PREPARE, Transition::Shard(actor), run.sharding_key);
        }
        init.add(PREPARE, Transition::BuildOptimizer(actor));

        let mut step = generation.generate;
        step.append(frozen.rewards);
        if run.algorithm == Algorithm::Grpo {
            step.add_because(run.cite(LOG_PROBS), Transition::forward(actor), MICRO_BATCH);
        }
        step.append(frozen.passes);
        step.append(run.batches.update(actor, run.sharding_key));
        job.set_schedule(init, step);
        Ok(())
    }
}

/// The actor of one launch, and what the other models take from it.
struct Run<'a> {
    release: &'a Swift,
    algorithm: Algorithm,
    /// False for GKD on a fixed data set.
    generates: bool,
    actor: Actor,
    /// The key that chose the sharding.
    sharding_key: &'static str,
    /// The dtype that models are loaded in.
    dtype: Dtype,
    batches: Batches,
    lengths: Lengths,
    /// The tokens of a micro-batch.
    tokens: Tokens,
}

impl<'a> Run<'a> {
    /// Adds the cluster and the actor to the job.
    fn add(
        job: &mut JobBuilder<'_>,
        release: &'a Swift,
    ) -> Result<(Self, Option<Server>), Refusal> {
        let keys = job.keys;
        let algorithm = algorithm(keys)?;
        job.set_cluster(nodes(keys, job.invocation))?;
        let (sharding, sharding_key) = find_sharding(job)?;
        let generates =
            algorithm == Algorithm::Grpo || keys.number("lmbda")? > 0.0 || keys.flag("seq_kd")?;
        let lora_rank = lora_rank(keys)?;
        let model = job.find_model("actor", "model")?;
        let dtype = keys.dtype("torch_dtype")?.or(model.architecture.dtype).unwrap_or(Dtype::Bf16);
        let batches = Batches::add(job, algorithm)?;
        if algorithm == Algorithm::Grpo {
            check_groups(job)?;
        }
        let server = servers::find_rollout(job, generates && uses_server(keys)?)?;
        let lengths = Lengths::new(longest(keys, &model, generates)?, job.options);
        job.set_lengths(lengths);
        let tokens = tokens(keys, algorithm, &batches, lengths)?;

        // Accelerate casts the weights that FSDP trains to fp32.
        let stored = if sharding.is_fsdp() && lora_rank.is_none() { Dtype::F32 } else { dtype };
        let id = sharding.add_model(job, "actor", &model, stored, tokens)?;
        set_sequence_parallel(job, id)?;
        let actor = Actor { id, model, sharding, lora_rank };
        let fsdp_recomputes = sharding.is_fsdp() && fsdp_flag(job, accelerate::CHECKPOINTING)?;
        let checkpointing = keys.flag("gradient_checkpointing")? || fsdp_recomputes;
        actor.describe_training(job, &batches, checkpointing)?;
        Ok((
            Self {
                release,
                algorithm,
                generates,
                actor,
                sharding_key,
                dtype,
                batches,
                lengths,
                tokens,
            },
            server,
        ))
    }

    fn cite(&self, function: Function) -> Citation {
        function.read_in(self.release.read_in)
    }

    fn load_actor(&self, job: &JobBuilder<'_>) -> Result<Steps, Refusal> {
        let Actor { id, ref model, sharding, .. } = self.actor;
        let source = self.cite(LOAD_ACTOR);
        if !sharding.is_fsdp() {
            return Ok(load_in_place(source, id, model, self.sharding_key));
        }
        // FSDP leaves the policy on the host until `train()`, after the engine has started.
        let reads_once = fsdp_flag(job, accelerate::READS_ONCE)?;
        let mut steps = Steps::default();
        steps.add(source, if reads_once { Transition::load(id) } else { load_on_every_rank(id) });
        Ok(steps)
    }
}

fn algorithm(keys: &Keys<'_>) -> Result<Algorithm, Refusal> {
    match keys.word("rlhf_type")?.as_str() {
        "grpo" => Ok(Algorithm::Grpo),
        "gkd" => Ok(Algorithm::Gkd),
        _ => Err(keys.unmodelled("rlhf_type", "an algorithm other than GRPO and GKD")),
    }
}

fn check_groups(job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
    let keys = job.keys;
    // A teacher gives an advantage without a group.
    if !keys.is_set("teacher_model") && !keys.is_set("teacher_model_server") {
        require_a_group(job)?;
    }
    let is_given = |key| keys.is_set(key) || keys.settings.under(key).next().is_some();
    let has_data = is_given("val_dataset")
        || is_given("cached_val_dataset")
        || keys.number("split_dataset_ratio").is_ok_and(|ratio| ratio > 0.0);
    if !has_data || keys.count("num_generations")? < 2 {
        return Ok(());
    }
    let strategy = if keys.is_set("eval_strategy") { "eval_strategy" } else { "save_strategy" };
    if keys.word(strategy)? != "no" {
        require_whole_groups_to_evaluate(job)?;
    }
    Ok(())
}

fn nodes(keys: &Keys<'_>, run: &Invocation) -> Result<Nodes, Refusal> {
    if run.is_launched_by("accelerate") {
        return accelerate::nodes(keys, run);
    }
    processes::stated(keys)?.map_or_else(|| processes::single(keys), Ok)
}

/// ms-swift's own arguments win over Accelerate's file.
fn is_sharded_by_accelerate(job: &JobBuilder<'_>) -> bool {
    let has_own = job.keys.is_set("deepspeed") || job.keys.is_set("fsdp");
    job.invocation.is_launched_by("accelerate") && !has_own
}

/// A flag of Accelerate's FSDP settings, which the `fsdp2` preset turns on.
fn fsdp_flag(job: &JobBuilder<'_>, key: &str) -> Result<bool, Refusal> {
    if is_sharded_by_accelerate(job) { job.keys.flag(key) } else { Ok(true) }
}

/// The actor's sharding, and the key that chose it.
fn find_sharding(job: &mut JobBuilder<'_>) -> Result<(Sharding, &'static str), Refusal> {
    if !is_sharded_by_accelerate(job) {
        let sharding = preset_sharding(job.keys, "deepspeed")?;
        return Ok((sharding, if sharding.is_fsdp() { "fsdp" } else { "deepspeed" }));
    }
    let sharding = accelerate::find_sharding(job)?;
    if sharding.strategy == StrategyName::Fsdp1 {
        let key = "accelerate:fsdp_config.fsdp_version";
        return Err(job.keys.bad(key, "ms-swift takes only FSDP2"));
    }
    Ok((sharding, accelerate::KIND))
}

/// The sharding that the DeepSpeed preset or file at `key` gives, or else that of `--fsdp`.
fn preset_sharding(keys: &Keys<'_>, key: &str) -> Result<Sharding, Refusal> {
    let preset = keys.word(key)?;
    let strategy = match preset.trim_end_matches("_offload") {
        "" => match keys.word("fsdp")?.as_str() {
            "" => StrategyName::Ddp,
            "fsdp2" if !keys.is_set("fsdp_config") => StrategyName::Fsdp2,
            _ => return Err(keys.unmodelled("fsdp", "FSDP settings other than the fsdp2 preset")),
        },
        "zero0" => return Err(keys.unmodelled(key, "DeepSpeed without ZeRO")),
        "zero1" => StrategyName::Zero1,
        "zero2" => StrategyName::Zero2,
        "zero3" => StrategyName::Zero3,
        _ if key == "deepspeed" => return Sharding::zero(keys, &DEEPSPEED_FILE_KEYS),
        _ => {
            let what = "a DeepSpeed file for the teacher, in place of a preset";
            return Err(keys.unmodelled(key, what));
        }
    };
    Ok(Sharding {
        streamed: preset == "zero3_offload",
        streamed_optimizer: preset.ends_with("_offload"),
        ..Sharding::of(strategy)
    })
}

/// Offers the presets that shard more than `sharding` does.
fn offer_deepspeed_presets(job: &mut JobBuilder<'_>, sharding: Sharding) {
    if sharding.strategy == StrategyName::Zero3 {
        job.offer(ChangeKind::Layout, "deepspeed", ["zero3_offload"]);
    } else if !sharding.is_fsdp() {
        job.offer(ChangeKind::Layout, "deepspeed", ["zero2", "zero3", "zero3_offload"]);
    }
}

fn set_sequence_parallel(job: &mut JobBuilder<'_>, model: ModelId) -> Result<(), Refusal> {
    let key = "sequence_parallel_size";
    job.table_mut(model).sequence_parallel = Some(job.keys.count(key)?);
    job.set_parallel_key(model, key);
    Ok(())
}

fn lora_rank(keys: &Keys<'_>) -> Result<Option<u32>, Refusal> {
    match keys.word("tuner_type")?.as_str() {
        "full" => Ok(None),
        "lora" => keys.count("lora_rank").map(Some),
        _ => Err(keys.unmodelled("tuner_type", "a tuner other than full and lora")),
    }
}

/// The tokens of the longest sequence. `max_length` bounds a prompt, or all of a sequence that is
/// not generated.
fn longest(keys: &Keys<'_>, model: &FoundModel, generates: bool) -> Result<u64, Refusal> {
    let prompt = keys.positive("max_length")?.map_or(model.positions(), u64::from);
    if !generates {
        return Ok(prompt);
    }
    let served = keys.positive("vllm_max_model_len")?.map_or(u64::MAX, u64::from);
    // Several turns can fill all of the model's positions.
    let is_multi_turn = keys.is_set("multi_turn_scheduler");
    let whole = if is_multi_turn { model.positions() } else { prompt + completion(keys)? };
    Ok(whole.min(served))
}

fn completion(keys: &Keys<'_>) -> Result<u64, Refusal> {
    let aliases = keys.positive("response_length")?.or(keys.positive("max_new_tokens")?);
    aliases.map_or_else(|| keys.count("max_completion_length"), Ok).map(u64::from)
}

/// The tokens of a micro-batch.
fn tokens(
    keys: &Keys<'_>,
    algorithm: Algorithm,
    batches: &Batches,
    lengths: Lengths,
) -> Result<Tokens, Refusal> {
    let sequences = batches.micro_batch_sequences;
    let is_packed = keys.any_flag(&["padding_free", "packing"])?;
    let tokens = if is_packed { lengths.packed(sequences) } else { lengths.padded(sequences) };
    Ok(match algorithm {
        Algorithm::Grpo => batches.with_completion_logits(tokens, completion(keys)?),
        Algorithm::Gkd => tokens,
    })
}

fn settings(run: &Invocation) -> Result<Settings, Refusal> {
    if run.program.contains("megatron") {
        let setting = format!("{}: {}", run.origin, run.program);
        return Err(Refusal::NotModelled { what: "Megatron".into(), setting });
    }
    let mut settings = run.flags_spelled(&|name| SWIFT.table.spelled_out(name))?;
    // A configuration file may set variables, which the real environment overrides.
    for (key, setting) in settings.clone().under("ENV") {
        settings.set(key.trim_start_matches("ENV."), setting.value.clone(), &setting.origin);
    }
    accelerate::add(run, &mut settings, &run.launcher)?;
    add_deepspeed_file(run, &mut settings, "deepspeed", &PRESETS)?;
    Ok(settings)
}

fn uses_server(keys: &Keys<'_>) -> Result<bool, Refusal> {
    Ok(keys.flag("use_vllm")? && keys.word("vllm_mode")? == "server")
}
