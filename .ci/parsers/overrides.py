"""Compares shardlock with Hydra, on seeded overrides of a small tree of configurations.

Usage: overrides.py READER, in an environment with Hydra and an empty working folder.
"""

import random
import re
import sys
import warnings
from pathlib import Path

from hydra import compose, initialize_config_dir
from hydra.errors import HydraException, OverrideParseException
from omegaconf import OmegaConf
from ours import Case, compare, flattened

CASES = 300

FILES = {
    "top": "defaults: [low, {engine: small}, {opt@actor.optim: adam}, {extra: null}, _self_]\n"
    "actor: {size: 1, offload: false, tags: [p, q]}\nname: top",
    "low": "defaults: [_self_, {optional absent: a}]\nactor: {size: 0, rank: 8}\nlimit: null",
    "engine/small": "defaults: [base, {cache: paged}]\nshare: 0.3",
    "engine/large": "defaults: [_self_, base, /opt/adam@tuner]\nshare: 0.9",
    "engine/base": "share: 0.5\nranks: 2",
    "engine/cache/paged": "block: 16",
    "engine/cache/flat": "block: 1",
    "opt/adam": "lr: 0.1\nbetas: [0.9, 0.99]",
    "opt/sgd": "lr: 0.2",
    "extra/wide": "# @package actor\nsize: 7\nwidth: 3",
    "trial/late": "# A comment hides what follows it.\n# @package _global_\nname: late",
    "trial/big": "\n# @package _global_\nactor: {size: 64, tags: [r]}",
}
GROUPS = [
    *["engine=large", "engine/cache=flat", "~engine", "opt@actor.optim=sgd", "extra=wide"],
    *["+trial=big", "+trial=late", "+opt=sgd", "+opt@critic.optim=adam", "hydra.run.dir=here"],
]
KEYS = ["actor.size", "actor.offload", "actor.tags", "actor.rank", "name", "limit", "actor.optim"]
NEW_KEYS = ["actor.new", "more", "more.inner"]
PLAIN = [
    *["4", "-1", "1e-3", "1_000", "True", "null", "NULL", "None", "a/b-7B.x", "hdfs://a:9/b"],
    *["two words", "'a,b'", '"x=y"', "'null'", "'[p]'", r"'it\'s'", r'"a\\"', r"'a\b'", "''"],
    *[r"a\,b", r"a\=b", r"a\b", "${actor.size}", "x${oc.env:A,1}y", "a@b", "50%", " 5 "],
]
BROKEN = ["1,2", "a=b", "'open", "[1,2", "{a:1", "{a}", "f(x)", "[a,,b]", "[a]b", "'a'b", "a]"]


def draw_value(draw: random.Random, depth: int = 0) -> str:
    chance, comma = draw.random(), draw.choice([",", ", "])
    if chance < 0.6 or depth == 2:
        return draw.choice(PLAIN)
    if chance < 0.8:
        return f"[{comma.join(draw_value(draw, depth + 1) for _ in range(draw.randrange(3)))}]"
    names = draw.sample(["lr", "size", "k"], draw.randrange(3))
    colon = draw.choice([":", ": "])
    return "{" + comma.join(f"{name}{colon}{draw_value(draw, depth + 1)}" for name in names) + "}"


def draw_override(draw: random.Random) -> str:
    chance = draw.random()
    if chance < 0.1:
        return f"~{draw.choice(KEYS)}"
    value = draw.choice(BROKEN) if chance < 0.16 else "" if chance < 0.18 else draw_value(draw)
    prefix = draw.choice(["", "", "", "++", "+"])
    return f"{prefix}{draw.choice(KEYS + NEW_KEYS * 2 if prefix else KEYS)}={value}"


def parse(words: list[str]) -> Case | None:
    """None if Hydra refuses for a key that is missing or of another type. shardlock never has a
    trainer's whole configuration, and a fork's has more keys, so it does not judge that."""
    try:
        return Case(words, flattened(OmegaConf.to_container(compose("top", words))))
    except OverrideParseException:
        return Case(words, None)
    except (HydraException, ValueError) as error:
        signs = ["Ambiguous value", "Unknown function"]
        adds_again = re.search(r"An item is already at '(name|actor.size|actor.rank)'", str(error))
        is_judged = adds_again and sum(adds_again[1] in word for word in words) == 1
        return Case(words, None) if is_judged or any(it in str(error) for it in signs) else None


def main(reader: str) -> None:
    warnings.simplefilter("ignore")
    for name, text in FILES.items():
        path = Path(f"conf/{name}.yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    draw = random.Random(0)
    cases: list[Case] = []
    with initialize_config_dir(str(Path("conf").resolve()), version_base=None):
        while len(cases) < CASES:
            words = draw.sample(GROUPS, draw.randrange(3))
            words += [draw_override(draw) for _ in range(draw.randint(1, 3))]
            cases += filter(None, [parse(words)])
    compare(reader, "hydra", "python main.py --config-path conf --config-name top", cases)


if __name__ == "__main__":
    main(*sys.argv[1:])
