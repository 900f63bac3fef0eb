"""What a guard says that it watches, what it finds unwatched, and what it lets go of."""

import copy
import gc
import sys
import warnings
import weakref
from types import ModuleType

import pytest
import torch
from torch import nn
from toys import WEIGHTS, Engine, Toy, llama, shard, train, with_lora

import shardlock
from shardlock import InputError, errors

IDS = torch.tensor([[1, 2, 3]])


@pytest.fixture
def guard(tmp_path):
    with shardlock.Guard(device="cpu", journal=tmp_path / "job.journal") as guard:
        yield guard


@pytest.fixture
def finder(recwarn):
    """A guard that is meant to see everything, and a way to take what it has warned of."""

    def found():
        messages = [str(it.message) for it in recwarn if it.category is errors.UnwatchedWarning]
        recwarn.clear()
        return messages

    gc.collect()
    with shardlock.Guard(device="cpu", announce=True) as guard:
        yield guard, found


def trained(guard, name="actor", model=None, **options):
    guard.watch(name, model := model or Toy(), **options)
    train(model, torch.optim.AdamW(model.parameters()))
    return model


def test_it_says_what_it_watches_only_when_asked(capsys, tmp_path, two_ranks):
    for announce in (False, True):
        journal = tmp_path / "job.journal"
        with shardlock.Guard("1GiB", device="cpu", journal=journal, announce=announce) as guard:
            guard.watch("policy", model := Toy(), role="actor", shards=2)
            guard.watch("policy", model, role="actor", shards=2)
            guard.watch_engine("rollout", Engine(Toy()), serves="policy", kv="2MiB")
        assert announce or capsys.readouterr().err == ""
    on, actor, engine = capsys.readouterr().err.splitlines()
    assert on.startswith("shardlock, rank 0: the guard is on") and "job.rank0.journal" in on
    assert "`policy` (Toy): role actor, 15,275 parameters" in actor
    assert "KiB, to be sharded over 2 ranks" in actor
    assert "serves `policy`, weights not counted, 2" in engine


@pytest.mark.parametrize("make", [llama, Toy, lambda: nn.Sequential(Toy())])
@pytest.mark.parametrize("origin", ["built", "copied"])
def test_a_model_that_runs_unwatched_is_reported_once(finder, make, origin):
    guard, found = finder
    stray = make() if origin == "built" else copy.deepcopy(make())
    actor = trained(guard)
    assert found() == []
    for _ in range(2):
        stray(IDS), actor(IDS)
    [message] = found()
    assert f"`{type(stray).__name__}`" in message and "which runs" in message


def test_a_model_from_before_the_guard_is_reported_past_the_trainers_filters(recwarn):
    stray = llama()
    warnings.simplefilter("ignore")
    with shardlock.Guard(device="cpu"):
        stray(IDS)
    with shardlock.Guard(device="cpu", announce=True):
        stray(IDS)
    [warning] = recwarn
    assert "does not watch a `LlamaForCausalLM`" in str(warning.message)


def test_a_model_that_is_sharded_or_stepped_unwatched_is_reported(finder, cpu_mesh):
    guard, found = finder
    guard.watch("actor", actor := Toy())
    shard(Toy(), mesh=cpu_mesh)
    [message] = found()
    assert "`Toy` of 15,275 parameters, which is sharded" in message

    both = nn.ModuleList([actor, llama()])
    train(actor, torch.optim.SGD(both.parameters()))
    [message] = found()
    assert "`LlamaForCausalLM`" in message and "is stepped" in message

    masters = [parameter.detach().clone().requires_grad_() for parameter in actor.parameters()]
    torch.optim.SGD(masters).step()
    [message] = found()
    assert "15,275 parameters that a `SGD` steps" in message


def test_wrappers_small_heads_and_an_engines_own_model_are_not_reported(finder, cpu_mesh):
    guard, found = finder
    guard.watch("actor", base := llama())
    guard.watch("critic", critic := Toy(), shards=2)
    guard.watch_engine("rollout", engine := Engine(llama(1)), serves="actor")
    engine.generate(IDS)
    model = with_lora(base)
    train(model, torch.optim.AdamW(model.parameters()))
    with_head = nn.Sequential(shard(critic, mesh=cpu_mesh), nn.Linear(37, 1))
    train(with_head, torch.optim.AdamW(with_head.parameters()))
    with_head(IDS)
    assert found() == []


@pytest.mark.parametrize(
    ("home", "name"), [("vllm.entrypoints.llm", "LLM"), ("sglang.srt.entrypoints.engine", "Engine")]
)
def test_an_engine_that_nobody_watches_is_reported(finder, monkeypatch, home, name):
    guard, found = finder
    actor = trained(guard)
    monkeypatch.setitem(sys.modules, home, module := ModuleType(home))
    setattr(module, name, kind := type(name, (Engine,), {}))
    guard.watch_engine("rollout", watched := kind(Toy()), serves="actor")
    strays = []
    for _ in range(2):  # One is made before the guard knows of the import, and one after.
        guard._warnings.clear()
        strays.append(kind(Toy()))
        for _ in range(2):
            trained(guard, model=actor)
        [message] = found()
        assert f"an engine of class `{name}`" in message
    assert watched.calls == []


