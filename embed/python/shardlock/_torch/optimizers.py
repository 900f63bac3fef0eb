"""An optimizer's parameters, its state, and the moment before it updates."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .tensors import dense_bytes, held_bytes, is_dense, local, tensors_in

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
    # Most values are tensors, and asking whether one is a mapping is slow.
    nests = ([value] if type(value) is Tensor else tensors_in(value) for value in values)
    tensors = (tensor for nest in nests for tensor in nest)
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
        total += moments * _moment_bytes(optimizer, [p for p in group["params"] if p.requires_grad])
    return total


def _moment_bytes(optimizer: Optimizer, trained: list[Tensor]) -> int:
    """torchao's low-bit optimizers can make a moment on the meta device, where it takes no memory."""
    make = getattr(optimizer, "_new_buffer", None)
    if make is None or not type(optimizer).__module__.startswith("torchao."):
        return dense_bytes(trained)
    kinds = Counter((local(parameter).shape, parameter.dtype) for parameter in trained)
    return sum(
        count * held_bytes([make(torch.empty(shape, dtype=dtype, device="meta"), True)])
        for (shape, dtype), count in kinds.items()
    )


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
