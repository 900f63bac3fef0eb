"""Compares a recipe's order of moves with the journal of the real trainer under the guard."""

import difflib
import json
import re
import subprocess
import sys
from importlib.metadata import version
from itertools import chain, pairwise
from pathlib import Path

import tomllib

from shardlock import _native

COMMANDS = {
    "verl": "python -m verl.trainer.main_ppo",
    "trl": "trl grpo",
    "ms-swift": "swift rlhf",
}
# A guard does not see these.
NEVER_SEEN = {"trim", "gather", "reshard", "fill", "tie", "save"}
# A recipe has only the outcome of these. Accelerate, for one, builds the optimizer before it takes
# the model through meta, and then points it at the new parameters.
LOADING = {"load", "discard", "build-optimizer"}
# Where the CPU stands in for the GPU, these move nothing.
PLACEMENTS = {"shard", "onload", "offload"}
PASSES = {"forward", "backward"}
# Options that say how a move is made, which the guard and a recipe each have to guess.
GUESSED = re.compile(r" (host=\w+|by=\w+|via=host|weights=dummy|level=1|defer)")


def read_journal(folder):
    """The transitions of the first rank."""
    return _native.witnessed(min(Path(folder).glob("**/*.journal")).read_bytes())


def assert_follows(journal, package, gpus, launch, *, is_on_gpu):
    """The `journal` of the installed `package` has the order of the recipe for that `launch`.

    And it would not, if the recipe's step lost a move that is compared, or had two swapped.
    """
    steps = sum(move.startswith("generate") for move in journal)
    assert steps >= 2, "optimizer state appears in the first step, so the second differs"
    schedule = _recipe(package, gpus, launch)
    init = _expand(schedule["init"], 0)
    bodies = [_expand(schedule["step"], step + 1) for step in range(steps)]
    seen = _comparable(journal, is_on_gpu)
    planned = _comparable(list(chain(init, *bodies)), is_on_gpu)
    difference = difflib.unified_diff(planned, seen, "the recipe", package, lineterm="")
    assert planned == seen, "\n".join(difference)

    for edit, body in _edits([move for move in bodies[0] if _is_seen(move, is_on_gpu)], is_on_gpu):
        assert _comparable(init + body * steps, is_on_gpu) != seen, f"not noticed: {edit}"


def _edits(body, is_on_gpu):
    for index, move in enumerate(body):
        yield f"no `{move}`", body[:index] + body[index + 1 :]
    for index, (first, second) in enumerate(pairwise(body)):
        if is_on_gpu or not _may_be_seen_swapped(first, second):
            yield f"`{first}` after `{second}`", [*body[:index], second, first, *body[index + 2 :]]


def _recipe(package, gpus, launch):
    command = [sys.executable, "-m", "shardlock", "check", "--emit-job", "--json"]
    command += [f"--from={package}@{version(package)}", f"--gpus={gpus}", "--gpu=h100"]
    command += [*COMMANDS[package].split(), *map(str, launch)]
    # The recipe is that of the same run on GPUs.
    command += ["--use_cpu=false"] if "--use_cpu" in " ".join(command) else []
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    return tomllib.loads(json.loads(run.stdout)["job"])["schedule"]


def _expand(items, step):
    moves = []
    for item in items:
        if isinstance(item, str):
            moves.append(item)
        elif step % item.get("every", 1) == 0:
            moves += _expand(item["do"], step) * item.get("repeat", 1)
    return moves


def _comparable(moves, is_on_gpu):
    """What a guard can see of `moves`, up to the actor's last step."""
    kept = []
    for move in moves:
        move = GUESSED.sub("", move).replace("reward1", "reward")  # The guard numbers them.
        if not _is_seen(move, is_on_gpu):
            continue
        verb, target, *_ = move.split()
        model, _, part = target.partition(".")
        if part == "optimizer" and f"step {model}" not in kept:
            continue  # It has no state yet.
        if verb in PASSES and move in _latest_passes(kept):
            continue  # It is one more micro-batch.
        if verb == "onload" and not part and f"shard {model}" not in kept:
            move = f"shard {model}"  # A recipe's word for the first placement, even of one shard.
        if verb == "sleep" and kept[-1].startswith("start"):
            move = f"sleep {target}"  # The guard may meet the engine when it is asleep already.
        kept.append(move)
        if not is_on_gpu and len(kept) > 1 and _may_be_seen_swapped(*kept[-2:]):
            kept[-2:] = kept[-1], kept[-2]
    while kept and kept[-1] != "step actor":
        kept.pop()
    return kept


def _is_seen(move, is_on_gpu):
    verb = move.split()[0]
    return verb not in NEVER_SEEN | LOADING and (is_on_gpu or verb not in PLACEMENTS)


def _may_be_seen_swapped(first, second):
    """Unless a run tells it, the guard learns that a sync has ended when the engine generates."""
    return first.startswith("sync") and second == "wake rollout.kv"


def _latest_passes(moves):
    for move in reversed(moves):
        if move.split()[0] not in PASSES:
            return
        yield move
