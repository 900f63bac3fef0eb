//! How one model is clipped and stepped. Each model has its own, so none can get another's.

use std::ops::Range;

use shardlock_model::Dtype;
use shardlock_model::layout::{Layout, Run};

use crate::device::{AdamW, AdamWState, Card, Span, Stream, clip_coefficient};
use crate::error::Result;
use crate::progress::{Hyperparameters, Progress};

/// The optimizer, clipping and progress of one trained model, from
/// [`Executor::training`](super::Executor::training). Give every rank the same.
pub struct Training {
    pub(super) state: TrainingState,
    pub(super) clip: Box<dyn Clip>,
    /// The trainer has set a clip, which the machine has to be told of.
    pub(super) has_own_clip: bool,
    pub(super) step: Box<dyn Step>,
}

/// What is put back when a transition fails.
#[derive(Clone, Debug)]
pub(super) struct TrainingState {
    pub progress: Progress,
    /// The true gradients are the stored ones times this. The step applies it as it reads them.
    pub scale: f32,
    /// The norm of the gradients before they were last clipped, unless they have changed since.
    pub norm: Option<f64>,
}

/// A range of one rank's shard. It is all of it, unless the model is streamed.
#[derive(Clone, Debug)]
pub struct Window<'a> {
    pub(super) layout: &'a Layout,
    pub(super) rank: u32,
    pub(super) offsets: Range<u64>,
}

impl<'a> Window<'a> {
    /// The tensors that [`Run::tensor`] indexes.
    pub fn layout(&self) -> &'a Layout {
        self.layout
    }

    /// What lies in it, with offsets from its start. The rest is padding, and zero.
    pub fn runs(&self) -> impl Iterator<Item = Run> + use<'a> {
        let start = self.offsets.start;
        let runs = self.layout.runs(self.rank, self.offsets.clone());
        runs.map(move |run| Run { at: run.at - start, ..run })
    }
}

/// Finds one factor for all of a model's gradients. Work goes on [`Stream::Compute`].
pub trait Clip: Send {
    /// A figure for the fp32 `gradients` of one window: by default, the sum of their squares.
    fn measure(&mut self, card: &Card, _window: &Window<'_>, gradients: Span<'_>) -> Result<f64> {
        Ok(card.sum_squares(Stream::Compute, &[gradients.floats(Dtype::F32)])?)
    }

    /// Joins the figures of two windows or ranks, starting from zero.
    fn join(&self, a: f64, b: f64) -> f64 {
        a + b
    }

    /// The norm, from the figure for the whole model. If it is not finite, the step is skipped.
    fn norm(&self, joined: f64) -> f64 {
        joined.sqrt()
    }

    /// What to multiply gradients of this finite `norm` by.
    fn scale(&mut self, norm: f64) -> f32;
}

/// `torch.nn.utils.clip_grad_norm_` with this limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MaxNorm(pub f32);

impl Clip for MaxNorm {
    fn scale(&mut self, norm: f64) -> f32 {
        clip_coefficient(norm as f32, self.0)
    }
}

/// Updates one window of parameters in place, with work on [`Stream::Compute`].
///
/// The two moments are the optimizer's to use as it likes. The gradients are not yet multiplied by
/// [`AdamW::grad_scale`].
pub trait Step: FnMut(&Card, &Window<'_>, AdamWState<'_>, &AdamW) -> Result<()> + Send {}

impl<F: FnMut(&Card, &Window<'_>, AdamWState<'_>, &AdamW) -> Result<()> + Send> Step for F {}

impl Training {
    pub(super) fn new(clip: Option<f32>) -> Self {
        fn adamw(card: &Card, _: &Window<'_>, state: AdamWState<'_>, step: &AdamW) -> Result<()> {
            Ok(card.adamw(Stream::Compute, state, step)?)
        }
        Self {
            state: TrainingState::at(Progress::default()),
            has_own_clip: false,
            clip: Box::new(MaxNorm(clip.unwrap_or(f32::INFINITY))),
            step: Box::new(adamw),
        }
    }

    /// The settings and counts that are saved with the model.
    pub fn progress(&mut self) -> &mut Progress {
        &mut self.state.progress
    }

    /// The norm of all gradients, before clipping, that the last `clip` or `step` found.
    pub fn norm(&self) -> Option<f64> {
        self.state.norm
    }

    /// What the stored gradients are yet to be multiplied by: `clip` only finds this factor, and
    /// `step` applies it. A declared phase that reads them after a `clip` has to apply it too.
    pub fn gradient_scale(&self) -> f32 {
        self.state.scale
    }

    /// Replaces what `clip` does. From now on, a step without a clip is refused.
    pub fn set_clip(&mut self, clip: impl Clip + 'static) {
        self.clip = Box::new(clip);
        self.has_own_clip = true;
    }

    /// Replaces AdamW.
    pub fn set_step(&mut self, step: impl Step + 'static) {
        self.step = Box::new(step);
    }
}

impl TrainingState {
    /// With no gradients yet.
    pub(super) fn at(progress: Progress) -> Self {
        Self { progress, scale: 1.0, norm: None }
    }

    /// Notes that gradients are about to be added, and returns the factor to store them with.
    pub(super) fn accumulate(&mut self, is_new: bool) -> f32 {
        self.norm = None;
        if is_new {
            self.scale = 1.0;
        }
        self.scale.recip()
    }

    pub(super) fn next_step(&self, steps: u64) -> AdamW {
        let Hyperparameters { lr, betas, eps, weight_decay } = self.progress.hyperparameters;
        AdamW {
            lr,
            betas,
            eps,
            weight_decay,
            step: steps.saturating_add(1),
            grad_scale: self.scale,
        }
    }
}
