//! Which parts a transition touches, and the state that it leaves each in.
//!
//! This refuses nothing. It says what a transition would do, and the rules judge that.

use heapless::Vec;

use crate::limits::CHANGES_MAX;
use crate::machine::state::Binding;
use crate::{Access, AdapterChoice, Bytes, CardCopy, Change, Contents, HostCopy, ModelId};
use crate::{ModelSpec, Part, PartId, PartState, Pending, Placement, Pool, SaveMode, Spec, State};
use crate::{Role, SyncOptions, Target, Transition};

/// Why a transition has no meaning for a job.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Meaningless {
    UnknownId,
    TooManyParts,
}

type Listed = Result<(), Meaningless>;

/// Appends to `changes` every part that `transition` touches.
pub(crate) fn list_changes(
    spec: &Spec,
    state: &State,
    transition: Transition,
    changes: &mut Vec<Change, CHANGES_MAX>,
) -> Listed {
    let mut list = ChangeList { spec, state, changes };
    match (transition, transition.model()) {
        (Transition::Wait(target), _) => list.wait(target),
        (Transition::Run(phase), _) => {
            let phase = spec.phases.get(phase.index()).ok_or(Meaningless::UnknownId)?;
            for id in phase.parts().iter() {
                if phase.writes.contains(id) {
                    list.touch(id, Access::Update, |part| part.written(Contents::Trained))?;
                } else if phase.reads.contains(id) {
                    list.read(id)?;
                } else {
                    list.touch(id, Access::ReadHost, |part| part)?;
                }
            }
            Ok(())
        }
        (_, Some(id)) => {
            let (model, pool) = spec.placed(id).ok_or(Meaningless::UnknownId)?;
            list.on_model(transition, id, model, pool)?;
            list.lock_shared_buffer(id)
        }
        (_, None) => Ok(()),
    }
}

struct ChangeList<'a> {
    spec: &'a Spec,
    state: &'a State,
    changes: &'a mut Vec<Change, CHANGES_MAX>,
}

