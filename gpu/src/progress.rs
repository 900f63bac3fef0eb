//! How far the training of one model has come, and its optimizer's settings.

use serde::{Deserialize, Serialize};

use crate::device::AdamW;

/// What a checkpoint holds beside tensors, and `resume` puts back.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// The settings of the next step. A learning-rate schedule writes them before each.
    pub hyperparameters: Hyperparameters,
    /// The steps that the optimizer's state has seen.
    pub steps: u64,
    /// The steps that were skipped because the gradients were not finite.
    pub skipped: u64,
    /// Whatever else the trainer needs to carry on, such as its place in a schedule or in the data.
    /// One text is saved for all ranks, so a `save` is refused if theirs differ.
    pub notes: String,
}

/// AdamW's settings. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Hyperparameters {
    /// The learning rate.
    pub lr: f64,
    /// The decay of the first and of the second moment.
    pub betas: (f64, f64),
    /// Added to the denominator.
    pub eps: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
}

impl Default for Hyperparameters {
    fn default() -> Self {
        let AdamW { lr, betas, eps, weight_decay, .. } = AdamW::default();
        Self { lr, betas, eps, weight_decay }
    }
}
