"""Carries out the moves that the scheduler asks for, each under the machine's ticket."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from .._interlock import Interlock
from .._job import Model
from .._native import Machine
from .._torch.ranks import Ranks
from ..errors import InputError
from .cycle import Cycle
from .engine_sizes import EngineSizes
from .gpu_memory import GpuMemory
from .link import Link
from .residents import Resident
from .rollout import Rollout
from .traffic import StrandedCharge, Traffic

_COPIES = ("onload ", "offload ")
# The scheduler would also fill weights that a failure has spoilt, which only the trainer can do.
_MOVES = (*_COPIES, "sleep ", "wake ", "trim")

# Asks a machine's scheduler for the next move.
NextMove = Callable[[Machine], str | None]


class Mover:
    def __init__(self, interlock: Interlock, ranks: Ranks, card: torch.device) -> None:
        self._interlock, self._machine, self._ranks = interlock, interlock.machine, ranks
        self.models: dict[str, Resident] = {}
        self.engines: dict[str, Rollout] = {}
        self.cycle = Cycle()
        self.link = Link(card)
        self.planned_bytes: int | None = None
        self._traffic = Traffic(interlock, self.link, self.models)
        self.stranded = StrandedCharge(interlock, ranks, self.models)
        self._engine_bytes = 0
        # Where the CPU stands in for the GPU, there is nothing to measure.
        self._memory = GpuMemory(interlock, card) if card.type == "cuda" else None
        self._sizes = self._memory and EngineSizes(interlock, ranks, self._memory)
        self._is_trimmed = False

    @property
    def moved_bytes(self) -> int:
        return self._traffic.copied_bytes + self._engine_bytes

    def model(self, name: str) -> Resident:
        if name not in self.models:
            known = ", ".join(self.models) or "none yet"
            raise InputError(f"`{name}` is not a model that was added; there are: {known}")
        return self.models[name]

    def replan(self) -> None:
        self.forget_trim()
        self._interlock.revise()
        served = {name: str(rollout.spec.serves) for name, rollout in self.engines.items()}
        work, unbroken = self.cycle.lay_out(served)
        planned = self._machine.plan(work, unbroken)
        self.planned_bytes = planned if work else None
        if planned is None:
            self.cycle.abandon_plan()

    def follow_plan(self, work: str) -> None:
        """Goes to where the plan has `work`, as far as that fits."""

        def next_move(machine: Machine) -> str | None:
            slot = self.cycle.slot(work)  # Measuring an engine can end the plan on the way.
            return None if slot is None else machine.planned_move(slot)

        self._follow(next_move, stops_at_refusal=True)

    def make_room(self, work: str, spare: int) -> None:
        next_move = self._on_demand(lambda machine: machine.move_for(work, spare))
        stop = self._follow(next_move, stops_at_refusal=True)
        is_charged = self._interlock.job.unreturned > 0
        if is_charged and self._interlock.broken_rule(stop or work) == "gpu-over-budget":
            # A part that `work` needs may be what keeps a segment. It returns in one of its size.
            self._follow(self._any_offload, stops_at_refusal=True)
            self.trim()
            stop = next_move(self._machine)
        repair = stop and self._follow(next_move)
        # `work` would be refused for the moves that were not made, and not for the cause.
        if repair and (spoilt := self.models.get(repair.split()[1].partition(".")[0])):
            self.hold(spoilt, 0)
            if violation := self._interlock.check(f"save {spoilt.name}"):
                raise type(violation)(work, violation.message, violation.advice)

    def hold(self, model: Resident, spare: int) -> None:
        """Brings all that `model` has to the GPU."""
        parts = [f"{model.name}.{part}" for part in model.host_buffers]
        parts = [part for part in parts if self._machine.placement(part) != "meta"]
        self._follow(self._on_demand(lambda machine: machine.move_to_hold(parts, spare)))

    def vacate(self) -> None:
        self._follow(self._any_offload)
        for name in self.engines:
            if self._machine.placement(name) == "card":
                self._move_engine(
                    f"sleep {name} level={1 if self._machine.is_current(name) else 2}"
                )
        self.trim()

    def reserve_host(self, models: list[Resident]) -> int:
        room = self._traffic.host_room()
        buffers = (it for model in self.models.values() for it in model.host_buffers.values())
        idle_bytes = sum(buffer.size for buffer in buffers if buffer.is_idle)
        reserved = 0
        for model in models:
            for part, size in model.buffer_sizes().items():
                buffer = model.host_buffers[part]
                growth = size - buffer.size
                fits = room is None or idle_bytes + reserved + growth <= room
                if buffer.is_idle and growth > 0 and fits:
                    buffer.reserve(size)
                    reserved += growth
        return reserved

    def engine_floor(self, spec: Model, awake_parts: list[str]) -> int:
        """What an engine that is about to be added holds beyond its weights and its KV pool."""
        return self._sizes.first_floor(spec, awake_parts) if self._sizes else 0

    def prepare_allocator(self) -> None:
        """Only an engine cannot use what the allocator keeps, so others leave it as it is."""
        if self._memory and self.engines:
            self._memory.limit_splitting()

    def forget_trim(self) -> None:
        """The trainer can use what a `trim` left behind, so it is charged only until then."""
        self._is_trimmed = False
        if self._interlock.job.unreturned:
            self._interlock.job.unreturned = 0
            self._interlock.revise()

    def _follow(self, next_move: NextMove, stops_at_refusal: bool = False) -> str | None:
        """Returns the refused move or the repair at which it stopped, if it did."""
        while (move := next_move(self._machine)) and move.startswith(_MOVES):
            if stops_at_refusal and self._machine.check(move):
                break
            # The trainer also allocates between blocks, where the machine does not see it.
            is_unmeasured = self._memory is not None and not self._is_trimmed
            if move.startswith(_COPIES):
                self._traffic.run(self._copies_from(move, next_move))
                self.stranded.revise(may_have_grown=self._memory is not None)
            elif move == "trim" or (move.startswith("wake ") and is_unmeasured):
                self.trim()
            else:
                self._move_engine(move)
        return move

    def _copies_from(self, first: str, next_move: NextMove) -> list[str]:
        """`first`, and the offloads and onloads that the scheduler will ask for straight after."""
        trial, copies = self._machine.fork(), []
        move: str | None = first
        while move and move.startswith(_COPIES) and trial.begin(move) is None:
            trial.end("commit")
            copies.append(move)
            move = next_move(trial)
        return copies or [first]

    def _on_demand(self, next_move: NextMove) -> NextMove:
        """Only a plan knows whether the host can spare a copy."""

        def without_copy(machine: Machine) -> str | None:
            move = next_move(machine)
            return move and move.replace("host=keep", "host=drop")

        return next_move if self._interlock.job.host_memory is None else without_copy

    def _any_offload(self, machine: Machine) -> str | None:
        parts = (f"{name}.{part}" for name, it in self.models.items() for part in it.host_buffers)
        held = (it for it in parts if machine.placement(it) == "card" or machine.absent_chunks(it))
        return next((f"offload {it}" for it in held), None)

    @contextmanager
    def _ticket(self, transition: str) -> Iterator[None]:
        self._interlock.begin(transition)
        try:
            yield
        except BaseException as error:
            self._interlock.explain(error)
            self._interlock.end("fail")
            raise
        self._interlock.end("commit")

    def trim(self) -> None:
        with self._ticket("trim"):
            if self._memory:
                torch.cuda.empty_cache()
        if self._memory:
            [self._interlock.job.unreturned] = self._ranks.agree(
                "trim", [self._memory.unreturned()]
            )
            self._interlock.revise()
            self.prepare_allocator()
        self._is_trimmed = True

    def _move_engine(self, transition: str) -> None:
        rollout = self.engines[transition.split()[1].partition(".")[0]]
        if transition.startswith("sleep "):
            wanted = 2 if transition.endswith("level=2") else 1
            if (level := rollout.engine.sleep_level(wanted)) != wanted:
                transition = f"sleep {rollout.spec.name} level={level}"
        before = self._memory.outside_allocator() if self._memory else 0
        with self._ticket(transition):
            moves = self._machine.moves()
            on_host = {target.partition(".")[2]: host for target, _, host in moves}
            if not moves:
                return
            if transition.startswith("wake "):
                was_on_host = self._machine.placement(f"{rollout.spec.name}.weights") == "host"
                is_copied = "weights" in on_host and was_on_host
                rollout.wake(list(on_host))
            else:
                is_copied = on_host.get("weights", False)
                self._traffic.trim_host()
                rollout.sleep(1 if is_copied else 2)
            self._engine_bytes += rollout.spec.weights[1] if is_copied else 0
        if self._memory and self._sizes:
            change = self._memory.outside_allocator() - before
            if self._sizes.correct(rollout.spec, list(on_host), change):
                self.replan()