impl ChangeList<'_> {
    fn on_model(&mut self, t: Transition, id: ModelId, model: &ModelSpec, pool: &Pool) -> Listed {
        let keeps = |target: Target, choice: Option<bool>| {
            choice.unwrap_or(model.keeps_host_copy(target.part.unwrap_or(Part::Weights), pool))
        };
        match t {
            Transition::Load { by, .. } => self.place(id.into(), |_| PartState {
                host: Some(by),
                contents: Contents::Source,
                ..PartState::META
            }),
            Transition::Shard(_) => self.place(id.into(), |part| PartState {
                contents: part.contents,
                ..new_shard(model.streams(Part::Weights))
            }),
            Transition::Fill(_) => model.parameters().try_for_each(|part| {
                self.touch(id.part(part), Access::Overwrite, |part| part.written(Contents::Source))
            }),
            Transition::Tie(_) | Transition::RebuildBuffers(_) => {
                self.place(id.part(Part::Weights).into(), |part| part)
            }
            Transition::Onload { target, .. }
                if is_buffer(model, target) && !self.state.part(id.part(Part::Grads)).exists() =>
            {
                self.place(target, |_| unused(model.streams(Part::Grads)))
            }
            Transition::Offload { target, .. }
                if is_buffer(model, target)
                    && !self.state.part(id.part(Part::Grads)).has_values() =>
            {
                self.place(target, |_| PartState::META)
            }
            Transition::Onload { target, asynchronous, keep_host } => {
                self.place(target, |part| onloaded(part, keeps(target, keep_host), asynchronous))
            }
            Transition::Offload { target, asynchronous } => {
                self.place(target, |part| offloaded(part, asynchronous))
            }
            Transition::OffloadChunks { part: id, chunks, asynchronous } => {
                let is_all = pool.head(model.size(id.part).shard, chunks) == Bytes::ZERO;
                self.place(id.into(), |part| match chunks {
                    _ if is_all => offloaded(part, asynchronous),
                    0 => part,
                    _ => split(part, chunks, asynchronous),
                })
            }
            Transition::Gather(_) => self.change_gpu_copy(id, CardCopy::Shard, CardCopy::Gathered),
            Transition::Reshard(_) => self.change_gpu_copy(id, CardCopy::Gathered, CardCopy::Shard),
            Transition::Discard(target) => self.place(target, |_| PartState::META),
            Transition::BuildOptimizer(_) | Transition::ResetOptimizer(_) => {
                self.place(id.part(model.trained_part()).into(), |part| part)?;
                if model.preallocates {
                    return self.preallocate(id, model);
                }
                self.place_if_known(id.part(Part::Optimizer), |_| PartState::META)
            }
            Transition::Start { dummy, .. } => {
                let contents = if dummy { Contents::Undefined } else { Contents::Source };
                self.place_if_known(id.part(Part::Weights), |_| PartState {
                    contents,
                    ..new_shard(false)
                })?;
                self.place_if_known(id.part(Part::Kv), |_| EMPTY_KV)
            }
            Transition::Sleep { deep, .. } => {
                self.place_if_known(id.part(Part::Weights), |part| asleep(part, deep))?;
                self.place_if_known(id.part(Part::Kv), |_| PartState::META)
            }
            Transition::Release { part: id, deep } => self.place(id.into(), |part| {
                if id.part == Part::Kv { PartState::META } else { asleep(part, deep) }
            }),
            Transition::GenerateAsync(_) => {
                let start = |part| PartState { pending: Some(Pending::Generate), ..part };
                self.touch(id.part(Part::Weights), Access::Read, start)?;
                if model.is_engine() {
                    self.touch(id.part(Part::Kv), Access::Read, start)?;
                }
                Ok(())
            }
            Transition::Abort(_) => {
                self.place_if_known(id.part(Part::Weights), aborted)?;
                self.place_if_known(id.part(Part::Kv), aborted)
            }
            Transition::Backup(_) => {
                self.place(id.into(), |part| if part.is_on_card() { backed_up(part) } else { part })
            }
            Transition::Pause(_) => self.pause(id),
            Transition::Unpause(_) => self.unpause(id, model, pool),
            Transition::Wake { target, keep_host } => self.wake(target, keeps(target, keep_host)),
            Transition::Sync { to, options, .. } => self.sync(id, model, to, options),
            Transition::Generate(_) | Transition::Validate(_) => {
                self.infer(id, model, AdapterChoice::Own)
            }
            Transition::Forward { adapter, .. } => self.infer(id, model, adapter),
            Transition::Backward { adapter, .. } => {
                self.read_model(id, model, adapter)?;
                self.accumulate(id.part(Part::Grads), model)
            }
            Transition::Clip(_) => {
                self.use_if_there(id.part(Part::Grads), Access::Update, |grads| {
                    grads.written(Contents::Trained)
                })
            }
            Transition::Step(_) => {
                let trained = id.part(model.trained_part());
                self.touch(trained, Access::Update, |part| part.written(Contents::Trained))?;
                self.use_if_there(id.part(Part::Grads), Access::Read, |grads| {
                    if model.preallocates {
                        grads.written(Contents::Source)
                    } else {
                        PartState::META
                    }
                })?;
                self.accumulate(id.part(Part::Optimizer), model)
            }
            Transition::Save { mode, .. } => {
                let save = |part| match mode {
                    SaveMode::Async => PartState { pending: Some(Pending::Save), ..part },
                    SaveMode::Blocking | SaveMode::Staged => saved(part),
                };
                self.touch(id.part(model.trained_part()), Access::Read, save)?;
                self.use_if_there(id.part(Part::Optimizer), Access::Read, save)
            }
            Transition::Resume(_) => self.resume(id, model),
            Transition::Merge(_) | Transition::Unmerge(_) => {
                self.touch(id.part(Part::Weights), Access::Update, |part| {
                    part.written(part.contents)
                })?;
                model.own_adapter().map_or(Ok(()), |own| self.read(id.part(Part::Adapter(own))))
            }
            Transition::Reload { checkpoint: false, .. } => {
                self.receive(id, Contents::Source, false)
            }
            Transition::Reload { checkpoint: true, .. } => {
                self.receive(id, Contents::Copied, t.adapter_receiver(self.spec).is_some())?;
                // Locked, so that no save replaces the checkpoint while it is being read.
                let actor = model
                    .serves
                    .and_then(|actor| Some(actor.part(self.spec.model(actor)?.trained_part())));
                actor.map_or(Ok(()), |saved| self.place(saved.into(), |part| part))
            }
            Transition::Wait(_) | Transition::Trim | Transition::Run(_) => Ok(()),
        }
    }

    /// The master weights appear beside the parameters, and the gradient buffer only on the GPU.
    fn preallocate(&mut self, id: ModelId, model: &ModelSpec) -> Listed {
        let is_on_card = self.state.part(id.part(model.trained_part())).is_on_card();
        let on_host = model.streams(Part::Optimizer) || !is_on_card;
        self.place_if_known(id.part(Part::Optimizer), |_| unused(on_host))?;
        self.place_if_known(id.part(Part::Grads), |grads| {
            if is_on_card && !grads.exists() { unused(false) } else { grads }
        })
    }

    /// Ending what is pending makes the change one that the rules refuse, even on the host.
    fn pause(&mut self, id: ModelId) -> Listed {
        let leave = |part| offloaded(finished(part), false);
        self.place(id.into(), leave)?;
        self.place_if_known(id.part(Part::Grads), |_| PartState::META)?;
        self.place_if_known(id.part(Part::Optimizer), leave)?;
        self.spec.swapped_with(id).try_for_each(|(guest, _)| self.place(guest.into(), leave))
    }

    /// Models that swap into this one stay on the host.
    fn unpause(&mut self, id: ModelId, model: &ModelSpec, pool: &Pool) -> Listed {
        let is_built = self.state.part(id.part(Part::Optimizer)).exists();
        model.parts().try_for_each(|name| {
            self.place(id.part(name).into(), |part| match name {
                _ if model.streams(name) => part,
                // What has not been sharded yet was never on the GPU.
                _ if model.shards > 1 && part.host.is_some_and(|it| it != HostCopy::Shard) => part,
                Part::Grads if model.preallocates && is_built && !part.exists() => unused(false),
                _ => onloaded(part, model.keeps_host_copy(name, pool), false),
            })
        })
    }

    /// Weights that enter a shared buffer lock the others that use it, so that two tickets cannot
    /// both find it free.
    fn lock_shared_buffer(&mut self, id: ModelId) -> Listed {
        let weights = id.part(Part::Weights);
        if !self.changes.iter().any(|change| change.part == weights && change.takes_card()) {
            return Ok(());
        }
        self.spec
            .swapped_with(id)
            .try_for_each(|(other, _)| self.place(other.part(Part::Weights).into(), |part| part))
    }

    fn wake(&mut self, target: Target, keep_host: bool) -> Listed {
        if target.part.is_some_and(|part| !self.spec.has(target.model.part(part))) {
            return Err(Meaningless::UnknownId);
        }
        if target.part != Some(Part::Kv) {
            self.place_if_known(target.model.part(Part::Weights), |part| {
                if part.exists() { onloaded(part, keep_host, false) } else { new_shard(false) }
            })?;
        }
        if target.part != Some(Part::Weights) {
            let awake = |part: PartState| if part.exists() { part } else { EMPTY_KV };
            self.place_if_known(target.model.part(Part::Kv), awake)?;
        }
        Ok(())
    }

    fn sync(&mut self, id: ModelId, model: &ModelSpec, to: ModelId, how: SyncOptions) -> Listed {
        if how.only_adapter {
            self.read(id.part(model.trained_part()))?;
        } else {
            let adapter = if how.only_weights { AdapterChoice::Off } else { AdapterChoice::Own };
            self.read_model(id, model, adapter)?;
        }
        // A reference that is copied from an untrained actor is as good as a loaded one.
        let is_original = self.spec.model(to).is_some_and(|to| to.role == Role::Reference)
            && self.state.models.get(id.index()).is_some_and(|from| from.sends_source(model, how));
        let contents = if is_original { Contents::Source } else { Contents::Copied };
        self.receive(to, contents, how.only_adapter)
    }

    fn receive(&mut self, id: ModelId, contents: Contents, only_adapter: bool) -> Listed {
        self.touch(id.part(Part::Weights), Access::Overwrite, |part| match part.contents {
            // An adapter cannot make up for a base that is not there.
            Contents::Undefined if only_adapter => part.written(Contents::Undefined),
            _ => part.written(contents),
        })
    }

    fn resume(&mut self, id: ModelId, model: &ModelSpec) -> Listed {
        let trained = id.part(model.trained_part());
        self.touch(trained, Access::Overwrite, |part| part.written(Contents::Copied))?;
        if self.state.models.get(id.index()).is_none_or(|m| m.optimizer == Binding::None) {
            return Ok(());
        }
        // State that does not exist yet appears beside its parameters.
        let on_host = model.streams(Part::Optimizer) || !self.state.part(trained).is_on_card();
        self.touch(id.part(Part::Optimizer), Access::Overwrite, |part| {
            if part.exists() { part } else { new_shard(on_host) }.written(Contents::Copied)
        })
    }

    fn wait(&mut self, target: Option<Target>) -> Listed {
        if target.is_some_and(|target| self.spec.parts_of(target) == crate::PartSet::EMPTY) {
            return Err(Meaningless::UnknownId);
        }
        for ((id, model), state) in self.spec.each_model().zip(&self.state.models) {
            if target.is_some_and(|target| target.model != id) {
                continue;
            }
            for part in model.parts() {
                // A save or a generation is one job, so naming any part of its model finishes it.
                let due = match state.part(part).pending {
                    _ if state.staged.0 > 0 && part == model.trained_part() => true,
                    // Lock the optimizer too: a failed staged save resets it from `Copied` to
                    // `Trained`.
                    _ if state.staged.0 > 0
                        && part == Part::Optimizer
                        && state.part(part).contents == Contents::Copied =>
                    {
                        true
                    }
                    Some(Pending::Save | Pending::Generate) => true,
                    Some(_) => target.is_none_or(|target| target.names(part)),
                    None => false,
                };
                if due {
                    self.touch(id.part(part), Access::Move, finished)?;
                }
            }
        }
        Ok(())
    }

    /// Adds to gradients or optimizer state, which appear on first use.
    fn accumulate(&mut self, id: PartId, model: &ModelSpec) -> Listed {
        if !model.has(id.part) {
            Ok(())
        } else if self.state.part(id).exists() {
            self.touch(id, Access::Update, |part| part.written(Contents::Trained))
        } else {
            let new = new_shard(model.streams(id.part)).written(Contents::Trained);
            self.touch(id, Access::Overwrite, |_| new)
        }
    }

    /// Uses gradients or optimizer state if there are any, and otherwise only locks them.
    fn use_if_there(
        &mut self,
        id: PartId,
        access: Access,
        next: impl FnOnce(PartState) -> PartState,
    ) -> Listed {
        if self.state.part(id).exists() {
            self.touch(id, access, next)
        } else {
            self.place_if_known(id, |part| part)
        }
    }

    /// Computes without gradients, for which an engine also needs its KV pool.
    fn infer(&mut self, id: ModelId, model: &ModelSpec, adapter: AdapterChoice) -> Listed {
        self.read_model(id, model, adapter)?;
        if model.is_engine() { self.read(id.part(Part::Kv)) } else { Ok(()) }
    }

    fn read_model(&mut self, id: ModelId, model: &ModelSpec, adapter: AdapterChoice) -> Listed {
        self.read(id.part(Part::Weights))?;
        adapter.of(model).map_or(Ok(()), |adapter| self.read(id.part(Part::Adapter(adapter))))
    }

    fn read(&mut self, id: PartId) -> Listed {
        self.touch(id, Access::Read, |part| part)
    }

    fn change_gpu_copy(&mut self, id: ModelId, from: CardCopy, to: CardCopy) -> Listed {
        self.place(id.into(), |part| {
            if part.card == Some(from) { PartState { card: Some(to), ..part } } else { part }
        })
    }

    fn place(&mut self, target: Target, next: impl Fn(PartState) -> PartState) -> Listed {
        if let Some(part) = target.part {
            return self.touch(target.model.part(part), Access::Move, next);
        }
        let model = self.spec.model(target.model).ok_or(Meaningless::UnknownId)?;
        model.parameters().try_for_each(|p| self.touch(target.model.part(p), Access::Move, &next))
    }

    /// For a part that the verb implies. A verb on the wrong kind of model is the rules' to name.
    fn place_if_known(&mut self, id: PartId, next: impl FnOnce(PartState) -> PartState) -> Listed {
        if self.spec.has(id) { self.touch(id, Access::Move, next) } else { Ok(()) }
    }

    fn touch(
        &mut self,
        part: PartId,
        access: Access,
        next: impl FnOnce(PartState) -> PartState,
    ) -> Listed {
        if !self.spec.has(part) {
            return Err(Meaningless::UnknownId);
        }
        let from = self.state.part(part);
        let change = Change { part, access, from, to: next(from) };
        self.changes.push(change).map_err(|_| Meaningless::TooManyParts)
    }
}

