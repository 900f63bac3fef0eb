"""Moves one part between the GPU and a flat host buffer.

Only storage moves. Every tensor keeps its identity, and every view of a storage is valid again
once it is back, which is what lets optimizers, ties, hooks, DDP and FSDP carry on unaware.

A move has two halves, so that moves can overlap. The first queues the copies and changes no tensor.
The second waits for the copies, and then points the tensors at their new storage.
"""

import weakref
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._torch.tensors import by_storage, local
from .accumulators import Parking, refuse_hooks_on_host
from .host_memory import allocate
from .link import Link

ALIGNMENT_BYTES = 256


class Transfer(NamedTuple):
    """A move whose copies are queued, and its second half."""

    copied_bytes: int
    finish: Callable[[], None]


class _Route(NamedTuple):
    """One storage of the GPU, where its bytes are on the host, and the tensors that view it."""

    card: UntypedStorage
    host: UntypedStorage
    views: list[Tensor]


class HostBuffer:
    def __init__(self, name: str, link: Link) -> None:
        self._name, self._link, self._card = name, link, link.card
        self._buffer: UntypedStorage | None = None
        # Each emptied storage of the GPU, with the slice of the buffer that has its bytes.
        self._emptied: list[tuple[UntypedStorage, UntypedStorage]] = []
        # What the tensors looked like when the buffer last matched them.
        self._copy_of: object = None
        # The move that is under way.
        self._is_leaving = False
        self._arriving: list[_Route] = []
        self._parking = Parking()

    @property
    def size(self) -> int:
        return 0 if self._buffer is None else self._buffer.nbytes()

    @property
    def is_idle(self) -> bool:
        """Whether the buffer is only waiting to be used."""
        return not self._emptied and self._copy_of is None and not self._is_leaving

    @property
    def slices(self) -> list[UntypedStorage]:
        """The storages of the tensors that are offloaded now."""
        return [host for _, host in self._emptied]

    def forget(self) -> None:
        """The values have changed on the GPU, or are gone."""
        self._emptied, self._copy_of = [], None

    def release(self) -> None:
        self._buffer = None

    def reserve(self, size: int) -> UntypedStorage:
        if self._buffer is None or self._buffer.nbytes() < size:
            self._buffer = self._copy_of = None
            self._buffer = allocate(size, self._card)
        return self._buffer

    @torch.inference_mode(False)
    def offload(self, tensors: list[Tensor]) -> Transfer:
        """Frees the GPU, and leaves the tensors readable on the host."""
        self._is_leaving = True
        routes, copies = self._lay_out(tensors), []
        if self._copy_of != _fingerprint(tensors):
            self._copy_of = None
            copies = [(route.host, route.card) for route in routes]
        wait = self._link.download(copies)
        moved = [pair for route in routes for pair in _twins(route.views, route.host)]

        @torch.inference_mode(False)
        def finish() -> None:
            if self._card.type != "cpu":
                self._parking.park([view for view, _ in moved])
            wait()
            _point(moved)
            for card, host, _ in routes:
                # A mapped file cannot shrink, but it goes with its last view.
                card = card if card.resizable() else UntypedStorage(0, device=self._card)
                card.resize_(0)
                self._emptied.append((card, host))
            self._is_leaving = False

        return Transfer(sum(host.nbytes() for host, _ in copies), finish)

    @torch.inference_mode(False)
    def onload(self, tensors: list[Tensor], keep_host: bool) -> Transfer:
        current = by_storage(tensors)
        # The order counts, because an offload that copies nothing lays them out in it again.
        is_intact = list(current) == [host._cdata for host in self.slices]
        routes = [
            _Route(card, host, current.pop(host._cdata))
            for card, host in self._emptied
            if host._cdata in current
        ]
        # These were made on the host: a model that has yet to be used, or a loaded state.
        for views in current.values():
            if views[0].device != self._card:
                empty = UntypedStorage(0, device=self._card)
                routes.append(_Route(empty, views[0].untyped_storage(), views))
        if self._card.type != "cpu":
            refuse_hooks_on_host(self._name, [view for route in routes for view in route.views])
        self._arriving = routes
        for route in routes:
            route.card.resize_(route.host.nbytes())
        wait = self._link.upload([(route.card, route.host) for route in routes])
        moved = [pair for route in routes for pair in _twins(route.views, route.card)]

        @torch.inference_mode(False)
        def finish() -> None:
            wait()
            self._arriving = []
            _point(moved)
            self._emptied = []
            self._parking.restore(self._card)
            self._copy_of = _fingerprint(tensors) if keep_host and is_intact else None

        return Transfer(sum(route.host.nbytes() for route in routes), finish)

    @torch.inference_mode(False)
    def abandon(self) -> None:
        """Leaves the part where it was before a move that failed. No copy may still be running."""
        while self._arriving:
            self._arriving.pop().card.resize_(0)
        if self._is_leaving:
            self._is_leaving = False
            self._parking.restore(self._card)

    def _lay_out(self, tensors: list[Tensor]) -> list[_Route]:
        """Gives each storage that is on the GPU its place in the buffer."""
        groups = [views for views in by_storage(tensors).values() if views[0].device == self._card]
        cards = [views[0].untyped_storage() for views in groups]
        sizes = [card.nbytes() for card in cards]
        *starts, end = accumulate(map(_aligned, sizes), initial=0)
        buffer = self.reserve(end)
        hosts = [buffer[start : start + size] for start, size in zip(starts, sizes, strict=True)]
        return list(map(_Route, cards, hosts, groups))


def buffer_bytes(tensors: list[Tensor]) -> int:
    """The size of a buffer that holds them."""
    storages = (views[0].untyped_storage() for views in by_storage(tensors).values())
    return sum(_aligned(storage.nbytes()) for storage in storages)


def versions(tensors: list[Tensor]) -> list[int]:
    """Counters that in-place operations advance, unless they go through `.data`."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT_BYTES


def _fingerprint(tensors: list[Tensor]) -> object:
    """Differs from an earlier one if a tensor has been replaced, or written in place."""
    storages = [local(tensor).untyped_storage() for tensor in tensors]
    # An address is not enough, because the allocator gives a freed one to the next tensor.
    return [(weakref.ref(it), it.data_ptr()) for it in storages], versions(tensors)


def _twins(views: list[Tensor], storage: UntypedStorage) -> list[tuple[Tensor, Tensor]]:
    """Each view, with the same view of `storage`."""
    pairs = []
    for view in views:
        twin = torch.empty(0, dtype=view.dtype, device=storage.device)
        pairs.append((view, twin.set_(storage, view.storage_offset(), view.shape, view.stride())))
    return pairs


def _point(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for view, twin in pairs:
        view.data = twin
