"""What a guard says of itself, and of each thing as it starts to watch it."""

import sys
from pathlib import Path
from typing import Any

from .._job import Job, Model
from .._native import show_size
from .._torch.ranks import launched_position
from .model import WatchedModel
from .unwatched import show_count


def say(text: str) -> None:
    rank, ranks = launched_position()
    speaker = f"shardlock, rank {rank}" if ranks > 1 else "shardlock"
    # In one write, so that the lines of several ranks do not run together.
    print(f"{speaker}: {text}\n", end="", file=sys.stderr, flush=True)


def of_guard(job: Job, journal: Path | None) -> str:
    budget = "no budget" if job.gpu_memory is None else f"{show_size(job.gpu_memory)} for each GPU"
    record = "no journal" if journal is None else f"the journal {journal}"
    return f"the guard is on, with {budget} and {record}"


def of_model(model: WatchedModel) -> str:
    spec, parts = model.spec, model.parts
    whole = spec.weights[0] + sum(size[0] for _, _, size in spec.adapters)
    facts = [f"role {spec.role}", f"{show_count(parts.parameters())} parameters", show_size(whole)]
    if parts.has_units:
        facts.append(f"sharded over {_ranks(spec.shards)}")
    else:
        facts.append(
            f"to be sharded over {spec.shards} ranks" if spec.shards > 1 else "not sharded"
        )
    facts += [f"adapter `{name}` as {role}" for name, role in parts.adapters.items()]
    return f"watching `{spec.name}` ({type(parts.module).__name__}): {', '.join(facts)}"


def of_engine(spec: Model, engine: Any) -> str:
    kind = "" if engine is None else f" ({type(engine).__name__})"
    facts = [f"an engine that serves `{spec.serves}`"]
    for part, held in (("weights", spec.weights[1]), ("KV cache", spec.kv)):
        facts.append(f"{show_size(held)} of {part}" if held else f"{part} not counted")
    return f"watching `{spec.name}`{kind}: {', '.join(facts)}"


def _ranks(count: int) -> str:
    return "1 rank" if count == 1 else f"{count} ranks"
