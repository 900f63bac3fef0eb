//! TRL's GRPO. Nothing but the engine ever leaves the card.

mod keys;

use std::sync::LazyLock;

use crate::read::{Invocation, Settings};
use shardlock_core::{Bytes, Rule};
use shardlock_job::file::{LogprobName, StrategyName};
use shardlock_model::Dtype;

use super::{Framework, Release, Style};
use crate::Refusal;
use crate::backends::transformers::{self, Batches, Sharding, load_in_place};
use crate::backends::{accelerate, transformers_keys};
use crate::recipe::builder::{FoundModel, JobBuilder, Vllm, between, layers_bytes};
use crate::recipe::lengths::Tokens;
use crate::recipe::steps::Steps;
use crate::recipe::table::Table;
use crate::recipe::tunables::{ChangeKind, Override};

const SLEEP: &str = "vllm_enable_sleep_mode";

/// The release that stopped reloading the checkpoint over the weights that it has just synced.
const V1_10: usize = 1;
/// The release that began to take log-probs in chunks, without whole logits.
const V1_15: usize = 2;

pub(super) static TRL: Framework = Framework {
    names: &["trl"],
    tools: &["trl"],
    releases: &[
        Release::new("1.9", [1, 0, 0], &[[0, 11, 0]]).only_by_name(),
        Release::new("1.14", [1, 10, 0], &[[0, 11, 0]]),
        Release::new("1.20", [1, 15, 0], &[[0, 11, 0]]),
    ],
    table: LazyLock::new(|| Table::new(&[keys::KEYS, transformers_keys::KEYS])),
    style: Style::Flags,
    recognises: |run| {
        let signs = ["num_generations", "reward_", "use_vllm", "max_completion_length"];
        let is_grpo = run.program.contains("grpo") || signs.iter().any(|key| run.mentions(key));
        run.program == "trl grpo"
            || is_grpo && (run.mentions("model_name_or_path") || run.mentions("config"))
    },
    settings,
    recipe,
};

fn recipe(job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
    let keys = job.keys;
    let program = &job.invocation.program;
    if program.ends_with(".py") && !program.ends_with("scripts/grpo.py") {
        job.out.warnings.push(format!(
            "settings made inside {program} are not seen; it is taken to do what `trl grpo` does"
        ));
    }
    let gpus = job.cluster(accelerate::processes(keys, job.invocation))?;
    let sharding = accelerate::sharding(job)?;
    let model = job.model("actor", "model_name_or_path")?;
    let lora_rank = keys.flag("use_peft")?.then(|| keys.count("lora_r")).transpose()?;
    let loaded = keys.dtype("dtype")?.or(model.architecture.dtype).unwrap_or(Dtype::F32);
    // DeepSpeed narrows the weights, and Accelerate widens those that FSDP trains.
    let dtype = if sharding.is_zero() { Dtype::Bf16 } else { loaded };
    let stored = if sharding.is_fsdp() && lora_rank.is_none() { Dtype::F32 } else { dtype };
    job.offer(ChangeKind::Precision, "dtype", ["bfloat16"]);

    let batches = Batches::read(job, gpus, true)?;
    let positions = model.architecture.dimensions.positions;
    let prompt = keys.positive("max_prompt_length")?.map_or(positions, u64::from);
    let window = keys.positive("vllm_max_model_length")?.map_or(positions, u64::from);
    let completion = keys.count("max_completion_length")?.into();
    let lengths = job.lengths(window.min(prompt + completion));
    let is_chunked = keys.release >= V1_15;
    let tokens = lengths.padded(batches.micro);
    let tokens = if is_chunked { tokens } else { batches.scoring(tokens, completion) };
    sharding.add(job, "actor", &model, stored, tokens);
    let checkpointing =
        keys.flag("gradient_checkpointing")? | keys.flag(accelerate::CHECKPOINTING)?;
    let update = batches.train(job, lora_rank, checkpointing)?;
    let has_kl = keys.number("beta")? != 0.0;
    let (load_frozen, score) =
        frozen_models(job, sharding, dtype, tokens, has_kl && lora_rank.is_none())?;
    if is_chunked {
        job.out
            .file
            .models
            .values_mut()
            .for_each(|table| table.logprob = Some(LogprobName::Chunked));
    }

    // Under ZeRO-3 and plain data parallelism the policy is on the cards before the engine starts.
    let is_early = matches!(sharding.strategy, StrategyName::Zero3 | StrategyName::Ddp);
    let gathered = sync_group(&model, sharding, stored, lora_rank.is_some());
    let (start, generate) = match (keys.flag("use_vllm")?, keys.word("vllm_mode")?.as_str()) {
        (false, _) => {
            (Steps::default(), batches.generate_in_place(job, &model, sharding, lengths)?)
        }
        (_, "server") => (Steps::default(), transformers::external_server(job, gathered)),
        (_, "colocate") => {
            let (tensor_parallel, fraction) = transformers::colocated_engine(job, gpus)?;
            let sequences = batches
                .micro
                .saturating_mul(batches.generated)
                .saturating_mul(tensor_parallel.into());
            let beside = (is_early && !sharding.streamed).then_some("actor").into_iter().collect();
            let sequences = sequences.min(1 << 20) as u32;
            let vllm = Vllm {
                tensor_parallel,
                fraction,
                max_length: window,
                batched_tokens: 4096,
                sequences,
                beside,
                ..Vllm::usual()
            };
            job.engine("rollout", None, vllm);
            job.table("actor").extra_sync = Some(between(gathered, gathered));
            colocated(job)?
        }
        _ => return Err(keys.bad("vllm_mode", "expected colocate or server")),
    };
    job.blame("sync", if lora_rank.is_some() { "use_peft" } else { "vllm_gpu_memory_utilization" });
    job.blame("load, shard, fill, step", "model_name_or_path");

    let reads_once = sharding.is_fsdp() && keys.flag(accelerate::READS_ONCE)?;
    let load = match sharding.strategy == StrategyName::Zero3 || gpus == 1 && is_early {
        true => load_in_place("actor", &model),
        false => Steps::default()
            .then(if reads_once { "load actor" } else { "load actor by=all" })
            .when(is_early, "shard actor"),
    };
    let init = load
        .and(start)
        .and(load_frozen)
        .when(!is_early, "shard actor")
        .then("build-optimizer actor");
    let passes = Steps::default()
        .then("forward actor")
        .when(has_kl && lora_rank.is_some(), "forward actor adapter=off");
    job.schedule(init, generate.and(passes).and(score).and(update));
    Ok(())
}

