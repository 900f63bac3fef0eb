"""Hooks in the driver: on what it does to the inference servers."""

import inspect
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from .._job import Job, Model
from . import hooks, launcher, worker
from .hooks import Hook
from .servers import Habits, Server, habits_of

_REPLICA = "verl.workers.rollout.replica:RolloutReplica"
_AGENT_LOOPS = "verl.experimental.agent_loop.agent_loop:AgentLoopManager"

# Replicas that generate on the actor's GPUs, by their rank.
_colocated: WeakValueDictionary[int, Any] = WeakValueDictionary()
# Replicas of reward models and teachers. No worker trains them, so each has its machine here.
_frozen: WeakKeyDictionary[Any, Server] = WeakKeyDictionary()
_informed: WeakSet[Any] = WeakSet()  # Workers that have been told of a server.


def install() -> None:
    hooks.on_blindness.append(_stop)
    hooks.install(
        Hook(f"{_REPLICA}.launch_servers", after=_after_launch),
        Hook(f"{_REPLICA}.sleep", _before_sleep),
        Hook(f"{_REPLICA}.wake_up", _before_wake),
        Hook("verl.checkpoint_engine.base:CheckpointEngineManager.__init__", after=_after_pairing),
        Hook(f"{_AGENT_LOOPS}.generate_sequences", _before_requests),
    )


def tell(workers: list[Any], event: str, *facts: Any) -> None:
    """Waits for each worker's guard, whose `Violation` Ray raises here."""
    if hooks.is_blind() or not workers:
        return
    _informed.update(workers)
    _send(workers, event, *facts)


def _send(workers: list[Any], event: str, *facts: Any) -> None:
    # Despite its name, this method of verl's runs a function in any worker. Ray's `__ray_call__`
    # would run it beside the worker's own calls, on a stack that is too small for the machine.
    calls = [it.execute_func_rank_zero.remote(worker.hear, event, *facts) for it in workers]
    sys.modules["ray"].get(calls)


def _stop() -> None:
    _frozen.clear()
    for handle in list(_informed):
        with suppress(Exception):  # It may belong to a run that has ended.
            _send([handle], "stop")


def _mode(replica: Any) -> str:
    return str(replica.rollout_mode.value)


def _after_launch(replica: Any) -> None:
    if replica.is_reward_model or replica.is_teacher_model:
        _watch_frozen(replica)
    elif _mode(replica) == "hybrid":
        _colocated[replica.replica_rank] = replica
        answer = replica.servers[0].__ray_call__.remote(_how_it_sleeps)
        level, has_adapter = sys.modules["ray"].get(answer)
        habits = habits_of(replica.config, level, has_adapter)
        tell(replica.workers, "start_colocated", replica.config, habits)


def _how_it_sleeps(server: Any) -> tuple[int, bool]:
    """Runs in the server. Only vLLM's drops its weights: SGLang's keeps a copy on the host."""
    level = server._resolve_sleep_level() if hasattr(server, "_resolve_sleep_level") else 1
    return level, bool(getattr(server, "lora_as_adapter", False))


def _watch_frozen(replica: Any) -> None:
    from .._guard import announcements
    from .._guard.judge import Judge

    role = "reward" if replica.is_reward_model else "teacher"
    settings = launcher.settings
    judge = Judge(Job(), settings.warn, settings.timeout_seconds, lambda: None)
    if journal := launcher.journal_for(role, 0, 1):
        judge.open_journal(journal, 0, 1)
    spec = Model(role, role, server=True)
    judge.add(spec)
    habits = habits_of(replica.config, 1, has_adapter=False)
    if _mode(replica) == "standalone":  # It has nobody to make room for.
        habits = replace(habits, sleeps=False)
    _frozen[replica] = server = Server(judge, spec, habits)
    place = f"{replica.config.name} server {replica.replica_rank}{replica.name_suffix}"
    announcements.say(f"watching `{role}` ({place}): its sleeps and wakes, and not its memory")
    server.start()


def _before_sleep(replica: Any) -> None:
    if server := _frozen.get(replica):
        server.sleep()
    elif _mode(replica) == "hybrid":
        tell(replica.workers, "sleep")


def _before_wake(replica: Any) -> None:
    if server := _frozen.get(replica):
        server.before_wake()
        server.after_wake()
        server.require_ready()  # A colocated reward model is woken to be asked at once.
    elif _mode(replica) == "hybrid":
        tell(replica.workers, "wake")


def _before_requests(manager: Any, *_: Any, **__: Any) -> None:
    workers = [handle for replica in _colocated.values() for handle in replica.workers]
    tell(workers, "before_requests")
    # The agent loops ask the teachers, and a reward model that has GPUs of its own.
    asks_reward = getattr(manager, "reward_loop_worker_handles", None) is not None
    for server in _frozen.values():
        if server.name == "teacher" or asks_reward:
            server.before_requests()


def _after_pairing(manager: Any, *_: Any, **__: Any) -> None:
    """Any backend but "naive" sends the actor's weights to servers on other GPUs."""
    if manager.backend == "naive":
        return
    workers = (getattr(manager, "trainer", None) or manager.actor_wg).workers  # As in 0.8, or 0.9.
    tell(workers, "declare_asynchronous")
    if not manager.replicas:
        reason = "this asynchronous run has no standalone servers, and its requests are not seen"
        hooks.warn("how far the colocated servers lag", reason)
        return
    updates = _updates_between_syncs()
    if updates is None:
        hooks.warn("the standalone servers", "no trainer's config says how often they are synced")
        return
    habits = Habits(starts_dummy="dummy" in manager.replicas[0].config.load_format)
    tell(workers, "start_apart", "standalone", habits, updates - 1)


def _updates_between_syncs() -> int | None:
    """verl's trainers have no base class in common, but each keeps the run's whole `config`."""
    omegaconf = sys.modules["omegaconf"]
    select = omegaconf.OmegaConf.select
    frame = inspect.currentframe()
    while frame is not None:
        config = getattr(frame.f_locals.get("self"), "config", None)
        if isinstance(config, omegaconf.DictConfig) and "actor_rollout_ref" in config:
            mode = select(config, "trainer.v1.trainer_mode")
            keys = (
                f"trainer.v1.{mode}.parameter_sync_step",
                "async_training.trigger_parameter_sync_step",
            )
            return max(int(select(config, key, default=1)) for key in keys)
        frame = frame.f_back
    return None
