//! One run of a framework's program, checked under each version that it could be meant for.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::rc::Rc;

use shardlock_check::tune::Score;
use shardlock_check::{Report, Verdict};
use shardlock_core::{Bytes, Rule};
use shardlock_job::file::JobFile;
use shardlock_job::{End, Job, JobError, Library};

use super::assessment::Change;
use super::candidates::Candidates;
use super::timing::StepTime;
use crate::backends::engines::EngineVersion;
use crate::frameworks::{Framework, Release, Style};
use crate::logs::sift;
use crate::observed::trainer_floor;
use crate::read::{Invocation, Origin, Python, Settings, Value};
use crate::recipe::builder::{JobBuilder, RecipeInput};
use crate::recipe::keys::{Audit, Keys, UsedSetting};
use crate::recipe::translation::Translation;
use crate::recipe::tunables::Override;
use crate::{Options, Refusal, Version};

/// A release of the framework with a version of its engine.
#[derive(Clone)]
pub(super) struct VersionPair {
    pub release: &'static Release,
    pub engine: EngineVersion,
    /// The launch's settings that are not modelled under this release.
    pub audit: Audit,
}

/// What a launch comes to under one pair of versions.
#[derive(Clone)]
pub(super) struct VersionResult {
    pub versions: VersionPair,
    pub translation: Translation,
    /// The job's verdict, made worse by the translation's faults.
    pub verdict: Verdict,
    pub checked: Rc<(Job, Report)>,
}

impl VersionResult {
    pub(super) fn job(&self) -> &Job {
        &self.checked.0
    }

    pub(super) fn report(&self) -> &Report {
        &self.checked.1
    }

    /// Its score, where its phases should stay within `limit` at `end`.
    pub(super) fn score(&self, end: End, limit: Bytes) -> Score {
        let mut score = Score { verdict: self.verdict, ..Score::of(self.report(), end, limit) };
        score.rule_verdict = score.rule_verdict.max(self.translation.verdict_of_faults());
        score
    }

    pub(super) fn step_time(&self, options: &Options) -> StepTime {
        StepTime::of(&self.translation, self.job(), self.report(), options)
    }

    fn has_engine(&self) -> bool {
        self.job().spec(End::Low).models.iter().any(|model| model.is_engine())
    }

    /// The changes that the recipe knows for its faults, and for the rules that the job breaks.
    pub(super) fn known_cures(&self) -> impl Iterator<Item = (Rule, &Override)> {
        let Translation { faults, cures, .. } = &self.translation;
        let findings = &self.report().findings;
        let is_broken = |rule| findings.iter().any(|finding| finding.violation.rule == rule);
        let needed = cures.iter().filter(move |(rule, _)| is_broken(*rule));
        let fixes = faults.iter().filter_map(|fault| Some((fault.rule, fault.fix.as_ref()?)));
        fixes.chain(needed.map(|(rule, cure)| (*rule, cure)))
    }
}

/// Every job that has been checked, with its report.
type CheckCache = RefCell<Vec<Rc<(Job, Report)>>>;

/// The results of one run under all its versions, and the means to try changes to it.
#[derive(Clone)]
pub(super) struct VersionMatrix<'a> {
    pub framework: &'static Framework,
    pub invocation: &'a Invocation,
    others: &'a [Invocation],
    pub options: Options,
    /// For each pair of versions that can run this launch: worst first, then newest.
    pub results: Vec<VersionResult>,
    /// The releases that cannot, and why.
    pub left_out: Vec<(&'static str, String)>,
    candidates: Candidates,
    settings: Settings,
    pub library: &'a Library,
    /// Most changes leave most versions' jobs equal to one that has been checked.
    cache: Rc<CheckCache>,
}

