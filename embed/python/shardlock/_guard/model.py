"""Keeps the machine's idea of one model in line with its tensors."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .._job import Model
from .._torch import optimizers
from .._torch.module_parts import TRAINED_ROLES, ModuleParts
from .._torch.ranks import position
from .card import Card
from .judge import Judge


class WatchedModel:
    def __init__(self, judge: Judge, parts: ModuleParts, spec: Model, card: Card) -> None:
        self._judge, self._placement = judge, judge.machine.placement
        self.parts, self.spec, self.name, self._card = parts, spec, parts.name, card
        # Each optimizer, with the ids of the parameters that it got from this model.
        self._optimizers: WeakKeyDictionary[Optimizer, set[int]] = WeakKeyDictionary()
        self._state_entries = 0
        self._ties = parts.ties()
        self._is_bound = self._is_trained = self._is_untied = False
        self.is_changing = False  # Its structure has to be read again.
        self.has_run = False
        # Over all ranks, by FSDP or by DDP, so that they have to agree on its work.
        self.is_sharded = self.is_replicated = False

    def follow(self) -> None:
        """Records whatever has happened to the parameters behind the machine's back."""
        if self.is_changing or self.parts.has_new_adapters():
            self._survey()
        self._follow_parameters()

    def follow_grads(self) -> None:
        if self._placement(f"{self.name}.grads") != "meta":
            self._follow_part("grads", self.parts.grads())

    def follow_training_state(self) -> None:
        self.follow_grads()
        if self._placement(f"{self.name}.optimizer") != "meta":
            self._size_optimizers()
            if state := optimizers.state(self._optimizers):
                self._follow_part("optimizer", state)

    def notice_departures(self) -> None:
        if self.is_changing:
            return
        held = {
            self.name: self.parts.parameters(),
            f"{self.name}.grads": self.parts.grads(),
            f"{self.name}.optimizer": optimizers.state(self._optimizers),
        }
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

    def claim(self, optimizer: Optimizer) -> bool:
        """Whether `optimizer` steps this model, or was built to."""
        self.follow()
        current = set(map(id, self.parts.parameters()))
        held = optimizers.parameters(optimizer)
        ours = [parameter for parameter in held if id(parameter) in current]
        if ours and (len(ours) == len(held) or any(p.requires_grad for p in ours)):
            self._optimizers.setdefault(optimizer, set()).update(map(id, ours))
        return optimizer in self._optimizers

    def bind(self) -> None:
        if not self._is_bound:
            self._judge.propose(f"build-optimizer {self.name}")
            self._is_bound = True

    def before_step(self, optimizer: Optimizer) -> None:
        """Call it after `claim`."""
        self.bind()
        self.follow_training_state()
        self._size_optimizers()
        step, judge = f"step {self.name}", self._judge
        held = self._optimizers[optimizer].intersection(map(id, optimizers.parameters(optimizer)))
        is_stale = not held.issubset(map(id, self.parts.parameters()))
        if is_stale != (judge.broken_rule(step) == "stale-optimizer"):
            if is_stale:
                self._replace_parameters()
            else:  # It was built again, or pointed at the new parameters as Accelerate does.
                judge.apply(f"reset-optimizer {self.name}", f"build-optimizer {self.name}")
        if self._placement(f"{self.name}.grads") == "meta" and self.parts.grads():
            judge.observe(f"backward {self.name}")
        # Loading a distributed checkpoint takes a step of size zero, to make the state.
        if all(
            isinstance(g.get("lr"), float | int) and not g["lr"] for g in optimizer.param_groups
        ):
            judge.permit(step)
        else:
            judge.propose(step)
            self._is_trained = True

    def _survey(self) -> None:
        self.is_changing = False
        adapters = self.parts.adapters
        self.parts.survey()
        if self.parts.adapters != adapters:
            self._replace_parameters()
        self.measure()

    def measure(self) -> None:
        self.parts.measure(self.spec, self.spec.shards)
        first = next((slot.get() for slot in self.parts.slots if slot.fsdp), None)
        ranks = position()[1]
        self.is_sharded = isinstance(first, DTensor) and first.device_mesh.size() == ranks > 1
        self._judge.revise()

    def _follow_parameters(self) -> None:
        name, judge = self.name, self._judge
        kinds = self._card.kinds([slot.get() for slot in self.parts.slots])
        if "meta" in kinds:
            if self._placement(name) != "meta":
                judge.observe(f"discard {name}")
            self.spec.tied = bool(self._ties) and bool(self.parts.units)
            return
        if self._placement(name) == "meta":
            self._materialise(kinds == {self._card.kind})
        if self._is_untied and all(len({id(s.get()) for s in tie}) == 1 for tie in self._ties):
            self._is_untied = False
            judge.observe(f"tie {name}")
        # Where the CPU stands in for the GPU, a model that awaits sharding is on the host.
        awaits_sharding = self.spec.shards > 1 and not self.parts.units
        self._follow_to(
            name, kinds == {self._card.kind} and not (self._card.kind == "cpu" and awaits_sharding)
        )

    def _materialise(self, is_on_card: bool) -> None:
        name, spec = self.name, self.spec
        if not self.parts.units:
            self._judge.observe(f"load {name} by=all")
        else:
            spec.shards, spec.streamed = self.parts.shards(), self.parts.is_streamed()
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
        self.measure()
        self._follow_parameters()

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

    def _follow_part(self, part: str, tensors: Iterable[Tensor]) -> None:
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
            self.spec.optimizer = sum(map(optimizers.state_bytes, self._optimizers))
            self._judge.revise()
