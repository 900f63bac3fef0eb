//! The executor: a [`Machine`] and the bytes that it describes.

mod active;
mod arena;
mod delta;
mod journal;
mod link;
mod merge;
mod moves;
mod pass;
mod peers;
mod pipeline;
mod protocol;
mod reduction;
mod relay;
mod reserve;
mod save;
mod setup;
mod store;
mod sync;
mod takeover;
mod topology;
mod training;
mod update;
mod view;
mod window;

use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;

pub use pass::{InFlight, Pass};
pub use setup::{Model, Setup};
use shardlock_core::journal::Record;
use shardlock_core::{Allocator, Bytes, Machine, ModelId, Names, Part, PartId, PoolId};
use shardlock_core::{Change, Traffic, Transition};
use shardlock_model::Dtype;
use shardlock_model::layout::{Layout, phase_buffers};
pub use training::{Clip, MaxNorm, Step, Training, Window};
pub use view::View;

use self::arena::Arena;
use self::journal::Journal;
use self::link::Link;
use self::peers::Peers;
use self::save::Saver;
use self::store::Store;
use self::topology::Topology;
use crate::checkpoint::Checkpoints;
use crate::collectives::Collectives;
use crate::device::Card;
use crate::error::{Error, Result, invalid, text};

/// One rank of a job: checks each transition, agrees on it with the other ranks, and carries it out.
///
/// Every rank of every pool runs the same transitions in the same order. A rank only records those
/// of other pools, and does not wait for them.
///
/// A transition that fails does so on all ranks that take part in it. A refused one has changed
/// nothing. After any other failure, a move can be tried again, and what was being written in place
/// is undefined until it is filled, synced, resumed or discarded. The exception is an error that
/// [`is_fatal`](Error::is_fatal), after which the process has to restart.
pub struct Executor {
    machine: Machine,
    names: Names,
    journal: Journal,
    link: Link,
    arena: Arena,
    peers: Peers,
    topology: Topology,
    /// [`Setup::arithmetic`], to compare with other ranks'.
    arithmetic: String,
    stores: Stores,
    models: Vec<ModelRuntime>,
    checkpoints: Option<Checkpoints>,
    /// A ticket is out. Between transitions, that means that a closure panicked.
    has_ticket: bool,
    /// A failure may have left work on the streams.
    needs_sync: bool,
    /// The onload that takes over the memory of the offload that is running.
    heir: Option<Change>,
    /// The onload whose copy has begun.
    awaited: Option<Transition>,
    last: Measured,
}

/// What belongs to a model and to none of its parts.
struct ModelRuntime {
    compute: Dtype,
    /// The order in which a pass without gradients is expected to ask for its units.
    order: Vec<usize>,
    lora_rank: u32,
    lora_scale: Option<f32>,
    training: Training,
    saver: Saver,
}

struct Stores(BTreeMap<PartId, Store>);

impl Stores {
    fn get(&self, id: PartId) -> Result<&Store> {
        self.0.get(&id).map_or_else(|| invalid("the job has no such part"), Ok)
    }
}

/// What a transition took on this rank, as measured at the GPU and not by the ledger.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Measured {
    /// The most memory that was mapped on the GPU.
    pub gpu_peak: Bytes,
    /// What crossed the host link. The bytes of an `async` save count when it is waited for.
    pub traffic: Traffic,
}

impl Executor {
    /// Joins the other ranks of `world`, with every part on meta. All of them call this together.
    pub fn new(setup: &Setup, card: Card, world: Box<dyn Collectives>) -> Result<Self> {
        setup.validate(world.size())?;
        let mut spec = setup.spec.clone();
        for pool in &mut spec.pools {
            if pool.allocator != Allocator::Exact {
                return invalid(
                    "this job describes PyTorch's allocator, and the executor has its own",
                );
            }
            pool.granule = card.granule();
        }
        for (spec, model) in spec.models.iter_mut().zip(&setup.models) {
            spec.clipped |= model.clip.is_some();
        }
        for (phase, declared) in spec.phases.iter_mut().zip(&setup.spec.phases) {
            phase.cost.buffers = phase.cost.buffers.max(phase_buffers(&setup.spec, declared));
        }
        let machine = Machine::new(spec).map_err(text)?;
        let rank = world.rank() as u32;
        let mut peers = Peers::new(world);
        let arithmetic = setup.arithmetic();
        let topology = Topology::new(&machine, &setup.names, &arithmetic, rank, &mut peers)?;
        let mut stores = BTreeMap::new();
        let mut models = Vec::new();
        for ((id, spec), model) in machine.spec().each_model().zip(&setup.models) {
            for part in spec.parts() {
                let (layout, source) = model.part(spec, part);
                let bytes = spec.size(part).shard;
                setup::check_size(setup.names.show(&id.part(part)), bytes, &layout)?;
                let mut pool = machine.spec().pools[spec.pool.index()];
                if !machine.spec().moves_in_chunks(id.part(part)) {
                    pool.offload_chunk = Bytes::ZERO;
                }
                let store = Store::new(layout, bytes, pool, topology.rank % spec.shards, source);
                stores.insert(id.part(part), store);
            }
            models.push(ModelRuntime {
                compute: model.compute,
                order: pass::forward_order(&model.architecture),
                lora_rank: setup.trained_rank(id),
                lora_scale: model.lora_scale,
                training: Training::new(model.clip),
                saver: Saver::default(),
            });
        }
        Ok(Self {
            machine,
            names: setup.names.clone(),
            journal: Journal::default(),
            arena: Arena::new(card.clone()),
            link: Link::new(card),
            peers,
            topology,
            arithmetic,
            stores: Stores(stores),
            models,
            checkpoints: setup.checkpoints.clone(),
            has_ticket: false,
            needs_sync: false,
            heir: None,
            awaited: None,
            last: Measured::default(),
        })
    }

