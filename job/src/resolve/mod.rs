//! From a job file's keys to what the machine and the executor are told.

mod cluster;
mod declared;
mod engine;
mod extras;
mod library;
mod models;
mod syncs;
mod trainer;

use std::sync::Arc;

use shardlock_core::{Allocator, Bytes, Transition};
use shardlock_core::{Consequence, CustomPhase, Machine, Names, Op, Rule, Spec, SpecError};
use shardlock_model::layout;

pub use library::Library;
pub use models::{Model, ModelKind};

use crate::error::{JobError, Key};
use crate::file::{Document, JobFile, Range, Rate};
use crate::range::End;
use crate::ranks::{RankClass, RankGroup, Ranks};
use crate::schedule::{Reader, Schedule};
use crate::words::suggest;

/// What PCIe 4.0 x16 carries in practice from pinned memory, each way.
const LINK_BYTES_PER_SECOND: Bytes = Bytes(25_000_000_000);

/// A job with its models found and its sizes worked out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// Its keys.
    #[doc(hidden)]
    pub file: JobFile,
    /// The names of its ids.
    pub names: Names,
    /// Its models, in the order of their ids.
    #[doc(hidden)]
    pub models: Vec<Model>,
    /// The schedule, if the file has one.
    pub schedule: Option<Schedule>,
    /// The work of a step, if the file gives that in place of a schedule.
    #[doc(hidden)]
    pub work: Option<Vec<Op>>,
    /// Rules whose breach is skipped with a warning.
    #[doc(hidden)]
    pub tolerated: Vec<Rule>,
    /// Bytes per second over one card's host link, to the card.
    #[doc(hidden)]
    pub upload_rate: Bytes,
    /// The same, to the host.
    #[doc(hidden)]
    pub download_rate: Bytes,
    /// What was assumed or is approximate, for the report.
    pub notes: Vec<String>,
    ranks: Arc<Ranks>,
    library: Library,
}

impl Job {
    /// Tokens in a micro-batch, where the file gives none.
    #[doc(hidden)]
    pub const DEFAULT_TOKENS: u64 = 4096;

    /// Reads a job file. Errors carry their place in it.
    pub fn read(document: &Document) -> Result<Self, JobError> {
        let library = Library::new(document.folder());
        Self::resolve(document.parse()?, &library).map_err(|error| document.place(error))
    }

    /// Resolves `file`, with models from `library`.
    #[doc(hidden)]
    pub fn resolve(file: JobFile, library: &Library) -> Result<Self, JobError> {
        Self::resolve_classes(file, library, vec![RankClass::all()])
    }

    fn resolve_classes(
        file: JobFile,
        library: &Library,
        classes: Vec<RankClass>,
    ) -> Result<Self, JobError> {
        let mut notes = Vec::new();
        let mut names = Names::default();
        let pools = cluster::Pools::new(&file)?;
        let models = models::resolve(&file, &pools, library, &mut names, &mut notes)?;
        let mut specs = [End::Low, End::High].map(|end| pools.spec(&file, end));
        for model in &models {
            for (spec, model) in specs.iter_mut().zip(model.specs.clone()) {
                spec.add(model).map_err(|error| spec_error(&file, error))?;
            }
        }
        notes.extend(
            pools.idle(&specs[0]).map(|name| format!("no model is on the GPUs of pool `{name}`")),
        );
        add_phases(&file, &mut names, &mut specs)?;

        let reader = Reader { spec: &specs[0], names: &names };
        let (schedule, work) = read_schedule(&file, &reader)?;
        let lists = schedule.iter().flat_map(|s| [&s.init, &s.step]).chain(&work);
        let transition = |op: &Op| if let Op::Do(it) = op { Some(*it) } else { None };
        let written: Vec<_> = lists.flatten().filter_map(transition).collect();
        syncs::refuse_mismatches(&specs[0], &models, &written, schedule.is_some())?;
        let has = |wanted: fn(&Transition) -> bool| written.iter().any(wanted);
        // An engine that neither generates nor validates is more likely a forgotten `generate`.
        let is_supplied = !has(|it| matches!(it, Transition::Generate(_)))
            && (has(|it| matches!(it, Transition::Validate(_)))
                || !specs[0].models.iter().any(|model| model.is_engine()));
        let [low, high] = specs.map(|mut spec| {
            spec.supplied_batches = is_supplied;
            spec
        });
        let machine = |spec| Machine::new(spec).map_err(|error| spec_error(&file, error));
        let ranks = Ranks::new(&Range { low, high }, pools.gpus_per_node, classes, &machine)?;
        let rate = |rate: Option<Rate>| rate.map_or(LINK_BYTES_PER_SECOND, |rate| rate.0);
        Ok(Self {
            ranks: Arc::new(ranks),
            tolerated: tolerated(&file)?,
            upload_rate: rate(file.cluster.upload_rate),
            download_rate: rate(file.cluster.download_rate),
            library: library.clone(),
            file,
            names,
            models,
            schedule,
            work,
            notes,
        })
    }

