//! The verdict on a launch and its plan, in the launch's own keys and lines.

use shardlock_check::report::{Margin, OpenFact};
use shardlock_check::tune::{ChangeKind, Search};
use shardlock_check::{Report, Verdict};
use shardlock_core::{Bytes, Rule};
use shardlock_job::{End, Job, Library};

use super::matrix::VersionMatrix;
use super::space::LaunchSpace;
use super::{break_even, open_fact, runs};
use crate::frameworks::Style;
use crate::read::{Launch, Origin};
use crate::recipe::keys::{UnmodelledSaving, UsedSetting};
use crate::recipe::translation::{Fault, Translation};
use crate::recipe::tunables::Override;
use crate::{Gauges, Options, Refusal};

/// The verdict on a launch. Where versions differ, its details are those of the worst.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Assessment {
    /// The answer. It is at-risk where versions disagree.
    pub verdict: Verdict,
    /// Each version that was tried, worst first.
    pub versions: Vec<(String, Verdict)>,
    /// The releases that cannot run the launch, each in a sentence that says why.
    pub left_out: Vec<String>,
    /// When ok, the version that leaves a GPU least to spare, and how much that is.
    pub tightest: Option<(String, Margin)>,
    /// When at risk, the one fact that would do most to settle the verdict.
    pub open_fact: Option<OpenFact>,
    /// Where the launch starts the trainer.
    pub origin: Origin,
    /// The launch as an ordinary job.
    pub job: Job,
    /// That job as a file, with comments that cite the upstream code behind its moves.
    pub job_file: String,
    /// What the check of that job found.
    pub report: Report,
    /// What the run's own tools will report.
    pub gauges: Gauges,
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
    /// Keys that no release has, such as a fork's own. The verdict takes them to use no memory.
    pub unknown_keys: Vec<String>,
    /// What was taken for granted.
    pub assumptions: Vec<String>,
    /// What is not modelled, but cannot make a job that is ok fail.
    pub warnings: Vec<String>,
    /// What ties the job's moves to the launch's keys.
    pub(crate) translation: Translation,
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
    let (matrix, assumptions) = runs::worst(launch, options, &library)?;
    assess(&matrix, assumptions)
}

/// Seeks a fit at the high end with `headroom` to spare, then the least traffic, then the fewest
/// edits. Batch sizes and engine fractions are left alone.
pub fn plan(launch: &Launch, options: &Options, headroom: Bytes) -> Result<LaunchPlan, Refusal> {
    let library = Library::default();
    let (matrix, assumptions) = runs::worst(launch, options, &library)?;
    // The cure for a count that does not divide would change a batch size.
    let may_cure = |rule| rule != Rule::Indivisible;
    let overrides = best_placement(&LaunchSpace::new(&matrix, headroom, may_cure));

    let mut planned = matrix.with(&overrides)?;
    let mut drops_versions = false;
    for (release, why) in &mut planned.left_out {
        if matrix.left_out.iter().all(|(known, _)| known != release) {
            *why = "the plan's changes do not apply to it".to_owned();
            drops_versions = true;
        }
    }
    let space = LaunchSpace::new(&planned, headroom, may_cure);
    let largest = Search::new(&space).largest().into_iter().flat_map(|pick| space.choice(pick));
    Ok(LaunchPlan {
        changes: overrides.iter().map(|change| matrix.change(change)).collect(),
        drops_versions,
        assessment: assess(&planned, assumptions)?,
        moved_before: matrix.worst()?.report().traffic_per_step().total(),
        largest: largest.map(|change| planned.change(change)).collect(),
    })
}

/// The cheapest placement, unless another layout gives a better verdict.
fn best_placement(space: &LaunchSpace<'_, '_>) -> Vec<Override> {
    let search = Search::new(space);
    let cheapest = search.cheapest();
    for goal in [Verdict::Ok, Verdict::AtRisk] {
        if search.verdict_within(&cheapest, goal).is_some() {
            break;
        }
        if let Some(picks) = search.fix(goal, &[ChangeKind::Placement, ChangeKind::Layout]) {
            return space.overrides(&picks);
        }
    }
    space.overrides(&cheapest)
}

