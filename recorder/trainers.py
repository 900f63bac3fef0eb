"""What TRL and ms-swift share: their options, and the phases of a `transformers.Trainer`."""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import accelerate
import meter
import torch
import transformers
from arithmetic import small_arithmetic

Method = tuple[type, str]


class LastStep(Exception):
    """Ends the training before the trainer saves the model."""


def parse(description: str | None) -> tuple[argparse.Namespace, list[str]]:
    """Returns the recorder's own options, and the rest, which are the trainer's."""
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    meter.add_arguments(parser)
    parser.add_argument("--gpus", type=int, default=1, help="it plays the first of so many ranks")
    parser.add_argument(
        "--order", action="store_true", help="compare its moves with the recipe's, under the guard"
    )
    options, flags = parser.parse_known_args()
    quiet = """--report_to none --save_strategy no --logging_strategy no --disable_tqdm true
        --dataloader_num_workers 0"""
    return options, [*flags, *quiet.split()]


def mark_phases(gauge: meter.Meter, steps: int, starts: dict[str, Method]) -> None:
    """Begins each phase of `starts` when its method is called, and stops after `steps` steps."""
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
            raise LastStep
        step += 1
        return on_step_end(*args, **kwargs)

    for phase, (owner, name) in starts.items():
        setattr(owner, name, marked(phase, getattr(owner, name)))
    handler = transformers.trainer_callback.CallbackHandler
    on_step_end = handler.on_step_end
    mock.patch.object(handler, "on_step_end", end_step).start()
    gauge.begin("start-up")


def under_guard(
    options: argparse.Namespace, package: str, flags: list[str], moves: list[Method]
) -> Any:
    if not options.order:
        return contextlib.nullcontext()
    import guarded  # It needs the package shardlock, which a plain recording does not.

    return guarded.compared(package, options.gpus, flags, moves)


def train(main: Callable[[], object]) -> None:
    clip = accelerate.Accelerator.clip_grad_norm_

    def clip_to_a_number(*args: Any, **kwargs: Any) -> torch.Tensor:
        """Gradients are garbage, and ms-swift would drop them if their norm were not a number."""
        clip(*args, **kwargs)
        return torch.ones(())

    accelerate.Accelerator.clip_grad_norm_ = clip_to_a_number
    with contextlib.suppress(LastStep), small_arithmetic():
        main()
