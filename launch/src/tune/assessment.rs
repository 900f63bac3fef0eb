//! What is said of a launch, in its own keys and lines.

use crate::read::{Invocation, Launch, LaunchError};
use shardlock_core::{Bytes, Divided, Facts, Rule};
use shardlock_job::{End, Job, Library};

use super::search::{Search, break_even};
use super::study::{Study, Target, Trial};
use crate::frameworks::{FRAMEWORKS, Framework, Style};
use crate::recipe::draft::Fault;
use crate::recipe::keys::Used;
use crate::recipe::levers::{Edit, Kind};
use crate::{Options, Refusal};
use shardlock_check::{Finding, Report, Verdict};

/// Different runs in one script. A sweep with more is checked a setting at a time.
const RUNS_MAX: usize = 64;

/// The verdict on a launch. Where versions differ, its details are those of the worst.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Assessment {
    /// The answer. It is at-risk where versions disagree.
    pub verdict: Verdict,
    /// Each version that was tried, worst first.
    pub versions: Vec<(String, Verdict)>,
    /// The launch as an ordinary job.
    pub job: Job,
    /// What the check of that job found.
    pub report: Report,
    /// The setting behind each of the report's findings.
    pub causes: Vec<Option<Used>>,
    /// Settings that the framework itself would stop at.
    pub faults: Vec<Fault>,
    /// Changes that improve the verdict, if any of the launch's settings can.
    pub fix: Option<Fix>,
    /// When at risk, the length up to which the job fits, if length is what matters.
    pub break_even: Option<BreakEven>,
    /// Whether changes can be appended to the launch, or must be written into it.
    pub forwards_arguments: bool,
    /// Every setting that was read, with those left at their defaults.
    pub settings: Vec<Used>,
    /// What was taken for granted.
    pub assumptions: Vec<String>,
    /// What is not modelled, but cannot make a job that is ok fail.
    pub warnings: Vec<String>,
}

/// Changes that have been checked.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fix {
    /// The changes.
    pub changes: Vec<Change>,
    /// No version does worse than this with them.
    pub verdict: Verdict,
    /// The one version that they are for, if they do not serve all that were tried.
    pub only_for: Option<String>,
    /// Whether they store weights in fewer bits, which is the last resort.
    pub lowers_precision: bool,
}

/// One setting, changed.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Change {
    /// The setting as it is.
    pub from: Used,
    /// Its new value.
    pub value: String,
    /// The argument that sets it.
    pub argument: String,
}

/// The most tokens in a sequence with which the high end fits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BreakEven {
    /// Prompt and response together.
    pub tokens: u64,
    /// Where sequences are padded to a limit, the change to that limit.
    pub change: Option<Change>,
    /// False if a doubt remains that has nothing to do with length.
    pub suffices: bool,
}

/// The cheapest placement for a launch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The changes to its settings.
    pub changes: Vec<Change>,
    /// Whether some versions that run the launch would not run it with them.
    pub drops_versions: bool,
    /// The launch with them made.
    pub assessment: Assessment,
    /// What one rank's host link carried in a step before them.
    pub moved_before: Bytes,
    /// The largest micro-batches and engine fractions that would fit, each taken alone.
    pub largest: Vec<Change>,
}

/// Checks a launch. Of several runs in one script, the worst is reported.
pub fn check(launch: &Launch, options: &Options) -> Result<Assessment, Refusal> {
    let library = Library::default();
    let (study, notes) = worst_run(launch, options, &library)?;
    assess(&study, notes)
}

/// Seeks a fit at the high end with `headroom` to spare, then the least traffic, then the fewest
/// edits. Batch sizes and engine fractions are left alone.
pub fn plan(launch: &Launch, options: &Options, headroom: Bytes) -> Result<Plan, Refusal> {
    let library = Library::default();
    let (study, notes) = worst_run(launch, options, &library)?;
    let cures = |rule| rule != Rule::Indivisible;
    let search = Search::new(&study, headroom, cures);
    let mut edits = search.cheapest();
    for goal in [Verdict::Ok, Verdict::AtRisk] {
        if study.reaches(goal, &edits) {
            break;
        }
        if let Some(layout) = search.fix(goal, &[Kind::Placement, Kind::Layout]) {
            edits = layout;
            break;
        }
    }
    let mut planned =
        Study::new(study.framework, study.invocation, study.edited(&edits), options, &library)?;
    let mut drops_versions = false;
    for (release, why) in &mut planned.left_out {
        if study.left_out.iter().all(|(known, _)| known != release) {
            *why = "the plan's changes do not apply to it".to_owned();
            drops_versions = true;
        }
    }
    let largest = Search::new(&planned, headroom, cures).largest();
    let (_, before) = worst(&study)?;
    Ok(Plan {
        changes: changes(&study, &edits),
        drops_versions,
        assessment: assess(&planned, notes)?,
        moved_before: before.checked.1.traffic_per_step().total(),
        largest: largest.iter().flat_map(|edits| changes(&planned, edits)).collect(),
    })
}

