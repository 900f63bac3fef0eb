//! Checkpoints: sharded safetensors that appear all at once, and load at any world size.
//!
//! ```text
//! FOLDER/actor/000007/checkpoint.json
//!                     parameters-00000-of-00002.safetensors    each rank's rows, unpadded
//!                     optimizer-00000-of-00002.safetensors
//!                     ...                                      and NAME.xxh3 for each file
//! ```
//!
//! A save writes into `000007.partial`. Each file is flushed to the disk before its checksum is
//! written, and the folder takes its final name only when every checksum is there.

mod directory;
mod disk;
mod export;
mod file;
mod saved;

use std::path::PathBuf;

pub(crate) use directory::{CheckpointDir, DraftCheckpoint, Ownership};
pub(crate) use disk::revalidate;
pub use export::{Export, Exported};
pub(crate) use file::TensorFile;
pub(crate) use saved::SavedCheckpoint;
use serde::{Deserialize, Serialize};
use shardlock_model::Dtype;

use crate::error::Result;
use crate::progress::Progress;

const MANIFEST: &str = "checkpoint.json";
const FORMAT: u32 = 1;

/// Where a job's checkpoints are kept. Every rank must see the same folder.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoints {
    /// Holds a folder for each model.
    pub folder: PathBuf,
    /// How many of each model's stay when a new one is published. The new one always does, and
    /// so do those of an earlier run that this one has not resumed.
    pub keep: usize,
}

impl Checkpoints {
    /// Checkpoints in `folder`, of which the newest `keep` stay.
    pub fn new(folder: impl Into<PathBuf>, keep: usize) -> Self {
        Self { folder: folder.into(), keep }
    }

    /// The folder of the newest checkpoint of the model with this name.
    ///
    /// [`Error::Checkpoint`](crate::Error::Checkpoint) means that it has none. After any other
    /// error, it may have.
    pub fn newest(&self, model: &str) -> Result<PathBuf> {
        let directory = self.directory(model);
        Ok(directory.published(directory.newest()?))
    }

    pub(crate) fn directory(&self, model: &str) -> CheckpointDir {
        // A name is one folder, whatever is in it.
        let name = model.replace('%', "%25").replace('/', "%2F").replace('\\', "%5C");
        CheckpointDir::new(self.folder.join(name), self.keep.max(1))
    }
}

/// The two sets of tensors in a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TensorSet {
    /// The weights, or else the adapter that is trained.
    Parameters,
    Optimizer,
}

impl TensorSet {
    fn file_name(self, rank: u32, shards: u32) -> String {
        let stem = if self == Self::Parameters { "parameters" } else { "optimizer" };
        format!("{stem}-{rank:05}-of-{shards:05}.safetensors")
    }
}

/// What a checkpoint consists of.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    format: u32,
    dtype: Dtype,
    /// Zero if the parameters are the weights.
    lora_rank: u32,
    parameter_shards: u32,
    /// Zero if the optimizer had no state.
    optimizer_shards: u32,
    #[serde(flatten)]
    progress: Progress,
}

impl Manifest {
    pub(crate) fn new(dtype: Dtype, lora_rank: u32, progress: Progress) -> Self {
        Self {
            format: FORMAT,
            dtype,
            lora_rank,
            parameter_shards: 0,
            optimizer_shards: 0,
            progress,
        }
    }

    pub(crate) fn set_shards(&mut self, kind: TensorSet, shards: u32) {
        match kind {
            TensorSet::Parameters => self.parameter_shards = shards,
            TensorSet::Optimizer => self.optimizer_shards = shards,
        }
    }

    /// The names of its tensor files.
    fn files(&self) -> impl Iterator<Item = String> {
        let sets = [
            (TensorSet::Parameters, self.parameter_shards),
            (TensorSet::Optimizer, self.optimizer_shards),
        ];
        sets.into_iter()
            .flat_map(|(kind, shards)| (0..shards).map(move |rank| kind.file_name(rank, shards)))
    }
}
