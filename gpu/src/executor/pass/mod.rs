//! The trainer's side of a pass: whole units out, gradients in.

mod parts;

use std::ops::Range;

use shardlock_core::{Access, Bytes, Change, ModelId, Part, Transition};
use shardlock_model::{Architecture, Dtype, Tensor, UnitKind};

use super::active::ActiveTransition;
use super::link::Link;
use super::peers::{Peers, Voting};
use super::reduction::Reduction;
use super::relay::{Bucket, Relay, Supply, TensorBlock};
use super::store::{Store, present};
use super::topology::Mesh;
use super::window::Prefetcher;
use super::{Executor, Stores};
use crate::device::{Card, Event, ForeignStream, Span, Stream};
use crate::error::{Error, Result, invalid};

/// What a trainer may do while it holds a ticket for `forward`, `backward`, `generate`, `validate`
/// or a phase of its own.
///
/// The ranks of a pool ask for the same units in the same order. They check that before each
/// collective, so a rank that strays, fails or leaves early is an error on all of them.
///
/// Buffers are the trainer's own: host slices ([`Span::of_mut`]), GPU buffers, or device pointers
/// ([`Span::foreign`]). Calls return when they are done with them, unless the trainer names its
/// stream with [`order_with`](Self::order_with). To compute while ranks communicate, use
/// [`start_gather`](Self::start_gather) and [`start_reduce`](Self::start_reduce).
pub struct Pass<'a> {
    link: &'a Link,
    peers: &'a mut Peers,
    voting: &'a mut Voting,
    stores: &'a Stores,
    changes: &'a [Change],
    mesh: Mesh,
    /// The weights, then the adapter that is on. An engine or a declared phase has none to gather.
    parameters: Vec<&'a Store>,
    /// The adapter is part of the weights already, so the trainer gets zeros for it.
    is_merged: bool,
    dtype: Dtype,
    order: Vec<usize>,
    micro_batches: u32,
    prefetcher: Option<Prefetcher<'a>>,
    buckets: Span<'a>,
    gradients: Option<Gradients<'a>>,
    working: Bytes,
    stream: Option<ForeignStream>,
    failure: Option<Error>,
}

/// A gather or a reduction that may still be using the trainer's buffers.
///
/// Hand it to [`Pass::wait`] before touching them again. Dropping it blocks until it has ended.
#[derive(Debug)]
#[must_use = "the buffers are in use until this is handed to `Pass::wait`"]
pub struct InFlight(Option<Event>);

impl Drop for InFlight {
    fn drop(&mut self) {
        // A failure is met again at the end of the pass.
        let _ = self.0.as_ref().map(Event::synchronize);
    }
}

/// The trainer's share of a pass.
pub(super) type Compute<'a> = &'a mut dyn FnMut(&mut Pass<'_>) -> Result<()>;

struct Gradients<'a> {
    store: &'a Store,
    /// Takes a sum over ranks to what is added.
    scale: f32,
    /// For each unit, whether its gradients hold nothing yet.
    is_new: Vec<bool>,
}

