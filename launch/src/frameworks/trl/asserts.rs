//! The settings that TRL's trainers refuse at start-up.

use shardlock_core::Rule;

use super::Run;
use super::frozen::{SYNC_REFERENCE, reward_keys};
use super::generation::Place;
use super::logits::has_entropy_bonus;
use super::releases::{FusedLoss, Grouping};
use super::trainers::{Trainer, own_command};
use super::workload::{SEQUENCE_LIMIT, evaluates};
use crate::Refusal;
use crate::backends::trainer::{require_a_group, require_whole_groups_to_evaluate};
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::translation::Fault;
use crate::recipe::tunables::Override;

const CORRECTION: &str = "vllm_importance_sampling_correction";

impl Run<'_> {
    pub(super) fn add_faults(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let keys = job.keys;
        if keys.is_set("bf16") && keys.flag("bf16")? && keys.flag("fp16")? {
            conflict(job, "at most one of `bf16` and `fp16` can be on", "fp16", false);
        }
        let has_8_bits = keys.is_set("load_in_8bit") && keys.flag("load_in_8bit")?;
        if has_8_bits
            && self.workload.place == Place::Colocated
            && self.release.has_generation_module
        {
            conflict(job, "a colocated vLLM cannot load a model in 8 bits", "load_in_8bit", false);
        }
        match self.trainer {
            Trainer::Grpo => {
                self.check_groups(job)?;
                self.check_sampling(job)?;
                self.check_fused_loss(job)
            }
            Trainer::Rloo => self.check_groups(job),
            Trainer::Distillation if self.release.chunks_distillation => Ok(()),
            Trainer::Gold | Trainer::Distillation => self.check_room_for_prompts(job),
            _ => Ok(()),
        }
    }

    fn check_groups(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let keys = job.keys;
        if self.release.grouping != Grouping::Prompts {
            require_a_group(job)?;
            if evaluates(keys)? {
                require_whole_groups_to_evaluate(job)?;
            }
        }
        if keys.is_set("generation_batch_size") && keys.is_set("steps_per_generation") {
            let message =
                "`generation_batch_size` and `steps_per_generation` cannot both be set; remove one";
            conflict_at(job, message.into(), "steps_per_generation");
        }
        let has_reference = self.has_kl(keys)? && self.actor.lora_rank.is_none();
        if self.release.asserts_reference_to_sync && keys.flag(SYNC_REFERENCE)? && !has_reference {
            let message = "with an adapter, or with `beta` 0, there is no reference to sync";
            conflict(job, message, SYNC_REFERENCE, false);
        }
        if self.tiles_logits(keys)? && self.adapts_head(keys) {
            let message = "the tiled head does not apply an adapter on `lm_head`; take that out";
            conflict_at(job, message.into(), "lora_target_modules");
        }
        if keys.is_set("log_completions_hub_repo") && !keys.flag("log_completions")? {
            let message = "`log_completions_hub_repo` needs `log_completions`";
            conflict(job, message, "log_completions", true);
        }
        // Another program may have reward functions of its own.
        let weights = count(keys, "reward_weights");
        let rewards = count(keys, "reward_funcs") + reward_keys(keys).len();
        if weights > 0 && weights != rewards && own_command(&job.invocation.program).is_some() {
            let message = format!("there are {weights} reward weights for {rewards} rewards");
            conflict_at(job, message, "reward_weights");
        }
        Ok(())
    }

    fn adapts_head(&self, keys: &Keys<'_>) -> bool {
        let key = "lora_target_modules";
        let listed = keys.settings.under(key).map(|(_, setting)| setting);
        let mut targets = listed.chain(keys.settings.get(key));
        self.actor.lora_rank.is_some() && targets.any(|it| it.value.written() == Some("lm_head"))
    }

    fn check_sampling(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let keys = job.keys;
        if !self.release.asserts_sampling || !keys.flag("use_vllm")? || !keys.flag(CORRECTION)? {
            return Ok(());
        }
        // None of these bears on memory, so one that is not known asserts nothing.
        let is = |key, test: fn(f64) -> bool| keys.is_set(key) && keys.number(key).is_ok_and(test);
        let filters = is("top_p", |it| it < 1.0)
            || is("min_p", |it| it > 0.0)
            || keys.is_set("vllm_structured_outputs_regex");
        if filters && (!keys.is_set("top_k") || is("top_k", |it| it == 0.0)) {
            let message = "to correct vLLM's log-probs under `top_p`, `min_p` or a regex, `top_k` must be set";
            conflict(job, message, CORRECTION, false);
        } else if is("repetition_penalty", |it| it != 1.0) {
            let message = "vLLM's log-probs cannot be corrected under a `repetition_penalty`";
            conflict(job, message, CORRECTION, false);
        }
        Ok(())
    }

    fn check_fused_loss(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let keys = job.keys;
        let FusedLoss::Liger(key) = self.release.fused_loss else { return Ok(()) };
        let masks = keys.number("top_entropy_quantile").is_ok_and(|it| it < 1.0)
            || keys.is_set("off_policy_mask_threshold");
        if self.has_liger_loss(keys)? && (masks || has_entropy_bonus(keys)?) {
            conflict(job, "Liger's loss has no entropy and masks no tokens", key, false);
        }
        Ok(())
    }

    fn check_room_for_prompts(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let completion = job.keys.count(self.trainer.completion_key())?;
        if let Some(whole) = job.keys.positive(SEQUENCE_LIMIT)?.filter(|it| *it <= completion) {
            let message =
                format!("a completion of {completion} tokens leaves no prompt in {whole}");
            conflict(job, &message, SEQUENCE_LIMIT, u64::from(completion) + u64::from(whole));
        }
        Ok(())
    }
}

fn conflict(job: &mut JobBuilder<'_>, message: &str, key: &str, value: impl ToString) {
    job.add_conflict(message.into(), Override::new(key, value));
}

/// Records a conflict that no appended setting cures.
pub(super) fn conflict_at(job: &mut JobBuilder<'_>, message: String, key: &str) {
    job.keys.mark_used(key);
    let (rule, setting) = (Rule::ModeConflict, job.keys.setting(key));
    job.out.faults.push(Fault { rule, message, setting, certain: true, fix: None });
}

/// The items of the list at `key`.
fn count(keys: &Keys<'_>, key: &str) -> usize {
    keys.settings.under(key).count() + usize::from(keys.is_set(key))
}