fn assess(matrix: &VersionMatrix<'_>, mut assumptions: Vec<String>) -> Result<Assessment, Refusal> {
    let worst = matrix.worst()?;
    let translation = &worst.translation;
    assumptions.extend(translation.assumptions.iter().cloned());
    let framework = matrix.framework.name();
    let left_out = matrix.left_out.iter();
    let left_out =
        left_out.map(|(release, why)| format!("it is not for {framework} {release}: {why}"));
    let mut warnings = Vec::new();
    for UnmodelledSaving { setting, what } in &worst.versions.audit.savings {
        warnings.push(format!(
            "not modelled: {what} ({setting}); the high end takes it to save nothing, and the low \
             end to save all activations"
        ));
    }
    let unknown_keys: Vec<_> =
        worst.versions.audit.unknown.iter().map(|setting| setting.key.clone()).collect();
    if !unknown_keys.is_empty() {
        let listed = unknown_keys.join(", ");
        warnings.push(format!("no release that is modelled has these keys: {listed}"));
    }
    warnings.extend(translation.warnings.iter().cloned());
    let verdict = matrix.verdict();
    Ok(Assessment {
        verdict,
        versions: matrix.results.iter().map(|each| (matrix.label(each), each.verdict)).collect(),
        left_out: left_out.collect(),
        tightest: if verdict == Verdict::Ok { tightest(matrix) } else { None },
        open_fact: open_fact::find(matrix),
        origin: matrix.invocation.origin.clone(),
        job: worst.job().clone(),
        job_file: job_file(&matrix.label(worst), translation, &warnings),
        report: worst.report().clone(),
        gauges: Gauges::of(worst.job())?,
        faults: translation.faults.clone(),
        fix: if verdict == Verdict::Ok { None } else { fix(matrix) },
        break_even: break_even::find(matrix),
        forwards_arguments: matrix.invocation.forwards_arguments
            && matrix.framework.style != Style::File,
        settings: translation.used.clone(),
        unknown_keys,
        assumptions,
        warnings,
        translation: translation.clone(),
    })
}

fn tightest(matrix: &VersionMatrix<'_>) -> Option<(String, Margin)> {
    let margins = matrix.results.iter().filter_map(|result| {
        Some((matrix.label(result), Margin::of(result.job().spec(End::High), result.report())?))
    });
    margins.min_by_key(|(_, margin)| margin.bytes())
}

/// The job file, under comments on what the launch has and a job file cannot say.
fn job_file(version: &str, translation: &Translation, warnings: &[String]) -> String {
    let mut comments = vec![format!("The order of moves of {version}.")];
    for Fault { message, setting, certain, .. } in &translation.faults {
        let when = if *certain { "" } else { " if a sequence is long" };
        comments.push(format!(
            "The launch fails{when}, on a check of the framework's own that this job file leaves \
             out:\n  {message}\n  {setting}"
        ));
    }
    comments.extend(warnings.iter().map(|warning| format!("Warning: {warning}")));
    let mut text = String::new();
    // Settings are the user's text, and TOML allows no control character in a comment.
    for line in comments.iter().flat_map(|comment| comment.lines()) {
        text += &format!("# {}\n", line.replace(char::is_control, " "));
    }
    text + "\n" + &translation.cited_job_file()
}

/// A fix for every version, or else one for the worst alone.
fn fix(matrix: &VersionMatrix<'_>) -> Option<LaunchFix> {
    let for_all = fix_for_all(matrix);
    if for_all.is_some() || matrix.results.len() == 1 {
        return for_all;
    }
    let for_worst = fix_for_all(&matrix.narrowed(|position, _| position == 0))?;
    Some(LaunchFix { only_for: Some(matrix.label(matrix.results.first()?)), ..for_worst })
}

/// Prefers `ok` to `at-risk`, but changes the layout or the precision only if neither can be had
/// without that.
fn fix_for_all(matrix: &VersionMatrix<'_>) -> Option<LaunchFix> {
    use ChangeKind::{Batch, Fraction, Layout, Placement, Precision};
    let mild: &[ChangeKind] = &[Placement, Batch, Fraction];
    let any: &[ChangeKind] = &[Placement, Batch, Fraction, Layout, Precision];
    let attempts =
        [(mild, Verdict::Ok), (mild, Verdict::AtRisk), (any, Verdict::Ok), (any, Verdict::AtRisk)];

    let worst = matrix.results.first()?;
    let space = LaunchSpace::new(matrix, Bytes::ZERO, |_| true);
    let search = Search::new(&space);
    let (verdict, picks) = attempts
        .into_iter()
        .filter(|(_, goal)| *goal < worst.verdict)
        .find_map(|(kinds, goal)| Some((goal, search.fix(goal, kinds)?)))?;
    let overrides = space.overrides(&picks);
    let serves_all = matrix.versions_that_take(&overrides).count() == matrix.results.len();
    Some(LaunchFix {
        changes: overrides.iter().map(|change| matrix.change(change)).collect(),
        verdict,
        only_for: (!serves_all).then(|| matrix.label(worst)),
        lowers_precision: space.has_kind(&picks, Precision),
    })
}
