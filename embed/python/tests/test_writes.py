"""No write is lost to an offload or kept from an engine, whatever made it."""

import copy
import ctypes
import random

import pytest
import torch
from toys import WEIGHTS, Engine, Toy, llama, same, train, with_lora

import shardlock
from shardlock._torch.digest import _keys, digests


def digest(tensor):
    return digests([tensor.untyped_storage()])[0]


def noise(size):
    generator = torch.Generator().manual_seed(size)
    return torch.randint(256, (size,), dtype=torch.uint8, generator=generator)


@pytest.mark.parametrize("size", [1, 3, 4, 7, 2**18 - 1, 2**18, 2**18 + 5, 5 * 2**18 + 1030])
def test_a_digest_changes_with_any_bit_and_is_the_same_on_every_device(card, size):
    data, dice = noise(size), random.Random(size)
    seen = {digest(data)}
    assert digest(data.to(card, copy=True)) in seen
    for place in {0, size // 2, size - 1, *(dice.randrange(size) for _ in range(8))}:
        data[place] ^= 1 << dice.randrange(8)
        changed = digest(data.to(card))
        assert changed not in seen, f"byte {place}"
        seen.add(changed)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "change",
    [
        lambda it: it.flip(0),
        lambda it: it.flip(1),
        lambda it: it.roll(1, 1),
        lambda it: -it,
        lambda it: torch.cat([-it[:, :2], it[:, 2:]], 1),
        lambda it: it * torch.tensor([1, -1], dtype=it.dtype).repeat(it.shape[1] // 2),
    ],
    ids=["rows", "columns", "rolled", "signs", "two signs", "every other sign"],
)
def test_a_digest_notices_what_a_sum_does_not(dtype, change):
    # Each row of the matrix is as long as one of the digest's.
    data = torch.rand(2, 2**18 // dtype.itemsize, generator=torch.Generator().manual_seed(0)).to(
        dtype
    )
    assert digest(change(data)) != digest(data)


def test_a_digest_tells_lengths_of_zeros_apart_and_draws_no_random_numbers():
    state = torch.get_rng_state()
    assert len({digest(torch.zeros(size, dtype=torch.uint8)) for size in range(9)}) == 9
    assert torch.equal(torch.get_rng_state(), state)


def through_data(weight):
    weight.data.copy_(torch.ones(weight.shape))


def swap_rows(weight):
    weight.data.copy_(weight.detach().cpu().flip(0))


def through_a_pointer(weight):
    source = ctypes.c_float(7)
    if not weight.is_cuda:
        ctypes.memmove(weight.data_ptr(), ctypes.byref(source), 4)
        return
    address, size, host_to_device = ctypes.c_void_p(weight.data_ptr()), ctypes.c_size_t(4), 1
    runtime = ctypes.CDLL(torch._C.__file__)
    assert runtime.cudaMemcpyAsync(address, ctypes.byref(source), size, host_to_device, None) == 0
    torch.cuda.synchronize()


WRITES = [through_data, swap_rows, through_a_pointer]


@pytest.mark.parametrize("write", [*WRITES, None])
def test_a_part_is_copied_back_only_if_it_was_written(card, write):
    lock, ref, twin = shardlock.Placement(device=card), Toy().to(card), Toy()
    lock.add("ref", ref)
    lock.vacate()
    with lock.forward("ref"):
        for model in (ref, twin) if write else ():
            write(model.layers[1].weight)
    before = lock.moved_bytes
    lock.vacate()
    assert same(ref, twin) and lock.moved_bytes - before == (WEIGHTS if write else 0)


@pytest.mark.arithmetic
def test_running_statistics_survive_an_offload(card):
    lock, norm = shardlock.Placement(device=card), torch.nn.BatchNorm1d(4).to(card)
    lock.add("reward", norm)
    lock.vacate()
    with lock.forward("reward"):
        batch = torch.ones(3, 4, device=card)
        torch.nn.functional.batch_norm(batch, norm.running_mean, norm.running_var, training=True)
    lock.vacate()
    assert torch.allclose(norm.running_mean, torch.full((4,), 0.1))


def test_a_merge_and_its_unmerge_in_a_later_block_leave_the_base_as_with_no_trip():
    lock, model = shardlock.Placement(device="cpu"), with_lora(llama())
    twin = copy.deepcopy(model)
    lock.add("actor", model)
    for changes in (["merge_adapter"], ["unmerge_adapter"], ["merge_adapter", "unmerge_adapter"]):
        lock.vacate()
        with lock.validate("actor"):
            for change in changes:
                getattr(model, change)(), getattr(twin, change)()
        lock.vacate()
        assert same(model, twin)


@pytest.mark.gpu
def test_a_digest_of_an_onload_waits_for_each_copy(double, monkeypatch):
    """The double's own digests are read back by copies, so one that is too early shows as a race."""
    monkeypatch.setattr("shardlock._drive.host_buffer.can_compute", lambda _: True)
    lock, ref = shardlock.Placement(), Toy().cuda()
    lock.add("ref", ref)
    lock.vacate()
    waits = double.calls("cuStreamWaitEvent")
    with lock.forward("ref"):
        assert double.calls("cuStreamWaitEvent") - waits > len(list(ref.parameters()))
    before = lock.moved_bytes
    lock.vacate()
    assert lock.moved_bytes == before and same(ref, Toy())


def test_the_keys_are_splitmix64s():
    assert [key % 2**64 for key in _keys(2, torch.device("cpu")).tolist()] == [
        0xE220A8397B1DCDAF,
        0x6E789E6AA1B965F4,
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("when", ["onload", "offload"])
def test_a_gpu_with_no_room_for_a_digest_copies_instead(monkeypatch, when):
    def run_out(*_):
        raise torch.OutOfMemoryError

    lock, ref = shardlock.Placement(), Toy().cuda()
    lock.add("ref", ref)
    lock.vacate()
    with monkeypatch.context() as patch:
        if when == "onload":
            patch.setattr("shardlock._drive.host_buffer.digests", run_out)
        with lock.forward("ref"):
            through_data(ref.embed.weight)
    if when == "offload":
        monkeypatch.setattr("shardlock._drive.host_buffer.digests", run_out)
    lock.vacate()
    assert ref.embed.weight.eq(1).all()


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("where", ["gpu", "host", "before a step", "after a step"])
@pytest.mark.parametrize("max_lag", [0, 1])
def test_any_write_to_the_actor_brings_one_sync(card, write, where, max_lag):
    lock, model, engine = shardlock.Placement(device=card), Toy().to(card), Engine(Toy(1).to(card))
    lock.add("actor", model, optimizer := torch.optim.SGD(model.parameters()))
    lock.add_engine("rollout", engine, serves="actor", kv=0, max_lag=max_lag)

    def step():
        with lock.update("actor"):
            train(model, optimizer, torch.tensor([[1]], device=card))

    with lock.generate("rollout"):
        pass
    if where == "host":
        lock.vacate()
    if where == "after a step":
        step()
    write(model.layers[1].weight)
    if where == "before a step":
        step()
    for _ in range(2):
        with lock.generate("rollout"):
            assert same(engine.model, model)
        lock.vacate()
    assert engine.calls.count("load") == 2


def test_only_a_buffer_that_a_checkpoint_has_brings_a_sync():
    lock, model, inner = shardlock.Placement(device="cpu"), Toy(), Toy(1)
    model.layers[0].register_buffer("correction", torch.ones(3))
    inner.layers[0].correction = torch.nn.Parameter(torch.zeros(3))
    lock.add("actor", model)
    lock.add_engine("rollout", engine := Engine(inner), serves="actor", kv=0)
    for buffer, loads in [(model.scale, 1), (model.scale, 1), (model.layers[0].correction, 2)]:
        buffer.data.add_(1)
        with lock.generate("rollout"):
            assert engine.calls.count("load") == loads and same(inner, model)


def test_a_failed_load_that_only_swapped_values_spoils_the_weights():
    lock, model = shardlock.Placement(device="cpu"), Toy()
    lock.add("actor", model)
    with pytest.raises(EOFError), lock.resume("actor"):
        swap_rows(model.embed.weight)
        raise EOFError
    with pytest.raises(shardlock.errors.UndefinedWeights), lock.forward("actor"):
        pass
