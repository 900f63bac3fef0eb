"""Makes `.cpu()` of an offloaded tensor a copy, as it would be if the tensor were on the GPU.

`best = {name: tensor.cpu() for name, tensor in model.state_dict().items()}` is meant as a snapshot,
and `model.state_dict()` is meant to follow the model. On the host, PyTorch gives the very same tensors
for both. So while a tensor is offloaded, its class is a subclass of its own, which tells them apart.
Its views get that mark too. Every call runs with the mark taken off, so no copy or pickle has it.
"""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .._torch.tensors import storage_id

# Each marked class, and the class that it stands for.
_PLAIN: dict[type, type[Tensor]] = {}
# The tensors that NumPy's arrays of offloaded memory keep, by id.
_UNDER_ARRAYS: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()
# `nn.Parameter` has its own, which do not go through `__torch_function__`.
_COPYING_METHODS = ("__deepcopy__", "__reduce_ex__", "__repr__")


def mark(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if type(tensor) not in _PLAIN:
            tensor.__class__ = _marked_class(type(tensor))


def unmark(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        plain = _PLAIN.get(type(tensor))
        # `nn.Parameter(tensor)` only sets this flag, if `tensor` is of a subclass.
        if plain is Tensor and vars(tensor).pop("_is_param", False):
            plain = nn.Parameter
        if plain is not None:
            tensor.__class__ = plain


def is_marked(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN


def is_under_array(tensor: Tensor) -> bool:
    return _UNDER_ARRAYS.get(id(tensor)) is tensor


@functools.cache
def _marked_class(plain: type[Tensor]) -> type[Tensor]:
    def torch_function(
        _cls: type, func: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call(func, args, kwargs or {})

    def method(name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: _call(getattr(plain, name), args, kwargs)

    members: dict[str, Any] = {name: method(name) for name in _COPYING_METHODS}
    members |= {"__torch_function__": classmethod(torch_function), "cpu": _cpu, "to": _to}
    members |= {"__slots__": (), "__module__": plain.__module__}
    # `torch.testing.assert_close` wants each tensor to be an instance of the other's class.
    checks = {"__instancecheck__": lambda _, instance: isinstance(instance, plain)}
    metaclass = type("Offloaded", (type(plain),), checks)
    marked: type[Tensor] = metaclass(plain.__name__, (plain,), members)
    _PLAIN[marked] = plain
    return marked


def _call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    marked = list(_marked_in((args, kwargs)))
    storages = set(map(storage_id, marked))
    unmark(marked)
    try:
        result = func(*args, **kwargs)
    finally:
        mark(marked)
    for leaf in tree_leaves(result):
        if issubclass(type(leaf), Tensor) and storage_id(leaf) in storages:
            mark([leaf])
        elif type(leaf).__name__ == "ndarray" and isinstance(leaf.base, Tensor):
            _UNDER_ARRAYS[id(leaf.base)] = leaf.base
    return result


def _cpu(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _apart(_call(_PLAIN[type(tensor)].cpu, (tensor, *args), kwargs), tensor)


def _to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = _call(_PLAIN[type(tensor)].to, (tensor, *args), kwargs)
    places = (*args[:1], kwargs.get("device"), kwargs.get("tensor"))
    names_device = any(isinstance(it, str | torch.device | Tensor) for it in places)
    return _apart(result, tensor) if names_device else result


def _apart(result: Tensor, tensor: Tensor) -> Tensor:
    """`module.cpu()` is no snapshot: it puts the result in the tensor's place."""
    if storage_id(result) != storage_id(tensor) or _is_in_module_apply():
        return result
    return result.clone()


def _is_in_module_apply() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_code is nn.Module._apply.__code__ for frame in islice(frames, 8))


def _marked_in(value: object) -> Iterator[Tensor]:
    if type(value) in _PLAIN:
        yield value  # type: ignore[misc]
    elif isinstance(value, dict):
        yield from _marked_in(list(value.values()))
    elif isinstance(value, slice):
        yield from _marked_in([value.start, value.stop, value.step])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _marked_in(item)
