"""Ordinary PyTorch calls, between and inside blocks, give what they give with no shardlock."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = 150


def test_a_random_program_gives_the_same_results_or_raises(card):
    pytest.importorskip("peft")
    script = Path(__file__).with_name("ordinary_programs.py")
    # In a process of its own, so that a crash is a failure with a seed.
    command = [sys.executable, script, card, "0", str(PROGRAMS)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    lines = run.stdout.splitlines()
    assert run.returncode == 0, f"it crashed at {lines[-1:]}\n{run.stderr}"
    assert len(lines) == PROGRAMS
    assert not [line for line in lines if "DIFFERS" in line]
    unfinished = [line for line in lines if not line.endswith(" same")]
    assert len(unfinished) < 0.15 * PROGRAMS, "\n".join(unfinished)
