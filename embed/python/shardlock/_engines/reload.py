"""Loads a vLLM worker by its own `reload_weights`. It runs in the worker's process.

`model.load_weights` only fits the checkpoint's layout. At start-up vLLM goes on to repack experts
and to quantise, and of the two only `reload_weights` does that again. This follows
`model_executor/model_loader/reload/` of vLLM 0.35.
"""

import contextlib
import functools
import pickle
import queue
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from .access import Weights
from .insides import model_in, plain, reloader_in, replaced

_LAYERWISE = "vllm.model_executor.model_loader.reload.layerwise"


def reload(host: Any, weights: Weights) -> list[str]:
    """Returns the parameters that vLLM has made up with zeros."""
    model: Any = model_in(host)
    load, reloader = model.load_weights, reloader_in(host)
    if reloader is None:
        load(weights)
        return []
    _name_loaders(model)
    unfinished: list[str] = []
    errors: list[BaseException] = []

    def load_and_look(*args: Any, **kwargs: Any) -> Any:
        try:
            with _catching_direct_writes(model):
                loaded = load(*args, **kwargs)
        except BaseException as error:  # noqa: BLE001 (it is raised below)
            # vLLM has to finish. Its layers would otherwise keep these tensors for the next reload.
            errors.append(error)
            return None
        unfinished.extend(_unfinished(model))
        return loaded

    try:
        with replaced(model, "load_weights", load_and_look):
            reloader(weights_iterator=weights)
    finally:
        if errors:
            raise errors.pop()
    return unfinished


def _name_loaders(model: nn.Module) -> None:
    """A reload reads the name of each parameter's loader, and some of MiniMax-M2's have none."""
    for parameter in model.parameters():
        loader = getattr(parameter, "weight_loader", None)
        if isinstance(loader, functools.partial):
            vars(loader).setdefault("__name__", "weight_loader")


@contextlib.contextmanager
def _catching_direct_writes(model: nn.Module) -> Iterator[None]:
    """gpt-oss's loader fills its experts by `parameter.copy_`, and not through vLLM's hooks.

    In a reload those parameters are on meta, so the values would be lost. This gives such a layer
    its memory at the first write, and has vLLM repack it after the last.
    """
    layerwise: Any = sys.modules.get(_LAYERWISE)

    def write(layer: nn.Module, key: str, awaited: set[str], values: Tensor) -> None:
        record = layerwise.get_layerwise_info(layer)
        layerwise.materialize_layer(layer, record)
        getattr(layer, key).data.copy_(values)
        awaited.discard(key)
        if not awaited:
            layerwise._layerwise_process(layer, record)

    with contextlib.ExitStack() as undo:
        for layer in model.modules() if hasattr(layerwise, "_layerwise_process") else ():
            blanks = {key: it for key, it in layer.named_parameters(recurse=False) if it.is_meta}
            awaited = set(blanks)
            for key, blank in blanks.items() if "w13_bias" in blanks else ():
                hook = functools.partial(write, layer, key, awaited)
                undo.enter_context(replaced(blank, "copy_", hook))
        yield


def _unfinished(model: nn.Module) -> Iterator[str]:
    """A layer is rebuilt once it has all of its tensors, or else at the end, from what it has."""
    records = getattr(sys.modules.get(_LAYERWISE), "LAYERWISE_INFO", {})
    for path, layer in model.named_modules():
        record = records.get(layer)
        if record is None or not record.loaded_weights:
            continue
        pieces: dict[str, set[Any]] = {}
        for key, call in record.loaded_weights:
            shard = call.arguments.get("loaded_shard_id", call.arguments.get("shard_id"))
            pieces.setdefault(key, set()).add((shard, call.arguments.get("expert_id")))
        for key, parameter in layer.named_parameters(recurse=False):
            # A parameter on meta awaits its values. Scales may be left to be computed.
            is_absent = key not in pieces and parameter.is_meta and key.endswith(("weight", "bias"))
            if is_absent or _lacks_a_piece(layer, key, pieces.get(key, set())):
                yield plain(f"{path}.{key}")


def _lacks_a_piece(layer: Any, key: str, pieces: set[tuple[Any, int | None]]) -> bool:
    """Whether a parameter that joins several tensors, such as `qkv_proj`, was given too few."""
    shards = {shard for shard, _ in pieces}
    experts = {expert for _, expert in pieces}
    if not pieces or not all(isinstance(shard, str | int) for shard in shards):
        return False  # It came whole.
    if experts == {None}:
        return len(shards) < len(getattr(layer, "output_sizes", ()))
    if key not in ("w13_weight", "w2_weight") or len(experts) == 1:
        return False  # All experts may come in one tensor, under the first one's number.
    is_gated = getattr(layer.moe_config, "is_act_and_mul", True)
    shards_each = 2 if key == "w13_weight" and is_gated else 1
    return len(pieces) < shards_each * len(getattr(layer, key))


class _Feed:
    """`reload_weights` pulls from one iterator, while another process can only push in many calls.

    So it runs in a thread, and each call returns once the thread has taken its tensors.
    """

    def __init__(self, worker: Any) -> None:
        self._buckets: queue.Queue[list[tuple[str, Tensor]] | None] = queue.Queue(maxsize=1)
        thread = ThreadPoolExecutor(1)
        self._outcome = thread.submit(self._run, worker)
        thread.shutdown(wait=False)

    def put(self, bucket: list[tuple[str, Tensor]]) -> None:
        self._buckets.put(bucket)

    def finish(self) -> list[str]:
        self._buckets.put(None)
        return self._outcome.result()

    def _run(self, worker: Any) -> list[str]:
        weights = (pair for bucket in iter(self._buckets.get, None) for pair in bucket)
        try:
            if worker.device.type != "cpu":
                torch.accelerator.set_device_index(worker.device)
            with torch.no_grad():
                return reload(worker, weights)
        finally:
            for _ in weights:  # The sender would otherwise wait for good.
                pass


def begin(worker: Any) -> None:
    with contextlib.suppress(Exception):  # Of a sender that was interrupted.
        finish(worker)
    worker._shardlock_feed = _Feed(worker)


def feed(worker: Any, bucket: list[tuple[str, Tensor]]) -> None:
    worker._shardlock_feed.put(bucket)


def finish(worker: Any) -> list[str]:
    unfinished: list[str] = vars(worker).pop("_shardlock_feed").finish()
    return unfinished


def answer(function: Callable[..., Any], args: tuple[Any, ...], worker: Any) -> bytes:
    """The result and the exception, pickled, since vLLM's own encoding loses their types."""
    try:
        return pickle.dumps((function(worker, *args), None))
    except Exception as error:  # noqa: BLE001 (the sender raises it)
        return pickle.dumps((None, error))
