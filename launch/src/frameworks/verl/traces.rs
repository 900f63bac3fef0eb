//! How verl's logs, checkouts and keys give its version away, and what its printed configuration
//! has that a launch would not.

use std::ops::Range;

use super::releases::{
    V0_1, V0_2, V0_3, V0_4, V0_5, V0_6, V0_6_1, V0_7, V0_7_1, V0_8, V0_9, V0_9_1,
};
use crate::Version;
use crate::read::Settings;
use crate::versions::{OLDEST, Sign, Traces};

const fn since(version: Version) -> Range<Version> {
    version..Version::NEWEST
}

#[rustfmt::skip]
pub(super) const TRACES: Traces = Traces {
    checkout: Some(("verl/version", "verl/version/version")),
    configuration_file: Some("verl/trainer/config/{_generated_,}ppo_trainer.yaml"),
    // From the configuration in each release's wheel. None is a key that recipes commonly add.
    dated_keys: &[
        ("actor_rollout_ref.actor.fsdp_config.grad_offload", V0_1..V0_3),
        ("critic.model.fsdp_config.grad_offload", V0_1..V0_3),
        ("actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu", since(V0_2)),
        ("actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu", since(V0_2)),
        ("trainer.val_generations_to_log_to_wandb", V0_2..V0_4),
        ("trainer.remove_previous_ckpt_in_save", V0_2..V0_4),
        ("actor_rollout_ref.rollout.val_kwargs", since(V0_3)),
        ("actor_rollout_ref.actor.use_torch_compile", since(V0_3)),
        ("actor_rollout_ref.actor.checkpoint.contents", V0_3..V0_5),
        ("actor_rollout_ref.rollout.use_fire_sampling", V0_3..V0_5),
        ("algorithm.use_kl_in_reward", since(V0_4)),
        ("trainer.device", since(V0_4)),
        ("algorithm.use_pf_ppo", since(V0_4)),
        ("ray_init", V0_4..V0_6),
        ("actor_rollout_ref.rollout.trace", since(V0_5)),
        ("actor_rollout_ref.rollout.agent", since(V0_5)),
        ("trainer.esi_redundant_time", since(V0_5)),
        ("actor_rollout_ref.rollout.update_weights_bucket_megabytes", V0_5..V0_7_1),
        ("trainer.use_legacy_worker_impl", V0_5..V0_8),
        ("ray_kwargs", since(V0_6)),
        ("global_profiler", since(V0_6)),
        ("actor_rollout_ref.nccl_timeout", since(V0_6)),
        ("actor_rollout_ref.rollout.over_sample_rate", since(V0_6)),
        ("actor_rollout_ref.rollout.pipeline_model_parallel_size", since(V0_6)),
        ("algorithm.rollout_is", V0_6..V0_6_1),
        ("algorithm.rollout_correction", since(V0_6_1)),
        ("actor_rollout_ref.rollout.prometheus", since(V0_6_1)),
        ("data.val_max_samples", since(V0_6_1)),
        ("actor_rollout_ref.actor.calculate_entropy", since(V0_7)),
        ("actor_rollout_ref.actor.tau_pos", since(V0_7)),
        ("actor_rollout_ref.model.tiled_mlp", since(V0_7)),
        ("reward.reward_model", since(V0_7_1)),
        ("reward.reward_manager", since(V0_7_1)),
        ("reward.custom_reward_function", since(V0_7_1)),
        ("actor_rollout_ref.rollout.checkpoint_engine", since(V0_7_1)),
        ("actor_rollout_ref.rollout.nnodes", since(V0_7_1)),
        ("critic.fsdp", since(V0_8)),
        ("distillation.teacher_models", since(V0_8)),
        ("actor_rollout_ref.rollout.disaggregation", since(V0_8)),
        ("trainer.use_v1", since(V0_9)),
        ("trainer.v1", since(V0_9)),
        ("actor_rollout_ref.actor.pad_to_length", since(V0_9)),
        ("actor_rollout_ref.actor.fsdp_config.use_no_sync_for_gradient_accumulation", since(V0_9_1)),
        ("trainer.checkpoint_callback_class", since(V0_9_1)),
    ],
    signs: &[
        (Sign::ThreeDecimals, OLDEST..V0_5),
        (Sign::PlainPeak, OLDEST..V0_8),
        (Sign::PeakByRole, since(V0_8)),
        (Sign::File("sharding_manager/fsdp_vllm.py"), OLDEST..V0_7),
        (Sign::File("fsdp_workers.py"), OLDEST..V0_8),
        (Sign::File("sharding_manager/megatron_"), OLDEST..V0_7),
        (Sign::File("megatron_workers.py"), OLDEST..V0_8),
        (Sign::File("engine_workers.py"), since(V0_7)),
        (Sign::File("transformer_impl.py"), since(V0_6)),
        (Sign::File("trainer/ppo/v1/"), since(V0_9)),
    ],
    tidy_configuration,
    idle_keys: &[],
    needed_keys: &[
        "actor_rollout_ref.model.path",
        "actor_rollout_ref.rollout.{gpu_memory_utilization,n,tensor_model_parallel_size}",
        "algorithm.adv_estimator",
        "data.{max_prompt_length,max_response_length,train_batch_size}",
        "trainer.{n_gpus_per_node,nnodes}",
    ],
    prompt_limit_key: "data.max_prompt_length",
};

/// Drops the tables of the models and features that are off. Their defaults are not the user's
/// choices, and some are values that the key table refuses.
fn tidy_configuration(settings: &mut Settings) {
    let word = |key: &str| settings.get(key)?.value.written().map(str::to_lowercase);
    let is_off = |key: &str| word(key).is_some_and(|word| word == "false");
    let mut unused: Vec<String> = Vec::new();
    for (key, _) in settings.iter() {
        let table = key.strip_suffix(".enable").or(key.strip_suffix(".enabled"));
        unused.extend(table.filter(|table| *table != "critic" && is_off(key)).map(String::from));
    }
    // From 0.7.1 this table is kept only for old launches, and is empty unless one fills it.
    if word("reward_model.enable").is_none() {
        unused.push("reward_model".into());
    }
    let by_estimator = word("algorithm.adv_estimator").is_some_and(|name| name != "gae");
    let has_no_critic = word("critic.enable").map_or(by_estimator, |word| word == "false");
    let enable = settings.get("critic.enable").cloned();
    for table in unused {
        settings.remove(&table);
    }
    if has_no_critic {
        settings.remove("critic");
        if let Some(enable) = enable {
            settings.set("critic.enable", enable.value, &enable.origin);
        }
    }
}
