//! ms-swift's GRPO, GKD and PPO: `swift rlhf` here, and `megatron rlhf` in [`megatron`].

mod checks;
mod colocated;
mod engines;
mod frozen;
mod generation;
mod keys;
mod layout;
mod losses;
mod megatron;
mod ppo;
mod releases;
mod sequences;
mod traces;

use std::sync::LazyLock;

use shardlock_core::{Bytes, Transition};
use shardlock_job::file::{Memory, Range};
use shardlock_model::Dtype;

use self::generation::Source;
use self::layout::{PRESETS, fsdp_flag};
use self::releases::{Code, EnginePlace, LOAD_ACTOR, LOG_PROBS, Swift};
use super::{Framework, Recipe, Style};
use crate::Refusal;
use crate::backends::servers::{self, Server};
use crate::backends::sharding::{add_deepspeed_file, load_in_place};
use crate::backends::trainer::{Actor, Algorithm, Batches, MICRO_BATCH, PREPARE};
use crate::backends::{accelerate, processes, transformers_keys};
use crate::read::{Invocation, Setting, Settings, Value};
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::Citation;
use crate::recipe::images::Images;
use crate::recipe::keys::Keys;
use crate::recipe::lengths::{Lengths, Tokens};
use crate::recipe::models::FoundModel;
use crate::recipe::parser::FlagParser;
use crate::recipe::published;
use crate::recipe::steps::{Steps, load_on_every_rank};
use crate::recipe::table::Table;
use crate::recipe::tunables::ChangeKind;

/// The variables that are read as settings.
const VARIABLES: [&str; 5] =
    ["NPROC_PER_NODE", "NNODES", "CUDA_VISIBLE_DEVICES", "MAX_PIXELS", "IMAGE_MAX_TOKEN_NUM"];
const LIGER: &str = "use_liger_kernel";

pub(super) static SWIFT: Framework = Framework {
    names: &["ms-swift", "swift"],
    tools: &["swift", "megatron", "vllm serve"],
    signs: &["swift rlhf", "megatron rlhf", "rlhf_type"],
    releases: releases::RELEASES,
    table: LazyLock::new(|| {
        Table::new(&[keys::KEYS, keys::SHARED, transformers_keys::KEYS, keys::OTHERS])
            .or_with(megatron::MARK, megatron::table())
    }),
    engine_key: None,
    style: Style::Flags,
    traces: traces::TRACES,
    recognises: |run| {
        run.program.ends_with(" rlhf")
            || run.program.contains("swift") && run.program.contains("rlhf")
            || run.program.contains("swift.ray.megatron")
            || run.mentions("rlhf_type")
    },
    settings,
};

impl Recipe for Swift {
    fn write(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        job.hides_segments_from_engine = !self.offloads_before_sync;
        if job.keys.flag("load_args")? {
            job.warn("what `load_args` takes from a checkpoint's `args.json` is not read");
        }
        if job.keys.is_set(megatron::MARK) {
            return megatron::write(job, self);
        }
        let (run, server) = Run::add(job, self)?;
        self.judge_likelihood(job);
        run.check_start_up(job)?;
        layout::offer_deepspeed_presets(job, run.actor.sharding);
        match run.method {
            Method::Ppo => run.write_ppo(job)?,
            Method::Grpo | Method::Gkd => run.write_with_rollout(job, server)?,
        }
        run.count_evaluation(job)?;
        count_images(job, &run.actor.model, run.longest_prompt)
    }
}

impl Swift {
    /// Says whether the launch is probably for another release, which leaves this one out if any
    /// other can run it.
    fn judge_likelihood(&self, job: &mut JobBuilder<'_>) {
        let has_old_key = job.keys.is_set("train_type");
        if has_old_key && !self.has_train_type {
            job.warn("from 4.1, ms-swift calls `train_type` `tuner_type`, and it is read as that");
        }
        let is_oldest = self.engine_place == EnginePlace::Workers;
        let is_likely = match (Source::names_workers(job), has_old_key) {
            (true, _) => is_oldest || !self.is_version_3,
            (false, true) => self.has_train_type && !self.offloads_before_sync,
            (false, false) => !self.is_version_3,
        };
        job.out.is_for_another_release = !is_likely;
    }
}

