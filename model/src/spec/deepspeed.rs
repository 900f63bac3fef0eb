//! What DeepSpeed's configuration adds to a model under ZeRO-3.

use shardlock_core::Bytes;

use super::sized::{CostKind, End, SizedModel};
use crate::memory::{Settings, Strategy, Term, ZeroConfig};
use crate::{Architecture, Dtype, Tensor};

/// The fp32 master weight and two moments.
const STATE_COPIES: u64 = 3;

impl SizedModel {
    /// Adds what the [`zero`](Settings::zero) of this [trainer](Self::trainer) keeps gathered, and
    /// what it keeps of an offloaded optimizer.
    pub fn add_zero_config(&mut self, architecture: &Architecture, settings: &Settings, end: End) {
        let Some(config) = settings.zero.filter(|_| settings.strategy == Strategy::Zero3) else {
            return;
        };
        let persistent = persistent_elements(architecture, config);
        self.lasting.push((Term::PersistentWeights, settings.storage.bytes(persistent)));
        if settings.trained && (settings.streamed || settings.streamed_optimizer) {
            self.keep_part_of_optimizer(settings, config);
        }
        // Both of these need a recorded order of modules, which any other kind of pass discards.
        if end == End::Low {
            return;
        }
        let sharded = architecture.parameters().saturating_sub(persistent);
        let prefetched = config.prefetch_bucket.min(config.max_live_parameters).min(sharded);
        self.add(CostKind::Forward, Term::GatherBuffers, settings.storage.bytes(prefetched));
        if settings.trained {
            // The last modules of forward come again in backward, after twice their own size.
            let reused = (config.max_reuse_distance / 2).min(sharded - prefetched);
            self.add(CostKind::Backward, Term::GatherBuffers, settings.storage.bytes(prefetched));
            self.add(CostKind::Backward, Term::GatheredUnits, settings.storage.bytes(reused));
        }
    }

    /// `offload_optimizer.ratio` sends whole sub-groups to the host, the last ones first. Each of
    /// the others stays with an fp32 gradient.
    fn keep_part_of_optimizer(&mut self, settings: &Settings, config: ZeroConfig) {
        let shard = self.spec.sizes.grads.0 / settings.storage.width();
        let size = config.sub_group.max(1);
        // Transformers puts norms and biases into a group without weight decay, which comes last.
        let groups = shard.div_ceil(size).saturating_add((settings.lora_rank == 0).into());
        let staying = u64::from(1000_u32.saturating_sub(config.offloaded_thousandths));
        let kept = (groups.saturating_mul(staying) / 1000).saturating_mul(size).min(shard);
        let copy = Dtype::F32.bytes(kept);
        if copy > Bytes::ZERO {
            self.spec.sizes.optimizer -= copy * STATE_COPIES;
            self.lasting.push((Term::Optimizer, copy * (STATE_COPIES + 1)));
        }
    }
}

/// The elements of the small tensors that stay gathered.
fn persistent_elements(architecture: &Architecture, config: ZeroConfig) -> u64 {
    let sizes = architecture.tensors().map(Tensor::elements);
    sizes.filter(|&size| size <= config.param_persistence_threshold).fold(0, |sum: u64, size| {
        let more = sum.saturating_add(size);
        if more <= config.model_persistence_threshold { more } else { sum }
    })
}
