//! Serialised, each of these is what `--json` prints for a launch, without its `format` field.

use serde::Serialize;
use shardlock_check::Verdict;
use shardlock_check::report::{FindingReport, JobReport, LocationReport, ScheduleReport};
use shardlock_core::{Bytes, Op};

use super::CheckedLaunch;
use crate::read::Origin;
use crate::{Change, Fault, LaunchPlan, StepTime, UsedSetting};

/// What `check` finds of a launch.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LaunchReport {
    /// The report on its job under the worst version, with the launch's own faults and warnings.
    #[serde(flatten)]
    pub job: JobReport<LaunchFindingReport>,
    /// The best single estimate of the fullest GPU at its peak, as CUDA reports it, cache included.
    pub gpu_used_bytes: Bytes,
    /// The least that the trainer's process logs as its peak allocated memory.
    pub torch_allocated_bytes: Bytes,
    /// The most.
    pub torch_allocated_high_bytes: Bytes,
    /// Each version that was tried, worst first.
    pub versions: Vec<VersionReport>,
    /// Changes that improve the verdict.
    pub fix: Option<FixReport>,
    /// When at risk, the most tokens in a sequence with which the high end fits.
    pub fits_up_to_tokens: Option<u64>,
    /// Whether changes can be appended to the launch, or must be written into it.
    pub forwards_arguments: bool,
    /// Keys that no release has, which the verdict takes to use no memory.
    pub unknown_keys: Vec<String>,
    /// Every setting that was read, with those left at their defaults.
    pub settings: Vec<SettingReport>,
    /// What was taken for granted.
    pub assumptions: Vec<String>,
}

/// What `plan` finds of a launch.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LaunchPlanReport {
    /// The report on the launch with `overrides` made.
    #[serde(flatten)]
    pub launch: LaunchReport,
    /// The plan's changes, as arguments.
    pub overrides: Vec<String>,
    /// The seconds that each of those adds to a step, where that can be told.
    pub added_seconds: Vec<Option<f64>>,
    /// An estimate of a step with them.
    pub step_seconds: StepTime,
    /// The same, without.
    pub step_seconds_before: StepTime,
    /// The fewest GPUs, if they were asked for.
    pub gpus: Option<u32>,
    /// Where those train from the host's memory, the fewest that need not.
    pub gpus_without_streaming: Option<u32>,
    /// The versions that lack some keys of `overrides`, with their verdicts under the others.
    pub other_versions: Vec<VersionReport>,
    /// The largest micro-batches and engine fractions that are ok. Any one can follow `overrides`.
    pub advice: Vec<String>,
    /// The same, where an item takes several arguments.
    pub joint_advice: Vec<Vec<String>>,
    /// Where the plan is slow, arguments in place of `overrides` that use smaller micro-batches.
    pub quicker_overrides: Option<Vec<String>>,
    /// The framework's order of moves with `overrides` made.
    pub schedule: ScheduleReport,
}

/// A broken rule, or settings that the framework itself would stop at.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LaunchFindingReport {
    /// What a job's finding has too.
    #[serde(flatten)]
    pub finding: FindingReport,
    /// The setting behind it.
    pub setting: Option<SettingReport>,
}

/// The verdict under one version.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct VersionReport {
    /// The framework's release, and its engine's.
    pub version: String,
    /// Whether the launch runs under it.
    pub verdict: Verdict,
}

/// Changes that have been checked.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FixReport {
    /// The changes, as arguments.
    pub overrides: Vec<String>,
    /// No version does worse than this with them.
    pub verdict: Verdict,
    /// The one version that they are for, if they do not serve all that were tried.
    pub only_for: Option<String>,
}

/// A setting that a verdict rests on.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SettingReport {
    /// The launch's own key.
    pub key: String,
    /// Its value, which is empty if it has none.
    pub value: String,
    /// Where it was set. `None` for a default.
    pub origin: Option<String>,
}

impl From<&UsedSetting> for SettingReport {
    fn from(setting: &UsedSetting) -> Self {
        let origin = setting.origin.as_ref().map(Origin::to_string);
        Self { key: setting.key.clone(), value: setting.value.clone(), origin }
    }
}

