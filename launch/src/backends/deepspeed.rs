//! The buckets and thresholds of DeepSpeed's `zero_optimization`.

use shardlock_core::ModelId;
use shardlock_job::file::{StrategyName, ZeroTable};

use super::sharding::Sharding;
use crate::Refusal;
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::models::FoundModel;

const SECTION: &str = "deepspeed:zero_optimization";
const RATIO: &str = "deepspeed:zero_optimization.offload_optimizer.ratio";
/// The bucket in ms-swift's presets for stages 1 and 2.
const PRESET_BUCKET: u64 = 200_000_000;
/// More elements than any model has, and the most that a job file can say.
const ELEMENTS_MAX: u64 = 1 << 62;

/// What Transformers puts in place of `auto`, for a model of some width.
struct Automatic {
    reduce_bucket: u64,
    prefetch_bucket: u64,
    persistence_threshold: u64,
}

/// Gives a model under ZeRO the sizes of the launch's DeepSpeed file or preset.
pub(super) fn describe(
    job: &mut JobBuilder<'_>,
    id: ModelId,
    model: &FoundModel,
    sharding: Sharding,
    is_trained: bool,
) -> Result<(), Refusal> {
    let keys = job.keys;
    let hidden = model.architecture.dimensions.hidden;
    let square = hidden.saturating_mul(hidden).min(ELEMENTS_MAX);
    let automatic = Automatic {
        reduce_bucket: square,
        prefetch_bucket: square / 10 * 9,
        persistence_threshold: hidden.saturating_mul(10).min(ELEMENTS_MAX),
    };
    let has_file = keys.settings.under(SECTION).next().is_some();
    let mut table = ZeroTable::default();
    if has_file {
        table = read_file(keys, &automatic)?;
        table.offload_ratio = offload_ratio(keys, sharding)?.filter(|_| is_trained);
    } else if keys.is_set("deepspeed") && sharding.strategy == StrategyName::Zero3 {
        table.reduce_bucket_size = Some(automatic.reduce_bucket);
        table.prefetch_bucket_size = Some(automatic.prefetch_bucket);
        table.param_persistence_threshold = Some(automatic.persistence_threshold);
    } else if keys.is_set("deepspeed") {
        table.reduce_bucket_size = Some(PRESET_BUCKET);
    }
    job.table_mut(id).zero = Some(table);
    Ok(())
}

fn read_file(keys: &Keys<'_>, automatic: &Automatic) -> Result<ZeroTable, Refusal> {
    // DeepSpeed takes the keys of stage 3 with that prefix or without.
    let given = |name: &str| {
        let spellings = [format!("{SECTION}.stage3_{name}"), format!("{SECTION}.{name}")];
        spellings.into_iter().find(|key| keys.is_set(key))
    };
    let size = |name, auto| given(name).map(|key| elements(keys, &key, auto)).transpose();
    let flag = |name| given(name).map(|key| keys.flag(&key)).transpose();
    let mut table = ZeroTable::default();
    table.reduce_bucket_size = size("reduce_bucket_size", Some(automatic.reduce_bucket))?;
    table.prefetch_bucket_size = size("prefetch_bucket_size", Some(automatic.prefetch_bucket))?;
    table.param_persistence_threshold =
        size("param_persistence_threshold", Some(automatic.persistence_threshold))?;
    table.model_persistence_threshold = size("model_persistence_threshold", None)?;
    table.sub_group_size = size("sub_group_size", None)?;
    table.max_live_parameters = size("max_live_parameters", None)?;
    table.max_reuse_distance = size("max_reuse_distance", None)?;
    table.overlap_comm = flag("overlap_comm")?;
    table.contiguous_gradients = flag("contiguous_gradients")?;
    Ok(table)
}

/// A size, which is often written as `1e9` and may be far more than a count.
fn elements(keys: &Keys<'_>, key: &str, automatic: Option<u64>) -> Result<u64, Refusal> {
    let word = keys.word(key)?;
    let number = word.parse().ok().filter(|number: &f64| *number >= 0.0);
    // The cast saturates.
    let written = number.map(|number| (number as u64).min(ELEMENTS_MAX));
    let size = written.or(automatic.filter(|_| word == "auto"));
    size.ok_or_else(|| keys.bad(key, "expected a number of elements, such as 5e8"))
}

/// The part of the optimizer that is on the host, if that is not all of an offloaded one.
fn offload_ratio(keys: &Keys<'_>, sharding: Sharding) -> Result<Option<f64>, Refusal> {
    let ratio = if keys.is_set(RATIO) { keys.number(RATIO)? } else { 1.0 };
    if !(0.0..=1.0).contains(&ratio) {
        return Err(keys.bad(RATIO, "expected a fraction from 0 to 1"));
    }
    if ratio < 1.0 && sharding.strategy != StrategyName::Zero3 {
        return Err(keys.bad(RATIO, "DeepSpeed offloads a part of the optimizer only at stage 3"));
    }
    Ok((ratio < 1.0 && sharding.streamed_optimizer).then_some(ratio))
}
