//! The report of `explore`: each order in words, and as a job file.

use std::fs;
use std::path::Path;

use serde::Serialize;
use shardlock_core::{Block, Bytes, Op};
use shardlock_job::{End, Job, Schedule};

use super::{CheckedJob, ScheduleReport};
use crate::{Breach, Exploration, Order, Variation, Verdict, seconds};

/// What a search of other orders found. Its counts are of distinct orders.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ExploreReport {
    /// Of the order as given.
    pub verdict: Verdict,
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
    /// How many have too many ways to run to be checked.
    pub undecided: usize,
    /// The safe order that spends least time on the host link.
    pub cheapest: Option<CheapestReport>,
    /// One for each rule that some order breaks.
    pub counterexamples: Vec<CounterexampleReport>,
}

/// The cheapest safe order that was found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheapestReport {
    /// The changes that lead to it from the given order.
    pub changes: Vec<String>,
    /// What one rank's host link carries in an ordinary step.
    pub moved_bytes_per_step: Bytes,
    /// How long that takes.
    pub moved_seconds_per_step: f64,
    /// The order.
    pub schedule: ScheduleReport,
    /// The text of a job file with that order.
    pub job: String,
}

/// The orders that break one rule.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CounterexampleReport {
    /// The rule's name.
    pub rule: &'static str,
    /// How many orders break it.
    pub orders: usize,
    /// The changes that lead to the nearest of them.
    pub changes: Vec<String>,
    /// The transition that is refused once that order has been shrunk.
    pub transition: Option<String>,
    /// The step that it is refused in.
    pub step: Option<u64>,
    /// How it breaks the rule.
    pub message: Option<String>,
    /// The text of a job file with the shrunk order.
    pub job: Option<String>,
}

impl ExploreReport {
    /// The first line of every job file in a report.
    pub const FILE_HEADING: &str = "# Written by `shardlock explore`.";

    /// The report on what was `found` around the order of `given`, whose job file is in `folder`.
    pub fn new(given: &CheckedJob, found: &Exploration, folder: &Path) -> Self {
        let cheapest = found.cheapest.as_ref().map(|(order, traffic)| {
            let changes = changes(given, order);
            let about =
                format!("The cheapest safe order that was found: {}", Self::order(&changes));
            CheapestReport {
                changes,
                moved_bytes_per_step: traffic.total(),
                moved_seconds_per_step: seconds(&given.job, *traffic),
                schedule: given.view().schedule(&order.schedule),
                job: job_file(&given.job, &order.schedule, &about, folder),
            }
        });
        let counterexamples = found.breaches.iter().map(|it| counterexample(given, it, folder));
        Self {
            verdict: given.report.verdict,
            orders: found.orders,
            exhaustive_changes: found.exhaustive_changes,
            sampled: found.sampled,
            safe: found.safe,
            at_risk: found.at_risk,
            undecided: found.undecided,
            cheapest,
            counterexamples: counterexamples.collect(),
        }
    }

    /// Names the order that a report's `changes` lead to.
    pub fn order(changes: &[String]) -> String {
        if changes.is_empty() {
            return "the order as given".to_owned();
        }
        format!("the order where you {}", changes.join(", then "))
    }
}

fn counterexample(given: &CheckedJob, breach: &Breach, folder: &Path) -> CounterexampleReport {
    let names = &given.job.names;
    let changes = changes(given, &breach.nearest);
    let about = format!("Breaks {}. Shrunk from {}", breach.rule, ExploreReport::order(&changes));
    let shrunk = breach.counterexample.as_ref();
    let finding = shrunk.map(|(_, finding)| finding);
    let schedule = shrunk.and_then(|(job, _)| job.schedule.as_ref());
    CounterexampleReport {
        rule: breach.rule.name(),
        orders: breach.orders,
        changes,
        transition: finding.map(|finding| names.show(&finding.mark.transition).to_string()),
        step: finding.map(|finding| finding.mark.step),
        message: finding.map(|finding| names.show(&finding.violation).to_string()),
        job: schedule.map(|schedule| job_file(&given.job, schedule, &about, folder)),
    }
}

/// `job` with another schedule, as a file that reads the same from any folder.
fn job_file(job: &Job, schedule: &Schedule, about: &str, folder: &Path) -> String {
    let mut file = job.file.clone();
    file.schedule = schedule.table(job.spec(End::Low), &job.names);
    file.schedule.tolerate.clone_from(&job.file.schedule.tolerate);
    for source in file.models.values_mut().filter_map(|model| model.source.as_mut()) {
        let places = [folder.join(source.trim()), source.trim().into()];
        if let Some(path) = places.iter().find_map(|path| fs::canonicalize(path).ok()) {
            *source = path.display().to_string();
        }
    }
    format!("{}\n# {about}.\n\n{file}", ExploreReport::FILE_HEADING)
}

fn changes(given: &CheckedJob, order: &Order) -> Vec<String> {
    let mut schedule = given.schedule.clone();
    let mut changes = Vec::new();
    for &variation in &order.variations {
        let before = schedule.clone();
        variation.apply(&mut schedule);
        changes.push(describe(&given.job, variation, &before, &schedule));
    }
    changes
}

fn describe(job: &Job, variation: Variation, before: &Schedule, after: &Schedule) -> String {
    let item = |op: &Op| match op {
        Op::Do(transition) => format!("`{}`", job.names.show(transition)),
        Op::Begin(Block::Maybe) => "a `maybe` block".to_owned(),
        Op::Begin(_) => "a block".to_owned(),
        Op::End => "the end of a block".to_owned(),
    };
    let (verb, section, at, ops) = match variation {
        Variation::Drop { section, at } => ("drop", section, at, before.ops(section)),
        Variation::Shift { section, to, .. } => ("move", section, to, after.ops(section)),
        Variation::Insert { section, at, .. } => ("insert", section, at, after.ops(section)),
    };
    let place = match (ops.get(at + 1), variation) {
        (Some(next), _) => format!("before {} in", item(next)),
        (None, Variation::Shift { .. }) => "to the end of".to_owned(),
        (None, _) => "at the end of".to_owned(),
    };
    format!("{verb} {} {place} {}", ops.get(at).map(item).unwrap_or_default(), section.name())
}
