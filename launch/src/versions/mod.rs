//! Which versions of a framework and of an engine a launch or a log is for.
//!
//! Each source gives [`Clue`]s: a range of versions, and the reason. They are taken in order, the
//! most certain first, and each narrows the range unless it contradicts those before it.
//! An open clue, such as an upgrade, says that those after it may be out of date.

mod installed;
mod requirements;

use std::fmt;
use std::ops::Range;

pub(crate) use self::installed::{checkout_configuration, text_of};
pub(crate) use self::requirements::{in_command, in_listing, moves_checkout};
use crate::Version;
use crate::frameworks::{FRAMEWORKS, Framework};
use crate::read::{Invocation, Settings};

pub(crate) const OLDEST: Version = Version([0; 3]);
pub(crate) const ANY: Range<Version> = OLDEST..Version::NEWEST;

/// The engines whose versions matter, by their packages' names.
pub(crate) const ENGINES: [&str; 2] = ["vllm", "sglang"];

/// A real configuration has hundreds of keys. One with fewer than this is an excerpt, and a key
/// that it lacks says nothing.
const WHOLE_CONFIGURATION_KEYS: usize = 100;

const CONFIGURATION: &str = "the keys of the configuration at";

/// What a framework leaves in logs, checkouts and launches, by which it is read and dated.
pub(crate) struct Traces {
    /// A file that only a checkout of it has, and then the file that holds its version.
    pub checkout: Option<(&'static str, &'static str)>,
    /// The file in a checkout that has every key. Of its spellings, the first that is there counts.
    pub configuration_file: Option<&'static str>,
    /// Keys, or tables of keys, that only some versions have.
    pub dated_keys: &'static [(&'static str, Range<Version>)],
    /// What only some versions print.
    pub signs: &'static [(Sign, Range<Version>)],
    /// Makes a launch's settings of the configuration that it prints.
    pub tidy_configuration: fn(&mut Settings),
    /// Keys of that configuration that the key table does not know, and that do nothing to memory.
    pub idle_keys: &'static [&'static str],
    /// Keys whose defaults must not stand in, where a log ends before it has given them.
    pub needed_keys: &'static [&'static str],
    /// The key that bounds a prompt's tokens.
    pub prompt_limit_key: &'static str,
}

impl Traces {
    pub(crate) const NONE: Self = Self {
        checkout: None,
        configuration_file: None,
        dated_keys: &[],
        signs: &[],
        tidy_configuration: |_| {},
        idle_keys: &[],
        needed_keys: &[],
        prompt_limit_key: "",
    };
}

/// Something in a log that depends on the version.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sign {
    /// A step's metrics have three decimals.
    ThreeDecimals,
    /// `perf/max_memory_allocated_gb`
    PlainPeak,
    /// `actor/perf/max_memory_allocated_gb`
    PeakByRole,
    /// A traceback goes through this file.
    File(&'static str),
}

impl fmt::Display for Sign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ThreeDecimals => f.write_str("the three decimals of the metrics"),
            Self::PlainPeak | Self::PeakByRole => f.write_str("the names of the metrics"),
            Self::File(name) => write!(f, "`{name}` in the traceback"),
        }
    }
}

/// One reason to think that a package is in a range of versions.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Clue {
    /// A framework's name, or one of [`ENGINES`].
    pub package: &'static str,
    pub versions: Range<Version>,
    /// Where it was found, in words.
    pub source: String,
}

impl Clue {
    pub(crate) fn new(package: &'static str, versions: Range<Version>, source: String) -> Self {
        Self { package, versions, source }
    }

    pub(crate) fn is_exact(&self) -> bool {
        self.versions.end == self.versions.start.after(3)
    }

    /// Whether it allows any version, and so overrules the clues that are less certain.
    pub(crate) fn is_open(&self) -> bool {
        self.versions == ANY
    }

    pub(crate) fn is_of_clone(&self) -> bool {
        self.source.starts_with(requirements::CLONE)
    }

    fn is_of_checkout(&self) -> bool {
        [CONFIGURATION, installed::CHECKOUT].iter().any(|start| self.source.starts_with(start))
    }

    /// Makes it allow `versions` too.
    fn widen(&mut self, versions: &Range<Version>) {
        self.versions =
            self.versions.start.min(versions.start)..self.versions.end.max(versions.end);
    }

    /// `None` unless the `package` is one that matters, and `version` begins with a version.
    ///
    /// Between two releases, a project's main branch may be named after either. So `0.8.0.dev` is
    /// anything from 0.7.0 to 0.8.0.
    pub(crate) fn exact(package: &str, version: &str, source: String) -> Option<Self> {
        let text =
            version.trim().split([' ', ')', ',']).next().filter(|text| text.contains('.'))?;
        let version = Version::leading(text)?;
        let package = known_package(package)?;
        let [major, minor, patch] = version.0;
        // A build from source that finds no tag is called 0.1.dev1 or 0.0.0.
        if version == OLDEST || version.0 == [0, 1, 0] && text.contains("dev") {
            return Some(Self::new(package, ANY, source));
        }
        let is_between = text.contains("dev") && patch == 0 && !ENGINES.contains(&package);
        let first = if is_between { Version([major, minor.saturating_sub(1), 0]) } else { version };
        Some(Self::new(package, first..version.after(3), source))
    }
}

/// The name that clues give to the framework or engine that is installed as `name`.
fn known_package(name: &str) -> Option<&'static str> {
    let name = name.to_lowercase().replace('_', "-");
    // On PyPI, `swift` and `trinity` are other projects.
    let is_package = |known: &&str| *known == name && !["swift", "trinity"].contains(known);
    let framework = FRAMEWORKS.iter().find(|framework| framework.names.iter().any(is_package));
    framework.map(|framework| framework.name()).or(ENGINES.into_iter().find(is_package))
}