/// The run of the launch that does worst, and what was assumed in finding it.
fn worst_run<'a>(
    launch: &'a Launch,
    options: &Options,
    library: &'a Library,
) -> Result<(Study<'a>, Vec<String>), Refusal> {
    let mut different = Vec::new();
    for (framework, run) in runs(launch, options) {
        let settings = (framework.settings)(run)?;
        if different.iter().all(|(_, _, known)| *known != settings) {
            different.push((framework, run, settings));
        }
        if different.len() > RUNS_MAX {
            let what = "different runs in one script";
            return Err(LaunchError::Limit { at: run.origin.clone(), limit: RUNS_MAX, what }.into());
        }
    }
    let study = |(framework, run, settings)| Study::new(framework, run, settings, options, library);
    let studies = different.into_iter().map(study).collect::<Result<Vec<_>, _>>()?;
    let mut notes = launch.assumptions.clone();
    let count = studies.len();
    let study =
        studies.into_iter().rev().max_by_key(Study::verdict).ok_or_else(|| no_launch(launch))?;
    if count > 1 {
        notes.push(format!(
            "the script starts {count} different runs; this is the worst, from {}",
            study.invocation.origin
        ));
    }
    if !launch.unset.is_empty() {
        notes.push(format!(
            "these variables are not set, unless by --env: {}",
            launch.unset.join(", ")
        ));
    }
    Ok((study, notes))
}

fn runs<'a>(launch: &'a Launch, options: &Options) -> Vec<(&'static Framework, &'a Invocation)> {
    let named = options.from.as_ref().map(|from| from.framework);
    let frameworks = named.map_or_else(|| FRAMEWORKS.to_vec(), |named| vec![named]);
    let owner = |run| frameworks.iter().copied().find(|framework| (framework.recognises)(run));
    let runs: Vec<_> =
        launch.invocations.iter().filter_map(|run| Some((owner(run)?, run))).collect();
    // With a framework named, a program that nobody recognises is taken to be its trainer.
    let unclaimed = launch
        .invocations
        .last()
        .filter(|run| FRAMEWORKS.iter().all(|other| !(other.recognises)(run)));
    if runs.is_empty() { named.zip(unclaimed).into_iter().collect() } else { runs }
}

fn no_launch(launch: &Launch) -> Refusal {
    let names = FRAMEWORKS.map(Framework::name).join(", ");
    let owner = |run| FRAMEWORKS.iter().find(|framework| (framework.recognises)(run));
    let needs = match launch.unset.join(", ").as_str() {
        "" if launch.exit.is_none() => "; a job file's name ends in .toml".into(),
        "" => "; give it what it needs with arguments or --env".into(),
        unset => format!("; it asks for {unset}, which --env NAME=VALUE supplies"),
    };
    Refusal::NoLaunch(match (launch.invocations.last(), &launch.exit) {
        (Some(run), _) => match (owner(run), run.program.as_str()) {
            (Some(owner), _) => format!(
                "{}: this is a launch of {}, not of what --from names",
                run.origin,
                owner.name()
            ),
            (None, "") => format!(
                "{}: these are not the settings of any of {names}; name one with --from",
                run.origin
            ),
            (None, program) => format!(
                "{}: `{program}` is not modelled: it is the RL trainer of none of {names}; if it wraps one, name that with --from",
                run.origin
            ),
        },
        (None, Some((at, said))) => {
            let said =
                if said.is_empty() { said.clone() } else { format!(", after printing `{said}`") };
            format!("{at}: the script exits before it starts any training{said}{needs}")
        }
        (None, None) => format!("the script starts none of {names}{needs}"),
    })
}

fn worst<'s>(study: &'s Study<'_>) -> Result<&'s (Target, Trial), Refusal> {
    study.trials.first().ok_or_else(|| Refusal::NoLaunch("no version can run this launch".into()))
}

