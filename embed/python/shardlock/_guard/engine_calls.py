"""Intercepts calls on an engine: plain ones, coroutines, and `.remote` on a Ray actor's handle."""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import CoroutineType, SimpleNamespace
from typing import Any

from .._engines.access import is_ray_method
from .patches import Patches

FAILED = object()  # The result of a call that has raised.


@dataclass(slots=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The engine's calls make each other, and while this is set, those are not the trainer's.
    hides_others: bool = True

    def get(self, position: int, name: str, default: Any = None) -> Any:
        """An argument, or a field of the request in which SGLang's coroutines take theirs."""
        if name in self.kwargs:
            return self.kwargs[name]
        request = self.args[0] if self.args else self.kwargs.get("obj")
        if hasattr(request, name):
            return getattr(request, name)
        return self.args[position] if position < len(self.args) else default


# Takes the call's result. For a Ray actor that is a reference, given as soon as the call is sent.
After = Callable[[Any], None]
# Runs just before the call would take effect, and may raise to stop it.
Before = Callable[[Call], After | None]


class Interceptor:
    def __init__(self, explain: Callable[[BaseException], None]) -> None:
        self._explain = explain
        # Each thread and task has its own, so that one's call does not hide another's.
        self._open: ContextVar[Call | None] = ContextVar("open_call", default=None)
        # Awaited before the first coroutine, for what only a coroutine can ask the engine.
        self.prelude: Callable[[], Awaitable[None]] | None = None

    def install(self, patches: Patches, owner: Any, calls: Mapping[str, Before]) -> None:
        for name, before in calls.items():
            original = getattr(owner, name, None)
            if is_ray_method(original):
                self._install_remote(patches, owner, name, before)
            elif inspect.isasyncgenfunction(original):
                patches.wrap(owner, name, functools.partial(self._stream, before))
            elif inspect.iscoroutinefunction(original):
                patches.wrap(owner, name, functools.partial(self._coroutine, before))
                if mark := getattr(inspect, "markcoroutinefunction", None):  # From Python 3.12.
                    mark(getattr(owner, name))
            elif callable(original):
                patches.wrap(owner, name, functools.partial(self._plain, before))

    def _install_remote(self, patches: Patches, handle: Any, name: str, before: Before) -> None:
        method = getattr(handle, name)

        def watched(remote: Any) -> Any:
            return functools.partial(self._plain, before, remote) if patches.is_active else remote

        def options(**chosen: Any) -> Any:
            variant = method.options(**chosen)
            return SimpleNamespace(remote=watched(variant.remote), bind=variant.bind)

        patches.wrap(handle, name, lambda original, *args, **kwargs: original(*args, **kwargs))
        wrapper = getattr(handle, name)
        wrapper.remote = lambda *args, **kwargs: watched(method.remote)(*args, **kwargs)
        wrapper.options, wrapper.bind = options, method.bind

    def _plain(self, before: Before, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A trainer may call the loader for every tensor, so this is kept lean."""
        if self._is_hidden():
            return original(*args, **kwargs)
        call = Call(args, kwargs)
        after = before(call)
        token = self._open.set(call)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            self._fail(error, after)
            raise
        finally:
            call.hides_others = False  # A task that it has started inherits it, and outlives it.
            self._open.reset(token)
        if type(result) is CoroutineType:  # As from a coroutine function under a plain decorator.
            return self._finish(Call(args, kwargs), after, result)
        if after:
            after(result)
        return result

    async def _coroutine(self, before: Before, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_hidden():
            return await original(*args, **kwargs)
        await self._begin()
        call = Call(args, kwargs)
        return await self._finish(call, before(call), original(*args, **kwargs))

    async def _stream(
        self, before: Before, original: Any, /, *args: Any, **kwargs: Any
    ) -> AsyncIterator[Any]:
        """Only generation streams, and nothing is left to record after it."""
        if not self._is_hidden():
            await self._begin()
            before(Call(args, kwargs))
        async with contextlib.aclosing(original(*args, **kwargs)) as outputs:
            async for output in outputs:
                yield output

    async def _begin(self) -> None:
        if self.prelude:
            await self.prelude()
            self.prelude = None

    async def _finish(self, call: Call, after: After | None, coroutine: Awaitable[Any]) -> Any:
        token = self._open.set(call)
        try:
            result = await coroutine
        except BaseException as error:
            self._fail(error, after)
            raise
        finally:
            call.hides_others = False
            with contextlib.suppress(ValueError):  # A coroutine that is collected has no context.
                self._open.reset(token)
        if after:
            after(result)
        return result

    def _is_hidden(self) -> bool:
        call = self._open.get()
        return call is not None and call.hides_others

    def _fail(self, error: BaseException, after: After | None) -> None:
        self._explain(error)
        if after:
            after(FAILED)
