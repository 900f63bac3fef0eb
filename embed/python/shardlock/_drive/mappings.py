"""Puts PyTorch's storages into shardlock's own mappings, whose addresses survive an offload.

On CUDA, a storage that is resized inside a `MemPool` moves into that pool, and its aliases follow.
The CPU has no pools, so there a storage's pointer is swapped for one into the mapping.
"""

import atexit
import ctypes
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from .. import _native
from ..errors import InputError

_MIB = 2**20
_CHUNK_BYTES_MAX = 64 * _MIB
# A GPU has at least this many chunks, so that little is lost to rounding.
_CHUNKS_MIN = 1024
# PyTorch's largest segment for a tensor that is smaller than it.
_SEGMENT_BYTES = 20 * _MIB
# The old memory is given back after this much has moved, so a part is never there twice.
_BATCH_BYTES = 256 * _MIB

# Every mapping that tensors may still point into. They can outlive their `Placement`.
_IN_USE: list["Mapping"] = []
_FILLING = threading.Lock()


class Mapper:
    """Makes the mappings of one GPU."""

    def __init__(self, card: torch.device, gpu_memory: int | None) -> None:
        if card.type == "cpu" and not hasattr(UntypedStorage, "_swap_data_ptr_"):
            raise InputError("on the CPU, `keep_addresses` needs PyTorch 2.13 or later")
        self.card = card
        self.gpu = _native.Gpu(card.index if card.type == "cuda" else None)
        share = 2 * _MIB if gpu_memory is None else max(gpu_memory // _CHUNKS_MIN, 1)
        self.chunk = max(min(1 << share.bit_length() - 1, _CHUNK_BYTES_MAX), self.gpu.granule())


class Mapping:
    """Storages that were adopted together. Its memory is freed when all of them have gone."""

    def __init__(self, mapper: Mapper, storages: list[UntypedStorage]) -> None:
        self._card, self._chunk = mapper.card, mapper.chunk
        padding = _SEGMENT_BYTES if self._card.type == "cuda" else 512
        # Only addresses are reserved. The allocator's settings can double a size.
        most = sum(2 * (storage.nbytes() + padding) for storage in storages)
        self.memory = _native.Memory(mapper.gpu, most, mapper.chunk)
        self._storages = [StorageWeakRef(storage) for storage in storages]
        self._pool: Any = None
        _IN_USE.append(self)

    @property
    def is_absent(self) -> bool:
        chunks, present = self.memory.chunks()
        return present < chunks

    def storages(self) -> dict[int, UntypedStorage]:
        """By their ids, those that are alive and still have their memory here."""
        found = (UntypedStorage._new_with_weak_ptr(it.cdata) for it in self._storages)
        return {it._cdata: it for it in found if it is not None and self.memory.has(it.data_ptr())}

    def fill(self, storages: list[UntypedStorage]) -> None:
        if self._card.type == "cuda":
            self._fill_pool([it for it in storages if it.resizable()])
            return
        for storage in storages:
            size = storage.nbytes()
            address = self.memory.allocate(size)
            _swap(storage, torch._C._construct_storage_from_data_pointer(address, self._card, size))

    def _fill_pool(self, storages: list[UntypedStorage]) -> None:
        waiting = sorted(storages, key=UntypedStorage.nbytes)
        with _FILLING, torch.cuda.device(self._card), _without_expandable_segments():
            self._pool = torch.cuda.MemPool(_allocator().allocator())
            self.memory.set_filling(True)
            try:
                while waiting:
                    # Our mappings cannot use what PyTorch has cached.
                    torch.cuda.synchronize()
                    torch.cuda.empty_cache()
                    with torch.cuda.use_mem_pool(self._pool):
                        moved = 0
                        while waiting and moved < _BATCH_BYTES:
                            storage = waiting.pop()
                            storage.resize_(storage.nbytes())
                            moved += storage.nbytes()
            finally:
                self.memory.set_filling(False)
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


def mapping_of(storage: UntypedStorage) -> Mapping | None:
    address = storage.data_ptr()
    return next((mapping for mapping in _IN_USE if mapping.memory.has(address)), None)


def evict(storage: UntypedStorage) -> None:
    """Gives a storage PyTorch's own memory again."""
    if storage.device.type == "cuda":
        storage.resize_(storage.nbytes())
    else:
        _swap(storage, UntypedStorage(storage.nbytes()))


def _swap(storage: Any, memory: Any) -> None:
    memory.copy_(storage)
    storage._swap_data_ptr_(memory)


def mapped_bytes(card: torch.device) -> int:
    """What all mappings hold on that GPU now."""
    return sum(it.memory.chunks()[1] * it._chunk for it in _IN_USE if it._card == card)


def free_empty() -> None:
    for mapping in [it for it in _IN_USE if not it.storages()]:
        if mapping._pool is not None:
            # Kernels may still use what was freed, and the pool must go before its addresses.
            torch.cuda.synchronize(mapping._card)
            mapping._pool = None
        _IN_USE.remove(mapping)


@functools.cache
def _allocator() -> Any:
    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        str(_native.__file__), "shardlock_allocate", "shardlock_free"
    )
    # At exit, a pool that outlived its allocator or the driver would crash the process.
    for kept in (allocator, _IN_USE):
        atexit.register(ctypes.pythonapi.Py_IncRef, ctypes.py_object(kept))
    return allocator


@contextmanager
def _without_expandable_segments() -> Iterator[None]:
    """Those bypass a pool's allocator. Setting one option resets others, so all are given again."""
    if torch.cuda.get_allocator_backend() != "native":
        raise InputError("`keep_addresses` needs PyTorch's own allocator; remove `backend:`")
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    if not settings["expandable_segments"]:
        yield
        return
    given = settings["PYTORCH_CUDA_ALLOC_CONF"].strip(", ")
    torch._C._accelerator_setAllocatorSettings(f"{given},expandable_segments:False")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(given)
