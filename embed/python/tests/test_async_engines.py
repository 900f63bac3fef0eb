"""Engines whose calls are coroutines, from plain code and from inside an event loop."""

import asyncio
import functools
import inspect
import threading

import pytest
import torch
from toys import KV, WEIGHTS, Engine, Toy, same, train

import shardlock
from shardlock import InputError, errors

IDS = torch.tensor([[1, 2, 3]])
TIGHT = 8 * WEIGHTS


class AsyncEngine:
    """It answers in any loop."""

    def __init__(self, model):
        self.plain, self.model = Engine(model), model

    async def _call(self, method, *args):
        await asyncio.sleep(0)
        return getattr(self.plain, method)(*args)

    async def sleep(self, level=1):
        await self._call("sleep", level)

    async def wake_up(self, tags=None):
        await self._call("wake_up", tags)

    async def is_sleeping(self):
        return await self._call("is_sleeping")

    async def load_weights(self, weights):
        await self._call("load_weights", weights)

    async def reset_prefix_cache(self):
        await self._call("reset_prefix_cache")

    async def generate(self, ids):
        yield await self._call("generate", ids)


class ServedEngine(AsyncEngine):
    """Like `AsyncLLM`, it is answered by a task in the loop that it was started in."""

    async def start(self):
        self._requests = asyncio.Queue()
        self._server = asyncio.create_task(self._serve())
        return self

    async def _serve(self):
        while True:
            call, answer = await self._requests.get()
            answer.set_result(call())

    async def _call(self, method, *args):
        answer = asyncio.get_running_loop().create_future()
        self._requests.put_nowait((functools.partial(getattr(self.plain, method), *args), answer))
        return await answer


async def generate(engine):
    [output] = [output async for output in engine.generate(IDS)]
    return output


def trainee(**options):
    lock, model = shardlock.Placement(TIGHT, device="cpu", **options), Toy()
    lock.add("actor", model, optimizer := torch.optim.AdamW(model.parameters()))
    return lock, model, optimizer


def steps(engine, **options):
    lock, model, optimizer = trainee()
    lock.add_engine("rollout", engine, serves="actor", kv=KV, verify=True, **options)
    expected = Toy()
    for _ in range(3):
        with lock.generate("rollout"):
            assert same(engine.model, expected) and not engine.plain.sleeping
        with lock.update("actor"):
            assert engine.plain.sleeping
            train(model, optimizer)
            expected.load_state_dict(model.state_dict())


def test_coroutines_run_from_plain_code():
    steps(AsyncEngine(Toy(1)))


def test_coroutines_run_from_a_plain_block_inside_a_loop():
    async def main():
        steps(AsyncEngine(Toy(1)))

    asyncio.run(main())


def test_a_loader_of_the_users_own_may_be_a_coroutine():
    engine = AsyncEngine(Toy(1))
    steps(engine, load_weights=lambda weights: engine.load_weights(weights))


@pytest.mark.parametrize("is_running", [False, True], ids=["idle", "in a thread"])
def test_an_engine_is_called_in_its_own_loop(is_running):
    with asyncio.Runner() as runner:
        engine, loop = runner.run(ServedEngine(Toy(1)).start()), runner.get_loop()
        if not is_running:
            steps(engine)
            return
        (thread := threading.Thread(target=loop.run_forever)).start()
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
        try:
            steps(engine)
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


def test_async_with_leaves_the_loop_free_for_the_engine():
    async def main():
        (lock, model, optimizer), engine = trainee(), await ServedEngine(Toy(1)).start()
        with pytest.raises(InputError, match="asyncio.to_thread"):
            lock.add_engine("rollout", engine, serves="actor", kv=KV)
        await asyncio.to_thread(lock.add_engine, "rollout", engine, serves="actor", kv=KV)
        for _ in range(3):
            async with lock.generate("rollout"):
                tokens = await generate(engine)
            with pytest.raises(InputError, match="async with"), lock.update("actor"):
                pass
            async with lock.update("actor"):
                assert torch.equal(tokens, model(IDS).argmax(-1))
                train(model, optimizer)

    asyncio.run(main())


