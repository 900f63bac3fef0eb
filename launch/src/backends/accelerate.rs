//! How a launch through Accelerate is sharded: by its file, its options, or DeepSpeed's file.

use crate::read::{Invocation, Origin, Settings, Value};
use shardlock_job::file::StrategyName;

use super::transformers::{self, Sharding, add_file};
use crate::Refusal;
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;

pub(crate) const KIND: &str = "accelerate:distributed_type";
const PROCESSES: &str = "accelerate:num_processes";
const DEEPSPEED_FILE: &str = "accelerate:deepspeed_config.deepspeed_config_file";
pub(crate) const CHECKPOINTING: &str = "accelerate:fsdp_config.fsdp_activation_checkpointing";
/// Whether only the first rank reads an FSDP model's weights.
pub(crate) const READS_ONCE: &str = "accelerate:fsdp_config.fsdp_cpu_ram_efficient_loading";

/// The files that `--accelerate_config` knows by name: the kind, one more key, and its value.
const PRESETS: [(&str, &str, &str, &str); 7] = [
    ("single_gpu", "NO", "num_processes", "1"),
    ("multi_gpu", "MULTI_GPU", "num_machines", "1"),
    ("zero1", "DEEPSPEED", "deepspeed_config.zero_stage", "1"),
    ("zero2", "DEEPSPEED", "deepspeed_config.zero_stage", "2"),
    ("zero3", "DEEPSPEED", "deepspeed_config.zero_stage", "3"),
    ("fsdp1", "FSDP", "fsdp_config.fsdp_version", "1"),
    ("fsdp2", "FSDP", "fsdp_config.fsdp_version", "2"),
];

/// Adds the file that the launcher's `options` name, and those options over it.
pub(crate) fn add(
    run: &Invocation,
    settings: &mut Settings,
    options: &Settings,
) -> Result<(), Refusal> {
    let mut file = Settings::default();
    for key in ["config_file", "accelerate_config"] {
        let Some(setting) = options.get(key) else { continue };
        let mut set = |key: &str, text: &str| {
            file.set(&format!("accelerate:{key}"), Value::Text(text.into()), &setting.origin)
        };
        match PRESETS.iter().find(|preset| setting.value == Value::Text(preset.0.into())) {
            Some((_, kind, key, value)) => {
                [("distributed_type", *kind), ("num_processes", "8"), (key, value)]
                    .into_iter()
                    .for_each(|(key, text)| set(key, text))
            }
            None => match &setting.value {
                Value::Text(name) => {
                    file.merge("accelerate:", &run.companion(name, &setting.origin)?)
                }
                unknown => file.set(KIND, unknown.clone(), &setting.origin),
            },
        }
    }
    settings.merge("", &file);
    for (option, setting) in options.iter() {
        add_option(settings, option, &setting.value, &setting.origin);
    }
    transformers::add_launcher(run, settings);
    add_file(run, settings, DEEPSPEED_FILE, "deepspeed:", &[])
}

/// Lays one option of `accelerate launch` over its file.
fn add_option(settings: &mut Settings, option: &str, value: &Value, origin: &Origin) {
    let section = match option {
        "use_deepspeed" => return settings.set(KIND, Value::Text("DEEPSPEED".into()), origin),
        "use_fsdp" => return settings.set(KIND, Value::Text("FSDP".into()), origin),
        "num_processes" | "num_machines" | "mixed_precision" => "",
        "zero_stage"
        | "offload_optimizer_device"
        | "offload_param_device"
        | "deepspeed_config_file" => "deepspeed_config.",
        _ if option.starts_with("fsdp_") && !option.starts_with("fsdp_config") => "fsdp_config.",
        _ => return,
    };
    settings.remove(option);
    settings.set(&format!("accelerate:{section}{option}"), value.clone(), origin);
}

/// The nodes, and the processes on each.
pub(crate) fn processes(keys: &Keys<'_>, run: &Invocation) -> Result<(u32, u32), Refusal> {
    if let Some(stated) = transformers::processes(keys)? {
        return Ok(stated);
    }
    if let Some(all) = keys.positive(PROCESSES)? {
        let nodes = keys.count("accelerate:num_machines")?;
        return match all.is_multiple_of(nodes) {
            true => Ok((nodes, all / nodes)),
            false => Err(keys.bad(
                PROCESSES,
                format!(
                    "this counts the processes of all {nodes} machines, so it must divide by that"
                ),
            )),
        };
    }
    if run.program.ends_with(".py")
        && !["accelerate", "deepspeed"].iter().any(|name| run.is_launched_by(name))
    {
        return transformers::one_process(keys);
    }
    let visible = transformers::visible_gpus(keys)?.map(|gpus| (1, gpus));
    visible.ok_or_else(|| {
        keys.bad(
            PROCESSES,
            "the launch takes every GPU that it finds; give their number with --gpus",
        )
    })
}

pub(crate) fn sharding(job: &mut JobBuilder<'_>) -> Result<Sharding, Refusal> {
    let keys = job.keys;
    if keys.optional("deepspeed")?.or(keys.optional(DEEPSPEED_FILE)?).is_some() {
        return Sharding::zero_file(keys);
    }
    if let Some((key, _)) =
        keys.settings.iter().find(|(key, _)| key.starts_with("fsdp") && keys.is_set(key))
    {
        return Err(keys.unmodelled(
            key,
            "FSDP set among the trainer's arguments, and not in an Accelerate file",
        ));
    }
    if !keys.is_set(KIND) && job.invocation.is_launched_by("accelerate") {
        job.assume("Accelerate has no default configuration, so nothing is sharded");
    }
    match keys.word(KIND)?.as_str() {
        "no" | "false" | "multi_gpu" => Ok(Sharding::of(StrategyName::Ddp)),
        "deepspeed" => {
            let names = ["zero_stage", "offload_optimizer_device", "offload_param_device"]
                .map(|name| format!("accelerate:deepspeed_config.{name}"));
            Sharding::zero(keys, names.each_ref().map(String::as_str))
        }
        "fsdp" => fsdp(keys),
        _ => Err(keys.unmodelled(KIND, "training other than by DDP, DeepSpeed or FSDP")),
    }
}

fn fsdp(keys: &Keys<'_>) -> Result<Sharding, Refusal> {
    let [version, newer, older, offload] =
        ["version", "reshard_after_forward", "sharding_strategy", "offload_params"]
            .map(|name| format!("accelerate:fsdp_config.fsdp_{name}"));
    let strategy =
        if keys.count(&version)? == 2 { StrategyName::Fsdp2 } else { StrategyName::Fsdp1 };
    let key = if keys.is_set(&newer) { newer } else { older };
    let reshards = match keys.word(&key)?.as_str() {
        "true" | "full_shard" | "1" => true,
        "false" | "shard_grad_op" | "2" => false,
        _ => return Err(keys.unmodelled(&key, "sharding over part of the ranks")),
    };
    Ok(Sharding { reshards, streamed: keys.flag(&offload)?, ..Sharding::of(strategy) })
}
