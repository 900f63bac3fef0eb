//! The models that have been found so far.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use shardlock_model::Architecture;

use crate::source::{Source, SourceError};

/// Finds the model behind each `source` once, however many variants of a job are resolved.
#[derive(Clone, Debug, Default)]
pub struct Library {
    folder: PathBuf,
    found: Arc<Mutex<HashMap<String, Found>>>,
}

type Found = (Source, Arc<Architecture>);

impl Library {
    /// A library in which paths are relative to `folder`.
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), found: Arc::default() }
    }

    /// The model called `name`: a path or a hub id.
    pub fn find(&self, name: &str) -> Result<(Source, Arc<Architecture>), SourceError> {
        let mut found = self.found.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(model) = found.get(name) {
            return Ok(model.clone());
        }
        // A path on the command line is relative to the working folder instead.
        let is_here = !self.folder.join(name).exists() && Path::new(name).exists();
        let source = Source::new(name, if is_here { Path::new("") } else { &self.folder })?;
        let architecture = Arc::new(source.architecture()?);
        Ok(found.entry(name.to_owned()).or_insert((source, architecture)).clone())
    }
}
