"""`Guard`, as a trainer and a subclass see it."""

import atexit
import gc
import sys
import warnings
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn

from .._engines import Sglang, adapt
from .._interlock import StrPath
from .._job import Job, Model, count
from .._torch import optimizers
from .._torch.module_parts import ModuleParts, default_role
from .._torch.ranks import launched_position, position
from .._torch.tensors import Device, budget
from ..errors import InputError, UnwatchedWarning, Violation
from . import announcements
from .card import Card
from .judge import Judge
from .model import WatchedModel
from .patches import Patches
from .roster import EngineWatcher, Roster
from .sglang import WatchedSglang
from .torch_calls import TorchCalls
from .unwatched import Unwatched
from .vllm import WatchedVllm
from .weak_parts import WeakParts

if TYPE_CHECKING:
    from typing_extensions import Self


class Guard:
    """Watches a trainer that makes its own moves, and stops the one that breaks a rule.

    Use it in a `with`, or call `install` and `remove`. Models that it does not watch are left alone.
    It keeps no model or engine alive.

    Args:
        gpu_memory: What one GPU may hold, as "80GiB" or in bytes. The default is no limit.
        warn: Let a breach happen, with one `ViolationWarning`: of any rule, or of those named.
        device: The kind of GPU. The default is whatever accelerator is used, or else the CPU.
        journal: A file to record the run in, for `shardlock replay`.
        timeout: Seconds that a rank waits for the others before a sharded model's collectives.
        announce: Say on stderr what it watches, and warn of any model or engine that it does not.
    """

    installed: ClassVar["Guard | None"] = None
    """The process's guard, for code that has no other way to reach it."""

    # A subclass that finds a trainer's models by itself warns of those that it has missed.
    _finds_everything: ClassVar[bool] = False

    def __init__(
        self,
        gpu_memory: str | int | None = None,
        *,
        warn: bool | Collection[str] = False,
        device: Device | None = None,
        journal: StrPath | None = None,
        timeout: float = 600,
        announce: bool = False,
    ) -> None:
        job = Job(gpu_memory=budget("gpu_memory", gpu_memory))
        self._card = card = Card(device)
        self._judge = Judge(
            job, warn, timeout, self._notice_departures, lambda: card.kind == "cuda"
        )
        self._roster, self._patches = Roster(self._judge), Patches()
        self._calls = calls = TorchCalls(self._judge, self._card, self._roster, self._patches)
        self._optimizers = calls.optimizers
        self._explained, self._follow_all = calls.explained, calls.follow_all
        self._journal, self._announces = journal, announce
        self._warnings: set[str] = set()

    def install(self) -> "Self":
        """Does nothing if it is installed already."""
        if Guard.installed is self:
            return self
        if Guard.installed is not None or not self._patches.is_active:
            raise InputError("a process has one guard at a time, and a guard is installed once")
        if self._journal is not None:
            self._judge.open_journal(self._journal, *launched_position())
        patches, objects = self._patches, gc.get_objects()
        self._calls.install(objects)
        # A guard that is never removed has no `__exit__` in which to do these.
        patches.wrap(sys, "excepthook", self._explain_uncaught)
        atexit.register(self._at_exit)
        patches.on_removal(lambda: atexit.unregister(self._at_exit))
        if self._announces or self._finds_everything:
            self._calls.unwatched = Unwatched(self._roster, patches, self._cannot_watch)
            self._calls.unwatched.install(objects)
        Guard.installed = self
        self._say(announcements.of_guard(self._judge.job, self._judge._journal))
        return self

    def remove(self) -> None:
        """Puts back everything that was wrapped, and lets go of the models."""
        unwatched, self._calls.unwatched = self._calls.unwatched, None
        try:
            if unwatched:
                unwatched.notice_engines()
        finally:  # The warning may be an error.
            self._roster.close()
            self._patches.remove()
            self._judge.close()
            if Guard.installed is self:
                Guard.installed = None

    def __enter__(self) -> "Self":
        return self.install()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._judge.explain(error)
        self.remove()

    def watch(
        self,
        name: str,
        module: nn.Module,
        *,
        role: str | None = None,
        shards: int = 1,
        adapters: Mapping[str, str] | None = None,
    ) -> None:
        """Watches a model, best from before it is moved, sharded or given an optimizer.

        It takes the place of any other model of that name.

        Args:
            role: actor, critic, ref, reward or teacher. The default is `name`.
            shards: How many ranks it is going to be sharded over.
            adapters: The roles of PEFT adapters that are not named after theirs.
        """
        self._require_installed()
        parts = WeakParts(name, module, default_role(name, role), adapters or {})
        spec = Model(name, parts.role, count("shards", shards, 1, 2**31))
        self._roster.drop_collected()
        for other in self._roster.sharing(module):
            if other.name != name:
                raise InputError(
                    f"`{name}` shares parameters with `{other.name}`, so they cannot be "
                    "placed apart; make them one model, with adapters for its roles"
                )
            is_laid_out_alike = parts.has_units or other.spec.shards == shards
            is_alike = is_laid_out_alike and other.parts.role == parts.role
            if is_alike and other.parts.is_within(module):
                # The same model, perhaps newly wrapped, so what it has been through still counts.
                other.survey(module, adapters)
                other.follow()
                return
        parts.measure(spec, shards)
        job = self._judge.job
        job.ranks = max(job.ranks, position()[1], shards)
        model = WatchedModel(self._judge, parts, spec, self._card, self._calls.intercept)
        self._roster.add_model(model)
        model.survey()
        parameters = model.follow()
        self._say(announcements.of_model(model))
        for optimizer in map(optimizers.unwrap, list(self._optimizers)):
            if hasattr(optimizer, "param_groups") and model.claim(optimizer, parameters):
                model.bind()
        if self._calls.unwatched:
            self._calls.unwatched.look(is_due=True)

    def watch_engine(
        self,
        name: str,
        engine: Any,
        *,
        serves: str,
        weights: str | int | None = None,
        kv: str | int | None = None,
        max_lag: int = 0,
        dummy: bool = False,
    ) -> None:
        """Watches an engine with vLLM's or SGLang's calls, or the handle of a Ray actor that has them.

        It takes the place of any other of that name.

        Args:
            serves: The actor whose weights it generates with.
            weights, kv: What they hold on one GPU, if they cannot be read from a vLLM worker in
                this process. They are otherwise not counted.
            max_lag: How many trained batches its weights may be behind.
            dummy: It does not hold the actor's first weights, as after a sleep at level 2.
        """
        self._require_installed()
        wrapped = adapt(name, engine)
        spec = wrapped.describe(serves, weights, kv, max_lag)
        if self._roster.keeps_engine(spec, engine):
            return

        def actor() -> ModuleParts | None:
            return next((it.parts.survey() for it in self._models if it.name == serves), None)

        kind = WatchedSglang if isinstance(wrapped, Sglang) else WatchedVllm
        watched, patches = kind(self._judge, wrapped, serves, self._follow_all, actor), Patches()
        watched.install(patches)
        self._add_engine(spec, watched, patches, engine)
        self._follow_all()
        watched.start(dummy)
        if not any(getattr(engine, call, None) for call in watched.generating_calls):
            reason = f'it has no `generate`, so call `guard.declare("generate {name}")` before each'
            self._cannot_watch(f"the requests to `{name}`", reason)

    def declare(self, transition: str) -> None:
        """Tells of something that the guard cannot see, such as "sync actor rollout" over NCCL."""
        self._require_installed()
        self._follow_all()
        self._judge.propose(transition)

    @property
    def violations(self) -> list[Violation]:
        """The first breach of each rule by each transition."""
        return list(self._judge.violations.values())

    @property
    def transitions(self) -> list[str]:
        """The last thousand moves and pieces of work."""
        return list(self._judge.recent)

    def holders(self) -> str:
        """Who holds the GPU and the host, for a log."""
        self._follow_all()
        return self._judge.holders()

    def _require_installed(self) -> None:
        if Guard.installed is not self:
            raise InputError("the guard is not installed: use `with Guard() as guard`")

    @property
    def _models(self) -> list[WatchedModel]:
        return self._roster.models

    @property
    def _engines(self) -> list[EngineWatcher]:
        return self._roster.engines

    def _add_engine(
        self,
        spec: Model,
        watcher: EngineWatcher,
        patches: Patches | None = None,
        engine: Any = None,
    ) -> None:
        """Puts an engine in the job, not yet started. Its `patches` are removed when it leaves."""
        patches = patches or Patches()
        try:
            self._roster.add_engine(spec, watcher, patches, engine)
        except InputError:
            patches.remove()
            raise
        self._ignore(engine)
        self._say(announcements.of_engine(spec, engine))

    def _unwatch(self, name: str) -> None:
        self._roster.drop(name)

    def _unwatch_all(self) -> None:
        self._roster.drop_all()

    def _say(self, text: str) -> None:
        if self._announces:
            announcements.say(text)

    def _cannot_watch(self, what: str, reason: str, thing: Any = None) -> None:
        """Warns once. `thing` is the model or the engine, which is then not reported again."""
        self._ignore(thing)
        message = f"shardlock does not watch {what}: {reason}"
        if message in self._warnings:
            return
        self._warnings.add(message)
        if self._announces:  # Past the filters, since many trainers turn all warnings off.
            warnings.showwarning(UnwatchedWarning(message), UnwatchedWarning, "shardlock", 0)
        else:
            warnings.warn(message, UnwatchedWarning, stacklevel=2)

    def _ignore(self, thing: Any) -> None:
        if self._calls.unwatched and thing is not None:
            self._calls.unwatched.excuse(thing)

    def _notice_departures(self) -> None:
        self._roster.drop_collected()
        for model in self._models:
            model.notice_departures()

    def _explain_uncaught(self, original: Any, kind: object, error: Any, traceback: object) -> None:
        try:
            self._judge.explain(error)
        finally:
            original(kind, error, traceback)

    def _at_exit(self) -> None:
        if self._calls.unwatched:
            self._calls.unwatched.notice_engines()
        self._judge.close()
