"""Takes the switch to every Ray actor of a run, and gives each process group its own journals."""

import copy
import functools
import itertools
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._switch import attendance, journals
from .._switch.imports import when_imported
from .._switch.settings import Settings
from . import hooks

# Set for the actors of a run whose launcher has claimed the journals' folder.
_CLAIMED = "_SHARDLOCK_FOLDER_IS_CLAIMED"

settings = Settings()
_settings_by_job: dict[str, Settings] = {}


def pass_on(chosen: Settings) -> None:
    """An actor has the environment of its node's `ray start`, and not that of the command."""
    global settings
    settings = chosen
    when_imported("ray.actor", _wrap_actor_creation)


def journal_for(stem: str, rank: int, ranks: int) -> Path | None:
    """`STEM.journal` in the run's folder, or `STEM-2.journal` and so on if that one is in use."""
    folder = _for_this_job().journal_folder
    if folder is None:
        return None
    ending = f".rank{rank}.journal" if ranks > 1 else ".journal"
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return folder / f"{next(it for it in stems if not (folder / (it + ending)).exists())}.journal"


def is_in_claimed_run() -> bool:
    return _CLAIMED in os.environ


def _for_this_job() -> Settings:
    """One launcher may run several Ray jobs in turn, as Trinity-RFT does for its stages."""
    if is_in_claimed_run() or settings.journal_folder is None:
        return settings
    ray = sys.modules["ray"]
    job = ray.get_runtime_context().get_job_id() if ray.is_initialized() else ""
    if job not in _settings_by_job:
        folder = journals.claim(settings.journal_folder).parent
        _settings_by_job[job] = replace(settings, journal_folder=folder)
    return _settings_by_job[job]


def _wrap_actor_creation() -> None:
    try:
        actor_class = sys.modules["ray.actor"].ActorClass
        create = actor_class._remote
    except AttributeError as error:
        advice = "put SHARDLOCK_GUARD in the job's `runtime_env`"
        hooks.warn("Ray's workers", f"it cannot pass the switch on to them ({error}); {advice}")
        return

    @functools.wraps(create)
    def create_switched_on(*args: Any, **options: Any) -> Any:
        from ray.runtime_env import RuntimeEnv

        environment = copy.deepcopy(options.get("runtime_env")) or RuntimeEnv()
        environment["env_vars"] = _variables() | environment.get("env_vars", {})
        attendance.attend()
        return create(*args, **options | {"runtime_env": environment})

    actor_class._remote = create_switched_on


def _variables() -> dict[str, str]:
    # With a file to report to, an actor that has no model does not complain of that as it exits.
    report = os.environ.get(attendance._FILE, os.devnull)
    return _for_this_job().variables() | {_CLAIMED: "1", attendance._FILE: report}
