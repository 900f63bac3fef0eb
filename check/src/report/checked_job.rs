//! A job with its schedule, what its check found, and what would fix it.

use shardlock_core::Op;
use shardlock_job::file::Document;
use shardlock_job::{End, Job, RankGroup, Schedule};

use super::advice::Advice;
use super::overflow::{self, Ranked};
use super::{AdjustmentReport, Diagnosis, JobReport, ScheduleReport, ShortfallReport};
use super::{LayoutReport, Margin, OpenFact, View, diagnosis, doubts, step_name, widest};
use crate::check::groups;
use crate::tune::layout::{self, LaidOut};
use crate::{Plan, PlanError, Report, Shortfall, Verdict, check, plan, seconds};

/// A job that has been checked, with its findings in words.
#[derive(Clone, Debug)]
pub struct CheckedJob {
    /// The job.
    pub job: Job,
    /// Its own schedule, or the one that the scheduler wrote.
    pub schedule: Schedule,
    /// What the check found.
    pub report: Report,
    /// One for each finding.
    pub diagnoses: Vec<Diagnosis>,
    /// The same for people to read: the worst overflow stands in the place of the first.
    pub worst_first: Vec<Diagnosis>,
    /// When at risk, the one fact that would do most to settle the verdict.
    pub open_fact: Option<OpenFact>,
    /// The file that the job was read from.
    pub file_name: Option<String>,
    /// If the scheduler wrote the schedule, whether its search was complete.
    pub is_exact: Option<bool>,
    shortfall: Option<Shortfall>,
    /// The changes that a plan has made to the job.
    pub(super) layout: Option<LayoutReport>,
    pub(super) advice: Advice,
}

impl CheckedJob {
    /// Checks the job's schedule, or plans one if it has none. With the `document` that the job was
    /// read from, findings point into it and come with a fix, which takes a search of its own.
    pub fn new(job: Job, document: Option<&Document>) -> Result<Self, PlanError> {
        let Some(schedule) = job.schedule.clone() else { return Self::planned(job, document) };
        let report = check(&job, &schedule)?;
        Ok(Self::undiagnosed(job, schedule, report).diagnosed(document))
    }

    /// Plans the job's work, whatever moves its own schedule has.
    pub fn planned(job: Job, document: Option<&Document>) -> Result<Self, PlanError> {
        let plan = plan(&job)?;
        Ok(Self::of_plan(job, plan, document))
    }

    /// The same, where a job under Megatron gets another layout if it is not ok in its own.
    pub fn laid_out(mut job: Job, document: Option<&Document>) -> Result<Self, PlanError> {
        if let Some(found) = layout::lay_out(&job) {
            return Ok(Self::of_layout(found, document));
        }
        if layout::is_searched(&job) {
            let note = "no Megatron layout that was tried passes, so this is the job's own";
            job.notes.push(note.to_owned());
        }
        Self::planned(job, document)
    }

    /// The plan for a job under Megatron on the fewest GPUs, unless no number of them is enough.
    pub fn on_fewest_gpus(job: &Job, document: Option<&Document>) -> Option<Self> {
        Some(Self::of_layout(layout::fewest_gpus(job)?, document))
    }

    fn of_layout(found: LaidOut, document: Option<&Document>) -> Self {
        let LaidOut { job, plan, overrides, relative_time } = found;
        let gpus = job.file.cluster.gpus;
        let layout = LayoutReport { overrides, gpus, relative_time };
        let layout = Some(layout).filter(|layout| !layout.overrides.is_empty());
        Self { layout, ..Self::of_plan(job, plan, document) }
    }

    fn of_plan(mut job: Job, plan: Plan, document: Option<&Document>) -> Self {
        let Plan { schedule, report, is_exact, shortfall } = plan;
        if !is_exact && report.verdict != Verdict::Fails {
            let note = "the search was not exhaustive, so a cheaper schedule may exist";
            job.notes.push(note.to_owned());
        }
        let is_done = |work| schedule.step.contains(&Op::Do(work));
        let unused = job.file.seconds.keys().filter(|it| !job.names.parse(it).is_ok_and(is_done));
        let unused: Vec<_> =
            unused.map(|it| format!("`[seconds]` names `{it}`, which no step does")).collect();
        job.notes.extend(unused);
        let checked = Self::undiagnosed(job, schedule, report);
        Self { is_exact: Some(is_exact), shortfall, ..checked }.diagnosed(document)
    }

