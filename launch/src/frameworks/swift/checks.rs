//! What ms-swift asserts at start-up, from `RLHFArguments.__post_init__` and its trainers' configs.

use shardlock_core::Rule;

use super::generation::Source;
use super::layout::{SEQUENCE_PARALLEL, ulysses_and_ring};
use super::releases::Checks::{self, Of3_1, Of3_6, Of4_0, Of4_4};
use super::releases::Swift;
use super::{LIGER, Method, Run, is_given, megatron};
use crate::Refusal;
use crate::backends::trainer::{require_a_group, require_whole_groups_to_evaluate};
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::translation::Fault;
use crate::recipe::tunables::Override;

pub(super) const TEACHER_SERVER: &str = "teacher_model_server";
const SEQUENCE_MASK: &str = "off_policy_sequence_mask_delta";

/// One assertion: whether it is broken, since when it is made, why, and the setting at fault with
/// the value that cures it. With no value, the setting has to be given or left out by hand.
pub(super) struct Assertion(
    pub bool,
    pub Checks,
    pub &'static str,
    pub &'static str,
    pub Option<&'static str>,
);

impl Swift {
    /// Adds a fault for each of `assertions` that is broken.
    pub(super) fn assert_all(&self, job: &mut JobBuilder<'_>, assertions: &[Assertion]) {
        for assertion in assertions.iter().filter(|Assertion(is_broken, ..)| *is_broken) {
            self.add_fault(job, assertion);
        }
    }

    /// The release before the one that is sure to assert it does so in its later versions.
    fn add_fault(&self, job: &mut JobBuilder<'_>, assertion: &Assertion) {
        let &Assertion(_, since, reason, key, value) = assertion;
        let certain = self.checks >= since;
        // `train_type` is gone by the time of the checks of 4.4.
        let is_early = since == Of4_4 && job.keys.is_set("train_type");
        if !certain && (is_early || self.checks as u8 + 1 < since as u8) {
            return;
        }
        let message = if certain {
            reason.to_owned()
        } else {
            format!("{reason}, in the later versions of this release")
        };
        job.keys.mark_used(key);
        let (setting, fix) = (job.keys.setting(key), value.map(|value| Override::new(key, value)));
        job.out.faults.push(Fault { rule: Rule::ModeConflict, message, setting, certain, fix });
    }
}

impl Run<'_> {
    pub(super) fn check_start_up(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let mut assertions = self.of_trainer(job)?;
        if self.method != Method::Ppo {
            assertions.extend(self.of_engine(job)?);
        }
        match self.method {
            Method::Grpo => {
                check_groups(job)?;
                assertions.extend(of_grpo(job)?);
                assertions.extend(of_distillation(job)?);
                assertions.extend(of_self_distillation(job)?);
                assertions.extend(of_liger_loss(job)?);
            }
            Method::Gkd => assertions.extend(of_gkd(job)?),
            Method::Ppo => {}
        }
        self.release.assert_all(job, &assertions);
        let (size, gpus) = (job.keys.count(SEQUENCE_PARALLEL)?, job.gpus());
        if !gpus.is_multiple_of(size) {
            let message = format!("{gpus} GPUs do not divide into groups of {size}");
            job.add_fault(Rule::Indivisible, message, Override::new(SEQUENCE_PARALLEL, 1));
        }
        Ok(())
    }

    #[rustfmt::skip]
    fn of_trainer(&self, job: &JobBuilder<'_>) -> Result<Vec<Assertion>, Refusal> {
        let keys = job.keys;
        let (packs, is_unpadded) = (keys.flag("packing")?, keys.flag("padding_free")?);
        let has_flash = keys.word("attn_impl")?.contains("flash_att");
        let is_split = keys.count(SEQUENCE_PARALLEL)? > 1;
        let (_, ring) = ulysses_and_ring(keys, &self.actor.model)?;
        let is_ppo = self.method == Method::Ppo;
        let has_own_reference = self.actor.lora_rank.is_some() || self.method == Method::Gkd;
        let drops_reference = self.method == Method::Grpo && keys.number("beta")? == 0.0;
        let is_preset_fsdp = keys.is_set("fsdp");
        Ok(vec![
            Assertion((packs || is_unpadded) && !has_flash, Of4_0,
                "sequences without padding need flash attention", "attn_impl", Some("flash_attn")),
            Assertion(is_ppo && is_unpadded, Of3_6,
                "PPO needs padded sequences", "padding_free", Some("false")),
            Assertion(is_ppo && packs, Of4_0,
                "PPO needs padded sequences", "packing", Some("false")),
            Assertion(is_split && self.method != Method::Grpo, Of4_0,
                "neither GKD nor PPO has sequence parallelism", SEQUENCE_PARALLEL, Some("1")),
            Assertion(ring > 1 && !packs && !is_unpadded, Of3_1,
                "a size that does not divide the KV heads needs ring attention, and so `padding_free`", SEQUENCE_PARALLEL, Some("1")),
            Assertion(keys.is_set("ref_model") && has_own_reference && !drops_reference, Of3_1,
                "neither an adapter nor GKD takes a `ref_model`; leave it out", "ref_model", None),
            Assertion(is_preset_fsdp && keys.is_set("deepspeed"), Of4_0,
                "FSDP2 and DeepSpeed cannot both be used; leave one out", "fsdp", None),
            Assertion(is_preset_fsdp && keys.flag("save_only_model")?, Of4_0,
                "the fsdp2 preset saves shards, which cannot be of the model alone", "save_only_model", Some("false")),
        ])
    }

    #[rustfmt::skip]
    fn of_engine(&self, job: &JobBuilder<'_>) -> Result<Vec<Assertion>, Refusal> {
        let keys = job.keys;
        let uses_engine = keys.flag("use_vllm")?;
        let is_async = keys.flag("async_generate")?;
        let is_apart = matches!(self.source, Source::Server | Source::Workers(_));
        let has_address = is_given(keys, "vllm_server_host") || is_given(keys, "vllm_server_base_url");
        let has_teachers = keys.is_set("teacher_model") && is_given(keys, TEACHER_SERVER);
        Ok(vec![
            Assertion(!uses_engine && keys.is_set("vllm_mode") && !self.release.is_version_3, Of4_0,
                "`vllm_mode` needs `use_vllm`; turn that on, or leave this out", "vllm_mode", None),
            Assertion(uses_engine && keys.word("vllm_mode")? == "server" && !has_address && !self.release.is_version_3, Of4_0,
                "a server needs an address", "vllm_server_host", Some("127.0.0.1")),
            Assertion(is_async && uses_engine && !is_apart, Of3_1,
                "generating ahead needs an engine on GPUs of its own", "async_generate", Some("false")),
            Assertion(is_async && keys.is_set("multi_turn_scheduler"), Of3_6,
                "several turns cannot be generated ahead", "async_generate", Some("false")),
            Assertion(has_teachers, Of4_4,
                "the teacher is either a model or a server; leave one out", TEACHER_SERVER, None),
        ])
    }
}

