"""Runs code of ours before and after methods of classes that may not have been imported yet.

Ray pickles the methods of an actor's class, so a wrapper refers only to what pickles by name.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from .._switch.imports import when_imported
from ..errors import UnwatchedWarning

# It takes the call's own arguments, `self` first.
Observer = Callable[..., None]

# Each is told when a hook is missing or has failed, so that calls may have gone unseen.
on_blindness: list[Callable[[], None]] = []
_blind_spots: set[str] = set()
_calls_under_way: ContextVar[frozenset[tuple[int, str]]] = ContextVar("calls", default=frozenset())


@dataclass(frozen=True)
class Hook:
    target: str  # As "package.module:Class.method".
    before: Observer | None = None
    after: Observer | None = None  # Not after an exception.


def install(*hooks: Hook) -> None:
    for hook in hooks:
        when_imported(hook.target.partition(":")[0], functools.partial(_attach, hook))


def is_blind() -> bool:
    return bool(_blind_spots)


def warn(what: str, reason: str) -> None:
    """For a process that may have no guard. It passes the filters, as the guard's warnings do."""
    message = f"shardlock does not watch {what}: {reason}"
    warnings.showwarning(UnwatchedWarning(message), UnwatchedWarning, "shardlock", 0)


@contextmanager
def reading(target: str) -> Iterator[None]:
    """Another release, or a fork, may lack what we read. That must not end its run."""
    try:
        yield
    except (AttributeError, ImportError, LookupError, TypeError) as error:
        if target in _blind_spots:
            return
        _blind_spots.add(target)
        version = getattr(sys.modules.get("verl"), "__version__", "of another release")
        warn(
            f"`{target.rpartition(':')[2]}`, or the inference servers",
            f"it follows verl 0.9.1, and this is verl {version} ({type(error).__name__}: {error})",
        )
        for tell in on_blindness:
            tell()


def _attach(hook: Hook) -> None:
    home, _, path = hook.target.partition(":")
    class_name, _, method = path.partition(".")
    with reading(hook.target):
        base = getattr(sys.modules[home], class_name)
        getattr(base, method)

        def wrap(kind: type) -> None:
            if inspect.isfunction(original := vars(kind).get(method)):
                setattr(kind, method, _wrapper(hook, original))

        if method == "__init__":  # A subclass calls it, with arguments that we know.
            wrap(base)
        else:
            _for_each_subclass(base, wrap)


def _for_each_subclass(base: Any, act: Callable[[type], None]) -> None:
    """Acts on `base`, on its subclasses, and on those that are defined later."""
    family = [base]
    for kind in family:
        family += [child for child in kind.__subclasses__() if child not in family]
        act(kind)
    earlier = vars(base).get("__init_subclass__")

    def adopt(kind: Any, /, **options: Any) -> None:
        if earlier is None:
            super(base, kind).__init_subclass__(**options)
        else:
            earlier.__func__(kind, **options)
        act(kind)

    base.__init_subclass__ = classmethod(adopt)


def _wrapper(hook: Hook, original: Any) -> Any:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _observed(hook, args, kwargs):
            return original(*args, **kwargs)

    @functools.wraps(original)
    async def call_and_wait(*args: Any, **kwargs: Any) -> Any:
        with _observed(hook, args, kwargs):
            result = original(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

    if not inspect.iscoroutinefunction(inspect.unwrap(original)):
        return call
    # verl's `auto_await` gives a coroutine only to a caller that is one, so it must be outermost.
    if original.__globals__.get("auto_await") and not inspect.iscoroutinefunction(original):
        return original.__globals__["auto_await"](call_and_wait)
    return call_and_wait


@contextmanager
def _observed(hook: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    call, under_way = (id(args[0]), hook.target), _calls_under_way.get()
    if call in under_way:  # An override has called `super()`.
        yield
        return
    token = _calls_under_way.set(under_way | {call})
    try:
        _notify(hook, hook.before, args, kwargs)
        yield
        _notify(hook, hook.after, args, kwargs)
    except Exception as error:
        guards = sys.modules.get("shardlock._guard.guard")
        if guards and guards.Guard.installed:
            guards.Guard.installed._judge.explain(error)
        raise
    finally:
        _calls_under_way.reset(token)


def _notify(hook: Hook, observer: Observer | None, args: Any, kwargs: Any) -> None:
    if observer is not None:
        with reading(hook.target):
            observer(*args, **kwargs)
