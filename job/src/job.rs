//! A job file with every model found and every size worked out.

use std::sync::Arc;

use shardlock_core::{Bytes, Machine, Names, Op, PoolId, Rule, Spec, SpecError, Transition};
use shardlock_model::memory::Term;
use shardlock_model::spec::{CostKind, SizedModel};

use crate::error::{JobError, Key};
use crate::file::{BatchTable, Document, JobFile, Rate, ScheduleTable};
use crate::range::{End, Range};
use crate::ranks::{RankClass, RankGroup, Ranks};
use crate::resolve::cluster::{Cluster, MAIN_POOL};
use crate::resolve::library::Library;
use crate::resolve::lists::{self, Lists};
use crate::resolve::model::Model;
use crate::resolve::{models, phases, stages, startup, syncs};
use crate::schedule::Schedule;
use crate::schedule::reader::Reader;

/// What PCIe 4.0 x16 carries in practice from pinned memory, each way.
const LINK_BYTES_PER_SECOND: Bytes = Bytes(25_000_000_000);

/// A job with its models found and its sizes worked out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// Its keys. [`with`](Self::with) makes a job with other ones.
    pub file: JobFile,
    /// The names of its ids.
    pub names: Names,
    /// Its models, in the order of their ids.
    pub models: Vec<Model>,
    /// The schedule, if the file has one.
    pub schedule: Option<Schedule>,
    /// The work of a step, if the file gives that in place of a schedule.
    pub work: Option<Vec<Op>>,
    /// Rules whose breach is skipped with a warning.
    pub tolerated: Vec<Rule>,
    /// Bytes per second over one GPU's host link, to the GPU.
    pub upload_rate: Bytes,
    /// The same, to the host.
    pub download_rate: Bytes,
    /// What was assumed or is approximate, for the report.
    pub notes: Vec<String>,
    seconds: Vec<(Transition, f64)>,
    ranks: Arc<Ranks>,
    given_classes: Option<Vec<RankClass>>,
    library: Library,
}

impl Job {
    /// Tokens in a micro-batch, where the file gives none.
    pub const DEFAULT_TOKENS: u64 = BatchTable::DEFAULT_TOKENS;

    /// Reads a job file. Errors carry their place in it.
    pub fn read(document: &Document) -> Result<Self, JobError> {
        let library = Library::new(document.folder());
        Self::resolve(document.parse()?, &library).map_err(|error| document.place(error))
    }

    /// Resolves `file`, with models from `library`.
    pub fn resolve(file: JobFile, library: &Library) -> Result<Self, JobError> {
        Self::resolve_classes(file, library, None)
    }

