"""Where tensors are, and how many bytes they hold."""

from collections.abc import Iterable, Mapping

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


def checksum(tensor: Tensor) -> int:
    """A wrapping sum of the bits on this rank, which takes no working memory."""
    kinds = {1: torch.int8, 2: torch.int16, 4: torch.int32}
    kind = kinds.get(tensor.element_size(), torch.int64)
    return int(local(tensor).detach().view(kind).sum(dtype=kind))


def by_storage(tensors: Iterable[Tensor]) -> dict[int, list[Tensor]]:
    """Local tensors, grouped by the storage that they view."""
    groups: dict[int, list[Tensor]] = {}
    for tensor in map(local, tensors):
        groups.setdefault(tensor.untyped_storage()._cdata, []).append(tensor)
    return groups


def held_bytes(tensors: Iterable[Tensor]) -> int:
    """What they hold on this rank: a tie counts once, and a shard's padding counts."""
    return sum(views[0].untyped_storage().nbytes() for views in by_storage(tensors).values())


def whole_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
