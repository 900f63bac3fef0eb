"""Aliases of a parameter go where it goes, and copies of it stay as they were."""

import contextlib
import copy
import gc
import io
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from cuda_tools import MIB, Slab, held
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from toys import WEIGHTS, Toy, llama, same, shard, train, with_lora

import shardlock
from shardlock import InputError, errors

IDS = torch.tensor([[1, 2, 3]])


@pytest.fixture
def lock(card):
    return shardlock.Placement(device=card, floor=0)


@pytest.fixture
def model(lock, card):
    lock.add("actor", toy := Toy().to(card))
    return toy


def rewrite(lock, model, seed):
    """By copies, which the driver double makes too."""
    with lock.validate("actor"):
        model.load_state_dict(Toy(seed).state_dict())


def equal(state, seed):
    return all(torch.equal(state[key].cpu(), it) for key, it in Toy(seed).state_dict().items())


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("taken", ["before add", "in a block", "offloaded", "before a freeze"])
def test_a_state_dict_follows_its_model_and_keeps_nothing_on_the_gpu(lock, card, taken):
    model = Toy().to(card)
    state = model.state_dict() if taken in ("before add", "before a freeze") else None
    if taken == "before a freeze":
        gc.freeze()  # As vLLM does when it has started.
    lock.add("actor", model)
    storage = model.embed.weight.untyped_storage()
    if taken == "in a block":
        with lock.save("actor"):
            state = model.state_dict()
    lock.vacate()
    state = state or model.state_dict()
    for seed in (0, 1):
        assert storage.nbytes() == 0
        assert equal(state, seed) and equal(through_a_file(state), seed)
        assert equal({key: it.clone() for key, it in state.items()}, seed)
        rewrite(lock, model, seed + 1)
        assert equal(state, seed + 1) and {type(it) for it in state.values()} == {torch.Tensor}
        lock.vacate()
    if card == "cpu":
        gc.unfreeze()


@pytest.mark.parametrize(
    "snapshot",
    [
        lambda it: it.cpu(),
        lambda it: it.detach().cpu(),
        lambda it: it.data.to("cpu", non_blocking=True),
        lambda it: it.detach().flatten().to(device=torch.device("cpu")).view(it.shape),
        lambda it: torch.from_numpy(it.detach().cpu().numpy()),
        lambda it: torch.from_numpy(it.numpy(force=True)),
        lambda it: torch.Tensor.cpu(it.data),
    ],
)
def test_a_snapshot_of_an_offloaded_model_stays_as_it_was(lock, model, snapshot):
    lock.vacate()
    best = {key: snapshot(it) for key, it in model.state_dict(keep_vars=True).items()}
    model.load_state_dict(Toy(1).state_dict())
    rewrite(lock, model, 2)
    lock.vacate()
    assert equal(best, 0) and same(model, Toy(2))


def test_an_offload_waits_for_a_save_that_another_thread_has_begun(lock, model):
    has_begun, has_moved = threading.Event(), threading.Event()

    class SlowFile(io.BytesIO):
        def write(self, data):
            if not has_begun.is_set():
                has_begun.set()
                has_moved.wait(timeout=1)  # It times out, since the offload waits for this.
            return super().write(data)

    with lock.save("actor"):
        saver = threading.Thread(target=torch.save, args=(model.state_dict(), file := SlowFile()))
        saver.start()
        has_begun.wait()
    lock.vacate()
    has_moved.set()
    saver.join()
    assert equal(torch.load(io.BytesIO(file.getvalue())), 0)


def test_a_pretrained_model_is_saved_while_offloaded(lock, card, tmp_path):
    lock.add("actor", model := llama().to(card))
    lock.vacate()
    model.save_pretrained(tmp_path / "hub")
    assert same(type(model).from_pretrained(tmp_path / "hub"), llama())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # That there is no process group.
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / "dcp")
        model.load_state_dict(llama(1).state_dict())
        dcp.load(model.state_dict(), checkpoint_id=tmp_path / "dcp")
    with lock.validate("actor"):
        assert same(model, llama())


@pytest.mark.parametrize("source", [lambda it: it, lambda it: it.data])
def test_a_parameter_can_be_made_of_an_offloaded_one(lock, model, source):
    lock.vacate()
    model.layers[0].weight = made = nn.Parameter(source(model.layers[0].weight))
    rewrite(lock, model, 1)
    assert type(made) is nn.Parameter and not vars(made) and same(model, Toy(1))


