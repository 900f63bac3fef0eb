//! What a vision or audio tower holds while it turns patches into tokens.
//!
//! The sizes are those of Qwen's towers in transformers, with attention that keeps no scores.
//! `tests/fixtures/towers.py` measures them.

use std::collections::BTreeMap;

use shardlock_core::Bytes;

use crate::memory::Settings;
use crate::{Architecture, Dtype, Tensor, Unit, UnitKind};

/// Qwen's and GLM's vision towers merge 2 × 2 patches into a token, and Qwen's audio tower 2 frames.
const PATCHES_PER_TOKEN: u64 = 4;

/// The activations of the largest of a model's towers.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Encoder {
    /// What stays while the language model runs.
    pub(crate) kept: Bytes,
    /// What is held beside that while a block runs, which is before or after the language model does.
    pub(crate) running: Bytes,
}

/// The widths of one tower, in elements for each patch.
#[derive(Clone, Copy, Debug, Default)]
struct Tower {
    blocks: u64,
    hidden: u64,
    mlp: u64,
    is_gated: bool,
    has_learned_positions: bool,
    pixels: u64,
    /// The small MLPs that merge patches into tokens. Qwen3-VL has one for each of four depths.
    mergers: u64,
}

impl Encoder {
    /// While `tokens` are encoded without gradients. Tensor parallelism is taken to divide none of it.
    pub(crate) fn inference(architecture: &Architecture, dtype: Dtype, tokens: u64) -> Self {
        Self::largest(architecture, dtype, tokens, |tower| Self {
            kept: Dtype::F32.bytes(tower.pixels),
            running: dtype.bytes(tower.pixels) + tower.block_inference(dtype),
        })
    }

    /// In forward and backward. Ulysses does not divide `tokens`, since images are encoded before the
    /// sequence is split.
    pub(crate) fn new(architecture: &Architecture, settings: &Settings, tokens: u64) -> Self {
        let Settings { compute, checkpointing, .. } = *settings;
        Self::largest(architecture, compute, tokens, |tower| {
            let saved = tower.block_saved(compute);
            let each_block = if checkpointing { compute.bytes(tower.hidden) } else { saved };
            let pixels = Dtype::F32.bytes(tower.pixels) + compute.bytes(tower.pixels);
            // A merger saves what a norm does, and both sides of its activation function.
            let merger = tower.norm_saved(compute) + compute.bytes(tower.hidden) * 2;
            let gradients = compute.bytes(tower.hidden) + compute.bytes(tower.mlp) * 2;
            Self {
                kept: pixels + each_block * tower.blocks + merger * tower.mergers,
                running: gradients + if checkpointing { saved } else { Bytes::ZERO },
            }
        })
    }

    /// The most that any tower holds for `tokens`, with the embeddings that it gives.
    fn largest(
        architecture: &Architecture,
        dtype: Dtype,
        tokens: u64,
        per_patch: impl Fn(&Tower) -> Self,
    ) -> Self {
        let patches = tokens.saturating_mul(PATCHES_PER_TOKEN);
        let embeddings = dtype.bytes(architecture.dimensions.hidden) * tokens;
        towers(architecture).iter().fold(Self::default(), |most, tower| {
            let Self { kept, running } = per_patch(tower);
            Self {
                kept: most.kept.max(kept * patches + embeddings * tower.mergers),
                running: most.running.max(running * patches + tower.positions() * patches),
            }
        })
    }
}

impl Tower {
    /// The sines and cosines of the rotation, for the widest head that any of them has, and learned
    /// positions, which are interpolated in fp32.
    fn positions(&self) -> Bytes {
        const HEAD_SIZE_MAX: u64 = 128;
        let learned = if self.has_learned_positions { self.hidden } else { 0 };
        Dtype::F32.bytes(self.hidden.min(HEAD_SIZE_MAX)) * 2 + Dtype::F32.bytes(learned)
    }

