"""Looks inside an engine. All of this runs in the process that has the engine or its model.

A `host` is an engine, or one of vLLM's workers.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch.tensors import held_bytes, tensors_in

# vLLM gives these defaults, and few checkpoints have them.
_OPTIONAL = ("*.q_scale", "*.k_scale", "*.v_scale", "*.prob_scale")


class Contents(NamedTuple):
    """What an engine's model holds on one GPU."""

    parameters: dict[str, torch.dtype]
    buffers: dict[str, torch.dtype]
    ties: list[list[str]]  # The names of each parameter that has several.
    optional: set[str]  # Parameters that need not be loaded, even after a sleep at level 2.
    is_worker: bool  # The model is a vLLM worker's, and so in a layout of vLLM's own.
    is_quantised: bool
    is_split: bool  # Over several GPUs.
    can_reload: bool
    weights_bytes: int
    kv_bytes: int

    def first_names(self) -> dict[str, str]:
        """For each name of a tied parameter, the one that it has in `parameters`."""
        return {name: tie[0] for tie in self.ties for name in tie}


def reach(start: Any, path: str) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, None), path.split("."), start)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)


def core_of(engine: Any) -> Any:
    """An `LLM` passes every call on to its `LLMEngine`, and a wrapper may keep an `LLM`."""
    cores = (reach(engine, path) for path in ("llm_engine", "llm.llm_engine"))
    return next((core for core in cores if core is not None), engine)


def read(engine: Any, path: str) -> Any:
    return reach(core_of(engine), path)


def worker_in(host: Any) -> Any:
    """vLLM's worker, if it is in this process."""
    worker = host if hasattr(host, "model_runner") else read(host, "model_executor.driver_worker")
    return worker if reach(worker, "model_runner.model") is not None else None


def model_in(host: Any) -> nn.Module | None:
    runner = reach(worker_in(host), "model_runner")
    # `runner.model` may be a wrapper that replays CUDA graphs.
    served = runner.get_model() if hasattr(runner, "get_model") else reach(runner, "model")
    candidates = (served, host, reach(host, "model"))
    return next((it for it in candidates if isinstance(it, nn.Module)), None)


def parameters_of(model: nn.Module) -> dict[str, Tensor]:
    return {plain(name): parameter for name, parameter in model.named_parameters()}


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    return {plain(name): buffer for name, buffer in model.named_buffers()}


def plain(name: str) -> str:
    """vLLM wraps layers for LoRA, and loads them under the names that they had."""
    return name.replace(".base_layer.", ".")


def survey(host: Any) -> Contents | None:
    model, worker = model_in(host), worker_in(host)
    if model is None:
        return None
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(plain(name))
    parameters = parameters_of(model)
    kept = reach(worker, "vllm_config.model_config.sleep_preserve_parameter_names") or ()
    patterns = (*_OPTIONAL, *kept)
    return Contents(
        parameters={name: parameter.dtype for name, parameter in parameters.items()},
        buffers={name: buffer.dtype for name, buffer in buffers_of(model).items()},
        ties=[tie for tie in names.values() if len(set(tie)) > 1],
        optional={name for name in parameters if any(fnmatchcase(name, it) for it in patterns)},
        is_worker=worker is not None,
        is_quantised=reach(worker, "vllm_config.model_config.quantization") is not None,
        is_split=(reach(worker, "vllm_config.parallel_config.world_size") or 1) > 1,
        can_reload=reloader_in(host) is not None,
        weights_bytes=0 if worker is None else held_bytes(parameters.values()),
        kv_bytes=held_bytes(tensors_in(reach(worker, "model_runner.kv_caches"))),
    )


def reloader_in(host: Any) -> Any:
    """vLLM's `reload_weights`, unless it is too old to take tensors."""
    for path in ("reload_weights", "model_runner.reload_weights"):
        method = reach(worker_in(host), path)
        if method is not None and accepts(method, weights_iterator=None):
            return method
    return None


def accepts(function: Any, *args: Any, **kwargs: Any) -> bool:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # One that is compiled may not tell.
        return callable(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def obstacle(function: Any, *args: Any, **kwargs: Any) -> str | None:
    """Why calling the function with such arguments would not do its work."""
    if not callable(function):
        return "is not callable"
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        return "is a generator, so a call does nothing"
    if not accepts(function, *args, **kwargs):
        return f"cannot be called with ({', '.join([*args, *(f'{key}=' for key in kwargs)])})"
    return None


def obstacle_in(
    engine: Any, method: str, args: tuple[str, ...], keys: tuple[str, ...]
) -> str | None:
    return obstacle(getattr(engine, method), *args, **dict.fromkeys(keys))
