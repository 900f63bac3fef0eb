"""Turns the calls that a trainer makes on its engine into transitions."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from .._engines.engine import Engine
from .._engines.names import list_names
from .._engines.sglang import failure_in
from .._torch.module_parts import ModuleParts
from ..errors import StaleRollout, UndefinedWeights
from .engine_calls import FAILED, After, Call, Interceptor
from .engine_loads import Loads, outcome
from .judge import Judge
from .patches import Patches


class WatchedEngine(ABC):
    """What every kind of engine does. A subclass says which of its calls does what."""

    generating_calls: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        judge: Judge,
        engine: Engine,
        serves: str,
        follow_all: Callable[[], None],
        actor: Callable[[], ModuleParts | None],
    ) -> None:
        self._judge, self._engine, self._follow_all = judge, engine, follow_all
        self.name, self.serves = engine.name, serves
        self._interceptor = Interceptor(judge.explain)
        # A sync is many calls of the loader and then perhaps a reset, so it is recorded later.
        self._loads = Loads(engine.contents, actor)
        self._caches_prefixes = engine.has_prefix_cache()
        self._has_cache = False
        self._resets: list[Any] = []  # The results of those since the cache was last filled.

    @abstractmethod
    def install(self, patches: Patches) -> None: ...

    def start(self, is_dummy: bool) -> None:
        is_dummy = is_dummy or self._engine.has_dummy_weights()
        self._judge.observe(f"start {self.name}{' weights=dummy' * is_dummy}")
        if is_dummy:
            self._loads.drop_weights()

    def finish_sync(self) -> None:
        """Before a step. A sync cannot be completed after it with newer weights."""
        self._settle(waits=False)
        self._loads.restart()
        self._loads.has_adapter = False
        if self._judge.machine.is_current(self.name):  # Perhaps by a sync that was declared.
            self._loads.fill_weights()

    def _settle(self, waits: bool) -> None:
        self._settle_resets(waits)
        if self._loads and (option := self._loads.settle(waits)) is not None:
            self._judge.observe(self._sync(option))

    def _settle_resets(self, waits: bool) -> None:
        while self._resets:
            result = outcome(self._resets.pop(), waits)
            # An engine refuses while requests still hold blocks.
            self._has_cache &= result is FAILED or failure_in(result) is not None

    def _sleep_to(self, level: int, awake: list[str]) -> After:
        """The machine's engines only sleep whole, so the parts that stay `awake` wake again."""
        self._settle(waits=False)
        record = self._move(f"sleep {self.name} level={level}")

        def after(result: Any) -> None:
            if result is FAILED:
                return
            record(result)
            for part in awake:
                self._judge.observe(f"wake {self.name}.{part} host=drop")
            self._has_cache &= "kv" in awake
            if level == 2:
                self._loads.drop_weights()

        return after

    def _wake_parts(self, parts: list[str]) -> After | None:
        if not parts:
            return None
        self._follow_all()
        return self._move(
            f"wake {self.name if len(parts) > 1 else f'{self.name}.{parts[0]}'} host=drop"
        )

    def _reload_source(self) -> After:
        self._settle(waits=False)
        record = self._move(f"reload {self.name} from=source")

        def after(result: Any) -> None:
            if result is not FAILED and failure_in(result) is None:
                self._loads.fill_weights()
                record(result)

        return after

    def _move(self, transition: str) -> After:
        self._judge.permit(transition)
        return lambda result: None if result is FAILED else self._judge.observe(transition)

    def _load(self, _: Call, option: str = "") -> Callable[..., None]:
        if not self._loads:
            self._follow_all()
            self._judge.permit(self._sync(option))
        return self._loads.add

    def _load_adapter(self, call: Call) -> After | None:
        if self._judge.broken_rule(self._sync(" only=adapter")) == "mode-conflict":
            return None  # The actor trains none.
        record = self._load(call, " only=adapter")
        return lambda result: record(result, is_adapter=True)

    def _reset_cache(self, _: Call) -> After:
        return self._resets.append

    def _generate(self, call: Call) -> None:
        generate, judge = f"generate {self.name}", self._judge
        self._settle(waits=True)
        if not self._has_cache and judge.broken_rule(generate) == "stale-kv":
            judge.observe(self._sync(""))  # To the machine, a reset is part of a sync.
        if not judge.recent or judge.recent[-1] != generate or judge.check(generate):
            try:
                judge.begin_batch(generate)
            except (StaleRollout, UndefinedWeights) as violation:
                if missing := self._loads.missing:
                    violation.message += f"; the last sync left out {list_names(missing)}"
                raise
        self._has_cache = self._caches_prefixes

    def _sync(self, option: str) -> str:
        # A trainer may export its weights and offload them before it loads the engine.
        on_card = self._judge.machine.placement(self.serves).startswith("card")
        option += " keep-kv" * self._has_cache + " via=host" * (not on_card)
        return f"sync {self.serves} {self.name}{option}"
