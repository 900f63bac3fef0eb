"""The link between the host and the GPU, with a stream for each direction."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import UntypedStorage

from .._torch.digest import can_compute

# The target and the source of each copy.
Copies = list[tuple[UntypedStorage, UntypedStorage]]
# Blocks until some copies have finished.
Wait = Callable[[], None]
Events = dict[int, torch.cuda.Event]


class Link:
    """Where the CPU stands in for the GPU, a copy has finished when it returns."""

    def __init__(self, card: torch.device) -> None:
        self.card = card
        # By their ids, the storages that have no memory now, each with its digest as it left.
        self.absent_digests: dict[int, bytes] = {}
        self.is_asynchronous = card.type == "cuda"
        self._up = torch.cuda.Stream(card) if self.is_asynchronous else None
        self._down = torch.cuda.Stream(card) if self.is_asynchronous else None
        if self.is_asynchronous:
            can_compute(card)  # It is tried once, and now the GPU has room for that.
            torch.cuda.empty_cache()

    def wait_for_gpu(self) -> None:
        """Call it before offloads, since nothing says which streams still use a tensor."""
        if self.is_asynchronous:
            torch.cuda.synchronize(self.card)

    def upload(self, copies: Copies, arrivals: Events | None = None) -> Wait:
        """`arrivals` gets an event for each target, which marks the end of its copy."""
        if self._up is not None:
            # The allocator hands out memory that earlier work on the trainer's stream still uses.
            self._up.wait_stream(torch.cuda.current_stream(self.card))
        return _queue(self._up, copies, arrivals)

    def download(self, copies: Copies) -> Wait:
        return _queue(self._down, copies)

    def settle(self) -> None:
        """After a failure, waits for the copies that were queued, so their memory can be used."""
        # If the GPU itself has failed, the first error is the one to report.
        with suppress(RuntimeError):
            self.wait_for_gpu()


def _queue(
    stream: torch.cuda.Stream | None, copies: Copies, arrivals: Events | None = None
) -> Wait:
    if stream is None:
        for target, source in copies:
            target.copy_(source)
        return lambda: None
    with torch.cuda.stream(stream):
        for target, source in copies:
            target.copy_(source, non_blocking=True)
            if arrivals is not None:
                arrivals[target._cdata] = stream.record_event()
    wait: Wait = stream.record_event().synchronize
    return wait
