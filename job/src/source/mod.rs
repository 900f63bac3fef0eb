//! Finding and reading models: a folder, a `config.json`, the text of one, or a hub id.

#[cfg(feature = "hub")]
mod download;
mod error;
mod files;
mod hub;
mod known;
#[cfg(not(feature = "hub"))]
mod no_download;
mod progress;

use std::path::{Path, PathBuf};

use shardlock_model::spelling::{Tolerance, nearest};
use shardlock_model::{Architecture, Checkpoint, ConfigError, Header};

pub use error::SourceError;
use files::{CONFIG, INDEX, WEIGHTS, absent_weights, parent, read_header, read_text};
pub use hub::Hub;
use hub::Repository;
pub use known::well_known;
pub use progress::{Progress, show_progress};

/// Where a model's files are.
#[derive(Clone, Debug)]
pub struct Source(Location);

#[derive(Clone, Debug)]
enum Location {
    Folder {
        folder: PathBuf,
        config: PathBuf,
    },
    Hub(Repository),
    /// The text of a config, with no files.
    Text(String),
}

impl Source {
    /// Resolves what a user wrote: a path, from `base` if relative, or else a hub id such as
    /// `Qwen/Qwen2.5-7B` or `Qwen/Qwen2.5-7B@revision`. The hub's settings come from the
    /// environment. A name that begins with `{` is the text of a config.
    pub fn new(name: &str, base: &Path) -> Result<Self, SourceError> {
        Self::with_hub(name, base, Hub::from_env())
    }

    /// The same, with the settings of `hub` in place of those in the environment.
    pub fn with_hub(name: &str, base: &Path, hub: Hub) -> Result<Self, SourceError> {
        let name = name.trim();
        if name.starts_with('{') {
            return Ok(Self(Location::Text(name.to_owned())));
        }
        let path = match (name.strip_prefix("~/"), std::env::home_dir()) {
            (Some(rest), Some(home)) => home.join(rest),
            _ => base.join(name),
        };
        if name.is_empty() {
            return Err(SourceError::NoSuchPath { path: PathBuf::new(), similar: None });
        }
        if path.exists() {
            return Ok(Self::local(path));
        }
        // `models/qwen` is a mistyped path, not an id, where there is a `models` folder.
        let in_a_folder = name.contains('/') && path.parent().is_some_and(Path::is_dir);
        match Repository::parse(name, hub).filter(|found| !in_a_folder || found.is_at_hand()) {
            Some(repository) => Ok(Self(Location::Hub(repository))),
            None => Err(SourceError::NoSuchPath { similar: similar_path(&path), path }),
        }
    }

    fn local(path: PathBuf) -> Self {
        let (folder, named) = match path.parent() {
            Some(parent) if !path.is_dir() => (parent.to_owned(), true),
            _ => (hub::snapshot_within(&path).unwrap_or_else(|| path.clone()), false),
        };
        let is_weights =
            path.extension().is_some_and(|end| end == "safetensors") || path.ends_with(INDEX);
        let config = if named && !is_weights { path } else { folder.join(CONFIG) };
        Self(Location::Folder { folder, config })
    }

    /// What the model is made of. No weights are downloaded.
    ///
    /// A hub id is looked up in the local cache, then in the built-in table, and only then on the
    /// hub. An architecture that is not built in is read from its weight files' headers.
    pub fn architecture(&self) -> Result<Architecture, SourceError> {
        let (path, text) = self.config()?;
        let error = match Architecture::from_config(&text) {
            Ok(architecture) => return Ok(architecture),
            Err(error) => error,
        };
        if !matches!(error, ConfigError::UnknownType { .. }) {
            return Err(SourceError::Config { path, error });
        }
        let folder = parent(&path);
        let headers = match &self.0 {
            Location::Text(_) => return Err(SourceError::UnknownArchitecture { path, error }),
            Location::Folder { .. } => self.headers(&mut |_| {}),
            Location::Hub(repository) => {
                self.weight_files(&mut |_| {}).and_then(|names| repository.headers(&names))
            }
        };
        match headers {
            Ok(headers) => Ok(Architecture::from_headers(&text, folder, &headers)?),
            Err(
                SourceError::NoWeights { .. }
                | SourceError::Offline { .. }
                | SourceError::NoHubFeature { .. },
            ) => Err(SourceError::UnknownArchitecture { path, error }),
            Err(other) => Err(other),
        }
    }

