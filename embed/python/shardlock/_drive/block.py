"""A block that can be entered by `with`, or in a coroutine by `async with`."""

import asyncio
from contextlib import AbstractContextManager, ContextDecorator, nullcontext, suppress
from typing import Any

import torch
from torch.utils import _python_dispatch as dispatch

from .._engines.loops import caller_loop


class Block(AbstractContextManager[None], ContextDecorator):
    """For `async with`, the moves are made in a thread, so that the loop can serve the engine."""

    def __init__(self, steps: AbstractContextManager[None], gpu: torch.device) -> None:
        self._steps, self._gpu = steps, gpu

    def __enter__(self) -> None:
        self._steps.__enter__()

    def __exit__(self, *exception: object) -> bool | None:
        return self._steps.__exit__(*exception)  # type: ignore[arg-type]

    async def __aenter__(self) -> None:
        stream = torch.cuda.current_stream(self._gpu) if self._gpu.type == "cuda" else None
        loop = asyncio.get_running_loop()
        entry = loop.create_task(asyncio.to_thread(self._enter_for, loop, stream))
        try:
            await asyncio.shield(entry)
        except asyncio.CancelledError as cancellation:
            # A thread cannot be stopped, so the block is entered, and then left at once.
            while not entry.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([entry])
            if not entry.cancelled() and entry.exception() is None:
                _adopt(entry.result())
                self.__exit__(type(cancellation), cancellation, cancellation.__traceback__)
            raise
        _adopt(entry.result())

    async def __aexit__(self, *exception: object) -> bool | None:
        return self.__exit__(*exception)

    def _recreate_cm(self) -> Any:
        """For use as a decorator, which enters a new block at each call."""
        return self._steps._recreate_cm()  # type: ignore[attr-defined]

    def _enter_for(self, loop: asyncio.AbstractEventLoop, stream: Any) -> list[Any]:
        """Returns the dispatch modes that the block has begun, which belong to one thread."""
        caller_loop.set(loop)
        if stream is not None:
            torch.cuda.set_device(self._gpu)
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            self.__enter__()
        modes = dispatch._get_current_dispatch_mode_stack()
        for _ in modes:
            dispatch._pop_mode()
        return modes


def _adopt(modes: list[Any]) -> None:
    for mode in modes:
        dispatch._push_mode(mode)
