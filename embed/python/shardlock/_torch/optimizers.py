"""An optimizer's parameters, its state, and the moment before it updates."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .tensors import held_bytes

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def unwrap(optimizer: Optimizer) -> Optimizer:
    """Accelerate's wrapper has no hooks of its own."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Without step counters, which PyTorch places by its own rules."""
    entries = (entry for optimizer in optimizers for entry in optimizer.state.values())
    values = (value for entry in entries for value in entry.values())
    return [value for value in values if isinstance(value, Tensor) and value.ndim]


def state_bytes(optimizer: Optimizer) -> int:
    """What the state holds, or before the first step what it is likely to."""
    if optimizer.state:
        return held_bytes(state([optimizer]))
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
