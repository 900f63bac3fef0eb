//! From the pipeline stages of a job's models to its classes of rank.
//!
//! Models may have different numbers of stages. The classes are the fewest equal parts of a pool
//! within which no model changes its stage.

use std::sync::Arc;

use shardlock_model::spec::SizedModel;

use super::declared::Declared;
use super::model::Model;
use crate::error::{JobError, Key};
use crate::range::{End, Range};
use crate::ranks::{CLASSES_MAX, RankClass};

/// The classes of a job with `models`, where an embedder may have `given` its own.
pub(crate) fn classes(
    models: &[Model],
    given: Option<&[RankClass]>,
) -> Result<Vec<RankClass>, JobError> {
    let pipelined = || models.iter().filter(|it| it.megatron.is_some() && !it.stages.is_empty());
    let Some(first) = pipelined().next() else {
        return Ok(given.map_or_else(|| vec![RankClass::all()], <[_]>::to_vec));
    };
    if given.is_some() {
        let message = format!("the stages of `{}` are this job's classes of rank", first.name);
        return Err(JobError::new(message).help("give it no others"));
    }
    let count = class_count(models)?;
    let are_alike = pipelined().all(|model| model.stages.len() == count);
    let class = |index| {
        let stage_of = |model: &Model| model.stage_of(index, count);
        let name = if are_alike {
            format!("stage {index}")
        } else {
            let stages = pipelined().map(|it| format!("{} of {}", stage_of(it), it.name));
            format!("stage {}", stages.collect::<Vec<_>>().join(", "))
        };
        let specs = models.iter().map(|model| {
            let sized = model.stages.get(stage_of(model))?;
            Some(Range::from_fn(|end| sized.get(end).spec.clone()))
        });
        let specs: Arc<[_]> = specs.collect();
        RankClass::new(name, move |id, end, spec| {
            if let Some(Some(own)) = specs.get(id.index()) {
                spec.clone_from(own.get(end));
            }
        })
    };
    Ok((0..count).map(class).collect())
}

/// What `size` makes of an engine on each class of rank, since what it finds on its GPUs may decide
/// its pool. If all of those GPUs are alike, nothing.
pub(super) fn beside_each_stage(
    engine: &Declared<'_>,
    earlier: &[Model],
    size: impl Fn(&[Model]) -> Result<Range<SizedModel>, JobError>,
) -> Result<Vec<Range<SizedModel>>, JobError> {
    let is_neighbour = |model: &Model| model.sized.low.spec.pool == engine.pool_id;
    if !earlier.iter().any(|model| is_neighbour(model) && !model.stages.is_empty()) {
        return Ok(Vec::new());
    }
    let count = class_count(earlier)?;
    let mut seen: Vec<Model> = earlier.to_vec();
    let mut sized: Vec<Range<SizedModel>> = Vec::new();
    for class in 0..count {
        // Most stages hold the same state as the one before.
        let mut is_new = false;
        for model in &mut seen {
            if let Some(stage) = model.stages.get(model.stage_of(class, count)) {
                let differs = |end| stage.get(end).spec.sizes != model.sized.get(end).spec.sizes;
                is_new |= differs(End::Low) || differs(End::High);
                model.sized = stage.clone();
            }
        }
        let same = sized.last().filter(|_| !is_new).cloned();
        sized.push(same.map_or_else(|| size(&seen), Ok)?);
    }
    Ok(sized)
}

impl Model {
    fn stage_of(&self, class: usize, classes: usize) -> usize {
        class * self.stages.len() / classes
    }
}

/// The least number that every model's stages divide.
fn class_count(models: &[Model]) -> Result<usize, JobError> {
    let divides =
        |count: &usize| models.iter().all(|it| count.is_multiple_of(it.stages.len().max(1)));
    (1..=CLASSES_MAX).find(divides).ok_or_else(|| {
        let message = format!("these pipelines make more than {CLASSES_MAX} kinds of rank");
        Key::of(["models"]).error(message).help("give the models the same `pipeline_parallel`")
    })
}
