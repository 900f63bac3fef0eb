//! ms-swift's checkout, and the arguments that it prints once it has worked them out.

use crate::read::{Settings, Value};
use crate::versions::Traces;

#[rustfmt::skip]
pub(super) const TRACES: Traces = Traces {
    checkout: Some(("swift/version.py", "swift/version.py")),
    tidy_configuration,
    idle_keys: &["lora_ga_*"],
    needed_keys: &["{model,num_generations,per_device_train_batch_size,use_vllm,vllm_gpu_memory_utilization}"],
    prompt_limit_key: "max_length",
    ..Traces::NONE
};

/// Writes what ms-swift has worked out as the arguments that lead to it.
fn tidy_configuration(settings: &mut Settings) {
    let count = |key: &str| settings.get(key)?.value.written()?.parse::<u32>().ok();
    if let Some((all, each)) = count("global_world_size").zip(count("local_world_size"))
        && let Some(origin) = settings.get("local_world_size").map(|it| it.origin.clone())
    {
        settings.set("nproc_per_node", Value::Text(each.to_string()), &origin);
        settings.set("nnodes", Value::Text(all.div_ceil(each.max(1)).to_string()), &origin);
    }
    as_preset(settings, "deepspeed");
    as_preset(settings, "teacher_deepspeed");
    let fsdp = settings.get("fsdp").or(settings.get("fsdp.0")).filter(|it| it.value != Value::Null);
    if let Some(origin) = fsdp.map(|setting| setting.origin.clone()) {
        settings.set("fsdp", Value::Text("fsdp2".into()), &origin);
    }
    // `freeze_parameters` is where it lists a multimodal model's frozen towers.
    for derived in ["fsdp_config", "training_args", "freeze_parameters", "trainable_parameters"] {
        settings.remove(derived);
    }
}

/// Replaces the DeepSpeed table at `key` by the preset with its stage and offload.
fn as_preset(settings: &mut Settings, key: &str) {
    let zero = |name: &str| settings.get(&format!("{key}.zero_optimization.{name}"));
    let Some(stage) = zero("stage").cloned() else { return };
    let offloads =
        zero("offload_optimizer.device").is_some_and(|it| it.value.written() == Some("cpu"));
    let offloads_weights =
        zero("offload_param.device").is_some_and(|it| it.value.written() == Some("cpu"));
    let preset = match (stage.value.written(), offloads, offloads_weights) {
        (Some(stage @ ("1" | "2" | "3")), false, false) => format!("zero{stage}"),
        (Some(stage @ "2"), true, _) | (Some(stage @ "3"), true, true) => {
            format!("zero{stage}_offload")
        }
        // No preset has it, so the table stays.
        _ => return,
    };
    settings.set(key, Value::Text(preset), &stage.origin);
}
