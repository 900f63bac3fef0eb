"""`SHARDLOCK_GUARD` with no trainer: its settings, its journals' folders and its warnings."""

import importlib.util
import os
import subprocess
import sys

import pytest

from shardlock import InputError
from shardlock._switch import journals, settings
from shardlock._switch.imports import when_imported

ON = {"SHARDLOCK_GUARD": "1"}


def python(code, **variables):
    command = [sys.executable, "-c", f"import shardlock.auto\n{code}"]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=False
    )


def read(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return settings.read()


@pytest.mark.parametrize("value", ["", "0"])
def test_it_is_off_whatever_its_companions_say(monkeypatch, value):
    assert read(monkeypatch, SHARDLOCK_GUARD=value, SHARDLOCK_TIMEOUT="soon") is None


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("SHARDLOCK_GUARD", "true", "must be 1 .*, warn .* or 0 .*, not 'true'"),
        ("SHARDLOCK_GPU_MEMORY", "80", "unit"),
        ("SHARDLOCK_WARN", "stale-kv,stale-rolout", "`stale-rolout` is not a rule"),
        ("SHARDLOCK_TIMEOUT", "nan", "positive number"),
        ("SHARDLOCK_TIMEOUT", "10m", "positive number"),
    ],
)
def test_a_bad_value_names_its_variable(monkeypatch, name, value, advice):
    with pytest.raises(InputError, match=f"^{name}(?s:.*){advice}"):
        read(monkeypatch, **ON | {name: value})


@pytest.mark.parametrize(("mode", "warn"), [("1", {"stale-kv", "double-sleep"}), ("warn", True)])
def test_a_worker_in_another_folder_reads_the_same_settings(monkeypatch, tmp_path, mode, warn):
    monkeypatch.chdir(tmp_path)
    chosen = read(
        monkeypatch,
        SHARDLOCK_GUARD=mode,
        SHARDLOCK_WARN="stale-kv, double-sleep",
        SHARDLOCK_JOURNAL="run",
        SHARDLOCK_GPU_MEMORY="80GiB",
        SHARDLOCK_TIMEOUT="1.5",
    )
    assert chosen == settings.Settings(warn, tmp_path / "run", 80 * 2**30, 1.5)
    monkeypatch.chdir("/")
    assert read(monkeypatch, **chosen.variables()) == chosen


def test_a_later_run_leaves_earlier_journals_alone(tmp_path, capsys):
    (tmp_path / "job.rank3.journal").write_bytes(b"of a run with more ranks")
    claimed = [journals.claim(tmp_path).parent.name for _ in range(2)]
    assert claimed == ["run-2", "run-3"]
    assert (tmp_path / "job.rank3.journal").read_bytes() == b"of a run with more ranks"
    assert f"journals go to {tmp_path / 'run-3'}" in capsys.readouterr().err
    assert journals.claim(tmp_path / "new").parent == tmp_path / "new"
    with pytest.raises(InputError, match="SHARDLOCK_JOURNAL: cannot write"):
        journals.claim(tmp_path / "job.rank3.journal")


def test_an_action_waits_for_the_import_and_leaves_no_trace(monkeypatch, tmp_path):
    (tmp_path / "awaited.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    finders, seen = list(sys.meta_path), []
    for _ in range(2):
        when_imported("awaited", lambda: seen.append(sys.modules["awaited"].value))
    assert importlib.util.find_spec("awaited") and not seen
    module = importlib.import_module("awaited")
    del sys.modules["awaited"]
    assert seen == [7, 7] and sys.meta_path == finders
    assert type(module.__loader__).__name__ == "SourceFileLoader"


def test_a_bad_value_stops_a_trainer_and_no_other_program():
    pytest.importorskip("transformers")
    run = python("print('started')\nfrom transformers import Trainer", SHARDLOCK_GUARD="yes")
    assert run.stdout == "started\n" and run.returncode == 1
    assert "SHARDLOCK_GUARD must be 1" in run.stderr


def test_a_program_with_no_pytorch_is_left_alone():
    run = python("import sys; sys.exit('torch' in sys.modules)", **ON)
    assert (run.returncode, run.stderr) == (0, "")


def test_a_launcher_warns_once_if_none_of_its_workers_was_guarded():
    worker = "[sys.executable, '-c', 'import shardlock.auto, torch']"
    run = python(f"import subprocess, sys; subprocess.run({worker}, check=True)", **ON)
    assert run.returncode == 0 and run.stderr.count("nothing was guarded") == 1


@pytest.mark.parametrize("has_own_guard", [False, True])
def test_training_with_no_guard_is_warned_of_at_once(has_own_guard):
    code = f"""
import sys, torch
if {has_own_guard}:
    shardlock.Guard().install()
optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
optimizer.step()
print("stepped", file=sys.stderr)
optimizer.step()
"""
    run = python(code, **ON)
    before, after = run.stderr.split("stepped")
    assert ("training with no guard" in before) != has_own_guard
    assert "shardlock" not in after and run.returncode == 0
