"""Turns the calls that a trainer makes on its engine into transitions."""

from collections.abc import Callable
from typing import Any

from .._torch.engine import TAGS, Engine
from .judge import Judge
from .patches import Around, Patches

_SYNCING_METHODS = ("reload_weights", "update_weights")


class WatchedEngine:
    def __init__(
        self, judge: Judge, engine: Engine, serves: str, follow_all: Callable[[], None]
    ) -> None:
        self._judge, self._engine, self._follow_all = judge, engine, follow_all
        self.name, self.serves = engine.name, serves
        self._is_in_call = False
        # A sync is many calls of the loader and then perhaps a reset, so it is recorded later.
        self._loading: str | None = None
        self._has_cache = False

    def install(self, patches: Patches) -> None:
        calls: dict[str, Around] = {
            "sleep": self._sleep,
            "wake_up": self._wake,
            "release_kv_cache_memory": self._release_cache,
            "generate": self._generate,
            "chat": self._generate,
            "add_request": self._generate,
            "reset_prefix_cache": self._reset_cache,
            "add_lora": self._load_adapter,
            "collective_rpc": self._call_workers,
        }
        for name, around in calls.items():
            patches.wrap(self._engine.outer, name, self._outermost(around))
            patches.wrap(self._engine.core, name, self._outermost(around))
        patches.wrap(self._engine.loader, "load_weights", self._outermost(self._load))

    def finish_sync(self) -> None:
        option, self._loading = self._loading, None
        if option is not None:
            self._judge.observe(self._sync(option))

    def _outermost(self, around: Around) -> Around:
        """vLLM's calls make each other, and only the first is the trainer's."""

        def once(original: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_in_call:
                return original(*args, **kwargs)
            self._is_in_call = True
            try:
                return around(lambda: original(*args, **kwargs), args, kwargs)
            except Exception as error:
                self._judge.explain(error)
                raise
            finally:
                self._is_in_call = False

        return once

    def _sleep(self, call: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        level = args[0] if args else kwargs.get("level", 1)
        if not level:  # Level 0 only pauses the scheduler.
            return call()
        result = self._move(call, f"sleep {self.name} level={min(level, 2)}")
        self._has_cache = False
        return result

    def _release_cache(self, call: Callable[[], Any], *_: Any) -> Any:
        # The machine's engines lose their cache only in a sleep.
        result = self._move(call, f"sleep {self.name} level=1")
        self._judge.observe(f"wake {self.name}.weights host=drop")
        self._has_cache = False
        return result

    def _wake(self, call: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        tags = (args[0] if args else kwargs.get("tags")) or TAGS.values()
        parts = [part for part, tag in TAGS.items() if tag in tags]
        if not parts:
            return call()
        target = self.name if len(parts) > 1 else f"{self.name}.{parts[0]}"
        return self._move(call, f"wake {target} host=drop")

    def _move(self, call: Callable[[], Any], transition: str) -> Any:
        if transition.startswith("wake "):
            self._follow_all()
        else:
            self.finish_sync()
        self._judge.permit(transition)
        result = call()
        self._judge.observe(transition)
        return result

    def _load(self, call: Callable[[], Any], *_: Any, option: str = "") -> Any:
        if self._loading is None:
            self._follow_all()
            self._judge.permit(self._sync(option))
        # What was loaded before a call that fails is no whole sync.
        so_far, self._loading = self._loading, None
        result = call()
        self._loading = option if so_far != "" else ""
        return result

    def _load_adapter(self, call: Callable[[], Any], *_: Any) -> Any:
        has_adapter = self._judge.broken_rule(self._sync(" only=adapter")) != "mode-conflict"
        return self._load(call, option=" only=adapter") if has_adapter else call()

    def _call_workers(self, call: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        given = dict(zip(("method", "timeout", "args", "kwargs"), args, strict=False)) | kwargs
        if given.get("method") == "reload_weights" and not (
            given.get("args") or given.get("kwargs")
        ):
            return self._move(call, f"reload {self.name} from=source")
        if given.get("method") in _SYNCING_METHODS:
            return self._load(call)
        # `apply_model` and worker extensions run the trainer's own code, which may call the loader.
        self._is_in_call = False
        return call()

    def _reset_cache(self, call: Callable[[], Any], *_: Any) -> Any:
        result = call()
        self._has_cache &= result is False  # vLLM says so when requests still hold blocks.
        return result

    def _generate(self, call: Callable[[], Any], _: Any, kwargs: Any) -> Any:
        generate, judge = f"generate {self.name}", self._judge
        if kwargs.get("lora_request"):
            self._load_adapter(lambda: None)
        self.finish_sync()
        if not self._has_cache and judge.broken_rule(generate) == "stale-kv":
            judge.observe(self._sync(""))  # To the machine, a reset is part of a sync.
        if not judge.recent or judge.recent[-1] != generate or judge.check(generate):
            judge.begin_batch(generate)
        self._has_cache = self._engine.has_prefix_cache()
        return call()

    def _sync(self, option: str) -> str:
        # A trainer may export its weights and offload them before it loads the engine.
        on_card = self._judge.machine.placement(self.serves).startswith("card")
        option += " keep-kv" * self._has_cache + " via=host" * (not on_card)
        return f"sync {self.serves} {self.name}{option}"
