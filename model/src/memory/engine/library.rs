//! What differs between inference engines.

use shardlock_core::Bytes;

use super::settings::EngineSettings;
use crate::Architecture;
use crate::memory::Floor;

/// One engine's way to divide a GPU.
pub(super) trait EngineLibrary {
    /// What `memory_fraction` amounts to.
    fn budget(&self, settings: &EngineSettings) -> Bytes;

    /// The most that one forward holds beside the weights and the KV pool.
    fn activations(&self, architecture: &Architecture, settings: &EngineSettings) -> Bytes;

    /// The same with the leanest kernels that it may find installed.
    fn least_activations(&self, architecture: &Architecture, settings: &EngineSettings) -> Bytes;

    /// What its CUDA graphs take, if it captures any.
    fn graphs(&self, architecture: &Architecture, settings: &EngineSettings) -> Floor;

    /// Whether those come out of its budget.
    fn charges_graphs(&self, settings: &EngineSettings) -> bool;

    /// The free memory without which it refuses to start.
    fn needs_free_at_start(&self, settings: &EngineSettings) -> Bytes;

    /// The part of the budget that the weights and the KV pool may fill, given the `activations`.
    fn share(&self, settings: &EngineSettings, activations: Bytes) -> Bytes;
}
