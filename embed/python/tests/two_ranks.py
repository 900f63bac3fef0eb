"""Scenarios that `test_ranks.py` runs under torchrun. Each prints its name once it has passed."""

import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cuda_tools import GIB, MIB, UNRETURNED, GpuEngine, Slab, held
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from toys import WEIGHTS, Engine, Ppo, Toy, Unmanaged, llama, shard, train, with_lora

import shardlock
from shardlock import errors

IDS = torch.tensor([[1, 2, 3]])


def fsdp(model, **options):
    return shard(model, mesh=MESH, **options)


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor)


def state(ppo):
    for model in ppo.models.values():
        getattr(model, "reshard", lambda: None)()
    tensors = [parameter for model in ppo.models.values() for parameter in model.parameters()]
    for optimizer in ppo.optimizers.values():
        tensors += [value for entry in optimizer.state.values() for value in entry.values()]
    return [local(tensor) for tensor in tensors]


def equal(plain, driven):
    pairs = zip(state(plain), state(driven), strict=True)
    return plain.losses == driven.losses and all(torch.equal(*pair) for pair in pairs)


def placement(gpu_memory=None, **options):
    return shardlock.Placement(gpu_memory, device="cpu", timeout=120, **options)


def drive(wrap, budget, kv):
    plain, driven = Ppo(wrap, RANK), Ppo(wrap, RANK)
    shards = [p for model in driven.models.values() for p in model.parameters()]
    storages = [local(parameter).untyped_storage() for parameter in shards]
    # The ranks differ in their budgets and their tokens, and must still make the same moves.
    lock = driven.join(placement(budget + RANK * WEIGHTS), kv)
    for step in range(4):
        before = lock.moved_bytes
        plain.step(Unmanaged(plain), tokens=4 + RANK)
        driven.step(lock, tokens=4 + RANK)
        # The plan is for the first rank, which has the most rows.
        assert step < 2 or RANK or lock.moved_bytes - before == lock.planned_bytes_per_step > 0
    with lock.validate("rollout"):
        assert not any(storage.nbytes() for storage in storages)
    assert equal(plain, driven)
    everyone = [None, None]
    dist.all_gather_object(everyone, lock.transitions)
    assert everyone[0] == everyone[1]
    survive_exceptions(plain, driven, lock)


def survive_exceptions(plain, driven, lock):
    actor = driven.models["actor"]
    layer = getattr(actor, "module", actor).layers[1]

    def fail(*_):
        raise KeyError

    for register in (
        layer.register_forward_hook,
        layer.register_full_backward_hook,
    ):
        with register(fail), pytest.raises(KeyError), lock.update("actor"):
            actor(IDS).sum().backward()
    with pytest.raises(errors.RanksDiverge if RANK else KeyError), lock.forward("ref"):
        assert RANK or fail()
        with torch.no_grad():
            driven.models["ref"](IDS)
    plain.step(Unmanaged(plain))
    driven.step(lock)
    assert equal(plain, driven)


