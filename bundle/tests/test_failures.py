"""Parts that fail or hang, and variables that could make them, in altered copies of the bundle."""
# mypy: allow-untyped-decorators

import getpass
import json
import os
import shutil
import socket
import time
from dataclasses import replace
from pathlib import Path

import pytest

from bundle.tests.conftest import Bundle

SECRET = "hf_0123456789abcdef"
# `doctor` hangs with a child in its group and another outside it. The main job fails, and talks.
SCRIPT = """#!/bin/sh
case "$1 $2" in
  doctor*)
    sleep 600 & grouped=$!
    setsid sleep 600 &
    echo $$ $grouped $! >{pids}.new && mv {pids}.new {pids}
    echo still examining >&2
    wait ;;
  *tiny-grpo.toml)
    echo "{user}@{host} 192.0.2.7 {secret} /home/someone/x $0 token:${{HF_TOKEN:-none}}" >&2
    exit 3 ;;
esac
exec {real} "$@"
"""
ALLOCATOR_TEST = """
import pytest, torch

@pytest.mark.gpu
def test_no_limit():
    torch.cuda.init()
    assert torch.cuda.memory._snapshot()["allocator_settings"]["max_split_size"] < 0
"""


@pytest.fixture
def faulty(bundle: Bundle, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Bundle:
    folder = shutil.copytree(bundle.folder, tmp_path / "bundle", copy_function=os.link)
    program = folder / "bin/shardlock"
    program.unlink()
    names = {"user": getpass.getuser(), "host": socket.gethostname(), "secret": SECRET}
    real = bundle.folder / "bin/shardlock"
    program.write_text(SCRIPT.format(pids=tmp_path / "pids", real=real, **names))
    program.chmod(0o755)
    monkeypatch.setenv("HF_TOKEN", SECRET)
    return replace(bundle, folder=folder)


def survivors(folder: Path) -> list[str]:
    pids = (folder / "pids").read_text().split()
    assert len(pids) == 3
    return [pid for pid in pids if Path("/proc", pid).exists()]


def test_a_hang_and_a_failure_stop_only_their_parts(faulty: Bundle, tmp_path: Path) -> None:
    out = tmp_path / "result.json"
    status, result = faulty.run(out, "doctor", "main-job", "7b-job", "--limit", "doctor=2")
    parts = result["parts"]
    assert [part["status"] for part in parts.values()] == [
        "passed",
        "timed out",
        "failed",
        "passed",
    ]
    assert status == 1 and result["finished"]
    assert parts["doctor"]["log"] == "still examining\n"
    assert survivors(tmp_path) == []
    assert parts["main-job"]["reason"] == "shardlock rehearse exited with 3"
    assert parts["main-job"]["log"] == (
        "<user>@<host> <address> <secret> <home>/x <bundle>/bin/shardlock token:none\n"
    )


def test_a_run_that_is_stopped_keeps_its_results(faulty: Bundle, tmp_path: Path) -> None:
    def statuses() -> list[str]:
        result = json.loads(out.read_text())
        assert not result["finished"]
        return [part["status"] for part in result["parts"].values()]

    out = tmp_path / "result.json"
    runner = faulty.start(out, "doctor", "memory")
    try:
        while not (tmp_path / "pids").exists():
            assert runner.poll() is None
            time.sleep(0.05)
        # This is what SIGKILL would leave.
        assert statuses() == ["passed", "running", "not run"]
    finally:
        runner.terminate()
    assert runner.wait() == 130
    assert statuses() == ["passed", "interrupted", "not run"]
    assert survivors(tmp_path) == []


def test_a_launchers_variables_do_not_make_doctor_wait_for_ranks(
    bundle: Bundle, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    launchers = [
        "RANK=0 LOCAL_RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2",
        "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2",
        "PMI_RANK=0 MPI_LOCALRANKID=0 PMI_SIZE=2",
        "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2",
    ]
    for assignment in " ".join(launchers).split():
        monkeypatch.setenv(*assignment.split("="))
    status, result = bundle.run(tmp_path / "result.json", "doctor")
    assert status == 0, result["parts"]["doctor"]


def test_the_python_tests_get_the_allocators_defaults(
    bundle: Bundle, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    folder = shutil.copytree(bundle.folder, tmp_path / "bundle", copy_function=os.link)
    for path in (folder / "python-checks/tests").glob("*.py"):
        path.unlink()
    (folder / "python-checks/tests/test_settings.py").write_text(ALLOCATOR_TEST)
    for name in "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF":
        monkeypatch.setenv(name, "max_split_size_mb:512")
    status, result = replace(bundle, folder=folder).run(tmp_path / "result.json", "python-tests")
    assert status == 0, result["parts"]["python-tests"]
    assert result["parts"]["machine"]["figures"]["allocator_settings"] == "max_split_size_mb:512"


@pytest.mark.parametrize(
    "arguments",
    [["docter"], ["--limit", "doctor=nan"], ["--limit", "5"], ["--out", "no/such/file"]],
)
def test_bad_arguments_run_nothing(bundle: Bundle, tmp_path: Path, arguments: list[str]) -> None:
    assert bundle.start(tmp_path / "result.json", *arguments).wait() == 2
    assert list(tmp_path.iterdir()) == []
