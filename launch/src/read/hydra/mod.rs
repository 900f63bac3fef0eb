//! Hydra's command line: `key=value` overrides on a configuration file.

mod files;
mod value;

use self::files::Composer;
use self::value::Node;
use super::command::{Invocation, Word};
use super::error::{LaunchError, Origin};
use super::settings::{Setting, Settings, Value};
use super::{is_override, yaml};

/// What Hydra would compose, short of the framework's own files.
#[derive(Clone, Debug, Default)]
pub struct Composed {
    /// The launch's own settings.
    pub settings: Settings,
    /// The configurations that it builds on and that are not the user's own, such as `ppo_trainer`.
    pub bases: Vec<(String, Origin)>,
}

impl Invocation {
    /// The arguments as Hydra overrides. A configuration that `is_built_in` is not looked for.
    pub fn hydra(&self, is_built_in: &dyn Fn(&str) -> bool) -> Result<Composed, LaunchError> {
        self.remember_secrets();
        let mut folders = Vec::new();
        let mut name = None;
        let mut overrides = Vec::new();
        let mut words = self.arguments.iter().filter(|word| !word.vanishes());
        while let Some(word) = words.next() {
            let (option, attached) =
                word.text.split_once('=').map_or((&*word.text, None), |(o, v)| (o, Some(v)));
            let mut value =
                || attached.or_else(|| words.next().map(|next| &*next.text)).unwrap_or_default();
            match option {
                "--config-path" | "-cp" => folders.insert(0, value()),
                "--config-dir" | "-cd" => folders.push(value()),
                "--config-name" | "-cn" => name = Some((value(), &word.origin)),
                "--multirun" | "-m" => {
                    let reason = "Hydra's sweeps are not followed; check one setting at a time";
                    return Err(LaunchError::malformed(&word.origin, reason));
                }
                _ => overrides.push(word),
            }
        }
        let mut composer = Composer::new(self, &folders, is_built_in, overrides);
        composer.compose(name)?;
        let mut composed = composer.composed;
        for word in composer.overrides {
            refuse_second_addition(word, &composed.settings)?;
            apply(word, &mut composed.settings)?;
        }
        Ok(composed)
    }

    /// The `key=value` arguments as `OmegaConf.from_cli` reads them, with each value as YAML.
    pub fn dot_list(&self) -> Result<Settings, LaunchError> {
        self.remember_secrets();
        let mut settings = Settings::default();
        for word in self.arguments.iter().filter(|word| !word.vanishes()) {
            let pair = word.text.split_once('=').filter(|_| is_override(word.known()));
            let (key, text) = pair.ok_or_else(|| word.stray("a `key=value` override"))?;
            match word.unknown {
                Some(_) => settings.set(key, word.value(text), &word.origin),
                None => yaml::set_parsed(&mut settings, key, text, &word.origin),
            }
        }
        Ok(settings)
    }
}

/// `+key` only adds. What is given after the launch's name stands for an edit, so it may replace.
fn refuse_second_addition(word: &Word, settings: &Settings) -> Result<(), LaunchError> {
    let added = word.text.strip_prefix('+').and_then(|rest| rest.split_once('='));
    match added.and_then(|(key, text)| Some((key, text, settings.get(key)?))) {
        Some((key, text, Setting { value: Value::Text(_), origin }))
            if word.unknown.is_none()
                && matches!(word.origin, Origin::File { .. })
                && !text.trim_start().starts_with(['[', '{']) =>
        {
            let reason = format!("Hydra cannot add `{key}`, which {origin} sets; write `++{key}`");
            Err(LaunchError::malformed(&word.origin, reason))
        }
        _ => Ok(()),
    }
}

pub(super) fn apply(word: &Word, settings: &mut Settings) -> Result<(), LaunchError> {
    if let Some(deleted) = word.known().strip_prefix('~').filter(|key| !key.starts_with('/')) {
        let key = deleted.split('=').next().unwrap_or(deleted);
        if word.unknown.is_some() && key == deleted {
            return Err(word.stray(""));
        }
        settings.set(key, Value::Null, &word.origin);
        return Ok(());
    }
    if !is_override(word.known()) {
        return Err(word.stray("a `key=value` override"));
    }
    let (key, text) = word.text.trim_start_matches('+').split_once('=').unwrap_or_default();
    // Hydra took what a log shows, and the source of an unknown part is not what it would see.
    let is_as_given = word.unknown.is_none() && !matches!(word.origin, Origin::Log { .. });
    match value::parse(word, text) {
        Ok(node) => merge(settings, key, node, &word.origin),
        Err(reason) if is_as_given => {
            return Err(LaunchError::malformed(&word.origin, format!("{key}={text}: {reason}")));
        }
        Err(_) => settings.set(key, word.value(text.trim()), &word.origin),
    }
    Ok(())
}

/// A table is merged into what is there. Anything else replaces it.
fn merge(settings: &mut Settings, key: &str, node: Node, origin: &Origin) {
    match node {
        Node::Plain(value) => settings.set(key, value, origin),
        Node::List(items) => {
            settings.set(key, Value::Null, origin);
            for (index, item) in items.into_iter().enumerate() {
                merge(settings, &format!("{key}.{index}"), item, origin);
            }
        }
        Node::Table(entries) => {
            if settings.under(key).next().is_none() {
                settings.set(key, Value::Null, origin);
            }
            for (name, entry) in entries {
                merge(settings, &format!("{key}.{name}"), entry, origin);
            }
        }
    }
}
