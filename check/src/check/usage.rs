//! How much memory a job takes, and who holds it at each peak.

use shardlock_core::{
    Bytes, Effects, Facts, Holder, Holding, Machine, Names, Phase, PoolId, Rule, Spec, Tick,
    Violation,
};
use shardlock_job::{End, Job, Schedule, Section, Term};

use super::{Mark, Moment};

/// The peaks of a job at one end.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Usage {
    /// The peak of each phase on each pool that it uses, in the order of first appearance.
    pub phases: Vec<PhasePeak>,
    /// The peak of the fullest node.
    pub host: Peak,
    /// The `phases` of each class of rank by itself, where there are several.
    pub classes: Vec<Vec<PhasePeak>>,
}

/// The peak of one phase on a GPU of one pool.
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
    /// The name of the group of ranks that has this peak, where there are several.
    pub group: Option<String>,
    /// The transition that it is reached in.
    pub mark: Option<Mark>,
}

/// One holder's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Share {
    /// Who.
    pub holder: PeakHolder,
    /// How much.
    pub bytes: Bytes,
    /// For a part, the transition that put it there.
    pub since: Option<Mark>,
}

/// Who holds memory while a transition runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PeakHolder {
    /// Something that outlasts the transition.
    Lasting(Holder),
    /// One kind of buffer that the transition holds, such as gathered units or a sync bucket.
    Buffers(Term),
    /// The transition's activations and logits.
    Working,
}

impl PeakHolder {
    /// What reports call it.
    pub fn name(self, names: &Names) -> String {
        match self {
            Self::Lasting(holder) => names.show(&holder).to_string(),
            Self::Buffers(term) => term.to_string(),
            Self::Working => "activations and logits".to_owned(),
        }
    }
}

impl Peak {
    /// Becomes `other`, which is the peak of `group`, if that is higher.
    pub(super) fn raise(&mut self, other: Self, group: Option<String>) {
        if other.bytes > self.bytes {
            *self = Self { group, ..other };
        }
    }
}

impl Usage {
    /// The peak of the fullest GPU.
    pub fn gpu_peak(&self) -> Bytes {
        self.phases.iter().map(|phase| phase.peak.bytes).max().unwrap_or_default()
    }

    /// The peak of `phase` on a GPU of `pool`, if it uses that pool.
    pub fn peak_of(&self, phase: Phase, pool: PoolId) -> Option<&Peak> {
        self.phases.iter().find(|it| it.phase == phase && it.pool == pool).map(|it| &it.peak)
    }

    /// Keeps whichever peaks `running` raises.
    pub(crate) fn note(&mut self, phase: Phase, running: &Running<'_>) {
        let Running { before, effects, .. } = running;
        for (pool, _) in before.spec().each_pool().filter(|&(pool, _)| running.uses(pool)) {
            let bytes = effects.gpu_peak(pool);
            match self.phases.iter_mut().find(|known| known.phase == phase && known.pool == pool) {
                Some(known) if known.peak.bytes >= bytes => {}
                Some(known) => known.peak = running.on_gpu(pool),
                None => self.phases.push(PhasePeak { phase, pool, peak: running.on_gpu(pool) }),
            }
        }
        if effects.host_peak() > self.host.bytes {
            self.host = running.on_host();
        }
    }

    /// Keeps whichever peaks are higher on the class of rank `group`.
    pub(super) fn raise_phases(&mut self, phases: Vec<PhasePeak>, group: &Option<String>) {
        for PhasePeak { phase, pool, peak } in phases {
            match self.phases.iter_mut().find(|known| known.phase == phase && known.pool == pool) {
                Some(known) => known.peak.raise(peak, group.clone()),
                None => {
                    let peak = Peak { group: group.clone(), ..peak };
                    self.phases.push(PhasePeak { phase, pool, peak });
                }
            }
        }
    }
}

/// The phase that each op of a schedule counts towards.
pub(crate) struct Phases {
    init: Vec<Phase>,
    step: Vec<Phase>,
}

impl Phases {
    pub(crate) fn of(schedule: &Schedule, spec: &Spec) -> Self {
        Self {
            init: schedule.phases(Section::Init, spec),
            step: schedule.phases(Section::Step, spec),
        }
    }

    pub(crate) fn at(&self, mark: Mark) -> Phase {
        let phases = if mark.step == 0 { &self.init } else { &self.step };
        phases.get(mark.at).copied().unwrap_or_default()
    }
}

/// A transition about to run on a machine that has no limits.
pub(crate) struct Running<'a> {
    pub(crate) before: &'a Machine,
    pub(crate) effects: &'a Effects,
    pub(crate) mark: Mark,
    /// The job and the end that the machine is of. A journal has neither.
    pub(crate) sizing: Option<(&'a Job, End)>,
    /// The transition that ran at an earlier moment.
    pub(crate) recall: &'a dyn Fn(Tick) -> Option<Mark>,
}

