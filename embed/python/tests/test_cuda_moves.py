"""Streams, pinning and overlap. Times are read from the driver double's virtual clock."""

import gc
import mmap
import os
from pathlib import Path

import pytest
import torch
from cuda_tools import MIB, MILLISECOND, Allocation, Slab, free_bytes
from toys import KV, WEIGHTS, Ppo, Toy, Unmanaged, same, train

import shardlock

pytestmark = pytest.mark.gpu

SIZE = 32 * MIB
# The double's link carries 50 bytes a nanosecond in each direction.
ONE_WAY = SIZE / 50


def frozen(lock, name="ref", seed=0):
    lock.add(name, model := Slab(SIZE, seed).cuda())
    return model


def swap(budget, **options):
    """The actor is on the GPU and the reference is not. Neither has a current host copy."""
    lock = shardlock.Placement(budget, floor=0, **options)
    ref = frozen(lock)
    lock.vacate()
    return lock, frozen(lock, "teacher", 1), ref


def test_values_survive_a_trip_through_pinned_whole_pages():
    lock = shardlock.Placement()
    before = torch.cuda.memory_reserved()
    ref = frozen(lock)
    lock.vacate()
    assert same(ref, Slab(SIZE)) and torch.cuda.memory_reserved() == before
    assert ref.rows[0].is_pinned() and ref.rows[0].data_ptr() % mmap.PAGESIZE == 0
    with lock.forward("ref"):
        assert ref.rows[0].is_cuda and same(ref, Slab(SIZE))


@pytest.mark.parametrize("through_data", [False, True])
def test_a_buffer_that_is_replaced_at_its_old_address_is_copied_back(through_data):
    lock, model = shardlock.Placement(), Toy().cuda()
    lock.add("reward", model)
    lock.vacate()
    with lock.forward("reward"):
        address = model.scale.data_ptr()
        for value in (1.0, 2.0):  # As a running mean is, in each pass.
            values = torch.full(model.scale.shape, value)
            if through_data:
                model.scale.data = values.cuda()
            else:
                model.scale = values.cuda()
        assert model.scale.data_ptr() == address
    lock.vacate()
    assert torch.equal(model.scale, values)


@pytest.mark.parametrize(("budget", "least", "most"), [(2 * SIZE, 1, 1.1), (2 * SIZE - 1, 2, 2.2)])
def test_moves_overlap_only_where_there_is_room_for_both(double, budget, least, most):
    lock, teacher, ref = swap(budget)
    lock.reserve_host()
    torch.empty(SIZE, dtype=torch.uint8, device="cuda")  # The allocator has memory to hand.
    start, waits = double.now(), double.calls("cuCtxSynchronize")
    # A block that has never run asks for most of the GPU, so the teacher has to leave.
    with lock.forward("ref"):
        assert least * ONE_WAY < double.now() - start < most * ONE_WAY
    assert double.calls("cuCtxSynchronize") == waits + 1
    assert not teacher.rows[0].is_cuda and same(teacher, Slab(SIZE, 1)) and same(ref, Slab(SIZE))


def test_a_plans_moves_overlap_and_its_journal_replays(double, tmp_path):
    lock = shardlock.Placement(5 * SIZE // 2, floor=0, journal=tmp_path / "job.journal")
    lock.add("actor", actor := Slab(1024).cuda(), optimizer := torch.optim.SGD(actor.parameters()))
    models = {"ref": frozen(lock), "teacher": frozen(lock, "teacher")}
    times = []
    for _ in range(4):
        for name, model in models.items():
            start = double.now()
            with lock.forward(name), torch.no_grad():
                times.append(double.now() - start)
                torch.empty(SIZE, dtype=torch.uint8, device="cuda")
                model.rows[0].neg_()  # So that it has to be copied back.
        with lock.update("actor"):
            train(actor, optimizer, torch.ones(1, device="cuda"))
    assert lock.planned_bytes_per_step
    assert ONE_WAY < times[-1] < 1.1 * ONE_WAY
    report = shardlock.replay(tmp_path)
    assert (report.verdict, report.findings) == ("ok", ())
    assert report.data["journals"][0]["transitions"] == len(lock.transitions)


def test_an_onload_does_not_wait_for_unrelated_streams(double):
    lock = shardlock.Placement()
    frozen(lock)
    lock.vacate()
    double.compute(torch.cuda.Stream(), 100 * MILLISECOND)
    start = double.now()
    with lock.forward("ref"):
        assert double.now() - start < 2 * ONE_WAY


@pytest.mark.parametrize("stream", [torch.cuda.current_stream, torch.cuda.Stream])
def test_an_offload_gets_writes_that_are_still_queued(stream):
    lock = shardlock.Placement()
    ref, values = frozen(lock), Slab(SIZE, 1).rows[0].detach().pin_memory()
    lock.reserve_host()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream()), torch.no_grad():
        ref.rows[0].copy_(values, non_blocking=True)
    lock.vacate()
    assert torch.equal(ref.rows[0], values)


