"""Each trainer here is ordinary PyTorch, with one flag that puts its bug in."""

import copy
import dataclasses
import inspect
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from toys import WEIGHTS, Engine, Toy, llama, same, shard, size_of, train, with_lora

import shardlock
from shardlock import InputError, errors

IDS = torch.tensor([[1, 2, 3]])


@pytest.fixture
def guard():
    with shardlock.Guard(device="cpu") as guard:
        yield guard


def start_engine_with_model_offloaded(model, mesh, bug):
    if not bug:
        shard(model, mesh=mesh)
    model.cpu()
    model.to("cuda")
    if bug:
        shard(model, mesh=mesh)


@pytest.mark.gpu
def test_reloading_the_unsharded_model(cuda_mesh):
    with shardlock.Guard() as guard:
        guard.watch("actor", model := Toy(), shards=2)
        with pytest.raises(errors.UnshardedReload, match="unsharded-reload: `onload actor"):
            start_engine_with_model_offloaded(model, cuda_mesh, bug=True)
        assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}

        start_engine_with_model_offloaded(model, cuda_mesh, bug=False)
        assert {parameter.device.type for parameter in model.parameters()} == {"cuda"}
        assert guard.transitions[1:] == ["shard actor", "offload actor", "onload actor host=drop"]


@pytest.mark.gpu
def test_placement_is_read_from_the_tensors():
    with shardlock.Guard(device="cuda") as guard:
        guard.watch("ref", model := Toy().cuda())
        assert model(IDS.cuda()).device.type == "cuda"
        model.layers[1].bias.data = model.layers[1].bias.data.cpu()
        with pytest.raises(errors.NotResident, match="`ref.weights` is on the host"):
            model(IDS.cuda())


