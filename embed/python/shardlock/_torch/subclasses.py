"""Which tensors can move, and how a subclass that wraps other tensors follows them."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ..errors import InputError
from .tensors import contents, is_wrapper, local, pieces


def refuse_unmovable(name: str, tensors: Iterable[Tensor]) -> None:
    for piece in (piece for tensor in tensors for piece in pieces(tensor)):
        if problem := _why_unmovable(piece):
            raise InputError(f"shardlock cannot move `{name}`, which has {problem}")


def follow_pieces(tensors: Iterable[Tensor]) -> None:
    """A wrapper that was made on the host still says so, after its pieces have gone to the GPU."""
    for wrapper in filter(is_wrapper, map(local, tensors)):
        follow_pieces(contents(wrapper).values())
        devices = [piece.device for piece in pieces(wrapper)]
        if devices and wrapper.device not in devices:
            # This takes only the new wrapper's description, and keeps what the old one holds.
            wrapper.data = Tensor._make_wrapper_subclass(
                type(wrapper),
                wrapper.shape,
                wrapper.stride(),
                wrapper.storage_offset(),
                dtype=wrapper.dtype,
                device=devices[0],
            )


def cloned(tensor: Tensor) -> Tensor:
    """Not every subclass has a `clone` of its own."""
    if not is_wrapper(tensor):
        return tensor.clone()
    wrapper: Any = tensor
    names, context = wrapper.__tensor_flatten__()
    inner = {name: getattr(wrapper, name) for name in names}
    inner |= {name: cloned(one) for name, one in contents(wrapper).items()}
    twin: Tensor = wrapper.__tensor_unflatten__(inner, context, wrapper.shape, wrapper.stride())
    return twin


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
