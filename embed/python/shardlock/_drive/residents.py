"""A model that a `Placement` has been given."""

from weakref import WeakSet

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .._job import Model
from .._torch import fsdp, optimizers
from .._torch.module_parts import ModuleParts
from .._torch.tensors import by_storage, checksum, is_dense, local
from ..errors import InputError
from .accumulators import wrapped_on_host
from .host_buffer import ALIGNMENT_BYTES, HostBuffer, buffer_bytes, versions
from .link import Link


class Resident:
    def __init__(self, parts: ModuleParts, steppers: list[Optimizer], link: Link) -> None:
        self.parts, self.optimizers, self.name = parts, steppers, parts.name
        self.spec = Model(self.name, parts.role, parts.shards(), streamed=parts.is_streamed())
        names = ("weights", *parts.adapters, "grads", "optimizer")
        self.host_buffers = {part: HostBuffer(self.name, link) for part in names}
        self._card = link.card
        self.is_on_card = self._locate(link.card)
        modules = parts.module.modules()
        self._ddps = WeakSet(it for it in modules if isinstance(it, DistributedDataParallel))
        self.charged_bucket_bytes = 0
        parts.measure(self.spec)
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
        parts = (part for part in self.host_buffers if part != "grads")
        return [checksum(tensor) for part in parts for tensor in self.tensors(part)]

    def tensors(self, part: str) -> list[Tensor]:
        if part == "optimizer":
            return optimizers.state(self.optimizers)
        return self.parts.grads() if part == "grads" else self.parts.tensors(part)

    def movable(self, part: str) -> list[Tensor]:
        tensors = self.tensors(part)
        if part == "grads":
            # One that is a view belongs to a buffer that outlives it, such as DDP's bucket.
            dense = filter(is_dense, tensors)
            return [grad for grad in dense if isinstance(grad, DTensor) or not grad._is_view()]
        # FSDP gathers from a view of its own, which must not be left behind.
        managed = (slot.fsdp for slot in self.parts.slots_of(part) if slot.fsdp)
        return [*tensors, *(parameter._sharded_param_data for parameter in managed)]

    def refuse_shared_storage(self, other: "Resident") -> None:
        """An offload empties a storage on the GPU, and overwrites the part's host buffer."""
        at_risk = other._storages(on=self._card)
        at_risk |= {it._cdata for buffer in other.host_buffers.values() for it in buffer.slices}
        if other.name != self.name and not at_risk.isdisjoint(self._storages()):
            raise InputError(
                f"`{self.name}` shares memory with `{other.name}`, so they cannot be placed "
                "apart; give it a clone of each parameter and buffer"
            )

    def buffer_sizes(self) -> dict[str, int]:
        """Enough for each part's host buffer. Gradients seldom leave the GPU, and have none."""
        if self.spec.streamed:
            return {}
        sizes = {
            part: buffer_bytes(self.tensors(part)) for part in self.host_buffers if part != "grads"
        }
        if not sizes["optimizer"] and self.spec.optimizer:
            # The first step will make it. Few optimizers keep over three tensors for a parameter.
            padding = ALIGNMENT_BYTES * 3 * len(self.parts.parameters())
            sizes["optimizer"] = self.spec.optimizer + padding
        return sizes

    def optimizer_bytes(self) -> int:
        return sum(map(optimizers.state_bytes, self.optimizers))

    def has_stale_optimizer(self) -> bool:
        current = set(map(id, self.parts.parameters()))
        held = (optimizers.parameters(optimizer) for optimizer in self.optimizers)
        return any(id(parameter) not in current for some in held for parameter in some)

    def bucket_bytes(self) -> int:
        """DDP keeps a second copy of the gradients on the GPU, which cannot be moved."""
        return self.spec.grads if self._ddps else 0

    def notice_ddp(self) -> None:
        """Call it in a pass, to find a DDP that is around the module, or that `replicate` made."""
        active = DistributedDataParallel._active_ddp_module
        if active is None:
            return
        if active not in self._ddps:
            ours = {id(it) for it in self.parts.parameters() if it.requires_grad}
            if ours.isdisjoint(map(id, active.parameters())):
                return
            self._ddps.add(active)
        # The onload has looked for it already, but cannot see what `gc.freeze` has hidden.
        if active.device_type != self._card.type:
            raise wrapped_on_host(self.name)

    def drop_grads(self) -> None:
        for parameter in self.parts.parameters():
            parameter.grad = None
        self.host_buffers["grads"].forget()

    def reshard(self) -> None:
        """FSDP leaves its root gathered after a pass with no backward."""
        for unit in self.parts.units:
            unit.reshard()

    def abort_pass(self) -> None:
        """Clears what FSDP remembers of a pass that an exception cut short."""
        for unit in self.parts.units:
            if unit._get_fsdp_state()._is_root:
                fsdp.reset_iteration(unit)

    def abort_backward(self) -> None:
        """Clears the gradients that FSDP and DDP were still reducing."""
        for managed in (slot.fsdp for slot in self.parts.slots if slot.fsdp):
            managed.unsharded_accumulated_grad = None
            if hasattr(managed, "_unsharded_param"):
                managed._unsharded_param.grad = None
        for wrapper in self._ddps:
            if hasattr(wrapper, "reducer"):  # It has none if all its reductions are delayed.
                wrapper.reducer._reset_state()

    def _storages(self, on: torch.device | None = None) -> set[int]:
        """Those of its parameters and buffers that are not empty."""
        tensors = map(local, [*self.parts.parameters(), *self.parts.module.buffers()])
        return set(by_storage(it for it in tensors if it.numel() and on in (None, it.device)))

    def _read_marks(self) -> object:
        parameters = self.parts.parameters()
        return list(map(id, parameters)), versions(parameters)

    def _locate(self, card: torch.device) -> bool:
        parameters = self.parts.parameters()
        if any(is_traceable_wrapper_subclass(local(parameter)) for parameter in parameters):
            raise InputError(f"`{self.name}` has tensor subclasses, whose storage cannot be moved")
        devices = {local(parameter).device for parameter in parameters}
        # FSDP has to put a shard on the GPU itself.
        may_be_on_host = self.spec.streamed or not self.parts.units
        if devices != {card} and not (may_be_on_host and devices == {torch.device("cpu")}):
            places = " and ".join(sorted(map(str, devices)))
            wanted = f"{card} or the host" if may_be_on_host else card
            raise InputError(f"`{self.name}` is on {places}; put all of it on {wanted} first")
        return devices == {card} and not self.spec.streamed
