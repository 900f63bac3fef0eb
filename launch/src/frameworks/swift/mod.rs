//! ms-swift's GRPO and GKD.

mod keys;

use std::sync::LazyLock;

use crate::read::{Invocation, Settings};
use shardlock_core::{Bytes, Rule};
use shardlock_job::file::StrategyName;
use shardlock_model::Dtype;

use super::{Framework, Release, Style};
use crate::Refusal;
use crate::backends::transformers::{self, Batches, Sharding, load_in_place};
use crate::backends::{accelerate, transformers_keys};
use crate::recipe::builder::{FoundModel, JobBuilder, Vllm, between, layers_bytes};
use crate::recipe::keys::Keys;
use crate::recipe::lengths::Tokens;
use crate::recipe::steps::Steps;
use crate::recipe::table::Table;
use crate::recipe::tunables::{ChangeKind, Override};

/// The release that stopped offloading an unsharded FSDP2 model around the engine's start.
const V4_4_3: usize = 1;

const PRESETS: [&str; 6] = ["zero0", "zero1", "zero2", "zero2_offload", "zero3", "zero3_offload"];

pub(super) static SWIFT: Framework = Framework {
    names: &["ms-swift", "swift"],
    tools: &["swift", "megatron"],
    releases: &[
        Release::new("4.4.2", [4, 0, 0], &[[0, 11, 0]]),
        Release::new("4.4.3", [4, 4, 3], &[[0, 11, 0]]),
    ],
    table: LazyLock::new(|| Table::new(&[keys::KEYS, transformers_keys::KEYS])),
    style: Style::Flags,
    recognises: |run| {
        run.program.ends_with(" rlhf")
            || run.program.contains("swift") && run.program.contains("rlhf")
            || run.mentions("rlhf_type")
    },
    settings,
    recipe,
};

/// The policy and what moves with it.
struct Policy {
    model: FoundModel,
    sharding: Sharding,
    dtype: Dtype,
    lora: bool,
    has_reference: bool,
}