impl<'a> VersionMatrix<'a> {
    pub(super) fn new(
        framework: &'static Framework,
        invocation: &'a Invocation,
        others: &'a [Invocation],
        settings: Settings,
        options: &Options,
        library: &'a Library,
    ) -> Result<Self, Refusal> {
        let empty = Self {
            framework,
            invocation,
            others,
            options: options.clone(),
            results: Vec::new(),
            left_out: Vec::new(),
            candidates: Candidates::find(framework, invocation, options),
            settings,
            library,
            cache: Rc::default(),
        };
        // A requirements file may be stale, and a fork may have the keys of a later release.
        match (empty.clone().filled(), empty.candidates.widened(framework)) {
            (Err(refusal @ Refusal::OtherRelease { .. }), Some(candidates)) => {
                Self { candidates, ..empty }.filled().map_err(|_| refusal)
            }
            (filled, _) => filled,
        }
    }

    fn filled(mut self) -> Result<Self, Refusal> {
        let mut refusals = Vec::new();
        for release in self.candidates.releases.clone() {
            match self.try_release(release) {
                Ok(results) => self.results.extend(results),
                Err(refusal @ Refusal::Model { .. }) => return Err(refusal),
                Err(refusal) => {
                    self.left_out.push((release.name, refusal.to_string()));
                    refusals.push(refusal);
                }
            }
        }
        // A release that has the launch's keys says most about what is wrong with it.
        refusals.sort_by_key(|refusal| matches!(refusal, Refusal::OtherRelease { .. }));
        if self.results.is_empty()
            && let Some(refusal) = refusals.into_iter().next()
        {
            return Err(refusal);
        }
        let is_likely = |result: &VersionResult| !result.translation.is_for_another_release;
        if self.results.iter().any(is_likely) {
            self.results.retain(is_likely);
        }
        self.results.sort_by_key(|result| Reverse(result.verdict));
        Ok(self)
    }

    /// How the versions are known, where no flag gives them.
    pub(super) fn version_notes(&self) -> Vec<String> {
        let mut notes = self.candidates.notes.clone();
        let with_engine = self.results.first().filter(|result| result.has_engine());
        if let Some(engine) = with_engine.map(|result| result.versions.engine)
            && self.given_version(engine).is_none()
        {
            notes.extend(self.candidates.known_of(engine).notes);
        }
        notes
    }

    fn given_version(&self, engine: EngineVersion) -> Option<Version> {
        let mut given = self.options.engine_versions.iter();
        given.rfind(|(name, _)| engine.engine.is_called(name)).map(|(_, version)| *version)
    }

    fn try_release(&self, release: &'static Release) -> Result<Vec<VersionResult>, Refusal> {
        let keys = self.keys(release.since, &self.settings);
        let (judged, passed_over) =
            sift(self.framework, release.since, self.invocation, &self.settings);
        let audit = self.keys(release.since, &judged).audit()?;
        let mut results = Vec::new();
        for engine in self.engines(release, &keys)? {
            let versions = VersionPair { release, engine, audit: audit.clone() };
            let mut result = self.result(versions, &self.settings, &self.options)?;
            let warnings = self.candidates.warning.iter().chain(&passed_over);
            result.translation.warnings.extend(warnings.cloned());
            results.push(result);
        }
        Ok(results)
    }

    /// The versions to try of the engine that the launch chooses, newest first.
    fn engines(&self, release: &Release, keys: &Keys<'_>) -> Result<Vec<EngineVersion>, Refusal> {
        let mut chosen = release.engines.first();
        if let Some(key) = self.framework.engine_key.filter(|key| keys.is_set(key)) {
            let word = keys.word(key)?;
            let named = release.engines.iter().find(|known| known.engine.is_called(&word));
            chosen = if word.is_empty() { chosen } else { named };
        }
        let Some(&chosen @ EngineVersion { engine, .. }) = chosen else {
            let key = self.framework.engine_key.unwrap_or_default();
            return Err(keys.unmodelled(key, "this engine, in this release"));
        };
        if let Some(version) = self.given_version(chosen) {
            return Ok(vec![EngineVersion { engine, version }]);
        }
        let listed = release.engines.iter().rev().copied();
        Ok(self
            .candidates
            .engines(listed.filter(|known| known.engine.name() == engine.name()).collect()))
    }

    fn keys<'k>(&'k self, version: Version, settings: &'k Settings) -> Keys<'k> {
        Keys::new(settings, &self.invocation.environment, &self.framework.table, version)
    }

