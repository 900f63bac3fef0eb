//! How a launch through Accelerate is sharded: by its file, its options, or DeepSpeed's file.

use crate::read::{Invocation, Origin, Python, Setting, Settings, Value};
use shardlock_job::file::StrategyName;

use super::processes;
use super::sharding::{DEEPSPEED_FILE_KEYS, Sharding, ZeroKeys, add_deepspeed_file};
use crate::Refusal;
use crate::recipe::builder::{JobBuilder, Nodes};
use crate::recipe::keys::Keys;

pub(crate) const KIND: &str = "accelerate:distributed_type";
const PROCESSES: &str = "accelerate:num_processes";
const DEEPSPEED_FILE: &str = "accelerate:deepspeed_config.deepspeed_config_file";
pub(crate) const CHECKPOINTING: &str = "accelerate:fsdp_config.fsdp_activation_checkpointing";
/// Whether only the first rank reads an FSDP model's weights.
pub(crate) const READS_ONCE: &str = "accelerate:fsdp_config.fsdp_cpu_ram_efficient_loading";

/// The files that `--accelerate_config` knows: the name, the kind, one more key, and its value.
const PRESETS: [(&str, &str, &str, &str); 7] = [
    ("single_gpu", "NO", "num_processes", "1"),
    ("multi_gpu", "MULTI_GPU", "num_machines", "1"),
    ("zero1", "DEEPSPEED", "deepspeed_config.zero_stage", "1"),
    ("zero2", "DEEPSPEED", "deepspeed_config.zero_stage", "2"),
    ("zero3", "DEEPSPEED", "deepspeed_config.zero_stage", "3"),
    ("fsdp1", "FSDP", "fsdp_config.fsdp_version", "1"),
    ("fsdp2", "FSDP", "fsdp_config.fsdp_version", "2"),
];

const ZERO_KEYS: ZeroKeys = ZeroKeys {
    stage: "accelerate:deepspeed_config.zero_stage",
    optimizer_device: "accelerate:deepspeed_config.offload_optimizer_device",
    parameter_device: "accelerate:deepspeed_config.offload_param_device",
};

/// Adds the file that the launcher's `options` name, and those options over it.
pub(crate) fn add(
    run: &Invocation,
    settings: &mut Settings,
    options: &Settings,
) -> Result<(), Refusal> {
    let mut file = Settings::default();
    for key in ["config_file", "accelerate_config"] {
        if let Some(setting) = options.get(key) {
            add_file(run, &mut file, setting)?;
        }
    }
    settings.merge("", &file);
    for (option, setting) in options.iter() {
        add_option(settings, option, &setting.value, &setting.origin);
    }
    processes::add_launcher(run, settings);
    add_deepspeed_file(run, settings, DEEPSPEED_FILE, &[])
}

/// Adds the file or the preset that `named` names.
fn add_file(run: &Invocation, file: &mut Settings, named: &Setting) -> Result<(), Refusal> {
    let Value::Text(name) = &named.value else {
        // The recipe reports what the name depends on, when it asks for the kind.
        file.set(KIND, named.value.clone(), &named.origin);
        return Ok(());
    };
    match PRESETS.iter().find(|(preset, ..)| preset == name) {
        Some(&(_, kind, key, value)) => {
            let common = [("num_processes", "8"), ("mixed_precision", "bf16")];
            for (key, text) in common.into_iter().chain([("distributed_type", kind), (key, value)])
            {
                file.set(&format!("accelerate:{key}"), Value::Text(text.into()), &named.origin);
            }
        }
        None => file.merge("accelerate:", &run.companion(name, &named.origin)?),
    }
    Ok(())
}

/// Sets one option of `accelerate launch`, which wins over its file.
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

/// Whether `path` is of a Python file or a notebook.
pub(crate) fn is_python(path: &str) -> bool {
    path.ends_with(".py") || path.ends_with(".ipynb")
}

/// The nodes of a launch that may go through Accelerate.
pub(crate) fn nodes(keys: &Keys<'_>, run: &Invocation) -> Result<Nodes, Refusal> {
    if let Some(stated) = processes::stated(keys)? {
        return Ok(stated);
    }
    if let Some(all) = keys.positive(PROCESSES)? {
        let count = keys.count("accelerate:num_machines")?;
        if !all.is_multiple_of(count) {
            let reason = format!(
                "this counts the processes of all {count} machines, so it must divide by that"
            );
            return Err(keys.bad(PROCESSES, reason));
        }
        return Ok(Nodes { count, gpus_each: all / count });
    }
    let has_launcher = run.is_launched_by("accelerate") || run.is_launched_by("deepspeed");
    let is_script = is_python(&run.program) || matches!(run.python(), Python::Trainer(_));
    if is_script && !has_launcher {
        return processes::single(keys);
    }
    let reason = "the launch takes every GPU that it finds; give their number with --gpus";
    let gpus_each = processes::visible_gpus(keys)?.ok_or_else(|| keys.bad(PROCESSES, reason))?;
    Ok(Nodes { count: 1, gpus_each })
}

/// Works out how the launch is sharded, and records it as an assumption if nothing says.
pub(crate) fn find_sharding(job: &mut JobBuilder<'_>) -> Result<Sharding, Refusal> {
    let keys = job.keys;
    if keys.optional("deepspeed")?.or(keys.optional(DEEPSPEED_FILE)?).is_some() {
        return Sharding::zero(keys, &DEEPSPEED_FILE_KEYS);
    }
    let mut given = keys.settings.iter().map(|(key, _)| key);
    if let Some(key) = given.find(|key| key.starts_with("fsdp") && keys.is_set(key)) {
        let what = "FSDP set among the trainer's arguments, and not in an Accelerate file";
        return Err(keys.unmodelled(key, what));
    }
    if !keys.is_set(KIND) && job.invocation.is_launched_by("accelerate") {
        job.assume("Accelerate has no default configuration, so nothing is sharded");
    }
    match keys.word(KIND)?.as_str() {
        "no" | "false" | "multi_gpu" => Ok(Sharding::of(StrategyName::Ddp)),
        "deepspeed" => Sharding::zero(keys, &ZERO_KEYS),
        "fsdp" => fsdp(keys),
        _ => Err(keys.unmodelled(KIND, "training other than by DDP, DeepSpeed or FSDP")),
    }
}

fn fsdp(keys: &Keys<'_>) -> Result<Sharding, Refusal> {
    let is_fsdp2 = keys.count("accelerate:fsdp_config.fsdp_version")? == 2;
    let strategy = if is_fsdp2 { StrategyName::Fsdp2 } else { StrategyName::Fsdp1 };
    let newer = "accelerate:fsdp_config.fsdp_reshard_after_forward";
    let older = "accelerate:fsdp_config.fsdp_sharding_strategy";
    let key = if keys.is_set(newer) { newer } else { older };
    let reshards_after_forward = match keys.word(key)?.as_str() {
        "true" | "full_shard" | "1" => true,
        "false" | "shard_grad_op" | "2" => false,
        _ => return Err(keys.unmodelled(key, "sharding over part of the ranks")),
    };
    let streamed = keys.flag("accelerate:fsdp_config.fsdp_offload_params")?;
    Ok(Sharding { reshards_after_forward, streamed, ..Sharding::of(strategy) })
}