/// An empty pool is as good as a full one, so it is never undefined.
const EMPTY_KV: PartState = new_shard(false).written(Contents::Copied);

pub(crate) const fn new_shard(on_host: bool) -> PartState {
    if on_host {
        PartState { host: Some(HostCopy::Shard), ..PartState::META }
    } else {
        PartState { card: Some(CardCopy::Shard), ..PartState::META }
    }
}

/// Gradients or optimizer state that are allocated and hold nothing yet.
const fn unused(on_host: bool) -> PartState {
    new_shard(on_host).written(Contents::Source)
}

/// Whether `target` is a gradient buffer that outlives its gradients.
fn is_buffer(model: &ModelSpec, target: Target) -> bool {
    model.preallocates && target.part == Some(Part::Grads)
}

fn onloaded(part: PartState, keep_host: bool, asynchronous: bool) -> PartState {
    let Placement::Cpu(host) = part.placement() else { return part };
    let card = Some(if host == HostCopy::Shard { CardCopy::Shard } else { CardCopy::Whole });
    let begun = PartState { card, pending: Some(Pending::Onload { keep_host }), ..part };
    if asynchronous { begun } else { finished(begun) }
}

fn offloaded(part: PartState, asynchronous: bool) -> PartState {
    if part.is_on_card() || part.is_split() {
        leaving(PartState { absent_chunks: 0, ..backed_up(part) }, asynchronous)
    } else {
        part
    }
}

