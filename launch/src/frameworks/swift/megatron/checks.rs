//! What `megatron rlhf` asserts at start-up, beside what Megatron itself does.

use super::super::checks::{Assertion, TEACHER_SERVER, of_distillation, of_gkd, of_grpo};
use super::super::frozen::TEACHER_PATH;
use super::super::releases::Checks::{Of3_1, Of4_0, Of4_4};
use super::super::{Method, is_given};
use super::Run;
use crate::Refusal;
use crate::recipe::builder::JobBuilder;

impl Run<'_> {
    pub(super) fn check_start_up(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        self.refuse_interleaving(job)?;
        let mut assertions = self.of_trainer(job)?;
        if self.method == Method::Grpo {
            assertions.extend(self.of_grpo(job)?);
            assertions.extend(of_grpo(job)?);
            assertions.extend(of_distillation(job)?);
        } else {
            assertions.extend(of_gkd(job)?);
        }
        if self.has_driver {
            assertions.extend(self.of_ray(job)?);
        }
        self.release.assert_all(job, &assertions);
        Ok(())
    }

    /// The passes without gradients run only the first chunk of a stage. ms-swift asserts against
    /// that for a reference and for a teacher, and otherwise trains on wrong log-probs.
    fn refuse_interleaving(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let keys = job.keys;
        if self.layout.virtual_stages <= 1 {
            return Ok(());
        }
        let chunks =
            ["virtual_pipeline_model_parallel_size", "num_virtual_stages_per_pipeline_rank"];
        let others = ["num_layers_per_virtual_pipeline_stage", "pipeline_model_parallel_layout"];
        let key = others.into_iter().chain(chunks).find(|key| keys.is_set(key)).unwrap_or_default();
        let has_reference = self.method == Method::Grpo && keys.number("beta")? != 0.0;
        if !has_reference && !self.has_teacher_model {
            return Err(
                keys.unmodelled(key, "an interleaved pipeline under ms-swift's GRPO or GKD")
            );
        }
        let reason = "neither a reference nor a teacher runs on an interleaved pipeline";
        let cure = chunks.contains(&key).then_some("1");
        self.release.assert_all(job, &[Assertion(true, Of3_1, reason, key, cure)]);
        Ok(())
    }

    #[rustfmt::skip]
    fn of_trainer(&self, job: &JobBuilder<'_>) -> Result<Vec<Assertion>, Refusal> {
        let keys = job.keys;
        let is_selective = keys.word("recompute_granularity")? == "selective";
        let alone = |key| Assertion(self.layout.pp == 1 && keys.is_set(key), Of3_1,
            "a stage's own number of layers needs a pipeline; leave it out", key, None);
        let is_other_bridge = keys.word("bridge_backend")? == "megatron-bridge";
        let kept = keys.positive("save_total_limit")?;
        let has_address = is_given(keys, "vllm_server_host") || is_given(keys, "vllm_server_base_url");
        Ok(vec![
            alone("decoder_first_pipeline_num_layers"),
            alone("decoder_last_pipeline_num_layers"),
            Assertion(is_selective && keys.is_set("recompute_method"), Of3_1,
                "selective recomputation takes no method; leave it out", "recompute_method", None),
            Assertion(keys.flag("group_by_length")? && keys.flag("padding_free")?, Of4_4,
                "sequences are grouped by length only if they are padded", "group_by_length", Some("false")),
            Assertion(is_other_bridge && (self.actor.lora_rank.is_some() || self.actor.model.has_tower()), Of4_0,
                "Megatron-Bridge takes neither an adapter nor a vision tower", "bridge_backend", Some("mcore-bridge")),
            Assertion(kept == Some(1), Of4_0,
                "at least two checkpoints are kept", "save_total_limit", Some("2")),
            Assertion(kept.is_some() && keys.flag("async_save")?, Of4_0,
                "`save_total_limit` needs each checkpoint to be finished", "async_save", Some("false")),
            Assertion(self.source == super::Source::Server && !has_address, Of3_1,
                "a server needs an address", "vllm_server_host", Some("127.0.0.1")),
            Assertion(keys.is_set(TEACHER_PATH) && is_given(keys, TEACHER_SERVER), Of4_0,
                "the teacher is either a model or a server; leave one out", TEACHER_SERVER, None),
        ])
    }

    #[rustfmt::skip]
    fn of_grpo(&self, job: &JobBuilder<'_>) -> Result<Vec<Assertion>, Refusal> {
        let keys = job.keys;
        let has_whole_groups = self.batches.micro.is_multiple_of(keys.count("num_generations")?.into());
        Ok(vec![
            Assertion(!self.has_driver && !keys.flag("use_vllm")?, Of3_1,
                "GRPO under Megatron generates only with vLLM", "use_vllm", Some("true")),
            Assertion(keys.flag("async_generate")?, Of3_1,
                "GRPO under Megatron cannot generate ahead", "async_generate", Some("false")),
            Assertion(keys.flag("sync_ref_model")?, Of3_1,
                "GRPO under Megatron cannot refresh its reference", "sync_ref_model", Some("false")),
            Assertion(keys.count("num_iterations")? > 1, Of3_1,
                "GRPO under Megatron trains on each sequence once", "num_iterations", Some("1")),
            Assertion(keys.word("loss_type")? == "real" && !has_whole_groups, Of4_4,
                "REAL's loss needs whole groups in each micro-batch", super::MICRO_BATCH, None),
        ])
    }
}