    fn resolve_classes(
        file: JobFile,
        library: &Library,
        given_classes: Option<Vec<RankClass>>,
    ) -> Result<Self, JobError> {
        let mut notes = Vec::new();
        let mut names = Names::default();
        let cluster = Cluster::new(&file)?;
        let mut models = models::resolve(&file, &cluster, library, &mut names, &mut notes)?;
        let mut specs = Range::try_from_fn(|end| {
            let mut spec = cluster.spec(end);
            for model in &models {
                let sized = model.sized.get(end);
                spec.add(sized.spec.clone()).map_err(|error| spec_error(&file, error))?;
                if let Some(pool) = spec.pools.get_mut(sized.spec.pool.index()) {
                    pool.floor += sized.lasting.iter().map(|&(_, bytes)| bytes).sum();
                }
            }
            Ok(spec)
        })?;
        for name in cluster.idle(&specs.low) {
            notes.push(format!("no model is on the GPUs of pool `{name}`"));
        }
        phases::add(&file, &mut names, &mut specs)?;

        let reader = Reader { spec: &specs.low, names: &names };
        let lists = Lists::read(&file.schedule, &reader)?;
        let seconds = reader.seconds(&file.seconds)?;
        syncs::refuse_mismatches(&specs.low, &models, &lists)?;
        specs.low.supplied_batches = has_supplied_batches(&specs.low, &lists);
        specs.high.supplied_batches = specs.low.supplied_batches;

        let new_machine =
            |spec| Machine::new(spec).map(Box::new).map_err(|error| spec_error(&file, error));
        let lay_out = |models: &[Model], specs: &Range<Spec>| {
            let classes = stages::classes(models, given_classes.as_deref())?;
            Ranks::new(specs, cluster.gpus_per_node, classes, &new_machine)
        };
        let mut ranks = lay_out(&models, &specs)?;
        if let Some(schedule) = &lists.schedule {
            for engine in startup::engines(&models, schedule) {
                let found = startup::found(engine, &models, ranks.groups(), schedule);
                models::resize_engine(&file, &cluster, &mut models, engine, &found)?;
                for (spec, end) in [(&mut specs.low, End::Low), (&mut specs.high, End::High)] {
                    let index = engine.index();
                    if let Some((old, new)) = spec.models.get_mut(index).zip(models.get(index)) {
                        old.clone_from(&new.sized.get(end).spec);
                    }
                }
                ranks = lay_out(&models, &specs)?;
            }
        }
        let rate = |rate: Option<Rate>| rate.map_or(LINK_BYTES_PER_SECOND, |rate| rate.0);
        Ok(Self {
            ranks: Arc::new(ranks),
            tolerated: lists::tolerated(&file.schedule)?,
            upload_rate: rate(file.cluster.upload_rate),
            download_rate: rate(file.cluster.download_rate),
            library: library.clone(),
            schedule: lists.schedule,
            work: lists.work,
            seconds,
            given_classes,
            file,
            names,
            models,
            notes,
        })
    }

    /// This job with some of its keys changed. No model is read again.
    pub fn with(&self, change: impl FnOnce(&mut JobFile)) -> Result<Self, JobError> {
        let mut file = self.file.clone();
        change(&mut file);
        Self::resolve_classes(file, &self.library, self.given_classes.clone())
    }

    /// This job with `schedule` as its own, if that changes any size. SGLang's KV pool follows what
    /// is on its GPUs when it starts, and so depends on the moves before that.
    pub fn sized_for(&self, schedule: &Schedule) -> Option<Self> {
        let lead = startup::lead(&self.models, schedule)?;
        if self.schedule.as_ref().and_then(|own| startup::lead(&self.models, own)) == Some(lead) {
            return None;
        }
        let table = schedule.table(self.spec(End::Low), &self.names);
        let resized = self.with(|file| {
            let tolerate = file.schedule.tolerate.take();
            file.schedule = ScheduleTable { tolerate, ..table };
        });
        resized.ok()
    }

    /// How long `[seconds]` says that `work` takes. What it does not name takes no time.
    pub fn seconds_of(&self, work: Transition) -> f64 {
        self.seconds.iter().find(|(named, _)| *named == work).map_or(0.0, |&(_, seconds)| seconds)
    }

    /// This job with its ranks divided into `classes` that hold different amounts, as pipeline
    /// stages do. Each pool's ranks go to the classes in order, in equal parts. A job with a
    /// Megatron pipeline has its stages as its classes, and takes no others.
    pub fn with_classes(&self, classes: Vec<RankClass>) -> Result<Self, JobError> {
        Self::resolve_classes(self.file.clone(), &self.library, Some(classes))
    }

    /// Every group of ranks that has a machine of its own: first the classes of rank, then any
    /// nodes that mix them. A schedule works only if all of these machines accept it.
    pub fn groups(&self) -> &[RankGroup] {
        self.ranks.groups()
    }

    /// The machine of the first of the [`groups`](Self::groups), at the start of the job.
    pub fn machine(&self, end: End) -> &Machine {
        self.groups()[0].machine(end)
    }

    /// What that machine is told.
    pub fn spec(&self, end: End) -> &Spec {
        self.machine(end).spec()
    }

