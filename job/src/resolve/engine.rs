//! From the keys of an inference engine to its settings and its spec.

use shardlock_core::limits::LAG_MAX;
use shardlock_core::{Bytes, ModelSpec};
use shardlock_model::Architecture;
use shardlock_model::memory::{EngineSettings, Settings, Term};
use shardlock_model::spec::{CostKind, End, EnginePurpose, SizedModel, charged_bytes};

use super::count::positive;
use super::declared::Declared;
use super::model::{Model, ModelKind};
use super::startup::Found;
use super::{savings, sglang};
use crate::error::JobError;
use crate::range::Range;
use crate::words::suggest;

/// With no `max_length`, a KV pool must still hold one of vLLM's blocks.
const KV_BLOCK_TOKENS: u64 = 16;

/// An engine that generates for `actor`, or with none, a reward or teacher server.
///
/// `found` is what the schedule has put on its GPUs when it starts, once that is known.
pub(super) fn resolve(
    declared: &Declared<'_>,
    actor: Option<&Declared<'_>>,
    architecture: &Architecture,
    earlier: &[Model],
    found: Option<Range<Found>>,
) -> Result<(ModelKind, Range<SizedModel>), JobError> {
    let Declared { table, key, .. } = declared;
    if table.max_lag > Some(LAG_MAX) {
        return Err(key.name("max_lag").error(format!("`max_lag` is at most {LAG_MAX}")));
    }
    let mut settings = settings(declared, actor)?;
    let mut fractions = [settings.memory_fraction; 2];
    if declared.is_sglang() {
        sglang::apply(declared, architecture, &mut settings)?;
        // The floor of a pool that has no trainer is the engine's own process.
        settings.own_process = table.own_process.unwrap_or(declared.has_trainer_beside);
        if table.memory_fraction.is_none() {
            fractions = settings.sglang_fractions(architecture);
            settings.memory_fraction = fractions[1];
        }
    }
    let charged_for = charged_for(declared, earlier)?;
    let pinning = pinning_actor(declared, actor, earlier)?;
    let purpose = match actor {
        Some(actor) => EnginePurpose::Rollout(actor.id),
        None => EnginePurpose::Server(declared.role),
    };
    let sized = Range::try_from_fn(|end| {
        let pool = declared.pool.at(end);
        let mut settings = settings;
        let lasting = |wanted: Term| -> Bytes {
            let neighbours = earlier.iter().map(|model| model.sized.get(end));
            let neighbours = neighbours.filter(|model| model.spec.pool == declared.pool_id);
            neighbours.map(|model| model.lasting_bytes(wanted)).sum()
        };
        settings.arrives_later = [Term::GatheredRoot, Term::Optimizer, Term::PersistentWeights]
            .map(lasting)
            .into_iter()
            .sum();
        if let Some(models) = &charged_for {
            let floor = pool.floor + lasting(Term::PinnedSegments);
            settings.charged = charged_bytes(floor, models.iter().copied());
        }
        if declared.is_sglang() && charged_for.is_none() {
            let found = found.map(|found| found.at(end));
            // With no schedule yet, it may start before the trainer, and so take its largest pool.
            let least = if declared.has_trainer_beside { Bytes::ZERO } else { pool.floor };
            settings.charged = found.map_or(least, |found| found.fullest);
            let checks = table.sglang.as_ref().and_then(|it| it.checks_balance) != Some(false);
            let uneven = found.filter(|found| checks && found.emptiest < found.fullest);
            settings.sglang.emptiest_gpu = uneven.map(|found| found.emptiest);
        }
        let size = |settings: &EngineSettings| {
            SizedModel::engine(purpose, architecture, settings, pool.allocator, end)
                .map_err(|error| declared.blame(error))
        };
        let mut sized = size(&settings)?;
        if end == End::Low && fractions[0] < fractions[1] {
            // It starts if its largest fraction is enough, and may then take only its smallest.
            let share = sized.spec.share;
            sized = size(&settings.with(|it| it.memory_fraction = fractions[0]))?;
            sized.spec.share = share;
        }
        if end == End::Low && table.may_ignore_charge == Some(true) {
            sized.spec.share = size(&settings.with(|it| it.charged = Bytes::ZERO))?.spec.share;
        }
        if let (End::High, Some((architecture, settings))) = (end, pinning) {
            sized.add_optimizer_segment(architecture, settings);
        }
        sized.spec.max_lag = table.max_lag.unwrap_or(0);
        sized.spec.floor += table.floor.unwrap_or_default().at(end).0;
        if let Some(actor) = actor
            && actor.table.master_stays == Some(true)
            && actor.pool_id == declared.pool_id
        {
            match earlier.get(actor.id.index()).filter(|model| model.megatron.is_some()) {
                Some(model) => {
                    // SGLang is not sized beside each stage in turn, so it takes the largest.
                    let stages = model.stages.iter().filter(|_| declared.is_sglang());
                    let masters =
                        stages.chain([&model.sized]).map(|it| master_weights(it.get(end)));
                    let master = masters.max().unwrap_or_default();
                    sized.add(CostKind::Generate, Term::MasterWeights, master);
                }
                None => {
                    let shards = actor.table.shards.unwrap_or(pool.ranks);
                    sized.add_master_weights(architecture, shards, end);
                }
            }
        }
        Ok(sized)
    })?;
    Ok((ModelKind::Engine(settings), sized))
}

