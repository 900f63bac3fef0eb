"""Gives each run a folder of its own for its journals."""

import itertools
import shlex
import sys
import time
from pathlib import Path

from ..errors import InputError

_CLAIM = "run.txt"
_JOURNAL = "job.journal"
# Every rank makes the same claims in the same order, so the count names one claim on all of them.
_claims = itertools.count()


def claim(folder: Path) -> Path:
    """The path for `Guard(journal=...)`, in `folder` or else in its first free `run-N`.

    The first rank to get here chooses, and tells the others through the process group's store.
    No rank waits for a later one, as it would in a collective.
    """
    import torch.distributed as dist

    from .._torch.ranks import position

    rank, ranks = position()
    if ranks == 1:
        return _claim_first_free(folder) / _JOURNAL
    store = dist.distributed_c10d._get_default_store()
    key = f"shardlock/journals/{next(_claims)}"
    # A store can outlive its ranks, as torchrun's does when it restarts them.
    key += f"/{store.add(f'{key}/rank{rank}', 1)}"
    if store.add(f"{key}/arrivals", 1) == 1:
        chosen = folder
        try:
            chosen = _claim_first_free(folder)
        finally:
            store.set(key, str(chosen.relative_to(folder)))
    chosen = folder / store.get(key).decode()
    if any(chosen.glob(f"*.rank{rank}.journal")):  # Nodes need not share a disk.
        raise InputError(
            f"SHARDLOCK_JOURNAL: {chosen} has another run's journal; name a new folder"
        )
    return chosen / _JOURNAL


def _claim_first_free(folder: Path) -> Path:
    candidate, number = folder, 1
    try:
        while not _claim(candidate):
            number += 1
            candidate = folder / f"run-{number}"
    except OSError as error:
        raise InputError(f"SHARDLOCK_JOURNAL: cannot write in {folder}: {error}") from error
    if candidate != folder:
        message = f"shardlock: {folder} belongs to an earlier run, so journals go to {candidate}"
        print(message, file=sys.stderr)
    return candidate


def _claim(folder: Path) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.glob("*.journal")):
        return False
    try:
        # Of two runs that start together, only one can create the file.
        with (folder / _CLAIM).open("x", errors="backslashreplace") as file:
            print(time.strftime("%Y-%m-%d %H:%M:%S %z"), shlex.join(sys.argv[:1]), file=file)
    except FileExistsError:
        return False
    return True
