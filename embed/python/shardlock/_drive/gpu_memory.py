"""What a CUDA device really holds, where that is more than the machine's ledger says.

PyTorch's allocator takes memory from the GPU in segments, and cuts tensors out of the segments that
it has cached. It can give a segment back only when all of it is free. So 64 MiB of optimizer state
that is made just after a 16 GiB temporary keeps 16 GiB from an engine.
"""

from typing import Any

import torch

from .._interlock import Interlock
from .mappings import mapped_bytes

_MIB = 2**20
# The allocator is asked not to cut tensors out of a segment of this size or more.
_SPLIT_LIMIT_MIB = 256
# Small tensors share segments of up to this size. The gaps in those belong to the process floor.
_SHARED_SEGMENT_BYTES = 20 * _MIB
# An engine's CUDA graphs, and the context of a process of its own.
_ENGINE_FLOOR_MAX = 3072 * _MIB


class GpuMemory:
    def __init__(self, interlock: Interlock, card: torch.device) -> None:
        self._machine, self._job, self._card = interlock.machine, interlock.job, card
        _, total = torch.cuda.mem_get_info(card)
        # The part of the GPU that is not ours to use, and how much of it others had at the start.
        self._beyond_budget = max(total - (self._job.gpu_memory or total), 0)
        self._others = min(self._beyond_budget, max(self.outside_allocator() - self._job.floor, 0))
        self._is_split_limited = False

    def outside_allocator(self) -> int:
        """What contexts, engines, CUDA graphs and other processes hold."""
        free, total = torch.cuda.mem_get_info(self._card)
        free += mapped_bytes(self._card)
        segments = self._segments()
        if segments is None:
            return total - free - torch.cuda.memory_reserved(self._card)
        return total - free - sum(segment["total_size"] for segment in segments)

    def unexplained(self, engines_bytes: int, is_new_engine: bool) -> int:
        """What is held outside the allocator, beyond the process floor and `engines_bytes`.

        It always counts where it cuts into the budget. Beyond the budget it may be another
        process's, so there it counts only if it came with a new engine and is of a floor's size.
        """
        unexplained = self.outside_allocator() - self._job.floor - engines_bytes
        is_floor = is_new_engine and unexplained - self._others <= _ENGINE_FLOOR_MAX
        return max(unexplained - (self._others if is_floor else self._beyond_budget), 0)

    def unreturned(self) -> int:
        """After a `trim`, what the ledger must be charged so that it promises only what is free."""
        blocks = (block for segment in self._segments() or () for block in segment["blocks"])
        gaps = (block["size"] for block in blocks if block["state"] == "inactive")
        stranded = sum(size for size in gaps if size > _SHARED_SEGMENT_BYTES)
        # The trainer may have replaced the allocator's settings since they were read.
        self._is_split_limited &= stranded < _SPLIT_LIMIT_MIB * _MIB
        held = sum(size for _, size, _ in self._machine.holdings()[0]) - self._job.unreturned
        free, total = torch.cuda.mem_get_info(self._card)
        return max(stranded, (self._job.gpu_memory or total) - held - free)

    def limit_splitting(self) -> None:
        """Adds `max_split_size_mb` to the allocator's settings, unless the user has chosen."""
        configure = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
        if self._is_split_limited or configure is None or self._segments() is None:
            return
        if any(map(_is_unsafe_under_limit, torch.cuda.memory_snapshot())):
            return
        settings = torch.cuda.memory._snapshot()["allocator_settings"]
        given = settings["PYTORCH_CUDA_ALLOC_CONF"].strip(", ")
        has_chosen = settings["max_split_size"] >= 0 or settings["expandable_segments"]
        if not has_chosen and "large_segment_size_mb" not in given:
            # Setting one option resets others, so the user's are given again.
            configure(f"{given},max_split_size_mb:{_SPLIT_LIMIT_MIB}".lstrip(","))
        self._is_split_limited = True

    def _segments(self) -> list[dict[str, Any]] | None:
        """Those of the default pool, or `None` under an allocator that does not tell.

        vLLM and CUDA graphs have pools of their own, which PyTorch counts even while they sleep.
        """
        if torch.cuda.get_allocator_backend() != "native":
            return None
        ours = (it for it in torch.cuda.memory_snapshot() if it["device"] == self._card.index)
        return list(filter(_is_in_default_pool, ours))


def _is_in_default_pool(segment: dict[str, Any]) -> bool:
    return tuple(segment["segment_pool_id"]) == (0, 0)


def _is_unsafe_under_limit(segment: dict[str, Any]) -> bool:
    """Whether it is in pieces, of which a free one could be as large as the limit.

    An allocator that runs short takes such a piece for a whole segment, and frees it. Other pools
    are filled once and then left alone, so only the pieces that are free now count there.
    """
    blocks, limit = segment["blocks"], _SPLIT_LIMIT_MIB * _MIB
    if _is_in_default_pool(segment):
        return len(blocks) > 1 and bool(segment["total_size"] >= limit)
    gaps = (block["size"] for block in blocks if block["state"] == "inactive")
    return len(blocks) > 1 and any(size >= limit for size in gaps)
