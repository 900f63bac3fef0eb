"""Importing this puts the process under `SHARDLOCK_GUARD`. It does nothing while that is off.

An installed wheel imports it as Python starts, through `shardlock_guard.pth`. Where Python reads no
`.pth` file, as after `pip install --target`, name it in the trainer's own plug-in setting.
"""

from importlib import import_module

from ._switch import attendance, settings
from ._switch.imports import when_imported

__all__: list[str] = []

# A trainer's module, and the module of ours whose `switch_on(settings)` prepares for it.
_TRAINERS: dict[str, str] = {
    "transformers.trainer": "shardlock._trainers.switch",
    "trinity": "shardlock._verl",
    # verl imports the last of these before its plug-ins, whose exceptions it swallows. The first
    # two come later, and raise them again.
    "verl.single_controller.base.worker": "shardlock._verl",
    "verl.workers.engine.base": "shardlock._verl",
    "verl.protocol": "shardlock._verl",
}


def _wait_for(trainer: str, ours: str) -> None:
    def switch_on() -> None:
        # Read only now, so that a bad value stops the trainer, and no other Python program.
        if chosen := settings.read():
            import_module(ours).switch_on(chosen)

    when_imported(trainer, switch_on)


if settings.is_on():
    attendance.expect()
    for _trainer, _ours in _TRAINERS.items():
        _wait_for(_trainer, _ours)
