//! What slime asserts of its flags at start-up, in `slime_validate_args`.

use super::batches::{CONTEXT, DYNAMIC, PROMPT, PROMPTS};
use super::placement::OFFLOAD_TRAIN;
use super::releases::Slime;
use super::settings::CUSTOM_FILE;
use crate::Refusal;
use crate::recipe::builder::JobBuilder;
use crate::recipe::models::FoundModel;
use crate::recipe::tunables::Override;

const MODE: &str = "update_weight_mode";
const TRANSPORT: &str = "update_weight_transport";

pub(super) fn check(
    job: &mut JobBuilder<'_>,
    release: &Slime,
    model: &FoundModel,
    pauses: bool,
) -> Result<(), Refusal> {
    check_choices(job)?;
    check_algorithm(job)?;
    check_sizes(job)?;
    check_shape(job, model)?;
    check_sync(job, release)?;
    note_absent(job, release)?;
    check_segments(job, pauses)?;
    let keys = job.keys;
    if keys.is_set(CUSTOM_FILE) {
        let setting = keys.setting(CUSTOM_FILE);
        job.warn(format!("{setting} is not on this machine, and what it overrides is not counted"));
    }
    if keys.setting("rollout_function_path").value.contains("fully_async") {
        job.assume(
            "the engines generate without a break, so a sample may be older than the lag shown; \
             the memory is the same",
        );
    }
    Ok(())
}

/// A fork may have estimators of its own, so another one is only a warning.
fn check_choices(job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
    const ESTIMATORS: [&str; 7] = [
        "grpo",
        "gspo",
        "cispo",
        "ppo",
        "reinforce_plus_plus",
        "reinforce_plus_plus_baseline",
        "on_policy_distillation",
    ];
    let keys = job.keys;
    if !ESTIMATORS.contains(&keys.word("advantage_estimator")?.as_str()) {
        let setting = keys.setting("advantage_estimator");
        job.warn(format!("{setting} is no estimator of slime's, and is taken to need no critic"));
    }
    for (key, [one, other]) in [(MODE, ["full", "delta"]), (TRANSPORT, ["nccl", "disk"])] {
        if keys.is_set(key) && ![one, other].contains(&keys.word(key)?.as_str()) {
            return Err(keys.bad(key, format!("expected {one} or {other}")));
        }
    }
    Ok(())
}

fn check_algorithm(job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
    let keys = job.keys;
    let is_on = |key| keys.flag(key);
    let is_reinforce = keys.word("advantage_estimator")?.starts_with("reinforce_plus_plus");
    let has_both_penalties = keys.number("kl_coef")? != 0.0 && keys.number("kl_loss_coef")? != 0.0;
    let loads_teacher = is_on("use_opd")? && keys.word("opd_type")? == "megatron";
    if loads_teacher && !keys.is_set("opd_teacher_load") {
        return Err(keys.missing("opd_teacher_load"));
    }
    if keys.number("rollout_temperature")? <= 0.0 {
        return Err(keys.bad("rollout_temperature", "expected more than 0"));
    }
    let conflicts = [
        (has_both_penalties, "only one of --kl-coef and --kl-loss-coef can be set", "kl_coef", "0"),
        (
            is_reinforce && !is_on("normalize_advantages")?,
            "REINFORCE++ needs --normalize-advantages",
            "normalize_advantages",
            "true",
        ),
        (
            is_on("use_rollout_logprobs")? && is_on("use_tis")?,
            "--use-rollout-logprobs and --use-tis exclude each other",
            "use_tis",
            "false",
        ),
        (
            is_on("get_mismatch_metrics")? && !keys.is_set("custom_tis_function_path"),
            "--get-mismatch-metrics needs --custom-tis-function-path",
            "get_mismatch_metrics",
            "false",
        ),
        (
            keys.is_set("opd_teacher_load") && !loads_teacher,
            "--opd-teacher-load needs --use-opd and --opd-type megatron",
            "opd_teacher_load",
            "null",
        ),
        (
            keys.is_set("save_interval") && !keys.is_set("save"),
            "--save-interval needs --save",
            "save_interval",
            "null",
        ),
        (
            is_on("enable_mtp_training")? && keys.positive("mtp_num_layers")?.is_none(),
            "--enable-mtp-training needs --mtp-num-layers",
            "enable_mtp_training",
            "false",
        ),
        (
            is_on("balance_by_flops")? && !is_on(DYNAMIC)?,
            "--balance-by-flops needs --use-dynamic-batch-size",
            "balance_by_flops",
            "false",
        ),
        (
            is_on("allgather_cp")? && keys.positive("context_parallel_size")? > Some(1),
            "--allgather-cp is only for models with sparse attention",
            "allgather_cp",
            "false",
        ),
    ];
    for (_, message, key, value) in conflicts.into_iter().filter(|(is_broken, ..)| *is_broken) {
        job.add_conflict(message.into(), Override::new(key, value));
    }
    Ok(())
}

