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
    /// Keys that are taken to follow a changed one, though the launch may have set them.
    pub guessed_followers: Vec<String>,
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
    /// Each account that the log has of the run's settings, the best first. `changes` are the
    /// arguments that will be appended.
    pub(crate) fn accounts(&self, changes: &[String]) -> Vec<Account> {
        let commands: Vec<Invocation> =
            self.commands.iter().map(|command| command.invocation(self)).collect();
        let printed =
            self.dump.as_ref().and_then(|dump| self.printed(dump, commands.first(), changes));
        let plain = |invocation| Account {
            invocation,
            clue: None,
            cut_short: None,
            guessed_followers: Vec::new(),
        };
        let mut accounts: Vec<Account> = commands.into_iter().map(plain).collect();
        match printed {
            // Hydra's overrides leave out what a file of the user's sets, and the configuration has it.
            Some((printed, Style::Hydra)) => accounts = vec![printed],
            Some((printed, _)) => accounts.push(printed),
            None => {}
        }
        accounts
    }

    /// The framework that the log is of, if that cannot be the one called `name`.
    pub(crate) fn framework_other_than(&self, name: &str) -> Option<&'static str> {
        // Trinity's trainer is verl's.
        let is_on_verl = name == "verl" || name.starts_with("trinity");
        let accounts = self.accounts(&[]);
        let own = match accounts.iter().find_map(|it| framework_of(&it.invocation)) {
            Some(framework) => framework.name(),
            None if self.extremes.has_mean_prompt => "verl",
            None if self.extremes.has_completions && name == "verl" => "ms-swift or TRL",
            None => return None,
        };
        (own != name && !(own == "verl" && is_on_verl)).then_some(own)
    }

    fn printed(
        &self,
        dump: &Dump,
        command: Option<&Invocation>,
        changes: &[String],
    ) -> Option<(Account, Style)> {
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
        let guessed_followers =
            drop_followers(&mut settings, &framework.table, overrides.as_ref(), changes);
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
        Some((Account { invocation, clue, cut_short, guessed_followers }, framework.style))
    }
}

/// Drops the keys that only repeat another, so that they go on following it when it is changed.
///
/// A printed configuration has its references resolved. Without the `overrides`, a key that equals
/// its default may still have been set. It is then dropped only if it follows the data's lengths or
/// one of the `changes`. The latter are guesses, and are returned.
fn drop_followers(
    settings: &mut Settings,
    table: &Table,
    overrides: Option<&Settings>,
    changes: &[String],
) -> Vec<String> {
    let written = |key: &str| settings.get(key).map(|setting| &setting.value);
    let leader_of = |key: &str| {
        table.rows(key).find_map(|row| {
            let Treatment::Read { default } = row.treatment else { return None };
            let leader = default.strip_prefix("${")?.strip_suffix('}')?;
            (written(leader) == written(key)).then_some(leader)
        })
    };
    let is_changed = |key: &str| {
        changes.iter().any(|it| it.trim_start_matches('+').split('=').next() == Some(key))
    };
    let mut followers = Vec::new();
    let mut guessed = Vec::new();
    for (key, _) in settings.iter() {
        let Some(leader) = leader_of(key) else { continue };
        let mut leaders = std::iter::successors(Some(leader), |it| leader_of(it));
        if overrides.map_or(leader.starts_with("data."), |it| it.get(key).is_none()) {
            followers.push(key.to_owned());
        } else if overrides.is_none() && !is_changed(key) && leaders.any(is_changed) {
            guessed.push(key.to_owned());
        }
    }
    for key in followers.iter().chain(&guessed) {
        settings.remove(key);
    }
    guessed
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