impl Version {
    /// The first version that differs from this one in its first `parts` numbers.
    fn after(self, parts: usize) -> Self {
        let [major, minor, patch] = self.0;
        Self(match parts {
            0 | 1 => [major.saturating_add(1), 0, 0],
            2 => [major, minor.saturating_add(1), 0],
            _ => [major, minor, patch.saturating_add(1)],
        })
    }
}

/// What the clues about one package come to.
#[derive(Clone, Debug)]
pub(crate) struct Known {
    pub versions: Range<Version>,
    /// How that is known, a sentence for each clue that counts.
    pub notes: Vec<String>,
}

impl Known {
    pub(crate) const fn nothing() -> Self {
        Self { versions: ANY, notes: Vec::new() }
    }

    /// `name` is what the report calls the `package`.
    pub(crate) fn from_clues(clues: &[Clue], package: &str, name: &str) -> Self {
        let mut known = Self::nothing();
        for Clue { versions, source, .. } in clues.iter().filter(|clue| clue.package == package) {
            if *versions == ANY {
                if known.notes.is_empty() {
                    known.notes.push(format!("{name} may be any version, by {source}"));
                }
                break;
            }
            let both =
                known.versions.start.max(versions.start)..known.versions.end.min(versions.end);
            let said = describe(versions);
            if both.is_empty() {
                known.notes.push(format!("{name} is not taken to be {said}, in spite of {source}"));
            } else if both != known.versions {
                known.notes.push(format!("{name} is {said}, by {source}"));
                known.versions = both;
            }
        }
        known
    }
}

fn describe(&Range { start, end }: &Range<Version>) -> String {
    let [major, minor, _] = start.0;
    if end == start.after(3) {
        start.to_string()
    } else if start == Version([major, minor, 0]) && end == start.after(2) {
        format!("{major}.{minor}")
    } else if end == Version::NEWEST {
        format!("{start} or later")
    } else if start == OLDEST {
        format!("older than {end}")
    } else {
        format!("at least {start} and older than {end}")
    }
}

/// The clues in `run` and in the files that it names, the most certain first. Nothing is executed.
pub(crate) fn in_launch(framework: &'static Framework, run: &Invocation) -> Vec<Clue> {
    let mut by_keys = Vec::new();
    for (key, origin) in run.existing_keys() {
        let is_dated = |dated: &str| {
            key.strip_prefix(dated).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        for (_, versions) in framework.traces.dated_keys.iter().filter(|(it, _)| is_dated(it)) {
            let source = format!("the key `{key}` at {origin}");
            by_keys.push(Clue::new(framework.name(), versions.clone(), source));
        }
    }
    // The newest key says most, and makes the older ones redundant.
    by_keys.sort_by_key(|clue| std::cmp::Reverse(clue.versions.start));
    // A key that every usual release has only tells the old ones apart. Their forks take keys from
    // later releases, so it comes last.
    let mut usual = framework.releases.iter().filter(|release| !release.only_by_name);
    let first_usual = usual.next().map_or(OLDEST, |release| release.since);
    let (weak, strong): (Vec<Clue>, Vec<Clue>) = by_keys
        .into_iter()
        .partition(|it| it.versions.start < first_usual && it.versions.end == Version::NEWEST);
    // For the same reason, a checkout of an old release comes before any key.
    let installed = installed::clues(framework, run);
    let is_old = |it: &Clue| it.package == framework.name() && it.versions.end <= first_usual;
    let own = installed.iter().find(|it| it.package == framework.name());
    let mut clues = if own.is_some_and(|it| is_old(it) && it.is_of_checkout()) {
        [installed, strong].concat()
    } else {
        [strong, installed].concat()
    };
    if clues.iter().any(is_old) {
        // An open clue ends the search, and says nothing against a key.
        let open = clues.iter().position(|it| it.package == framework.name() && it.is_open());
        let end = open.unwrap_or(clues.len());
        clues.splice(end..end, weak);
    }
    clues
}

/// What the keys of a framework's whole configuration say of its version.
///
/// Each release adds several keys. A configuration that has only some of one release's is from the
/// time before that release, and may behave like it or like the one before.
pub(crate) fn in_configuration(
    framework: &'static Framework,
    settings: &Settings,
    is_closed: bool,
    place: &str,
) -> Option<Clue> {
    let has = |key: &str| settings.get(key).is_some() || settings.under(key).next().is_some();
    let keys = framework.traces.dated_keys.iter();
    let lasting: Vec<_> = keys.filter(|(_, versions)| versions.end == Version::NEWEST).collect();
    let beginnings = || lasting.iter().map(|(_, versions)| versions.start);
    let added_in = |version| lasting.iter().filter(move |(_, it)| it.start == version);
    let newest = beginnings().filter(|it| added_in(*it).any(|(key, _)| has(key))).max();

    let is_whole = is_closed && settings.iter().count() >= WHOLE_CONFIGURATION_KEYS;
    let versions = if is_whole {
        let complete = beginnings().filter(|it| added_in(*it).all(|(key, _)| has(key))).max();
        let next = beginnings().filter(|it| Some(*it) > newest).min();
        complete.unwrap_or(OLDEST)..next.unwrap_or(Version::NEWEST)
    } else {
        newest?..Version::NEWEST
    };
    let source = format!("{CONFIGURATION} {place}");
    (versions != ANY).then(|| Clue::new(framework.name(), versions, source))
}
