"""Wraps other people's functions, and puts them back."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

# Takes the original, and then the call's own arguments.
Around = Callable[..., Any]
_ABSENT = object()


class Patches:
    """It keeps nothing alive that it has wrapped, if that can have weak references."""

    def __init__(self) -> None:
        self.is_active = True
        self._undo: list[Callable[[], None]] = []
        self._wrapped: dict[tuple[int, str, str], Callable[[], Any]] = {}

    def wrap(self, owner: Any, name: str, around: Around, purpose: str = "") -> None:
        """Wraps an attribute of a module, a class or an object, once for a purpose, if it has one."""
        key = id(owner), name, purpose
        if not hasattr(owner, name) or (key in self._wrapped and self._wrapped[key]() is owner):
            return
        original = getattr(owner, name)
        wrapper: Any = self._wrapper(original, around)
        if inspect.ismethod(original) and not isinstance(owner, type):
            wrapper = _WrappedMethod(wrapper, original)
        wrapper._replaced = vars(owner).get(name, _ABSENT)
        setattr(owner, name, wrapper)
        self._wrapped[key] = weakly(owner)
        self._undo.append(functools.partial(_unwrap, weakly(owner), name, weakly(wrapper)))

    def has_wrapped(self, owner: Any) -> bool:
        return owner is not None and any(find() is owner for find in self._wrapped.values())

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


class _WrappedMethod:
    """A deep copy of its object gets the plain method. A function would still act on the original."""

    def __init__(self, wrapper: Callable[..., Any], original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._wrapper, self._original = wrapper, original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        return copy.deepcopy(self._original, memo)


def _unwrap(find_owner: Callable[[], Any], name: str, find_wrapper: Callable[[], Any]) -> None:
    owner, wrapper = find_owner(), find_wrapper()
    # If somebody has wrapped ours in turn, it has to stay, and does nothing.
    if owner is None or wrapper is None or vars(owner).get(name) is not wrapper:
        return
    if wrapper._replaced is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, wrapper._replaced)


def weakly(thing: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(thing)
    except TypeError:
        return lambda: thing
