"""Where tensors are, and how many bytes they hold."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._job import size

Device = torch.device | str


def card_type(device: Device | None) -> str:
    """With no accelerator, the CPU stands in for the GPU."""
    if device is not None:
        return torch.device(device).type
    return "cuda" if torch.cuda.is_available() else "cpu"


def budget(what: str, value: str | int | None) -> int | None:
    return None if value is None else size(what, value)


def local(tensor: Tensor) -> Tensor:
    """This rank's rows. Unlike `to_local`, it is the very tensor that FSDP updates."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def is_dense(tensor: Tensor) -> bool:
    """A sparse tensor has no storage that could be moved."""
    return tensor.layout == torch.strided


def tensors_in(value: object) -> list[Tensor]:
    """Those in a nest of mappings, lists and tuples, such as a model's output."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def storage_id(tensor: Tensor) -> int | None:
    """The `_cdata` of its storage, if it has one."""
    try:
        return torch._C._storage_address(tensor)  # type: ignore[attr-defined,no-any-return]
    except RuntimeError:
        return None


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its memory is in other tensors, as a shard's is, and a quantised weight's."""
    return hasattr(type(tensor), "__tensor_flatten__")


def contents(wrapper: Any) -> dict[str, Tensor]:
    """The tensors that are directly inside a wrapper, by their attributes' names."""
    inner = {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}
    return {name: one for name, one in inner.items() if isinstance(one, Tensor)}


def pieces(tensor: Tensor) -> list[Tensor]:
    """The tensors that have its memory on this rank."""
    tensor = local(tensor)
    if not is_wrapper(tensor):
        return [tensor]
    return [piece for inner in contents(tensor).values() for piece in pieces(inner)]


def by_storage(tensors: Iterable[Tensor]) -> dict[int, list[Tensor]]:
    """Their pieces, grouped by the storage that they view."""
    groups: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        for piece in pieces(tensor):
            groups.setdefault(piece.untyped_storage()._cdata, []).append(piece)
    return groups


def held_bytes(tensors: Iterable[Tensor]) -> int:
    """What they hold on this rank: a tie counts once, and a shard's padding counts."""
    return sum(views[0].untyped_storage().nbytes() for views in by_storage(tensors).values())


def dense_bytes(tensors: Iterable[Tensor]) -> int:
    """As `held_bytes`, but with each quantised tensor at the size of its gradient."""
    shards = [local(tensor) for tensor in tensors]
    unpacked = sum(it.numel() * it.element_size() for it in shards if is_wrapper(it))
    return unpacked + held_bytes(it for it in shards if not is_wrapper(it))


def whole_bytes(tensors: Iterable[Tensor]) -> int:
    """What they hold over all ranks. A quantised tensor is packed as its shard here is."""
    total = 0
    for tensor in tensors:
        shard = local(tensor)
        if is_wrapper(shard) and shard.numel():
            total += held_bytes([shard]) * tensor.numel() // shard.numel()
        else:
            total += tensor.numel() * tensor.element_size()
    return total
