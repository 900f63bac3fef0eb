"""A trainer's weights as an engine loads them: whole, merged, and under the checkpoint's names."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._torch.anatomy import Anatomy, Slot, backbone
from ..errors import InputError

_WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod", "base_layer", "original_module")


class Export:
    def __init__(self, anatomy: Anatomy) -> None:
        self._adapter = anatomy.own_adapter
        self._sources: dict[str, Slot] = {}
        self._lora: dict[str, Any] = {}
        paths = {module: path for path, module in backbone(anatomy.core).named_modules()}
        for slot in anatomy.slots:
            if slot.module in paths:
                self._add(f"{paths[slot.module]}.{slot.key}".lstrip(".").split("."), slot, anatomy)
        for module, path in paths.items():
            if self._adapter in vars(module).get("r", ()):
                self._lora[_plain([*path.split("."), "weight"])] = module
        if self._adapter and not (self._lora and all(map(self._can_merge, self._lora))):
            raise InputError(
                f"only plain LoRA on unquantised layers can be merged for an engine, and the "
                f"adapter of `{anatomy.name}` is something else; guard a loop with its own sync"
            )

    def largest_bytes(self) -> int:
        tensors = (slot.get() for slot in self._sources.values())
        return max(tensor.numel() * tensor.element_size() for tensor in tensors)

    def tensors(self, card: torch.device) -> Iterator[tuple[str, Tensor]]:
        """One at a time, and a tied tensor once. Gathering is collective, so drain it."""
        sent = set()
        for name, slot in self._sources.items():
            if id(tensor := slot.get()) in sent:
                continue
            sent.add(id(tensor))
            with torch.no_grad():
                tensor = _whole(tensor.detach(), card)
                if name in self._lora:
                    delta = _whole(self._lora[name].get_delta_weight(self._adapter), card)
                    tensor = tensor + delta.to(tensor.dtype)
            yield name, tensor

    def _add(self, words: list[str], slot: Slot, anatomy: Anatomy) -> None:
        if "modules_to_save" in words:
            # The trained copy takes the place of the original.
            at = words.index("modules_to_save")
            if words[at + 1] == self._adapter:
                self._sources[_plain(words[:at] + words[at + 2 :])] = slot
        elif not (anatomy.adapters and any(word.startswith("lora_") for word in words)):
            self._sources.setdefault(_plain(words), slot)

    def _can_merge(self, name: str) -> bool:
        layer, slot = self._lora[name], self._sources.get(name)
        is_plain = self._adapter not in layer.lora_variant and not layer.lora_bias[self._adapter]
        return is_plain and slot is not None and type(slot.get()).__module__.startswith("torch.")


def _plain(words: list[str]) -> str:
    return ".".join(word for word in words if word not in _WRAPPERS)


def _whole(tensor: Tensor, card: torch.device) -> Tensor:
    tensor = tensor.to(card)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
