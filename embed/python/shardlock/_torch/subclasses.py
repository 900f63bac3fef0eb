"""Which tensors can move, and how a subclass that wraps other tensors follows them."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ..errors import InputError
from .tensors import is_wrapper, local, pieces


def refuse_unmovable(name: str, tensors: Iterable[Tensor]) -> None:
    for piece in (piece for tensor in tensors for piece in pieces(tensor)):
        if problem := _why_unmovable(piece):
            raise InputError(f"shardlock cannot move `{name}`, which has {problem}")


def follow_pieces(tensors: Iterable[Tensor]) -> None:
    """A wrapper that was made on the host still says so, after its pieces have gone to the GPU."""
    for tensor in filter(is_wrapper, map(local, tensors)):
        wrapper: Any = tensor
        names, context = wrapper.__tensor_flatten__()
        inner = {name: getattr(wrapper, name) for name in names}
        follow_pieces(it for it in inner.values() if isinstance(it, Tensor))
        devices = {piece.device for piece in pieces(wrapper)}
        if devices and wrapper.device not in devices:
            rebuild = type(wrapper).__tensor_unflatten__
            wrapper.data = rebuild(inner, context, wrapper.shape, wrapper.stride())


def _why_unmovable(piece: Tensor) -> str | None:
    if piece.is_sparse or piece.is_sparse_csr or piece.is_nested or piece.is_mkldnn:
        return "a sparse, nested or MKL-DNN tensor; make it dense, or keep it outside the module"
    if piece.is_quantized:
        return f"a tensor of {piece.dtype}; quantise with torchao instead"
    try:
        piece.untyped_storage().data_ptr()
    except RuntimeError:
        return (
            f"a `{type(piece).__name__}`, which does not say where its memory is; give that class "
            "`__tensor_flatten__` and `__tensor_unflatten__`"
        )
    return None
