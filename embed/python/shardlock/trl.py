"""Guards TRL's trainers, ms-swift's, and others that are built on `transformers.Trainer`."""

import itertools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import transformers
from torch import nn

from ._guard import guard
from ._guard.patches import Patches, weakly
from ._job import Model
from ._trainers import remedies, server
from ._trainers.finding import Found, find
from .errors import InputError

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Guard"]

_ENGINE = "rollout"


class Guard(guard.Guard):
    """A `shardlock.Guard` that finds a trainer's models and its vLLM by itself.

    Install it before the trainer is constructed. It watches the first one that is.
    """

    _finds_everything = True
    _trainer: Callable[[], Any] | None = None
    _is_starting = True  # Until one of its models has run.
    _is_training = False  # The trainer's own `is_in_train` stays set after an exception.

    def install(self) -> "Self":
        super().install()
        self._patches.wrap(transformers.Trainer, "__setattr__", self._assign)
        return self

    def remove(self) -> None:
        super().remove()
        self._trainer = None

    def _assign(self, original: Any, trainer: Any, name: str, value: Any) -> None:
        """A trainer keeps each model in an attribute from before it first moves it."""
        original(trainer, name, value)
        if self._is_ours(trainer):
            if self._is_starting:
                # A list of reward models may have grown, with no assignment to show it.
                self._is_starting = not any(model.has_run for model in self._models)
                self._look(trainer, vars(trainer))
                self._expect_sharding(trainer)
                self._judge.remedies = remedies.for_trainer(trainer, self._models)
            else:
                self._look(trainer, {name: value})
        elif name == "accelerator" and value is not None:
            self._meet(trainer)
        elif name == "is_in_train" and value and _is_modelled(trainer.accelerator):
            self._pass_over(trainer)

    def _is_ours(self, trainer: Any) -> bool:
        return self._trainer is not None and self._trainer() is trainer

    def _meet(self, trainer: Any) -> None:
        if self._trainer is not None and not self._make_way():
            self._pass_over(trainer)
        elif _is_modelled(trainer.accelerator):
            self._adopt(trainer)
        else:
            self._refuse(trainer, "the guard does not model DeepSpeed or FSDP1; use FSDP2 or DDP")

    def _make_way(self) -> bool:
        """Whether it has stopped watching the last trainer, so that a new one can be watched."""
        return False

    def _refuse(self, trainer: Any, reason: str) -> None:
        raise InputError(reason)

    def _pass_over(self, trainer: Any) -> None:
        reason = "it watches one trainer at a time, from that trainer's construction"
        self._cannot_watch(f"this {type(trainer).__name__}", reason)

    def _adopt(self, trainer: Any) -> None:
        self._trainer, self._is_starting = weakly(trainer), True
        self._seen: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._names: dict[str, str] = {}  # By the path at which each model was found.
        self._patches.wrap(type(trainer), "train", self._train)
        self._patches.wrap(type(trainer), "evaluate", self._explained)
        self._patches.wrap(type(trainer), "_load_best_model", self._load)
        # A run that resumes loads the weights earlier, perhaps before it has an optimizer.
        self._patches.wrap(type(trainer), "_load_optimizer_and_scheduler", self._load)
        self._look(trainer, vars(trainer))

    def _train(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        was_training = self._is_training
        self._is_training |= self._is_ours(trainer)
        try:
            return self._explained(original, trainer, *args, **kwargs)
        finally:
            self._is_training = was_training

    def _load(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """Records a loaded checkpoint. A run that does not resume passes `None` for its path."""
        result = original(trainer, *args, **kwargs)
        has_checkpoint = None not in (*args[:1], *kwargs.values())
        is_watched = any(model.name == "actor" for model in self._models)
        if has_checkpoint and is_watched and self._is_ours(trainer):
            self.declare("resume actor")
        return result

    def _look(self, trainer: Any, attributes: Mapping[str, Any]) -> None:
        for found in find(attributes):
            if id(found.thing) in self._seen or self._is_too_early(found):
                continue
            self._seen[id(found.thing)] = found.thing
            try:
                if found.kind == "model":
                    self._take_model(trainer, found)
                else:
                    self._take_engine(trainer, found)
            except InputError as error:
                what = f"`{found.path}` ({type(found.thing).__name__})"
                self._cannot_watch(what, str(error), found.thing)

    def _is_too_early(self, found: Found) -> bool:
        return self._is_starting and found.kind == "model" and self._may_run_elsewhere(found)

    def _may_run_elsewhere(self, found: Found) -> bool:
        """A trainer runs its own models on the GPU. A user's, such as a judge, may stay off it."""
        if found.role and found.holder is None:
            return False
        return not self._is_on_gpu(found.thing)

    def _is_on_gpu(self, module: nn.Module) -> bool:
        return all(p.device.type == self._card.kind for p in module.parameters())

    def _take_model(self, trainer: Any, found: Found) -> None:
        module = found.thing
        if self._adds_nothing(module):
            return
        if self._may_run_elsewhere(found):
            raise InputError("it is not on the GPU, and may be meant to run where it is")
        # All that the rules ask of a model of no known purpose is whether it may be trained.
        may_be_trained = any(parameter.requires_grad for parameter in module.parameters())
        role = found.role or ("critic" if may_be_trained else "reward")
        shards = self._future_shards(trainer, module, role)
        self.watch(self._name(found, role), module, role=role, shards=shards)

    def _future_shards(self, trainer: Any, module: nn.Module, role: str) -> int:
        # Trainers leave a teacher or a reward model whole, as often as not.
        if role not in ("actor", "ref"):
            return 1
        # ms-swift may load a model straight on to the GPU. It has fitted, so that is let pass.
        if self._card.kind != "cpu" and self._is_on_gpu(module):
            return 1
        return _shards(trainer.accelerator)

    def _expect_sharding(self, trainer: Any) -> None:
        """A model that was let pass must not come back whole, once it has left the GPU."""
        for model in self._models:
            module = model.parts.module
            if module is None or model.spec.shards > 1 or model.parts.has_units:
                continue
            shards = self._future_shards(trainer, module, model.parts.role)
            if shards > 1:
                model.follow()
                model.spec.shards = shards
                model.survey()

    def _adds_nothing(self, module: nn.Module) -> bool:
        """As for a loss with no parameters, DDP's wrapper, or one around a policy and its critic."""
        roots = (model.parts.module for model in self._models)
        watched = {id(inner) for root in roots if root is not None for inner in root.modules()}
        others = (inner for inner in module.modules() if id(inner) not in watched)
        return not any(True for inner in others for _ in inner.parameters(recurse=False))

    def _name(self, found: Found, role: str) -> str:
        if role == "actor":
            return role
        if found.path not in self._names:
            stem = found.role or found.short_name
            numbered = (f"{stem}{number}" for number in itertools.count(found.place or 0))
            names = numbered if found.place is not None else itertools.chain([stem], numbered)
            taken = {_ENGINE, "actor", *(model.name for model in self._models)}
            self._names[found.path] = next(name for name in names if name not in taken)
        return self._names[found.path]

    def _take_engine(self, trainer: Any, found: Found) -> None:
        actors = [model.name for model in self._models if model.parts.role == "actor"]
        if found.role is not None:
            raise InputError(f"it serves a {found.role}, and is never synced with the actor")
        if not actors:
            raise InputError("the actor that it serves is not watched")
        if self._names.setdefault(_ENGINE, found.path) != found.path:
            raise InputError(f"it follows one engine, `{self._names[_ENGINE]}`")
        if found.kind == "engine":
            # With sleep mode on, TRL's `VLLMGeneration` has already dropped its weights.
            is_dummy = getattr(found.holder, "enable_sleep_mode", False) is True
            self.watch_engine(_ENGINE, found.thing, serves=actors[0], dummy=is_dummy)
            return
        server.require_followable(found.thing, trainer)
        watcher = server.WatchedServer(self._judge, _ENGINE, actors[0], self._follow_all)
        patches = Patches()
        watcher.install(found.thing, patches)
        self._add_engine(Model(_ENGINE, "rollout", serves=actors[0]), watcher, patches, found.thing)
        self._judge.observe(f"start {_ENGINE}")


def _is_modelled(accelerator: Any) -> bool:
    fsdp = getattr(accelerator.state, "fsdp_plugin", None)
    deepspeed = getattr(accelerator.state, "deepspeed_plugin", None)
    return deepspeed is None and (fsdp is None or fsdp.fsdp_version == 2)


def _shards(accelerator: Any) -> int:
    if getattr(accelerator.state, "fsdp_plugin", None) is None:
        return 1
    replicas = getattr(getattr(accelerator, "parallelism_config", None), "dp_replicate_size", 1)
    return int(accelerator.num_processes // replicas)
