"""Follows a vLLM server through the calls that the trainer makes on its client.

The server has GPUs of its own, so it holds nothing here, and only the age of its weights and of
its prefix cache is judged. The calls are those of `VLLMClient` in TRL 1.20
(generation/vllm_client.py) and in ms-swift 4.6.0 (rlhf_trainers/vllm_client.py).
"""

from collections.abc import Callable
from typing import Any

from .._guard.judge import Judge
from .._guard.patches import Patches
from ..errors import InputError

_WEIGHT_CALLS = (
    "update_named_param",
    "update_named_params",
    "update_flattened_params",
    "update_model_params",
)
_ADAPTER_CALLS = ("update_adapter_param", "update_adapter_flattened_param")
_GENERATING_CALLS = ("generate", "chat", "infer")
_ONLY_ADAPTER = " only=adapter"


def require_followable(client: Any, trainer: Any) -> None:
    if getattr(trainer.args, "async_generate", False) or "Async" in type(trainer).__name__:
        raise InputError(
            "its server generates while the actor trains, so its weights lag by design"
        )
    for calls in (_WEIGHT_CALLS, _GENERATING_CALLS, ["reset_prefix_cache"]):
        if not any(hasattr(client, call) for call in calls):
            raise InputError(f"it has no `{calls[0]}` or the like, so a sync could be missed")


class WatchedServer:
    def __init__(
        self, judge: Judge, name: str, serves: str, follow_all: Callable[[], None]
    ) -> None:
        self._judge, self._follow_all = judge, follow_all
        self.name, self.serves = name, serves
        # A sync is many calls and then a reset, so it is recorded at the next generation or step.
        self._sent: set[str] = set()
        self._has_cache = False

    def install(self, client: Any, patches: Patches) -> None:
        for call in _WEIGHT_CALLS:
            patches.wrap(client, call, self._send_weights)
        for call in _ADAPTER_CALLS:
            patches.wrap(client, call, self._send_adapter)
        for call in _GENERATING_CALLS:
            patches.wrap(client, call, self._generate)
        patches.wrap(client, "reset_prefix_cache", self._reset_cache)

    def finish_sync(self) -> None:
        sent, self._sent = self._sent, set()
        if sent:
            self._follow_all()
            self._judge.observe(self._sync("" if "weights" in sent else _ONLY_ADAPTER))

    def _send_weights(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._send("weights", lambda: original(*args, **kwargs))

    def _send_adapter(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._send("adapter", lambda: original(*args, **kwargs))

    def _send(self, what: str, call: Callable[[], Any]) -> Any:
        # What was sent before a call that fails is no whole sync.
        so_far, self._sent = self._sent, set()
        result = call()
        self._sent = so_far | {what}
        return result

    def _reset_cache(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._has_cache = False
        return result

    def _generate(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        generate, judge = f"generate {self.name}", self._judge
        self.finish_sync()
        if not self._has_cache and judge.broken_rule(generate) == "stale-kv":
            judge.observe(self._sync(""))  # To the machine, a reset is part of a sync.
        # The turns of one conversation make one batch.
        if not judge.recent or judge.recent[-1] != generate or judge.check(generate):
            judge.begin_batch(generate)
        self._has_cache = True
        return original(*args, **kwargs)

    def _sync(self, option: str) -> str:
        words = [f"sync {self.serves} {self.name}{option}"]
        if self._has_cache:
            words.append("keep-kv")
        if not self._judge.machine.placement(self.serves).startswith("card"):
            words.append("via=host")
        return " ".join(words)
