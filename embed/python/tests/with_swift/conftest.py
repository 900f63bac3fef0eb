"""Tests with the published trainer and vLLM, which .ci/steps/python-swift.sh installs."""

import importlib.util
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "stand_ins"))
if not all(map(importlib.util.find_spec, ("swift", "vllm"))):
    collect_ignore_glob = ["test_*.py"]
