"""vLLM's calls, as the guard reads them."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

from .._engines import insides
from .._engines.engine import TAGS
from ..errors import DoubleSleep, StaleKv, UndefinedWeights
from .engine import WatchedEngine
from .engine_calls import FAILED, After, Before, Call
from .engine_loads import outcome
from .patches import Patches
from .vllm_adapters import Adapters, is_request


class WatchedVllm(WatchedEngine):
    generating_calls = ("generate", "chat", "enqueue", "enqueue_chat", "add_request")

    def install(self, patches: Patches) -> None:
        # Whose weights `update_weights` writes, and how the last update of each has finished.
        self._target = "model"
        self._finishes: dict[str, Any] = {}
        # The engine does not learn of a sleep that is sent straight to its workers.
        self._asleep_in_workers: set[str] = set()
        self._has_lost_cache = False
        adapter_calls: dict[str, Before] = {
            "add_lora": self._add_adapter,
            "remove_lora": self._remove_adapter,
        }
        shared: dict[str, Before] = {
            **adapter_calls,
            "start_weight_update": lambda _: self._start_update("model"),
            "start_draft_weight_update": lambda _: self._start_update("draft model"),
            "update_weights": lambda call: self._load(call) if self._target == "model" else None,
            "finish_weight_update": self._finish_update,
        }
        self._worker_calls: dict[str, Before] = {
            **shared,
            "sleep": self._sleep_workers,
            "wake_up": self._wake_workers,
            "reload_weights": self._reload,
        }
        calls: dict[str, Before] = {
            **shared,
            "sleep": self._sleep,
            "wake_up": self._wake,
            "release_kv_cache_memory": lambda _: self._sleep_to(1, awake=["weights"]),
            **dict.fromkeys(self.generating_calls, self._generate),
            "reset_prefix_cache": self._reset_cache,
            "collective_rpc": self._call_workers,
        }
        engine, install = self._engine.access.engine, self._interceptor.install
        is_here = not self._engine.access.is_remote
        install(patches, engine, calls | {"load_weights": self._load})
        worker = insides.worker_in(engine) if is_here else None
        if is_here and (core := insides.core_of(engine)) is not engine:
            install(patches, core, calls)
        model = None if worker is None else insides.model_in(worker) or worker.model_runner.model
        self._sees_loader = hasattr(model, "load_weights")
        install(patches, model, {"load_weights": self._load})
        for owner in (worker, insides.reach(worker, "model_runner")):
            install(patches, owner, {"reload_weights": self._reload})
        install(patches, worker, adapter_calls)
        manager = insides.reach(worker, "model_runner.lora_manager")
        capacity = self._engine.access.inside(insides.read, "vllm_config.lora_config.max_cpu_loras")
        self._adapters = Adapters(() if manager is None else manager.list_adapters(), capacity)

    def start(self, is_dummy: bool) -> None:
        super().start(is_dummy)
        is_sleeping: Any = getattr(self._engine.access.engine, "is_sleeping", None)
        if not inspect.iscoroutinefunction(is_sleeping):
            self._find_asleep(self._engine.asleep())
            return

        async def ask() -> None:
            has_slept = await is_sleeping()
            if self._interceptor.prelude is ask:  # Or another task has had its answer first.
                self._find_asleep(list(TAGS) if has_slept else [])

        # Only the trainer knows in which event loop its engine is to live.
        self._interceptor.prelude = ask

    def _find_asleep(self, parts: list[str]) -> None:
        if parts:
            self._judge.observe(f"sleep {self.name}")
            if "weights" not in parts:
                self._judge.observe(f"wake {self.name}.weights host=drop")

    def _sleep(self, call: Call) -> After | None:
        level = call.get(0, "level", 1)
        return self._sleep_to(min(level, 2), awake=[]) if level else None  # 0 only pauses it.

    def _wake(self, call: Call) -> After | None:
        """`Executor.wake_up` does nothing unless it has put to sleep every tag that is named."""
        tags = call.get(0, "tags")
        parts = _parts_in(tags)
        awake = [part for part in parts if self._is_awake(part)]
        if self._asleep_in_workers.intersection(parts):
            fault = "was put to sleep by `collective_rpc`"
            advice = 'wake it with `collective_rpc("wake_up")`'
        elif tags and awake and awake != parts:
            fault = f"has `{TAGS[awake[0]]}` awake already"
            advice = "pass only the `tags` that are asleep"
        else:
            return self._wake_parts(parts)
        message = f"`{self.name}` {fault}, so vLLM would ignore the whole call"
        self._judge.report(DoubleSleep(f"wake {self.name}", message, advice))
        return None

    def _is_awake(self, part: str) -> bool:
        return self._judge.broken_rule(f"wake {self.name}.{part} host=drop") == DoubleSleep.rule

    def _sleep_workers(self, call: Call) -> After:
        """The KV pool loses its values, and the scheduler keeps the prefixes that point into it."""
        record = self._sleep_to(2 if call.get(0, "level") == 2 else 1, awake=[])
        has_cache = self._has_cache

        def after(result: Any) -> None:
            record(result)
            if result is not FAILED:
                self._asleep_in_workers = set(TAGS)
                self._has_cache = self._has_lost_cache = has_cache

        return after

    def _wake_workers(self, call: Call) -> After:
        parts = _parts_in(call.get(0, "tags"))
        record = self._wake_parts(parts)

        def after(result: Any) -> None:
            if record and result is not FAILED:
                self._asleep_in_workers.difference_update(parts)
                record(result)

        return after

    def _generate(self, call: Call) -> None:
        self._require_finished_updates()
        if self._has_lost_cache:
            self._require_reset()
        named = call.kwargs.get("lora_request")
        requests = list(filter(is_request, named if isinstance(named, Sequence) else [named]))
        self._loads.serves_adapter = bool(requests)
        for request in requests:
            self._add_adapter(Call((request,), {}))(None)
        super()._generate(call)

    def _add_adapter(self, call: Call) -> After:
        request = call.get(0, "lora_request")
        has_id = is_request(request)  # The user's own engine may take anything.
        loads = not has_id or self._adapters.would_load(request)
        record = self._load_adapter(call) if loads else None

        def after(result: Any) -> None:
            if has_id and result is not FAILED:
                self._adapters.use(request)
            if record and result is not False:  # `False` says that it has kept the one it had.
                record(result)

        return after

    def _remove_adapter(self, call: Call) -> After:
        adapter_id = call.get(0, "lora_id")
        return lambda result: None if result is FAILED else self._adapters.remove(adapter_id)

    def _require_reset(self) -> None:
        self._settle_resets(waits=True)
        if self._has_cache:
            message = f"`{self.name}` has kept its prefix cache over a sleep by `collective_rpc`"
            advice = "call `reset_prefix_cache`, or use the engine's own `sleep`"
            self._judge.report(StaleKv(f"generate {self.name}", message, advice))
        self._has_lost_cache = False

    def _require_finished_updates(self) -> None:
        for target, result in list(self._finishes.items()):
            if outcome(result, waits=True) is FAILED:
                message = f"`{self.name}` has not finished a weight update of its {target}"
                advice = "call `finish_weight_update` first; if the update has failed, repeat it"
                self._judge.report(UndefinedWeights(f"generate {self.name}", message, advice))
            else:
                self._finishes.pop(target, None)

    def _start_update(self, target: str) -> After:
        def after(result: Any) -> None:
            if result is not FAILED:
                self._target = target
                self._finishes[target] = FAILED  # Until `finish_weight_update` has succeeded.

        return after

    def _finish_update(self, _: Call) -> After:
        def after(result: Any) -> None:
            if result is not FAILED:
                self._finishes[self._target] = result
            self._target = "model"

        return after

    def _call_workers(self, call: Call) -> After | None:
        method = call.get(0, "method")
        if isinstance(method, str) and method in self._worker_calls:
            inner = Call(tuple(call.get(2, "args") or ()), call.get(3, "kwargs") or {})
            after = self._worker_calls[method](inner)
            call.hides_others = inner.hides_others
            return after
        # `apply_model` and worker extensions run the trainer's own code, which may call the loader.
        call.hides_others = False
        return None

    def _reload(self, call: Call) -> After | None:
        has_tensors = call.get(0, "weights_iterator") is not None
        if not has_tensors and call.get(1, "weights_path") is None:
            return self._reload_source()
        if has_tensors and self._sees_loader and call.get(2, "is_checkpoint_format", True):
            call.hides_others = False  # It calls the loader, which says what it has loaded.
            return None
        return self._load(call)


def _parts_in(tags: Collection[str] | None) -> list[str]:
    return [part for part, tag in TAGS.items() if tags is None or tag in tags]
