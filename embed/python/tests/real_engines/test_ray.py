"""Trainers and engines in Ray actors of their own."""

import ray_cpu  # isort: skip
import on_vllm  # isort: skip

import pytest
import ray
import torch
import torch.distributed as dist
import toys
from stand_ins import sglang_like
from test_async_engines import AsyncEngine
from toys import KV, WEIGHTS, Toy, train

import shardlock
from shardlock import InputError, errors

IDS = torch.tensor([[1, 2, 3]])


@ray.remote(num_cpus=0)
class Trainer:
    def run(self, function, *args):
        return function(*args)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with ray_cpu.running():
        yield


@pytest.fixture(scope="module")
def trainers():
    return [Trainer.remote(), Trainer.remote()]


@pytest.fixture(scope="module")
def toy_engine():
    return ray.remote(num_cpus=0)(toys.Engine).remote(Toy())


@pytest.fixture
def engine(toy_engine):
    """As new. One actor serves all tests, since starting one takes seconds."""
    ray.get(toy_engine.__ray_call__.remote(lambda it: toys.Engine.__init__(it, Toy())))
    return toy_engine


def calls_of(engine):
    return ray.get(engine.__ray_call__.remote(lambda it: it.calls))


def test_grpo_with_a_real_vllm_in_an_actor():
    llm = ray.remote(num_cpus=0)(on_vllm.TinyLlm).remote()
    model = on_vllm.build("qwen2", seed=1)
    lock, optimizer = shardlock.Placement("5MiB"), on_vllm.optimizer_of(model)
    lock.add("actor", model, optimizer)
    lock.add_engine("rollout", llm, serves="actor", verify=True)
    for _ in range(3):
        with lock.generate("rollout"):
            outputs = ray.get(llm.generate.remote(*on_vllm.requests()))
        with lock.update("actor"):
            on_vllm.learn(model, optimizer, outputs)
    assert lock.transitions.count("sleep rollout level=2") >= 2


def test_two_ranks_in_actors_share_an_engine_in_a_third(trainers, tmp_path):
    """The stand-in for SGLang dies of a redundant call, as it would if both ranks made theirs."""

    class Server(sglang_like.Engine):
        async_generate = None  # With a coroutine, Ray would run the actor inside an event loop.

    def rank(index, engine, store):
        dist.init_process_group("gloo", init_method=store, rank=index, world_size=2)
        model, lock = toys.shard(Toy()), shardlock.Placement(15 * WEIGHTS // 2, timeout=60)
        lock.add("actor", model, optimizer := torch.optim.AdamW(model.parameters()))
        lock.add_engine("rollout", engine, serves="actor", weights=WEIGHTS, kv=KV)
        for _ in range(3):
            with lock.generate("rollout"):
                served = ray.get(engine.generate.remote(IDS))
            with lock.update("actor"):
                torch.testing.assert_close(served, model(IDS))
                train(model, optimizer)
        dist.destroy_process_group()
        return lock.transitions

    engine, store = ray.remote(num_cpus=0)(Server).remote(Toy(1)), f"file://{tmp_path}/store"
    runs = [it.run.remote(rank, index, engine, store) for index, it in enumerate(trainers)]
    first, second = ray.get(runs)
    assert first == second and first.count("sleep rollout level=2") >= 2


def test_a_violation_crosses_ray_whole(trainers):
    def over_budget():
        lock = shardlock.Placement(2 * WEIGHTS)
        lock.add("actor", model := Toy(), optimizer := torch.optim.AdamW(model.parameters()))
        with lock.update("actor"):
            train(model, optimizer)

    def relay(trainer):
        ray.get(trainer.run.remote(over_budget))

    with pytest.raises(errors.GpuOverBudget) as here:
        over_budget()
    with pytest.raises(errors.GpuOverBudget) as there:
        ray.get(trainers[0].run.remote(relay, trainers[1]))
    for field in ("rule", "transition", "message", "advice", "holders"):
        assert getattr(there.value, field) == getattr(here.value, field) != ""
    assert here.value.message in str(there.value)


def served(engine, model, **options):
    lock = shardlock.Placement()
    lock.add("actor", model)
    lock.add_engine("rollout", engine, serves="actor", kv=KV, **options)
    return lock


@pytest.mark.parametrize("names_loader", [False, True])
def test_an_actors_own_loader_gets_one_call_and_is_checked(engine, names_loader):
    options = {"load_weights": engine.load_weights} if names_loader else {}
    lock = served(engine, Toy(1), verify=True, **options)
    lock.vacate()
    with lock.generate("rollout"):
        assert torch.equal(ray.get(engine.generate.remote(IDS)), Toy(1)(IDS).argmax(-1))
    assert calls_of(engine).count("load") == 1
    (lacking := Toy()).layers[0].bias = None
    lock = served(engine, lacking, **options)
    with pytest.raises(errors.UndefinedWeights, match="layers.0.bias"), lock.generate("rollout"):
        pass


def test_an_actor_whose_methods_are_coroutines():
    engine = ray.remote(num_cpus=0)(AsyncEngine).remote(Toy())
    lock = served(engine, Toy(1), verify=True)
    lock.vacate()
    with lock.generate("rollout"):
        [tokens] = map(ray.get, engine.generate.remote(IDS))
    assert torch.equal(tokens, Toy(1)(IDS).argmax(-1))


def test_what_is_no_engines_handle_is_refused(trainers):
    with pytest.raises(InputError, match="is a class"):
        served(Trainer, Toy())
    with pytest.raises(InputError, match="has no `sleep`"):
        served(trainers[0], Toy())
    ray.kill(dead := Trainer.remote())
    with pytest.raises(InputError, match="has to be alive"):
        served(dead, Toy())


@pytest.mark.parametrize("bug", ["asleep", "skipped", "failed"])
def test_the_guard_watches_a_handle(engine, bug):
    model = Toy()
    with shardlock.Guard() as guard:
        guard.watch("actor", model)
        guard.watch_engine("rollout", engine, serves="actor")
        optimizer = torch.optim.AdamW(model.parameters())
        for fault in (None, None, bug):
            assert torch.equal(ray.get(engine.generate.remote(IDS)), model(IDS).argmax(-1))
            engine.sleep.options(name="sleep").remote(level=2)
            train(model, optimizer)
            if fault != "asleep":
                engine.wake_up.remote()
            if fault is None:
                engine.load_weights.remote(list(model.named_parameters()))
            elif fault == "failed":
                engine.load_weights.remote([("unknown", IDS)])
        with pytest.raises(errors.NotResident if bug == "asleep" else errors.UndefinedWeights):
            engine.generate.remote(IDS)
    assert calls_of(engine).count("generate") == 3
    assert isinstance(engine.generate, ray.actor.ActorMethod)
