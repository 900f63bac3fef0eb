"""Real results for small tensors over the double, whose kernels compute nothing.

A trainer branches on lengths, masks and offsets. Under `SmallArithmetic` each operation still runs
on the GPU, so that it allocates what it would. If it is small it also runs on the host, and that
result is copied into the GPU's.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

BYTES_MAX = 512 << 10  # The double leaves out larger copies.
aten = torch.ops.aten
# The GPU's result would have a size that is read from a kernel's output.
SIZED_BY_VALUES = {aten.nonzero, aten.masked_select, aten.repeat_interleave, aten.index}
SIZED_BY_VALUES |= {aten._unique2, aten.equal, aten.index_put_, aten.index_put}
NOT_COMPUTED = {aten.empty, aten.empty_like, aten.empty_strided, aten.record_stream, aten.set_}


@functools.cache
def is_over_double() -> bool:
    return hasattr(ctypes.CDLL("libcuda.so.1"), "shardlock_double_marker")


def small_arithmetic() -> contextlib.AbstractContextManager[Any]:
    return SmallArithmetic() if is_over_double() else contextlib.nullcontext()


def unobserved(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under any dispatch mode, autograd and some operators copy where they would work in place."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return function(*args, **kwargs)

    return call


class SmallArithmetic(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # A nested tensor or a DTensor comes back as plain operations.
        inputs = _tensors((args, kwargs))
        is_computed = func.namespace == "aten" and func.overloadpacket not in NOT_COMPUTED
        if not is_computed or func.is_view or not all(map(_is_small, inputs)):
            return func(*args, **kwargs)
        if func.overloadpacket in SIZED_BY_VALUES and any(tensor.is_cuda for tensor in inputs):
            result = func(*_to_host(args), **_to_host(kwargs))
            if func._schema.is_mutable:
                return _write(args[0], result)
            return pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, result)
        # Taken first, because the operation may change its inputs.
        host_args, host_kwargs = _to_host(args), _to_host(kwargs)
        result = func(*args, **kwargs)
        outputs = _tensors(result)
        if outputs and all(output.is_cuda and _is_small(output) for output in outputs):
            # Some operators have no kernel for the host, and some are given garbage as indices.
            with contextlib.suppress(RuntimeError, IndexError):
                values = _tensors(func(*host_args, **host_kwargs))
                for output, value in zip(outputs, values, strict=True):
                    _write(output, value)
        return result


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """All that lies between its first and last element. A strided copy would need a kernel."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([last + 1 if tensor.numel() else 0], [1])


def _is_small(tensor: torch.Tensor) -> bool:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return max(last + 1, tensor.numel()) * tensor.element_size() <= BYTES_MAX


def _to_host(tree: Any) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
            return _span(leaf).cpu().as_strided(leaf.shape, leaf.stride())
        if isinstance(leaf, torch.device) and leaf.type == "cuda":
            return torch.device("cpu")
        return leaf

    return pytree.tree_map(move, tree)


def _write(target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    staged = _to_host(target)
    staged.copy_(value)
    _span(target).copy_(_span(staged))
    return target
