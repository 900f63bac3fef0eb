"""A sync is complete, or it raises. tests/real_engines has the same with vLLM itself."""

import contextlib
import itertools

import pytest
import torch
from torch import nn
from toys import Engine, Toy, llama, same, train, with_lora

import shardlock
from shardlock import InputError, errors


def served(model, engine, **options):
    lock = shardlock.Placement(device="cpu")
    lock.add("actor", model)
    lock.add_engine("rollout", engine, serves="actor", kv=0, **options)
    return lock


def sync(lock):
    with lock.validate("rollout"):
        pass


class Opaque:
    """An engine whose model cannot be seen."""

    def sleep(self, level):
        pass

    def wake_up(self, tags):
        pass

    def load_weights(self, weights):
        self.received = dict(weights)


class Policy(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.trunk, self.head = model.model, model.lm_head
        self.value = nn.Linear(model.config.hidden_size, 1)


def untied(seed=0):
    model = llama(seed)
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    return model


@pytest.mark.parametrize("is_users", [False, True])
def test_a_parameter_that_a_loader_skips_is_named_and_keeps_its_value(is_users):
    engine = Engine(Toy(1))
    load = engine.load_weights

    def skipping(weights):
        load(pair for pair in weights if pair[0] != "layers.2.bias")

    if not is_users:
        engine.load_weights = skipping
    lock = served(Toy(), engine, load_weights=skipping if is_users else None)
    with pytest.raises(errors.UndefinedWeights, match="nothing has filled `layers.2.bias`\n"):
        sync(lock)
    assert torch.equal(engine.model.layers[2].bias, Toy(1).layers[2].bias)


def with_buffer(value):
    model = Toy()
    model.register_buffer("table", value)
    return model


def load_parameters(engine):
    own = dict(engine.model.named_parameters())
    return lambda weights: [own[name].copy_(it) for name, it in weights if name in own]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_a_buffer_that_a_loader_skips_is_named_once_it_differs(dtype):
    model, engine = (with_buffer(torch.ones(3, dtype=dtype)) for _ in range(2))
    engine = Engine(engine)
    sync(lock := served(model, engine, load_weights=load_parameters(engine)))
    model.table[2] = 0
    with pytest.raises(errors.UndefinedWeights, match="nothing has filled `table`\n"):
        sync(lock)
    assert engine.model.table.eq(1).all()


def test_a_loader_may_skip_a_constant_that_is_only_rounded():
    engine = Engine(with_buffer(third := torch.tensor(1 / 3)))
    sync(served(with_buffer(third.bfloat16()), engine, load_weights=load_parameters(engine)))


def test_a_loader_may_keep_a_buffer_in_a_form_of_its_own():
    engine = Engine(with_buffer(torch.tensor(0.5)))

    def load(weights):
        load_parameters(engine)((sent := dict(weights)).items())
        engine.model.table.copy_(1 / sent["table"])

    sync(served(with_buffer(torch.tensor(2.0)), engine, load_weights=load))


def test_a_loader_that_writes_nothing_to_the_engines_model_gives_a_warning():
    engine = Engine(Toy(1))

    def load(weights):
        engine.model.load_state_dict({f"model.{name}": it for name, it in weights}, strict=False)

    with pytest.warns(RuntimeWarning, match="has written none of the parameters") as caught:
        sync(served(Toy(), engine, load_weights=load))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("by_assignment", [False, True])
def test_a_loader_that_keeps_its_tensors_does_not_share_the_actors_memory(by_assignment, fails):
    model, engine = nn.BatchNorm1d(3), Engine(nn.BatchNorm1d(3))

    def load(weights):
        if by_assignment:
            engine.model.load_state_dict(dict(weights), assign=True)
        for name, tensor in weights:
            getattr(engine.model, name).data = tensor
        if fails:
            raise OSError

    with pytest.raises(OSError) if fails else contextlib.nullcontext():
        sync(served(model, engine, load_weights=load))
    assert same(engine.model, model)
    engine.sleep(level=2)
    engine.model.running_mean.fill_(7)
    assert same(model, nn.BatchNorm1d(3))


def test_memory_that_an_engine_shares_on_purpose_stays_shared():
    model, engine = Toy(), Engine(Toy(1))
    engine.model.embed.weight.data = model.embed.weight.data
    sync(served(model, engine))
    assert engine.model.embed.weight.data_ptr() == model.embed.weight.data_ptr()


def test_a_loader_that_stops_early_raises_where_the_model_cannot_be_seen():
    lock = served(Toy(), Opaque(), load_weights=lambda weights: list(itertools.islice(weights, 6)))
    with pytest.raises(errors.UndefinedWeights, match="before reading `layers.2.bias`\n"):
        sync(lock)


def test_an_actor_that_has_diverged_to_nan_is_not_taken_for_a_missed_parameter():
    model, engine = Toy(), Engine(Toy(1))
    model.embed.weight.data.fill_(torch.nan)
    sync(served(model, engine))
    assert engine.model.embed.weight.isnan().all()


def test_a_head_beside_the_trunk_is_sent_and_a_value_head_is_not():
    model, engine = untied(), Opaque()
    sync(served(Policy(model), engine))
    torch.testing.assert_close(engine.received, dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [lambda it: it, Policy, lambda it: it.model])
def test_an_engine_that_holds_a_module_gets_that_modules_names(shape):
    model, engine = untied(), Engine(shape(untied(1)))
    sync(served(policy := Policy(model), engine, verify=True))
    assert same(engine.model, policy if shape is Policy else shape(model))


def test_an_adapter_that_comes_or_goes_after_the_engine_is_followed():
    peft = pytest.importorskip("peft")
    lock = served(model := llama(), engine := Engine(llama(1)))
    ids = torch.tensor([[1, 2, 3]])
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
    for change in (lambda: None, tuned.merge_and_unload):
        change()
        with lock.validate("rollout"):
            served_logits = engine.model(ids).logits
        with lock.forward("actor"):
            torch.testing.assert_close(served_logits, model(ids).logits)
    assert not same(engine.model, llama())


def scale_down(model):
    for layer in model.modules():
        if hasattr(type(layer), "scale_layer"):
            layer.scale_layer(0.5)


def assert_serves(lock, engine, model):
    ids = torch.tensor([[1, 2, 3]])
    with lock.validate("rollout"):
        served_logits = engine.model(ids).logits
    with lock.save("actor"):
        torch.testing.assert_close(served_logits, model(ids).logits)


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda it: it.base_model.set_adapter(["default", "sft"]), {}),
        (lambda it: it.set_adapter("sft"), {"modules_to_save": ["norm"]}),
        (lambda it: it.base_model.disable_adapter_layers(), {"modules_to_save": ["norm"]}),
        (scale_down, {}),
    ],
)
def test_an_engine_gets_the_adapters_that_the_actor_computes_with(change, options, is_merged):
    model = with_lora(llama(), "sft", target_modules=["v_proj"], **options)
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.data.normal_()
    lock = served(model, engine := Engine(llama(1)))
    if is_merged:
        model.merge_adapter()
    assert_serves(lock, engine, model)
    change(model)
    assert_serves(lock, engine, model)


