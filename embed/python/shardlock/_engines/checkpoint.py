"""The names in the checkpoint that an engine was started from. It runs in the engine's process."""

import json
from pathlib import Path
from typing import Any

from .insides import reach


def tensor_names(engine: Any, setting: str) -> set[str]:
    """Empty unless the setting names a folder of safetensors files."""
    folder = reach(engine, setting)
    if not isinstance(folder, str | Path):
        return set()
    index, single = Path(folder, "model.safetensors.index.json"), Path(folder, "model.safetensors")
    if index.is_file():
        return set(json.loads(index.read_bytes())["weight_map"])
    if not single.is_file():
        return set()
    with single.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return set(header) - {"__metadata__"}
