"""The blocks of a training loop, each of which finds what it needs on the card."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .._interlock import Interlock, StrPath, is_out_of_memory
from .._job import Job, Model, count
from .._torch import optimizers
from .._torch.anatomy import TRAINED_ROLES, Anatomy, default_role
from .._torch.engine import Engine
from .._torch.ranks import Ranks, is_about_to_communicate
from .._torch.tensors import Device, budget, tensors_in
from ..errors import InputError, NotResident, WrongRole
from . import setup
from .export import Export
from .hook import Hook
from .meter import metering
from .mover import Mover
from .residents import Loader, Resident, Rollout
from .update import Update
from .working import WorkingMemory


class Placement:
    """Keeps a trainer's models within a card's memory, by moving only what must move.

    Under torch.distributed, every rank of `group` makes one and runs the same blocks.

    Args:
        gpu_memory: What one card may hold, as "80GiB" or in bytes. The default is all of it.
        host_memory: What offloaded parts may hold on one node. The default is no limit.
        reserve: What no block accounts for: the CUDA context, NCCL, and batches that are kept.
        device: The card. The default is the current CUDA device, or else the CPU.
        journal: A file to record the run in, for `shardlock replay`.
        group: The ranks that train together. The default is all of them.
        timeout: Seconds that a rank waits for the others at the edge of a block.
    """

    def __init__(
        self,
        gpu_memory: str | int | None = None,
        *,
        host_memory: str | int | None = None,
        reserve: str | int | None = None,
        device: Device | None = None,
        journal: StrPath | None = None,
        group: dist.ProcessGroup | None = None,
        timeout: float = 600,
    ) -> None:
        self._card = setup.find_card(device)
        capacity, host = budget("gpu_memory", gpu_memory), budget("host_memory", host_memory)
        floor = budget("reserve", reserve)
        self._interlock = Interlock(job := Job(caching=True))
        self._ranks = Ranks(self._interlock, group, timeout)
        setup.agree_on_cluster(job, self._ranks, self._card, capacity, host, floor)
        self._interlock.revise()
        if journal is not None:
            self._interlock.open_journal(journal, self._ranks.rank, self._ranks.count)
        self._mover = Mover(self._interlock, self._card)
        self._working = WorkingMemory(job.gpu_memory or 0)
        self._block: str | None = None
        self._update: Update | None = None
        self._used: set[Resident] = set()  # The models that have run since the last block.

    def add(
        self,
        name: str,
        module: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        *,
        role: str | None = None,
        adapters: Mapping[str, str] | None = None,
        refreshed: bool = False,
    ) -> None:
        """Takes charge of a model: after it is wrapped and sharded, and its optimizer built.

        Args:
            role: actor, critic, ref, reward or teacher. The default is `name`.
            adapters: The roles of PEFT adapters that are not named after theirs.
            refreshed: A frozen model that is rewritten on purpose, in `refresh` blocks.
        """
        with self._enter(f"add {name}"):
            anatomy = Anatomy(name, module, default_role(name, role), adapters or {})
            anatomy.refuse_overlap(model.anatomy for model in self._mover.models.values())
            given = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer or ())
            model = Resident(anatomy, list(map(optimizers.unwrap, given)), self._card)
            model.spec.refreshed = refreshed
            setup.rehearse_training(self._interlock.job, model)
            setup.agree_on_sizes(self._ranks, f"sizes of {name}", model.spec)
            setup.admit(self._interlock, self._mover, model.spec, setup.arrival(model))
            self._interlock.job.floor += model.bucket_bytes()
            self._mover.models[name] = model
            self._hook(model)
            self._mover.replan()

    def add_engine(
        self,
        name: str,
        engine: Any,
        *,
        serves: str,
        weights: str | int | None = None,
        kv: str | int | None = None,
        max_lag: int = 0,
        load_weights: Loader | None = None,
    ) -> None:
        """Takes charge of an engine that has vLLM's `sleep(level=)` and `wake_up(tags=)`.

        Args:
            serves: The actor whose weights it generates with.
            weights, kv: What they hold on one card, if they cannot be read from a vLLM worker in
                this process. `weights` is otherwise taken to be the size of the whole actor.
            max_lag: How many trained batches its weights may be behind.
            load_weights: Takes (name, tensor) pairs, if the engine's own loader is out of reach.
        """
        with self._enter(f"add {name}"):
            actor, wrapped = self._model(serves), Engine(name, engine)
            spec = wrapped.describe(serves, weights, kv, max_lag)
            if kv is None and not spec.kv:
                raise InputError(f"the KV pool of `{name}` cannot be read from it; pass `kv=`")
            if weights is None and not spec.weights[0]:
                spec.weights = (actor.spec.weights[0],) * 2
            load_weights = load_weights or getattr(wrapped.loader, "load_weights", None)
            if load_weights is None:
                raise InputError(
                    f"`{name}` has no `load_weights` in this process; pass `load_weights=`, or "
                    'start vLLM with distributed_executor_backend="external_launcher"'
                )
            rollout = Rollout(spec, wrapped, Export(actor.anatomy), load_weights)
            setup.agree_on_sizes(self._ranks, f"sizes of {name}", spec)
            # Nothing says that what it loaded is the actor, so it is synced before it is used.
            arrival = [f"start {name} weights=dummy"]
            if wrapped.asleep():
                wrapped.sleep(2)
                arrival.append(f"sleep {name} level=2")
            setup.admit(self._interlock, self._mover, spec, arrival)
            self._mover.engines[name] = rollout
            self._mover.replan()

    def generate(self, name: str, *, tokens: int | None = None) -> AbstractContextManager[None]:
        """Makes a training batch, with an engine that is awake and current or with the actor."""
        return self._generation("generate", name, tokens)

    def validate(self, name: str, *, tokens: int | None = None) -> AbstractContextManager[None]:
        """As `generate`, but it makes no batch and is no part of the cycle."""
        return self._generation("validate", name, tokens)

    @contextmanager
    def forward(
        self, name: str, *, adapter: str | None = None, tokens: int | None = None
    ) -> Iterator[None]:
        """Passes with no update. `adapter` says which one you switch to inside, or "off"."""
        work = f"forward {name}" + (f" adapter={adapter}" if adapter else "")
        with self._enter(work, tokens) as agreed:
            model = self._model(name)
            self._interlock.machine.check(work)  # A misspelt adapter must not join the cycle.
            self._join_cycle(work)
            self._mover.follow_plan(work)
            with self._run(work, model.spec, "forward", agreed):
                yield

    @contextmanager
    def update(self, name: str, *, tokens: int | None = None) -> Iterator[None]:
        """Any number of backward passes and optimizer steps.

        Gradients that a step has used are freed at the end, and others are kept for the next
        block. An exception frees them all.
        """
        work = f"backward {name}"
        with self._enter(f"update {name}", tokens) as agreed:
            model = self._model(name)
            if model.anatomy.role not in TRAINED_ROLES:
                self._interlock.apply(work)
            if not model.optimizers:
                raise InputError(f"`{name}` was added without an optimizer")
            if model.has_stale_optimizer():
                setup.rehearse_training(self._interlock.job, model)
            self._join_cycle(work)
            self._mover.follow_plan(work)
            update, spec = Update(self._interlock, model), model.spec
            known = max(spec.working.get(verb, 0) for verb in update.working)
            spare = self._working.spare(spec, "backward", agreed)
            self._mover.hold(model, update.appearing_bytes() + known + spare)
            update.begin()
            self._update = update
            with self._noting_exhaustion(spec, "backward"), metering(self._card) as update.meter:
                yield
                keep_grads = update.has_new_grads()
            figures = [keep_grads, model.optimizer_bytes(), *update.working.values()]
            keep, state, *peaks = self._ranks.agree(f"the end of update {name}", figures)
            update.finish(bool(keep))
            self._update = None
            pairs = zip(update.working, peaks, strict=True)
            has_grown = [self._working.learn(spec, verb, agreed, peak) for verb, peak in pairs]
            if any(has_grown) or state != spec.optimizer:
                spec.optimizer = state
                self._mover.replan()

    def save(self, name: str) -> AbstractContextManager[None]:
        """The model and its optimizer are on the card until the end, so finish writing by then."""
        return self._checkpoint("save", name)

    def resume(self, name: str) -> AbstractContextManager[None]:
        """Load a checkpoint in here, and engines are synced before they next generate."""
        return self._checkpoint("resume", name)

    @contextmanager
    def refresh(self, name: str, *, source: str) -> Iterator[None]:
        """Copy or blend the trained model `source` into the frozen model `name` in here."""
        work = f"sync {source} {name}"
        with self._enter(work):
            model, spec = self._model(name), self._model(source).spec
            with self._run(work, spec, "sync", 0, spare=0):
                model.stowages["weights"].forget()
                with self._rewriting(model):
                    yield

    def vacate(self) -> None:
        """Empties the card, as before building another model or starting an engine."""
        with self._enter("vacate"):
            self._mover.vacate()

    @property
    def moved_bytes(self) -> int:
        """What this rank has copied between its card and the host."""
        return self._mover.moved_bytes

    @property
    def planned_bytes(self) -> int | None:
        """What the plan copies in each step. `None` while moves are made on demand."""
        return self._mover.planned_bytes

    @property
    def transitions(self) -> list[str]:
        """The last thousand moves and pieces of work."""
        return list(self._interlock.recent)

    def holders(self) -> str:
        """Who holds the card and the host, for a log."""
        return self._interlock.holders()

    @contextmanager
    def _enter(self, label: str, tokens: int | None = None) -> Iterator[int]:
        """Every block starts with a vote, and leaves the machine at rest however it ends."""
        if self._block is not None:
            raise InputError(f"blocks do not nest: `{label}` is inside `{self._block}`")
        self._block = label
        try:
            [agreed] = self._ranks.agree(label, [0 if tokens is None else count("tokens", tokens)])
            self._notice_changes()
            yield agreed
        except BaseException as error:
            self._interlock.explain(error)
            self._ranks.announce(error)
            for model in self._used:
                model.abort_pass()
            if self._update:
                self._update.abort()
            self._interlock.end("fail")
            raise
        finally:
            self._block = self._update = None
            while self._used:
                self._used.pop().reshard()

    @contextmanager
    def _run(
        self, work: str, spec: Model, verb: str, tokens: int, spare: int | None = None
    ) -> Iterator[None]:
        spare = self._working.spare(spec, verb, tokens) if spare is None else spare
        self._mover.make_room(work, spare)
        self._interlock.begin(work)
        with self._noting_exhaustion(spec, verb), metering(self._card) as meter:
            yield
            peak = meter()
        [peak] = self._ranks.agree(f"the end of {work}", [peak])
        self._interlock.end("commit")
        if self._working.learn(spec, verb, tokens, peak):
            self._mover.replan()

    @contextmanager
    def _noting_exhaustion(self, spec: Model, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Only a rank that is alone may change its plan without the others.
            if is_out_of_memory(error) and self._ranks.count == 1:
                self._working.note_exhaustion(spec, verb)
            raise

    @contextmanager
    def _generation(self, verb: str, name: str, tokens: int | None) -> Iterator[None]:
        with self._enter(f"{verb} {name}", tokens) as agreed:
            rollout = self._mover.engines.get(name)
            spec = rollout.spec if rollout else self._model(name).spec
            if verb == "generate":
                self._join_cycle(f"generate {name}")
            if rollout:
                self._sync_if_behind(rollout)
            self._mover.follow_plan(f"generate {name}")
            with self._run(f"{verb} {name}", spec, "generate", agreed):
                yield
            if verb == "generate":
                self._interlock.note_generation()

    def _sync_if_behind(self, rollout: Rollout) -> None:
        actor = self._model(str(rollout.spec.serves))
        sync, rewrites = f"sync {actor.name} {rollout.spec.name}", actor.count_rewrites()
        [is_rewritten] = self._ranks.agree(sync, [rewrites != rollout.rewrites])
        if is_rewritten or not self._interlock.machine.is_current(rollout.spec.name):
            # Until it is measured: the gathered tensor, its adapter's product, and their sum.
            spare = 0 if "sync" in actor.spec.working else 3 * rollout.export.largest_bytes()
            self._mover.follow_plan(sync)
            with self._run(sync, actor.spec, "sync", 0, spare):
                rollout.sync(self._card)
            rollout.rewrites = rewrites

    @contextmanager
    def _rewriting(self, model: Resident) -> Iterator[None]:
        """An exception that came before any write, as for a missing file, spoils nothing."""
        # Other ranks may have written, and all must end the transition in the same way.
        before = model.checksums() if self._ranks.count == 1 else None
        try:
            yield
        except Exception:
            if before is not None and before == model.checksums():
                self._interlock.end("cancel")
            raise

    @contextmanager
    def _checkpoint(self, verb: str, name: str) -> Iterator[None]:
        work = f"{verb} {name}"
        with self._enter(work):
            model = self._model(name)
            is_loading_state = verb == "resume" and model.optimizers
            # `load_state_dict` makes the new state before it lets go of the old.
            self._mover.hold(model, model.spec.optimizer if is_loading_state else 0)
            self._interlock.begin(work)
            if verb == "resume":
                for stowage in model.stowages.values():
                    stowage.forget()
            with self._rewriting(model) if verb == "resume" else nullcontext():
                yield
            [model.spec.optimizer] = self._ranks.agree(
                f"the end of {work}", [model.optimizer_bytes()]
            )
            self._interlock.end("commit")
            self._mover.replan()

    def _model(self, name: str) -> Resident:
        if name not in self._mover.models:
            known = ", ".join(self._mover.models) or "none yet"
            raise InputError(f"`{name}` is not a model that was added; there are: {known}")
        return self._mover.models[name]

    def _join_cycle(self, work: str) -> None:
        begins_lap, has_changed = self._mover.cycle.enter(work)
        if begins_lap:
            self._interlock.machine.next_step()
        if has_changed:
            self._mover.replan()

    def _notice_changes(self) -> None:
        """Between blocks, a trainer may have cleared gradients or loaded an optimizer's state."""
        placement = self._interlock.machine.placement
        for name, model in self._mover.models.items():
            if placement(f"{name}.grads") != "meta" and not model.tensors("grads"):
                model.drop_grads()
                self._interlock.apply(f"discard {name}.grads")
            if placement(f"{name}.optimizer") == "meta" and model.tensors("optimizer"):
                if placement(f"{name}.{model.anatomy.own_adapter or 'weights'}") == "card":
                    self._mover.hold(model, model.spec.optimizer)
                self._interlock.apply(f"resume {name}")

    def _hook(self, model: Resident) -> None:
        name = model.name

        def after_pass(_module: nn.Module, _args: object, output: object) -> None:
            adapter = model.anatomy.active_adapter()
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(lambda _: self._before_backward(model, adapter))

        def before_step(optimizer: Optimizer, *call: Any) -> optimizers.Arguments | None:
            update = self._update
            # A distributed checkpoint takes a step of size zero, to make the state.
            if self._block in (f"save {name}", f"resume {name}"):
                return None
            if update is None or update.model is not model:
                raise InputError(f'step the optimizer inside `with lock.update("{name}")`')

            def begin_step() -> None:
                self._ranks.agree(f"step {name}")
                model.count_rewrites()
                update.before_step(optimizer)

            return optimizers.before_update(begin_step, call)

        def after_step(*_: object) -> None:
            if self._update:
                self._update.after_step()
                self._mover.cycle.note_step()
                model.note_step()

        before_pass = Hook(lambda module, _: self._before_pass(model, module))
        for entry in model.anatomy.entries:
            entry.register_forward_pre_hook(before_pass, prepend=True)
            entry.register_forward_hook(Hook(after_pass), prepend=True)
        for optimizer in model.optimizers:
            optimizer.register_step_pre_hook(before_step)
            optimizer.register_step_post_hook(after_step)

    def _require_resident(self, verb: str, model: Resident, adapter: str | None) -> None:
        machine = self._interlock.machine
        parts = filter(None, ["weights", adapter])
        for part in (f"{model.name}.{part}" for part in parts if part != "off"):
            if machine.placement(part) != "card" and not model.spec.streamed:
                advice = f"run it in a block that names `{model.name}`, and its adapter"
                raise NotResident(f"{verb} {model.name}", f"`{part}` is on the host", advice)

    def _before_backward(self, model: Resident, adapter: str | None) -> None:
        """A graph outlives its block, and the weights that it saved may have no storage now."""
        anatomy = model.anatomy
        if anatomy.role not in TRAINED_ROLES and any(p.requires_grad for p in anatomy.parameters()):
            reason = f"`{model.name}` is frozen, but the loss has a graph through its parameters"
            advice = "run its pass under `torch.no_grad()`"
            raise WrongRole(f"backward {model.name}", reason, advice)
        self._require_resident("backward", model, adapter)

    def _before_pass(self, model: Resident, module: nn.Module) -> None:
        self._require_resident("forward", model, model.anatomy.active_adapter())
        self._used.add(model)
        # How many tokens each rank generates is the trainer's business.
        is_generating = str(self._block).startswith(("generate ", "validate "))
        is_collective = model.spec.shards > 1 or is_about_to_communicate(module)
        if self._block and is_collective and not is_generating:
            self._ranks.agree(f"a pass of {model.name}")