@pytest.mark.parametrize(
    "stay",
    [
        lambda it, other: it.to(it.device),
        lambda it, other: it.to(other.device, other.dtype),
        lambda it, other: it.to(device=other.device, dtype=other.dtype),
        lambda it, other: it.to(other),
    ],
)
def test_a_move_of_an_offloaded_tensor_to_its_own_device_is_no_copy(lock, model, stay):
    lock.vacate()
    stay(model.embed.weight.data, model.layers[0].bias).fill_(1)
    with lock.validate("actor"):
        assert model.embed.weight.cpu().eq(1).all()


def test_cpu_of_an_offloaded_module_leaves_it_in_its_buffer(lock, model):
    lock.vacate()
    address = model.embed.weight.data_ptr()
    assert model.cpu().to("cpu").embed.weight.data_ptr() == address


def test_an_offloaded_model_is_saved_copied_and_compared_as_any_other(lock, model, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    lock.vacate()
    safetensors.save_model(model, tmp_path / "toy")
    safetensors.load_model(loaded := Toy(1), tmp_path / "toy")
    torch.save(model, tmp_path / "whole")
    copies = [loaded, copy.deepcopy(model), torch.load(tmp_path / "whole", weights_only=False)]
    assert all(same(one, Toy()) and type(one.embed.weight) is nn.Parameter for one in copies)
    assert equal(through_a_file(model.state_dict(keep_vars=True)), 0)
    assert repr(model.embed.weight) == repr(Toy().embed.weight)
    torch.testing.assert_close(model.embed.weight.detach(), Toy().embed.weight)
    torch.testing.assert_close(model.embed.weight, model.state_dict()["embed.weight"])


def test_cached_views_are_read_and_written_wherever_the_model_is(lock, model):
    weight = model.layers[0].weight
    transposed, row, differentiable = weight.detach().t(), weight.data[3], weight[2:4]
    for value, move in enumerate([lock.vacate, lambda: rewrite(lock, model, 1), lock.vacate]):
        move()
        row.copy_(torch.full(row.shape, float(value)))
        assert weight.detach()[3].cpu().eq(value).all()
        assert torch.equal(transposed.t().cpu(), weight.cpu())
        assert torch.equal(differentiable.cpu(), weight.cpu()[2:4])


def test_conjugate_views_and_inference_tensors_stay_what_they_are():
    lock, model = shardlock.Placement(device="cpu"), Toy()
    model.register_buffer("turn", torch.tensor([1j]))
    with torch.inference_mode():
        model.scale = model.scale.clone()
    conjugate = model.turn.conj()
    lock.add("ref", model)
    for _ in range(2):
        lock.vacate()
        with lock.forward("ref"):
            assert conjugate.item() == -1j and model.scale.is_inference()


def test_a_flat_vector_that_the_parameters_view_follows_them(lock, model, card):
    flat = (parameters_to_vector(Toy().parameters()).detach() * 2).to(card)
    expected = flat.cpu().clone()
    with lock.resume("actor"):
        vector_to_parameters(flat, model.parameters())
    lock.vacate()
    assert torch.equal(flat, expected)
    rewrite(lock, model, 1)
    assert torch.equal(flat.cpu(), parameters_to_vector(Toy(1).parameters()))


def test_values_that_are_put_in_on_the_host_are_left_to_their_owner(lock, model, card):
    lock.vacate()
    saved = torch.ones(model.embed.weight.shape)
    model.embed.weight.data = saved.to(model.embed.weight.device)
    state = model.state_dict()
    rewrite(lock, model, 1)
    assert equal(state, 1) and saved.eq(1).all() == (card == "cuda")


def test_models_that_come_to_share_memory_are_refused_before_a_move(lock, model, card):
    lock.add("ref", ref := Toy(1).to(card), refreshed=True)
    with lock.refresh("ref", source="actor"):
        ref.load_state_dict(model.state_dict(), assign=True)
    with pytest.raises(InputError, match="`ref` shares memory with `actor`"):
        lock.vacate()
    ref.load_state_dict(copy.deepcopy(ref.state_dict()), assign=True)
    lock.vacate()
    assert same(ref, Toy()) and same(model, Toy())


def test_optimizer_state_that_views_a_parameter_moves_with_it(lock, card):
    model = Toy().to(card)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.embed.weight]["latest"] = latest = model.embed.weight.data
    lock.add("actor", model, optimizer)
    for seed in (1, 2):
        lock.vacate()
        rewrite(lock, model, seed)
        with lock.save("actor"):
            assert torch.equal(latest.cpu(), Toy(seed).embed.weight)


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_a_saved_optimizer_state_can_be_loaded_back_and_read(lock, card, is_offloaded):
    model = Toy().to(card)
    lock.add("actor", model, optimizer := torch.optim.AdamW(model.parameters()))
    train(twin := Toy(), trained := torch.optim.AdamW(twin.parameters()))
    saved = copy.deepcopy(trained.state_dict())
    if is_offloaded:
        lock.vacate()
    optimizer.load_state_dict(saved)
    live = optimizer.state_dict()["state"][0]["exp_avg"]
    with lock.save("actor"):
        optimizer.state[model.embed.weight]["exp_avg"].copy_(torch.ones(live.shape))
    lock.vacate()
    assert live.eq(1).all() and through_a_file(live).eq(1).all()
    # As with no shardlock, PyTorch copies the state only if it has another device to go to.
    expected = trained.state[twin.embed.weight]["exp_avg"] if card == "cuda" else live
    assert torch.equal(saved["state"][0]["exp_avg"], expected)


