"""An engine that a `Placement` has been given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._job import Model
from .._torch.engine import Engine
from ..errors import StaleKv
from .export import Export

Loader = Callable[[Iterable[tuple[str, Tensor]]], object]


@dataclass
class Rollout:
    spec: Model
    engine: Engine
    export: Export
    load_weights: Loader
    rewrites: int = 0  # The actor's count at the last sync.

    def sync(self, card: torch.device) -> None:
        tensors = self.export.tensors(card)
        self.load_weights(tensors)
        for _ in tensors:  # A loader that stops early would leave the other ranks in a gather.
            pass
        if self.engine.has_prefix_cache() and self.engine.outer.reset_prefix_cache() is False:
            raise StaleKv(
                f"sync {self.spec.serves} {self.spec.name}",
                f"`{self.spec.name}` would not reset its prefix cache",
                "finish or abort its requests before the end of each block",
            )
