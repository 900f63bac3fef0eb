//! The commands that change the shell itself, and the record of those that do not.

use std::path::Path;

use super::children::passed_by_env;
use super::control::Flow;
use super::simple::Streams;
use super::state::{Field, Mark, Truth};
use super::{Result, Shell, filters, tools};
use crate::read::command::{Command, is_launcher, program};
use crate::read::error::{LaunchError, Origin};
use crate::read::setup::{Setup, is_setup};

impl Shell {
    pub(super) fn dispatch(&mut self, words: &[Field], streams: &Streams) -> Result<Flow> {
        let Some((name, arguments)) = words.split_first() else { return self.finish(Truth::Yes) };
        if let Some(flow) = self.call(&name.text, arguments)? {
            return Ok(flow);
        }
        let texts: Vec<&str> = arguments.iter().map(|field| field.text.as_str()).collect();
        self.note_setup(&[&[name.text.as_str()], texts.as_slice()].concat())?;
        match (name.text.as_str(), texts.as_slice()) {
            ("shopt", ["-s", options @ ..])
                if options.iter().any(|option| ["nocasematch", "lastpipe"].contains(option)) =>
            {
                let reason = format!("`shopt -s {}` is not supported", options.join(" "));
                return Err(LaunchError::malformed(&self.at, reason));
            }
            (":" | "true" | "shopt" | "trap" | "ulimit" | "umask" | "wait", _) => {}
            ("sleep", _) => self.sleeps += 1,
            ("break" | "continue", [loops, ..]) if *loops != "1" => {
                let reason = "leaving several loops at once is not supported";
                return Err(LaunchError::malformed(&self.at, reason));
            }
            ("false", _) => return self.finish(Truth::No),
            ("break", _) => return Ok(Flow::Break),
            ("continue", _) => return Ok(Flow::Continue),
            ("exit", code) => return Ok(self.leave(Flow::Exit, code)),
            ("return", code) => return Ok(self.leave(Flow::Return, code)),
            ("test", operands) | ("[", [operands @ .., "]"]) => {
                let holds = self.test(operands)?;
                return self.finish(holds);
            }
            ("set", _) => self.set_arguments(arguments),
            ("shift", count) => return self.shift(count),
            ("unset", ["-f", names @ ..]) => {
                for name in names {
                    self.functions.remove(*name);
                }
            }
            ("unset", names) => {
                for name in names {
                    self.unset(name)?;
                }
            }
            ("popd", _) | ("cd", ["-"]) => {
                let earlier = self.doubt(&name.text).text();
                self.companions.entered.clear();
                self.set("PWD", earlier);
            }
            ("cd" | "pushd", [.., folder]) => self.enter(folder),
            ("let", formulas) => {
                for formula in formulas {
                    let _ = self.calculate(formula)?;
                }
            }
            ("eval", _) if self.import_variables(&texts.join(" "), false)? => {}
            ("eval", _) => {
                let text = texts.join(" ");
                // A program whose name alone is unknown, as in `$(which python) train.py`, sets nothing.
                if !text.trim().contains(' ')
                    || text.split(' ').next().is_some_and(|it| it.contains('='))
                {
                    self.doubt_unknown_name("eval", &text)?;
                }
                return self.run_inline(&text);
            }
            ("source" | ".", [file, ..]) => {
                return self.source_file(file, arguments.get(1..).unwrap_or_default());
            }
            ("read" | "mapfile" | "readarray", _) => {
                return self.read(&name.text, &texts, streams.input.as_deref());
            }
            ("getopts", [letters, variable, ..]) => return self.getopts(letters, variable),
            ("printf", ["-v", variable, rest @ ..]) => {
                let text = tools::printf(rest).unwrap_or_else(|| self.doubt("printf").text());
                self.spend(text.len())?;
                self.set_target("printf -v", variable, text)?;
            }
            ("exec" | "command" | "builtin", [first, ..]) if !first.starts_with('-') => {
                let flow = self.nested(|shell| shell.dispatch(arguments, streams))?;
                return Ok(if name.text == "exec" { Flow::Exit } else { flow });
            }
            _ => return self.external(words, streams),
        }
        self.finish(Truth::Yes)
    }

