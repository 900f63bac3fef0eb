//! `megatron rlhf`: GRPO and GKD on Megatron. Its engines take turns as those of `swift rlhf` do.

mod batches;
mod checks;
mod code;
mod keys;
mod models;
pub(super) mod ray;

use shardlock_core::Transition;
use shardlock_job::file::StrategyName;
use shardlock_model::Dtype;

use self::batches::{Batches, MICRO_BATCH};
use self::code::{
    BUILD_OPTIMIZER, Code, ENGINE_GENERATE, ENGINE_START, LOAD_ACTOR, LOG_PROBS, OFFLOAD,
    RAY_OFFLOAD, RAY_UPDATE, UPDATE,
};
use self::models::TENSOR_PARALLEL;
use super::engines::Engines;
use super::frozen::{TEACHER_PATH, teaches_itself};
use super::generation::Source;
use super::releases::Swift;
use super::sequences;
use super::{Method, count_images, is_given, layout};
use crate::Refusal;
use crate::backends::megatron::{Layout, Spelling};
use crate::backends::servers::{self, Server};
use crate::backends::sharding::Sharding;
use crate::backends::trainer::Actor;
use crate::read::Invocation;
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::Citation;
use crate::recipe::keys::Keys;
use crate::recipe::lengths::{Lengths, Tokens, job_count};
use crate::recipe::steps::Steps;
use crate::recipe::table::Table;

/// The setting that tells a launch of this command from one of `swift rlhf`.
pub(super) const MARK: &str = "swift:megatron";

pub(super) fn table() -> Table {
    Table::new(&[keys::KEYS, super::keys::SHARED, keys::OTHERS])
}

/// A file or a user's own script does not say which command it is for, but its keys do.
pub(super) fn recognises(run: &Invocation) -> Result<bool, Refusal> {
    let own = [MICRO_BATCH, "global_batch_size", TENSOR_PARALLEL, "pipeline_model_parallel_size"];
    let key = own.into_iter().find(|key| run.mentions(key));
    match key {
        Some(key) if run.program == "swift rlhf" => Err(Refusal::Incomplete(format!(
            "{}: `{key}` is a flag of `megatron rlhf`, and `swift rlhf` does not start with it",
            run.origin
        ))),
        _ => Ok(key.is_some() || run.program.contains("megatron") || ray::recognises(run)),
    }
}

pub(super) fn write(job: &mut JobBuilder<'_>, release: &Swift) -> Result<(), Refusal> {
    let keys = job.keys;
    if !release.has_megatron {
        let mut setting = keys.setting("rlhf_type");
        setting.value += " under Megatron";
        return Err(Refusal::OtherRelease { setting });
    }
    release.judge_likelihood(job);
    let (run, server) = Run::add(job, release)?;
    run.check_start_up(job)?;
    run.write_schedule(job, server)?;
    name_what_is_not_counted(job)?;
    if keys.flag("language_model_only")? && run.actor.model.has_tower() {
        job.assume("the vision tower's weights are counted in spite of `language_model_only`");
        job.table_mut(run.actor.id).frozen_towers = Some(true);
        return Ok(());
    }
    count_images(job, &run.actor.model, run.longest_prompt)
}

/// The actor of one launch, and what the other models take from it.
struct Run<'a> {
    release: &'a Swift,
    method: Method,
    source: Source,
    /// The Ray pipeline drives it.
    has_driver: bool,
    actor: Actor,
    /// The teacher has weights of its own on the trainer's GPUs.
    has_teacher_model: bool,
    /// The trainer's GPUs.
    ranks: u32,
    spelling: Spelling,
    layout: Layout,
    dtype: Dtype,
    batches: Batches,
    /// The tokens of the longest prompt, where that is bounded and no later turn adds to it.
    longest_prompt: Option<u64>,
    /// The tokens of a micro-batch, before context parallelism divides them.
    tokens: Tokens,
}

