//! From a job to what the executor is told.

use std::sync::Arc;

use shardlock_core::{Bytes, Spec};
use shardlock_gpu::{Initial, Model, Setup, Source};
use shardlock_job::source::show_progress;
use shardlock_job::{End, Job, ModelKind};

use super::generated::Generated;
use crate::output::BadInput;

/// A job file has no `lora_alpha`, since no size depends on it. This is an alpha of twice the rank.
const LORA_SCALE: f32 = 2.0;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(super) enum Weights {
    /// Each model's weight files, downloaded if need be
    #[default]
    Source,
    /// Random values of the same shapes
    Generated,
}

/// Whatever the weight files hold in vain is added to the job's notes.
pub(super) fn of(job: &mut Job, weights: Weights, granule: Bytes) -> Result<Setup, BadInput> {
    let mut spec = without_floors(job.spec(End::Low));
    for pool in &mut spec.pools {
        pool.granule = granule;
    }
    let mut progress = show_progress();
    let mut models = Vec::new();
    for model in &job.models {
        let architecture = (*model.architecture).clone();
        let source: Arc<dyn Source> = match weights {
            Weights::Source => {
                let checkpoint = model.source.checkpoint(&architecture, &mut progress)?;
                // A value head replaces the head of the language model that it starts from.
                let mut unused = checkpoint.unused().iter();
                if let Some(tensor) = unused
                    .find(|name| !(architecture.value_head && name.ends_with("lm_head.weight")))
                {
                    let name = &model.name;
                    job.notes.push(format!("the files of `{name}` hold tensors, such as {tensor:?}, that its config has no place for"));
                }
                Arc::new(checkpoint)
            }
            Weights::Generated => Arc::new(Generated::new()),
        };
        models.push(match &model.kind {
            ModelKind::Trainer { settings, adapter_ranks, clip } => {
                let mut model = Model::new(architecture, &settings.low, source);
                let adapter = |(&rank, seed)| (rank, Arc::new(Initial(seed)) as _);
                model.adapters = adapter_ranks.iter().zip(0..).map(adapter).collect();
                model.lora_scale = Some(LORA_SCALE);
                model.clip = clip.map(|norm| norm as f32);
                model
            }
            ModelKind::Engine(settings) => {
                Model::engine(&Model::new(architecture, &Default::default(), source), settings)
            }
        });
    }
    Ok(Setup::new(spec, job.names.clone(), models))
}

/// The most that a pass gathers at once, which is all of its working memory that a rehearsal touches.
pub(super) fn largest_unit(job: &Job) -> Bytes {
    let of = |model: &shardlock_job::Model| match &model.kind {
        ModelKind::Trainer { settings, .. } => {
            let units = model.architecture.units.iter();
            units.map(|unit| settings.low.compute.bytes(unit.parameters())).max()
        }
        ModelKind::Engine(_) => None,
    };
    job.models.iter().filter_map(of).max().unwrap_or_default()
}

/// Floors are the driver's and other libraries', so no allocator of ours can measure them.
pub(super) fn without_floors(spec: &Spec) -> Spec {
    let mut spec = spec.clone();
    for pool in &mut spec.pools {
        pool.floor = Bytes::ZERO;
    }
    for model in &mut spec.models {
        model.floor = Bytes::ZERO;
    }
    spec
}
