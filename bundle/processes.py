"""Runs a program until a deadline, and leaves none of its processes behind to hold the GPU."""

import ctypes
import os
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
# A killed process may spend seconds in the driver, giving back pinned memory.
EXIT_SECONDS_MAX = 15


def run_until(
    deadline: float,
    command: list[str],
    folder: Path,
    environment: dict[str, str],
    stdout: IO[bytes],
    stderr: IO[bytes],
) -> int | None:
    """The exit status, or None if `time.monotonic()` reached `deadline` first."""
    prctl = ctypes.CDLL(None).prctl
    # Orphans then become our children. Launchers put their workers in groups of their own,
    # where killing the program's group would miss them.
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A shell that ran `exec` may have left us children that are not ours to end.
    inherited = children()
    die_with_us = partial(prctl, PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    try:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
            preexec_fn=die_with_us,  # noqa: PLW1509 (the runner has no threads)
        )
        return process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        return None
    finally:
        kill_descendants(sparing=inherited)


def kill_descendants(sparing: set[int]) -> None:
    """Kills our children and their groups, and then the orphans that those leave, until none is."""
    deadline = time.monotonic() + EXIT_SECONDS_MAX
    while (left := children() - sparing) and time.monotonic() < deadline:
        for child in left:
            with suppress(OSError):
                if os.getsid(child) != os.getsid(0):
                    os.killpg(os.getpgid(child), signal.SIGKILL)
                os.waitpid(child, os.WNOHANG)
        time.sleep(0.01)


def children() -> set[int]:
    found = set()
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            # The name comes before these fields, and may hold any character.
            parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                found.add(int(folder.name))
    return found
