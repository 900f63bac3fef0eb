"""`Placement` and `Guard` with a real vLLM whose worker is in this process."""

import on_vllm  # isort: skip

import types

import peft
import pytest
import torch
import transformers
from on_vllm import Policy, build, generate, learn, model_of, optimizer_of, save, start, weights_of
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as experts
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

import shardlock
from shardlock import InputError, errors
from shardlock._guard.engine_names import trained_among

# Room for the engine, or for the actor's training, but not for both.
TIGHT = "5MiB"
FOUR = {"num_local_experts": 4, "num_experts_per_tok": 2}
SMALL = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
MIXTURES = {
    "qwen3_moe": {"num_experts": 4, **SMALL},
    "qwen2_moe": {"num_experts": 4, "shared_expert_intermediate_size": 32, **SMALL},
    "mixtral": FOUR,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": FOUR,
    "phimoe": FOUR,
    "gpt_oss": {"head_dim": 32, **FOUR},
    "minimax_m2": {
        "head_dim": 32,
        "rotary_dim": 32,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        **FOUR,
    },
    "glm4_moe": {"n_routed_experts": 4, "first_k_dense_replace": 1, "head_dim": 32, **SMALL},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 64},
}


@pytest.fixture(scope="module", autouse=True)
def as_on_an_h100():
    """vLLM repacks the experts for the kernel that it picks there. Only that kernel is not built."""

    def repack(method, layer):
        method.unquantized_backend = UnquantizedMoeBackend.FLASHINFER_CUTEDSL
        method.moe_kernel = types.SimpleNamespace()
        method._setup_kernel(layer=layer, w13=layer.w13_weight, w2=layer.w2_weight)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(experts.UnquantizedFusedMoEMethod, "process_weights_after_loading", repack)
        yield


@pytest.fixture(scope="module", autouse=True)
def first_engine(as_on_an_h100):
    """A mixture of experts, which has to be the first."""
    return start(save(mixture("qwen3_moe")))


@pytest.fixture(scope="module")
def dense_engines():
    return {tied: start(save(build("qwen2", tie_word_embeddings=tied))) for tied in (False, True)}


@pytest.fixture
def llm(dense_engines):
    """Awake, with the weights of `build("qwen2")`."""
    engine = dense_engines[False]
    engine.wake_up()
    engine.collective_rpc("reload_weights")
    engine.reset_prefix_cache()
    return engine


def mixture(family, seed=0):
    model = build(family, seed, **MIXTURES[family])
    for tensor in model.state_dict().values():  # Many start as all zeros or all ones.
        tensor.normal_()
    return model


def placed(model, engine, optimizer=None, budget=TIGHT, **options):
    lock = shardlock.Placement(budget)
    lock.add("actor", model, optimizer)
    lock.add_engine("rollout", engine, serves="actor", **options)
    return lock


def sync(lock):
    with lock.validate("rollout"):
        pass


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))


def with_value_attribute(model):
    model.v_head = nn.Linear(on_vllm.SIZES["hidden_size"], 1)
    return model


def grpo(model, engine, steps=3):
    optimizer = optimizer_of(model)
    lock = placed(model, engine, optimizer, verify=True)
    for _ in range(steps):
        with lock.generate("rollout"):
            outputs = generate(engine)
        with lock.update("actor"):
            learn(model, optimizer, outputs)
    assert lock.transitions.count("sync actor rollout") == steps
    assert "sleep rollout level=2" in lock.transitions


@pytest.mark.parametrize(
    ("tied", "wrap"),
    [
        (True, lambda model: model),
        (False, lambda model: model),
        (False, Policy),
        (True, Policy),
        (False, with_value_attribute),
        (False, with_lora),
    ],
    ids=["tied", "untied", "heads beside", "tied heads beside", "value head inside", "lora"],
)
def test_the_engines_log_probs_are_the_actors_after_every_sync(dense_engines, tied, wrap):
    grpo(wrap(build("qwen2", seed=1, tie_word_embeddings=tied)), dense_engines[tied])


@pytest.mark.parametrize(("family", "sizes"), [("gpt_neox", {}), ("gemma3_text", {"head_dim": 32})])
def test_other_dense_families(family, sizes):
    grpo(build(family, seed=1, **sizes), start(save(build(family, **sizes))))