    /// The higher of the rotation and the MLP.
    fn block_inference(&self, dtype: Dtype) -> Bytes {
        let hidden = dtype.bytes(self.hidden);
        // The input, its norm and the three projections. In fp32: queries, keys, the rotated
        // queries, and the three temporaries of rotating the keys.
        let rotating = hidden * 5 + Dtype::F32.bytes(self.hidden) * 6;
        rotating.max(hidden * 3 + dtype.bytes(self.mlp) * 3)
    }

    /// A norm's fp32 input, and its output before and after the weight.
    fn norm_saved(&self, dtype: Dtype) -> Bytes {
        Dtype::F32.bytes(self.hidden) + dtype.bytes(self.hidden) * 2
    }

    fn block_saved(&self, dtype: Dtype) -> Bytes {
        // The three projections, the rotated queries and keys, and the output in two layouts.
        let attention = dtype.bytes(self.hidden) * 7;
        // Of the activation functions without a gate, `quick_gelu` saves most.
        let mlp = dtype.bytes(self.mlp) * if self.is_gated { 4 } else { 3 };
        self.norm_saved(dtype) * 2 + attention + mlp
    }
}

fn towers(architecture: &Architecture) -> Vec<Tower> {
    let mut lists: BTreeMap<&str, (&Unit, u64)> = BTreeMap::new();
    for unit in &architecture.units {
        if let Some(list) = list_of(unit) {
            lists.entry(list).or_insert((unit, 0)).1 += 1;
        }
    }
    let describe = |(list, (block, blocks)): (&str, (&Unit, u64))| {
        let sides = block.tensors.iter().filter(|it| it.shape.len() == 2);
        let sides = sides.map(|it| (it.rows(), it.columns()));
        let hidden = sides.clone().map(|(rows, columns)| rows.min(columns)).min().unwrap_or(0);
        let mlp = sides.map(|(_, columns)| columns).max().unwrap_or(0);

        let module = list.rsplit_once('.').map_or(list, |(module, _)| module);
        let roots = architecture.units.iter().filter(|unit| unit.kind == UnitKind::Root);
        let outside = roots.flat_map(|root| &root.tensors).filter(|it| it.name.starts_with(module));
        let convolution = outside.clone().find(|it| it.shape.len() > 2);
        let matrices = outside.clone().filter(|it| it.shape.len() == 2).count() as u64;
        Tower {
            blocks,
            hidden,
            mlp,
            is_gated: block.tensors.iter().any(|it| it.name.contains("gate")),
            has_learned_positions: outside.clone().any(|it| it.name.contains("pos")),
            pixels: convolution.map_or(0, Tensor::columns),
            mergers: (matrices / 2).max(1),
        }
    };
    lists.into_iter().map(describe).collect()
}

/// The list that `unit` is a numbered block of. A tower that is one unit, such as a speech decoder,
/// takes no part in training on text.
fn list_of(unit: &Unit) -> Option<&str> {
    let (list, index) = unit.name.rsplit_once('.')?;
    (unit.kind == UnitKind::Tower && index.parse::<u32>().is_ok()).then_some(list)
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    /// `--nocapture` prints each ratio.
    #[test]
    fn no_real_tower_holds_more_nor_less_than_two_thirds() {
        let records = include_str!("../../../tests/fixtures/towers.jsonl");
        assert_eq!(records.lines().count(), 6);
        for line in records.lines() {
            let record: Value = serde_json::from_str(line).unwrap();
            let model = Architecture::from_config(&record["config"].to_string()).unwrap();
            let tokens = record["tokens"].as_u64().unwrap();
            let settings =
                Settings::default().with(|it| it.checkpointing = record["checkpointing"] == true);
            let whole = |encoder: Encoder| encoder.kept + encoder.running;
            let ours = [
                ("inference", whole(Encoder::inference(&model, Dtype::Bf16, tokens))),
                ("training", whole(Encoder::new(&model, &settings, tokens))),
            ];
            for (pass, bytes) in ours {
                let ratio = bytes.0 as f64 / record[pass].as_f64().unwrap();
                println!("{ratio:.3} {} {pass} {}", model.model_type, settings.checkpointing);
                assert!((1.0..1.5).contains(&ratio), "{ratio} in {pass} of {line}");
            }
        }
    }
}