fn recipe(job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
    let keys = job.keys;
    let is_grpo = match keys.word("rlhf_type")?.as_str() {
        "grpo" => true,
        "gkd" => false,
        _ => return Err(keys.unmodelled("rlhf_type", "an algorithm other than GRPO and GKD")),
    };
    let is_accelerated = job.invocation.is_launched_by("accelerate");
    let gpus = job.cluster(match is_accelerated {
        true => accelerate::processes(keys, job.invocation),
        false => transformers::processes(keys)
            .and_then(|stated| stated.map_or_else(|| transformers::one_process(keys), Ok)),
    })?;
    // Its own arguments win over Accelerate's file.
    let by_file = is_accelerated && !keys.is_set("deepspeed") && !keys.is_set("fsdp");
    let sharding = if by_file { accelerate::sharding(job)? } else { sharding(keys, "deepspeed")? };
    if sharding.strategy == StrategyName::Fsdp1 {
        return Err(keys.bad("accelerate:fsdp_config.fsdp_version", "ms-swift takes only FSDP2"));
    }
    let generates = is_grpo || keys.number("lmbda")? > 0.0 || keys.flag("seq_kd")?;
    let lora_rank = lora_rank(keys)?;
    let model = job.model("actor", "model")?;
    let dtype = keys.dtype("torch_dtype")?.or(model.architecture.dtype).unwrap_or(Dtype::Bf16);
    let has_reference = is_grpo && keys.number("beta")? != 0.0;
    let policy = Policy { model, sharding, dtype, lora: lora_rank.is_some(), has_reference };
    let Policy { model, sharding, .. } = &policy;

    let batches = Batches::read(job, gpus, is_grpo)?;
    let lengths = job.lengths(longest(keys, model, generates)?);
    let is_packed = keys.flag("padding_free")? | keys.flag("packing")?;
    let tokens =
        if is_packed { lengths.packed(batches.micro) } else { lengths.padded(batches.micro) };
    let tokens = if is_grpo { batches.scoring(tokens, completion(keys)?) } else { tokens };
    // Accelerate widens the weights that FSDP trains.
    sharding.add(
        job,
        "actor",
        model,
        if sharding.is_fsdp() && !policy.lora { Dtype::F32 } else { dtype },
        tokens,
    );
    let recomputes = sharding.is_fsdp() && (!by_file || keys.flag(accelerate::CHECKPOINTING)?);
    let update =
        batches.train(job, lora_rank, keys.flag("gradient_checkpointing")? || recomputes)?;
    let (load_frozen, score) = frozen_models(job, &policy, tokens, is_grpo)?;
    job.blame("divide actor, divide ref, divide reward, divide teacher", "sequence_parallel_size");
    let ranks = Some(keys.count("sequence_parallel_size")?);
    job.out.file.models.values_mut().for_each(|table| table.sequence_parallel = ranks);
    if !sharding.is_fsdp() {
        let further = ["zero2", "zero3", "zero3_offload"];
        job.offer(
            ChangeKind::Layout,
            "deepspeed",
            further
                .into_iter()
                .skip_while(|preset| sharding.shards_weights() && *preset != "zero3_offload"),
        );
    }
    let own = if sharding.is_fsdp() { "fsdp" } else { "deepspeed" };
    job.blame("step, shard, fill", if by_file { accelerate::KIND } else { own });

    let (start, generate) =
        match (generates, keys.flag("use_vllm")?, keys.word("vllm_mode")?.as_str()) {
            (false, ..) => Default::default(),
            (_, false, _) => {
                (Steps::default(), batches.generate_in_place(job, model, *sharding, lengths)?)
            }
            (_, _, "server") => {
                let gathered = sync_group(job, &policy)?;
                (Steps::default(), transformers::external_server(job, gathered))
            }
            (_, _, "colocate") => colocated(job, &policy, &batches, gpus)?,
            _ => return Err(keys.bad("vllm_mode", "expected colocate or server")),
        };
    // FSDP shards the policy only inside `train()`, after the engine has started.
    let load = if sharding.is_fsdp() {
        let reads_once = !by_file || keys.flag(accelerate::READS_ONCE)?;
        Steps::default().then(if reads_once { "load actor" } else { "load actor by=all" })
    } else {
        load_in_place("actor", model)
    };
    let init = load
        .and(load_frozen)
        .and(start)
        .when(sharding.is_fsdp(), "shard actor")
        .then("build-optimizer actor");
    job.schedule(init, generate.and(score).and(update));
    Ok(())
}

