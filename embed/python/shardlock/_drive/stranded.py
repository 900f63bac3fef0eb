"""GPU memory that an offload could not free, because something outside PyTorch has its address.

An array that was made through DLPack is the usual cause. It cannot be pointed at the host, and would
crash the process if its memory went. So that memory stays, and is charged, until the array is gone or
the part comes back. Meanwhile the bytes are in two places, which each block brings into step.
"""

import warnings
from dataclasses import dataclass

from torch import UntypedStorage

from .. import _native
from .._torch.digest import digests
from ..errors import InputError
from .aliases import users


@dataclass
class _Pair:
    card: UntypedStorage
    host: UntypedStorage
    digest: bytes  # Of both, when they were last the same.


class Stranded:
    """Those storages of one part."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._pairs: list[_Pair] = []

    @property
    def size(self) -> int:
        return sum(pair.card.nbytes() for pair in self._pairs)

    def add(self, held: list[tuple[UntypedStorage, UntypedStorage]]) -> None:
        """Each is a storage of the GPU, and its copy on the host."""
        self._pairs += [_Pair(card, host, *digests([host])) for card, host in held]

    def warn(self) -> None:
        if self.size:
            warnings.warn(
                f"{_native.show_size(self.size)} of `{self._name}` stays on the GPU after its "
                "offload, because something that shardlock cannot move views it, such as an array "
                "that was made through DLPack. It counts in the floor until you delete that.",
                RuntimeWarning,
                stacklevel=2,
            )

    def clear(self) -> None:
        self._pairs = []

    def reconcile(self) -> None:
        """Passes a write on to the other copy, and frees what nothing views any more."""
        for pair in self._pairs:
            before = pair.digest
            on_card, on_host = digests([pair.card, pair.host])
            if on_host != before:
                pair.card.copy_(pair.host)
                pair.digest = on_host
                if on_card not in (before, on_host):
                    raise InputError(
                        f"`{self._name}` was written on the host and also through an alias that "
                        "stayed on the GPU, whose write is now lost; write through such an alias "
                        f"only in a block that names `{self._name}`"
                    )
            elif on_card != before:
                pair.host.copy_(pair.card)
                pair.digest = on_card
        for pair in self._pairs:
            if not users(pair.card) and pair.card.resizable():
                pair.card.resize_(0)
        self._pairs = [pair for pair in self._pairs if pair.card.nbytes()]
