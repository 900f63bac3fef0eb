//! Runs an example on two ranks, for the rules that only a running job can break.

use shardlock_core::{Machine, Observed, PoolId, Transition, Violation, Vote};
use shardlock_job::{End, Job, JobError, Schedule};

use crate::walk::Walk;

/// Init and two steps: the second is the first with optimizer state.
const LAST_STEP: u64 = 2;

/// The first violation under the faults that the comments in `text` describe.
pub(super) fn first_violation(
    job: &Job,
    schedule: &Schedule,
    text: &str,
) -> Result<Option<(u64, Transition, Violation)>, JobError> {
    let fault = |before: &str, after: &str| {
        let words = text.lines().find_map(|line| {
            line.strip_prefix("# At run time, ")?.strip_prefix(before)?.strip_suffix(after)
        });
        let parsed = words.map(|words| job.names.parse(words)).transpose();
        parsed.map_err(|error| JobError::new(error.to_string()))
    };
    let (leaking, skipped) = (fault("`", "` frees nothing.")?, fault("rank 1 skips `", "`.")?);
    let first = transitions(job.machine(End::Low), schedule);
    let second = first.iter().map(|&(_, it)| it).filter(|&it| Some(it) != skipped);
    let mut ranks = [(); 2].map(|()| job.machine(End::Low).clone());
    Ok(first.iter().zip(second).find_map(|(&(step, own), other)| {
        let [zero, one] = &mut ranks;
        let outcome = Vote::tally([zero.vote(own), one.vote(other)])
            .and_then(|()| carry_out(zero, own, Some(own) == leaking))
            .and_then(|()| carry_out(one, other, false));
        Some((step, own, outcome.err()?))
    }))
}

/// What a rank runs, with its steps, if it enters no `maybe` block.
fn transitions(start: &Machine, schedule: &Schedule) -> Vec<(u64, Transition)> {
    let (mut machine, mut all) = (start.clone(), Vec::new());
    let mut walk = Walk::new(schedule, 0..=LAST_STEP);
    // The check has passed, so neither the blocks nor a transition can be refused.
    while let Ok(Some(mark)) = walk.next(&machine) {
        all.extend(machine.apply(mark.transition).is_ok().then_some((mark.step, mark.transition)));
    }
    all
}

fn carry_out(machine: &mut Machine, transition: Transition, leaks: bool) -> Result<(), Violation> {
    let pool = PoolId(0);
    let before = machine.gpu_bytes(pool);
    let ticket = machine.begin(transition)?;
    let after = ticket.effects().gpu_peak(pool);
    let observed = if leaks { Observed::Card { pool, before, after } } else { Observed::Nothing };
    machine.commit(ticket, observed)
}
