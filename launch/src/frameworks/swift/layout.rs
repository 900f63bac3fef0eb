//! How ms-swift spreads a job over GPUs: its processes, its sharding and its sequence parallelism.

use shardlock_check::arithmetic::common_divisor;
use shardlock_core::ModelId;
use shardlock_job::file::{Range, StrategyName};

use crate::Refusal;
use crate::backends::sharding::{DEEPSPEED_FILE_KEYS, Sharding};
use crate::backends::{accelerate, processes};
use crate::read::Invocation;
use crate::recipe::builder::{JobBuilder, Nodes};
use crate::recipe::keys::Keys;
use crate::recipe::models::FoundModel;
use crate::recipe::tunables::{ChangeKind, divisors};

pub(super) const PRESETS: [&str; 6] =
    ["zero0", "zero1", "zero2", "zero2_offload", "zero3", "zero3_offload"];
pub(super) const SEQUENCE_PARALLEL: &str = "sequence_parallel_size";

pub(super) fn nodes(keys: &Keys<'_>, run: &Invocation) -> Result<Nodes, Refusal> {
    if run.is_launched_by("accelerate") {
        return accelerate::nodes(keys, run);
    }
    processes::stated(keys)?.map_or_else(|| processes::single(keys), Ok)
}

/// ms-swift's own arguments win over Accelerate's file.
fn is_sharded_by_accelerate(job: &JobBuilder<'_>) -> bool {
    let has_own = job.keys.is_set("deepspeed") || job.keys.is_set("fsdp");
    job.invocation.is_launched_by("accelerate") && !has_own
}

/// A flag of Accelerate's FSDP settings, which the `fsdp2` preset turns on.
pub(super) fn fsdp_flag(job: &JobBuilder<'_>, key: &str) -> Result<bool, Refusal> {
    if is_sharded_by_accelerate(job) { job.keys.flag(key) } else { Ok(true) }
}

/// The actor's sharding, and the key that chose it.
pub(super) fn find_sharding(
    job: &mut JobBuilder<'_>,
    has_adapter: bool,
) -> Result<(Sharding, &'static str), Refusal> {
    if !is_sharded_by_accelerate(job) {
        // DeepSpeed's versions differ in whether stage 0 keeps master weights. An adapter is in
        // fp32 under DDP, which comes to the same.
        if !has_adapter && job.keys.word("deepspeed")? == "zero0" {
            return Err(job.keys.unmodelled("deepspeed", "training every weight under stage 0"));
        }
        let sharding = preset_sharding(job.keys, "deepspeed")?;
        return Ok((sharding, if sharding.is_fsdp() { "fsdp" } else { "deepspeed" }));
    }
    let sharding = accelerate::find_sharding(job)?;
    if sharding.strategy == StrategyName::Fsdp1 {
        let key = "accelerate:fsdp_config.fsdp_version";
        return Err(job.keys.bad(key, "ms-swift takes only FSDP2"));
    }
    Ok((sharding, accelerate::KIND))
}

/// The sharding that the DeepSpeed preset or file at `key` gives, or else that of `--fsdp`.
pub(super) fn preset_sharding(keys: &Keys<'_>, key: &str) -> Result<Sharding, Refusal> {
    let preset = keys.word(key)?;
    let strategy = match preset.trim_end_matches("_offload") {
        "" => match keys.word("fsdp")?.as_str() {
            "" => StrategyName::Ddp,
            "fsdp2" if !keys.is_set("fsdp_config") => StrategyName::Fsdp2,
            _ => return Err(keys.unmodelled("fsdp", "FSDP settings other than the fsdp2 preset")),
        },
        "zero0" => StrategyName::Ddp,
        "zero1" => StrategyName::Zero1,
        "zero2" => StrategyName::Zero2,
        "zero3" => StrategyName::Zero3,
        _ if key == "deepspeed" => return Sharding::zero(keys, &DEEPSPEED_FILE_KEYS),
        _ => {
            let what = "a DeepSpeed file for the teacher, in place of a preset";
            return Err(keys.unmodelled(key, what));
        }
    };
    Ok(Sharding {
        streamed: preset == "zero3_offload",
        streamed_optimizer: preset.ends_with("_offload"),
        ..Sharding::of(strategy)
    })
}

/// Offers the presets that shard more than `sharding` does.
pub(super) fn offer_deepspeed_presets(job: &mut JobBuilder<'_>, sharding: Sharding) {
    if sharding.strategy == StrategyName::Zero3 {
        job.offer(ChangeKind::Layout, "deepspeed", ["zero3_offload"]);
    } else if !sharding.is_fsdp() {
        job.offer(ChangeKind::Layout, "deepspeed", ["zero2", "zero3", "zero3_offload"]);
    }
}

/// Offers the sizes that Ulysses alone can give, which need no other setting.
pub(super) fn offer_sequence_parallel(job: &mut JobBuilder<'_>, model: &FoundModel) {
    let most = common_divisor(job.gpus_per_node().into(), model.architecture.dimensions.kv_heads);
    job.offer(ChangeKind::Layout, SEQUENCE_PARALLEL, divisors(most).into_iter().rev());
}

/// Ulysses takes as much of `sequence_parallel_size` as divides the KV heads, and ring attention
/// the rest. Returns both sizes.
pub(super) fn ulysses_and_ring(keys: &Keys<'_>, model: &FoundModel) -> Result<(u32, u32), Refusal> {
    let size = keys.count(SEQUENCE_PARALLEL)?;
    let ulysses = common_divisor(size.into(), model.architecture.dimensions.kv_heads);
    let ulysses = u32::try_from(ulysses).unwrap_or(size).max(1);
    Ok((ulysses, size / ulysses))
}

/// Divides the tokens in the table of `id` among the ranks that share a micro-batch.
pub(super) fn set_sequence_parallel(
    job: &mut JobBuilder<'_>,
    id: ModelId,
    model: &FoundModel,
) -> Result<(), Refusal> {
    let (ulysses, ring) = ulysses_and_ring(job.keys, model)?;
    let table = job.table_mut(id);
    table.sequence_parallel = Some(ulysses);
    let share = |tokens: u64| tokens.div_ceil(ring.into());
    table.tokens = table.tokens.map(|all| Range { low: share(all.low), high: share(all.high) });
    job.set_parallel_key(id, SEQUENCE_PARALLEL);
    Ok(())
}
