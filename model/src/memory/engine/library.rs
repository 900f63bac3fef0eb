//! What differs between inference engines.

use shardlock_core::Bytes;

use super::settings::EngineSettings;
use crate::Architecture;

/// One engine's way to divide a GPU.
pub(super) trait EngineLibrary {
    /// What `memory_fraction` amounts to.
    fn budget(&self, settings: &EngineSettings) -> Bytes;

    /// The most that one forward holds beside the weights and the KV pool.
    fn activations(&self, architecture: &Architecture, settings: &EngineSettings) -> Bytes;

    /// The part of the budget that the weights and the KV pool may fill, given the `activations`.
    fn share(&self, settings: &EngineSettings, activations: Bytes) -> Bytes;
}
