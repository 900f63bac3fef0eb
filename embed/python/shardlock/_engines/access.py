"""Calls an engine and waits for the result, whether it is an object here or a Ray actor."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from torch import Tensor

from ..errors import InputError
from .insides import reach
from .loops import Loop, Waiter

Result = TypeVar("Result")
Weights = Iterable[tuple[str, Tensor]]


class Access:
    """To an object in this process. Its methods may be coroutines."""

    is_remote = False

    def __init__(self, name: str, engine: Any, waiter: Waiter) -> None:
        self.name, self.engine, self._waiter = name, engine, waiter

    @property
    def shared_id(self) -> int:
        """The same on all ranks that were given this very engine, or zero if only one can have it."""
        return 0

    def has(self, method: str) -> bool:
        return callable(getattr(self.engine, method, None))

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.run(getattr(self.engine, method), *args, **kwargs)

    def run(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        started = function.remote if is_ray_method(function) else function
        return self.wait(started(*args, **kwargs))

    def inside(self, function: Callable[..., Result], *args: Any) -> Result:
        """Runs `function(engine, *args)` in the engine's own process."""
        return function(self.engine, *args)

    def portable(self, weights: Weights) -> Weights:
        """The weights in a form that can be passed to the engine's process."""
        return weights

    def wait(self, result: Any) -> Any:
        """A call has only begun if it returns a coroutine, a future or references of Ray's."""
        if is_ray_reference(result):
            return sys.modules["ray"].get(result)
        if isinstance(result, Future):
            return self.wait(result.result())
        if inspect.isawaitable(result):
            return self.wait(self._waiter.wait(result))
        if isinstance(result, list):
            return [self.wait(item) for item in result]
        return result


class RayAccess(Access):
    is_remote = True

    def __init__(self, name: str, engine: Any, waiter: Waiter) -> None:
        super().__init__(name, engine, waiter)
        try:
            self.inside(_answer)
        except Exception as error:
            raise InputError(
                f"the Ray actor of `{name}` has to be alive and able to import shardlock: {error}"
            ) from error

    @property
    def shared_id(self) -> int:
        return hash(int(self.engine._actor_id.hex(), 16)) or 1

    def inside(self, function: Callable[..., Result], *args: Any) -> Result:
        result: Result = self.call("__ray_call__", _in_actor, function, *args)
        return result

    def portable(self, weights: Weights) -> Weights:
        return through_ray(weights)


def access_to(name: str, engine: Any, loop: Loop | None, timeout: float) -> Access:
    if isinstance(engine, type) or _is_ray_type(engine, "actor.ActorClass"):
        raise InputError(f"`{name}` is a class; pass the engine, or the handle of its Ray actor")
    kind = RayAccess if _is_ray_type(engine, "actor.ActorHandle") else Access
    return kind(name, engine, Waiter(name, engine, loop, timeout))


def through_ray(weights: Weights) -> Weights:
    """Puts the weights in Ray's object store, from which the receiver takes one at a time."""
    ray = sys.modules["ray"]
    return map(ray.get, [ray.put((name, on_host(tensor))) for name, tensor in weights])


def on_host(tensor: Tensor) -> Tensor:
    """A copy, because the pickle of a view would carry all of its storage."""
    return tensor.to("cpu", copy=True)


def is_ray_method(function: Any) -> bool:
    return {"remote", "options"} <= set(dir(function))


def is_ray_reference(result: Any) -> bool:
    return _is_ray_type(result, "ObjectRef")


def _is_ray_type(thing: Any, name: str) -> bool:
    """Whoever has made one has imported Ray."""
    kind = reach(sys.modules.get("ray"), name)
    return isinstance(kind, type) and isinstance(thing, kind)


def _in_actor(engine: Any, function: Callable[..., Result], *args: Any) -> Result:
    if threading.current_thread() is threading.main_thread():
        return function(engine, *args)
    # An actor with coroutines runs this on a stack of 256 KiB, which PyTorch could overflow.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, engine, *args).result()


def _answer(_engine: Any) -> None:
    pass
