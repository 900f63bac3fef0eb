//! What a run's moves cost, and what the scheduler would have moved for the same work.

use std::ops::Range;

use shardlock_core::{Bytes, PlanOptions, Scheduler, Spec, Transition};

use super::calls::{Call, Ending, Recording};

/// The moves of a run's last whole training step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MoveCosts {
    pub(crate) moved: Bytes,
    /// `None` if no move of the run was timed.
    pub(crate) seconds: Option<f64>,
    /// `None` if the GPU's size is unknown, or the scheduler finds no plan.
    pub(crate) planned: Option<Bytes>,
}

impl MoveCosts {
    /// `moved` is what each call sent over the host link.
    pub(super) fn of(recording: &Recording, moved: &[Bytes]) -> Option<Self> {
        let spec = recording.machine.spec();
        let step = last_whole_step(&recording.calls)?;
        // What work itself streams is the same under any plan.
        let copies = recording.calls.iter().zip(moved).filter(|&(call, &bytes)| {
            bytes > Bytes::ZERO && call.mark.transition.phase(spec).is_none()
        });

        let (mut timed_bytes, mut timed_seconds) = (0.0, 0.0);
        for (call, bytes) in copies.clone() {
            if let Some(seconds) = call.seconds() {
                timed_bytes += bytes.0 as f64;
                timed_seconds += seconds;
            }
        }
        // A move that was only noticed afterwards is taken to be as fast as those that were timed.
        let seconds_per_byte = (timed_bytes > 0.0).then(|| timed_seconds / timed_bytes);
        let copies = copies.filter(|(call, _)| step.contains(&call.mark.at));
        let seconds = copies.clone().try_fold(0.0, |so_far, (call, bytes)| {
            Some(so_far + call.seconds().or(Some(seconds_per_byte? * bytes.0 as f64))?)
        });
        Some(Self {
            moved: copies.map(|(_, &bytes)| bytes).sum(),
            seconds,
            planned: planned(recording, recording.calls.get(step)?),
        })
    }

    /// The seconds that the plan would have saved, at the speed that the run's moves had.
    pub(crate) fn saved_seconds(&self) -> Option<f64> {
        let needless = self.moved - self.planned?;
        Some(self.seconds? * needless.0 as f64 / self.moved.0.max(1) as f64)
    }
}

/// The calls from just after one training step's last update to the end of the next one's.
///
/// Updates with a generation after them end a step. A run with fewer than two of those, such as
/// DPO, has a step for each update of the model that it updated last.
fn last_whole_step(calls: &[Call]) -> Option<Range<usize>> {
    let mut updates = Vec::new();
    let mut ends = Vec::new();
    for call in calls.iter().filter(|call| call.ending == Ending::Done) {
        match (call.mark.transition, updates.last()) {
            (Transition::Step(model), _) => updates.push((model, call.mark.at)),
            (Transition::Generate(_) | Transition::GenerateAsync(_), Some(&(_, at)))
                if ends.last() != Some(&at) =>
            {
                ends.push(at)
            }
            _ => {}
        }
    }
    if ends.len() < 2 {
        let &(last_model, last) = updates.last()?;
        match ends.first() {
            // A run of two steps, of which the second is followed by nothing.
            Some(&first) if first < last => ends.push(last),
            _ => ends = updates.iter().filter(|it| it.0 == last_model).map(|it| it.1).collect(),
        }
    }
    let &[start, end] = ends.last_chunk()?;
    Some(start + 1..end + 1)
}

/// What the scheduler moves in each lap of the work of `step`, with the sizes that the run ended on.
fn planned(recording: &Recording, step: &[Call]) -> Option<Bytes> {
    let mut spec = recording.machine.spec().clone();
    for pool in &mut spec.pools {
        pool.capacity = Some(pool.capacity.or(recording.seen.gpu_size)?);
    }
    let (cycle, options) = cycle(step, &spec);
    let mut machine = (*recording.machine).clone();
    machine.abandon();
    machine.revise(spec).ok()?;
    Some(Scheduler::plan(&machine, &cycle, &options).ok()?.traffic().total())
}

/// Each piece of work once, in the order of its first run.
///
/// Micro-batches and mini-batches come back to earlier work, so nothing may move between the two
/// ends of such a loop. For `generate, backward, step, backward, step` the cycle is `generate,
/// backward, step`, with no move allowed between the last two.
fn cycle(step: &[Call], spec: &Spec) -> (Vec<Transition>, PlanOptions) {
    let mut cycle = Vec::new();
    let mut options = PlanOptions::default();
    for call in step.iter().filter(|call| call.ending == Ending::Done) {
        let work = call.mark.transition;
        let is_occasional = matches!(work, Transition::Save { .. } | Transition::Resume(_));
        if work.phase(spec).is_none() || is_occasional {
            continue;
        }
        let Some(first) = cycle.iter().position(|&known| known == work) else {
            cycle.push(work);
            continue;
        };
        for slot in first + 1..cycle.len().min(u64::BITS as usize) {
            options.unbroken |= 1 << slot;
        }
    }
    (cycle, options)
}
