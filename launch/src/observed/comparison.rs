//! What a log shows, beside what is predicted for the same run.

use shardlock_check::{Severity, Verdict};
use shardlock_core::Bytes;
use shardlock_job::End;

use super::{Prediction, Shortage, rollout_engine};
use crate::logs::{FailureKind, LoggedRun};
use crate::{Assessment, Gauges};

/// A figure agrees with a prediction if it is no further from it than this part of itself.
const TOLERANCE: f64 = 0.03;
/// Small figures differ by more than that, and it matters to nobody.
const TOLERANCE_BYTES: Bytes = Bytes::mib(512);

/// A logged peak under this part of a version's low end is too small to be of that version.
const TOO_SMALL: f64 = 0.85;

/// One figure.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row {
    /// What it is.
    pub name: &'static str,
    /// As the log has it.
    pub observed: String,
    /// As it is predicted, or empty.
    pub predicted: String,
}

/// A logged size, with its predicted low and high end.
struct Figure {
    name: &'static str,
    observed: Option<Bytes>,
    predicted: Option<(Bytes, Bytes)>,
    /// The prediction is meant to hold the logged size, so a difference is a disagreement.
    is_comparable: bool,
}

fn figures(log: &LoggedRun, ran: &Assessment) -> Vec<Figure> {
    let LoggedRun { extremes, readings, .. } = log;
    let ends = [End::Low, End::High].map(|end| rollout_engine(&ran.job, end).map(|it| it.sizes));
    let engine = ends[0].zip(ends[1]);
    let ordered = |one: Bytes, other: Bytes| (one.min(other), one.max(other));
    let Gauges { torch_allocated, torch_reserved, gpu_used, .. } = ran.gauges;
    let figure = |name, observed, predicted, is_comparable| Figure {
        name,
        observed,
        predicted,
        is_comparable,
    };
    vec![
        figure(
            "peak allocated",
            extremes.allocated,
            Some((torch_allocated.low, torch_allocated.high)),
            true,
        ),
        figure("peak reserved", extremes.reserved, Some((torch_reserved, torch_reserved)), false),
        figure("whole GPU, between peaks", readings.gpu_used, Some((gpu_used, gpu_used)), false),
        figure(
            "engine weights",
            readings.engine_weights,
            engine.map(|(low, high)| ordered(low.weights.shard, high.weights.shard)),
            true,
        ),
        figure(
            "engine KV pool",
            readings.engine_kv,
            engine.map(|(low, high)| ordered(low.kv, high.kv)),
            true,
        ),
        figure("engine CUDA graphs", readings.engine_graphs, None, false),
        figure("GPU while the engine sleeps", readings.used_while_asleep, None, false),
        figure(
            "node, with all its processes",
            extremes.host_used,
            Some((ran.report.low.host.bytes, ran.report.high.host.bytes)),
            false,
        ),
    ]
}

fn range((low, high): (Bytes, Bytes)) -> String {
    let [low, high] = [low, high].map(|size| size.to_string());
    if low == high { low } else { format!("{low} to {high}") }
}

pub(super) fn rows(log: &LoggedRun, ran: &Assessment) -> Vec<Row> {
    let outcome = match (&log.failure, log.steps_done()) {
        (Some(_), _) => "died".to_owned(),
        _ if log.other_error().is_some() => "another error".to_owned(),
        (None, Some(1)) => "ran 1 step".to_owned(),
        (None, Some(steps @ 2..)) => format!("ran {steps} steps"),
        (None, _) if log.extremes.mean_tokens().is_some() => "ran".to_owned(),
        (None, _) => "no step".to_owned(),
    };
    let mut rows =
        vec![Row { name: "outcome", observed: outcome, predicted: ran.verdict.to_string() }];
    let extremes = &log.extremes;
    let lengths = [
        (
            if extremes.has_mean_prompt { "mean tokens" } else { "mean response" },
            extremes.mean_tokens(),
        ),
        (
            if extremes.has_longest_prompt() { "most tokens" } else { "longest response" },
            extremes.max_tokens(),
        ),
    ];
    for (name, tokens) in lengths {
        rows.extend(tokens.map(|it| Row {
            name,
            observed: it.to_string(),
            predicted: String::new(),
        }));
    }
    for Figure { name, observed, predicted, .. } in figures(log, ran) {
        let predicted = predicted.map(range).unwrap_or_default();
        rows.extend(observed.map(|it| Row { name, observed: it.to_string(), predicted }));
    }
    rows
}

/// The main figures of a run that has taken a step, in a line.
pub(super) fn observed_alone(log: &LoggedRun) -> Option<String> {
    let extremes = &log.extremes;
    let figures = [
        log.steps_done().filter(|steps| *steps > 0).map(|step| format!("step {step} completed")),
        extremes.mean_tokens().map(|tokens| format!("a mean length of {tokens}")),
        extremes.max_tokens().map(|tokens| format!("a longest of {tokens}")),
        extremes.allocated.map(|peak| format!("{peak} allocated")),
        extremes.reserved.map(|peak| format!("{peak} reserved")),
    ];
    let figures: Vec<String> = figures.into_iter().flatten().collect();
    (!figures.is_empty()).then(|| format!("{} shows {}", log.path, figures.join(", ")))
}

