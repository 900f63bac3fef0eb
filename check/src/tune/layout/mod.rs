//! The search for a Megatron layout with which a job fits in the least time.
//!
//! A large job has tens of thousands of layouts: parallel sizes, splits of the layers,
//! recomputation and optimizer offload. Checking one runs a machine for each stage, so few can be
//! checked. They are therefore taken quickest first (`queue`), and one is checked only if its
//! fullest stage is within `bounds` that cost almost nothing to test. Each check that fails
//! tightens those bounds by what they had left out, such as a sleeping engine.
//!
//! Take 80 GiB GPUs, and a layout whose update needs 78 GiB by its own sizes. Its check finds 83.
//! From then on a layout must need at most 75 GiB, and the quicker ones that need more are passed
//! over. A bound that is too tight can miss a layout, but every result has been checked.

mod bounds;
mod choices;
mod job;
mod queue;
mod tables;
mod time;

use std::rc::Rc;

use shardlock_core::{Bytes, ModelId};
use shardlock_job::{End, Job};
use shardlock_model::memory::megatron::Config;

pub use self::job::{ClusterSize, LaidOut, cluster_sizes, fewest_gpus, is_searched, lay_out};
use self::queue::Queue;
pub use self::tables::set_layout;
pub use self::time::{LayoutTime, Timer, Workload};
use crate::{Report, Verdict};

/// The most layouts that one search checks.
const TRIALS_MAX: u32 = 48;
/// The most that it makes a whole plan for.
const PLANS_MAX: u32 = 6;

/// What a layout has to reach.
#[derive(Clone, Copy, Debug)]
pub struct Goal {
    /// The end that must fit.
    pub end: End,
    /// What must stay free on each GPU there.
    pub headroom: Bytes,
}

impl Goal {
    /// The worst verdict that reaches it.
    pub fn verdict(self) -> Verdict {
        match self.end {
            End::High => Verdict::Ok,
            End::Low => Verdict::AtRisk,
        }
    }
}

/// A new layout for models that share one. The first of them is trained.
#[derive(Clone, Debug)]
pub struct Choice {
    /// The models.
    pub models: Vec<ModelId>,
    /// Their layout.
    pub layout: Config,
}

/// A job that has been checked.
pub struct Trial {
    /// The job and its report.
    pub checked: Rc<(Job, Report)>,
    /// A count that only the framework knows of does not divide among the ranks.
    pub is_indivisible: bool,
}

/// A job file or a launch, whose layout can be changed.
pub trait Subject {
    /// What a search returns.
    type Plan;

    /// Checks the job with `choices` made and all else offloaded. `None` if they cannot be made.
    fn try_out(&self, choices: &[Choice]) -> Option<Trial>;

    /// The whole plan with `choices` made, if that reaches `goal`.
    fn plan(&self, choices: &[Choice], goal: Goal) -> Option<Self::Plan>;
}

/// The plan for the layouts that `subject` has, if those reach `goal`, or else, if it `may_change`
/// them, for the quickest that do. Each of `groups` lists models that share a layout.
pub fn search<S: Subject>(
    subject: &S,
    groups: &[Vec<ModelId>],
    work: Workload,
    goal: Goal,
    may_change: bool,
) -> Option<S::Plan> {
    let trials_left = if may_change { TRIALS_MAX } else { 0 };
    let mut search = Search { subject, work, goal, trials_left, plans: 0 };
    search.descend(groups, &[])
}

struct Search<'a, S> {
    subject: &'a S,
    work: Workload,
    goal: Goal,
    trials_left: u32,
    plans: u32,
}

impl<S: Subject> Search<'_, S> {
    /// Finds a layout for the first of `groups` with which the others have one too.
    fn descend(&mut self, groups: &[Vec<ModelId>], earlier: &[Choice]) -> Option<S::Plan> {
        let Some((models, later)) = groups.split_first() else {
            self.plans += 1;
            return self.subject.plan(earlier, self.goal);
        };
        let mut choices = earlier.to_vec();
        let mut trial = self.subject.try_out(&choices)?;
        let mut queue = Queue::new(&trial.checked.0, models, self.work, self.goal)?;
        loop {
            if queue.learn_from_own_work(&trial) {
                if let Some(plan) = self.descend(later, &choices) {
                    return Some(plan);
                }
                if !queue.learn_from_the_rest(&trial) {
                    return None;
                }
            }
            self.trials_left = self.trials_left.checked_sub(1)?;
            if self.plans >= PLANS_MAX {
                return None;
            }
            trial = queue.find_map(|layout| {
                choices.truncate(earlier.len());
                choices.push(Choice { models: models.clone(), layout });
                self.subject.try_out(&choices)
            })?;
        }
    }
}
