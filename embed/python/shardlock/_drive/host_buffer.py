"""Moves one part between the GPU and a flat host buffer.

Only storage moves. Every tensor keeps its identity, and every alias of a storage moves with it, which
is what lets optimizers, ties, hooks, DDP and FSDP carry on unaware.

A move has two halves, so that moves can overlap. The first queues the copies and changes no tensor.
The second waits for the copies, and then points the tensors at their new storage.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._torch.digest import can_compute, digests
from .._torch.subclasses import follow_pieces, refuse_unmovable
from .._torch.tensors import by_storage
from . import offloaded
from .accumulators import Parking, cut_graphs_on_host, refuse_hooks_on_host
from .aliases import Aliases, Users, users, wait_for_saves
from .host_memory import allocate
from .link import Events, Link
from .stranded import Stranded

ALIGNMENT_BYTES = 256


class Transfer(NamedTuple):
    """A move whose copies are queued, and its second half."""

    copied_bytes: int
    finish: Callable[[], None]


class _Route(NamedTuple):
    """One storage of the GPU, where its bytes are on the host, and the tensors that view it."""

    card: UntypedStorage
    host: UntypedStorage
    own: list[Tensor]
    aliases: list[Tensor]


class _Copy(NamedTuple):
    """What a part was when the buffer last matched it."""

    versions: list[int]
    digests: list[bytes]


@contextmanager
def _plainly() -> Iterator[None]:
    with torch.inference_mode(False), torch._C.DisableTorchFunctionSubclass():
        yield


class HostBuffer:
    def __init__(self, name: str, link: Link) -> None:
        self._name, self._link, self._card = name, link, link.card
        self._buffer: UntypedStorage | None = None
        # Each emptied storage of the GPU, with the slice of the buffer that has its bytes.
        self._emptied: list[tuple[UntypedStorage, UntypedStorage]] = []
        self._copy_of: _Copy | None = None
        # The move that is under way.
        self._is_leaving = False
        self._allocated: list[UntypedStorage] = []
        self._parking = Parking(name)
        self._aliases = Aliases()
        self.stranded = Stranded(name)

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
        self.stranded.clear()

    def release(self) -> None:
        self._buffer = self._copy_of = None

    def reserve(self, size: int) -> UntypedStorage:
        # A buffer that something still views, such as a gradient that was kept, is left to that.
        if self._buffer is None or self._buffer.nbytes() < size or users(self._buffer):
            self.release()
            self._buffer = allocate(size, self._card)
        return self._buffer

    @_plainly()
    def offload(
        self, tensors: list[Tensor], unmarked: Sequence[Tensor] = (), chunks: int = 0
    ) -> Transfer:
        """Frees the GPU of all the tensors, whatever `chunks` is, and leaves them readable on the host.

        Those in `unmarked` keep their exact class there.
        """
        refuse_unmovable(self._name, tensors)
        self._is_leaving = True
        on_card = (own for own in by_storage(tensors).values() if own[0].device == self._card)
        groups = self._aliases.find(on_card)
        leaving = [it for it in groups if not self._stays(it, it.may_be_lent)]
        routes, copies = self._lay_out(leaving), []
        if not self._is_unchanged(tensors, routes):
            self._copy_of = None
            copies = [(route.host, route.card) for route in routes]
        wait = self._link.download(copies)
        moved = [pair for it in routes for pair in _twins([*it.own, *it.aliases], it.host)]

        @_plainly()
        def finish() -> None:
            if self._card.type != "cpu":
                self._parking.park([tensor for route in routes for tensor in route.own])
            wait()
            wait_for_saves(groups)
            _point(moved)
            views = (view for it in groups for view in [*it.own, *it.aliases])
            offloaded.mark(views, is_from_gpu=self._card.type != "cpu")
            offloaded.unmark(unmarked)
            held = [(it.card, it.host) for it in routes if users(it.card)]
            for card, host, *_ in routes:
                if not users(card):
                    # A mapped file cannot shrink, but it goes with its last view.
                    card = card if card.resizable() else UntypedStorage(0, device=self._card)
                    card.resize_(0)
                self._emptied.append((card, host))
            self._is_leaving = False
            self.stranded.add(held)

        return Transfer(sum(host.nbytes() for host, _ in copies), finish)

    @_plainly()
    def onload(self, tensors: list[Tensor], keep_host: bool) -> Transfer:
        refuse_unmovable(self._name, tensors)
        current = by_storage(tensors)
        ours = [(card, host) for card, host in self._emptied if host._cdata in current]
        groups = self._aliases.find(current.pop(host._cdata) for _, host in ours)
        routes = [
            _Route(card, host, group.own, group.aliases)
            for (card, host), group in zip(ours, groups, strict=True)
            if not self._stays(group)
        ]
        is_intact = len(routes) == len(self._emptied) and self._has_slices_in_place()
        # These were made on the host: a model that has yet to be used, or a loaded state. As after
        # `.cuda()`, what they were made from stays there. Only marked aliases are known to be newer.
        for own in current.values():
            if own[0].device != self._card:
                found = self._aliases.find([own]) if offloaded.is_marked(own[0]) else []
                newer = [it for one in found for it in one.aliases if offloaded.is_marked(it)]
                empty = UntypedStorage(0, device=self._card)
                routes.append(_Route(empty, own[0].untyped_storage(), own, newer))
                is_intact = False
        if self._card.type != "cpu":
            refuse_hooks_on_host(self._name, [tensor for route in routes for tensor in route.own])
        for route in routes:
            if route.card.nbytes() != route.host.nbytes():
                self._allocated.append(route.card)
                route.card.resize_(route.host.nbytes())
        keeps_copy = keep_host and is_intact
        arrivals: Events | None = {} if keeps_copy and can_compute(self._card) else None
        wait = self._link.upload([(route.card, route.host) for route in routes], arrivals)
        moved = [pair for it in routes for pair in _twins([*it.own, *it.aliases], it.card)]

        @_plainly()
        def finish() -> None:
            arrived = _digests_on_arrival(routes, arrivals) if keeps_copy else None
            wait()
            self._allocated = []
            if self._card.type != "cpu":
                cut_graphs_on_host(self._name, [tensor for it in routes for tensor in it.own])
            _point(moved)
            offloaded.unmark(view for it in groups for view in [*it.own, *it.aliases])
            offloaded.unmark(alias for route in routes for alias in route.aliases)
            offloaded.unmark(tensor for own in current.values() for tensor in own)
            follow_pieces(tensors)
            is_in_use = any(map(users, self.slices))
            self.forget()
            self._parking.restore(self._card)
            if is_in_use:
                self.release()
            elif arrived is not None:
                self._copy_of = _Copy(versions(tensors), arrived)

        return Transfer(sum(route.host.nbytes() for route in routes), finish)

    @_plainly()
    def abandon(self) -> None:
        """Leaves the part where it was before a move that failed. No copy may still be running."""
        while self._allocated:
            self._allocated.pop().resize_(0)
        if self._is_leaving:
            self._is_leaving = False
            self._parking.restore(self._card)

    def _stays(self, group: Users, may_be_lent: bool = False) -> bool:
        """Where the CPU stands in for the GPU, memory whose address is in use need not move."""
        return self._card.type == "cpu" and (may_be_lent or not group.can_all_move)

    def _lay_out(self, groups: list[Users]) -> list[_Route]:
        """Gives each storage its place in the buffer."""
        sizes = [group.storage.nbytes() for group in groups]
        *starts, end = accumulate(map(_aligned, sizes), initial=0)
        buffer = self.reserve(end)
        return [
            _Route(group.storage, buffer[start : start + size], group.own, group.aliases)
            for group, start, size in zip(groups, starts, sizes, strict=True)
        ]

    def _has_slices_in_place(self) -> bool:
        """`share_memory_` gives a storage other memory."""
        if self._buffer is None:
            return False
        sizes = (_aligned(host.nbytes()) for host in self.slices)
        addresses = accumulate(sizes, initial=self._buffer.data_ptr())
        pairs = zip(self.slices, addresses, strict=False)
        return all(host.data_ptr() == address for host, address in pairs if host.nbytes())

    def _is_unchanged(self, tensors: list[Tensor], routes: list[_Route]) -> bool:
        """Whether the buffer has these bytes already. Versions can only say that it has not."""
        if self._copy_of is None or self._copy_of.versions != versions(tensors):
            return False
        try:
            return self._copy_of.digests == digests([route.card for route in routes])
        except torch.OutOfMemoryError:
            return False


def _digests_on_arrival(routes: list[_Route], arrivals: Events | None) -> list[bytes] | None:
    """Both ends have the same bytes. A GPU that is too full to read them costs a copy later."""
    try:
        return digests([it.host if arrivals is None else it.card for it in routes], arrivals)
    except torch.OutOfMemoryError:
        return None


def buffer_bytes(tensors: list[Tensor]) -> int:
    """The size of a buffer that holds them."""
    storages = (views[0].untyped_storage() for views in by_storage(tensors).values())
    return sum(_aligned(storage.nbytes()) for storage in storages)


def versions(tensors: list[Tensor]) -> list[int]:
    """Counters that in-place operations advance, unless they go through `.data`."""
    with torch._C.DisableTorchFunctionSubclass():
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT_BYTES


def _twins(views: list[Tensor], storage: UntypedStorage) -> list[tuple[Tensor, Tensor]]:
    """Each view, with the same view of `storage`."""
    pairs = []
    for view in views:
        with torch.inference_mode(view.is_inference()):
            twin = torch.empty(0, dtype=view.dtype, device=storage.device)
            twin.set_(storage, view.storage_offset(), view.shape, view.stride())
        torch._C._set_conj(twin, view.is_conj())
        torch._C._set_neg(twin, view.is_neg())
        pairs.append((view, twin))
    return pairs


def _point(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Uses up `pairs`, since a twin counts as a user of its storage."""
    while pairs:
        view, twin = pairs.pop()
        view.data = twin
