//! The kernels and the optimizer that a launch chooses for a model.

use shardlock_job::file::{OptimizerName, Range};

use super::micro_batches::ModelBatch;
use super::releases::Verl;
use crate::Refusal;
use crate::backends::savings;
use crate::backends::verl_worker::Worker;
use crate::recipe::builder::JobBuilder;

/// Says how the layers of a model run, whose settings are under `prefix`.
pub(super) fn describe_layers(
    job: &mut JobBuilder<'_>,
    release: &Verl,
    worker: &Worker,
    prefix: &str,
    batch: &ModelBatch,
) -> Result<(), Refusal> {
    let keys = job.keys;
    // Liger's fused loss is never used, since verl asks the model for logits and gives no labels.
    let is_fused = keys.flag(&format!("{prefix}.use_liger"))?;
    let is_fused = is_fused && savings::fuses_layers(&worker.model);
    let mut is_eager = false;
    for name in ["attn_implementation", "_attn_implementation"] {
        is_eager |= keys.word(&format!("{prefix}.override_config.{name}"))? == "eager";
    }
    let table = job.table_mut(worker.id);
    table.fused_layers = is_fused.then_some(true);
    if is_eager && release.heeds_attention {
        table.eager_attention = Some(true);
        table.sequence_length =
            batch.padded_row().map(|tokens| Range { low: tokens.low, high: tokens.high });
    }
    Ok(())
}

/// Says what updates a trained model, whose settings are under `prefix`.
pub(super) fn describe_optimizer(
    job: &mut JobBuilder<'_>,
    worker: &Worker,
    prefix: &str,
) -> Result<(), Refusal> {
    let keys = job.keys;
    let key = |name| format!("{prefix}.optim.{name}");
    let (module, class) = (keys.word(&key("optimizer_impl"))?, keys.word(&key("optimizer"))?);
    let unpaged = class.strip_prefix("paged");
    let library = module.split('.').next().unwrap_or_default();
    let optimizer = match (library, unpaged.unwrap_or(&class).replace("adamw", "adam").as_str()) {
        ("torch", "adam") | ("torchao", "_adam") => None,
        ("torch", "adafactor") => Some(OptimizerName::Adafactor),
        ("torch", "rmsprop" | "adagrad") => Some(OptimizerName::Rmsprop),
        ("bitsandbytes", "adam" | "adam32bit") => Some(OptimizerName::Adamw32),
        ("bitsandbytes", "adam8bit") => Some(OptimizerName::Adamw8),
        ("bitsandbytes", "lion" | "lion32bit") => Some(OptimizerName::Lion32),
        ("bitsandbytes", "lion8bit") => Some(OptimizerName::Lion8),
        ("torchao", "adam8bit" | "adamfp8") => Some(OptimizerName::Torchao8),
        ("torchao", "adam4bit") => Some(OptimizerName::Torchao4),
        _ => return Err(keys.unmodelled(&key("optimizer"), &format!("this optimizer of {module}"))),
    };
    let is_fused = library == "torch" && keys.flag(&key("override_optimizer_config.fused"))?;
    let table = job.table_mut(worker.id);
    table.optimizer = optimizer;
    table.paged_optimizer = unpaged.map(|_| true);
    table.fused_optimizer = is_fused.then_some(true);
    Ok(())
}
