//! Megatron's settings, in whichever spelling a framework has for them.
//!
//! A recipe says where one model's settings are with a [`Spelling`], and [`describe`] writes them
//! into the job. [`offer`] then lets a plan change them in those same keys.

mod fields;
mod handles;
mod share;
mod spelling;
mod table;

use shardlock_core::{Divided, ModelId, Rule};
use shardlock_job::JobError;
use shardlock_job::file::StrategyName;
use shardlock_model::memory::megatron::{Config, LayerSplit};

pub(crate) use self::fields::{ARGUMENTS, Class, FIELDS};
pub(crate) use self::handles::{Handles, offer};
pub(crate) use self::share::LayerShare;
use self::spelling::Reader;
pub(crate) use self::spelling::Spelling;
use self::table::{Conflict, Draft, source_of};
use crate::Refusal;
use crate::recipe::builder::JobBuilder;
use crate::recipe::models::FoundModel;
use crate::recipe::tunables::Override;

/// What is done with a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    Trained,
    /// It has no optimizer, and recomputes nothing.
    Frozen,
}

/// How a model's ranks are divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub tp: u32,
    pub pp: u32,
    pub cp: u32,
    pub ep: u32,
    pub virtual_stages: u32,
    /// How many micro-batches are worked on side by side.
    pub data_parallel: u32,
}

/// Has Megatron run `model` as the launch says. What Megatron itself would stop at becomes a fault.
pub(crate) fn describe(
    job: &mut JobBuilder<'_>,
    id: ModelId,
    model: &FoundModel,
    spelling: &Spelling,
    work: Work,
) -> Result<Layout, Refusal> {
    let reader = Reader { keys: job.keys, spelling };
    reader.audit()?;
    let Draft { table, conflicts, .. } = Draft::read(reader, &model.architecture, work)?;
    for Conflict { message, name, value } in conflicts {
        let Some(handle) = reader.handles(name).into_iter().next() else {
            return Err(reader.bad(name, message));
        };
        job.add_conflict(message.to_owned(), Override { value: value.to_owned(), ..handle });
    }
    let ranks = spelling.ranks.unwrap_or_else(|| ranks_of(job, id));
    let config = table
        .config(&model.architecture, ranks, work == Work::Trained)
        .map_err(|error| in_own_key(reader, &error))?;
    blame_division(job, id, reader, model, &config);

    let own = job.table_mut(id);
    own.strategy = Some(StrategyName::Megatron);
    own.megatron = Some(table);
    let Config { tp, pp, cp, ep, virtual_stages, .. } = config;
    Ok(Layout { tp, pp, cp, ep, virtual_stages, data_parallel: config.data_parallel() })
}

/// The GPUs of the model's pool, or else those that no pool has taken.
fn ranks_of(job: &mut JobBuilder<'_>, id: ModelId) -> u32 {
    let pool = job.table_mut(id).pool.clone();
    let pools = &job.out.file.pools;
    let taken = pools.values().fold(0, |taken: u32, pool| taken.saturating_add(pool.gpus));
    let own = pool.and_then(|name| pools.get(&name)).map(|pool| pool.gpus);
    own.unwrap_or(job.gpus().saturating_sub(taken)).max(1)
}

/// An error in the table, as one in the setting that its key comes from.
fn in_own_key(reader: Reader<'_>, error: &JobError) -> Refusal {
    let key = error.key().map(ToString::to_string).unwrap_or_default();
    reader.bad(source_of(key.rsplit('.').next().unwrap_or_default()), error.message())
}

/// Names the size that is at fault in the first count that does not divide.
fn blame_division(
    job: &mut JobBuilder<'_>,
    id: ModelId,
    reader: Reader<'_>,
    model: &FoundModel,
    config: &Config,
) {
    const TP: &str = "tensor_model_parallel_size";
    const PP: &str = "pipeline_model_parallel_size";
    const EP: &str = "expert_model_parallel_size";
    let divisions = config.divisions(&model.architecture);
    let Some(uneven) = divisions.iter().find(|division| !division.divides()) else {
        return job.set_parallel_key(id, &reader.key_of(TP));
    };
    let etp = if config.etp == config.tp { TP } else { "expert_tensor_parallel_size" };
    let suspects: &[(&str, u32)] = match uneven.what {
        Divided::Ranks if uneven.among == config.model_ranks() => {
            &[("context_parallel_size", config.cp), (PP, config.pp), (TP, config.tp)]
        }
        Divided::Ranks => &[(EP, config.ep), (etp, config.etp), (PP, config.pp)],
        Divided::Experts => &[(EP, config.ep)],
        Divided::Layers => {
            &[("virtual_pipeline_model_parallel_size", config.virtual_stages), (PP, config.pp)]
        }
        Divided::Width if uneven.among != config.tp => &[(etp, config.etp)],
        _ => &[(TP, config.tp)],
    };
    let (name, size) = suspects.iter().copied().find(|(_, size)| *size > 1).unwrap_or((TP, 1));
    job.set_parallel_key(id, &reader.key_of(name));

    // The largest smaller size with which this count divides, where nothing else depends on it.
    let rest = uneven.among / size.max(1);
    let divides = |smaller: &u32| uneven.count.is_multiple_of(rest.saturating_mul(*smaller));
    let is_even = matches!(config.split, LayerSplit::Even { .. });
    let smaller = (1..size.min(1024)).rev().find(divides).filter(|_| name != PP || is_even);
    if let Some(smaller) = smaller {
        for handle in reader.handles(name) {
            let cure = Override { value: smaller.to_string(), ..handle };
            job.out.cures.push((Rule::Indivisible, cure));
        }
    }
}
