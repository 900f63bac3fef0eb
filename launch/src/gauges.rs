//! What a run will show, as opposed to what it needs.
//!
//! The verdict rests on need: the bytes without which a transition cannot run. What people see is
//! something else. `nvidia-smi` includes blocks that PyTorch has cached and would give back, and
//! PyTorch's own counters leave out the context and include a sleeping engine in the same process.

use shardlock_check::{CheckError, Moment, PeakHolder, Share, timeline};
use shardlock_core::{Bytes, Holder, ModelId, Transition};
use shardlock_job::file::{JobFile, Range};
use shardlock_job::{End, Job, ModelKind, Term};
use shardlock_model::memory::{Floor, engine, footprint};
use shardlock_model::spec::charged_bytes;

use crate::Refusal;

/// Optimizer state appears in step 1, so step 2 is like all that follow.
const STEPS: u64 = 2;
/// Peaks are within a two-hundredth of those that PyTorch's tracker gives.
const MODEL_ERROR_DIVISOR: u64 = 200;

/// The figures that a run's own tools will report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gauges {
    /// The best single estimate of the fullest GPU at its peak, as CUDA reports it, cache included.
    pub gpu_used: Bytes,
    /// What the trainer's process logs as `max_memory_allocated`: from the least after its first
    /// step, to the most after any.
    pub torch_allocated: Range<Bytes>,
    /// The best single estimate of its `max_memory_reserved`.
    pub torch_reserved: Bytes,
}

impl Gauges {
    pub(crate) fn of(job: &Job) -> Result<Self, Refusal> {
        let low = Run::new(job, End::Low)?;
        let high = Run::new(job, End::High)?;
        // An engine that is charged the process's floor has the larger pool at the low end.
        let pools = Bytes(low.engine_pools().0.midpoint(high.engine_pools().0));
        // Tensors that fill pinned segments take no more of the GPU, but are allocated all the same.
        let unpinned = job.with(|file| {
            for table in file.models.values_mut() {
                table.pins_segments = None;
            }
        })?;
        let least = Run::new(&unpinned, End::Low)?.allocated(1) + pools;
        let most = high.allocated(STEPS) + high.largest_engine_pools() + Floor::WORKSPACES.high;
        let error = |bytes: Bytes| Bytes(bytes.0 / MODEL_ERROR_DIVISOR);
        let torch_allocated = Range { low: least - error(least), high: most + error(most) };

        let likely = job.with(take_likely_tokens)?;
        let run = Run::new(&likely, End::Low)?;
        let caches = Caches::of(&likely);
        let mut gpu_used = Bytes::ZERO;
        let mut reserved = Bytes::ZERO;
        for moment in &run.moments {
            let cache = caches.during(moment.mark.transition);
            gpu_used = gpu_used.max(run.used(moment, cache));
            reserved = reserved.max(run.reserved(moment, cache));
        }
        let torch_reserved = (reserved + pools).max(torch_allocated.low);
        Ok(Self { gpu_used, torch_allocated, torch_reserved })
    }
}

/// Takes each range of tokens at the geometric mean of its ends.
fn take_likely_tokens(file: &mut JobFile) {
    for table in file.models.values_mut() {
        let ranges = [&mut table.tokens, &mut table.forward_tokens, &mut table.generate_tokens];
        for range in ranges.into_iter().flatten() {
            *range = range.low.max(1).saturating_mul(range.high).isqrt().into();
        }
    }
}

/// What each model is likely to hold beyond the low end of its work: in the trainer the allocator's
/// cache, and in an engine its activations.
struct Caches(Vec<WorkCaches>);

#[derive(Clone, Copy, Default)]
struct WorkCaches {
    forward: Bytes,
    backward: Bytes,
    generate: Bytes,
}

impl Caches {
    fn of(job: &Job) -> Self {
        let of_model = |model: &shardlock_job::Model| match &model.kind {
            ModelKind::Trainer { settings, .. } => {
                let footprint = footprint(&model.architecture, &settings.low);
                let (forward, backward) = (footprint.forward_cache, footprint.backward_cache);
                WorkCaches { forward, backward, generate: Bytes::ZERO }
            }
            ModelKind::Engine(settings) => {
                let activations = engine(&model.architecture, settings).costs.generate.working;
                WorkCaches { forward: activations, backward: Bytes::ZERO, generate: activations }
            }
        };
        Self(job.models.iter().map(of_model).collect())
    }

    fn during(&self, transition: Transition) -> Bytes {
        let model = transition.model().and_then(|id| self.0.get(id.index()));
        let caches = model.copied().unwrap_or_default();
        match transition {
            Transition::Forward { .. } => caches.forward,
            Transition::Backward { .. } | Transition::Step(_) => caches.backward,
            Transition::Generate(_) | Transition::Validate(_) => caches.generate,
            _ => Bytes::ZERO,
        }
    }
}

/// The first steps of a job at one end, on GPUs without a limit.
struct Run<'a> {
    job: &'a Job,
    end: End,
    moments: Vec<Moment>,
}

impl<'a> Run<'a> {
    fn new(job: &'a Job, end: End) -> Result<Self, CheckError> {
        let moments = match &job.schedule {
            Some(schedule) => timeline(job, end, schedule, STEPS)?,
            None => Vec::new(),
        };
        Ok(Self { job, end, moments })
    }

    fn is_engine(&self, id: ModelId) -> bool {
        self.job.spec(self.end).model(id).is_some_and(|model| model.is_engine())
    }

