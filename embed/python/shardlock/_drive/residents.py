"""A model that a `Placement` has been given."""

from collections.abc import Iterable
from itertools import combinations, takewhile
from weakref import WeakSet

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._job import Model, Size
from .._torch import fsdp, optimizers
from .._torch.digest import digests
from .._torch.module_parts import ModuleParts
from .._torch.subclasses import refuse_unmovable
from .._torch.tensors import by_storage, is_dense, pieces, storage_id
from ..errors import InputError
from .accumulators import wrapped_on_host
from .host_buffer import ALIGNMENT_BYTES, HostBuffer, buffer_bytes
from .kept_part import KeptPart
from .link import Link
from .mappings import Mapper
from .rewrites import Rewrites


class Resident:
    def __init__(
        self, parts: ModuleParts, steppers: list[Optimizer], link: Link, mapper: Mapper | None
    ) -> None:
        self.parts, self.optimizers, self.name = parts, steppers, parts.name
        self.spec = Model(self.name, parts.role, parts.shards(), streamed=parts.is_streamed())
        names = ("weights", *parts.adapters, "grads", "optimizer")
        self.host_buffers = {part: HostBuffer(self.name, link) for part in names}
        self._kept: dict[str, KeptPart] = {}
        if mapper and not self.spec.streamed:
            for part in (part for part in names if part != "grads"):
                is_synced = parts.role == "actor" and part != "optimizer"
                self._kept[part] = KeptPart(self.name, part, link, mapper, is_synced)
            self.host_buffers |= self._kept
        self._link, self._card = link, link.card
        self.has_gpu = link.card.type != "cpu"
        self.refuse_unmovable()
        self.is_on_card = self._locate(link.card)
        modules = parts.module.modules()
        self._ddps = WeakSet(it for it in modules if isinstance(it, DistributedDataParallel))
        self.charged_bucket_bytes = 0
        self._measure()
        self.rewrites = Rewrites(parts, link)

    def survey(self) -> None:
        """Call it when the module has gained or lost parameters, or they have changed their size."""
        self.parts.survey(keeps_parts=True)
        self.refuse_unmovable()
        self._measure()

    def adopt(self) -> bool:
        """Under `keep_addresses`, maps the tensors that are new. Returns whether its size changed."""
        for name, part in self._kept.items():
            part.adopt(self.movable(name))
        if has_changed := self._mapped != [part.gpu_bytes for part in self._kept.values()]:
            self._measure()
        return has_changed

    def _measure(self) -> None:
        spec = self.spec
        self._mapped = [part.gpu_bytes for part in self._kept.values()]
        self.parts.measure(spec)
        spec.optimizer = self.optimizer_bytes()

        def mapped(part: str, size: Size) -> Size:
            shard = self._mapped_bytes(part, size[1])
            return max(size[0], shard), shard

        if self._kept:
            spec.weights = mapped("weights", spec.weights)
            spec.adapters = [(name, role, mapped(name, size)) for name, role, size in spec.adapters]

    def _mapped_bytes(self, part: str, tensors_bytes: int) -> int:
        """A mapping is whole chunks, of PyTorch's whole segments."""
        return max(tensors_bytes, self._kept[part].gpu_bytes if self._kept else 0)

    def count_rewrites(self) -> int:
        """How often it was found changed by anything but its optimizers. It reads every byte."""
        return self.rewrites.count()

    def checksums(self) -> list[bytes]:
        """Unlike versions, these notice any write."""
        self._link.wait_for_gpu()
        parts = (part for part in self.host_buffers if part != "grads")
        groups = by_storage(tensor for part in parts for tensor in self.tensors(part))
        return digests([views[0].untyped_storage() for views in groups.values()])

    def refuse_unmovable(self) -> None:
        for part in self.host_buffers.keys() - {"grads"}:
            refuse_unmovable(self.name, self.tensors(part))

    def tensors(self, part: str) -> list[Tensor]:
        if part == "optimizer":
            return optimizers.state(self.optimizers)
        return self.parts.grads() if part == "grads" else self.parts.tensors(part)

    def movable(self, part: str) -> list[Tensor]:
        tensors = self.tensors(part)
        if part == "grads":
            # One that is a view belongs to a buffer that outlives it, such as DDP's bucket.
            dense = filter(is_dense, tensors)
            tensors = [grad for grad in dense if isinstance(grad, DTensor) or not grad._is_view()]
        # A storage that two parts share moves with the first, and the other's tensors are aliases.
        earlier = takewhile(lambda other: other != part, self.host_buffers)
        taken = _storage_ids(tensor for other in earlier for tensor in self.tensors(other))
        tensors = [*tensors, *self.gathered_from(part)]
        return [
            tensor for tensor in tensors if not taken or taken.isdisjoint(_storage_ids([tensor]))
        ]

    def gathered_from(self, part: str) -> list[Tensor]:
        """FSDP gathers from a view of its own, and checks that the view's class is `Tensor`."""
        return [slot.fsdp._sharded_param_data for slot in self.parts.slots_of(part) if slot.fsdp]

    def refuse_shared_storage(self, other: "Resident") -> None:
        refuse_shared_storage([other, self] if other.name != self.name else [])

    def storages(self) -> tuple[set[int], set[int]]:
        """Those of its parameters and buffers, and those of them that its moves would change."""
        with torch._C.DisableTorchFunctionSubclass():
            groups = by_storage([*self.parts.parameters(), *self.parts.module.buffers()])
            devices = {key: views[0].device for key, views in groups.items() if views[0].numel()}
        offloaded = {it._cdata for buffer in self.host_buffers.values() for it in buffer.slices}
        moving = {
            key for key, device in devices.items() if device == self._card or key in offloaded
        }
        return set(devices), moving

    def buffer_sizes(self) -> dict[str, int]:
        """Enough for each part's host buffer. Gradients seldom leave the GPU, and have none."""
        if self.spec.streamed or self._kept:
            return {name: part.gpu_bytes for name, part in self._kept.items()}
        sizes = {
            part: buffer_bytes(self.tensors(part)) for part in self.host_buffers if part != "grads"
        }
        if not sizes["optimizer"] and self.spec.optimizer:
            # The first step will make it. Few optimizers keep over three tensors for a parameter.
            padding = ALIGNMENT_BYTES * 3 * len(self.parts.parameters())
            sizes["optimizer"] = self.spec.optimizer + padding
        return sizes

    def optimizer_bytes(self) -> int:
        return self._mapped_bytes("optimizer", sum(map(optimizers.state_bytes, self.optimizers)))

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

    def _locate(self, card: torch.device) -> bool:
        devices = {piece.device for one in self.parts.parameters() for piece in pieces(one)}
        # FSDP has to put a shard on the GPU itself.
        may_be_on_host = self.spec.streamed or not (self.parts.units or self._kept)
        if devices != {card} and not (may_be_on_host and devices == {torch.device("cpu")}):
            places = " and ".join(sorted(map(str, devices)))
            wanted = f"{card} or the host" if may_be_on_host else card
            raise InputError(f"`{self.name}` is on {places}; put all of it on {wanted} first")
        return devices == {card} and not self.spec.streamed


def refuse_shared_storage(models: Iterable[Resident]) -> None:
    """One model's move would take the other's tensors along. Both may wait on the host, though."""
    surveyed = [(model.name, *model.storages()) for model in models]
    for (first, held, moving), (second, also_held, also_moving) in combinations(surveyed, 2):
        if not (moving.isdisjoint(also_held) and also_moving.isdisjoint(held)):
            raise InputError(
                f"`{second}` shares memory with `{first}`, so they cannot be placed apart; give "
                "it a clone of each parameter and buffer, and load it without `assign=True`"
            )


def _storage_ids(tensors: Iterable[Tensor]) -> set[int | None]:
    return {storage_id(piece) for tensor in tensors for piece in pieces(tensor)} - {None}