/// What `rlhf_type` chooses.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    Grpo,
    Gkd,
    Ppo,
}

/// The actor of one launch, and what the other models take from it.
struct Run<'a> {
    release: &'a Swift,
    method: Method,
    source: Source,
    actor: Actor,
    /// The key that chose the sharding.
    sharding_key: &'static str,
    /// The dtype that models are loaded in.
    dtype: Dtype,
    batches: Batches,
    lengths: Lengths,
    /// The tokens of the longest prompt, where that is bounded and no later turn adds to it.
    longest_prompt: Option<u64>,
    /// The tokens of a micro-batch.
    tokens: Tokens,
}

impl<'a> Run<'a> {
    /// Adds the cluster and the actor to the job, and finds the server that generates for it.
    fn add(
        job: &mut JobBuilder<'_>,
        release: &'a Swift,
    ) -> Result<(Self, Option<Server>), Refusal> {
        let keys = job.keys;
        let method = method(keys)?;
        job.set_cluster(layout::nodes(keys, job.invocation))?;
        let lora_rank = lora_rank(job)?;
        let (sharding, sharding_key) = layout::find_sharding(job, lora_rank.is_some())?;
        let source = match method {
            Method::Ppo => Source::Actor,
            Method::Gkd if keys.number("lmbda")? <= 0.0 && !keys.flag("seq_kd")? => Source::Data,
            Method::Grpo | Method::Gkd => Source::find(job, release)?,
        };
        let server = servers::find_rollout(job, source == Source::Server)?;
        let model = job.find_model("actor", "model")?;
        let dtype = keys.dtype("torch_dtype")?.or(model.architecture.dtype).unwrap_or(Dtype::Bf16);
        // PPO's batches are as GKD's: they have no groups.
        let algorithm = if method == Method::Grpo { Algorithm::Grpo } else { Algorithm::Gkd };
        let batches = Batches::add(job, algorithm)?;
        let generator = source.generator(server.as_ref());
        let lengths = Lengths::new(sequences::longest(keys, &model, &generator)?, job.options);
        job.set_lengths(lengths);
        let has_turns = sequences::has_turns(keys, &generator)?;
        let longest_prompt = keys.positive("max_length")?.filter(|_| !has_turns).map(u64::from);
        let tokens = sequences::tokens(keys, method, &batches, lengths)?;

        // Accelerate casts the weights that FSDP trains to fp32.
        let stored = if sharding.is_fsdp() && lora_rank.is_none() { Dtype::F32 } else { dtype };
        let id = sharding.add_model(job, "actor", &model, stored, tokens)?;
        layout::set_sequence_parallel(job, id, &model)?;
        let actor = Actor { id, model, sharding, lora_rank };
        let run = Self {
            release,
            method,
            source,
            actor,
            sharding_key,
            dtype,
            batches,
            lengths,
            longest_prompt,
            tokens,
        };
        run.describe_training(job)?;
        Ok((run, server))
    }

