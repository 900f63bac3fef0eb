"""An engine beside PyTorch's real caching allocator, on a GPU that they fill."""

import pytest
import torch
from cuda_tools import GIB, MIB, UNRETURNED, GpuEngine, Slab, free_bytes, held

import shardlock
from shardlock import errors

pytestmark = pytest.mark.gpu

SIZE = 32 * MIB
# A user's choice that lets the allocator split every segment.
NO_SPLIT_LIMIT = "max_split_size_mb:1000000"


def share(fraction):
    """That much of the GPU's free memory, in the allocator's own steps."""
    return int(free_bytes() * fraction) // (2 * MIB) * 2 * MIB


def temporary(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def settings():
    return torch.cuda.memory._snapshot()["allocator_settings"]


def trainee(lock):
    model = Slab(SIZE).cuda()
    lock.add("actor", model, optimizer := torch.optim.AdamW(model.parameters()))
    return model, optimizer


def add_engine(lock, weights, kv):
    engine = GpuEngine(weights, kv)
    lock.add_engine("rollout", engine, serves="actor", weights=weights, kv=kv)
    return engine


def update(lock, model, optimizer, logits_bytes):
    """The optimizer's state is made just after a large temporary."""
    with lock.update("actor"):
        logits = temporary(logits_bytes)
        output = model(torch.ones(1, device="cuda"))
        del logits
        output.sum().backward()
        optimizer.step()


@pytest.mark.parametrize("chosen", ["", NO_SPLIT_LIMIT])
def test_state_that_is_cut_from_a_large_segment_does_not_stop_a_wake(chosen):
    torch._C._accelerator_setAllocatorSettings(chosen)
    lock, kv, logits = shardlock.Placement(), share(0.8), share(0.3)
    model, optimizer = trainee(lock)
    engine = add_engine(lock, SIZE, kv)
    for _ in range(4):
        before = lock.moved_bytes
        with lock.generate("rollout"):
            assert len(engine.awake) == 2
        update(lock, model, optimizer, logits)
    assert lock.moved_bytes - before == lock.planned_bytes_per_step


def test_weights_that_keep_a_segment_make_way_for_their_own_sync():
    torch._C._accelerator_setAllocatorSettings(NO_SPLIT_LIMIT)
    lock, weights, logits = shardlock.Placement(), share(0.8), share(0.3)
    model, _ = trainee(lock)
    engine = add_engine(lock, weights, SIZE)
    lock.vacate()
    temporary(logits)
    with lock.forward("actor"):
        pass
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() >= logits
    with lock.generate("rollout"):
        assert len(engine.awake) == 2
    assert torch.equal(model.rows[1].cpu(), Slab(SIZE).rows[1])


def test_a_batch_that_is_kept_is_not_cut_from_a_large_segment():
    lock, kv, logits = shardlock.Placement(), share(0.8), share(0.3)
    trainee(lock)
    engine = add_engine(lock, SIZE, kv)
    lock.vacate()
    temporary(logits)  # Between blocks, where the machine does not see it.
    batch = temporary(SIZE)
    with lock.generate("rollout"):
        assert len(engine.awake) == 2 and batch.is_cuda


@pytest.mark.parametrize("is_live", [False, True])
def test_what_trim_cannot_return_is_charged_until_it_goes(is_live):
    torch._C._accelerator_setAllocatorSettings(NO_SPLIT_LIMIT)
    lock, kv, logits = shardlock.Placement(), share(0.8), share(0.3)
    model, optimizer = trainee(lock)
    engine = add_engine(lock, SIZE, kv)
    lock.vacate()
    temporary(logits)
    kept = temporary(logits if is_live else SIZE)
    lock.vacate()
    assert held(lock, UNRETURNED) == pytest.approx(logits, abs=1.5 * GIB)
    with pytest.raises(errors.GpuOverBudget, match=UNRETURNED), lock.generate("rollout"):
        pass
    assert "kv_cache" not in engine.awake
    update(lock, model, optimizer, SIZE)
    del kept
    with lock.generate("rollout"):
        assert len(engine.awake) == 2


def test_stranded_memory_counts_against_a_budget_that_is_below_the_gpus_size():
    lock = shardlock.Placement(share(0.5))
    temporary(2 * GIB)
    kept = temporary(SIZE)
    lock.vacate()
    assert held(lock, UNRETURNED) == pytest.approx(2 * GIB - kept.nbytes, rel=0.05)


def test_the_users_allocator_settings_are_kept():
    torch._C._accelerator_setAllocatorSettings(
        "garbage_collection_threshold:0.6,roundup_power2_divisions:[256:1,>:4]"
    )
    lock, before = shardlock.Placement(), settings()
    trainee(lock)
    lock.vacate()
    assert settings() == before, "with no engine, nothing is changed"
    add_engine(lock, SIZE, SIZE)
    changed = {key for key, value in settings().items() if value != before[key]}
    assert changed == {"PYTORCH_CUDA_ALLOC_CONF", "max_split_size"}


def test_splitting_is_not_limited_while_a_large_segment_is_in_pieces():
    lock = shardlock.Placement()
    temporary(GIB)
    piece = temporary(SIZE)
    trainee(lock)
    add_engine(lock, SIZE, SIZE)
    assert settings()["max_split_size"] < 0
    del piece
    lock.vacate()
    assert settings()["max_split_size"] > 0


def floor_of_this_process():
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


@pytest.mark.parametrize("when", ["before", "after", "asleep", "later"])
def test_an_engines_floor_is_measured(when):
    actor, context = Slab(SIZE).cuda(), floor_of_this_process()
    early = GpuEngine(SIZE, SIZE, graphs=GIB) if when == "before" else None
    lock = shardlock.Placement(floor=context)
    lock.add("actor", actor)
    engine = early or GpuEngine(SIZE, SIZE, graphs=0 if when == "later" else GIB)
    if when == "asleep":
        engine.sleep(2)
    lock.add_engine("rollout", engine, serves="actor", weights=SIZE, kv=SIZE)
    if when == "later":
        engine.graphs = GpuEngine(0, 0, graphs=GIB)
        lock.vacate()
    assert held(lock, "process floor of rollout") == pytest.approx(GIB, rel=0.1)


@pytest.mark.parametrize(("size", "floor"), [(GIB, GIB), (4 * GIB, 0)])
def test_beyond_the_budget_only_memory_of_a_floors_size_is_the_engines(size, floor):
    actor, context = Slab(SIZE).cuda(), floor_of_this_process()
    lock = shardlock.Placement(context + 2 * GIB, floor=context)
    lock.add("actor", actor)
    engine = GpuEngine(SIZE, SIZE, graphs=size)
    lock.add_engine("rollout", engine, serves="actor", weights=SIZE, kv=SIZE)
    lock.vacate()
    assert held(lock, "process floor of rollout") == pytest.approx(floor, rel=0.1)


@pytest.mark.parametrize("starts_asleep", [False, True])
def test_a_pool_that_is_larger_than_declared_is_measured(starts_asleep):
    lock = shardlock.Placement(floor=floor_of_this_process())
    trainee(lock)
    engine = GpuEngine(SIZE, 2 * GIB)
    if starts_asleep:
        engine.sleep(2)
    lock.add_engine("rollout", engine, serves="actor", weights=SIZE, kv=GIB)
    lock.vacate()
    with lock.generate("rollout"):
        assert held(lock, "rollout.kv") == pytest.approx(2 * GIB, rel=0.05)
        assert held(lock, "process floor of rollout") < GIB / 4
