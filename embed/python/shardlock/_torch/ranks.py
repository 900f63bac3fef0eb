"""Ranks say what they are about to do before they do it, over a gloo group of their own."""

import os
import struct
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .._interlock import Interlock
from ..errors import RanksDiverge

NUMBERS_MAX = 8
# A vote, what it is for, and numbers of which all ranks take the largest.
_MESSAGE = struct.Struct(f"<9s151s{NUMBERS_MAX}q")


def position(group: dist.ProcessGroup | None = None) -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(group), dist.get_world_size(group)
    return 0, 1


def launched_position() -> tuple[int, int]:
    """The same, but by the launcher's word while there is no process group yet."""
    launched = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    return max(position(), launched, key=lambda rank_and_count: rank_and_count[1])


def is_about_to_communicate(wrapper: object) -> bool:
    """Whether this is DDP, and a pass through it now would send buffers or gradients."""
    if not isinstance(wrapper, DistributedDataParallel) or wrapper._join_config.enable:
        return False
    reduces = torch.is_grad_enabled() and wrapper.require_backward_grad_sync
    return bool(reduces or wrapper.will_sync_module_buffers())


class Ranks:
    """Every rank of `group` makes one at the same point."""

    def __init__(
        self, interlock: Interlock, group: dist.ProcessGroup | None, timeout_seconds: float
    ) -> None:
        self._interlock = interlock
        self.rank, self.count = position(group)
        self._group = None
        # Several, since a thread of gloo's may still hold one vote when the next has finished.
        self._last_work: deque[object] = deque(maxlen=4)
        self._notice: threading.Thread | None = None
        self._shared: BaseException | None = None
        if self.count > 1 and dist.get_backend(group) != "fake":
            # Apart from the trainer's, so that a vote is never matched with one of its collectives.
            self._group = dist.new_group(
                group and dist.get_process_group_ranks(group),
                timedelta(seconds=timeout_seconds),
                backend="gloo",
                use_local_synchronization=group is not None,
            )

    def agree(self, label: str, numbers: Sequence[int] = (), history: bool = True) -> list[int]:
        """Returns the largest of each number, or raises `RanksDiverge` on every rank."""
        rows = self.exchange(label, numbers, history)
        return [max(column) for column in zip(*rows, strict=True)]

    def exchange(self, label: str, numbers: Sequence[int], history: bool) -> list[Sequence[int]]:
        if self._group is None:
            return [numbers]
        self._finish_notice()
        try:
            messages = self._gather(self._message(label, numbers, history))
        except RuntimeError as error:
            reason = "another rank has exited, or did not get here in time"
            raise self._share(RanksDiverge(label, reason)) from error
        votes, labels, *columns = zip(*messages, strict=True)
        if refusal := self._interlock.machine.tally(list(votes)):
            _, reason, advice = refusal
            places = [place.rstrip(b"\0").decode(errors="replace") for place in labels]
            if len(set(places)) > 1:
                firsts = ((places.index(place), place) for place in dict.fromkeys(places))
                reason = ", while ".join(f"rank {rank} is at `{place}`" for rank, place in firsts)
            raise self._share(RanksDiverge(label, reason, advice))
        return [row[: len(numbers)] for row in zip(*columns, strict=True)]

    def announce(self, error: BaseException) -> None:
        """Makes the other ranks raise at their next vote.

        It does not wait for them, as they may be in a collective that this rank will never join.
        """
        if self._group is None or error is self._shared:
            self._shared = None
            return
        self._finish_notice()
        message = self._message(f"a {type(error).__name__}", (), False)

        def send() -> None:
            with suppress(RuntimeError):
                self._gather(message)

        self._notice = threading.Thread(target=send, daemon=True)
        self._notice.start()

    def close(self) -> None:
        is_idle = self._notice is None or not self._notice.is_alive()
        if self._group is not None and is_idle and dist.is_initialized():
            with suppress(ValueError):  # The trainer has destroyed every group and begun anew.
                dist.destroy_process_group(self._group)
        self._group = None

    def _share(self, error: RanksDiverge) -> RanksDiverge:
        self._shared = error
        return error

    def _finish_notice(self) -> None:
        if self._notice:
            self._notice.join()
            self._notice = None

    def _message(self, label: str, numbers: Sequence[int], history: bool) -> bytes:
        padding = [0] * (NUMBERS_MAX - len(numbers))
        vote = self._interlock.machine.vote(label, history)
        return _MESSAGE.pack(vote, label.encode(), *numbers, *padding)

    def _gather(self, message: bytes) -> list[tuple[Any, ...]]:
        received = bytearray(len(message) * self.count)
        rows = torch.frombuffer(received, dtype=torch.uint8).chunk(self.count)
        sent = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        # If gloo's thread were the last to hold the tensors, it would need the GIL to free them.
        # That aborts a process which has begun to exit.
        work: Any = dist.all_gather(list(rows), sent, self._group, async_op=True)
        self._last_work.append(work)
        work.wait()
        return list(_MESSAGE.iter_unpack(received))
