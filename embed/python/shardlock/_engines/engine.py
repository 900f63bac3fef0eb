"""What a `Placement` and a `Guard` need of every kind of engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor

from .._job import Model, count, size
from .._native import LAG_MAX
from ..errors import InputError
from . import insides
from .access import Access, Weights
from .insides import Contents
from .names import family

Result = TypeVar("Result")

# The tag of each part, in vLLM and in SGLang.
TAGS = {"weights": "weights", "kv": "kv_cache"}
BUCKET_BYTES = 64 * 2**20


class LoadRefused(Exception):
    """The engine has reported that it did not take some weights."""


class Engine(ABC):
    def __init__(self, access: Access) -> None:
        self.name, self.access = access.name, access
        # `None` while its model is out of reach.
        self.contents: Contents | None = access.inside(insides.survey)

    def describe(
        self, serves: str, weights: str | int | None, kv: str | int | None, max_lag: int
    ) -> Model:
        """Sizes that are not given are those that it has told, or else are zero."""
        model = Model(self.name, "rollout", serves=serves)
        model.max_lag = count("max_lag", max_lag, most=LAG_MAX)
        weights_bytes, kv_bytes = self.sizes()
        model.weights = (weights_bytes if weights is None else size("weights", weights),) * 2
        model.kv = kv_bytes if kv is None else size("kv", kv)
        return model

    def on_models(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        """Runs `function(host, *args)` beside the model, on each GPU that the engine has."""
        return [self.access.inside(function, *args)]

    def checkpoint_names(self) -> set[str]:
        """What it was started with, for an engine whose parameters cannot be seen."""
        return set()

    def require_present(self, method: str) -> None:
        if not self.access.has(method):
            raise InputError(f"`{self.name}` has no `{method}`, so it cannot be an engine")

    def require(self, method: str, *args: str, keys: tuple[str, ...] = ()) -> None:
        """Refuses an engine that could not take this call, with arguments of these names."""
        self.require_present(method)
        if reason := self.access.inside(insides.obstacle_in, method, args, keys):
            raise InputError(f"`{method}` of `{self.name}` {reason}")

    @abstractmethod
    def take_charge(self, needs_loader: bool, needs_sizes: bool) -> None:
        """Refuses an engine that a `Placement` could not drive, and asks it what it holds."""

    @abstractmethod
    def sizes(self) -> tuple[int, int]:
        """Of its weights and its KV pool on one GPU, or zero where that is unknown."""

    @abstractmethod
    def asleep(self) -> list[str]:
        """The parts that are asleep, as far as the engine tells."""

    @abstractmethod
    def has_dummy_weights(self) -> bool: ...

    @abstractmethod
    def has_prefix_cache(self) -> bool: ...

    @abstractmethod
    def sleep_level(self, wanted: int) -> int:
        """The level that it would really sleep at: 1 keeps its weights on the host, and 2 does not."""

    @abstractmethod
    def sleep(self, level: int) -> None: ...

    @abstractmethod
    def wake(self, parts: list[str]) -> None: ...

    @abstractmethod
    def load(self, weights: Weights) -> list[str]:
        """Returns the parameters that it is known to have filled only in part."""

    @abstractmethod
    def reset_prefix_cache(self) -> bool:
        """Returns whether it has."""


def buckets(weights: Weights) -> Iterator[list[tuple[str, Tensor]]]:
    """Lists of about `BUCKET_BYTES`. Sibling layers stay together, as an engine may join them."""
    bucket: list[tuple[str, Tensor]] = []
    held = 0
    for name, tensor in weights:
        if held >= BUCKET_BYTES and family(name) != family(bucket[-1][0]):
            yield bucket
            bucket, held = [], 0
        bucket.append((name, tensor))
        held += tensor.nbytes
    if bucket:
        yield bucket