    fn translate(
        &self,
        versions: &VersionPair,
        settings: &Settings,
        options: &Options,
    ) -> Result<Translation, Refusal> {
        let keys = self.keys(versions.release.since, settings);
        let mut job = JobBuilder::new(RecipeInput {
            keys: &keys,
            options,
            invocation: self.invocation,
            others: self.others,
            library: self.library,
            engine: versions.engine,
            may_save_activations: !versions.audit.savings.is_empty(),
        });
        versions.release.recipe.write(&mut job)?;
        Ok(job.finish())
    }

    fn result(
        &self,
        versions: VersionPair,
        settings: &Settings,
        options: &Options,
    ) -> Result<VersionResult, Refusal> {
        let mut translation = self.translate(&versions, settings, options)?;
        if let Some(measured) = options.floor {
            let job = Job::resolve(translation.file.clone(), self.library)?;
            match trainer_floor(measured, &job) {
                Some(floor) => translation.file.cluster.floor = Some(floor),
                None => translation.warnings.push(
                    "the measured floor is not used: it includes an engine that never sleeps"
                        .into(),
                ),
            }
        }
        let checked = self.check(&translation.file)?;
        let verdict = match translation.unseen_file {
            Some(_) => Verdict::AtRisk,
            None => checked.1.verdict.max(translation.verdict_of_faults()),
        };
        Ok(VersionResult { versions, translation, verdict, checked })
    }

    fn check(&self, file: &JobFile) -> Result<Rc<(Job, Report)>, Refusal> {
        if let Some(known) = self.cache.borrow().iter().find(|known| known.0.file == *file) {
            return Ok(Rc::clone(known));
        }
        let job = Job::resolve(file.clone(), self.library)?;
        let schedule = job.schedule.as_ref().ok_or_else(|| JobError::new("it has no schedule"))?;
        let report = shardlock_check::check(&job, schedule)?;
        let checked = Rc::new((job, report));
        self.cache.borrow_mut().push(Rc::clone(&checked));
        Ok(checked)
    }

    fn settings_with(&self, overrides: &[Override]) -> Settings {
        let mut settings = self.settings.clone();
        for Override { key, value, .. } in overrides {
            let value = if value == "null" { Value::Null } else { Value::Text(value.clone()) };
            settings.set(key, value, &Origin::CommandLine);
        }
        settings
    }

