"""Makes `.cpu()` of an offloaded tensor a copy, as it would be if the tensor were on the GPU.

`best = {name: tensor.cpu() for name, tensor in model.state_dict().items()}` is meant as a snapshot,
and `model.state_dict()` is meant to follow the model. On the host, PyTorch gives the very same tensors
for both. So while a tensor is offloaded, its class is a subclass of its own, which tells them apart.
Its views get that mark too. Every call runs with the mark taken off, so no copy or pickle has it.

`tensor.to(tensor.device)` would be no copy on the GPU, though it names the host here. So the `device`
of a marked tensor is one particular object, which `to` knows by its identity.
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

from .._torch.tensors import storage_id

# Each marked class, and the class that it stands for.
_PLAIN: dict[type, type[Tensor]] = {}
# Those for tensors that have left a real GPU. The CPU may stand in for one.
_FROM_GPU: set[type] = set()
# The tensors that NumPy's arrays of offloaded memory keep, by id.
_UNDER_ARRAYS: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()
# `nn.Parameter` has its own, which do not go through `__torch_function__`.
_COPYING_METHODS = ("__deepcopy__", "__reduce_ex__", "__repr__")
_OWN_DEVICE = torch.device("cpu")


def mark(tensors: Iterable[Tensor], is_from_gpu: bool) -> None:
    for tensor in tensors:
        if type(tensor) not in _PLAIN:
            tensor.__class__ = _marked_class(type(tensor), is_from_gpu)


def unmark(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if plain := _PLAIN.get(type(tensor)):
            tensor.__class__ = plain
            # `nn.Parameter(tensor)` only sets this flag, if `tensor` is of a subclass.
            if (
                plain in (Tensor, nn.Parameter)
                and "_is_param" in vars(tensor)
                and not tensor._is_view()
            ):
                del vars(tensor)["_is_param"]
                tensor.__class__ = nn.Parameter


def is_marked(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN


def is_under_array(tensor: Tensor) -> bool:
    return _UNDER_ARRAYS.get(id(tensor)) is tensor


@functools.cache
def _marked_class(plain: type[Tensor], is_from_gpu: bool) -> type[Tensor]:
    def method(name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: _call(getattr(plain, name), args, kwargs)

    members: dict[str, Any] = {name: method(name) for name in _COPYING_METHODS}
    members |= {"__torch_function__": classmethod(_torch_function)}
    members |= {"__slots__": (), "__module__": plain.__module__}
    # `torch.testing.assert_close` wants each tensor to be an instance of the other's class.
    checks = {"__instancecheck__": lambda _, instance: isinstance(instance, plain)}
    metaclass = type("Offloaded", (type(plain),), checks)
    marked: type[Tensor] = metaclass(plain.__name__, (plain,), members)
    _PLAIN[marked] = plain
    if is_from_gpu:
        _FROM_GPU.add(marked)
    return marked


def _torch_function(_: type, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    result = _call(func, args, kwargs or {})
    if isinstance(result, torch.device) and result == _OWN_DEVICE:
        return _OWN_DEVICE
    if func is Tensor.detach and sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
        # It takes a marked parameter for a subclass, which must give its own class back.
        result.__class__ = (
            type(args[0]) if _PLAIN.get(type(args[0])) is nn.Parameter else type(result)
        )
    if func is Tensor.numpy and kwargs and kwargs.get("force"):
        return result.copy()
    is_to_host = func is Tensor.cpu or (func is Tensor.to and _changes_device(args, kwargs or {}))
    # `module.cpu()` takes no snapshot: it puts the result in the tensor's place.
    if is_to_host and storage_id(result) == storage_id(args[0]) and not _is_in_module_apply():
        return result.clone()
    return result


def _call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    marked = list(_marked_in((args, kwargs)))
    storages = set(map(storage_id, marked))
    is_from_gpu = not _FROM_GPU.isdisjoint(map(type, marked))
    unmark(marked)
    try:
        result = func(*args, **kwargs)
    finally:
        mark(marked, is_from_gpu)
    for leaf in result if isinstance(result, list | tuple) else [result]:
        if issubclass(type(leaf), Tensor) and storage_id(leaf) in storages:
            mark([leaf], is_from_gpu)
        elif type(leaf).__name__ == "ndarray" and isinstance(leaf.base, Tensor):
            _UNDER_ARRAYS[id(leaf.base)] = leaf.base
    return result


def _changes_device(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call of `to` would, if the offloaded tensors in it were on the GPU."""
    place = args[1] if len(args) > 1 else kwargs.get("device", kwargs.get("tensor"))
    if isinstance(place, Tensor):
        # Where the CPU stands in for the GPU, a tensor with no mark is on that GPU too.
        return (type(place) in _FROM_GPU) != (type(args[0]) in _FROM_GPU)
    return isinstance(place, str | torch.device) and place is not _OWN_DEVICE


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
