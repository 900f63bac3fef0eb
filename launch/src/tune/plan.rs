//! The changes to a launch with which it fits and loses least time.

use std::cell::OnceCell;

use shardlock_check::Verdict;
use shardlock_check::tune::layout::Goal;
use shardlock_check::tune::{ChangeKind, Search};
use shardlock_core::{Bytes, Rule};
use shardlock_job::{End, Library};

use super::assessment::{Assessment, Change, assess};
use super::matrix::VersionMatrix;
use super::space::LaunchSpace;
use super::timed::{Target, search_timed};
use super::timing::StepTime;
use super::{layout, runs};
use crate::read::Launch;
use crate::recipe::tunables::{Override, merged};
use crate::{Options, Refusal};

/// The part of a step that a placement may add before any other kind of change is considered.
const TOLERABLE: f64 = 0.02;
/// The part of a step that it is worth to serve every version that the launch may be for.
const WORTH_OF_ALL_VERSIONS: f64 = 0.02;
/// The part of a step that it is worth to keep the headroom. A plan that adds more is slow.
const WORTH_OF_HEADROOM: f64 = 0.25;

/// Changes that leave the batches and the results as they are.
pub(super) const SAME_BATCHES: &[ChangeKind] =
    &[ChangeKind::Placement, ChangeKind::Layout, ChangeKind::Fraction];
/// Those, and the size of micro-batches.
pub(super) const ANY_MICRO_BATCHES: &[ChangeKind] =
    &[ChangeKind::Placement, ChangeKind::Layout, ChangeKind::Batch, ChangeKind::Fraction];

/// The quickest way for a launch to fit.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LaunchPlan {
    /// The changes to its settings.
    pub changes: Vec<Change>,
    /// The seconds that each of those adds to a step, if the launch can run without it.
    pub added_seconds: Vec<Option<f64>>,
    /// The versions that lack some of their keys, each with its verdict under the other changes.
    pub other_versions: Vec<(String, Verdict)>,
    /// The launch with them made.
    pub assessment: Assessment,
    /// What one rank's host link carried in a step before them.
    pub moved_before: Bytes,
    /// The time of a step before them, under the newest version.
    pub time_before: StepTime,
    /// The same, with them made.
    pub time: StepTime,
    /// The largest micro-batches and engine fractions that are ok. Any one item can follow the changes.
    pub largest: Vec<Vec<Change>>,
    /// Where the plan is slow, changes in its place that are quicker by smaller micro-batches.
    pub quicker: Option<(Vec<Change>, StepTime)>,
    /// The number of GPUs, if that was searched for.
    pub cluster: Option<FewestGpus>,
}

/// The fewest GPUs on which a launch is ok.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct FewestGpus {
    /// How many.
    pub gpus: u32,
    /// Whether the plan's changes set that number. Otherwise it is the launcher's to set.
    pub is_among_changes: bool,
    /// Where so few keep a trained model or its optimizer on the host, the fewest that need not.
    pub without_streaming: Option<u32>,
}

/// Seeks a fit at the high end with `headroom` to spare, then the shortest step, then the fewest
/// edits. Batch sizes are left alone.
pub fn plan(launch: &Launch, options: &Options, headroom: Bytes) -> Result<LaunchPlan, Refusal> {
    let library = Library::default();
    let (matrix, _) = runs::worst(launch, options, &library)?;
    let planner = Planner::new(launch, &matrix, &library, headroom)?;
    let best = planner.best(SAME_BATCHES, Verdict::AtRisk)?;
    let mut plan = planner.describe(&best)?;
    if planner.added_share(&best) > WORTH_OF_HEADROOM {
        let other = planner.best(ANY_MICRO_BATCHES, Verdict::Ok)?;
        let saved = planner.added_share(&best) - planner.added_share(&other);
        if other.verdict == Verdict::Ok && saved > TOLERABLE {
            plan.quicker = Some((matrix.changes(&other.overrides), other.time));
        }
    }
    Ok(plan)
}

/// Changes, and what `check` says of the launch when they are appended as printed.
#[derive(Clone)]
pub(super) struct Candidate {
    pub overrides: Vec<Override>,
    pub verdict: Verdict,
    has_headroom: bool,
    drops_versions: bool,
    time: StepTime,
}

