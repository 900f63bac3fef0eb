"""Makes a tensor raise while its memory is unmapped, since a read of it would end the process.

Its class is then a subclass of its own, which lets through only the calls that touch no values.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._torch.tensors import is_dense, pieces, storage_id
from ..errors import NotResident

_HARMLESS = {"__get__", "__set__", "__delete__", "__hash__", "__len__", "detach", "requires_grad_"}
_HARMLESS |= {"size", "dim", "ndimension", "numel", "nelement", "element_size", "stride"}
_HARMLESS |= {"storage_offset", "data_ptr", "untyped_storage", "get_device", "_is_view"}
_HARMLESS |= {"is_contiguous", "is_floating_point", "is_complex", "is_inference", "is_conj"}
_HARMLESS |= {"is_neg", "register_hook", "register_post_accumulate_grad_hook"}
# These do not go through `__torch_function__`, at least for an `nn.Parameter`.
_READING_METHODS = ("__deepcopy__", "__reduce_ex__", "as_subclass")


class Absence:
    """The tensors of one part that raise for now."""

    def __init__(self, model: str, part: str) -> None:
        self._model, self._part = model, part
        self._classes: dict[type, type[Tensor]] = {}
        self._marked: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def mark(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._marked:
                if type(tensor) not in self._classes:
                    self._classes[type(tensor)] = self._absent_class(type(tensor))
                tensor.__class__ = self._classes[type(tensor)]
                self._marked[id(tensor)] = tensor

    def end(self) -> None:
        for tensor in list(self._marked.values()):
            if type(tensor) in self._classes.values():
                tensor.__class__ = type(tensor).__bases__[0]
        self._marked.clear()

    def _refusal(self, call: str) -> NotResident:
        message = f"`{self._model}.{self._part}` is offloaded, so its tensors have no memory"
        advice = f'use them in a block that names the model, such as `lock.save("{self._model}")`'
        return NotResident(call, message, advice)

    def _absent_class(self, plain: type[Tensor]) -> type[Tensor]:
        def refusing(name: str) -> Callable[..., Any]:
            def refuse(*_: object) -> None:
                raise self._refusal(name)

            return refuse

        def torch_function(
            _: type, func: Any, _types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if (name := getattr(func, "__name__", str(func))) not in _HARMLESS:
                raise self._refusal(name)
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **(kwargs or {}))
                if isinstance(result, Tensor) and is_dense(result) and _is_view_of(result, args[0]):
                    self.mark([result, *pieces(result)])
            return result

        members: dict[str, Any] = {name: refusing(name) for name in _READING_METHODS}
        members["__torch_function__"] = classmethod(torch_function)
        members["__repr__"] = lambda _: f"<a tensor of `{self._model}.{self._part}`, offloaded>"
        members |= {"__slots__": (), "__module__": plain.__module__}
        metaclass: Any = type(plain)
        absent: type[Tensor] = metaclass(plain.__name__, (plain,), members)
        return absent


def _is_view_of(view: Tensor, tensor: Tensor) -> bool:
    return not set(map(storage_id, pieces(tensor))).isdisjoint(map(storage_id, pieces(view)))