def test_a_gradient_that_is_kept_is_not_overwritten_by_the_next(lock, card):
    model, kept = Toy().to(card), []
    lock.add("actor", model, optimizer := torch.optim.SGD(model.parameters()))
    for value in (1.0, 2.0):
        with lock.update("actor"):
            model(IDS.to(card)).sum().backward()
            model.embed.weight.grad.copy_(torch.full(model.embed.weight.shape, value))
        lock.vacate()
        kept.append(model.embed.weight.grad)
        optimizer.zero_grad()
    assert kept[0].eq(1).all() and kept[1].eq(2).all()


def test_a_graph_keeps_nothing_on_the_gpu_and_works_after_a_trip(lock, model, card):
    storage = model.layers[1].weight.untyped_storage()
    with lock.validate("actor"):
        loss = model(IDS.to(card)).sum()
    lock.vacate()
    assert storage.nbytes() == 0
    with lock.validate("actor"):
        [grad] = torch.autograd.grad(loss, model.embed.weight)
    twin = Toy()
    twin(IDS).sum().backward()
    assert grad.is_cuda or torch.equal(grad, twin.embed.weight.grad)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "penalty", [torch.sum, lambda it: (it * it).sum(), lambda it: (it.t() @ it).sum()]
)
@pytest.mark.parametrize("made_on", ["gpu", "host"])
def test_a_backward_that_cannot_reach_a_parameter_raises(penalty, made_on):
    lock, model = shardlock.Placement(), Toy().cuda()
    lock.add("actor", model)
    if made_on == "host":
        lock.vacate()
    loss = penalty(model.embed.weight)
    lock.vacate() if made_on == "gpu" else rewrite(lock, model, 0)
    with pytest.raises(errors.NotResident if penalty is torch.sum else RuntimeError):
        loss.backward()
    assert model.embed.weight.grad is None and same(model, Toy())


@pytest.mark.parametrize("export", [torch.Tensor.numpy, np.asarray, np.from_dlpack])
@pytest.mark.parametrize("is_offloaded", [False, True])
def test_an_array_stays_a_view_where_the_cpu_stands_in_for_the_gpu(export, is_offloaded):
    lock, model = shardlock.Placement(device="cpu"), Toy()
    lock.add("actor", model)
    if is_offloaded:
        lock.vacate()
    array = export(model.embed.weight.detach())
    for seed in (1, 2):
        rewrite(lock, model, seed)
        lock.vacate()
        assert np.array_equal(array, Toy(seed).embed.weight.detach())
    if array.flags.writeable:
        array[0] = 7
        assert model.embed.weight[0].eq(7).all()


@pytest.mark.gpu
def test_an_array_of_an_offloaded_tensor_becomes_a_snapshot():
    lock, model = shardlock.Placement(), Toy().cuda()
    lock.add("actor", model)
    lock.vacate()
    array = model.embed.weight.detach().numpy()
    rewrite(lock, model, 1)
    lock.vacate()
    del lock, model
    gc.collect()
    assert np.array_equal(array, Toy().embed.weight.detach())


def test_a_model_in_shared_memory_stays_there():
    lock, model = shardlock.Placement(device="cpu"), Toy().share_memory()
    lock.add("actor", model)
    lock.vacate()
    rewrite(lock, model, 1)
    assert model.embed.weight.is_shared() and same(model, Toy(1))


