//! A launch's verdict in words and as typed data, which the command and Python share.

mod data;
mod help;

use shardlock_check::report::CheckedJob;
use shardlock_check::{Finding, Report, Severity};
use shardlock_core::{Facts, Rule};
use shardlock_job::End;

pub use self::data::{
    FixReport, LaunchFindingReport, LaunchPlanReport, LaunchReport, SettingReport, VersionReport,
};
pub use self::help::instructions;
use crate::{Assessment, BreakEven, Fault, Refusal, UsedSetting};

/// An [`Assessment`] whose findings point at the launch's own keys and lines.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CheckedLaunch {
    /// The verdict, and all that was found.
    pub assessment: Assessment,
    /// The launch as a job, without the findings that a fault states better.
    pub job: CheckedJob,
    /// The setting behind each of the job's diagnoses.
    causes: Vec<Option<UsedSetting>>,
    /// The fix and the break-even length, which go with the first finding.
    help: Vec<String>,
}

impl CheckedLaunch {
    /// Puts the findings of `assessment` into words.
    pub fn new(assessment: Assessment) -> Result<Self, Refusal> {
        let mut job = CheckedJob::new(assessment.job.clone(), None)?;
        job.report.verdict = assessment.verdict;
        // These advise on how to write a schedule, which a launch's user does not do.
        job.report.warnings.clear();
        let certain_faults = || assessment.faults.iter().filter(|fault| fault.certain);

        let mut causes = Vec::new();
        for (mut diagnosis, cause) in
            std::mem::take(&mut job.diagnoses).into_iter().zip(&assessment.causes)
        {
            if certain_faults().any(|fault| fault.rule == diagnosis.finding.violation.rule) {
                continue;
            }
            diagnosis.help.clear();
            diagnosis.location = cause.as_ref().and_then(UsedSetting::location);
            diagnosis.notes.extend(higher_peak(&diagnosis.finding, &assessment.report));
            diagnosis.notes.extend(cause.iter().map(UsedSetting::as_cause));
            job.diagnoses.push(diagnosis);
            causes.push(cause.clone());
        }
        let help = help::for_assessment(&assessment);
        if certain_faults().next().is_none()
            && let Some(first) = job.diagnoses.first_mut()
        {
            first.help.clone_from(&help);
        }
        Ok(Self { assessment, job, causes, help })
    }

    /// Each fault with its help, certain ones first. Only the first of all findings has any help,
    /// and the job's own findings come between the certain faults and the others.
    pub fn faults(&self) -> Vec<(&Fault, &[String])> {
        let mut faults: Vec<(&Fault, &[String])> =
            self.assessment.faults.iter().map(|fault| (fault, &[][..])).collect();
        faults.sort_by_key(|(fault, _)| !fault.certain);
        if let Some((first, help)) = faults.first_mut()
            && (first.certain || self.job.diagnoses.is_empty())
        {
            *help = &self.help;
        }
        faults
    }

    /// Whether the versions that were tried give different verdicts.
    pub fn versions_disagree(&self) -> bool {
        let versions = &self.assessment.versions;
        versions.iter().zip(versions.iter().skip(1)).any(|(one, next)| one.1 != next.1)
    }

    /// The verdict's reason, in a line.
    pub fn summary(&self) -> String {
        let Assessment { versions, break_even, faults, .. } = &self.assessment;
        if let Some((worst, verdict)) = versions.first().filter(|_| self.versions_disagree()) {
            let count = versions.iter().filter(|(_, other)| other == verdict).count();
            return format!(
                "versions disagree ({verdict}: {count} of {}); this report is of {worst}, so name \
                 yours with --from and --vllm",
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

/// A finding is about the first transition that does not fit, and a later one may need far more.
fn higher_peak(finding: &Finding, report: &Report) -> Option<String> {
    let violation = finding.violation;
    let Facts::Budget { needed, .. } = violation.facts else { return None };
    if violation.rule != Rule::GpuOverBudget || violation.exceeds_engine_share() {
        return None;
    }
    let end = if finding.severity == Severity::Risk { End::High } else { End::Low };
    let peak = report.gpu_peak(end);
    (needed < peak).then(|| format!("the most that a GPU needs at any time is {peak}"))
}
