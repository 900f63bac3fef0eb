"""The guard that `SHARDLOCK_GUARD` installs. No script expects it, so it refuses no trainer."""

from typing import Any

from .. import trl


class SwitchedGuard(trl.Guard):
    def meet(self, trainer: Any) -> None:
        """For the trainer whose construction was under way when the guard was installed."""
        self._meet(trainer)

    def _meet_another(self, trainer: Any, last: Any) -> None:
        """A script may train in stages, so the newest trainer is the one to watch."""
        if getattr(last, "is_in_train", False):
            self._pass_over(trainer)
            return
        self._say(f"a new trainer, {type(trainer).__name__}, takes the place of the last")
        self._unwatch_all()
        # What the last stage trained may be this one's frozen reference or reward model.
        self._optimizers.clear()
        self._adopt(trainer)

    def _adopt(self, trainer: Any) -> None:
        self._card.kind = trainer.accelerator.device.type  # `use_cpu` may leave a GPU idle.
        super()._adopt(trainer)

    def _refuse(self, trainer: Any, reason: str) -> None:
        self._cannot_watch(f"this {type(trainer).__name__}'s models or its engine", reason)
        # It may train the models of the last trainer, in ways that would look like faults.
        self._unwatch_all()
        self._trainer = None
