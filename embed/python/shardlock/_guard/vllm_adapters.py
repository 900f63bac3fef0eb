"""The LoRA adapters that vLLM holds, as in `lora/worker_manager.py` of release 0.35."""

from collections.abc import Iterable
from typing import Any


class Adapters:
    """vLLM knows an adapter by its id alone, and evicts the one that was used longest ago."""

    def __init__(self, ids: Iterable[int], capacity: int | None) -> None:
        self._ids = dict.fromkeys(ids)  # In the order of their last use.
        self._capacity = capacity

    def would_load(self, request: Any) -> bool:
        return _id_of(request) not in self._ids or bool(getattr(request, "load_inplace", False))

    def use(self, request: Any) -> None:
        self.remove(_id_of(request))
        self._ids[_id_of(request)] = None
        if self._capacity and len(self._ids) > self._capacity:
            self.remove(next(iter(self._ids)))

    def remove(self, adapter_id: int) -> None:
        self._ids.pop(adapter_id, None)


def is_request(value: Any) -> bool:
    return hasattr(value, "lora_int_id")


def _id_of(request: Any) -> int:
    return int(request.lora_int_id)