/// Each way in which the prediction for the run as it was is at odds with the log.
pub(super) fn disagreements(
    log: &LoggedRun,
    ran: &Assessment,
    shortage: Option<&Shortage>,
) -> Vec<String> {
    let mut found = Vec::new();
    found.extend(shortage.and_then(|shortage| missed_death(log, ran, shortage)));
    found.extend(false_alarm(log, ran));
    for figure in figures(log, ran).into_iter().filter(|figure| figure.is_comparable) {
        let Some((observed, (low, high))) = figure.observed.zip(figure.predicted) else { continue };
        let (distance, side) =
            if observed > high { (observed - high, "above") } else { (low - observed, "below") };
        if distance > TOLERANCE_BYTES && distance.0 as f64 > TOLERANCE * observed.0 as f64 {
            let predicted = range((low, high));
            found.push(format!(
                "{}: the log has {observed}, which is {distance} {side} the predicted {predicted}",
                figure.name
            ));
        }
    }
    found
}

/// How far the logged peak is above the high end of its prediction.
pub(super) fn excess(log: &LoggedRun, ran: &Assessment) -> Bytes {
    log.extremes.allocated.unwrap_or_default() - ran.gauges.torch_allocated.high
}

fn missed_death(log: &LoggedRun, ran: &Assessment, shortage: &Shortage) -> Option<String> {
    let failure = log.failure.as_ref()?;
    let cluster = &ran.job.file.cluster;
    let peak = shortage.peak(&ran.report.high)?.bytes;
    let mut findings = ran.report.findings.iter();
    let missed = match failure.kind {
        FailureKind::Killed => return None,
        FailureKind::EngineKv if findings.any(|it| it.violation.exceeds_engine_share()) => {
            return None;
        }
        FailureKind::EngineKv => "it leaves the engine room for its KV pool".to_owned(),
        FailureKind::HostMemory if !peak.fits(cluster.host_memory.map(|it| it.0)) => return None,
        FailureKind::HostMemory => format!("it counts only {peak} of models' state on a node"),
        _ if peak > cluster.gpu_memory.0 || findings.any(|it| Some(it.phase) == failure.phase) => {
            return None;
        }
        _ => format!("it has at most {peak} there, which fits {}", cluster.gpu_memory.0),
    };
    Some(format!("the run died, and the prediction missed that: {missed}"))
}

/// Why the log's run cannot be of the version of `predicted`. Whatever depends on the GPU's size
/// counts only if the log gives that, since a flag may be asking about another GPU.
pub(super) fn contradiction(log: &LoggedRun, predicted: &Prediction) -> Option<String> {
    let steps = log.steps_done().filter(|steps| *steps > 0)?;
    if predicted.is_refused {
        return Some("the framework would have refused its settings".into());
    }
    log.capacity()?;
    let died_in = log.failure.as_ref().and_then(|failure| failure.phase);
    let first = predicted.report.findings.iter().find(|it| it.severity == Severity::Error);
    if first.is_some_and(|first| first.mark.step < steps && Some(first.phase) != died_in) {
        return Some(format!("it would not have completed {steps} steps"));
    }
    let logged = log.extremes.allocated?;
    let least = Gauges::of(&predicted.job).ok()?.torch_allocated.low;
    let is_too_small = (logged.0 as f64) < TOO_SMALL * least.0 as f64;
    is_too_small
        .then(|| format!("it would have logged a peak of at least {least}, and not {logged}"))
}

/// A predicted failure that the run got past.
pub(super) fn false_alarm(log: &LoggedRun, ran: &Assessment) -> Option<String> {
    let steps = log.steps_done().filter(|steps| *steps > 0)?;
    if ran.versions.first().is_none_or(|(_, verdict)| *verdict != Verdict::Fails) {
        return None;
    }
    let died_in = log.failure.as_ref().and_then(|failure| failure.phase);
    let predicted = match ran.report.findings.iter().find(|it| it.severity == Severity::Error) {
        Some(first) if first.mark.step > steps || Some(first.phase) == died_in => return None,
        Some(first) => format!("{} in {}", first.violation.rule, ran.job.names.show(&first.phase)),
        None => format!("{} in init", ran.faults.iter().find(|fault| fault.certain)?.rule),
    };
    let doubt = if log.capacity().is_some() { "" } else { ", or the run had larger GPUs" };
    Some(format!(
        "the prediction is {predicted}, but the run got past that and completed step {steps}; \
         so the prediction is wrong{doubt}"
    ))
}
