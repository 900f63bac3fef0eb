"""An optimizer's parameters, its state, and the moment before it updates."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .tensors import held_bytes, is_dense, local, tensors_in

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def unwrap(optimizer: Optimizer) -> Optimizer:
    """Accelerate's wrapper has no hooks of its own."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Without scalars such as step counters, which PyTorch places by its own rules."""
    states = (keeper.state for optimizer in optimizers for keeper in keepers(optimizer))
    entries = (entry for one in states for entry in one.values() if entry)
    values = (value for entry in entries for value in entry.values())
    tensors = (tensor for value in values for tensor in _plain_tensors(value))
    return [tensor for tensor in tensors if tensor.ndim and is_dense(tensor)]


def keepers(optimizer: Optimizer) -> list[Optimizer]:
    """Those that keep its state. `ZeroRedundancyOptimizer` has one inside, for its rank's share."""
    inner = getattr(optimizer, "optim", None)
    return [optimizer, inner] if isinstance(inner, Optimizer) else [optimizer]


def place_scalars(optimizer: Optimizer) -> None:
    """State that was loaded on the host has scalars there, some of which a step needs on the GPU."""
    for keeper in keepers(optimizer):
        for group in keeper.param_groups:
            counts_on_gpu = group.get("fused") or group.get("capturable")
            for parameter in group["params"]:
                entry = keeper.state.get(parameter) or {}
                for key, value in entry.items():
                    follows = counts_on_gpu or (not parameter.ndim and key != "step")
                    if follows and isinstance(value, Tensor) and not value.ndim:
                        entry[key] = value.to(local(parameter).device)


def state_bytes(optimizer: Optimizer) -> int:
    """What the state holds, or before the first step what it is likely to."""
    if any(keeper.state for keeper in keepers(optimizer)):
        return held_bytes(state([optimizer]))
    optimizer = keepers(optimizer)[-1]
    total = 0
    for group in optimizer.param_groups:
        if isinstance(optimizer, torch.optim.SGD):
            moments = int(bool(group["momentum"]))
        else:
            moments = 3 if group.get("amsgrad") else 2
        total += moments * held_bytes(p for p in group["params"] if p.requires_grad)
    return total


def before_update(action: Callable[[], None], call: Arguments) -> Arguments | None:
    """For a step pre-hook: runs `action` now, or once the step's closure has made the gradients."""
    (optimizer, *positional), keywords = call
    closure = positional[0] if positional else keywords.get("closure")
    if not callable(closure):
        action()
        return None
    pending = [action]

    def closure_then_action() -> Any:
        loss = closure()
        while pending:
            pending.pop()()
        return loss

    if positional:
        return (optimizer, closure_then_action, *positional[1:]), keywords
    return (optimizer,), {**keywords, "closure": closure_then_action}


def _plain_tensors(value: Any) -> list[Tensor]:
    """Those in a nest of containers and of subclasses that wrap tensors, as 8-bit state does."""
    if type(value) is Tensor:
        return [value]
    if not isinstance(value, Tensor):
        return [plain for tensor in tensors_in(value) for plain in _plain_tensors(tensor)]
    wrapper = local(value)
    if not is_traceable_wrapper_subclass(wrapper):
        return [value]
    names, _ = wrapper.__tensor_flatten__()
    return _plain_tensors([getattr(wrapper, name) for name in names])