    /// The weight files, downloaded if need be, and checked against `architecture`.
    pub fn checkpoint(
        &self,
        architecture: &Architecture,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Checkpoint, SourceError> {
        let headers = self.headers(progress)?;
        let config = self.file(CONFIG, progress).unwrap_or_else(|_| self.location().join(CONFIG));
        Ok(Checkpoint::new(architecture, parent(&config), &headers)?)
    }

    /// The path of one of the model's files, such as `tokenizer.json`, downloaded if need be.
    pub fn file(
        &self,
        name: &str,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<PathBuf, SourceError> {
        let missing = || SourceError::MissingFile { path: self.location().join(name) };
        self.find(name, progress)?.ok_or_else(missing)
    }

    fn find(
        &self,
        name: &str,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Option<PathBuf>, SourceError> {
        match &self.0 {
            Location::Folder { folder, .. } => {
                Ok(Some(folder.join(name)).filter(|path| path.exists()))
            }
            Location::Hub(repository) => repository.fetch(name, progress),
            Location::Text(_) => Ok(None),
        }
    }

    /// The folder or the id, for messages.
    fn location(&self) -> &Path {
        match &self.0 {
            Location::Folder { folder, .. } => folder,
            Location::Hub(repository) => Path::new(&repository.id),
            Location::Text(_) => Path::new("source"),
        }
    }

    fn config(&self) -> Result<(PathBuf, String), SourceError> {
        let path = match &self.0 {
            Location::Text(text) => return Ok((self.location().to_owned(), text.clone())),
            Location::Folder { config, .. } if config.exists() => config.clone(),
            Location::Folder { folder, .. } => {
                let adapter = folder.join("adapter_config.json").exists();
                return Err(SourceError::NoConfig { folder: folder.clone(), adapter });
            }
            Location::Hub(repository) => match repository.built_in_config() {
                Some(text) => return Ok((self.location().join(CONFIG), text)),
                None => {
                    repository.fetch(CONFIG, &mut |_| {})?.ok_or_else(|| repository.unknown())?
                }
            },
        };
        Ok((path.clone(), read_text(&path)?))
    }

    fn weight_files(
        &self,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Vec<String>, SourceError> {
        let single = match &self.0 {
            Location::Folder { folder, .. } => folder.join(WEIGHTS).exists(),
            Location::Text(_) => true,
            Location::Hub(repository) => {
                repository.cached(WEIGHTS).is_some()
                    || repository.hub.offline && repository.cached(INDEX).is_none()
            }
        };
        // Like transformers, prefer the single file to an index that an earlier save left behind.
        match if single { None } else { self.find(INDEX, progress)? } {
            Some(index) => Ok(Checkpoint::indexed_files(&index, &read_text(&index)?)?),
            None => Ok(vec![WEIGHTS.to_owned()]),
        }
    }

    fn headers(&self, progress: &mut dyn FnMut(Progress<'_>)) -> Result<Vec<Header>, SourceError> {
        let names = self.weight_files(progress)?;
        let read = |name: &String| match self.find(name, progress)? {
            Some(path) => read_header(&path),
            None => Err(absent_weights(self.location(), name)),
        };
        names.iter().map(read).collect()
    }
}

/// A neighbour of `path` with nearly its name, or else the built-in id of that name.
fn similar_path(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_str()?;
    let neighbours = std::fs::read_dir(parent(path)).into_iter().flatten().flatten().take(10_000);
    let names = neighbours.filter_map(|entry| entry.file_name().into_string().ok());
    let neighbour = nearest(name, names, Tolerance::Hint)
        .map(|name| path.with_file_name(name).display().to_string());
    neighbour.or_else(|| well_known(name))
}
