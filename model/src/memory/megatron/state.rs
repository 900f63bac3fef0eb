//! The buffers and the optimizer state that a rank's parameters take.

use shardlock_core::Bytes;

use super::config::{Config, WHOLE, scaled, share};
use super::parameters::Parameters;
use crate::Dtype;
use crate::memory::Settings;

/// Under the distributed optimizer a buffer ends on a multiple of this, and of its ranks.
const BUFFER_ALIGNMENT: u64 = 128;

/// What one rank holds between passes. All but the weights are zero for a frozen model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct State {
    /// Its weights, which data parallelism never divides.
    pub weights: Bytes,
    /// Its adapter.
    pub adapter: Bytes,
    /// The gradient buffer, which is there from construction and is never divided either.
    pub gradients: Bytes,
    /// The master weights on the GPU.
    pub master: Bytes,
    /// Adam's moments on the GPU, from the first step on.
    pub moments: Bytes,
    /// The part of the master weights that is on the GPU before the first step.
    pub built: Bytes,
    /// What an optimizer on the CPU holds on the host.
    pub host: Bytes,
    /// The part of that which is there before the first step.
    pub built_host: Bytes,
    /// What a step holds beside all that.
    pub step_scratch: Bytes,
}

impl State {
    /// That of a rank with these chunks, each of which has buffers of its own.
    pub(super) fn new(chunks: &[Parameters], config: &Config, settings: &Settings) -> Self {
        let mut state = Self::default();
        let mut owned = 0_u64;
        for chunk in chunks {
            state.weights += settings.storage.bytes(chunk.base.total());
            state.adapter += settings.storage.bytes(chunk.adapter.total());
            if !settings.trained {
                continue;
            }
            let trained = chunk.trained(settings);
            // Without expert parallelism the experts join the dense buffer, whatever `etp` is.
            let (dense, expert) =
                if config.ep > 1 { (trained.dense, trained.expert) } else { (trained.total(), 0) };
            for (elements, copies) in
                [(dense, config.dense_copies()), (expert, config.expert_copies())]
            {
                let (padded, shards) = if config.distributed_optimizer {
                    (padded(elements, copies), copies)
                } else {
                    (elements, 1)
                };
                state.gradients += config.gradients.bytes(padded);
                if settings.trains_base() {
                    state.weights += settings.storage.bytes(padded - elements);
                }
                owned = owned.saturating_add(share(padded, shards));
            }
        }
        state.add_optimizer(owned, config);
        state
    }

    /// Adds what updating `owned` parameters takes.
    fn add_optimizer(&mut self, owned: u64, config: &Config) {
        let fp32 = |elements| Dtype::F32.bytes(elements);
        let on_cpu = scaled(owned, config.offloaded_thousandths.min(WHOLE));
        let on_gpu = owned - on_cpu;
        let widened = |elements| match config.gradients {
            Dtype::F32 => Bytes::ZERO,
            _ => fp32(elements),
        };
        match config.precision_aware {
            // Transformer Engine's Adam keeps the 16 bits that the weights lack, from the first step.
            Some(moments) if on_cpu == 0 => {
                self.master = Dtype::Bf16.bytes(owned);
                self.moments = moments.iter().map(|dtype| dtype.bytes(owned)).sum();
                if moments != [Dtype::Bf16; 2] {
                    let narrow = moments.iter().filter(|&&dtype| dtype != Dtype::F32);
                    self.step_scratch = fp32(owned) * narrow.count() as u64;
                }
            }
            // Otherwise Megatron makes a master of all that the rank owns, before any is offloaded.
            precision_aware => {
                let mastered = if precision_aware.is_some() { on_gpu } else { owned };
                self.master = fp32(mastered);
                self.built = self.master;
                self.moments = fp32(on_gpu) * 2;
                self.step_scratch = widened(mastered);
            }
        }
        self.built_host = fp32(on_cpu);
        // The master, two moments and a pinned copy of the gradients.
        self.host = fp32(on_cpu) * 4;
    }

    /// All that it holds on the GPU in a step after the first.
    pub fn on_gpu(&self) -> Bytes {
        self.weights + self.adapter + self.gradients + self.master + self.moments
    }
}

/// The size of a buffer for `elements` that `ranks` share.
fn padded(elements: u64, ranks: u32) -> u64 {
    let ranks = u64::from(ranks.max(1));
    let common = 1 << ranks.trailing_zeros().min(BUFFER_ALIGNMENT.trailing_zeros());
    let multiple = ranks * BUFFER_ALIGNMENT / common;
    elements.div_ceil(multiple).saturating_mul(multiple)
}
