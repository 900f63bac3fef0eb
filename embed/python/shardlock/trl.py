"""Guards TRL's trainers, and others that are built on `transformers.Trainer` in the same way."""

from typing import TYPE_CHECKING, Any

import transformers
from torch import nn

from ._guard import guard
from .errors import InputError

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Guard"]

_ROLES = {"ref_model": "ref", "teacher_model": "teacher"}


class Guard(guard.Guard):
    """A `shardlock.Guard` that finds a trainer's models and its colocated vLLM by itself.

    Install it before the trainer is constructed. It watches the first one that is.
    """

    _trainer: Any = None
    _actor: nn.Module | None = None

    def install(self) -> "Self":
        super().install()
        self._patches.wrap(transformers.Trainer, "__init__", self._construct)
        self._patches.wrap(transformers.Trainer, "__setattr__", self._assign)
        return self

    def remove(self) -> None:
        super().remove()
        self._trainer = self._actor = None

    def _construct(self, original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        if self._trainer is None:
            self._trainer, self._actor = trainer, args[0] if args else kwargs.get("model")
        original(trainer, *args, **kwargs)

    def _assign(self, original: Any, trainer: Any, name: str, value: Any) -> None:
        """A trainer keeps each model in an attribute from before it first moves it."""
        original(trainer, name, value)
        if trainer is not self._trainer:
            return
        if name == "accelerator":
            self._watch_once("actor", self._actor, "actor", self._shards())
            for attribute in ("reward_funcs", *_ROLES):
                self._watch_attribute(attribute, getattr(trainer, attribute, None))
        elif hasattr(trainer, "accelerator"):
            self._watch_attribute(name, value)

    def _watch_attribute(self, name: str, value: Any) -> None:
        if name in _ROLES:
            self._watch_once(_ROLES[name], value, _ROLES[name], self._shards())
        elif name == "reward_funcs":
            for index, reward in enumerate(value or ()):
                self._watch_once(f"reward{index}", reward, "reward", 1)
        elif name == "vllm_generation" and hasattr(value, "llm") and not self._engines:
            # With sleep mode on, it has already dropped its weights.
            self.watch_engine("rollout", value.llm, serves="actor", dummy=value.enable_sleep_mode)

    def _watch_once(self, name: str, module: Any, role: str, shards: int) -> None:
        if not isinstance(module, nn.Module) or any(model.name == name for model in self._models):
            return
        if self._name_of(module) is None:
            self.watch(name, module, role=role, shards=shards)

    def _shards(self) -> int:
        accelerator = self._trainer.accelerator
        fsdp = getattr(accelerator.state, "fsdp_plugin", None)
        deepspeed = getattr(accelerator.state, "deepspeed_plugin", None)
        if deepspeed is not None or (fsdp is not None and fsdp.fsdp_version != 2):
            raise InputError("the guard does not model DeepSpeed or FSDP1; use FSDP2 or DDP")
        return 1 if fsdp is None else int(accelerator.num_processes)
