//! The files of a model, and reading one that is on disk.

use std::fs::File;
use std::path::Path;

use shardlock_model::Header;

use super::error::SourceError;
use crate::text;

pub(super) const CONFIG: &str = "config.json";
pub(super) const WEIGHTS: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";

/// The longest config or index that is read. DeepSeek-V3's index takes 9 MB.
const TEXT_BYTES_MAX: u64 = 64 << 20;

pub(super) fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."))
}

pub(super) fn read_header(path: &Path) -> Result<Header, SourceError> {
    let file = File::open(path).map_err(SourceError::io("read", path))?;
    let length = file.metadata().map_err(SourceError::io("read", path))?.len();
    Ok(Header::read(path, file, length)?)
}

pub(super) fn read_text(path: &Path) -> Result<String, SourceError> {
    let text = text::read_text(path, TEXT_BYTES_MAX).map_err(SourceError::io("read", path))?;
    text.ok_or_else(|| SourceError::TooLarge { path: path.to_owned() })
}

/// The error for a weight file that `folder` lacks.
pub(super) fn absent_weights(folder: &Path, name: &str) -> SourceError {
    if name == WEIGHTS {
        SourceError::NoWeights { folder: folder.to_owned() }
    } else {
        SourceError::MissingFile { path: folder.join(name) }
    }
}
