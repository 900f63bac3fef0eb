//! One run of a framework's program, checked under each version that it could be meant for.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use crate::read::{Invocation, Origin, Settings, Value};
use shardlock_job::{Job, JobError, Library};

use crate::frameworks::Framework;
use crate::recipe::builder::{JobBuilder, Translation};
use crate::recipe::keys::{Keys, UsedSetting};
use crate::recipe::tunables::Override;
use crate::{Options, Refusal, Version};
use shardlock_check::{Report, Verdict};

/// A release of the framework with a version of vLLM.
#[derive(Clone)]
pub(crate) struct VersionPair {
    release: usize,
    pub vllm: Version,
    /// Settings that may shrink activations, and what they are.
    pub unmodelled_savings: Vec<(UsedSetting, &'static str)>,
}

/// A job and what its check found.
type SharedCheck = Rc<(Job, Report)>;

/// What a launch comes to under one target.
#[derive(Clone)]
pub(crate) struct VersionResult {
    pub translation: Translation,
    pub checked: SharedCheck,
    pub verdict: Verdict,
}

#[derive(Clone)]
pub(crate) struct VersionMatrix<'a> {
    pub framework: &'static Framework,
    pub invocation: &'a Invocation,
    pub settings: Settings,
    pub options: Options,
    library: &'a Library,
    /// The targets that can run this launch, with what it comes to: worst first, then newest.
    pub results: Vec<(VersionPair, VersionResult)>,
    /// Releases that cannot, and why.
    pub left_out: Vec<(&'static str, String)>,
    /// Most changes leave most versions' jobs equal to one that has been checked.
    checked: Rc<RefCell<Vec<SharedCheck>>>,
}

impl<'a> VersionMatrix<'a> {
    pub(crate) fn new(
        framework: &'static Framework,
        invocation: &'a Invocation,
        settings: Settings,
        options: &Options,
        library: &'a Library,
    ) -> Result<Self, Refusal> {
        let (results, left_out, checked) = Default::default();
        let mut matrix = Self {
            framework,
            invocation,
            settings,
            options: options.clone(),
            library,
            results,
            left_out,
            checked,
        };
        let named = options.from.as_ref().and_then(|from| from.release);
        let releases = framework.releases.iter().enumerate().rev();
        let mut refusals = Vec::new();
        for (index, release) in releases
            .filter(|(index, release)| named.map_or(release.tried_unasked, |named| named == *index))
        {
            let engines = options.vllm.map_or_else(
                || release.vllm.iter().rev().copied().map(Version).collect(),
                |given| vec![given],
            );
            match matrix.try_release(index, engines) {
                Ok(results) => matrix.results.extend(results),
                Err(refusal @ Refusal::Model { .. }) => return Err(refusal),
                Err(refusal) => {
                    matrix.left_out.push((release.name, refusal.to_string()));
                    refusals.push(refusal);
                }
            }
        }
        refusals.sort_by_key(|refusal| matches!(refusal, Refusal::OtherRelease { .. }));
        if let Some(refusal) = refusals.into_iter().next().filter(|_| matrix.results.is_empty()) {
            return Err(refusal);
        }
        if matrix.results.iter().any(|(_, result)| !result.translation.foreign) {
            matrix.results.retain(|(_, result)| !result.translation.foreign);
        }
        matrix.results.sort_by_key(|(_, result)| std::cmp::Reverse(result.verdict));
        Ok(matrix)
    }

    fn try_release(
        &self,
        release: usize,
        engines: Vec<Version>,
    ) -> Result<Vec<(VersionPair, VersionResult)>, Refusal> {
        let unmodelled_savings = self.keys(release, &self.settings).audit()?;
        let targets = engines.into_iter().map(|vllm| VersionPair {
            release,
            vllm,
            unmodelled_savings: unmodelled_savings.clone(),
        });
        targets
            .map(|target| {
                self.result(&target, &self.settings, &self.options).map(|result| (target, result))
            })
            .collect()
    }

    fn keys<'k>(&'k self, release: usize, settings: &'k Settings) -> Keys<'k> {
        let (environment, table) = (&self.invocation.environment, &*self.framework.table);
        Keys { settings, environment, table, release, used: RefCell::default() }
    }