/// At least the last `chunks` leave, which are not all that there are.
fn split(part: PartState, chunks: u16, asynchronous: bool) -> PartState {
    let has_more_to_give = part.is_on_card() || part.is_split() && part.absent_chunks < chunks;
    if !has_more_to_give {
        return part;
    }
    let is_whole_on_host = part.host.is_some() && part.host_chunks == 0;
    let host_chunks = if is_whole_on_host { 0 } else { part.host_chunks.max(chunks) };
    leaving(PartState { absent_chunks: chunks, host_chunks, ..backed_up(part) }, asynchronous)
}

/// More of a part that is already split never leaves in the background, since a state has room for
/// only one count of absent chunks.
fn leaving(part: PartState, asynchronous: bool) -> PartState {
    let begun = PartState { pending: Some(Pending::Offload), ..part };
    if asynchronous && part.card.is_some() { begun } else { finished(begun) }
}

/// The state once the host has all the values of a part.
fn backed_up(part: PartState) -> PartState {
    let extent = if part.card == Some(CardCopy::Whole) { HostCopy::Whole } else { HostCopy::Shard };
    PartState { host: part.host.or(Some(extent)), host_chunks: 0, ..part }
}

fn asleep(weights: PartState, deep: bool) -> PartState {
    if weights.is_on_card() && deep { PartState::META } else { offloaded(weights, false) }
}

fn aborted(part: PartState) -> PartState {
    PartState { pending: part.pending.filter(|&it| it != Pending::Generate), ..part }
}

fn saved(part: PartState) -> PartState {
    match part.contents {
        Contents::Trained => PartState { contents: Contents::Copied, ..part },
        _ => part,
    }
}

fn finished(part: PartState) -> PartState {
    let done = PartState { pending: None, ..part };
    match part.pending {
        Some(Pending::Onload { keep_host }) => {
            let whole = PartState { absent_chunks: 0, ..done };
            if keep_host { whole } else { whole.without_host() }
        }
        Some(Pending::Offload) => PartState { card: None, ..done },
        Some(Pending::Save) => saved(done),
        Some(Pending::Generate) | None => done,
    }
}

/// The state of a part whose pending copy or save failed: only its source can be trusted.
pub(crate) fn unfinished(part: PartState) -> PartState {
    let done = PartState { pending: None, ..part };
    match part.pending {
        Some(Pending::Onload { .. }) => PartState { card: None, ..done },
        Some(Pending::Offload) => PartState { absent_chunks: 0, ..done.without_host() },
        Some(Pending::Save | Pending::Generate) | None => done,
    }
}