@pytest.mark.parametrize("family", MIXTURES)
def test_a_mixture_of_experts_is_as_if_freshly_loaded(family):
    model = mixture(family, seed=1)
    engine = start(path := save(model))
    fresh = weights_of(engine)
    for actor in (model, transformers.AutoModelForCausalLM.from_pretrained(path)):
        lock = placed(actor, engine, budget=None, verify=True)
        lock.vacate()
        assert all(it.isnan().all() for it in model_of(engine).parameters())
        sync(lock)
        torch.testing.assert_close(weights_of(engine), fresh, rtol=0, atol=0)
    with shardlock.Guard() as guard:  # It takes what this family's loader reports for a whole sync.
        guard.watch("actor", actor := mixture(family))
        guard.watch_engine("rollout", engine, serves="actor", dummy=True)
        model_of(engine).load_weights(load_file(f"{path}/model.safetensors").items())
        engine.generate([])
    names = dict(model_of(engine).named_parameters())
    frozen = names.keys() - trained_among(names, actor, merges=True)
    assert all(name.endswith(("e_score_correction_bias", "_scale")) for name in frozen)


def test_a_sharded_mixture_with_an_adapter_is_as_its_merged_checkpoint():
    def tuned():
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(mixture("mixtral"), config)

    engine = start(save(tuned().merge_and_unload()))
    fresh, model = weights_of(engine), tuned()
    for layer in model.get_base_model().model.layers:
        fully_shard(layer)
    lock = placed(fully_shard(model), engine, budget=None, verify=True)
    lock.vacate()
    sync(lock)
    torch.testing.assert_close(weights_of(engine), fresh, rtol=0, atol=0)


def test_the_experts_are_indeed_repacked(first_engine):
    def synced(**options):
        sync(placed(mixture("qwen3_moe"), first_engine, budget=None, **options))
        return model_of(first_engine).model.layers[0].mlp.experts.routed_experts.w13_weight.clone()

    assert not torch.equal(synced(), synced(load_weights=model_of(first_engine).load_weights))


@pytest.mark.parametrize(
    ("path", "unfilled"),
    [
        ("lm_head.weight", "lm_head.weight"),
        ("model.layers.1.self_attn.k_proj.weight", "layers.1.self_attn.qkv_proj.weight"),
        ("model.layers.0.mlp.up_proj.weight", "layers.0.mlp.gate_up_proj.weight"),
        ("model.layers.0.self_attn.v_proj.bias", "layers.0.self_attn.qkv_proj.bias"),
    ],
)
def test_a_sync_that_leaves_anything_unfilled_raises(llm, path, unfilled):
    model = build("qwen2")
    owner, _, key = path.rpartition(".")
    setattr(model.get_submodule(owner), key, None)
    lock = placed(model, llm)
    for _ in range(2):
        with pytest.raises(errors.UndefinedWeights, match=f"filled `[^`]*{unfilled}`\n"):
            sync(lock)


def test_a_sync_that_lacks_an_expert_raises(first_engine):
    model = mixture("qwen3_moe")
    layer = model.model.layers[1].mlp.experts
    layer.gate_up_proj = nn.Parameter(layer.gate_up_proj[:3].clone())
    with pytest.raises(errors.UndefinedWeights, match=r"layers\.1\.\S*w13_weight"):
        sync(placed(model, first_engine, budget=None))


def test_a_loader_of_the_users_own_is_checked_too(llm):
    def without_head(weights):
        model_of(llm).load_weights(it for it in weights if it[0] != "lm_head.weight")

    with pytest.raises(errors.UndefinedWeights, match="lm_head.weight"):
        sync(placed(build("qwen2"), llm, load_weights=without_head))


def test_a_reload_that_fails_half_way_leaves_nothing_for_the_next(llm):
    model = build("qwen2", seed=1)
    model.model.layers[0].self_attn.k_proj.stray = nn.Parameter(torch.ones(1))
    with pytest.raises(AttributeError, match="QKVParallelLinear"):
        sync(placed(model, llm))
    grpo(build("qwen2", seed=2), llm, steps=2)