def test_async_with_measures_a_block_as_with_does():
    def inside(lock):
        torch.empty(WEIGHTS, dtype=torch.uint8)

    async def main(lock):
        async with lock.forward("actor"):
            inside(lock)

    plain, awaited = trainee()[0], trainee()[0]
    with plain.forward("actor"):
        inside(plain)
    asyncio.run(main(awaited))
    figures = [lock._interlock.job.models[0].working for lock in (plain, awaited)]
    assert figures[0] == figures[1] and figures[0]["forward"] >= WEIGHTS


def test_a_block_that_is_cancelled_on_its_way_in_is_left():
    async def main():
        (lock, _, _), engine = trainee(), AsyncEngine(Toy(1))
        began, may_end = asyncio.Event(), asyncio.Event()

        async def load(weights):
            began.set()
            await may_end.wait()
            await engine.load_weights(weights)

        async def enter():
            async with lock.generate("rollout"):
                return same(engine.model, Toy())

        lock.add_engine("rollout", engine, serves="actor", kv=KV, load_weights=load)
        task = asyncio.create_task(enter())
        await began.wait()
        task.cancel()
        may_end.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await enter()

    asyncio.run(main())


def test_an_engine_that_needs_the_stopped_loop_unseen_does_not_hang():
    async def main():
        (lock, _, _), engine = trainee(timeout=0.05), AsyncEngine(Toy(1))
        answered = threading.Event()
        asyncio.get_running_loop().call_soon(answered.set)
        engine.is_sleeping = lambda: asyncio.to_thread(answered.wait)
        with pytest.raises(InputError, match="has not answered.*async with"):
            lock.add_engine("rollout", engine, serves="actor", kv=KV)

    asyncio.run(main())


@pytest.fixture
def guard():
    with shardlock.Guard(device="cpu") as guard:
        yield guard


def watched(guard, engine):
    guard.watch("actor", model := Toy())
    guard.watch_engine("rollout", engine, serves="actor")
    return model, torch.optim.AdamW(model.parameters())


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("bug", ["skipped", "not awaited", "failed"])
def test_the_guard_records_only_what_has_run(guard, bug):
    async def main():
        engine = await ServedEngine(Toy()).start() if bug == "skipped" else AsyncEngine(Toy())
        model, optimizer = watched(guard, engine)
        for is_right in (True, True, False):
            await generate(engine)
            await engine.sleep(level=2)
            train(model, optimizer)
            await engine.wake_up()
            if is_right:
                await engine.load_weights(model.named_parameters())
            elif bug == "not awaited":
                engine.load_weights(model.named_parameters())
            elif bug == "failed":
                with pytest.raises(KeyError):
                    await engine.load_weights([("unknown", IDS)])
        with pytest.raises(errors.UndefinedWeights):
            await generate(engine)
        assert engine.plain.calls.count("generate") == 3

    asyncio.run(main())


def test_the_guard_sees_a_call_that_is_made_while_another_is_awaited(guard):
    async def main():
        model, optimizer = watched(guard, engine := AsyncEngine(Toy()))
        await generate(engine)
        train(model, optimizer)
        calls = engine.reset_prefix_cache(), generate(engine)
        return await asyncio.gather(*calls, return_exceptions=True)

    assert isinstance(asyncio.run(main())[1], errors.StaleRollout)


def test_the_guard_learns_that_an_engine_was_asleep_at_its_first_call(guard):
    engine = AsyncEngine(Toy())
    asyncio.run(engine.sleep())
    _ = watched(guard, engine)
    with pytest.raises(errors.NotResident):
        asyncio.run(generate(engine))
    asyncio.run(engine.wake_up())
    asyncio.run(generate(engine))
    if hasattr(inspect, "markcoroutinefunction"):
        assert inspect.iscoroutinefunction(engine.sleep)
