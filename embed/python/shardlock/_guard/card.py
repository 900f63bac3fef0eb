"""Which kind of device is the GPU."""

from collections.abc import Sequence
from operator import attrgetter

from torch import Tensor

from .._torch.tensors import Device, card_type

# These take a fraction of the time of `Tensor.device`, which makes an object.
_QUICK_TESTS = {"cuda": attrgetter("is_cuda"), "cpu": attrgetter("is_cpu")}


class Card:
    """Unless it was named, the CPU stands in for it only until an accelerator turns up."""

    def __init__(self, device: Device | None) -> None:
        self.kind = card_type(device)
        self._is_named = device is not None

    def notice(self, kind: str) -> None:
        if not self._is_named and self.kind == "cpu" and kind != "meta":
            self.kind = kind

    def kinds(self, tensors: Sequence[Tensor]) -> set[str]:
        kinds = kinds_of(tensors)
        for kind in kinds:
            self.notice(kind)
        return kinds


def kinds_of(tensors: Sequence[Tensor]) -> set[str]:
    for kind, is_there in _QUICK_TESTS.items():
        if tensors and all(map(is_there, tensors)):
            return {kind}
    return {device.type for device in {tensor.device for tensor in tensors}}