impl Running<'_> {
    pub(crate) fn moment(&self, phase: Phase) -> Moment {
        let gpus = self.before.spec().each_pool().map(|(pool, _)| self.on_gpu(pool)).collect();
        let traffic = self.effects.traffic();
        Moment { gpus, host: self.on_host(), traffic, ..Moment::empty(self.mark, phase) }
    }

    /// Whether the transition works in `pool`, or takes memory there. A move that only frees does
    /// not, or it would charge its phase with what the phase before left behind.
    fn uses(&self, pool: PoolId) -> bool {
        let Self { before, effects, .. } = self;
        let is_here = |model| before.spec().model(model).is_some_and(|model| model.pool == pool);
        let mut changes = effects.changes().iter().filter(|change| is_here(change.part.model));
        let is_work = effects.phase().is_some();
        changes.any(|change| is_work || change.takes_card())
            || effects.gpu_peak(pool) != before.gpu_bytes(pool)
    }

    /// Who holds the memory, if `violation` is of a budget.
    pub(crate) fn blamed(&self, violation: Violation) -> Option<Vec<Share>> {
        let Facts::Budget { pool, .. } = violation.facts else { return None };
        let is_host = violation.rule == Rule::HostOverBudget;
        Some(if is_host { self.on_host() } else { self.on_gpu(pool) }.shares)
    }

    fn on_gpu(&self, pool: PoolId) -> Peak {
        let cache = Holder::Cache;
        let holdings =
            |machine: &Machine| machine.gpu_holdings(pool).filter(|h| h.holder != cache).collect();
        let mut shares = self.lasting(holdings);
        if let Some((job, end)) = self.sizing {
            name_parts_of_floor(&mut shares, job.lasting_terms(end, pool));
        }
        let cost = self.effects.cost(pool);
        let transition = self.mark.transition;
        let terms = match self.sizing {
            Some((job, end)) => job.buffer_terms(end, pool, transition, cost.buffers),
            None => vec![(Term::of_buffers(transition), cost.buffers)],
        };
        for (term, bytes) in terms {
            shares.push(Share { holder: PeakHolder::Buffers(term), bytes, since: None });
        }
        shares.push(Share { holder: PeakHolder::Working, bytes: cost.working, since: None });
        // What the transition does not reuse of the cache is all that is left of the peak.
        peak(self.mark, self.effects.gpu_peak(pool), shares, PeakHolder::Lasting(cache))
    }

    fn on_host(&self) -> Peak {
        let pools = self.before.spec().each_pool();
        let nodes =
            pools.map(|(pool, _)| self.lasting(|machine| machine.host_holdings(pool).collect()));
        let fullest = nodes.max_by_key(|shares| total(shares)).unwrap_or_default();
        peak(self.mark, self.effects.host_peak(), fullest, PeakHolder::Buffers(Term::HostStaging))
    }

    /// Whatever is held before or after the transition is held during it.
    fn lasting(&self, holdings: impl Fn(&Machine) -> Vec<Holding>) -> Vec<Share> {
        let mut after = self.before.clone();
        // The effects came from this very check, so it passes again.
        let _ = after.apply(self.mark.transition);
        let is_pinned = |holder| {
            let Holder::Part(id) = holder else { return false };
            id.part.is_parameters() && after.spec().model(id.model).is_some_and(|it| it.backups > 0)
        };
        let mut all = holdings(self.before);
        // The start of a generation has its memory as its own cost.
        let is_new_cost = |holding: &Holding| matches!(holding.holder, Holder::Generation(_));
        for holding in holdings(&after).into_iter().filter(|it| !is_new_cost(it)) {
            match all.iter_mut().find(|known| known.holder == holding.holder) {
                // A new host copy is written while the old one is still there, unless it goes into
                // a pinned buffer.
                Some(known) if known.since != holding.since && !is_pinned(holding.holder) => {
                    known.bytes += holding.bytes;
                }
                Some(known) => known.bytes = known.bytes.max(holding.bytes),
                None => all.push(holding),
            }
        }
        let mark =
            |tick| if tick == self.before.now() { Some(self.mark) } else { (self.recall)(tick) };
        let share = |Holding { holder, bytes, since, .. }| Share {
            holder: PeakHolder::Lasting(holder),
            bytes,
            since: since.and_then(mark),
        };
        all.into_iter().map(share).collect()
    }
}

/// Gives `terms` shares of their own, out of the floor's.
fn name_parts_of_floor(shares: &mut Vec<Share>, terms: Vec<(Term, Bytes)>) {
    for (term, bytes) in terms {
        let is_floor = |share: &&mut Share| share.holder == PeakHolder::Lasting(Holder::Floor);
        let Some(floor) = shares.iter_mut().find(is_floor) else { return };
        floor.bytes -= bytes;
        shares.push(Share { holder: PeakHolder::Buffers(term), bytes, since: None });
    }
}

fn total(shares: &[Share]) -> Bytes {
    shares.iter().map(|share| share.bytes).sum()
}

/// Whatever `shares` leave of `bytes` goes to `rest`.
fn peak(mark: Mark, bytes: Bytes, mut shares: Vec<Share>, rest: PeakHolder) -> Peak {
    shares.push(Share { holder: rest, bytes: bytes - total(&shares), since: None });
    shares.retain(|share| share.bytes > Bytes::ZERO);
    shares.sort_by_key(|share| std::cmp::Reverse(share.bytes));
    Peak { bytes, shares, group: None, mark: Some(mark) }
}
