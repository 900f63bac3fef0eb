"""How much memory a block takes while it runs, above what was there when it began."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

# Returns the peak since it was last called.
Meter = Callable[[], int]


@contextmanager
def metering(card: torch.device) -> Iterator[Meter]:
    if card.type != "cuda":
        with _Allocations() as allocations:
            yield allocations.take_peak
        return
    base = _allocated(card)["current"]
    torch.cuda.reset_peak_memory_stats(card)

    def take_peak() -> int:
        peak = _allocated(card)["peak"]
        torch.cuda.reset_peak_memory_stats(card)
        return peak - base

    yield take_peak


def _allocated(card: torch.device) -> dict[str, int]:
    """`memory_allocated` would first flatten and sort all the statistics, which takes far longer."""
    figures: dict[str, int] = torch.cuda.memory_stats_as_nested_dict(card)["allocated_bytes"]["all"]
    return figures


class _Allocations(TorchDispatchMode):
    """The CPU's allocator keeps no statistics, so this counts the storage that operators return."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._live = self._peak = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def take_peak(self) -> int:
        peak, self._peak = self._peak, self._live
        return peak

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # It comes back here as operators on the tensors inside.
        known = {storage._cdata for storage in _storages((args, kwargs))}
        result = func(*args, **(kwargs or {}))
        for storage in _storages(result):
            if storage._cdata not in known:
                known.add(storage._cdata)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes()).atexit = False
        return result

    def _add(self, size: int) -> None:
        self._live += size
        self._peak = max(self._peak, self._live)


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    plain = (
        t for t in tensors if t.layout == torch.strided and not is_traceable_wrapper_subclass(t)
    )
    return [storage for t in plain if (storage := t.untyped_storage()).device.type == "cpu"]