@pytest.mark.gpu
def test_a_move_over_the_budget_names_the_holders():
    with shardlock.Guard(WEIGHTS * 3 // 2, device="cuda") as guard:
        guard.watch("actor", actor := Toy())
        guard.watch("ref", ref := Toy())
        actor.cuda()
        with pytest.raises(errors.GpuOverBudget, match="actor.weights, since `onload actor"):
            nn.Sequential(ref).to(device="cuda", dtype=torch.float32)
        assert ref.scale.device.type == "cpu"
        actor.cpu()
        assert ref.cuda().scale.device.type == "cuda"
        # A swap by hand is noticed in the wrong order, and is still within the budget.
        for model, device in [(ref, "cpu"), (actor, "cuda")]:
            for tensor in [*model.parameters(), *model.buffers()]:
                tensor.data = tensor.data.to(device)
        actor(IDS.cuda())
        assert guard.transitions[-2:] == ["offload ref", "onload actor host=drop"]


@pytest.mark.gpu
def test_an_optimizer_left_on_the_host():
    with shardlock.Guard() as guard:
        guard.watch("actor", model := Toy().cuda())
        train(model, optimizer := torch.optim.AdamW(model.parameters()), IDS.cuda())
        for state in optimizer.state.values():
            state["exp_avg"] = state["exp_avg"].cpu()
        with pytest.raises(errors.NotResident, match="actor.optimizer"):
            train(model, optimizer, IDS.cuda())


def build_and_train(model, mesh, bug):
    early = torch.optim.AdamW(model.parameters())
    shard(model, mesh=mesh)
    train(model, early if bug else torch.optim.AdamW(model.parameters()))


@pytest.mark.parametrize("shards", [1, 2])
def test_an_optimizer_built_before_sharding(cpu_mesh, guard, shards):
    guard.watch("actor", model := Toy(), shards=shards)
    with pytest.raises(errors.StaleOptimizer):
        build_and_train(model, cpu_mesh, bug=True)
    assert "step actor" not in guard.transitions

    guard.watch("critic", model := Toy(), shards=shards)
    build_and_train(model, cpu_mesh, bug=False)
    assert guard.transitions[-2:] == ["build-optimizer critic", "step critic"]


def test_an_optimizer_built_while_the_root_is_gathered(cpu_mesh, guard):
    guard.watch("actor", model := Toy(), shards=2)
    with torch.no_grad():
        shard(model, mesh=cpu_mesh)(IDS)
    with pytest.raises(errors.StaleOptimizer, match="reshard"):
        train(model, torch.optim.AdamW(model.parameters()))
    with torch.no_grad():
        model(IDS)
    model.reshard()
    train(model, torch.optim.AdamW(model.parameters()))


def test_an_optimizer_from_before_the_guard_may_be_pointed_at_new_parameters():
    model = Toy()
    optimizer = torch.optim.AdamW(model.parameters())
    with shardlock.Guard(device="cpu") as guard:
        guard.watch("actor", model)
        train(model, optimizer)
        model.load_state_dict(Toy(1).state_dict(), assign=True)
        with pytest.raises(errors.StaleOptimizer):
            train(model, optimizer)
        optimizer.param_groups[0]["params"] = list(model.parameters())
        train(model, optimizer)
    assert not same(model, Toy(1))


def test_weights_made_on_meta_must_be_tied_again(cpu_mesh, guard):
    with torch.device("meta"):
        model = Toy()
    guard.watch("actor", model, shards=2)
    for layer in model.layers:
        fully_shard(layer, mesh=cpu_mesh)
    model.to_empty(device="cpu")
    with pytest.raises(errors.BrokenTie):
        model(IDS)
    model.head.weight = model.embed.weight
    model(IDS)


def test_a_streamed_model_trains(cpu_mesh, guard):
    guard.watch("actor", model := Toy(), shards=2)
    shard(model, mesh=cpu_mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    train(model, torch.optim.AdamW(model.parameters()))
    assert guard.transitions[-1] == "step actor" and "the GPU" not in guard.holders()


@pytest.mark.parametrize("streamed", [False, True])
def test_a_rank_that_gets_its_weights_from_another(cpu_mesh, guard, streamed):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))
    guard.watch("actor", model, shards=2)
    options = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if streamed else {}
    fully_shard(model, mesh=cpu_mesh, **options).to_empty(device="cpu")
    train(model, torch.optim.AdamW(model.parameters()))
    assert guard.transitions[:2] == ["shard actor", "fill actor"]
    assert guard.transitions[-1] == "step actor"


@pytest.mark.parametrize("reduce_dtype", [None, torch.float64])
def test_accumulation_without_reduction_discards_nothing(cpu_mesh, guard, reduce_dtype):
    guard.watch("actor", model := Toy(), shards=2)
    shard(model, mesh=cpu_mesh, mp_policy=MixedPrecisionPolicy(torch.float32, reduce_dtype))
    optimizer = torch.optim.AdamW(model.parameters())

    def update(*reductions):
        for reduces in reductions:
            model.set_requires_gradient_sync(reduces)
            model(IDS).sum().backward()
            assert "actor.grads" in guard.holders()
        optimizer.step()
        optimizer.zero_grad()

    update(False, False, True)
    assert guard.transitions[-4:] == [*["backward actor defer"] * 2, "backward actor", "step actor"]
    with pytest.raises(errors.StepOrder, match="not been reduced"):
        update(True, False)


def test_one_backward_through_two_passes_discards_nothing(guard):
    guard.watch("actor", model := Toy())
    sum(output.sum() for output in [model(IDS), model(IDS)][::-1]).backward()
    model.zero_grad()
    model(IDS).sum().backward()
    backward = "backward actor"
    assert guard.transitions[-4:] == [backward, backward, "discard actor.grads", backward]


def distil(actor, ref, bug):
    optimizer = torch.optim.AdamW((ref if bug == "optimizer" else actor).parameters())
    with torch.set_grad_enabled(bug is not None):
        target = ref(IDS)
    (actor(IDS) - target).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("bug", ["optimizer", "gradients"])
