"""Reads a CUDA device's peaks phase by phase, and leaves the trainer's own peaks as they were.

PyTorch keeps one peak for each statistic, so a phase's peak can be read only by resetting it. But
trainers log `max_memory_allocated` too. So what we reset is remembered, and is put back into the
statistics that anyone else reads, until they reset those themselves.
"""

import functools
from typing import Any, NamedTuple

import torch

# Nested by statistic and pool, down to "current" and "peak".
_Statistics = dict[str, Any]
# Each pair reads and resets the same statistics, for `torch.cuda` and for `torch.accelerator`.
_CALLS = (
    ("_cuda_memoryStats", "_cuda_resetPeakMemoryStats"),
    ("_accelerator_getDeviceStats", "_accelerator_resetPeakStats"),
)


class Reading(NamedTuple):
    allocated: int
    reserved: int
    peak_allocated: int
    peak_reserved: int
    # What the GPU holds beyond PyTorch's allocator: contexts, NCCL and other processes. It is
    # negative while vLLM sleeps in this process, since PyTorch still counts the pools it unmapped.
    outside: int
    total: int


def read() -> Reading | None:
    """The peaks since the last reading. `None` where there is no GPU that may be asked."""
    if not torch.cuda.is_initialized():
        return None
    device = torch.cuda.current_device()
    # To ask a GPU that this process does not use would put a context on it.
    has_context = torch._C._cuda_hasPrimaryContext(device)  # type: ignore[attr-defined]
    if not has_context or torch.cuda.is_current_stream_capturing():
        return None
    return _shared_peaks().read(device)


class _SharedPeaks:
    """It outlasts the guard, so that a peak that is read after the run is still right."""

    def __init__(self) -> None:
        self._read, self._reset = (getattr(torch._C, name) for name in _CALLS[0])
        # By device: the peaks that we have reset since the trainer last did.
        self._hidden: dict[int, _Statistics] = {}
        # By device: those that the trainer has reset since our last reading.
        self._unread: dict[int, _Statistics] = {}
        for read, reset in _CALLS:
            for name, around in ((read, self._their_read), (reset, self._their_reset)):
                setattr(torch._C, name, functools.partial(around, getattr(torch._C, name)))

    def read(self, device: int) -> Reading:
        statistics = self._read(device)
        self._reset(device)
        peaks = self._unread.pop(device, statistics)
        _raise_peaks(peaks, statistics)
        free, total = torch.cuda.mem_get_info(device)
        reading = Reading(
            allocated=statistics["allocated_bytes"]["all"]["current"],
            reserved=statistics["reserved_bytes"]["all"]["current"],
            peak_allocated=peaks["allocated_bytes"]["all"]["peak"],
            peak_reserved=peaks["reserved_bytes"]["all"]["peak"],
            outside=total - free - statistics["reserved_bytes"]["all"]["current"],
            total=total,
        )
        _raise_peaks(self._hidden.setdefault(device, statistics), statistics)
        return reading

    def _their_read(self, original: Any, device: int) -> _Statistics:
        statistics: _Statistics = original(device)
        _raise_peaks(statistics, self._hidden.get(device, {}))
        return statistics

    def _their_reset(self, original: Any, device: int) -> None:
        if self._hidden.pop(device, None) is not None or device in self._unread:
            statistics = self._read(device)
            _raise_peaks(self._unread.setdefault(device, statistics), statistics)
        original(device)


_shared_peaks = functools.cache(_SharedPeaks)


def _raise_peaks(statistics: _Statistics, other: _Statistics) -> None:
    """Makes each peak of `statistics` at least that of `other`."""
    for key, theirs in other.items():
        if isinstance(theirs, dict) and key in statistics:
            if "peak" not in theirs:
                _raise_peaks(statistics[key], theirs)
            elif theirs["peak"] > statistics[key]["peak"]:
                statistics[key]["peak"] = theirs["peak"]
