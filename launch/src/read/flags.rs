//! `--key value` and `--key=value`, as `argparse` reads them.

use super::command::{Invocation, Word};
use super::error::LaunchError;
use super::settings::{Settings, Value};
use super::yaml;

/// The key that a flag stands for.
pub(crate) enum Spelling {
    AsWritten,
    /// It is short for this one.
    Of(String),
    /// It turns this one off.
    Negating(String),
}

/// The key of a flag, and the text after its `=`.
fn flag(word: &Word) -> Option<(String, Option<&str>)> {
    let name =
        word.known().strip_prefix("--")?.split('=').next().filter(|name| !name.is_empty())?;
    let rest = word.text.get(name.len() + 2..).filter(|rest| !rest.is_empty());
    Some((name.replace('-', "_"), rest.map(|rest| rest.strip_prefix('=').unwrap_or(rest))))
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
        let Some((key, attached)) = flag(word) else { continue };
        match (attached, words.get(index + 1).filter(|next| !next.text.starts_with('-'))) {
            (Some(text), _) => set(&mut settings, &key, word, text, word),
            (None, Some(next)) => set(&mut settings, &key, next, &next.text, word),
            (None, None) => settings.set(&key, Value::Text("true".into()), &word.origin),
        }
    }
    settings
}

impl Invocation {
    /// The arguments as flags, over the file named by `--config` or by the first argument.
    ///
    /// A flag with no value is `true`. `key=value` on shardlock's own command line is a flag too.
    pub fn flags(&self) -> Result<Settings, LaunchError> {
        self.flags_spelled(&|_| Spelling::AsWritten)
    }

    /// The same, where the parser takes some flags for others.
    pub(crate) fn flags_spelled(
        &self,
        spelling: &dyn Fn(&str) -> Spelling,
    ) -> Result<Settings, LaunchError> {
        let mut settings = self.config.clone().unwrap_or_default();
        let mut given = Settings::default();
        let mut words: Vec<Word> = self.arguments.iter().map(as_flag).collect();
        if words.first().is_some_and(|first| super::is_config(&first.text) && flag(first).is_none())
        {
            let first = words.remove(0);
            settings = self.companion(&first.text, &first.origin)?;
        }
        for group in words.chunk_by(|_, next| !next.text.starts_with("--")) {
            add_flag(&mut given, group, spelling)?;
        }
        if let Some(file) = given.get("config")
            && let Some(name) = file.value.written()
        {
            settings = self.companion(name, &file.origin)?;
        }
        settings.merge("", &given);
        Ok(settings)
    }
}

/// Adds one flag, which is the first word of `group`, with the rest as its values.
fn add_flag(
    settings: &mut Settings,
    group: &[Word],
    spelling: &dyn Fn(&str) -> Spelling,
) -> Result<(), LaunchError> {
    let Some((first, rest)) = group.split_first() else { return Ok(()) };
    if let Some(blank) = group.iter().find(|word| word.text == " ") {
        return Err(blank.stray(""));
    }
    let Some((key, attached)) = flag(first) else {
        return match group.iter().find(|word| !word.vanishes()) {
            Some(stray) => Err(stray.stray("a `--key value` argument")),
            None => Ok(()),
        };
    };
    if let Some(one_dash) = rest.iter().find(|word| is_flag_with_one_dash(&word.text)) {
        let reason = format!("`{0}` has one dash; write `-{0}`", one_dash.text);
        return Err(LaunchError::malformed(&one_dash.origin, &reason));
    }
    let key = match spelling(&key) {
        Spelling::AsWritten => key,
        Spelling::Of(whole) => whole,
        Spelling::Negating(flag) => {
            let attached = attached.map(|_| first);
            if let Some(value) = attached.or(rest.iter().find(|word| !word.vanishes())) {
                let reason = format!("`--{key}` takes no value; write `--{flag} false`");
                return Err(LaunchError::malformed(&value.origin, &reason));
            }
            settings.set(&flag, Value::Text("false".into()), &first.origin);
            return Ok(());
        }
    };
    let mut rest = rest.iter();
    let mut values: Vec<(&Word, &str)> = Vec::new();
    match attached {
        Some(text) => values.push((first, text)),
        None => values.extend(rest.next().map(|word| (word, word.text.as_str()))),
    }
    for word in rest.filter(|word| !word.vanishes()) {
        // After a first value, an unknown word may just as well be further flags.
        if word.unknown.as_ref().is_some_and(|(_, cause)| cause.source == word.text) {
            return Err(word.stray(""));
        }
        values.push((word, &word.text));
    }
    settings.remove(&key);
    match values.as_slice() {
        [] => settings.set(&key, Value::Text("true".into()), &first.origin),
        [(word, text)] => set(settings, &key, word, text, first),
        several => {
            for (index, (word, text)) in several.iter().enumerate() {
                settings.set(&format!("{key}.{index}"), word.value(text), &first.origin);
            }
        }
    }
    Ok(())
}

/// `argparse` takes no such word for a value. A negative number and a sentence are values.
fn is_flag_with_one_dash(word: &str) -> bool {
    let name = word.strip_prefix('-').and_then(|rest| rest.split('=').next()).unwrap_or_default();
    name.starts_with(char::is_alphabetic) && name.contains('_') && !word.contains(' ')
}

fn as_flag(word: &Word) -> Word {
    let is_typed = word.origin == super::Origin::CommandLine;
    if is_typed && super::is_override(&word.text) {
        return Word::typed(&format!("--{}", word.text));
    }
    word.clone()
}
