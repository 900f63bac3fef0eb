"""Digests of storages, which change whatever wrote to the bytes.

Version counters miss a write through `.data`, a functional `batch_norm` and a custom kernel. A plain
sum of the bytes misses two values that trade places, and changes that cancel.

So a storage is cut into rows of 32-bit words. Each word is multiplied by a random 64-bit key for its
position, and each row is summed modulo 2**64. Two different words differ by less than 2**32, so for
any given change to a row, at most one key in 2**33 leaves its sum as it was. The host then hashes the
sums in their order. It is all integer arithmetic, so a GPU and the host get the same digest.
"""

import functools
import hashlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import _disable_current_modes

_ROW_WORDS = 2**16
# How many rows are multiplied at once. Their products are the working memory: 32 MiB on a GPU,
# where each kernel must be worth its launch, and on the host little enough to stay in the cache.
_GPU_ROWS = 64
_HOST_ROWS_PER_THREAD = 2
_HOST = torch.device("cpu")


def digests(storages: Sequence[UntypedStorage]) -> list[bytes]:
    """One for each storage. On a GPU it reads on the current stream, and waits for that."""
    found: dict[int, bytes] = {}
    # The trainer's modes have no business with this, and neither has a block's meter on the CPU.
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode():
        for device in {storage.device for storage in storages}:
            here = {id(it): it for it in storages if it.device == device}
            summed = _digests_on(device if can_compute(device) else _HOST, list(here.values()))
            found.update(zip(here, summed, strict=True))
    return [found[id(storage)] for storage in storages]


@functools.cache
def can_compute(device: torch.device) -> bool:
    """Whether its kernels get a known digest right. A stand-in for CUDA may only copy."""
    if device == _HOST:
        return True
    sample = _keys()[:64].view(torch.uint8)[:-1].clone()
    there = _digests_on(device, [sample.to(device).untyped_storage()])
    return there == _digests_on(_HOST, [sample.untyped_storage()])


@functools.cache
def _keys() -> Tensor:
    random_bytes = bytearray(hashlib.shake_128(b"shardlock").digest(8 * _ROW_WORDS))
    return torch.frombuffer(random_bytes, dtype=torch.int64)


def _digests_on(device: torch.device, storages: list[UntypedStorage]) -> list[bytes]:
    """Does the arithmetic on `device`, to which it copies one block at a time if it must."""
    rows = _HOST_ROWS_PER_THREAD * torch.get_num_threads() if device == _HOST else _GPU_ROWS
    blocks = [list(_blocks(storage, rows)) for storage in storages]
    heights = [sum(map(len, some)) for some in blocks]
    if not any(heights):
        return [_hash(storage, b"") for storage in storages]
    largest = max(block.numel() for some in blocks for block in some)
    keys = _keys()[:largest].to(device)
    scratch = torch.empty(largest, dtype=torch.int64, device=device)
    sums = torch.empty(sum(heights), dtype=torch.int64, device=device)
    row = 0
    for block in (block for some in blocks for block in some):
        height, width = block.shape
        products = scratch[: height * width].view(height, width)
        if device == _HOST:  # Its kernels would allocate a copy to widen the words.
            products.copy_(block.to(device)).mul_(keys[:width])
        else:
            torch.mul(block, keys[:width], out=products)
        torch.sum(products, dim=1, out=sums[row : row + height])
        row += height
    fetched = bytearray(sums.nbytes)
    torch.frombuffer(fetched, dtype=torch.int64).copy_(sums)
    results, start = [], 0
    for storage, height in zip(storages, heights, strict=True):
        results.append(_hash(storage, bytes(fetched[start : start + 8 * height])))
        start += 8 * height
    return results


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