    /// Keeps a command that may decide which versions a later program runs with.
    fn note_setup(&mut self, words: &[&str]) -> Result<()> {
        if !matches!(words, ["echo" | "printf", ..]) && is_setup(words) {
            self.spend(words.iter().map(|word| word.len()).sum())?;
            let words = words.iter().map(|word| self.shown(word)).collect();
            self.companions.add_setup(Setup { words, origin: self.at.clone(), is_certain: true });
        }
        Ok(())
    }

    /// Removes a variable, or the one item that `name[index]` names.
    fn unset(&mut self, target: &str) -> Result<()> {
        if self.doubt_unknown_name("unset", target)? {
            return Ok(());
        }
        let Some((name, index)) = target.strip_suffix(']').and_then(|rest| rest.split_once('['))
        else {
            self.state.variables.remove(target);
            return Ok(());
        };
        self.count_access(name)?;
        if ["@", "*"].contains(&index) {
            self.state.variable(name).items.clear();
            return Ok(());
        }
        let key = self.key(name, index)?;
        let items = &mut self.state.variable(name).items;
        if let Some(doubt) = Mark::first_in(&key) {
            for (_, field) in items {
                field.text.push(doubt.0);
            }
        } else {
            items.retain(|(other, _)| *other != key);
        }
        Ok(())
    }

    fn leave(&mut self, flow: Flow, code: &[&str]) -> Flow {
        if let Some(code) = code.first() {
            self.state.status = Mark::first_in(code).map_or((*code == "0").into(), Truth::Maybe);
        }
        if flow == Flow::Exit {
            let said = self.trace.exit.take().map(|(_, said)| said).unwrap_or_default();
            self.trace.exit = Some((self.at.clone(), said));
        }
        flow
    }

    fn set_arguments(&mut self, words: &[Field]) {
        let texts = words.iter().map(|word| word.text.as_str()).take_while(|text| *text != "--");
        let mut sign = None;
        for text in texts {
            let is_option = text.starts_with(['-', '+']);
            sign = if is_option { Some(text.starts_with('-')) } else { sign };
            if let Some(is_on) =
                sign.filter(|_| text == "allexport" || is_option && text.contains('a'))
            {
                self.exports_all = is_on;
            }
        }
        let start = match words.iter().position(|word| word.text == "--") {
            Some(dashes) => dashes + 1,
            None if words.first().is_none_or(|word| word.text.starts_with(['-', '+'])) => return,
            None => 0,
        };
        self.state.arguments = words.iter().skip(start).cloned().collect();
    }

    fn shift(&mut self, count: &[&str]) -> Result<Flow> {
        if let Some(doubt) = count.first().and_then(|count| Mark::first_in(&self.settled(count))) {
            self.state.arguments = [self.field(doubt.text())].into();
            return self.finish(Truth::Maybe(doubt));
        }
        let count = count.first().and_then(|count| count.parse().ok()).unwrap_or(1);
        let Some((gone, rest)) = self.state.arguments.split_at_checked(count) else {
            return self.finish(Truth::No);
        };
        self.trace.parses_arguments |=
            gone.iter().any(|field| field.at == Origin::CommandLine && field.text.starts_with('-'));
        self.state.arguments = rest.into();
        self.spend(self.state.arguments.len())?;
        self.count_arguments_copy()?;
        self.finish(Truth::Yes)
    }

    fn enter(&mut self, folder: &str) {
        let here = self.state.scalar("PWD").map_or(".", |field| &field.text);
        let inside = Path::new(if here == "." { "" } else { here }).join(folder);
        self.companions.entered = vec![inside.clone()];
        let field = self.field(inside.to_string_lossy().chars().take(4096).collect::<String>());
        self.state.variable("PWD").set("0", field);
    }

    fn source_file(&mut self, file: &str, arguments: &[Field]) -> Result<Flow> {
        let name = self.shown(file);
        // These set up an interpreter or a login, and are long, and never hold a launch's settings.
        let setups = ["activate", "conda.sh", "bashrc", "profile", "zshrc", "set_env.sh"];
        let file_name = name.rsplit('/').next().unwrap_or(&name);
        let is_usual = file_name.starts_with('.') || setups.contains(&file_name);
        let may_be_own = !is_usual || file_name == "set_env.sh" && !name.contains("Ascend");
        let is_own = may_be_own && self.companions.has(&name);
        if setups.iter().any(|setup| name.ends_with(setup)) && !is_own {
            return self.finish(Truth::Yes);
        }
        if !self.companions.has(&name) {
            self.doubt_every_variable(&format!("source {file}"))?;
            return self.finish(Truth::Yes);
        }
        let since = self.leavers.len();
        let outer = (!arguments.is_empty())
            .then(|| std::mem::replace(&mut self.state.arguments, arguments.into()));
        let flow = self.run_file(&self.companions.read(&name, &self.at)?)?;
        self.rejoin(since, Flow::Return)?;
        if let Some(outer) = outer {
            self.state.arguments = outer;
        }
        Ok(if flow == Flow::Exit { flow } else { Flow::Next })
    }