def fsdp_is_bit_exact():
    drive(fsdp, 7 * WEIGHTS, 23 * WEIGHTS // 4)


def mixed_precision_is_bit_exact():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    drive(lambda model: fsdp(model, mp_policy=policy), 7 * WEIGHTS, 23 * WEIGHTS // 4)


def ddp_is_bit_exact():
    drive(DistributedDataParallel, 11 * WEIGHTS, 15 * WEIGHTS // 2)


def kept_addresses_are_bit_exact():
    for wrap, budget, kv in [(fsdp, 9, 6), (DistributedDataParallel, 16, 8)]:
        plain, driven = Ppo(wrap, RANK), Ppo(wrap, RANK)
        lock = driven.join(placement(budget * WEIGHTS, keep_addresses=True), kv * WEIGHTS)
        shards = [local(p) for model in driven.models.values() for p in model.parameters()]
        addresses = [shard.data_ptr() for shard in shards]
        for _ in range(4):
            plain.step(Unmanaged(plain), tokens=4 + RANK)
            driven.step(lock, tokens=4 + RANK)
        assert any("chunks=" in transition for transition in lock.transitions)
        assert plain.losses == driven.losses
        assert addresses == [shard.data_ptr() for shard in shards]
        for name, model in driven.models.items():
            getattr(plain.models[name], "reshard", lambda: None)()
            with lock.save(name) if name in driven.optimizers else lock.forward(name):
                pairs = zip(model.parameters(), plain.models[name].parameters(), strict=True)
                assert all(torch.equal(local(ours), local(theirs)) for ours, theirs in pairs)
        lock.vacate()
        with pytest.raises(errors.NotResident):
            next(driven.models["actor"].parameters()).sum()


def a_sharded_adapter_is_merged_for_the_engine():
    model, engine, lock = with_lora(llama()), Engine(llama(1)), placement()
    for layer in model.get_base_model().model.layers:
        fully_shard(layer, mesh=MESH)
    fully_shard(model, mesh=MESH)
    lock.add("actor", model, optimizer := torch.optim.AdamW(model.parameters(), lr=0.1))
    lock.add_engine("rollout", engine, serves="actor", kv=0)
    with lock.update("actor"):
        train(model, optimizer)
    lock.vacate()
    with lock.generate("rollout"):
        generated = engine.model(IDS).logits
    with lock.forward("actor"), torch.no_grad():
        torch.testing.assert_close(generated, model(IDS).logits)


def a_distributed_checkpoint_is_saved_and_resumed():
    def trainee(seed):
        lock, model = placement(), fsdp(Toy(seed))
        lock.add("actor", model, optimizer := torch.optim.AdamW(model.parameters()))
        return lock, model, optimizer

    def state_dicts(*pair):
        return dict(
            zip(["model_state_dict", "optim_state_dict"], get_state_dict(*pair), strict=True)
        )

    (lock, model, optimizer), (new_lock, new_model, new_optimizer) = runs = trainee(0), trainee(1)
    with lock.update("actor"):
        train(model, optimizer)
    lock.vacate()
    with lock.save("actor"):
        dcp.save(state_dicts(model, optimizer), checkpoint_id=FOLDER)
    new_lock.vacate()
    with new_lock.resume("actor"):
        loaded = state_dicts(new_model, new_optimizer)
        dcp.load(loaded, checkpoint_id=FOLDER)
        set_state_dict(new_model, new_optimizer, **loaded)
    for lock, model, optimizer in runs:
        lock.vacate()
        with lock.update("actor"):
            train(model, optimizer)
    pairs = zip(runs[0][1].parameters(), new_model.parameters(), strict=True)
    assert all(torch.equal(local(old), local(new)) for old, new in pairs)


def diverging_blocks_raise_on_both_ranks():
    ppo = Ppo(fsdp, RANK)
    lock = ppo.join(placement(), 0)
    message = "rank 0 is at `forward ref`, while rank 1 is at `forward reward`"
    with pytest.raises(errors.RanksDiverge, match=message), lock.forward(["ref", "reward"][RANK]):
        pass
    with pytest.raises(errors.RanksDiverge, match="a pass of ref"), lock.forward("ref"):
        for _ in range(1 + RANK):
            ppo.models["ref"](IDS)
    ppo.step(lock)


def a_guard_stops_an_extra_micro_batch_on_both_ranks():
    message = "`step actor`, while rank 1 is at `forward"
    for wrap, shards in [(fsdp, 2), (DistributedDataParallel, 1)]:
        with shardlock.Guard(device="cpu", timeout=120) as guard:
            guard.watch("actor", model := Toy(), shards=shards)
            model = wrap(model)
            train(model, optimizer := torch.optim.AdamW(model.parameters()))
            with pytest.raises(errors.RanksDiverge, match=message):
                for _ in range(1 + RANK):
                    model(IDS).sum().backward()
                optimizer.step()
            train(model, optimizer)


def a_rank_that_never_comes_is_not_waited_for():
    lock = placement()
    lock.add("ref", Toy())
    if RANK == 0:  # The other goes on to exit.
        with pytest.raises(errors.RanksDiverge, match="has exited"), lock.forward("ref"):
            pass


def ranks_on_gpus_make_the_same_moves():
    """Only the second rank has memory that `trim` cannot return."""
    lock, model = shardlock.Placement("16GiB", floor=0, timeout=120), Slab(MIB).cuda()
    lock.add(
        "actor",
        ddp := DistributedDataParallel(model),
        optimizer := torch.optim.SGD(model.parameters()),
    )
    reductions = []

    def all_reduce(_, bucket):
        reductions.append(bucket.index())
        return allreduce_hook(None, bucket)

    ddp.register_comm_hook(None, all_reduce)
    torch.empty(RANK * GIB, dtype=torch.uint8, device="cuda")
    kept = torch.empty(32 * MIB, dtype=torch.uint8, device="cuda")
    lock.add_engine("rollout", GpuEngine(MIB, GIB), serves="actor", weights=MIB, kv=GIB)
    for step in range(3):
        lock.vacate()
        assert held(lock, UNRETURNED) > 0.9 * GIB - kept.nbytes
        with lock.generate("rollout"):
            pass
        with lock.update("actor"):
            train(ddp, optimizer, torch.ones(1, device="cuda"))
        assert len(reductions) > step
    everyone = [None, None]
    dist.all_gather_object(everyone, lock.transitions)
    assert everyone[0] == everyone[1]


def crash():
    """The other rank is inside FSDP's collectives, and this one must still be able to exit."""
    lock, model = placement(), fsdp(Toy())
    lock.add("ref", model)
    model.layers[0].register_forward_hook(lambda *_: time.sleep(600) if RANK else 1 / 0)
    with lock.forward("ref"):
        model(IDS)


SCENARIOS = [
    fsdp_is_bit_exact,
    mixed_precision_is_bit_exact,
    ddp_is_bit_exact,
    *([kept_addresses_are_bit_exact] if hasattr(torch.UntypedStorage, "_swap_data_ptr_") else []),
    a_sharded_adapter_is_merged_for_the_engine,
    a_distributed_checkpoint_is_saved_and_resumed,
    diverging_blocks_raise_on_both_ranks,
    a_guard_stops_an_extra_micro_batch_on_both_ranks,
    a_rank_that_never_comes_is_not_waited_for,
]
ALONE = {"crash": [crash], "gpu": [ranks_on_gpus_make_the_same_moves]}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    RANK, FOLDER = dist.get_rank(), sys.argv[1]
    MESH = DeviceMesh("cpu", [0, 1])  # With none, FSDP would choose the GPU wherever there is one.
    for scenario in ALONE.get(FOLDER, SCENARIOS):
        scenario()
        print(f"rank {RANK} passed {scenario.__name__}\n", end="", flush=True)
    time.sleep(0.5)  # PyTorch aborts at exit if gloo's threads still hold a collective's tensors.
    dist.destroy_process_group()