/// How an engine on the trainer's cards starts, and how it makes each batch.
fn colocated(job: &mut JobBuilder<'_>) -> Result<(Steps, Steps), Refusal> {
    let start = Steps::default().then("trim, start rollout");
    if !job.switch(SLEEP)? {
        return Ok((start, Steps::default().then("sync actor rollout, generate rollout")));
    }
    if job.keys.release < V1_10 {
        // The checkpoint is reloaded after each sync, which is as if there had been none.
        job.out.remedies.push((Rule::StaleRollout, vec![Override::new(SLEEP, false)]));
        job.out.blames.insert(0, ("generate".into(), job.keys.cite(SLEEP)));
        let generate = Steps::default().then("trim, wake rollout, generate rollout, sleep rollout");
        return Ok((start.then("sleep rollout"), generate));
    }
    let warning = "with sleep mode, TRL 1.9 and earlier generate from the original checkpoint; later ones do not";
    job.out.warnings.push(warning.into());
    let generate = Steps::default()
        .then("trim, wake rollout.weights, sync actor rollout")
        .then("trim, wake rollout.kv, generate rollout, sleep rollout level=2");
    Ok((start.then("sleep rollout level=2"), generate))
}

/// What a sync gathers beside one tensor.
fn sync_group(model: &FoundModel, sharding: Sharding, dtype: Dtype, lora: bool) -> Bytes {
    let (layer, root) = layers_bytes(&model.architecture, dtype);
    match sharding.strategy {
        // Merging an adapter takes every parameter at once.
        StrategyName::Zero3 if lora => model.architecture.size(dtype, 1).whole,
        StrategyName::Fsdp1 => layer.max(root),
        _ => Bytes::ZERO,
    }
}

/// The reference and the reward model: how they load, and their passes.
fn frozen_models(
    job: &mut JobBuilder<'_>,
    policy: Sharding,
    dtype: Dtype,
    tokens: Tokens,
    has_reference: bool,
) -> Result<(Steps, Steps), Refusal> {
    let (mut load, mut passes) = (Steps::default(), Steps::default());
    if has_reference {
        let model = job.model("ref", "model_name_or_path")?;
        policy.frozen().add(job, "ref", &model, dtype, tokens);
        (load, passes) = (load_in_place("ref", &model), passes.then("forward ref"));
        if policy.strategy == StrategyName::Fsdp2 {
            // It is wrapped as one unit, so a pass gathers all of it.
            let whole = model.architecture.size(dtype, 1).whole;
            job.table("ref").extra_forward = Some(between(Bytes::ZERO, whole));
        }
    }
    if job.keys.is_set("reward_model_name_or_path") {
        let model = job.model("reward", "reward_model_name_or_path")?;
        let sharding =
            if policy.is_fsdp() { Sharding::of(StrategyName::Ddp) } else { policy.frozen() };
        sharding.add(job, "reward", &model, dtype, tokens);
        (load, passes) = (load.then("shard reward, fill reward"), passes.then("forward reward"));
    }
    Ok((load, passes))
}

fn settings(run: &Invocation) -> Result<Settings, Refusal> {
    let name = run.program.trim_end_matches(".py").rsplit([' ', '/', '.']).next();
    let others = ["sft", "dpo", "online_dpo", "kto", "ppo", "rloo", "reward", "gkd", "vllm-serve"];
    if name.is_some_and(|name| others.contains(&name)) {
        let setting = format!("{}: {}", run.origin, run.program);
        return Err(Refusal::NotModelled { what: "an algorithm other than GRPO".into(), setting });
    }
    let mut settings = run.flags()?;
    // `trl grpo` takes the launcher's options among its own.
    let is_launcher = run.program == "trl grpo" || run.program.is_empty();
    let mut options = if is_launcher { settings.clone() } else { Settings::default() };
    options.merge("", &run.launcher);
    accelerate::add(run, &mut settings, &options)?;
    transformers::add_file(run, &mut settings, "deepspeed", "deepspeed:", &[])?;
    Ok(settings)
}
