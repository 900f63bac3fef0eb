"""The models and engines that are watched, and their places in the ledger."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from torch import nn

from .. import _native
from .._job import Model
from ..errors import InputError
from .judge import Judge
from .model import WatchedModel
from .patches import Patches, weakly


class EngineWatcher(Protocol):
    name: str
    serves: str

    def finish_sync(self) -> None: ...


class _Engine(NamedTuple):
    watcher: Callable[[], EngineWatcher | None]
    engine: Callable[[], Any]
    patches: Patches


class Roster:
    """A name keeps its place in the job for good, with sizes of zero while nothing has it."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._models: dict[str, WatchedModel] = {}
        self._engines: dict[str, _Engine] = {}
        # By the id of each module that runs a model. The reference takes its entry with it.
        self._entries: dict[int, tuple[WatchedModel, weakref.ref[nn.Module]]] = {}

    @property
    def models(self) -> list[WatchedModel]:
        return list(self._models.values())

    @property
    def engines(self) -> list[EngineWatcher]:
        return [watcher for it in self._engines.values() if (watcher := it.watcher()) is not None]

    def run_by(self, module: nn.Module) -> WatchedModel | None:
        entry = self._entries.get(id(module))
        return entry[0] if entry and entry[0].is_watched else None

    def sharing(self, module: nn.Module) -> list[WatchedModel]:
        """The models that have some of the parameters of `module`."""
        theirs = set(map(id, module.parameters()))
        inside = set(map(self.run_by, module.modules()))
        return [
            model
            for model in self.models
            if model in inside or not theirs.isdisjoint(map(id, model.parts.parameters()))
        ]

    def add_model(self, model: WatchedModel) -> None:
        self._admit(model.spec)
        self._models[model.name] = model

    def add_entry(self, module: nn.Module, model: WatchedModel) -> None:
        key, entries = id(module), self._entries
        entries[key] = model, weakref.ref(module, lambda _: entries.pop(key, None))

    def keeps_engine(self, spec: Model, engine: Any) -> bool:
        """Whether this is the same engine for the same actor, which keeps what it has been through."""
        known = self._engines.get(spec.name)
        if known is None or known.engine() is not engine:
            return False
        [old] = [other for other in self._judge.job.models if other.name == spec.name]
        if old.serves != spec.serves:
            self.drop(spec.name)
            return False
        # An engine that is asleep may not show its sizes.
        old.weights, old.kv = spec.weights if spec.weights[0] else old.weights, spec.kv or old.kv
        old.max_lag = spec.max_lag
        self._judge.revise()
        return True

    def add_engine(
        self, spec: Model, watcher: EngineWatcher, patches: Patches, engine: Any
    ) -> None:
        self._admit(spec)
        # Wrappers on the engine itself hold the watcher, for just as long as the engine lives.
        is_held = patches.has_wrapped(engine)
        find = weakref.ref(watcher) if is_held else lambda: watcher
        self._engines[spec.name] = _Engine(find, weakly(engine), patches)

    def drop(self, name: str) -> None:
        if model := self._models.pop(name, None):
            model.is_watched = False
        elif name in self._engines:
            self._engines.pop(name).patches.remove()
        else:
            return
        # This is no transition, because each rank collects its garbage at a time of its own.
        specs = self._judge.job.models
        index = [spec.name for spec in specs].index(name)
        adapters = [(adapter, role, (0, 0)) for adapter, role, _ in specs[index].adapters]
        sizes: dict[str, Any] = {"grads": 0, "optimizer": 0, "kv": 0, "floor": 0, "working": {}}
        specs[index] = replace(specs[index], weights=(0, 0), adapters=adapters, **sizes)
        self._judge.revise()

    def drop_collected(self) -> None:
        gone = [model.name for model in self.models if model.parts.module is None]
        gone += [name for name, it in self._engines.items() if it.watcher() is None]
        for name in gone:
            self.drop(name)

    def drop_all(self) -> None:
        for name in [*self._engines, *self._models]:
            self.drop(name)

    def close(self) -> None:
        """Leaves the ledger as it is, for `holders`."""
        for model in self.models:
            model.is_watched = False
        for engine in self._engines.values():
            engine.patches.remove()
        self._models, self._engines, self._entries = {}, {}, {}

    def _admit(self, spec: Model) -> None:
        self.drop_collected()
        judge, job = self._judge, self._judge.job
        old = next((other for other in job.models if other.name == spec.name), None)
        if old is None:
            judge.add(spec)
            return
        if _is_engine(old) != _is_engine(spec):
            kind = "an engine" if _is_engine(old) else "a model"
            raise InputError(f"`{spec.name}` is the name of {kind}; choose another")
        specs = [spec if other is old else other for other in job.models]
        _native.Machine(replace(job, models=specs))  # What is refused must replace nothing.
        self.drop(spec.name)
        judge.machine.forget(spec.name)
        job.models[:] = specs
        judge.revise()


def _is_engine(spec: Model) -> bool:
    return spec.server or spec.serves is not None
