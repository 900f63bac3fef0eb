//! A launch's verdict in the light of a run that has happened.
//!
//! A log gives the settings, the versions, the GPU and the lengths, wherever no flag does. A
//! [`Study`] then checks two launches: the run as it was, to set beside what the log shows, and the
//! launch that was asked about, which may differ by its arguments, its script or its GPUs.

mod comparison;
mod data;
mod death;
mod journals;
mod shortage;
mod sources;
mod survival;

use std::path::Path;

use shardlock_check::report::{Fact, OpenFact};
use shardlock_check::{Report, Verdict};
use shardlock_core::{Bytes, ModelSpec, Role};
use shardlock_job::{End, Job};

pub use self::comparison::Row;
pub use self::data::{FailureReport, Held, Observed};
pub use self::death::Death;
pub use self::journals::Measured;
pub(crate) use self::journals::trainer_floor;
pub(crate) use self::shortage::Shortage;
use crate::logs::LoggedRun;
use crate::read::Launch;
use crate::report::{CheckedLaunch, LaunchReport};
use crate::tune::open_fact::{OR_A_LOG, measure_peaks};
use crate::tune::relief;
use crate::{Assessment, LaunchFix, LaunchPlan, Options, Refusal, UsedSetting};

/// What a launch comes to under one version.
pub(crate) struct Prediction {
    pub framework: &'static str,
    pub release: &'static str,
    /// The release and its engine, as a report names them.
    pub version: String,
    pub verdict: Verdict,
    /// The framework itself would stop at the settings.
    pub is_refused: bool,
    /// What it would stop at if a sequence were long.
    pub possible_fault: Option<String>,
    /// The most tokens in a sequence.
    pub longest: u64,
    pub job: Job,
    pub report: Report,
    pub settings: Vec<UsedSetting>,
    /// The most tokens that the launch allows a prompt.
    pub prompt_limit: Option<u64>,
}

/// What is asked about a log.
pub struct Question<'a> {
    /// The launch that was given with the log. Left out, it is the one that the log records.
    pub launch: Option<Launch>,
    /// Arguments to append to the log's launch.
    pub arguments: &'a [String],
    /// What flags supply. They win over the log.
    pub options: Options,
    /// A file that holds [`LoggedRun::model_config`], for a model that cannot be found otherwise.
    pub printed_model: Option<&'a Path>,
}

/// A log's run, and the launch that is to be judged by it.
pub struct Study {
    log: LoggedRun,
    asked: Case,
    /// The run as it was, if that differs from what is asked about.
    ran: Option<Case>,
    shortage: Option<Shortage>,
    /// The longest sequence is the log's, and no flag's.
    has_logged_longest: bool,
    assumptions: Vec<String>,
    warnings: Vec<String>,
}

/// A launch, with all that is known beside it.
#[derive(Clone)]
struct Case {
    launch: Launch,
    options: Options,
}

/// What a log adds to a launch's report.
#[non_exhaustive]
pub struct Observation {
    /// The figures, as `--json` prints them.
    pub observed: Observed,
    /// The same figures beside the predicted ones.
    pub rows: Vec<Row>,
    /// How the run died, if it did.
    pub death: Option<Death>,
    /// The reason for the verdict, where the log has a say in that.
    pub reason: Option<String>,
}

impl Observation {
    /// Gives `checked` the log's reason for its verdict. A death has the fix, so no other finding does.
    pub fn amend(&self, checked: &mut CheckedLaunch) {
        checked.reason.clone_from(&self.reason);
        if self.death.as_ref().is_some_and(|death| !death.help.is_empty()) {
            checked.help.clear();
            for diagnosis in checked.job.diagnoses.iter_mut().chain(&mut checked.job.worst_first) {
                diagnosis.help.clear();
            }
        }
    }

    /// Puts the run's death first among the findings of `report`, and returns what goes beside it.
    pub fn add_to(&self, report: &mut LaunchReport) -> &Observed {
        if let Some(death) = &self.death {
            death.add_to(report);
        }
        &self.observed
    }
}

impl Study {
    /// Checks the launch.
    pub fn check(&self) -> Result<(Assessment, Observation), Refusal> {
        let mut assessment = crate::check(&self.asked.launch, &self.asked.options)?;
        let ran = match &self.ran {
            Some(ran) => crate::check(&ran.launch, &ran.options)?,
            None => assessment.clone(),
        };
        let observation = self.judge(&self.asked.launch, &mut assessment, &ran)?;
        Ok((assessment, observation))
    }

