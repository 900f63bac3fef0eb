//! What the trainers built on Transformers read alike: quantised weights, the optimizer, and the
//! kernels of attention, layers and the loss.

use shardlock_core::{ModelId, Rule};
use shardlock_job::file::{OptimizerName, QuantizationName, Range, StrategyName};
use shardlock_model::Dtype;
use shardlock_model::memory::QuantizedFormat;

use super::accelerate;
use super::sharding::Sharding;
use crate::Refusal;
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::models::FoundModel;
use crate::recipe::tunables::Override;

const LIGER: &str = "use_liger_kernel";
/// TRL's keys for bitsandbytes.
const FOUR_BITS: &str = "load_in_4bit";
const EIGHT_BITS: &str = "load_in_8bit";

/// The architectures whose norms, rotations and MLPs Liger 0.8 replaces. It passes over any other.
#[rustfmt::skip]
const LIGER_FAMILIES: &[&str] = &[
    "deepseek_v3", "gemma", "gemma2", "gemma3", "gemma3_text", "glm4", "granite", "llama", "mistral",
    "mixtral", "olmo2", "olmo3", "phi3", "qwen2", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe",
    "qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "smollm3",
];

/// Whether Liger has kernels for the layers of `model`.
pub(crate) fn fuses_layers(model: &FoundModel) -> bool {
    LIGER_FAMILIES.contains(&model.architecture.model_type.as_str())
}

/// Says how any model of the launch is loaded: quantised or not, and with which attention.
pub(super) fn describe_model(
    job: &mut JobBuilder<'_>,
    id: ModelId,
    model: &FoundModel,
    sharding: Sharding,
) -> Result<(), Refusal> {
    let keys = job.keys;
    // A checkpoint's own settings win over the launch's.
    let published = model.architecture.quantized_format().map(|format| match format {
        QuantizedFormat::Nf4Double => QuantizationName::Nf4Double,
        QuantizedFormat::Int8 => QuantizationName::Int8,
        _ => QuantizationName::Nf4,
    });
    let quantization = published.or(quantization(keys)?);
    if quantization.is_some() && sharding.shards_weights() {
        // FSDP and ZeRO-3 shard only floats, and only 4-bit codes can be stored as such.
        let key = "bnb_4bit_quant_storage";
        if quantization == Some(QuantizationName::Int8) || !keys.word(key)?.contains("float") {
            return Err(
                keys.unmodelled(key, "sharding quantised weights that are not held as floats")
            );
        }
    }
    if quantization.is_some() && model.architecture.dimensions.experts > 0 {
        job.assume(
            "bitsandbytes quantises routed experts under Transformers 4 and not under 5, so only \
             the low end has them quantised",
        );
    }
    let is_eager = attends_eagerly(keys, model)?;
    let rows = padded_rows(keys)?;
    let computes_in_fp32 = computes_in_fp32(keys)?;
    let table = job.table_mut(id);
    if computes_in_fp32 && table.dtype == Some(Dtype::F32) {
        table.compute_dtype = table.dtype;
    }
    table.quantization = quantization;
    // ms-swift leaves the towers out.
    if quantization.is_some() && published.is_none() && keys.is_set("quant_method") {
        table.quantizes_towers = Some(false);
    }
    table.eager_attention = is_eager.then_some(true);
    if rows > 1 && (is_eager || keys.any_flag(&[LIGER, "use_liger_loss"])?) {
        let row = |tokens: u64| tokens.div_ceil(rows);
        table.sequence_length =
            table.tokens.map(|tokens| Range { low: row(tokens.low), high: row(tokens.high) });
    }
    Ok(())
}

/// Says what updates a trained model, and whether the trainer patches its layers.
pub(super) fn describe_trained(
    job: &mut JobBuilder<'_>,
    id: ModelId,
    model: &FoundModel,
    sharding: Sharding,
) -> Result<(), Refusal> {
    let keys = job.keys;
    let mut has_layer_kernels = keys.flag(LIGER)? && fuses_layers(model);
    // On a command line the table is one text, in which a kernel is named only to turn it off.
    let config = keys.settings.get("liger_kernel_config").and_then(|it| it.value.written());
    for kernel in ["rms_norm", "rope", "swiglu", "geglu"] {
        let key = format!("liger_kernel_config.{kernel}");
        has_layer_kernels &= config.is_none_or(|text| !text.contains(kernel));
        has_layer_kernels &= !keys.is_set(&key) || keys.flag(&key)?;
    }
    job.table_mut(id).fused_layers = has_layer_kernels.then_some(true);
    // An optimizer in DeepSpeed's file wins over the trainer's.
    if sharding.is_zero() && keys.is_set("deepspeed:optimizer.type") {
        return Ok(());
    }
    let word = keys.word("optim")?;
    let unpaged = word.strip_prefix("paged_");
    let optimizer = match unpaged.unwrap_or(&word) {
        "" | "adamw_torch" | "adamw_torch_fused" | "adamw_hf" | "adamw_apex_fused" => return Ok(()),
        "adamw_32bit" => OptimizerName::Adamw32,
        "adamw_8bit" | "adamw_bnb_8bit" => OptimizerName::Adamw8,
        "lion_32bit" | "rmsprop_bnb" | "rmsprop_bnb_32bit" => OptimizerName::Lion32,
        "lion_8bit" | "rmsprop_bnb_8bit" => OptimizerName::Lion8,
        "adamw_torch_8bit" => OptimizerName::Torchao8,
        "adamw_torch_4bit" => OptimizerName::Torchao4,
        "adafactor" => OptimizerName::Adafactor,
        "rmsprop" | "adagrad" => OptimizerName::Rmsprop,
        "sgd" => OptimizerName::Sgd,
        _ => return Err(keys.unmodelled("optim", "this optimizer")),
    };
    if unpaged.is_some() {
        job.assume(
            "a paged optimizer's moments move to the host when the driver evicts them, so only the \
             high end has them on the GPU",
        );
    }
    let table = job.table_mut(id);
    table.optimizer = Some(optimizer);
    table.paged_optimizer = unpaged.map(|_| true);
    Ok(())
}