    fn describe_training(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let keys = job.keys;
        // PPO's trainer never turns checkpointing on.
        if self.method == Method::Ppo {
            return self.actor.describe_training(job, &self.batches, false);
        }
        let checkpointing = keys.flag("gradient_checkpointing")?
            || self.actor.sharding.is_fsdp() && fsdp_flag(job, accelerate::CHECKPOINTING)?;
        if !checkpointing {
            job.offer(ChangeKind::Layout, "gradient_checkpointing", [true]);
        }
        self.actor.describe_training(job, &self.batches, checkpointing)?;
        if !self.release.is_version_3 {
            job.offer(ChangeKind::Placement, LIGER, [true]);
        }
        if self.method == Method::Grpo && !self.release.is_version_3 {
            layout::offer_sequence_parallel(job, &self.actor.model);
        }
        // The entropy keeps the log-softmax and its exponential. GKD's supervised loss keeps the
        // log-softmax in fp32, and makes its gradient.
        let kept_twice = match self.method {
            Method::Grpo if takes_entropy(keys)? => self.dtype,
            Method::Gkd if keys.number("sft_alpha")? > 0.0 => Dtype::F32,
            _ => return Ok(()),
        };
        let tokens = self.tokens.high.div_ceil(keys.count(layout::SEQUENCE_PARALLEL)?.into());
        let logits = kept_twice.bytes(self.actor.model.architecture.dimensions.vocabulary) * tokens;
        add_extra(&mut job.table_mut(self.actor.id).extra_backward, Bytes::ZERO, logits * 2);
        Ok(())
    }

    /// Writes GRPO or GKD.
    fn write_with_rollout(
        &self,
        job: &mut JobBuilder<'_>,
        server: Option<Server>,
    ) -> Result<(), Refusal> {
        let frozen = self.add_frozen_models(job)?;
        let rollout = self.add_generation(job, frozen.reference, server)?;
        let actor = self.actor.id;

        let mut init = rollout.before_loading;
        init.append(self.load_actor(job)?);
        init.append(frozen.load);
        init.append(rollout.after_loading);
        if self.actor.sharding.is_fsdp() {
            init.add_because(PREPARE, Transition::Shard(actor), self.sharding_key);
        }
        init.add(PREPARE, Transition::BuildOptimizer(actor));
        init.append(rollout.after_preparing);

        let mut step = rollout.generate;
        step.append(frozen.rewards);
        if self.method == Method::Grpo {
            step.add_because(self.cite(LOG_PROBS), Transition::forward(actor), MICRO_BATCH);
        }
        step.append(frozen.passes);
        step.append(self.batches.update(actor, self.sharding_key));
        job.set_schedule(init, step);
        Ok(())
    }

    /// An evaluation's passes take its own batch, and no gradients.
    fn count_evaluation(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let keys = job.keys;
        if self.method == Method::Ppo || !checks::evaluates(keys)? {
            return Ok(());
        }
        let sequences = u64::from(keys.count("per_device_eval_batch_size")?);
        let each = self.batches.micro_batch_sequences.max(1);
        if sequences <= each {
            return Ok(());
        }
        // A reward model has the tokens of its own pass already.
        for table in job.out.file.models.values_mut().filter(|it| it.forward_tokens.is_none()) {
            let scaled = |high: u64| high.div_ceil(each).saturating_mul(sequences);
            table.forward_tokens = table.tokens.map(|it| Range { high: scaled(it.high), ..it });
        }
        Ok(())
    }

    fn cite(&self, code: Code) -> Citation {
        self.release.cite(code)
    }

