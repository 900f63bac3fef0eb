"""`Placement(keep_addresses=True)`, whose parts live in the Rust side's mappings."""

import copy
import gc
import io
import signal
import subprocess
import sys

import pytest
import torch
from cuda_tools import MIB, Allocation, GpuEngine, Slab, free_bytes, held
from toys import WEIGHTS, Engine, Ppo, Toy, Unmanaged, llama, same, train, with_lora

import shardlock
from shardlock import errors

needs_swap = pytest.mark.skipif(
    not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="the CPU needs PyTorch 2.13"
)


@pytest.fixture(
    params=[pytest.param("cpu", marks=needs_swap), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def card(request):
    return request.param


def keeping(gpu_memory=None, device="cpu", **options):
    return shardlock.Placement(gpu_memory, device=device, keep_addresses=True, floor=0, **options)


def addresses(model):
    return [tensor.data_ptr() for tensor in [*model.parameters(), *model.buffers()]]


@needs_swap
@pytest.mark.parametrize("host_memory", [None, 14 * WEIGHTS])
def test_ppo_is_bit_exact_and_moves_only_what_is_planned(host_memory):
    plain, driven, whole = Ppo(), Ppo(), Ppo()
    lock = driven.join(keeping(13 * WEIGHTS, host_memory=host_memory), 6 * WEIGHTS)
    other = whole.join(shardlock.Placement(13 * WEIGHTS, device="cpu"), 6 * WEIGHTS)
    before = [addresses(model) for model in driven.models.values()]
    for step in range(5):
        moved = lock.moved_bytes
        plain.step(Unmanaged(plain))
        driven.step(lock)
        whole.step(other)
        assert step < 3 or lock.moved_bytes - moved == lock.planned_bytes_per_step > 0
    assert any("chunks=" in transition for transition in lock.transitions)
    assert plain.losses == driven.losses == whole.losses
    assert before == [addresses(model) for model in driven.models.values()]
    with lock.save("actor"):
        assert same(plain.models["actor"], driven.models["actor"])


READS = {
    "an operator": lambda model, _: next(model.parameters()) + 1,
    "a function": lambda model, _: torch.cat(list(model.parameters())),
    "a submodule": lambda model, _: model.rows[0].norm(),
    "a pass": lambda model, _: model(torch.ones(1)),
    "its data": lambda model, _: model.rows[0].data.zero_(),
    "a list": lambda model, _: model.rows[0].tolist(),
    "a new state_dict": lambda model, _: torch.save(model.state_dict(), io.BytesIO()),
    "an earlier state_dict": lambda _, earlier: earlier["rows.0"].cpu().sum(),
    "an earlier view": lambda _, earlier: earlier["view"].clone(),
    "a copy": lambda model, _: copy.deepcopy(model),
    "a cast": lambda model, _: model.half(),
    "an export": lambda model, _: torch.from_dlpack(model.rows[0].detach()),
}


@pytest.mark.parametrize("read", READS)
def test_a_read_of_an_absent_part_raises(card, read):
    lock, model = keeping(device=card), Slab(MIB).to(card)
    earlier = {**model.state_dict(), "view": model.rows[1].detach()[3:]}
    lock.add("ref", model)
    lock.vacate()
    with pytest.raises(errors.NotResident, match=r"`ref\.weights`"):
        READS[read](model, earlier)
    assert model.rows[0].device.type == card and "offloaded" in repr(model.rows[0])
    with lock.forward("ref"):
        assert type(model.rows[0]) is torch.nn.Parameter and type(earlier["view"]) is torch.Tensor
        assert same(model, Slab(MIB)) and earlier["view"].cpu()[0] == 4


@needs_swap
def test_a_read_that_nothing_can_see_is_a_fault_and_never_zeros():
    program = """if True:
        import ctypes, torch, shardlock
        lock = shardlock.Placement(device="cpu", keep_addresses=True)
        lock.add("ref", model := torch.nn.Linear(8, 8))
        lock.vacate()
        ctypes.string_at(model.weight.data_ptr(), 4)"""
    assert (
        subprocess.run([sys.executable, "-c", program], check=False).returncode == -signal.SIGSEGV
    )


def test_an_unchanged_part_leaves_with_no_copy_and_any_write_is_kept(card):
    lock, model = keeping(device=card), Slab(MIB).to(card)
    lock.add("ref", model)
    lock.vacate()
    size = lock.moved_bytes
    for writes, trips in [(False, 2), (True, 4)]:
        with lock.forward("ref"):
            if writes:
                model.rows[2].data.copy_(torch.full((MIB // 16,), 7.0))
        lock.vacate()
        assert lock.moved_bytes == trips * size
    with lock.forward("ref"):
        assert (model.rows[2].cpu() == 7).all()


@needs_swap
def test_an_engine_is_synced_after_a_write_and_not_for_an_offload():
    lock, model, engine = keeping(), Toy(), Engine(Toy(1))
    lock.add("actor", model, torch.optim.AdamW(model.parameters()))
    lock.add_engine("rollout", engine, serves="actor", kv=0)
    for writes, loads in [(False, 1), (False, 1), (True, 2)]:
        with lock.forward("actor"):
            model.layers[0].bias.data.add_(writes)
        lock.vacate()
        with lock.validate("rollout"):
            assert engine.calls.count("load") == loads
    with lock.forward("actor"):
        assert same(model, engine.model)


@needs_swap
def test_an_adapter_trains_and_loaded_state_is_adopted():
    plain, model = with_lora(llama()), with_lora(llama())
    own, optimizer = (torch.optim.AdamW(it.parameters(), lr=0.1) for it in (plain, model))
    lock = keeping()
    lock.add("actor", model, optimizer)
    for _ in range(3):
        train(plain, own)
        with lock.update("actor"):
            train(model, optimizer)
        lock.vacate()
        with pytest.raises(errors.NotResident, match=r"`actor\.optimizer`"):
            copy.deepcopy(optimizer.state_dict())
        with lock.resume("actor"):
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        lock.vacate()
    with lock.save("actor"):
        assert same(plain, model)


def test_a_tensor_that_the_model_no_longer_has_stays_usable(card):
    lock, model = keeping(device=card), Slab(MIB).to(card)
    lock.add("ref", model)
    old = model.rows[1].detach()
    model.rows[1].data = model.rows[1].data.clone()
    for value in (1.0, 2.0):
        with lock.forward("ref"):
            old.copy_(torch.full(old.shape, value))
        lock.vacate()
        assert (old.cpu() == value).all()
    with lock.forward("ref"):
        assert same(model, Slab(MIB))


def test_tensors_can_pass_to_another_model_or_another_placement(card):
    first, second = Slab(MIB, 1).to(card), Slab(MIB, 2).to(card)
    keeping(device=card).add("ref", rows := torch.nn.ParameterList(first.rows))
    lock = keeping(device=card)
    lock.add("ref", first)
    lock.add("reward", second)
    for ours, theirs in zip(rows, second.rows, strict=True):
        ours.data, theirs.data = theirs.data, ours.data
    lock.vacate()
    assert lock.moved_bytes >= 2 * MIB
    for name, model, seed in [("ref", first, 2), ("reward", second, 1)]:
        with lock.forward(name):
            assert same(model, Slab(MIB, seed))
        lock.vacate()


@needs_swap
def test_a_part_that_grows_on_a_tight_gpu_still_fits():
    plain, driven = Ppo(), Ppo()
    lock = driven.join(keeping(8 * WEIGHTS), WEIGHTS)
    for _ in range(5):
        plain.step(Unmanaged(plain))
        driven.step(lock)
        with lock.save("actor"):
            weight = driven.models["actor"].layers[0].weight
            weight.data = weight.data.clone()
    assert plain.losses == driven.losses


@pytest.mark.gpu
def test_what_leaves_is_free_for_an_engine_and_returns_to_its_addresses():
    size = 128 * MIB
    others = torch.cuda.mem_get_info()[1] - free_bytes()
    lock, model = shardlock.Placement(keep_addresses=True, floor=others), Slab(size).cuda()
    lock.add("actor", model, torch.optim.SGD(model.parameters()))
    before = addresses(model)
    lock.add_engine("rollout", GpuEngine(MIB, MIB), serves="actor", weights=MIB, kv=MIB)
    assert held(lock, "process floor of rollout") < size // 2
    for _ in range(3):
        free = free_bytes()
        lock.vacate()
        Allocation(free + size - 8 * MIB)  # As an engine's, it is not PyTorch's.
        with lock.forward("actor"):
            assert addresses(model) == before and same(model, Slab(size))


@pytest.mark.gpu
def test_the_memory_of_a_model_that_is_gone_is_freed():
    keeping(device="cuda").add("ref", Slab(MIB).cuda())
    gc.collect()
    keeping(device="cuda").add("ref", Slab(MIB).cuda())
    free = free_bytes()
    keeping(device="cuda").add("ref", Slab(128 * MIB).cuda())
    gc.collect()
    keeping(device="cuda").add("ref", Slab(MIB).cuda())
    assert free_bytes() >= free


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["cuMemHostAlloc", "cuMemcpy", "cuMemCreate", "cuMemMap"])
def test_a_move_that_fails_loses_nothing(double, call):
    lock, model = keeping("1GiB", device="cuda"), Slab(8 * MIB).cuda()
    lock.add("ref", model)
    double.fail(call, skip=2)
    with pytest.raises(RuntimeError):
        lock.vacate()
        with lock.forward("ref"):
            pass
    lock.vacate()
    with lock.forward("ref"):
        assert same(model, Slab(8 * MIB))


@pytest.mark.gpu
def test_a_model_must_be_on_the_gpu():
    with pytest.raises(errors.InputError, match="put all of it on cuda:0 first"):
        keeping(device="cuda").add("ref", Toy())
