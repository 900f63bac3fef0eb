"""A hook that stays with the module on which it was put."""

from collections.abc import Callable
from typing import Any

import torch


class Hook:
    """In a copy or a pickle of the module, and while `torch.compile` traces, it does nothing."""

    def __init__(self, action: Callable[..., None] | None = None) -> None:
        self._action = action

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling() and self._action is not None:
            self._action(*args)

    def __reduce__(self) -> tuple[type["Hook"], tuple[()]]:
        return Hook, ()
