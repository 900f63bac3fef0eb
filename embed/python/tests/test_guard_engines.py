"""What the guard makes of vLLM's calls, with a stand-in that only takes them."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from toys import llama, with_lora

import shardlock
from shardlock import errors

IDS = torch.tensor([[1, 2, 3]])


class Vllm:
    """As in vLLM, its methods call its workers through `collective_rpc`."""

    def __init__(self, model=None):
        self.model, self.failing = model, None

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        if method == self.failing:
            raise RuntimeError(method)

    def sleep(self, level=1):
        self.collective_rpc("sleep", kwargs={"level": level})

    def wake_up(self, tags=None):
        self.collective_rpc("wake_up", kwargs={"tags": tags})

    def start_weight_update(self):
        self.collective_rpc("start_weight_update")

    def start_draft_weight_update(self):
        self.collective_rpc("start_draft_weight_update")

    def update_weights(self, request=None):
        self.collective_rpc("update_weights")

    def finish_weight_update(self):
        self.collective_rpc("finish_weight_update")

    def add_lora(self, lora_request):
        self.collective_rpc("add_lora", args=(lora_request,))
        return True

    def remove_lora(self, lora_id):
        self.collective_rpc("remove_lora", args=(lora_id,))
        return True

    def load_weights(self, names):
        return set(names)

    def reset_prefix_cache(self):
        return True

    def generate(self, lora_request=None):
        pass


@pytest.fixture
def guard():
    with shardlock.Guard(device="cpu") as guard:
        yield guard


def watch(guard, actor, engine):
    """Returns a function that trains the actor for one step."""
    guard.watch("actor", actor)
    guard.watch_engine("rollout", engine, serves="actor")
    optimizer = torch.optim.SGD([it for it in actor.parameters() if it.requires_grad], lr=0.1)

    def step():
        actor(input_ids=IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize(
    ("calls", "error"),
    [
        (["start_weight_update", "update_weights"], errors.UndefinedWeights),
        (["start_weight_update", "finish_weight_update"], errors.StaleRollout),
        (
            ["start_draft_weight_update", "update_weights", "finish_weight_update"],
            errors.StaleRollout,
        ),
    ],
)
def test_only_a_finished_update_of_the_model_is_a_sync(guard, by_name, calls, error):
    def make(methods):
        for method in methods:
            if by_name:
                engine.collective_rpc(method)
            else:
                getattr(engine, method)()

    watch(guard, llama(), engine := Vllm())()
    make(calls)
    with pytest.raises(error):
        engine.generate()
    make(["start_weight_update", "update_weights", "finish_weight_update"])
    engine.generate()


def test_an_update_that_fails_to_finish_stops_generation(guard):
    watch(guard, llama(), engine := Vllm())()
    engine.failing = "finish_weight_update"
    engine.start_weight_update()
    engine.update_weights()
    with pytest.raises(RuntimeError):
        engine.finish_weight_update()
    with pytest.raises(errors.UndefinedWeights, match="not finished a weight update"):
        engine.generate()


def test_a_sleep_of_the_workers_drops_the_weights(guard):
    watch(guard, llama(), engine := Vllm())
    engine.collective_rpc("sleep", kwargs={"level": 2})
    with pytest.raises(errors.DoubleSleep, match="put to sleep by `collective_rpc`"):
        engine.wake_up()
    engine.collective_rpc("wake_up")
    with pytest.raises(errors.UndefinedWeights):
        engine.generate()
    engine.load_weights([])
    engine.generate()
    engine.sleep(level=2)
    engine.wake_up()
    assert guard.transitions.count("sleep rollout level=2") == 2


def test_a_sleep_of_the_workers_does_not_reset_the_prefix_cache(guard):
    watch(guard, llama(), engine := Vllm())
    engine.generate()
    engine.collective_rpc("sleep")
    engine.collective_rpc("wake_up")
    with pytest.raises(errors.StaleKv):
        engine.generate()
    engine.reset_prefix_cache()
    engine.generate()


@pytest.mark.parametrize("rest", [None, ["kv_cache"], ["kv_cache", "scheduling"]])
def test_a_wake_that_names_an_awake_part_wakes_nothing(rest):
    with shardlock.Guard(device="cpu", warn=["double-sleep"]) as guard:
        watch(guard, llama(), engine := Vllm())
        engine.sleep()
        engine.wake_up(["weights"])
        with pytest.warns(shardlock.ViolationWarning, match="`weights` awake already"):
            engine.wake_up(["weights", "kv_cache"])
        engine.wake_up([])
        with pytest.raises(errors.NotResident):
            engine.generate()
        engine.wake_up(rest)
        engine.generate()


def adapter(number, load_inplace=False):
    return SimpleNamespace(lora_int_id=number, load_inplace=load_inplace)


def generate(engine, request=None):
    engine.reset_prefix_cache()
    engine.generate(lora_request=request)


@pytest.mark.parametrize(
    "fault",
    [
        lambda engine: None,
        lambda engine: engine.add_lora(adapter(1)),
        lambda engine: engine.load_weights([]),
    ],
    ids=["no call", "an id that is held", "only the base"],
)
def test_an_adapter_that_the_engine_holds_is_not_loaded_again(guard, fault):
    step = watch(guard, with_lora(llama()), engine := Vllm())
    generate(engine, adapter(1))
    step()
    fault(engine)
    for request in (adapter(1), [None, adapter(1)]):
        with pytest.raises(errors.StaleRollout):
            generate(engine, request)


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("way", ["in place", "removed first", "new id", "evicted"])
def test_each_way_of_loading_an_adapter_is_a_sync(guard, way, level):
    engine = Vllm()
    engine.vllm_config = SimpleNamespace(lora_config=SimpleNamespace(max_cpu_loras=1))
    step = watch(guard, with_lora(llama()), engine)
    for count in range(4):
        number = {"new id": 1 + count, "evicted": 1 + count % 2}.get(way, 1)
        if way == "in place":  # As ms-swift does.
            engine.add_lora(adapter(1, load_inplace=True))
        elif way == "removed first":  # As verl does.
            engine.remove_lora(1)
            engine.add_lora(adapter(1))
        generate(engine, adapter(number))
        engine.sleep(level)
        step()
        engine.wake_up()
        if level == 2:
            engine.load_weights([])


def holding(names):
    """An engine whose model has parameters of these names."""
    root = nn.Module()
    for name in names:
        *words, last = name.split(".")
        module = root
        for word in words:
            if not hasattr(module, word):
                module.add_module(word, nn.Module())
            module = getattr(module, word)
        module.register_parameter(last, nn.Parameter(torch.zeros(1)))
    return Vllm(root)


def joined(model, prefix=""):
    """The names that vLLM gives a language model's parameters."""
    names = (prefix + name for name, _ in model.named_parameters())
    return {
        re.sub("(gate|up)_proj", "gate_up_proj", re.sub("[qkv]_proj", "qkv_proj", it))
        for it in names
    }


