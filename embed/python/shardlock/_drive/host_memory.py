"""Host buffers for offloads: whole pages, pinned at their exact size, on the GPU's NUMA node.

PyTorch's `pin_memory` would round a size up to a power of two, and never give the memory back.
"""

import ctypes
import mmap
import os
import platform
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import UntypedStorage

_PCI_DEVICES = Path("/sys/bus/pci/devices")
# Linux's numbers for `mbind`, which the C library does not wrap.
_MBIND = {"x86_64": 237, "aarch64": 235}
_MPOL_PREFERRED = 1


class _Pages(mmap.mmap):
    """They live as long as any tensor views them, and are unpinned before they are unmapped."""

    unpin: Callable[[], object] | None = None

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.unpin and not is_exiting():
            self.unpin()


def allocate(size: int, card: torch.device) -> UntypedStorage:
    if card.type != "cuda" or not size:
        return UntypedStorage(size, device="cpu")
    try:
        pages = _Pages(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"the host cannot give {size} bytes for an offload: {error}") from error
    buffer = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    # Pinning is quicker with large pages, where the system has them.
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    # No page exists until pinning touches it, so all of them follow this preference.
    _prefer_node(buffer, _numa_node(card))
    pages.unpin = _pin(buffer.data_ptr(), size, card)
    return buffer


def _pin(address: int, size: int, card: torch.device) -> Callable[[], None] | None:
    """Returns what unpins the memory, unless CUDA refused to pin it."""
    runtime, process = torch.cuda.cudart(), os.getpid()
    with torch.cuda.device(card):
        status = runtime.cudaHostRegister(address, size, 0)
    if int(status):
        _clear_last_error()
        warnings.warn(
            f"CUDA would not pin {size} bytes of host memory "
            f"({runtime.cudaGetErrorString(status)}), so shardlock's moves through them will be "
            "slower and will not overlap; check the host's free memory and `ulimit -l`",
            RuntimeWarning,
            stacklevel=2,
        )
        return None

    def unpin() -> None:
        # A forked child, such as a data loader's worker, must not call CUDA.
        if os.getpid() == process and int(runtime.cudaHostUnregister(address)):
            _clear_last_error()

    return unpin


def _clear_last_error() -> None:
    """The CUDA runtime keeps an error until it is read, and PyTorch reads it after each kernel."""
    # A lookup in PyTorch's extension also searches the runtime that it is linked to.
    with suppress(AttributeError, OSError):
        ctypes.CDLL(torch._C.__file__).cudaGetLastError()


def _numa_node(card: torch.device) -> int | None:
    gpu: Any = torch.cuda.get_device_properties(card)
    try:
        address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        node = int((_PCI_DEVICES / address / "numa_node").read_text())
    except (AttributeError, OSError, ValueError):
        return None
    return node if node >= 0 else None


def _prefer_node(buffer: UntypedStorage, node: int | None) -> None:
    """It is only a preference, so a refusal, as in many containers, is ignored."""
    call = _MBIND.get(platform.machine())
    if node is None or call is None:
        return
    word, bit = divmod(node, 64)
    mask = (ctypes.c_uint64 * (word + 1))()
    mask[word] = 1 << bit
    # The kernel reads one bit fewer than it is told to.
    bits = 64 * len(mask) + 1
    arguments = [buffer.data_ptr(), buffer.nbytes(), _MPOL_PREFERRED, ctypes.addressof(mask), bits]
    ctypes.CDLL(None).syscall(*map(ctypes.c_ulong, [call, *arguments, 0]))
