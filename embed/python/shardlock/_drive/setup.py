"""Tells the machine of the cluster, and of models and engines that exist already."""

import socket
import zlib
from collections import Counter
from dataclasses import replace

import torch

from .. import _native
from .._interlock import Interlock
from .._job import Job, Model
from .._torch.module_parts import TRAINED_ROLES
from .._torch.ranks import Ranks
from .._torch.tensors import Device, card_type
from ..errors import InputError
from .mover import Mover
from .residents import Resident

_UNLIMITED = 2**62


def find_card(device: Device | None) -> torch.device:
    kind = card_type(device)
    if kind not in ("cpu", "cuda"):
        raise InputError(f"the GPU must be a CUDA device or the CPU, not {device}")
    if kind == "cpu":
        return torch.device("cpu")
    index = None if device is None else torch.device(device).index
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def rehearse_training(job: Job, model: Resident) -> None:
    """Raises now what the first step would: a frozen model's optimizer, or a stale one."""
    if model.optimizers:
        setup = ["shard", "fill"]
        setup.insert(0 if model.has_stale_optimizer() else 2, "build-optimizer")
        trial = Interlock(Job(ranks=job.ranks, models=[model.spec]))
        trial.apply(*(f"{verb} {model.name}" for verb in [*setup, "backward", "step"]))


def agree_on_cluster(
    job: Job,
    ranks: Ranks,
    card: torch.device,
    capacity: int | None,
    host: int | None,
    floor: int | None,
) -> None:
    """Every rank plans for the smallest budgets and the fullest node."""
    if card.type == "cuda":
        if capacity is None:
            capacity = torch.cuda.get_device_properties(card).total_memory
        floor = _native.process_floor(ranks.count) if floor is None else floor
    limits = [_UNLIMITED if limit is None else limit for limit in (capacity, host)]
    node = zlib.crc32(socket.gethostname().encode())
    rows = ranks.exchange("Placement", [*limits, floor or 0, node], history=False)
    cards, hosts, floors, nodes = zip(*rows, strict=True)
    job.gpu_memory, job.host_memory = (
        None if min(limit) == _UNLIMITED else min(limit) for limit in (cards, hosts)
    )
    job.floor, job.ranks = max(floors), ranks.count
    job.ranks_per_node = max(Counter(nodes).values())


def agree_on_sizes(ranks: Ranks, label: str, spec: Model) -> None:
    figures = [*spec.weights, spec.grads, spec.optimizer, spec.kv, spec.floor]
    whole, shard, spec.grads, spec.optimizer, spec.kv, spec.floor = ranks.agree(label, figures)
    spec.weights = (whole, shard)


def charge_buckets(job: Job, model: Resident, size: int) -> bool:
    """DDP's buckets cannot be moved, so they join the floor. Returns whether it has grown."""
    growth = max(size - model.charged_bucket_bytes, 0)
    job.floor += growth
    model.charged_bucket_bytes += growth
    return growth > 0


def arrival(model: Resident) -> list[str]:
    """The transitions that would have left `model` as it is."""
    name = model.name
    steps = [f"shard {name}", f"fill {name}"] if model.is_on_card else [f"load {name} by=shard"]
    if model.parts.role in TRAINED_ROLES:
        steps.append(f"build-optimizer {name}")
    if model.tensors("optimizer"):
        steps.append(f"resume {name}")
    return steps


def admit(interlock: Interlock, mover: Mover, spec: Model, transitions: list[str]) -> None:
    """Records a newcomer, and first empties the GPU if it does not fit beside the others."""
    job = interlock.job
    # On a machine of its own first, so that one which is refused leaves no trace.
    alone = Interlock(replace(job, models=[*job.models, spec]))
    alone.apply(*(text for text in transitions if not text.startswith("sleep ")))
    machines = (alone.machine, interlock.machine)
    needed = sum(held for machine in machines for _, held, _ in machine.holdings()[0])
    if job.gpu_memory is not None and needed - job.floor > job.gpu_memory:
        mover.vacate()
        mover.forget_trim()  # It has found the newcomer, which is about to be charged.
    interlock.add(spec)
    interlock.apply(*transitions)
