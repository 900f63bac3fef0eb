"""Finds the models, engines and clients of servers that a trainer holds.

What a thing is comes from its class. Only a model's role comes from the attribute that holds it.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from types import ModuleType
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

Kind = Literal["model", "engine", "client"]

# A longer list is data, and holds no models.
_ITEMS_MAX = 64
_ACTOR_ATTRIBUTES = ("model", "model_wrapped", "policy_model")
_ROLES_BY_WORD = {
    "ref": "ref",
    "reference": "ref",
    "teacher": "teacher",
    "reward": "reward",
    "rewards": "reward",
    "rm": "reward",
    "judge": "reward",
    "value": "critic",
    "critic": "critic",
}


class Found(NamedTuple):
    thing: Any
    kind: Kind
    attribute: str  # Of the trainer.
    path: str  # As the user would write it: `trainer.reward_funcs[1].model`.
    place: int | None = None  # In the attribute's list or dictionary.
    holder: Any = None  # The object in between, such as a reward function, if there is one.

    @property
    def role(self) -> str | None:
        if self.attribute in _ACTOR_ATTRIBUTES:
            return "actor"
        words = re.split(r"[^a-z]+", self.path.lower())
        return next((_ROLES_BY_WORD[word] for word in words if word in _ROLES_BY_WORD), None)

    @property
    def short_name(self) -> str:
        """The attribute, in the letters that a model's name may have."""
        return (
            re.sub(r"[^a-z0-9_]", "", self.attribute.lower()).strip("_0123456789")[:32] or "model"
        )


def find(attributes: Mapping[str, Any]) -> list[Found]:
    """In the attributes, their lists and dictionaries, and the objects that those are.

    The actor comes first, since an engine serves it. Then comes what is held most directly.
    """
    found = []
    for attribute, value in attributes.items():
        for path, index, item in _items(f"trainer.{attribute}", value):
            if kind := _kind(item):
                found.append(Found(item, kind, attribute, path, index))
                continue
            for inner_path, thing in _members(path, item):
                if kind := _kind(thing):
                    found.append(Found(thing, kind, attribute, inner_path, index, item))
    return sorted(found, key=lambda it: (it.role != "actor", it.holder is not None, not it.role))


def _items(path: str, value: Any) -> Iterator[tuple[str, int | None, Any]]:
    if isinstance(value, dict):
        pairs = list(islice(value.items(), _ITEMS_MAX))
    elif isinstance(value, list | tuple):
        pairs = list(enumerate(value[:_ITEMS_MAX]))
    else:
        yield path, None, value
        return
    for index, (key, item) in enumerate(pairs):
        yield f"{path}[{key!r}]", index, item


def _members(path: str, holder: Any) -> Iterator[tuple[str, Any]]:
    # Asked of the class, so that no `__getattr__` of the trainer's is run.
    if issubclass(type(holder), type | ModuleType | Tensor) or not type(holder).__dictoffset__:
        return
    for name, value in list(vars(holder).items()):
        for inner_path, _, item in _items(f"{path}.{name}", value):
            yield inner_path, item


def _kind(thing: Any) -> Kind | None:
    if issubclass(type(thing), nn.Module):
        return "model"
    for base in type(thing).__mro__:
        package = str(base.__module__).partition(".")[0]
        if package in ("trl", "swift") and re.search(r"VLLM\w*Client", base.__name__):
            return "client"
    if all(hasattr(type(thing), call) for call in ("sleep", "wake_up")):
        return "engine"
    return None
