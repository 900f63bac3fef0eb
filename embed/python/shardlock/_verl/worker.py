"""Hooks in a worker: on the engines that hold its models, and on its calls to the servers."""

import sys
from collections import Counter
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from . import hooks, launcher, remedies
from .hooks import Hook

if TYPE_CHECKING:
    from .guard import VerlGuard
    from .rollouts import Rollouts

_ENGINE = "verl.workers.engine.base:BaseEngine"
_MODE = "verl.workers.engine.base:BaseEngineCtx"
_ADAPTER = "verl.workers.rollout.base:BaseRollout"
_PARTS_BY_TAG = {"weights": "weights", "kv_cache": "kv"}
_ADAPTER_IS_LEFT_OUT = (
    "verl sends no LoRA adapter to standalone servers, so they generate with the base model; "
    "set `actor_rollout_ref.model.lora.merge=True`"
)

_workers: WeakSet[Any] = WeakSet()  # All are constructed before any builds its model.
_open_modes: Counter[int] = Counter()  # By engine. They nest, one for each mini-batch.


def install() -> None:
    hooks.on_blindness.append(lambda: hear("stop"))
    hooks.install(
        Hook("verl.single_controller.base.worker:Worker.__init__", after=_note_worker),
        Hook("verl.workers.engine.fsdp.transformer_impl:FSDPEngine._build_fsdp_module", _watch),
        Hook(f"{_ENGINE}.initialize", _install_guard, _after_initialisation),
        Hook(f"{_ENGINE}.optimizer_step", after=_after_step),
        Hook(f"{_ENGINE}.load_checkpoint", after=_after_loading),
        Hook(f"{_ENGINE}.to", after=_follow),
        Hook(f"{_ENGINE}.forward_backward_batch"),  # For an out-of-memory error in the loss.
        Hook(f"{_MODE}.__enter__", _before_mode, _open_mode),
        Hook(f"{_MODE}.__exit__", _close_mode),
        Hook(f"{_ADAPTER}.resume", _before_wake, _after_wake),
        Hook(f"{_ADAPTER}.release", _before_sleep),
        Hook(f"{_ADAPTER}.update_weights", _before_sync, _after_sync),
        Hook(
            "verl.checkpoint_engine.base:CheckpointEngine.send_weights", _before_send, _after_send
        ),
    )


def hear(event: str, *facts: Any) -> None:
    """What the driver calls in each worker. `event` names a method of `Rollouts`."""
    if rollouts := _rollouts():
        with hooks.reading(event):
            getattr(rollouts, event)(*facts)
    elif event.startswith("start"):
        hooks.warn("the inference servers", "this worker's actor was built with no guard")


def _guard() -> "VerlGuard | None":
    """A process that has built no model has none, and need not import it."""
    guards = sys.modules.get(f"{__package__}.guard")
    if guards and isinstance(guards.Guard.installed, guards.VerlGuard):
        guard: VerlGuard = guards.Guard.installed
        return guard
    return None


def _rollouts() -> "Rollouts | None":
    guard = _guard()
    return guard.rollouts if guard and guard.has_actor() else None


def _note_worker(worker: Any, *_: Any, **__: Any) -> None:
    _workers.add(worker)


def _roles() -> list[str]:
    """Such as "actor_rollout_ref". A critic's worker has none, nor has a supervised one."""
    return [str(worker.role) for worker in _workers if hasattr(worker, "role")]


def _install_guard(engine: Any) -> None:
    from .._torch.ranks import position
    from .guard import VerlGuard, role_of

    if VerlGuard.installed is not None:
        if _guard() is None:
            hooks.warn(f"verl's `{role_of(engine)}`", "this process has installed its own guard")
        return
    journal = None
    if launcher.is_in_claimed_run():
        # verl colocates its workers by default, and may build the critic or the reference first.
        is_with_actor = any("actor" in role for role in _roles())
        journal = launcher.journal_for("actor" if is_with_actor else role_of(engine), *position())
    launcher.settings.install(VerlGuard, journal)


def _watch(engine: Any, module: Any) -> None:
    guard = _guard()
    if guard and engine.engine_config.strategy == "fsdp2":
        guard.watch_module(engine, module)


def _after_initialisation(engine: Any) -> None:
    if guard := _guard():
        guard.after_initialisation(engine, _dialect())


def _dialect() -> remedies.Dialect:
    if any(type(worker).__name__.startswith("Trinity") for worker in _workers):
        return "trinity"
    return "sft" if _workers and not _roles() else "ppo"


def _after_step(engine: Any) -> None:
    if guard := _guard():
        guard.after_step(engine)


def _after_loading(engine: Any, *_: Any, **__: Any) -> None:
    if guard := _guard():
        guard.after_loading(engine)


def _follow(*_: Any, **__: Any) -> None:
    """verl moves an optimizer's state a tensor at a time, which no call of PyTorch's shows."""
    if guard := _guard():
        guard._follow_all()


def _before_mode(mode: Any) -> None:
    guard = _guard()
    if guard and not _open_modes[id(mode.engine)] and guard.name_of(mode.engine) == "actor":
        guard.rollouts.before_work(is_update=mode.mode == "train")


def _open_mode(mode: Any) -> None:
    _open_modes[id(mode.engine)] += 1


def _close_mode(mode: Any, *_: Any) -> None:
    _open_modes[id(mode.engine)] -= 1


def _parts(tags: list[str]) -> list[str]:
    return [part for tag, part in _PARTS_BY_TAG.items() if tag in tags]


def _before_wake(adapter: Any, tags: list[str]) -> None:
    hear("before_wake", adapter, _parts(tags))


def _after_wake(adapter: Any, tags: list[str]) -> None:
    hear("after_wake", adapter, _parts(tags))


def _before_sleep(adapter: Any) -> None:
    hear("before_sleep", adapter)


def _sync_option(options: dict[str, Any]) -> str:
    guard = _guard()
    if not (guard and guard.has_adapter() and options.get("peft_config")):
        return ""
    return " only=adapter" if options.get("base_sync_done") else " only=weights"


def _before_sync(adapter: Any, *_: Any, **options: Any) -> None:
    hear("before_sync", adapter, _sync_option(options))


def _after_sync(adapter: Any, *_: Any, **options: Any) -> None:
    hear("after_sync", adapter, _sync_option(options))


def _send_option() -> str:
    """To servers on other GPUs, verl sends the base of an unmerged LoRA and never its adapter."""
    guard = _guard()
    return " only=weights" if guard and guard.sends_adapter_alone() else ""


def _before_send(*_: Any, **__: Any) -> None:
    if option := _send_option():
        from .._guard import announcements

        announcements.say(_ADAPTER_IS_LEFT_OUT)
    hear("before_sending", option)


def _after_send(*_: Any, **__: Any) -> None:
    hear("after_sending", _send_option())
