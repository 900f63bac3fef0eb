//! The models that Megatron runs for ms-swift. All of them have one layout.

use shardlock_core::{Bytes, ModelId, Transition};
use shardlock_job::file::{MegatronTable, Range};
use shardlock_model::Dtype;

use super::super::frozen::{OFFLOAD_TEACHER, TEACHER_PATH, teaches_itself};
use super::super::releases::Swift;
use super::super::{Method, add_extra, is_given, losses, takes_entropy};
use super::code::{GKD_TEACHER, LOAD_REFERENCE, LOAD_TEACHER, LOG_PROBS};
use super::{MICRO_BATCH, Run, ray};
use crate::Refusal;
use crate::backends::megatron::{self, Class, Layout, Spelling, Work};
use crate::backends::trainer::FrozenModels;
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::Citation;
use crate::recipe::keys::Keys;
use crate::recipe::lengths::job_count;
use crate::recipe::models::FoundModel;
use crate::recipe::steps::{Steps, forward_without_adapter};

pub(super) const TENSOR_PARALLEL: &str = "tensor_model_parallel_size";
/// One flag holds all of this table, so a plan cannot add to it.
const EXTRA: &str = "megatron_extra_kwargs.";
/// What a job counts for each logit of Megatron's own cross-entropy: bf16 and its cast to fp32.
const COUNTED_BYTES: u64 = 6;
/// Megatron's linear layers, by the names that a checkpoint has for them.
const LINEAR_LAYERS: [(&str, &[&str]); 4] = [
    ("linear_qkv", &["q_proj", "k_proj", "v_proj"]),
    ("linear_proj", &["o_proj"]),
    ("linear_fc1", &["gate_proj", "up_proj"]),
    ("linear_fc2", &["down_proj"]),
];

/// The moves of whatever teaches on the trainer's GPUs.
#[derive(Default)]
pub(super) struct Teacher {
    pub load: Steps,
    pub passes: Steps,
    /// Its model, if that stays on the GPUs between its passes.
    pub resident: Option<ModelId>,
}

/// `fp16` wins over `bf16`, and is on unless the weights are in bf16.
pub(super) fn dtype(keys: &Keys<'_>, model: &FoundModel) -> Result<Dtype, Refusal> {
    let loaded = keys.dtype("torch_dtype")?.or(model.architecture.dtype).unwrap_or(Dtype::Bf16);
    let is_on = |key, default| if keys.is_set(key) { keys.flag(key) } else { Ok(default) };
    if is_on("fp16", loaded != Dtype::Bf16)? {
        Ok(Dtype::F16)
    } else if is_on("bf16", loaded == Dtype::Bf16)? {
        Ok(Dtype::Bf16)
    } else {
        Err(keys.unmodelled("bf16", "Megatron without mixed precision"))
    }
}

/// Where the settings of `model` are. `ranks` are the trainer's.
pub(super) fn spelling(
    keys: &Keys<'_>,
    release: &Swift,
    model: &FoundModel,
    dtype: Dtype,
    ranks: u32,
) -> Result<Spelling, Refusal> {
    let mut spelling = Spelling::default().ranks(ranks).fixed("make_vocab_size_divisible_by", 1);
    spelling = if release.is_version_3 {
        spelling.arguments("")
    } else {
        spelling
            .fields("")
            .key("num_layers_in_first_pipeline_stage", "decoder_first_pipeline_num_layers")
            .key("num_layers_in_last_pipeline_stage", "decoder_last_pipeline_num_layers")
    };
    let has_fp32_gradients = keys.flag("accumulate_allreduce_grads_in_fp32")?
        || dtype == Dtype::Bf16 && keys.dtype("main_grads_dtype")? == Some(Dtype::F32);
    spelling = spelling.fixed("grad_reduce_in_fp32", has_fp32_gradients);
    // The sizes for experts are left out of a dense model's config, which may be the teacher's.
    if model.architecture.dimensions.experts == 0 {
        spelling = spelling.fixed("expert_model_parallel_size", 1);
        spelling = spelling.fixed("expert_tensor_parallel_size", 1);
    }
    if keys.optional("megatron_extra_kwargs").is_ok_and(|text| text.is_some()) {
        return Err(keys.bad("megatron_extra_kwargs", "expected a JSON object"));
    }
    Ok(spelling.overrides(EXTRA, Class::Transformer).sealed(EXTRA))
}

