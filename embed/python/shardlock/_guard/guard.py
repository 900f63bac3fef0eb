"""Intercepts PyTorch's own calls, and asks the machine before each."""

import atexit
import gc
import sys
import warnings
from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._engines import Sglang, adapt
from .._interlock import StrPath
from .._job import Job, Model, count
from .._torch import optimizers
from .._torch.module_parts import ModuleParts, default_role
from .._torch.ranks import is_about_to_communicate, launched_position, position
from .._torch.tensors import Device, budget, tensors_in
from ..errors import InputError, UnwatchedWarning, Violation
from . import announcements
from .card import Card
from .judge import Judge
from .model import WatchedModel
from .patches import Around, Patches
from .roster import EngineWatcher, Roster
from .sglang import WatchedSglang
from .unwatched import Unwatched
from .vllm import WatchedVllm
from .weak_parts import WeakParts

if TYPE_CHECKING:
    from typing_extensions import Self

_CASTS = ("bfloat16", "half", "float", "double")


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
        self._judge = Judge(job, warn, timeout, self._notice_departures)
        self._card, self._journal = Card(device), journal
        self._patches = Patches()
        self._roster, self._announces = Roster(self._judge), announce
        self._unwatched: Unwatched | None = None
        self._warnings: set[str] = set()
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        # Models that are inside a call of ours, so that what it calls in turn is not counted.
        self._busy: set[WatchedModel] = set()

    def install(self) -> "Self":
        """Does nothing if it is installed already."""
        if Guard.installed is self:
            return self
        if Guard.installed is not None or not self._patches.is_active:
            raise InputError("a process has one guard at a time, and a guard is installed once")
        if self._journal is not None:
            self._judge.open_journal(self._journal, *launched_position())
        patches = self._patches
        if not patches.wrap_inside(fully_shard, self._shard):
            raise InputError(f"`fully_shard` cannot be watched in torch {torch.__version__}")
        for method in ("to", "cuda", "cpu", "to_empty", *_CASTS):
            patches.wrap(nn.Module, method, self._mover(method))
        patches.wrap(DistributedDataParallel, "forward", self._replicated_pass)
        patches.wrap(Optimizer, "__init__", self._build_optimizer)
        patches.on_removal(register_module_module_registration_hook(self._nest).remove)
        patches.wrap(torch.autograd, "backward", self._explained)
        # A guard that is never removed has no `__exit__` in which to do these.
        patches.wrap(sys, "excepthook", self._explain_uncaught)
        atexit.register(self._at_exit)
        patches.on_removal(lambda: atexit.unregister(self._at_exit))
        patches.on_removal(register_optimizer_step_pre_hook(self._before_step).remove)
        # PyTorch keeps no list of the optimizers that were built before now.
        objects = gc.get_objects()
        self._optimizers.update(o for o in objects if issubclass(type(o), Optimizer))
        if self._announces or self._finds_everything:
            self._unwatched = Unwatched(self._roster, patches, self._cannot_watch)
            self._unwatched.install(objects)
        Guard.installed = self
        self._say(announcements.of_guard(self._judge.job, self._judge._journal))
        return self

    def remove(self) -> None:
        """Puts back everything that was wrapped, and lets go of the models."""
        unwatched, self._unwatched = self._unwatched, None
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
            if (
                other.parts.role == parts.role
                and is_laid_out_alike
                and other.parts.is_within(module)
            ):
                # The same model, perhaps newly wrapped, so what it has been through still counts.
                other.survey(module, adapters)
                other.follow()
                return
        parts.measure(spec, shards)
        job = self._judge.job
        job.ranks = max(job.ranks, position()[1], shards)
        model = WatchedModel(self._judge, parts, spec, self._card, self._intercept)
        self._roster.add_model(model)
        model.survey()
        parameters = model.follow()
        self._say(announcements.of_model(model))
        for optimizer in map(optimizers.unwrap, list(self._optimizers)):
            if hasattr(optimizer, "param_groups") and model.claim(optimizer, parameters):
                model.bind()
        if self._unwatched:
            self._unwatched.look(is_due=True)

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

    def _name_of(self, module: nn.Module) -> str | None:
        """The watched model that `module` is, holds or lies in."""
        return next((model.name for model in self._roster.sharing(module)), None)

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
        if self._unwatched and thing is not None:
            self._unwatched.excuse(thing)

    def _intercept(self, model: WatchedModel) -> None:
        for entry in model.parts.entries:
            self._roster.add_entry(entry, model)
            # On the class, so that a copy or a pickle of the model carries nothing of ours.
            self._patches.wrap(type(entry), "__call__", self._pass)
            for method in ("generate", "generate_batch"):
                self._patches.wrap(type(entry), method, self._generate)

    def _nest(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        """PyTorch calls this whenever a module is put inside another."""
        if torch.compiler.is_compiling() or type(parent).__hash__ is None:
            return
        for model in self._models:
            model.parts.notice_new_child(parent)
        # Passes cannot be seen inside what `torch.compile` traces, so its wrapper stands for them.
        if name == "_orig_mod" and child is not None:
            inner = child.module if isinstance(child, DistributedDataParallel) else child
            if compiled := self._roster.run_by(inner):
                self._roster.add_entry(parent, compiled)
                self._patches.wrap(type(parent), "__call__", self._pass)

    def _follow_all(self) -> None:
        self._roster.drop_collected()
        for model in self._models:
            model.follow_training_state(model.follow())

    def _notice_departures(self) -> None:
        self._roster.drop_collected()
        for model in self._models:
            model.notice_departures()

    def _explained(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            self._judge.explain(error)
            raise

    def _explain_uncaught(self, original: Any, kind: object, error: Any, traceback: object) -> None:
        try:
            self._judge.explain(error)
        finally:
            original(kind, error, traceback)

    def _at_exit(self) -> None:
        if self._unwatched:
            self._unwatched.notice_engines()
        self._judge.close()

    def _mover(self, method: str) -> Around:
        def move(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            inside = map(self._roster.run_by, module.modules())
            models = [model for model in dict.fromkeys(inside) if model]
            if models and (destination := _destination(method, args, kwargs)):
                self._card.notice(destination)
                self._follow_all()
                for model in models:
                    model.before_move(destination)
            result = self._explained(original, module, *args, **kwargs)
            for model in models:
                model.is_changing = True
                model.follow_grads(model.follow())
            return result

        return move

    def _shard(self, original: Any, unit: Any, *args: Any, **kwargs: Any) -> Any:
        units = [unit] if isinstance(unit, nn.Module) else unit
        inside = {module for root in units for module in root.modules()}
        mesh = kwargs.get("mesh")
        # With two dimensions, the first replicates.
        shards = position()[1] if mesh is None else mesh.size(mesh.ndim - 1)
        streamed = isinstance(kwargs.get("offload_policy"), CPUOffloadPolicy)
        for model in self._models:
            if model.parts.has_parameters_in(inside):
                model.before_sharding(shards, streamed)
        if self._unwatched:
            self._unwatched.notice_sharding(units)
        return self._explained(original, unit, *args, **kwargs)

    def _build_optimizer(self, original: Any, optimizer: Optimizer, *args: Any, **kw: Any) -> None:
        original(optimizer, *args, **kw)
        self._optimizers.add(optimizer)
        # Where the guard found its own way in, no `with` sees the error, and Ray may catch it.
        if self._unwatched:
            self._patches.wrap(type(optimizer), "step", self._explained)
        for model in self._models:
            if model.claim(optimizer, model.follow()):
                model.bind()

    def _before_step(self, optimizer: Optimizer, *call: Any) -> optimizers.Arguments | None:
        def step() -> None:
            for engine in self._engines:
                engine.finish_sync()
            for model in self._models:
                if model.claim(optimizer, parameters := model.follow()):
                    model.before_step(optimizer, parameters)
                    if model.is_sharded or model.is_replicated:
                        self._judge.agree(f"step {model.name}")
            if self._unwatched:
                self._unwatched.notice_step(optimizer)

        return optimizers.before_update(step, call)

    def _enter(self, module: nn.Module) -> WatchedModel | None:
        model = None if torch.compiler.is_compiling() else self._roster.run_by(module)
        if model is None or model in self._busy:
            return None
        model.follow()
        model.has_run = True
        if self._unwatched:
            self._unwatched.look()
        return model

    def _run(self, model: WatchedModel, work: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        if model.is_sharded:
            self._judge.agree(work)
        self._busy.add(model)
        try:
            return self._explained(original, *args, **kwargs)
        finally:
            self._busy.discard(model)

    def _generate(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        model = self._enter(module)
        if model is None:
            return original(module, *args, **kwargs)
        work = model.work("forward")
        # A judge or a reference may generate too, and makes no batch by that.
        if model.parts.role == "actor" and "adapter=" not in work:
            self._judge.begin_batch(work := f"generate {model.name}")
        else:
            self._judge.propose(work)
        return self._run(model, work, original, module, *args, **kwargs)

    def _pass(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        model = self._enter(module)
        if model is None:
            return original(module, *args, **kwargs)
        work = model.work("forward")
        # What a pass after an update is for cannot be seen. It need not be the old log-probs.
        if self._judge.broken_rule(work) == "phase-order":
            work = f"validate {model.name}"
        if torch.is_grad_enabled():
            self._judge.permit(work)
        else:
            self._judge.propose(work)
        backward = model.work("backward")
        output = self._run(model, f"forward {model.name}", original, module, *args, **kwargs)
        if torch.is_grad_enabled() and model.takes_gradients():
            self._await_backward(model, backward, output)
        return output

    def _replicated_pass(self, original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        model = None if torch.compiler.is_compiling() else self._roster.run_by(wrapper.module)
        if model and is_about_to_communicate(wrapper):
            model.is_replicated = wrapper.process_group.size() == position()[1]
            if model.is_replicated:
                self._judge.agree(f"forward {model.name}")
        return original(wrapper, *args, **kwargs)

    def _await_backward(self, model: WatchedModel, backward: str, output: Any) -> None:
        pending = [backward]

        def before_backward(_: Tensor) -> None:
            if pending and model.is_watched:
                model.before_backward(pending.pop())

        is_record = is_dataclass(output) and not isinstance(output, Mapping)
        values = [getattr(output, it.name) for it in fields(output)] if is_record else output
        for tensor in tensors_in(values):
            if tensor.grad_fn is not None:
                tensor.register_hook(before_backward)


def _destination(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if method in _CASTS:
        return None
    if method in ("cuda", "cpu"):
        return method
    if method == "to_empty":
        device = kwargs.get("device")
        return None if device is None else torch.device(device).type
    device = torch._C._nn._parse_to(*args, **kwargs)[0]
    return None if device is None else str(device.type)
