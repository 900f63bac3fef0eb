"""Moves one part between the card and a flat host buffer.

Only storage moves. Every tensor keeps its identity, and every view of a storage is valid again
once it is back, which is what lets optimizers, ties, hooks, DDP and FSDP carry on unaware.
"""

import weakref

import torch
from torch import Tensor, UntypedStorage

from .._torch.tensors import by_storage, local

_ALIGNMENT_BYTES = 256


class Stowage:
    def __init__(self, card: torch.device) -> None:
        self._card = card
        self._buffer: UntypedStorage | None = None
        # Each emptied storage of the card, with the slice of the buffer that has its bytes.
        self._stowed: list[tuple[UntypedStorage, UntypedStorage]] = []
        # What the tensors looked like when the buffer last matched them.
        self._copy_of: object = None

    @property
    def idle_bytes(self) -> int:
        """The size of a buffer that is only waiting to be used again."""
        is_idle = not self._stowed and self._copy_of is None
        return self._buffer.nbytes() if is_idle and self._buffer is not None else 0

    def forget(self) -> None:
        """The values have changed on the card, or are gone."""
        self._stowed, self._copy_of = [], None

    def release(self) -> None:
        self._buffer = None

    @torch.inference_mode(False)
    def offload(self, tensors: list[Tensor]) -> int:
        """Frees the card, and leaves the tensors readable on the host. Returns the bytes copied."""
        groups = [views for views in by_storage(tensors).values() if views[0].device == self._card]
        cards = [views[0].untyped_storage() for views in groups]
        hosts = self._lay_out([storage.nbytes() for storage in cards])
        copied = 0
        self._synchronize()  # Another stream may still be using them.
        if self._copy_of != _fingerprint(tensors):
            self._copy_of = None
            copied = sum(map(_copy, hosts, cards))
            self._synchronize()
        for card, host, views in zip(cards, hosts, groups, strict=True):
            _point(views, host)
            # A mapped file cannot shrink, but it goes with its last view.
            card = card if card.resizable() else UntypedStorage(0, device=self._card)
            card.resize_(0)
            self._stowed.append((card, host))
        return copied

    @torch.inference_mode(False)
    def onload(self, tensors: list[Tensor], keep_host: bool) -> int:
        """Returns the bytes copied. If it fails, everything is still on the host."""
        current = by_storage(tensors)
        stowed = [
            (card, host, current.pop(host._cdata))
            for card, host in self._stowed
            if host._cdata in current
        ]
        is_intact = len(stowed) == len(self._stowed)
        # These were made on the host: a model that has yet to be used, or a loaded state.
        for views in current.values():
            if views[0].device != self._card:
                is_intact = False
                empty = UntypedStorage(0, device=self._card)
                stowed.append((empty, views[0].untyped_storage(), views))
        try:
            for card, host, _ in stowed:
                card.resize_(host.nbytes())
                _copy(card, host)
            self._synchronize()
        except BaseException:
            for card, _, _ in stowed:
                card.resize_(0)
            raise
        for card, _, views in stowed:
            _point(views, card)
        self._stowed = []
        self._copy_of = _fingerprint(tensors) if keep_host and is_intact and not current else None
        return sum(host.nbytes() for _, host, _ in stowed)

    def _lay_out(self, sizes: list[int]) -> list[UntypedStorage]:
        starts = [0]
        for size in sizes:
            starts.append(starts[-1] + size + -size % _ALIGNMENT_BYTES)
        if self._buffer is None or self._buffer.nbytes() < starts[-1]:
            self._buffer = self._copy_of = None
            self._buffer = _host_buffer(starts[-1], pinned=self._card.type == "cuda")
        return [self._buffer[at : at + size] for at, size in zip(starts, sizes, strict=False)]

    def _synchronize(self) -> None:
        if self._card.type == "cuda":
            torch.cuda.synchronize(self._card)


def versions(tensors: list[Tensor]) -> list[int]:
    """Counters that in-place operations advance, unless they go through `.data`."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def _fingerprint(tensors: list[Tensor]) -> object:
    return [local(tensor).data_ptr() for tensor in tensors], versions(tensors)


def _host_buffer(size: int, pinned: bool) -> UntypedStorage:
    buffer = UntypedStorage(size, device="cpu")
    if pinned and size:
        # `pin_memory` would round the size up to a power of two, and never give it back.
        runtime, address = torch.cuda.cudart(), buffer.data_ptr()
        torch.cuda.check_error(int(runtime.cudaHostRegister(address, size, 0)))
        weakref.finalize(buffer, runtime.cudaHostUnregister, address).atexit = False
    return buffer


def _copy(to: UntypedStorage, source: UntypedStorage) -> int:
    to.copy_(source, non_blocking=True)
    return source.nbytes()


def _point(views: list[Tensor], storage: UntypedStorage) -> None:
    for view in views:
        moved = torch.empty(0, dtype=view.dtype, device=storage.device)
        view.data = moved.set_(storage, view.storage_offset(), view.shape, view.stride())
