//! A launch's verdict in words and as typed data, which the command and Python share.

mod data;
mod help;

use shardlock_check::report::{CheckedJob, View};
use shardlock_check::{Finding, PeakHolder, Warning};
use shardlock_core::Holder;
use shardlock_job::Term;

pub use self::data::{
    FixReport, LaunchFindingReport, LaunchPlanReport, LaunchReport, SettingReport, VersionReport,
};
pub use self::help::instructions;
use crate::recipe::translation::Translation;
use crate::{Assessment, BreakEven, Fault, Refusal, UsedSetting};

/// An [`Assessment`] whose findings point at the launch's own keys and lines.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CheckedLaunch {
    /// The verdict, and all that was found.
    pub assessment: Assessment,
    /// The launch as a job, without the findings that a fault states better.
    pub job: CheckedJob,
    /// The reason for the verdict, where a log or a missing file overrules the prediction's own.
    pub(crate) reason: Option<String>,
    /// The setting behind each of the job's diagnoses.
    causes: Vec<Option<UsedSetting>>,
    /// The fix and the break-even length, which go with the first finding.
    pub(crate) help: Vec<String>,
}

impl CheckedLaunch {
    /// Puts the findings of `assessment` into words.
    pub fn new(assessment: Assessment) -> Result<Self, Refusal> {
        let mut job = CheckedJob::new(assessment.job.clone(), None)?;
        job.report.verdict = assessment.verdict;
        job.open_fact.clone_from(&assessment.open_fact);
        // The others advise on how to write a schedule, which a launch's user does not do.
        job.report.warnings.retain(|warning| matches!(warning, Warning::TrafficOverflows));
        let certain_faults = || assessment.faults.iter().filter(|fault| fault.certain);

        let help = help::for_assessment(&assessment);
        for diagnoses in [&mut job.diagnoses, &mut job.worst_first] {
            diagnoses
                .retain(|it| certain_faults().all(|fault| fault.rule != it.finding.violation.rule));
            for diagnosis in diagnoses.iter_mut() {
                let cause = cause(&diagnosis.finding, &assessment.translation);
                diagnosis.help.clear();
                diagnosis.location = cause.as_ref().and_then(UsedSetting::location);
                diagnosis.notes.extend(unreduced_gradients(&diagnosis.finding));
                diagnosis.notes.extend(cause.iter().map(UsedSetting::as_cause));
            }
            if certain_faults().next().is_none()
                && let Some(first) = diagnoses.first_mut()
            {
                first.help.clone_from(&help);
            }
        }
        let findings = job.diagnoses.iter().map(|diagnosis| &diagnosis.finding);
        let causes = findings.map(|finding| cause(finding, &assessment.translation)).collect();
        let reason = assessment.translation.unseen_file.as_ref().map(|file| {
            format!("`{file}` is not here, so the figures are of the defaults; copy it beside the launch")
        });
        Ok(Self { assessment, job, reason, causes, help })
    }

    /// The faults that go ahead of the job's own findings, which are the certain ones, and those that
    /// go after. Each has its help, of which only the first of all findings has any.
    pub fn faults_around_findings(&self) -> [Vec<(&Fault, &[String])>; 2] {
        let all = self.assessment.faults.iter().map(|fault| (fault, &[][..]));
        let (mut ahead, mut after): (Vec<_>, Vec<_>) = all.partition(|(fault, _)| fault.certain);
        if ahead.is_empty() && self.job.diagnoses.is_empty() {
            ahead = std::mem::take(&mut after);
        }
        if let Some((_, help)) = ahead.first_mut() {
            *help = &self.help;
        }
        [ahead, after]
    }

    /// Whether the versions that were tried give different verdicts.
    pub fn versions_disagree(&self) -> bool {
        let versions = &self.assessment.versions;
        versions.iter().zip(versions.iter().skip(1)).any(|(one, next)| one.1 != next.1)
    }

    /// The first finding with its cause, or else the margin, in a line.
    pub fn headline(&self) -> String {
        let answer = self.answer();
        match self.assessment.unknown_keys.len() {
            0 => answer,
            1 => format!("{answer}; one unknown key is taken to use no memory"),
            count => format!("{answer}; {count} unknown keys are taken to use no memory"),
        }
    }

    fn answer(&self) -> String {
        let Assessment { versions, tightest, .. } = &self.assessment;
        if let Some(reason) = self.reason.as_ref().filter(|_| tightest.is_none()) {
            return reason.clone();
        }
        let reported = versions.first().map_or("", |(version, _)| version);
        if let Some((version, margin)) = tightest {
            let margin = margin.describe(&self.job.job.names);
            return if version == reported { margin } else { format!("{margin}, under {version}") };
        }
        let [ahead, _] = self.faults_around_findings();
        let first = match ahead.first() {
            Some((fault, _)) => fault.message.clone(),
            None => self.job.headline(),
        };
        if self.versions_disagree() { format!("under {reported}, {first}") } else { first }
    }

    /// What the command's text and page are drawn from.
    pub fn view(&self) -> View<'_> {
        let mut view = self.job.view();
        view.headline = self.headline();
        view
    }

    /// The verdict's reason, in a line.
    pub fn summary(&self) -> String {
        if let Some(reason) = &self.reason {
            return reason.clone();
        }
        let Assessment { versions, break_even, faults, .. } = &self.assessment;
        if let Some((worst, verdict)) = versions.first().filter(|_| self.versions_disagree()) {
            let count = versions.iter().filter(|(_, other)| other == verdict).count();
            return format!(
                "versions disagree ({verdict}: {count} of {}); this report is of {worst}",
                versions.len()
            );
        }
        if let Some(fault) = faults.iter().find(|fault| fault.certain) {
            return format!("{} in init", fault.rule);
        }
        if let Some(BreakEven { tokens, suffices: true, .. }) = break_even {
            return format!("it fits with sequences of up to {tokens} tokens");
        }
        self.job.summary()
    }
}

/// The setting behind the refused transition. Where it has none, as when an engine generates, it is
/// the setting behind the move that brought the largest holder.
fn cause(finding: &Finding, translation: &Translation) -> Option<UsedSetting> {
    let of_holder = || {
        let mut brought = finding.clone();
        brought.mark = finding.shares.first()?.since?;
        translation.cause(&brought)
    };
    translation.cause(finding).or_else(of_holder).cloned()
}

/// The transition's own setting is no lever on gradients that wait whole for their reduction.
fn unreduced_gradients(finding: &Finding) -> Option<String> {
    let is_largest = matches!(
        finding.shares.first()?.holder,
        PeakHolder::Buffers(Term::UnitGradients) | PeakHolder::Lasting(Holder::UnreducedGrads(_))
    );
    is_largest.then(|| {
        "each GPU holds gradients whole until they are reduced, so more GPUs do not shrink them"
            .to_owned()
    })
}