    /// Plans the launch. What the prediction missed of the run is added to the `headroom`.
    pub fn plan(&self, headroom: Bytes) -> Result<(LaunchPlan, Observation), Refusal> {
        let ran = self.ran.as_ref().unwrap_or(&self.asked);
        let ran = crate::check(&ran.launch, &ran.options)?;
        let at_death = self.shortage.as_ref().map_or(Bytes::ZERO, Shortage::unexplained);
        let headroom = headroom + at_death.max(comparison::excess(&self.log, &ran));
        let mut plan = crate::plan(&self.asked.launch, &self.asked.options, headroom)?;
        let changes: Vec<String> = plan.changes.iter().map(|it| it.argument.clone()).collect();
        let planned = self.asked.launch.appending(&changes);
        let observation = self.judge(&planned, &mut plan.assessment, &ran)?;
        if plan.assessment.verdict < Verdict::Fails {
            return Ok((plan, observation));
        }
        // The plan and its advice are by a prediction that the log has overruled.
        let (assessment, observation) = self.check()?;
        let unchanged = LaunchPlan {
            changes: Vec::new(),
            added_seconds: Vec::new(),
            other_versions: Vec::new(),
            largest: Vec::new(),
            quicker: None,
            time: plan.time_before,
            assessment,
            ..plan
        };
        Ok((unchanged, observation))
    }

    /// Amends the `assessment` of `launch` by the log. `ran` is that of the run as it was.
    fn judge(
        &self,
        launch: &Launch,
        assessment: &mut Assessment,
        ran: &Assessment,
    ) -> Result<Observation, Refusal> {
        assessment.assumptions.splice(..0, self.assumptions.iter().cloned());
        assessment.warnings.extend(self.warnings.iter().cloned());
        if let Some(fact) = &mut assessment.open_fact {
            fact.supply = fact.supply.replace(OR_A_LOG, "");
        }
        let mut observed = Observed::of(&self.log);
        observed.disagreements = comparison::disagreements(&self.log, ran, self.shortage.as_ref());
        let rows = comparison::rows(&self.log, ran);
        let Some(failure) = &self.log.failure else {
            let reason = survival::amend(&self.log, assessment, ran);
            self.warn_of_longer_sequences(launch, assessment);
            return Ok(Observation { observed, rows, death: None, reason });
        };

        let mut death = Death::new(&self.log, failure, ran, self.shortage.as_ref());
        let mut gain = None;
        let mut by_log = Verdict::AtRisk;
        if let Some(shortage) = &self.shortage {
            let predictions = relief::predictions(launch, &self.asked.options)?;
            let gains =
                predictions.iter().map(|it| shortage.gain(&it.version, &it.job, &it.report));
            gain = gains.min_by_key(|gain| gain.low.max(gain.high));
            by_log = gain.map_or(Verdict::Fails, |gain| shortage.verdict(gain));
            if by_log != Verdict::Ok {
                assessment.fix = relief::fix(launch, &self.asked.options, shortage)?;
            } else if assessment.fix.is_some() {
                // The cure for another fault must not give back what saved the run.
                let worst = assessment.versions.first().map(|(_, verdict)| *verdict);
                let fix = relief::fix(launch, &self.asked.options, shortage)?;
                assessment.fix = fix.filter(|fix| Some(fix.verdict) < worst);
            }
        } else {
            // No change is known to stop a kill, so a fix is only for a failure that is predicted.
            let fails = assessment.verdict == Verdict::Fails;
            let fix = assessment.fix.take().filter(|_| fails);
            assessment.fix = fix.map(|fix| LaunchFix { verdict: Verdict::AtRisk, ..fix });
        }
        self.warn_of_longer_sequences(launch, assessment);
        if by_log > assessment.verdict {
            assessment.verdict = by_log;
            assessment.tightest = None;
            assessment.open_fact = (by_log == Verdict::AtRisk).then(|| death::open_fact(failure));
        }
        let reason = death.conclude(failure, assessment, by_log, gain);
        if let Some(report) = &mut observed.failure {
            report.predicted_holders.clone_from(&death.predicted_holders);
        }
        Ok(Observation { observed, rows, death: Some(death), reason: Some(reason) })
    }

    /// A later step may have a longer sequence than any that was logged, as may the step that died.
    fn warn_of_longer_sequences(&self, launch: &Launch, assessment: &mut Assessment) {
        let options = &self.asked.options;
        let Some(longest) = options.max_tokens.filter(|_| self.has_logged_longest) else { return };
        let changes = assessment.fix.iter().flat_map(|fix| &fix.changes);
        let changes: Vec<String> = changes.map(|it| it.argument.clone()).collect();
        let unbounded = Options { max_tokens: None, ..options.clone() };
        let predicted = relief::predictions(&launch.appending(&changes), &unbounded);
        if let Some(fault) = predicted.into_iter().flatten().find_map(|it| it.possible_fault) {
            let subject = if changes.is_empty() { "the launch" } else { "the fix" };
            assessment.warnings.push(format!(
                "{subject} counts on no sequence being longer than the log's {longest} tokens: {fault}"
            ));
        }
    }
}

/// A doubt that the log raises, and that only a measured run can settle.
fn unmeasured(what: &str) -> OpenFact {
    OpenFact::new(Fact::Term, what.to_owned(), measure_peaks(), true)
}

fn rollout_engine(job: &Job, end: End) -> Option<&ModelSpec> {
    job.spec(end).models.iter().find(|model| model.is_engine() && model.role == Role::Rollout)
}
