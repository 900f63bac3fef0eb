"""A `Placement` moves models between blocks, and the loop learns what it would have."""

import contextlib
import copy
import io

import pytest
import torch
from toys import KV, WEIGHTS, Engine, Ppo, Toy, Unmanaged, llama, same, train, with_lora

import shardlock
from shardlock import InputError, errors

IDS = torch.tensor([[1, 2, 3]])
# An update takes a little over five times the weights, and generation takes all there is.
TIGHT = 7 * WEIGHTS


def placement(gpu_memory, device="cpu", **options):
    return shardlock.Placement(gpu_memory, device=device, floor=0, **options)


def trainee(lock, name="actor", **options):
    model = Toy()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    lock.add(name, model, optimizer, **options)
    return model, optimizer


def moves(transitions):
    return [t for t in transitions if t.split()[0] in ("onload", "offload", "sleep", "wake")]


@pytest.mark.parametrize("budget", [TIGHT, 9 * WEIGHTS, 13 * WEIGHTS])
def test_a_driven_loop_learns_the_same_and_moves_the_plans_bytes(budget):
    plain, driven = Ppo(), Ppo()
    lock = driven.join(placement(budget), KV)
    for step in range(5):
        before = lock.moved_bytes
        plain.step(Unmanaged(plain))
        driven.step(lock)
        if step >= 2:
            assert lock.moved_bytes - before == lock.planned_bytes_per_step > 0
    assert driven.losses == plain.losses
    assert all(same(driven.models[name], plain.models[name]) for name in plain.models)


def test_nothing_moves_when_everything_fits(card):
    ppo = Ppo(device=card)
    lock = ppo.join(placement("1GiB", card), KV)
    for _ in range(3):
        ppo.step(lock)
    assert (lock.moved_bytes, lock.planned_bytes_per_step, moves(lock.transitions)) == (0, 0, [])
    assert ppo.engine.calls == ["load", "reset", "generate"] * 3


@pytest.mark.arithmetic
def test_a_trip_frees_the_storage_and_keeps_identity_ties_and_hooks(card):
    lock, model, ids = placement(None, card), Toy().to(card), IDS.to(card)
    twin, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters())
    lock.add("actor", model, optimizer)
    parameters, hooked = list(model.parameters()), []
    parameters[0].register_hook(hooked.append)
    with lock.update("actor"):
        train(model, optimizer, ids)
    train(twin, twin_optimizer := torch.optim.AdamW(twin.parameters()), ids)
    state = [entry["exp_avg"] for entry in optimizer.state.values()]
    storages = [tensor.untyped_storage() for tensor in [*parameters, *state, model.scale]]

    lock.vacate()
    assert [storage.nbytes() for storage in storages] == [0] * len(storages)
    assert same(model, twin) and parameters[0].device.type == "cpu"
    assert parameters[0].is_pinned() == (card == "cuda")
    buffer = parameters[0].data_ptr()

    with lock.update("actor"):
        train(model, optimizer, ids)
    train(twin, twin_optimizer, ids)
    lock.vacate()
    assert same(model, twin) and parameters[0].data_ptr() == buffer and len(hooked) == 2
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert model.head.weight is model.embed.weight


def test_a_frozen_model_leaves_for_free_unless_it_was_written():
    lock, ref = placement(None), Toy()
    lock.add("ref", ref)
    lock.vacate()
    for is_written, copies in [(False, 1), (True, 2)]:
        before = lock.moved_bytes
        with lock.forward("ref"), torch.no_grad():
            if is_written:
                ref.scale.fill_(3)
        lock.vacate()
        assert lock.moved_bytes - before == copies * WEIGHTS
    assert ref.scale.eq(3).all()


def test_tensors_that_trade_places_on_the_host_stay_traded(card):
    lock, ref = placement(None, card), Toy().to(card)
    lock.add("ref", ref)
    lock.vacate()
    first, second = (layer.weight for layer in ref.layers[:2])
    first.data, second.data = second.data, first.data
    expected = copy.deepcopy(ref)
    with lock.forward("ref"):
        pass
    lock.vacate()
    assert same(ref, expected)