#[rustfmt::skip]
pub(super) fn of_grpo(job: &JobBuilder<'_>) -> Result<Vec<Assertion>, Refusal> {
    let keys = job.keys;
    let truncates = ["", "left", "delete"].contains(&keys.word("truncation_strategy")?.as_str());
    let mut rewards = keys.settings.under("reward_funcs").map(|(_, it)| it).chain(keys.settings.get("reward_funcs"));
    let is_cached = is_given(keys, "cached_dataset") || is_given(keys, "cached_val_dataset");
    let punishes_length = rewards.any(|reward| reward.value.written() == Some("soft_overlong"));
    Ok(vec![
        Assertion(!truncates, Of3_1,
            "GRPO cuts a long prompt on the left, or drops it", "truncation_strategy", Some("left")),
        Assertion(punishes_length && !keys.is_set("soft_cache_length"), Of3_1,
            "the reward `soft_overlong` needs this length", "soft_cache_length", None),
        Assertion(is_cached && !keys.is_set(megatron::MARK), Of4_0,
            "GRPO takes no cached data set", "cached_dataset", None),
        Assertion(keys.is_set("vllm_reasoning_parser"), Of4_0,
            "GRPO takes no reasoning parser; leave it out", "vllm_reasoning_parser", None),
    ])
}

/// Whether the loss needs one advantage for a whole sequence. `loss_type` may be a list.
fn weighs_sequences(keys: &Keys<'_>) -> bool {
    let is_such = |key| matches!(keys.setting(key).value.as_str(), "real" | "fipo");
    is_such("loss_type") || is_such("loss_type.0")
}

/// A teacher gives GRPO an advantage for each token.
#[rustfmt::skip]
pub(super) fn of_distillation(job: &JobBuilder<'_>) -> Result<Vec<Assertion>, Refusal> {
    let keys = job.keys;
    if !keys.is_set("teacher_model") && !is_given(keys, TEACHER_SERVER) {
        return Ok(Vec::new());
    }
    let has_rewards = is_given(keys, "reward_funcs");
    Ok(vec![
        Assertion(weighs_sequences(keys), Of4_4,
            "this loss takes no teacher", "loss_type", Some("grpo")),
        Assertion(keys.is_set(SEQUENCE_MASK), Of4_4,
            "no sequence is masked beside a teacher; leave it out", SEQUENCE_MASK, None),
        Assertion(!has_rewards && keys.flag("dynamic_sample")?, Of4_4,
            "sampling again needs `reward_funcs`", "dynamic_sample", Some("false")),
        Assertion(!has_rewards && keys.word("scale_rewards")? == "gdpo", Of4_4,
            "GDPO needs `reward_funcs`", "scale_rewards", Some("group")),
    ])
}