/// Compares ways to make one launch fit.
pub(super) struct Planner<'p, 'a> {
    launch: &'p Launch,
    matrix: &'p VersionMatrix<'a>,
    library: &'p Library,
    headroom: Bytes,
    time_before: StepTime,
}

impl<'p, 'a> Planner<'p, 'a> {
    /// `matrix` is that of the worst run of `launch`.
    pub(super) fn new(
        launch: &'p Launch,
        matrix: &'p VersionMatrix<'a>,
        library: &'p Library,
        headroom: Bytes,
    ) -> Result<Self, Refusal> {
        Ok(Self { launch, matrix, library, headroom, time_before: matrix.step_time()? })
    }

    /// The best changes of `kinds`, or none. Nothing is sought for a verdict that is worse than
    /// `least`.
    ///
    /// Under Megatron the layout is changed too, where no other change makes the launch ok.
    pub(super) fn best(&self, kinds: &[ChangeKind], least: Verdict) -> Result<Candidate, Refusal> {
        if !layout::is_offered(self.matrix)
            || self.matrix.worst()?.translation.unseen_file.is_some()
        {
            return self.best_in_own_layout(kinds, least);
        }
        let own = OnceCell::new();
        let own = || own.get_or_init(|| self.best_in_own_layout(kinds, least).ok()).clone();
        let search = |end, headroom, may_change| {
            let goal = Goal { end, headroom };
            layout::search(self.matrix, kinds, goal, may_change, |layout| {
                let best = if layout.is_empty() {
                    own()
                } else {
                    self.best_in(layout, kinds, goal.verdict()).ok()
                };
                best.filter(|best| best.verdict <= goal.verdict())
            })
        };
        let mut best = search(End::High, Bytes::ZERO, false)
            .or_else(|| search(End::High, self.headroom, true));
        if self.headroom > Bytes::ZERO {
            best = best.or_else(|| search(End::High, Bytes::ZERO, true));
        }
        if least > Verdict::Ok {
            best = best.or_else(|| search(End::Low, Bytes::ZERO, true));
        }
        best.map_or_else(|| self.judge(Vec::new()), Ok)
    }

    /// `layout`, with the best changes on top of it.
    fn best_in(
        &self,
        layout: Vec<Override>,
        kinds: &[ChangeKind],
        least: Verdict,
    ) -> Result<Candidate, Refusal> {
        let launch = self.appending(&layout);
        let (matrix, _) = runs::worst(&launch, &self.matrix.options, self.library)?;
        let planner = Planner::new(&launch, &matrix, self.library, self.headroom)?;
        self.judge(merged(layout, planner.best_in_own_layout(kinds, least)?.overrides))
    }

    /// The best changes of `kinds`, or none. Only placements are tried for less than `least`.
    ///
    /// The cheapest placement for every version is tried first, since it changes least. Wider searches
    /// follow only while the best so far is not ok, or costs more than they could be worth.
    fn best_in_own_layout(
        &self,
        kinds: &[ChangeKind],
        least: Verdict,
    ) -> Result<Candidate, Refusal> {
        let mut best = self.judge(Vec::new())?;
        if self.matrix.worst()?.translation.unseen_file.is_some() {
            return Ok(best);
        }
        let newest = self.matrix.only_newest();
        let is_narrower = newest.results.len() < self.matrix.results.len();
        let matrices = [Some(self.matrix), is_narrower.then_some(&newest)];
        let searches = [
            (Target::Placement(self.headroom), f64::NEG_INFINITY, Verdict::Ok),
            (Target::Ok(kinds, self.headroom), TOLERABLE, Verdict::Ok),
            (Target::Ok(kinds, Bytes::ZERO), WORTH_OF_HEADROOM + TOLERABLE, Verdict::Ok),
            (Target::AtRisk(kinds), WORTH_OF_HEADROOM + TOLERABLE, Verdict::AtRisk),
        ];
        for (target, tolerated, goal) in searches.into_iter().filter(|(.., goal)| *goal <= least) {
            for (matrix, is_for_all) in matrices.into_iter().flatten().zip([true, false]) {
                let tolerated =
                    if is_for_all { tolerated } else { WORTH_OF_ALL_VERSIONS.max(tolerated) };
                if best.verdict < goal || best.verdict == goal && self.loss(&best) <= tolerated {
                    continue;
                }
                let found = search_timed(matrix, target, self.time_before);
                let Some(Ok(other)) = found.map(|overrides| self.judge(overrides)) else {
                    continue;
                };
                let is_first = is_for_all && matches!(target, Target::Placement(_));
                if is_first && other.verdict <= best.verdict || self.is_better(&other, &best) {
                    best = other;
                }
            }
        }
        Ok(best)
    }