def test_a_merge_and_an_unmerge_of_an_adapter_survive_their_trips():
    lock, model, twin = placement(None), with_lora(llama()), with_lora(llama())
    lock.add("actor", model)
    lock.vacate()
    for change in ("merge_adapter", "unmerge_adapter"):
        with lock.forward("actor"):
            getattr(model, change)()
        getattr(twin, change)()
        lock.vacate()
        assert same(model, twin)


def test_a_model_in_a_mapped_file_is_moved_too(tmp_path):
    torch.save(Toy().state_dict(), tmp_path / "toy.pt")
    lock, ref = placement(None), Toy(1)
    ref.load_state_dict(torch.load(tmp_path / "toy.pt", mmap=True), assign=True)
    lock.add("ref", ref)
    lock.vacate()
    with lock.forward("ref"):
        assert torch.equal(ref(IDS), Toy()(IDS))


@pytest.mark.gpu
def test_a_model_may_wait_on_the_host_and_its_offload_frees_the_card():
    lock, ref = placement(None, "cuda"), Toy()
    lock.add("ref", ref)
    before = torch.cuda.memory_allocated()
    with lock.forward("ref"):
        assert ref.scale.is_cuda and torch.cuda.memory_allocated() >= before + WEIGHTS
    lock.vacate()
    assert torch.cuda.memory_allocated() == before


def test_room_is_made_before_longer_responses_and_then_planned_for():
    lock = placement(10 * WEIGHTS)
    actor, optimizer = trainee(lock)
    lock.add("ref", ref := Toy())

    def step(tokens):
        ids = torch.ones(1, tokens, dtype=torch.long)
        with lock.forward("ref", tokens=tokens), torch.no_grad():
            ref(ids)
        with lock.update("actor", tokens=tokens):
            is_ref_away = "ref.weights" not in lock.holders().partition("the host")[0]
            train(actor, optimizer, ids)
        return is_ref_away

    assert [step(100) for _ in range(3)][-1] is False and lock.planned_bytes_per_step == 0
    assert step(160) is True
    assert step(160) is True and lock.planned_bytes_per_step == WEIGHTS


def test_work_that_cannot_fit_is_refused_with_its_holders():
    lock = placement(2 * WEIGHTS + 100)
    model, optimizer = trainee(lock)
    with pytest.raises(errors.GpuOverBudget, match="actor.weights"), lock.update("actor"):
        train(model, optimizer)
    assert same(model, Toy())


