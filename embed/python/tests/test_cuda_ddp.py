"""DDP and other users of gradient accumulators, across real moves between devices."""

import contextlib
import copy
import gc
import io
import weakref
from functools import partial

import pytest
import torch
from cuda_tools import held
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed._composable import replicate
from torch.nn.parallel import DistributedDataParallel
from toys import WEIGHTS, Toy, llama, same, train, with_lora

import shardlock
from shardlock import InputError

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("two_ranks")]

STEPS = 4


def ids():
    return torch.tensor([[1, 2, 3]]).cuda()


def loss_of(model):
    output = model(ids())
    return getattr(output, "logits", output).square().mean()


class Reductions:
    """Stands in for the all-reduce. It doubles the gradients, so a lost one changes the result."""

    def __init__(self):
        self.elements = 0

    def hook(self, _state, bucket):
        self.elements += bucket.buffer().numel()
        future = torch.futures.Future()
        future.set_result(bucket.buffer().mul_(2))
        return future

    def wrap(self, model, **options):
        ddp = DistributedDataParallel(model, init_sync=False, **options)
        ddp.register_comm_hook(None, lambda state, bucket: self.hook(state, bucket))
        return ddp

    def take(self):
        elements, self.elements = self.elements, 0
        return elements


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def assert_every_step_reduces(lock, model, optimizer, reductions):
    for _ in range(STEPS):
        with lock.update("actor"):
            loss_of(model).backward()
            optimizer.step()
        assert reductions.take() == sum(parameter.numel() for parameter in trained(model))
        lock.vacate()
        assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}


def with_frozen_layer():
    model = Toy()
    model.layers[1].requires_grad_(False)
    return model


def with_unused_layer():
    model = Toy()
    model.spare = nn.Linear(3, 3)
    return model


def with_statistics():
    model = Toy()
    model.register_buffer("passes", torch.zeros((), dtype=torch.long))
    model.register_forward_pre_hook(lambda module, _: setattr(module, "passes", module.passes + 1))
    return model


@pytest.mark.parametrize(
    ("build", "options"),
    [
        pytest.param(Toy, {}, id="tied"),
        pytest.param(Toy, {"device_ids": [0]}, id="device ids"),
        pytest.param(Toy, {"gradient_as_bucket_view": True}, id="bucket views"),
        pytest.param(Toy, {"static_graph": True}, id="static graph"),
        pytest.param(Toy, {"bucket_cap_mb": 0.01}, id="many buckets"),
        pytest.param(with_unused_layer, {"find_unused_parameters": True}, id="unused"),
        pytest.param(with_frozen_layer, {}, id="frozen layer"),
        pytest.param(with_statistics, {}, id="buffers"),
        pytest.param(lambda: Toy().bfloat16(), {}, id="bf16"),
        pytest.param(lambda: with_lora(llama()), {}, id="lora"),
    ],
)
def test_ddp_reduces_every_gradient_after_an_offload(build, options):
    lock, reductions = shardlock.Placement(), Reductions()
    model = reductions.wrap(build().cuda(), **options)
    lock.add("actor", model, optimizer := torch.optim.AdamW(trained(model)))
    lock.vacate()
    assert_every_step_reduces(lock, model, optimizer, reductions)


@pytest.mark.parametrize(
    "build",
    [
        partial(torch.optim.SGD, momentum=0.9),
        partial(torch.optim.Adam, foreach=False, amsgrad=True),
        partial(torch.optim.AdamW, fused=True),
        partial(torch.optim.AdamW, capturable=True),
        torch.optim.Adagrad,
    ],
    ids=["sgd", "adam", "fused", "capturable", "adagrad"],
)
def test_any_optimizer_steps_after_an_offload(build):
    lock, reductions = shardlock.Placement(), Reductions()
    model = reductions.wrap(Toy().cuda())
    lock.add("actor", model, optimizer := build(model.parameters()))
    assert_every_step_reduces(lock, model, optimizer, reductions)
    state = [value for entry in optimizer.state.values() for value in entry.values() if value.ndim]
    assert {value.device.type for value in state} == {"cpu"}


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, inputs):
        return self.inner(inputs)


