"""Inference engines, wherever they run: what they hold, and how to move and load them."""

import asyncio
from typing import Any

from .access import access_to
from .engine import Engine
from .sglang import Sglang
from .vllm import Vllm

__all__ = ["Sglang", "adapt"]


def adapt(
    name: str, engine: Any, loop: asyncio.AbstractEventLoop | None = None, timeout: float = 600
) -> Engine:
    access = access_to(name, engine, loop, timeout)
    is_sglang = access.has("release_memory_occupation") and not access.has("wake_up")
    return Sglang(access) if is_sglang else Vllm(access)
