//! The keys that change what a trainer's weights, optimizer and kernels take.

use shardlock_core::Allocator;
use shardlock_model::memory::{LigerLoss, Quantization, Settings, Strategy, ZeroConfig};

use super::count::positive;
use super::declared::Declared;
use crate::error::JobError;
use crate::file::ZeroTable;
use crate::range::End;

/// At the high end, a rank's experts are sent this many times their even share, as under Megatron.
const UNEVEN_LOAD: u32 = 2;

/// Applies those keys to `settings`, which has all the others.
pub(super) fn apply(
    declared: &Declared<'_>,
    settings: &mut Settings,
    end: End,
) -> Result<(), JobError> {
    let table = declared.table;
    settings.quantization = quantization(declared)?;
    if let Some(quantization) = &mut settings.quantization {
        // The version of Transformers decides the first, and the kind of checkpointing the second.
        quantization.experts = end == End::Low;
        quantization.pins_inputs = end == End::High;
    }
    settings.optimizer = table.optimizer.map(Into::into).unwrap_or_default();
    // The driver may move paged moments to the host, and need not.
    settings.optimizer_paged_out = table.paged_optimizer == Some(true) && end == End::Low;
    settings.adapter_storage = table.adapter_dtype;
    settings.lora_dropout = table.lora_dropout == Some(true);
    settings.eager_attention = table.eager_attention == Some(true);
    settings.sequence_length = table.sequence_length.map(|length| length.at(end));
    settings.logit_tokens = table.logit_tokens.map(|tokens| tokens.at(end));
    settings.fused_layers = table.fused_layers == Some(true);
    // With the `kernels` package, Transformers puts its own norms back when a model changes mode.
    settings.fused_norms = settings.fused_layers && end == End::Low;
    settings.liger_loss = (table.liger_loss == Some(true)).then_some(match end {
        End::Low => LigerLoss::Tiles,
        End::High => LigerLoss::Sequences,
    });
    settings.backward_image_tokens = table.image_tokens.map(|tokens| tokens.at(end));
    let forward_images = table.forward_image_tokens.or(table.image_tokens);
    settings.forward_image_tokens = forward_images.map(|tokens| tokens.at(end));
    settings.frozen_towers = table.frozen_towers == Some(true);
    settings.expert_ranks =
        positive(table.expert_ranks, &declared.key.name("expert_ranks"))?.unwrap_or(1);
    if settings.expert_ranks > 1 && end == End::High {
        settings.expert_load = UNEVEN_LOAD;
    }
    settings.zero = table.zero.as_ref().map(|zero| zero_config(declared, zero)).transpose()?;
    refuse_conflicts(declared, settings)
}

/// The quantisation of an engine or of a model in the trainer.
pub(super) fn quantization(declared: &Declared<'_>) -> Result<Option<Quantization>, JobError> {
    let Some(format) = declared.table.quantization else { return Ok(None) };
    require_torch(declared, "quantization")?;
    let mut quantization = Quantization::new(format.into());
    if quantization.format.is_for_engines() && !declared.is_engine() {
        let error = declared.key.name("quantization").error("only an engine holds this format");
        return Err(error.help("move it to the engine's table, or choose nf4, nf4-double or int8"));
    }
    quantization.towers = declared.table.quantizes_towers != Some(false);
    Ok(Some(quantization))
}

pub(super) fn require_torch(declared: &Declared<'_>, name: &str) -> Result<(), JobError> {
    if declared.pool.low.allocator != Allocator::Exact {
        return Ok(());
    }
    let missing = if name == "engine" { "SGLang".into() } else { format!("`{name}`") };
    let error = declared.key.name(name).error(format!("shardlock's executor has no {missing}"));
    Err(error.help("add `allocator = \"torch\"` to [cluster], or remove it"))
}

