//! What a script does to its Python environment before it starts a program.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::command::Invocation;
use super::error::Origin;
use super::files::Companions;

/// Only the latest are kept.
const SETUPS_MAX: usize = 32;

/// A command that installs packages, chooses an environment or starts a container.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Setup {
    /// With whatever is unknown as it was written.
    pub words: Vec<String>,
    pub origin: Origin,
    /// False if only a run could tell whether it is run.
    pub is_certain: bool,
}

/// Whether a command with these words may be one.
pub(super) fn is_setup(words: &[&str]) -> bool {
    let verbs =
        ["install", "add", "activate", "clone", "docker", "podman", "singularity", "apptainer"];
    let is_git = words.first() == Some(&"git");
    let undoings = ["deactivate", "uninstall"];
    let moves = ["checkout", "switch", "pull", "reset", "merge", "rebase"];
    words.iter().any(|word| {
        if undoings.contains(word) || is_git && moves.contains(word) {
            return true;
        }
        let name = word.rsplit('/').next().unwrap_or(word);
        verbs.contains(&name) || name == "conda.sh" || word.starts_with("--container-image")
    })
}

impl Companions {
    pub(super) fn add_setup(&mut self, setup: Setup) {
        if self.setups.len() == SETUPS_MAX {
            self.setups.remove(0);
        }
        self.setups.push(setup.into());
    }

    /// Notes that the setups which are not among the `earlier` may not have been run.
    pub(super) fn doubt_setups_since(&mut self, earlier: &[Arc<Setup>]) {
        for setup in &mut self.setups {
            if !earlier.iter().any(|it| Arc::ptr_eq(it, setup)) {
                Arc::make_mut(setup).is_certain = false;
            }
        }
    }
}

impl Invocation {
    /// Those that come before the program, in order, and last its own launcher.
    pub(crate) fn setups(&self) -> Vec<Setup> {
        let mut words: Vec<String> = self.launcher_words.iter().map(|it| it.text.clone()).collect();
        words.extend(self.tool.clone());
        let earlier = self.companions.setups.iter().map(|setup| Setup::clone(setup));
        earlier.chain([Setup { words, origin: self.origin.clone(), is_certain: true }]).collect()
    }

    /// The folder that the script has entered, wherever it may be on this machine.
    pub(crate) fn entered_folders(&self) -> impl Iterator<Item = PathBuf> {
        let entered = self.companions.entered.iter();
        let places = entered.flat_map(|it| [it.clone(), self.companions.beside.join(it)]);
        places.filter(|folder| folder.is_dir()).take(1)
    }

    /// The folder of the launch's file or of its log, if it has either.
    pub(crate) fn folder(&self) -> Option<&Path> {
        let folder = &self.companions.beside;
        let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
        (self.origin != Origin::CommandLine).then_some(folder)
    }
}
