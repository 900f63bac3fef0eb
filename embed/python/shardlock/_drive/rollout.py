"""An engine that a `Placement` has been given."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .._engines import buffers, fingerprints, insides, marks
from .._engines.access import Weights, is_ray_method, on_host, through_ray
from .._engines.engine import TAGS, Engine, LoadRefused
from .._engines.names import list_names
from .._engines.sharing import kept_apart
from .._job import Model
from .._torch.module_parts import ModuleParts
from .._torch.ranks import Ranks
from .._torch.tensors import local
from ..errors import InputError, StaleKv, StaleRollout, UndefinedWeights
from .export import Export

Loader = Callable[[Iterable[tuple[str, Tensor]]], object]

_NOTHING_WRITTEN = (
    "the `load_weights=` of `{name}` has written none of the parameters of the engine's model. "
    "Unless the engine generates with some other model, its weights are stale or undefined; "
    "compare the names that the loader is given with the model's."
)


class Rollout:
    def __init__(
        self, spec: Model, engine: Engine, actor: ModuleParts, loader: Loader | None, verify: bool
    ) -> None:
        self.spec, self.engine, self._actor, self._loader = spec, engine, actor, loader
        if loader is not None and (reason := insides.obstacle(loader, "weights")):
            raise InputError(f"the `load_weights=` of `{spec.name}` {reason}")
        if verify:
            _require_comparable(engine)
        self._verifies = verify
        self._sent: fingerprints.Fingerprints = {}
        self._slots, self._settings = actor.slots, actor.adapter_settings()
        self._export = Export(actor, engine.contents, has_own_loader=loader is None)
        if loader is None and (absent := self._export.absent(engine.checkpoint_names())):
            raise InputError(
                f"`{spec.name}` was started with {list_names(absent)}, which `{actor.name}` would "
                "never send; pass a `load_weights=` that sends them too"
            )
        self.rewrites: int | None = 0  # The actor's count at the last sync.
        self._ranks: Ranks | None = None  # Only if some ranks share an engine.
        self._is_leader = True
        self._asleep: set[str] = set()  # The parts that the `Placement` has put to sleep.

    @property
    def export(self) -> Export:
        """It is made again when the actor's structure or its choice of adapters has changed."""
        settings = self._actor.adapter_settings()
        if self._slots is not self._actor.slots or settings != self._settings:
            self._export = Export(self._actor, self.engine.contents, self._loader is None)
            self._slots, self._settings = self._actor.slots, settings
        return self._export

    def elect_leader(self, ranks: Ranks) -> None:
        """Of the ranks that were given one Ray actor, only the first makes calls on it."""
        own = self.engine.access.shared_id
        ids = [row[0] for row in ranks.exchange(f"the actor of {self.spec.name}", [own], False)]
        if any(it and ids.count(it) > 1 for it in ids):
            self._ranks = ranks
            self._is_leader = not own or ids.index(own) == ranks.rank

    def sleep(self, level: int) -> None:
        self._notice_own_sleep()
        self._asleep = set(TAGS)
        self._in_turn("sleep", lambda: self.engine.sleep(level))

    def wake(self, parts: list[str]) -> None:
        self._in_turn("wake", lambda: self.engine.wake(parts))
        self._asleep.difference_update(parts)

    def undo_own_sleep(self) -> None:
        """The ledger still has the engine awake, so there is room for it."""
        if parts := self._notice_own_sleep():
            self.engine.wake(parts)

    def sync(self, card: torch.device) -> None:
        weights = self.export.tensors(card)
        if self._verifies and self._is_leader and self.engine.contents:
            self._sent = {}
            weights = fingerprints.recording(weights, self.engine.contents, self._sent)
        # A loader that fails or stops early would leave the other ranks in a gather.
        try:
            unfilled = self._load(weights) if self._is_leader else []
        except Exception:
            deque(weights, maxlen=0)
            raise
        unread = [name for name, _ in weights]
        if not self._is_leader:
            return
        if unfilled:
            raise self._incomplete(f"nothing has filled {list_names(unfilled)}")
        if unread and self._is_partly_read(unread):
            raise self._incomplete(f"its loader returned before reading {list_names(unread)}")
        if self.engine.has_prefix_cache() and not self.engine.reset_prefix_cache():
            raise StaleKv(
                self._transition,
                f"`{self.spec.name}` would not reset its prefix cache",
                "finish or abort its requests before the end of each block",
            )

    def verify(self, work: str) -> None:
        """Raises unless the engine, which is awake, holds what it was last sent."""
        if not (self._verifies and self._is_leader and self.engine.contents):
            return
        [held] = self.engine.on_models(fingerprints.of_engine, set(self._sent))
        if wrong := fingerprints.differences(self._sent, held):
            self.rewrites = None
            raise StaleRollout(
                work,
                f"`{self.spec.name}` does not hold the weights that `{self.spec.serves}` last sent "
                f"it; look at {list_names(wrong)}",
                "see to it that its loader copies every value as it is, and that nothing else "
                "writes to its weights",
            )

    @property
    def _transition(self) -> str:
        return f"sync {self.spec.serves} {self.spec.name}"

    def _notice_own_sleep(self) -> list[str]:
        """The parts that the trainer has put to sleep. No engine tells the level, so a sync is due."""
        parts = self.engine.asleep() if self._is_leader and not self._asleep else []
        if parts:
            self.rewrites = None
        return parts

    def _in_turn(self, verb: str, call: Callable[[], None]) -> None:
        """Every rank has made room before the call, and none takes the engine's room until after."""
        if self._ranks:
            self._ranks.agree(f"{verb} {self.spec.name}")
        if self._is_leader:
            call()
        if self._ranks:
            self._ranks.agree(f"the end of {verb} {self.spec.name}")

    def _load(self, weights: Weights) -> list[str]:
        """Returns the engine's parameters and buffers that are left without the actor's values."""
        engine, held = self.engine, self.engine.contents
        if held is None:
            return self._call_loader(weights)
        is_apart = held.is_worker or engine.access.is_remote
        ours = [] if is_apart else [local(it).data_ptr() for it in self._actor.parameters()]
        due = self._differing_buffers(() if held.is_worker else held.buffers)
        engine.on_models(marks.place, held.optional, set(ours), due)
        try:
            with kept_apart(
                engine.access, [*self._actor.parameters(), *self._actor.saved_buffers()]
            ):
                unfilled = self._call_loader(weights)
        finally:
            lifted = engine.on_models(marks.lift)
        for left, placed in lifted:
            # The user's loader need not be for the module that was found in the engine.
            if self._loader is not None and not held.is_worker and len(left) == placed:
                if left:
                    message = _NOTHING_WRITTEN.format(name=self.spec.name)
                    warnings.warn(message, RuntimeWarning, stacklevel=7)
                return unfilled
            unfilled += left
        # Integers take no mark, so they are compared again.
        unfilled += self._differing_buffers(
            name for name in due if not held.buffers[name].is_floating_point
        )
        return list(dict.fromkeys(unfilled))

    def _differing_buffers(self, names: Iterable[str]) -> list[str]:
        own = self.export.buffers()
        # A batch norm's count of batches has no effect on its output.
        wanted = (it for it in names if it in own and not it.endswith("num_batches_tracked"))
        sent = {name: on_host(own[name].detach()) for name in wanted}
        return self.engine.access.inside(buffers.differing, sent) if sent else []

    def _call_loader(self, weights: Weights) -> list[str]:
        if self._loader is None:
            try:
                return self.engine.load(weights)
            except LoadRefused as refusal:
                raise UndefinedWeights(self._transition, str(refusal)) from None
        sent = through_ray(weights) if is_ray_method(self._loader) else weights
        self.engine.access.run(self._loader, sent)
        return []

    def _is_partly_read(self, unread: list[str]) -> bool:
        """Where the model cannot be seen. A loader that reads nothing has a source of its own."""
        return self.engine.contents is None and len(unread) < len(self.export.names)

    def _incomplete(self, fault: str) -> UndefinedWeights:
        return UndefinedWeights(
            self._transition,
            f"the sync of `{self.spec.name}` is not complete: {fault}",
            f"see to it that `{self.spec.serves}` is the model that the engine was started with, "
            "head included, or pass a `load_weights=` that fills the rest",
        )


def _require_comparable(engine: Engine) -> None:
    held = engine.contents
    if held is None or not held.parameters:
        reason = "its model is out of reach"
    elif held.is_quantised:
        reason = "it is quantised"
    elif held.is_split:
        reason = "it is split over several GPUs"
    else:
        return
    raise InputError(f"`verify=True` cannot compare `{engine.name}` with its actor, as {reason}")