    fn result(
        &self,
        target: &VersionPair,
        settings: &Settings,
        options: &Options,
    ) -> Result<VersionResult, Refusal> {
        let keys = self.keys(target.release, settings);
        let mut job = JobBuilder {
            keys: &keys,
            options,
            invocation: self.invocation,
            library: self.library,
            vllm: target.vllm,
            saves_activations: !target.unmodelled_savings.is_empty(),
            found: HashMap::new(),
            out: Translation::default(),
        };
        (self.framework.recipe)(&mut job)?;
        let translation = Translation { used: keys.used.take().into_values().collect(), ..job.out };
        let known = self
            .checked
            .borrow()
            .iter()
            .find(|checked| checked.0.file == translation.file)
            .cloned();
        let checked = known.map_or_else(|| self.check(&translation), Ok)?;
        let faults = translation
            .faults
            .iter()
            .map(|fault| if fault.certain { Verdict::Fails } else { Verdict::AtRisk });
        Ok(VersionResult {
            verdict: faults.fold(checked.1.verdict, Verdict::max),
            translation,
            checked,
        })
    }

    fn check(&self, translation: &Translation) -> Result<SharedCheck, Refusal> {
        let job = Job::resolve(translation.file.clone(), self.library)?;
        let schedule = job.schedule.as_ref().ok_or_else(|| JobError::new("it has no schedule"))?;
        let report = shardlock_check::check(&job, schedule)?;
        let checked = Rc::new((job, report));
        self.checked.borrow_mut().push(Rc::clone(&checked));
        Ok(checked)
    }

    /// The launch's settings with `edits` made.
    pub(crate) fn edited(&self, edits: &[Override]) -> Settings {
        let mut settings = self.settings.clone();
        for Override { key, value, .. } in edits {
            let value = if value == "null" { Value::Null } else { Value::Text(value.clone()) };
            settings.set(key, value, &Origin::CommandLine);
        }
        settings
    }

    /// The launch with `edits`, under each target that has their keys. A refusal is `None`.
    pub(crate) fn variants<'s>(
        &'s self,
        edits: &'s [Override],
        options: &'s Options,
    ) -> impl Iterator<Item = Option<VersionResult>> + 's {
        let settings = self.edited(edits);
        self.taking(edits).map(move |target| self.result(target, &settings, options).ok())
    }

    /// The targets that have the keys of `edits`.
    pub(crate) fn taking<'s>(
        &'s self,
        edits: &'s [Override],
    ) -> impl Iterator<Item = &'s VersionPair> {
        self.results.iter().map(|(target, _)| target).filter(|target| {
            edits.iter().all(|edit| self.keys(target.release, &self.settings).has(&edit.key))
        })
    }

    /// Whether no target does worse than `goal` with `edits`.
    pub(crate) fn reaches(&self, goal: Verdict, edits: &[Override]) -> bool {
        self.variants(edits, &self.options)
            .all(|result| result.is_some_and(|result| result.verdict <= goal))
    }

    /// A launch that fails under only some of the versions that it could be for is at risk.
    pub(crate) fn verdict(&self) -> Verdict {
        let verdicts = || self.results.iter().map(|(_, result)| result.verdict);
        match (verdicts().min(), verdicts().max()) {
            (Some(best), Some(worst)) if best == worst => worst,
            _ => Verdict::AtRisk,
        }
    }

    /// The value of `key` under the worst target, without any edit.
    pub(crate) fn current(&self, key: &str) -> UsedSetting {
        let release = self.results.first().map_or(0, |(target, _)| target.release);
        self.keys(release, &self.settings).cite(key)
    }

    /// `verl 0.5`
    pub(crate) fn release_name(&self, target: &VersionPair) -> String {
        let release =
            self.framework.releases.get(target.release).map_or("", |release| release.name);
        format!("{} {release}", self.framework.name())
    }

    /// The same study, of only the targets that `keep` picks by their rank and trial.
    pub(crate) fn narrowed(&self, keep: impl Fn(usize, &VersionResult) -> bool) -> Self {
        let kept =
            self.results.iter().enumerate().filter(|(rank, (_, result))| keep(*rank, result));
        Self { results: kept.map(|(_, pair)| pair.clone()).collect(), ..self.clone() }
    }
}
