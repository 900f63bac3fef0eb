//! Checks a recorded run again, and reports on it as on a schedule.

mod calls;
mod divergence;
mod moves;

pub use calls::Recording;
pub(crate) use calls::{Call, Ending, Exhaustion, Peaks};
pub(crate) use divergence::{Divergence, divergence, groups};
pub(crate) use moves::MoveCosts;
use shardlock_core::journal::Replay;
use shardlock_core::{Bytes, DecodeError, Tick};

use self::calls::CallLog;
use crate::check::trace::{MOMENTS_MAX, StepTraffic, add_traffic, total_traffic};
use crate::check::usage::Running;
use crate::{Finding, Moment, Report, Usage, Verdict};

/// One journal, checked again.
pub(crate) struct Rerun {
    /// The first breach of each rule, its memory, and the traffic of its heaviest step.
    pub(crate) report: Report,
    /// Up to a thousand transitions: the first ones, or else those that lead up to the focus.
    pub(crate) moments: Vec<Moment>,
    pub(crate) moves: Option<MoveCosts>,
}

/// `focus` is the position of a call that the timeline has to show.
pub(crate) fn replay(bytes: &[u8], focus: usize) -> Result<Rerun, DecodeError> {
    let recording = Recording::read(bytes)?;
    let phases = recording.phases();
    let timeline_end = MOMENTS_MAX.max(focus.saturating_add(1));
    let timeline = timeline_end - MOMENTS_MAX..timeline_end;

    let mut replay = Replay::new(bytes)?;
    let first_tick = replay.machine().now().0;
    let mut log = CallLog::default();
    let mut usage = Usage::default();
    let mut findings: Vec<Finding> = Vec::new();
    let mut moments = Vec::new();
    let mut steps: Vec<(u64, StepTraffic)> = Vec::new();
    let mut moved = vec![Bytes::ZERO; recording.calls.len()];
    loop {
        let before = replay.machine().unbounded();
        let calls_before = log.calls.len();
        let Some(Ok(replayed)) = replay.next() else { break };
        log.add(&replayed);
        let Some(mark) = replayed.transition.and_then(|it| log.latest(it)) else { continue };
        let phase = phases.get(mark.at).copied().unwrap_or_default();

        // Memory is counted at the record that begins a call, and not again at the one that ends it.
        let is_new_call = log.calls.len() > calls_before;
        let effects = before.check(mark.transition).ok().filter(|_| is_new_call);
        let recall =
            |tick: Tick| log.committed.get(tick.0.checked_sub(first_tick)? as usize).copied();
        let running = effects.as_ref().map(|effects| Running {
            before: &before,
            effects,
            mark,
            sizing: None,
            recall: &recall,
        });

        if let Some(violation) = replayed.violation
            && findings.iter().all(|known| known.violation.rule != violation.rule)
        {
            let shares = running.as_ref().and_then(|running| running.blamed(violation));
            let shares = shares.unwrap_or_default();
            findings.push(Finding { shares, ..recording.finding(violation, mark) });
        }
        let Some(running) = running else { continue };
        usage.note(phase, &running);
        let traffic = running.effects.traffic();
        if let Some(bytes) = moved.get_mut(mark.at) {
            *bytes = traffic.total();
        }
        match steps.last_mut() {
            Some((step, so_far)) if *step == mark.step => add_traffic(so_far, phase, traffic),
            _ => steps.push((mark.step, vec![(phase, traffic)])),
        }
        if timeline.contains(&mark.at) {
            moments.push(running.moment(phase));
        }
    }
    // Init counts only where the journal marks no steps.
    let heaviest =
        steps.into_iter().max_by_key(|(step, traffic)| (*step > 0, total_traffic(traffic)));
    let report = Report {
        verdict: if findings.is_empty() { Verdict::Ok } else { Verdict::Fails },
        findings,
        warnings: Vec::new(),
        low: usage.clone(),
        high: usage,
        traffic: heaviest.unwrap_or_default().1,
    };
    Ok(Rerun { report, moments, moves: MoveCosts::of(&recording, &moved) })
}
