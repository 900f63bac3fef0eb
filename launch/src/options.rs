//! What a user supplies beside a launch.

use std::fmt;
use std::str::FromStr;

use shardlock_core::Bytes;
use shardlock_job::suggest;

use crate::frameworks::{FRAMEWORKS, Framework};

/// What a launch does not say.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The memory of one card.
    pub gpu_memory: Bytes,
    /// The memory of one node. Left out, the need is reported and not judged.
    pub host_memory: Option<Bytes>,
    /// All GPUs, in place of what the launch says.
    pub gpus: Option<u32>,
    /// The framework, in place of detection.
    pub from: Option<Selection>,
    /// The version of vLLM.
    pub vllm: Option<Version>,
    /// Sources of models, each for one role or for all.
    pub models: Vec<(Option<String>, String)>,
    /// The mean tokens in a sequence, prompt and response together.
    pub mean_tokens: Option<u64>,
    /// The most tokens in a sequence.
    pub max_tokens: Option<u64>,
}

impl Options {
    /// Nothing but the size of a card.
    pub fn new(gpu_memory: Bytes) -> Self {
        Self { gpu_memory, ..Self::default() }
    }
}

/// Major, minor and patch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub(crate) [u32; 3]);

/// A framework, and perhaps a version of it: `verl`, `verl@0.5` or `verl@main`.
#[derive(Clone)]
pub struct Selection {
    pub(crate) framework: &'static Framework,
    /// A position in its list of releases.
    pub(crate) release: Option<usize>,
}

/// A framework or version that is not known.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SelectionError(String);

/// Reads `0.9`, `v0.8.5.post1` and `0.10.0rc1`.
impl FromStr for Version {
    type Err = SelectionError;

    fn from_str(text: &str) -> Result<Self, SelectionError> {
        let mut numbers = text.trim().trim_start_matches('v').split('.').map_while(|part| {
            part.split(|c: char| !c.is_ascii_digit()).next().and_then(|digits| digits.parse().ok())
        });
        let major = numbers
            .next()
            .ok_or_else(|| SelectionError(format!("`{text}` is not a version, such as 0.9.1")))?;
        Ok(Self([major, numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)]))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "{major}.{minor}.{patch}")
    }
}

impl FromStr for Selection {
    type Err = SelectionError;

    fn from_str(text: &str) -> Result<Self, SelectionError> {
        let text = text.trim().to_lowercase();
        let (name, version) =
            text.split_once('@').map_or((&*text, None), |(name, version)| (name, Some(version)));
        let Some(&framework) = FRAMEWORKS.iter().find(|framework| framework.names.contains(&name))
        else {
            let known = suggest(name, FRAMEWORKS.iter().map(|framework| framework.name()));
            return Err(SelectionError(format!("`{name}` is not modelled; {known}")));
        };
        let version = match version {
            None => return Ok(Self { framework, release: None }),
            Some("main" | "latest") => Version([u32::MAX; 3]),
            // `0.7` is the release of that name, which need not begin with 0.7.0.
            Some(version) => {
                let mut releases = framework.releases.iter();
                let named =
                    releases.find(|release| release.name == version.trim_start_matches('v'));
                named.map_or_else(|| version.parse(), |release| Ok(release.since))?
            }
        };
        match framework.releases.iter().rposition(|release| release.since <= version) {
            Some(release) => Ok(Self { framework, release: Some(release) }),
            None => {
                let first = framework.releases.first().map_or(version, |release| release.since);
                Err(SelectionError(format!("{name} before {first} is not modelled")))
            }
        }
    }
}

impl fmt::Debug for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Selection").field(&self.framework.name()).field(&self.release).finish()
    }
}