/// How an engine on the trainer's cards starts, and how it makes each batch.
fn colocated(
    job: &mut JobBuilder<'_>,
    policy: &Policy,
    batches: &Batches,
    gpus: u32,
) -> Result<(Steps, Steps), Refusal> {
    let (keys, sharding) = (job.keys, policy.sharding);
    job.offer(ChangeKind::Placement, "sleep_level", [0, 1]);
    let level = keys.positive("sleep_level")?;
    let sleep = Steps::default().when(
        level.is_some(),
        if level == Some(1) { "sleep rollout" } else { "sleep rollout level=2" },
    );
    // DeepSpeed's own offload leaves these flags nothing to move.
    let moves_models = !sharding.streamed && job.switch("offload_model")?;
    let moves_optimizer =
        !sharding.streamed && !sharding.streamed_optimizer && job.switch("offload_optimizer")?;
    let moves_reference = moves_models && policy.has_reference && !policy.lora;
    let offloaded = |body: Steps| {
        Steps::default()
            .when(moves_models, "offload actor")
            .when(moves_reference, "offload ref")
            .when(moves_optimizer, "offload actor.optimizer")
            .then("trim")
            .and(body)
            .when(moves_models, "onload actor")
            .when(moves_reference, "onload ref")
            .when(moves_optimizer, "onload actor.optimizer")
    };
    let is_scoped = !sharding.is_fsdp() || keys.release < V4_4_3;
    let start = Steps::default().then("start rollout").and(sleep.clone());
    let start = if is_scoped { offloaded(start) } else { Steps::default().then("trim").and(start) };
    job.out.remedies.push((Rule::UnshardedReload, vec![Override::new("offload_model", false)]));
    job.blame("onload", "offload_model");

    let only_adapter = policy.lora && keys.flag("vllm_enable_lora")? && level != Some(2);
    let generate = Steps::default()
        .when(level.is_some(), "trim, wake rollout.weights")
        .then(if only_adapter { "sync actor rollout only=adapter" } else { "sync actor rollout" });
    let rollout = Steps::default()
        .when(level.is_some(), "wake rollout.kv")
        .then("generate rollout")
        .and(sleep);
    let rollout = if level.is_some() || moves_models || moves_optimizer {
        offloaded(rollout)
    } else {
        rollout
    };

    let (tensor_parallel, fraction) = transformers::colocated_engine(job, gpus)?;
    let trained = [("actor", !sharding.is_fsdp()), ("ref", policy.has_reference && !policy.lora)];
    let stays = !(sharding.streamed || moves_models && is_scoped);
    let sequences =
        batches.micro.saturating_mul(batches.generated).saturating_mul(tensor_parallel.into());
    let vllm = Vllm {
        tensor_parallel,
        fraction,
        eager: keys.flag("vllm_enforce_eager")?,
        max_length: keys
            .positive("vllm_max_model_len")?
            .map_or(policy.model.architecture.dimensions.positions, u64::from),
        sequences: keys.positive("vllm_max_num_seqs")?.unwrap_or(sequences.min(1 << 20) as u32),
        beside: trained
            .into_iter()
            .filter(|(_, on_card)| *on_card && stays)
            .map(|(name, _)| name)
            .collect(),
        ..Vllm::usual()
    };
    job.engine("rollout", None, vllm);
    // Even with an adapter slot, the first sync sends every weight.
    let gathered = sync_group(job, policy)?;
    job.table("actor").extra_sync = Some(between(gathered, gathered));
    if moves_optimizer && sharding.is_zero() && !policy.lora {
        // DeepSpeed's fp32 master weights are not among the entries that are moved.
        let master = policy.model.architecture.size(Dtype::F32, gpus).shard;
        job.table("rollout").extra_generate = Some(between(Bytes::ZERO, master));
    }
    Ok((start, generate.and(rollout)))
}

/// What a sync gathers at once: one group of layers, or all that is outside them, or everything.
fn sync_group(job: &mut JobBuilder<'_>, policy: &Policy) -> Result<Bytes, Refusal> {
    let (key, architecture) = ("move_model_batches", &policy.model.architecture);
    if !policy.sharding.shards_weights() {
        return Ok(Bytes::ZERO);
    }
    let (groups, layers) = (job.keys.positive(key)?, architecture.dimensions.layers.max(1));
    let finer = [4, 16, layers]
        .into_iter()
        .filter(|finer| *finer <= layers && groups.is_none_or(|groups| *finer > groups.into()));
    job.offer(ChangeKind::Placement, key, finer);
    job.blame("sync, generate actor", key);
    let dtype = job.table("actor").dtype.unwrap_or(policy.dtype);
    let (layer, rest) = layers_bytes(architecture, dtype);
    Ok(groups.map_or(architecture.size(dtype, 1).whole, |groups| {
        rest.max(layer * layers.div_ceil(groups.into()))
    }))
}