    /// The launch with `overrides`, under each version that has their keys. A refusal is `None`.
    pub(super) fn results_with<'s>(
        &'s self,
        overrides: &'s [Override],
        options: &'s Options,
    ) -> impl Iterator<Item = Option<VersionResult>> + 's {
        let settings = self.settings_with(overrides);
        self.versions_that_take(overrides)
            .map(move |versions| self.result(versions.clone(), &settings, options).ok())
    }

    /// The launch with `overrides` under the versions of `result`. A refusal is `None`.
    pub(super) fn result_with(
        &self,
        result: &VersionResult,
        overrides: &[Override],
    ) -> Option<VersionResult> {
        self.result(result.versions.clone(), &self.settings_with(overrides), &self.options).ok()
    }

    /// The same, without a check.
    pub(super) fn translation_with(
        &self,
        result: &VersionResult,
        overrides: &[Override],
    ) -> Option<Translation> {
        self.translate(&result.versions, &self.settings_with(overrides), &self.options).ok()
    }

    /// Whether the user can be told how to make `change`. Most flags have no way to say `null`.
    pub(super) fn can_write(&self, change: &Override) -> bool {
        let is_removal = self.change(change).argument.starts_with('~');
        change.value != "null" || self.framework.style != Style::Flags || is_removal
    }

    /// The versions that have the keys of `overrides`.
    pub(super) fn versions_that_take<'s>(
        &'s self,
        overrides: &'s [Override],
    ) -> impl Iterator<Item = &'s VersionPair> {
        let versions = self.results.iter().map(|result| &result.versions);
        versions.filter(|versions| overrides.iter().all(|it| self.has_key(versions, &it.key)))
    }

    pub(super) fn has_key(&self, versions: &VersionPair, key: &str) -> bool {
        self.keys(versions.release.since, &self.settings).has(key)
    }

    /// A launch that fails under only some of the versions that it could be for is at risk.
    pub(super) fn verdict(&self) -> Verdict {
        match (self.results.first(), self.results.last()) {
            (Some(worst), Some(best)) if best.verdict == worst.verdict => worst.verdict,
            _ => Verdict::AtRisk,
        }
    }

    pub(super) fn worst(&self) -> Result<&VersionResult, Refusal> {
        let none = || Refusal::NoLaunch("no version can run this launch".into());
        self.results.first().ok_or_else(none)
    }

    /// The result of the latest release, with the engine under which that does worst.
    pub(super) fn newest(&self) -> Option<&VersionResult> {
        self.results.iter().min_by_key(|result| Reverse(result.versions.release.since))
    }

    /// The same matrix, of only the latest release.
    pub(super) fn only_newest(&self) -> Self {
        let newest = self.newest().map(|result| result.versions.release.name);
        self.narrowed(|_, result| Some(result.versions.release.name) == newest)
    }

    /// The time of a step under the latest release. Releases differ by more than many changes do.
    pub(super) fn step_time(&self) -> Result<StepTime, Refusal> {
        Ok(self.newest().map_or_else(|| self.worst(), Ok)?.step_time(&self.options))
    }

    /// The same with `overrides`, unless those leave a fault that no amount of memory would cure.
    pub(super) fn step_time_with(&self, overrides: &[Override]) -> Option<StepTime> {
        let result = self.result_with(self.newest()?, overrides)?;
        let score = result.score(End::Low, Bytes::MAX);
        let runs = score.rule_verdict.max(score.engine_verdict) < Verdict::Fails;
        runs.then(|| result.step_time(&self.options))
    }

    /// The value of `key` under the worst version, without any override.
    pub(super) fn current(&self, key: &str) -> UsedSetting {
        let version = self.worst().map_or(Version([0; 3]), |worst| worst.versions.release.since);
        self.keys(version, &self.settings).setting(key)
    }

    /// An override as the user would write it.
    pub(super) fn change(&self, Override { key, value, added }: &Override) -> Change {
        let is_in_python = matches!(self.invocation.python(), Python::Trainer(_));
        // It is written into the trainer's config, where a flag would be the script's own.
        let is_keyword = is_in_python && !self.invocation.forwards_arguments;
        let written = match value.as_str() {
            "true" if is_keyword => "True",
            "false" if is_keyword => "False",
            other => other,
        };
        let prefix = match self.framework.style {
            Style::Flags if is_keyword => "",
            Style::Flags => "--",
            Style::Hydra if *added => "++",
            Style::Hydra | Style::File => "",
        };
        let own =
            self.results.first().and_then(|it| it.versions.release.recipe.argument(key, value));
        let argument = own.unwrap_or_else(|| format!("{prefix}{key}={written}"));
        Change { from: self.current(key), value: value.clone(), argument }
    }

    pub(super) fn changes(&self, overrides: &[Override]) -> Vec<Change> {
        overrides.iter().map(|change| self.change(change)).collect()
    }

    pub(super) fn arguments(&self, overrides: &[Override]) -> Vec<String> {
        self.changes(overrides).into_iter().map(|change| change.argument).collect()
    }

    /// `verl 0.5 with vLLM 0.8.5`, or `trl 1.14` for a job that has no engine.
    pub(super) fn label(&self, result: &VersionResult) -> String {
        let VersionPair { release, engine, .. } = &result.versions;
        if result.has_engine() {
            format!("{} {} with {engine}", self.framework.name(), release.name)
        } else {
            format!("{} {}", self.framework.name(), release.name)
        }
    }

    /// The same matrix, of only the results that `keep` picks by their position and themselves.
    pub(super) fn narrowed(&self, keep: impl Fn(usize, &VersionResult) -> bool) -> Self {
        let results = self.results.iter().enumerate();
        let kept = results.filter(|(position, result)| keep(*position, result));
        Self { results: kept.map(|(_, result)| result.clone()).collect(), ..self.clone() }
    }
}
