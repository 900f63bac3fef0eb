//! Finding and decoding the files that a launch refers to.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::error::{LaunchError, Limit, Origin};
use super::setup::Setup;
use shardlock_job::text::{plain, read_text};

/// The text of a file, with Unix line ends and no byte-order mark.
#[derive(Clone, Debug)]
pub(super) struct Text {
    pub path: Arc<str>,
    pub content: String,
}

impl Text {
    pub(super) fn read(path: &Path) -> Result<Self, LaunchError> {
        Self::read_up_to(path, Limit::FILE)
    }

    /// The `limit` is in KiB.
    pub(super) fn read_up_to(path: &Path, limit: Limit) -> Result<Self, LaunchError> {
        let name: Arc<str> = path.to_string_lossy().into();
        let at = Origin::at(&name, 0);
        let unreadable = |reason: String| LaunchError::Unreadable { at: at.clone(), reason };
        let content = read_text(path, limit.0 as u64 * 1024)
            .map_err(|error| unreadable(format!("cannot be read: {error}")))?
            .ok_or_else(|| limit.exceeded(&at))?;
        let text = Self::new(name, &content);
        if text.content.contains('\0') {
            let reason =
                "is not a text file, or is UTF-16 with no byte-order mark; save it as UTF-8";
            return Err(unreadable(reason.into()));
        }
        if text.content.trim_start().starts_with("```") {
            return Err(unreadable("is inside a Markdown fence; remove that".into()));
        }
        Ok(text)
    }

    pub(super) fn refuse_empty(&self) -> Result<(), LaunchError> {
        match self.content.trim() {
            "" => Err(LaunchError::malformed(&Origin::at(&self.path, 0), "the file is empty")),
            _ => Ok(()),
        }
    }

    /// In place of a syntax `error`, whatever pasting has left in the text that would cause one.
    pub(super) fn blame(&self, error: LaunchError) -> LaunchError {
        let cause = |(line, number): (&str, usize)| {
            let reason = match line.trim_start() {
                line if line.contains('\u{a0}') => "this line holds a no-break space; retype it",
                line if line.contains('\u{1b}') => "this line holds a terminal's colour codes",
                line if line.starts_with("//") => "`//` does not begin a comment here; remove it",
                _ => return None,
            };
            Some(LaunchError::malformed(&Origin::at(&self.path, number), reason))
        };
        let is_syntax = matches!(error, LaunchError::Malformed { .. });
        self.content.lines().zip(1..).find_map(cause).filter(|_| is_syntax).unwrap_or(error)
    }

    pub(super) fn new(path: Arc<str>, content: &str) -> Self {
        Self { path, content: plain(content) }
    }
}

/// Where a launch's companion files are looked for.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Companions {
    /// Searched in order, before the working folder.
    pub(super) entered: Vec<PathBuf>,
    /// The folder of the script, searched after the working folder.
    pub(super) beside: PathBuf,
    /// What the script itself writes with here-documents. `None` if only a run could tell.
    pub(super) written: BTreeMap<String, Option<Arc<str>>>,
    /// What the script has installed and activated so far.
    pub setups: Vec<Arc<Setup>>,
}

impl Companions {
    pub(super) fn beside(file: &Path) -> Self {
        Self { beside: file.parent().map(Path::to_owned).unwrap_or_default(), ..Self::default() }
    }

    /// The file or folder that `name` refers to, if it is on this machine.
    pub(super) fn locate(&self, name: &str) -> Option<PathBuf> {
        if let Some(rest) = name.strip_prefix("~/") {
            return Some(std::env::home_dir()?.join(rest)).filter(|path| path.exists());
        }
        // Scripts in a repository name their companions from its root, which is above them.
        let above = self.beside.ancestors().map(|folder| folder.join(name));
        let entered = self.entered.iter().map(|folder| folder.join(name));
        entered.chain([PathBuf::from(name)]).chain(above).find(|path| path.exists())
    }

    /// What the script has written to the file `name`, however it spelled that file's path.
    fn written_to(&self, name: &str) -> Option<&Option<Arc<str>>> {
        let plain = |path: &str| -> PathBuf {
            Path::new(path).components().filter(|part| *part != Component::CurDir).collect()
        };
        let real = |path: &str| self.locate(path)?.canonicalize().ok();
        let is_same = |other: &str| {
            let has_same_name = Path::new(other).file_name() == Path::new(name).file_name();
            let is_same_file = || real(name).is_some_and(|file| real(other) == Some(file));
            has_same_name && (plain(other) == plain(name) || is_same_file())
        };
        let respelled = || self.written.iter().find(|(other, _)| is_same(other));
        self.written.get(name).or_else(|| respelled().map(|(_, text)| text))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.written_to(name).is_some() || self.locate(name).is_some_and(|path| path.is_file())
    }

    pub(super) fn read(&self, name: &str, named_at: &Origin) -> Result<Text, LaunchError> {
        let unreadable = |reason| LaunchError::Unreadable { at: named_at.clone(), reason };
        match self.written_to(name) {
            Some(Some(content)) => Ok(Text::new(name.into(), content)),
            Some(None) => Err(unreadable(format!(
                "the script writes `{name}` in a way that only a run could tell; supply its \
                 variables with --env, or check the launch with the file as it will be"
            ))),
            // Only plain files: opening a pipe or a device could block or have an effect.
            None => match self.locate(name).filter(|path| path.is_file()) {
                Some(path) => Text::read(&path),
                None => Err(unreadable(format!(
                    "`{name}` is in neither the working folder nor the launch's; copy it to one"
                ))),
            },
        }
    }
}
