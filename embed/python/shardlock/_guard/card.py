"""Which kind of device is the GPU."""

from collections.abc import Iterable

from torch import Tensor

from .._torch.tensors import Device, card_type


class Card:
    """Unless it was named, the CPU stands in for it only until an accelerator turns up."""

    def __init__(self, device: Device | None) -> None:
        self.kind = card_type(device)
        self._is_named = device is not None

    def notice(self, kind: str) -> None:
        if not self._is_named and self.kind == "cpu" and kind != "meta":
            self.kind = kind

    def kinds(self, tensors: Iterable[Tensor]) -> set[str]:
        # `type` makes a string each time, which would be most of the cost.
        kinds = {device.type for device in {tensor.device for tensor in tensors}}
        for kind in kinds:
            self.notice(kind)
        return kinds
