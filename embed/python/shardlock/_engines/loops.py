"""Waits for an engine's coroutines from code that is not itself a coroutine.

An engine such as vLLM's `AsyncLLM` has tasks in one event loop, and only answers in that loop. So
its coroutines go to that loop: they are handed over if it runs in another thread, and it is run for
them if it is idle. If it runs in this very thread, waiting would stop it for good, which is refused.
"""

import asyncio
import inspect
import threading
import weakref
from collections.abc import Awaitable
from concurrent.futures import Future, wait
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from torch import nn

from ..errors import InputError

Loop = asyncio.AbstractEventLoop

# The loop of the `async with` on whose behalf this thread is working.
caller_loop: ContextVar[Loop | None] = ContextVar("caller_loop", default=None)

# Enough for a wrapper of an `AsyncLLM`, whose client keeps a task among its resources.
_DEPTH_MAX = 4
_ADVICE = (
    "enter blocks with `async with`, and make other calls as `await asyncio.to_thread(lock.vacate)`"
)


class Waiter:
    def __init__(self, name: str, engine: Any, loop: Loop | None, timeout: float) -> None:
        if loop is not None and not isinstance(loop, Loop):
            raise InputError(f"`loop` must be an asyncio event loop, not {type(loop).__name__}")
        self._name, self._engine, self._given, self._timeout = name, engine, loop, timeout
        self._own: Loop | None = None

    def wait(self, awaitable: Awaitable[Any]) -> Any:
        try:
            loop = self._choose_loop()
        except InputError:
            if inspect.iscoroutine(awaitable):
                awaitable.close()
            raise
        if loop.is_running():
            return asyncio.run_coroutine_threadsafe(_result(awaitable), loop).result()
        if _running_loop() is None:
            return loop.run_until_complete(awaitable)
        return self._run_in_thread(loop, awaitable)

    def _choose_loop(self) -> Loop:
        loop = self._given or _loop_in(self._engine) or caller_loop.get()
        if loop is None:
            return self._own_loop()
        if loop.is_closed():
            raise InputError(f"the event loop of `{self._name}` has been closed")
        if loop is _running_loop():
            raise InputError(
                f"`{self._name}` answers in the event loop that this call would stop; {_ADVICE}"
            )
        return loop

    def _own_loop(self) -> Loop:
        # An `AsyncLLM` stays with the loop of its first call, and would never answer in the user's.
        if hasattr(self._engine, "output_handler"):
            raise InputError(
                f"`{self._name}` has no event loop yet; pass `loop=`, the one that it will "
                "generate in"
            )
        if self._own is None:
            self._own = asyncio.new_event_loop()
            weakref.finalize(self, _close, self._own).atexit = False
        return self._own

    def _run_in_thread(self, loop: Loop, awaitable: Awaitable[Any]) -> Any:
        """A thread runs one loop at a time, and this thread's is stopped until we return."""
        outcome: Future[Any] = Future()

        def run() -> None:
            try:
                outcome.set_result(loop.run_until_complete(awaitable))
            except BaseException as error:  # noqa: BLE001 (the waiting thread raises it)
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        if not wait([outcome], self._timeout).done:
            raise InputError(
                f"`{self._name}` has not answered in {self._timeout:g} s, and may need the event "
                f"loop that this call has stopped; {_ADVICE}"
            )
        return outcome.result()


async def _result(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _close(loop: Loop) -> None:
    if not loop.is_running():  # It still is after a call that was never answered.
        loop.close()


def _running_loop() -> Loop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _loop_in(engine: Any) -> Loop | None:
    """The nearest open loop that the engine keeps, or in which it has a task."""
    level, seen = [engine], {id(engine)}
    for _ in range(_DEPTH_MAX):
        holders, level = level, []
        for holder in holders:
            for value in list(getattr(holder, "__dict__", {}).values()):
                kind = type(value)
                if issubclass(kind, asyncio.Future) and not value.done():
                    value, kind = value.get_loop(), Loop
                if issubclass(kind, Loop) and not value.is_closed():
                    return value  # type: ignore[no-any-return]
                is_opaque = issubclass(kind, type | ModuleType | nn.Module)
                if id(value) not in seen and not is_opaque and kind.__dictoffset__:
                    seen.add(id(value))
                    level.append(value)
    return None
