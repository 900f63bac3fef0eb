"""Under `SHARDLOCK_GUARD`, installs a guard as soon as a `transformers.Trainer` is constructed."""

import sys
from typing import Any

from .._guard.patches import Patches
from .._switch import attendance
from .._switch.settings import Settings


def switch_on(settings: Settings) -> None:
    def assign(original: Any, trainer: Any, name: str, value: Any) -> None:
        original(trainer, name, value)
        # By now there is a process group, and the trainer has moved no model.
        if name == "accelerator" and value is not None:
            _attach(settings, trainer)

    # The package does not have the class yet, since its module is only just being imported.
    Patches().wrap(sys.modules["transformers.trainer"].Trainer, "__setattr__", assign)


def _attach(settings: Settings, trainer: Any) -> None:
    from .switched_guard import SwitchedGuard

    if SwitchedGuard.installed is None:
        settings.install(SwitchedGuard).meet(trainer)
    else:  # It is ours from an earlier trainer, the script's own, or another framework's.
        attendance.attend()
