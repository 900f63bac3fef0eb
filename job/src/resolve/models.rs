//! From the `[models]` tables to models with their sizes at both ends.

use shardlock_core::limits::MODELS_MAX;
use shardlock_core::{ModelId, Names};
use shardlock_model::memory::Term;
use shardlock_model::spec::{CostKind, SizedModel};

use super::cluster::Cluster;
use super::declared::Declared;
use super::engine;
use super::library::Library;
use super::model::Model;
use super::process;
use super::stages::beside_each_stage;
use super::startup::Found;
use super::trainer::Trainer;
use crate::error::{JobError, Key};
use crate::file::JobFile;
use crate::range::{End, Range};

pub(crate) fn resolve(
    file: &JobFile,
    cluster: &Cluster,
    library: &Library,
    names: &mut Names,
    notes: &mut Vec<String>,
) -> Result<Vec<Model>, JobError> {
    if !(1..=MODELS_MAX).contains(&file.models.len()) {
        let message = format!("a job has 1 to {MODELS_MAX} models, not {}", file.models.len());
        return Err(Key::of(["models"]).error(message));
    }
    let all = Declared::all(file, cluster, names)?;
    let mut models = Vec::new();
    for declared in &all {
        declared.refuse_foreign_keys()?;
        let (source, architecture) = declared.find(&all, library)?;
        let trainer = Trainer { declared, batch: &file.batch, architecture: &architecture };
        let mut megatron = None;
        let mut stages = Vec::new();
        let (kind, mut sized) = if declared.is_engine() {
            let actor = declared.actor(&all)?;
            let resolve =
                |earlier: &[Model]| engine::resolve(declared, actor, &architecture, earlier, None);
            if !declared.is_sglang() || declared.table.charged_for.is_some() {
                stages = beside_each_stage(declared, &models, |earlier| Ok(resolve(earlier)?.1))?;
            }
            resolve(&models)?
        } else if declared.is_megatron() {
            let resolved = trainer.resolve_megatron(&models, names, notes)?;
            (megatron, stages) = (Some(resolved.config), resolved.stages);
            (resolved.kind, resolved.first)
        } else {
            trainer.resolve(&all, library, names, notes)?
        };
        for sized in stages.iter_mut().chain([&mut sized]) {
            apply_common_keys(declared, &mut sized.low, End::Low);
            apply_common_keys(declared, &mut sized.high, End::High);
            process::apply(declared, &all, &mut sized.low, End::Low)?;
            process::apply(declared, &all, &mut sized.high, End::High)?;
        }
        let name = declared.name.to_owned();
        models.push(Model { name, source, architecture, kind, megatron, sized, stages });
    }
    Ok(models)
}

/// Sizes the engine `id` again, now that it is known what it has `found` on each class of rank.
pub(crate) fn resize_engine(
    file: &JobFile,
    cluster: &Cluster,
    models: &mut [Model],
    id: ModelId,
    found: &[Range<Found>],
) -> Result<(), JobError> {
    let all = Declared::all(file, cluster, &mut Names::default())?;
    let has_stages = models.iter().any(|it| it.megatron.is_some() && !it.stages.is_empty());
    let (earlier, rest) = models.split_at_mut(id.index().min(models.len()));
    let (Some(declared), Some(model)) = (all.get(id.index()), rest.first_mut()) else {
        return Ok(());
    };
    if declared.table.charged_for.is_some() {
        return Ok(());
    }
    let actor = declared.actor(&all)?;
    let mut stages: Vec<Range<SizedModel>> = Vec::new();
    for (class, &own) in found.iter().enumerate() {
        // Most stages hold the same as an earlier one.
        let same = found.iter().take(class).position(|other| *other == own);
        let sized = match same.and_then(|index| stages.get(index)) {
            Some(sized) => sized.clone(),
            None => {
                let (_, mut sized) =
                    engine::resolve(declared, actor, &model.architecture, earlier, Some(own))?;
                apply_common_keys(declared, &mut sized.low, End::Low);
                apply_common_keys(declared, &mut sized.high, End::High);
                sized
            }
        };
        stages.push(sized);
    }
    // An embedder's own classes all start from one size, which must be the largest.
    let pool = |sized: &&Range<SizedModel>| sized.high.spec.sizes.kv;
    let first = if has_stages { stages.first() } else { stages.iter().max_by_key(pool) };
    if let Some(first) = first {
        model.sized = first.clone();
    }
    if has_stages && found.iter().any(|it| Some(it) != found.first()) {
        model.stages = stages;
    }
    Ok(())
}

/// Applies the keys that mean the same for an engine and for a model in the trainer.
fn apply_common_keys(declared: &Declared<'_>, sized: &mut SizedModel, end: End) {
    let table = declared.table;
    sized.spec.pool = declared.pool_id;
    sized.spec.derived_buffers = table.derived_buffers == Some(true);
    // An engine runs a `forward` as it does a `generate`.
    let extra_forward =
        if declared.is_engine() { table.extra_generate } else { table.extra_forward };
    for (work, extra) in [
        (CostKind::Forward, extra_forward),
        (CostKind::Backward, table.extra_backward),
        (CostKind::Sync, table.extra_sync),
        (CostKind::SyncAdapter, table.extra_sync),
        (CostKind::Generate, table.extra_generate),
    ] {
        sized.add(work, Term::Declared, extra.unwrap_or_default().at(end).0);
    }
}
