//! What becomes unknown after a command that is not followed, so that no old value outlives it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::state::{Mark, State};
use super::{Result, Shell};

/// Tools whose output, once it is evaluated, only sets up an interpreter or a login.
const SETUP_TOOLS: [&str; 9] =
    ["conda", "mamba", "pyenv", "pixi", "brew", "module", "spack", "ssh-agent", "dircolors"];

/// The files that a script has written, with their text where it is known.
pub(super) type Written = BTreeMap<String, Option<Arc<str>>>;

impl Shell {
    /// Forgets what differs from `other`. `--env` can then supply each such variable.
    pub(super) fn join(&mut self, other: &State, doubt: Mark) -> Result<()> {
        let written = self.state.join(other, doubt);
        self.spend(written)?;
        for name in self.state.holders(doubt) {
            self.set(&name, doubt.text());
        }
        Ok(())
    }

    /// `command` may have assigned any variable. Those that it is itself built from are kept, such as
    /// the folder of a file to source.
    pub(super) fn doubt_every_variable(&mut self, command: &str) -> Result<()> {
        self.count_state_copy()?;
        self.count_work(command.len().saturating_mul(self.state.variables.len()))?;
        let mut kept = self.state.clone();
        kept.variables.retain(|name, variable| {
            let value = variable.get("0").map_or("", |field| &field.text);
            ["HOME", "PWD", "IFS"].contains(&name.as_str())
                || name.starts_with("SLURM_")
                || self.given.get(name).is_some_and(|given| given == value)
                || Mark::first_in(value).is_some()
                || value.contains(['/', '.']) && command.contains(&format!(" {value}/"))
        });
        let doubt = self.doubt(command);
        let source = self.shown(&doubt.text());
        let note =
            format!("{}: `{source}` is not followed, and is taken to set no new variable", self.at);
        self.trace.assumptions.insert(note);
        self.join(&kept, doubt)
    }

    /// Whether `text` begins with what only a run could tell, where a name or a command belongs.
    /// If so, `builtin` may assign any variable.
    pub(super) fn doubt_unknown_name(&mut self, builtin: &str, text: &str) -> Result<bool> {
        let name = text.trim_start().split(['=', ' ', '[']).next().unwrap_or_default();
        let mut causes = name.chars().filter_map(Mark::of).filter_map(|mark| self.cause(mark));
        let Some(cause) = causes.find(|cause| !cause.unset) else { return Ok(false) };
        if !SETUP_TOOLS.iter().any(|tool| cause.source.contains(tool)) {
            self.doubt_every_variable(&format!("{builtin} {text}"))?;
        }
        Ok(true)
    }

    /// Assigns to what a builtin was given as a name, which may be unknown or an array's item.
    pub(super) fn set_target(&mut self, builtin: &str, target: &str, text: String) -> Result<()> {
        if self.doubt_unknown_name(builtin, target)? {
            return Ok(());
        }
        match target.strip_suffix(']').and_then(|rest| rest.split_once('[')) {
            Some((name, index)) => {
                let key = self.key(name, index)?;
                let field = self.supplied(name, text);
                self.state.variable(name).set_item(&key, field);
            }
            None => self.set(target, text),
        }
        Ok(())
    }

    /// Forgets the text of each file that the tool of `words` would change.
    pub(super) fn doubt_changed_files(&mut self, words: &[&str]) {
        let words = words.strip_prefix(&["sudo"]).unwrap_or(words);
        for file in changed_files(words) {
            self.companions.written.insert(self.shown(&file), None);
        }
    }

    /// Forgets each file that two branches leave different. One that only a single branch writes,
    /// and that is not here otherwise, is taken as written.
    pub(super) fn join_files(&mut self, other: Written) {
        let ours = std::mem::take(&mut self.companions.written);
        let mut joined = Written::new();
        for (name, text) in ours.iter().chain(&other) {
            let is_certain = match (ours.get(name), other.get(name)) {
                (Some(first), Some(second)) => first == second,
                _ => !self.companions.has(name),
            };
            joined.insert(name.clone(), text.clone().filter(|_| is_certain));
        }
        self.companions.written = joined;
    }
}

/// It may name words that are no files, such as the program of `sed`.
fn changed_files(words: &[&str]) -> Vec<String> {
    let Some((tool, arguments)) = words.split_first() else { return Vec::new() };
    let (options, operands): (Vec<&str>, Vec<&str>) =
        arguments.iter().partition(|word| word.starts_with('-'));
    let is_in_place = |option: &&str| match option.strip_prefix("--") {
        Some(long) => long.starts_with("in-place") || long == "inplace",
        None => option.split('.').next().is_some_and(|letters| letters.contains('i')),
    };
    let after = |flags: &[&str]| {
        let pairs = arguments.iter().zip(arguments.iter().skip(1));
        pairs.filter(|(flag, _)| flags.contains(flag)).map(|(_, file)| *file).collect()
    };
    let files = match (tool.rsplit('/').next().unwrap_or(tool), operands.split_last()) {
        ("sed" | "gsed" | "perl" | "yq" | "awk" | "gawk", _) if options.iter().any(is_in_place) => {
            operands.clone()
        }
        ("tee" | "sponge" | "patch" | "truncate" | "ed" | "ex", _) => operands.clone(),
        ("cp" | "mv" | "ln" | "install" | "rsync" | "scp", Some((target, sources))) => {
            let names = sources.iter().filter_map(|source| Path::new(source).file_name());
            let inside = names.map(|name| Path::new(target).join(name).display().to_string());
            return inside.chain([(*target).to_owned()]).collect();
        }
        ("curl", _) => after(&["-o", "--output"]),
        ("wget", _) => after(&["-O", "--output-document"]),
        _ => Vec::new(),
    };
    files.into_iter().map(String::from).collect()
}
