//! What can be wrong with weight files.

use std::path::{Path, PathBuf};

/// A fault in weight files, with the place and the likely fix.
#[derive(Debug, thiserror::Error)]
#[error("{}: {fault}", path.display())]
pub struct CheckpointError {
    /// The file at fault, or the folder when no one file is.
    pub path: PathBuf,
    fault: CheckpointFault,
}

const AGAIN: &str = "delete it and download or copy it again";
const SAME_MODEL: &str = "take config.json and the weights from the same model";

#[derive(Debug, thiserror::Error)]
pub(super) enum CheckpointFault {
    #[error("cannot read it: {0}")]
    Unreadable(std::io::Error),
    #[error("this is a Git LFS pointer, not the weights; run `git lfs pull` in its folder")]
    LfsPointer,
    #[error("not a safetensors file: {0}; {AGAIN}")]
    Malformed(String),
    #[error("truncated: it ends at byte {length}, but {what} runs to byte {needed}; {AGAIN}")]
    Truncated { length: u64, what: String, needed: u64 },
    #[error("not an index of weight files: {0}; {AGAIN}")]
    Index(String),
    #[error("{tensor:?} is also in {}; remove the file that is left over", other.display())]
    Duplicate { tensor: String, other: PathBuf },
    #[error("no weight file holds {tensor:?}, which config.json implies; {}", missing_fix(*is_head))]
    Missing { tensor: String, is_head: bool },
    #[error("{tensor:?} has shape {found:?}, but config.json implies {expected:?}; {SAME_MODEL}")]
    Shape { tensor: String, found: Vec<u64>, expected: Vec<u64> },
    #[error(
        "{tensor:?} holds its experts transposed, as Qwen3-VL's releases do, which cannot be loaded yet; \
         `check` and `plan` need only config.json, and `rehearse` takes `--weights generated`"
    )]
    TransposedExperts { tensor: String },
    #[error(
        "it holds {tensor:?}, but `num_hidden_layers` in config.json is {layers}; {SAME_MODEL}"
    )]
    FurtherLayer { tensor: String, layers: u64 },
    #[error(
        "{tensor:?} is stored as {dtype:?}; use an unquantised checkpoint (fp32, bf16 or fp16)"
    )]
    Dtype { tensor: String, dtype: String },
    #[error("its weight files hold no parameters; download or copy them again")]
    Empty,
}

fn missing_fix(is_head: bool) -> &'static str {
    if is_head {
        "if it is tied to the embedding, set `tie_word_embeddings` to true"
    } else {
        SAME_MODEL
    }
}

impl CheckpointFault {
    pub(super) fn at(self, path: &Path) -> CheckpointError {
        CheckpointError { path: path.to_owned(), fault: self }
    }
}
