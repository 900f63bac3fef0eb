"""Two real ranks, of which only one finds a write."""

import torch
import torch.distributed as dist
from stand_ins import tiny
from toys import WEIGHTS, Engine, Toy, same

import shardlock


def test_ranks_stay_in_step_when_only_one_finds_a_write():
    for run in tiny.run_ranks(2, __file__):
        assert run.returncode == 0, run.stdout


def main():
    tiny.join()
    rank, lock = dist.get_rank(), shardlock.Placement(device="cpu", timeout=120)
    actor, ref, engine = Toy(), Toy(), Engine(Toy(1))
    lock.add("actor", actor)
    lock.add("ref", ref)
    lock.add_engine("rollout", engine, serves="actor", kv=0)
    with lock.generate("rollout"):
        kept = ref.state_dict() if rank else None
    lock.vacate()

    with lock.forward("ref"):
        if rank:
            kept["embed.weight"].data.fill_(3)
    before = lock.moved_bytes
    lock.vacate()
    assert lock.moved_bytes - before == rank * WEIGHTS
    assert torch.equal(ref.embed.weight, Toy().embed.weight) != bool(rank)

    if rank:
        actor.embed.weight.data.fill_(3)
    with lock.generate("rollout"):
        assert same(engine.model, actor) and engine.calls.count("load") == 2
    everyone = [None, None]
    dist.all_gather_object(everyone, lock.transitions)
    assert everyone[0] == everyone[1]
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
