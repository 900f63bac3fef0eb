"""What TRL and ms-swift share: their options, and the phases of a `transformers.Trainer`."""

import argparse
import os
from collections.abc import Callable
from typing import Any

import meter
import transformers


def parse(description: str | None) -> tuple[argparse.Namespace, list[str]]:
    """Returns the recorder's own options, and the rest, which are the trainer's."""
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    meter.add_arguments(parser)
    parser.add_argument("--gpus", type=int, default=1, help="it plays the first of so many ranks")
    options, flags = parser.parse_known_args()
    os.environ["TQDM_DISABLE"] = "1"
    quiet = "--report_to none --save_strategy no --logging_strategy no --dataloader_num_workers 0"
    return options, [*flags, *quiet.split()]


def mark_phases(
    gauge: meter.Meter, steps: int, trainer: type, starts: dict[str, tuple[type, str]]
) -> None:
    """Begins each phase of `starts` when its method is called, and exits after `steps` steps."""
    step = 1
    current = ""

    def marked(phase: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal current
            if current != f"{phase} {step}":
                current = f"{phase} {step}"
                gauge.begin(current)
            return method(*args, **kwargs)

        return call

    def end_step(*args: Any, **kwargs: Any) -> Any:
        nonlocal step
        if step == steps:
            gauge.end()
            raise SystemExit  # Before the trainer saves the model.
        step += 1
        return on_step_end(*args, **kwargs)

    for phase, (owner, name) in {**starts, "update": (trainer, "compute_loss")}.items():
        setattr(owner, name, marked(phase, getattr(owner, name)))
    handler = transformers.trainer_callback.CallbackHandler
    on_step_end, handler.on_step_end = handler.on_step_end, end_step
    gauge.begin("start-up")