def test_a_name_may_be_watched_again_without_end(guard, tmp_path, cpu_mesh):
    kept = []
    for _ in range(30):
        guard.watch("actor", model := Toy(), shards=2)
        guard.watch_engine("rollout", engine := Engine(Toy()), serves="actor")
        engine.generate(IDS)
        engine.sleep()
        train(shard(model, mesh=cpu_mesh), torch.optim.AdamW(model.parameters()))
        kept += [model, engine]
    assert guard.transitions.count("step actor") == 30
    before = guard.transitions
    kept[0](IDS), kept[1].sleep()
    assert guard.transitions == before and "sleep" not in vars(kept[1])
    assert guard.holders().count("actor.weights") == 1
    assert shardlock.replay(tmp_path / "job.journal").verdict == "ok"


@pytest.mark.parametrize("is_collected", [False, True])
def test_an_engine_is_stale_when_its_trained_actor_is_replaced(guard, is_collected):
    guard.watch("actor", Toy())
    guard.watch_engine("rollout", engine := Engine(Toy()), serves="actor")
    guard.watch("actor", old := Toy())
    engine.generate(IDS)
    engine.load_weights(trained(guard, model=old).named_parameters())
    engine.reset_prefix_cache()
    if is_collected:
        del old
        assert "actor" not in guard.holders()
    engine.generate(IDS)
    guard.watch("actor", new := Toy())
    with pytest.raises(errors.StaleRollout):
        engine.generate(IDS)
    engine.load_weights(trained(guard, model=new).named_parameters())
    engine.reset_prefix_cache()
    engine.generate(IDS)


def test_the_same_model_or_engine_keeps_its_history(guard):
    guard.watch("actor", model := Toy())
    guard.watch_engine("rollout", engine := Engine(Toy()), serves="actor")
    trained(guard, model=nn.Sequential(model))
    guard.watch_engine("rollout", engine, serves="actor")
    with pytest.raises(errors.StaleRollout):
        engine.generate(IDS)
    engine.load_weights(model.named_parameters())
    guard.watch("actor", model)
    engine.generate(IDS)


def test_the_same_model_may_be_given_other_shards(guard, two_ranks):
    guard.watch("actor", model := Toy())
    guard.watch("actor", model, shards=2)
    with pytest.raises(errors.UnshardedReload):
        guard.declare("onload actor")


def test_a_replacement_that_is_refused_replaces_nothing(guard):
    guard.watch("actor", model := Toy())
    guard.watch_engine("rollout", engine := Engine(Toy()), serves="actor")
    for refused in (
        lambda: guard.watch("actor", Toy(), role="ref"),
        lambda: guard.watch("rollout", Toy(), role="ref"),
        lambda: guard.watch("ref", model),
        lambda: guard.watch_engine("rollout", Engine(Toy()), serves="nobody"),
    ):
        with pytest.raises(InputError):
            refused()
    train(model, torch.optim.AdamW(model.parameters()))
    with pytest.raises(errors.StaleRollout):
        engine.generate(IDS)


@pytest.mark.parametrize("announce", [False, True])
@pytest.mark.parametrize("kind", ["plain", "lora", "sharded"])
def test_it_keeps_nothing_alive(cpu_mesh, kind, announce):
    with shardlock.Guard(device="cpu", announce=announce) as guard:
        guard.watch("actor", model := with_lora(llama()) if kind == "lora" else Toy())
        guard.watch_engine("rollout", engine := Engine(Toy()), serves="actor", kv="1MiB")
        engine.generate(IDS)
        trained(guard, model=shard(model, mesh=cpu_mesh) if kind == "sharded" else model)
        assert "actor.weights" in guard.holders() and "rollout.kv" in guard.holders()
        references = list(map(weakref.ref, [*model.parameters(), engine, engine.model]))
        del model, engine
        assert kind != "plain" or references[0]() is None, "it must not wait for a collection"
        gc.collect()
        assert not any(reference() is not None for reference in references)
        assert guard.holders() == ""


def test_a_collected_model_makes_room():
    with shardlock.Guard(WEIGHTS * 3 // 2, device="cpu") as guard:
        guard.watch("ref", model := Toy())
        del model
        guard.watch("reward", model := Toy())
        with pytest.raises(errors.GpuOverBudget):
            guard.watch("teacher", Toy())
        assert "ref" not in guard.holders() and model is not None


def test_a_model_outlives_the_wrapper_that_was_watched(guard):
    guard.watch("actor", wrapper := with_lora(llama()))
    train(wrapper, torch.optim.AdamW(wrapper.parameters()))
    model = wrapper.merge_and_unload()
    del wrapper
    gc.collect()
    with torch.no_grad():
        model(IDS)
    assert guard.transitions[-1] == "forward actor" and "actor.default" not in guard.holders()
