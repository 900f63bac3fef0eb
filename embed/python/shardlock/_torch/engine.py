"""An inference engine, through vLLM's calls: an `LLM`, an `LLMEngine`, or anything like them."""

from functools import reduce
from typing import Any

from torch import nn

from .._job import Model, count, size
from .._native import LAG_MAX
from ..errors import InputError
from .tensors import held_bytes, tensors_in

# vLLM's tag for each part.
TAGS = {"weights": "weights", "kv": "kv_cache"}


class Engine:
    def __init__(self, name: str, engine: Any) -> None:
        self.name, self.outer = name, engine
        # An `LLM` passes every call on to this.
        self.core = getattr(engine, "llm_engine", engine)
        for call in ("sleep", "wake_up"):
            if not callable(getattr(engine, call, None)):
                raise InputError(f"`{name}` has no `{call}`, so it cannot be an engine")
        # vLLM has these only when its worker is in this process.
        self._executor = _reach(self.core, "model_executor")
        self._runner = _reach(self._executor, "driver_worker.model_runner")
        self._model = _reach(self._runner, "model")

    @property
    def loader(self) -> Any:
        """Whatever has `load_weights`, or `None`."""
        owners = (self.outer, self._model)
        return next((owner for owner in owners if hasattr(owner, "load_weights")), None)

    def describe(
        self, serves: str, weights: str | int | None, kv: str | int | None, max_lag: int
    ) -> Model:
        """Sizes that are not given are read from the worker's tensors, or else are zero."""
        model = Model(self.name, "rollout", serves=serves)
        model.max_lag = count("max_lag", max_lag, most=LAG_MAX)
        held = held_bytes(self._model.parameters()) if isinstance(self._model, nn.Module) else 0
        held = held if weights is None else size("weights", weights)
        model.weights = (held, held)
        model.kv = held_bytes(tensors_in(self.kv_caches())) if kv is None else size("kv", kv)
        return model

    def kv_caches(self) -> Any:
        return _reach(self._runner, "kv_caches")

    def asleep(self) -> list[str]:
        """The parts that are asleep, as far as the engine tells."""
        tags = _reach(self._executor, "sleeping_tags")
        if tags is not None:
            return [part for part, tag in TAGS.items() if tag in tags]
        is_sleeping = getattr(self.core, "is_sleeping", getattr(self.outer, "is_sleeping", False))
        return list(TAGS) if (is_sleeping() if callable(is_sleeping) else is_sleeping) else []

    def has_dummy_weights(self) -> bool:
        load_format = _reach(self.core, "vllm_config.load_config.load_format")
        return "dummy" in str(load_format).lower()

    def has_prefix_cache(self) -> bool:
        enabled = _reach(self.core, "vllm_config.cache_config.enable_prefix_caching")
        return hasattr(self.outer, "reset_prefix_cache") and enabled is not False

    def sleep(self, level: int) -> None:
        if _reach(self.core, "vllm_config.model_config.enable_sleep_mode") is False:
            raise InputError(
                f"`{self.name}` has to sleep, which frees nothing unless it is started with "
                "`enable_sleep_mode=True`"
            )
        self.outer.sleep(level=level)
        # Older releases of vLLM ignore a sleep while only the weights are awake.
        if self.asleep() == ["kv"]:
            self.wake(["kv"])
            self.outer.sleep(level=level)

    def wake(self, parts: list[str]) -> None:
        self.outer.wake_up(tags=[TAGS[part] for part in parts])


def _reach(start: Any, path: str) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, None), path.split("."), start)
