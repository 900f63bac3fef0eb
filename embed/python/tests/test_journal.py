"""What a run records, as `shardlock replay` reads it."""

import pytest
import torch
from toys import WEIGHTS, Engine, Ppo, Toy, train

import shardlock
from shardlock import errors


def test_a_driven_run_replays_and_makes_a_page(tmp_path):
    journal, page, ppo = tmp_path / "run/job.journal", tmp_path / "report.html", Ppo()
    lock = ppo.join(shardlock.Placement(7 * WEIGHTS, device="cpu", journal=journal), 5 * WEIGHTS)
    for _ in range(3):
        ppo.step(lock)
    report = shardlock.replay(journal.parent, "--html", str(page))
    assert (report.verdict, report.findings) == ("ok", ())
    assert report.data["journals"][0]["transitions"] == len(lock.transitions)
    assert 6 * WEIGHTS < report.data["gpu_peak_bytes"] <= 7 * WEIGHTS
    assert "critic.optimizer" in page.read_text()


@pytest.mark.parametrize("warn", [False, True])
def test_a_breach_is_in_the_journal_before_the_guard_is_gone(tmp_path, warn):
    journal, model, engine = tmp_path / "job.journal", Toy(), Engine(Toy())
    with shardlock.Guard(device="cpu", warn=warn, journal=journal) as guard:
        guard.watch("actor", model)
        guard.watch_engine("rollout", engine, serves="actor")
        train(model, torch.optim.AdamW(model.parameters()))
        with pytest.warns(RuntimeWarning) if warn else pytest.raises(errors.StaleRollout):
            engine.generate(torch.tensor([[1]]))
        [finding] = shardlock.replay(journal).findings
    assert (finding.rule, finding.transition) == ("stale-rollout", "generate rollout")


def test_a_journal_that_cannot_be_written_never_stops_training(tmp_path):
    with pytest.raises(shardlock.InputError, match="cannot write the journal"):
        shardlock.Placement(device="cpu", journal=tmp_path)
    lock = shardlock.Placement(device="cpu", journal=tmp_path / "job.journal")
    (tmp_path / "job.journal").unlink()
    (tmp_path / "job.journal").mkdir()
    with pytest.warns(UserWarning, match="journal ends here"):
        lock.add("ref", Toy())
    with lock.forward("ref"):
        assert lock.transitions == ["shard ref", "fill ref"]
