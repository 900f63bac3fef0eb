//! What the high end adds where the sizes are only estimates.

use shardlock_core::{Allocator, Bytes, Cost, Part};

use super::sized::{CostKind, SizedModel};
use crate::Architecture;
use crate::memory::{Encoder, Scores, Settings, Strategy, Term};

/// The most that a measured peak has been above ours, in thousandths. It is DeepSeek-V3's training
/// step under PyTorch's tracker, where ours is 4.8% low. `docs/memory.md` has all the measurements.
const PEAK_EXCESS: u64 = 51;

/// The same for activations alone: an engine's on a GPU (vLLM issue 13882), where ours are 8.7% low.
pub(super) const ACTIVATION_EXCESS: u64 = 95;

/// What PyTorch's allocator needs beyond the live tensors, in thousandths of what a pass allocates
/// and frees. It is the most by which a recorded update's least capacity was above its peak
/// (`docs/recorder.md`).
const FRAGMENTATION: u64 = 270;

/// The same with expandable segments, which waste only parts of pages, whatever the size of the pass.
const EXPANDABLE_FRAGMENTATION: Bytes = Bytes::mib(150);

/// Whether the working memory of a model in the trainer is only an estimate. The executor's own
/// buffers are exact whatever the settings.
pub fn is_estimate(architecture: &Architecture, settings: &Settings, allocator: Allocator) -> bool {
    architecture.approximate || (allocator != Allocator::Exact && settings.is_approximate())
}

impl SizedModel {
    /// Makes this [trainer](Self::trainer) the high end of its range. It then has room for what its
    /// vision or audio encoder can hold, and, if its architecture or its settings are approximate,
    /// for the largest error that any estimate has shown. Under PyTorch it has room for fragmentation.
    pub fn allow_for_estimates(
        &mut self,
        architecture: &Architecture,
        settings: &Settings,
        allocator: Allocator,
    ) {
        let is_trained = self.spec.role.is_trained();
        let forward = settings.forward_image_tokens.unwrap_or(settings.forward_tokens);
        let backward = settings.backward_image_tokens.unwrap_or(settings.backward_tokens);
        self.add_encoders(architecture, settings, forward, backward);
        if is_trained {
            // On CUDA, the softmax's backward first multiplies its gradient and output into a copy.
            let tokens = settings.parallel_dims().tokens_per_rank(settings.backward_tokens);
            let product = Scores::new(architecture, settings, tokens).fp32;
            self.add(CostKind::Backward, Term::LayerActivations, product);
        }

        // No measured peak of FSDP1 has been above ours.
        let measured = settings.with(|it| it.strategy = Strategy::Fsdp2);
        let judged = if settings.strategy == Strategy::Fsdp1 { &measured } else { settings };
        let is_estimate = is_estimate(architecture, judged, allocator);
        let parameters = self.resident(self.spec.parameters());
        let state = parameters + self.resident([Part::Grads, Part::Optimizer]);
        let mut passes = vec![(CostKind::Forward, parameters)];
        if is_trained {
            passes.push((CostKind::Backward, state));
        }
        if is_trained && allocator != Allocator::Exact {
            passes.push((CostKind::Step, state));
        }
        for (work, state) in passes {
            let Cost { buffers, working } = self.cost(work);
            if is_estimate {
                let of_peak = thousandths(state + buffers + working, PEAK_EXCESS);
                self.add(
                    work,
                    Term::Allowance,
                    of_peak.max(thousandths(working, ACTIVATION_EXCESS)),
                );
            }
            if allocator != Allocator::Exact {
                self.add(work, Term::Fragmentation, fragmentation(buffers + working, settings));
            }
        }
    }

    /// Makes this [trainer](Self::trainer) the low end of its range, in which its encoder holds
    /// only what the images that are known of take.
    pub fn add_known_images(&mut self, architecture: &Architecture, settings: &Settings) {
        let tokens = [settings.forward_image_tokens, settings.backward_image_tokens];
        if tokens != [None; 2] {
            let [forward, backward] = tokens.map(Option::unwrap_or_default);
            self.add_encoders(architecture, settings, forward, backward);
        }
    }

    /// Adds the encoder's activations for this many of the tokens in each kind of pass.
    pub(super) fn add_encoders(
        &mut self,
        architecture: &Architecture,
        settings: &Settings,
        forward: u64,
        backward: u64,
    ) {
        let inference = |tokens| Encoder::inference(architecture, settings.compute, tokens);
        self.add_encoder(CostKind::Forward, inference(forward));
        if self.spec.role.is_trained() {
            // For checkpointing or an adapter, Transformers makes even a frozen tower's input
            // require gradients.
            let needs_none =
                settings.frozen_towers && !settings.checkpointing && settings.lora_rank == 0;
            let training = if needs_none {
                inference(backward)
            } else {
                Encoder::new(architecture, settings, backward)
            };
            self.add_encoder(CostKind::Backward, training);
        }
    }

    fn add_encoder(&mut self, work: CostKind, encoder: Encoder) {
        // A running block has the room of the language model's activations.
        let beyond = encoder.running - self.cost(work).working;
        self.add(work, Term::EncoderActivations, encoder.kept + beyond);
    }

    /// What those of `parts` take that are not streamed.
    fn resident(&self, parts: impl IntoIterator<Item = Part>) -> Bytes {
        let resident = parts.into_iter().filter(|&part| !self.spec.streams(part));
        resident.map(|part| self.spec.size(part).shard).sum()
    }
}

/// What PyTorch's allocator may waste on work that allocates and frees `bytes`.
pub(super) fn fragmentation(bytes: Bytes, settings: &Settings) -> Bytes {
    let wasted = thousandths(bytes, FRAGMENTATION);
    if settings.expandable_segments { wasted.min(EXPANDABLE_FRAGMENTATION) } else { wasted }
}

pub(super) fn thousandths(bytes: Bytes, count: u64) -> Bytes {
    Bytes(bytes.0.div_ceil(1000)) * count
}
