//! `shardlock check --all`: every launch and job in some files and folders.

mod files;
mod report;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use shardlock_check::Verdict;
use shardlock_check::report::{CheckedJob, FindingReport, LocationReport};
use shardlock_job::Library;
use shardlock_launch::RefusalKind;
use shardlock_launch::read::Origin;
use shardlock_launch::report::CheckedLaunch;

use self::files::Input;
use crate::check::Args;
use crate::input::JobArgs;
use crate::launch::presets::{Presets, Repositories};
use crate::output::{BadInput, Outcome};

/// What became of one file.
enum Finding {
    Judged(Judged),
    Refused(BadInput),
}

struct Judged {
    verdict: Verdict,
    headline: String,
    /// The setting behind the first finding.
    location: Option<LocationReport>,
    unknown_keys: Vec<String>,
    warnings: Vec<String>,
    /// The other files that its settings come from.
    parts: Vec<PathBuf>,
    /// The Python files that it starts.
    programs: Vec<PathBuf>,
}

pub(crate) fn run(args: &Args) -> Outcome {
    let paths =
        [&args.job.path].into_iter().cloned().chain(args.job.overrides.iter().map(PathBuf::from));
    let paths: Vec<PathBuf> = paths.collect();
    let mut repositories = Repositories::default();
    let mut inputs = Vec::new();
    for input in files::find(&paths)? {
        if repositories.excludes(&input.path)? {
            continue;
        }
        match repositories.presets(&input.path) {
            Ok(presets) if presets.skip => {}
            presets => inputs.push((input, presets)),
        }
    }
    let library = Library::default();
    let check = |(input, presets): (Input, Result<Presets, BadInput>)| {
        let input = Input { has_comment: presets.as_ref().is_ok_and(|it| it.has_comment), ..input };
        let judged = presets.and_then(|presets| judge(&input.path, args, &presets, &library));
        let finding = judged.map_or_else(|error| refuse(&input, error), Finding::Judged);
        (input, finding)
    };
    let mut results: Vec<(Input, Finding)> = inputs.into_par_iter().map(check).collect();
    set_parts_aside(&mut results);
    report::answer(&results, args)
}

fn judge(
    path: &Path,
    args: &Args,
    presets: &Presets,
    library: &Library,
) -> Result<Judged, BadInput> {
    let location = |findings: &[FindingReport]| findings.first()?.location.clone();
    if files::is_job(path) {
        let job =
            JobArgs { path: path.into(), overrides: Vec::new(), cluster: args.job.cluster.clone() };
        let (document, job) = job.read()?;
        let report = CheckedJob::new(job, Some(&document))?.to_report();
        return Ok(Judged {
            verdict: report.verdict,
            location: location(&report.findings),
            headline: report.headline,
            unknown_keys: Vec::new(),
            warnings: report.warnings,
            parts: Vec::new(),
            programs: Vec::new(),
        });
    }
    let facts = presets.under(&args.job.cluster, &args.launch.facts);
    let unless_other = |error: BadInput| {
        let is_ours = presets.has_comment || files::may_start_training(path);
        if is_ours { error } else { error.of_kind(RefusalKind::NotALaunch) }
    };
    let launch = facts.read(path, &[]).map_err(unless_other)?;
    // A `--from` for the whole repository does not make a launch of every script in it.
    if !presets.has_comment || facts.framework().is_none() {
        shardlock_launch::require_a_run(&launch, facts.framework()).map_err(|refusal| {
            let is_named = refusal.kind() == RefusalKind::NotModelled;
            if is_named { refusal.into() } else { unless_other(refusal.into()) }
        })?;
    }
    let assessment = shardlock_launch::verdict(&launch, &facts.options(None)?, library)?;
    let origins = assessment.settings.iter().filter_map(|setting| setting.origin.as_ref());
    let file_of = |origin: &Origin| match origin {
        Origin::File { path, .. } => Path::new(&**path).canonicalize().ok(),
        _ => None,
    };
    let own = path.canonicalize().ok();
    let is_other = |part: &PathBuf| Some(part) != own.as_ref();
    let parts = origins.filter_map(file_of).filter(is_other).collect();
    let programs = launch.invocations.iter().filter_map(|run| {
        let module = || run.locate(&format!("{}.py", run.program.replace('.', "/")));
        run.locate(&run.program).or_else(module)?.canonicalize().ok()
    });
    let programs = programs.filter(is_other).collect();

    let report = CheckedLaunch::new(assessment)?.to_report();
    let findings: Vec<_> = report.job.findings.into_iter().map(|it| it.finding).collect();
    Ok(Judged {
        verdict: report.job.verdict,
        headline: report.job.headline,
        location: location(&findings),
        unknown_keys: report.unknown_keys,
        warnings: report.job.warnings,
        parts,
        programs,
    })
}

/// A file that cannot be read and has no sign of being a launch is someone else's business.
fn refuse(input: &Input, error: BadInput) -> Finding {
    let is_unread = matches!(error.kind, RefusalKind::Broken | RefusalKind::Incomplete);
    if is_unread && !files::may_be_ours(&input.path) {
        return Finding::Refused(error.of_kind(RefusalKind::NotALaunch));
    }
    Finding::Refused(error)
}

/// A config or a Python file that a script completes is checked with that script, and not alone. So
/// is a script that gets a verdict only through another.
fn set_parts_aside(results: &mut [(Input, Finding)]) {
    let mut readers: HashMap<PathBuf, PathBuf> = HashMap::new();
    let mut starters: HashMap<PathBuf, PathBuf> = HashMap::new();
    for (input, finding) in results.iter() {
        if let Finding::Judged(Judged { parts, programs, .. }) = finding {
            for (wholes, files) in [(&mut readers, parts), (&mut starters, programs)] {
                for file in files {
                    wholes.entry(file.clone()).or_insert_with(|| input.path.clone());
                }
            }
        }
    }
    for (input, finding) in results.iter_mut().filter(|(input, _)| !input.has_comment) {
        let Ok(path) = input.path.canonicalize() else { continue };
        // A script with a verdict of its own is not checked by one that only borrows from it.
        let stands_alone = matches!(finding, Finding::Judged(_)) && !files::is_config(&input.path);
        let reader = readers.get(&path).filter(|_| !stands_alone);
        if let Some(whole) = starters.get(&path).or(reader) {
            let error = BadInput::new(format!("it is checked as a part of {}", whole.display()));
            *finding = Finding::Refused(error.of_kind(RefusalKind::NotALaunch));
        }
    }
}
