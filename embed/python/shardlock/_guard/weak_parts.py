"""A model's structure, held so that the model is freed when its trainer lets go of it."""

from collections.abc import Mapping
from typing import Any, TypeAlias
from weakref import WeakSet, ref

import torch
from torch import Tensor, nn

from .._job import Model
from .._torch.module_parts import ModuleParts
from ..errors import InputError

# A module, and the name of one of its parameters.
_Place: TypeAlias = "tuple[ref[nn.Module], str]"


class WeakParts:
    """What the guard reads at every call. For the rest, `survey` makes a `ModuleParts`.

    It has no reference to a parameter, not even a weak one, which would stop `Module.to` from
    swapping the parameter's contents.
    """

    def __init__(self, name: str, module: nn.Module, role: str, roles: Mapping[str, str]) -> None:
        self.name, self.role, self._roles = name, role, dict(roles)
        _refuse_unreadable(name, module)
        parts = ModuleParts(name, module, role, roles)
        self._entries: list[ref[nn.Module]] = []
        self._ties = [[(ref(slot.module), slot.key) for slot in tie] for tie in parts.ties()]
        self._note(parts)

    @property
    def module(self) -> nn.Module | None:
        """`None` once it has been collected. A model may outlive the wrapper that was watched."""
        if (root := self._roots[0]()) is not None:
            return root
        outermost: list[nn.Module] = []
        for heir in _living(self._roots):
            if not any(heir in other.modules() for other in outermost):
                outermost.append(heir)
        return nn.ModuleList(outermost) if len(outermost) > 1 else next(iter(outermost), None)

    @property
    def entries(self) -> list[nn.Module]:
        """The modules that a trainer may call to run it."""
        return _living(self._entries)

    def survey(
        self, module: nn.Module | None = None, roles: Mapping[str, str] | None = None
    ) -> ModuleParts | None:
        """Reads the structure again, perhaps from a new wrapper. The result must not be kept."""
        module = self.module if module is None else module
        if module is None:
            return None
        parts = ModuleParts(self.name, module, self.role, roles or {})
        self._roles |= roles or {}
        known = {name: role for name, role in self._roles.items() if name in parts.adapters}
        if not known.items() <= parts.adapters.items():
            parts = ModuleParts(self.name, module, self.role, known)
        self._note(parts)
        return parts

    def measure(self, spec: Model, shards: int) -> None:
        if parts := self.survey():
            parts.measure(spec, shards)

    def is_within(self, module: nn.Module) -> bool:
        """Whether `module` is this model again: itself, a wrapper of it, or what it wraps."""
        return not set(self.entries).isdisjoint(module.modules())

    def has_parameters_in(self, modules: set[nn.Module]) -> bool:
        holders = [weak() for weak, _ in self._places]
        holders += [shard._module_info.module for shard in _living(self._shards)]
        return not modules.isdisjoint(holders)

    def notice_new_child(self, parent: nn.Module) -> None:
        self._is_outdated |= parent in self._modules

    def is_offloaded_by_accelerate(self) -> bool:
        """Its hooks leave parameters on the meta device, and bring them in for each call."""
        hooks = [vars(module).get("_hf_hook") for module in self._modules]
        hooks += [inner for hook in hooks for inner in getattr(hook, "hooks", ())]
        return any(getattr(hook, "offload", False) is True for hook in hooks)

    def has_changed(self) -> bool:
        """Whether it has gained or lost a module, lost a parameter, or has other adapters."""
        return self._is_outdated or self._adapter_names() != self._known_adapter_names

    def has_ties(self) -> bool:
        return bool(self._ties)

    def are_ties_whole(self) -> bool:
        return all(len(set(map(id, _parameters_at(tie)))) <= 1 for tie in self._ties)

    def active_adapter(self) -> str | None:
        """The adapter that a pass would run under now, or "off". `None` if there are none."""
        layer: Any = self._tuned_layer and self._tuned_layer()
        if layer is None:
            return None
        active = [name for name in layer.active_adapters if name in self.adapters]
        if layer.disable_adapters or not active:
            return "off"
        return self.own_adapter if self.own_adapter in active else str(active[0])

    def parameters(self) -> list[Tensor]:
        """This rank's shards where FSDP has them. A tied parameter comes once for each place."""
        found = _parameters_at(self._places)
        found += [shard.sharded_param for weak in self._shards if (shard := weak()) is not None]
        if len(found) < len(self._places) + len(self._shards):
            self._is_outdated = True
        return found

    def gathered_copies(self) -> list[Tensor]:
        """What FSDP puts in the parameters' places for a pass. The root's stay there after it."""
        copies = (getattr(shard, "_unsharded_param", None) for shard in _living(self._shards))
        return [copy for copy in copies if copy is not None]

    def is_deferring_reduction(self) -> bool:
        """Whether FSDP has been told not to reduce the gradients of the next backward pass."""
        groups = _living(self._groups)
        return not all(group.reduce_grads and group.all_reduce_grads for group in groups)

    def has_unreduced_grads(self) -> bool:
        """FSDP keeps these to itself, so they are in no parameter's `grad`."""
        if any(group._partial_reduce_output is not None for group in _living(self._groups)):
            return True
        if any(shard.unsharded_accumulated_grad is not None for shard in _living(self._shards)):
            return True
        return any(copy.grad is not None for copy in self.gathered_copies())

    def _note(self, parts: ModuleParts) -> None:
        root = parts.module
        children = root.children() if isinstance(root, nn.ModuleList | nn.ModuleDict) else ()
        # What was watched before it was wrapped may still be called by itself.
        self._modules = WeakSet(root.modules())
        earlier = [entry for entry in self.entries if entry in self._modules]
        self._entries = [ref(entry) for entry in dict.fromkeys([*parts.entries, *earlier])]
        self._roots = [*self._entries, *map(ref, children)]
        self._places = [(ref(slot.module), slot.key) for slot in parts.slots if not slot.fsdp]
        self._shards = [ref(slot.fsdp) for slot in parts.slots if slot.fsdp]
        self._groups = [ref(group) for unit in parts.units for group in _groups_of(unit)]
        self.has_units = bool(parts.units)
        self.adapters, self.own_adapter = parts.adapters, parts.own_adapter
        self._roles |= parts.adapters
        self._tuned_layer = ref(parts._tuned[0]) if parts.adapters else None
        self._known_adapter_names = self._adapter_names()
        self._is_outdated = False

    def _adapter_names(self) -> list[str]:
        return [name for entry in self.entries for name in getattr(entry, "peft_config", ())]


def _refuse_unreadable(name: str, module: object) -> None:
    inside = list(module.modules()) if isinstance(module, nn.Module) else []
    if any(isinstance(child, torch.jit.ScriptModule) for child in inside):
        raise InputError(f"`{name}` is TorchScript, which cannot be watched; watch the original")
    if any(nn.parameter.is_lazy(p) for child in inside for p in child.parameters(recurse=False)):
        raise InputError(f"`{name}` has lazy parameters; run it once before it is watched")


def _living(references: "list[ref[Any]]") -> list[Any]:
    return [thing for weak in references if (thing := weak()) is not None]


def _parameters_at(places: list[_Place]) -> list[Tensor]:
    return [
        parameter
        for weak, key in places
        if (module := weak()) is not None and (parameter := module._parameters.get(key)) is not None
    ]


def _groups_of(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))
