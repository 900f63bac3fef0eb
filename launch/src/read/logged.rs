//! Runs that a log records, and arguments that are added to a run.

use super::command::{Command, Invocation, Word};
use super::error::Origin;
use super::files::Companions;
use super::settings::Settings;
use super::{Launch, hydra, is_override, is_setting};

impl Invocation {
    /// The run of `words`, which are a command or only its arguments, as a log gives them at
    /// `origin`. Each of `variables` is a name, its value and where it was set.
    pub(crate) fn logged(
        words: Vec<(String, Origin)>,
        variables: Vec<(String, String, Origin)>,
        origin: Origin,
        tools: &[&str],
    ) -> Self {
        let word = |text, origin| Word { text, unknown: None, origin };
        let companions = match &origin {
            Origin::Log { path, .. } => Companions::beside(path.as_ref().as_ref()),
            _ => Companions::default(),
        };
        let command = Command {
            words: words.into_iter().map(|(text, origin)| word(text, origin)).collect(),
            environment: variables
                .into_iter()
                .map(|(name, value, origin)| (name, word(value, origin)))
                .collect(),
            companions,
        };
        let is_bare = command.words.iter().all(|word| is_setting(&word.text));
        let whole = if is_bare { None } else { command.invocation(tools) };
        whole.unwrap_or_else(|| {
            // The words of any other program, such as `echo`, are no trainer's arguments.
            let first_argument = if is_bare { 0 } else { command.words.len() };
            command.split(0, first_argument, String::new(), origin)
        })
    }

    /// Its `key=value` arguments alone, without any file that the others name.
    pub(crate) fn overrides(&self) -> Settings {
        let mut settings = Settings::default();
        for word in self.arguments.iter().filter(|word| is_override(word.known())) {
            // Only a word that is no override is an error.
            let _ = hydra::apply(word, &mut settings);
        }
        settings
    }

    /// The keys that Hydra must already have for its overrides to be taken, with their places.
    /// There are none if a file of the user's own could have added them.
    pub(crate) fn existing_keys(&self) -> impl Iterator<Item = (&str, &Origin)> {
        let names_file =
            |word: &Word| word.text.starts_with("--config") || word.text.starts_with("-c");
        let has_own_file = self.config.is_some() || self.arguments.iter().any(names_file);
        let words = self.arguments.iter().filter(move |_| !has_own_file);
        let plain =
            words.filter(|word| is_override(word.known()) && !word.text.starts_with(['+', '~']));
        plain.filter_map(|word| Some((word.text.split_once('=')?.0, &word.origin)))
    }
}

impl Launch {
    /// This launch with more arguments at the end of each program.
    #[must_use]
    pub(crate) fn appending(&self, arguments: &[String]) -> Self {
        let invocations = self.invocations.iter().map(|run| run.appending(arguments));
        Self { invocations: invocations.collect(), ..self.clone() }
    }

    /// This launch without the settings that were given after its name.
    #[must_use]
    pub(crate) fn as_written(&self) -> Self {
        let mut written = self.clone();
        for run in &mut written.invocations {
            run.arguments.truncate(run.arguments.len().saturating_sub(run.appended));
            run.appended = 0;
        }
        written
    }

    /// Whether any setting was given after its name.
    pub(crate) fn has_appended(&self) -> bool {
        self.invocations.iter().any(|run| run.appended > 0)
    }
}