def test_a_host_budget_is_kept():
    ppo = Ppo()
    lock = ppo.join(placement(TIGHT, host_memory=WEIGHTS * 17 // 2), KV)
    for _ in range(3):
        ppo.step(lock)
    with pytest.raises(errors.Violation, match="over-budget"):
        ppo = Ppo()
        ppo.step(ppo.join(placement(TIGHT, host_memory=2 * WEIGHTS), KV))


@pytest.mark.parametrize("where", ["generate", "sync", "forward", "backward", "step", "move"])
def test_after_an_exception_the_loop_goes_on_as_if_it_had_not_been(where, monkeypatch):
    plain, driven = Ppo(), Ppo()
    lock = driven.join(placement(TIGHT), KV)
    for _ in range(2):
        plain.step(Unmanaged(plain))
        driven.step(lock)

    def fail(*_):
        raise KeyError(where)

    actor, optimizer = driven.models["actor"], driven.optimizers["actor"]
    with pytest.raises(KeyError, match=where), monkeypatch.context() as patch:
        if where == "sync":
            patch.setattr(driven.engine.model, "named_parameters", fail)
        elif where == "move":
            patch.setattr("shardlock._drive.link._queue", fail)
        elif where == "step":
            patch.setattr(optimizer, "_init_group", fail)
        with lock.generate("rollout"):
            assert where != "generate" or fail()
        with lock.forward("ref"):
            assert where != "forward" or fail()
        with lock.update("actor"):
            actor(IDS).sum().backward()
            assert where != "backward" or fail()
            optimizer.step()
    assert all(parameter.grad is None for parameter in actor.parameters())
    for _ in range(2):
        plain.step(Unmanaged(plain))
        driven.step(lock)
    assert driven.losses == plain.losses and same(actor, plain.models["actor"])


def test_a_step_that_fails_half_way_needs_a_checkpoint(monkeypatch):
    lock = placement(None)
    model, optimizer = trainee(lock)
    with pytest.raises(TypeError), lock.update("actor"), monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "addcdiv_", None)
        train(model, optimizer)
    with pytest.raises(errors.UndefinedWeights), lock.forward("actor"):
        pass
    with lock.resume("actor"):
        model.load_state_dict(Toy().state_dict())
    with lock.update("actor"):
        train(model, optimizer)


def test_running_out_of_memory_names_the_holders_and_the_next_try_gets_the_card():
    lock = placement(100 * WEIGHTS)
    trainee(lock)
    lock.add("ref", Toy())
    with pytest.raises(torch.OutOfMemoryError, match="actor.weights"), lock.forward("ref"):
        raise torch.OutOfMemoryError("CUDA out of memory")
    with lock.forward("ref"):
        assert moves(lock.transitions) == ["offload actor"]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate_across_blocks_and_trips(set_to_none):
    lock, twin = placement(None), Toy()
    model, optimizer = trainee(lock)
    twin_optimizer = torch.optim.AdamW(twin.parameters(), lr=1e-2)
    for micro_batch in range(4):
        with lock.update("actor"):
            for one, stepper in ((model, optimizer), (twin, twin_optimizer)):
                one(IDS + micro_batch).sum().backward()
                if micro_batch % 2:
                    stepper.step()
                    stepper.zero_grad(set_to_none)
        lock.vacate()
        assert ("actor.grads" in lock.holders()) == (micro_batch % 2 == 0)
    assert same(model, twin)


@pytest.mark.parametrize("clears", [True, False])
def test_an_optimizer_that_steps_less_often_keeps_its_gradients(clears):
    def run(lock):
        model = Toy()
        # The last layer is trained by neither.
        often, seldom = (
            torch.optim.SGD(part.parameters(), lr=0.01) for part in (model.layers[:2], model.embed)
        )
        if lock:
            lock.add("actor", model, [often, seldom])
        for batch in range(4):
            with lock.update("actor") if lock else contextlib.nullcontext():
                model(IDS + batch).square().mean().backward()
                for optimizer in [often, seldom] if batch % 2 else [often]:
                    optimizer.step()
                    if clears or not lock:
                        optimizer.zero_grad()
            if lock:
                lock.vacate()
                assert ("actor.grads" in lock.holders()) == (batch % 2 == 0)
        return model

    assert same(run(placement(None)), run(None))


def test_sparse_gradients_and_state_do_not_stop_a_move():
    lock, model = placement(None), torch.nn.Embedding(9, 4, sparse=True)
    twin = copy.deepcopy(model)
    steppers = [torch.optim.SGD(one.parameters(), momentum=0.9) for one in (model, twin)]
    lock.add("actor", model, steppers[0])
    for micro_batch in range(4):
        with lock.update("actor"):
            for one, stepper in zip((model, twin), steppers, strict=True):
                one(IDS + micro_batch).sum().backward()
                if micro_batch % 2:
                    stepper.step()
                    stepper.zero_grad()
        lock.vacate()
    assert same(model, twin)


def test_validation_saving_and_resuming_fit_between_steps():
    plain, driven = Ppo(), Ppo()
    lock = driven.join(placement(TIGHT), KV)
    actor, optimizer, file = driven.models["actor"], driven.optimizers["actor"], io.BytesIO()
    for _ in range(3):
        plain.step(Unmanaged(plain))
        driven.step(lock)
        with lock.validate("rollout"):
            assert same(driven.engine.model, actor)
        with lock.save("actor"):
            file.seek(0)
            torch.save([actor.state_dict(), optimizer.state_dict()], file)
        with lock.update("actor"):
            train(actor, optimizer)
        with lock.resume("actor"):
            file.seek(0)
            weights, state = torch.load(file)
            actor.load_state_dict(weights)
            optimizer.load_state_dict(state)
    assert driven.losses == plain.losses


def test_optimizer_state_that_is_loaded_between_blocks_is_moved_too():
    train(twin := Toy(), trained := torch.optim.AdamW(twin.parameters()))
    lock = placement(None)
    _, optimizer = trainee(lock)
    optimizer.load_state_dict(copy.deepcopy(trained.state_dict()))
    lock.vacate()
    assert moves(lock.transitions) == ["offload actor.weights", "offload actor.optimizer"]


def test_a_reference_is_refreshed_only_if_declared():
    lock, ref = placement(None), Toy(1)
    model, _ = trainee(lock)
    lock.add("ref", ref, refreshed=True)
    lock.add("teacher", Toy())
    lock.vacate()
    with lock.refresh("ref", source="actor"):
        for ours, theirs in zip(ref.parameters(), model.parameters(), strict=True):
            ours.data.copy_(theirs.data)
    lock.vacate()
    assert same(ref, model)
    with pytest.raises(errors.WrongRole), lock.refresh("teacher", source="actor"):
        pass


def test_only_the_adapter_of_a_lora_actor_is_copied_back():
    lock, model = placement(None), with_lora(llama())
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    lock.add("actor", model, optimizer := torch.optim.SGD(trained))
    lock.vacate()
    with lock.forward("actor", adapter="off"), model.disable_adapter():
        torch.testing.assert_close(model(IDS).logits, llama()(IDS).logits)
    with lock.update("actor"):
        train(model, optimizer)
    before = lock.moved_bytes
    lock.vacate()
    assert lock.moved_bytes - before == sum(parameter.nbytes for parameter in trained)


def test_misuse_is_named_and_leaves_the_placement_usable():
    lock, stray = placement(None), Toy()
    model, optimizer = trainee(lock)
    foreign = torch.optim.SGD(Toy().parameters())
    with torch.device("meta"):
        hollow = Toy()
    dora = with_lora(llama(), use_dora=True)
    lock.add("dora", dora, role="actor")
    for kind, message, call in [
        (InputError, "gpu_memory: the size 80 has no unit", lambda: placement("80")),
        (InputError, "gpu_memory", lambda: placement(-1)),
        (InputError, "needs `role=`", lambda: lock.add("policy", stray)),
        (InputError, "not a role", lambda: lock.add("policy", stray, role="actr")),
        (InputError, "taken", lambda: lock.add("actor", stray)),
        (InputError, "shares parameters with `actor`", lambda: lock.add("ref", model)),
        (InputError, "is on meta", lambda: lock.add("ref", hollow)),
        (InputError, "no adapter `x`", lambda: lock.add("ref", stray, adapters={"x": "ref"})),
        (InputError, "has no `sleep`", lambda: lock.add_engine("e", stray, serves="actor")),
        (InputError, "pass `kv=`", lambda: lock.add_engine("e", Engine(Toy()), serves="actor")),
        (InputError, "LoRA", lambda: lock.add_engine("e", Engine(Toy()), serves="dora", kv=0)),
        (InputError, "there are: actor", lock.forward("actr").__enter__),
        (InputError, "tokens", lock.forward("actor", tokens=-1).__enter__),
        (InputError, "without an optimizer", lock.update("dora").__enter__),
        (InputError, "inside `with lock.update", optimizer.step),
        (errors.StaleOptimizer, "critic", lambda: lock.add("critic", stray, foreign)),
        (errors.WrongRole, "frozen", lambda: trainee(lock, "ref")),
    ]:
        with pytest.raises(kind, match=message):
            call()
    with pytest.raises(InputError, match="do not nest"), lock.update("actor"):
        lock.vacate()
    with pytest.raises(errors.StepOrder), lock.update("actor"):
        optimizer.step()
    lock.vacate()
    with pytest.raises(errors.NotResident):
        model(IDS)
    with lock.update("actor"):
        optimizer.step(lambda: model(IDS).sum().backward())
    assert not same(model, stray)


@pytest.mark.parametrize("shared", ["weights", "offloaded weights", "a buffer"])
def test_models_that_share_memory_are_refused(card, shared):
    lock, actor = placement(None, card), Toy().to(card)
    lock.add("actor", actor)
    if shared == "offloaded weights":
        lock.vacate()
    ref = Toy(1).to(actor.scale.device)
    if shared == "a buffer":
        ref.scale = actor.scale[:]
    else:
        ref.load_state_dict(actor.state_dict(), assign=True)
    with pytest.raises(InputError, match="`ref` shares memory with `actor`"):
        lock.add("ref", ref)
    lock.add("ref", copy.deepcopy(ref))


@pytest.mark.gpu
def test_models_may_wait_on_the_host_in_the_same_memory():
    lock, state = placement(None, "cuda"), Toy().state_dict()
    models = {"ref": Toy(1), "teacher": Toy(2)}
    for name, model in models.items():
        model.load_state_dict(state, assign=True)
        lock.add(name, model)
    for name, model in models.items():
        with lock.forward(name):
            assert same(model, Toy())
        lock.vacate()


def test_a_copy_of_a_model_is_nobodys_business():
    lock = placement(None)
    model, _ = trainee(lock)
    lock.vacate()
    assert torch.equal(copy.deepcopy(model)(IDS), Toy()(IDS))


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora], ids=["full", "lora"])
def test_a_pretrained_actor_generates_for_itself_and_learns_the_same(tmp_path, wrap):
    llama().save_pretrained(tmp_path)

    def run(block):
        torch.manual_seed(0)
        actor, ref = (type(llama()).from_pretrained(tmp_path) for _ in range(2))
        # transformers renamed it after 5.17.
        kind = "activation" if hasattr(actor, "activation_checkpointing_enable") else "gradient"
        getattr(actor, f"{kind}_checkpointing_enable")()
        actor = wrap(actor)
        optimizer = torch.optim.AdamW(actor.parameters(), lr=1e-2)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
        if block is driven:
            lock.add("actor", actor, optimizer)
            lock.add("ref", ref)
        for _ in range(3):
            with block("generate", "actor"):
                ids = actor.eval().generate(input_ids=IDS, max_new_tokens=3, do_sample=True)
            with block("forward", "ref"), torch.inference_mode():
                target = ref(ids).logits
            with block("update", "actor"), torch.autocast("cpu"):
                (actor.train()(ids, use_cache=False).logits - target.clone()).mean().backward()
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        return actor

    def driven(verb, name):
        lock.vacate()
        return getattr(lock, verb)(name)

    lock = placement(None)
    assert same(run(driven), run(lambda *_: contextlib.nullcontext()))


