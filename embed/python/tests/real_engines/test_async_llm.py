"""vLLM's real `AsyncLLM`, whose scheduler and worker are in another process."""

import on_vllm  # isort: skip

import asyncio

import pytest
from on_vllm import Policy, build, learn, optimizer_of, save
from vllm import AsyncEngineArgs
from vllm.v1.engine.async_llm import AsyncLLM

import shardlock
from shardlock import InputError, errors
from shardlock._engines import engine as engines

TIGHT = "5MiB"


@pytest.fixture(scope="module")
def runner():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(scope="module")
def started(runner):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
        patch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        # Its process imports this, and so has the kernels.
        options = {
            "worker_extension_cls": "on_vllm.Extension",
            "distributed_executor_backend": "uni",
        }
        arguments = AsyncEngineArgs(save(build("qwen2")), **on_vllm.OPTIONS, **options)
        llm = AsyncLLM.from_engine_args(arguments)
        with pytest.raises(InputError, match="has no event loop yet; pass `loop=`"):
            trainee(build("qwen2"))[0].add_engine("rollout", llm, serves="actor")
        yield llm
        llm.shutdown()


@pytest.fixture
def llm(started, runner):
    runner.run(started.wake_up())
    runner.run(started.collective_rpc("reload_weights"))
    runner.run(started.reset_prefix_cache())
    return started


async def generate(llm):
    async def one(index, prompt, sampling):
        return [output async for output in llm.generate(prompt, sampling, str(index))][-1]

    requests = zip(*on_vllm.requests(), strict=True)
    return await asyncio.gather(*(one(index, *request) for index, request in enumerate(requests)))


def trainee(model):
    lock = shardlock.Placement(TIGHT)
    lock.add("actor", model, optimizer := optimizer_of(model))
    return lock, model, optimizer


def test_grpo_from_plain_code(llm, runner, monkeypatch):
    monkeypatch.setattr(engines, "BUCKET_BYTES", 1)  # So that a sync takes many calls.
    lock, model, optimizer = trainee(Policy(build("qwen2", seed=1)))
    lock.add_engine("rollout", llm, serves="actor", verify=True, loop=runner.get_loop())
    for _ in range(3):
        with lock.generate("rollout"):
            outputs = runner.run(generate(llm))
        with lock.update("actor"):
            learn(model, optimizer, outputs)
    assert lock.transitions.count("sleep rollout level=2") >= 2


def test_grpo_inside_the_engines_loop(llm, runner):
    async def main():
        lock, model, optimizer = trainee(build("qwen2", seed=1))
        await asyncio.to_thread(lock.add_engine, "rollout", llm, serves="actor")
        for _ in range(3):
            async with lock.generate("rollout"):
                outputs = await generate(llm)
            async with lock.update("actor"):
                learn(model, optimizer, outputs)
        assert lock.transitions.count("sleep rollout level=2") >= 2
        with pytest.raises(InputError, match="async with"), lock.generate("rollout"):
            pass

    runner.run(main())


def test_what_is_left_unfilled_in_the_other_process_is_named(llm):
    model = build("qwen2")
    model.model.layers[0].mlp.up_proj.weight = None
    lock, _, _ = trainee(model)
    lock.add_engine("rollout", llm, serves="actor")
    with pytest.raises(errors.UndefinedWeights, match="gate_up_proj"), lock.generate("rollout"):
        pass


def test_workers_that_would_not_run_a_function_are_refused(llm, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "0")
    with pytest.raises(InputError, match="set VLLM_ALLOW_INSECURE_SERIALIZATION=1"):
        trainee(build("qwen2"))[0].add_engine("rollout", llm, serves="actor")


def test_the_guard_stops_a_skipped_sync(llm, runner):
    async def main():
        model = build("qwen2")
        guard.watch("actor", model)
        guard.watch_engine("rollout", llm, serves="actor")
        optimizer = optimizer_of(model)
        for syncs in (True, False):
            outputs = await generate(llm)
            await llm.sleep(level=2)
            learn(model, optimizer, outputs)
            await llm.wake_up()
            if syncs:
                await llm.collective_rpc("reload_weights", kwargs={"weights_path": save(model)})
        with pytest.raises(errors.UndefinedWeights):
            await generate(llm)

    with shardlock.Guard() as guard:
        runner.run(main())