fn assess(study: &Study<'_>, mut assumptions: Vec<String>) -> Result<Assessment, Refusal> {
    let (target, trial) = worst(study)?;
    let (translation, (job, report)) = (&trial.translation, &*trial.checked);
    let has_engine = job.spec(End::Low).models.iter().any(|model| model.is_engine());
    let label = |target: &Target| match has_engine {
        true => format!("{} with vLLM {}", study.release_name(target), target.vllm),
        false => study.release_name(target),
    };
    assumptions.extend(translation.assumptions.iter().cloned());
    assumptions.extend(study.left_out.iter().map(|(release, why)| {
        format!("it is not for {} {release}: {why}", study.framework.name())
    }));
    let savers = target.savers.iter().map(|(setting, what)| {
        format!("not modelled: {what} ({setting}); the high end takes it to save nothing, and the low end to save all activations")
    });
    let verdict = study.verdict();
    let at_risk = study.narrowed(|_, trial| trial.verdict < Verdict::Fails);
    let length = at_risk.trials.first().filter(|(_, trial)| trial.verdict == Verdict::AtRisk);
    let length = length.and_then(|(_, trial)| break_even(&at_risk, &trial.translation));
    Ok(Assessment {
        verdict,
        versions: study
            .trials
            .iter()
            .map(|(target, trial)| (label(target), trial.verdict))
            .collect(),
        job: job.clone(),
        report: report.clone(),
        causes: report.findings.iter().map(|finding| cause(trial, finding)).collect(),
        faults: translation.faults.clone(),
        fix: (verdict != Verdict::Ok)
            .then(|| fix(study, trial.verdict, || label(target)))
            .flatten(),
        break_even: length.map(|(tokens, edit, suffices)| BreakEven {
            tokens,
            suffices,
            change: changes(study, edit.as_slice()).pop(),
        }),
        forwards_arguments: study.invocation.forwards_arguments
            && study.framework.style != Style::File,
        settings: translation.used.clone(),
        assumptions,
        warnings: savers.chain(translation.warnings.iter().cloned()).collect(),
    })
}

fn cause(trial: &Trial, finding: &Finding) -> Option<Used> {
    let (job, transition) = (&trial.checked.0, finding.mark.transition);
    let text = match (finding.violation.facts, finding.violation.part) {
        (Facts::Division(division), Some(part)) if division.what != Divided::Sequences => {
            format!("divide {}", job.names.show(&part.model))
        }
        _ => job.names.show(&transition).to_string(),
    };
    let blame = trial.translation.blames.iter().find(|(beginning, _)| text.starts_with(beginning));
    blame.map(|(_, setting)| setting.clone())
}

/// Prefers a job that is ok to one that is at risk, but neither at the price of its layout.
fn fix(study: &Study<'_>, worst: Verdict, label: impl Fn() -> String) -> Option<Fix> {
    let mild = [Kind::Placement, Kind::Batch, Kind::Fraction];
    let all = [Kind::Placement, Kind::Batch, Kind::Fraction, Kind::Layout, Kind::Precision];
    let within = |study: &Study<'_>, is_narrowed: bool| {
        let search = Search::new(study, Bytes::ZERO, |_| true);
        let attempts = [&mild[..], &all]
            .into_iter()
            .flat_map(|kinds| [(Verdict::Ok, kinds), (Verdict::AtRisk, kinds)]);
        let mut attempts = attempts.filter(|(goal, _)| *goal < worst);
        let (verdict, edits) =
            attempts.find_map(|(goal, kinds)| Some((goal, search.fix(goal, kinds)?)))?;
        Some(Fix {
            changes: changes(study, &edits),
            verdict,
            only_for: (is_narrowed || study.taking(&edits).count() < study.trials.len())
                .then(&label),
            lowers_precision: search.pulls(Kind::Precision, &edits),
        })
    };
    let alone =
        || (study.trials.len() > 1).then(|| within(&study.narrowed(|rank, _| rank == 0), true))?;
    within(study, false).or_else(alone)
}

fn changes(study: &Study<'_>, edits: &[Edit]) -> Vec<Change> {
    let change = |Edit { key, value, added }: &Edit| {
        let prefix = match study.framework.style {
            Style::Flags => "--",
            Style::Hydra if *added => "++",
            Style::Hydra | Style::File => "",
        };
        Change {
            from: study.current(key),
            value: value.clone(),
            argument: format!("{prefix}{key}={value}"),
        }
    };
    edits.iter().map(change).collect()
}
