//! How TRL loads the policy, and how every model of a run takes its passes.

use shardlock_core::{ModelId, Transition};
use shardlock_job::file::{ModelTable, Range, StrategyName};
use shardlock_model::Dtype;

use super::generation::Place;
use super::releases::Trl;
use super::trainers::{Trainer, own_command};
use super::workload::Workload;
use super::{MODEL, Run};
use crate::Refusal;
use crate::backends::accelerate;
use crate::backends::sharding::{Sharding, load_in_place};
use crate::backends::trainer::Actor;
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::lengths::Tokens;
use crate::recipe::models::FoundModel;
use crate::recipe::steps::{Steps, load_on_every_rank};
use crate::recipe::tunables::ChangeKind;

/// The architectures in which PEFT adapts only `q_proj` and `v_proj`, unless it is given targets.
const ADAPTED_ON_QUERY_AND_VALUE: [&str; 8] =
    ["llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"];
pub(super) const OLDER_DTYPE: &str = "model_init_kwargs.torch_dtype";
const CHECKPOINTING: &str = "gradient_checkpointing";

impl<'a> Run<'a> {
    /// Adds the actor to the job.
    pub(super) fn add(
        job: &mut JobBuilder<'_>,
        release: &'a Trl,
        trainer: Trainer,
        place: Place,
        server_limit: Option<u64>,
    ) -> Result<Self, Refusal> {
        let keys = job.keys;
        let sharding = accelerate::find_sharding(job)?;
        let has_own_key = trainer == Trainer::Ppo && keys.is_set("sft_model_path");
        let model_key = if has_own_key { "sft_model_path" } else { MODEL };
        let model = job.find_model("actor", model_key)?;
        let workload = Workload::add(job, release, trainer, place, &model, server_limit)?;
        let lora_rank = if keys.flag("use_peft")? { Some(keys.count("lora_r")?) } else { None };
        // Accelerate casts the weights that FSDP trains to fp32.
        let is_cast = sharding.is_fsdp() && lora_rank.is_none() && is_mixed(keys)?;
        let loaded = release.stored_dtype(job, &model, sharding)?;
        let stored = if is_cast { Dtype::F32 } else { loaded };
        let tokens = workload.micro_batch();
        let id = sharding.add_model(job, "actor", &model, stored, tokens)?;
        if release.ignores_model_config(job) {
            job.table_mut(id).quantization = None;
        }
        let actor = Actor { id, model, sharding, lora_rank };
        let sources = release.sources(trainer);
        let run = Self { release, trainer, sources, actor, model_key, workload };
        run.describe_passes(job, id)?;
        run.describe_training(job)?;
        Ok(run)
    }

    fn describe_training(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let (keys, Actor { id, model, lora_rank, .. }) = (job.keys, &self.actor);
        let checkpointing = self.checkpoints(job)?;
        self.actor.describe_training(job, &self.workload.batches, checkpointing)?;
        let key = "lora_target_modules";
        let names_targets = keys.is_set(key) || keys.settings.under(key).next().is_some();
        let kind = model.architecture.model_type.as_str();
        if lora_rank.is_some() && !names_targets && ADAPTED_ON_QUERY_AND_VALUE.contains(&kind) {
            job.table_mut(*id).lora_targets = Some(vec!["q_proj".into(), "v_proj".into()]);
        }
        self.describe_loss(job)
    }

    fn checkpoints(&self, job: &mut JobBuilder<'_>) -> Result<bool, Refusal> {
        let keys = job.keys;
        // PPO has a loop of its own, which never turns checkpointing on.
        if self.trainer == Trainer::Ppo {
            return keys.flag(accelerate::CHECKPOINTING);
        }
        let newer = "activation_checkpointing";
        let key = if keys.is_set(newer) { newer } else { CHECKPOINTING };
        let checkpoints = keys.any_flag(&[key, accelerate::CHECKPOINTING])?;
        if !checkpoints {
            job.offer(ChangeKind::Layout, key, [true]);
        }
        Ok(checkpoints)
    }

    /// Completes the table of a language model with the sizes of its passes.
    pub(super) fn describe_passes(
        &self,
        job: &mut JobBuilder<'_>,
        id: ModelId,
    ) -> Result<(), Refusal> {
        let Workload { batches, forward_sequences, evaluates_more, .. } = &self.workload;
        let mut tokens = self.workload.micro_batch();
        if self.trainer.slices_logits() {
            // The loss outweighs all else in a pass, so the low end leaves the prompts out.
            let completions = self.workload.completion_tokens(batches.micro_batch_sequences);
            tokens.low = tokens.low.min(completions);
        }
        let largest = Tokens { high: self.workload.tokens(*forward_sequences).high, ..tokens };
        let (tokens, largest): (Range<u64>, _) =
            (job.token_range(tokens), job.token_range(largest));
        let computes_in_fp32 = !is_mixed(job.keys)?;
        let table = job.table_mut(id);
        table.tokens = Some(tokens);
        self.describe_rows(table);
        table.forward_tokens = evaluates_more.then_some(largest);
        table.forward_micro_batches = Some(batches.forward_count());
        if computes_in_fp32 && table.dtype == Some(Dtype::F32) {
            table.compute_dtype = Some(Dtype::F32);
        }
        self.describe_head(job, id)
    }

