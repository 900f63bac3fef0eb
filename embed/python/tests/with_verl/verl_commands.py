"""Runs a trainer's own command under a Ray that was started without the switch.

So the workers get the switch as they would on another node: from the command alone.
"""

from verl_setup import ray_cpu  # isort: skip

import os
import re
import subprocess
import sys
from unittest import mock

import ray

import shardlock


def run_under_ray(folder, *command, plugins=""):
    cluster = {
        "VERL_CPU_STORES": str(folder),
        "VERL_USE_EXTERNAL_MODULES": os.environ["VERL_USE_EXTERNAL_MODULES"] + plugins,
        "RAY_DEDUP_LOGS": "0",
        "RAY_worker_register_timeout_seconds": "600",
    }
    with mock.patch.dict(os.environ, cluster), ray_cpu.running(num_cpus=16, num_gpus=2):
        variables = {
            # With an address, `ray.init` starts nothing of its own.
            "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
            "SHARDLOCK_GUARD": "1",
            "SHARDLOCK_JOURNAL": "journals",
        }
        return subprocess.run(
            [sys.executable, "-m", *map(str, command)],
            env=os.environ | variables,
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=1200,
            check=False,
        )


def watched(run):
    assert "does not watch" not in run.stdout, run.stdout
    return set(re.findall(r"watching `(\w+)`", run.stdout))


def assert_stopped_once(journals, rule, step):
    assert [path.name for path in journals.glob("**/*.journal")] == ["actor.journal"]
    report = shardlock.replay(journals)
    assert [(finding.rule, finding.step) for finding in report.findings] == [(rule, step)], report
