"""A trainer's weights as an engine loads them: whole, merged, and under the checkpoint's names."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .._engines.insides import Contents
from .._engines.names import family
from .._torch.module_parts import ModuleParts, Slot, backbone, merged_adapters
from .._torch.tensors import by_storage, is_dense, is_wrapper, whole_bytes
from ..errors import InputError
from .checkpoint_names import as_saved, served_modules

_WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod", "base_layer", "original_module")


class _Buffer(NamedTuple):
    module: nn.Module
    key: str

    def get(self) -> Tensor:
        return self.module.get_buffer(self.key)


class Export:
    def __init__(self, parts: ModuleParts, held: Contents | None, has_own_loader: bool) -> None:
        _refuse_virtual_tokens(parts)
        self._served = {layer: parts.served_adapters(layer) for layer in parts.adapter_layers}
        adapters = {name for it in self._served for name in self._involved(it)}
        if self._served and parts.own_adapter:
            adapters.add(parts.own_adapter)
        self._sources: dict[str, Slot | _Buffer] = {}
        self._lora: dict[str, Any] = {}
        self._model = backbone(parts.core)
        engine_names = set(held.parameters) if held else set()
        # An engine that is not vLLM may simply hold another instance of the actor's class.
        may_mirror = held is not None and has_own_loader and not held.is_worker
        paths = {module: path for path, module in parts.core.named_modules()}
        if not (may_mirror and _has_all(paths, engine_names)):
            paths = served_modules(parts.core, engine_names)
        # What a checkpoint has as a buffer, such as a router's bias, may be a weight of the engine.
        buffers = [
            _Buffer(module, key)
            for module in paths
            for key, buffer in module._buffers.items()
            if buffer is not None and key not in module._non_persistent_buffers_set
        ]
        sources: list[Slot | _Buffer] = [*parts.slots, *buffers]
        self._served_at = {paths[it]: names for it, names in self._served.items() if it in paths}
        for slot in sources:
            if slot.module in paths:
                self._add(f"{paths[slot.module]}.{slot.key}".lstrip(".").split("."), slot, parts)
        for module, path in paths.items():
            if module in self._served and not adapters.isdisjoint(vars(module).get("r", ())):
                self._lora[_plain([*path.split("."), "weight"])] = module
        # PEFT keys whatever else it trains, such as single tokens, by the adapter's name too.
        has_more = any(f".{it}." in f"{name}." for name in self._sources for it in adapters)
        is_lora = self._lora and not has_more and all(map(self._can_merge, self._lora))
        if adapters and not is_lora:
            raise InputError(
                f"only plain LoRA on unquantised layers can be merged for an engine, and the "
                f"adapter of `{parts.name}` is something else; guard a loop with its own sync"
            )
        for tie in parts.ties() if adapters else ():
            names = [_plain([*paths[s.module].split("."), s.key]) for s in tie if s.module in paths]
            names = [name for name in names if name in self._sources]
            if len(set(map(self._ingredients, names))) > 1:
                raise InputError(
                    f"`{names[0]}` and `{names[-1]}` are one tensor in an engine, but the adapter "
                    f"of `{parts.name}` trains them apart; leave them out of it, or set PEFT's "
                    "`ensure_weight_tying=True`"
                )
        for names in held.ties if held else ():
            names = [name for name in names if name in self._sources]
            if len(set(map(self._ingredients, names))) > 1:
                raise InputError(
                    f"`{names[0]}` and `{names[-1]}` are one tensor in the engine, and two in "
                    f"`{parts.name}`; give both the same `tie_word_embeddings`"
                )
        # The trunk of a policy that has its own head knows its tensors without this prefix.
        self._prefix = f"{paths[self._model]}.".lstrip(".")
        is_mirrored = may_mirror and _has_all(paths, engine_names)
        self._converted: list[list[str]] = []
        self.names = set(self._unique()) if is_mirrored else self._plan_conversions()

    def absent(self, saved: set[str]) -> set[str]:
        """The weights of a checkpoint that it never sends, and that transformers would load."""
        ignored = getattr(self._model, "_keys_to_ignore_on_load_unexpected", None) or ()
        unsent = saved - self.names - self._sources.keys()  # A tie is sent under one name.
        weights = (name for name in unsent if name.endswith(".weight"))
        return {name for name in weights if not any(re.search(it, name) for it in ignored)}

    def buffers(self) -> dict[str, Tensor]:
        """Those that are sent as they are in memory, and can be read with no gather."""
        slots = {name: it for name, it in self._sources.items() if isinstance(it, _Buffer)}
        sent = {name: slot.get() for name, slot in slots.items() if name in self.names}
        return {name: it for name, it in sent.items() if is_dense(it) and not is_wrapper(it)}

    def working_bytes(self) -> int:
        """The most that is gathered at once, with its adapter's product and their sum."""
        batches = [*([name] for name in self._sources), *self._converted]
        sizes = (whole_bytes(self._sources[name].get() for name in it) for it in batches)
        return 3 * max(sizes)

    def tensors(self, card: torch.device) -> Iterator[tuple[str, Tensor]]:
        """One at a time, and a tied tensor once. Gathering is collective, so drain it."""
        families = {name: names for names in self._converted for name in names}
        for name in self._unique():
            if name not in families:
                yield name, self._merged(name, card)
            elif name == families[name][0]:
                yield from self._convert({it: self._merged(it, card) for it in families[name]})

    def _unique(self) -> list[str]:
        firsts: dict[int, str] = {}
        for name, slot in self._sources.items():
            firsts.setdefault(id(slot.get()), name)
        return list(firsts.values())

    @torch.no_grad()
    def _merged(self, name: str, card: torch.device) -> Tensor:
        tensor = _dequantised(name, _whole(self._sources[name].get().detach(), card))
        layer = self._lora.get(name)
        if layer is None:
            return tensor
        for adapter in self._involved(layer):
            # PEFT takes a merged adapter out again in the first pass after it is disabled.
            is_served = adapter in self._served[layer]
            if adapter in layer.r and is_served != (adapter in layer.merged_adapters):
                delta = _whole(layer.get_delta_weight(adapter), card).to(tensor.dtype)
                tensor = tensor + delta if is_served else tensor - delta
        return tensor

    def _involved(self, layer: Any) -> list[str]:
        """The adapters that are to be in a layer's weight, and those that are in it now."""
        return list(dict.fromkeys([*self._served[layer], *merged_adapters(layer)]))

    def _plan_conversions(self) -> set[str]:
        """Finds the families of tensors that a checkpoint has in another form, by a dry run.

        Returns the names that the checkpoint has.
        """
        blanks = {name: _blank(self._sources[name].get()) for name in self._unique()}
        saved = dict(self._convert(blanks))
        families: dict[str, list[str]] = {}
        for name, blank in blanks.items():
            if saved.get(name) is not blank:
                families.setdefault(family(name), []).append(name)
        self._converted = list(families.values())
        pieces = {name: it for name, it in saved.items() if blanks.get(name) is it}
        for names in self._converted:
            pieces.update(self._convert({name: blanks[name] for name in names}))
        if _shapes(pieces) != _shapes(saved):  # Some conversion reaches across families.
            self._converted = [[name for names in self._converted for name in names]]
        return set(saved)

    def _convert(self, tensors: dict[str, Tensor]) -> list[tuple[str, Tensor]]:
        prefix = self._prefix
        inside = {n.removeprefix(prefix): it for n, it in tensors.items() if n.startswith(prefix)}
        beside = [(name, it) for name, it in tensors.items() if not name.startswith(prefix)]
        return [(prefix + name, it) for name, it in as_saved(self._model, inside).items()] + beside

    def _add(self, words: list[str], slot: Slot | _Buffer, parts: ModuleParts) -> None:
        if "modules_to_save" in words:
            # The trained copy takes the place of the original.
            at = words.index("modules_to_save")
            if self._served_at.get(".".join(words[:at])) == [words[at + 1]]:
                self._sources[_plain(words[:at] + words[at + 2 :])] = slot
        elif not (parts.adapter_names() and any(word.startswith("lora_") for word in words)):
            self._sources.setdefault(_plain(words), slot)

    def _ingredients(self, name: str) -> frozenset[int]:
        """The storages from which the engine's tensor is made."""
        layer = self._lora.get(name)
        named = () if layer is None else layer.named_parameters()
        factors = [it for path, it in named if set(path.split(".")) & set(self._served[layer])]
        return frozenset(by_storage([self._sources[name].get(), *factors]))

    def _can_merge(self, name: str) -> bool:
        layer, slot = self._lora[name], self._sources.get(name)
        involved = self._involved(layer)
        is_plain = not any(it in layer.lora_variant or layer.lora_bias.get(it) for it in involved)
        packages = {kind.__module__.split(".")[0] for kind in type(slot and slot.get()).__mro__}
        return is_plain and slot is not None and packages <= {"torch", "shardlock", "builtins"}


