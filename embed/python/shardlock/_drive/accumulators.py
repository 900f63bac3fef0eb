"""Keeps a parameter's gradient accumulator, and so DDP's hook, while the parameter is offloaded.

When `.data` moves to another device, PyTorch drops the tensor's accumulator with no error. DDP
would then never see another gradient, and the replicas would drift apart.

So the tensor that autograd knows never leaves the GPU. A Python tensor is a handle on a C++ tensor,
and it is the C++ tensor that has the accumulator. Before an offload, the handle gets a stand-in
C++ tensor, and the original is parked. The stand-in goes to the host, where it is an ordinary CPU
tensor. After the onload, the handle gets the original back, with whatever has changed meanwhile.
"""

import gc
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from ..errors import InputError, NotResident

# The handle keeps these, but the first hook of each kind is also installed in the C++ tensor.
_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


class _Parked(NamedTuple):
    handle: Tensor
    original: Tensor
    absent_tables: list[str]
    refusal: ExitStack  # Holds a hook that stops a backward from reaching the original.


class Parking:
    def __init__(self, name: str = "the model") -> None:
        self._name = name
        self._parked: list[_Parked] = []

    def park(self, tensors: list[Tensor]) -> None:
        """Call it while `tensors` are still on the GPU. If it fails, call `restore`."""
        for handle in filter(_may_have_accumulator, tensors):
            other = handle.detach().requires_grad_(handle.requires_grad)
            if getattr(handle, "grad_dtype", handle.dtype) != handle.dtype:
                other.grad_dtype = handle.grad_dtype
            _swap(handle, other)
            absent = [table for table in _HOOK_TABLES if getattr(handle, table) is None]
            self._parked.append(_Parked(handle, other, absent, refusal := ExitStack()))
            _hand_over_grad(other, handle)
            if other.requires_grad:
                accumulator = get_gradient_edge(other).node
                refusal.enter_context(accumulator.register_prehook(self._refuse_backward))
            # A graph may have saved it. With no elements, it gives an error there and not a crash.
            other.data = other.new_empty(0)

    def restore(self, card: torch.device) -> None:
        """Call it once they are on the GPU again. If it fails, it can be called again."""
        while self._parked:
            handle, other, absent_tables, refusal = self._parked[-1]
            refusal.close()
            # One that is still on the host has been replaced in its module.
            if handle.device == card:
                other.data = handle.data
                other.requires_grad_(handle.requires_grad)
                _swap(handle, other)
                _hand_over_grad(other, handle)
                other.data = other.new_empty(0)
                for table in absent_tables:
                    if (hooks := getattr(handle, table)) is not None:
                        setattr(handle, table, hooks)
            self._parked.pop()

    def _refuse_backward(self, _grads: object) -> None:
        advice = f"run it in a block that names `{self._name}`"
        raise NotResident(f"backward {self._name}", f"`{self._name}` is on the host", advice)


def refuse_hooks_on_host(name: str, tensors: list[Tensor]) -> None:
    """An accumulator that was made for a tensor on the host cannot follow it to the GPU."""
    suspects = list(filter(_may_have_accumulator, tensors))
    if suspects and _are_in_host_ddp(suspects):
        raise wrapped_on_host(name)
    if any(map(_has_accumulator_hooks, suspects)):
        raise InputError(
            f"hooks were put on the gradient accumulators of `{name}` while it was on the host, so "
            "they would not run on the GPU; register them while it is on the GPU, or use "
            "`register_post_accumulate_grad_hook`"
        )


def cut_graphs_on_host(name: str, tensors: list[Tensor]) -> None:
    """The gradient of a graph that was made on the host would not reach them on the GPU."""

    def refuse(_grads: object) -> None:
        message = f"this graph was made while `{name}` was on the host"
        raise NotResident(f"backward {name}", message, f"make it in a block that names `{name}`")

    for tensor in filter(_may_have_accumulator, tensors):
        if tensor.requires_grad:
            get_gradient_edge(tensor).node.register_prehook(refuse)


def wrapped_on_host(name: str) -> InputError:
    return InputError(
        f"`{name}` was wrapped in DDP while it was on the host, so DDP would not average its "
        "gradients on the GPU; wrap it while it is on the GPU"
    )


def _may_have_accumulator(tensor: Tensor) -> bool:
    """An accumulator holds a reference to its tensor, even while the tensor is frozen."""
    is_trainable = isinstance(tensor, nn.Parameter) or tensor.requires_grad
    return is_trainable and tensor.is_leaf and tensor._use_count() > 1  # type: ignore[attr-defined]


def _swap(left: Tensor, right: Tensor) -> None:
    # Autocast's cache has weak references to parameters, with which PyTorch refuses a swap.
    torch.clear_autocast_cache()
    torch._C._swap_tensor_impl(left, right)


def _hand_over_grad(source: Tensor, target: Tensor) -> None:
    grad, source.grad = source.grad, None
    if grad is None or grad.device == target.device:
        target.grad = grad
        return
    # Gradients move apart from their weights, but PyTorch checks the device of a new `.grad`.
    values = grad.data
    grad.data = values.new_empty((), device=target.device).expand(grad.shape)
    try:
        target.grad = grad
    finally:
        grad.data = values


def _are_in_host_ddp(tensors: list[Tensor]) -> bool:
    # Nothing leads from a module to the DDP around it. This is slow, but seldom reached.
    gc.collect()
    wrappers = (it for it in gc.get_objects() if issubclass(type(it), DistributedDataParallel))
    on_host = (it for it in wrappers if "reducer" in vars(it) and it.device_type == "cpu")
    wrapped = {id(parameter) for wrapper in on_host for parameter in wrapper.parameters()}
    return not wrapped.isdisjoint(map(id, tensors))


def _has_accumulator_hooks(tensor: Tensor) -> bool:
    if not tensor.requires_grad:
        return False
    accumulator = get_gradient_edge(tensor).node
    for register in (accumulator.register_prehook, accumulator.register_hook):
        # All the Python hooks of one kind share a table, which only a hook's handle leads to.
        with register(lambda *_: None) as probe:
            if len(probe.hooks_dict_ref() or ()) > 1:
                return True
    return False
