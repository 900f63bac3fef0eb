//! What is said of a launch, in its own keys and lines.

use crate::read::{Invocation, Launch, LaunchError};
use shardlock_core::{Bytes, Divided, Facts, Rule};
use shardlock_job::{End, Job, Library};

use super::matrix::{VersionMatrix, VersionPair, VersionResult};
use super::search::{Search, break_even};
use crate::frameworks::{FRAMEWORKS, Framework, Style};
use crate::recipe::builder::Fault;
use crate::recipe::keys::UsedSetting;
use crate::recipe::tunables::{ChangeKind, Override};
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
    pub causes: Vec<Option<UsedSetting>>,
    /// Settings that the framework itself would stop at.
    pub faults: Vec<Fault>,
    /// Changes that improve the verdict, if any of the launch's settings can.
    pub fix: Option<LaunchFix>,
    /// When at risk, the length up to which the job fits, if length is what matters.
    pub break_even: Option<BreakEven>,
    /// Whether changes can be appended to the launch, or must be written into it.
    pub forwards_arguments: bool,
    /// Every setting that was read, with those left at their defaults.
    pub settings: Vec<UsedSetting>,
    /// What was taken for granted.
    pub assumptions: Vec<String>,
    /// What is not modelled, but cannot make a job that is ok fail.
    pub warnings: Vec<String>,
}

/// Changes that have been checked.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LaunchFix {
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
    pub from: UsedSetting,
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
pub struct LaunchPlan {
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
    let (matrix, notes) = worst_run(launch, options, &library)?;
    assess(&matrix, notes)
}

