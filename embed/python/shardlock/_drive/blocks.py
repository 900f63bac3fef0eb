"""What every block of a `Placement` does: vote, make room, measure, and recover from an exception."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from .._interlock import Interlock, is_out_of_memory
from .._job import Model, count
from .._torch.module_parts import TRAINED_ROLES
from .._torch.ranks import Ranks
from ..errors import InputError
from . import setup
from .changes import notice_changes
from .meter import metering
from .mover import Mover
from .residents import Resident
from .rollout import Rollout
from .update import Update
from .working import WorkingMemory

_LATE_VALUES = (
    "`{name}` has been updated on this batch, so these values must not go into the advantages. "
    'If the pass only reports on it, use `validate("{name}")`.'
)
_LEFTOVER_ADAPTER = (
    "`{name}` has not been switched back since a `forward(adapter=)` block, so its engine gets "
    "the adapter `{own}`, which is not what `{name}` computes with now. Switch back in that block."
)


class Blocks:
    def __init__(
        self, interlock: Interlock, ranks: Ranks, mover: Mover, card: torch.device
    ) -> None:
        self._interlock, self._ranks, self._mover, self._card = interlock, ranks, mover, card
        self._working = WorkingMemory(interlock.job.gpu_memory or 0)
        self.label: str | None = None  # Of the block that is open.
        self.open_update: Update | None = None
        self._has_batch = False
        self.used: set[Resident] = set()  # The models that have run since the last block.

    @contextmanager
    def enter(self, label: str, tokens: int | None = None) -> Iterator[int]:
        """Every block starts with a vote, and leaves the machine at rest however it ends."""
        if self.label is not None:
            raise InputError(f"blocks do not nest: `{label}` is inside `{self.label}`")
        self.label = label
        try:
            [agreed] = self._ranks.agree(label, [0 if tokens is None else count("tokens", tokens)])
            self._mover.forget_trim()
            notice_changes(self._interlock, self._ranks, self._mover)
            yield agreed
        except BaseException as error:
            self._interlock.explain(error)
            self._ranks.announce(error)
            for model in self.used:
                model.abort_pass()
            if self.open_update:
                self.open_update.abort()
            self._interlock.end("fail")
            raise
        finally:
            self.label = self.open_update = None
            while self.used:
                self.used.pop().reshard()

    @contextmanager
    def generation(self, verb: str, name: str, tokens: int | None) -> Iterator[None]:
        with self.enter(f"{verb} {name}", tokens) as agreed:
            rollout = self._mover.engines.get(name)
            spec = rollout.spec if rollout else self._mover.model(name).spec
            if verb == "generate":
                self._join_cycle(f"generate {name}")
            if rollout:
                rollout.undo_own_sleep()
                self._sync_if_behind(rollout)
            kind = "forward" if verb == "validate" and spec.role == "critic" else "generate"
            self._mover.follow_plan(f"{kind} {name}")
            with self._run(f"{verb} {name}", spec, kind, agreed):
                if rollout:
                    rollout.verify(f"{verb} {name}")
                yield
            if verb == "generate":
                self._interlock.note_generation()
                self._has_batch = True

    @contextmanager
    def forward(self, name: str, adapter: str | None, tokens: int | None) -> Iterator[None]:
        with self.enter(_forward(name, adapter), tokens) as agreed:
            model = self._mover.model(name)
            work = _forward(name, model.parts.ledger_adapter(adapter))
            self._interlock.machine.check(work)  # A misspelt adapter must not join the cycle.
            self._join_cycle(work)
            self._mover.follow_plan(work)
            if self._takes_values_late(work, model):
                warnings.warn(_LATE_VALUES.format(name=name), RuntimeWarning, stacklevel=4)
                work = f"validate {name}"
            with self._run(work, model.spec, "forward", agreed):
                yield
            if adapter:
                model.parts.note_leftover_adapter()

    def _takes_values_late(self, work: str, model: Resident) -> bool:
        """This only warns, because trainers written for release 0.1 have such passes in `forward`."""
        if model.parts.role != "critic" or work != f"forward {model.name}" or not self._has_batch:
            return False
        # Another rule may hide this one until the critic is on the GPU.
        self._mover.make_room(work, 0)
        return self._interlock.broken_rule(work) == "phase-order"

    @contextmanager
    def update(self, name: str, tokens: int | None) -> Iterator[None]:
        work = f"backward {name}"
        with self.enter(f"update {name}", tokens) as agreed:
            model = self._mover.model(name)
            if model.parts.role not in TRAINED_ROLES:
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
            self.open_update = update
            with self._noting_exhaustion(spec, "backward"), metering(self._card) as update.meter:
                yield
                keep_grads = update.has_new_grads()
            figures = [keep_grads, model.optimizer_bytes(), model.bucket_bytes()]
            figures += update.working.values()
            keep, state, buckets, *peaks = self._ranks.agree(f"the end of update {name}", figures)
            update.finish(bool(keep))
            self.open_update = None
            pairs = zip(update.working, peaks, strict=True)
            has_grown = [self._working.learn(spec, verb, agreed, peak) for verb, peak in pairs]
            has_grown.append(setup.charge_buckets(self._interlock.job, model, buckets))
            if any(has_grown) or state != spec.optimizer:
                spec.optimizer = state
                self._mover.replan()

    @contextmanager
    def refresh(self, name: str, source: str) -> Iterator[None]:
        work = f"sync {source} {name}"
        with self.enter(work):
            model, spec = self._mover.model(name), self._mover.model(source).spec
            with self._run(work, spec, "sync", 0, spare=0):
                model.host_buffers["weights"].forget()
                with self._rewriting(model):
                    yield

    @contextmanager
    def checkpoint(self, verb: str, name: str) -> Iterator[None]:
        work = f"{verb} {name}"
        with self.enter(work):
            model = self._mover.model(name)
            is_loading_state = verb == "resume" and model.optimizers
            # `load_state_dict` makes the new state before it lets go of the old.
            self._mover.hold(model, model.spec.optimizer if is_loading_state else 0)
            self._interlock.begin(work)
            if verb == "resume":
                for buffer in model.host_buffers.values():
                    buffer.forget()
            with self._rewriting(model) if verb == "resume" else nullcontext():
                yield
            [model.spec.optimizer] = self._ranks.agree(
                f"the end of {work}", [model.optimizer_bytes()]
            )
            self._interlock.end("commit")
            self._mover.replan()

    def note_step(self) -> None:
        if self.open_update:
            self.open_update.after_step()
            self._mover.cycle.note_step()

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

    def _sync_if_behind(self, rollout: Rollout) -> None:
        actor = self._mover.model(str(rollout.spec.serves))
        sync = f"sync {actor.name} {rollout.spec.name}"
        if actor.parts.leftover_adapter:
            message = _LEFTOVER_ADAPTER.format(name=actor.name, own=actor.parts.own_adapter)
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        if self._interlock.machine.is_current(rollout.spec.name):
            [is_rewritten] = self._ranks.agree(sync, [actor.count_rewrites() != rollout.rewrites])
            if not is_rewritten:
                return
        spare = 0 if "sync" in actor.spec.working else rollout.export.working_bytes()
        self._mover.follow_plan(sync)
        with self._run(sync, actor.spec, "sync", 0, spare):
            rollout.sync(self._card)
        rollout.rewrites = actor.count_rewrites()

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

    def _join_cycle(self, work: str) -> None:
        begins_lap, has_changed = self._mover.cycle.enter(work)
        if begins_lap:
            self._interlock.machine.next_step()
        if has_changed:
            self._mover.replan()


def _forward(name: str, adapter: str | None) -> str:
    return f"forward {name}" + (f" adapter={adapter}" if adapter else "")
