"""SGLang's `Engine`, as in `srt/entrypoints/engine.py` of release 1.0.1.

It does not say what it has released, and in 0.5 a redundant release ends its process. So this
keeps the account, and takes an engine to be awake when it is handed over.
"""

from types import SimpleNamespace
from typing import Any

from ..errors import InputError
from . import checkpoint, insides
from .access import Access, Weights, on_host
from .engine import TAGS, Engine, LoadRefused, buckets

_GIB = 2**30


class Sglang(Engine):
    def __init__(self, access: Access) -> None:
        super().__init__(access)
        self.require_present("resume_memory_occupation")
        self._released: set[str] = set()
        self._sizes = 0, 0

    def take_charge(self, needs_loader: bool, needs_sizes: bool) -> None:
        self.require("release_memory_occupation", keys=("tags",))
        self.require("resume_memory_occupation", keys=("tags",))
        if self.has_prefix_cache():
            self.require("flush_cache")
        if needs_loader:
            self.require("update_weights_from_tensor", "named_tensors", keys=("flush_cache",))
            if self._setting("quantization") and not self.access.has("begin_weight_update"):
                raise InputError(
                    f"`{self.name}` is quantised, and its SGLang has no `begin_weight_update` to "
                    "quantise new weights; upgrade SGLang, or pass `load_weights=`"
                )
        if needs_sizes and self.access.has("get_server_info"):
            [state, *_] = self._call("get_server_info").get("internal_states") or [{}]
            usage = state.get("memory_usage", {})
            self._sizes = int(usage.get("weight", 0) * _GIB), int(usage.get("kvcache", 0) * _GIB)

    def sizes(self) -> tuple[int, int]:
        return self._sizes

    def checkpoint_names(self) -> set[str]:
        return self.access.inside(checkpoint.tensor_names, "server_args.model_path")

    def asleep(self) -> list[str]:
        return [part for part in TAGS if part in self._released]

    def has_dummy_weights(self) -> bool:
        return "dummy" in str(self._setting("load_format")).lower()

    def has_prefix_cache(self) -> bool:
        return not self._setting("disable_radix_cache")

    def sleep_level(self, wanted: int) -> int:
        return 1 if self._setting("enable_weights_cpu_backup") else 2

    def sleep(self, level: int) -> None:
        if self._setting("enable_memory_saver") is False:
            raise InputError(
                f"`{self.name}` has to release its memory, which frees nothing unless it is "
                "started with `enable_memory_saver=True`"
            )
        # With no tags, or an empty list, it would release everything, and CUDA graphs too.
        if parts := [part for part in TAGS if part not in self._released]:
            self._call("release_memory_occupation", tags=[TAGS[part] for part in parts])
            self._released.update(parts)

    def wake(self, parts: list[str]) -> None:
        if parts := [part for part in parts if part in self._released]:
            self._call("resume_memory_occupation", tags=[TAGS[part] for part in parts])
            self._released.difference_update(parts)

    def load(self, weights: Weights) -> list[str]:
        has_sessions = self.access.has("begin_weight_update")
        # It shares each tensor's storage with its scheduler, which must not be the actor's.
        copy = on_host if self.access.is_remote else lambda tensor: tensor.clone()
        if has_sessions:
            self._update("begin_weight_update")
        try:
            for bucket in buckets((name, copy(tensor)) for name, tensor in weights):
                self._update("update_weights_from_tensor", bucket, flush_cache=False)
        finally:
            if has_sessions:  # A session that stayed open would refuse the next.
                self._update("end_weight_update")
        return []

    def reset_prefix_cache(self) -> bool:
        return failure_in(self._call("flush_cache")) is None

    def _setting(self, name: str) -> Any:
        return self.access.inside(insides.reach, f"server_args.{name}")

    def _update(self, method: str, *args: Any, **kwargs: Any) -> None:
        if reason := failure_in(self._call(method, *args, **kwargs)):
            raise LoadRefused(f"`{method}` has failed: {reason}")

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        engine = self.access.engine
        loop = None if self.access.is_remote else getattr(engine, "loop", None)
        if loop is None:
            return self.access.call(method, *args, **kwargs)
        # Its methods run its loop themselves, which fails if that or any other is running. This
        # waits in its place, and finds the loop in which the engine has its tasks as `home`.
        home = insides.reach(engine, "tokenizer_manager.event_loop") or loop
        waiter = SimpleNamespace(run_until_complete=self.access.wait, home=home)
        with insides.replaced(engine, "loop", waiter):
            return self.access.call(method, *args, **kwargs)


def failure_in(result: Any) -> str | None:
    """SGLang reports a failure in its result: first in a tuple, or in a record with `success`."""
    if isinstance(result, tuple | list) and len(result) >= 2:
        success, message = result[:2]
    elif isinstance(result, dict):
        success, message = result.get("success"), result.get("message")
    else:
        success, message = getattr(result, "success", result), getattr(result, "message", None)
    return str(message or "it gave no reason") if success is False else None
