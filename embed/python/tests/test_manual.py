"""The Python of README.md and docs/python.md, on toys. `.ci/manual.py` finds each block here."""

from types import SimpleNamespace

import pytest
import torch
from toys import Engine, Toy, same, train

import shardlock
from shardlock import errors

IDS = torch.tensor([[1, 2, 3]])
MODEL, STEPS = "Qwen/Qwen2.5-0.5B", 3


@pytest.fixture(autouse=True)
def a_users_folder(request, tmp_path, monkeypatch):
    """On a machine with no GPU, since the toys and their batches stay on the CPU."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run_grpo.sh").write_text(
        f"trl grpo --num_processes 8 --per_device_train_batch_size 1 --model_name_or_path {MODEL} "
        "--use_vllm --vllm_max_model_length 2048"
    )
    (tmp_path / "job.toml").write_text(
        f'cluster = {{ gpus = 4, gpu_memory = "80GiB" }}\nmodels.actor.source = "{MODEL}"'
    )


def vllm():
    """An engine whose worker is in this process, so that its sizes are found."""
    llm = Engine(Toy(9))
    runner = SimpleNamespace(model=llm.model, kv_caches=[torch.zeros(1024)])
    executor = SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner))
    llm.llm_engine = SimpleNamespace(model_executor=executor)
    return llm


def test_the_readme():
    model, llm = Toy(), vllm()
    optimizer = torch.optim.AdamW(model.parameters())

    lock = shardlock.Placement(gpu_memory="80GiB")
    lock.add("actor", model, optimizer)
    lock.add_engine("rollout", llm, serves="actor")

    with lock.generate("rollout"):  # wakes, syncs and offloads only what must move
        assert same(llm.model, model)
    with lock.update("actor"):
        train(model, optimizer, IDS)

    assert "step actor" in lock.transitions


def test_placement():
    model, ref, llm = Toy(), Toy(1), vllm()
    optimizer = torch.optim.AdamW(model.parameters())
    data, collate, loss = [IDS] * STEPS, torch.clone, torch.nn.functional.mse_loss

    lock = shardlock.Placement(gpu_memory="80GiB")
    lock.add("actor", model, optimizer)
    lock.add("ref", ref)
    lock.add_engine("rollout", llm, serves="actor")

    for prompts in data:
        with lock.generate("rollout"):  # wakes, syncs and offloads only what must move
            batch = collate(llm.generate(prompts))
        with lock.forward("ref", tokens=batch.numel()), torch.no_grad():
            reference = ref(batch)
        with lock.update("actor", tokens=batch.numel()):
            loss(model(batch), reference).backward()
            optimizer.step()

    assert lock.transitions.count("step actor") == llm.calls.count("load") == STEPS


class Trainer:
    """It knows nothing of shardlock."""

    def __init__(self, model, ref, llm):
        self.model, self.ref, self.llm = model, ref, llm

    def train(self):
        optimizer = torch.optim.AdamW(self.model.parameters())
        for _ in range(STEPS):
            self.llm.load_weights(self.model.named_parameters())
            self.llm.reset_prefix_cache()
            batch = self.llm.generate(IDS)
            with torch.no_grad():
                self.ref(batch)
            train(self.model, optimizer, batch)


def test_guard():
    model, ref, llm, world_size = Toy(), Toy(), vllm(), 1

    with shardlock.Guard(gpu_memory="80GiB", journal="run/job.journal") as guard:
        guard.watch("actor", model, shards=world_size)  # before it is moved or sharded
        guard.watch("ref", ref)
        guard.watch_engine("rollout", llm, serves="actor")
        Trainer(model, ref, llm).train()  # unchanged

    assert guard.transitions.count("step actor") == STEPS
    assert shardlock.replay("run").verdict == "ok"


BREACH = """\
unsharded-reload: `onload actor host=drop`: `actor` is not sharded yet, so all of it would land on each GPU
"""


@pytest.mark.gpu
def test_a_breach(two_ranks):
    with shardlock.Guard() as guard, pytest.raises(errors.UnshardedReload) as breach:
        guard.watch("actor", model := Toy(), shards=2)
        model.cuda()
    assert str(breach.value).startswith(BREACH)


ANNOUNCEMENT = """\
shardlock: the guard is on, with 80.0 GiB for each GPU and no journal
shardlock: watching `actor` (Toy): role actor, 15,275 parameters, 59.9 KiB, not sharded
"""


def test_an_announcement(capsys):
    with shardlock.Guard("80GiB", announce=True) as guard:
        guard.watch("actor", Toy())
    assert capsys.readouterr().err == ANNOUNCEMENT


def test_trl(tmp_path):
    from test_trl import grpo, save_model  # It skips this test if TRL is missing.

    def GRPOTrainer(_):
        return grpo(save_model(tmp_path))

    import shardlock.trl

    with shardlock.trl.Guard(journal="run/job.journal"):
        trainer = GRPOTrainer(...)
        trainer.train()

    replayed = shardlock.replay("run")
    assert replayed.verdict == "ok"
    assert "actor update" in {phase["phase"] for phase in replayed.data["phases"]}


def my_loop(job):
    for transition in ["load actor", "shard actor", *["offload actor", "onload actor"] * 20]:
        while True:
            try:
                job.run(transition)
                break
            except errors.Fault:
                pass
    assert job.holdings()["actor.weights"] > 0


def test_the_launch_fits():
    report = shardlock.check("run_grpo.sh", "--gpu", "h100")
    assert report.verdict == "ok", str(report)


@pytest.mark.parametrize("seed", range(100))
def test_the_loop_recovers(seed):
    job = shardlock.Simulator("job.toml", seed=seed, faults={"failed-allocation": 0.02})
    # It calls job.run("onload actor") and so on, and tries again on shardlock.errors.Fault.
    my_loop(job)
