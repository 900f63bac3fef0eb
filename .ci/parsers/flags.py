"""Compares shardlock with TRL's or ms-swift's own parser, on seeded command lines.

Usage: flags.py READER trl|ms-swift, in that trainer's environment and an empty working folder.
It also writes that trainer's lists of keys there, since importing it takes most of the time.
"""

import argparse
import contextlib
import io
import json
import random
import sys
from pathlib import Path
from typing import Any

import names
from ours import Case, compare, flattened

CASES = 2000
# These name files or launchers' options, which the recipes go on to read.
NOT_DRAWN = ("help", "deepspeed", "fsdp", "accelerat", "use_cpu", "debug", "report_to")

GOOD = {
    "string_to_bool": ["true", "False", "YES", "no", "t", "F", "y", "n", "1", "0"],
    "int": ["1", "32", "-1", "1_024", "+8", "007"],
    "float": ["0.5", "1e-6", "2", "-0.25", ".5", "1_0.0"],
    "str": ["a", "org/name-7B", "two words", "a=b", "-3", "--not a flag", "x:y,z", "None"],
}
BAD = {"string_to_bool": ["on", "off", "2"], "int": ["8.0", "8k", "1e3"], "float": ["half", "1,5"]}


def kind(action: argparse.Action) -> str:
    return "negation" if action.nargs == 0 else getattr(action.type, "__name__", "")


def draw_name(draw: random.Random, action: argparse.Action) -> str:
    name = draw.choice(action.option_strings)
    chance = draw.random()
    if chance < 0.2:
        return name[: max(4, len(name) - draw.choice([1, 2, 3, 5, 9, 14]))]
    if chance < 0.22:
        return "--" + name[2:].replace("_", "-", 1)
    if chance < 0.24:
        return name[1:] if not name.startswith("--h") else name
    return f"{name}_of_a_fork" if chance < 0.26 else name


def draw_flag(draw: random.Random, action: argparse.Action) -> list[str]:
    count = draw.choice({0: [0], "?": [0, 1], "+": [1, 2, 3], None: [1]}[action.nargs])
    # A truth value that is missing is taken as true, as earlier releases took it.
    if draw.random() < 0.04:
        count = draw.choice([count + 1, 2 if kind(action) == "string_to_bool" else 0])
    # Which words a key may have is for the recipe to judge, and not for the parser.
    words = [str(it) for it in action.choices or GOOD.get(kind(action), GOOD["str"])]
    if action.nargs != "+" and draw.random() < 0.04:
        words = BAD.get(kind(action), words)
    name, values = draw_name(draw, action), draw.choices(words, k=count)
    if values and draw.random() < 0.3 and " " not in values[0]:
        return [f"{name}={values[0]}", *values[1:]]
    return [name, *values]


def draw_file(draw: random.Random, actions: list[argparse.Action], path: Path) -> None:
    values: dict[str, object] = {"string_to_bool": False, "int": 3, "float": 0.75, "str": "filed"}
    drawn = [
        (action, values[kind(action)])
        for action in actions
        if action.nargs != 0 and not action.choices
    ]
    table = {action.dest: [it, it] if action.nargs == "+" else it for action, it in drawn}
    path.write_text(json.dumps(table, indent=draw.choice([None, 2])))


def parse(parser: Any, framework: str, words: list[str]) -> Case:
    """With no defaults, the result has only what the words set."""
    for action in parser._actions:
        action.default, action.required = argparse.SUPPRESS, False
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            if framework == "trl":
                found, rest = parser.parse_args_and_config(words, return_remaining_strings=True)
            else:
                from swift.cli.main import parse_yaml_args

                expanded = list(words)
                parse_yaml_args(expanded)
                found, rest = parser.parse_known_args(expanded)
    except SystemExit:
        return Case(words, None)
    if rest and rest[0].startswith("--") and " " not in rest[0]:
        return Case(words, {}, left_over=rest[0][2:].split("=")[0].replace("-", "_"))
    return Case(words, None if rest else flattened(vars(found)))


def main(reader: str, framework: str) -> None:
    for name, (package, _) in names.SOURCES.items():
        if package == framework:
            names.write(name)
    if framework == "trl":
        parser, command = names.trl_parser("grpo"), "trl grpo"
        # Building the config classes would check the values, and needs a device.
        parser.parse_args_into_dataclasses = lambda args, **_: parser.parse_known_args(args)
    else:
        parser, command = names.swift_parser("RLHFArguments"), "swift rlhf"
    # The usage line is not wanted, and takes longer to write than a command line to parse.
    parser.format_usage = str
    actions = [
        action
        for action in parser._actions
        if kind(action) in (*GOOD, "negation") and not action.dest.startswith(NOT_DRAWN)
    ]
    draw = random.Random(0)
    cases = []
    for number in range(CASES):
        # A few flags drawn with replacement from a few, so that some are repeated.
        some = draw.sample(actions, 4)
        words = [word for it in draw.choices(some, k=3) for word in draw_flag(draw, it)]
        if draw.random() < 0.2:
            path = Path(f"{framework}-{number}.yaml")
            draw_file(draw, some, path)
            words = [*words, "--config", str(path)] if framework == "trl" else [str(path), *words]
        cases.append(parse(parser, framework, words))
    compare(reader, framework, command, cases)


if __name__ == "__main__":
    main(*sys.argv[1:])
