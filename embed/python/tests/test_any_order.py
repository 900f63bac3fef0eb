"""Blocks in random orders, under random budgets, against a twin that never moves."""

import contextlib
import random

import pytest
import torch
from toys import WEIGHTS, Ppo, Unmanaged, same

import shardlock

IDS = torch.tensor([[1, 2, 3]])


class Interruption(Exception):
    pass


def card_bytes(ppo, kv):
    """From the tensors: an offloaded one views a slice of a host buffer, which cannot be resized."""
    tensors = [tensor for model in ppo.models.values() for tensor in model.parameters()]
    tensors += [tensor.grad for tensor in tensors if tensor.grad is not None]
    for optimizer in ppo.optimizers.values():
        tensors += [t for entry in optimizer.state.values() for t in entry.values() if t.ndim]
    engine = {"weights": WEIGHTS, "kv_cache": kv}
    held = sum(tensor.nbytes for tensor in tensors if tensor.untyped_storage().resizable())
    return held + sum(size for tag, size in engine.items() if tag not in ppo.engine.sleeping)


def work(ppo, verb, name, steps):
    if verb in ("generate", "validate"):
        return ppo.engine.generate(IDS).tolist()
    if verb == "update":
        ppo.models[name](IDS).square().mean().backward()
        if steps:
            ppo.optimizers[name].step()
            ppo.optimizers[name].zero_grad()
    with torch.no_grad():
        return ppo.models[name](IDS).tolist()


@pytest.mark.parametrize("seed", range(12))
def test_any_order_computes_the_same_within_the_budget(seed):
    dice, plain, driven = random.Random(seed), Ppo(), Ppo()
    budget = int(dice.uniform(5.5, 14) * WEIGHTS)
    kv = int(dice.random() * (budget - 1.2 * WEIGHTS))
    host = dice.choice([None, 13 * WEIGHTS])
    lock = driven.join(shardlock.Placement(budget, host_memory=host, device="cpu"), kv)
    blocks = [("forward", name) for name in ("ref", "reward", "critic")]
    blocks += [
        ("update", "actor"),
        ("update", "critic"),
        ("validate", "rollout"),
        ("save", "actor"),
    ]
    lap = dice.choices(blocks, k=5)
    for _ in range(6):
        if dice.random() < 0.4:
            lap = dice.choices(blocks, k=dice.randrange(8))
        for verb, name in [("generate", "rollout"), *lap]:
            steps, fails = dice.random() < 0.8, dice.random() < 0.1
            if name == "rollout":
                Unmanaged(plain).generate(name)
            expected = work(plain, verb, name, steps)
            with contextlib.suppress(Interruption), getattr(lock, verb)(name):
                assert card_bytes(driven, kv) <= budget
                assert work(driven, verb, name, steps) == expected
                if fails and verb != "generate":
                    if verb == "update":
                        plain.optimizers[name].zero_grad()
                    raise Interruption
    assert all(same(driven.models[name], plain.models[name]) for name in plain.models)
