//! Turns the command and the configuration that a log repeats into launches.

use shardlock_job::spellings;

use super::dump::Dump;
use super::run::{LoggedCommand, LoggedRun};
use crate::frameworks::{FRAMEWORKS, Framework, Style};
use crate::read::secrets::{is_secret_key, redacted};
use crate::read::{Invocation, Origin, Settings, Value};
use crate::recipe::table::{Table, Treatment, matches};
use crate::versions::{self, Clue};
use crate::{Version, tools};

/// A warning lists no more keys than this.
const LISTED_MAX: usize = 8;

/// One account of a run's settings.
pub(crate) struct Account {
    pub invocation: Invocation,
    /// What the keys of a printed configuration say of the version.
    pub clue: Option<Clue>,
    /// If the log ends inside the configuration, its first line and the keys that it had yet to give.
    pub cut_short: Option<(usize, Vec<String>)>,
}

impl LoggedCommand {
    pub(super) fn starts_trainer(&self) -> bool {
        // Most traced commands are short, and a trainer's has a program and an argument at least.
        self.words.len() > 1 && framework_of(&self.invocation(&LoggedRun::default())).is_some()
    }

    fn invocation(&self, run: &LoggedRun) -> Invocation {
        let mut words = Vec::new();
        for (position, word) in self.words.iter().enumerate() {
            let value = self.words.get(position + 1).filter(|next| !next.starts_with("--"));
            let excerpt = match value {
                Some(value) if word.starts_with("--") && !word.contains('=') => {
                    &format!("{word} {value}")
                }
                _ => word,
            };
            words.push((word.clone(), run.origin(self.line, excerpt)));
        }
        let variables = self.variables.iter().map(|(name, (value, line))| {
            (name.clone(), value.clone(), run.origin(*line, &format!("{name}={value}")))
        });
        Invocation::logged(words, variables.collect(), run.origin(self.line, ""), &tools())
    }
}

fn framework_of(run: &Invocation) -> Option<&'static Framework> {
    FRAMEWORKS.iter().copied().find(|framework| (framework.recognises)(run))
}

impl LoggedRun {
    /// Each account that the log has of the run's settings, the best first.
    pub(crate) fn accounts(&self) -> Vec<Account> {
        let commands: Vec<Invocation> =
            self.commands.iter().map(|command| command.invocation(self)).collect();
        let printed = self.dump.as_ref().and_then(|dump| self.printed(dump, commands.first()));
        let plain = |invocation| Account { invocation, clue: None, cut_short: None };
        let mut accounts: Vec<Account> = commands.into_iter().map(plain).collect();
        match printed {
            // Hydra's overrides leave out what a file of the user's sets, and the configuration has it.
            Some((printed, Style::Hydra)) => accounts = vec![printed],
            Some((printed, _)) => accounts.push(printed),
            None => {}
        }
        accounts
    }

    fn printed(&self, dump: &Dump, command: Option<&Invocation>) -> Option<(Account, Style)> {
        let mut settings = Settings::default();
        for entry in dump.literal.entries.iter().filter(|entry| !is_secret_key(&entry.key)) {
            // OmegaConf writes `???` for a value that has not been given.
            let text = entry.value.as_deref().filter(|text| *text != "???").map(redacted);
            let excerpt = format!("{}={}", entry.key, text.as_deref().unwrap_or("None"));
            let value = text.map_or(Value::Null, Value::Text);
            settings.set(&entry.key, value, &self.origin(entry.line, &excerpt));
        }
        let mut invocation =
            Invocation::logged(Vec::new(), Vec::new(), self.origin(dump.line, ""), &[]);
        invocation.config = Some(settings.clone());
        let framework = framework_of(&invocation)?;
        let is_closed = dump.literal.is_closed();
        let clue =
            versions::in_configuration(framework, &settings, is_closed, &self.place(dump.line));

        let overrides =
            command.filter(|_| framework.style == Style::Hydra).map(Invocation::overrides);
        drop_followers(&mut settings, &framework.table, overrides.as_ref());
        let mut merged = overrides.clone().unwrap_or_default();
        merged.merge("", &settings);
        let needed = framework.traces.needed_keys.iter().flat_map(|it| spellings(it));
        let missing = needed.filter(|key| overrides.is_none() && merged.get(key).is_none());
        let cut_short = (!is_closed).then(|| (dump.line, missing.collect()));
        (framework.traces.tidy_configuration)(&mut merged);
        invocation.config = Some(merged);
        if let Some(command) = command {
            invocation.program.clone_from(&command.program);
            invocation.environment.clone_from(&command.environment);
        }
        Some((Account { invocation, clue, cut_short }, framework.style))
    }
}

/// Drops the keys that only repeat another, so that they go on following it when it is changed.
///
/// A printed configuration has its references resolved. Without the `overrides`, a key that equals
/// its default may still have been set, so only those that follow the data's lengths are dropped.
fn drop_followers(settings: &mut Settings, table: &Table, overrides: Option<&Settings>) {
    let written = |key: &str| settings.get(key).map(|setting| &setting.value);
    let is_follower = |key: &&str| {
        table.rows(key).any(|row| {
            let Treatment::Read { default } = row.treatment else { return false };
            let leader = default.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'));
            leader.is_some_and(|leader| {
                let is_unset =
                    overrides.map_or(leader.starts_with("data."), |it| it.get(key).is_none());
                is_unset && written(leader) == written(key)
            })
        })
    };
    let followers: Vec<String> =
        settings.iter().map(|(key, _)| key).filter(is_follower).map(String::from).collect();
    for key in followers {
        settings.remove(&key);
    }
}

/// The settings of `run` that a release's key table is to judge, and a warning of the keys that are
/// passed over although they have a value.
///
/// A launch is refused for a key that the table does not know, since its author can take the key
/// out. A log shows that the framework took the key. And a printed configuration has every key of
/// its own version, which may lie between two releases.
pub(crate) fn sift(
    framework: &Framework,
    version: Version,
    run: &Invocation,
    settings: &Settings,
) -> (Settings, Option<String>) {
    let mut judged = settings.clone();
    let mut passed_over = Vec::new();
    let logged =
        settings.iter().filter(|(_, setting)| matches!(setting.origin, Origin::Log { .. }));
    for (key, setting) in logged {
        let rows = || framework.table.rows(key);
        let treatment = rows().find(|row| row.versions.contains(&version)).map(|row| row.treatment);
        let is_of_other_release = rows().any(|row| !row.versions.contains(&version));
        let is_unknown = matches!(treatment, None | Some(Treatment::Watched));
        if !is_unknown || is_of_other_release && run.config.is_none() {
            continue;
        }
        judged.remove(key);
        let value = setting.value.written().unwrap_or_default().to_lowercase();
        let is_off = ["", "false", "0", "0.0", "-1", "none"].contains(&value.as_str());
        let mut idle = framework.traces.idle_keys.iter().flat_map(|it| spellings(it));
        let may_matter = treatment.is_some() || is_of_other_release;
        if may_matter && !is_off && !idle.any(|spelling| matches(&spelling, key)) {
            passed_over.push(key.to_owned());
        }
    }
    let more = passed_over.len().saturating_sub(LISTED_MAX);
    passed_over.truncate(LISTED_MAX);
    passed_over.extend((more > 0).then(|| format!("and {more} more")));
    let warning = format!(
        "not modelled: the log has keys that are not known for this version, and they are taken to \
         do nothing to memory: {}",
        passed_over.join(", ")
    );
    (judged, (!passed_over.is_empty()).then_some(warning))
}
