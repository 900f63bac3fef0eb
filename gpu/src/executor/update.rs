//! `clip` and `step`.

use shardlock_core::{ModelId, Part};
use shardlock_model::Dtype;

use super::Executor;
use super::active::ActiveTransition;
use super::arena::HostBytes;
use super::link::Region;
use super::store::PartCopy;
use super::training::{Clip, MaxNorm, Window};
use super::window::{Operand, sweep};
use crate::device::AdamWState;
use crate::error::Result;

impl Executor {
    /// Finds the scale. No gradient is rewritten, so clipping costs one read and no memory.
    pub(super) fn clip(&mut self, active: &ActiveTransition<'_>, model: ModelId) -> Result<()> {
        let PartCopy { layout, rank, region } =
            self.stores.get(model.part(Part::Grads))?.shard()?;
        let link = &self.link;
        let training = &mut self.models[model.index()].training;
        let operand = Operand { region, dtype: Dtype::F32, is_new: false, is_written: false };
        let mut ours = 0.0;
        let measured =
            sweep(link, layout.elements(), [operand], active.scratch, |offsets, [gradients]| {
                let figure = training.clip.measure(
                    &link.card,
                    &Window { layout, rank, offsets },
                    gradients,
                )?;
                ours = training.clip.join(ours, figure);
                Ok(())
            });
        let figures = self.peers.share(self.topology.mesh(model).shards, ours);
        let norm = norm(&*training.clip, &measured.and(figures)?, training.state.scale);
        if norm.is_finite() {
            training.state.scale *= training.clip.scale(norm);
        }
        training.state.norm = Some(norm);
        Ok(())
    }

    pub(super) fn step(&mut self, active: &ActiveTransition<'_>, model: ModelId) -> Result<()> {
        let PartCopy { layout, rank, region: params } =
            self.stores.get(self.trained_part(model))?.shard()?;
        let grads = self.stores.get(model.part(Part::Grads))?.shard()?.region;
        let moments = self.stores.get(model.part(Part::Optimizer))?.shard()?.region;
        let is_new =
            active.changes.iter().any(|it| it.part.part == Part::Optimizer && !it.from.exists());
        let link = &self.link;
        let training = &mut self.models[model.index()].training;
        if is_new {
            training.state.progress.steps = 0;
        }
        if !training.state.norm.is_some_and(f64::is_finite) {
            training.state.progress.skipped += 1;
            return if is_new { link.zero(moments) } else { Ok(()) };
        }
        let elements = layout.elements();
        let dtype = layout.dtype();
        let operand =
            |region, dtype, is_new, is_written| Operand { region, dtype, is_new, is_written };
        let moment = |range| {
            moments.elements(range, Dtype::F32).map(|it| operand(it, Dtype::F32, is_new, true))
        };
        let params = operand(params, dtype, false, true);
        let grads = operand(grads, Dtype::F32, false, false);
        let operands = [params, grads, moment(0..elements)?, moment(elements..2 * elements)?];
        let step = training.state.next_step(training.state.progress.steps);
        training.state.progress.steps = step.step;
        sweep(
            link,
            elements,
            operands,
            active.scratch,
            |offsets, [params, grads, mean, variance]| {
                let state = AdamWState { params: params.floats(dtype), grads, mean, variance };
                (training.step)(&link.card, &Window { layout, rank, offsets }, state, &step)
            },
        )
    }

    /// Before a step writes anything: checks its settings, and finds the norm if no clip has, so
    /// that gradients which are not finite are never applied.
    pub(super) fn validate_step(&mut self, model: ModelId) -> Result<()> {
        let PartCopy { layout, rank, region } =
            self.stores.get(model.part(Part::Grads))?.shard()?;
        let state = &mut self.models[model.index()].training.state;
        if state.norm.is_none() {
            let window = Window { layout, rank, offsets: 0..layout.elements() };
            let ours = match region {
                Region::Card(span) => MaxNorm(0.0).measure(&self.link.card, &window, span),
                Region::Host { bytes, .. } => squares_on_host(bytes),
            };
            let shards = self.topology.mesh(model).shards;
            let figures = self.peers.share(shards, ours.clone().unwrap_or_default());
            state.norm = Some(norm(&MaxNorm(0.0), &ours.and(figures)?, state.scale));
        }
        Ok(state.next_step(0).factors().map(drop)?)
    }
}

/// The norm of the true gradients. It has to fit an `f32`, as it does in PyTorch.
fn norm(clip: &dyn Clip, figures: &[f64], scale: f32) -> f64 {
    let joined = figures.iter().fold(0.0, |joined, &figure| clip.join(joined, figure));
    let norm = clip.norm(joined) * f64::from(scale);
    if norm > f64::from(f32::MAX) { f64::INFINITY } else { norm }
}

/// Reading streamed gradients where they lie spares them a trip over the link.
fn squares_on_host(bytes: &HostBytes) -> Result<f64> {
    // With one running sum, each addition would wait for the last.
    let mut sums = [0.0; 16];
    bytes.read(0..bytes.len(), |_, bytes| {
        for values in bytes.as_chunks().0.chunks(sums.len()) {
            for (sum, &value) in sums.iter_mut().zip(values) {
                *sum += f64::from(f32::from_ne_bytes(value)).powi(2);
            }
        }
        Ok(())
    })?;
    Ok(sums.iter().sum())
}
