//! What moving tensors between ranks holds: NCCL's communicators, and a sync's gathers.

use shardlock_core::Bytes;

use super::config::{Config, share};
use super::parameters::is_routed;
use crate::memory::Floor;
use crate::{Architecture, Dtype, Split};

/// What DeepEP's buffers may take, outside PyTorch's allocator. It is an assumption: their size
/// follows from the width of the model and from tables that are tuned for each release.
const DEEPEP_BUFFERS: Bytes = Bytes(2 << 30);

impl Config {
    /// What NCCL holds for Megatron's process groups, beyond what a process's [`Floor`] has.
    ///
    /// Each group that is used gets a communicator. The low end has one for each way in which ranks
    /// are divided. The high end also has those that only reduce losses, norms and token counts.
    pub fn communicators(&self, architecture: &Architecture) -> Floor {
        let is_sparse = architecture.dimensions.experts > 0;
        let is_spread = is_sparse && self.ep > 1;
        let count = |groups: &[bool]| groups.iter().filter(|&&is_used| is_used).count() as u64;
        let carrying = count(&[
            self.tp > 1,
            self.pp > 1,
            self.cp > 1,
            self.dense_copies() > 1,
            is_spread,
            is_sparse && self.etp > 1,
            is_spread && self.expert_copies() > 1,
        ]);
        let reducing = count(&[
            // All ranks, once for the framework and once for the gradients' norm.
            self.ranks > 1,
            self.ranks > 1,
            self.data_parallel() > 1,
            self.tp > 1 || self.pp > 1,
            self.pp > 1 && !architecture.ties.is_empty(),
            is_sparse && (self.ep > 1 || self.etp > 1),
        ]);
        let each = Floor::COMMUNICATORS;
        let counted = Floor::process(self.ranks);
        let context = Floor::process(1);
        let deepep = if self.deepep && is_spread { DEEPEP_BUFFERS } else { Bytes::ZERO };
        Floor {
            low: each.low * carrying + context.low - counted.low,
            high: each.high * (carrying + reducing) + deepep + context.high - counted.high,
        }
    }

    /// The least and the most that a rank holds to put one tensor of `dtype` together for an engine.
    ///
    /// Its stage broadcasts a slice, the slices are gathered, and they are joined into a copy.
    /// A bridge may gather one expert from every expert-parallel rank at once.
    pub fn gathered_tensor(&self, architecture: &Architecture, dtype: Dtype) -> Floor {
        let mut most = Floor::default();
        for unit in &architecture.units {
            for tensor in &unit.tensors {
                let (whole, ranks, together) = if tensor.shape.len() == 3 && is_routed(unit, tensor)
                {
                    (tensor.columns(), self.etp, self.ep)
                } else {
                    let ranks = if tensor.split == Split::Replicated { 1 } else { self.tp };
                    (tensor.elements(), ranks, 1)
                };
                let only_if = |condition, elements| {
                    if condition { dtype.bytes(elements) } else { Bytes::ZERO }
                };
                let is_elsewhere = self.pp > 1 || ranks > 1 || together > 1;
                let joined = only_if(ranks > 1, whole);
                let low = only_if(is_elsewhere, whole) + joined;
                let slice = only_if(self.pp > 1, share(whole, ranks));
                let high = (dtype.bytes(whole) + joined) * u64::from(together) + slice;
                most = Floor { low: most.low.max(low), high: most.high.max(high) };
            }
        }
        most
    }
}
