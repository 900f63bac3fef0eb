"""A module as the machine sees it: parts, adapters and shards, read from the real tensors."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from .._job import Model
from ..errors import InputError
from .tensors import dense_bytes, held_bytes, is_wrapper, whole_bytes

TRAINED_ROLES = ("actor", "critic")
_FROZEN_ROLES = ("ref", "reward", "teacher")


class Slot(NamedTuple):
    """Where a parameter is kept. Sharding and loading put new tensors in the same slots."""

    name: str
    module: nn.Module
    key: str
    fsdp: Any  # Its `FSDPParam`, which has the shard even while the module has a gathered copy.

    def get(self) -> Tensor:
        tensor = self.fsdp.sharded_param if self.fsdp else self.module._parameters[self.key]
        return cast(Tensor, tensor)


class ModuleParts:
    """Holds modules and never tensors, so that it keeps no memory alive."""

    def __init__(self, name: str, module: nn.Module, role: str, roles: Mapping[str, str]) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"`{name}` must be a torch.nn.Module, not {type(module).__name__}")
        self.name, self.module, self.role, self._roles = name, module, role, dict(roles)
        self.adapters: dict[str, str] = {}
        self._parts: dict[str, list[Slot]] = {}
        # What a `forward(adapter=)` block switched to, for as long as nothing switches back.
        self.leftover_adapter: str | None = None
        self.survey()
        if unknown := self._roles.keys() - self.adapters.keys():
            known = ", ".join(self.adapters) or "none"
            raise InputError(f"`{name}` has no adapter `{min(unknown)}`; it has {known}")
        if not self.slots:
            raise InputError(f"`{name}` has no parameters")

    def survey(self, keeps_parts: bool = False) -> None:
        """Reads the structure again.

        With `keeps_parts`, the parts stay as they are, so a new adapter counts among the weights.
        """
        modules = list(self.module.modules())
        self.core = _unwrap(self.module)
        # A trainer may call a wrapper, the model, or only a backbone inside it.
        self.entries = list(
            dict.fromkeys([self.module, self.core, *filter(_is_transformer, modules)])
        )
        self.units = [module for module in modules if isinstance(module, FSDPModule)]
        self._tuned = [module for module in modules if _is_tuned(module)]
        self.adapter_layers: list[Any] = list(filter(_has_adapters, modules))
        self.slots = list(_slots(self.module, self.units))
        has_zero = any(hasattr(slot.get(), "ds_id") for slot in self.slots)
        if has_zero or any(isinstance(module, FullyShardedDataParallel) for module in modules):
            raise InputError(
                f"`{self.name}` is sharded by FSDP1 or ZeRO-3, which are not modelled; "
                "use `fully_shard`"
            )
        self._adapter_names = self.adapter_names()
        self.adapters = self.adapters if keeps_parts else self._assign_roles()
        self._parts = self._split(self._parts if keeps_parts else {})
        self._shape = self._read_shape()

    def is_reshaped(self) -> bool:
        """Whether parameters have come, gone or changed their size since the last survey."""
        return self._read_shape() != self._shape

    def adapter_names(self) -> list[str]:
        configs = (getattr(entry, "peft_config", ()) for entry in self.entries)
        return list(dict.fromkeys(name for config in configs for name in config))

    @property
    def own_adapter(self) -> str | None:
        return next((name for name, role in self.adapters.items() if role == self.role), None)

    def active_adapter(self) -> str | None:
        """The adapter that a pass would run under now, or "off". `None` if there are none."""
        if not self.adapters:
            return None
        if not self._tuned:  # They have been unloaded.
            return "off"
        layer: Any = self._tuned[0]
        active = [name for name in layer.active_adapters if name in self.adapters]
        if layer.disable_adapters or not active:
            return "off"
        return self.own_adapter if self.own_adapter in active else str(active[0])

    def note_leftover_adapter(self) -> None:
        active = self.active_adapter()
        self.leftover_adapter = active if self._tuned and active != self.own_adapter else None

    def served_adapters(self, layer: Any) -> list[str]:
        """Those that an engine gets in one of PEFT's layers: what its `forward` computes with."""
        if self.leftover_adapter and self.own_adapter:
            return [self.own_adapter]
        if layer.disable_adapters:
            return []
        return list(merged_adapters(layer) or layer.active_adapters)

    def adapter_settings(self) -> object:
        """All that decides an engine's weights and is not in a tensor."""
        settings = []
        for layer in self.adapter_layers:
            served, scaling = self.served_adapters(layer), vars(layer).get("scaling", {})
            settings.append((served, merged_adapters(layer), [scaling.get(it) for it in served]))
        return settings

    def ledger_adapter(self, adapter: str | None) -> str | None:
        """What the ledger calls a pass under `adapter`, which may count among the weights."""
        if adapter in self.adapters or adapter not in self._adapter_names:
            return adapter
        return "off" if self.adapters else None

    def parameters(self) -> list[Tensor]:
        return _unique(slot.get() for slot in self.slots)

    def grads(self) -> list[Tensor]:
        return [grad for parameter in self.parameters() if (grad := parameter.grad) is not None]

    def tensors(self, part: str) -> list[Tensor]:
        """The weights with their buffers, or one adapter."""
        buffers = self.module.buffers() if part == "weights" else ()
        return _unique([*(slot.get() for slot in self._parts[part]), *buffers])

    def saved_buffers(self) -> list[Tensor]:
        """Those that a checkpoint has."""
        return [
            buffer
            for module in self.module.modules()
            for key, buffer in module._buffers.items()
            if buffer is not None and key not in module._non_persistent_buffers_set
        ]

    def slots_of(self, part: str) -> list[Slot]:
        """Gradients and optimizer state have none."""
        return self._parts.get(part, [])

    def ties(self) -> list[list[Slot]]:
        groups: dict[int, list[Slot]] = {}
        for slot in self.slots:
            groups.setdefault(id(slot.get()), []).append(slot)
        return [slots for slots in groups.values() if len(slots) > 1]

    def shards(self) -> int:
        return max(map(_shards, self.parameters()))

    def is_streamed(self) -> bool:
        policies = (slot.fsdp.offload_to_cpu for slot in self.slots if slot.fsdp)
        return any(policies)

    def measure(self, model: Model, future_shards: int = 1) -> None:
        """Writes the sizes into `model`. Until it is sharded, it is taken to split evenly."""
        split = 1 if self.units else future_shards

        def size(tensors: list[Tensor]) -> tuple[int, int]:
            shard = -(-held_bytes(tensors) // split)
            return (whole_bytes(tensors) if self.units else held_bytes(tensors)), shard

        model.weights = size(self.tensors("weights"))
        model.adapters = [(n, role, size(self.tensors(n))) for n, role in self.adapters.items()]
        if self.role in TRAINED_ROLES:
            own = self.own_adapter
            trained = (
                self.tensors(own) if own else [p for p in self.parameters() if p.requires_grad]
            )
            model.grads = -(-dense_bytes(trained) // split)

    def refuse_overlap(self, others: Iterable["ModuleParts"]) -> None:
        ours = set(map(id, self.parameters()))
        for other in others:
            if other.name != self.name and not ours.isdisjoint(map(id, other.parameters())):
                raise InputError(
                    f"`{self.name}` shares parameters with `{other.name}`, so they cannot be "
                    "placed apart; make them one model, with adapters for its roles"
                )

    def _assign_roles(self) -> dict[str, str]:
        if not self._tuned:
            return {}
        names = self._adapter_names
        roles = {name: name for name in names if name in _FROZEN_ROLES}
        roles |= self.adapters | self._roles
        if self.role not in (roles.get(name) for name in names):
            layer: Any = self._tuned[0]
            unnamed = [n for n in ("default", *layer.active_adapters, *names) if n not in roles]
            roles |= {name: self.role for name in [n for n in unnamed if n in names][:1]}
        return {name: roles.get(name, "reward") for name in names}

    def _read_shape(self) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            return [
                (id(module), key, parameter.shape, parameter.dtype, is_wrapper(parameter))
                for module in self.module.modules()
                for key, parameter in module._parameters.items()
                if parameter is not None
            ]

    def _split(self, before: dict[str, list[Slot]]) -> dict[str, list[Slot]]:
        known = {(slot.module, slot.key): part for part, slots in before.items() for slot in slots}
        parts: dict[str, list[Slot]] = {part: [] for part in ("weights", *self.adapters)}
        # What is trained beside an adapter, such as a value head, goes where the adapter does.
        beside = self.own_adapter if self.role in TRAINED_ROLES else None
        for slot in self.slots:
            # PEFT keys containers such as `lora_A` and `modules_to_save` by the adapter's name.
            pairs = pairwise(slot.name.split("."))
            keyed = (key for holder, key in pairs if "_" in holder and key in self.adapters)
            rest = beside if beside and slot.get().requires_grad and not before else "weights"
            parts[known.get((slot.module, slot.key)) or next(keyed, rest)].append(slot)
        return parts


def default_role(name: str, role: str | None) -> str:
    if role is None and name not in TRAINED_ROLES + _FROZEN_ROLES:
        known = ", ".join(TRAINED_ROLES + _FROZEN_ROLES)
        raise InputError(f"`{name}` is not the name of a role, so it needs `role=`: one of {known}")
    return role or name


def backbone(core: nn.Module) -> nn.Module:
    """The model that an engine loads: without PEFT's wrappers, or one that adds a value head."""
    models = [module for module in core.modules() if _is_transformer(module)]
    if models and set(models) <= set(models[0].modules()):
        return models[0]
    unwrap = getattr(core, "get_base_model", None)
    return unwrap() if unwrap else core


def merged_adapters(layer: Any) -> list[str]:
    return list(vars(layer).get("merged_adapters", ()))


def _unwrap(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return _unwrap(module.module)
    compiled = module._modules.get("_orig_mod")
    return module if compiled is None else _unwrap(compiled)


def _is_transformer(module: nn.Module) -> bool:
    # Asked of the class, because wrappers forward their attributes.
    return hasattr(type(module), "base_model_prefix")


def _has_adapters(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def _is_tuned(module: nn.Module) -> bool:
    return _has_adapters(module) and hasattr(type(module), "merge")


def _slots(root: nn.Module, units: Iterable[FSDPModule]) -> Iterator[Slot]:
    managed: dict[tuple[nn.Module, str], Any] = {}
    for unit in units:
        state: Any = unit._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
            for fsdp in group.fsdp_params:
                info = fsdp._module_info
                shared = zip(info.shared_modules, info.shared_param_names, strict=True)
                managed |= dict.fromkeys([(info.module, info.param_name), *shared], fsdp)
    for prefix, module in root.named_modules():
        for key, parameter in module._parameters.items():
            if parameter is not None:
                yield Slot(f"{prefix}.{key}".lstrip("."), module, key, managed.get((module, key)))


def _shards(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    split = (dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate())
    return math.prod(tensor.device_mesh.size(dim) for dim in split)


def _unique(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())
