//! Which of the programs that a launch starts are training runs, and which of those does worst.

use shardlock_job::Library;

use super::matrix::VersionMatrix;
use crate::frameworks::{FRAMEWORKS, Framework, unmodelled};
use crate::read::{Invocation, Launch, LaunchError};
use crate::{Options, Refusal, Selection};

/// Different runs in one script. A sweep with more is checked a setting at a time.
const RUNS_MAX: usize = 64;

/// The run of the launch that does worst, and what was assumed in finding it.
pub(super) fn worst<'a>(
    launch: &'a Launch,
    options: &Options,
    library: &'a Library,
) -> Result<(VersionMatrix<'a>, Vec<String>), Refusal> {
    let mut different = Vec::new();
    for (framework, run) in training_runs(launch, options.from.as_ref()) {
        let settings = (framework.settings)(run)?;
        if different.iter().all(|(_, _, known)| *known != settings) {
            different.push((framework, run, settings));
        }
        if different.len() > RUNS_MAX {
            let what = "different runs in one script";
            return Err(LaunchError::Limit { at: run.origin.clone(), limit: RUNS_MAX, what }.into());
        }
    }
    let count = different.len();
    let mut worst: Option<VersionMatrix<'a>> = None;
    for (framework, run, settings) in different {
        let matrix =
            VersionMatrix::new(framework, run, &launch.invocations, settings, options, library)?;
        if worst.as_ref().is_none_or(|worst| matrix.verdict() > worst.verdict()) {
            worst = Some(matrix);
        }
    }
    let worst = worst.ok_or_else(|| no_run(launch))?;

    let mut assumptions =
        [worst.version_notes(), options.notes.clone(), launch.assumptions.clone()].concat();
    if count > 1 {
        let origin = &worst.invocation.origin;
        assumptions.push(format!(
            "the script starts {count} different runs; this is the worst, from {origin}"
        ));
    }
    if !launch.unset.is_empty() {
        let unset = launch.unset.join(", ");
        assumptions.push(format!("these variables are not set, unless by --env: {unset}"));
    }
    Ok((worst, assumptions))
}

/// Refuses a file that starts no training by a framework that is modelled, or by the one named.
pub fn require_a_run(launch: &Launch, from: Option<&Selection>) -> Result<(), Refusal> {
    let is_meant =
        |framework: &Framework| from.is_none_or(|it| std::ptr::eq(it.framework, framework));
    let mut frameworks = launch.invocations.iter().filter_map(framework_of);
    if frameworks.any(is_meant) { Ok(()) } else { Err(no_run(launch)) }
}

fn no_run(launch: &Launch) -> Refusal {
    let named = |run| Some((unmodelled(run)?, run));
    if let Some((name, run)) = launch.invocations.iter().find_map(named) {
        return Refusal::NotModelled {
            what: name.into(),
            setting: format!("{}: {}", run.origin, run.program),
        };
    }
    let reason = why_no_run(launch);
    let is_of_another = launch.invocations.iter().any(|run| framework_of(run).is_some());
    if launch.exit.is_some() || is_of_another {
        Refusal::Incomplete(reason)
    } else {
        Refusal::NoLaunch(reason)
    }
}

fn framework_of(run: &Invocation) -> Option<&'static Framework> {
    FRAMEWORKS.iter().copied().find(|framework| (framework.recognises)(run))
}

fn training_runs<'a>(
    launch: &'a Launch,
    from: Option<&Selection>,
) -> Vec<(&'static Framework, &'a Invocation)> {
    let programs = launch.invocations.iter();
    let Some(named) = from.map(|from| from.framework) else {
        return programs.filter_map(|run| Some((framework_of(run)?, run))).collect();
    };
    let mut runs: Vec<&Invocation> = programs.filter(|run| (named.recognises)(run)).collect();
    if runs.is_empty() {
        // A last program that no framework recognises is taken to be the named one's trainer.
        let is_unknown =
            |run: &&Invocation| framework_of(run).is_none() && unmodelled(run).is_none();
        runs.extend(launch.invocations.last().filter(is_unknown));
    }
    runs.into_iter().map(|run| (named, run)).collect()
}

fn why_no_run(launch: &Launch) -> String {
    let names: Vec<&str> = FRAMEWORKS.iter().map(|framework| framework.name()).collect();
    let names = names.join(", ");
    let known = launch.invocations.iter().find(|run| framework_of(run).is_some());
    if let Some(run) = known.or(launch.invocations.last()) {
        let reason = match (framework_of(run), run.program.as_str()) {
            (Some(framework), _) => {
                format!("this is a launch of {}, not of what --from names", framework.name())
            }
            (None, "") => {
                format!("these are not the settings of any of {names}; name one with --from")
            }
            (None, program) => format!(
                "`{program}` is not modelled: it is not a supported trainer (supported: {names}); \
                 if it wraps one, name that with --from"
            ),
        };
        return format!("{}: {reason}", run.origin);
    }
    let advice = match launch.unset.join(", ").as_str() {
        "" if launch.exit.is_none() => "check the file that starts the trainer".into(),
        "" => "give it what it needs with arguments or --env".into(),
        unset => format!("it asks for {unset}, which --env NAME=VALUE supplies"),
    };
    match &launch.exit {
        None => format!("the script starts none of {names}; {advice}"),
        Some((at, printed)) if printed.is_empty() => {
            format!("{at}: the script exits before it starts any training; {advice}")
        }
        Some((at, printed)) => format!(
            "{at}: the script exits before it starts any training, after printing `{printed}`; \
             {advice}"
        ),
    }
}
