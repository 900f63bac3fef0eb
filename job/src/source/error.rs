//! Why a model could not be found or read.

use std::io;
use std::path::{Path, PathBuf};

use shardlock_model::{CheckpointError, ConfigError};

/// Why a model could not be found or read. Each message names the place and the likely fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message documents its variant and its fields")]
pub enum SourceError {
    #[error("no model at {path:?}: there is no such file or folder{}", or_else(.similar))]
    NoSuchPath { path: PathBuf, similar: Option<String> },
    #[error("{id:?} is no file or folder, and the hub shows no such model{}", or_else(.similar))]
    NoSuchModel { id: String, similar: Option<String> },
    #[error("{}: no config.json here; {}", folder.display(), config_fix(*adapter))]
    NoConfig { folder: PathBuf, adapter: bool },
    #[error("{}: {error}", path.display())]
    Config { path: PathBuf, error: ConfigError },
    #[error(
        "{}: {error}; with its safetensors files beside it, it is read from their headers",
        path.display()
    )]
    UnknownArchitecture { path: PathBuf, error: ConfigError },
    #[error("{}: larger than 64 MiB, so not a config or an index; name the model's folder", path.display())]
    TooLarge { path: PathBuf },
    #[error(
        "{}: no model.safetensors or model.safetensors.index.json here; download the weights, or \
         save them in that format with `save_pretrained`",
        folder.display()
    )]
    NoWeights { folder: PathBuf },
    #[error("{}: missing, though the model needs it; download or copy it again", path.display())]
    MissingFile { path: PathBuf },
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    #[error("{}: cannot {action} it: {error}", path.display())]
    Io { action: &'static str, path: PathBuf, error: io::Error },
    #[error(
        "{file} of {id:?} is not in {}, and downloads are off (HF_HUB_OFFLINE){}",
        cache.display(), or_else(.similar)
    )]
    Offline { id: String, file: String, cache: PathBuf, similar: Option<String> },
    #[error(
        "the hub refused {id:?} with status {status}: it does not exist, or needs its licence \
         accepted and HF_TOKEN set{}",
        or_else(.similar)
    )]
    Denied { id: String, status: u16, similar: Option<String> },
    #[error("cannot download {url}: {cause}; check the connection and HF_ENDPOINT{}", or_else(.similar))]
    Download { url: String, cause: String, similar: Option<String> },
    #[error(
        "{file} of {id:?} is not in {}, and this program cannot download: build it with the `hub` \
         feature of shardlock-job, or run `hf download {id}` first{}",
        cache.display(), or_else(.similar)
    )]
    NoHubFeature { id: String, file: String, cache: PathBuf, similar: Option<String> },
}

fn or_else(similar: &Option<String>) -> String {
    match similar {
        Some(name) => format!("; did you mean {name:?}?"),
        None => {
            "; a model is a folder, a config.json, or a hub id such as Qwen/Qwen2.5-7B".to_owned()
        }
    }
}

fn config_fix(adapter: bool) -> &'static str {
    if adapter {
        "this is an adapter, so name its base model and give the LoRA rank"
    } else {
        "name the folder that holds the model's config.json"
    }
}

impl SourceError {
    pub(super) fn io(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Io { action, path: path.to_owned(), error }
    }
}
