"""The guard of one of verl's workers. verl calls a trained model with its optimizer an engine."""

import gc
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .._guard.guard import Guard
from .._job import Model
from .._torch.ranks import position
from ..errors import InputError
from . import remedies
from .rollouts import Rollouts


def role_of(engine: Any) -> str:
    is_frozen = engine.engine_config.forward_only
    if engine.model_config.model_type == "value_model":
        return "reward" if is_frozen else "critic"
    return "ref" if is_frozen else "actor"


class VerlGuard(Guard):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rollouts = Rollouts(self)
        self._engines_by_name: WeakValueDictionary[str, Any] = WeakValueDictionary()

    def name_of(self, engine: Any) -> str | None:
        return next((name for name, it in self._engines_by_name.items() if it is engine), None)

    def has_actor(self) -> bool:
        return any(model.name == "actor" for model in self._judge.job.models)

    def watch_module(self, engine: Any, module: nn.Module) -> None:
        """For a module that is about to be sharded by FSDP2."""
        mesh, name = engine.device_mesh, self._name(engine)
        try:
            self.watch(name, module, role=role_of(engine), shards=mesh.size(mesh.ndim - 1))
        except InputError as error:
            self._cannot_watch(f"the memory and moves of `{name}`", str(error), module)

    def after_initialisation(self, engine: Any, dialect: remedies.Dialect) -> None:
        name = self._name(engine)
        self._judge.remedies |= remedies.for_model(name, role_of(engine), engine, dialect)
        if self._is_watched(name):
            return
        strategy = engine.engine_config.strategy
        modules = getattr(engine, "module", None)
        for module in modules if isinstance(modules, list) else [modules]:  # Megatron has several.
            self._ignore(module)
        if strategy != "fsdp2":
            reason = f"it follows `strategy=fsdp2`, and this is `strategy={strategy}`"
            reason += "; its updates and syncs are still checked" * (name == "actor")
            self._cannot_watch(f"the memory and moves of `{name}`", reason)
        if name == "actor":
            self._count_updates_only(engine)

    def after_step(self, engine: Any) -> None:
        if self.name_of(engine) != "actor":
            return
        if not self._is_watched("actor"):
            self._judge.observe("backward actor")
            self._judge.observe("step actor")
        self.rollouts.after_update()

    def after_loading(self, engine: Any) -> None:
        name = self.name_of(engine)
        if name == "actor" or (name and self._is_watched(name) and role_of(engine) == "critic"):
            self.declare(f"resume {name}")

    def has_adapter(self) -> bool:
        return any(model.adapters for model in self._judge.job.models if model.name == "actor")

    def sends_adapter_alone(self) -> bool:
        engine = self._engines_by_name.get("actor")
        return bool(engine and self.has_adapter() and not engine.model_config.lora.get("merge"))

    def server_sizes(self, config: Any) -> tuple[int, int]:
        """A server's weights and KV cache on this GPU. Together they fill the share that it has."""
        from verl.utils.device import get_torch_device

        share = int(get_torch_device().mem_get_info()[1] * config.gpu_memory_utilization)
        actors = (model for model in self._models if model.name == "actor")
        parameters = (it for actor in actors for it in actor.parts.parameters())
        # A `DTensor` counts the elements of all its shards.
        elements = sum(it.numel() for it in parameters if isinstance(it, DTensor))
        dtype = getattr(torch, config.dtype, torch.bfloat16)
        weights = min(elements * dtype.itemsize // config.tensor_model_parallel_size, share)
        return weights, share - weights

    def _is_watched(self, name: str) -> bool:
        return any(model.name == name for model in self._models)

    def _name(self, engine: Any) -> str:
        """Its role, with a number after it if another live engine has that role."""
        if name := self.name_of(engine):
            return name
        name = role = role_of(engine)
        if name in self._engines_by_name:
            gc.collect()
        number = 1
        while name in self._engines_by_name:
            number += 1
            name = f"{role}{number}"
        self._engines_by_name[name] = engine
        self._unwatch(name)
        return name

    def _count_updates_only(self, engine: Any) -> None:
        """An actor of no size that never moves, which is enough to tell that a server is stale."""
        judge = self._judge
        if self.has_actor():  # It has been built again.
            judge.observe("resume actor")
            return
        config = engine.model_config
        has_lora = config.lora_rank > 0 or config.lora.get("rank", 0) > 0
        judge.job.ranks = max(judge.job.ranks, position()[1])
        judge.add(Model("actor", "actor", adapters=[("default", "actor", (0, 0))] * has_lora))
        for transition in ("load actor by=all", "onload actor host=drop", "build-optimizer actor"):
            judge.observe(transition)
