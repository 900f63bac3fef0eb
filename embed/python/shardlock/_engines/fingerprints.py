"""Compares an engine's weights with the actor's, exactly, and with no copy of either.

An engine joins, transposes and pads tensors. So each element's bits are hashed, with zero going to
zero, and the hashes are summed: a total that no such rearrangement changes.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .access import Weights
from .insides import Contents, model_in, parameters_of, plain, worker_in

_CHUNK_ELEMENTS = 2**22
_ODD_MULTIPLIER = 0x45D9F3B


class Fingerprint(NamedTuple):
    shape: tuple[int, ...]
    values: int
    order: int  # This also depends on where each value is. It is zero for vLLM, which moves them.


Fingerprints = dict[str, Fingerprint]


def recording(weights: Weights, held: Contents, into: Fingerprints) -> Iterator[tuple[str, Tensor]]:
    """Passes the weights on, and notes each as the engine should come to hold it."""
    dtypes = held.buffers | held.parameters
    [(usual, _)] = Counter(held.parameters.values()).most_common(1)
    firsts = held.first_names()
    for name, tensor in weights:
        own = firsts.get(name, name)
        into[own] = _fingerprint(tensor, dtypes.get(own, usual), not held.is_worker)
        yield name, tensor


def of_engine(host: Any, sent: Collection[str]) -> Fingerprints:
    model = model_in(host)
    assert model is not None
    buffers = {plain(name): it for name, it in model.named_buffers() if plain(name) in sent}
    tensors = parameters_of(model) | buffers
    is_ordered = worker_in(host) is None
    return {name: _fingerprint(it.data, it.dtype, is_ordered) for name, it in tensors.items()}


def differences(sent: Fingerprints, held: Fingerprints) -> list[str]:
    """The engine's tensors that differ, or for those that it joins, the ones that may."""
    shared = [name for name in held if name in sent]
    wrong = [name for name in shared if sent[name].values != held[name].values]
    alike = (name for name in shared if sent[name].shape == held[name].shape)
    wrong += [name for name in alike if name not in wrong and sent[name] != held[name]]
    joined = [name for name in held if name not in sent]
    if wrong or not joined:
        return wrong
    excess: Counter[str] = Counter()
    for name in joined:
        excess[_layer(name)] += held[name].values
    for name in sent.keys() - held.keys():
        excess[_layer(name)] -= sent[name].values
    if sum(excess.values()) == 0:
        return []
    return [name for name in joined if excess[_layer(name)]] or joined


def _layer(name: str) -> str:
    return next((word for word in name.split(".") if word.isdigit()), "")


def _fingerprint(tensor: Tensor, dtype: torch.dtype, is_ordered: bool) -> Fingerprint:
    sums = torch.zeros(2, dtype=torch.int64, device=tensor.device)
    for index, chunk in enumerate(tensor.reshape(-1).split(_CHUNK_ELEMENTS)):
        hashes = chunk.to(dtype).float().contiguous().view(torch.int32) * _ODD_MULTIPLIER
        hashes ^= hashes >> 15
        sums[0] += hashes.sum()
        if is_ordered:
            first = index * _CHUNK_ELEMENTS + 1
            sums[1] += (hashes * torch.arange(first, first + len(chunk), device=chunk.device)).sum()
    return Fingerprint(tuple(tensor.shape), *sums.tolist())
