"""Prints the keys of an installed trainer, as the files of launch/keys have them.

Usage: names.py NAME..., in the environment of that trainer. Each goes to NAME.txt in the working
folder. A line has a key, what it takes, and its default if that is a short plain value.
"""

import argparse
import dataclasses
import enum
import importlib
import importlib.metadata
import re
import sys
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

Line = tuple[str, str, object]


def trl_parser(algorithm: str) -> Any:
    """The parser of `trl ALGORITHM`, or that of a script for a trainer with no command."""
    import trl

    if algorithm == "online-dpo":
        from trl.experimental.online_dpo import OnlineDPOConfig

        return trl.TrlParser((trl.ScriptArguments, OnlineDPOConfig, trl.ModelConfig))
    return importlib.import_module(f"trl.scripts.{algorithm}").make_parser()


def swift_parser(arguments: str, module: str = "swift.arguments") -> Any:
    from swift.utils.utils import _patch_get_type_hints
    from transformers import HfArgumentParser

    with _patch_get_type_hints():
        return HfArgumentParser([getattr(importlib.import_module(module), arguments)])


def swift_megatron_parser() -> Any:
    """Its argument classes are the release's own. What they import needs Transformer Engine, and so
    a GPU, but only their `__post_init__` uses it."""
    for name in (
        "megatron",
        "megatron.core",
        "megatron.core.transformer.enums",
        "mcore_bridge.model",
        "swift.megatron.init",
        "swift.megatron.utils",
    ):
        sys.modules[name] = mock.MagicMock()
    sys.modules["megatron"].core.__version__ = "0.18.0"
    return swift_parser("MegatronRLHFArguments", "swift.megatron.arguments")


def flags(parser: argparse.ArgumentParser) -> Iterator[Line]:
    """A flag that is on by default has a `--no_` form, which needs no line."""
    for action in parser._actions:
        if action.nargs == 0:
            continue
        spellings = {f"--{action.dest}", f"--{action.dest.replace('_', '-')}"}
        if set(action.option_strings) != spellings:
            sys.exit(f"{action.option_strings} has an alias, which launch/keys cannot say")
        takes = "text"
        converter = getattr(action.type, "__name__", "")
        if converter == "string_to_bool":
            takes = "switch" if action.nargs == "?" else "bool"
        elif action.nargs == "+":
            takes = "list"
        elif converter in ("int", "float"):
            takes = converter
        yield action.dest, takes, action.default


def verl() -> Iterator[Line]:
    """`ppo_trainer` on each back end, and the fields of its classes that only `+key` can set."""
    from hydra import compose, initialize_config_module
    from hydra.utils import get_class
    from omegaconf import OmegaConf

    def walk(prefix: str, table: dict[Any, Any]) -> Iterator[Line]:
        for name, value in table.items():
            if isinstance(value, dict) and value:
                yield from walk(f"{prefix}{name}.", value)
            else:
                yield f"{prefix}{name}", "value", value
        target = get_class(table["_target_"]) if "_target_" in table else None
        if target is not None and dataclasses.is_dataclass(target):
            for field in dataclasses.fields(target):
                if field.name not in table and not field.name.startswith("_"):
                    yield f"{prefix}{field.name}", "added", field.default

    lines: dict[str, Line] = {}
    for engine in ("dp", "megatron", "veomni"):
        with initialize_config_module("verl.trainer.config", version_base=None):
            config = OmegaConf.to_container(compose("ppo_trainer", [f"model_engine={engine}"]))
        assert isinstance(config, dict)
        # A key that several back ends have keeps the default of the first.
        lines = {line[0]: line for line in walk("", config)} | lines
    return iter(lines.values())


def trinity() -> Iterator[Line]:
    from trinity.common.config import Config

    def walk(prefix: str, table: Any) -> Iterator[Line]:
        hints = typing.get_type_hints(table)
        for field in dataclasses.fields(table):
            key, hint = f"{prefix}{field.name}", hints[field.name]
            while not dataclasses.is_dataclass(hint) and typing.get_args(hint):
                if typing.get_origin(hint) is dict:
                    break
                key += ".0" if typing.get_origin(hint) is list else ""
                hint = typing.get_args(hint)[0]
            if dataclasses.is_dataclass(hint) and field.name != "stages":
                yield from walk(f"{key}.", hint)
            else:
                yield key, "value", field.default

    return walk("", Config)


# For each file: the package that it is read from, and how.
SOURCES: dict[str, tuple[str, Callable[[], Iterator[Line]]]] = {
    "trl-grpo": ("trl", lambda: flags(trl_parser("grpo"))),
    "trl-rloo": ("trl", lambda: flags(trl_parser("rloo"))),
    "trl-online-dpo": ("trl", lambda: flags(trl_parser("online-dpo"))),
    "swift-rlhf": ("ms-swift", lambda: flags(swift_parser("RLHFArguments"))),
    "swift-rollout": ("ms-swift", lambda: flags(swift_parser("RolloutArguments"))),
    "swift-megatron": ("ms-swift", lambda: flags(swift_megatron_parser())),
    "verl": ("verl", verl),
    "trinity": ("trinity-rft", trinity),
}


def shown(default: object) -> str:
    """`?` stands for a default that is no short plain value."""
    if isinstance(default, enum.Enum):
        default = default.value
    if default is None or default in ("", "???", [], {}):
        return ""
    if isinstance(default, bool):
        return str(default).lower()
    is_plain = isinstance(default, int | float | str) and re.fullmatch(
        r"[\w.+-]{1,24}", str(default)
    )
    return str(default) if is_plain else "?"


def write(name: str) -> None:
    package, lines = SOURCES[name]
    text = f"# {package} {importlib.metadata.version(package)}\n"
    for key, takes, default in sorted(lines(), key=lambda line: line[0]):
        text += f"{key} {takes} {shown(default)}".rstrip() + "\n"
    Path(f"{name}.txt").write_text(text)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        write(name)
