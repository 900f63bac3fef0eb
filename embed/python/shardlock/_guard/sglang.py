"""SGLang's calls, as the guard reads them: an `Engine`'s, and its tokenizer manager's coroutines."""

from typing import Any

from .._engines import insides
from .._engines.engine import TAGS
from .._engines.sglang import failure_in
from ..errors import DoubleSleep, NotResident, UndefinedWeights
from .engine import WatchedEngine
from .engine_calls import FAILED, After, Before, Call
from .patches import Patches

_GRAPHS = "cuda_graph"


class WatchedSglang(WatchedEngine):
    generating_calls = ("generate", "async_generate", "generate_request")

    def install(self, patches: Patches) -> None:
        # These change as a call begins, so that a second one is stopped while the first is awaited.
        self._released: set[str] = set()
        self._is_updating = False
        self._level = self._engine.sleep_level(2)
        self._source = self._engine.access.inside(insides.reach, "server_args.model_path")
        calls: dict[str, Before] = {
            "release_memory_occupation": self._release,
            "resume_memory_occupation": self._resume,
            **dict.fromkeys(self.generating_calls, self._generate),
            "flush_cache": self._reset_cache,
            "begin_weight_update": lambda _: self._note_update(is_open=True),
            "end_weight_update": lambda _: self._note_update(is_open=False),
            "update_weights_from_tensor": lambda call: self._update(call, flush_position=2),
            "update_weights_from_distributed": lambda call: self._update(call, flush_position=4),
            "update_weights_from_ipc": lambda call: self._update(call, flush_position=1),
            "update_weights_from_disk": self._update_from_disk,
            "load_lora_adapter": self._load_adapter,
            "load_lora_adapter_from_tensors": self._load_adapter,
        }
        engine = self._engine.access.engine
        for owner in (engine, getattr(engine, "tokenizer_manager", None)):
            self._interceptor.install(patches, owner, calls)

    def _release(self, call: Call) -> After | None:
        tags = set(call.get(0, "tags") or [*TAGS.values(), _GRAPHS])
        if again := tags & self._released:
            self._refuse(f"sleep {self.name}", f"has already released `{min(again)}`")
        awake = [part for part, tag in TAGS.items() if tag not in tags | self._released]
        after = None
        if (tags - self._released) & set(TAGS.values()):
            after = self._sleep_to(1 if "weights" in awake else self._level, awake)
        return self._change(self._released | tags, after)

    def _resume(self, call: Call) -> After | None:
        tags = set(call.get(0, "tags") or {*TAGS.values(), *self._released})
        if again := tags - self._released:
            self._refuse(f"wake {self.name}", f"has not released `{min(again)}`")
        parts = [part for part, tag in TAGS.items() if tag in tags & self._released]
        return self._change(self._released - tags, self._wake_parts(parts))

    def _change(self, released: set[str], record: After | None) -> After:
        changed, self._released = self._released ^ released, released

        def after(result: Any) -> None:
            if result is FAILED:
                self._released ^= changed
            elif record:
                record(result)

        return after

    def _refuse(self, transition: str, fault: str) -> None:
        message = f"`{self.name}` {fault}, and a redundant release or resume can end SGLang"
        advice = "pass only the `tags` that are to change"
        self._judge.report(DoubleSleep(transition, message, advice))

    def _generate(self, call: Call) -> None:
        if self._released == {_GRAPHS}:
            message = f"`{self.name}` has released its CUDA graphs"
            advice = f"resume the tag `{_GRAPHS}` too"
            self._judge.report(NotResident(f"generate {self.name}", message, advice))
        if self._is_updating:
            message = f"`{self.name}` has begun a weight update, and its weights are not yet packed"
            advice = "call `end_weight_update` first"
            self._judge.report(UndefinedWeights(f"generate {self.name}", message, advice))
        super()._generate(call)

    def _note_update(self, is_open: bool) -> None:
        self._is_updating = is_open

    def _update(self, call: Call, flush_position: int) -> After:
        record = self._load(call)
        sent = _names_in(call.get(0, "named_tensors", call.get(0, "names")))
        flushes = call.get(flush_position, "flush_cache", True)

        def after(result: Any) -> None:
            record(result, sent=sent)
            if flushes:
                self._resets.append(result)

        return after

    def _update_from_disk(self, call: Call) -> After:
        if call.get(0, "model_path") != self._source:
            return self._update(call, flush_position=2)
        record = self._reload_source()

        def after(result: Any) -> None:
            record(result)
            self._has_cache &= result is FAILED or failure_in(result) is not None

        return after


def _names_in(tensors: Any) -> frozenset[str]:
    """Of a list of names, or of (name, tensor) pairs. Tensors may also come serialised."""
    items = tensors if isinstance(tensors, list) else []
    names = (item[0] if isinstance(item, tuple) else item for item in items)
    return frozenset(name for name in names if isinstance(name, str) and len(name) < 256)