def test_a_second_active_adapter_that_cannot_be_merged_is_refused():
    peft = pytest.importorskip("peft")
    model = with_lora(llama())
    model.add_adapter("dora", peft.LoraConfig(r=2, target_modules=["v_proj"], use_dora=True))
    sync(lock := served(model, Engine(llama(1))))
    model.base_model.set_adapter(["default", "dora"])
    with pytest.raises(InputError, match="only plain LoRA"):
        sync(lock)


def test_an_adapter_that_a_forward_block_left_active_is_not_served():
    model = with_lora(llama(), "ref", target_modules=["v_proj"])
    lock = served(model, engine := Engine(llama(1)))
    with lock.forward("actor", adapter="ref"):
        model.set_adapter("ref")
    with pytest.warns(RuntimeWarning, match="gets the adapter `default`"):
        sync(lock)
    model.set_adapter("default")
    assert_serves(lock, engine, model)
    assert engine.calls.count("load") == 1
    model.set_adapter("ref")
    assert_serves(lock, engine, model)


def test_virtual_tokens_are_refused():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(InputError, match="virtual tokens"):
        served(peft.get_peft_model(llama(), config), Engine(llama(1)))


def mixtral(seed=0):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_local_experts": 3, "vocab_size": 9}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(num_hidden_layers=2, **sizes, **heads)
    return transformers.MixtralForCausalLM(config)


