"""Intercepts PyTorch's own calls, and asks the machine before each."""

import gc
import os
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._interlock import StrPath
from .._job import Job, Model, count
from .._torch import optimizers
from .._torch.engine import Engine
from .._torch.module_parts import ModuleParts, default_role
from .._torch.ranks import is_about_to_communicate, position
from .._torch.tensors import Device, budget, tensors_in
from ..errors import InputError, Violation
from .card import Card
from .engine import WatchedEngine
from .judge import Judge
from .model import WatchedModel
from .patches import Around, Patches

if TYPE_CHECKING:
    from typing_extensions import Self


class Guard:
    """Watches a trainer that makes its own moves, and stops the one that breaks a rule.

    Use it in a `with`, or call `install` and `remove`. Models that it does not watch are left alone.

    Args:
        gpu_memory: What one GPU may hold, as "80GiB" or in bytes. The default is no limit.
        warn: Let a breach happen, with one `ViolationWarning`: of any rule, or of those named.
        device: The kind of GPU. The default is whatever accelerator is used, or else the CPU.
        journal: A file to record the run in, for `shardlock replay`.
        timeout: Seconds that a rank waits for the others before a sharded model's collectives.
    """

    installed: ClassVar["Guard | None"] = None
    """The process's guard, for code that has no other way to reach it."""

    def __init__(
        self,
        gpu_memory: str | int | None = None,
        *,
        warn: bool | Collection[str] = False,
        device: Device | None = None,
        journal: StrPath | None = None,
        timeout: float = 600,
    ) -> None:
        job = Job(gpu_memory=budget("gpu_memory", gpu_memory))
        self._judge = Judge(job, warn, timeout, self._notice_departures)
        self._card, self._journal = Card(device), journal
        self._patches = Patches()
        self._models: list[WatchedModel] = []
        self._engines: list[WatchedEngine] = []
        self._entries: dict[int, WatchedModel] = {}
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
            # A guard may be installed before there is a process group.
            launched = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
            self._judge.open_journal(self._journal, *max(position(), launched, key=lambda p: p[1]))
        patches = self._patches
        if not patches.wrap_inside(fully_shard, self._shard):
            raise InputError(f"`fully_shard` cannot be watched in torch {torch.__version__}")
        for method in ("to", "cuda", "cpu", "to_empty"):
            patches.wrap(nn.Module, method, self._mover(method))
        patches.wrap(nn.parallel.DistributedDataParallel, "forward", self._replicated_pass)
        patches.wrap(Optimizer, "__init__", self._build_optimizer)
        patches.wrap(torch.autograd, "backward", self._explained)
        patches.on_removal(register_optimizer_step_pre_hook(self._before_step).remove)
        # PyTorch keeps no list of the optimizers that were built before now.
        self._optimizers.update(o for o in gc.get_objects() if issubclass(type(o), Optimizer))
        Guard.installed = self
        return self

    def remove(self) -> None:
        """Puts back everything that was wrapped, and lets go of the models."""
        self._patches.remove()
        self._judge.close()
        self._models, self._engines, self._entries = [], [], {}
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

        Args:
            role: actor, critic, ref, reward or teacher. The default is `name`.
            shards: How many ranks it is going to be sharded over.
            adapters: The roles of PEFT adapters that are not named after theirs.
        """
        self._require_installed()
        parts = ModuleParts(name, module, default_role(name, role), adapters or {})
        parts.refuse_overlap(model.parts for model in self._models)
        spec = Model(name, parts.role, count("shards", shards, 1, 2**31))
        parts.measure(spec, shards)
        job = self._judge.job
        job.ranks = max(job.ranks, position()[1], shards)
        self._judge.add(spec)
        model = WatchedModel(self._judge, parts, spec, self._card)
        self._models.append(model)
        for entry in parts.entries:
            self._entries[id(entry)] = model
            # On the class, so that a copy or a pickle of the model carries nothing of ours.
            self._patches.wrap(type(entry), "__call__", self._pass)
            for method in ("generate", "generate_batch"):
                self._patches.wrap(type(entry), method, self._generate)
        model.measure()
        model.follow()
        for optimizer in list(self._optimizers):
            if hasattr(optimizer, "param_groups") and model.claim(optimizers.unwrap(optimizer)):
                model.bind()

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
        """Watches an engine with vLLM's calls.

        Args:
            serves: The actor whose weights it generates with.
            weights, kv: What they hold on one GPU, if they cannot be read from a vLLM worker in
                this process. They are otherwise not counted.
            max_lag: How many trained batches its weights may be behind.
            dummy: It does not hold the actor's first weights, as after a sleep at level 2.
        """
        self._require_installed()
        wrapped = Engine(name, engine)
        self._judge.add(wrapped.describe(serves, weights, kv, max_lag))
        watched = WatchedEngine(self._judge, wrapped, serves, self._follow_all)
        watched.install(self._patches)
        self._engines.append(watched)
        self._follow_all()
        is_dummy = dummy or wrapped.has_dummy_weights()
        self._judge.observe(f"start {name}{' weights=dummy' * is_dummy}")
        if asleep := wrapped.asleep():
            self._judge.observe(f"sleep {name}")
            if "weights" not in asleep:
                self._judge.observe(f"wake {name}.weights host=drop")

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

    def _follow_all(self) -> None:
        for model in self._models:
            model.follow()
            model.follow_training_state()

    def _notice_departures(self) -> None:
        for model in self._models:
            model.notice_departures()

    def _explained(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            self._judge.explain(error)
            raise

    def _mover(self, method: str) -> Around:
        def move(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            inside = (self._entries.get(id(child)) for child in module.modules())
            models = [model for model in dict.fromkeys(inside) if model]
            if models and (destination := _destination(method, args, kwargs)):
                self._card.notice(destination)
                self._follow_all()
                for model in models:
                    model.before_move(destination)
            result = self._explained(original, module, *args, **kwargs)
            for model in models:
                model.is_changing = True
                model.follow()
                model.follow_grads()
            return result

        return move

    def _shard(self, original: Any, unit: Any, *args: Any, **kwargs: Any) -> Any:
        units = [unit] if isinstance(unit, nn.Module) else unit
        inside = {id(module) for root in units for module in root.modules()}
        mesh = kwargs.get("mesh")
        # With two dimensions, the first replicates.
        shards = position()[1] if mesh is None else mesh.size(mesh.ndim - 1)
        streamed = isinstance(kwargs.get("offload_policy"), CPUOffloadPolicy)
        for model in self._models:
            if any(id(slot.module) in inside for slot in model.parts.slots):
                model.before_sharding(shards, streamed)
        return self._explained(original, unit, *args, **kwargs)

    def _build_optimizer(self, original: Any, optimizer: Optimizer, *args: Any, **kw: Any) -> None:
        original(optimizer, *args, **kw)
        self._optimizers.add(optimizer)
        for model in self._models:
            if model.claim(optimizer):
                model.bind()

    def _before_step(self, optimizer: Optimizer, *call: Any) -> optimizers.Arguments | None:
        def step() -> None:
            for engine in self._engines:
                engine.finish_sync()
            for model in self._models:
                if model.claim(optimizer):
                    model.before_step(optimizer)
                    if model.is_sharded or model.is_replicated:
                        self._judge.agree(f"step {model.name}")

        return optimizers.before_update(step, call)

    def _enter(self, module: nn.Module) -> WatchedModel | None:
        model = None if torch.compiler.is_compiling() else self._entries.get(id(module))
        if model is None or model in self._busy:
            return None
        model.follow()
        model.has_run = True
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
        model = None if torch.compiler.is_compiling() else self._entries.get(id(wrapper.module))
        if model and is_about_to_communicate(wrapper):
            model.is_replicated = wrapper.process_group.size() == position()[1]
            if model.is_replicated:
                self._judge.agree(f"forward {model.name}")
        return original(wrapper, *args, **kwargs)

    def _await_backward(self, model: WatchedModel, backward: str, output: Any) -> None:
        pending = [backward]

        def before_backward(_: Tensor) -> None:
            if pending and self._patches.is_active:
                model.follow()
                model.follow_grads()
                # An adapter that was switched since takes over the recomputation and the gradients.
                self._judge.permit(model.work("backward"))
                self._judge.propose(pending.pop())

        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(before_backward)


def _destination(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if method in ("cuda", "cpu"):
        return method
    if method == "to_empty":
        device = kwargs.get("device")
        return None if device is None else torch.device(device).type
    device = torch._C._nn._parse_to(*args, **kwargs)[0]
    return None if device is None else str(device.type)
