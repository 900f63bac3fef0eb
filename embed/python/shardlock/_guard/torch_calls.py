"""Intercepts PyTorch's own calls, and asks the machine before each."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._torch import optimizers
from .._torch.ranks import is_about_to_communicate, position
from .._torch.tensors import tensors_in
from ..errors import InputError
from .card import Card
from .judge import Judge
from .model import WatchedModel
from .patches import Around, Patches
from .roster import Roster
from .unwatched import Unwatched

_CASTS = ("bfloat16", "half", "float", "double")


class TorchCalls:
    def __init__(self, judge: Judge, card: Card, roster: Roster, patches: Patches) -> None:
        self._judge, self._card, self._roster, self._patches = judge, card, roster, patches
        self.unwatched: Unwatched | None = None
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        # Models that are inside a call of ours, so that what it calls in turn is not counted.
        self._busy: set[WatchedModel] = set()

    def install(self, objects: list[Any]) -> None:
        """`objects` are all that exist already."""
        patches = self._patches
        if not patches.wrap_inside(fully_shard, self._shard):
            raise InputError(f"`fully_shard` cannot be watched in torch {torch.__version__}")
        for method in ("to", "cuda", "cpu", "to_empty", *_CASTS):
            patches.wrap(nn.Module, method, self._mover(method))
        patches.wrap(DistributedDataParallel, "forward", self._replicated_pass)
        patches.wrap(Optimizer, "__init__", self._build_optimizer)
        patches.on_removal(register_module_module_registration_hook(self._nest).remove)
        patches.wrap(torch.autograd, "backward", self.explained)
        patches.on_removal(register_optimizer_step_pre_hook(self._before_step).remove)
        # PyTorch keeps no list of the optimizers that were built before now.
        self.optimizers.update(o for o in objects if issubclass(type(o), Optimizer))

    def intercept(self, model: WatchedModel) -> None:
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
        for model in self._roster.models:
            model.parts.notice_new_child(parent)
        # Passes cannot be seen inside what `torch.compile` traces, so its wrapper stands for them.
        if name == "_orig_mod" and child is not None:
            inner = child.module if isinstance(child, DistributedDataParallel) else child
            if compiled := self._roster.run_by(inner):
                self._roster.add_entry(parent, compiled)
                self._patches.wrap(type(parent), "__call__", self._pass)

    def follow_all(self) -> None:
        self._roster.drop_collected()
        for model in self._roster.models:
            model.follow_training_state(model.follow())

    def explained(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            self._judge.explain(error)
            raise

    def _mover(self, method: str) -> Around:
        def move(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            inside = map(self._roster.run_by, module.modules())
            models = [model for model in dict.fromkeys(inside) if model]
            if models and (destination := _destination(method, args, kwargs)):
                self._card.notice(destination)
                self.follow_all()
                for model in models:
                    if method == "to_empty":
                        model.before_emptying()
                    model.before_move(destination)
            result = self.explained(original, module, *args, **kwargs)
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
        for model in self._roster.models:
            if model.parts.has_parameters_in(inside):
                model.before_sharding(shards, streamed)
        if self.unwatched:
            self.unwatched.notice_sharding(units)
        return self.explained(original, unit, *args, **kwargs)

    def _build_optimizer(self, original: Any, optimizer: Optimizer, *args: Any, **kw: Any) -> None:
        original(optimizer, *args, **kw)
        self.optimizers.add(optimizer)
        # Where the guard found its own way in, no `with` sees the error, and Ray may catch it.
        if self.unwatched:
            self._patches.wrap(type(optimizer), "step", self.explained)
        for model in self._roster.models:
            if model.claim(optimizer, model.follow()):
                model.bind()

    def _before_step(self, optimizer: Optimizer, *call: Any) -> optimizers.Arguments | None:
        def step() -> None:
            for engine in self._roster.engines:
                engine.finish_sync()
            for model in self._roster.models:
                if model.claim(optimizer, parameters := model.follow()):
                    model.before_step(optimizer, parameters)
                    if model.is_sharded or model.is_replicated:
                        self._judge.agree(f"step {model.name}")
            if self.unwatched:
                self.unwatched.notice_step(optimizer)

        return optimizers.before_update(step, call)

    def _enter(self, module: nn.Module) -> WatchedModel | None:
        model = None if torch.compiler.is_compiling() else self._roster.run_by(module)
        if model is None or model in self._busy:
            return None
        model.follow()
        model.has_run = True
        if self.unwatched:
            self.unwatched.look()
        return model

    def _run(self, model: WatchedModel, work: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        if model.is_sharded:
            self._judge.agree(work)
        self._busy.add(model)
        try:
            return self.explained(original, *args, **kwargs)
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
            self._judge.note_training_pass(kwargs)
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
