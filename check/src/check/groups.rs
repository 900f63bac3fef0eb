//! Checks one schedule on every group of ranks, and puts the results together.
//!
//! A job has a machine for each class of rank, and one for each node whose host memory no class's
//! machine sees in full. None depends on another, so each is searched on its own.

use std::cmp::Reverse;

use shardlock_core::{Bytes, Facts, Rule};
use shardlock_job::{End, GroupKind, Job, RankGroup, Schedule};

use super::search::{self, Refused, SearchResult};
use super::{CheckError, Finding};

/// The classes of rank, of which there is at least one.
pub(crate) fn classes(job: &Job) -> impl Iterator<Item = &RankGroup> {
    job.groups().iter().filter(|group| group.kind() == GroupKind::Class)
}

/// What to call a group in a report on its GPUs or its host. Where all are alike, nothing.
pub(crate) fn label(job: &Job, group: &RankGroup, is_of_host: bool) -> Option<String> {
    let is_told_apart = match group.kind() {
        GroupKind::Class => classes(job).count() > 1,
        _ => is_of_host,
    };
    is_told_apart.then(|| group.name().to_owned())
}

/// Whether anything about the job is uncertain.
pub(crate) fn has_two_ends(job: &Job) -> bool {
    job.groups().iter().any(|group| group.spec(End::Low) != group.spec(End::High))
}

/// The highest peaks of any group, and the earliest breach of each rule.
pub(crate) fn search(job: &Job, end: End, schedule: &Schedule) -> Result<SearchResult, CheckError> {
    if let [only] = job.groups() {
        return search::run(job, end, only.machine(end), schedule);
    }
    let mut all = SearchResult::default();
    for group in job.groups() {
        let found = search::run(job, end, group.machine(end), schedule)?;
        all.transitions += found.transitions;
        all.usage.host.raise(found.usage.host, label(job, group, true));
        if group.kind() == GroupKind::Class {
            if classes(job).count() > 1 {
                all.usage.classes.push(found.usage.phases.clone());
            }
            all.usage.raise_phases(found.usage.phases, &label(job, group, false));
        }
        for mut refused in found.refusals {
            let is_of_host = refused.finding.violation.rule == Rule::HostOverBudget;
            if is_of_host || group.kind() == GroupKind::Class {
                refused.finding.group = label(job, group, is_of_host);
                all.refusals.push(refused);
            }
        }
    }
    all.refusals = earliest_of_each_kind(all.refusals, classes(job).count());
    Ok(all)
}

/// Keeps one refusal for each rule, and for a GPU's budget one for each phase, since classes that
/// overflow in different phases need different fixes. Of two at one place, the larger breach stays.
fn earliest_of_each_kind(mut refusals: Vec<Refused>, classes: usize) -> Vec<Refused> {
    refusals.sort_by_key(|Refused { finding, .. }| {
        (finding.mark.step, finding.mark.at, Reverse(excess(finding)))
    });
    let mut kept: Vec<(Refused, usize)> = Vec::new();
    for refused in refusals {
        let new = &refused.finding;
        let is_same_kind = |known: &Finding| {
            known.violation.rule == new.violation.rule
                && (new.violation.rule != Rule::GpuOverBudget || known.phase == new.phase)
        };
        match kept.iter_mut().find(|(known, _)| is_same_kind(&known.finding)) {
            None => kept.push((refused, 1)),
            Some((Refused { finding: known, .. }, alike)) => {
                if known.violation == new.violation && known.mark == new.mark {
                    *alike += 1;
                }
            }
        }
    }
    for (Refused { finding, .. }, alike) in &mut kept {
        // What every class refuses alike is the schedule's fault, and no class's.
        if *alike >= classes && finding.violation.rule != Rule::HostOverBudget {
            finding.group = None;
        }
    }
    kept.into_iter().map(|(refused, _)| refused).collect()
}

fn excess(finding: &Finding) -> Bytes {
    match finding.violation.facts {
        Facts::Budget { needed, capacity, .. } => needed - capacity,
        _ => Bytes::ZERO,
    }
}
