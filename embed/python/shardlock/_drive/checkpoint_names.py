"""What an actor's modules and tensors are called in its checkpoint, which is what an engine reads."""

import importlib
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from .._torch.module_parts import backbone
from ..errors import InputError


def served_modules(core: nn.Module, engine_names: Collection[str]) -> dict[nn.Module, str]:
    """The modules that generate, by their paths in a checkpoint. A value head is not among them."""
    model = backbone(core)
    paths = {module: path for path, module in model.named_modules()}
    if not hasattr(type(model), "base_model_prefix"):
        return paths
    for name, child in model.named_children():
        is_wanted = any(it.startswith(f"{name}.") for it in engine_names)
        if engine_names and _is_value_head(child) and not is_wanted:
            paths = {module: path for module, path in paths.items() if path.split(".")[0] != name}
    return _with_head(core, model, paths, engine_names) if model.base_model is model else paths


def _with_head(
    core: nn.Module, trunk: Any, paths: dict[nn.Module, str], engine_names: Collection[str]
) -> dict[nn.Module, str]:
    """A policy may be built from a bare trunk, such as `Qwen2Model`, and heads of its own."""
    vocabulary = getattr(trunk.config, "vocab_size", None)
    heads = dict(_heads(core, trunk, vocabulary)) if vocabulary else {}
    if len(heads) > 1 and "lm_head" not in heads:
        raise InputError(
            f"`{'` and `'.join(heads)}` could each be the head that generates; name it `lm_head`"
        )
    prefix = trunk.base_model_prefix
    is_prefixed = any(name.startswith(f"{prefix}.") for name in engine_names)
    if not (is_prefixed if engine_names else heads):
        return paths
    paths = {module: f"{prefix}.{path}".rstrip(".") for module, path in paths.items()}
    if heads:
        own = "lm_head" if "lm_head" in heads else next(iter(heads))
        name = own if f"{own}.weight" in engine_names else "lm_head"
        paths |= {module: path for path, module in heads[own].named_modules(prefix=name)}
    return paths


def _heads(module: nn.Module, trunk: nn.Module, vocabulary: int) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if child is trunk:
            continue
        if getattr(child, "out_features", None) == vocabulary:
            yield name, child
        else:
            yield from _heads(child, trunk, vocabulary)


def _is_value_head(module: nn.Module) -> bool:
    layers = [it for it in module.modules() if isinstance(it, nn.Linear)]
    is_model = any(hasattr(type(it), "base_model_prefix") for it in module.modules())
    return bool(layers) and not is_model and layers[-1].out_features == 1


def as_saved(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """As `save_pretrained` writes them. transformers 5 renames some in memory, and stacks experts."""
    if not hasattr(type(model), "base_model_prefix"):
        return tensors
    try:
        loading = importlib.import_module("transformers.core_model_loading")
    except ImportError:  # Before release 5, a model has its checkpoint's names.
        return tensors
    saved: dict[str, Tensor] = loading.revert_weight_conversion(model, tensors)
    return saved
