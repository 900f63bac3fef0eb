//! A hub's files in a build without the `hub` feature: those in the local cache, and no others.

use std::path::PathBuf;

use shardlock_model::Header;

use super::files::read_header;
use super::hub::Repository;
use super::{Progress, SourceError};

impl Repository {
    pub(super) fn fetch(
        &self,
        file: &str,
        _progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Option<PathBuf>, SourceError> {
        self.require_cached(file).map(Some)
    }

    pub(super) fn headers(&self, files: &[String]) -> Result<Vec<Header>, SourceError> {
        files.iter().map(|file| read_header(&self.require_cached(file)?)).collect()
    }

    fn require_cached(&self, file: &str) -> Result<PathBuf, SourceError> {
        self.cached(file).ok_or_else(|| SourceError::NoHubFeature {
            id: self.id.clone(),
            file: file.to_owned(),
            cache: self.hub.cache.clone(),
            similar: self.similar(),
        })
    }
}
