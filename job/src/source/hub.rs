//! The hub's settings, and its local cache in the layout that `huggingface_hub` uses.
//!
//! A model's folder holds `blobs/<etag>`, `snapshots/<commit>/<file>` linking to those, and
//! `refs/<revision>` with the commit of each branch.

use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use shardlock_model::spelling::{Tolerance, nearest};

use super::files::CONFIG;
use super::{SourceError, known};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_REVISION: &str = "main";

/// Where hub ids are looked up.
#[derive(Clone)]
pub struct Hub {
    /// The folder of downloaded models.
    pub cache: PathBuf,
    /// The hub's address.
    pub endpoint: String,
    /// The user's access token. Only the endpoint's own origin ever sees it.
    pub token: Option<String>,
    /// Whether downloads are off.
    pub offline: bool,
}

/// One revision of one model on a hub.
#[derive(Clone, Debug)]
pub(super) struct Repository {
    pub(super) hub: Hub,
    pub(super) id: String,
    pub(super) revision: String,
}

impl Hub {
    /// Reads `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN` (or the token that `hf auth login`
    /// saved) and `HF_HUB_OFFLINE`.
    pub fn from_env() -> Self {
        Self::from_variables(|name| env::var(name).ok())
    }

    /// Reads the settings from any set of variables.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let text =
            |name: &str| variable(name).map(|v| v.trim().to_owned()).filter(|v| !v.is_empty());
        let user = || text("HOME").map(PathBuf::from).or_else(env::home_dir).unwrap_or_default();
        let path = |name: &str| {
            text(name).map(|path| {
                path.strip_prefix("~/").map_or_else(|| (&path).into(), |rest| user().join(rest))
            })
        };
        let caches = || path("XDG_CACHE_HOME").unwrap_or_else(|| user().join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"));
        let saved =
            || fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"))).ok();
        let token = text("HF_TOKEN").or_else(saved).map(|token| token.trim().to_owned());
        let on =
            |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        Self {
            cache: path("HF_HUB_CACHE")
                .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or_else(|| home.join("hub")),
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.to_owned()),
            token: token.filter(|token| !token.is_empty()),
            offline: text("HF_HUB_OFFLINE")
                .or_else(|| text("TRANSFORMERS_OFFLINE"))
                .is_some_and(on),
        }
    }
}

/// Leaves out the token.
impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut hub = f.debug_struct("Hub");
        hub.field("cache", &self.cache).field("endpoint", &self.endpoint);
        hub.field("offline", &self.offline).finish_non_exhaustive()
    }
}

impl Repository {
    /// Reads `owner/name`, `name` or the model's web address, with an optional `@revision`.
    pub(super) fn parse(text: &str, hub: Hub) -> Option<Self> {
        let text = text.strip_prefix(DEFAULT_ENDPOINT).map_or(text, |path| path.trim_matches('/'));
        let (id, revision) = text.split_once('@').unwrap_or((text, DEFAULT_REVISION));
        let id = id.trim_end_matches('/');
        let is_id = id.split('/').count() <= 2 && id.split('/').all(is_plain_name);
        let is_file = [".json", ".safetensors"].iter().any(|end| id.ends_with(end));
        (is_id && !is_file && revision.split('/').all(is_plain_name)).then(|| Self {
            hub,
            id: id.to_owned(),
            revision: revision.to_owned(),
        })
    }

    pub(super) fn folder_name(&self) -> String {
        format!("models--{}", self.id.replace('/', "--"))
    }

    pub(super) fn folder(&self) -> PathBuf {
        self.hub.cache.join(self.folder_name())
    }

    /// The commit that the cache holds for this revision. Later files come from it too, so that a
    /// config is never paired with newer weights.
    pub(super) fn commit(&self) -> Option<String> {
        is_commit(&self.revision)
            .then(|| self.revision.clone())
            .or_else(|| read_ref(&self.folder(), &self.revision))
    }

    pub(super) fn cached(&self, file: &str) -> Option<PathBuf> {
        let path = self.folder().join("snapshots").join(self.commit()?).join(file);
        path.is_file().then_some(path)
    }

    /// The built-in config, unless the cache holds the real one.
    pub(super) fn built_in_config(&self) -> Option<String> {
        let applies = self.revision == DEFAULT_REVISION && self.cached(CONFIG).is_none();
        applies.then(|| known::config(&self.id)).flatten()
    }

    /// Whether the config can be had without the network.
    pub(super) fn is_at_hand(&self) -> bool {
        self.cached(CONFIG).is_some() || self.built_in_config().is_some()
    }

    /// A built-in id that this one may be a slip for.
    pub(super) fn similar(&self) -> Option<String> {
        let found = known::well_known(&self.id)
            .or_else(|| nearest(&self.id, known::ids(), Tolerance::Hint));
        found.filter(|found| *found != self.id)
    }

    pub(super) fn unknown(&self) -> SourceError {
        SourceError::NoSuchModel { id: self.id.clone(), similar: self.similar() }
    }
}

/// Whether `name` is safe as one step of both a path and an address.
pub(super) fn is_plain_name(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    (1..=128).contains(&name.len()) && !name.starts_with('.') && name.chars().all(allowed)
}

pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.chars().all(|c| c.is_ascii_hexdigit())
}

fn read_ref(folder: &Path, revision: &str) -> Option<String> {
    let text = fs::read_to_string(folder.join("refs").join(revision)).ok()?;
    Some(text.trim().to_owned()).filter(|commit| is_plain_name(commit))
}

/// The current snapshot, if `folder` is one model's folder in a cache.
pub(super) fn snapshot_within(folder: &Path) -> Option<PathBuf> {
    Some(folder.join("snapshots").join(read_ref(folder, DEFAULT_REVISION)?))
}
