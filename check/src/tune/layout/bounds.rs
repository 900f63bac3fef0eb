//! What a layout may need, as far as the checks of other layouts have shown.

use shardlock_core::{Bytes, Holder, ModelId, Part, Transition};
use shardlock_job::{End, Job, Term};
use shardlock_model::spec::Needs;

use super::Goal;
use crate::{Peak, PeakHolder, Report};

/// The most that the fullest stage may need, at each kind of moment.
pub(super) struct Bounds {
    models: Vec<ModelId>,
    goal: Goal,
    most: Needs,
}

impl Bounds {
    /// All of a GPU but the floor of a process.
    pub(super) fn new(job: &Job, models: &[ModelId], goal: Goal) -> Option<Self> {
        let spec = job.spec(goal.end);
        let id = spec.model(*models.first()?)?.pool;
        let pool = spec.pools.get(id.index())?;
        let lasting = job.lasting_terms(goal.end, id).into_iter();
        let own: Bytes = lasting.filter(|it| it.0 == Term::Communicators).map(|it| it.1).sum();
        let room = pool.capacity? - goal.headroom - (pool.floor - own);
        let mut most = Needs::default();
        (most.weights, most.built, most.forward, most.update) = (room, room, room, room);
        most.host = Bytes::MAX;
        Some(Self { models: models.to_vec(), goal, most })
    }

    pub(super) fn update(&self) -> Bytes {
        self.most.update
    }

    /// Whether `percent` of `needs` is within them. The host is judged apart, since the layouts that
    /// take least of a GPU take most of it.
    pub(super) fn admit(&self, needs: Needs, percent: u64) -> bool {
        let Needs { weights, built, forward, update, .. } = self.most;
        let pairs = [
            (needs.weights, weights),
            (needs.built, built),
            (needs.forward, forward),
            (needs.update, update),
        ];
        pairs.into_iter().all(|(need, most)| Bytes(need.0 / 100 * percent) <= most)
    }

    pub(super) fn admit_on_host(&self, needs: Needs) -> bool {
        needs.host <= self.most.host
    }

    /// Tightens them by the overflows in the models' own passes and steps, under a layout that has
    /// `needs`. Returns whether there were any.
    pub(super) fn tighten_by_own_work(&mut self, job: &Job, report: &Report, needs: Needs) -> bool {
        let mut has_any = false;
        for (peak, excess) in self.overflows(job, report) {
            let Some(transition) = peak.mark.map(|mark| mark.transition) else { continue };
            if !transition.model().is_some_and(|model| self.models.contains(&model)) {
                continue;
            }
            // PyTorch gives its cache back before it fails.
            let mut excess = excess - held_by(peak, |holder| holder == Holder::Cache);
            if matches!(transition, Transition::Forward { .. }) {
                // Its need leaves out gradients and optimizers, which the other bounds shrink.
                excess -= held_by(
                    peak,
                    |it| matches!(it, Holder::Part(id) if !id.part.is_parameters() && self.models.contains(&id.model)),
                );
            }
            // The other models shrink with the layout too, so far from a fit they do not count.
            let others = held_by(peak, |it| {
                matches!(it, Holder::Part(id) if id.part.is_parameters()
                    && Some(id.model) != transition.model() && self.models.contains(&id.model))
            });
            if excess > others {
                excess -= others;
            }
            let (most, need) = match transition {
                Transition::Backward { .. } | Transition::Clip(_) | Transition::Step(_) => {
                    (&mut self.most.update, needs.update)
                }
                Transition::Forward { .. } => (&mut self.most.forward, needs.forward),
                Transition::BuildOptimizer(_) => (&mut self.most.built, needs.built),
                _ => continue,
            };
            if excess > Bytes::ZERO {
                *most = (*most).min(need - excess);
                has_any = true;
            }
        }
        has_any
    }

    /// Tightens them by the other overflows in which the models have a part, and by that of the host.
    /// Returns whether there were any.
    pub(super) fn tighten_by_the_rest(&mut self, job: &Job, report: &Report, needs: Needs) -> bool {
        let mut has_any = false;
        for (peak, excess) in self.overflows(job, report) {
            let of = |is_meant: fn(Part) -> bool| {
                held_by(
                    peak,
                    |holder| matches!(holder, Holder::Part(id) if self.models.contains(&id.model) && is_meant(id.part)),
                )
            };
            let weights = of(Part::is_parameters);
            let state = of(|part| !part.is_parameters());
            // Each model's share is taken to shrink as the first one's does.
            let scaled = |need: Bytes| {
                let share = excess.0 as f64 / (weights + state).0.max(1) as f64;
                need - Bytes((need.0 as f64 * share.min(0.5)).ceil() as u64)
            };
            if state > Bytes::ZERO {
                self.most.built = self.most.built.min(scaled(needs.built));
            } else if weights > Bytes::ZERO {
                self.most.weights = self.most.weights.min(scaled(needs.weights));
            }
            has_any |= weights + state > Bytes::ZERO;
        }
        let host = report.host_peak(self.goal.end);
        if let Some(capacity) = job.spec(End::Low).host_capacity.filter(|it| host > *it) {
            let kept = capacity.0 as f64 / host.0 as f64;
            self.most.host = self.most.host.min(Bytes((needs.host.0 as f64 * kept) as u64));
            has_any = true;
        }
        has_any
    }

    /// Each phase's peak that leaves less than the headroom, and by how much.
    fn overflows<'r>(&self, job: &Job, report: &'r Report) -> Vec<(&'r Peak, Bytes)> {
        let Goal { end, headroom } = self.goal;
        let overflows = report.usage(end).phases.iter().filter_map(|phase| {
            let limit = job.spec(end).pools.get(phase.pool.index())?.capacity? - headroom;
            (phase.peak.bytes > limit).then(|| (&phase.peak, phase.peak.bytes - limit))
        });
        overflows.collect()
    }
}

fn held_by(peak: &Peak, is_meant: impl Fn(Holder) -> bool) -> Bytes {
    let shares = peak.shares.iter();
    let meant = shares.filter(|it| matches!(it.holder, PeakHolder::Lasting(who) if is_meant(who)));
    meant.map(|share| share.bytes).sum()
}