def assert_sync_needs(guard, actor, names, needed):
    step = watch(guard, actor, engine := holding(names))
    assert needed
    for name in sorted(needed):
        step()
        engine.load_weights(names - {name})
        with pytest.raises(errors.StaleRollout, match=f"left out `{name}`\n"):
            generate(engine)
        engine.load_weights(needed)
        generate(engine)
    step()
    engine.load_weights(needed)
    generate(engine)


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({"target_modules": ["q_proj"]}, "qkv_proj.weight"),
        ({"target_modules": ["o_proj"]}, "o_proj.weight"),
        ({"modules_to_save": ["input_layernorm"]}, ("qkv_proj.weight", "input_layernorm.weight")),
    ],
)
def test_a_merged_sync_needs_the_weights_under_the_adapter(guard, options, changed):
    names = joined(model := llama(attention_bias=True))
    needed = {name for name in names if name.endswith(changed)}
    assert_sync_needs(guard, with_lora(model, **options), names, needed)


def test_a_sync_with_the_adapter_needs_no_weights_under_it(guard):
    engine = holding(joined(llama()))
    watch(guard, with_lora(llama()), engine)()
    engine.load_weights(["model.norm.weight"])
    engine.add_lora(adapter(1))
    generate(engine, adapter(1))
    assert "sync actor rollout" in guard.transitions


def test_a_sync_of_a_vision_language_model_needs_what_is_trained(guard):
    transformers = pytest.importorskip("transformers")
    vision = transformers.CLIPVisionConfig(
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=32,
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama().config)
    actor = transformers.LlavaForConditionalGeneration(config)
    actor.model.vision_tower.requires_grad_(False)
    needed = joined(llama(), "language_model.") | {"multi_modal_projector.linear_1.weight"}
    frozen = {"vision_tower.vision_model.encoder.layers.0.self_attn.qkv_proj.weight"}
    assert_sync_needs(guard, actor, needed | frozen, needed)


def test_a_sync_needs_no_buffer_and_no_tower_that_the_actor_lacks(guard):
    needed = joined(actor := llama(), "language_model.")
    actor.model.layers[0].mlp.register_buffer("correction", torch.zeros(1))
    others = {"visual.proj.weight", "language_model.model.layers.0.mlp.router.correction"}
    assert_sync_needs(guard, actor, needed | others, needed)