    /// Carries on in a new `world`, after an error that broke the old one. All ranks call this
    /// together, each with the rank that it had. Every part stays as it is.
    pub fn rejoin(&mut self, world: Box<dyn Collectives>) -> Result<()> {
        if (world.rank(), world.size()) != self.peers.rank_and_size() {
            return invalid("a rank rejoins in its old place; for another, save and resume");
        }
        let rank = world.rank() as u32;
        let mut peers = Peers::new(world);
        self.topology =
            Topology::new(&self.machine, &self.names, &self.arithmetic, rank, &mut peers)?;
        self.peers = peers;
        Ok(())
    }

    /// Runs a transition that needs no computing from the trainer: any but those of
    /// [`work`](Self::work).
    pub fn run(&mut self, transition: Transition) -> Result<()> {
        self.transact(transition, None)
    }

    /// Runs `forward`, `backward`, `generate`, `validate` or a declared phase, with `compute` doing
    /// the trainer's share. It is called only on the ranks of pools that the transition runs in,
    /// or that hold a part that it uses.
    pub fn work<E: From<Error>>(
        &mut self,
        transition: Transition,
        mut compute: impl FnMut(&mut Pass<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut own = None;
        let mut compute = |pass: &mut Pass<'_>| {
            own = compute(pass).err();
            own.as_ref().map_or(Ok(()), |_| Err(Error::Abandoned))
        };
        let outcome = self.transact(transition, Some(&mut compute));
        own.map_or(outcome.map_err(E::from), Err)
    }

    /// Where everything is. [`Machine::check`] says what a transition would do.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// The names of the job, which read and print transitions.
    pub fn names(&self) -> &Names {
        &self.names
    }

    /// This rank's GPU.
    pub fn card(&self) -> &Card {
        &self.link.card
    }

    /// This rank's pool, and its index there.
    pub fn place(&self) -> (PoolId, u32) {
        (self.topology.pool, self.topology.rank)
    }

    /// What the last transition took.
    pub fn last(&self) -> Measured {
        self.last
    }

    /// Where the tensors of a part lie in its buffer.
    pub fn layout(&self, part: PartId) -> Result<&Layout> {
        self.stores.get(part).map(|store| &store.layout)
    }

    /// The address of a part's buffer, from its first time on the GPU. It survives `offload` and
    /// `sleep`, so captured CUDA graphs stay valid.
    pub fn address(&self, part: PartId) -> Option<u64> {
        self.stores.get(part).ok()?.address()
    }

    /// The optimizer, clipping and progress of a trained model.
    pub fn training(&mut self, model: ModelId) -> Result<&mut Training> {
        let is_trained =
            self.machine.spec().model(model).is_some_and(|spec| spec.role.is_trained());
        match self.models.get_mut(model.index()) {
            Some(runtime) if is_trained => Ok(&mut runtime.training),
            _ => invalid(format!("`{}` is not a trained model", self.names.show(&model))),
        }
    }

    /// Records every call on the machine from now on, for `shardlock replay`.
    pub fn keep_journal(&mut self, sink: impl Write + Send + 'static) -> Result<()> {
        self.journal = Journal::open(&self.machine, &self.names, Box::new(sink))?;
        Ok(())
    }

    /// Marks the start of a training step in the journal.
    pub fn mark_step(&mut self, step: u64) {
        self.journal.append(Record::Step(step));
    }

    /// The part of `model` that a step updates.
    fn trained_part(&self, model: ModelId) -> PartId {
        model.part(self.machine.spec().model(model).map_or(Part::Weights, |m| m.trained_part()))
    }

    /// The adapter that `model` runs under unless a pass names another.
    fn own_adapter(&self, model: ModelId) -> Option<PartId> {
        Some(self.trained_part(model)).filter(|trained| trained.part != Part::Weights)
    }

    fn is_engine(&self, model: ModelId) -> bool {
        self.machine.spec().model(model).is_some_and(|spec| spec.is_engine())
    }
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Executor").field(&self.place()).field(self.card()).finish()
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        // A background save is finished, not cut off. Only `wait` can report how it went.
        for model in &mut self.models {
            drop(model.saver.join(&self.link));
        }
    }
}