    /// The report, as data.
    pub fn to_report(&self) -> JobReport {
        let names = &self.job.names;
        let adjustments = self.advice.adjustments.iter().map(|change| AdjustmentReport {
            summary: change.summary.clone(),
            overrides: change.overrides.clone(),
            verdict: change.verdict,
        });
        let shortfall = self.shortfall.as_ref().map(|shortfall| ShortfallReport {
            transition: names.show(&shortfall.work).to_string(),
            phase: names.show(&shortfall.phase).to_string(),
            group: shortfall.group.clone(),
            bytes: shortfall.bytes(),
        });
        let view = self.view();
        let findings = self.diagnoses.iter().map(|diagnosis| view.finding(diagnosis)).collect();
        JobReport { findings, adjustments: adjustments.collect(), shortfall, ..view.to_report() }
    }

    /// The schedule that was checked, as data.
    pub fn schedule_report(&self) -> ScheduleReport {
        self.view().schedule(&self.schedule)
    }

    /// The reason for the verdict, in one line.
    pub fn summary(&self) -> String {
        let on = |group: &Option<String>| {
            group.as_ref().map_or(String::new(), |group| format!(" on {group}"))
        };
        if let Some(shortfall) = &self.shortfall {
            return format!(
                "nothing fits: with all else offloaded, `{}` ({}) is {} short{}",
                self.job.names.show(&shortfall.work),
                self.job.names.show(&shortfall.phase),
                shortfall.bytes(),
                on(&shortfall.group),
            );
        }
        match (self.report.verdict, self.diagnoses.first()) {
            (Verdict::Fails, Some(Diagnosis { finding, .. })) => {
                let step = step_name(finding.mark.step);
                format!("{} in {step}{}", finding.violation.rule, on(&finding.group))
            }
            (Verdict::AtRisk, _) => "the low end fits, and the high end does not".into(),
            _ => "no rule is broken, in any step".into(),
        }
    }

    /// The worst overflow and its largest holder, or else the first broken rule, or the margin.
    pub fn headline(&self) -> String {
        let names = &self.job.names;
        let first = self.worst_first.first().filter(|_| self.report.verdict != Verdict::Ok);
        match first {
            Some(Diagnosis { finding, message, .. }) => {
                let headline =
                    overflow::headline(finding, names).unwrap_or_else(|| message.clone());
                // Curing the certain overflow is little use if another may be far larger.
                let twice = overflow::short(finding).unwrap_or_default() * 2;
                match overflow::higher(finding, &self.job, &self.report) {
                    Some(higher) if higher.short > twice => {
                        format!("{headline}; {}", higher.describe(names))
                    }
                    _ => headline,
                }
            }
            None => match Margin::of(self.job.spec(End::High), &self.report) {
                Some(margin) if self.report.verdict == Verdict::Ok => margin.describe(names),
                _ => self.summary(),
            },
        }
    }

    /// What the command's text and page are drawn from.
    #[doc(hidden)]
    pub fn view(&self) -> View<'_> {
        let Self { job, report, .. } = self;
        View {
            spec: job.spec(End::Low),
            names: &job.names,
            pools: job.pool_names().into_iter().map(String::from).collect(),
            classes: groups::classes(job).map(RankGroup::name).collect(),
            report,
            link_seconds: Some(seconds(job, report.traffic_per_step())),
            headline: self.headline(),
            open_fact: self.open_fact.clone(),
            diagnoses: &self.worst_first,
            notes: &job.notes,
        }
    }

    fn undiagnosed(job: Job, schedule: Schedule, report: Report) -> Self {
        Self {
            job,
            schedule,
            report,
            diagnoses: Vec::new(),
            worst_first: Vec::new(),
            open_fact: None,
            file_name: None,
            is_exact: None,
            shortfall: None,
            layout: None,
            advice: Advice::default(),
        }
    }

    fn diagnosed(mut self, document: Option<&Document>) -> Self {
        if document.is_some() {
            self.advice = Advice::find(&self);
        }
        self.file_name = document.map(|document| document.path().display().to_string());
        if self.report.verdict == Verdict::AtRisk {
            let judge = |job: &Job| match self.is_exact {
                None => check(job, &self.schedule).ok(),
                Some(_) => plan(job).ok().map(|plan| plan.report),
            };
            let doubt = widest(doubts(&self.job, &self.report, judge));
            self.open_fact = doubt.map(|doubt| doubt.in_job_file(&self.job));
        }
        // A schedule that the scheduler wrote has no lines in the document.
        let document = document.filter(|_| self.is_exact.is_none());
        let in_order: Vec<_> = self.report.findings.iter().map(Ranked::alone).collect();
        self.diagnoses = diagnosis::diagnose(&self, &in_order, document);
        let ranked = overflow::worst_first(&self.job, &self.schedule, &self.report);
        self.worst_first = diagnosis::diagnose(&self, &ranked, document);
        self
    }
}