    /// A spec that needs at least as much of a GPU and of a node as each of the
    /// [`groups`](Self::groups) does, so that a plan that fits it fits them all.
    pub fn envelope(&self, end: End) -> Spec {
        self.ranks.envelope(end)
    }

    /// The name of each pool, in the order of their ids.
    pub fn pool_names(&self) -> Vec<&str> {
        let has_main = self.spec(End::Low).pools.len() > self.file.pools.len();
        let named = self.file.pools.keys().map(String::as_str);
        has_main.then_some(MAIN_POOL).into_iter().chain(named).collect()
    }

    /// The part of the floor of `pool` that its models leave there, beyond the process's own.
    pub fn lasting_terms(&self, end: End, pool: PoolId) -> Vec<(Term, Bytes)> {
        let mut terms: Vec<(Term, Bytes)> = Vec::new();
        let models = self.models.iter().map(|model| model.sized.get(end));
        for &(term, bytes) in models.filter(|it| it.spec.pool == pool).flat_map(|it| &it.lasting) {
            match terms.iter_mut().find(|(known, _)| *known == term) {
                Some((_, sum)) => *sum += bytes,
                None => terms.push((term, bytes)),
            }
        }
        terms
    }

    /// Splits the `buffers` that a machine charges `transition` on a GPU of `pool` into named terms
    /// with exactly that sum. Buffers that a [`RankClass`] has resized get one name.
    pub fn buffer_terms(
        &self,
        end: End,
        pool: PoolId,
        transition: Transition,
        buffers: Bytes,
    ) -> Vec<(Term, Bytes)> {
        if buffers == Bytes::ZERO {
            return Vec::new();
        }
        let spec = self.spec(end);
        let is_in_pool = |id| spec.model(id).is_some_and(|model| model.pool == pool);
        let holder = match transition {
            Transition::Sync { from, to, .. } if !is_in_pool(from) => Some(to),
            _ => transition.model(),
        };
        let model = holder.and_then(|id| self.models.get(id.index()));
        let granule = spec.pools.get(pool.index()).map_or(Bytes::ZERO, |pool| pool.granule);
        let split = |sized: &Range<SizedModel>| {
            let mut terms = sized.get(end).buffer_terms(CostKind::of(transition)?);
            if let Transition::Gather(_) = transition {
                terms.extend(sized.get(end).buffer_terms(CostKind::GatherOrStart));
            }
            let named: Bytes = terms.iter().map(|&(_, bytes)| bytes).sum();
            let (_, largest) = terms.iter_mut().max_by_key(|(_, bytes)| *bytes)?;
            *largest += buffers - named;
            (named.round_up(granule) == buffers).then_some(terms)
        };
        let mut sizings =
            model.into_iter().flat_map(|it| [&it.sized].into_iter().chain(&it.stages));
        sizings.find_map(split).unwrap_or_else(|| vec![(Term::of_buffers(transition), buffers)])
    }
}

/// Whether batches come from a data set. They do in a job that never generates, unless it has a
/// rollout engine that does not validate either: that is more likely a forgotten `generate`.
fn has_supplied_batches(spec: &Spec, lists: &Lists) -> bool {
    let generates = lists.transitions().any(|it| it.generator().is_some());
    let validates = lists.transitions().any(|it| matches!(it, Transition::Validate(_)));
    let has_rollout = spec.models.iter().any(|model| model.serves.is_some());
    !generates && (validates || !has_rollout)
}

fn spec_error(file: &JobFile, error: SpecError) -> JobError {
    let (table, name, reason) = match error {
        SpecError::Model { model, reason } => {
            ("models", file.models.keys().nth(model.index()), reason)
        }
        SpecError::Phase { phase, reason } => {
            ("phases", file.phases.keys().nth(phase.index()), reason)
        }
        _ => return JobError::new(error.to_string()),
    };
    let key = Key::of([table, name.map_or("", String::as_str)]);
    key.error(format!("`{key}`: {reason}"))
}
