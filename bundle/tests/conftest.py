"""These tests run an unpacked bundle over the driver double. .ci/steps/bundle.sh starts them."""
# mypy: allow-untyped-decorators

import importlib.util
import json
import os
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

from bundle.session import Json

# All that PyTorch itself needs.
PYTORCH = (
    "torch torchgen functorch filelock fsspec jinja2 markupsafe mpmath networkx sympy"
    " typing_extensions"
)


@dataclass(frozen=True)
class Bundle:
    folder: Path
    python: Path

    def start(self, out: Path, *arguments: str) -> subprocess.Popen[bytes]:
        command: list[str | Path] = [self.python, self.folder, "--small", "--out", out, *arguments]
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.Popen(command, cwd=out.parent, env=environment)

    def run(self, out: Path, *arguments: str) -> tuple[int, Json]:
        return self.start(out, *arguments).wait(), json.loads(out.read_text())


@pytest.fixture(scope="session")
def bundle(tmp_path_factory: pytest.TempPathFactory) -> Bundle:
    """The bundle, and a Python that has PyTorch and no numpy, pip, pytest or transformers."""
    prefix = tmp_path_factory.mktemp("python")
    venv.create(prefix, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    for name in PYTORCH.split():
        spec = importlib.util.find_spec(name)
        assert spec and spec.origin, f"{sys.executable} has no {name}"
        path = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
        (packages / path.name).symlink_to(path)
    return Bundle(Path(os.environ["SHARDLOCK_BUNDLE"]), prefix / "bin/python")


@pytest.fixture(scope="session")
def result(bundle: Bundle, tmp_path_factory: pytest.TempPathFactory) -> Json:
    """Of one whole run."""
    status, result = bundle.run(tmp_path_factory.mktemp("run") / "result.json")
    faults = [part for part in result["parts"].values() if part["status"] != "passed"]
    assert status == 0, "\n".join(f"{part['reason']}\n{part['log']}" for part in faults)
    return result
