//! `--key value` and `--key=value`, as `argparse` reads them.

use super::command::{Invocation, Word};
use super::error::{LaunchError, Origin};
use super::settings::{Setting, Settings, Value};
use super::{secrets, yaml};

/// What one program's parser makes of its flags.
pub(crate) struct Grammar<'a> {
    /// Takes a flag as it is written, without its first two dashes.
    pub spelling: &'a dyn Fn(&str) -> Spelling,
    /// The program may have flags, and short ones too, that `spelling` does not know.
    pub has_own_flags: bool,
    /// The keys of a configuration file are spelled as flags may be.
    pub reads_file_as_flags: bool,
}

/// The key that a flag stands for.
#[derive(Clone)]
pub(crate) enum Spelling {
    /// None that is known, so it stands for itself.
    Unknown,
    /// It is this one, whole or cut short.
    Of(String, Takes),
    /// It turns this one off.
    Negating(String),
    /// It is the start of all these flags.
    Ambiguous(Vec<String>),
    /// It is this one with some dashes and some underscores, which the parser does not know.
    Mixed(String),
}

/// The values that follow a flag.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Takes {
    /// A word for true or false, or nothing for true.
    Truth,
    Integer,
    Number,
    Text,
    /// One word or more.
    List,
    Anything,
}

/// A flag's name as it is written, and the text after its `=`.
fn flag(word: &Word) -> Option<(&str, Option<&str>)> {
    let name = word.known().strip_prefix("--")?.split('=').next()?;
    let rest = word.text.get(name.len() + 2..).filter(|rest| !rest.is_empty());
    let attached = rest.map(|rest| rest.strip_prefix('=').unwrap_or(rest));
    Some((name, attached)).filter(|_| !name.is_empty() && !name.contains(' '))
}

fn set(settings: &mut Settings, key: &str, word: &Word, text: &str, flag: &Word) {
    match word.value(text) {
        Value::Text(text) => yaml::set_inline(settings, key, &text, &flag.origin),
        unknown => settings.set(key, unknown, &flag.origin),
    }
}

/// The options among launchers' words. Each takes one value at most, since a launcher may follow.
pub(super) fn launcher_options(words: &[Word]) -> Settings {
    let mut settings = Settings::default();
    for (index, word) in words.iter().enumerate() {
        let Some((name, attached)) = flag(word) else { continue };
        let key = name.replace('-', "_");
        match (attached, words.get(index + 1).filter(|next| !next.text.starts_with('-'))) {
            (Some(text), _) => set(&mut settings, &key, word, text, word),
            (None, Some(next)) => set(&mut settings, &key, next, &next.text, word),
            (None, None) => settings.set(&key, Value::Text("true".into()), &word.origin),
        }
    }
    settings
}

impl Invocation {
    pub(super) fn remember_secrets(&self) {
        let words: Vec<&str> = self.arguments.iter().map(|word| word.text.as_str()).collect();
        secrets::remember(&words.join(" "));
    }

    /// The arguments as flags, over the file named by `--config` or by the first argument.
    ///
    /// A flag with no value is `true`. `key=value` on shardlock's own command line is a flag too.
    pub fn flags(&self) -> Result<Settings, LaunchError> {
        let spelling = &|_: &str| Spelling::Unknown;
        self.flags_by(&Grammar { spelling, has_own_flags: true, reads_file_as_flags: false })
    }

    /// The names of the flags that a script has, leaving out those on shardlock's own command line.
    pub(crate) fn written_flags(&self) -> impl Iterator<Item = &str> {
        let written = self.arguments.iter().filter(|word| word.origin != Origin::CommandLine);
        written.filter_map(|word| Some(flag(word)?.0))
    }

    /// This run with `config` in place of its arguments and its file.
    pub(crate) fn with_only(&self, config: Settings) -> Self {
        Self { config: Some(config), arguments: Vec::new(), appended: 0, ..self.clone() }
    }