    /// A micro-batch can have more rows than the batch size says, so their length is given anew.
    pub(super) fn describe_rows(&self, table: &mut ModelTable) {
        let Tokens { low, high } = self.workload.tokens(1);
        table.sequence_length = table.sequence_length.map(|_| Range { low, high });
    }

    pub(super) fn load_actor(&self, job: &JobBuilder<'_>) -> Result<Steps, Refusal> {
        self.load_trained(job, self.actor.id, &self.actor.model, self.model_key)
    }

    /// Loads a model that is to be trained, as far as that is done before an engine starts.
    pub(super) fn load_trained(
        &self,
        job: &JobBuilder<'_>,
        id: ModelId,
        model: &FoundModel,
        key: &str,
    ) -> Result<Steps, Refusal> {
        let (source, sharding) = (self.sources.init, self.actor.sharding);
        let is_placed = self.is_placed_before_engine();
        if sharding.strategy == StrategyName::Zero3 || is_placed && job.gpus() == 1 {
            return Ok(load_in_place(source, id, model, key));
        }
        let reads_once = sharding.is_fsdp() && job.keys.flag(accelerate::READS_ONCE)?;
        let load = if reads_once { Transition::load(id) } else { load_on_every_rank(id) };
        let mut steps = Steps::default();
        steps.add_because(source, load, key);
        if is_placed {
            steps.add_because(source, Transition::Shard(id), key);
        }
        Ok(steps)
    }

    /// Under ZeRO-3 and plain data parallelism, the policy is on the GPUs before the engine starts.
    pub(super) fn is_placed_before_engine(&self) -> bool {
        matches!(self.actor.sharding.strategy, StrategyName::Zero3 | StrategyName::Ddp)
    }
}

impl Trl {
    fn ignores_model_config(&self, job: &JobBuilder<'_>) -> bool {
        !self.commands_pass_dtype && own_command(&job.invocation.program).is_some()
    }

    /// The dtype that `model` is held in, where the actor has this `sharding`.
    pub(super) fn stored_dtype(
        &self,
        job: &mut JobBuilder<'_>,
        model: &FoundModel,
        sharding: Sharding,
    ) -> Result<Dtype, Refusal> {
        let keys = job.keys;
        // DeepSpeed casts the weights to 16 bits.
        if sharding.is_zero() && is_mixed(keys)? {
            return Ok(Dtype::Bf16);
        }
        let is_read = |key: &&str| keys.is_set(key) && self.takes_older_keys;
        let older = [OLDER_DTYPE, "torch_dtype"].into_iter().find(is_read);
        let key = older.filter(|_| keys.origin("dtype").is_none()).unwrap_or("dtype");
        if keys.is_set(OLDER_DTYPE) && !self.takes_older_keys && !keys.is_set(key) {
            job.assume(format!("TRL 1.x overrides `{OLDER_DTYPE}` with fp32; it reads `dtype`"));
        }
        if self.ignores_model_config(job) && key != OLDER_DTYPE {
            job.assume("before 0.25 TRL's commands load fp32, whatever `ModelConfig` says");
            return Ok(Dtype::F32);
        }
        job.offer(
            ChangeKind::Precision,
            if key == OLDER_DTYPE { "dtype" } else { key },
            ["bfloat16"],
        );
        if keys.optional(key)?.is_none() && !self.loads_checkpoint_dtype {
            return Ok(Dtype::F32);
        }
        Ok(keys.dtype(key)?.or(model.architecture.dtype).unwrap_or(Dtype::F32))
    }
}

/// Whether passes compute in 16 bits, whatever the weights are stored in.
pub(super) fn is_mixed(keys: &Keys<'_>) -> Result<bool, Refusal> {
    let is_on = |key| keys.is_set(key) && keys.flag(key).is_ok_and(|on| on);
    let launcher = "accelerate:mixed_precision";
    Ok(keys.any_flag(&["bf16", "fp16"])?
        || keys.is_set(launcher) && ["bf16", "fp16"].contains(&keys.word(launcher)?.as_str())
        || is_on("deepspeed:bf16.enabled")
        || is_on("deepspeed:fp16.enabled"))
}
