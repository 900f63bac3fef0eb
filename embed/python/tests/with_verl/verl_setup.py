"""Import this first. It skips a test file where verl is not installed, and has the tiny models."""

import functools
import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

if find_spec("verl") is None:
    pytest.skip("verl is not installed", allow_module_level=True)

_FOLDERS = [str(Path(__file__).parent), str(Path(__file__).parents[1] / "stand_ins")]
sys.path += _FOLDERS
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), *_FOLDERS]))
os.environ["VERL_USE_EXTERNAL_MODULES"] = "verl_cpu"

import ray_cpu
import tiny

__all__ = ["models", "ray_cpu", "tiny"]

_scratch = tempfile.TemporaryDirectory()


@functools.cache
def models():
    """A folder with the models `tied` and `untied`."""
    folder = Path(_scratch.name)
    tiny.save_model(folder / "tied")
    tiny.save_model(folder / "untied", tied=False)
    return folder