@pytest.mark.parametrize("how", ["inner", "later", "nested", "compiled", "replicate"])
def test_ddp_is_found_wherever_it_is(how):
    lock, reductions, inner = shardlock.Placement(floor=0), Reductions(), Toy().cuda()
    optimizer = torch.optim.AdamW(inner.parameters())
    if how == "later":
        lock.add("actor", inner, optimizer)
    if how == "replicate":
        model = replicate(inner, init_sync=False)
        model.register_comm_hook(None, lambda state, bucket: reductions.hook(state, bucket))
    else:
        model = reductions.wrap(inner)
    if how == "nested":
        model = Holder(model)
    if how == "compiled":
        model = torch.compile(model, backend="aot_eager")
    if how != "later":
        lock.add("actor", inner if how == "inner" else model, optimizer)
    assert_every_step_reduces(lock, model, optimizer, reductions)
    with lock.forward("actor"):
        assert held(lock, "process floor") == pytest.approx(WEIGHTS, rel=0.01), "its buckets"


@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("is_dropped", [False, True])
def test_gradients_accumulate_across_offloads(views, is_dropped):
    lock, reductions = shardlock.Placement(), Reductions()
    model = reductions.wrap(Toy().cuda(), gradient_as_bucket_view=views)
    lock.add("actor", model, optimizer := torch.optim.AdamW(model.parameters()))
    for step in range(STEPS):
        for syncs in (False, True, False):
            with lock.update("actor"), contextlib.nullcontext() if syncs else model.no_sync():
                loss_of(model).backward()
            assert (reductions.take() > 0) == syncs
            with lock.save("actor"):
                grads = [parameter.grad for parameter in model.parameters()]
                for index, grad in enumerate(grads):
                    grad.copy_(torch.full(grad.shape, float(step + index)))
            lock.vacate()
            for index, (parameter, grad) in enumerate(zip(model.parameters(), grads, strict=True)):
                assert parameter.grad is grad and grad.cpu().eq(step + index).all()
        if is_dropped:
            optimizer.zero_grad()
        with lock.update("actor"):
            if is_dropped:
                loss_of(model).backward()
            assert all(parameter.grad.is_cuda for parameter in model.parameters())
            optimizer.step()
        assert (reductions.take() > 0) == is_dropped


def test_an_offloaded_ddp_model_is_read_and_written_on_the_host():
    lock, reductions, file = shardlock.Placement(), Reductions(), io.BytesIO()
    model = reductions.wrap(Toy().cuda())
    lock.add("actor", model, optimizer := torch.optim.SGD(model.parameters()))
    parameters = list(model.parameters())
    lock.vacate()
    torch.save(model.module.state_dict(), file)
    file.seek(0)
    assert torch.equal(torch.load(file)["head.weight"], Toy().head.weight)
    assert same(model.module, Toy()) and same(copy.deepcopy(model.module), Toy())
    kept = parameters[0].clone()  # Its graph holds an accumulator, on the host.

    model.module.load_state_dict(Toy(1).state_dict())
    with lock.forward("actor"):
        assert parameters[0].is_cuda and same(model.module, Toy(1))
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert torch.equal(kept, Toy().embed.weight)
    assert_every_step_reduces(lock, model, optimizer, reductions)


def test_ddp_survives_an_offload_while_frozen_or_under_autocast():
    lock, reductions = shardlock.Placement(), Reductions()
    model = reductions.wrap(Toy().cuda())
    lock.add("actor", model, optimizer := torch.optim.SGD(model.parameters()))
    model.requires_grad_(False)
    lock.vacate()
    model.requires_grad_(True)
    with torch.autocast("cuda", torch.bfloat16):
        assert_every_step_reduces(lock, model, optimizer, reductions)


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(
    "option", ["inner", "static_graph", "find_unused_parameters", "gradient_as_bucket_view"]
)
def test_ddp_recovers_from_an_exception_in_its_backward(option, steps_before):
    lock, reductions, adds_inner = shardlock.Placement(), Reductions(), option == "inner"
    model = reductions.wrap(Toy().cuda(), **{} if adds_inner else {option: True})
    optimizer = torch.optim.SGD(model.parameters())
    lock.add("actor", model.module if adds_inner else model, optimizer)
    # DDP learns a static graph from its first step, so that one has to end.
    for _ in range(steps_before + (option == "static_graph")):
        with lock.update("actor"):
            train(model, optimizer, ids())
    failure = model.module.layers[1].register_full_backward_hook(lambda *_: 1 / 0)
    with failure, pytest.raises(ZeroDivisionError), lock.update("actor"):
        loss_of(model).backward()
    lock.vacate()
    reductions.take()
    assert_every_step_reduces(lock, model, optimizer, reductions)