def test_stepping_the_reference(guard, bug):
    guard.watch("actor", actor := Toy())
    guard.watch("ref", ref := Toy(1))
    with pytest.raises(errors.WrongRole, match="`ref` is frozen"):
        distil(actor, ref, bug)
    assert same(ref, Toy(1)) and all(parameter.grad is None for parameter in ref.parameters())

    distil(actor, ref, bug=None)
    assert same(ref, Toy(1)) and not same(actor, Toy())


def score_and_train(model, optimizer, bug):
    model.set_adapter("reward")
    with torch.no_grad():
        reward = model(IDS).logits.mean()
    if bug != "never switched back":
        model.set_adapter("default")
    loss = model(IDS).logits.mean() * reward
    if bug == "switched too soon":
        model.set_adapter("reward")
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize("bug", ["never switched back", "switched too soon"])
def test_gradients_through_a_reward_adapter(guard, bug):
    # The adapters come after the guard, as they do inside a trainer's constructor.
    guard.watch("actor", base := llama())
    model = with_lora(base, "reward")
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(errors.WrongAdapter, match="actor.reward"):
        score_and_train(model, optimizer, bug)
    assert all(parameter.grad is None for parameter in model.parameters())

    score_and_train(model, optimizer, bug=None)
    assert guard.transitions[-3:] == [
        "forward actor adapter=reward",
        "backward actor",
        "step actor",
    ]


def grpo(model, optimizer, engine, level, skipped=(), steps=2):
    for _ in range(steps):
        engine.generate(IDS)
        if level:
            engine.sleep(level=level)
        train(model, optimizer)
        if level:
            engine.wake_up(tags=["weights"])
        if "sync" not in skipped:
            for pair in model.named_parameters():
                engine.load_weights([pair])
        if "reset" not in skipped:
            engine.reset_prefix_cache()
        if level and "wake" not in skipped:
            engine.wake_up(tags=["kv_cache"])


def colocated(guard):
    model, engine = Toy(), Engine(Toy())
    guard.watch("actor", model)
    guard.watch_engine("rollout", engine, serves="actor")
    return model, torch.optim.AdamW(model.parameters()), engine


@pytest.mark.parametrize(
    ("level", "skipped", "kind"),
    [
        (1, "sync", errors.StaleRollout),
        (2, "sync", errors.UndefinedWeights),
        (0, "reset", errors.StaleKv),
        (1, "wake", errors.NotResident),
    ],
)
def test_generating_from_stale_or_dropped_weights(guard, level, skipped, kind):
    model, optimizer, engine = colocated(guard)
    grpo(model, optimizer, engine, level)
    assert engine.calls.count("generate") == 2
    with pytest.raises(kind):
        grpo(model, optimizer, engine, level, [skipped])
    assert engine.calls.count("generate") == 3


def test_a_sync_into_a_sleeping_engine_and_one_that_is_only_reported(guard):
    model, optimizer, engine = colocated(guard)
    engine.sleep(2)
    with pytest.raises(errors.NotResident):
        engine.load_weights(model.named_parameters())
    engine.wake_up()
    guard.declare("sync actor rollout")
    grpo(model, optimizer, engine, 2)


def test_a_sync_inside_a_call_on_the_workers_counts(guard):
    class Extended(Engine):
        def collective_rpc(self, method):
            method()

    model, engine = Toy(), Extended(Toy())
    guard.watch("actor", model)
    guard.watch_engine("rollout", engine, serves="actor")
    train(model, torch.optim.AdamW(model.parameters()))
    engine.collective_rpc(lambda: None)
    with pytest.raises(errors.StaleRollout):
        engine.generate(IDS)
    engine.collective_rpc(lambda: engine.load_weights(model.named_parameters()))
    engine.generate(IDS)


def test_the_cache_may_be_released_alone(guard):
    model, engine = Toy(), Engine(Toy())
    engine.release_kv_cache_memory = lambda: engine.sleeping.add("kv_cache")
    guard.watch("actor", model)
    guard.watch_engine("rollout", engine, serves="actor")
    engine.generate(IDS)
    engine.release_kv_cache_memory()
    train(model, torch.optim.AdamW(model.parameters()))
    engine.load_weights(model.named_parameters())
    with pytest.raises(errors.NotResident):
        engine.generate(IDS)
    engine.wake_up(["kv_cache"])
    engine.generate(IDS)


