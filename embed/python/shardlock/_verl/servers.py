"""Turns what is done to an inference server into transitions."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._job import Model

if TYPE_CHECKING:
    from .._guard.judge import Judge

PARTS = ("weights", "kv")


@dataclass(frozen=True)
class Habits:
    """How a server starts and sleeps."""

    starts_dummy: bool = False
    sleeps: bool = False
    sleep_level: int = 1
    sleep_keeps_weights: bool = False  # On the GPU.


def habits_of(config: Any, sleep_level: int, has_adapter: bool) -> Habits:
    """From verl's `RolloutConfig`."""
    return Habits(
        starts_dummy="dummy" in config.load_format,
        sleeps=config.free_cache_engine,
        sleep_level=sleep_level,
        sleep_keeps_weights=has_adapter and config.name == "sglang",
    )


class Server:
    """A rollout, reward or teacher server. Call `start` once its model is in the job."""

    def __init__(
        self, judge: "Judge", spec: Model, habits: Habits, follow: Callable[[], None] = lambda: None
    ) -> None:
        self._judge, self._follow = judge, follow
        self.name, self.serves, self.habits = spec.name, spec.serves or "", habits
        self.work = f"generate {self.name}" if self.serves else f"forward {self.name}"
        self.was_ready = False  # It could have generated, since the actor's last update.

    def start(self) -> None:
        self._follow()
        self._judge.observe(f"start {self.name}{' weights=dummy' * self.habits.starts_dummy}")

    def finish_sync(self) -> None:
        """Each sync is recorded as it ends, so none is ever pending."""

    def is_awake(self, parts: Collection[str] = PARTS) -> bool:
        placement = self._judge.machine.placement
        return all(placement(f"{self.name}.{part}").startswith("card") for part in parts)

    def sleep(self) -> None:
        if self.habits.sleeps:
            self._judge.propose(f"sleep {self.name} level={self.habits.sleep_level}")
            if self.habits.sleep_keeps_weights:
                self._judge.observe(self._wake(["weights"]))

    def before_wake(self, parts: Collection[str] = PARTS) -> None:
        if self.habits.sleeps and parts:
            self._follow()
            self._judge.permit(self._wake(parts))

    def after_wake(self, parts: Collection[str] = PARTS) -> None:
        if self.habits.sleeps and parts:
            self._judge.observe(self._wake(parts))
        self.was_ready |= self.is_awake()

    def before_sync(self, option: str = "") -> None:
        self._follow()
        self._judge.permit(self._sync(option))

    def after_sync(self, option: str = "") -> None:
        self._follow()
        self._judge.observe(self._sync(option))
        self.was_ready |= self.is_awake()

    def can_work(self) -> bool:
        return self._judge.broken_rule(self.work) is None

    def require_ready(self) -> None:
        """For a server that is opened to requests which we may not see."""
        if not self.can_work():
            self._judge.permit(self.work)

    def before_requests(self) -> None:
        self._follow()
        judge = self._judge
        if not self.serves:
            judge.propose(self.work)
        elif not judge.recent or judge.recent[-1] != self.work or not self.can_work():
            judge.begin_batch(self.work)

    def _wake(self, parts: Collection[str]) -> str:
        target = self.name if len(parts) > 1 else f"{self.name}.{min(parts)}"
        return f"wake {target} host=drop"

    def _sync(self, option: str) -> str:
        # verl sends an offloaded actor's tensors through the GPU one at a time.
        is_on_gpu = self._judge.machine.placement(self.serves).startswith("card")
        return f"sync {self.serves} {self.name}{option}{' via=host' * (not is_on_gpu)}"
