//! The verdict on a launch and its plan, in the launch's own keys and lines.

use shardlock_check::report::{Margin, OpenFact};
use shardlock_check::{Report, Verdict};
use shardlock_core::Bytes;
use shardlock_job::{End, Job, Library};

use super::matrix::VersionMatrix;
use super::{break_even, fix, open_fact, runs};
use crate::frameworks::Style;
use crate::read::{Launch, Origin};
use crate::recipe::keys::{UnmodelledSaving, UsedSetting};
use crate::recipe::translation::{Fault, Translation};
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
    /// When the update is at risk under a budget of tokens, what a full micro-batch needs.
    pub(crate) full_budget: Option<FullBudget>,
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

/// A micro-batch that has all the tokens that a setting allows it.
#[derive(Clone, Debug)]
pub(crate) struct FullBudget {
    pub setting: UsedSetting,
    /// At the low end.
    pub needs: Bytes,
    pub has: Bytes,
}

/// Checks a launch. Of several runs in one script, the worst is reported.
pub fn check(launch: &Launch, options: &Options) -> Result<Assessment, Refusal> {
    let library = Library::default();
    let (matrix, assumptions) = runs::worst(launch, options, &library)?;
    assess(launch, &matrix, assumptions)
}

/// The same without the searches for a fix and for what would settle a risk, which take most of the
/// time. `library` can serve many launches.
pub fn verdict(
    launch: &Launch,
    options: &Options,
    library: &Library,
) -> Result<Assessment, Refusal> {
    let (matrix, assumptions) = runs::worst(launch, options, library)?;
    summarise(&matrix, assumptions)
}

/// `matrix` is that of the worst run of `launch`.
pub(super) fn assess(
    launch: &Launch,
    matrix: &VersionMatrix<'_>,
    assumptions: Vec<String>,
) -> Result<Assessment, Refusal> {
    if matrix.worst()?.translation.unseen_file.is_some() {
        return summarise(matrix, assumptions);
    }
    Ok(Assessment {
        open_fact: open_fact::find(matrix),
        fix: if matrix.verdict() == Verdict::Ok { None } else { fix::find(launch, matrix) },
        break_even: break_even::find(matrix),
        full_budget: break_even::full_budget(matrix),
        ..summarise(matrix, assumptions)?
    })
}

fn summarise(
    matrix: &VersionMatrix<'_>,
    mut assumptions: Vec<String>,
) -> Result<Assessment, Refusal> {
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
        open_fact: None,
        origin: matrix.invocation.origin.clone(),
        job: worst.job().clone(),
        job_file: job_file(&matrix.label(worst), translation, &warnings),
        report: worst.report().clone(),
        gauges: Gauges::of(worst.job())?,
        faults: translation.faults.clone(),
        fix: None,
        break_even: None,
        full_budget: None,
        forwards_arguments: matrix.invocation.forwards_arguments
            && matrix.framework.style != Style::File
            && !translation.reads_only_its_file,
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
        let fails = if *certain { "fails" } else { "may fail" };
        comments.push(format!(
            "The launch {fails}, on a check of the framework's own that this job file leaves \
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
