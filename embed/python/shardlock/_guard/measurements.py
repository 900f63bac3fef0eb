"""Measures what a launch leaves open, for `shardlock check LAUNCH --journals FOLDER`.

That is the lengths of the sequences that are trained on, and the process floor. Both go to a small
file beside the journal, which is written again at each optimizer step.
"""

import contextlib
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import Tensor

_FORMAT = 1
_ENDING = ".measured.json"


class Measurements:
    def __init__(self, journal: Path) -> None:
        self._path: Path | None = journal.with_suffix(_ENDING)
        self._largest: dict[str, int] = {}
        # Since the last step: the tokens, the sequences and the longest sequence of each pass.
        self._passes: list[Tensor] = []
        # Since the last step: the latest and the most that lay outside PyTorch's allocator.
        self._outside = self._most_outside = 0
        # The journal starts afresh, so an earlier run's figures must not stay beside it.
        with contextlib.suppress(OSError):
            journal.with_suffix(_ENDING).unlink()

    def note_pass(self, inputs: Mapping[str, Any]) -> None:
        """The counts stay on their device until the step, so that no pass waits for the GPU."""
        if self._path and (counts := _count(inputs)) is not None:
            self._passes.append(counts)

    def note_outside(self, outside: int) -> None:
        self._outside, self._most_outside = outside, max(self._most_outside, outside)

    def end_step(self) -> None:
        if self._path is None:
            return
        passes, self._passes = self._passes, []
        # An engine that sleeps in this process makes the figure negative, and then only a reading
        # from when it was awake is right. Any other engine is smallest now.
        found = {"floor_bytes": self._outside if self._outside >= 0 else self._most_outside}
        self._most_outside = 0
        try:
            if passes:
                tokens, sequences, longest = zip(*(it.tolist() for it in passes), strict=True)
                found["mean_tokens"] = round(sum(tokens) / max(sum(sequences), 1))
                found["max_tokens"] = max(longest)
            larger = {key: it for key, it in found.items() if it > self._largest.get(key, 0)}
            if larger:
                self._largest |= larger
                partial = self._path.with_suffix(".partial")
                partial.write_text(json.dumps({"format": _FORMAT, **self._largest}) + "\n")
                partial.replace(self._path)
        except (OSError, RuntimeError) as error:
            self._path = None
            warnings.warn(f"shardlock measures no more lengths: {error}", stacklevel=2)


def _count(inputs: Mapping[str, Any]) -> Tensor | None:
    """The tokens, the sequences and the longest sequence in a call of a Transformers model."""
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if _has_values(mask) and mask.ndim == 2:
        lengths = mask.count_nonzero(dim=1)
        return torch.stack([lengths.sum(), lengths.count_nonzero(), lengths.max()])
    if not _has_values(positions):
        return None
    # Of a multimodal model's four rows, only the first counts every token.
    if positions.ndim == 3 and len(positions) == 4:
        positions = positions[0]
    if positions.ndim != 2:
        return None
    # Packed sequences each count from 0. So may padding, so a sequence is known by its 1.
    sequences = (positions == 1).sum()
    return torch.stack([positions.count_nonzero() + sequences, sequences, positions.max() + 1])


def _has_values(value: Any) -> TypeGuard[Tensor]:
    return type(value) is Tensor and not (value.is_meta or value.is_nested) and value.numel() > 0
