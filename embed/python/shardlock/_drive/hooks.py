"""What a `Placement` does when a model runs or its optimizer steps, in a block or outside one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._interlock import Interlock
from .._torch import optimizers
from .._torch.module_parts import TRAINED_ROLES
from .._torch.ranks import Ranks, is_about_to_communicate
from .._torch.subclasses import cloned
from .._torch.tensors import is_dense, pieces, tensors_in
from ..errors import InputError, NotResident, WrongRole
from . import offloaded
from .blocks import Blocks
from .residents import Resident


class Hooks:
    def __init__(self, model: Resident, blocks: Blocks, interlock: Interlock, ranks: Ranks) -> None:
        self._model, self._name = model, model.name
        self._blocks, self._machine, self._ranks = blocks, interlock.machine, ranks
        self._job = interlock.job

    def install(self) -> None:
        for entry in self._model.parts.entries:
            entry.register_forward_pre_hook(_ModuleHook(self._before_pass), prepend=True)
            entry.register_forward_hook(_ModuleHook(self._after_pass), prepend=True)
        for optimizer in self._model.optimizers:
            optimizer.register_step_pre_hook(self._before_step)
            optimizer.register_step_post_hook(self._after_step)
            optimizer.register_load_state_dict_post_hook(self._after_load)

    def _before_pass(self, module: nn.Module, _args: object) -> None:
        model, block = self._model, self._blocks.label
        self._require_resident("forward", model.parts.active_adapter())
        self._blocks.used.add(model)
        model.notice_ddp()
        is_collective = model.spec.shards > 1 or is_about_to_communicate(module)
        # How many tokens each rank generates is the trainer's business.
        if block and is_collective and not block.startswith(("generate ", "validate ")):
            self._ranks.agree(f"a pass of {self._name}")

    def _after_pass(self, _module: nn.Module, _args: object, output: object) -> None:
        self._model.notice_ddp()
        adapter = self._model.parts.active_adapter()
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda _: self._before_backward(adapter))

    def _before_backward(self, adapter: str | None) -> None:
        """A graph outlives its block, and the weights that it saved may have no storage now."""
        parts = self._model.parts
        if parts.role not in TRAINED_ROLES and any(p.requires_grad for p in parts.parameters()):
            message = f"`{self._name}` is frozen, but the loss has a graph through its parameters"
            advice = "run its pass under `torch.no_grad()`"
            raise WrongRole(f"backward {self._name}", message, advice)
        self._require_resident("backward", adapter)

    def _before_step(self, optimizer: Optimizer, *call: Any) -> optimizers.Arguments | None:
        name, update = self._name, self._blocks.open_update
        # A distributed checkpoint takes a step of size zero, to make the state.
        if self._blocks.label in (f"save {name}", f"resume {name}"):
            return None
        if update is None or update.model is not self._model:
            raise InputError(f'step the optimizer inside `with lock.update("{name}")`')

        def begin_step() -> None:
            self._ranks.agree(f"step {name}")
            self._model.rewrites.before_step(self._may_lag())
            update.before_step(optimizer)

        return optimizers.before_update(begin_step, call)

    def _after_step(self, *_: object) -> None:
        self._blocks.note_step()
        if self._blocks.open_update:
            self._model.rewrites.after_step(self._may_lag())

    def _after_load(self, optimizer: Optimizer) -> None:
        """State that is loaded for parameters on a GPU is a copy, so it must be for offloaded ones."""
        if not self._model.has_gpu:
            return
        for parameter, entry in optimizer.state.items():
            for key, value in entry.items() if offloaded.is_marked(parameter) else ():
                if (
                    isinstance(value, torch.Tensor)
                    and value.ndim
                    and value.is_cpu
                    and is_dense(value)
                ):
                    entry[key] = cloned(value)
                    offloaded.mark(pieces(entry[key]), is_from_gpu=True)

    def _may_lag(self) -> bool:
        """Whether an engine may go on with its weights after this model's step."""
        return any(spec.serves == self._name and spec.max_lag for spec in self._job.models)

    def _require_resident(self, verb: str, adapter: str | None) -> None:
        name, parts = self._name, filter(None, ["weights", adapter])
        for part in (f"{name}.{part}" for part in parts if part != "off"):
            if self._machine.placement(part) != "card" and not self._model.spec.streamed:
                advice = f"run it in a block that names `{name}`, and its adapter"
                raise NotResident(f"{verb} {name}", f"`{part}` is on the host", advice)


class _ModuleHook:
    """In a copy or a pickle of the module, and while `torch.compile` traces, it does nothing.

    Users' pickles name this class, so it can never be moved or renamed.
    """

    def __init__(self, action: Callable[..., None] | None = None) -> None:
        self._action = action

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling() and self._action is not None:
            self._action(*args)

    def __reduce__(self) -> tuple[type["_ModuleHook"], tuple[()]]:
        return _ModuleHook, ()
