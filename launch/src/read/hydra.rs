//! Hydra's command line: `key=value` overrides on a configuration file.

use super::command::{Invocation, Word};
use super::error::{LaunchError, Limit, Origin};
use super::settings::{Setting, Settings, Value};
use super::yaml;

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
        let mut folder = String::from(".");
        let mut name = None;
        let mut overrides = Vec::new();
        let mut words = self.arguments.iter().filter(|word| !word.vanishes());
        while let Some(word) = words.next() {
            let (option, attached) =
                word.text.split_once('=').map_or((&*word.text, None), |(o, v)| (o, Some(v)));
            let mut value =
                || attached.or_else(|| words.next().map(|next| &*next.text)).unwrap_or_default();
            match option {
                "--config-path" | "-cp" | "--config-dir" | "-cd" => folder = value().to_owned(),
                "--config-name" | "-cn" => name = Some((value(), &word.origin)),
                "--multirun" | "-m" => {
                    let reason = "Hydra's sweeps are not followed; check one setting at a time";
                    return Err(LaunchError::malformed(&word.origin, reason));
                }
                _ => overrides.push(word),
            }
        }
        let mut composer = Composer {
            invocation: self,
            folder,
            is_built_in,
            composed: Composed::default(),
            files: 0,
        };
        if let Some(config) = &self.config {
            composer.merge_file(config.clone())?;
        }
        if let Some((name, origin)) = name {
            composer.include(name, origin)?;
        }
        let mut composed = composer.composed;
        for word in overrides {
            apply(word, &mut composed.settings)?;
        }
        Ok(composed)
    }
}

struct Composer<'a> {
    invocation: &'a Invocation,
    folder: String,
    is_built_in: &'a dyn Fn(&str) -> bool,
    composed: Composed,
    files: usize,
}

impl Composer<'_> {
    fn include(&mut self, name: &str, origin: &Origin) -> Result<(), LaunchError> {
        let stem = name.trim_start_matches('/').trim_end_matches(".yaml");
        if (self.is_built_in)(stem) {
            self.composed.bases.push((stem.to_owned(), origin.clone()));
            return Ok(());
        }
        self.files += 1;
        Limit::DEPTH.check(self.files, origin)?;
        // Hydra looks for a relative folder beside the program's own file.
        let program = self.invocation.program.trim_end_matches(".py").replace('.', "/");
        let home = program.rsplit_once('/').map_or(".", |(home, _)| home);
        let file = format!("{}/{stem}.yaml", self.folder);
        let others = [
            format!("{home}/{file}"),
            format!("{home}/config/{stem}.yaml"),
            format!("{stem}.yaml"),
        ];
        let found =
            [&file].into_iter().chain(&others).find(|path| self.invocation.companions.has(path));
        self.merge_file(self.invocation.companion(found.unwrap_or(&file), origin)?)
    }

    /// Merges a file over its `defaults`, or among them where they list `_self_`.
    fn merge_file(&mut self, mut own: Settings) -> Result<(), LaunchError> {
        let mut defaults: Vec<(String, Setting)> =
            own.under("defaults").map(|(key, setting)| (key.to_owned(), setting.clone())).collect();
        defaults.sort_by_key(|(key, _)| {
            key.split('.').nth(1).and_then(|index| index.parse::<usize>().ok())
        });
        own.remove("defaults");
        own.remove("hydra");
        for (key, Setting { value, origin }) in defaults {
            match (key.splitn(3, '.').nth(2), value) {
                (None, Value::Text(name)) if name == "_self_" => {
                    self.composed.settings.merge("", &std::mem::take(&mut own));
                }
                (None, Value::Text(name)) => self.include(&name, &origin)?,
                (Some(group), Value::Text(name)) => {
                    self.composed.bases.push((format!("{group}: {name}"), origin))
                }
                _ => {}
            }
        }
        self.composed.settings.merge("", &own);
        Ok(())
    }
}

pub(super) fn apply(word: &Word, settings: &mut Settings) -> Result<(), LaunchError> {
    if let Some(deleted) = word.known().strip_prefix('~').filter(|key| !key.starts_with('/')) {
        settings.set(deleted.split('=').next().unwrap_or(deleted), Value::Null, &word.origin);
        return Ok(());
    }
    if !super::is_override(word.known()) {
        return Err(word.stray("a `key=value` override"));
    }
    let (key, text) = word.text.trim_start_matches('+').split_once('=').unwrap_or_default();
    let text = text.trim();
    let unquoted =
        ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote));
    match word.value(unquoted.unwrap_or(text)) {
        Value::Text(_) if text.eq_ignore_ascii_case("null") => {
            settings.set(key, Value::Null, &word.origin)
        }
        Value::Text(_) if unquoted.is_none() => yaml::set_inline(settings, key, text, &word.origin),
        value => settings.set(key, value, &word.origin),
    }
    Ok(())
}
