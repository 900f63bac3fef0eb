"""Runs code as soon as somebody else has imported a module."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[], object]) -> None:
    """Calls `action` once: now, or as the last step of importing `name`, which fails if it does."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    """Finds one module as the other finders would, and gives it a `_Loader`."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action
        self._is_searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._is_searching = False
        # Libraries look for a module without importing it, so finding it is not yet the moment.
        if spec is not None and spec.loader is not None:
            loader: Any = _Loader(spec, self._finish)
            spec.loader = loader
        return spec

    def _finish(self) -> None:
        if self in sys.meta_path:
            self._action()
            # A new list, because another thread may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


class _Loader:
    def __init__(self, spec: ModuleSpec, afterwards: Callable[[], None]) -> None:
        self._spec, self._afterwards = spec, afterwards
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._afterwards()
