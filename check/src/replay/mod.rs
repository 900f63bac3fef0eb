//! Checks a recorded run again, and reports on it as on a schedule.

mod calls;

pub use calls::{Call, Divergence, Ending, Recording, divergence};
use shardlock_core::journal::Replay;
use shardlock_core::{DecodeError, Op, Phase, Traffic, Violation};
use shardlock_job::{Schedule, Section};

use self::calls::Log;
use crate::check::trace::{MOMENTS_MAX, add_traffic, total_traffic};
use crate::check::usage::Running;
use crate::check::{Finding, Mark, Moment, Report, Severity, Usage, Verdict};

/// The first breach of each rule in a journal, its memory, and the traffic of its heaviest step.
///
/// With that comes a timeline of up to a thousand transitions: the first ones, or else those that
/// lead up to the call at position `focus`.
pub fn replay(bytes: &[u8], focus: usize) -> Result<(Report, Vec<Moment>), DecodeError> {
    let phases = phases(&Recording::read(bytes)?);
    let (mut replay, mut log) = (Replay::new(bytes)?, Log::default());
    let start = replay.machine().now().0;
    let (mut usage, mut findings, mut moments) = (Usage::default(), Vec::new(), Vec::new());
    let mut steps: Vec<(u64, Vec<(Phase, Traffic)>)> = Vec::new();
    loop {
        let (before, known) = (replay.machine().unbounded(), log.calls.len());
        let Some(Ok(replayed)) = replay.next() else { break };
        log.add(&replayed);
        let is_it = |call: &&Call| Some(call.mark.transition) == replayed.transition;
        let Some(&Call { mark, .. }) =
            replayed.transition.and_then(|_| log.calls.iter().rfind(is_it))
        else {
            continue;
        };
        let phase = phases.get(mark.at).copied().unwrap_or_default();
        let effects = before.check(mark.transition).ok().filter(|_| log.calls.len() > known);
        let recall = |tick: shardlock_core::Tick| {
            log.committed.get(tick.0.checked_sub(start)? as usize).copied()
        };
        let running = effects.as_ref().map(|effects| Running {
            before: &before,
            effects,
            mark,
            recall: &recall,
        });

        if let Some(violation) = replayed.violation
            && findings.iter().all(|known: &Finding| known.violation.rule != violation.rule)
        {
            let shares = running.as_ref().and_then(|running| running.blamed(violation));
            findings.push(Finding {
                shares: shares.unwrap_or_default(),
                ..Finding::recorded(violation, mark, phase)
            });
        }
        let Some(running) = running else { continue };
        usage.note(phase, &running);
        if steps.last().is_none_or(|(step, _)| *step != mark.step) {
            steps.push((mark.step, Vec::new()));
        }
        steps
            .last_mut()
            .into_iter()
            .for_each(|(_, step)| add_traffic(step, phase, running.effects.traffic()));
        if mark.at < MOMENTS_MAX.max(focus.saturating_add(1)) && mark.at + MOMENTS_MAX > focus {
            moments.push(running.moment(phase));
        }
    }
    // A run with no marks is all one step.
    let heaviest =
        steps.into_iter().max_by_key(|(step, traffic)| (*step > 0, total_traffic(traffic)));
    let verdict = if findings.is_empty() { Verdict::Ok } else { Verdict::Fails };
    let traffic = heaviest.unwrap_or_default().1;
    Ok((
        Report {
            verdict,
            findings,
            warnings: Vec::new(),
            high: usage.clone(),
            low: usage,
            traffic,
        },
        moments,
    ))
}

impl Finding {
    /// An error in a recorded run.
    #[doc(hidden)]
    pub fn recorded(violation: Violation, mark: Mark, phase: Phase) -> Self {
        let (shares, choices) = (Vec::new(), Vec::new());
        Self { severity: Severity::Error, violation, mark, phase, shares, cause: None, choices }
    }
}

/// The phase that each call counts towards.
pub fn phases(recording: &Recording) -> Vec<Phase> {
    let steps = recording.calls.chunk_by(|a, b| a.mark.step == b.mark.step);
    let of_step = |calls: &[Call]| {
        let ops: Vec<Op> = calls.iter().map(|call| Op::Do(call.mark.transition)).collect();
        let section = calls.first().map_or(Section::Init, |call| call.mark.section());
        Schedule { init: ops.clone(), step: ops }.phases(section, recording.machine.spec())
    };
    steps.flat_map(of_step).collect()
}
