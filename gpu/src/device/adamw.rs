//! AdamW's settings, and how they become the factors of one step.

use super::backend::AdamWFactors;
use super::error::require;
use super::{Floats, Result, Span};

/// One step of AdamW, with the meaning that `torch.optim.AdamW` gives each setting.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdamW {
    /// The learning rate.
    pub lr: f64,
    /// The decay of the first and of the second moment.
    pub betas: (f64, f64),
    /// Added to the denominator.
    pub eps: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// Which step this is, from 1.
    pub step: u64,
    /// Multiplies each gradient as it is read: 1, or a [`clip_coefficient`].
    pub grad_scale: f32,
}

/// What a step of AdamW works on: equally many elements of each, on the GPU.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AdamWState<'a> {
    /// The parameters, of any type.
    pub params: Floats<'a>,
    /// Their gradients in `f32`, which are only read.
    pub grads: Span<'a>,
    /// The first moment in `f32`, zero before step 1.
    pub mean: Span<'a>,
    /// The second moment in `f32`, zero before step 1.
    pub variance: Span<'a>,
}

/// What `torch.nn.utils.clip_grad_norm_` multiplies gradients by, given their finite norm.
pub fn clip_coefficient(norm: f32, max_norm: f32) -> f32 {
    (max_norm / (norm + 1e-6)).min(1.0)
}

impl<'a> AdamWState<'a> {
    /// The parameters, their gradients and their two moments.
    pub fn new(params: Floats<'a>, grads: Span<'a>, mean: Span<'a>, variance: Span<'a>) -> Self {
        Self { params, grads, mean, variance }
    }
}

/// The first step, with PyTorch's defaults.
impl Default for AdamW {
    fn default() -> Self {
        let betas = (0.9, 0.999);
        Self { lr: 1e-3, betas, eps: 1e-8, weight_decay: 1e-2, step: 1, grad_scale: 1.0 }
    }
}

impl AdamW {
    pub(crate) fn factors(&self) -> Result<AdamWFactors> {
        let Self { lr, betas: (beta1, beta2), eps, weight_decay, step, grad_scale } = *self;
        let check = |holds, problem| require(holds, "adamw", problem);
        check(step > 0, "steps are counted from 1")?;
        check(
            [beta1, beta2].iter().all(|beta| (0.0..1.0).contains(beta)),
            "each beta must be at least 0 and below 1",
        )?;
        check(
            [lr, eps, weight_decay].iter().all(|value| (0.0..f64::INFINITY).contains(value)),
            "lr, eps and weight_decay must be finite and not negative",
        )?;
        check(grad_scale.is_finite(), "the gradient scale is not finite")?;
        let correction = |beta: f64| 1.0 - beta.powf(step as f64);
        Ok(AdamWFactors {
            grad_scale,
            mean_rate: (1.0 - beta1) as f32,
            beta2: beta2 as f32,
            variance_rate: (1.0 - beta2) as f32,
            decay: (1.0 - lr * weight_decay) as f32,
            step_size: (lr / correction(beta1)) as f32,
            variance_correction: correction(beta2).sqrt().recip() as f32,
            eps: eps as f32,
        })
    }
}
