"""Runs a recording under the guard, and compares the journal with the framework's recipe."""

import contextlib
import importlib
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import order
import shardlock


@contextlib.contextmanager
def compared(
    package: str, gpus: int, launch: list[str], moves: list[tuple[type, str]]
) -> Iterator[None]:
    """`moves` are the trainer's methods that sync its engine, or move tensors by hand."""
    for owner, name in moves:
        setattr(owner, name, _recorded_at_once(getattr(owner, name)))
    with tempfile.TemporaryDirectory() as journals:
        os.environ.update(SHARDLOCK_GUARD="1", SHARDLOCK_JOURNAL=journals)
        importlib.import_module("shardlock.auto")
        yield
        order.assert_follows(order.read_journal(journals), package, gpus, launch, is_on_gpu=True)
    print(f"{package} moved in the order of its recipe")


def _recorded_at_once(move: Callable[..., Any]) -> Callable[..., Any]:
    """Left to itself, the guard would record the move only when something depends on it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = move(*args, **kwargs)
        guard = shardlock.Guard.installed
        for engine in guard._engines:
            engine._settle(waits=True)
        guard._follow_all()
        return result

    return call