impl Executor {
    pub(super) fn pass(
        &mut self,
        active: ActiveTransition<'_>,
        compute: Compute<'_>,
    ) -> Result<()> {
        let spec = self.machine.spec();
        let transition = active.effects.transition();
        if let Transition::Run(phase) = transition {
            // A phase in several pools has the whole world vote, including pools that it spares.
            if active.changes.is_empty() && spec.phases[phase.index()].pool != self.topology.pool {
                return Ok(());
            }
            for change in
                active.changes.iter().filter(|it| it.part.part == Part::Grads && writes(it))
            {
                self.models[change.part.model.index()].training.state.norm = None;
            }
        }
        let runtime = transition.model().map(|id| &self.models[id.index()]);
        let dtype = runtime.map_or(Dtype::F32, |runtime| runtime.compute);
        // An engine and a declared phase work on parts where they lie, and gather nothing.
        let model = transition.model().filter(|&id| !self.is_engine(id));
        let mut order = model.map_or(Vec::new(), |id| self.models[id.index()].order.clone());
        let mut parameters = Vec::new();
        let mut gradients = None;
        for change in active.changes.iter().filter(|_| model.is_some()) {
            let store = self.stores.get(change.part)?;
            if change.part.part != Part::Grads {
                parameters.push(store);
                continue;
            }
            order.extend((0..order.len()).rev());
            let is_new = !change.from.exists();
            let ranks = spec.pools[self.topology.pool.index()].ranks;
            let state = &mut self.models[change.part.model.index()].training.state;
            let scale = state.accumulate(is_new) / ranks as f32;
            gradients =
                Some(Gradients { store, scale, is_new: vec![is_new; store.layout.units()] });
        }
        let micro_batches = match (transition, model.and_then(|id| spec.model(id))) {
            (Transition::Forward { .. }, Some(model)) => model.forward_micro_batches,
            (Transition::Backward { .. }, Some(model)) => model.micro_batches,
            _ => 1,
        };
        let (prefetcher, buckets) = match parameters.first().map(|base| base.shard()).transpose()? {
            Some(base) if base.region.is_host() => {
                let (prefetcher, rest) =
                    Prefetcher::new(base, order.clone(), micro_batches, active.scratch)?;
                (Some(prefetcher), rest)
            }
            _ => (None, active.scratch),
        };
        let mut pass = Pass {
            link: &self.link,
            peers: &mut self.peers,
            voting: active.voting,
            stores: &self.stores,
            changes: active.changes,
            mesh: self.topology.mesh(model.unwrap_or(ModelId(u8::MAX))),
            parameters,
            is_merged: model.is_some_and(|id| self.machine.is_merged(id)),
            dtype,
            order,
            micro_batches,
            prefetcher,
            buckets,
            gradients,
            working: active.effects.cost(self.topology.pool).working,
            stream: None,
            failure: None,
        };
        let computed = compute(&mut pass);
        pass.failure.take().map_or(computed, Err).and_then(|()| pass.finish())
    }
}

/// A tied embedding lies in the root, which is listed last and needed first.
pub(super) fn forward_order(architecture: &Architecture) -> Vec<usize> {
    let mut order: Vec<usize> = (0..architecture.units.len()).collect();
    let has = |kind| architecture.units.iter().any(|unit| unit.kind == kind);
    if has(UnitKind::Root) && !has(UnitKind::Embedding) {
        order.rotate_right(1);
    }
    order
}

impl<'a> Pass<'a> {
    /// Whether `transition` is one for [`Executor::work`].
    pub fn is_for(transition: Transition) -> bool {
        use Transition::{Backward, Forward, Generate, Run, Validate};
        matches!(transition, Forward { .. } | Backward { .. } | Generate(_) | Validate(_) | Run(_))
    }