def test_a_sync_that_failed_half_way_does_not_count(guard):
    model, optimizer, engine = colocated(guard)
    engine.sleep(2)
    engine.wake_up()
    engine.load_weights([next(model.named_parameters())])
    with pytest.raises(KeyError):
        engine.load_weights([("unknown", IDS)])
    with pytest.raises(errors.UndefinedWeights):
        engine.generate(IDS)
    engine.load_weights(model.named_parameters())
    grpo(model, optimizer, engine, 2)


def test_reloading_the_checkpoint_over_a_sync(guard):
    model, optimizer, engine = colocated(guard)
    grpo(model, optimizer, engine, 2)
    engine.collective_rpc("reload_weights")
    with pytest.raises(errors.StaleRollout):
        engine.generate(IDS)


def test_only_the_named_rules_warn():
    with shardlock.Guard(device="cpu", warn=["double-sleep"]) as guard:
        _, _, engine = colocated(guard)
        engine.sleep()
        with pytest.warns(shardlock.ViolationWarning, match="double-sleep"):
            engine.sleep()
        with pytest.raises(errors.NotResident):
            engine.generate(IDS)


def test_warning_reports_a_breach_once_and_keeps_up():
    with shardlock.Guard(device="cpu", warn=True) as guard:
        model, optimizer, engine = colocated(guard)
        with pytest.warns(shardlock.ViolationWarning, match="stale-rollout") as caught:
            grpo(model, optimizer, engine, 1, ["sync"], steps=4)
    assert len(caught) == 1 and [found.rule for found in guard.violations] == ["stale-rollout"]
    assert engine.calls.count("generate") == guard.transitions.count("generate rollout") == 4


def test_running_out_of_memory_names_the_holders(guard):
    guard.watch("actor", model := Toy())
    model.head.forward = lambda _: torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match=r"(?s)when memory ran out.*actor\.weights"):
        model(IDS)


def test_removal_leaves_no_trace():
    model, engine = llama(), Engine(Toy())
    classes = [*type(model).__mro__, type(model.model), torch.optim.Optimizer]
    owners = [*classes, model, engine, torch.autograd]

    def surfaces():
        hooks = dict(inspect.getmodule(torch.optim.Optimizer)._global_optimizer_pre_hooks)
        cells = [cell.cell_contents for cell in fully_shard.__closure__]
        return [dict(vars(owner)) for owner in owners], hooks, cells

    torch.optim.SGD(model.parameters())  # PyTorch patches things of its own for the first one.
    before = surfaces()
    with shardlock.Guard(device="cpu") as guard:
        guard.watch("ref", copy.deepcopy(model))
        guard.watch("actor", model)
        guard.watch_engine("rollout", engine, serves="actor")
        assert surfaces() != before and b"shardlock" not in pickle.dumps(model)
        with pytest.raises(InputError, match="one guard at a time"):
            shardlock.Guard().install()
    assert surfaces() == before
    with pytest.raises(InputError, match="not installed"):
        guard.watch("critic", Toy())


def test_a_critic_may_run_after_its_step(guard):
    guard.watch("actor", Toy())
    guard.watch("critic", critic := Toy(1))
    guard.watch_engine("rollout", engine := Engine(Toy()), serves="actor")
    engine.generate(IDS)
    train(critic, torch.optim.AdamW(critic.parameters()))
    with torch.no_grad():
        critic(IDS)
    assert guard.transitions[-1] == "validate critic"


def test_a_guard_that_is_never_removed_explains_an_uncaught_error(guard, capsys):
    guard.watch("actor", model := Toy())
    sys.excepthook(MemoryError, MemoryError("in the loss"), None)
    assert "actor.weights" in capsys.readouterr().err and model is not None


