"""The times and peaks that a guarded run records, and what the guard and `replay` make of them."""

import gc

import pytest
import torch
from cuda_tools import GIB, MIB, Allocation, Slab, free_bytes
from toys import Engine, Toy, train

import shardlock
from shardlock import errors
from shardlock._guard import evidence


class Hungry(Slab):
    """A model whose pass takes `working` bytes for a moment."""

    working = 0

    def forward(self, inputs):
        torch.empty(self.working, dtype=torch.uint8, device=inputs.device)
        return super().forward(inputs)


def models(guard, size=16 * MIB):
    actor, ref = Hungry(size), Hungry(size).requires_grad_(False)
    guard.watch("actor", actor)
    guard.watch("ref", ref)
    return actor, ref, torch.optim.SGD(actor.parameters())


def run(model):
    return model(torch.zeros(1, device="cuda"))


def update(actor, optimizer):
    run(actor).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def measured(journal):
    report = shardlock.replay(journal)
    return {phase["phase"]: phase for phase in report.data["measured"]["phases"]}, report


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when the test says so."""
    now = [0.0]
    monkeypatch.setattr(evidence, "perf_counter", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def test_each_phase_has_its_time_and_a_pass_with_gradients_counts_as_the_update(tmp_path, clock):
    actor, ref, engine = Toy(), Toy(), Engine(Toy())
    actor.register_forward_hook(lambda *_: clock(3))
    ref.register_forward_hook(lambda *_: clock(5))
    engine.generate = lambda _: clock(7)
    with shardlock.Guard(device="cpu", journal=tmp_path / "job.journal") as guard:
        guard.watch("actor", actor)
        guard.watch("ref", ref)
        guard.watch_engine("rollout", engine, serves="actor", max_lag=2)
        optimizer = torch.optim.SGD(actor.parameters())
        for _ in range(2):
            engine.generate(None)
            with torch.no_grad():
                ref(torch.tensor([[1]]))
            train(actor, optimizer)
    phases, report = measured(tmp_path)
    seconds = {name: phase["seconds"] for name, phase in phases.items() if phase["seconds"]}
    assert seconds == {"rollout": 14, "reference log-probs": 10, "actor update": 6}
    assert phases["rollout"]["gpu_used_bytes"] is None
    assert "14.00 s" in str(report)


@pytest.mark.gpu
def test_each_phase_has_its_own_peaks_beside_the_prediction(tmp_path):
    outside = Allocation(64 * MIB)
    with shardlock.Guard(journal=tmp_path / "job.journal") as guard:
        actor, ref, optimizer = models(guard)
        actor.working, ref.working = 512 * MIB, 128 * MIB
        actor.cuda(), ref.cuda()
        resting = torch.cuda.memory_allocated()
        for _ in range(2):
            with torch.no_grad():
                run(ref)
            update(actor, optimizer)
    phases, report = measured(tmp_path)
    free, total = torch.cuda.mem_get_info()
    context = total - free - torch.cuda.memory_reserved()
    assert report.data["measured"]["gpu_memory_bytes"] == total
    for name, working in (("reference log-probs", ref.working), ("actor update", actor.working)):
        phase = phases[name]
        assert phase["allocated_bytes"] == pytest.approx(resting + working, abs=MIB)
        assert phase["gpu_used_bytes"] == pytest.approx(phase["reserved_bytes"] + context, rel=0.05)
        # The ledger may still count gradients that `zero_grad` has freed.
        needed = phase["allocated_bytes"] + context
        assert phase["predicted_bytes"] == pytest.approx(needed, abs=17 * MIB, rel=0.05)
    assert "whole GPU" in str(report)
    del outside


@pytest.mark.gpu
def test_the_trainers_own_peaks_are_as_they_would_be_with_no_guard(tmp_path):
    def peaks():
        return torch.cuda.max_memory_allocated(), torch.accelerator.max_memory_allocated()

    torch.cuda.reset_peak_memory_stats()
    with shardlock.Guard(journal=tmp_path / "job.journal") as guard:
        actor, ref, optimizer = models(guard)
        actor.working, ref.working = 64 * MIB, 256 * MIB
        actor.cuda(), ref.cuda()
        resting = torch.cuda.memory_allocated()
        with torch.no_grad():
            run(ref)
        update(actor, optimizer)
        assert peaks() == pytest.approx([resting + ref.working] * 2, abs=MIB)

        # Their reset hides nothing from the guard either.
        ref.working = 300 * MIB
        with torch.no_grad():
            run(ref)
        torch.cuda.reset_peak_memory_stats()
        update(actor, optimizer)
    assert peaks() == pytest.approx([resting + actor.working] * 2, abs=MIB)
    peak = measured(tmp_path)[0]["reference log-probs"]["allocated_bytes"]
    assert peak == pytest.approx(resting + ref.working, abs=MIB)


@pytest.mark.gpu
def test_the_budget_counts_working_memory_once_it_has_been_seen():
    torch.zeros(1, device="cuda")
    total = torch.cuda.mem_get_info()[1]
    gc.collect()
    unwatched = torch.cuda.memory_allocated()  # Such as cuBLAS's workspace, from an earlier test.
    with shardlock.Guard(gpu_memory=unwatched + 400 * MIB) as guard:
        actor, ref, optimizer = models(guard, 64 * MIB)
        actor.working = 300 * MIB
        actor.cuda()
        other_job = Allocation(total // 4)
        for _ in range(2):
            update(actor, optimizer)
        ref.cuda()
        more = f"{236 + unwatched / MIB:.1f} MiB more"
        with pytest.raises(errors.GpuOverBudget, match=f"(?s){more}.*take `ref` off the GPU"):
            update(actor, optimizer)
    del other_job


@pytest.mark.gpu
def test_after_running_out_the_user_is_told_who_held_what_and_what_to_change(tmp_path):
    with shardlock.Guard(journal=tmp_path / "job.journal") as guard:
        actor, ref, optimizer = models(guard)
        guard._judge.remedies |= {"ref": "set `offload_ref`", "actor": "set `offload_actor`"}
        guard._judge.remedies["backward actor"] = "lower `batch`"
        actor.cuda(), ref.cuda()
        unwatched = Allocation(GIB)
        actor.working = free_bytes() + GIB
        with pytest.raises(torch.OutOfMemoryError) as caught:
            update(actor, optimizer)
    [note] = caught.value.__notes__
    assert "the last transition was `backward actor`" in note
    assert "16.0 MiB  ref.weights" in note
    assert "GiB  activations, contexts, NCCL and whatever is not watched" in note
    assert note.endswith("to free memory:\n  set `offload_ref`\n  lower `batch`")
    report = shardlock.replay(tmp_path)
    assert report.verdict == "fails"
    assert "memory ran out in `backward actor`" in str(report).splitlines()[-1]
    del unwatched


@pytest.mark.gpu
@pytest.mark.parametrize(("budget", "planned"), [(None, 0), (56 * MIB, 32 * MIB)])
def test_replay_says_what_needless_moves_cost(tmp_path, clock, monkeypatch, budget, planned):
    move = torch.nn.Module._apply

    def slow_move(module, *args, **kwargs):
        clock(2 * isinstance(module, Hungry))
        return move(module, *args, **kwargs)

    monkeypatch.setattr(torch.nn.Module, "_apply", slow_move)
    budget = budget and budget + torch.cuda.memory_allocated()
    with shardlock.Guard(budget, warn=True, journal=tmp_path / "job.journal") as guard:
        actor, ref, optimizer = models(guard)
        for _ in range(3):
            with torch.no_grad():
                run(ref.cuda())
            ref.cpu()
            update(actor.cuda(), optimizer)
            actor.cpu()
    _, report = measured(tmp_path)
    moves = report.data["measured"]["moves"]
    assert report.data["moved_bytes_per_step"] == 64 * MIB
    assert (moves["moved_bytes"], moves["seconds"]) == (64 * MIB, 8)
    assert moves["planned_bytes"] <= planned and bool(moves["planned_bytes"]) == bool(planned)
    assert moves["saved_seconds"] == 8 * (1 - moves["planned_bytes"] / (64 * MIB))
    assert f"saves {moves['saved_seconds']:.2f} s" in str(report)