def test_an_engine_that_ties_what_the_actor_does_not_is_refused(dense_engines):
    with pytest.raises(InputError, match="one tensor in the engine, and two in `actor`"):
        placed(build("qwen2"), dense_engines[True])


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.self_attn.qkv_proj.weight"])
def test_verify_notices_one_changed_bit(llm, name):
    lock = placed(build("qwen2"), llm, verify=True)
    sync(lock)
    model_of(llm).get_parameter(name).data.view(torch.int32).view(-1)[5] ^= 1
    with pytest.raises(errors.StaleRollout, match=r"look at `model\.(norm|layers\.1)\."):
        sync(lock)
    sync(lock)


def test_verify_rounds_as_an_engine_of_less_precision_does():
    model = build("qwen2")
    lock = placed(model, engine := start(save(model), dtype="bfloat16"), verify=True)
    sync(lock)
    assert torch.equal(model_of(engine).lm_head.weight, model.lm_head.weight.bfloat16())


def guarded_step(model, engine, level, load):
    with shardlock.Guard() as guard:
        guard.watch("actor", model)
        guard.watch_engine("rollout", engine, serves="actor")
        optimizer = optimizer_of(model)
        outputs = generate(engine)
        engine.sleep(level=level)
        learn(model, optimizer, outputs)
        engine.wake_up(tags=["weights"])
        load([(name, it.detach()) for name, it in model.named_parameters()])
        engine.wake_up(tags=["kv_cache"])
        learn(model, optimizer, generate(engine))


@pytest.fixture(params=["one by one", "reload_weights"])
def loader(request, llm):
    def one_by_one(weights):
        for pair in weights:
            model_of(llm).load_weights([pair])

    def reload(weights):
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})

    return one_by_one if request.param == "one by one" else reload


@pytest.mark.parametrize(
    ("level", "error"), [(1, errors.StaleRollout), (2, errors.UndefinedWeights)]
)
def test_the_guard_stops_a_trainer_that_loads_only_some_weights(llm, loader, level, error):
    with pytest.raises(error, match="left out `lm_head.weight`"):
        guarded_step(build("qwen2"), llm, level, lambda weights: loader(weights[:-1]))


@pytest.mark.parametrize("level", [1, 2])
def test_the_guard_passes_a_whole_sync(llm, loader, level):
    guarded_step(build("qwen2"), llm, level, loader)


def test_frozen_weights_need_loading_only_after_they_were_dropped(llm, loader):
    def step(level):
        model = build("qwen2")
        model.lm_head.requires_grad_(False)
        guarded_step(model, llm, level, lambda weights: loader(weights[:-1]))

    step(level=1)
    llm.collective_rpc("reload_weights")
    llm.reset_prefix_cache()
    with pytest.raises(errors.UndefinedWeights, match="left out `lm_head.weight`"):
        step(level=2)


def test_the_guard_knows_that_a_reload_from_disk_is_no_sync(llm):
    with pytest.raises(errors.StaleRollout):
        guarded_step(build("qwen2"), llm, 2, lambda _: llm.collective_rpc("reload_weights"))


def test_the_guard_knows_which_wakes_are_ignored(llm):
    with shardlock.Guard(warn=["double-sleep"]) as guard:
        guard.watch("actor", build("qwen2"))
        guard.watch_engine("rollout", llm, serves="actor")
        llm.sleep(level=1)
        llm.wake_up(tags=["weights"])
        with pytest.warns(shardlock.ViolationWarning, match="ignore the whole call"):
            llm.wake_up(tags=["weights", "kv_cache"])
        llm.wake_up(tags=[])
        assert llm.llm_engine.model_executor.sleeping_tags == {"kv_cache"}
        with pytest.raises(errors.NotResident):
            generate(llm)
        llm.wake_up()
        llm.collective_rpc("sleep", kwargs={"level": 2})
        llm.collective_rpc("wake_up")
        with pytest.raises(errors.UndefinedWeights):
            generate(llm)


@pytest.mark.parametrize("woken", [None, ["weights"], ["kv_cache"], ["weights", "kv_cache"]])
def test_a_sleep_and_a_wake_that_the_trainer_makes_itself_are_made_good(llm, woken):
    sync(lock := placed(build("qwen2", seed=1), llm))
    expected = weights_of(llm)
    llm.sleep(level=2)
    if woken:
        lock.vacate()
        llm.wake_up(tags=woken)
    with lock.validate("rollout"):
        assert not llm.llm_engine.is_sleeping()
        torch.testing.assert_close(weights_of(llm), expected, rtol=0, atol=0)