    fn external(&mut self, words: &[Field], streams: &Streams) -> Result<Flow> {
        let texts: Vec<&str> = words.iter().map(|field| field.text.as_str()).collect();
        self.refuse_stray_setting(&texts)?;
        self.doubt_changed_files(&texts);
        if let Some(output) = self.output_of(&texts, streams) {
            self.spend(output.len())?;
            if let ["echo" | "printf", ..] = texts.as_slice() {
                self.trace.exit = Some((self.at.clone(), self.shown(output.trim())));
            }
            self.state.output += &output;
            return self.finish(Truth::Yes);
        }
        if let Some(found) = streams.known_input().and_then(|input| filters::grep(&texts, input)) {
            return self.finish(found.into());
        }
        let doubt = self.doubt(&texts.join(" "));
        if let Some(present) = self.probe_device(&texts) {
            self.state.output.extend(present.then_some(doubt.0));
            return self.finish(present.into());
        }
        if texts.first().is_some_and(|name| Mark::first_in(name).is_some() || is_launcher(name))
            && !self.run_child(words, streams)?
        {
            self.record(words)?;
        }
        self.state.output.push(doubt.0);
        self.finish(Truth::Maybe(doubt))
    }

    /// A setting at the start of a command was meant for the command above, which never gets it.
    fn refuse_stray_setting(&self, words: &[&str]) -> Result<()> {
        let name = words.first().copied().unwrap_or_default();
        let key = name.split_once('=').map(|(key, _)| key.trim_start_matches('+'));
        let is_key = |key: &str| key.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
        let reason =
            if name.starts_with("--") || key.is_some_and(|key| key.contains('.') && is_key(key)) {
                "is cut off from the command above it, so the shell would not pass it on; end each \
             line before it with a backslash, with no space, comment or blank line after"
            } else if name.contains('\u{a0}') {
                "holds a no-break space, which the shell takes for a letter; retype it"
            } else {
                return Ok(());
            };
        Err(LaunchError::malformed(&self.at, format!("`{}` {reason}", self.shown(name))))
    }

    /// Keeps a command that runs a program, with all that the program could see.
    fn record(&mut self, fields: &[Field]) -> Result<()> {
        /// What a word or a file's name takes beside its text.
        const OVERHEAD_BYTES: usize = 64;
        self.spend(fields.len() * OVERHEAD_BYTES)?;
        let mut words: Vec<_> = fields.iter().map(|field| self.word(field)).collect();
        // These add their input to the command's own arguments.
        if let Some(tool) = fields.first().filter(|it| ["xargs", "parallel"].contains(&&*it.text)) {
            let input = self.doubt(&format!("the input of {}", tool.text)).text();
            words.push(self.word(&self.field(input)));
        }
        self.spend(words.iter().map(|word| word.text.len()).sum())?;
        let tools: Vec<&str> = self.tools.iter().map(String::as_str).collect();
        if program(&words, &tools).is_none() {
            return Ok(());
        }
        self.count_state_copy()?;
        let is_passed = passed_by_env(fields);
        let variables = self.state.variables.iter();
        let exported = variables.filter(|(name, variable)| variable.exported && is_passed(name));
        let environment = exported
            .filter_map(|(name, variable)| Some((name.clone(), self.word(variable.get("0")?))))
            .collect();
        let command = Command { words, environment, companions: self.companions.clone() };
        let variables = command.environment.iter().map(|(name, word)| name.len() + word.text.len());
        let copied = variables.chain(command.companions.written.keys().map(String::len));
        self.spend(copied.map(|bytes| bytes + OVERHEAD_BYTES).sum())?;
        self.trace.commands.push(command);
        Ok(())
    }
}
