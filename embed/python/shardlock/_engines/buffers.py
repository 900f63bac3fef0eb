"""Compares an engine's buffers with the actor's. It runs in the process that has the model.

A loader may leave out a constant, such as a mask. It has to write only the buffers that differ.
"""

from typing import Any

import torch
from torch import Tensor

from .insides import buffers_of, model_in


def differing(host: Any, sent: dict[str, Tensor]) -> list[str]:
    """`sent` is on the host. A buffer of another shape is in a layout of the engine's own."""
    model = model_in(host)
    assert model is not None
    held = {name: it for name, it in buffers_of(model).items() if name in sent and not it.is_meta}
    alike = (name for name in held if held[name].shape == sent[name].shape)
    return [name for name in alike if not _is_close(held[name].cpu(), sent[name])]


def _is_close(held: Tensor, sent: Tensor) -> bool:
    """Each side may have rounded the same constant to its own dtype."""
    floats = [it.dtype for it in (held, sent) if it.is_floating_point()]
    if not floats:
        return torch.equal(held, sent.to(held.dtype))
    coarsest = max(map(torch.finfo, floats), key=lambda it: it.eps)
    return torch.allclose(held.double(), sent.double(), coarsest.eps, coarsest.tiny, equal_nan=True)