/// The reference, reward model and teacher: how they load, and their passes.
fn frozen_models(
    job: &mut JobBuilder<'_>,
    policy: &Policy,
    tokens: Tokens,
    is_grpo: bool,
) -> Result<(Steps, Steps), Refusal> {
    let keys = job.keys;
    let (mut load, mut passes) =
        (Steps::default(), Steps::default().when(is_grpo, "forward actor"));
    if keys.settings.under("reward_model").next().is_some() {
        return Err(keys.unmodelled("reward_model.1", "more than one reward model"));
    }
    let wanted = [
        ("ref", "ref_model", policy.has_reference && !policy.lora),
        ("reward", "reward_model", keys.is_set("reward_model")),
        ("teacher", "teacher_model", keys.is_set("teacher_model")),
    ];
    for (name, key, _) in wanted.into_iter().filter(|(.., wanted)| *wanted) {
        let is_own = name == "teacher" && keys.is_set("teacher_deepspeed");
        let sharding =
            if is_own { sharding(keys, "teacher_deepspeed")? } else { policy.sharding }.frozen();
        let model = job.model(name, key)?;
        sharding.add(job, name, &model, policy.dtype, tokens);
        let moves =
            name == "teacher" && !sharding.streamed && job.switch("offload_teacher_model")?;
        load = load.and(load_in_place(name, &model).when(moves, "offload M"));
        passes = passes.and(
            Steps::of(name).when(moves, "onload M").then("forward M").when(moves, "offload M"),
        );
        if name == "teacher" && !is_grpo && !keys.flag("use_liger_kernel")? {
            // The teacher's logits stay while the student's loss is taken.
            let per_token = policy.dtype.bytes(model.architecture.dimensions.vocabulary);
            job.table("actor").extra_backward = Some(between(Bytes::ZERO, per_token * tokens.high));
        }
    }
    Ok((load, passes.when(policy.has_reference && policy.lora, "forward actor adapter=off")))
}

fn lora_rank(keys: &Keys<'_>) -> Result<Option<u32>, Refusal> {
    match keys.word("tuner_type")?.as_str() {
        "full" => Ok(None),
        "lora" => keys.count("lora_rank").map(Some),
        _ => Err(keys.unmodelled("tuner_type", "a tuner other than full and lora")),
    }
}

/// `max_length` bounds a prompt, or all of a sequence that is not generated.
fn longest(keys: &Keys<'_>, model: &FoundModel, generates: bool) -> Result<u64, Refusal> {
    let positions = model.architecture.dimensions.positions;
    let prompt = keys.positive("max_length")?.map_or(positions, u64::from);
    if !generates {
        return Ok(prompt);
    }
    let served = keys.positive("vllm_max_model_len")?.map_or(u64::MAX, u64::from);
    // Several turns can fill the engine's whole window.
    let whole =
        if keys.is_set("multi_turn_scheduler") { positions } else { prompt + completion(keys)? };
    Ok(whole.min(served))
}

fn completion(keys: &Keys<'_>) -> Result<u64, Refusal> {
    let aliases = keys.positive("response_length")?.or(keys.positive("max_new_tokens")?);
    aliases.map_or_else(|| keys.count("max_completion_length"), Ok).map(u64::from)
}

fn sharding(keys: &Keys<'_>, key: &str) -> Result<Sharding, Refusal> {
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
        _ if key == "deepspeed" => return Sharding::zero_file(keys),
        _ => {
            return Err(
                keys.unmodelled(key, "a DeepSpeed file for the teacher, in place of a preset")
            );
        }
    };
    Ok(Sharding {
        streamed: preset == "zero3_offload",
        streamed_optimizer: preset.ends_with("_offload"),
        ..Sharding::of(strategy)
    })
}

fn settings(run: &Invocation) -> Result<Settings, Refusal> {
    if run.program.contains("megatron") {
        return Err(Refusal::NotModelled {
            what: "Megatron".into(),
            setting: format!("{}: {}", run.origin, run.program),
        });
    }
    let mut settings = run.flags()?;
    // A configuration file may set variables, which the real environment overrides.
    for (key, setting) in settings.clone().under("ENV") {
        settings.set(key.trim_start_matches("ENV."), setting.value.clone(), &setting.origin);
    }
    accelerate::add(run, &mut settings, &run.launcher)?;
    transformers::add_file(run, &mut settings, "deepspeed", "deepspeed:", &PRESETS)?;
    Ok(settings)
}