    /// The sequences that one rank has of each generation.
    fn rank_sequences(&self) -> u64 {
        self.batches.micro_batch_sequences.saturating_mul(self.batches.forward_count().into())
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

fn count_images(
    job: &mut JobBuilder<'_>,
    model: &FoundModel,
    prompt_tokens: Option<u64>,
) -> Result<(), Refusal> {
    let keys = job.keys;
    let mut images = Images { prompt_tokens, ..Images::default() };
    if model.has_tower() {
        let count = |key| Ok::<_, Refusal>(keys.positive(key)?.map(u64::from));
        images.pixels = count("MAX_PIXELS")?.into_iter().chain(count("max_pixels")?).min();
        images.image_tokens = count("IMAGE_MAX_TOKEN_NUM")?;
        images.per_prompt = count("vllm_limit_mm_per_prompt.image")?;
        let is_vit_frozen = keys.flag("freeze_vit")?;
        images.frozen = is_vit_frozen && keys.flag("freeze_aligner")?;
        if is_vit_frozen && !images.frozen {
            job.assume("with `freeze_aligner` off, all of the tower is taken to be trained");
        }
        let key = "vit_gradient_checkpointing";
        if !is_vit_frozen
            && keys.has("gradient_checkpointing")
            && keys.is_set(key)
            && keys.flag(key)? != keys.flag("gradient_checkpointing")?
        {
            return Err(keys.unmodelled(key, "checkpointing only the tower, or all but it"));
        }
    }
    job.count_images(images)
}

fn method(keys: &Keys<'_>) -> Result<Method, Refusal> {
    match keys.word("rlhf_type")?.as_str() {
        "grpo" => Ok(Method::Grpo),
        "gkd" => Ok(Method::Gkd),
        "ppo" => Ok(Method::Ppo),
        _ => Err(keys.unmodelled("rlhf_type", "an algorithm other than GRPO, GKD and PPO")),
    }
}

fn lora_rank(job: &mut JobBuilder<'_>) -> Result<Option<u32>, Refusal> {
    let keys = job.keys;
    for key in ["ref_adapters", "reward_adapters", "teacher_adapters"] {
        if is_given(keys, key) {
            job.warn(format!("the frozen adapters of `{key}` are not counted"));
        }
    }
    let key = if keys.has("tuner_type") { "tuner_type" } else { "train_type" };
    match keys.word(key)?.as_str() {
        "full" => Ok(None),
        "lora" => {
            if is_given(keys, "adapters") {
                job.assume("the adapter that `adapters` loads has the rank and targets given here");
            }
            keys.count("lora_rank").map(Some)
        }
        _ => Err(keys.unmodelled(key, "a tuner other than full and lora")),
    }
}

fn takes_entropy(keys: &Keys<'_>) -> Result<bool, Refusal> {
    Ok(keys.flag("log_entropy")? || keys.number("top_entropy_quantile")? < 1.0)
}

/// Whether `key` has a value or a list of them.
fn is_given(keys: &Keys<'_>, key: &str) -> bool {
    keys.is_set(key) || keys.settings.under(key).next().is_some()
}

/// Adds to what some work of a model holds beside its own tensors.
fn add_extra(extra: &mut Option<Range<Memory>>, low: Bytes, high: Bytes) {
    let held = extra.unwrap_or_default();
    *extra = Some(Range { low: Memory(held.low.0 + low), high: Memory(held.high.0 + high) });
}

fn settings(run: &Invocation) -> Result<Settings, Refusal> {
    let is_megatron = megatron::recognises(run)?;
    let (published, table) = match SWIFT.table.other().filter(|_| is_megatron) {
        Some(table) => (&published::SWIFT_MEGATRON, table),
        None => (&published::SWIFT_RLHF, &*SWIFT.table),
    };
    let is_own =
        run.program.is_empty() || run.program.contains("swift") || run.program == "megatron rlhf";
    let parser = FlagParser { published, table, has_own_flags: !is_own, reads_file_as_flags: true };
    let mut settings = if is_megatron && megatron::ray::recognises(run) {
        megatron::ray::settings(run, &parser)?
    } else {
        parser.read(run)?
    };
    // A configuration file may set variables, the real environment overrides those, and
    // `model_kwargs` overrides both.
    for name in VARIABLES {
        let written =
            [format!("model_kwargs.{name}"), format!("model_kwargs.{}", name.to_lowercase())];
        let given = written.iter().find_map(|key| settings.get(key));
        let given = given.or(run.environment.get(name)).or(settings.get(&format!("ENV.{name}")));
        if let Some(Setting { value, origin }) = given.cloned() {
            settings.set(name, value, &origin);
        }
    }
    if is_megatron {
        processes::add_launcher(run, &mut settings);
        settings.set(megatron::MARK, Value::Text("true".into()), &run.origin);
        return Ok(settings);
    }
    accelerate::add(run, &mut settings, &run.launcher)?;
    add_deepspeed_file(run, &mut settings, "deepspeed", &PRESETS)?;
    Ok(settings)
}
