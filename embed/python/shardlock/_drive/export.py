"""A trainer's weights as an engine loads them: whole, merged, and under the checkpoint's names."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._torch.module_parts import ModuleParts, Slot, backbone
from .._torch.tensors import by_storage
from ..errors import InputError

_WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod", "base_layer", "original_module")


class _Buffer(NamedTuple):
    module: nn.Module
    key: str

    def get(self) -> Tensor:
        return self.module.get_buffer(self.key)


class Export:
    def __init__(self, parts: ModuleParts) -> None:
        self._adapter = parts.own_adapter
        self._sources: dict[str, Slot | _Buffer] = {}
        self._lora: dict[str, Any] = {}
        paths = {module: path for path, module in backbone(parts.core).named_modules()}
        # What a checkpoint has as a buffer, such as a router's bias, may be a weight of the engine.
        buffers = [
            _Buffer(module, key)
            for module in paths
            for key, buffer in module._buffers.items()
            if buffer is not None and key not in module._non_persistent_buffers_set
        ]
        sources: list[Slot | _Buffer] = [*parts.slots, *buffers]
        for slot in sources:
            if slot.module in paths:
                self._add(f"{paths[slot.module]}.{slot.key}".lstrip(".").split("."), slot, parts)
        for module, path in paths.items():
            if self._adapter in vars(module).get("r", ()):
                self._lora[_plain([*path.split("."), "weight"])] = module
        # PEFT keys whatever else it trains, such as single tokens, by the adapter's name too.
        has_more = any(f".{self._adapter}." in f"{name}." for name in self._sources)
        is_lora = self._lora and not has_more and all(map(self._can_merge, self._lora))
        if self._adapter and not is_lora:
            raise InputError(
                f"only plain LoRA on unquantised layers can be merged for an engine, and the "
                f"adapter of `{parts.name}` is something else; guard a loop with its own sync"
            )
        for tie in parts.ties() if self._adapter else ():
            names = [_plain([*paths[s.module].split("."), s.key]) for s in tie if s.module in paths]
            names = [name for name in names if name in self._sources]
            if len(set(map(self._ingredients, names))) > 1:
                raise InputError(
                    f"`{names[0]}` and `{names[-1]}` are one tensor in an engine, but the adapter "
                    f"of `{parts.name}` trains them apart; leave them out of it, or set PEFT's "
                    "`ensure_weight_tying=True`"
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
                layer = self._lora.get(name)
                if layer is not None and self._adapter not in layer.merged_adapters:
                    delta = _whole(layer.get_delta_weight(self._adapter), card)
                    tensor = tensor + delta.to(tensor.dtype)
            yield name, tensor

    def _add(self, words: list[str], slot: Slot | _Buffer, parts: ModuleParts) -> None:
        if "modules_to_save" in words:
            # The trained copy takes the place of the original.
            at = words.index("modules_to_save")
            if words[at + 1] == self._adapter:
                self._sources[_plain(words[:at] + words[at + 2 :])] = slot
        elif not (parts.adapters and any(word.startswith("lora_") for word in words)):
            self._sources.setdefault(_plain(words), slot)

    def _ingredients(self, name: str) -> frozenset[int]:
        """The storages from which the engine's tensor is made."""
        named = self._lora[name].named_parameters() if name in self._lora else ()
        factors = [factor for path, factor in named if self._adapter in path.split(".")]
        return frozenset(by_storage([self._sources[name].get(), *factors]))

    def _can_merge(self, name: str) -> bool:
        layer, slot = self._lora[name], self._sources.get(name)
        is_plain = self._adapter not in layer.lora_variant and not layer.lora_bias[self._adapter]
        return is_plain and slot is not None and type(slot.get()).__module__.startswith("torch.")


def _plain(words: list[str]) -> str:
    return ".".join(word for word in words if word not in _WRAPPERS)


def _whole(tensor: Tensor, card: torch.device) -> Tensor:
    tensor = tensor.to(card)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
