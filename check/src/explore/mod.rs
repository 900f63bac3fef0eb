//! Tries other orders of a schedule's offload and sharding moves.
//!
//! Insertions make the orders endless, so they are taken by how many changes away they are: all of
//! those one away, then all of those two away, for as long as that is affordable, and then a sample.

mod edits;
mod shrink;

use std::collections::HashSet;
use std::ops::ControlFlow;

pub use edits::Variation;
use shardlock_core::{Rule, Traffic, Transition};
use shardlock_job::{End, Job, Schedule};
use shardlock_simulator::ChoiceSource;

use self::edits::Variations;
use crate::walk::walk;
use crate::{CheckError, Finding, Severity, Verdict, check, seconds};

/// The most items in a schedule that is explored. Those of real frameworks have under a hundred.
const ITEMS_MAX: usize = 500;
/// Most unsafe orders show by the second step, when the optimizer's state exists.
const QUICK_STEPS: u64 = 2;

/// How far to search.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach {
    /// The most changes in one order.
    pub changes: u32,
    /// The most orders to try.
    pub orders: usize,
    /// Chooses the sample.
    pub seed: u64,
}

/// What a search found. Its counts are of distinct orders, the given one among them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Exploration {
    /// How many were tried.
    pub orders: usize,
    /// Every order with up to this many changes is among them.
    pub exhaustive_changes: u32,
    /// How many were drawn by seed from beyond that.
    pub sampled: usize,
    /// How many pass at both ends.
    pub safe: usize,
    /// How many pass at the low end only.
    pub at_risk: usize,
    /// How many have too many ways to run for [`check`].
    pub undecided: usize,
    /// The safe order whose ordinary step spends least time on the host link, and what it moves.
    pub cheapest: Option<(Order, Traffic)>,
    /// The rules that the others break, in the order of the table.
    pub breaches: Vec<Breach>,
}

/// A schedule, and how it came from the given one.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Order {
    /// The changes, in turn.
    pub variations: Vec<Variation>,
    /// The result.
    pub schedule: Schedule,
}

/// The orders that fail under one rule.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Breach {
    /// The rule.
    pub rule: Rule,
    /// How many there are.
    pub orders: usize,
    /// The first of them that was found, so one of the nearest.
    pub nearest: Order,
    /// The job with that order shrunk, and the first finding that [`check`] gives for it.
    pub counterexample: Option<(Job, Finding)>,
}

/// Why a schedule could not be explored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message documents its variant")]
pub enum ExploreError {
    #[error("the schedule has more than {ITEMS_MAX} items; write what repeats as a `repeat` block")]
    TooLong,
    #[error(transparent)]
    Check(#[from] CheckError),
}

/// Drops, shifts and inserts moves in `schedule`, and judges each order as [`check`] does.
pub fn explore(job: &Job, schedule: &Schedule, reach: Reach) -> Result<Exploration, ExploreError> {
    if schedule.init.len() + schedule.step.len() > ITEMS_MAX {
        return Err(ExploreError::TooLong);
    }
    check(job, schedule)?;
    let moves = edits::vocabulary(job.spec(End::Low));
    let mut search = OrderSearch {
        job,
        given: schedule,
        moves,
        seen: HashSet::new(),
        found: Exploration::default(),
    };
    search.seen.insert(schedule.fingerprint());
    search.judge(Vec::new());

    let mut frontier = vec![Vec::new()];
    while search.found.exhaustive_changes < reach.changes {
        let Some(next) = search.neighbours(&frontier, reach.orders) else {
            search.sample(reach);
            break;
        };
        for variations in &next {
            search.judge(variations.clone());
        }
        search.found.exhaustive_changes += 1;
        frontier = next;
    }
    let mut found = search.found;
    found.breaches.sort_by_key(|breach| breach.rule);
    for breach in &mut found.breaches {
        breach.counterexample = shrink::shrink(job, breach.nearest.schedule.clone());
    }
    Ok(found)
}

struct OrderSearch<'a> {
    job: &'a Job,
    given: &'a Schedule,
    moves: Vec<Transition>,
    seen: HashSet<u64>,
    found: Exploration,
}

