"""The guard that `SHARDLOCK_GUARD` installs. No script expects it, so it refuses no trainer."""

from typing import Any

from .. import trl


class SwitchedGuard(trl.Guard):
    def meet(self, trainer: Any) -> None:
        """For the trainer whose construction was under way when the guard was installed."""
        self._meet(trainer)

    def _make_way(self) -> bool:
        """A script may train in stages, so the newest trainer is the one to watch."""
        if self._is_training:
            return False
        self._say("there is a new trainer, so the last one is watched no longer")
        self._unwatch_all()
        # What the last stage trained may be this one's frozen reference or reward model.
        self._optimizers.clear()
        self._trainer = None
        return True

    def _adopt(self, trainer: Any) -> None:
        self._card.kind = trainer.accelerator.device.type  # `use_cpu` may leave a GPU idle.
        super()._adopt(trainer)

    def _refuse(self, trainer: Any, reason: str) -> None:
        self._cannot_watch(f"this {type(trainer).__name__}'s models or its engine", reason)
