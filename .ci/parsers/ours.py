"""Has shardlock read generated command lines, and compares that with what a real parser read."""

import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

Settings = dict[str, str]


@dataclass
class Case:
    words: list[str]
    # None if the real parser refuses the words.
    settings: Settings | None
    # A flag that the real parser leaves over. We may refuse it, or keep it for the report to name.
    left_over: str | None = None


def plain(value: object) -> str:
    """One spelling for each number and truth value, since shardlock keeps values as text."""
    text = str(value)
    try:
        return repr(float(text))
    except ValueError:
        return text.lower() if text.lower() in ("true", "false") else text


def flattened(value: object, key: str = "") -> Settings:
    """Without nulls and empty containers, which shardlock takes as unset."""
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {} if value is None else {key: plain(value)}
    inner = (flattened(item, f"{key}.{name}".lstrip(".")) for name, item in value.items())
    return {name: text for part in inner for name, text in part.items()}


def keys(line: str) -> Settings:
    pairs = (pair.split("=", 1) for pair in line.split("\x1f") if pair)
    return {key: plain(value) for key, value in pairs}


def agrees(case: Case, line: str, added: set[str], lists_of_one_are_plain: bool) -> bool:
    """`added` are the keys that shardlock sets for its recipe, whatever the words are."""
    if line.startswith("error "):
        return case.settings is None or case.left_over is not None
    wanted = case.settings or {}
    ours = {key: value for key, value in keys(line).items() if key in wanted or key not in added}
    if case.left_over is not None:
        return any(key.split(".")[0] == case.left_over for key in ours)
    if case.settings is None or not lists_of_one_are_plain:
        return ours == case.settings
    mine, real = ({k.removesuffix(".0"): v for k, v in it.items()} for it in (ours, case.settings))
    return mine == real


def compare(reader: str, framework: str, command: str, cases: list[Case]) -> None:
    """Writes a script for each case into the working folder. Exits if any is read differently."""
    arguments = [[], *(case.words for case in cases)]
    scripts = [Path(f"{framework}-{number}.sh") for number in range(len(arguments))]
    for script, words in zip(scripts, arguments, strict=True):
        script.write_text(f"{command} {shlex.join(words)}\n")
    read = subprocess.run([reader, framework, *scripts], capture_output=True, text=True, check=True)
    bare, *lines = read.stdout.split("\n")[:-1]
    has_flags = framework != "hydra"
    added = {"config", *keys(bare)} if has_flags else set()
    results = zip(cases, lines, strict=True)
    wrong = [(case, line) for case, line in results if not agrees(case, line, added, has_flags)]
    for case, line in wrong[:10]:
        print(f"{shlex.join(case.words)}\n  real: {case.settings}\n  ours: {line!r}")
    refused = sum(case.settings is None for case in cases)
    print(
        f"{framework}: {len(cases)} command lines, {refused} refused, {len(wrong)} read otherwise"
    )
    if wrong or not len(cases) / 10 < refused < len(cases) * 2 / 3:
        sys.exit(1)
