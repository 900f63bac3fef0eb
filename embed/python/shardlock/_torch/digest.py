"""Digests of storages, which change whatever wrote to the bytes.

Version counters miss a write through `.data`, a functional `batch_norm` and a custom kernel. A plain
sum of the bytes misses two values that trade places, and changes that cancel.

So a storage is cut into rows of 32-bit words. Each word is multiplied by a pseudo-random 64-bit key for its
position, and each row is summed modulo 2**64. Two different words differ by less than 2**32, so for
any given change to a row, at most one key in 2**33 leaves its sum as it was. The host then hashes the
sums in their order. It is all integer arithmetic, so a GPU and the host get the same digest.
"""

import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import _disable_current_modes

_ROW_WORDS = 2**16
# How many rows are multiplied at once. Their products are the working memory: 32 MiB on a GPU,
# where each kernel must be worth its launch, and on the host little enough to stay in the cache.
_GPU_ROWS = 64
_HOST_ROWS_PER_THREAD = 2
_HOST = torch.device("cpu")

# By a storage's `_cdata`, the event after the copy that fills it.
Arrivals = Mapping[int, torch.cuda.Event] | None


def digests(
    storages: Sequence[UntypedStorage], arrivals: Arrivals = None, gpu: torch.device | None = None
) -> list[bytes]:
    """One for each storage. On a GPU it reads on the current stream, and waits for that.

    With `arrivals`, it reads each storage as soon as that is there, while later ones are on their way.
    With `gpu`, it sends those of the host there a block at a time, which is quicker than a CPU.
    """
    found: dict[int, bytes] = {}
    # The trainer's modes have no business with this, and neither has a block's meter on the CPU.
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode():
        for device in {storage.device for storage in storages}:
            here = {id(it): it for it in storages if it.device == device}
            worker = gpu if gpu and device == _HOST else device
            worker = worker if can_compute(worker) else _HOST
            found.update(zip(here, _digests_on(worker, [*here.values()], arrivals), strict=True))
    return [found[id(storage)] for storage in storages]


@functools.cache
def can_compute(device: torch.device) -> bool:
    """Whether its kernels get a known digest right. A stand-in for CUDA may only copy."""
    if device == _HOST:
        return True
    sample = _keys(64, _HOST).view(torch.uint8)[:-1].clone()
    there = _digests_on(device, [sample.to(device).untyped_storage()])
    return there == _digests_on(_HOST, [sample.untyped_storage()])


def _keys(count: int, device: torch.device) -> Tensor:
    """SplitMix64's numbers. They are made on `device`, since a copy would queue behind an onload."""
    keys = torch.arange(1, count + 1, device=device).mul_(0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in (
        (30, 0xBF58476D1CE4E5B9 - 2**64),
        (27, 0x94D049BB133111EB - 2**64),
        (31, 1),
    ):
        # The mask makes it a shift of unsigned numbers.
        keys.bitwise_xor_((keys >> shift) & (2 ** (64 - shift) - 1)).mul_(factor)
    return keys


def _digests_on(
    device: torch.device, storages: list[UntypedStorage], arrivals: Arrivals = None
) -> list[bytes]:
    """Does the arithmetic on `device`, to which it copies one block at a time if it must."""
    rows = _HOST_ROWS_PER_THREAD * torch.get_num_threads() if device == _HOST else _GPU_ROWS
    blocks = [list(_blocks(storage, rows)) for storage in storages]
    heights = [sum(map(len, some)) for some in blocks]
    if not any(heights):
        return [_hash(storage, b"") for storage in storages]
    largest = max(block.numel() for some in blocks for block in some)
    keys = _keys(min(largest, _ROW_WORDS), device)
    scratch = torch.empty(largest, dtype=torch.int64, device=device)
    sums = torch.empty(sum(heights), dtype=torch.int64, device=device)
    row = 0
    for storage, some in zip(storages, blocks, strict=True):
        if arrivals:
            torch.cuda.current_stream(storage.device).wait_event(arrivals[storage._cdata])
        for block in some:
            _sum_rows(block.to(device), keys, scratch, sums[row : row + len(block)])
            row += len(block)
    fetched = bytearray(sums.nbytes)
    torch.frombuffer(fetched, dtype=torch.int64).copy_(sums)
    results, start = [], 0
    for storage, height in zip(storages, heights, strict=True):
        results.append(_hash(storage, bytes(fetched[start : start + 8 * height])))
        start += 8 * height
    return results


def _sum_rows(block: Tensor, keys: Tensor, scratch: Tensor, sums: Tensor) -> None:
    products, keys = scratch[: block.numel()].view(block.shape), keys[: block.shape[1]]
    if block.is_cpu:  # Its kernel would allocate a copy to widen the words.
        products.copy_(block).mul_(keys)
    else:
        torch.mul(block, keys, out=products)
    torch.sum(products, dim=1, out=sums)


def _blocks(storage: UntypedStorage, rows: int) -> Iterator[Tensor]:
    """Whole rows, then a shorter row, then the bytes that do not make a word."""
    everything = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    word_bytes = len(everything) - len(everything) % 4
    words = everything[:word_bytes].view(torch.int32)
    row_words = len(words) - len(words) % _ROW_WORDS
    if row_words:
        yield from words[:row_words].view(-1, _ROW_WORDS).split(rows)
    for rest in (words[row_words:], everything[word_bytes:]):
        if len(rest):
            yield rest[None]


def _hash(storage: UntypedStorage, sums: bytes) -> bytes:
    return hashlib.blake2b(storage.nbytes().to_bytes(8, "little") + sums, digest_size=16).digest()
