//! One command: its assignments, its words and its redirections.

use std::rc::Rc;

use brush_parser::ast::{self, AssignmentName, AssignmentValue, CommandPrefixOrSuffixItem as Item};
use brush_parser::ast::{IoFileRedirectKind as Kind, IoFileRedirectTarget as Target, IoRedirect};

use super::control::Flow;
use super::state::{Field, Mark, Truth, Variable};
use super::{Result, Shell};
use crate::read::error::{LaunchError, Unknown};
use crate::read::secrets;

/// Where a command reads and writes, as far as that matters here.
#[derive(Default)]
pub(super) struct Streams {
    /// A here-document, a here-string, or what comes down a pipe.
    pub input: Option<String>,
    /// The file that takes standard output, and whether it is appended to.
    file: Option<(String, bool)>,
    /// Whether standard output goes to standard error.
    to_errors: bool,
}

impl Streams {
    /// The input, unless any of it is unknown.
    pub(super) fn known_input(&self) -> Option<&str> {
        self.input.as_deref().filter(|text| Mark::first_in(text).is_none())
    }
}

impl Shell {
    pub(super) fn simple(&mut self, command: &ast::SimpleCommand) -> Result<Flow> {
        self.spend(0)?;
        let piped = self.piped.take();
        let prefix = command.prefix.as_ref().map_or(&[][..], |prefix| &prefix.0);
        let suffix = command.suffix.as_ref().map_or(&[][..], |suffix| &suffix.0);
        let Some(name) = &command.word_or_name else {
            // `$(< file)` stands for the file's text.
            if prefix
                .iter()
                .any(|item| matches!(item, Item::IoRedirect(IoRedirect::File(_, Kind::Read, _))))
            {
                let doubt = self.doubt("the text of a file");
                self.state.output.push(doubt.0);
            }
            // An assignment succeeds, unless a substitution in it fails.
            let before = self.substitutions;
            self.assign_all(prefix)?;
            return self.finish(if self.substitutions == before {
                Truth::Yes
            } else {
                self.state.status
            });
        };
        self.move_to(name.loc.as_ref());
        let start = self.at.clone();
        if ["export", "local", "declare", "typeset", "readonly"].contains(&name.value.as_str()) {
            return self.declare(&name.value, suffix);
        }
        if let ("source" | ".", [Item::ProcessSubstitution(_, command)]) = (&*name.value, suffix) {
            let output = self.doubt(&format!("<{command}")).text();
            if !self.import_variables(&output, false)? {
                self.doubt_unknown_name("source", &output)?;
            }
            return self.finish(Truth::Yes);
        }
        let mut words = self.fields(&name.value)?;
        for item in suffix {
            if let Item::Word(word) | Item::AssignmentWord(_, word) = item {
                self.move_to(word.loc.as_ref());
                words.extend(self.fields(&word.value)?);
            }
        }
        let redirects = prefix.iter().chain(suffix).filter_map(|item| match item {
            Item::IoRedirect(redirect) => Some(redirect),
            _ => None,
        });
        let streams = self.streams(piped, redirects)?;
        let hidden: Vec<_> = assignments(prefix).map(|one| self.saved(name_of(one))).collect();
        self.assign_all(prefix)?;
        for (name, _) in &hidden {
            self.count_access(name)?;
            self.state.variable(name).exported = true;
        }
        self.at = start;
        let printed = self.state.output.len();
        let flow = self.dispatch(&words, &streams)?;
        self.restore(hidden);
        self.redirect(printed, streams);
        Ok(flow)
    }

    /// Runs a block whose output may go to a file.
    pub(super) fn with_output_file(
        &mut self,
        redirects: Option<&ast::RedirectList>,
        block: impl FnOnce(&mut Self) -> Result<Flow>,
    ) -> Result<Flow> {
        let streams = self.streams(None, redirects.into_iter().flat_map(|list| &list.0))?;
        let printed = self.state.output.len();
        let flow = block(self)?;
        self.redirect(printed, streams);
        Ok(flow)
    }

