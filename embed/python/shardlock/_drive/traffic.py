"""Carries out a run of offloads and onloads, with as many under way as the machine has room for.

Each move has a ticket that stays open until its bytes have arrived. The machine charges an onload
as soon as it begins, and credits an offload only when it ends. So an onload starts beside an
offload only if the GPU has room for both, and otherwise waits for the oldest move to end.
"""

from collections import deque
from dataclasses import dataclass, field

import torch

from .._interlock import Interlock
from .._torch.ranks import Ranks
from .host_buffer import HostBuffer, Transfer
from .link import Link
from .residents import Resident, refuse_shared_storage


@dataclass
class _Move:
    """One transition, its parts, and those of their transfers that have yet to finish."""

    parts: list[tuple[Resident, str]] = field(default_factory=list)
    transfers: deque[Transfer] = field(default_factory=deque)


class Traffic:
    def __init__(self, interlock: Interlock, link: Link, models: dict[str, Resident]) -> None:
        self._interlock, self._machine = interlock, interlock.machine
        self._link, self._models = link, models
        self._under_way: deque[_Move] = deque()
        self.copied_bytes = 0

    def run(self, transitions: list[str]) -> None:
        """Returns or raises with no move under way."""
        refuse_shared_storage(self._models.values())
        if any(transition.startswith("offload ") for transition in transitions):
            self._link.wait_for_gpu()
        try:
            for transition in transitions:
                while self._under_way and not self._can_overlap(transition):
                    self._end_oldest()
                self._begin(transition)
        finally:
            self._end_all()

    def host_room(self) -> int | None:
        """What this rank's idle buffers may hold, if the host has a limit."""
        job = self._interlock.job
        if job.host_memory is None:
            return None
        return (job.host_memory - self._machine.host_bytes()) // job.ranks_per_node

    def trim_host(self, keeping: HostBuffer | None = None) -> None:
        """Buffers are kept for their next trip, while the host has room for them."""
        if (room := self.host_room()) is None:
            return
        for model in self._models.values():
            for buffer in model.host_buffers.values():
                if buffer.is_idle and buffer is not keeping:
                    if buffer.size > room:
                        buffer.release()
                    room -= buffer.size

    def _can_overlap(self, transition: str) -> bool:
        has_ticket = self._link.is_asynchronous and not self._machine.is_full()
        return has_ticket and self._machine.check(transition) is None

    def _begin(self, transition: str) -> None:
        self._interlock.begin(transition)
        move, chunks = _Move(), int(transition.partition(" chunks=")[2] or 0)
        try:
            for target, on_card, on_host in self._machine.moves():
                name, _, part = target.partition(".")
                model = self._models[name]
                move.parts.append((model, part))
                move.transfers.append(self._queue(model, part, on_card, on_host, chunks))
        except BaseException as error:
            self._fail(move, error)
            raise
        self._interlock.suspend()
        self._under_way.append(move)

    def _queue(
        self, model: Resident, part: str, on_card: bool, on_host: bool, chunks: int
    ) -> Transfer:
        model.reshard()
        buffer, tensors = model.host_buffers[part], model.movable(part)
        if not on_card:
            self.trim_host(keeping=buffer)
            return buffer.offload(tensors, model.gathered_from(part), chunks)
        try:
            return buffer.onload(tensors, on_host)
        except torch.OutOfMemoryError:
            if not self._under_way:
                raise
        buffer.abandon()  # It failed while allocating, so it has queued nothing.
        # The GPU holds more than the machine knows of, so earlier offloads must make way first.
        # Their tickets stay open, because the other ranks end them later.
        for move in self._under_way:
            self._finish(move)
        return buffer.onload(tensors, on_host)

    def _finish(self, move: _Move) -> None:
        while move.transfers:
            move.transfers[0].finish()
            self.copied_bytes += move.transfers.popleft().copied_bytes

    def _end_oldest(self) -> None:
        move = self._under_way.popleft()
        self._interlock.resume()
        try:
            self._finish(move)
        except BaseException as error:
            self._fail(move, error)
            raise
        self._interlock.end("commit")

    def _end_all(self) -> None:
        """A move that fails does not stop the others from ending."""
        if self._under_way:
            try:
                self._end_oldest()
            finally:
                self._end_all()

    def _fail(self, move: _Move, error: BaseException) -> None:
        self._interlock.explain(error)
        try:
            self._link.settle()
            for model, part in move.parts:
                model.host_buffers[part].abandon()
        finally:
            self._interlock.end("fail")


class StrandedCharge:
    """Keeps the GPU memory that offloads could not free in the floor, alike on all ranks."""

    def __init__(self, interlock: Interlock, ranks: Ranks, models: dict[str, Resident]) -> None:
        self._interlock, self._ranks, self._models = interlock, ranks, models
        self._charged = 0

    def revise(self, may_have_grown: bool) -> None:
        if not (may_have_grown or self._charged):
            return
        parts = [
            it.stranded for model in self._models.values() for it in model.host_buffers.values()
        ]
        [size] = self._ranks.agree("stranded memory", [sum(part.size for part in parts)])
        growth, self._charged = size - self._charged, size
        if growth:
            self._interlock.job.floor += growth
            self._interlock.revise()
        for part in parts if growth > 0 else ():
            part.warn()
