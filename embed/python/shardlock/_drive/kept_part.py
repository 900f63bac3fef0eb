"""Moves a part whose tensors keep their addresses. The Rust side copies and unmaps its chunks."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._native import Memory
from .._torch.digest import digests
from .._torch.tensors import by_storage, pieces, storage_id
from ..errors import InputError
from . import mappings
from .absent import Absence
from .aliases import wait_for_saves
from .host_buffer import HostBuffer, Transfer, versions
from .link import Link
from .mappings import Mapper, Mapping


class KeptPart(HostBuffer):
    def __init__(self, model: str, part: str, link: Link, mapper: Mapper, is_synced: bool) -> None:
        super().__init__(model, link)
        self._label, self._mapper = f"{model}.{part}", mapper
        self._mappings: list[Mapping] = []
        self._absence = Absence(model, part)
        self._is_synced = is_synced  # An engine may have to know whether it has changed.
        # By storage, the digests of what the host has, where those are known.
        self._digests: dict[int, bytes] | None = None
        self._versions: list[int] = []
        self._absent_ids: set[int] = set()
        self._was_whole = True  # Before the offload that is under way.

    @property
    def gpu_bytes(self) -> int:
        return sum(it.chunks()[0] for it in self._memories) * self._mapper.chunk

    @property
    def size(self) -> int:
        return sum(memory.host_bytes() for memory in self._memories)

    @property
    def is_absent(self) -> bool:
        return any(mapping.is_absent for mapping in self._mappings)

    @property
    def is_idle(self) -> bool:
        return self._digests is None and not self.is_absent and not self._is_leaving

    @property
    def _memories(self) -> list[Memory]:
        return [mapping.memory for mapping in self._mappings]

    def adopt(self, tensors: list[Tensor]) -> None:
        """Makes its mappings hold these tensors and no others, unless the part is away."""
        if self.is_absent:
            return
        wanted = {it._cdata: it for it in _storages(tensors) if it.device == self._card}
        held = self._stored()
        # What the part no longer has must not leave with it, since nothing would guard or copy it.
        for key in held.keys() - wanted.keys():
            mappings.evict(held[key])
        self._mappings = [mapping for mapping in self._mappings if mapping.storages()]
        mappings.free_empty()
        if new := [it for key, it in wanted.items() if key not in held and self._can_adopt(it)]:
            self.forget()
            self._mappings.append(mapping := Mapping(self._mapper, new))
            mapping.fill(new)
            if len(mapping.storages()) < len(new):
                raise InputError(
                    f"`{self._label}` has memory that is not PyTorch's own, so it cannot keep its "
                    "addresses; give it a clone of each tensor"
                )

    def _can_adopt(self, storage: UntypedStorage) -> bool:
        if not storage.nbytes():
            return False
        if (other := mappings.mapping_of(storage)) and other.is_absent:
            raise InputError(
                f"`{self._label}` has a tensor that is offloaded with another part or by another "
                "`Placement`; bring that back in a block first"
            )
        # On the CPU, memory that an array or a mapped file has stands in for the GPU's just as well.
        is_own = storage.resizable() and not storage.is_shared()
        return self._card.type == "cuda" or is_own or other is not None

    def forget(self) -> None:
        if not self.is_absent:
            self._digests = None
        for memory in self._memories:
            memory.forget_copies()

    def release(self) -> None:
        for memory in self._memories:
            memory.release_host()

    def reserve(self, size: int) -> Any:
        for memory in self._memories:
            memory.reserve_host()

    def offload(
        self, tensors: list[Tensor], unmarked: Sequence[Tensor] = (), chunks: int = 0
    ) -> Transfer:
        """Its last `chunks` leave. Zero stands for all."""
        self.adopt(tensors)
        ours, self._was_whole = self._ours(tensors), not self.is_absent
        if self.is_absent:
            self.forget()
        else:
            # Versions can only say that it has changed.
            arrived = self._digests if self._versions == versions(ours) else None
            self._digests = _digests(ours) if arrived is not None or self._is_synced else None
            if arrived is None or arrived != self._digests:
                for memory in self._memories:
                    memory.forget_copies()
        groups = self._aliases.find(by_storage(ours).values())
        staying = max(self.gpu_bytes // self._mapper.chunk - chunks, 0) if chunks else 0
        copied, self._is_leaving = 0, True
        for memory in self._memories:
            copied += memory.begin_offload(staying)
            staying = max(staying - memory.chunks()[0], 0)

        def finish() -> None:
            wait_for_saves(groups)
            exempt = set(map(id, unmarked))
            views = [view for it in groups for view in [*it.own, *it.aliases]]
            self._absence.mark(it for it in [*ours, *views] if id(it) not in exempt)
            for memory in self._memories:
                memory.finish()
            self._absent_ids |= by_storage(ours).keys()
            self._link.absent_digests |= self._digests or dict.fromkeys(self._absent_ids, b"")
            self._is_leaving = False

        return Transfer(copied, finish)

    def onload(self, tensors: list[Tensor], keep_host: bool) -> Transfer:
        if self._card.type == "cuda":
            torch.cuda.empty_cache()  # The ledger counts that cache as room.
        try:
            copied = sum(memory.begin_onload() for memory in self._memories)
        except MemoryError as error:
            raise torch.OutOfMemoryError(f"CUDA out of memory: {error}") from None

        def finish() -> None:
            for memory in self._memories:
                memory.finish()
            self._arrive()
            ours = self._ours(tensors)
            self._versions = versions(ours)
            if not keep_host:
                self.forget()
            elif self._digests is None:
                self._digests = _digests(ours)

        return Transfer(copied, finish)

    def abandon(self) -> None:
        was_leaving, self._is_leaving = self._is_leaving, False
        with suppress(RuntimeError, MemoryError):  # The first error is the one to report.
            for memory in self._memories:
                memory.abandon()
            # A failed offload counts as never made, so what it had unmapped comes back.
            for memory in self._memories if was_leaving and self._was_whole else ():
                memory.begin_onload()
                memory.finish()
        if not self.is_absent:
            self._arrive()
            self.forget()

    def _arrive(self) -> None:
        self._absence.end()
        while self._absent_ids:
            self._link.absent_digests.pop(self._absent_ids.pop(), None)

    def _stored(self) -> dict[int, UntypedStorage]:
        return {key: it for mapping in self._mappings for key, it in mapping.storages().items()}

    def _ours(self, tensors: list[Tensor]) -> list[Tensor]:
        stored = set(self._stored())
        return [it for it in tensors if not stored.isdisjoint(map(storage_id, pieces(it)))]


def _storages(tensors: list[Tensor]) -> list[UntypedStorage]:
    return [views[0].untyped_storage() for views in by_storage(tensors).values()]


def _digests(tensors: list[Tensor]) -> dict[int, bytes] | None:
    """A GPU that is too full to read them costs a copy."""
    storages = _storages(tensors)
    try:
        return dict(zip((it._cdata for it in storages), digests(storages), strict=True))
    except torch.OutOfMemoryError:
        return None
