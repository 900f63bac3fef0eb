//! What differs between inference engines.

use shardlock_core::{Bytes, Divided, Division};

use super::settings::EngineSettings;
use crate::memory::Floor;
use crate::{Architecture, Tensor, Unit};

/// What an engine allocates outside its fraction, by what it sleeps and wakes with.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Outside {
    /// With its weights.
    pub(crate) weights: Floor,
    /// With its KV pool.
    pub(crate) kv: Floor,
    /// With neither.
    pub(crate) floor: Floor,
}

/// One engine's way to divide a GPU.
pub(super) trait EngineLibrary {
    /// What `memory_fraction` amounts to.
    fn budget(&self, settings: &EngineSettings) -> Bytes;

    /// The most that one forward holds beside the weights and the KV pool.
    fn activations(&self, architecture: &Architecture, settings: &EngineSettings) -> Bytes;

    /// The same with the leanest kernels that it may find installed.
    fn least_activations(&self, architecture: &Architecture, settings: &EngineSettings) -> Bytes;

    /// What its CUDA graphs take for good, if it captures any.
    fn graphs(&self, architecture: &Architecture, settings: &EngineSettings) -> Floor;

    /// What it charges to its fraction, of its `process` and its `graphs`.
    fn own_charge(&self, settings: &EngineSettings, process: Bytes, graphs: Bytes) -> Bytes;

    /// The free memory without which it refuses to start, beside its own `process`.
    fn needs_free_at_start(&self, settings: &EngineSettings, process: Bytes) -> Bytes;

    /// The part of the budget that the weights and the KV pool may fill, given the `activations`.
    fn share(&self, settings: &EngineSettings, activations: Bytes) -> Bytes;

    /// The tokens that its KV pool must hold for it to start at all.
    fn least_pool_tokens(&self, settings: &EngineSettings) -> Option<u64> {
        settings.max_length
    }

    /// The ranks that divide the attention heads.
    fn attention_ranks(&self, settings: &EngineSettings) -> u32 {
        settings.parallel_dims().tp
    }

    /// The elements of `tensor`, which is in `unit`, that its first rank holds.
    fn elements(&self, _: &Architecture, settings: &EngineSettings, _: &Unit, of: &Tensor) -> u64 {
        let ranks = settings.parallel_dims().tp;
        match (of.is_routed_experts(), settings.expert_ranks.unwrap_or(ranks)) {
            (true, sharing) if settings.expert_parallel => of.shard_elements(sharing),
            (true, sharing) => of.slice(sharing, 0).elements(),
            (false, _) => of.slice(ranks, 0).elements(),
        }
    }

    /// Whether a draft comes out of its fraction.
    fn charges_draft(&self, _: &EngineSettings) -> bool {
        true
    }

    /// What else it allocates, if its KV pool holds this many tokens.
    fn outside(&self, _: &Architecture, _: &EngineSettings, _pool_tokens: u64) -> Outside {
        Outside::default()
    }

    /// What must divide, beside the attention heads.
    fn divisions(&self, _: &Architecture, _: &EngineSettings) -> Vec<Division> {
        Vec::new()
    }
}

/// That `count` of `what` must divide `among` ranks, unless there are none.
pub(super) fn division(what: Divided, count: u64, among: u32) -> Option<Division> {
    let count = u32::try_from(count).ok().filter(|&count| count > 0)?;
    Some(Division { what, count, among })
}