impl OrderSearch<'_> {
    /// Every new order that is one change from `frontier`, unless that makes more than `most` in all.
    fn neighbours(
        &mut self,
        frontier: &[Vec<Variation>],
        most: usize,
    ) -> Option<Vec<Vec<Variation>>> {
        let mut seen = self.seen.clone();
        let mut next = Vec::new();
        for variations in frontier {
            let schedule = self.varied(variations);
            for variation in Variations::of(&schedule, &self.moves).all() {
                let mut neighbour = schedule.clone();
                variation.apply(&mut neighbour);
                if seen.insert(neighbour.fingerprint()) {
                    next.push([variations, &[variation][..]].concat());
                }
                if seen.len() > most {
                    return None;
                }
            }
        }
        self.seen = seen;
        Some(next)
    }

    fn sample(&mut self, reach: Reach) {
        let mut choices = ChoiceSource::seeded(reach.seed);
        let done = self.found.exhaustive_changes;
        // Late draws mostly repeat when the budget nearly covers all orders.
        for _ in 0..reach.orders.saturating_mul(4) {
            if self.found.orders >= reach.orders {
                break;
            }
            let mut variations = Vec::new();
            let mut schedule = self.given.clone();
            // More changes than were tried exhaustively, and at most as many as were asked for.
            let changes = u64::from(done) + 1 + choices.below((reach.changes - done).into());
            for _ in 0..changes {
                if let Some(variation) = Variations::of(&schedule, &self.moves).draw(&mut choices) {
                    variation.apply(&mut schedule);
                    variations.push(variation);
                }
            }
            if self.seen.insert(schedule.fingerprint()) {
                self.found.sampled += 1;
                self.judge(variations);
            }
        }
    }

    fn judge(&mut self, variations: Vec<Variation>) {
        let order = Order { schedule: self.varied(&variations), variations };
        let job = self.job;
        let found = &mut self.found;
        found.orders += 1;
        // The first order under each rule gets a full check, and later ones only add to its count.
        let quick = quick_refusal(job, &order.schedule);
        if let Some(known) = found.breaches.iter_mut().find(|breach| Some(breach.rule) == quick) {
            known.orders += 1;
            return;
        }
        let Ok(report) = check(job, &order.schedule) else {
            found.undecided += 1;
            return;
        };
        if let Some(first) =
            report.findings.first().filter(|first| first.severity == Severity::Error)
        {
            let rule = first.violation.rule;
            match found.breaches.iter_mut().find(|breach| breach.rule == rule) {
                Some(known) => known.orders += 1,
                None => found.breaches.push(Breach {
                    rule,
                    orders: 1,
                    nearest: order,
                    counterexample: None,
                }),
            }
        } else if report.verdict == Verdict::AtRisk {
            found.at_risk += 1;
        } else {
            found.safe += 1;
            let traffic = report.traffic_per_step();
            let cost = |order: &Order, traffic| (seconds(job, traffic), order.variations.len());
            if found
                .cheapest
                .as_ref()
                .is_none_or(|(best, least)| cost(&order, traffic) < cost(best, *least))
            {
                found.cheapest = Some((order, traffic));
            }
        }
    }

    fn varied(&self, variations: &[Variation]) -> Schedule {
        let mut schedule = self.given.clone();
        for variation in variations {
            variation.apply(&mut schedule);
        }
        schedule
    }
}

/// The first rule broken in the first steps with no `maybe` block, at a fraction of a check's cost.
fn quick_refusal(job: &Job, schedule: &Schedule) -> Option<Rule> {
    let mut machines: Vec<_> = job.groups().iter().map(|it| it.machine(End::Low).clone()).collect();
    let mut broken = None;
    let walked = walk(schedule, 0..=QUICK_STEPS, &mut machines, |machines, mark, _| {
        for machine in machines {
            if let Err(violation) = machine.apply(mark.transition)
                && !job.tolerated.contains(&violation.rule)
            {
                broken = Some(violation.rule);
                return ControlFlow::Break(());
            }
        }
        ControlFlow::Continue(())
    });
    walked.ok().and(broken)
}
