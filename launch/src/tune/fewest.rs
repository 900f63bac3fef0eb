//! The fewest GPUs on which a launch can be made to fit.

use shardlock_check::Verdict;
use shardlock_check::arithmetic::common_divisor;
use shardlock_check::tune::layout::{ClusterSize, cluster_sizes};
use shardlock_core::{Bytes, Streaming};
use shardlock_job::{End, Library};

use super::assessment::Change;
use super::matrix::VersionMatrix;
use super::plan::{ANY_MICRO_BATCHES, FewestGpus, LaunchPlan, Planner};
use super::runs;
use crate::read::Launch;
use crate::recipe::tunables::Override;
use crate::{Options, Refusal};

/// The GPUs on which a launch is read that does not say how many it has.
const NODE: u32 = 8;
/// How many larger clusters that fit are tried, for one that needs no streaming.
const ROOMIER_TRIED_MAX: usize = 6;

/// The plan for the fewest GPUs with which the launch is ok. It may make micro-batches smaller, and
/// keeps the size of the batch. Where no number is enough, it is the plan for the fewest at risk.
pub fn plan_fewest_gpus(
    launch: &Launch,
    options: &Options,
    headroom: Bytes,
) -> Result<LaunchPlan, Refusal> {
    let library = Library::default();
    // A launch that counts its GPUs when it runs can still be read with any number.
    let on_one_node = Options { gpus: Some(NODE), ..options.clone() };
    let (written, _) = runs::worst(launch, options, &library)
        .or_else(|refusal| runs::worst(launch, &on_one_node, &library).map_err(|_| refusal))?;
    let translation = &written.worst()?.translation;
    let cluster = &translation.file.cluster;
    let sizes =
        cluster_sizes(cluster.gpus.saturating_sub(translation.gpus_apart), cluster.gpus_per_node);
    let resized: Vec<_> =
        sizes.map(|size| Resized::new(&written, size)).collect::<Result<_, _>>()?;
    for goal in [Verdict::Ok, Verdict::AtRisk] {
        let mut plans =
            resized.iter().filter_map(|it| it.clone().plan(launch, &library, headroom, goal));
        let Some(mut plan) = plans.next() else { continue };
        if streams(&plan)
            && let Some(cluster) = &mut plan.cluster
        {
            let roomier = plans.take(ROOMIER_TRIED_MAX).find(|other| !streams(other));
            cluster.without_streaming = roomier.and_then(|other| Some(other.cluster?.gpus));
        }
        return Ok(plan);
    }
    Err(Refusal::NoFit { most_gpus: resized.last().map_or(0, |it| it.cluster.gpus) })
}

/// Whether a plan has a trained model or its optimizer stay on the host.
fn streams(plan: &LaunchPlan) -> bool {
    let models = &plan.assessment.job.spec(End::Low).models;
    models.iter().any(|model| model.role.is_trained() && model.streaming != Streaming::Off)
}

/// A launch on another number of GPUs.
#[derive(Clone)]
struct Resized {
    changes: Vec<Change>,
    options: Options,
    cluster: FewestGpus,
}

impl Resized {
    fn new(written: &VersionMatrix<'_>, size: ClusterSize) -> Result<Self, Refusal> {
        let translation = &written.worst()?.translation;
        let gpus = size.gpus().saturating_add(translation.gpus_apart);
        let mut overrides = Vec::new();
        for keys in translation.cluster_keys.iter().chain(&translation.matching_cluster_keys) {
            overrides.push(Override::new(keys.nodes, size.nodes));
            overrides.push(Override::new(keys.gpus_each, size.gpus_each));
        }
        if let Some((count, ranks)) = translation.filling_engine_keys {
            let filled = u64::from(size.gpus());
            let each = common_divisor(written.current(ranks).value.parse().unwrap_or(1), filled);
            overrides.push(Override::new(ranks, each));
            overrides.push(Override::new(count, filled / each.max(1)));
        }
        let is_among_changes = !overrides.is_empty();
        // Fewer GPUs accumulate more, so that the batch is no smaller than it was.
        for key in &translation.counts_per_gpu {
            let current = written.current(key);
            let Ok(count) = current.value.parse::<u64>() else { continue };
            let whole = count.saturating_mul(translation.file.cluster.gpus.into());
            let scaled = Override::new(key, whole.div_ceil(gpus.into()));
            overrides.extend(Some(scaled).filter(|it| !it.keeps(&current)));
        }
        let options =
            Options { gpus: (!is_among_changes).then_some(gpus), ..written.options.clone() };
        let cluster = FewestGpus { gpus, is_among_changes, without_streaming: None };
        Ok(Self { changes: written.changes(&overrides), options, cluster })
    }

    /// The plan for it, if that reaches `goal`.
    fn plan(
        mut self,
        launch: &Launch,
        library: &Library,
        headroom: Bytes,
        goal: Verdict,
    ) -> Option<LaunchPlan> {
        let arguments: Vec<_> = self.changes.iter().map(|it| it.argument.clone()).collect();
        let launch = launch.appending(&arguments);
        let (matrix, _) = runs::worst(&launch, &self.options, library).ok()?;
        let planner = Planner::new(&launch, &matrix, library, headroom).ok()?;
        let best = planner.best(ANY_MICRO_BATCHES, goal).ok().filter(|it| it.verdict <= goal)?;
        let mut plan = planner.describe(&best).ok()?;
        for later in &mut plan.changes {
            let earlier = self.changes.iter().position(|it| it.from.key == later.from.key);
            if let Some(earlier) = earlier {
                later.from = self.changes.remove(earlier).from;
            }
        }
        plan.added_seconds.splice(..0, self.changes.iter().map(|_| None));
        plan.changes.splice(..0, self.changes);
        plan.cluster = Some(self.cluster);
        Some(plan)
    }
}
