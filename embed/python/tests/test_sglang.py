"""`Placement` and `Guard` with a stand-in for SGLang."""

import asyncio
import random
from types import SimpleNamespace

import pytest
import torch
from stand_ins.sglang_like import Engine
from toys import KV, WEIGHTS, Toy, llama, train

import shardlock
from shardlock import InputError, errors

IDS = torch.tensor([[1, 2, 3]])
TIGHT = 8 * WEIGHTS


def trainee():
    model = Toy()
    return model, torch.optim.AdamW(model.parameters())


def placed(engine, budget=TIGHT, **options):
    lock, (model, optimizer) = shardlock.Placement(budget, device="cpu"), trainee()
    lock.add("actor", model, optimizer)
    lock.add_engine("rollout", engine, serves="actor", weights=WEIGHTS, kv=KV, **options)
    return lock, model, optimizer


def logits(lock, model):
    with lock.validate("actor"), torch.no_grad():
        return model(IDS)


@pytest.mark.parametrize("has_backup", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_no_order_of_blocks_makes_a_redundant_call_or_serves_old_weights(seed, has_backup):
    """A lap is repeated, so that its plan is followed too. The stand-in dies of a wrong call."""
    engine = Engine(Toy(1), enable_weights_cpu_backup=has_backup)
    lock, model, optimizer = placed(engine)
    chance = random.Random(seed)
    others = chance.choices(["generate", "validate", "vacate", "forward"], k=chance.randrange(5))
    for verb in ["generate", *others, "update"] * 4:
        if verb == "vacate":
            lock.vacate()
        elif verb == "update":
            with lock.update("actor"):
                train(model, optimizer)
        elif verb == "forward":
            with lock.forward("actor"):
                pass
        else:
            with getattr(lock, verb)("rollout"):
                served = engine.generate(IDS)
            assert torch.equal(served, logits(lock, model))
    sleeps = [it for it in lock.transitions if it.startswith("sleep")]
    assert len(sleeps) >= 4 and all(("level=2" in it) != has_backup for it in sleeps)


def test_its_sizes_are_asked_for():
    lock = shardlock.Placement(device="cpu")
    lock.add("actor", Toy())
    lock.add_engine("rollout", Engine(Toy(1)), serves="actor")
    assert "64.0 KiB  rollout.weights" in lock.holders()
    assert "256.0 KiB  rollout.kv" in lock.holders()


def test_a_failure_that_is_only_returned_is_raised_and_can_be_recovered_from():
    lock, model, _ = placed(engine := Engine(Toy(1)))
    manager = engine.tokenizer_manager
    manager.refused_names = {"layers.1.bias"}
    with pytest.raises(errors.UndefinedWeights, match="`sync actor rollout`.*bias was refused"):
        lock.generate("rollout").__enter__()
    manager.refused_names = set()
    with lock.generate("rollout"):
        pass
    manager.is_busy = True
    with pytest.raises(RuntimeError, match="still running"):
        lock.vacate()
    manager.is_busy = False
    lock.vacate()
    with lock.generate("rollout"):
        served = engine.generate(IDS)
    assert torch.equal(served, logits(lock, model))


def test_a_cache_that_is_not_flushed_is_reported():
    lock, _, _ = placed(engine := Engine(Toy(1)), budget=None)
    engine.tokenizer_manager.is_busy = True
    with pytest.raises(errors.StaleKv), lock.generate("rollout"):
        pass


def test_it_needs_the_memory_saver():
    lock, _, _ = placed(Engine(Toy(1), enable_memory_saver=False), budget=None)
    with pytest.raises(InputError, match="enable_memory_saver=True"):
        lock.vacate()


def test_an_actor_that_lacks_a_tensor_of_the_engines_checkpoint_is_refused(tmp_path):
    llama().save_pretrained(tmp_path)
    for lacks_one in (False, True):
        lock, model = shardlock.Placement(device="cpu"), llama()
        if lacks_one:
            model.model.layers[1].self_attn.k_proj.weight = None
        lock.add("actor", model)
        engine = Engine(llama(1), model_path=str(tmp_path))
        if not lacks_one:
            lock.add_engine("rollout", engine, serves="actor")
    with pytest.raises(InputError, match="`model.layers.1.self_attn.k_proj.weight`"):
        lock.add_engine("rollout", engine, serves="actor")


def test_it_is_driven_from_inside_its_own_loop():
    async def main():
        lock, model, optimizer = placed(engine := Engine(Toy(1)))
        with pytest.raises(InputError, match="async with"), lock.generate("rollout"):
            pass
        for _ in range(3):
            async with lock.generate("rollout"):
                served = await engine.async_generate(IDS)
            async with lock.update("actor"):
                assert torch.equal(served, model(IDS))
                train(model, optimizer)
        await asyncio.to_thread(lock.vacate)
        assert engine.tokenizer_manager.released == {"weights", "kv_cache"}

    asyncio.run(main())


@pytest.fixture
def guard():
    with shardlock.Guard(device="cpu") as guard:
        yield guard


def watched(guard, **settings):
    (model, optimizer), engine = trainee(), Engine(Toy(), **settings)
    guard.watch("actor", model)
    guard.watch_engine("rollout", engine, serves="actor")
    return model, optimizer, engine


def send(model, engine, flush_cache=True):
    engine.begin_weight_update()
    for name, parameter in model.named_parameters():
        engine.update_weights_from_tensor([(name, parameter.detach())], flush_cache=flush_cache)
    engine.end_weight_update()


@pytest.mark.parametrize(
    "releases", [[None], [["kv_cache"], ["weights"]], [["weights"], ["kv_cache"]]]
)
@pytest.mark.parametrize(
    ("has_backup", "error"), [(False, errors.UndefinedWeights), (True, errors.StaleRollout)]
)
def test_the_guard_passes_a_right_loop_and_stops_a_skipped_sync(guard, releases, has_backup, error):
    model, optimizer, engine = watched(guard, enable_weights_cpu_backup=has_backup)
    for syncs in (True, True, False):
        engine.generate(IDS)
        for tags in releases:
            engine.release_memory_occupation(tags)
        train(model, optimizer)
        engine.resume_memory_occupation(["weights"])
        if syncs:
            send(model, engine)
        engine.resume_memory_occupation(sorted(engine.tokenizer_manager.released))
    with pytest.raises(error):
        engine.generate(IDS)


@pytest.mark.parametrize(
    "calls",
    [
        [("release", None), ("release", None)],
        [("release", ["kv_cache"]), ("release", None)],
        [("release", ["kv_cache"]), ("release", ["kv_cache"])],
        [("release", ["cuda_graph"]), ("release", ["cuda_graph"])],
        [("resume", None)],
        [("release", ["kv_cache"]), ("resume", ["weights", "kv_cache"])],
        [("release", None), ("resume", ["weights"]), ("resume", None)],
    ],
)
def test_the_guard_stops_a_redundant_call_before_it_is_made(guard, calls):
    _, _, engine = watched(guard)
    for verb, tags in calls[:-1]:
        getattr(engine, f"{verb}_memory_occupation")(tags=tags)
    verb, tags = calls[-1]
    with pytest.raises(errors.DoubleSleep):
        getattr(engine, f"{verb}_memory_occupation")(tags=tags)
    assert len(engine.tokenizer_manager.calls) == len(calls) - 1


def test_the_guard_stops_the_second_of_two_releases_that_are_awaited_together(guard):
    async def main():
        manager = watched(guard)[2].tokenizer_manager
        calls = [manager.release_memory_occupation(SimpleNamespace(tags=None)) for _ in range(2)]
        return await asyncio.gather(*calls, return_exceptions=True)

    first, second = asyncio.run(main())
    assert first is None and isinstance(second, errors.DoubleSleep)


def test_the_guard_stops_generation_without_cuda_graphs(guard):
    _, _, engine = watched(guard, enable_weights_cpu_backup=True)
    engine.release_memory_occupation()
    engine.resume_memory_occupation(["weights", "kv_cache"])
    with pytest.raises(errors.NotResident, match="CUDA graphs"):
        engine.generate(IDS)


def test_the_guard_stops_generation_in_an_update_that_was_not_ended(guard):
    _, _, engine = watched(guard)
    engine.begin_weight_update()
    with pytest.raises(errors.UndefinedWeights, match="end_weight_update"):
        engine.generate(IDS)


def test_the_guard_reads_the_results_that_the_trainer_overlooks(guard):
    model, optimizer, engine = watched(guard)
    manager = engine.tokenizer_manager
    engine.generate(IDS)
    train(model, optimizer)
    manager.refused_names = {"layers.0.bias"}
    send(model, engine, flush_cache=False)
    with pytest.raises(errors.StaleRollout, match="left out `layers.0.bias`"):
        engine.generate(IDS)
    manager.refused_names, manager.is_busy = set(), True
    send(model, engine, flush_cache=False)
    engine.flush_cache()
    with pytest.raises(errors.StaleKv):
        engine.generate(IDS)
    manager.is_busy = False
    engine.flush_cache()
    assert torch.equal(engine.generate(IDS), model(IDS))


def test_the_guard_takes_a_failed_update_from_disk_for_no_sync(guard):
    model, optimizer, engine = watched(guard)
    train(model, optimizer)
    engine.update_weights_from_disk("missing")
    with pytest.raises(errors.StaleRollout):
        engine.generate(IDS)
