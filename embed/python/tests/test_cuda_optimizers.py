"""Optimizer state of every form leaves the GPU, and is where a step needs it afterwards."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.testing._internal.two_tensor import TwoTensor
from toys import Toy, train

import shardlock

pytestmark = pytest.mark.gpu


def ids():
    return torch.tensor([[1, 2, 3]]).cuda()


class Tempered(Toy):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def forward(self, ids):
        return super().forward(ids) / self.temperature


def devices(optimizer):
    entries = optimizer.state.values()
    return [{key: value.device.type for key, value in entry.items()} for entry in entries]


@pytest.mark.parametrize("loaded", ["before it is added", "while it is offloaded"])
@pytest.mark.parametrize(
    "build",
    [
        partial(torch.optim.SGD, momentum=0.9),
        torch.optim.AdamW,
        partial(torch.optim.AdamW, fused=True),
        partial(torch.optim.AdamW, capturable=True),
        torch.optim.Adafactor,
    ],
    ids=["sgd", "adamw", "fused", "capturable", "adafactor"],
)
def test_state_that_is_loaded_on_the_host_steps_on_the_gpu(build, loaded):
    twin = Tempered().cuda()
    train(twin, expected := build(twin.parameters()), ids())
    saved = copy.deepcopy(expected.state_dict())
    lock, model = shardlock.Placement(), Tempered()
    optimizer = build(model.parameters())
    if loaded == "before it is added":
        optimizer.load_state_dict(saved)
    lock.add("actor", model, optimizer)
    if loaded == "while it is offloaded":
        with lock.update("actor"):
            train(model, optimizer, ids())
        lock.vacate()
        optimizer.load_state_dict(saved)
    with lock.update("actor"):
        train(model, optimizer, ids())
    assert devices(optimizer) == devices(expected)


class Keeping(torch.optim.Optimizer):
    """It keeps two tensors for each parameter, in whatever `pack` makes of them."""

    def __init__(self, parameters, pack):
        super().__init__(parameters, {})
        self.pack, self.kept = pack, []

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            if parameter not in self.state:
                pair = [torch.full(parameter.shape, value).cuda() for value in (1.0, 2.0)]
                self.state[parameter]["moments"] = self.pack(*pair)
                self.kept += pair


def assert_state_travels(model, optimizer, state):
    lock = shardlock.Placement()
    lock.add("actor", model, optimizer)
    with lock.update("actor"):
        train(model, optimizer, ids())
    bits = [tensor.cpu().view(torch.int32) for tensor in state()]
    lock.vacate()
    assert {tensor.device.type for tensor in state()} == {"cpu"}
    with lock.update("actor"):
        assert {tensor.device.type for tensor in state()} == {"cuda"}
        assert all(map(torch.equal, (it.cpu().view(torch.int32) for it in state()), bits))
        train(model, optimizer, ids())


@pytest.mark.parametrize(
    "pack",
    [lambda *pair: list(pair), lambda first, second: {"a": (first,), "b": second}, TwoTensor],
    ids=["list", "nest", "subclass"],
)
def test_state_inside_other_objects_leaves_the_gpu(pack):
    model = Toy().cuda()
    optimizer = Keeping(model.parameters(), pack)
    assert_state_travels(model, optimizer, lambda: optimizer.kept)


@pytest.mark.usefixtures("two_ranks")
def test_a_ranks_share_of_zero_state_leaves_the_gpu():
    model = Toy().cuda()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    entries = optimizer.optim.state.values()
    assert_state_travels(model, optimizer, lambda: [entry["exp_avg"] for entry in entries])
