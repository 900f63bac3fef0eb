//! `export $(cat FILE | xargs)` and `eval "$(cat FILE)"`, which people write in place of `source`.

use brush_parser::ast::{
    self, IoFileRedirectKind as Kind, IoFileRedirectTarget as Target, IoRedirect,
};

use super::state::Mark;
use super::{Flow, Result, Shell};
use crate::read::files::Text;

/// The commands that turn a file into text.
const READERS: [&str; 6] = ["cat", "grep", "egrep", "xargs", "sed", "awk"];
/// The words of the usual forms, which keep every assignment of the file.
const PLAIN_WORDS: [&str; 9] = ["cat", "grep", "egrep", "xargs", "-v", "-E", "^#", r"^\s*#", "-L1"];

impl Shell {
    /// Sets the variables that `text` would, if it is the unknown output of a command that reads files.
    /// Returns whether it was.
    pub(super) fn import_variables(&mut self, text: &str, exports: bool) -> Result<bool> {
        // A loop that reads a file assigns names that only a run could tell.
        if Mark::first_in(text.split('=').next().unwrap_or(text)).is_some()
            && let Some(name) = self.input_file.clone().filter(|name| self.companions.has(name))
        {
            let file = self.companions.read(&name, &self.at)?;
            let mark = self.doubt(&format!("the loop over {name}"));
            self.doubt_variables_of(&file, mark, exports)?;
            return Ok(true);
        }
        let mark = Mark::first_in(text).filter(|mark| mark.text() == text.trim());
        let Some((mark, cause)) = mark.and_then(|mark| Some((mark, self.cause(mark)?))) else {
            return Ok(false);
        };
        let source = cause.source.clone();
        let is_separator = |c: char| c.is_whitespace() || "$()|<'\"".contains(c);
        let words: Vec<&str> = source.split(is_separator).filter(|it| !it.is_empty()).collect();
        if !source.starts_with("$(<") && !words.iter().any(|word| READERS.contains(word)) {
            return Ok(false);
        }
        let (files, others): (Vec<&str>, Vec<&str>) =
            words.into_iter().partition(|word| self.companions.has(word));
        if files.is_empty() {
            let builtin = if exports { "export" } else { "eval" };
            self.doubt_every_variable(&format!("{builtin} {source}"))?;
        }
        let is_plain = others.iter().all(|word| PLAIN_WORDS.contains(word))
            && others.contains(&"-v") == others.iter().any(|word| word.ends_with("grep"));
        for name in files {
            let file = self.companions.read(name, &self.at)?;
            if is_plain {
                let outer = self.exports_all;
                self.exports_all |= exports;
                let _: Flow = self.run_file(&file)?;
                self.exports_all = outer;
                continue;
            }
            self.doubt_variables_of(&file, mark, exports)?;
        }
        Ok(true)
    }

    /// Runs `command` with its input from the file, if any, that `redirects` name.
    pub(super) fn with_input_file(
        &mut self,
        redirects: Option<&ast::RedirectList>,
        command: impl FnOnce(&mut Self) -> Result<Flow>,
    ) -> Result<Flow> {
        let outer = self.input_file.clone();
        for redirect in redirects.into_iter().flat_map(|list| &list.0) {
            if let IoRedirect::File(_, Kind::Read, Target::Filename(word)) = redirect {
                let name = self.string(&word.value)?;
                self.input_file = Some(self.shown(&name));
            }
        }
        let flow = command(self);
        self.input_file = outer;
        flow
    }

    fn doubt_variables_of(&mut self, file: &Text, mark: Mark, exports: bool) -> Result<()> {
        self.spend(file.content.len())?;
        for (assigned, _) in file.content.lines().filter_map(|line| line.split_once('=')) {
            let name = assigned.trim().trim_start_matches("export ");
            self.set(name, mark.text());
            self.state.variable(name).exported |= exports;
        }
        Ok(())
    }
}