impl<'a> Run<'a> {
    /// Adds the cluster and the actor to the job, and finds the server that generates for it.
    fn add(
        job: &mut JobBuilder<'_>,
        release: &'a Swift,
    ) -> Result<(Self, Option<Server>), Refusal> {
        let keys = job.keys;
        let method = match keys.word("rlhf_type")?.as_str() {
            "grpo" => Method::Grpo,
            "gkd" => Method::Gkd,
            _ => return Err(keys.unmodelled("rlhf_type", "an algorithm other than GRPO and GKD")),
        };
        let has_driver = keys.is_set(ray::MARK);
        let nodes = if has_driver { ray::nodes(keys) } else { layout::nodes(keys, job.invocation) };
        job.set_cluster(nodes)?;
        job.sends_from_last_rank = true;
        let ranks = job.gpus();
        let source = source(keys, release, method)?;
        let server = servers::find_rollout(job, source == Source::Server)?;
        let model = job.find_model("actor", "model")?;
        let dtype = models::dtype(keys, &model)?;
        let spelling = models::spelling(keys, release, &model, dtype, ranks)?;
        let (id, layout) = models::add_model(job, "actor", &model, dtype, &spelling)?;
        let generating = (source != Source::Data && !has_driver).then_some(ranks);
        let batches = Batches::add(job, method, layout.data_parallel, generating)?;

        let generator = source.generator(server.as_ref());
        let lengths = Lengths::new(sequences::longest(keys, &model, &generator)?, job.options);
        job.set_lengths(lengths);
        let has_turns = sequences::has_turns(keys, &generator)?;
        let tokens = if keys.flag("padding_free")? {
            lengths.packed(batches.micro)
        } else {
            lengths.padded(batches.micro)
        };
        let sharding = Sharding::of(StrategyName::Megatron);
        let actor = Actor { id, model, sharding, lora_rank: models::lora_rank(job)? };
        let run = Self {
            release,
            method,
            source,
            has_driver,
            has_teacher_model: keys.is_set(TEACHER_PATH) && !teaches_itself(keys, release, &actor)?,
            actor,
            ranks,
            spelling,
            layout,
            dtype,
            batches,
            longest_prompt: keys.positive("max_length")?.filter(|_| !has_turns).map(u64::from),
            tokens,
        };
        run.describe_passes(job, id);
        run.describe_adapter(job)?;
        if method == Method::Grpo {
            run.describe_log_probs(job, id, &run.actor.model)?;
        }
        Ok((run, server))
    }

    /// Every model and the optimizer are on the GPUs before the engine starts.
    fn write_schedule(
        &self,
        job: &mut JobBuilder<'_>,
        server: Option<Server>,
    ) -> Result<(), Refusal> {
        let actor = self.actor.id;
        let (reference, mut teacher) = self.add_frozen_models(job)?;
        let engines = Engines {
            release: self.release,
            actor: &self.actor,
            reference: reference.reference,
            rank_sequences: Some(self.batches.generated().div_ceil(self.ranks.max(1).into()))
                .filter(|_| !self.has_driver),
            starts_in: self.cite(ENGINE_START),
            generates_in: self.cite(ENGINE_GENERATE),
            offloads_in: self.cite(if self.has_driver { RAY_OFFLOAD } else { OFFLOAD }),
        };
        let rollout = if self.has_driver {
            self.add_driver(job, &engines, &mut teacher)?
        } else {
            engines.add(job, self.source, server)?
        };

        let mut init = rollout.before_loading;
        init.append(models::load(self.cite(LOAD_ACTOR), actor));
        init.append(reference.load);
        init.append(teacher.load);
        let optimizer_key = "optimizer_cpu_offload";
        init.add_because(
            self.cite(BUILD_OPTIMIZER),
            Transition::BuildOptimizer(actor),
            optimizer_key,
        );
        init.append(rollout.after_loading);

        let mut step = rollout.generate;
        step.append(reference.passes);
        step.append(teacher.passes);
        if self.method == Method::Grpo {
            step.add_because(self.cite(LOG_PROBS), Transition::forward(actor), MICRO_BATCH);
        }
        let mut update = Steps::default();
        update.add_because(self.cite(UPDATE), Transition::backward(actor), MICRO_BATCH);
        update.add_because(self.cite(UPDATE), Transition::Step(actor), optimizer_key);
        if self.has_driver {
            update.add(self.cite(RAY_UPDATE), Transition::Trim);
        }
        step.repeat(job_count(self.batches.steps), update);
        job.set_schedule(init, step);
        Ok(())
    }

    const fn cite(&self, code: Code) -> Citation {
        code::cite(self.release, code)
    }
}

/// The student never generates for itself: without vLLM, GKD takes the data set's responses.
fn source(keys: &Keys<'_>, release: &Swift, method: Method) -> Result<Source, Refusal> {
    let is_offline = method == Method::Gkd && keys.number("lmbda")? <= 0.0;
    match keys.is_set(ray::MARK) {
        _ if is_offline => Ok(Source::Data),
        // The pipeline always has an engine, wherever its roles put that.
        true => Ok(Source::Colocated),
        false if !keys.flag("use_vllm")? => Ok(Source::Data),
        // Only 3.11 has a default.
        false if release.is_version_3 && !keys.is_set("vllm_mode") => Ok(Source::Colocated),
        false => Source::of_mode(keys),
    }
}

fn name_what_is_not_counted(job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
    let keys = job.keys;
    if is_given(keys, "reward_model") {
        job.warn("`megatron rlhf` loads no `reward_model`");
    }
    if keys.word("router_replay_mode")? != "disabled" {
        job.warn("the experts that `router_replay_mode` records for each token are not counted");
    }
    Ok(())
}
