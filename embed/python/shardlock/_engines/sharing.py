"""Parts an engine from the actor's memory, where a loader has kept the tensors that it was sent.

Otherwise the engine's sleep would drop the actor's weights, and the actor's offload the engine's.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from .._torch.tensors import is_dense, pieces
from .access import Access
from .insides import model_in


@contextmanager
def kept_apart(access: Access, actor: list[Tensor]) -> Iterator[None]:
    """Memory that the two shared before the load is shared on purpose, and stays so."""
    if access.is_remote:
        yield
        return
    own = [piece for tensor in actor for piece in pieces(tensor) if is_dense(piece)]
    private = set(map(_address, own)) - set(map(_address, _tensors(model_in(access.engine))))
    private -= {None, 0}
    own_ids = set(map(id, own))
    try:
        yield
    finally:
        copies: dict[object, Tensor] = {}  # Tensors that the loader has tied stay tied.
        for tensor in _tensors(model_in(access.engine)):
            if _address(tensor) in private and id(tensor) not in own_ids:
                view = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
                if view not in copies:
                    copies[view] = tensor.detach().clone()
                tensor.data = copies[view]


def _tensors(model: nn.Module | None) -> list[Tensor]:
    tensors = [] if model is None else [*model.parameters(), *model.buffers()]
    return [piece for it in tensors for piece in pieces(it) if is_dense(piece) and piece.numel()]


def _address(tensor: Tensor) -> int | None:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # A subclass may have no storage of its own.
        return None
