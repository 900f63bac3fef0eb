"""Wraps other people's functions, and puts them back."""

import functools
from collections.abc import Callable
from typing import Any

# Takes the original, and then the call's own arguments.
Around = Callable[..., Any]
_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self.is_active = True
        self._undo: list[Callable[[], None]] = []
        self._wrapped: set[tuple[int, str]] = set()

    def wrap(self, owner: Any, name: str, around: Around) -> None:
        """Wraps an attribute of a module, a class or an object, once, if it has one."""
        if not hasattr(owner, name) or (id(owner), name) in self._wrapped:
            return
        self._wrapped.add((id(owner), name))
        own, wrapper = vars(owner).get(name, _ABSENT), self._wrapper(getattr(owner, name), around)
        setattr(owner, name, wrapper)

        def undo() -> None:
            # If somebody has wrapped ours in turn, it has to stay, and does nothing.
            if vars(owner).get(name) is wrapper:
                delattr(owner, name) if own is _ABSENT else setattr(owner, name, own)

        self._undo.append(undo)

    def wrap_inside(self, decorated: Any, around: Around) -> bool:
        """Wraps what a decorated function calls, which reaches those who have imported it."""
        original = getattr(decorated, "__wrapped__", None)
        for cell in getattr(decorated, "__closure__", None) or ():
            if cell.cell_contents is original:
                cell.cell_contents = self._wrapper(original, around)
                self._undo.append(functools.partial(setattr, cell, "cell_contents", original))
                return True
        return False

    def on_removal(self, undo: Callable[[], None]) -> None:
        self._undo.append(undo)

    def remove(self) -> None:
        self.is_active = False
        while self._undo:
            self._undo.pop()()

    def _wrapper(self, original: Any, around: Around) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.is_active:
                return around(original, *args, **kwargs)
            return original(*args, **kwargs)

        return wrapper
