//! How much memory a job takes, and who holds it at each peak.

use shardlock_core::{
    Bytes, Effects, Facts, Holding, Machine, Phase, PoolId, Rule, Spec, Tick, Violation,
};
use shardlock_job::{Schedule, Section};

use super::{Mark, Moment};

/// The peaks of a job at one end.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Usage {
    /// The peak of each phase on each pool that it uses, in the order of first appearance.
    pub phases: Vec<PhasePeak>,
    /// The peak of the fullest node.
    pub host: Peak,
}

/// The peak of one phase on a card of one pool.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PhasePeak {
    /// The phase.
    pub phase: Phase,
    /// The pool.
    pub pool: PoolId,
    /// Its peak.
    pub peak: Peak,
}

/// A moment's bytes, and who holds them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Peak {
    /// The total.
    pub bytes: Bytes,
    /// Its shares, largest first.
    pub shares: Vec<Share>,
}

/// One holder's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Share {
    /// Who.
    pub holder: Holder,
    /// How much.
    pub bytes: Bytes,
    /// For a part, the transition that put it there.
    pub since: Option<Mark>,
}

/// Who holds memory while a transition runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Holder {
    /// Something that outlasts the transition.
    Lasting(shardlock_core::Holder),
    /// Its gathered units, buckets, scratch and staging.
    Buffers,
    /// Its activations and logits.
    Working,
}

impl Usage {
    /// The peak of the fullest card.
    pub fn gpu_peak(&self) -> Bytes {
        self.phases.iter().map(|phase| phase.peak.bytes).max().unwrap_or_default()
    }

    /// Keeps whichever peaks `running` raises.
    pub(crate) fn note(&mut self, phase: Phase, running: &Running<'_>) {
        let Running { before, effects, .. } = running;
        for (pool, _) in before.spec().each_pool() {
            let bytes = effects.gpu_peak(pool);
            // A move that only frees would charge its phase with what the one before left behind.
            let is_here = |id| before.spec().model(id).is_some_and(|model| model.pool == pool);
            let works = effects.phase().is_some()
                && effects.changes().iter().any(|c| is_here(c.part.model));
            if !works
                && bytes == before.gpu_bytes(pool)
                && !effects.changes().iter().any(|c| c.takes_card() && is_here(c.part.model))
            {
                continue;
            }
            match self.phases.iter_mut().find(|known| (known.phase, known.pool) == (phase, pool)) {
                Some(known) if known.peak.bytes >= bytes => {}
                Some(known) => known.peak = running.on_card(pool),
                None => self.phases.push(PhasePeak { phase, pool, peak: running.on_card(pool) }),
            }
        }
        if effects.host_peak() > self.host.bytes {
            self.host = running.on_host();
        }
    }
}

/// The phase that each op of a schedule counts towards.
pub(crate) struct Phases([Vec<Phase>; 2]);

impl Phases {
    pub(crate) fn of(schedule: &Schedule, spec: &Spec) -> Self {
        Self([Section::Init, Section::Step].map(|section| schedule.phases(section, spec)))
    }

    pub(crate) fn at(&self, mark: Mark) -> Phase {
        let [init, step] = &self.0;
        if mark.step == 0 { init } else { step }.get(mark.at).copied().unwrap_or_default()
    }
}

/// A transition about to run on a machine that has no limits.
pub(crate) struct Running<'a> {
    pub(crate) before: &'a Machine,
    pub(crate) effects: &'a Effects,
    pub(crate) mark: Mark,
    /// The transition that ran at an earlier moment.
    pub(crate) recall: &'a dyn Fn(Tick) -> Option<Mark>,
}

impl Running<'_> {
    pub(crate) fn moment(&self, phase: Phase) -> Moment {
        let cards = self.before.spec().each_pool().map(|(pool, _)| self.on_card(pool)).collect();
        let traffic = self.effects.traffic();
        Moment { mark: self.mark, phase, cards, host: self.on_host(), traffic, times: 1 }
    }

    /// Who holds the memory, if `violation` is of a budget.
    pub(crate) fn blamed(&self, violation: Violation) -> Option<Vec<Share>> {
        let Facts::Budget { pool, .. } = violation.facts else { return None };
        let is_host = violation.rule == Rule::HostOverBudget;
        Some(if is_host { self.on_host() } else { self.on_card(pool) }.shares)
    }

    fn on_card(&self, pool: PoolId) -> Peak {
        let cache = shardlock_core::Holder::Cache;
        let holdings =
            |machine: &Machine| machine.gpu_holdings(pool).filter(|h| h.holder != cache).collect();
        let mut shares = self.lasting(holdings);
        let cost = self.effects.cost(pool);
        for (holder, bytes) in [(Holder::Buffers, cost.buffers), (Holder::Working, cost.working)] {
            shares.push(Share { holder, bytes, since: None });
        }
        // What the transition does not reuse of the cache is all that is left of the peak.
        peak(self.effects.gpu_peak(pool), shares, Holder::Lasting(cache))
    }

    fn on_host(&self) -> Peak {
        let pools = self.before.spec().each_pool();
        let nodes =
            pools.map(|(pool, _)| self.lasting(|machine| machine.host_holdings(pool).collect()));
        let fullest = nodes.max_by_key(|shares| total(shares)).unwrap_or_default();
        peak(self.effects.host_peak(), fullest, Holder::Buffers)
    }

    /// Whatever is held before or after the transition is held during it.
    fn lasting(&self, holdings: impl Fn(&Machine) -> Vec<Holding>) -> Vec<Share> {
        let mut after = self.before.clone();
        // The effects came from this very check, so it passes again.
        let _ = after.apply(self.mark.transition);
        let mut all = holdings(self.before);
        for holding in holdings(&after) {
            match all.iter_mut().find(|known| known.holder == holding.holder) {
                // A new host copy is written while the old one is still there.
                Some(known) if known.since != holding.since => known.bytes += holding.bytes,
                Some(known) => known.bytes = known.bytes.max(holding.bytes),
                None => all.push(holding),
            }
        }
        let mark =
            |tick| if tick == self.before.now() { Some(self.mark) } else { (self.recall)(tick) };
        let share = |Holding { holder, bytes, since, .. }| Share {
            holder: Holder::Lasting(holder),
            bytes,
            since: since.and_then(mark),
        };
        all.into_iter().map(share).collect()
    }
}

fn total(shares: &[Share]) -> Bytes {
    shares.iter().map(|share| share.bytes).sum()
}

fn peak(bytes: Bytes, mut shares: Vec<Share>, rest: Holder) -> Peak {
    shares.push(Share { holder: rest, bytes: bytes - total(&shares), since: None });
    shares.retain(|share| share.bytes > Bytes::ZERO);
    shares.sort_by_key(|share| std::cmp::Reverse(share.bytes));
    Peak { bytes, shares }
}
