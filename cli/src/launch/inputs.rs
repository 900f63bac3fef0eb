//! Tells apart the files that `check` and `plan` are given: a launch, its log and its journals.

use std::io::Write;
use std::path::{Path, PathBuf};

use shardlock_launch::logs::{LoggedRun, is_log};
use tempfile::NamedTempFile;

use crate::input::JobArgs;
use crate::output::BadInput;

/// The files, each in its role.
pub(super) struct Inputs {
    /// The launch's file, or the first of its words.
    pub launch: Option<PathBuf>,
    /// The words after it that are neither of the others.
    pub arguments: Vec<String>,
    pub log: Option<PathBuf>,
    pub journals: Option<PathBuf>,
}

impl Inputs {
    /// A log or a folder of journals may stand anywhere, except as the value of a flag. `log` and
    /// `journals` are what our own flags name.
    pub(super) fn sort(
        job: &JobArgs,
        log: Option<&Path>,
        journals: Option<&Path>,
    ) -> Result<Self, BadInput> {
        let mut inputs = Self {
            launch: None,
            arguments: Vec::new(),
            log: log.map(Path::to_owned),
            journals: journals.map(Path::to_owned),
        };
        let words = [job.path.as_path()].into_iter().chain(job.overrides.iter().map(Path::new));
        let mut is_value = false;
        for (position, word) in words.enumerate() {
            let text = word.to_string_lossy();
            // A script may be given the name of a log that it is to write.
            let may_be_ours = !is_value && (word.exists() || position == 0 && !text.contains('='));
            is_value = text.starts_with('-') && !text.contains('=');
            if may_be_ours && (log == Some(word) || is_log(word)) {
                set_once(&mut inputs.log, word, "logs")?;
            } else if may_be_ours && has_journals(word) {
                set_once(&mut inputs.journals, word, "folders of journals")?;
            } else if inputs.launch.is_none() {
                inputs.launch = Some(word.to_owned());
            } else {
                inputs.arguments.push(text.into_owned());
            }
        }
        Ok(inputs)
    }

    /// Makes the launch's words arguments to the log's own launch, if they are settings alone.
    pub(super) fn append_to_log(&mut self) {
        let is_setting = |word: &mut PathBuf| {
            let text = word.to_string_lossy();
            let is_variable = text.starts_with(|c: char| c.is_ascii_uppercase());
            !word.is_file() && (text.starts_with('-') || text.contains('=') && !is_variable)
        };
        if let Some(first) = self.launch.take_if(is_setting) {
            self.arguments.insert(0, first.to_string_lossy().into_owned());
        }
    }
}

fn set_once(slot: &mut Option<PathBuf>, path: &Path, what: &str) -> Result<(), BadInput> {
    match slot.replace(path.to_owned()).filter(|other| other != path) {
        None => Ok(()),
        Some(other) => {
            let message = format!("{} and {} are both {what}", other.display(), path.display());
            Err(BadInput::new(message).help(
                "give one; if they are a run's output and its errors, join them with --log <(cat A B)",
            ))
        }
    }
}

/// Whether `path` is a journal, or a folder that has one.
pub(super) fn has_journals(path: &Path) -> bool {
    let is_journal = |path: &Path| path.extension().is_some_and(|end| end == "journal");
    let mut entries = path.read_dir().into_iter().flatten().flatten();
    is_journal(path) || entries.any(|entry| is_journal(&entry.path()))
}

/// The model's config that `log` prints, as a file. Without one, `--model` still serves.
pub(super) fn printed_model(log: &LoggedRun) -> Option<NamedTempFile> {
    let text = log.model_config()?;
    let mut file = tempfile::Builder::new().prefix("config-").suffix(".json").tempfile().ok()?;
    file.write_all(text.as_bytes()).ok()?;
    Some(file)
}