    fn streams<'a>(
        &mut self,
        input: Option<String>,
        redirects: impl Iterator<Item = &'a IoRedirect>,
    ) -> Result<Streams> {
        let mut streams = Streams { input, ..Streams::default() };
        for redirect in redirects {
            match redirect {
                IoRedirect::HereString(_, word) => {
                    streams.input = Some(self.string(&word.value)? + "\n")
                }
                IoRedirect::HereDocument(_, here) if here.requires_expansion => {
                    streams.input = Some(self.here_document(&here.doc.value)?);
                }
                IoRedirect::HereDocument(_, here) => {
                    self.count_work(here.doc.value.len())?;
                    streams.input = Some(here.doc.value.clone());
                }
                IoRedirect::File(None | Some(1), Kind::DuplicateOutput, _) => {
                    streams.to_errors = true
                }
                IoRedirect::File(
                    None | Some(1),
                    kind @ (Kind::Write | Kind::Clobber | Kind::Append),
                    Target::Filename(file),
                ) => {
                    streams.file = Some((self.string(&file.value)?, matches!(kind, Kind::Append)));
                }
                IoRedirect::OutputAndError(file, append) => {
                    streams.file = Some((self.string(&file.value)?, *append));
                }
                IoRedirect::File(..) => {}
            }
        }
        Ok(streams)
    }

    /// Remembers what would be written to a file, because a launch may read it back.
    fn redirect(&mut self, printed: usize, streams: Streams) {
        if streams.file.is_none() && !streams.to_errors {
            return;
        }
        let kept = if self.state.output.is_char_boundary(printed) { printed } else { 0 };
        let text = self.state.output.split_off(kept);
        let Some((file, append)) = streams.file else { return };
        let file = self.shown(&file);
        let before = match self.companions.written.get(&file) {
            _ if !append => Some(""),
            Some(Some(before)) if before.len() < 1 << 16 => Some(&**before),
            _ => None,
        };
        let before = before.filter(|_| Mark::first_in(&text).is_none());
        let content = before.map(|before| format!("{before}{text}").into());
        self.companions.written.insert(file, content);
    }

    fn saved(&self, name: &str) -> (String, Option<Rc<Variable>>) {
        (name.to_owned(), self.state.variables.get(name).cloned())
    }

    pub(super) fn restore(&mut self, hidden: Vec<(String, Option<Rc<Variable>>)>) {
        for (name, variable) in hidden.into_iter().rev() {
            match variable {
                Some(variable) => self.state.variables.insert(name, variable),
                None => self.state.variables.remove(&name),
            };
        }
    }

    fn assign_all(&mut self, items: &[Item]) -> Result<()> {
        for assignment in assignments(items) {
            self.assign(assignment)?;
        }
        Ok(())
    }

    fn assign(&mut self, assignment: &ast::Assignment) -> Result<()> {
        self.move_to(Some(&assignment.loc));
        let name = name_of(assignment);
        let word = match &assignment.value {
            AssignmentValue::Scalar(word) => word,
            AssignmentValue::Array(items) => {
                return self.assign_array(name, items, assignment.append);
            }
        };
        self.count_access(name)?;
        let key = match &assignment.name {
            AssignmentName::VariableName(_) => "0".to_owned(),
            AssignmentName::ArrayElementName(_, index) => self.key(name, index)?,
        };
        let mut text = self.string(&word.value)?;
        let variable = self.state.variables.get(name);
        let is_integer = variable.is_some_and(|variable| variable.integer);
        if assignment.append
            && let Some(before) = variable.and_then(|variable| variable.get(&key))
        {
            if is_integer && !text.is_empty() {
                text = format!("+({text})");
            }
            text.insert_str(0, &before.text);
            self.spend(text.len())?;
        }
        if is_integer {
            text = self.calculate(&text)?.map_or_else(Mark::text, |number| number.to_string());
        }
        let field = self.supplied(name, text);
        let variable = self.state.variable(name);
        variable.exported |= self.exports_all;
        variable.set_item(&key, field);
        Ok(())
    }

    fn assign_array(
        &mut self,
        name: &str,
        items: &[(Option<ast::Word>, ast::Word)],
        append: bool,
    ) -> Result<()> {
        let mut values = Vec::new();
        for (index, word) in items {
            if let Some(index) = index {
                let key = self.key(name, &index.value)?;
                let text = self.string(&word.value)?;
                values.push((Some(key), self.field(text)));
            } else {
                values.extend(self.fields(&word.value)?.into_iter().map(|field| (None, field)));
            }
        }
        // Each item with an index is looked for among those before it.
        let indexed = values.iter().filter(|(key, _)| key.is_some()).count();
        self.count_work(indexed.saturating_mul(values.len()))?;
        for _ in 0..indexed {
            self.count_access(name)?;
        }
        let variable = self.state.variable(name);
        variable.array = true;
        if !append {
            variable.items.clear();
        }
        for (key, field) in values {
            match key {
                Some(key) => variable.set(&key, field),
                None => variable.push(field),
            }
        }
        Ok(())
    }

    /// The value for `name`: the one from `--env` where the script's own is unknown.
    /// Otherwise an unknown part learns that this variable can supply it.
    pub(super) fn supplied(&mut self, name: &str, text: String) -> Field {
        if Mark::first_in(&text).is_none() {
            secrets::remember_setting(name, &text);
        }
        let is_open = |cause: &&Unknown| !cause.unset && cause.variable.is_none();
        let open = text
            .chars()
            .filter_map(Mark::of)
            .find_map(|mark| self.cause(mark).filter(is_open).map(|cause| (mark, cause.clone())));
        let Some((mark, cause)) = open else { return self.field(text) };
        if let Some(given) = self.given.get(name) {
            return self.field(super::unmarked(given));
        }
        let named = self.mark(Unknown { variable: Some(name.to_owned()), ..cause });
        self.field(text.replace(mark.0, &named.text()))
    }

    fn declare(&mut self, builtin: &str, items: &[Item]) -> Result<Flow> {
        let mut options = String::new();
        for item in items {
            let word = match item {
                Item::AssignmentWord(assignment, _) => {
                    let name = name_of(assignment);
                    self.declare_one(builtin, &options, name, |shell| shell.assign(assignment))?;
                    continue;
                }
                Item::Word(word) => word,
                _ => continue,
            };
            for Field { text, .. } in self.fields(&word.value)? {
                if text.starts_with('-') {
                    options += &text;
                    continue;
                }
                if self.import_variables(&text, builtin == "export")?
                    || self.doubt_unknown_name(builtin, &text)?
                {
                    continue;
                }
                let (name, value) =
                    text.split_once('=').map_or((&*text, None), |(n, v)| (n, Some(v)));
                let is_new = self.is_local(builtin, &options) && !options.contains(['p', 'f', 'F']);
                self.declare_one(builtin, &options, name, |shell| {
                    match value {
                        Some(value) => shell.set_target(builtin, name, value.to_owned())?,
                        None if is_new => shell.state.variable(name).items.clear(),
                        None => {}
                    }
                    Ok(())
                })?;
            }
        }
        self.finish(Truth::Yes)
    }

    fn is_local(&self, builtin: &str, options: &str) -> bool {
        !["export", "readonly"].contains(&builtin)
            && !options.contains('g')
            && !self.hidden.is_empty()
    }

    fn declare_one(
        &mut self,
        builtin: &str,
        options: &str,
        name: &str,
        assign: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if options.contains(['n', 'l', 'u']) && builtin != "export" {
            let reason = format!("`{builtin} {options}` is not supported");
            return Err(LaunchError::malformed(&self.at, reason));
        }
        self.count_access(name)?;
        let saved = self.saved(name);
        if self.is_local(builtin, options)
            && let Some(hidden) = self.hidden.last_mut()
        {
            hidden.push(saved);
            self.state.variable(name).integer = false;
        }
        let variable = self.state.variable(name);
        variable.exported |= builtin == "export" || options.contains('x');
        variable.exported &= !options.contains('n');
        variable.associative |= options.contains('A');
        variable.integer |= options.contains('i');
        assign(self)?;
        if options.contains('i')
            && let Some(formula) = self.state.scalar(name).cloned()
        {
            let number = self.calculate(&formula.text)?;
            self.set(name, number.map_or_else(Mark::text, |number| number.to_string()));
        }
        Ok(())
    }

    pub(super) fn set(&mut self, name: &str, text: String) {
        let field = self.supplied(name, text);
        let variable = self.state.variable(name);
        variable.exported |= self.exports_all;
        variable.set("0", field);
    }
}

fn assignments(items: &[Item]) -> impl Iterator<Item = &ast::Assignment> {
    items.iter().filter_map(|item| match item {
        Item::AssignmentWord(assignment, _) => Some(assignment),
        _ => None,
    })
}

fn name_of(assignment: &ast::Assignment) -> &str {
    let (AssignmentName::VariableName(name) | AssignmentName::ArrayElementName(name, _)) =
        &assignment.name;
    name
}