/// The master weights that a stage under Megatron leaves on the GPU while its engine generates.
fn master_weights(stage: &SizedModel) -> Bytes {
    let terms = stage.buffer_terms(CostKind::Generate).into_iter();
    terms.filter(|(term, _)| *term == Term::MasterWeights).map(|(_, bytes)| bytes).sum()
}

fn settings(
    declared: &Declared<'_>,
    actor: Option<&Declared<'_>>,
) -> Result<EngineSettings, JobError> {
    let Declared { table, key, .. } = declared;
    let mut settings = EngineSettings::default();
    let fraction = table.memory_fraction.unwrap_or(settings.memory_fraction);
    if !(fraction > 0.0 && fraction <= 1.0) {
        let message = format!("{fraction} is not a fraction of the GPU");
        let error = key.name("memory_fraction").error(message);
        return Err(error.help("write a number above 0 and up to 1, such as 0.6"));
    }
    let sync_bucket = table.sync_bucket.or(actor.and_then(|actor| actor.table.sync_bucket));
    settings.kind = table.engine.map_or(settings.kind, Into::into);
    settings.dtype = declared.dtype();
    settings.tensor_parallel =
        positive(table.tensor_parallel, &key.name("tensor_parallel"))?.unwrap_or(1);
    settings.card = declared.pool.low.capacity.unwrap_or(Bytes::MAX);
    settings.memory_fraction = fraction;
    settings.batched_tokens = table.batched_tokens.unwrap_or(0);
    settings.sequences = table.batched_sequences.unwrap_or(settings.sequences);
    let adapted = actor.filter(|_| table.adapter_slot != Some(false));
    settings.lora_rank = adapted.map_or(0, Declared::own_rank);
    settings.fraction_of_free = table.fraction_of_free == Some(true);
    settings.encoded_tokens = table.encoded_tokens.unwrap_or(0);
    settings.fp8_kv = table.fp8_kv == Some(true);
    settings.expert_ranks = positive(table.expert_ranks, &key.name("expert_ranks"))?;
    if let Some(ranks) = settings.expert_ranks
        && !(ranks.is_multiple_of(settings.tensor_parallel)
            && declared.pool.low.ranks.is_multiple_of(ranks))
    {
        let error = key.name("expert_ranks").error(format!("{ranks} ranks cannot share experts"));
        return Err(
            error.help("write a multiple of `tensor_parallel` that divides the pool's GPUs")
        );
    }
    settings.draft_tokens = positive(table.draft_tokens, &key.name("draft_tokens"))?.map(u64::from);
    settings.expert_parallel = table.expert_parallel == Some(true);
    settings.quantization = savings::quantization(declared)?;
    settings.sync_bucket = sync_bucket.unwrap_or_default().0;
    settings.max_length = Some(table.max_length.unwrap_or(KV_BLOCK_TOKENS));
    settings.own_process = table.own_process == Some(true);
    settings.cuda_graphs = table.cuda_graphs == Some(true);
    settings.version = table.engine_version;
    settings.never_sleeps = table.never_sleeps == Some(true);
    Ok(settings)
}

/// The models that `charged_for` names, if that key is given.
fn charged_for<'m>(
    declared: &Declared<'_>,
    earlier: &'m [Model],
) -> Result<Option<Vec<&'m ModelSpec>>, JobError> {
    let find = |name: &String| {
        let model = earlier.iter().find(|model| model.name == *name).ok_or_else(|| {
            let message = format!("no earlier model is called `{name}`");
            let known = suggest(name, earlier.iter().map(|model| model.name.as_str()));
            declared.key.name("charged_for").error(message).help(known)
        })?;
        Ok(&model.sized.low.spec)
    };
    declared.table.charged_for.as_ref().map(|names| names.iter().map(find).collect()).transpose()
}

/// The actor whose optimizer pins a segment beside the engine, with its settings at the high end.
fn pinning_actor<'a>(
    declared: &Declared<'_>,
    actor: Option<&Declared<'_>>,
    earlier: &'a [Model],
) -> Result<Option<(&'a Architecture, &'a Settings)>, JobError> {
    if declared.table.optimizer_pins_segment != Some(true) {
        return Ok(None);
    }
    let actor = actor.filter(|actor| actor.pool_id == declared.pool_id);
    match actor.and_then(|actor| earlier.get(actor.id.index())) {
        Some(Model { architecture, kind: ModelKind::Trainer { settings, .. }, .. }) => {
            Ok(Some((architecture, &settings.high)))
        }
        _ => {
            let key = declared.key.name("optimizer_pins_segment");
            let error = key.error("no earlier model on this engine's GPUs is its actor");
            Err(error.help("put the actor's table above the engine's, or leave the key out"))
        }
    }
}