def test_hooks_of_every_kind_run_after_an_offload():
    lock, model, calls = shardlock.Placement(), Toy().cuda(), []
    lock.add("actor", model, optimizer := torch.optim.SGD(model.parameters()))
    early, late = (layer.bias for layer in model.layers[:2])
    accumulators = [get_gradient_edge(parameter).node for parameter in (early, late)]
    accumulators[0].register_hook(lambda *_: calls.append("accumulator"))
    for name, parameter in (("early", early), ("late", late)):
        parameter.register_hook(lambda _, name=name: calls.append(name))
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: calls.append(name))
        lock.vacate()
    for _ in range(2):
        with lock.update("actor"):
            train(model, optimizer, ids())
        lock.vacate()
    assert sorted(calls) == ["accumulator"] * 2 + ["early"] * 4 + ["late"] * 4


@pytest.mark.parametrize("is_offloaded", [False, True])
@pytest.mark.parametrize("user", ["DDP", "hooks"])
def test_an_accumulator_that_was_hooked_on_the_host_is_refused(user, is_offloaded):
    lock, model = shardlock.Placement(), Toy().to("cuda" if is_offloaded else "cpu")
    lock.add("actor", model, torch.optim.SGD(model.parameters()))
    lock.vacate()
    if user == "DDP":
        holder = Reductions().wrap(model)
    else:
        holder = get_gradient_edge(model.embed.weight).node
        holder.register_hook(lambda *_: None)
    with (
        pytest.raises(InputError, match=f"{user}.* while it was on the host"),
        lock.update("actor"),
    ):
        pass
    del holder
    with lock.forward("actor"):
        assert model.scale.is_cuda and same(model, Toy())


def test_a_host_ddp_that_the_collector_cannot_see_is_refused_at_its_first_pass():
    lock, model = shardlock.Placement(), Reductions().wrap(Toy())
    lock.add("actor", model.module, torch.optim.SGD(model.parameters()))
    gc.freeze()  # As vLLM does when it has started.
    with pytest.raises(InputError, match="while it was on the host"), lock.update("actor"):
        loss_of(model)
    gc.unfreeze()


@pytest.mark.arithmetic
@pytest.mark.parametrize("views", [False, True])
def test_a_ddp_model_that_moves_learns_the_same(views):
    def run(lock):
        model = Reductions().wrap(Toy().cuda(), gradient_as_bucket_view=views)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        if lock:
            lock.add("actor", model, optimizer)
        for _ in range(STEPS):
            with lock.update("actor") if lock else contextlib.nullcontext():
                train(model, optimizer, ids())
            if lock:
                lock.vacate()
        return model

    assert same(run(shardlock.Placement()), run(None))


def test_a_guard_follows_a_ddp_model():
    with shardlock.Guard() as guard:
        guard.watch("actor", inner := Toy())
        model = Reductions().wrap(inner.cuda())
        train(model, optimizer := torch.optim.AdamW(model.parameters()), ids())
        assert guard.transitions[-1] == "step actor"
        model.cpu()
        with pytest.raises(shardlock.errors.NotResident):
            train(model, optimizer, ids())


def test_trips_keep_no_tensor_alive():
    lock, reductions, before = shardlock.Placement(), Reductions(), torch.cuda.memory_allocated()
    model = reductions.wrap(Toy().cuda())
    lock.add("actor", model)
    parameter = weakref.ref(model.module.embed.weight)
    for _ in range(2):
        lock.vacate()
        with lock.forward("actor"):
            pass
    del lock, model
    gc.collect()
    assert parameter() is None and torch.cuda.memory_allocated() == before
