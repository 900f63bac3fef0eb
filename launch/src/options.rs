//! What a user supplies beside a launch.

use std::fmt;
use std::str::FromStr;

use shardlock_core::Bytes;
use shardlock_job::suggest;

use crate::frameworks::{FRAMEWORKS, Framework, Release};
use crate::versions::Clue;

/// What a launch does not say.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The memory of one GPU.
    pub gpu_memory: Bytes,
    /// The memory of one node. Left out, the need is reported and not judged.
    pub host_memory: Option<Bytes>,
    /// All GPUs, in place of what the launch says.
    pub gpus: Option<u32>,
    /// The framework, in place of detection.
    pub from: Option<Selection>,
    /// Versions of engines by name, such as `vllm`, in place of those that a release is tried with.
    pub engine_versions: Vec<(String, Version)>,
    /// Sources of models, each for one role or for all.
    pub models: Vec<(Option<String>, String)>,
    /// The mean tokens in a sequence, prompt and response together.
    pub mean_tokens: Option<u64>,
    /// The most tokens in a sequence.
    pub max_tokens: Option<u64>,
    /// What the processes on a trainer's GPU were measured to hold outside PyTorch's allocator,
    /// an engine's process included.
    pub floor: Option<Bytes>,
    /// Where these facts came from, if not from flags. The report repeats them.
    pub notes: Vec<String>,
    /// What a log says of the versions, the most certain first.
    pub(crate) clues: Vec<Clue>,
    /// The releases that a log's run cannot have been of.
    pub(crate) ruled_out: Vec<&'static str>,
}

impl Options {
    /// Nothing but the size of a GPU.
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
    pub(crate) release: Option<&'static Release>,
}

/// A framework or version that is not known.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SelectionError(String);

impl Version {
    /// Later than every version.
    pub(crate) const NEWEST: Self = Self([u32::MAX; 3]);

    /// The numbers that `text` begins with, whatever follows them.
    pub(crate) fn leading(text: &str) -> Option<Self> {
        let mut numbers = text.trim().trim_start_matches('v').split('.').map_while(|part| {
            part.split(|c: char| !c.is_ascii_digit()).next().and_then(|digits| digits.parse().ok())
        });
        Some(Self([numbers.next()?, numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)]))
    }
}

/// The words that may follow a version's numbers: those of PEP 440, and those of a GPU's build.
const SUFFIXES: [&str; 13] =
    ["", "a", "b", "c", "rc", "alpha", "beta", "pre", "preview", "post", "dev", "cu", "rocm"];

/// Reads `0.9`, `v0.8.5.post1`, `0.10.0rc1` and `0.9.x`.
impl FromStr for Version {
    type Err = SelectionError;

    fn from_str(text: &str) -> Result<Self, SelectionError> {
        let lowercase = text.trim().to_lowercase();
        // What follows a `+` names a build, in any words.
        let public = lowercase.trim_start_matches('v').split('+').next().unwrap_or_default();
        let is_usual = |piece: &str| {
            let word = piece.trim_matches(|c: char| c.is_ascii_digit());
            !piece.is_empty() && SUFFIXES.contains(&word) || piece == "x" || piece == "*"
        };
        Self::leading(public)
            .filter(|_| public.split(['.', '-', '_']).all(is_usual))
            .ok_or_else(|| SelectionError(format!("`{text}` is not a version, such as 0.9.1")))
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
        let release = version.map(|version| find_release(framework, version)).transpose()?;
        Ok(Self { framework, release })
    }
}

/// The release with this name, or else the last that begins at or before this version.
fn find_release(framework: &Framework, text: &str) -> Result<&'static Release, SelectionError> {
    let releases = framework.releases;
    // `0.7` is the release of that name, which need not begin with 0.7.0.
    let name = text.trim_start_matches('v');
    if let Some(named) = releases.iter().find(|release| release.name == name) {
        return Ok(named);
    }
    let version = match text {
        "main" | "latest" => Version::NEWEST,
        _ => text.parse()?,
    };
    releases.iter().rfind(|release| release.since <= version).ok_or_else(|| {
        let first = releases.first().map_or(version, |release| release.since);
        SelectionError(format!("{} before {first} is not modelled", framework.name()))
    })
}

impl fmt::Debug for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let release = self.release.map(|release| release.name);
        f.debug_tuple("Selection").field(&self.framework.name()).field(&release).finish()
    }
}
