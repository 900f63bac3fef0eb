"""Tensor subclasses move by the tensors inside them. The quantised ones are torchao's own."""

import contextlib
import copy

import pytest
import torch
from cuda_tools import held
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map_only

import shardlock
from shardlock import InputError

WIDTH = 128


@pytest.fixture
def torchao():
    module = pytest.importorskip("torchao")
    pytest.importorskip("torchao.optim")
    # Its optimizers would compile a kernel for each shape.
    with torch.compiler.set_stance("force_eager"):
        yield module


def network(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)).to(device)


def inputs(device="cpu"):
    return torch.linspace(-1, 1, WIDTH)[None].to(device)


def inside(tensors):
    """The plain tensors, found with none of shardlock's code."""
    found = []
    for tensor in tensors:
        if hasattr(tensor, "__tensor_flatten__"):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            found += inside(it for it in inner if isinstance(it, torch.Tensor))
        else:
            found.append(tensor)
    return found


def moments(optimizer):
    return [it for entry in optimizer.state.values() for it in entry.values() if it.ndim]


def contents(tensors):
    return [bytes(it.untyped_storage().cpu().tolist()) for it in inside(tensors)]


def assert_travels(lock, block, part, tensors, card):
    with lock.save(block) if block == "actor" else lock.forward(block):
        before, storages = contents(tensors), [it.untyped_storage() for it in inside(tensors)]
        size = sum(storage.nbytes() for storage in storages)
        assert held(lock, part) == pytest.approx(size, rel=0.01)
    lock.vacate()
    assert not any(storage.nbytes() for storage in storages)
    assert contents(tensors) == before and all(it.is_cpu for it in inside(tensors))
    with lock.save(block) if block == "actor" else lock.forward(block):
        assert contents(tensors) == before
        assert {it.device.type for it in [*tensors, *inside(tensors)]} == {card}


@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_low_bit_state_moves_and_learns_the_same(torchao, card, two_ranks, kind, is_sharded):
    def run(lock):
        model = network(card)
        if is_sharded:
            # The fake group's collectives do nothing, so the gradients are made by hand below.
            fully_shard(model, mesh=DeviceMesh(card, [0, 1]))
        optimizer = getattr(torchao.optim, kind)(model.parameters())
        if lock:
            lock.add("actor", model, optimizer)
        for _ in range(3):
            with lock.update("actor") if lock else contextlib.nullcontext():
                for parameter in model.parameters():
                    parameter.grad = parameter.detach().sin()
                optimizer.step()
            if lock:
                assert_travels(lock, "actor", "actor.optimizer", moments(optimizer), card)
                lock.vacate()
        assert any(it.dtype != torch.float32 for it in inside(moments(optimizer)))
        return contents([*model.parameters(), *moments(optimizer)])

    driven = run(shardlock.Placement(device=card))
    assert card == "cuda" or driven == run(None)


def test_low_bit_state_is_charged_at_its_own_size_before_it_exists(torchao):
    model = network()
    size = sum(parameter.nbytes for parameter in model.parameters())
    # Weights, gradients and 32-bit moments would take four times the weights.
    lock = shardlock.Placement(3 * size, device="cpu")
    lock.add("actor", model, torchao.optim.AdamW4bit(model.parameters()))
    with lock.update("actor"):
        model(inputs()).sum().backward()


def test_low_bit_state_that_is_loaded_on_the_host_steps_on_the_gpu(torchao, card):
    twin, model = network(), network(card)
    trained, optimizer = (torchao.optim.AdamW8bit(it.parameters()) for it in (twin, model))
    twin(inputs()).sum().backward()
    trained.step()
    lock = shardlock.Placement(device=card)
    lock.add("actor", model, optimizer)
    lock.vacate()
    optimizer.load_state_dict(trained.state_dict())
    before = contents(moments(trained))
    with lock.update("actor"):
        assert {it.device.type for it in moments(optimizer)} == {card}
        assert contents(moments(optimizer)) == before
        model(inputs(card)).sum().backward()
        optimizer.step()
    assert card == "cpu" or all(it.is_cpu for it in inside(moments(trained)))


def quantised(torchao, kind):
    model, quantization = network().requires_grad_(False), torchao.quantization
    if kind == "nf4":
        for layer in model:
            packed = quantization.to_nf4(layer.weight.data, 64, 16)
            layer.weight = nn.Parameter(packed, requires_grad=False)
    else:
        quantization.quantize_(model, getattr(quantization, kind)())
    return model


