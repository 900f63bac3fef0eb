//! Where Megatron finds each model's settings among verl's keys.

use shardlock_core::Rule;
use shardlock_model::Dtype;

use super::{ACTOR, CRITIC, MegatronWriter, REFERENCE, Section};
use crate::Refusal;
use crate::backends::megatron::{Class, Spelling};
use crate::recipe::keys::Keys;
use crate::recipe::tunables::Override;

/// The sizes of the process groups, which Megatron makes once for all the models of a process.
const GROUP_SIZES: [&str; 6] = [
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    EXPERT_SLICES,
];
const EXPERT_SLICES: &str = "expert_tensor_parallel_size";

impl MegatronWriter<'_, '_> {
    pub(super) fn spelling(&mut self, section: Section) -> Result<Spelling, Refusal> {
        let keys = self.job.keys;
        let mut spelling = Spelling::default().ranks(self.batch.gpus).with_fp8();
        for size in GROUP_SIZES {
            spelling = spelling.key(size, &self.group_key(section, size)?);
        }
        if self.keeps_experts_whole()? {
            spelling = spelling.or(EXPERT_SLICES, 1);
        }
        // The other ways to build a model turn it on with tensor parallelism, and ignore the key.
        spelling = spelling.or("sequence_parallel", "true");
        if uses_megatron_bridge(keys, section)? {
            spelling = spelling.key("sequence_parallel", &section.key("sequence_parallel"));
        }
        spelling = spelling.overrides(&self.transformer_prefix(section), Class::Transformer);
        if section.is_trained { self.with_training(spelling, section) } else { Ok(spelling) }
    }

    /// The prefix of the keys that are passed on to the `TransformerConfig` of `section`.
    pub(super) fn transformer_prefix(&self, section: Section) -> String {
        let table = "override_transformer_config";
        let has_own = self.job.keys.settings.under(&section.key(table)).next().is_some();
        let follows_actor = !section.is_trained || self.habits.critic_follows_actor;
        let owner = if follows_actor && !has_own { ACTOR } else { section };
        owner.key(&format!("{table}."))
    }

    /// Whether the launch can run only under 0.6.0's default for `EXPERT_SLICES`, and not 0.6.1's.
    fn keeps_experts_whole(&mut self) -> Result<bool, Refusal> {
        let keys = self.job.keys;
        let key = ACTOR.key(EXPERT_SLICES);
        if !self.habits.may_keep_experts_whole || keys.settings.get(&key).is_some() {
            return Ok(false);
        }
        let size = |name| keys.count(&ACTOR.key(&format!("{name}_model_parallel_size")));
        let whole = size("expert")?.saturating_mul(size("pipeline")?);
        let sliced = whole.saturating_mul(size("tensor")?);
        let gpus = self.batch.gpus;
        let needs_it = gpus.is_multiple_of(whole) && !gpus.is_multiple_of(sliced);
        if needs_it && self.written.is_empty() {
            let message = format!(
                "{gpus} GPUs hold this layout only if experts are not sliced, which is the default \
                 in verl 0.6.0 alone"
            );
            self.job.add_possible_fault(Rule::Indivisible, message, Override::new(&key, 1));
        }
        Ok(needs_it)
    }

    /// The key that decides one of the `GROUP_SIZES` for `section`.
    ///
    /// The legacy workers make the groups from the actor's keys, and the engine workers from those
    /// of the first model that they build.
    fn group_key(&mut self, section: Section, size: &str) -> Result<String, Refusal> {
        let keys = self.job.keys;
        let first = match (self.batch.legacy, self.roles.has_critic, self.has_reference) {
            (false, true, _) => CRITIC,
            (false, false, true) => REFERENCE,
            _ => ACTOR,
        };
        let (own, deciding) = (section.key(size), first.key(size));
        let value = |key: &str| keys.positive(key);
        if value(&own)? != value(&deciding)? {
            let warning = format!(
                "{} is not heeded: the models share Megatron's process groups, which follow {}",
                keys.setting(&own),
                keys.setting(&deciding)
            );
            if keys.is_set(&own) && !self.job.out.warnings.contains(&warning) {
                self.job.warn(warning);
            }
            return Ok(deciding);
        }
        let follows_actor = self.batch.legacy || !section.is_trained && !keys.is_set(&own);
        Ok(if follows_actor { ACTOR.key(size) } else { own })
    }

    /// Adds the gradient buffer's settings, and the optimizer's.
    fn with_training(
        &mut self,
        mut spelling: Spelling,
        section: Section,
    ) -> Result<Spelling, Refusal> {
        let keys = self.job.keys;
        let optimizer = |name| format!("{}.optim.{name}", section.own);
        let class_key = optimizer("optimizer");
        if keys.is_set(&class_key) && keys.word(&class_key)? != "adam" {
            return Err(keys.unmodelled(&class_key, "an optimizer other than Adam under Megatron"));
        }
        let mut has_narrow_gradients =
            self.habits.bridge_reduces_in_bf16 && uses_megatron_bridge(keys, section)?;
        let aware = "use_precision_aware_optimizer";
        if keys.flag(&optimizer(aware))? {
            has_narrow_gradients |= keys.dtype(&optimizer("main_grads_dtype"))? != Some(Dtype::F32);
            for field in [aware, "exp_avg_dtype", "exp_avg_sq_dtype"] {
                spelling = spelling.key(field, &optimizer(field));
            }
        }
        let table = optimizer("override_optimizer_config");
        if !self.habits.heeds_optimizer_table && keys.settings.under(&table).next().is_some() {
            self.job.out.is_for_another_release = true;
            self.job.warn(format!(
                "verl 0.5.0 ignores `{table}`, so this is taken to be a later build, which heeds it"
            ));
        }
        Ok(spelling
            .key("use_distributed_optimizer", &section.key("use_distributed_optimizer"))
            .or("grad_reduce_in_fp32", if has_narrow_gradients { "false" } else { "true" })
            .overrides(&section.key("override_ddp_config."), Class::Ddp)
            .overrides(&format!("{table}."), Class::Optimizer))
    }
}

/// Whether NVIDIA's Megatron-Bridge builds the model, and not mbridge or verl itself.
pub(super) fn uses_megatron_bridge(keys: &Keys<'_>, section: Section) -> Result<bool, Refusal> {
    let vanilla = section.key("vanilla_mbridge");
    Ok(keys.has(&vanilla) && keys.flag(&section.key("use_mbridge"))? && !keys.flag(&vanilla)?)
}
