//! What a vision or audio encoder can hold. No setting says how many images a batch has, so this
//! is the most that it can be: every token of the micro-batch comes from the encoder.

use std::collections::BTreeMap;

use shardlock_core::Bytes;

use crate::memory::Settings;
use crate::{Architecture, Dtype, Tensor, Unit, UnitKind};

/// Qwen's vision encoders merge 2 × 2 patches into a token, and its audio encoder 2 frames.
const PATCHES_PER_TOKEN: u64 = 4;

/// The activations of the largest of a model's encoders.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Encoder {
    /// What all blocks keep for backward, and so hold while the language model runs.
    pub(crate) kept: Bytes,
    /// What one block holds while it runs, which is before or after the language model does.
    pub(crate) running: Bytes,
}

impl Encoder {
    /// The encoder's activations for a micro-batch of `tokens`. Ulysses does not divide them, since
    /// images are encoded before the sequence is split.
    pub(crate) fn new(architecture: &Architecture, settings: &Settings, tokens: u64) -> Self {
        let patches = tokens.saturating_mul(PATCHES_PER_TOKEN);
        let mut towers: BTreeMap<&str, Self> = BTreeMap::new();
        for unit in &architecture.units {
            let Some(name) = tower_of(unit) else { continue };
            let (input, saved) = bytes_per_patch(unit, settings.compute);
            let tower = towers.entry(name).or_default();
            tower.kept += if settings.checkpointing { input } else { saved } * patches;
            tower.running = tower.running.max(saved * patches);
        }
        Self {
            kept: towers.values().map(|tower| tower.kept).max().unwrap_or_default(),
            running: towers.values().map(|tower| tower.running).max().unwrap_or_default(),
        }
    }
}

/// The list that `unit` is a numbered block of. A tower that is one unit, such as a speech decoder,
/// takes no part in training on text.
fn tower_of(unit: &Unit) -> Option<&str> {
    let (list, index) = unit.name.rsplit_once('.')?;
    (unit.kind == UnitKind::Tower && index.parse::<u32>().is_ok()).then_some(list)
}

/// A block's input, and all that it saves: what goes in and out of each matrix, and the fp32 inputs
/// of two norms.
fn bytes_per_patch(block: &Unit, compute: Dtype) -> (Bytes, Bytes) {
    let matrices = || block.tensors.iter().filter(|tensor| tensor.shape.len() == 2);
    let largest = matrices().max_by_key(|matrix| matrix.elements());
    let width = largest.map_or(0, |matrix| matrix.rows().min(matrix.columns()));
    let ends = |matrix: &Tensor| compute.bytes(matrix.rows()) + compute.bytes(matrix.columns());
    (compute.bytes(width), matrices().map(ends).sum::<Bytes>() + Dtype::F32.bytes(width) * 2)
}