pub(super) fn add_model(
    job: &mut JobBuilder<'_>,
    name: &str,
    model: &FoundModel,
    dtype: Dtype,
    spelling: &Spelling,
) -> Result<(ModelId, Layout), Refusal> {
    let id = job.add_model(name)?;
    let table = job.table_mut(id);
    table.source = Some(model.source.clone());
    table.dtype = Some(dtype);
    let work = if name == "actor" { Work::Trained } else { Work::Frozen };
    Ok((id, megatron::describe(job, id, model, spelling, work)?))
}

/// Builds a model on the GPUs, and reads its checkpoint into it a tensor at a time.
pub(super) fn load(source: Citation, id: ModelId) -> Steps {
    let mut steps = Steps::default();
    steps.add_because(source, Transition::Shard(id), TENSOR_PARALLEL);
    steps.add(source, Transition::Fill(id));
    steps
}

/// Any adapter that is loaded makes the tuner LoRA.
pub(super) fn lora_rank(job: &mut JobBuilder<'_>) -> Result<Option<u32>, Refusal> {
    let keys = job.keys;
    let references = ["mcore_ref_adapter", "ref_adapter_load"];
    if let Some(key) = references.into_iter().find(|key| keys.is_set(key)) {
        job.warn(format!("the frozen adapter of `{key}` is not counted"));
    }
    let loaded = ["adapters", "ref_adapters", "mcore_adapter", "adapter_load"];
    let loads_one = loaded.iter().chain(&references).any(|key| is_given(keys, key));
    match super::super::lora_rank(job)? {
        None if loads_one => {
            job.assume("the adapter that is loaded has the rank and targets given here");
            keys.count("lora_rank").map(Some)
        }
        rank => Ok(rank),
    }
}

