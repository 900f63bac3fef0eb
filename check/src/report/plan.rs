//! The report of `plan` on a job file.

use serde::{Serialize, Serializer};
use shardlock_core::Traffic;

use super::{CheckedJob, JobReport, ScheduleReport};
use crate::{CheckError, Verdict, check, eager, waited_seconds};

/// A plan, beside two other schedules for the same work.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlanReport {
    /// The check of the plan.
    #[serde(flatten)]
    pub job: JobReport,
    /// The plan.
    pub schedule: ScheduleReport,
    /// Whether the search was complete.
    pub exact: bool,
    /// A step's traffic under the job's own schedule, if it has one that passes.
    #[serde(rename = "written_moved_bytes_per_step", serialize_with = "total")]
    pub written_traffic: Option<Traffic>,
    /// A step's traffic with everything offloaded after every use.
    #[serde(rename = "eager_moved_bytes_per_step", serialize_with = "total")]
    pub eager_traffic: Option<Traffic>,
    /// The seconds of a step that compute waits for the host link.
    #[serde(rename = "waited_seconds_per_step")]
    pub waited: f64,
    /// The same under the job's own schedule, if it has one that passes.
    #[serde(rename = "written_waited_seconds_per_step")]
    pub written_waited: Option<f64>,
    /// The changes to the job's Megatron layout that the plan is for, if it has any.
    pub layout: Option<LayoutReport>,
}

/// Another layout for a job, or another number of GPUs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayoutReport {
    /// The changes, as `KEY=VALUE` arguments.
    pub overrides: Vec<String>,
    /// The job's GPUs with them made.
    pub gpus: u32,
    /// An estimate of the time of its passes and its update, over that without the changes.
    pub relative_time: f64,
}

impl PlanReport {
    /// The report on a job from [`CheckedJob::planned`].
    pub fn new(planned: &CheckedJob) -> Result<Self, CheckError> {
        let job = &planned.job;
        let written = job.schedule.as_ref().map(|schedule| check(job, schedule)).transpose()?;
        let written = written.filter(|report| report.verdict != Verdict::Fails);
        let own = job.schedule.as_ref().filter(|_| written.is_some());
        Ok(Self {
            waited: waited_seconds(job, &planned.schedule)?,
            written_waited: own.map(|schedule| waited_seconds(job, schedule)).transpose()?,
            job: planned.to_report(),
            schedule: planned.schedule_report(),
            layout: planned.layout.clone(),
            exact: planned.is_exact == Some(true),
            written_traffic: written.map(|report| report.traffic_per_step()),
            eager_traffic: eager(job).ok().map(|plan| plan.report.traffic_per_step()),
        })
    }
}

fn total<S: Serializer>(traffic: &Option<Traffic>, serializer: S) -> Result<S::Ok, S::Error> {
    traffic.map(Traffic::total).serialize(serializer)
}