def _refuse_virtual_tokens(parts: ModuleParts) -> None:
    configs = (it for entry in parts.entries for it in getattr(entry, "peft_config", {}).values())
    if any(config.is_prompt_learning for config in configs):
        raise InputError(
            f"`{parts.name}` learns virtual tokens, which cannot be merged for an engine; guard a "
            "loop with its own sync"
        )


def _has_all(paths: dict[nn.Module, str], names: set[str]) -> bool:
    own = ([*path.split("."), key] for module, path in paths.items() for key in module._parameters)
    return bool(names) and names <= {_plain(words).lstrip(".") for words in own}


def _plain(words: list[str]) -> str:
    return ".".join(word for word in words if word not in _WRAPPERS)


def _dequantised(name: str, tensor: Tensor) -> Tensor:
    """An engine's loader takes plain tensors, and not a subclass such as torchao's."""
    if is_traceable_wrapper_subclass(tensor):
        with suppress(NotImplementedError, RuntimeError):
            tensor = tensor.dequantize()
    if is_traceable_wrapper_subclass(tensor):
        raise InputError(
            f"`{name}` is a {type(tensor).__name__}, whose `dequantize` gives no plain tensor for "
            "an engine; guard a loop with its own sync"
        )
    return tensor


def _blank(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _whole(tensor: Tensor, card: torch.device) -> Tensor:
    tensor = tensor.to(card)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