fn zero_config(declared: &Declared<'_>, table: &ZeroTable) -> Result<ZeroConfig, JobError> {
    let ratio = table.offload_ratio.unwrap_or(1.0);
    if !(0.0..=1.0).contains(&ratio) {
        let key = declared.key.name("zero").name("offload_ratio");
        let error = key.error(format!("{ratio} is not a fraction of the optimizer"));
        return Err(error.help("write a number from 0 to 1, such as 0.5"));
    }
    let mut config = ZeroConfig::default();
    config.offloaded_thousandths = (ratio * 1000.0).round() as u32;
    config.overlap_comm = table.overlap_comm == Some(true);
    config.contiguous_gradients = table.contiguous_gradients != Some(false);
    for (field, given) in [
        (&mut config.reduce_bucket, table.reduce_bucket_size),
        (&mut config.sub_group, table.sub_group_size),
        (&mut config.prefetch_bucket, table.prefetch_bucket_size),
        (&mut config.max_live_parameters, table.max_live_parameters),
        (&mut config.max_reuse_distance, table.max_reuse_distance),
        (&mut config.param_persistence_threshold, table.param_persistence_threshold),
        (&mut config.model_persistence_threshold, table.model_persistence_threshold),
    ] {
        *field = given.unwrap_or(*field);
    }
    Ok(config)
}

/// A key that could do nothing beside the others is a mistake.
fn refuse_conflicts(declared: &Declared<'_>, settings: &Settings) -> Result<(), JobError> {
    let table = declared.table;
    let is_zero = matches!(settings.strategy, Strategy::Zero1 | Strategy::Zero2 | Strategy::Zero3);
    let offloads = settings.streamed || settings.streamed_optimizer;
    let is_partial = settings.zero.is_some_and(|zero| zero.offloaded_thousandths < 1000);
    let conflicts = [
        (
            settings.expert_ranks > 1
                && (settings.strategy != Strategy::Fsdp2 || settings.quantization.is_some()),
            "expert_ranks",
            "only FSDP2 with plain weights divides experts in this way",
            "set `strategy = \"fsdp2\"`",
        ),
        (
            !settings.shards.is_multiple_of(settings.expert_ranks),
            "expert_ranks",
            "it does not divide the model's shards",
            "choose a divisor of `shards`",
        ),
        (
            settings.quantization.is_some() && settings.trained && settings.lora_rank == 0,
            "quantization",
            "quantised weights cannot be trained",
            "add `lora_rank`",
        ),
        (
            table.quantizes_towers.is_some() && settings.quantization.is_none(),
            "quantizes_towers",
            "nothing is quantised",
            "add `quantization`",
        ),
        (
            table.paged_optimizer == Some(true) && !settings.optimizer.can_page(),
            "paged_optimizer",
            "only the optimizers of bitsandbytes are paged",
            "set `optimizer` to adamw32, adamw8, lion32 or lion8",
        ),
        (
            table.adapter_dtype.is_some()
                && !matches!(settings.strategy, Strategy::Ddp | Strategy::Fsdp1),
            "adapter_dtype",
            "only DDP and FSDP1 hold an adapter in another dtype than its base",
            "add `strategy = \"ddp\"`",
        ),
        (
            settings.zero.is_some() && !is_zero,
            "zero",
            "these are DeepSpeed's settings",
            "set `strategy` to zero1, zero2 or zero3",
        ),
        (
            is_partial && !(offloads && settings.strategy == Strategy::Zero3),
            "zero",
            "only ZeRO-3 offloads a part of its optimizer",
            "set `strategy = \"zero3\"` and `streamed_optimizer = true`",
        ),
    ];
    if let Some((_, name, message, fix)) = conflicts.into_iter().find(|conflict| conflict.0) {
        return Err(declared.key.name(name).error(message).help(format!("{fix}, or remove it")));
    }
    let given = [
        ("expert_ranks", table.expert_ranks.is_some()),
        ("optimizer", table.optimizer.is_some()),
        ("frozen_towers", table.frozen_towers.is_some()),
    ];
    given.iter().filter(|key| key.1).try_for_each(|(name, _)| require_torch(declared, name))
}
