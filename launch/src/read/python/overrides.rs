//! Settles what the command line did to a script's trainers, once the script has been followed.

use super::arguments::{groups, key};
use super::calls::is_among;
use super::reader::Reader;
use super::settings::{LOADING_KEYS, training_keys};
use super::trainers::Trainer;
use crate::read::command::{Invocation, Word};
use crate::read::error::{LaunchError, Unknown};
use crate::read::settings::{Settings, Value};

/// Flags that a fix may append, with values that no script would choose by itself.
pub(super) const PROBES: [(&str, &str); 8] = [
    ("per_device_train_batch_size", "97"),
    ("gradient_accumulation_steps", "89"),
    ("max_completion_length", "83"),
    ("gradient_checkpointing", "false"),
    ("use_liger_kernel", "true"),
    ("vllm_enable_sleep_mode", "true"),
    ("vllm_gpu_memory_utilization", "0.123"),
    ("dtype", "float16"),
];

/// Asks at once for all the main settings that are unknown. The recipe asks for any other if it
/// needs it.
pub(super) fn require_seen(Trainer { class, settings, .. }: &Trainer) -> Result<(), LaunchError> {
    let has_engine = settings.get("use_vllm").is_some_and(|it| !is_off(&it.value));
    let mut unknown = Vec::new();
    let keys = main_keys(class);
    for key in keys.split_whitespace() {
        if let Some(setting) = settings.get(key).filter(|_| has_engine || !key.starts_with("vllm_"))
            && let Value::Unknown { unknown: cause, .. } = &setting.value
        {
            unknown.push((key, cause, &setting.origin));
        }
    }
    let Some(&(_, cause, at)) = unknown.first() else { return Ok(()) };
    let (same, others): (Vec<_>, Vec<_>) =
        unknown.iter().partition(|(_, other, _)| *other == cause);
    let listed = |keys: &[&(&str, &Unknown, _)]| {
        keys.iter().map(|it| format!("`{}`", it.0)).collect::<Vec<_>>().join(", ")
    };
    let mut subject =
        if same.len() > 1 { format!("each of {}", listed(&same)) } else { listed(&same) };
    if !others.is_empty() {
        subject = format!("only a run could tell {}; and {subject}", listed(&others));
    }
    Err(LaunchError::Unknown { at: at.clone(), subject, unknown: cause.clone() })
}

fn main_keys(class: &str) -> String {
    format!("{} {LOADING_KEYS} use_peft", training_keys(class))
}

fn is_off(value: &Value) -> bool {
    value.written().is_none_or(|text| ["false", "0", "no"].contains(&text.to_lowercase().as_str()))
}

impl Reader<'_> {
    /// The message for a script that stops before it builds a trainer.
    pub(super) fn early_stop(&self) -> String {
        let advice = match self.unset().as_str() {
            "" => "give it the arguments that it needs after its name".into(),
            unset => format!("it asks for {unset}, which --env NAME=VALUE supplies"),
        };
        let at = self.findings.last_stop.clone().unwrap_or_else(|| self.at());
        format!("{at}: the script stops here, before it builds a trainer; {advice}")
    }

    fn unset(&self) -> String {
        self.findings.unset.iter().take(32).cloned().collect::<Vec<_>>().join(", ")
    }

    /// Notes the flags that do not reach the trainer, and the defaults that stand in for others.
    pub(super) fn note_command_line(&mut self) {
        if !self.findings.unset.is_empty() {
            self.assume(&format!(
                "the script reads variables that are not set, unless by --env: {}",
                self.unset()
            ));
        }
        let line = &self.command_line;
        let written = line.words.iter().find(|word| !line.is_appended(word)).cloned();
        if line.is_read && line.words.is_empty() {
            self.assume("the script is given no flags, so its parser's defaults count");
        } else if let Some(word) = written.filter(|_| !line.is_read && line.replaced.is_none()) {
            self.warn_at(
                &word.origin,
                "no parser that we follow reads these arguments, so they do not count",
            );
        }
        let Some(trainer) = self.findings.trainers.last().cloned() else { return };
        let keys = main_keys(&trainer.class);
        let mut given = Settings::default();
        for entry in std::mem::take(&mut self.command_line.parsed) {
            let name = entry.name();
            let matters = is_among(&keys, name);
            let is_setting =
                self.command_line.settings.iter().any(|it| key(it).as_deref() == Some(name));
            if matters && !is_setting && entry.value.printed().is_some() {
                // A limit that is met here would only lose a warning.
                let _ = self.flatten(&mut given, name, &entry.value, &entry.at);
            }
        }
        for (key, flag) in given.iter() {
            let outcome = match trainer.settings.get(key) {
                None if is_off(&flag.value) => continue,
                None => "never reaches the trainer, so it does not count".into(),
                Some(found) => match &found.value {
                    Value::Text(text) if found.value != flag.value => {
                        format!("becomes {text} at {}", found.origin)
                    }
                    _ => continue,
                },
            };
            self.warn_at(&flag.origin, &format!("`{key}` {outcome}"));
        }
    }

    /// Applies the settings after the launch's name that are not the script's own to handle.
    pub(super) fn apply_settings(&mut self) -> Result<(), LaunchError> {
        let line = &self.command_line;
        let appended: Vec<Word> =
            line.words.iter().filter(|word| line.is_appended(word)).cloned().collect();
        let is_left = |group: &&[Word]| match group.first().and_then(key) {
            Some(key) => !line.taken.contains(&key),
            None => !line.is_read && line.replaced.is_none(),
        };
        let left: Vec<Word> = groups(&appended).filter(is_left).flatten().cloned().collect();
        for trainer in &mut self.findings.trainers {
            let is_setting = |word: &&Word| {
                key(word).is_none_or(|key| {
                    !line.own.contains(&key)
                        || trainer.settings.get(&key).is_some()
                        || (line.has_key)(&key)
                })
            };
            let arguments =
                left.iter().chain(line.settings.iter().filter(is_setting)).cloned().collect();
            let given = (line.flags)(&Invocation { arguments, appended: 0, ..self.run.clone() })?;
            trainer.settings.merge("", &given);
            for (key, setting) in given.iter().filter(|(_, it)| it.value.written() == Some("None"))
            {
                trainer.settings.set(key, Value::Null, &setting.origin);
            }
        }
        Ok(())
    }
}