def test_an_onload_does_not_overtake_the_last_user_of_its_memory():
    lock = shardlock.Placement()
    ref = frozen(lock)
    lock.vacate()
    values = torch.full((SIZE // 16,), -1.0).pin_memory()
    address = values.cuda(non_blocking=True).data_ptr()
    with lock.forward("ref"):
        assert address in [row.data_ptr() for row in ref.rows] and same(ref, Slab(SIZE))


def test_a_block_starts_with_its_weights_there_for_every_stream():
    lock = shardlock.Placement()
    ref = frozen(lock)
    lock.vacate()
    with lock.forward("ref"), torch.cuda.stream(torch.cuda.Stream()):
        assert same(ref, Slab(SIZE))


@pytest.mark.parametrize("call", ["cuMemcpyAsync", "cuEventRecord", "cuEventSynchronize"])
@pytest.mark.parametrize("skip", [0, 1, 2, 6])
def test_a_failed_call_loses_nothing(double, call, skip):
    lock, teacher, ref = swap(2 * SIZE)
    lock.reserve_host()
    injected, allocated = double.gauge("injected"), torch.cuda.memory_allocated()
    double.fail(call, skip)
    try:
        with lock.forward("ref"):
            assert double.gauge("injected") == injected, "the failure was swallowed"
    except RuntimeError as error:
        assert "injected failure" in str(error)
    double.heal()
    on_gpu = [model for model in (teacher, ref) if model.rows[0].is_cuda]
    assert torch.cuda.memory_allocated() - allocated == (len(on_gpu) - 1) * SIZE
    # These would race with a copy that was left running.
    torch.ones(SIZE // 16).cuda()
    with torch.no_grad():
        teacher.rows[0].copy_(Slab(SIZE, 1).rows[0])
    for name, model, seed in [("ref", ref, 0), ("teacher", teacher, 1)]:
        with lock.forward(name):
            assert model.rows[0].is_cuda and same(model, Slab(SIZE, seed))


def test_an_onload_waits_for_an_offload_if_the_gpu_is_fuller_than_it_knew(double):
    lock, teacher, ref = swap(None)
    ballast = Allocation(free_bytes() - SIZE // 2)
    lock._mover._traffic.run(["offload teacher", "onload ref"])
    del ballast
    assert ref.rows[0].is_cuda and same(ref, Slab(SIZE)) and same(teacher, Slab(SIZE, 1))


def test_reserved_memory_keeps_pinning_out_of_the_loop(double):
    lock, model = shardlock.Placement(), Toy().cuda()
    lock.add("actor", model, optimizer := torch.optim.AdamW(model.parameters()))
    frozen(lock)
    before = double.gauge("pinned")
    assert lock.reserve_host("ref") == double.gauge("pinned") - before >= SIZE
    assert 3 * WEIGHTS - 1024 <= lock.reserve_host() < 3.2 * WEIGHTS and not lock.reserve_host()
    pins = double.calls("cuMemHostRegister")
    with lock.update("actor"):
        train(model, optimizer, torch.tensor([[1]]).cuda())
    lock.vacate()
    assert double.calls("cuMemHostRegister") == pins and model.scale.is_pinned()


def test_a_reservation_stays_within_the_hosts_budget():
    lock = shardlock.Placement(host_memory=3 * SIZE // 2)
    frozen(lock), frozen(lock, "teacher")
    assert SIZE <= lock.reserve_host() <= 3 * SIZE // 2
    with pytest.raises(shardlock.InputError, match="not a model"):
        lock.reserve_host("critic")


def test_memory_is_unpinned_when_its_last_tensor_goes(double):
    lock, before = shardlock.Placement(), double.gauge("pinned")
    row = frozen(lock).rows[3]
    lock.vacate()
    del lock
    gc.collect()
    assert row.is_pinned() and torch.equal(row, Slab(SIZE).rows[3])
    del row
    assert double.gauge("pinned") == before


def test_a_refused_pin_falls_back_to_pageable_memory(double):
    lock = shardlock.Placement()
    ref = frozen(lock)
    double.fail("cuMemHostRegister")
    with pytest.warns(RuntimeWarning, match="would not pin"):
        lock.vacate()
    torch.ones(3, device="cuda")  # Its kernel would report an error that was left behind.
    assert not ref.rows[0].is_pinned() and same(ref, Slab(SIZE))
    with lock.forward("ref"):
        assert same(ref, Slab(SIZE))


def memory_policy(address):
    starts = dict(
        line.split()[:2] for line in Path("/proc/self/numa_maps").read_text().splitlines()
    )
    return starts[max((s for s in starts if int(s, 16) <= address), key=lambda s: int(s, 16))]


@pytest.mark.skipif(not os.path.exists("/proc/self/numa_maps"), reason="the kernel has no NUMA")
@pytest.mark.parametrize(
    ("node", "policy"), [("0\n", "prefer:0"), ("-1\n", None), ("900\n", None), ("?", None)]
)
def test_pinned_memory_prefers_the_gpus_numa_node(double, monkeypatch, tmp_path, node, policy):
    (tmp_path / "fffe:00:00.0").mkdir()
    (tmp_path / "fffe:00:00.0/numa_node").write_text(node)
    monkeypatch.setattr("shardlock._drive.host_memory._PCI_DEVICES", tmp_path)
    lock = shardlock.Placement()
    ref = frozen(lock)
    lock.vacate()
    assert ref.rows[0].is_pinned()
    assert memory_policy(ref.rows[0].data_ptr()) == (policy or memory_policy(id(lock)))


def ppo_loop(budget):
    plain, driven = Ppo(device="cuda"), Ppo(device="cuda")
    plain.step(Unmanaged(plain))  # cuBLAS takes its workspace, which no block should be charged.
    driven.step(Unmanaged(driven))
    lock = driven.join(shardlock.Placement(budget, floor=0), KV)
    for _ in range(4):
        before = lock.moved_bytes
        plain.step(Unmanaged(plain))
        driven.step(lock)
    return plain, driven, lock, lock.moved_bytes - before


def test_a_ppo_loop_moves_the_plans_bytes():
    _, driven, lock, moved = ppo_loop(9 * WEIGHTS)
    assert moved == lock.planned_bytes_per_step > 0 and same(driven.models["ref"], Toy(2))


@pytest.mark.arithmetic
def test_a_ppo_loop_learns_the_same():
    plain, driven, *_ = ppo_loop(9 * WEIGHTS)
    assert driven.losses == plain.losses
    assert all(same(driven.models[name], plain.models[name]) for name in plain.models)
