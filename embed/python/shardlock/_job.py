"""A job as the native machine is told of it. Sizes are bytes on one rank."""

import sys
import warnings
from dataclasses import dataclass, field

from . import _native
from .errors import InputError

Size = tuple[int, int]  # Whole, and one rank's shard.
# Less than a page of memory is no size for anything here, and was meant in some other unit.
_PLAUSIBLE_BYTES_MIN = 4096


@dataclass
class Model:
    name: str
    role: str
    shards: int = 1
    weights: Size = (0, 0)
    adapters: list[tuple[str, str, Size]] = field(default_factory=list)  # Name, role, size.
    grads: int = 0
    optimizer: int = 0
    kv: int = 0
    working: dict[str, int] = field(default_factory=dict)  # By verb.
    tied: bool = False
    streamed: bool = False
    refreshed: bool = False
    server: bool = False  # A reward model or a teacher that an engine runs.
    serves: str | None = None
    max_lag: int = 0
    floor: int = 0


@dataclass
class Job:
    ranks: int = 1
    ranks_per_node: int = 1
    gpu_memory: int | None = None
    host_memory: int | None = None
    floor: int = 0
    unreturned: int = 0  # What the last `trim` left behind. It is charged like the floor.
    caching: bool = False
    offload_chunk: int = 0  # With none, parts move whole.
    supplied_batches: bool = True  # Until something generates.
    models: list[Model] = field(default_factory=list)


def count(what: str, value: int, least: int = 0, most: int = 2**62) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise InputError(f"{what} must be a whole number from {least} to {most}, not {value!r}")
    return value


def size(what: str, value: str | int) -> int:
    """Bytes, from a count or from text such as "80GiB"."""
    if not isinstance(value, str):
        if 0 < count(f'{what}, unless it is text such as "80GiB",', value) < _PLAUSIBLE_BYTES_MIN:
            warnings.warn(
                f"{what}={value} has no unit, so it is taken as {value} bytes; write "
                f'"{value}GiB" or "{value}MiB", or "{value}B" if bytes are meant',
                stacklevel=_level_of_caller(),
            )
        return value
    try:
        return _native.parse_size(value)
    except InputError as error:
        raise InputError(f"{what}: {error}") from None


def _level_of_caller() -> int:
    """The `stacklevel` of the nearest code that is not shardlock's."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("shardlock."):
        frame, level = frame.f_back, level + 1
    return level
