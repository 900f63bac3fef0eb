//! A checked job as one JSON object. `docs/commands.md` lists the fields.

use serde_json::{Value, json};
use shardlock_check::{Severity, Share};
use shardlock_core::Bytes;
use shardlock_job::Schedule;

use super::{Checked, Diagnosis, View, holder_name};
use crate::output::location_json;

impl Checked {
    pub(crate) fn json(&self) -> Value {
        let (job, mut object) = (&self.job, self.view().json());
        let adjustments = self.advice.adjustments.iter().map(|change| {
            json!({ "summary": change.summary, "overrides": change.overrides, "verdict": change.verdict.to_string() })
        });
        let adjustments: Vec<Value> = adjustments.collect();
        let shortfall = self.shortfall.map(|short| {
            json!({
                "transition": job.names.show(&short.work).to_string(),
                "phase": job.names.show(&short.phase).to_string(),
                "bytes": (short.needed - short.capacity).0,
            })
        });
        object["adjustments"] = adjustments.into();
        object["shortfall"] = shortfall.into();
        object
    }

    pub(crate) fn schedule_json(&self, schedule: &Schedule) -> Value {
        self.view().schedule_json(schedule)
    }
}

impl View<'_> {
    pub(crate) fn json(&self) -> Value {
        let report = self.report;
        let findings: Vec<Value> = self.diagnoses.iter().map(|d| self.finding_json(d)).collect();
        json!({
            "verdict": report.verdict.to_string(),
            "findings": findings,
            "gpu_peak_bytes": report.low.gpu_peak().0,
            "gpu_peak_high_bytes": report.high.gpu_peak().0,
            "host_peak_bytes": report.low.host.bytes.0,
            "moved_bytes_per_step": report.traffic_per_step().total().0,
            "moved_seconds_per_step": self.link_seconds,
            "phases": self.phases_json(),
            "notes": self.notes,
            "warnings": self.warnings(),
        })
    }

    /// `init` and `step`, as in a job file.
    fn schedule_json(&self, schedule: &Schedule) -> Value {
        let table = schedule.table(self.spec, self.names);
        json!({ "init": table.init, "step": table.step })
    }

    fn finding_json(&self, diagnosis: &Diagnosis) -> Value {
        let (finding, names) = (&diagnosis.finding, self.names);
        let rule = finding.violation.rule;
        json!({
            "rule": rule.name(),
            "severity": if finding.severity == Severity::Error { "error" } else { "warning" },
            "consequence": rule.consequence().to_string(),
            "message": diagnosis.message,
            "transition": names.show(&finding.mark.transition).to_string(),
            "step": finding.mark.step,
            "phase": names.show(&finding.phase).to_string(),
            "location": diagnosis.location.as_ref().map(location_json),
            "holders": self.shares_json(&finding.shares),
            "help": diagnosis.help,
            "fixed_schedule": diagnosis.fixed.as_ref().map(|fixed| self.schedule_json(fixed)),
        })
    }

    fn phases_json(&self) -> Vec<Value> {
        let phases = self.report.low.phases.iter().map(|low| {
            json!({
                "phase": self.names.show(&low.phase).to_string(),
                "pool": self.pools.get(low.pool.index()),
                "gpu_peak_bytes": low.peak.bytes.0,
                "gpu_peak_high_bytes": self.high_peak(low).0,
                "moved_bytes": self.moved(low).unwrap_or(Bytes::ZERO).0,
                "holders": self.shares_json(&low.peak.shares),
            })
        });
        phases.collect()
    }

    fn shares_json(&self, shares: &[Share]) -> Vec<Value> {
        let share = |share: &Share| {
            let since = share.since.map(|mark| {
                json!({ "transition": self.names.show(&mark.transition).to_string(), "step": mark.step })
            });
            json!({ "holder": holder_name(self.names, share.holder), "bytes": share.bytes.0, "since": since })
        };
        shares.iter().map(share).collect()
    }
}
