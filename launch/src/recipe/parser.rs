//! Which key a flag stands for, as Transformers' `HfArgumentParser` decides it.

use super::published::{Key, Published};
use super::table::Table;
use crate::read::{Grammar, Invocation, LaunchError, Settings, Spelling, Takes};
use crate::{Refusal, Selection};

/// One program's parser.
pub(crate) struct FlagParser<'a> {
    pub published: &'a Published,
    /// It also has the keys of earlier releases.
    pub table: &'a Table,
    /// The program is a user's script, which may add flags that we do not know.
    pub has_own_flags: bool,
    /// Each key of a configuration file becomes a flag, as under ms-swift.
    pub reads_file_as_flags: bool,
}

impl FlagParser<'_> {
    pub(crate) fn read(&self, run: &Invocation) -> Result<Settings, LaunchError> {
        run.flags_by(&Grammar {
            spelling: &|name| self.spelled_out(name),
            has_own_flags: self.has_own_flags,
            reads_file_as_flags: self.reads_file_as_flags,
        })
    }

    /// Each key has one flag with underscores and one with dashes. One that is on by default has
    /// two more, with `no`. Any flag may be cut short where that leaves only one of all these.
    fn spelled_out(&self, written: &str) -> Spelling {
        let name = written.replace('-', "_");
        let newest = flags(&name, |start| self.published.starting_with(start).collect());
        match whole(&newest, written) {
            // An earlier release had it as a key of its own, which takes a value.
            Some(Spelling::Negating(_)) if self.table.names_exactly(&name) => {
                return Spelling::Of(name, Takes::Truth);
            }
            Some(spelling) => return spelling,
            None => {}
        }
        let mut fitting = cut_short(newest, written);
        if fitting.len() != 1 {
            let earlier = flags(&name, |start| self.table.flags_starting_with(start));
            if let Some(spelling) = whole(&earlier, written) {
                return spelling;
            }
            if fitting.is_empty() {
                fitting = cut_short(earlier, written);
            }
        }
        match fitting.as_slice() {
            [] => Spelling::Unknown,
            [(_, only)] => only.clone(),
            // The script could not start unless the flag were its own.
            _ if self.has_own_flags => Spelling::Unknown,
            _ => Spelling::Ambiguous(fitting.into_iter().map(|(form, _)| form).collect()),
        }
    }
}

/// The one of `flags` that is `written` in full.
fn whole(flags: &[(String, Spelling)], written: &str) -> Option<Spelling> {
    let name = written.replace('-', "_");
    let (_, spelling) = flags.iter().find(|(flag, _)| *flag == name)?;
    let is_mixed = written.contains('-') && written.contains('_');
    Some(if is_mixed { Spelling::Mixed(name) } else { spelling.clone() })
}

/// Each form of `flags`, with underscores or with dashes, that begins as `written`.
fn cut_short(flags: Vec<(String, Spelling)>, written: &str) -> Vec<(String, Spelling)> {
    let mut fitting = Vec::new();
    for (flag, spelling) in flags {
        let dashed = flag.contains('_').then(|| flag.replace('_', "-"));
        let forms = [flag].into_iter().chain(dashed).filter(|form| form.starts_with(written));
        fitting.extend(forms.map(|form| (form, spelling.clone())));
    }
    fitting
}

/// The flags, with underscores, that begin with `start`.
fn flags<'a>(
    start: &str,
    keys_starting_with: impl Fn(&str) -> Vec<(&'a str, Key)>,
) -> Vec<(String, Spelling)> {
    let plain = keys_starting_with(start).into_iter();
    let mut flags: Vec<_> =
        plain.map(|(name, key)| (name.to_owned(), Spelling::Of(name.into(), key.takes))).collect();
    if let Some(rest) = start.strip_prefix("no_").or("no_".starts_with(start).then_some("")) {
        let is_on = |(_, key): &(&str, Key)| {
            key.default == "true" && matches!(key.takes, Takes::Truth | Takes::Anything)
        };
        let on = keys_starting_with(rest).into_iter().filter(is_on);
        flags.extend(on.map(|(name, _)| (format!("no_{name}"), Spelling::Negating(name.into()))));
    }
    flags
}

impl Invocation {
    /// The settings that a framework would take from this run, before any is judged.
    pub fn settings_under(&self, from: &Selection) -> Result<Settings, Refusal> {
        (from.framework.settings)(self)
    }
}
