//! The releases and the engine versions that a run is to be checked under.

use std::ops::Range;

use crate::backends::engines::EngineVersion;
use crate::frameworks::{Framework, Release};
use crate::read::Invocation;
use crate::versions::{self, ANY, Clue, Known};
use crate::{Options, Version};

/// A range that spans more releases than this is too loose to name one that is tried only by name.
const NAMED_RELEASES_MAX: usize = 3;

/// What flags, logs and the launch itself say of a run's versions.
#[derive(Clone)]
pub(super) struct Candidates {
    /// Newest first.
    pub releases: Vec<&'static Release>,
    /// How they were chosen, if not by a flag.
    pub notes: Vec<String>,
    /// That the run is older than any release that is modelled.
    pub warning: Option<String>,
    /// `--from` names the one release.
    is_named: bool,
    clues: Vec<Clue>,
}

impl Candidates {
    pub(super) fn find(framework: &'static Framework, run: &Invocation, options: &Options) -> Self {
        let clues = [options.clues.clone(), versions::in_launch(framework, run)].concat();
        if let Some(named) = options.from.as_ref().and_then(|from| from.release) {
            return Self {
                releases: vec![named],
                notes: Vec::new(),
                warning: None,
                is_named: true,
                clues,
            };
        }
        let name = framework.name();
        let Known { versions, notes } = Known::from_clues(&clues, name, name);
        let mut releases = releases_in(framework, &versions);
        let mut warning = None;
        if releases.is_empty()
            && let Some(oldest) = framework.releases.first()
        {
            releases.push(oldest);
            warning = Some(format!(
                "{name} before {} is not modelled, and is taken to move its models as {} does",
                oldest.since, oldest.name
            ));
        }
        if releases.iter().any(|release| !options.ruled_out.contains(&release.name)) {
            releases.retain(|release| !options.ruled_out.contains(&release.name));
        }
        Self { releases, notes, warning, is_named: false, clues }
    }

    /// Every release, for a run that none of these can take. `None` if that would add none.
    pub(super) fn widened(&self, framework: &Framework) -> Option<Self> {
        let doubted =
            |note| format!("{note}; but the launch cannot run under that, so it is not believed");
        let notes: Vec<String> = self.notes.iter().map(doubted).collect();
        let releases: Vec<_> = framework.releases.iter().rev().collect();
        let adds_any = !self.is_named && releases.len() > self.releases.len();
        adds_any.then(|| Self { releases, notes, warning: None, ..self.clone() })
    }

    /// What is known of the version of `engine`.
    pub(super) fn known_of(&self, engine: EngineVersion) -> Known {
        let package = versions::ENGINES.into_iter().find(|name| engine.engine.is_called(name));
        Known::from_clues(&self.clues, package.unwrap_or_default(), engine.engine.name())
    }

    /// Those of a release's `listed` versions of one engine that the clues allow. If they allow
    /// none, it is the oldest version that they do.
    pub(super) fn engines(&self, listed: Vec<EngineVersion>) -> Vec<EngineVersion> {
        let Some(&newest) = listed.first() else { return listed };
        let versions = self.known_of(newest).versions;
        let allowed: Vec<_> =
            listed.into_iter().filter(|it| versions.contains(&it.version)).collect();
        if !allowed.is_empty() {
            return allowed;
        }
        let [major, minor, patch] = versions.end.0;
        let below_end =
            if patch > 0 { [major, minor, patch - 1] } else { [major, minor.saturating_sub(1), 0] };
        let version = if versions.start == ANY.start { Version(below_end) } else { versions.start };
        vec![EngineVersion { version, ..newest }]
    }
}

/// The releases that have any of `versions`, newest first.
fn releases_in(framework: &Framework, versions: &Range<Version>) -> Vec<&'static Release> {
    let mut releases = Vec::new();
    let mut end = Version::NEWEST;
    for release in framework.releases.iter().rev() {
        if release.since < versions.end && versions.start < end {
            releases.push(release);
        }
        end = release.since;
    }
    let is_closed = versions.start != ANY.start && versions.end != ANY.end;
    let is_narrow = releases.iter().all(|release| release.only_by_name)
        || is_closed && releases.len() <= NAMED_RELEASES_MAX;
    releases.retain(|release| is_narrow || !release.only_by_name);
    releases
}
