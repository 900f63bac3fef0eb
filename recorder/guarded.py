"""Runs a recording under the guard, and compares the journal with the framework's recipe."""

import contextlib
import importlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import order

import shardlock


@contextlib.contextmanager
def compared(package: str, gpus: int, launch: list[str], sync: tuple[type, str]) -> Iterator[None]:
    """`sync` is the trainer's method that sends its weights to the engine."""
    send = getattr(*sync)

    def send_and_record(*args: Any, **kwargs: Any) -> None:
        """Left to itself, the guard would record the sync after the moves that follow it."""
        send(*args, **kwargs)
        for engine in shardlock.Guard.installed._engines:
            engine._settle(waits=True)

    setattr(*sync, send_and_record)
    with tempfile.TemporaryDirectory() as journals:
        os.environ.update(SHARDLOCK_GUARD="1", SHARDLOCK_JOURNAL=journals)
        importlib.import_module("shardlock.auto")
        yield
        order.assert_follows(order.read_journal(journals), package, gpus, launch, is_on_gpu=True)
    print(f"{package} moved in the order of its recipe")