@pytest.fixture
def lent():
    """A quarter of the model is also known outside PyTorch, and the model is offloaded."""
    lock, model = shardlock.Placement(floor=0), Slab(4 * MIB).cuda()
    lock.add("ref", model)
    borrowed = [torch.from_dlpack(model.rows[0].detach())]
    with pytest.warns(RuntimeWarning, match="1.0 MiB of `ref` stays on the GPU"):
        lock.vacate()
    return lock, model, borrowed


@pytest.mark.gpu
def test_memory_that_is_lent_is_charged_until_it_is_given_back(lent):
    lock, model, borrowed = lent
    allocated = torch.cuda.memory_allocated()
    assert held(lock, "process floor") == MIB and torch.equal(borrowed[0].cpu(), model.rows[0])
    borrowed.clear()
    lock.vacate()
    assert held(lock, "process floor") == 0 and torch.cuda.memory_allocated() == allocated - MIB
    with lock.forward("ref"):
        assert same(model, Slab(4 * MIB))


@pytest.mark.gpu
@pytest.mark.parametrize("writers", [["borrower"], ["model"], ["borrower", "model"]])
def test_a_write_to_lent_memory_is_kept_or_reported(lent, writers):
    lock, model, [borrowed] = lent
    tensors = {"borrower": borrowed, "model": model.rows[0].data}
    for value, writer in enumerate(writers):
        tensors[writer].copy_(torch.full(borrowed.shape, float(value)))
    if len(writers) == 2:
        with pytest.raises(InputError, match="whose write is now lost"):
            lock.vacate()
    with lock.forward("ref"):
        assert model.rows[0].cpu().eq(value).all()
        assert model.rows[0].data_ptr() == borrowed.data_ptr()
        assert held(lock, "process floor") == 0


def test_a_sharded_state_dict_follows_its_model(two_ranks, lock, card):
    model = shard(Toy(), mesh=torch.distributed.device_mesh.DeviceMesh(card, [0, 1]))
    lock.add("actor", model)
    states = [model.state_dict()]
    storage = model.embed.weight._local_tensor.untyped_storage()
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        lock.vacate()
    # On CUDA, PyTorch makes no view of a shard that is offloaded.
    with pytest.raises(RuntimeError) if card == "cuda" else contextlib.nullcontext():
        states.append(model.state_dict())
    snapshot = states[0]["embed.weight"].to_local().cpu()
    before = snapshot.clone()
    model.load_state_dict(states[-1])
    with lock.validate("actor"):
        model.embed.weight._local_tensor.data.copy_(torch.ones(before.shape))
    lock.vacate()
    assert storage.nbytes() == 0 and torch.equal(snapshot, before)
    assert all(state["embed.weight"]._local_tensor.eq(1).all() for state in states)


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_an_adapter_that_is_added_later_moves_and_runs(lock, card, is_offloaded):
    model = with_lora(llama()).to(card)
    lock.add("actor", model)
    before = held(lock, "actor.weights")
    if is_offloaded:
        lock.vacate()
    model.add_adapter("ref", model.peft_config["default"])
    late = [it for name, it in model.named_parameters() if ".ref." in name]
    expected = copy.deepcopy(model).cpu()
    with lock.forward("actor", adapter="ref"):
        model.set_adapter("ref")
        model(IDS.to(card)) if card == "cpu" else None
        assert {it.device.type for it in late} == {card}
        assert held(lock, "actor.weights") == pytest.approx(
            before + sum(it.nbytes for it in late), abs=110
        )
        storages = [it.untyped_storage() for it in late]
    lock.vacate()
    assert same(model, expected) and not any(storage.nbytes() for storage in storages)
    with pytest.raises(InputError, match="reff"), lock.forward("actor", adapter="reff"):
        pass


def test_a_model_that_is_rebuilt_between_blocks_is_measured_again():
    lock, model = shardlock.Placement(device="cpu"), with_lora(llama())
    lock.add("actor", model)
    lock.add("ref", ref := Toy())
    lock.vacate()
    expected = copy.deepcopy(model).merge_and_unload()
    merged = model.merge_and_unload()
    ref.double()
    with lock.forward("ref"):
        assert held(lock, "ref.weights") == pytest.approx(2 * WEIGHTS, rel=0.01)
    with lock.validate("actor"):
        assert torch.equal(merged(IDS).logits, expected(IDS).logits)
    lock.vacate()
    assert same(merged, expected)
