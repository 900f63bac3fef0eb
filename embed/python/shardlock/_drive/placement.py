"""`Placement`, as a trainer sees it."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .._engines import adapt
from .._interlock import Interlock, StrPath
from .._job import Job
from .._torch import optimizers
from .._torch.module_parts import ModuleParts, default_role
from .._torch.ranks import Ranks
from .._torch.tensors import Device, budget
from ..errors import InputError
from . import setup
from .block import Block
from .blocks import Blocks
from .hooks import Hooks
from .mappings import Mapper
from .mover import Mover
from .residents import Resident
from .rollout import Loader, Rollout


class Placement:
    """Keeps a trainer's models within a GPU's memory, by moving only what must move.

    Under torch.distributed, every rank of `group` makes one and runs the same blocks.
    In a coroutine, a block may be entered with `async with`.

    Args:
        gpu_memory: What one GPU may hold, as "80GiB" or in bytes. The default is all of it.
        host_memory: What offloaded parts may hold on one node. The default is no limit.
        floor: What no block accounts for: the CUDA context, NCCL, and batches that are kept.
        device: The GPU. The default is the current CUDA device, or else the CPU.
        journal: A file to record the run in, for `shardlock replay`.
        group: The ranks that train together. The default is all of them.
        timeout: Seconds that a rank waits for the others at the edge of a block.
        keep_addresses: Parameters and optimizer state keep their addresses, and may leave the GPU
            in part. They cannot be read while they are offloaded.
    """

    def __init__(
        self,
        gpu_memory: str | int | None = None,
        *,
        host_memory: str | int | None = None,
        floor: str | int | None = None,
        device: Device | None = None,
        journal: StrPath | None = None,
        group: dist.ProcessGroup | None = None,
        timeout: float = 600,
        keep_addresses: bool = False,
    ) -> None:
        self._card, self._timeout = setup.find_card(device), timeout
        capacity, host = budget("gpu_memory", gpu_memory), budget("host_memory", host_memory)
        floor_bytes = budget("floor", floor)
        self._interlock = Interlock(job := Job(caching=True))
        self._ranks = Ranks(self._interlock, group, timeout)
        setup.agree_on_cluster(job, self._ranks, self._card, capacity, host, floor_bytes)
        self._mapper = Mapper(self._card, job.gpu_memory) if keep_addresses else None
        job.offload_chunk = self._mapper.chunk if self._mapper else 0
        self._interlock.revise()
        if journal is not None:
            self._interlock.open_journal(journal, self._ranks.rank, self._ranks.count)
        self._mover = Mover(self._interlock, self._ranks, self._card)
        self._blocks = Blocks(self._interlock, self._ranks, self._mover, self._card)

    def add(
        self,
        name: str,
        module: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        *,
        role: str | None = None,
        adapters: Mapping[str, str] | None = None,
        refreshed: bool = False,
    ) -> None:
        """Takes charge of a model: after it is wrapped and sharded, and its optimizer built.

        Args:
            role: actor, critic, ref, reward or teacher. The default is `name`.
            adapters: The roles of PEFT adapters that are not named after theirs.
            refreshed: A frozen model that is rewritten on purpose, in `refresh` blocks.
        """
        with self._blocks.enter(f"add {name}"):
            parts = ModuleParts(name, module, default_role(name, role), adapters or {})
            parts.refuse_overlap(model.parts for model in self._mover.models.values())
            given = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer or ())
            steppers = list(map(optimizers.unwrap, given))
            model = Resident(parts, steppers, self._mover.link, self._mapper)
            for other in self._mover.models.values():
                model.refuse_shared_storage(other)
            model.spec.refreshed = refreshed
            setup.rehearse_training(self._interlock.job, model)
            model.adopt()
            setup.agree_on_sizes(self._ranks, f"sizes of {name}", model.spec)
            setup.admit(self._interlock, self._mover, model.spec, setup.arrival(model))
            [buckets] = self._ranks.agree(f"buckets of {name}", [model.bucket_bytes()])
            setup.charge_buckets(self._interlock.job, model, buckets)
            self._mover.models[name] = model
            Hooks(model, self._blocks, self._interlock, self._ranks).install()
            self._mover.replan()

    def add_engine(
        self,
        name: str,
        engine: Any,
        *,
        serves: str,
        weights: str | int | None = None,
        kv: str | int | None = None,
        max_lag: int = 0,
        load_weights: Loader | None = None,
        verify: bool = False,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        """Takes charge of an engine with vLLM's or SGLang's calls, or of a Ray actor that has them.

        Args:
            serves: The actor whose weights it generates with.
            weights, kv: What they hold on one GPU, if the engine does not tell. `weights` is
                otherwise taken to be the size of the whole actor.
            max_lag: How many trained batches its weights may be behind.
            load_weights: Takes (name, tensor) pairs, in place of the engine's own loader.
            verify: Compare its weights with what the actor sent, each time before it generates.
            loop: The event loop for its coroutines, if it has no task in one yet.
        """
        with self._blocks.enter(f"add {name}"):
            actor, wrapped = self._mover.model(serves), adapt(name, engine, loop, self._timeout)
            wrapped.take_charge(load_weights is None, needs_sizes=None in (weights, kv))
            spec = wrapped.describe(serves, weights, kv, max_lag)
            if kv is None and not spec.kv:
                raise InputError(f"the KV pool of `{name}` cannot be read from it; pass `kv=`")
            if weights is None and not spec.weights[0]:
                spec.weights = (actor.spec.weights[0],) * 2
            rollout = Rollout(spec, wrapped, actor.parts, load_weights, verify)
            asleep = wrapped.asleep()
            rollout.elect_leader(self._ranks)
            if asleep:
                rollout.sleep(2)
            spec.floor = self._mover.engine_floor(spec, [] if asleep else ["weights", "kv"])
            setup.agree_on_sizes(self._ranks, f"sizes of {name}", spec)
            # Nothing says that what it loaded is the actor, so it is synced before it is used.
            arrival = [f"start {name} weights=dummy"]
            if asleep:
                arrival.append(f"sleep {name} level=2")
            setup.admit(self._interlock, self._mover, spec, arrival)
            self._mover.engines[name] = rollout
            self._mover.prepare_allocator()
            self._mover.replan()

    def generate(self, name: str, *, tokens: int | None = None) -> Block:
        """Makes a training batch, with an engine that is awake and current or with the actor."""
        return Block(self._blocks.generation("generate", name, tokens), self._card)

    def validate(self, name: str, *, tokens: int | None = None) -> Block:
        """As `generate`, but it makes no batch and is no part of the cycle."""
        return Block(self._blocks.generation("validate", name, tokens), self._card)

    def forward(self, name: str, *, adapter: str | None = None, tokens: int | None = None) -> Block:
        """Passes with no update. `adapter` says which one you switch to inside, or "off"."""
        return Block(self._blocks.forward(name, adapter, tokens), self._card)

    def update(self, name: str, *, tokens: int | None = None) -> Block:
        """Any number of backward passes and optimizer steps.

        Gradients that a step has used are freed at the end, and others are kept for the next
        block. An exception frees them all.
        """
        return Block(self._blocks.update(name, tokens), self._card)

    def save(self, name: str) -> Block:
        """The model and its optimizer are on the GPU until the end, so finish writing by then."""
        return Block(self._blocks.checkpoint("save", name), self._card)

    def resume(self, name: str) -> Block:
        """Load a checkpoint in here, and engines are synced before they next generate."""
        return Block(self._blocks.checkpoint("resume", name), self._card)

    def refresh(self, name: str, *, source: str) -> Block:
        """Copy or blend the trained model `source` into the frozen model `name` in here."""
        return Block(self._blocks.refresh(name, source), self._card)

    def vacate(self) -> None:
        """Empties the GPU, as before building another model or starting an engine."""
        with self._blocks.enter("vacate"):
            self._mover.vacate()

    def reserve_host(self, *names: str) -> int:
        """Takes and pins the host memory for these models' offloads now, or for every model's.

        Pinning is slow, so this keeps it out of the first step. It covers weights, adapters and
        optimizer state, as far as `host_memory` allows. Returns the bytes that it took.
        """
        return self._mover.reserve_host(
            [self._mover.model(it) for it in names or self._mover.models]
        )

    @property
    def moved_bytes(self) -> int:
        """What this rank has copied between its GPU and the host."""
        return self._mover.moved_bytes

    @property
    def planned_bytes_per_step(self) -> int | None:
        """What the plan copies in each step. `None` while moves are made on demand."""
        return self._mover.planned_bytes

    @property
    def transitions(self) -> list[str]:
        """The last thousand moves and pieces of work."""
        return list(self._interlock.recent)

    def holders(self) -> str:
        """Who holds the GPU and the host, for a log."""
        return self._interlock.holders()