impl Run<'_> {
    /// Gives a model its micro-batches.
    pub(super) fn describe_passes(&self, job: &mut JobBuilder<'_>, id: ModelId) {
        let tokens = job.token_range(self.tokens);
        let table = job.table_mut(id);
        table.tokens = Some(tokens);
        table.micro_batches = Some(job_count(self.batches.per_step()));
        table.forward_micro_batches = Some(job_count(self.batches.per_generation()));
    }

    pub(super) fn describe_adapter(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let keys = job.keys;
        if self.actor.lora_rank.is_none() {
            return Ok(());
        }
        job.table_mut(self.actor.id).lora_rank = self.actor.lora_rank;
        let mut names = Vec::new();
        for (item, _) in keys.settings.under("target_modules") {
            let name = keys.optional(item)?.unwrap_or_default();
            match LINEAR_LAYERS.iter().find(|(own, _)| *own == name) {
                Some((_, layers)) => {
                    names.extend(layers.iter().map(|it| ((*it).to_owned(), keys.setting(item))));
                }
                None => names.push((name, keys.setting(item))),
            }
        }
        job.set_named_lora_targets(self.actor.id, &self.actor.model, names);
        Ok(())
    }

    /// The bytes of one for each logit that a rank of the last stage has of `tokens`.
    fn logits(&self, model: &FoundModel, tokens: u64) -> Bytes {
        let columns = model.architecture.dimensions.vocabulary.div_ceil(self.layout.tp.into());
        Bytes(columns) * tokens
    }

    /// The tokens that one rank has of a micro-batch.
    fn rank_tokens(&self, job: &JobBuilder<'_>) -> Range<u64> {
        let Range { low, high } = job.token_range(self.tokens);
        let ranks = u64::from(self.layout.cp);
        Range { low: low / ranks, high: high.div_ceil(ranks) }
    }

    /// From 3.12 to 4.5, GRPO takes a log-softmax of its own in place of Megatron's cross-entropy.
    /// Versions on both sides of that share a release, so only the high end has it.
    pub(super) fn describe_log_probs(
        &self,
        job: &mut JobBuilder<'_>,
        id: ModelId,
        model: &FoundModel,
    ) -> Result<(), Refusal> {
        let has_entropy = takes_entropy(job.keys)?;
        let (backward, forward) =
            losses::megatron_log_softmax_bytes(self.layout.tp > 1, has_entropy);
        let logits = self.logits(model, self.rank_tokens(job).high);
        let beyond = |bytes: u64| logits * bytes.saturating_sub(COUNTED_BYTES);
        let table = last_stage(job, id);
        add_extra(&mut table.extra_loss_forward, Bytes::ZERO, beyond(forward));
        if id == self.actor.id {
            add_extra(&mut table.extra_loss_backward, Bytes::ZERO, beyond(backward));
        }
        Ok(())
    }

    /// GKD's loss, and the logits of `teacher`. Those of many micro-batches are made before the
    /// first is trained on, and each stays until it has been.
    fn describe_divergence(
        &self,
        job: &mut JobBuilder<'_>,
        teacher: Option<(ModelId, &FoundModel)>,
    ) -> Result<(), Refusal> {
        let keys = job.keys;
        let tokens = self.rank_tokens(job);
        let scored = losses::scored_tokens(keys, self.source, self.batches.micro, tokens.high)?;
        let has_top_k = keys.is_set("gkd_logits_topk");
        let each = if has_top_k {
            losses::MEGATRON_TOP_K_BYTES
        } else {
            losses::MEGATRON_DIVERGENCE_BYTES.of(keys)?
        };
        let (student, all) = (&self.actor.model, self.logits(&self.actor.model, tokens.high));
        // The fp32 logits of every token and their gradient lie beside those that are scored.
        let mut loss = (self.logits(student, scored) * each
            + (all - self.logits(student, scored)) * 8)
            - all * COUNTED_BYTES;
        if keys.number("sft_alpha")? > 0.0 {
            // The supervised loss takes a transposed copy in fp32, and makes its gradient.
            loss += all * 8;
        }
        add_extra(&mut last_stage(job, self.actor.id).extra_loss_backward, Bytes::ZERO, loss);

        let Some((id, model)) = teacher.filter(|_| !has_top_k) else { return Ok(()) };
        // A student that teaches itself does so a step at a time, as every teacher does under Ray.
        let count = if id == self.actor.id || self.has_driver {
            self.batches.per_step()
        } else {
            self.batches.per_generation()
        };
        let kept = |tokens, count: u64| self.logits(model, tokens) * self.dtype.bytes(count).0;
        let backward = &mut last_stage(job, self.actor.id).extra_loss_backward;
        add_extra(backward, kept(tokens.low, count), kept(tokens.high, count));
        let earlier = count.saturating_sub(1);
        let forward = &mut last_stage(job, id).extra_loss_forward;
        add_extra(forward, kept(tokens.low, earlier), kept(tokens.high, earlier));
        job.assume(format!("the last stage keeps the teacher's logits of {count} micro-batches"));
        Ok(())
    }

    /// Adds the reference and the teacher, and offers one layout for them and the actor.
    pub(super) fn add_frozen_models(
        &self,
        job: &mut JobBuilder<'_>,
    ) -> Result<(FrozenModels, Teacher), Refusal> {
        let mut frozen = FrozenModels::default();
        let mut spellings = vec![(self.actor.id, self.spelling.clone())];
        if self.method == Method::Grpo {
            self.add_reference(job, &mut frozen, &mut spellings)?;
        }
        let teacher = self.add_teacher(job, &mut spellings)?;
        let models: Vec<_> = spellings.iter().map(|(id, spelling)| (*id, spelling)).collect();
        megatron::offer(job, &models);
        Ok((frozen, teacher))
    }

    fn add_frozen(
        &self,
        job: &mut JobBuilder<'_>,
        name: &str,
        model: &FoundModel,
        spellings: &mut Vec<(ModelId, Spelling)>,
    ) -> Result<ModelId, Refusal> {
        let spelling = spelling(job.keys, self.release, model, self.dtype, self.ranks)?;
        let (id, _) = add_model(job, name, model, self.dtype, &spelling)?;
        spellings.push((id, spelling));
        self.describe_passes(job, id);
        if self.method == Method::Grpo {
            self.describe_log_probs(job, id, model)?;
        }
        Ok(id)
    }

    /// Without an adapter there is a reference, even if `beta` is 0 and it never runs.
    fn add_reference(
        &self,
        job: &mut JobBuilder<'_>,
        frozen: &mut FrozenModels,
        spellings: &mut Vec<(ModelId, Spelling)>,
    ) -> Result<(), Refusal> {
        let is_used = job.keys.number("beta")? != 0.0;
        let mut forward = forward_without_adapter(self.actor.id);
        if self.actor.lora_rank.is_none() {
            // It is built from the actor's config, whatever `ref_model` then fills it with.
            let id = self.add_frozen(job, "ref", &self.actor.model, spellings)?;
            frozen.load.append(load(self.cite(LOAD_REFERENCE), id));
            frozen.reference = Some(id);
            forward = Transition::forward(id);
            if !is_used {
                job.assume("under Megatron, ms-swift builds a reference even though `beta` is 0");
            }
        }
        if is_used {
            frozen.passes.add_because(self.cite(LOG_PROBS), forward, MICRO_BATCH);
        }
        Ok(())
    }

    fn add_teacher(
        &self,
        job: &mut JobBuilder<'_>,
        spellings: &mut Vec<(ModelId, Spelling)>,
    ) -> Result<Teacher, Refusal> {
        let keys = job.keys;
        let mut frozen = Teacher::default();
        let is_served = is_given(keys, "teacher_model_server") || ray::has_teacher_engines(keys)?;
        let is_gkd = self.method == Method::Gkd;
        let source = self.cite(if is_gkd { GKD_TEACHER } else { LOG_PROBS });
        let actor = self.actor.id;
        let teacher = if self.has_teacher_model {
            let model = job.find_model("teacher", TEACHER_PATH)?;
            let id = self.add_frozen(job, "teacher", &model, spellings)?;
            frozen.load.append(load(self.cite(LOAD_TEACHER), id));
            job.offer_flag(OFFLOAD_TEACHER);
            let is_offloaded = keys.flag(OFFLOAD_TEACHER)?;
            frozen.resident = (!is_offloaded).then_some(id);
            if is_offloaded {
                frozen.load.add(self.cite(LOAD_TEACHER), Transition::offload(id));
                frozen.passes.add_because(source, Transition::onload(id), OFFLOAD_TEACHER);
            }
            frozen.passes.add_because(source, Transition::forward(id), MICRO_BATCH);
            if is_offloaded {
                frozen.passes.add(source, Transition::offload(id));
                frozen.passes.add(source, Transition::Trim);
            }
            Some((id, model))
        } else if teaches_itself(keys, self.release, &self.actor)? {
            frozen.passes.add_because(source, forward_without_adapter(actor), MICRO_BATCH);
            Some((actor, self.actor.model.clone()))
        } else if is_gkd && !is_served {
            frozen.passes.add_because(source, Transition::forward(actor), MICRO_BATCH);
            Some((actor, self.actor.model.clone()))
        } else {
            None
        };
        if is_gkd {
            self.describe_divergence(job, teacher.as_ref().map(|(id, model)| (*id, model)))?;
        }
        Ok(frozen)
    }
}

/// The table that has the keys for what a model's loss holds.
fn last_stage<'a>(job: &'a mut JobBuilder<'_>, id: ModelId) -> &'a mut MegatronTable {
    job.table_mut(id).megatron.get_or_insert_default()
}