impl CheckedLaunch {
    /// The report of `check`.
    pub fn to_report(&self) -> LaunchReport {
        let assessment = &self.assessment;
        let mut job = self.job.to_report().map_findings(|findings| self.findings(findings));
        job.warnings.extend(assessment.warnings.iter().cloned());
        job.headline = self.headline();
        if let Some((_, margin)) = &assessment.tightest {
            job.margin_bytes = Some(margin.bytes());
            job.host_margin_bytes = margin.host_bytes();
        }
        LaunchReport {
            job,
            gpu_used_bytes: assessment.gauges.gpu_used,
            torch_allocated_bytes: assessment.gauges.torch_allocated.low,
            torch_allocated_high_bytes: assessment.gauges.torch_allocated.high,
            versions: version_reports(&assessment.versions),
            fix: assessment.fix.as_ref().map(|fix| FixReport {
                overrides: arguments(&fix.changes),
                verdict: fix.verdict,
                only_for: fix.only_for.clone(),
            }),
            fits_up_to_tokens: assessment.break_even.as_ref().map(|length| length.tokens),
            forwards_arguments: assessment.forwards_arguments,
            unknown_keys: assessment.unknown_keys.clone(),
            settings: assessment.settings.iter().map(SettingReport::from).collect(),
            assumptions: [&assessment.assumptions[..], &assessment.left_out].concat(),
        }
    }

    /// The report of `plan`, whose assessment this was made from.
    pub fn to_plan_report(&self, plan: &LaunchPlan) -> LaunchPlanReport {
        let (single, joint): (Vec<_>, _) =
            plan.largest.iter().map(|item| arguments(item)).partition(|item| item.len() == 1);
        let mut overrides = arguments(&plan.changes);
        let mut added_seconds = plan.added_seconds.clone();
        if let Some(cluster) = plan.cluster.filter(|it| !it.is_among_changes) {
            overrides.push(format!("--gpus={}", cluster.gpus));
            added_seconds.push(None);
        }
        LaunchPlanReport {
            launch: self.to_report(),
            overrides,
            added_seconds,
            step_seconds: plan.time,
            step_seconds_before: plan.time_before,
            gpus: plan.cluster.map(|cluster| cluster.gpus),
            gpus_without_streaming: plan.cluster.and_then(|cluster| cluster.without_streaming),
            other_versions: version_reports(&plan.other_versions),
            advice: single.concat(),
            joint_advice: joint,
            quicker_overrides: plan.quicker.as_ref().map(|(changes, _)| arguments(changes)),
            schedule: self.job.schedule_report(),
        }
    }

    /// The certain faults, the job's own findings, and then the other faults.
    fn findings(&self, of_job: Vec<FindingReport>) -> Vec<LaunchFindingReport> {
        let [ahead, after] = self.faults_around_findings();
        let of_fault = |&(fault, help): &(&Fault, &[String])| self.fault_finding(fault, help);
        let of_job = of_job.into_iter().zip(&self.causes).map(|(finding, cause)| {
            LaunchFindingReport { finding, setting: cause.as_ref().map(SettingReport::from) }
        });
        ahead.iter().map(of_fault).chain(of_job).chain(after.iter().map(of_fault)).collect()
    }

    /// A fault stops the launch before its first transition.
    fn fault_finding(&self, fault: &Fault, help: &[String]) -> LaunchFindingReport {
        let transition = match self.job.schedule.init.first() {
            Some(Op::Do(first)) => self.job.job.names.show(first).to_string(),
            _ => String::new(),
        };
        let mut finding =
            FindingReport::new(fault.rule, fault.certain, fault.message.clone(), transition);
        finding.location = fault.setting.location().as_ref().map(LocationReport::from);
        finding.help = help.to_vec();
        LaunchFindingReport { finding, setting: Some(SettingReport::from(&fault.setting)) }
    }
}

fn version_reports(versions: &[(String, Verdict)]) -> Vec<VersionReport> {
    versions.iter().cloned().map(|(version, verdict)| VersionReport { version, verdict }).collect()
}

fn arguments(changes: &[Change]) -> Vec<String> {
    changes.iter().map(|change| change.argument.clone()).collect()
}
