"""One `update` block, in which the trainer's own `step` calls mark where `backward` ends."""

import weakref

from torch import Tensor
from torch.optim import Optimizer

from .._interlock import Interlock
from .._torch import optimizers
from .._torch.subclasses import refuse_unmovable
from .._torch.tensors import local
from .host_buffer import versions
from .meter import Meter
from .residents import Resident


class Update:
    def __init__(self, interlock: Interlock, model: Resident) -> None:
        self._interlock, self.model = interlock, model
        self._name = model.name
        self.meter: Meter = lambda: 0
        self.working = {"backward": 0, "step": 0}
        self.has_stepped = False
        self._is_new = {part: not model.tensors(part) for part in ("grads", "optimizer")}
        self._in_backward = False
        self._stepping: tuple[Optimizer, list[int]] | None = None
        # By a parameter's id, the gradient that a step has used and its version after the step.
        self._used: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._waiting = list(model.optimizers)  # Those that have not stepped in this block.

    def appearing_bytes(self, with_optimizer: bool = True) -> int:
        """What the machine charges for parts that this block brings into being."""
        grads = self.model.spec.grads if self._is_new["grads"] else 0
        if not (with_optimizer and self._is_new["optimizer"]):
            return grads
        return grads + (
            self.model.optimizer_bytes() if self.has_stepped else self.model.spec.optimizer
        )

    def begin(self) -> None:
        self._interlock.begin(f"backward {self._name}")
        self._in_backward = True

    def before_step(self, optimizer: Optimizer) -> None:
        self._read_meter("backward")
        self._end_backward(has_grads=bool(self.model.parts.grads()))
        optimizers.place_scalars(optimizer)
        self._interlock.begin(f"step {self._name}")
        for part, buffer in self.model.host_buffers.items():
            is_state = part in ("grads", "optimizer")
            if is_state or any(tensor.grad is not None for tensor in self.model.tensors(part)):
                buffer.forget()
        self._stepping = (optimizer, versions(self.model.parts.parameters()))

    def after_step(self) -> None:
        if self._stepping is None:
            return
        self._interlock.end("commit")
        optimizer, _ = self._stepping
        self._stepping = None
        if optimizer in self._waiting:
            refuse_unmovable(f"{self._name}.optimizer", optimizers.state([optimizer]))
        self.has_stepped = True
        self._read_meter("step")
        self._waiting = [other for other in self._waiting if other is not optimizer]
        # Nothing will ever use the gradient of a parameter that no optimizer has.
        others = _parameter_ids(self.model.optimizers) - _parameter_ids([optimizer])
        for parameter, grad in self._grads():
            # Gradients in one bucket share a version, so those that were used are read again too.
            if id(parameter) not in others or self._used_version(parameter) is not None:
                self._used[id(parameter)] = (weakref.ref(grad), grad._version)

    def has_new_grads(self) -> bool:
        """Whether there are gradients that no step has used, as when they accumulate."""
        self._read_meter("backward")
        unused = [(p, grad) for p, grad in self._grads() if self._used_version(p) != grad._version]
        if not self.has_stepped:
            return bool(unused)
        waiting = _parameter_ids(self._waiting)
        # `zero_grad(set_to_none=False)` changes them too.
        return any(id(p) in waiting or local(grad).any() for p, grad in unused)

    def finish(self, keep_grads: bool) -> None:
        self._end_backward(keep_grads)
        self.model.host_buffers["grads"].forget()
        if not keep_grads:
            self._drop_grads()
            return
        grads = self._grads()
        used = [p for p, grad in grads if self._used_version(p) == grad._version]
        # If only another rank has new ones, this rank must still have the part.
        if len(used) < len(grads):
            for parameter in used:
                parameter.grad = None

    def abort(self) -> None:
        self._interlock.end("fail" if self._may_be_half_stepped() else "cancel")
        if self._stepping and not self._exists("optimizer"):
            for keeper in optimizers.keepers(self._stepping[0]):
                keeper.state.clear()
        self.model.abort_backward()
        self._drop_grads()

    def _grads(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter that has a gradient, with that gradient."""
        return [(p, p.grad) for p in self.model.parts.parameters() if p.grad is not None]

    def _used_version(self, parameter: Tensor) -> int | None:
        """The version of its gradient after the last step, if a step has used that tensor."""
        if id(parameter) not in self._used:
            return None
        grad, version = self._used[id(parameter)]
        return version if grad() is parameter.grad else None

    def _may_be_half_stepped(self) -> bool:
        if self._stepping is None:
            return False
        optimizer, before = self._stepping
        # Only these are known to advance a parameter's version when they write it.
        is_plain = type(optimizer).__module__.startswith("torch.optim.")
        is_plain &= not any(group.get("fused") for group in optimizer.param_groups)
        return not is_plain or before != versions(self.model.parts.parameters())

    def _end_backward(self, has_grads: bool) -> None:
        if has_grads and not self._in_backward:
            self.begin()
        self._interlock.end("commit" if has_grads else "cancel")
        self._in_backward = False

    def _drop_grads(self) -> None:
        self.model.drop_grads()
        if self._exists("grads"):
            self._interlock.apply(f"discard {self._name}.grads")

    def _read_meter(self, verb: str) -> None:
        above = self.meter() - self.appearing_bytes(with_optimizer=self.has_stepped)
        self.working[verb] = max(self.working[verb], above)

    def _exists(self, part: str) -> bool:
        return self._interlock.machine.placement(f"{self._name}.{part}") != "meta"


def _parameter_ids(steppers: list[Optimizer]) -> set[int]:
    return {id(parameter) for one in steppers for parameter in optimizers.parameters(one)}
