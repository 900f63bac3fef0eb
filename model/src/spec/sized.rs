//! A model's spec, with the terms that the buffers of its transitions are made of.

use shardlock_core::limits::DIVISIONS_MAX;
use shardlock_core::{Bytes, Cost, Costs, Divided, Division, ModelSpec, SpecError, Transition};

use crate::Architecture;
use crate::memory::{Floor, Term};

/// One end of whatever is uncertain about a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// The fewest tokens and the smallest floors. What fails here fails.
    Low,
    /// The most tokens and the largest floors. What fails only here is at risk.
    High,
}

/// A kind of transition that has a cost of its own. Each is a field of [`Costs`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "`Costs` documents each")]
pub enum CostKind {
    Reshape,
    Forward,
    Backward,
    Clip,
    Step,
    Sync,
    SyncAdapter,
    Generate,
    GatherOrStart,
}

/// A model or an engine whose sizes have been worked out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SizedModel {
    /// What the machine is told. It is in the first pool.
    pub spec: ModelSpec,
    /// What it leaves on the GPU for good, wherever its parts are. The pool's floor must include it.
    pub lasting: Vec<(Term, Bytes)>,
    terms: Vec<(CostKind, Term, Bytes)>,
}

impl End {
    pub(super) fn of(self, floor: Floor) -> Bytes {
        match self {
            Self::Low => floor.low,
            Self::High => floor.high,
        }
    }
}

impl CostKind {
    /// The cost that `transition` is charged, if it is one of these.
    pub fn of(transition: Transition) -> Option<Self> {
        use Transition as T;
        Some(match transition {
            T::Shard(_) | T::Fill(_) | T::Gather(_) | T::Merge(_) | T::Unmerge(_) => Self::Reshape,
            T::Start { .. } => Self::GatherOrStart,
            T::Forward { .. } => Self::Forward,
            T::Backward { .. } => Self::Backward,
            T::Clip(_) => Self::Clip,
            T::Step(_) => Self::Step,
            T::Sync { options, .. } if options.only_adapter => Self::SyncAdapter,
            T::Sync { .. } => Self::Sync,
            T::Generate(_) | T::GenerateAsync(_) | T::Validate(_) => Self::Generate,
            _ => return None,
        })
    }

    /// What the buffers of this work are under shardlock's executor.
    fn executor_term(self) -> Term {
        match self {
            Self::Reshape | Self::Forward | Self::Backward | Self::Generate => Term::Buckets,
            Self::GatherOrStart => Term::StartUpCheck,
            Self::Clip | Self::Step => Term::StreamingWindows,
            Self::Sync | Self::SyncAdapter => Term::SyncBucket,
        }
    }
}

impl Term {
    /// A name for all the buffers of `transition`, where only their sum is known, as in a journal.
    pub fn of_buffers(transition: Transition) -> Self {
        CostKind::of(transition).map_or(Self::StreamingWindows, CostKind::executor_term)
    }
}

impl SizedModel {
    pub(super) fn new(spec: ModelSpec) -> Self {
        Self { spec, lasting: Vec::new(), terms: Vec::new() }
    }

    /// The terms that the `buffers` of the cost of `work` are the sum of.
    pub fn buffer_terms(&self, work: CostKind) -> Vec<(Term, Bytes)> {
        let named = self.terms.iter().filter(|(of, ..)| *of == work);
        let mut terms: Vec<_> = named.map(|&(_, term, bytes)| (term, bytes)).collect();
        let rest = self.cost(work).buffers - terms.iter().map(|&(_, bytes)| bytes).sum();
        if rest > Bytes::ZERO {
            terms.push((work.executor_term(), rest));
        }
        terms
    }

    /// What it leaves on the GPU for good as `term`.
    pub fn lasting_bytes(&self, term: Term) -> Bytes {
        self.lasting.iter().filter(|(of, _)| *of == term).map(|&(_, bytes)| bytes).sum()
    }

