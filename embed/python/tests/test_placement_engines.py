"""When a `Placement` syncs its engine, and what it sends."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from test_placement import IDS, placement, trainee
from toys import Engine, Toy, llama, same, train, with_lora

from shardlock import InputError, errors


def test_an_engine_is_synced_only_when_its_lag_runs_out():
    lock, engine = placement(None), Engine(Toy(1))
    model, optimizer = trainee(lock)
    lock.add_engine("rollout", engine, serves="actor", kv=0, max_lag=1)
    is_current = []
    for _ in range(4):
        with lock.generate("rollout"):
            is_current.append(same(engine.model, model))
        with lock.update("actor"):
            train(model, optimizer)
    assert is_current == [True, False, True, False]


class WithValueHead(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.pretrained_model, self.value = model, torch.nn.Linear(16, 1)

    def forward(self, ids):
        return self.pretrained_model(ids)


@pytest.mark.parametrize(
    "wrap",
    [
        WithValueHead,
        lambda model: torch.compile(model, backend="eager"),
        lambda model: with_lora(model, "reward"),
        lambda model: WithValueHead(with_lora(model, modules_to_save=["norm"])),
        lambda model: with_lora(model, modules_to_save=["embed_tokens"], ensure_weight_tying=True),
        lambda model: with_lora(model, target_modules=["embed_tokens"], ensure_weight_tying=True),
    ],
    ids=["value head", "compiled", "lora", "lora with more", "tied copy", "tied lora"],
)
def test_an_engine_gets_the_backbone_merged_and_under_plain_names(wrap):
    lock, model, engine = placement(None), wrap(llama()), Engine(llama(1))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.1)
    lock.add("actor", model, optimizer)
    lock.add_engine("rollout", engine, serves="actor", kv=0)
    with torch.compiler.set_stance("force_eager"):
        with lock.update("actor"):
            train(model, optimizer)
        lock.vacate()
        with lock.generate("rollout"):
            torch.testing.assert_close(engine.model(IDS).logits, model(IDS).logits)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["embed_tokens"]}, "trains them apart"),
        ({"target_modules": ["lm_head"]}, "trains them apart"),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, "trains them apart"),
        ({"trainable_token_indices": [1]}, "only plain LoRA"),
    ],
)
def test_an_adapter_that_an_engine_cannot_hold_is_refused(options, message):
    lock = placement(None)
    lock.add("actor", with_lora(llama(), **options))
    with pytest.raises(InputError, match=message):
        lock.add_engine("rollout", Engine(llama()), serves="actor", kv=0)


def test_an_adapter_that_is_merged_already_is_not_added_again():
    lock, model, engine = placement(None), with_lora(llama()), Engine(llama(1))
    lock.add("actor", model)
    lock.add_engine("rollout", engine, serves="actor", kv=0)
    model.merge_adapter()
    with lock.generate("rollout"):
        torch.testing.assert_close(engine.model(IDS).logits, model(IDS).logits)


def test_a_vllm_worker_is_sized_and_put_to_sleep_while_half_awake():
    lock, engine = placement(None), Engine(Toy(1))
    trainee(lock)
    pool = torch.empty(1000, dtype=torch.uint8)
    runner = SimpleNamespace(model=engine.model, kv_caches=[pool[:500], pool[500:]])
    executor = SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner))
    engine.llm_engine = SimpleNamespace(model_executor=executor)
    engine.sleep(1)
    engine.wake_up(["weights"])
    executor.sleeping_tags = engine.sleeping
    lock.add_engine("rollout", engine, serves="actor")
    assert engine.sleeping == {"weights", "kv_cache"}
    with lock.generate("rollout"):
        assert "1000 B  rollout.kv" in lock.holders() and same(engine.model, Toy())


def served(lock, **options):
    model, optimizer = trainee(lock)
    lock.add_engine("rollout", engine := Engine(Toy(1)), serves="actor", kv=0, **options)
    return model, optimizer, engine


@pytest.mark.parametrize("where", ["card", "host", "update"])
def test_a_write_that_is_no_step_reaches_the_engine_once(where):
    lock = placement(None)
    model, _, engine = served(lock, max_lag=1)
    with lock.generate("rollout"):
        pass
    if where == "host":
        lock.vacate()
    with lock.update("actor") if where == "update" else contextlib.nullcontext():
        model.load_state_dict(Toy(5).state_dict())
    for _ in range(2):
        with lock.generate("rollout"):
            assert same(engine.model, Toy(5))
        lock.vacate()
    assert engine.calls.count("load") == 2


@pytest.mark.parametrize("writes", [False, True])
def test_a_failed_load_spoils_only_what_it_wrote(writes):
    lock, ref = placement(None), Toy(1)
    model, _, engine = served(lock)
    lock.add("ref", ref, refreshed=True)
    for block, written, use in [
        (lock.refresh("ref", source="actor"), ref, lock.forward("ref")),
        (lock.resume("actor"), model, lock.generate("rollout")),
    ]:
        with pytest.raises(FileNotFoundError), block:
            written.embed.weight.data.add_(writes)
            raise FileNotFoundError
        lock.vacate()
        with pytest.raises(errors.UndefinedWeights) if writes else contextlib.nullcontext(), use:
            pass
    with lock.resume("actor"):
        model.load_state_dict(Toy(2).state_dict())
    with lock.generate("rollout"):
        assert same(engine.model, Toy(2))


def test_an_engine_gets_the_buffers_that_a_checkpoint_has():
    lock, model, inner = placement(None), Toy(), Toy(1)
    model.layers[0].register_buffer("correction", torch.ones(3))
    inner.layers[0].correction = torch.nn.Parameter(torch.zeros(3))
    lock.add("actor", model)
    lock.add_engine("rollout", Engine(inner), serves="actor", kv=0)
    lock.vacate()
    with lock.generate("rollout"):
        assert same(inner, model)


def test_an_engine_that_keeps_its_cache_or_cannot_sleep_is_reported(monkeypatch):
    lock = placement(None)
    _, _, engine = served(lock)
    with monkeypatch.context() as patch, pytest.raises(errors.StaleKv):
        patch.setattr(engine, "reset_prefix_cache", lambda: False)
        lock.generate("rollout").__enter__()
    engine.vllm_config = SimpleNamespace(model_config=SimpleNamespace(enable_sleep_mode=False))
    with pytest.raises(InputError, match="enable_sleep_mode"):
        lock.vacate()
    with lock.generate("rollout"):
        assert engine.calls[-2:] == ["load", "reset"]