@pytest.mark.parametrize("wrap", [lambda it: it, Policy])
def test_a_loader_gets_what_save_pretrained_writes(tmp_path, wrap):
    model, engine = mixtral(), Opaque()
    model.save_pretrained(tmp_path)
    saved = pytest.importorskip("safetensors.torch").load_file(tmp_path / "model.safetensors")
    assert saved.keys() != model.state_dict().keys()
    sync(served(wrap(model), engine))
    torch.testing.assert_close(engine.received, saved, rtol=0, atol=0)


def test_an_engine_that_holds_the_actors_class_gets_its_names_in_memory():
    sync(served(model := mixtral(), engine := Engine(mixtral(1))))
    assert same(engine.model, model)


@pytest.mark.parametrize("spoil", [lambda it: it + 1e-3, lambda it: it.T, lambda it: it.flip(0)])
def test_verify_notices_a_loader_that_changes_values_or_their_order(spoil):
    engine = Engine(Toy(1))

    def load(weights):
        engine.load_weights((n, spoil(it) if n == "layers.1.weight" else it) for n, it in weights)

    with pytest.raises(errors.StaleRollout, match="look at `layers.1.weight`\n"):
        sync(served(Toy(), engine, load_weights=load, verify=True))


def lazy_loader(weights):
    yield from weights


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"sleep": lambda: None}, {}, r"`sleep` of `rollout` cannot be called with \(level=\)"),
        ({"wake_up": lambda: None}, {}, r"cannot be called with \(tags=\)"),
        ({"load_weights": None}, {}, "pass `load_weights=`"),
        ({"load_weights": lazy_loader}, {}, "is a generator"),
        ({}, {"load_weights": lazy_loader}, "is a generator"),
        ({}, {"load_weights": "load_weights"}, "is not callable"),
        ({}, {"verify": True}, "its model is out of reach"),
        ({}, {"loop": "main"}, "must be an asyncio event loop"),
    ],
)
def test_what_cannot_be_called_is_refused_when_it_is_added(changes, options, message):
    vars(engine := Opaque()).update(changes)
    with pytest.raises(InputError, match=message):
        served(Toy(), engine, **options)


@pytest.mark.parametrize("is_vacated", [False, True])
def test_an_engine_that_the_trainer_put_to_sleep_is_woken_and_synced(is_vacated):
    lock = served(Toy(), engine := Engine(Toy(1)), weights="1MiB")
    for _ in range(2):
        with lock.validate("rollout"):
            assert not engine.is_sleeping() and same(engine.model, Toy())
            engine.sleep(level=2)
        if is_vacated:
            lock.vacate()


def test_verify_notices_a_sleep_that_the_engine_does_not_tell_of():
    sync(lock := served(Toy(), engine := Engine(Toy(1)), verify=True))
    engine.sleep(level=2)
    engine.wake_up()
    with pytest.raises(errors.StaleRollout):
        sync(lock)


def test_a_guard_beside_a_placement_stops_generation_outside_a_block():
    model, engine, ids = Toy(), Engine(Toy(1)), torch.tensor([[1, 2]])
    lock = shardlock.Placement(device="cpu")
    lock.add("actor", model, optimizer := torch.optim.SGD(model.parameters()))
    lock.add_engine("rollout", engine, serves="actor", kv=1)
    with shardlock.Guard(device="cpu") as guard:
        guard.watch("actor", model)
        guard.watch_engine("rollout", engine, serves="actor", kv=1)
        for _ in range(2):
            with lock.generate("rollout"):
                engine.generate(ids)
            with lock.update("actor"):
                train(model, optimizer)
        with pytest.raises(errors.StaleRollout):
            engine.generate(ids)


def test_a_block_still_decorates_a_function():
    lock = served(Toy(), Engine(Toy(1)))
    nothing = lock.validate("rollout")(lambda: None)
    nothing(), nothing()
    assert lock.transitions.count("validate rollout") == 2