    fn is_better(&self, one: &Candidate, other: &Candidate) -> bool {
        let is_quicker = one.verdict != Verdict::Fails && self.loss(one) < self.loss(other);
        one.verdict < other.verdict || one.verdict == other.verdict && is_quicker
    }

    /// The part of a step that `candidate` adds.
    fn added_share(&self, candidate: &Candidate) -> f64 {
        candidate.time.total() / self.time_before.total().max(f64::MIN_POSITIVE) - 1.0
    }

    /// That, with the worth of what it gives up. Time that it saves makes up for none of this.
    fn loss(&self, candidate: &Candidate) -> f64 {
        let mut loss = self.added_share(candidate).max(0.0);
        if !candidate.has_headroom {
            loss += WORTH_OF_HEADROOM;
        }
        if candidate.drops_versions {
            loss += WORTH_OF_ALL_VERSIONS;
        }
        loss
    }

    fn appending(&self, overrides: &[Override]) -> Launch {
        self.launch.appending(&self.matrix.arguments(overrides))
    }

    fn judge(&self, overrides: Vec<Override>) -> Result<Candidate, Refusal> {
        let launch = self.appending(&overrides);
        let (after, _) = runs::worst(&launch, &self.matrix.options, self.library)?;
        let limit = after.options.gpu_memory - self.headroom;
        let is_kept = |name| after.results.iter().any(|it| it.versions.release.name == name);
        Ok(Candidate {
            overrides,
            verdict: after.verdict(),
            has_headroom: after.results.iter().all(|it| it.report().high.gpu_peak() <= limit),
            drops_versions: !self.matrix.results.iter().all(|it| is_kept(it.versions.release.name)),
            time: after.step_time()?,
        })
    }

    pub(super) fn describe(&self, best: &Candidate) -> Result<LaunchPlan, Refusal> {
        let launch = self.appending(&best.overrides);
        let (planned, assumptions) = runs::worst(&launch, &self.matrix.options, self.library)?;
        let added_by = |change: &Override| {
            let others: Vec<_> =
                best.overrides.iter().filter(|it| *it != change).cloned().collect();
            Some(best.time.total() - self.matrix.step_time_with(&others)?.total())
        };
        Ok(LaunchPlan {
            changes: self.matrix.changes(&best.overrides),
            added_seconds: best.overrides.iter().map(added_by).collect(),
            other_versions: self.other_versions(&best.overrides),
            largest: self.largest(&launch, &planned),
            assessment: assess(&launch, &planned, assumptions)?,
            moved_before: self.matrix.worst()?.report().traffic_per_step().total(),
            time_before: self.time_before,
            time: best.time,
            quicker: None,
            cluster: None,
        })
    }

    fn other_versions(&self, overrides: &[Override]) -> Vec<(String, Verdict)> {
        let mut others = Vec::new();
        for result in &self.matrix.results {
            let mut taken = overrides.to_vec();
            taken.retain(|change| self.matrix.has_key(&result.versions, &change.key));
            if taken.len() < overrides.len()
                && let Some(after) = self.matrix.result_with(result, &taken)
            {
                others.push((self.matrix.label(result), after.verdict));
            }
        }
        others
    }

    fn largest(&self, launch: &Launch, planned: &VersionMatrix<'_>) -> Vec<Vec<Change>> {
        let space = LaunchSpace::new(planned, self.headroom, keeps_batches);
        let mut items = Vec::new();
        for picks in Search::new(&space).largest() {
            let overrides: Vec<_> =
                picks.iter().flat_map(|it| space.choice(*it)).cloned().collect();
            let advised = launch.appending(&planned.arguments(&overrides));
            let after = runs::worst(&advised, &planned.options, self.library);
            if after.is_ok_and(|(after, _)| after.verdict() == Verdict::Ok) {
                items.push(planned.changes(&overrides));
            }
        }
        items
    }
}

/// The cure for a count that does not divide would change a batch size.
pub(super) fn keeps_batches(rule: Rule) -> bool {
    rule != Rule::Indivisible
}
