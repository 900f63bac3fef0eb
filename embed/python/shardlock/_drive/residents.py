"""The models and engines that a `Placement` has been given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .._job import Model
from .._torch import optimizers
from .._torch.anatomy import Anatomy
from .._torch.engine import Engine
from .._torch.tensors import checksum, local
from ..errors import InputError, StaleKv
from .export import Export
from .stowage import Stowage, versions

Loader = Callable[[Iterable[tuple[str, Tensor]]], object]


@dataclass
class Rollout:
    spec: Model
    engine: Engine
    export: Export
    load_weights: Loader
    rewrites: int = 0  # The actor's count at the last sync.

    def sync(self, card: torch.device) -> None:
        tensors = self.export.tensors(card)
        self.load_weights(tensors)
        for _ in tensors:  # A loader that stops early would leave the other ranks in a gather.
            pass
        if self.engine.has_prefix_cache() and self.engine.outer.reset_prefix_cache() is False:
            raise StaleKv(
                f"sync {self.spec.serves} {self.spec.name}",
                f"`{self.spec.name}` would not reset its prefix cache",
                "finish or abort its requests before the end of each block",
            )


class Resident:
    def __init__(self, anatomy: Anatomy, steppers: list[Optimizer], card: torch.device) -> None:
        self.anatomy, self.optimizers, self.name = anatomy, steppers, anatomy.name
        self.spec = Model(self.name, anatomy.role, anatomy.shards(), streamed=anatomy.is_streamed())
        self.stowages = {
            part: Stowage(card) for part in ("weights", *anatomy.adapters, "grads", "optimizer")
        }
        self.is_on_card = self._locate(card)
        anatomy.measure(self.spec)
        self.spec.optimizer = self.optimizer_bytes()
        self._rewrites = 0
        self.note_step()

    def note_step(self) -> None:
        self._marks = self._read_marks()

    def count_rewrites(self) -> int:
        """How often its parameters were found changed by anything but its optimizers."""
        before, self._marks = self._marks, self._read_marks()
        self._rewrites += before != self._marks
        return self._rewrites

    def checksums(self) -> list[int]:
        """Unlike versions, these notice a write through `.data`."""
        parts = (part for part in self.stowages if part != "grads")
        return [checksum(tensor) for part in parts for tensor in self.tensors(part)]

    def tensors(self, part: str) -> list[Tensor]:
        if part == "optimizer":
            return optimizers.state(self.optimizers)
        return self.anatomy.grads() if part == "grads" else self.anatomy.tensors(part)

    def optimizer_bytes(self) -> int:
        return sum(map(optimizers.state_bytes, self.optimizers))

    def has_stale_optimizer(self) -> bool:
        current = set(map(id, self.anatomy.parameters()))
        held = (optimizers.parameters(optimizer) for optimizer in self.optimizers)
        return any(id(parameter) not in current for some in held for parameter in some)

    def bucket_bytes(self) -> int:
        """DDP keeps a second copy of the gradients on the card, which cannot be moved."""
        modules = self.anatomy.module.modules()
        return self.spec.grads if any(_is_replicated(module) for module in modules) else 0

    def drop_grads(self) -> None:
        for parameter in self.anatomy.parameters():
            parameter.grad = None
        self.stowages["grads"].forget()

    def reshard(self) -> None:
        """FSDP leaves its root gathered after a pass with no backward."""
        for unit in self.anatomy.units:
            unit.reshard()

    def abort_pass(self) -> None:
        """Clears what FSDP remembers of a pass that an exception cut short."""
        unit: Any
        for unit in self.anatomy.units:
            if unit._get_fsdp_state()._is_root and hasattr(unit, "reset_iter_state"):
                unit.reset_iter_state()

    def abort_backward(self) -> None:
        """Clears the gradients that FSDP and DDP were still reducing."""
        for fsdp in (slot.fsdp for slot in self.anatomy.slots if slot.fsdp):
            fsdp.unsharded_accumulated_grad = None
            if hasattr(fsdp, "_unsharded_param"):
                fsdp._unsharded_param.grad = None
        wrapper: Any
        for wrapper in filter(_is_replicated, self.anatomy.module.modules()):
            wrapper.reducer._reset_state()

    def _read_marks(self) -> object:
        parameters = self.anatomy.parameters()
        return list(map(id, parameters)), versions(parameters)

    def _locate(self, card: torch.device) -> bool:
        parameters = self.anatomy.parameters()
        if any(is_traceable_wrapper_subclass(local(parameter)) for parameter in parameters):
            raise InputError(f"`{self.name}` has tensor subclasses, whose storage cannot be moved")
        devices = {local(parameter).device for parameter in parameters}
        # FSDP has to put a shard on the card itself.
        may_be_on_host = self.spec.streamed or not self.anatomy.units
        if devices != {card} and not (may_be_on_host and devices == {torch.device("cpu")}):
            places = " and ".join(sorted(map(str, devices)))
            wanted = f"{card} or the host" if may_be_on_host else card
            raise InputError(f"`{self.name}` is on {places}; put all of it on {wanted} first")
        return devices == {card} and not self.spec.streamed


def _is_replicated(module: nn.Module) -> bool:
    return isinstance(module, nn.parallel.DistributedDataParallel)