/// RLSD and SDAR.
#[rustfmt::skip]
fn of_self_distillation(job: &JobBuilder<'_>) -> Result<Vec<Assertion>, Refusal> {
    let keys = job.keys;
    let is_rlsd = keys.word("advantage_reweight")? == "rlsd";
    let is_sdar = keys.number("sdar_loss_coef")? > 0.0;
    Ok(vec![
        Assertion(is_rlsd && is_sdar, Of4_4,
            "RLSD and SDAR cannot both be used", "sdar_loss_coef", Some("0")),
        Assertion((is_rlsd || is_sdar) && is_given(keys, TEACHER_SERVER), Of4_4,
            "neither RLSD nor SDAR takes a teacher's server; leave it out", TEACHER_SERVER, None),
        Assertion(is_rlsd && weighs_sequences(keys), Of4_4,
            "this loss cannot be reweighted by RLSD", "loss_type", Some("grpo")),
        Assertion(is_rlsd && keys.is_set(SEQUENCE_MASK), Of4_4,
            "RLSD masks no sequence; leave it out", SEQUENCE_MASK, None),
    ])
}

/// What Liger's GRPO loss cannot do.
#[rustfmt::skip]
fn of_liger_loss(job: &JobBuilder<'_>) -> Result<Vec<Assertion>, Refusal> {
    let keys = job.keys;
    if !keys.flag(LIGER)? {
        return Ok(Vec::new());
    }
    let lacks = |is_used, since, reason| Assertion(is_used, since, reason, LIGER, Some("false"));
    let has_teacher = keys.is_set("teacher_model") || is_given(keys, TEACHER_SERVER);
    let distils_itself = keys.is_set("advantage_reweight") || keys.number("sdar_loss_coef")? > 0.0;
    Ok(vec![
        lacks(keys.is_set("delta"), Of3_6, "Liger's loss has no two-sided clipping (`delta`)"),
        lacks(keys.count(SEQUENCE_PARALLEL)? > 1, Of3_6, "Liger's loss has no sequence parallelism"),
        lacks(keys.any_flag(&["padding_free", "packing"])?, Of3_6, "Liger's loss needs padded sequences"),
        lacks(super::takes_entropy(keys)?, Of4_0, "Liger's loss gives no entropy"),
        lacks(keys.is_set(SEQUENCE_MASK), Of4_0, "Liger's loss masks no off-policy sequences"),
        lacks(keys.word("importance_sampling_level")? == "sequence_token", Of4_0, "Liger's loss weighs by token or by sequence, and not by both"),
        lacks(keys.word("advantage_estimator")? != "grpo", Of4_0, "Liger's loss takes only GRPO's own advantage"),
        lacks(has_teacher || distils_itself, Of4_4, "Liger's GRPO loss takes no teacher"),
    ])
}

#[rustfmt::skip]
pub(super) fn of_gkd(job: &JobBuilder<'_>) -> Result<Vec<Assertion>, Refusal> {
    let keys = job.keys;
    let (fuses, has_top_k) = (keys.flag(LIGER)?, keys.is_set("gkd_logits_topk"));
    let has_server = is_given(keys, TEACHER_SERVER);
    Ok(vec![
        Assertion(keys.flag("async_generate")?, Of4_0,
            "GKD cannot generate ahead", "async_generate", Some("false")),
        Assertion(keys.flag("seq_kd")?, Of4_4,
            "the teacher can no longer generate", "seq_kd", Some("false")),
        Assertion(has_server && !has_top_k, Of4_0,
            "a teacher's server gives only its top logits; say how many", "gkd_logits_topk", None),
        Assertion(fuses && has_top_k, Of4_0,
            "Liger's loss needs all of the teacher's logits", LIGER, Some("false")),
        Assertion(fuses && !has_server && !keys.is_set("teacher_model"), Of4_4,
            "Liger's loss needs a teacher other than the student", LIGER, Some("false")),
    ])
}

fn check_groups(job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
    let keys = job.keys;
    // A teacher gives an advantage without a group.
    if !keys.is_set("teacher_model") && !is_given(keys, TEACHER_SERVER) {
        require_a_group(job)?;
    }
    check_generation_batch(job)?;
    if evaluates(keys)? && keys.count("num_generations")? > 1 {
        require_whole_groups_to_evaluate(job)?;
    }
    Ok(())
}

/// Whether the trainer has data to evaluate on, and times to do so.
pub(super) fn evaluates(keys: &Keys<'_>) -> Result<bool, Refusal> {
    let has_data = is_given(keys, "val_dataset")
        || is_given(keys, "cached_val_dataset")
        || keys.number("split_dataset_ratio").is_ok_and(|ratio| ratio > 0.0);
    let strategy = if keys.is_set("eval_strategy") { "eval_strategy" } else { "save_strategy" };
    Ok(has_data && keys.word(strategy)? != "no")
}

/// Two keys can give the size of a generation, and they must agree.
fn check_generation_batch(job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
    let keys = job.keys;
    let given = keys.positive("generation_batch_size")?.zip(keys.positive("steps_per_generation")?);
    let Some((all, steps)) = given else { return Ok(()) };
    let global = u64::from(keys.count("per_device_train_batch_size")?) * u64::from(job.gpus());
    let made = global.saturating_mul(steps.into());
    if made != u64::from(all) {
        let message = format!("{steps} steps of {global} sequences are not a generation of {all}");
        job.add_conflict(message, Override::new("generation_batch_size", made));
    }
    Ok(())
}
