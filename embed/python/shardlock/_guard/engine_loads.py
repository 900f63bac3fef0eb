"""Decides whether a trainer's calls of an engine's loader add up to a sync."""

import sys
from collections.abc import Callable
from typing import Any

from .._engines.access import is_ray_reference
from .._engines.insides import Contents, plain
from .._engines.sglang import failure_in
from .._torch.module_parts import ModuleParts, backbone
from .engine_calls import FAILED
from .engine_names import trained_among

# A call's result, whether it loads an adapter, and its tensors' names if they could be read.
_Load = tuple[Any, bool, frozenset[str]]


class Loads:
    """A loader that returns the names of the parameters it wrote, as vLLM's does, is held to them.

    Any call of another loader counts for every parameter.
    """

    def __init__(self, held: Contents | None, actor: Callable[[], ModuleParts | None]) -> None:
        # A quantised layer also has parameters that are computed, and that no loader reports.
        self._held = None if held is None or held.is_quantised else held
        self._firsts = held.first_names() if held else {}
        self._actor = actor
        self._calls: list[_Load] = []
        self._dropped: set[str] = set()  # Parameters that hold nothing until they are loaded.
        self.missing: set[str] = set()  # What kept the last calls from being a sync.
        self.has_adapter = False  # One has been loaded since the actor's last step.
        self.serves_adapter = False  # The last request has named one.
        self.restart()

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(
        self, result: Any, is_adapter: bool = False, sent: frozenset[str] = frozenset()
    ) -> None:
        load = result, is_adapter, sent
        last = self._calls[-1] if self._calls else None
        is_repeat = last is not None and result is None and last[0] is None and last == load
        if not is_repeat:
            self._calls.append(load)

    def restart(self) -> None:
        """What has been loaded so far is no part of the next sync."""
        self._loaded: set[str] | None = set()  # `None` for all.
        self._refused: set[str] = set()

    def drop_weights(self) -> None:
        self._dropped = self._parameters()
        self.restart()

    def fill_weights(self) -> None:
        """The engine has been filled in some other way."""
        self._dropped, self.missing = set(), set()

    def settle(self, waits: bool) -> str | None:
        """The option of the sync that the calls make, or `None` if they make none."""
        calls, self._calls = self._calls, []
        has_weights = has_adapter = False
        for returned, is_adapter, sent in calls:
            result = outcome(returned, waits)
            if result is FAILED or failure_in(result) is not None:
                # A trainer may overlook a failure that is only returned, and send the rest.
                refused = self._refused | sent
                self.restart()
                self._refused, has_weights, has_adapter = refused, False, False
            elif is_adapter:
                has_adapter = True
            else:
                has_weights = True
                self._refused -= sent
                self._note(result)
        self.has_adapter |= has_adapter
        if has_weights:
            self.missing = self._refused | self._unloaded()
            if not self.missing:
                self.restart()
                return " only=weights" if self._lacks_adapter() else ""
        return " only=adapter" if has_adapter else None

    def _lacks_adapter(self) -> bool:
        """If requests name an adapter, the weights under it are not all of the policy."""
        actor = self._actor() if self.serves_adapter and not self.has_adapter else None
        return actor is not None and actor.own_adapter is not None

    def _parameters(self) -> set[str]:
        held = self._held
        return set() if held is None else held.parameters.keys() - held.optional

    def _note(self, result: Any) -> None:
        names = self._reported(result)
        if names is None or self._loaded is None:
            self._loaded, self._dropped = None, set()
        else:
            self._loaded |= names
            self._dropped -= names

    def _reported(self, result: Any) -> set[str] | None:
        """A report that names anything else than the engine's tensors is not relied on."""
        held = self._held
        if held is None or not isinstance(result, set | frozenset):
            return None
        names = {self._firsts.get(name, name) for name in map(plain, map(str, result))}
        return names if all(it in held.parameters or it in held.buffers for it in names) else None

    def _unloaded(self) -> set[str]:
        """A parameter may be left out if it still has its values, and training leaves it alone."""
        skipped = set() if self._loaded is None else self._parameters() - self._loaded
        actor = self._actor() if skipped else None
        if actor is None:
            return set(self._dropped)
        merges = not (self.has_adapter or self.serves_adapter)
        trained = trained_among(self._parameters(), backbone(actor.core), merges)
        return self._dropped | (skipped & trained)


def outcome(result: Any, waits: bool) -> Any:
    """What a call has returned. One on a Ray actor that is not waited for is taken to succeed."""
    if not is_ray_reference(result):
        return result
    ray = sys.modules["ray"]
    try:
        return ray.get(result, timeout=None if waits else 0)
    except ray.exceptions.GetTimeoutError:
        return None
    except ray.exceptions.RayError:
        return FAILED
