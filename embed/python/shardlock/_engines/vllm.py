"""An engine with vLLM's calls: an `LLM`, an `LLMEngine`, an `AsyncLLM`, or anything like them."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

from ..errors import InputError
from . import insides, reload
from .access import Access, Weights, on_host
from .engine import TAGS, Engine, Result, buckets


class Vllm(Engine):
    def __init__(self, access: Access) -> None:
        super().__init__(access)
        for method in ("sleep", "wake_up"):
            self.require_present(method)
        self._has_distant_workers = False

    def take_charge(self, needs_loader: bool, needs_sizes: bool) -> None:
        self.require("sleep", keys=("level",))
        self.require("wake_up", keys=("tags",))
        if self.access.has("reset_prefix_cache"):
            self.require("reset_prefix_cache")
        has_loader = self.access.has("load_weights")
        if self.contents is None and self.access.has("collective_rpc"):
            self._reach_workers(is_needed=needs_loader and not has_loader)
        if needs_loader and has_loader:
            self.require("load_weights", "weights")
        elif needs_loader:
            self._require_worker()

    def sizes(self) -> tuple[int, int]:
        return (self.contents.weights_bytes, self.contents.kv_bytes) if self.contents else (0, 0)

    def on_models(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        if not self._has_distant_workers:
            return super().on_models(function, *args)
        task = functools.partial(reload.answer, function, args)
        answers = [pickle.loads(answer) for answer in self.access.call("collective_rpc", task)]
        for _, error in answers:
            if error is not None:
                raise error
        return [result for result, _ in answers]

    def asleep(self) -> list[str]:
        tags = self._read("model_executor.sleeping_tags")
        if tags is not None:
            return [part for part, tag in TAGS.items() if tag in tags]
        if self.access.has("is_sleeping"):
            is_sleeping = self.access.call("is_sleeping")
        else:
            is_sleeping = self.access.wait(self.access.inside(_is_sleeping))
        return list(TAGS) if is_sleeping else []

    def has_dummy_weights(self) -> bool:
        return "dummy" in str(self._read("vllm_config.load_config.load_format")).lower()

    def has_prefix_cache(self) -> bool:
        enabled = self._read("vllm_config.cache_config.enable_prefix_caching")
        return enabled is True or (enabled is None and self.access.has("reset_prefix_cache"))

    def sleep_level(self, wanted: int) -> int:
        return wanted

    def sleep(self, level: int) -> None:
        if self._read("vllm_config.model_config.enable_sleep_mode") is False:
            raise InputError(
                f"`{self.name}` has to sleep, which frees nothing unless it is started with "
                "`enable_sleep_mode=True`"
            )
        self.access.call("sleep", level=level)
        # Older releases of vLLM ignore a sleep while only the weights are awake.
        if self.asleep() == ["kv"]:
            self.wake(["kv"])
            self.access.call("sleep", level=level)

    def wake(self, parts: list[str]) -> None:
        # vLLM ignores the whole call if the trainer has already woken one of the tags.
        asleep = self._read("model_executor.sleeping_tags") or TAGS.values()
        if tags := [TAGS[part] for part in parts if TAGS[part] in asleep]:
            self.access.call("wake_up", tags=tags)

    def load(self, weights: Weights) -> list[str]:
        if self.access.has("load_weights"):
            self.access.call("load_weights", self.access.portable(weights))
            return []
        if not self._has_distant_workers:
            return self.access.inside(reload.reload, self.access.portable(weights))
        self.on_models(reload.begin)
        try:
            for bucket in buckets((name, on_host(tensor)) for name, tensor in weights):
                self.on_models(reload.feed, bucket)
        finally:
            unfinished = self.on_models(reload.finish)
        return [name for names in unfinished for name in names]

    def reset_prefix_cache(self) -> bool:
        if self.access.has("reset_prefix_cache"):
            return self.access.call("reset_prefix_cache") is not False
        return self.access.wait(self.access.inside(_reset_prefix_cache)) is not False

    def _read(self, path: str) -> Any:
        return self.access.inside(insides.read, path)

    def _reach_workers(self, is_needed: bool) -> None:
        if self._read("vllm_config") is None:
            return
        self._has_distant_workers = True
        try:
            self.contents = self.on_models(insides.survey)[0]
        except (TypeError, ImportError) as error:
            self._has_distant_workers = False
            if is_needed:
                raise InputError(
                    f"the workers of `{self.name}` are in other processes, and would not run a "
                    "function; set VLLM_ALLOW_INSECURE_SERIALIZATION=1 before it starts and "
                    f"install shardlock there, or pass `load_weights=` ({error})"
                ) from error

    def _require_worker(self) -> None:
        held = self.contents
        if held is None or not held.is_worker:
            raise InputError(
                f"`{self.name}` has no `load_weights`, and no vLLM worker that can be reached; "
                "pass `load_weights=`"
            )
        has_experts = any(name.endswith(".w13_weight") for name in held.parameters)
        if not held.can_reload and (held.is_quantised or has_experts):
            raise InputError(
                f"`{self.name}` repacks its weights, and its vLLM has no "
                "`reload_weights(weights_iterator=)` to do so again; upgrade vLLM, or pass "
                "`load_weights=`"
            )


def _is_sleeping(engine: Any) -> Any:
    state = getattr(insides.core_of(engine), "is_sleeping", getattr(engine, "is_sleeping", False))
    return state() if callable(state) else state


def _reset_prefix_cache(engine: Any) -> Any:
    """For a wrapper that does not pass the call on."""
    reset = insides.read(engine, "reset_prefix_cache")
    return reset is not None and reset()
