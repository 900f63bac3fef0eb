"""What a part works with: the bundle's files, a deadline, a log and a scratch folder."""

import json
import os
import signal
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bundle import privacy
from bundle.processes import run_until

Json = dict[str, Any]
ROOT = Path(__file__).resolve().parent.parent
LOG_BYTES_KEPT = 6000
# Every GPU adds to `doctor`'s time, and two are enough for NCCL.
GPUS_USED_MAX = 2
# A cluster's shell may have these. `doctor` would take them for a launch, and wait for other ranks.
LAUNCH_SIZES = "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"


class Failed(Exception):
    """The part found something wrong, or could not run."""


class Skipped(Exception):
    """The part does not apply to this machine or this bundle."""


class TimedOut(Exception):
    """The part reached its deadline."""


@dataclass(frozen=True)
class Output:
    program: str
    status: int | None
    text: str

    def records(self) -> list[Json]:
        """Each line that is a JSON object. Libraries may print other lines between them."""
        records = []
        for line in self.text.splitlines():
            with suppress(ValueError):
                records.append(parse(line))
        return [record for record in records if isinstance(record, dict)]

    def report(self) -> Json:
        """The JSON object that the program printed last, on one line or on many."""
        start = ("\n" + self.text).rfind("\n{")
        with suppress(ValueError):
            report: Json = DECODER.raw_decode(self.text, max(start, 0))[0]
            if isinstance(report, dict):
                return report
        self.check()
        raise Failed(f"{self.program} printed no JSON object")

    def check(self) -> None:
        if self.status is None:
            raise TimedOut(f"{self.program} was stopped at the time limit")
        if self.status < 0:
            raise Failed(f"{self.program} was killed: {signal.strsignal(-self.status)}")
        if self.status > 0:
            raise Failed(f"{self.program} exited with {self.status}")


# Python prints NaN and Infinity, which JSON does not have.
DECODER = json.JSONDecoder(parse_constant=lambda _: None)
parse = DECODER.decode


@dataclass
class Session:
    folder: Path
    deadline: float
    small: bool
    # The figures of the `machine` part, as far as it got.
    machine: Json
    # A part fills these in as it goes, so that a failure keeps the earlier ones.
    figures: Json = field(default_factory=dict)

    def run(self, name: str, *command: object, **variables: str | None) -> Output:
        """Runs a program that messages call `name`. A variable that is `None` is left unset."""
        words = [str(word) for word in command]
        with tempfile.TemporaryFile() as stdout, (self.folder / "log").open("ab") as log:
            given = self.environment() | variables
            environment = {key: value for key, value in given.items() if value is not None}
            status = run_until(self.deadline, words, self.folder, environment, stdout, log)
            stdout.seek(0)
            printed = stdout.read()
            if status != 0:
                # What is JSON reaches the figures, and would crowd the rest out of the log.
                lines = printed.splitlines(keepends=True)
                log.writelines(line for line in lines if not line.startswith(b"{"))
        return Output(name, status, printed.decode(errors="replace"))

    def shardlock(self, command: str, *arguments: object) -> Output:
        return self.run(
            f"shardlock {command}", ROOT / "bin/shardlock", command, *arguments, "--json"
        )

    def python(self, name: str, *arguments: object, **variables: str | None) -> Output:
        return self.run(name, sys.executable, *arguments, **variables)

    def environment(self) -> dict[str, str]:
        variables = {k: v for k, v in os.environ.items() if not privacy.is_secret(k)}
        for name in LAUNCH_SIZES:
            variables.pop(name, None)
        path = [str(ROOT), str(ROOT / "python"), *filter(None, [variables.get("PYTHONPATH")])]
        variables |= {
            "PYTHON": sys.executable,
            "PYTHONPATH": os.pathsep.join(path),
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": str(self.folder),
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "NO_COLOR": "1",
        }
        # shardlock then finds the NCCL that came with this Python's PyTorch.
        variables.setdefault("VIRTUAL_ENV", sys.prefix)
        if len(self.machine.get("gpus", [])) > GPUS_USED_MAX:
            visible = variables.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible[:GPUS_USED_MAX])
        return variables

    def log_tail(self) -> str:
        path = self.folder / "log"
        if not path.exists():
            return ""
        with path.open("rb") as log:
            if path.stat().st_size > LOG_BYTES_KEPT:
                log.seek(-LOG_BYTES_KEPT, os.SEEK_END)
                # Half of a name would not be recognised and removed.
                log.readline()
            return log.read().decode(errors="replace")
