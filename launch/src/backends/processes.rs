//! How many processes `torchrun`, `deepspeed` or the environment starts.

use crate::Refusal;
use crate::read::{Invocation, Setting, Settings, Value};
use crate::recipe::builder::Nodes;
use crate::recipe::keys::Keys;

pub(crate) const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

/// Adds what the launcher and the environment say about processes to `settings`.
pub(crate) fn add_launcher(run: &Invocation, settings: &mut Settings) {
    let mut copy = |source: &Settings, name| {
        if let Some(setting) = source.get(name) {
            settings.set(name, setting.value.clone(), &setting.origin);
        }
    };
    for name in ["NPROC_PER_NODE", "NNODES", VISIBLE] {
        copy(&run.environment, name);
    }
    for name in ["nproc_per_node", "nnodes", "num_gpus", "num_nodes"] {
        copy(&run.launcher, name);
    }
    // `accelerate launch --gpu_ids 0,1` and `deepspeed --include localhost:0,1` choose GPUs too.
    let chosen = run.launcher.get("gpu_ids").or(run.launcher.get("include"));
    if let Some(Setting { value: Value::Text(gpus), origin }) = chosen
        && !gpus.contains('@')
        && gpus.ends_with(|c: char| c.is_ascii_digit())
    {
        settings.set(VISIBLE, Value::Text(gpus.clone()), origin);
    }
}

pub(crate) fn visible_gpus(keys: &Keys<'_>) -> Result<Option<u32>, Refusal> {
    let devices = keys.optional(VISIBLE)?;
    Ok(devices.map(|devices| devices.split(',').filter(|id| !id.is_empty()).count().max(1) as u32))
}

/// The nodes, if `torchrun`, `deepspeed` or the environment states them.
pub(crate) fn stated(keys: &Keys<'_>) -> Result<Option<Nodes>, Refusal> {
    let first_set = |names: [&'static str; 3]| names.into_iter().find(|key| keys.is_set(key));
    let Some(each_key) = first_set(["nproc_per_node", "num_gpus", "NPROC_PER_NODE"]) else {
        return Ok(None);
    };
    let count =
        first_set(["nnodes", "num_nodes", "NNODES"]).map_or(Ok(1), |key| keys.count(key))?;
    let gpus_each = match keys.word(each_key)?.as_str() {
        "gpu" | "auto" => visible_gpus(keys)?
            .ok_or_else(|| keys.bad(each_key, "give the number of GPUs with --gpus"))?,
        _ => keys.count(each_key)?,
    };
    match visible_gpus(keys) {
        Ok(Some(visible)) if visible < gpus_each => {
            Err(keys.bad(VISIBLE, format!("{gpus_each} processes need a GPU each")))
        }
        _ => Ok(Some(Nodes { count, gpus_each })),
    }
}

/// One process. If it saw several GPUs it would spread the model by layer, which is not modelled.
pub(crate) fn single(keys: &Keys<'_>) -> Result<Nodes, Refusal> {
    match visible_gpus(keys)? {
        Some(2..) => Err(keys.unmodelled(VISIBLE, "one process on several GPUs")),
        _ => Ok(Nodes { count: 1, gpus_each: 1 }),
    }
}