def test_a_step_that_runs_out_of_memory_is_explained():
    class Greedy(torch.optim.SGD):
        def step(self):
            raise MemoryError

    with shardlock.Guard(device="cpu", announce=True) as guard:
        guard.watch("actor", model := Toy())
        with pytest.raises(MemoryError, match=r"(?s)`step actor`.*actor\.weights"):
            train(model, Greedy(model.parameters()))


def test_a_layer_that_is_replaced_leaves_the_optimizer_stale(guard):
    guard.watch("actor", model := Toy())
    optimizer = torch.optim.AdamW(model.parameters())
    old, model.layers[0] = model.layers[0], copy.deepcopy(model.layers[0])
    with pytest.raises(errors.StaleOptimizer):
        train(model, optimizer)
    assert old.weight.grad is None


def test_sizes_follow_casts_new_layers_and_unfreezing(guard):
    def held(part):
        guard.holders()
        return {who: size for who, size, _ in guard._judge.machine.holdings()[0]}[f"actor.{part}"]

    model = Toy()
    model.layers.requires_grad_(False)
    guard.watch("actor", model)
    model.double()
    assert held("weights") == 2 * WEIGHTS
    model.layers.append(nn.Linear(65, 65).double())
    assert held("weights") == size_of(model) > 2 * WEIGHTS
    train(model, optimizer := torch.optim.AdamW(model.parameters()))
    train(model.requires_grad_(), optimizer)
    model(IDS).sum().backward()
    assert held("grads") == sum(parameter.nbytes for parameter in model.parameters())


def test_a_model_that_is_compiled_later_is_still_watched(guard):
    guard.watch("ref", model := Toy())
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with pytest.raises(errors.WrongRole):
        compiled(IDS).sum().backward()


def test_a_backward_pass_is_seen_through_a_dataclass(guard):
    output = dataclasses.make_dataclass("Output", ["logits"])
    guard.watch("ref", model := Toy())
    model.head.register_forward_hook(lambda _, __, logits: output(logits))
    with pytest.raises(errors.WrongRole):
        model(IDS).logits.sum().backward()


def test_a_model_that_accelerate_offloads_may_run(guard):
    accelerate = pytest.importorskip("accelerate")
    guard.watch("ref", early := llama())
    accelerate.cpu_offload(early, "cpu")
    guard.watch("reward", late := accelerate.cpu_offload(llama(), "cpu"))
    with torch.no_grad():
        early(IDS), late(IDS)
    assert guard.transitions[-2:] == ["forward ref", "forward reward"]


def test_what_cannot_be_read_is_refused(guard):
    with pytest.raises(InputError, match="lazy parameters"):
        guard.watch("ref", nn.LazyLinear(1))
    with pytest.raises(InputError, match="TorchScript"):
        guard.watch("ref", torch.jit.trace(Toy(), IDS))


def test_emptying_a_trained_model_loses_its_updates(guard):
    model = Toy()
    guard.watch("actor", model)
    model.to_empty(device="cpu")
    train(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(errors.LostUpdate):
        model.to_empty(device="cpu")


def test_a_copy_of_a_watched_engine_acts_on_itself_and_is_not_watched(guard):
    actor, engine = Toy(), Engine(Toy())
    guard.watch("actor", actor)
    guard.watch_engine("rollout", engine, serves="actor")
    twin = copy.deepcopy(engine)
    twin.sleep()
    assert twin.is_sleeping() and not engine.is_sleeping()
    assert guard.transitions[-1] == "start rollout"


def test_an_engine_whose_requests_cannot_be_seen_gets_a_warning(guard):
    actor, engine = Toy(), Engine(Toy())
    engine.generate = None
    guard.watch("actor", actor)
    with pytest.warns(errors.UnwatchedWarning, match="generate rollout"):
        guard.watch_engine("rollout", engine, serves="actor")
    guard.declare("generate rollout")
    train(actor, torch.optim.SGD(actor.parameters()))
    with pytest.raises(errors.StaleRollout):
        guard.declare("generate rollout")