@pytest.mark.parametrize("is_away", [False, True])
@pytest.mark.parametrize("name", ["ref", "critic"])
def test_a_graph_from_an_earlier_block_is_stopped_before_its_backward(name, is_away):
    lock = placement(None)
    model, _ = trainee(lock)
    lock.add(name, other := Toy(1))
    with lock.forward(name):
        target = other(IDS)
    if is_away:
        lock.vacate()
    kind = errors.WrongRole if name == "ref" else errors.NotResident
    is_refused = is_away or name == "ref"
    outcome = pytest.raises(kind, match=f"backward {name}")
    with outcome if is_refused else contextlib.nullcontext(), lock.update("actor"):
        (model(IDS) - target).sum().backward()
    assert (other.embed.weight.grad is None) == is_refused


def test_a_whole_model_can_be_pickled():
    lock, file = placement(None), io.BytesIO()
    model, _ = trainee(lock)
    with lock.save("actor"):
        torch.save(model, file)
    lock.vacate()
    assert b"shardlock._drive.hooks\n_ModuleHook" in file.getvalue(), "old pickles need this name"
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(IDS), Toy()(IDS))


def test_an_optimizer_whose_parameters_were_replaced_is_refused():
    lock = placement(None)
    model, _ = trainee(lock)
    with lock.resume("actor"):
        model.load_state_dict(Toy(1).state_dict(), assign=True)
    with pytest.raises(errors.StaleOptimizer), lock.update("actor"):
        pass


def test_values_after_the_critics_update_go_in_validate():
    ppo = Ppo()
    lock = ppo.join(shardlock.Placement(TIGHT, device="cpu"), KV)
    ppo.step(lock)
    with lock.validate("critic"), torch.no_grad():
        values = ppo.models["critic"](IDS)
    late = pytest.warns(RuntimeWarning, match="`critic` has been updated on this batch")
    with late, lock.forward("critic"), torch.no_grad():
        assert torch.equal(ppo.models["critic"](IDS), values)
    ppo.step(lock)
