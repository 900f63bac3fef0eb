//! Flags of a plain `argparse` parser, in which a switch takes no value.
//!
//! No argument can turn such a switch off again. So a change that removes a flag is written
//! `~name=false` or `~name=null`, which only shardlock's own command line takes.

use shardlock_job::spellings;

use crate::read::{Grammar, Invocation, LaunchError, Origin, Settings, Spelling, Takes, Value};
use crate::recipe::table::{Table, Treatment};

/// Marks the key of a flag that is written with the other of `-` and `_`.
const MISSPELT: &str = "misspelt:";

/// One program's parser.
pub(super) struct Parser {
    pub table: &'static Table,
    /// What stands between the words of a flag: `-` or `_`. Keys always have `_`.
    pub separator: char,
    /// Patterns of the keys whose flags may be cut short.
    pub abbreviated: fn() -> Vec<&'static str>,
    /// Keys that have a second flag, with `no`.
    pub negatable: &'static [&'static str],
}

impl Parser {
    pub(super) fn read(&self, run: &Invocation) -> Result<Settings, LaunchError> {
        let whole: Vec<String> = (self.abbreviated)().into_iter().flat_map(spellings).collect();
        let mut settings = run.flags_by(&Grammar {
            spelling: &|name| self.spelled_out(name, &whole),
            has_own_flags: false,
            reads_file_as_flags: false,
        })?;
        for (key, setting) in settings.clone().iter() {
            let Some(meant) = key.strip_prefix(MISSPELT) else { continue };
            if setting.origin != Origin::CommandLine && self.is_known(meant) {
                let reason = format!(
                    "the flag is spelt `--{}`, and no other spelling takes effect",
                    self.name(meant)
                );
                return Err(LaunchError::Malformed { at: setting.origin.clone(), reason });
            }
            settings.remove(key);
            settings.set(meant, setting.value.clone(), &setting.origin);
        }
        for (key, setting) in settings.clone().iter() {
            let Value::Text(text) = &setting.value else { continue };
            if setting.origin == Origin::CommandLine {
                if text == "null" {
                    settings.set(key, Value::Null, &setting.origin);
                }
            } else if text != "true" && run.config.is_none() && self.is_switch(key) {
                let reason = format!(
                    "`--{}` takes no value: it is on if it is there, and off if it is left out",
                    self.name(key)
                );
                return Err(LaunchError::Malformed { at: setting.origin.clone(), reason });
            }
        }
        Ok(settings)
    }

    /// The argument that gives `key` this `value`.
    pub(super) fn argument(&self, key: &str, value: &str) -> String {
        let name = self.name(key);
        match value {
            "true" => format!("--{name}"),
            "false" if self.negatable.contains(&key) => format!("--no{}{name}", self.separator),
            "false" | "null" => format!("~{name}={value}"),
            _ => format!("--{name}={value}"),
        }
    }

    fn name(&self, key: &str) -> String {
        key.replace('_', &self.separator.to_string())
    }

    fn is_known(&self, key: &str) -> bool {
        self.table.rows(key).any(|row| row.treatment != Treatment::Watched)
    }

    fn is_switch(&self, key: &str) -> bool {
        self.table.rows(key).any(|row| row.treatment == Treatment::Read { default: "false" })
    }

    fn spelled_out(&self, written: &str, whole: &[String]) -> Spelling {
        let written = written.trim_start_matches('~');
        let key = written.replace('-', "_");
        if self.name(&key) != written {
            return Spelling::Of(format!("{MISSPELT}{key}"), Takes::Anything);
        }
        if let Some(negated) = key.strip_prefix("no_").filter(|it| self.negatable.contains(it)) {
            return Spelling::Negating(negated.to_owned());
        }
        let mut longer = whole.iter().filter(|it| it.starts_with(&key) && !it.contains('*'));
        match longer.next() {
            Some(first) if longer.all(|other| other == first) => {
                Spelling::Of(first.clone(), Takes::Anything)
            }
            // The start of several flags could only be a fork's own, and is listed as such.
            _ => Spelling::Of(key, Takes::Anything),
        }
    }
}
