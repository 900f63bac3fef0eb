//! The models that have been found so far.

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use shardlock_core::{Allocator, Role, SpecError};
use shardlock_model::Architecture;
use shardlock_model::memory::Settings;
use shardlock_model::spec::SizedModel;

use crate::source::{Source, SourceError};

/// How many sized trainers are remembered. A search for settings that fit comes back to a few dozen.
const SIZED_MAX: usize = 64;

/// Finds the model behind each `source` once, however many variants of a job are resolved.
#[derive(Clone, Debug, Default)]
pub struct Library {
    folder: PathBuf,
    found: Arc<Mutex<HashMap<String, Found>>>,
    /// Newest first.
    sized: Arc<Mutex<VecDeque<(Sizing, SizedModel)>>>,
}

type Found = (Source, Arc<Architecture>);

/// The arguments of [`SizedModel::trainer`].
#[derive(Debug)]
pub(super) struct Sizing {
    pub role: Role,
    pub architecture: Arc<Architecture>,
    pub settings: Settings,
    pub allocator: Allocator,
    pub adapters: Vec<(Role, u32)>,
}

impl Sizing {
    fn is_same(&self, other: &Self) -> bool {
        let Self { role, architecture, settings, allocator, adapters } = self;
        // A library has one `Architecture` for each source, and comparing two is slow.
        Arc::ptr_eq(architecture, &other.architecture)
            && *role == other.role
            && *settings == other.settings
            && *allocator == other.allocator
            && *adapters == other.adapters
    }
}

impl Library {
    /// A library in which paths are relative to `folder`.
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), ..Self::default() }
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

    /// The model called `name`, with an adapter only on `targets`.
    pub(super) fn with_lora_targets(
        &self,
        name: &str,
        source: &Source,
        architecture: &Architecture,
        targets: &[String],
    ) -> Arc<Architecture> {
        let mut found = self.found.lock().unwrap_or_else(PoisonError::into_inner);
        // No path has a null byte, so no source has this name.
        let entry = found.entry(format!("{name}\0{targets:?}"));
        let make = || (source.clone(), Arc::new(architecture.with_lora_targets(targets)));
        Arc::clone(&entry.or_insert_with(make).1)
    }

    /// Sizes a trainer. That is most of the time that a job takes to resolve, and a variant of the
    /// job usually changes one model at most, so recent results are kept.
    pub(super) fn size_trainer(&self, sizing: Sizing) -> Result<SizedModel, SpecError> {
        let mut recent = self.sized.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, sized)) = recent.iter().find(|(known, _)| known.is_same(&sizing)) {
            return Ok(sized.clone());
        }
        let Sizing { role, architecture, settings, allocator, adapters } = &sizing;
        let sized = SizedModel::trainer(*role, architecture, settings, *allocator, adapters)?;
        recent.push_front((sizing, sized.clone()));
        recent.truncate(SIZED_MAX);
        Ok(sized)
    }
}