    /// As [`Self::flags`], where the program's flags are known.
    pub(crate) fn flags_by(&self, grammar: &Grammar<'_>) -> Result<Settings, LaunchError> {
        self.remember_secrets();
        let mut file = self.config.clone().unwrap_or_default();
        let mut words: Vec<Word> = self.arguments.iter().map(as_flag).collect();
        if words.first().is_some_and(|first| super::is_config(&first.text) && flag(first).is_none())
        {
            let first = words.remove(0);
            file = self.companion(&first.text, &first.origin)?;
        }
        let mut given = Settings::default();
        let begins_group = |word: &Word| {
            flag(word).is_some() || is_flag_with_one_dash(&word.text) && !is_logged(word)
        };
        for group in words.chunk_by(|_, next| !begins_group(next) && next.text != "--") {
            grammar.add_flag(&mut given, group)?;
        }
        if let Some(Setting { value, origin }) = given.get("config") {
            match value {
                Value::Unknown { text, unknown } if !self.companions.has(text) => {
                    let (at, subject) = (origin.clone(), "`--config`".into());
                    return Err(LaunchError::Unknown { at, subject, unknown: unknown.clone() });
                }
                Value::Text(name) | Value::Unknown { text: name, .. } => {
                    file = self.companion(name, origin)?;
                }
                Value::Null => {}
            }
        }
        if grammar.reads_file_as_flags {
            file = grammar.respelled(&file)?;
        }
        // A flag replaces the whole of a table in the file. Only a dotted flag reaches into one.
        let dotted: Vec<_> =
            words.iter().filter_map(|word| flag(word)?.0.split_once('.')).collect();
        for (key, _) in given.iter() {
            let name = key.split('.').next().unwrap_or(key);
            if dotted.iter().all(|(table, _)| *table != name) {
                file.remove(name);
            }
        }
        file.merge("", &given);
        Ok(file)
    }
}

impl Grammar<'_> {
    /// Adds one flag, which is the first word of `group`, with the rest as its values.
    fn add_flag(&self, settings: &mut Settings, group: &[Word]) -> Result<(), LaunchError> {
        let Some((first, rest)) = group.split_first() else { return Ok(()) };
        if let Some(blank) = group.iter().find(|word| word.text == " ") {
            return Err(blank.stray(""));
        }
        let at = &first.origin;
        let (name, attached) = match flag(first) {
            Some(flag) => flag,
            None if is_flag_with_one_dash(&first.text) => self.short_flag(first)?,
            None => {
                let stray = group.iter().find(|word| !word.vanishes());
                return stray.map_or(Ok(()), |word| Err(word.stray("a `--key value` argument")));
            }
        };
        let (key, takes) = match self.key(name, at)? {
            (key, Some(takes)) => (key, takes),
            (key, None) => {
                if attached.is_some() || rest.iter().any(|word| !word.vanishes()) {
                    let reason = format!("`--{name}` takes no value; write `--{key} false`");
                    return Err(LaunchError::malformed(at, reason));
                }
                settings.set(&key, Value::Text("false".into()), at);
                return Ok(());
            }
        };
        let values = values(attached.map(|text| (first, text)), rest)?;
        // A log joins a command's words without their quotes, and the trainer has taken them.
        let is_one_truth = takes == Takes::Truth && values.len() == 1;
        let takes = if is_logged(first) && !is_one_truth { Takes::Anything } else { takes };
        let most = match takes {
            Takes::Anything => usize::MAX,
            Takes::List if attached.is_none() => usize::MAX,
            _ => 1,
        };
        if let Some((extra, _)) = values.get(most) {
            // Each word of a flag that only some runs pass is unknown.
            if let Some((word, text)) = values.last().filter(|_| first.unknown.is_some()) {
                settings.set(
                    &key,
                    if word.unknown.is_some() { word } else { first }.value(text),
                    at,
                );
                return Ok(());
            }
            return Err(extra.stray(&format!("a flag, and `--{name}` already has its value")));
        }
        settings.remove(&key);
        match values.as_slice() {
            [] if matches!(takes, Takes::Truth | Takes::Anything) => {
                settings.set(&key, Value::Text("true".into()), at);
            }
            [] => return Err(LaunchError::malformed(at, format!("`--{name}` needs a value"))),
            [(word, text)] if word.unknown.is_some() => settings.set(&key, word.value(text), at),
            [(_, text)] => match takes.convert(text) {
                Ok(Some(text)) => yaml::set_inline(settings, &key, text, at),
                Ok(None) => settings.set(&key, Value::Null, at),
                Err(expected) => {
                    let reason = format!("{key}={text}: expected {expected}");
                    return Err(LaunchError::malformed(at, reason));
                }
            },
            several => {
                for (index, (word, text)) in several.iter().enumerate() {
                    settings.set(&format!("{key}.{index}"), word.value(text), at);
                }
            }
        }
        Ok(())
    }

    /// The key of the flag `name`, and what it takes. That is nothing if it turns the key off.
    fn key(&self, name: &str, at: &Origin) -> Result<(String, Option<Takes>), LaunchError> {
        let reason = match (self.spelling)(name) {
            Spelling::Unknown => return Ok((name.replace('-', "_"), Some(Takes::Anything))),
            Spelling::Of(key, takes) => return Ok((key, Some(takes))),
            Spelling::Negating(key) => return Ok((key, None)),
            Spelling::Mixed(key) => format!("mixes dashes and underscores; write `--{key}`"),
            Spelling::Ambiguous(flags) => {
                let some: Vec<_> = flags.iter().take(3).map(|flag| format!("`--{flag}`")).collect();
                format!("is ambiguous, as the start of {}; write it out", some.join(" and of "))
            }
        };
        Err(LaunchError::malformed(at, format!("`--{name}` {reason}")))
    }

    /// A script's own flag with one dash, such as `-m`. Any other is a slip.
    fn short_flag<'w>(&self, word: &'w Word) -> Result<(&'w str, Option<&'w str>), LaunchError> {
        let text = word.text.trim_start_matches('-');
        let (name, attached) = text.split_once('=').map_or((text, None), |(n, v)| (n, Some(v)));
        let is_unknown = matches!((self.spelling)(name), Spelling::Unknown);
        if self.has_own_flags && is_unknown && !name.contains('_') {
            return Ok((name, attached));
        }
        Err(LaunchError::malformed(
            &word.origin,
            format!("`-{name}` has one dash; write `--{name}`"),
        ))
    }

    /// `file`, with each key under the name that it would have as a flag.
    fn respelled(&self, file: &Settings) -> Result<Settings, LaunchError> {
        let mut whole = Settings::default();
        for (key, setting) in file.iter() {
            let (name, inside) = key.split_at(key.find('.').unwrap_or(key.len()));
            let (name, Some(_)) = self.key(name, &setting.origin)? else {
                let reason = format!("`{name}` takes no value; set the key without `no_` to false");
                return Err(LaunchError::malformed(&setting.origin, reason));
            };
            whole.set(&format!("{name}{inside}"), setting.value.clone(), &setting.origin);
        }
        Ok(whole)
    }
}