/// Seeks a fit at the high end with `headroom` to spare, then the least traffic, then the fewest
/// edits. Batch sizes and engine fractions are left alone.
pub fn plan(launch: &Launch, options: &Options, headroom: Bytes) -> Result<LaunchPlan, Refusal> {
    let library = Library::default();
    let (matrix, notes) = worst_run(launch, options, &library)?;
    let cures = |rule| rule != Rule::Indivisible;
    let search = Search::new(&matrix, headroom, cures);
    let mut edits = search.cheapest();
    for goal in [Verdict::Ok, Verdict::AtRisk] {
        if matrix.reaches(goal, &edits) {
            break;
        }
        if let Some(layout) = search.fix(goal, &[ChangeKind::Placement, ChangeKind::Layout]) {
            edits = layout;
            break;
        }
    }
    let mut planned = VersionMatrix::new(
        matrix.framework,
        matrix.invocation,
        matrix.edited(&edits),
        options,
        &library,
    )?;
    let mut drops_versions = false;
    for (release, why) in &mut planned.left_out {
        if matrix.left_out.iter().all(|(known, _)| known != release) {
            *why = "the plan's changes do not apply to it".to_owned();
            drops_versions = true;
        }
    }
    let largest = Search::new(&planned, headroom, cures).largest();
    let (_, before) = worst(&matrix)?;
    Ok(LaunchPlan {
        changes: changes(&matrix, &edits),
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
) -> Result<(VersionMatrix<'a>, Vec<String>), Refusal> {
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
    let matrix =
        |(framework, run, settings)| VersionMatrix::new(framework, run, settings, options, library);
    let matrices = different.into_iter().map(matrix).collect::<Result<Vec<_>, _>>()?;
    let mut notes = launch.assumptions.clone();
    let count = matrices.len();
    let matrix = matrices
        .into_iter()
        .rev()
        .max_by_key(VersionMatrix::verdict)
        .ok_or_else(|| no_launch(launch))?;
    if count > 1 {
        notes.push(format!(
            "the script starts {count} different runs; this is the worst, from {}",
            matrix.invocation.origin
        ));
    }
    if !launch.unset.is_empty() {
        notes.push(format!(
            "these variables are not set, unless by --env: {}",
            launch.unset.join(", ")
        ));
    }
    Ok((matrix, notes))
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

fn worst<'s>(matrix: &'s VersionMatrix<'_>) -> Result<&'s (VersionPair, VersionResult), Refusal> {
    matrix.results.first().ok_or_else(|| Refusal::NoLaunch("no version can run this launch".into()))
}

fn assess(matrix: &VersionMatrix<'_>, mut assumptions: Vec<String>) -> Result<Assessment, Refusal> {
    let (target, result) = worst(matrix)?;
    let (translation, (job, report)) = (&result.translation, &*result.checked);
    let has_engine = job.spec(End::Low).models.iter().any(|model| model.is_engine());
    let label = |target: &VersionPair| match has_engine {
        true => format!("{} with vLLM {}", matrix.release_name(target), target.vllm),
        false => matrix.release_name(target),
    };
    assumptions.extend(translation.assumptions.iter().cloned());
    assumptions.extend(matrix.left_out.iter().map(|(release, why)| {
        format!("it is not for {} {release}: {why}", matrix.framework.name())
    }));
    let unmodelled_savings = target.unmodelled_savings.iter().map(|(setting, what)| {
        format!("not modelled: {what} ({setting}); the high end takes it to save nothing, and the low end to save all activations")
    });
    let verdict = matrix.verdict();
    let at_risk = matrix.narrowed(|_, result| result.verdict < Verdict::Fails);
    let length = at_risk.results.first().filter(|(_, result)| result.verdict == Verdict::AtRisk);
    let length = length.and_then(|(_, result)| break_even(&at_risk, &result.translation));
    Ok(Assessment {
        verdict,
        versions: matrix
            .results
            .iter()
            .map(|(target, result)| (label(target), result.verdict))
            .collect(),
        job: job.clone(),
        report: report.clone(),
        causes: report.findings.iter().map(|finding| cause(result, finding)).collect(),
        faults: translation.faults.clone(),
        fix: (verdict != Verdict::Ok)
            .then(|| fix(matrix, result.verdict, || label(target)))
            .flatten(),
        break_even: length.map(|(tokens, edit, suffices)| BreakEven {
            tokens,
            suffices,
            change: changes(matrix, edit.as_slice()).pop(),
        }),
        forwards_arguments: matrix.invocation.forwards_arguments
            && matrix.framework.style != Style::File,
        settings: translation.used.clone(),
        assumptions,
        warnings: unmodelled_savings.chain(translation.warnings.iter().cloned()).collect(),
    })
}

fn cause(result: &VersionResult, finding: &Finding) -> Option<UsedSetting> {
    let (job, transition) = (&result.checked.0, finding.mark.transition);
    let text = match (finding.violation.facts, finding.violation.part) {
        (Facts::Division(division), Some(part)) if division.what != Divided::Sequences => {
            format!("divide {}", job.names.show(&part.model))
        }
        _ => job.names.show(&transition).to_string(),
    };
    let blame = result.translation.blames.iter().find(|(beginning, _)| text.starts_with(beginning));
    blame.map(|(_, setting)| setting.clone())
}

/// Prefers a job that is ok to one that is at risk, but neither at the price of its layout.
fn fix(
    matrix: &VersionMatrix<'_>,
    worst: Verdict,
    label: impl Fn() -> String,
) -> Option<LaunchFix> {
    let mild = [ChangeKind::Placement, ChangeKind::Batch, ChangeKind::Fraction];
    let all = [
        ChangeKind::Placement,
        ChangeKind::Batch,
        ChangeKind::Fraction,
        ChangeKind::Layout,
        ChangeKind::Precision,
    ];
    let within = |matrix: &VersionMatrix<'_>, is_narrowed: bool| {
        let search = Search::new(matrix, Bytes::ZERO, |_| true);
        let attempts = [&mild[..], &all]
            .into_iter()
            .flat_map(|kinds| [(Verdict::Ok, kinds), (Verdict::AtRisk, kinds)]);
        let mut attempts = attempts.filter(|(goal, _)| *goal < worst);
        let (verdict, edits) =
            attempts.find_map(|(goal, kinds)| Some((goal, search.fix(goal, kinds)?)))?;
        Some(LaunchFix {
            changes: changes(matrix, &edits),
            verdict,
            only_for: (is_narrowed || matrix.taking(&edits).count() < matrix.results.len())
                .then(&label),
            lowers_precision: search.pulls(ChangeKind::Precision, &edits),
        })
    };
    let alone = || {
        (matrix.results.len() > 1).then(|| within(&matrix.narrowed(|rank, _| rank == 0), true))?
    };
    within(matrix, false).or_else(alone)
}

fn changes(matrix: &VersionMatrix<'_>, edits: &[Override]) -> Vec<Change> {
    let change = |Override { key, value, added }: &Override| {
        let prefix = match matrix.framework.style {
            Style::Flags => "--",
            Style::Hydra if *added => "++",
            Style::Hydra | Style::File => "",
        };
        Change {
            from: matrix.current(key),
            value: value.clone(),
            argument: format!("{prefix}{key}={value}"),
        }
    };
    edits.iter().map(change).collect()
}
