"""Finds which of an engine's parameters change when the actor is trained.

An engine joins and renames tensors. A name that both sides have is one tensor. Each of the rest
belongs to the nearest module that both sides have. So the actor's `self_attn.q_proj.weight` and
the engine's `self_attn.qkv_proj.weight` meet in `self_attn`, and one changes if the other does.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import nn

_Path = tuple[str, ...]

# Only one side may have these. vLLM's `language_model.model.norm` is `model.language_model.norm`
# in transformers.
_WRAPPERS = {
    *("model", "language_model", "vision_model"),
    *("base_layer", "original_module", "token_adapter"),
    *("_checkpoint_wrapped_module", "_orig_mod"),
}
_SAVED_COPY = re.compile(r"\.modules_to_save\.[^.]+")


def trained_among(names: Collection[str], actor: nn.Module, merges: bool) -> set[str]:
    """`names` are all that the engine has. With `merges`, adapters reach it in its weights."""
    theirs = {name: _path(name) for name in names}
    tensors = list(_tensors(actor, merges))
    ours = {path for paths, _ in tensors for path in paths}
    trained = {path for paths, is_trained in tensors if is_trained for path in paths}
    same = ours.intersection(theirs.values())
    shared = _modules(ours) & _modules(theirs.values())

    def home(path: _Path) -> _Path:
        return next(module for module in _parents(path) if module in shared)

    # For each module, whether its other tensors are trained, by their last word, such as `bias`.
    others: dict[_Path, dict[str, bool]] = defaultdict(dict)
    for paths, is_trained in tensors:
        for path in paths if same.isdisjoint(paths) else ():
            kinds = others[home(path)]
            kinds[path[-1]] = kinds.get(path[-1], False) or is_trained
    # An engine may keep a buffer, such as a router's bias, as a parameter in another module.
    buffers = {_path(name)[-1] for name, _ in actor.named_buffers()} - {path[-1] for path in ours}

    def changes(path: _Path) -> bool:
        if path in same:
            return path in trained
        kinds = others[home(path)]
        return path[-1] not in buffers and kinds.get(path[-1], any(kinds.values()))

    return {name for name, path in theirs.items() if changes(path)}


def _tensors(actor: nn.Module, merges: bool) -> Iterator[tuple[list[_Path], bool]]:
    """The names of each parameter that is no adapter's, and whether training changes it."""
    adapters: set[int] = set()
    merged: set[int] = set()
    layers: list[Any] = [it for it in actor.modules() if "base_layer" in it._modules]
    for layer in layers:
        below = set(map(id, layer.base_layer.parameters()))
        own = [it for it in layer.parameters() if id(it) not in below]
        adapters.update(map(id, own))
        if merges and any(it.requires_grad for it in own):
            key = getattr(layer, "parameter_name", "weight")
            weights = layer.base_layer.named_parameters()
            merged.update(id(it) for name, it in weights if _path(name) == (key,))
    paths: dict[nn.Parameter, list[_Path]] = defaultdict(list)
    for name, parameter in actor.named_parameters(remove_duplicate=False):
        if id(parameter) not in adapters:
            paths[parameter].append(_path(name))
    for parameter, names in paths.items():
        yield names, parameter.requires_grad or id(parameter) in merged


def _path(name: str) -> _Path:
    *modules, last = _SAVED_COPY.sub("", name).split(".")
    return (*(word for word in modules if word not in _WRAPPERS), last)


def _parents(path: _Path) -> list[_Path]:
    """From the nearest up to the root, which is empty."""
    return [path[:count] for count in reversed(range(len(path)))]


def _modules(paths: Iterable[_Path]) -> set[_Path]:
    return {(), *(module for path in paths for module in _parents(path))}