    /// Whether the model's tensors are in the trainer's process.
    fn is_in_trainer(&self, id: ModelId) -> bool {
        let is_first_pool =
            self.job.spec(self.end).model(id).is_some_and(|it| it.pool.index() == 0);
        let kind = self.job.models.get(id.index()).map(|model| &model.kind);
        is_first_pool && !matches!(kind, Some(ModelKind::Engine(engine)) if engine.own_process)
    }

    /// The weights and KV pools of engines in the trainer's process. A sleep unmaps their memory
    /// behind PyTorch's back, so they count as allocated throughout.
    fn engine_pools(&self) -> Bytes {
        let models = self.job.spec(self.end).each_model();
        let engines = models.filter(|(id, model)| model.is_engine() && self.is_in_trainer(*id));
        engines.map(|(_, engine)| engine.sizes.weights.shard + engine.sizes.kv).sum()
    }

    /// The same on the rank, the GPU and the kernels that leave the engines the most room.
    fn largest_engine_pools(&self) -> Bytes {
        let spec = self.job.spec(self.end);
        let tables = &self.job.file.models;
        let mut pools = Bytes::ZERO;
        for (((id, own), model), table) in
            spec.each_model().zip(&self.job.models).zip(tables.values())
        {
            let ModelKind::Engine(settings) = &model.kind else { continue };
            if !self.is_in_trainer(id) {
                continue;
            }
            let names = table.charged_for.iter().flatten();
            let neighbours = names.filter_map(|name| spec.models.get(tables.get_index_of(name)?));
            let settings = settings.with(|it| it.charged = charged_bytes(Bytes::ZERO, neighbours));
            let largest = engine(&model.architecture, &settings).largest_share;
            pools += largest.max(own.sizes.weights.shard + own.sizes.kv);
        }
        pools
    }

    /// The peak of the trainer's live tensors up to `last_step`, without the engines' pools.
    fn allocated(&self, last_step: u64) -> Bytes {
        // vLLM resets the peak as it starts.
        let starts_here = |moment: &Moment| match moment.mark.transition {
            Transition::Start { engine, .. } => self.is_in_trainer(engine),
            _ => false,
        };
        let first = self.moments.iter().rposition(starts_here).unwrap_or(0);
        let counted = self.moments.iter().skip(first).take_while(|it| it.mark.step <= last_step);
        // A step's figure is logged with its update, ahead of any sync that ends the step.
        let counted: Vec<&Moment> = counted.collect();
        let is_update = |moment: &&Moment| matches!(moment.mark.transition, Transition::Step(_));
        let logged = counted.iter().rposition(is_update).map_or(counted.len(), |last| last + 1);
        let live = |moment: &&Moment| self.sum(moment, |holder| self.is_live(holder, moment));
        counted.iter().take(logged).map(live).max().unwrap_or_default()
    }

    /// Whether `holder` is live tensors of the trainer's process, other than an engine's pool.
    fn is_live(&self, holder: PeakHolder, moment: &Moment) -> bool {
        let runs_here = moment.mark.transition.model().is_none_or(|id| self.is_in_trainer(id));
        match holder {
            PeakHolder::Lasting(Holder::Part(part)) => !self.is_engine(part.model),
            PeakHolder::Lasting(Holder::UnreducedGrads(_)) => true,
            PeakHolder::Buffers(Term::GatheredRoot) => true,
            PeakHolder::Buffers(term) => term.is_allocated() && runs_here,
            PeakHolder::Working => runs_here,
            _ => false,
        }
    }

    /// What those holders take on the trainer's GPU that `counts` picks.
    fn sum(&self, moment: &Moment, counts: impl Fn(PeakHolder) -> bool) -> Bytes {
        let shares = moment.gpus.first().into_iter().flat_map(|gpu| &gpu.shares);
        shares.filter(|share| counts(share.holder)).map(|share| share.bytes).sum()
    }

    /// What the trainer's allocator holds, without the engines' pools.
    fn reserved(&self, moment: &Moment, cache: Bytes) -> Bytes {
        let runs_here = moment.mark.transition.model().is_none_or(|id| self.is_in_trainer(id));
        let idle = [PeakHolder::Lasting(Holder::Cache), PeakHolder::Buffers(Term::PinnedSegments)];
        let held =
            self.sum(moment, |holder| self.is_live(holder, moment) || idle.contains(&holder));
        (held + if runs_here { cache } else { Bytes::ZERO }).min(self.capacity(0))
    }

    /// What the fullest GPU holds. The start-up check only asks for memory, and takes none.
    fn used(&self, moment: &Moment, cache: Bytes) -> Bytes {
        let spec = self.job.spec(self.end);
        let working_pool = moment.mark.transition.model().and_then(|id| spec.model(id));
        let is_held = |share: &&Share| share.holder != PeakHolder::Buffers(Term::StartUpCheck);
        let mut fullest = Bytes::ZERO;
        for (pool, gpu) in moment.gpus.iter().enumerate() {
            let mut used: Bytes = gpu.shares.iter().filter(is_held).map(|share| share.bytes).sum();
            if working_pool.is_some_and(|model| model.pool.index() == pool) {
                used += cache;
            }
            fullest = fullest.max(used.min(self.capacity(pool)));
        }
        fullest
    }

    fn capacity(&self, pool: usize) -> Bytes {
        let pool = self.job.spec(self.end).pools.get(pool);
        pool.and_then(|pool| pool.capacity).unwrap_or(Bytes::MAX)
    }
}
