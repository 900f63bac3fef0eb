"""Two real processes over gloo, started by torchrun."""

import socket
import subprocess
import sys

import pytest
import two_ranks


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", two_ranks.__file__, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return torchrun(tmp_path_factory.mktemp("checkpoint"))


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in two_ranks.SCENARIOS])
def test_on_both_ranks(run, name):
    assert all(f"rank {rank} passed {name}\n" in run.stdout for rank in (0, 1)), run.stderr


def test_a_rank_that_fails_inside_a_pass_exits_without_waiting_for_the_other():
    run = torchrun("crash")
    assert run.returncode != 0 and "ZeroDivisionError" in run.stderr
    assert "RanksDiverge" not in run.stderr


@pytest.mark.gpu
def test_ranks_on_gpus_make_the_same_moves():
    run = torchrun("gpu")
    assert run.returncode == 0 and run.stdout.count(" passed ") == 2, run.stderr
