"""Says so when the switch is on and nothing is guarded.

Launchers, data loaders and compilers inherit the variable too, and have nothing to guard. So one
process speaks for all that it starts: the first, as it exits, from a file that the others add a
word to. A process that trains with no guard does not wait for that.
"""

import atexit
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from .imports import when_imported

_FILE = "_SHARDLOCK_ATTENDANCE"
_is_settled = False  # This process has a guard, or has said that it has none.


def expect() -> None:
    """From now on, this process or one that it starts is meant to get a guard."""
    if _FILE not in os.environ:
        with suppress(OSError):  # With no temporary folder, each process speaks for itself.
            descriptor, os.environ[_FILE] = tempfile.mkstemp(prefix="shardlock-")
            os.close(descriptor)
        atexit.register(_conclude, os.getpid())
    when_imported("torch", _notice_torch)


def attend() -> None:
    """This process has a guard, or has passed the switch on to workers that it did not start."""
    global _is_settled
    _is_settled = True
    _add("settled")


def _notice_torch() -> None:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    _add("torch")
    register_optimizer_step_pre_hook(_before_step)


def _before_step(*_: object) -> None:
    if _is_settled:
        return
    guards = sys.modules.get("shardlock._guard.guard")
    if guards is None or guards.Guard.installed is None:
        _complain("this process is training with no guard")
    attend()


def _add(word: str) -> None:
    # The file is gone if the first process has exited, and is not there on another node.
    with suppress(KeyError, OSError):
        descriptor = os.open(os.environ[_FILE], os.O_WRONLY | os.O_APPEND)
        with open(descriptor, "w") as file:
            print(word, file=file)


def _conclude(first_process: int) -> None:
    if os.getpid() != first_process:  # A fork inherits what is to be run at exit.
        return
    words = []
    with suppress(KeyError, OSError):
        file = Path(os.environ[_FILE])
        words = file.read_text().split()
        file.unlink()
    has_used_torch = "torch" in words or "torch" in sys.modules
    if has_used_torch and not _is_settled and "settled" not in words:
        _complain("nothing was guarded")


def _complain(what: str) -> None:
    # Not through `warnings`, which training scripts often silence.
    print(
        f"shardlock: warning: SHARDLOCK_GUARD={os.environ.get('SHARDLOCK_GUARD')} is set, but "
        f"{what}: no trainer of TRL, ms-swift, transformers, verl or Trinity-RFT was seen to "
        "start. In a loop of your own, use `shardlock.Guard`.",
        file=sys.stderr,
    )
