"""The servers that generate for one worker's actor, and when each of them makes a batch."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from .._job import Model
from .._native import LAG_MAX
from . import hooks, remedies
from .servers import PARTS, Habits, Server, habits_of

if TYPE_CHECKING:
    from .guard import VerlGuard


class Rollouts:
    """There may be servers on the actor's own GPUs (verl's "hybrid"), and others apart.

    The driver tells of the requests to the colocated ones. Those apart never stop generating, so
    each batch that the actor trains on counts as one of theirs.
    """

    def __init__(self, guard: "VerlGuard") -> None:
        self._guard = guard
        self._colocated: Server | None = None
        self._apart: Server | None = None
        self._is_asynchronous = False
        self._is_lent = True  # The colocated servers have the GPUs, even if they never sleep.
        self._hears_of_sleeps = self._hears_of_requests = False
        self._is_batch_spent = True
        self._has_stopped = hooks.is_blind()

    # What the driver tells.

    def start_colocated(self, config: Any, habits: Habits) -> None:
        self._hears_of_sleeps = True
        self._start_colocated(config, habits)

    def start_apart(self, name: str, habits: Habits, max_lag: int) -> None:
        if max_lag > LAG_MAX:
            reason = f"it may lag by {max_lag} batches, and the guard counts to {LAG_MAX}"
            self._guard._cannot_watch(f"`{name}`", reason)
        else:
            self._apart = self._start(
                Model(name, "rollout", serves="actor", max_lag=max_lag), habits
            )

    def declare_asynchronous(self) -> None:
        self._is_asynchronous = True

    def sleep(self) -> None:
        server, self._is_lent = self._colocated, False
        # Asynchronous verl lends and takes back the GPUs from several places, with no common state.
        if server and (server.is_awake(["weights"]) or not self._is_asynchronous):
            server.sleep()

    def wake(self) -> None:
        self._is_lent = True
        if server := self._colocated:
            server.before_wake()
            server.after_wake()

    def before_requests(self) -> None:
        self._hears_of_requests = True
        server = self._colocated
        # With servers apart, the colocated ones get requests only while they have the GPUs.
        if server and ((self._is_lent and server.is_awake()) or not self._is_asynchronous):
            server.before_requests()

    def stop(self) -> None:
        """Half of the story would give false alarms."""
        for server in filter(None, (self._colocated, self._apart)):
            self._guard._unwatch(server.name)
        self._colocated = self._apart = None
        self._has_stopped = True

    # What the worker does, through verl's `ServerAdapter`.

    def before_wake(self, adapter: Any, parts: Collection[str]) -> None:
        server = self._server_of(adapter)
        if server is None or not parts:
            return
        if server.is_awake(parts) and (not self._hears_of_sleeps or self._is_asynchronous):
            # An unseen sleep; or a sync of awake servers, which asynchronous verl means as one.
            server.sleep()
        server.before_wake(parts)

    def after_wake(self, adapter: Any, parts: Collection[str]) -> None:
        if server := self._server_of(adapter):
            server.after_wake(parts)
            if "kv" in parts and server.is_awake(PARTS):  # The last thing that a sync does.
                server.require_ready()

    def before_sleep(self, adapter: Any) -> None:
        if server := self._server_of(adapter):
            server.sleep()

    def before_sync(self, adapter: Any, option: str) -> None:
        if server := self._server_of(adapter):
            server.before_sync(option)

    def after_sync(self, adapter: Any, option: str) -> None:
        self._is_lent = True
        if server := self._server_of(adapter):
            server.after_sync(option)

    def before_sending(self, option: str = "") -> None:
        if self._apart:
            self._apart.before_sync(option)

    def after_sending(self, option: str = "") -> None:
        if self._apart:
            self._apart.after_sync(option)

    # What the actor does.

    def after_update(self) -> None:
        self._is_batch_spent = True
        if self._colocated:
            self._colocated.was_ready = False

    def before_work(self, is_update: bool) -> None:
        """Marks the start of a batch whose generation nobody has told us of."""
        server = self._unheard_source()
        if server is None or not self._is_batch_spent:
            return
        if is_update or server.can_work():  # A pass may only be a look at the last batch.
            server.before_requests()
            self._is_batch_spent = False

    def _unheard_source(self) -> Server | None:
        if self._apart or self._is_asynchronous or self._hears_of_requests:
            return self._apart
        server = self._colocated
        if server and server.was_ready and not server.is_awake():
            return None  # It has generated and gone back to sleep.
        return server

    def _server_of(self, adapter: Any) -> Server | None:
        """Under a driver that tells us nothing, the adapter's first call shows that there is one."""
        if self._colocated is None and not self._has_stopped:
            has_adapter = self._guard.sends_adapter_alone()
            level = 2 if adapter.config.name == "vllm" and not has_adapter else 1
            self._start_colocated(adapter.config, habits_of(adapter.config, level, has_adapter))
        return self._colocated

    def _start_colocated(self, config: Any, habits: Habits) -> None:
        weights, kv = self._guard.server_sizes(config)
        spec = Model("rollout", "rollout", serves="actor", weights=(weights, weights), kv=kv)
        self._colocated = self._start(spec, habits)
        self._guard._judge.remedies |= remedies.for_rollout(config)

    def _start(self, spec: Model, habits: Habits) -> Server | None:
        if self._has_stopped:
            return None
        guard = self._guard
        server = Server(guard._judge, spec, habits, guard._follow_all)
        guard._add_engine(spec, server)
        server.start()
        return server