    /// This rank's GPU.
    pub fn card(&self) -> &'a Card {
        &self.link.card
    }

    /// The GPU memory that the ticket leaves to the trainer.
    pub fn working(&self) -> Bytes {
        self.working
    }

    /// The dtype that units are gathered in.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// How many units there are to gather. An engine or a declared phase has none.
    pub fn units(&self) -> usize {
        self.parameters.first().map_or(0, |store| store.layout.units())
    }

    /// The units in the order that a streamed model prefetches them: forwards, and for `backward`
    /// then back again. Any other order works too, with more waiting.
    pub fn order(&self) -> &[usize] {
        &self.order
    }

    /// How many times the job says that this pass goes through its [`order`](Self::order).
    pub fn micro_batches(&self) -> u32 {
        self.micro_batches
    }

    /// What [`gather_into`](Self::gather_into) fills: the unit's weights, then its adapter's.
    /// While the adapter is merged into the weights, its tensors are filled with zeros.
    pub fn tensors(&self, unit: usize) -> Vec<&'a Tensor> {
        self.parameters.iter().flat_map(|&store| tensors(store, unit)).collect()
    }

    /// What [`reduce_from`](Self::reduce_from) takes gradients of. None, outside `backward`.
    pub fn trained_tensors(&self, unit: usize) -> Vec<&'a Tensor> {
        self.gradients.iter().flat_map(|gradients| tensors(gradients.store, unit)).collect()
    }

    /// Orders every later call after the work already queued on the trainer's `stream`, and the
    /// stream's later work after the call. The end of the pass waits for it too.
    pub fn order_with(&mut self, stream: ForeignStream) {
        self.stream = Some(stream);
    }

    /// Fills one buffer for each of the unit's [`tensors`](Self::tensors) with all of it, row-major,
    /// in the pass's [`dtype`](Self::dtype).
    pub fn gather_into(&mut self, unit: usize, buffers: &[Span<'_>]) -> Result<()> {
        let gather = self.start_gather(unit, buffers)?;
        self.wait(gather)
    }

    /// Queues [`gather_into`](Self::gather_into), without holding up the CPU or the trainer's
    /// stream. Start the next unit's gather, then compute on this unit, and the two overlap.
    ///
    /// The trainer then holds two units at once: set `Settings::overlaps` to have room for that.
    /// Host slices are filled before the call returns.
    pub fn start_gather(&mut self, unit: usize, buffers: &[Span<'_>]) -> Result<InFlight> {
        let fits = self.check(unit, &self.tensors(unit), buffers, self.dtype);
        self.agreed(&format!("the gather of unit {unit}"), fits, |pass| {
            let mut outcome = Ok(());
            let mut rest = buffers;
            for index in 0..pass.parameters.len() {
                let (ours, later) = rest.split_at(tensors(pass.parameters[index], unit).len());
                outcome = outcome.and(pass.gather_part(index, unit, ours));
                if index > 0 && pass.is_merged {
                    outcome = outcome.and_then(|()| pass.clear(ours));
                }
                rest = later;
            }
            outcome
        })
    }

    /// Takes one buffer of `dtype` for each of the unit's [`trained_tensors`](Self::trained_tensors),
    /// with this rank's gradients of all of it. Their mean over the pool's ranks is added, in fp32,
    /// to the rows that each rank owns. A unit that is never reduced has gradients of zero.
    pub fn reduce_from(&mut self, unit: usize, dtype: Dtype, buffers: &[Span<'_>]) -> Result<()> {
        let reduction = self.start_reduce(unit, dtype, buffers)?;
        self.wait(reduction)
    }

    /// Queues [`reduce_from`](Self::reduce_from), as [`start_gather`](Self::start_gather) does.
    pub fn start_reduce(
        &mut self,
        unit: usize,
        dtype: Dtype,
        buffers: &[Span<'_>],
    ) -> Result<InFlight> {
        let fits = match self.gradients {
            Some(_) => self.check(unit, &self.trained_tensors(unit), buffers, dtype),
            None => invalid("only `backward` takes gradients"),
        };
        let stage = format!("the reduction of unit {unit}");
        self.agreed(&stage, fits, |pass| pass.reduce(unit, dtype, buffers))
    }

    /// Gives the buffers of `work` back to the trainer. After [`order_with`](Self::order_with) that
    /// holds back the trainer's stream, and otherwise it blocks.
    pub fn wait(&mut self, mut work: InFlight) -> Result<()> {
        let Some(end) = &work.0 else { return Ok(()) };
        let waited = match self.stream {
            Some(stream) => end.signal(stream).map_err(Error::from),
            None => end.synchronize().map_err(Error::from).and_then(|()| self.peers.verdict()),
        };
        waited.inspect(|()| work.0 = None).inspect_err(|error| self.fail(error))
    }

    fn check(
        &self,
        unit: usize,
        tensors: &[&Tensor],
        buffers: &[Span<'_>],
        dtype: Dtype,
    ) -> Result<()> {
        let units = self.units();
        if unit >= units {
            return invalid(format!("there is no unit {unit}: this pass has {units}"));
        }
        if tensors.len() != buffers.len() {
            return invalid(format!(
                "unit {unit} needs {} buffers, not {}",
                tensors.len(),
                buffers.len()
            ));
        }
        tensors.iter().zip(buffers).try_for_each(|(tensor, buffer)| {
            match dtype.bytes(tensor.elements()).0 {
                bytes if bytes == buffer.len() => Ok(()),
                bytes => invalid(format!(
                    "{} takes {bytes} bytes in {dtype}, not {}",
                    tensor.name,
                    buffer.len()
                )),
            }
        })
    }

    /// Queues `collectives` once every rank is ready for them, after the trainer's stream.
    fn agreed(
        &mut self,
        stage: &str,
        fits: Result<()>,
        collectives: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<InFlight> {
        let ready = self.failure.take().map_or(fits, Err).and_then(|()| self.follow_trainer());
        let outcome = self.voting.cast(self.peers, stage, ready).and_then(|()| {
            collectives(self)?;
            Ok(InFlight(Some(self.link.card.record(Stream::Compute)?)))
        });
        outcome.inspect_err(|error| self.fail(error))
    }

    fn fail(&mut self, error: &Error) {
        // The trainer may free its buffers as soon as it hears of this.
        let _ = self.link.card.synchronize(Stream::Compute);
        self.failure = Some(error.clone());
    }

    fn follow_trainer(&self) -> Result<()> {
        let follow = |stream| self.link.card.wait_for_foreign(Stream::Compute, stream);
        Ok(self.stream.map_or(Ok(()), follow)?)
    }

    fn gather_part(&mut self, index: usize, unit: usize, buffers: &[Span<'_>]) -> Result<()> {
        let store = self.parameters[index];
        let held = store.gathered().map_or_else(|| store.shard(), Ok)?;
        let layout = held.layout;
        let stored = held.layout.dtype();
        let offsets = layout.span(layout.unit(unit));
        let (region, fetched) = match &mut self.prefetcher {
            Some(prefetcher) if index == 0 => prefetcher.fetch(self.link, unit)?,
            _ => (held.region.elements(offsets.clone(), stored)?, Ok(())),
        };
        let blocks = whole_tensors(store, unit, buffers, self.dtype);
        if layout.partition().ranks() == 1 {
            let whole = Bucket::in_place(layout, offsets, region);
            return fetched
                .and_then(|()| self.link.convert(Stream::Compute, &whole.unpack(&blocks)?));
        }
        let relay = Relay {
            layout,
            rank: store.rank,
            supply: Supply::Rows { region, start: offsets.start },
            holders: self.mesh.shards,
            keeps_rows: false,
            bridge: None,
            dtype: self.dtype,
            scratch: self.buckets,
            landing: 0,
            merged_in: None,
            targets: Some(&blocks),
        };
        fetched.and(relay.run(self.link, self.peers, offsets))
    }

    fn clear(&self, buffers: &[Span<'_>]) -> Result<()> {
        for &buffer in buffers {
            if buffer.is_on_gpu() {
                self.link.card.zero(Stream::Compute, buffer)?;
            } else {
                let zeros = vec![0_u8; buffer.len() as usize];
                self.link.card.copy(Stream::Compute, Span::of(&zeros), buffer)?;
            }
        }
        Ok(())
    }

    fn reduce(&mut self, unit: usize, dtype: Dtype, buffers: &[Span<'_>]) -> Result<()> {
        let Gradients { store, scale, is_new } = present(self.gradients.as_mut())?;
        let reduction = Reduction {
            sums: store.shard()?,
            is_new: std::mem::take(&mut is_new[unit]),
            terms: &whole_tensors(store, unit, buffers, dtype),
            scale: *scale,
            mesh: self.mesh,
        };
        reduction.run(self.link, self.peers, unit_offsets(store, unit), self.buckets)
    }

    fn finish(self) -> Result<()> {
        if let Some(Gradients { store, is_new, .. }) = &self.gradients {
            for unit in (0..is_new.len()).filter(|&unit| is_new[unit]) {
                self.link
                    .zero(store.shard()?.region.elements(unit_offsets(store, unit), Dtype::F32)?)?;
            }
        }
        if self.prefetcher.is_some() {
            self.link.card.follow(Stream::Compute, Stream::Upload)?;
        }
        self.follow_trainer()
    }
}

fn writes(change: &Change) -> bool {
    matches!(change.access, Access::Update | Access::Overwrite)
}

fn tensors(store: &Store, unit: usize) -> &[Tensor] {
    &store.layout.tensors()[store.layout.unit(unit)]
}

fn unit_offsets(store: &Store, unit: usize) -> Range<u64> {
    store.layout.span(store.layout.unit(unit))
}

/// The trainer's buffers as blocks.
fn whole_tensors<'s>(
    store: &Store,
    unit: usize,
    buffers: &[Span<'s>],
    dtype: Dtype,
) -> impl Fn(usize) -> Result<TensorBlock<'s>> {
    let first = store.layout.unit(unit).start;
    move |tensor| {
        let slice = store.whole.slice(tensor, 0);
        Ok(TensorBlock {
            place: (present(buffers.get(tensor - first).copied())?.into(), dtype),
            slice,
        })
    }
}
