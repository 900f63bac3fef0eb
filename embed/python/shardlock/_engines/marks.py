"""Finds the parameters that a load has not written. It runs in the process that has the model.

The first element of each is replaced by a NaN with every bit set, which no training gives. One
that still has it afterwards was not loaded. This trusts no loader's report, and holds for whatever
layout a kernel wants, because a parameter that is repacked or quantised is rewritten whole.
"""

from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .insides import buffers_of, model_in, parameters_of

_MARK = 0xFF

_replaced: WeakKeyDictionary[nn.Module, dict[str, Tensor]] = WeakKeyDictionary()


def place(
    host: Any, optional: Collection[str], spared: Collection[int], buffers: Collection[str]
) -> None:
    """`spared` are the addresses of tensors that are the actor's too. `buffers` are marked as well."""
    model = model_in(host)
    assert model is not None
    replaced, firsts = {}, []
    chosen = {name: buffer for name, buffer in buffers_of(model).items() if name in buffers}
    for name, parameter in (parameters_of(model) | chosen).items():
        first = _first_element(parameter)
        if first is not None and name not in optional and first.data_ptr() not in spared:
            replaced[name] = first.to("cpu", copy=True)
            firsts.append(first)
    _replaced[model] = replaced
    for first in firsts:  # Only now, since two parameters may be views of one tensor.
        first.copy_(torch.full(first.shape, _MARK, dtype=torch.uint8))


def lift(host: Any) -> tuple[list[str], int]:
    """Undoes the marks that are left. Returns their parameters, and how many were placed."""
    model = model_in(host)
    assert model is not None
    replaced, left = _replaced.pop(model, {}), {}
    for name, parameter in (parameters_of(model) | buffers_of(model)).items():
        first = _first_element(parameter) if name in replaced else None
        if first is not None and set(first.tolist()) == {_MARK}:
            left[name] = first
    for name, first in left.items():
        first.copy_(replaced[name])
    return list(left), len(replaced)


def _first_element(parameter: Tensor) -> Tensor | None:
    """As bytes. Integers have no NaN, but a layer of them has scales that do."""
    is_plain = parameter.layout == torch.strided and not is_traceable_wrapper_subclass(parameter)
    has_values = parameter.numel() > 0 and not parameter.is_meta
    if not (is_plain and has_values and parameter.is_floating_point()):
        return None
    return parameter.data.as_strided((1,), (1,)).view(torch.uint8)
