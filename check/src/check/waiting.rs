//! The seconds that compute waits for the host link, when moves run beside work.

use std::collections::HashMap;
use std::ops::ControlFlow;

use shardlock_core::{Bytes, Effects, Machine, PartId, SaveMode, Transition};
use shardlock_job::{End, Job, Schedule};

use super::trace::{FIRST_STEADY_STEP, STEADY_STEPS, run};
use super::{CheckError, groups};

/// How long an ordinary step waits for moves and saves, on the class of rank that waits longest.
///
/// Each direction of the link carries one copy at a time. Work takes what the job's `[seconds]` say.
pub fn waited_seconds(job: &Job, schedule: &Schedule) -> Result<f64, CheckError> {
    groups::classes(job).try_fold(0.0_f64, |longest, class| {
        Ok(longest.max(waited_on(job, class.machine(End::Low), schedule)?))
    })
}

/// That of the lightest step once steps repeat, as for traffic.
fn waited_on(job: &Job, start: &Machine, schedule: &Schedule) -> Result<f64, CheckError> {
    let mut machines = [start.unbounded()];
    let mut clock = Clock::default();
    let mut least: Option<f64> = None;
    for step in 0..FIRST_STEADY_STEP + STEADY_STEPS {
        clock.waited = 0.0;
        let flow =
            run(job, &mut machines, schedule, step..=step, |machines, effects, _, times| {
                for (machine, effects) in machines.iter().zip(effects) {
                    clock.advance(job, machine, effects, times as f64);
                }
                ControlFlow::Continue(())
            })?;
        if flow.is_break() {
            break;
        }
        if step >= FIRST_STEADY_STEP {
            least = Some(least.map_or(clock.waited, |least| least.min(clock.waited)));
        }
    }
    Ok(least.unwrap_or_default())
}

#[derive(Default)]
struct Clock {
    now: f64,
    waited: f64,
    /// When each direction of the link is next free.
    up: f64,
    down: f64,
    /// When each copy in the background ends.
    arrivals: HashMap<PartId, f64>,
    /// What an onload in chunks could have sent beside the transition just before it.
    beside: f64,
}

impl Clock {
    /// Runs a transition that stands for `times` of its kind.
    fn advance(&mut self, job: &Job, machine: &Machine, effects: &Effects, times: f64) {
        let (transition, changes, start) = (effects.transition(), effects.changes(), self.now);
        let spec = machine.spec();
        let time = |bytes: Bytes, rate: Bytes| bytes.0 as f64 / rate.0 as f64;
        let mut up = time(effects.traffic().up, job.upload_rate);
        let mut down = time(effects.traffic().down, job.download_rate);
        let is_save = matches!(transition, Transition::Save { .. });
        if transition.phase(spec).is_some() && !is_save {
            // What work streams is a part of its own time.
            (up, down) = (0.0, 0.0);
        }
        let is_background = matches!(transition, Transition::Save { mode: SaveMode::Async, .. })
            || changes.iter().any(|it| it.from.pending.is_none() && it.to.pending.is_some());
        let is_in_chunks = !is_background
            && transition.phase(spec).is_none()
            && changes.iter().any(|it| spec.moves_in_chunks(it.part));
        let beside = std::mem::replace(&mut self.beside, if is_in_chunks { down } else { 0.0 });
        if is_in_chunks && up > 0.0 {
            // The first chunk's memory has to be emptied first.
            let chunk = spec.pools.iter().map(|pool| pool.chunk()).max().unwrap_or_default();
            up -= up.min(beside - time(chunk, job.download_rate)).max(0.0);
        }

        let mut end = start;
        for (link, time) in [(&mut self.up, up), (&mut self.down, down)] {
            if time > 0.0 {
                *link = link.max(start) + time;
                end = end.max(*link);
            }
        }
        if is_background {
            self.arrivals.extend(changes.iter().map(|change| (change.part, end)));
        } else {
            let arrivals = changes.iter().filter_map(|change| self.arrivals.remove(&change.part));
            let wait = (arrivals.fold(end, f64::max) - start) * times;
            self.waited += wait;
            self.now += wait;
        }
        self.now += job.seconds_of(transition) * times;
    }
}