fn check_sizes(job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
    const SAMPLED: &str = "over_sampling_batch_size";
    let keys = job.keys;
    if let (Some(sampled), Some(kept)) = (keys.positive(SAMPLED)?, keys.positive(PROMPTS)?)
        && sampled < kept
    {
        let message = format!("{sampled} prompts are sampled, and a rollout keeps {kept}");
        job.add_conflict(message, Override::new(SAMPLED, kept));
    }
    if let (Some(prompt), Some(context)) = (keys.positive(PROMPT)?, keys.positive(CONTEXT)?)
        && prompt >= context
    {
        let message = format!("a prompt of {prompt} tokens fills the context of {context}");
        job.add_conflict(message, Override::new(PROMPT, context - 1));
    }
    Ok(())
}

/// Where the flags describe the model, they must agree with its config.
fn check_shape(job: &mut JobBuilder<'_>, model: &FoundModel) -> Result<(), Refusal> {
    const UNTIE: &str = "untie_embeddings_and_output_weights";
    const WIDTH: &str = "ffn_hidden_size";
    let keys = job.keys;
    if !keys.is_set("num_layers") || model.has_tower() {
        return Ok(());
    }
    let is_tied = model.has_tied_weights();
    if keys.flag(UNTIE)? == is_tied {
        let does = if is_tied { "ties" } else { "does not tie" };
        let message =
            format!("the model's config {does} its head to its embedding, unlike the flags");
        job.add_conflict(message, Override::new(UNTIE, !is_tied));
    }
    let dense = model.architecture.tensors().find(|it| it.name.ends_with(".mlp.down_proj.weight"));
    if let (Some(width), Some(given)) = (dense.map(|it| it.columns()), keys.positive(WIDTH)?)
        && width != u64::from(given)
    {
        let message = format!("the model's config has an MLP of width {width}, and not {given}");
        job.add_conflict(message, Override::new(WIDTH, width));
    }
    Ok(())
}

/// Flags that slime cannot start without, and that an excerpt may leave out, as they size nothing.
fn note_absent(job: &mut JobBuilder<'_>, release: &Slime) -> Result<(), Refusal> {
    let keys = job.keys;
    let has_reference = keys.number("kl_coef")? != 0.0 || keys.flag("use_kl_loss")?;
    let by_disk = release.sends_deltas_by_disk && keys.word(TRANSPORT)? == "disk";
    let needs: [(bool, &[&str]); 5] = [
        (true, &["num_rollout", "num_epoch"]),
        (has_reference, &["ref_load"]),
        (keys.is_set("eval_interval"), &["eval_prompt_data", "eval_config"]),
        (by_disk, &["update_weight_disk_dir"]),
        (by_disk && keys.word(MODE)? == "delta", &["update_weight_local_checkpoint_dir"]),
    ];
    let is_given = |key: &&str| keys.is_set(key) || keys.settings.under(key).next().is_some();
    let absent = needs.iter().filter(|(is_needed, any)| *is_needed && !any.iter().any(is_given));
    let flags: Vec<_> =
        absent.filter_map(|(_, any)| Some(any.first()?.replace('_', "-"))).collect();
    if !flags.is_empty() {
        job.assume(format!("the real launch has --{}, which slime needs", flags.join(" and --")));
    }
    Ok(())
}

fn check_sync(job: &mut JobBuilder<'_>, release: &Slime) -> Result<(), Refusal> {
    let keys = job.keys;
    if !keys.flag("colocate")? {
        let sends_deltas = release.sends_deltas_by_disk && keys.word(MODE)? == "delta";
        if sends_deltas && keys.word(TRANSPORT)? != "disk" {
            job.add_conflict("deltas travel only by disk".into(), Override::new(TRANSPORT, "disk"));
        }
        return Ok(());
    }
    if keys.word(MODE)? == "delta" {
        let message = "weights cannot be sent as deltas to engines on the same GPUs";
        job.add_conflict(message.into(), Override::new(MODE, "full"));
    } else if keys.word(TRANSPORT)? == "disk" {
        return Err(keys.unmodelled(TRANSPORT, "a sync through disk on the same GPUs"));
    }
    Ok(())
}

/// The memory saver, which pauses a trainer, refuses expandable segments.
fn check_segments(job: &mut JobBuilder<'_>, pauses: bool) -> Result<(), Refusal> {
    let keys = job.keys;
    for key in ["train_env_vars.PYTORCH_CUDA_ALLOC_CONF", "train_env_vars.PYTORCH_ALLOC_CONF"] {
        if keys.word(key)?.replace(' ', "").contains("expandable_segments:true") {
            job.expands_segments = true;
            if pauses {
                keys.mark_used(OFFLOAD_TRAIN);
                job.warn(format!(
                    "{}: the memory saver that pauses the trainer may refuse expandable segments",
                    keys.setting(key)
                ));
            }
        }
    }
    Ok(())
}