@pytest.mark.parametrize("kind", ["Int8WeightOnlyConfig", "IntxWeightOnlyConfig", "nf4"])
@pytest.mark.parametrize("starts", ["on the GPU", "on the host"])
def test_quantised_weights_move_and_are_charged_at_their_own_size(torchao, card, kind, starts):
    lock, model = shardlock.Placement(device=card), quantised(torchao, kind)
    expected = model(inputs())
    lock.add("ref", model.to(card) if starts == "on the GPU" else model)
    assert_travels(lock, "ref", "ref.weights", list(model.parameters()), card)
    state = model.state_dict()
    before, moved = contents(state.values()), lock.moved_bytes
    lock.vacate()
    assert contents(state.values()) == before and lock.moved_bytes == moved
    with lock.forward("ref"):
        assert held(lock, "ref.weights") < WIDTH * WIDTH * 4
        output = model(inputs(card))
        assert output.is_cuda or torch.equal(output, expected)
        codes = inside([model[0].weight])[0].data
        codes.copy_(torch.ones(codes.shape, dtype=codes.dtype))
    lock.vacate()
    assert inside([model[0].weight])[0].eq(1).all()


def test_quantised_shards_move(torchao, card, two_ranks):
    training = pytest.importorskip("torchao.prototype.quantized_training")
    lock, model = shardlock.Placement(device=card), network().requires_grad_(False)
    torchao.quantization.quantize_(model, training.int8_weight_only_quantized_training())
    fully_shard(model.to(card), mesh=DeviceMesh(card, [0, 1]))
    lock.add("ref", model)
    assert inside(model.parameters())[0].dtype == torch.int8
    for _ in range(2):
        assert_travels(lock, "ref", "ref.weights", list(model.parameters()), card)
        with lock.forward("ref"):
            assert model(inputs(card)).shape == (1, WIDTH)


def test_an_adapter_on_quantised_weights_learns_the_same(torchao):
    peft = pytest.importorskip("peft")

    def run(lock):
        config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
        model = peft.get_peft_model(network(), config)
        is_base = lambda module, name: type(module) is nn.Linear and "lora" not in name
        torchao.quantization.quantize_(model, torchao.quantization.Int8WeightOnlyConfig(), is_base)
        optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad])
        if lock:
            lock.add("actor", model, optimizer)
        for _ in range(3):
            with lock.update("actor") if lock else contextlib.nullcontext():
                model(inputs()).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            if lock:
                lock.vacate()
        return contents(model.parameters())

    assert run(shardlock.Placement(device="cpu")) == run(None)


class Opaque(torch.Tensor):
    """It wraps a tensor, and does not tell PyTorch so."""

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args = tree_map_only(cls, lambda it: it.inner, args)
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs or {}))


@pytest.mark.parametrize(
    ("make", "message"),
    [(Opaque, "a `Opaque`.*__tensor_flatten__"), (torch.Tensor.to_sparse, "sparse")],
)
def test_what_cannot_move_is_refused_at_add(make, message):
    lock, model = shardlock.Placement(device="cpu"), network()
    model.register_buffer("table", make(torch.ones(3)))
    with pytest.raises(InputError, match=f"cannot move `ref`, which has .*{message}"):
        lock.add("ref", model)
    del model.table
    lock.add("ref", model)


def test_state_that_cannot_move_is_refused_at_the_step_that_makes_it():
    class Hiding(torch.optim.SGD):
        def step(self):
            self.state[model[0].weight]["moment"] = Opaque(torch.ones(3))

    lock, model = shardlock.Placement(device="cpu"), network()
    lock.add("actor", model, optimizer := Hiding(model.parameters()))
    with pytest.raises(InputError, match="cannot move `actor.optimizer`"), lock.update("actor"):
        model(inputs()).sum().backward()
        optimizer.step()
    with pytest.raises(InputError, match="cannot move `actor`"):
        lock.vacate()
    assert optimizer.state[model[0].weight]["moment"].inner.eq(1).all()
    optimizer.state.clear()
    lock.vacate()
    with lock.validate("actor"):
        assert torch.equal(model(inputs()), network()(inputs()))


def test_a_parameter_of_a_plain_subclass_keeps_its_class_and_attributes(card):
    class Tagged(nn.Parameter):
        pass

    lock, model = shardlock.Placement(device=card), network(card)
    model[0].weight = weight = Tagged(model[0].weight.data)
    weight.tag = "first"
    lock.add("ref", model)
    lock.vacate()
    assert isinstance(weight, Tagged) and type(copy.deepcopy(weight)) is Tagged
    with lock.forward("ref"):
        assert type(weight) is Tagged and weight.tag == "first" and weight.device.type == card