impl Takes {
    /// The value that `text` stands for, which may be none, or else what was expected.
    fn convert(self, text: &str) -> Result<Option<&str>, &'static str> {
        let word = text.to_lowercase();
        // Python allows an underscore between digits.
        let digits = word.trim().replace('_', "");
        match (self, word.as_str()) {
            (Self::Truth, "true" | "t" | "yes" | "y" | "1") => Ok(Some("true")),
            (Self::Truth, "false" | "f" | "no" | "n" | "0") => Ok(Some("false")),
            (Self::Truth, _) => Err("true or false"),
            (Self::Integer | Self::Number, "none" | "null") => Ok(None),
            (Self::Integer, _) if digits.parse::<i128>().is_err() => Err("a plain whole number"),
            (Self::Number, _) if digits.parse::<f64>().is_err() => Err("a plain number"),
            _ => Ok(Some(text)),
        }
    }
}

/// A flag's values, each with the word that it is in.
fn values<'w>(
    attached: Option<(&'w Word, &'w str)>,
    rest: &'w [Word],
) -> Result<Vec<(&'w Word, &'w str)>, LaunchError> {
    let mut rest = rest.iter();
    let first = attached.or_else(|| rest.next().map(|word| (word, word.text.as_str())));
    let mut values = Vec::from_iter(first);
    for word in rest.filter(|word| !word.vanishes()) {
        // After a first value, an unknown word may just as well be further flags.
        if word.unknown.as_ref().is_some_and(|(_, cause)| cause.source == word.text) {
            return Err(word.stray(""));
        }
        values.push((word, &word.text));
    }
    Ok(values)
}

fn is_logged(word: &Word) -> bool {
    matches!(word.origin, Origin::Log { .. })
}

/// `argparse` takes no such word for a value. A negative number and a sentence are values.
fn is_flag_with_one_dash(word: &str) -> bool {
    word.strip_prefix('-').is_some_and(|name| name.starts_with(char::is_alphabetic))
        && !word.contains(' ')
}

/// On shardlock's own command line, `key=value` is a flag. A path with `=` in it is not.
fn as_flag(word: &Word) -> Word {
    let is_path = word.text.split('=').next().is_some_and(|key| key.contains('/'));
    if word.origin == Origin::CommandLine && super::is_override(&word.text) && !is_path {
        return Word::typed(&format!("--{}", word.text.trim_start_matches('+')));
    }
    word.clone()
}
