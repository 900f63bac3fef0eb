//! One run of a framework's program, checked under each version that it could be meant for.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use crate::read::{Invocation, Origin, Settings, Value};
use shardlock_job::{Job, JobError, Library};

use crate::frameworks::Framework;
use crate::recipe::draft::{Draft, Translation};
use crate::recipe::keys::{Keys, Used};
use crate::recipe::levers::Edit;
use crate::{Options, Refusal, Version};
use shardlock_check::{Report, Verdict};

/// A release of the framework with a version of vLLM.
#[derive(Clone)]
pub(crate) struct Target {
    release: usize,
    pub vllm: Version,
    /// Settings that may shrink activations, and what they are.
    pub savers: Vec<(Used, &'static str)>,
}

/// A job and what its check found.
type Checked = Rc<(Job, Report)>;

/// What a launch comes to under one target.
#[derive(Clone)]
pub(crate) struct Trial {
    pub translation: Translation,
    pub checked: Checked,
    pub verdict: Verdict,
}

#[derive(Clone)]
pub(crate) struct Study<'a> {
    pub framework: &'static Framework,
    pub invocation: &'a Invocation,
    pub settings: Settings,
    pub options: Options,
    library: &'a Library,
    /// The targets that can run this launch, with what it comes to: worst first, then newest.
    pub trials: Vec<(Target, Trial)>,
    /// Releases that cannot, and why.
    pub left_out: Vec<(&'static str, String)>,
    /// Most changes leave most versions' jobs equal to one that has been checked.
    checked: Rc<RefCell<Vec<Checked>>>,
}

impl<'a> Study<'a> {
    pub(crate) fn new(
        framework: &'static Framework,
        invocation: &'a Invocation,
        settings: Settings,
        options: &Options,
        library: &'a Library,
    ) -> Result<Self, Refusal> {
        let (trials, left_out, checked) = Default::default();
        let mut study = Self {
            framework,
            invocation,
            settings,
            options: options.clone(),
            library,
            trials,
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
            match study.try_release(index, engines) {
                Ok(trials) => study.trials.extend(trials),
                Err(refusal @ Refusal::Model { .. }) => return Err(refusal),
                Err(refusal) => {
                    study.left_out.push((release.name, refusal.to_string()));
                    refusals.push(refusal);
                }
            }
        }
        refusals.sort_by_key(|refusal| matches!(refusal, Refusal::OtherRelease { .. }));
        if let Some(refusal) = refusals.into_iter().next().filter(|_| study.trials.is_empty()) {
            return Err(refusal);
        }
        if study.trials.iter().any(|(_, trial)| !trial.translation.foreign) {
            study.trials.retain(|(_, trial)| !trial.translation.foreign);
        }
        study.trials.sort_by_key(|(_, trial)| std::cmp::Reverse(trial.verdict));
        Ok(study)
    }

    fn try_release(
        &self,
        release: usize,
        engines: Vec<Version>,
    ) -> Result<Vec<(Target, Trial)>, Refusal> {
        let savers = self.keys(release, &self.settings).audit()?;
        let targets =
            engines.into_iter().map(|vllm| Target { release, vllm, savers: savers.clone() });
        targets
            .map(|target| {
                self.trial(&target, &self.settings, &self.options).map(|trial| (target, trial))
            })
            .collect()
    }

    fn keys<'k>(&'k self, release: usize, settings: &'k Settings) -> Keys<'k> {
        let (environment, table) = (&self.invocation.environment, &*self.framework.table);
        Keys { settings, environment, table, release, used: RefCell::default() }
    }

    fn trial(
        &self,
        target: &Target,
        settings: &Settings,
        options: &Options,
    ) -> Result<Trial, Refusal> {
        let keys = self.keys(target.release, settings);
        let mut draft = Draft {
            keys: &keys,
            options,
            invocation: self.invocation,
            library: self.library,
            vllm: target.vllm,
            saves_activations: !target.savers.is_empty(),
            found: HashMap::new(),
            out: Translation::default(),
        };
        (self.framework.recipe)(&mut draft)?;
        let translation =
            Translation { used: keys.used.take().into_values().collect(), ..draft.out };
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
        Ok(Trial { verdict: faults.fold(checked.1.verdict, Verdict::max), translation, checked })
    }

    fn check(&self, translation: &Translation) -> Result<Checked, Refusal> {
        let job = Job::resolve(translation.file.clone(), self.library)?;
        let schedule = job.schedule.as_ref().ok_or_else(|| JobError::new("it has no schedule"))?;
        let report = shardlock_check::check(&job, schedule)?;
        let checked = Rc::new((job, report));
        self.checked.borrow_mut().push(Rc::clone(&checked));
        Ok(checked)
    }

    /// The launch's settings with `edits` made.
    pub(crate) fn edited(&self, edits: &[Edit]) -> Settings {
        let mut settings = self.settings.clone();
        for Edit { key, value, .. } in edits {
            let value = if value == "null" { Value::Null } else { Value::Text(value.clone()) };
            settings.set(key, value, &Origin::CommandLine);
        }
        settings
    }

    /// The launch with `edits`, under each target that has their keys. A refusal is `None`.
    pub(crate) fn variants<'s>(
        &'s self,
        edits: &'s [Edit],
        options: &'s Options,
    ) -> impl Iterator<Item = Option<Trial>> + 's {
        let settings = self.edited(edits);
        self.taking(edits).map(move |target| self.trial(target, &settings, options).ok())
    }

    /// The targets that have the keys of `edits`.
    pub(crate) fn taking<'s>(&'s self, edits: &'s [Edit]) -> impl Iterator<Item = &'s Target> {
        self.trials.iter().map(|(target, _)| target).filter(|target| {
            edits.iter().all(|edit| self.keys(target.release, &self.settings).has(&edit.key))
        })
    }

    /// Whether no target does worse than `goal` with `edits`.
    pub(crate) fn reaches(&self, goal: Verdict, edits: &[Edit]) -> bool {
        self.variants(edits, &self.options)
            .all(|trial| trial.is_some_and(|trial| trial.verdict <= goal))
    }

    /// A launch that fails under only some of the versions that it could be for is at risk.
    pub(crate) fn verdict(&self) -> Verdict {
        let verdicts = || self.trials.iter().map(|(_, trial)| trial.verdict);
        match (verdicts().min(), verdicts().max()) {
            (Some(best), Some(worst)) if best == worst => worst,
            _ => Verdict::AtRisk,
        }
    }

    /// The value of `key` under the worst target, without any edit.
    pub(crate) fn current(&self, key: &str) -> Used {
        let release = self.trials.first().map_or(0, |(target, _)| target.release);
        self.keys(release, &self.settings).cite(key)
    }

    /// `verl 0.5`
    pub(crate) fn release_name(&self, target: &Target) -> String {
        let release =
            self.framework.releases.get(target.release).map_or("", |release| release.name);
        format!("{} {release}", self.framework.name())
    }

    /// The same study, of only the targets that `keep` picks by their rank and trial.
    pub(crate) fn narrowed(&self, keep: impl Fn(usize, &Trial) -> bool) -> Self {
        let kept = self.trials.iter().enumerate().filter(|(rank, (_, trial))| keep(*rank, trial));
        Self { trials: kept.map(|(_, pair)| pair.clone()).collect(), ..self.clone() }
    }
}
