"""Finds the models and engines that nobody watches, at no cost to the passes of the others."""

import gc
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer

from .._torch import optimizers
from .patches import Patches
from .roster import Roster

# Any of transformers' models counts, and another with this many parameters or with a tenth of the
# largest watched model's.
_SIZEABLE = 10_000_000
_ENGINE_PACKAGES = ("vllm", "sglang")
# Each engine's class, by a module that has it. An engine comes before those that it may wrap.
_ENGINE_CLASSES = (
    ("vllm", "LLM"),
    ("vllm.entrypoints.llm", "LLM"),
    ("vllm.v1.engine.async_llm", "AsyncLLM"),
    ("vllm.v1.engine.llm_engine", "LLMEngine"),
    ("sglang", "Engine"),
    ("sglang.srt.entrypoints.engine", "Engine"),
)
_MODEL_REASON = "nothing that it does is checked, and its memory is not counted"
_ENGINE_REASON = "stale or dropped weights in it go unnoticed, and its memory is not counted"


class Unwatched:
    """Reports each once.

    A hook on every module would slow every layer and disturb `torch.compile`. So it learns of
    modules as they are built, and wraps the calls of only the outermost ones' classes.
    """

    def __init__(self, roster: Roster, patches: Patches, report: Callable[[str, str], None]):
        self._roster, self._patches, self._report = roster, patches, report
        self._new: WeakSet[nn.Module] = WeakSet()  # Built since the last `look`.
        self._outermost: WeakSet[nn.Module] = WeakSet()
        self._judged: WeakSet[nn.Module | Optimizer] = WeakSet()
        # By id, since an engine need not be hashable.
        self._excused: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._engines: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._engine_classes: set[type] = set()

    def install(self, objects: Iterable[object]) -> None:
        """`objects` are those that exist already."""
        self._new.update(it for it in objects if _is_parent(it))  # type: ignore[misc]
        self._patches.on_removal(register_module_module_registration_hook(self._adopt).remove)
        self._patches.wrap(nn.Module, "__setstate__", self._copy)
        self.look()

    def excuse(self, thing: Any) -> None:
        """A model or an engine that is not to be reported, nor what lies directly inside it."""
        parts = [] if isinstance(thing, nn.Module) else getattr(thing, "__dict__", {}).values()
        for part in [thing, *parts]:
            for one in part.modules() if issubclass(type(part), nn.Module) else [part]:
                with suppress(TypeError):  # What has no weak references is no model or engine.
                    self._excused[id(one)] = one

    def look(self, is_due: bool = False) -> None:
        """Sorts out the modules, if any were built since the last time."""
        if not (self._new or is_due):
            return
        modules = {*self._new, *self._outermost}
        self._new.clear()
        modules -= {child for module in modules for child in module._modules.values()}
        self._outermost = WeakSet(modules)
        for module in modules:
            if _package(module) in _ENGINE_PACKAGES:
                self.excuse(module)
            elif self._is_unwatched_model(module):
                self._patches.wrap(type(module), "__call__", self._pass, purpose="unwatched")

    def notice_sharding(self, units: Iterable[nn.Module]) -> None:
        self.look()
        for unit in units:
            if id(unit) not in self._excused and not self._roster.sharing(unit):
                holders = (root for root in self._outermost if unit in root.modules())
                self._judge(next(holders, unit), "is sharded")

    def notice_step(self, optimizer: Optimizer) -> None:
        self.notice_engines()
        if optimizer in self._judged:
            return
        self._judged.add(optimizer)
        self.look()
        stepped = self._strangers(p for p in optimizers.parameters(optimizer) if p.requires_grad)
        if not self._is_sizeable(stepped.values()):
            return
        for root in list(self._outermost):
            if not stepped.keys().isdisjoint(map(id, root.parameters())):
                self._judge(root, "is stepped")
        if self._is_sizeable(left := self._strangers(stepped.values()).values()):
            what = f"the {show_count(left)} parameters that a `{type(optimizer).__name__}` steps"
            self._report(what, "they belong to no model that it watches, so its steps go unseen")

    def notice_engines(self) -> None:
        homes = ((sys.modules.get(home), name) for home, name in _ENGINE_CLASSES)
        found = (vars(home).get(name) for home, name in homes if home is not None)
        classes = [kind for kind in found if isinstance(kind, type)]
        if imported := set(classes) - self._engine_classes:
            self._engine_classes |= imported
            for kind in imported:
                self._patches.wrap(kind, "__init__", self._build_engine, purpose="unwatched")
            for engine in gc.get_objects():
                if issubclass(type(engine), tuple(imported)):
                    self._engines[id(engine)] = engine
        for kind in classes:
            for key, engine in list(self._engines.items()):
                inner = getattr(engine, "llm_engine", engine)
                if isinstance(engine, kind) and not {key, id(inner)} & set(self._excused):
                    self.excuse(engine)
                    self._report(f"an engine of class `{type(engine).__name__}`", _ENGINE_REASON)
        self._engines.clear()

    def _build_engine(self, original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        self._engines[id(engine)] = engine

    def _adopt(self, parent: nn.Module, _name: str, _child: nn.Module | None) -> None:
        if not torch.compiler.is_compiling() and _is_parent(parent, is_complete=False):
            self._new.add(parent)
            if _is_transformer(parent):  # It may run before the next `look`.
                self._patches.wrap(type(parent), "__call__", self._pass, purpose="unwatched")

    def _copy(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if _is_parent(module):
            self._adopt(module, "", None)

    def _pass(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not self._roster.run_by(module):
            self.look()
            # Other modules of its class may be layers of any model.
            is_whole = _is_transformer(module) or module in self._outermost
            if is_whole and module not in self._judged:
                self._judged.add(module)
                self._judge(module, "runs")
        return original(module, *args, **kwargs)

    def _judge(self, module: nn.Module, deed: str) -> None:
        if not self._is_unwatched_model(module):
            return
        strangers = self._strangers(module.parameters())
        # A wrapper, such as one around a policy and its critic, is named after what it adds.
        inside = (it for it in module.modules() if _is_transformer(it))
        named = next((it for it in inside if strangers.keys() & map(id, it.parameters())), module)
        count = show_count(p for p in named.parameters() if id(p) in strangers)
        self.excuse(named)
        what = f"a `{type(named).__name__}` of {count} parameters"
        self._report(f"{what}, which {deed} in this process", _MODEL_REASON)

    def _is_unwatched_model(self, module: nn.Module) -> bool:
        if id(module) in self._excused or self._roster.run_by(module):
            return False
        strangers = self._strangers(module.parameters()).values()
        return bool(strangers) and (_is_transformer(module) or self._is_sizeable(strangers))

    def _strangers(self, parameters: Iterable[Tensor]) -> dict[int, Tensor]:
        """Those that belong to nothing which is watched or excused, by id."""
        modules = [it for it in self._excused.values() if issubclass(type(it), nn.Module)]
        known: list[Tensor | None] = []
        for model in self._roster.models:
            known += model.parts.parameters()
            # Its modules may have FSDP's gathered copies, or layers that it has just gained.
            modules += [] if (root := model.parts.module) is None else root.modules()
        known += [parameter for module in modules for parameter in module._parameters.values()]
        ids = set(map(id, known))
        return {id(parameter): parameter for parameter in parameters if id(parameter) not in ids}

    def _is_sizeable(self, parameters: Iterable[Tensor]) -> bool:
        watched = [_count(model.parts.parameters()) for model in self._roster.models]
        return _count(parameters) > min(_SIZEABLE, max(watched) // 10 if watched else _SIZEABLE)


def show_count(parameters: Iterable[Tensor]) -> str:
    count = _count(parameters)
    for scale, suffix in ((10**9, "B"), (10**6, "M")):
        if count >= scale:
            return f"{count / scale:.1f}{suffix}"
    return f"{count:,}"


def _count(parameters: Iterable[Tensor]) -> int:
    sized = (parameter for parameter in parameters if not nn.parameter.is_lazy(parameter))
    # ZeRO-3 leaves each parameter empty between its uses.
    return sum({id(it): getattr(it, "ds_numel", it.numel()) for it in sized}.values())


def _is_parent(thing: object, is_complete: bool = True) -> bool:
    """Whether it is a module that can be kept in a set, and if it is complete has children."""
    if not issubclass(type(thing), nn.Module) or type(thing).__hash__ is None:
        return False
    children = vars(thing).get("_modules")
    return isinstance(children, dict) and (bool(children) or not is_complete)


def _is_transformer(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


def _package(thing: object) -> str:
    return type(thing).__module__.partition(".")[0]