    /// Makes `work` hold `bytes` more, as `term`.
    pub fn add(&mut self, work: CostKind, term: Term, bytes: Bytes) {
        *self.buffers_mut(work) += bytes;
        self.record(work, term, bytes);
    }

    /// Makes `work` hold up to `bytes` less of `term`.
    pub(super) fn remove(&mut self, work: CostKind, term: Term, bytes: Bytes) {
        let mut terms = self.terms.iter_mut();
        let Some((_, _, held)) = terms.find(|known| known.0 == work && known.1 == term) else {
            return;
        };
        let removed = bytes.min(*held);
        *held -= removed;
        *self.buffers_mut(work) -= removed;
    }

    /// Makes `work` hold `terms` in place of its buffers, if they are more.
    pub(super) fn raise(&mut self, work: CostKind, terms: &[(Term, Bytes)]) {
        if terms.iter().map(|&(_, bytes)| bytes).sum::<Bytes>() <= self.cost(work).buffers {
            return;
        }
        *self.buffers_mut(work) = Bytes::ZERO;
        self.terms.retain(|(of, ..)| *of != work);
        for &(term, bytes) in terms {
            self.add(work, term, bytes);
        }
    }

    /// Names the buffers that `work` already has. Where they are less than the `terms` together,
    /// the last terms are cut short.
    pub(super) fn name(&mut self, work: CostKind, terms: impl IntoIterator<Item = (Term, Bytes)>) {
        let mut unnamed = self.cost(work).buffers;
        for (term, bytes) in terms {
            self.record(work, term, bytes.min(unnamed));
            unnamed -= bytes;
        }
    }

    fn record(&mut self, work: CostKind, term: Term, bytes: Bytes) {
        match self.terms.iter_mut().find(|known| known.0 == work && known.1 == term) {
            Some(known) => known.2 += bytes,
            None if bytes > Bytes::ZERO => self.terms.push((work, term, bytes)),
            None => {}
        }
    }

    pub(super) fn cost(&self, work: CostKind) -> Cost {
        let mut costs = self.spec.costs;
        let (buffers, working) = field(&mut costs, work);
        Cost { buffers: *buffers, working }
    }

    fn buffers_mut(&mut self, work: CostKind) -> &mut Bytes {
        field(&mut self.spec.costs, work).0
    }

    /// Adds a count that must divide for the model to run.
    pub fn require(&mut self, division: Division) -> Result<(), SpecError> {
        let full = SpecError::TooMany { what: "counts to divide", limit: DIVISIONS_MAX };
        self.spec.divisions.push(division).map_err(|_| full)
    }
}

/// The buffers of `work`, and its working memory.
fn field(costs: &mut Costs, work: CostKind) -> (&mut Bytes, Bytes) {
    let cost = match work {
        CostKind::Reshape => &mut costs.reshape,
        CostKind::Forward => &mut costs.forward,
        CostKind::Backward => &mut costs.backward,
        CostKind::Clip => &mut costs.clip,
        CostKind::Step => &mut costs.step,
        CostKind::Sync => &mut costs.sync,
        CostKind::SyncAdapter => &mut costs.sync_adapter,
        CostKind::Generate => &mut costs.generate,
        CostKind::GatherOrStart => return (&mut costs.gather_or_start, Bytes::ZERO),
    };
    (&mut cost.buffers, cost.working)
}

impl Architecture {
    /// What has to divide for `ranks` to share the attention heads. An architecture that was read
    /// from its weight files' headers may not know its heads, and then requires nothing.
    pub fn head_divisions(&self, ranks: u32) -> impl Iterator<Item = Division> + use<> {
        let counts =
            [(Divided::Heads, self.dimensions.heads), (Divided::KvHeads, self.dimensions.kv_heads)];
        counts.into_iter().filter_map(move |(what, count)| {
            let count = u32::try_from(count).ok().filter(|&count| count > 0)?;
            Some(Division { what, count, among: ranks })
        })
    }
}
