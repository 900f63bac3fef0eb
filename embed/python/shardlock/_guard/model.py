"""Keeps the machine's idea of one model in line with its tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .._job import Model
from .._torch import optimizers
from .._torch.module_parts import TRAINED_ROLES, ModuleParts
from .._torch.ranks import position
from .card import Card, kinds_of
from .judge import Judge
from .weak_parts import WeakParts


class WatchedModel:
    def __init__(
        self,
        judge: Judge,
        parts: WeakParts,
        spec: Model,
        card: Card,
        on_survey: Callable[["WatchedModel"], None],
    ) -> None:
        self._judge, self._placement, self._on_survey = judge, judge.machine.placement, on_survey
        self.parts, self.spec, self.name, self._card = parts, spec, parts.name, card
        # Each optimizer, with the ids of the parameters that it got from this model.
        self._optimizers: WeakKeyDictionary[Optimizer, set[int]] = WeakKeyDictionary()
        self._state_entries = 0
        self._backward_id: int | None = None  # Autograd's number for the last backward pass.
        self._is_bound = self._is_trained = self._is_untied = self._was_deferred = False
        self.is_watched = True
        self.has_run = False
        self.is_changing = False  # Its structure has to be read again.
        # Over all ranks, by FSDP or by DDP, so that they have to agree on its work.
        self.is_sharded = self.is_replicated = False

    def follow(self) -> list[Tensor]:
        """Records whatever has happened to the parameters behind the machine's back.

        Returns them, since reading them is much of what the guard costs.
        """
        parameters = self.parts.parameters()
        if self.is_changing or self.parts.has_changed():
            self.survey()
            parameters = self.parts.parameters()
        self._follow_parameters(parameters)
        return parameters

    def follow_grads(self, parameters: Sequence[Tensor]) -> None:
        if self._placement(f"{self.name}.grads") == "meta":
            return
        if not (self._was_deferred and self.parts.has_unreduced_grads()):
            self._follow_part("grads", _grads(parameters))

    def follow_training_state(self, parameters: Sequence[Tensor]) -> None:
        self.follow_grads(parameters)
        if self._placement(f"{self.name}.optimizer") != "meta":
            self._size_optimizers()
            if state := _state(self._optimizers):
                self._follow_part("optimizer", state)

    def notice_departures(self) -> None:
        if self.is_changing:
            return
        parameters = self.parts.parameters()
        held = {self.name: parameters, f"{self.name}.optimizer": _state(self._optimizers)}
        if not self.parts.has_unreduced_grads():
            held[f"{self.name}.grads"] = _grads(parameters)
        for target, tensors in held.items():
            if not self._placement(target).startswith("card"):
                continue
            if not tensors and target.endswith(".grads"):
                self._judge.observe(f"discard {target}")
            elif self._card.kinds(tensors) - {self._card.kind, "meta"}:
                self._judge.observe(f"offload {target}")

    def before_move(self, destination: str) -> None:
        if self._placement(self.name) == "meta" or (self.spec.streamed and not self.has_run):
            return  # Loaders take a streamed model through the GPU once.
        if destination == "meta":
            self._judge.permit(f"discard {self.name}")
        elif self._card.kind != "cpu":
            self._judge.permit(self._move(self.name, destination == self._card.kind))

    def before_emptying(self) -> None:
        """Loaders also empty a model that has storage, but only before it is trained."""
        if self._is_trained:
            self.before_move("meta")

    def before_sharding(self, shards: int, streamed: bool) -> None:
        """`fully_shard` takes a unit at a time, and the first stands for them all."""
        if not self.is_changing:
            self.follow()
            if self._placement(self.name).endswith("whole"):
                self.parts.measure(self.spec, shards)
                self._shard(shards, streamed)
        self.is_changing = True

    def work(self, verb: str) -> str:
        active = self.parts.active_adapter()
        is_own = active == self.parts.own_adapter
        return f"{verb} {self.name}" + ("" if is_own else f" adapter={active}")

    def takes_gradients(self) -> bool:
        """Gradients may pass through a frozen model on their way to its inputs."""
        is_trained = self.parts.role in TRAINED_ROLES
        return is_trained or any(p.requires_grad for p in self.parts.parameters())

    def before_backward(self, backward: str) -> None:
        parameters = self.follow()
        # One backward pass may go through several forward passes before it leaves any gradient.
        backward_id = torch._C._current_graph_task_id()
        if backward_id != self._backward_id:
            self.follow_grads(parameters)
        self._backward_id = backward_id
        # An adapter that was switched since takes over the recomputation and the gradients.
        if (current := self.work("backward")) != backward:
            self._judge.permit(current)
        is_deferred = self.parts.is_deferring_reduction()
        self._judge.propose(f"{backward} defer" if is_deferred else backward)
        self._was_deferred = is_deferred

    def claim(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> bool:
        """Whether `optimizer` steps this model, or was built to."""
        held = optimizers.parameters(optimizer)
        ours = set(map(id, parameters)).intersection(map(id, held))
        if 0 < len(ours) < len(held) and optimizer not in self._optimizers:
            # It is stale from the start if it has these, since they never get a gradient to step by.
            copies = {id(copy) for copy in self.parts.gathered_copies() if copy.requires_grad}
            ours |= copies.intersection(map(id, held))
        if len(ours) == len(held) > 0 or (
            ours and any(p.requires_grad for p in held if id(p) in ours)
        ):
            self._optimizers.setdefault(optimizer, set()).update(ours)
        return optimizer in self._optimizers

    def bind(self) -> None:
        if not self._is_bound:
            self._judge.propose(f"build-optimizer {self.name}")
            self._is_bound = True

    def before_step(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
        """Call it after `claim`."""
        self.bind()
        self.follow_training_state(parameters)
        self._size_optimizers()
        step, judge = f"step {self.name}", self._judge
        held = self._optimizers[optimizer].intersection(map(id, optimizers.parameters(optimizer)))
        is_stale = not held.issubset(map(id, parameters))
        if is_stale != (judge.broken_rule(step) == "stale-optimizer"):
            if is_stale:
                self._replace_parameters()
            else:  # It was built again, or pointed at the new parameters as Accelerate does.
                judge.apply(f"reset-optimizer {self.name}", f"build-optimizer {self.name}")
        # Gradients may have come, or been reduced, by a way that the guard does not see.
        is_reduced = self._was_deferred and not self.parts.has_unreduced_grads()
        if (is_reduced or self._placement(f"{self.name}.grads") == "meta") and _grads(parameters):
            judge.observe(f"backward {self.name}")
            self._was_deferred = False
        # Loading a distributed checkpoint takes a step of size zero, to make the state.
        if all(
            isinstance(g.get("lr"), float | int) and not g["lr"] for g in optimizer.param_groups
        ):
            judge.permit(step)
        else:
            judge.propose(step)
            self._is_trained = True

    def survey(
        self, module: nn.Module | None = None, roles: Mapping[str, str] | None = None
    ) -> None:
        """Reads the structure again, perhaps from a new wrapper."""
        self.is_changing = False
        adapters = self.parts.adapters
        parts = self.parts.survey(module, roles)
        if parts is None:
            return
        if parts.adapters != adapters:
            self._replace_parameters()
        self._measure(parts)
        self._on_survey(self)

    def _measure(self, parts: ModuleParts) -> None:
        parts.measure(self.spec, self.spec.shards)
        first = next((slot.get() for slot in parts.slots if slot.fsdp), None)
        ranks = position()[1]
        self.is_sharded = isinstance(first, DTensor) and first.device_mesh.size() == ranks > 1
        self._judge.revise()

    def _follow_parameters(self, parameters: Sequence[Tensor]) -> None:
        if not parameters:  # It has been collected.
            return
        name, judge = self.name, self._judge
        kinds = self._card.kinds(parameters)
        if "meta" in kinds and self.parts.is_offloaded_by_accelerate():
            kinds = {self._card.kind}
        if "meta" in kinds:
            if self._placement(name) != "meta":
                judge.observe(f"discard {name}")
            self.spec.tied = self.parts.has_ties() and self.parts.has_units
            return
        if self._placement(name) == "meta":
            self._materialise(kinds == {self._card.kind})
        if self._is_untied and self.parts.are_ties_whole():
            self._is_untied = False
            judge.observe(f"tie {name}")
        # Where the CPU stands in for the GPU, a model that awaits sharding is on the host.
        awaits_sharding = self.spec.shards > 1 and not self.parts.has_units
        self._follow_to(
            name, kinds == {self._card.kind} and not (self._card.kind == "cpu" and awaits_sharding)
        )

    def _materialise(self, is_on_card: bool) -> None:
        name, spec = self.name, self.spec
        parts = self.parts.survey() if self.parts.has_units else None
        if parts is None:
            self._judge.observe(f"load {name} by=all")
        else:
            spec.shards, spec.streamed = parts.shards(), parts.is_streamed()
            self._revise_layout()
            if is_on_card or spec.tied:
                self._is_untied = spec.tied
                self._judge.observe(f"shard {name}")
                # How the values get there cannot be seen, so they are taken to.
                self._judge.observe(f"fill {name}")
            else:
                self._judge.observe(f"load {name} by=shard")
        if self._is_trained:
            # The old parameters took their gradients with them.
            if self._placement(f"{name}.grads") != "meta":
                self._judge.observe(f"discard {name}.grads")
            self._judge.observe(f"resume {name}")

    def _replace_parameters(self) -> None:
        """They are other tensors now, with the values that they had."""
        if self._placement(self.name) != "meta":
            if self._is_trained:
                self._judge.observe(f"save {self.name}")
            self._judge.observe(f"discard {self.name}")
        self.spec.tied = False
        if parts := self.parts.survey():
            self._measure(parts)
        self._follow_parameters(self.parts.parameters())

    def _shard(self, shards: int, streamed: bool) -> None:
        if self._placement(self.name) == "card-whole" and streamed:
            self._judge.observe(f"offload {self.name}")
        # A machine cannot have a model whole on its GPU while that is meant to be sharded.
        if self._placement(self.name) != "card-whole":
            self.spec.shards, self.spec.streamed = shards, streamed
        self._revise_layout()
        self._judge.propose(f"shard {self.name}")
        self.spec.shards = shards
        self._revise_layout()

    def _revise_layout(self) -> None:
        self._judge.job.ranks = max(self._judge.job.ranks, position()[1], self.spec.shards)
        self._judge.revise()

    def _follow_part(self, part: str, tensors: Sequence[Tensor]) -> None:
        kinds = self._card.kinds(tensors)
        if kinds:
            self._follow_to(f"{self.name}.{part}", kinds == {self._card.kind})
        else:
            self._judge.observe(f"discard {self.name}.{part}")

    def _follow_to(self, target: str, is_on_card: bool) -> None:
        if not self.spec.streamed and is_on_card != self._placement(target).startswith("card"):
            self._judge.observe(self._move(target, is_on_card))

    def _move(self, target: str, to_card: bool) -> str:
        return f"onload {target} host=drop" if to_card else f"offload {target}"

    def _size_optimizers(self) -> None:
        entries = sum(len(optimizer.state) + 1 for optimizer in self._optimizers)
        if entries != self._state_entries:
            self._state_entries = entries
            self.parts.measure(self.spec, self.spec.shards)  # More of it may be trained now.
            self.spec.optimizer = sum(map(optimizers.state_bytes, self._optimizers))
            self._judge.revise()


def _grads(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [grad for parameter in parameters if (grad := parameter.grad) is not None]


def _state(stepping: Iterable[Optimizer]) -> list[Tensor]:
    """Tensors of their state, at least one for each kind of device that it lies on."""
    keepers = [keeper for optimizer in stepping for keeper in optimizers.keepers(optimizer)]
    entries = [entry for keeper in keepers for entry in keeper.state.values() if entry]
    values = [value for entry in entries for key, value in entry.items() if key != "step"]
    kinds = set(map(type, values))
    if DTensor in kinds:
        values = [value._local_tensor if type(value) is DTensor else value for value in values]
        kinds = set(map(type, values))
    # Scalars do not count, but they do no harm where they lie with the rest.
    if kinds == {Tensor} and values[0].ndim and len(kinds_of(values)) == 1:
        return values[:1]
    return optimizers.state(stepping)
