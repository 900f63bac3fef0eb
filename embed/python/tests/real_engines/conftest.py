"""Tests with the published vLLM and Ray, which .ci/steps/python-vllm.sh installs."""

import importlib.util
import os
import sys
from pathlib import Path

TESTS = Path(__file__).parent.parent

if all(map(importlib.util.find_spec, ("vllm", "ray"))):
    folders = [str(TESTS), str(TESTS / "stand_ins"), str(TESTS / "real_engines")]
    sys.path += folders
    importlib.import_module("ray_cpu")  # Before vLLM imports Ray.
    # For the processes that Ray and vLLM start.
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([*inherited, *folders])
else:
    collect_ignore_glob = ["test_*.py"]