/// Completes the table of a trained model, once it is known whether it has an adapter.
/// `has_liger_loss` is whether this trainer takes Liger's GRPO loss when it is told to use Liger.
pub(crate) fn describe_training(
    job: &mut JobBuilder<'_>,
    id: ModelId,
    has_adapter: bool,
    has_liger_loss: bool,
) -> Result<(), Refusal> {
    let keys = job.keys;
    if !has_adapter && job.table_mut(id).quantization.take().is_some() {
        job.table_mut(id).quantizes_towers = None;
        let message = "Transformers cannot train quantised weights without an adapter".to_owned();
        let fix = match ["train_type", "tuner_type"].into_iter().rfind(|key| keys.is_set(key)) {
            Some(key) => Override::new(key, "lora"),
            None => Override::new("use_peft", true),
        };
        job.add_fault(Rule::ModeConflict, message, fix);
    }
    let table = job.table_mut(id);
    let fuses_loss = has_liger_loss && keys.any_flag(&[LIGER, "use_liger_loss"])?;
    table.liger_loss = fuses_loss.then_some(true);
    // The newer name of `gradient_checkpointing` wins over it.
    let newer = "activation_checkpointing";
    if keys.is_set(newer) {
        table.checkpointing = Some(keys.any_flag(&[newer, accelerate::CHECKPOINTING])?);
    }
    if !has_adapter {
        return Ok(());
    }
    // A rate that only a run could tell is taken not to be zero.
    table.lora_dropout = (keys.number("lora_dropout").ok() != Some(0.0)).then_some(true);
    if table.strategy == Some(StrategyName::Ddp) {
        // PEFT makes adapters in fp32. TRL casts those of a quantised model to bf16.
        let is_cast = table.quantization.is_some() && keys.is_set("use_peft");
        let usual = if is_cast { Dtype::Bf16 } else { Dtype::F32 };
        let dtype = keys.dtype("lora_dtype")?.unwrap_or(usual);
        table.adapter_dtype = Some(dtype).filter(|dtype| table.dtype != Some(*dtype));
    }
    Ok(())
}

/// How vLLM holds the weights of `actor` when it is started with `quantization="bitsandbytes"`,
/// which frameworks pass for a 4-bit model. It keeps its scales in fp32.
pub(crate) fn engine_quantization(
    job: &mut JobBuilder<'_>,
    actor: ModelId,
) -> Result<Option<QuantizationName>, Refusal> {
    let format = job.table_mut(actor).quantization;
    Ok(format.filter(|format| *format != QuantizationName::Int8).map(|_| QuantizationName::Nf4))
}

fn quantization(keys: &Keys<'_>) -> Result<Option<QuantizationName>, Refusal> {
    let four_bits = |nesting| {
        let is_nested = keys.flag(nesting)?;
        Ok(Some(if is_nested { QuantizationName::Nf4Double } else { QuantizationName::Nf4 }))
    };
    let is_on = |key| Ok::<_, Refusal>(keys.is_set(key) && keys.flag(key)?);
    if is_on(FOUR_BITS)? && is_on(EIGHT_BITS)? {
        return Err(keys.bad(EIGHT_BITS, "a model is loaded in 4 bits or in 8, and not in both"));
    }
    if is_on(FOUR_BITS)? {
        return four_bits("use_bnb_nested_quant");
    }
    if is_on(EIGHT_BITS)? {
        return Ok(Some(QuantizationName::Int8));
    }
    // ms-swift takes no notice of `quant_bits` alone.
    if !keys.is_set("quant_method") || keys.word("quant_method")?.is_empty() {
        return Ok(None);
    }
    match keys.count("quant_bits")? {
        4 => four_bits("bnb_4bit_use_double_quant"),
        8 => Ok(Some(QuantizationName::Int8)),
        _ => Err(keys.bad("quant_bits", "bitsandbytes takes 4 or 8")),
    }
}

/// Whether mixed precision is turned off, so that a model computes in the dtype that it is held in.
fn computes_in_fp32(keys: &Keys<'_>) -> Result<bool, Refusal> {
    let is_off = |key| Ok::<_, Refusal>(!keys.is_set(key) || !keys.flag(key)?);
    let launcher = "accelerate:mixed_precision";
    let launcher_mixes = keys.is_set(launcher) && keys.word(launcher)?.ends_with("16");
    Ok(keys.is_set("bf16") && is_off("bf16")? && is_off("fp16")? && !launcher_mixes)
}

fn attends_eagerly(keys: &Keys<'_>, model: &FoundModel) -> Result<bool, Refusal> {
    let key = ["attn_implementation", "attn_impl"].into_iter().find(|key| keys.is_set(key));
    Ok(match key.map(|key| keys.word(key)).transpose()?.as_deref() {
        // Transformers' default is SDPA, which has no place for this family's attention sinks.
        None | Some("") => model.architecture.model_type == "gpt_oss",
        Some(kernel) => kernel == "eager",
    })
}

/// The rows of a micro-batch. Packed sequences are one.
fn padded_rows(keys: &Keys<'_>) -> Result<u64, Refusal> {
    for key in ["padding_free", "packing"] {
        if keys.is_set(key) && keys.flag(key)? {
            return Ok(1);
        }
    }
    keys.count("per_device_train_batch_size").map(u64::from)
}
