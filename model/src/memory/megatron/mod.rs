//! What each pipeline stage of a model holds under megatron-core.
//!
//! `docs/megatron.md` lists the terms, and the errors against megatron-core itself.
//!
//! ```
//! use shardlock_model::memory::Settings;
//! use shardlock_model::memory::megatron::{Config, stages};
//! use shardlock_model::{Architecture, Dtype};
//!
//! let llama = Architecture::from_config(r#"{ "model_type": "llama" }"#)?;
//! let config = Config::default().with(|it| (it.ranks, it.tp, it.pp) = (8, 2, 2));
//! let settings = Settings::default().with(|it| it.storage = Dtype::Bf16);
//! let stages = stages(&llama, &config, &settings);
//! assert_eq!(stages[0].state.gradients.to_string(), "6.3 GiB");
//! assert_eq!(stages[0].in_flight, 2);
//! # Ok::<(), shardlock_model::ConfigError>(())
//! ```

mod config;
mod head;
mod layer;
mod layout;
mod parameters;
mod pipeline;
mod state;
mod transfers;

use std::ops::Range;

use shardlock_core::Bytes;

pub use self::config::{Config, LayerSplit, Modules, Recompute};
use self::layer::MicroBatch;
use self::layout::Chunk;
pub use self::layout::{CHUNKS_MAX, Layout, LayoutError};
use self::parameters::Sliced;
use self::pipeline::Pass;
pub use self::state::State;
use super::{Peak, Settings};
use crate::Architecture;

/// What one rank of a pipeline stage holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stage {
    /// The layers of each of its chunks, from 0.
    pub layers: Vec<Range<usize>>,
    /// What it holds between passes.
    pub state: State,
    /// The peak of a pass without gradients, above the state and the `gather_buffer`.
    pub forward: Peak,
    /// The peak of forward and backward, above the state; zero if frozen.
    pub backward: Peak,
    /// What sequence parallelism gathers into in a pass without gradients. `backward` has its own.
    pub gather_buffer: Bytes,
    /// The most forwards of a chunk that wait for their backward.
    pub in_flight: u32,
}

/// Every stage of `architecture`, first to last, as live tensor bytes.
///
/// Of `settings`, this reads the dtypes, the tokens, the adapter, the loss and what is trained.
/// A layout that fails its [`divisions`](Config::divisions) is sized as evenly as it can be.
pub fn stages(architecture: &Architecture, config: &Config, settings: &Settings) -> Vec<Stage> {
    let sliced = Sliced::new(architecture, config, settings);
    let chunks = config.chunks(u32::try_from(sliced.layers.len()).unwrap_or(u32::MAX));
    let pass = |tokens, entropy| {
        Pass::new(MicroBatch::new(architecture, config, settings, tokens), &sliced, entropy)
    };
    let inference = pass(settings.forward_tokens, settings.forward_entropy);
    let training = pass(settings.backward_tokens, settings.backward_entropy);
    let count = config.stage_count();
    let stage = |index: u32| {
        let own: Vec<&Chunk> = chunks.iter().skip(index as usize).step_by(count as usize).collect();
        let parameters: Vec<_> = own.iter().map(|chunk| sliced.of(chunk)).collect();
        let trained = settings.trained.then(|| training.training(index, &own));
        Stage {
            layers: own.iter().map(|chunk| chunk.layers.clone()).collect(),
            state: State::new(&parameters, config, settings),
            forward: inference.inference(&own, config.micro_batches.unwrap_or(u32::MAX)),
            backward: trained.as_ref().map(|it| it.peak).unwrap_or_default(),
            gather_buffer: inference.gather_buffer(),
            in_flight: trained.map_or(0, |it| it.in_flight),
        }
    };
    (0..count).map(stage).collect()
}