    /// This job with some of its keys changed. No model is read again.
    #[doc(hidden)]
    pub fn with(&self, change: impl FnOnce(&mut JobFile)) -> Result<Self, JobError> {
        let mut file = self.file.clone();
        change(&mut file);
        Self::resolve_classes(file, &self.library, self.ranks.classes().to_vec())
    }

    /// This job with its ranks divided into `classes` that hold different amounts, as pipeline
    /// stages do. Each pool's ranks go to the classes in order, in equal parts.
    pub fn with_classes(&self, classes: Vec<RankClass>) -> Result<Self, JobError> {
        Self::resolve_classes(self.file.clone(), &self.library, classes)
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
    #[doc(hidden)]
    pub fn pool_names(&self) -> Vec<&str> {
        let has_main = self.spec(End::Low).pools.len() > self.file.pools.len();
        let named = self.file.pools.keys().map(String::as_str);
        has_main.then_some(cluster::MAIN_POOL).into_iter().chain(named).collect()
    }
}

type Lists = (Option<Schedule>, Option<Vec<Op>>);

fn read_schedule(file: &JobFile, reader: &Reader<'_>) -> Result<Lists, JobError> {
    let table = &file.schedule;
    let read =
        |name, entries: &Option<Vec<_>>| entries.as_ref().map(|e| reader.list(name, e)).transpose();
    let (init, step, work) =
        (read("init", &table.init)?, read("step", &table.step)?, read("work", &table.work)?);
    let key = Key::of(["schedule", "work"]);
    if init.is_none() && step.is_none() {
        let is_move = |op: &&Op| matches!(op, Op::Do(t) if t.phase(reader.spec).is_none());
        if let Some(Op::Do(transition)) = work.iter().flatten().find(is_move) {
            let message = format!("`{}` is a move, not work", reader.names.show(transition));
            return Err(key.error(message).help("remove it: the scheduler writes the moves"));
        }
        return Ok((None, work));
    }
    if work.is_some() {
        let error = key.error("`work` is for the scheduler, which `init` and `step` replace");
        return Err(error.help("keep either `work`, or `init` and `step`"));
    }
    Ok((Some(Schedule { init: init.unwrap_or_default(), step: step.unwrap_or_default() }), None))
}

fn add_phases(file: &JobFile, names: &mut Names, specs: &mut [Spec; 2]) -> Result<(), JobError> {
    for (name, table) in &file.phases {
        let key = Key::of(["phases", name]);
        names
            .add_phase(name)
            .map_err(|error| key.error(format!("cannot add the phase {name:?}: {error}")))?;
        for spec in specs.iter_mut() {
            let reader = Reader { spec, names };
            let reads = reader.parts(&table.reads, &key.name("reads"))?;
            let writes = reader.parts(&table.writes, &key.name("writes"))?;
            let first = writes.iter().chain(reads.iter()).find_map(|id| spec.model(id.model));
            let mut phase = CustomPhase::new(reads, writes);
            phase.pool = first.map(|model| model.pool).unwrap_or_default();
            phase.cost.working = table.memory.unwrap_or_default().0;
            if spec.pools.iter().all(|pool| pool.allocator == Allocator::Exact) {
                phase.cost.buffers = layout::phase_buffers(spec, &phase);
            }
            let full = |_| key.error("there are too many phases");
            spec.phases.push(phase).map_err(full)?;
        }
    }
    Ok(())
}

fn tolerated(file: &JobFile) -> Result<Vec<Rule>, JobError> {
    let harmless = || Rule::ALL.iter().filter(|rule| rule.consequence() == Consequence::Waste);
    let read = |(index, name): (usize, &String)| {
        harmless().copied().find(|rule| rule.name() == name).ok_or_else(|| {
            let key = Key::of(["schedule", "tolerate"]).index(index);
            let known = suggest(name, harmless().map(|rule| rule.name()));
            key.error(format!("`{name}` is not a rule whose breach is harmless")).help(known)
        })
    };
    file.schedule.tolerate.iter().flatten().enumerate().map(read).collect()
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

/// A count that must be at least one, or `default` where it is left out.
fn positive(value: Option<u32>, default: u32, key: &Key) -> Result<u32, JobError> {
    match value {
        Some(0) => Err(key.error(format!("`{key}` must be at least 1"))),
        value => Ok(value.unwrap_or(default)),
    }
}
