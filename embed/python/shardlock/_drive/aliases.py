"""Finds the other tensors that view a part's storages, so that they can move with it.

An old `state_dict()`, a cached `weight.t()` and what a graph has saved are all such aliases. One that
was left behind would have no memory, or would stop following its parameter.

Nothing leads from a storage to its tensors, but a storage counts them. Usually the part's own tensors
explain that count, and nothing is searched. Otherwise the search goes through Python's objects, the
youngest first, and then through autograd's graphs. What it finds is remembered for the next move.
"""

import functools
import gc
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from threading import get_ident
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from .._torch.tensors import storage_id
from .offloaded import is_under_array

# Python freezes a few hundred objects by itself. More than this means that `gc.freeze` was called.
_FROZEN_BY_PYTHON_MAX = 10_000
_SAVERS = ("torch.serialization", "safetensors.torch")


def users(storage: UntypedStorage) -> int:
    """How many tensors view it, and how many slices of it there are."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # Less `storage` itself.


class Users:
    """The tensors that view one storage."""

    def __init__(self, own: list[Tensor]) -> None:
        self.storage = own[0].untyped_storage()
        self._own = {id(tensor): tensor for tensor in own}
        self._aliases: dict[int, Tensor] = {}
        # The ids of aliases that PyTorch holds as tensors: as a view's base, or in a graph.
        self._held_by_torch: set[int] = set()
        for tensor in own:
            self._add_base(tensor)

    @property
    def own(self) -> list[Tensor]:
        return list(self._own.values())

    @property
    def aliases(self) -> list[Tensor]:
        """Those that can be pointed at other memory."""
        return [alias for alias in self._aliases.values() if not self._is_exported(alias)]

    @property
    def are_all_found(self) -> bool:
        return users(self.storage) <= len(self._own) + len(self._aliases)

    @property
    def can_all_move(self) -> bool:
        return self.are_all_found and len(self.aliases) == len(self._aliases)

    @property
    def is_kept(self) -> bool:
        """Whether the trainer has an alias of its own."""
        return not self._held_by_torch >= self._aliases.keys()

    @property
    def may_be_lent(self) -> bool:
        """Whether NumPy or another process may use this memory of the CPU's."""
        if self.storage.resizable():
            return self.storage.is_shared()  # After `share_memory_`, a resize would crash.
        # `numpy()` fixes a storage's size, and keeps an alias that looks like any other.
        return self.is_kept

    def add(self, tensor: Tensor, is_saved: bool = False) -> None:
        if id(tensor) not in self._own:
            self._aliases[id(tensor)] = tensor
            if is_saved:
                self._held_by_torch.add(id(tensor))
            self._add_base(tensor)

    def _add_base(self, view: Tensor) -> None:
        base = view._base
        if base is not None and storage_id(base) == self.storage._cdata:
            self.add(base, is_saved=True)

    def _is_exported(self, alias: Tensor) -> bool:
        """Whether something may have its address, as NumPy does and DLPack's consumers do."""
        has_holder = alias._use_count() > 1 and id(alias) not in self._held_by_torch  # type: ignore[attr-defined]
        return has_holder or is_under_array(alias)


class Aliases:
    """Those of one part."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def find(self, groups: Iterable[list[Tensor]]) -> list[Users]:
        """Each group is the part's own tensors in one storage."""
        found = {storage_id(own[0]): Users(own) for own in groups}

        def sort(tensors: Iterable[Tensor], is_saved: bool = False) -> None:
            for tensor in tensors:
                if group := found.get(storage_id(tensor)):
                    group.add(tensor, is_saved)

        def is_any_missing() -> bool:
            return not all(group.are_all_found for group in found.values())

        sort(list(self._known.values()))
        for generation in range(3):
            if is_any_missing():
                sort(_tensors_in(gc.get_objects(generation)))
        if not all(group.can_all_move for group in found.values()):
            everything = _tensors_in(gc.get_objects())
            sort(everything)
            sort(_saved_in_graphs(everything), is_saved=True)
        if is_any_missing() and gc.get_freeze_count() > _FROZEN_BY_PYTHON_MAX:
            everything = _tensors_in(_objects_with_frozen())
            sort(everything)
            sort(_saved_in_graphs(everything), is_saved=True)
        self._known.update({id(it): it for group in found.values() for it in group.aliases})
        return list(found.values())


def wait_for_saves(groups: Iterable[Users]) -> None:
    """A save in another thread has the addresses of what it writes, which may be these aliases."""
    if any(group.is_kept for group in groups):
        while _is_another_thread_saving():
            time.sleep(0.01)


def _is_another_thread_saving() -> bool:
    tops = (top for thread, top in sys._current_frames().items() if thread != get_ident())
    frames = (frame for top in tops for frame, _ in traceback.walk_stack(top))
    return any(frame.f_globals.get("__name__") in _SAVERS for frame in frames)


def _tensors_in(objects: list[Any]) -> list[Tensor]:
    # `isinstance` would ask each object for its `__class__`, which wakes lazy modules.
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, Tensor)}
    return [it for it in objects if type(it) in kinds]


def _objects_with_frozen() -> list[Any]:
    """vLLM calls `gc.freeze` when it has started, which hides all that existed then."""
    gc.collect()  # Garbage that was frozen would never be freed.
    gc.unfreeze()
    try:
        return gc.get_objects()
    finally:
        gc.freeze()


def _saved_in_graphs(outputs: list[Tensor]) -> Iterator[Tensor]:
    waiting: list[Any] = []
    for output in outputs:
        with suppress(RuntimeError):  # A view whose base was written may have no valid graph.
            waiting.append(output.grad_fn)
    seen = {None}
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        waiting += [following for following, _ in node.next_functions]
        for name in _saved_names(type(node)):  # type: ignore[arg-type]
            with suppress(RuntimeError):  # A backward has freed them.
                saved = getattr(node, name)
                # Unlike `_saved_*`, this runs no hook, such as checkpointing's second pass.
                for one in saved if isinstance(saved, tuple) else [saved]:
                    if one is not None and isinstance(tensor := one.data, Tensor):
                        yield tensor


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
