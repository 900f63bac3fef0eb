"""The parts of a run. Each fills in its session's figures, and raises if it does not pass."""

import json
import os
import platform
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from bundle import shapes
from bundle.session import ROOT, Failed, Json, Output, Session, Skipped

GIB = 1 << 30


def machine(session: Session) -> None:
    output = session.python("machine.py", "-m", "bundle.machine")
    for record in output.records():
        session.figures |= record
    output.check()
    manifest = json.loads((ROOT / "manifest.json").read_text())
    needed, found = manifest["glibc_min"], session.figures["glibc"] or "0"
    if [*map(int, found.split("."))] < [*map(int, needed.split("."))]:
        raise Failed(f"the programs need glibc {needed}, not {found}; build on an older system")
    if platform.machine() != manifest["architecture"]:
        raise Failed(f"the programs are for {manifest['architecture']}; build on this kind of CPU")


def doctor(session: Session) -> None:
    sample = "1MiB" if session.small else "4GiB"
    output = session.shardlock("doctor", "--backend", "cuda", "--sample", sample)
    session.figures |= output.report()
    output.check()


def rehearse(session: Session, backend: str, *job: object) -> Json:
    output = session.shardlock("rehearse", *job, "--backend", backend, "--weights", "generated")
    report = output.report()
    # The predictions by phase are long, and `check` gives them anywhere.
    session.figures[backend] = {key: value for key, value in report.items() if key != "phases"}
    output.check()
    if report["backend"] != backend or not report["weights"]:
        raise Failed(f"the rehearsal trained nothing on {backend}")
    return report


def main_job(session: Session) -> None:
    job = ROOT / "jobs" / ("tiny-grpo.toml" if session.small else "smollm2-ppo.toml")
    # CUDA maps 2 MiB at a time, which the tiny job's own budget has no room for.
    overrides = ["--gpu-memory", "64MiB"] if session.small else []
    cuda, host = (rehearse(session, backend, job, *overrides) for backend in ("cuda", "host"))
    session.figures["same_weights"] = cuda["weights"] == host["weights"]
    if not session.figures["same_weights"]:
        raise Failed("the final weights on CUDA differ from those on the host")


def large_job(session: Session) -> None:
    job: list[object] = [ROOT / "jobs/qwen2.5-7b-grpo.toml"]
    if session.small:
        job += ["--model", ROOT / "jobs/tiny-llama.json", "--gpu-memory", "128MiB"]
        job += ["batch.tokens=32", "models.rollout.sync_bucket=1MiB"]
    output = session.shardlock("check", *job)
    output.check()
    needs = output.report()
    for what, needed, free in [
        ("GPU memory", needs["gpu_peak_high_bytes"], session.machine.get("gpu_free_bytes")),
        # The audit of the bytes holds a few whole tensors beside the job's own copies.
        ("RAM", needs["host_peak_bytes"] * 1.2, session.machine.get("ram_free_bytes")),
    ]:
        if free is not None and needed > free:
            raise Skipped(
                f"it needs {needed / GIB:.1f} GiB of {what}, and {free / GIB:.1f} is free"
            )
    rehearse(session, "cuda", *job, "--steps", 2)


def benchmarks(session: Session) -> None:
    # A layer has 3.5 million parameters. On an H100 the shortest timing is then milliseconds long.
    layers = {"casts": 372, "adamw": 144, "moves": 144, "save": 4}
    outputs = []
    for kind, count in layers.items():
        size = ["--small"] if session.small else ["--layers", str(count)]
        program = ROOT / "bin/beside-pytorch"
        output = session.run(f"the {kind} benchmark", program, kind, *size, "--cuda", "--json")
        outputs.append(output)
        if records := output.records():
            session.figures[kind] = records[0] | {"rows": records[1:], "whole": output.status == 0}
        if output.status is None:
            break
    for output in outputs:
        output.check()


def python_tests(session: Session) -> None:
    lines = session.folder / "outcomes"
    lines.touch()
    output = session.python(
        "pytest",
        *["-m", "pytest", "-m", "gpu", "--quiet", "--tb=short", "--continue-on-collection-errors"],
        *["-p", "bundle.pytest_lines", "-p", "no:cacheprovider", ROOT / "python-checks/tests"],
        PYTHONPATH=os.pathsep.join([str(ROOT / "pytest"), session.environment()["PYTHONPATH"]]),
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        SHARDLOCK_BUNDLE_OUTCOMES=str(lines),
        # The tests are written for the allocator's defaults, which many images change.
        PYTORCH_ALLOC_CONF=None,
        PYTORCH_CUDA_ALLOC_CONF=None,
    )
    outcomes = Output("pytest", output.status, lines.read_text()).records()
    counts = Counter(outcome["status"] for outcome in outcomes)
    session.figures |= {status: counts[status] for status in ("passed", "failed", "skipped")}
    session.figures["not_passed"] = [it for it in outcomes if it["status"] != "passed"]
    output.check()
    if not counts["passed"]:
        raise Failed("no test ran")


def python_moves(session: Session) -> None:
    script, size = ROOT / "python-checks/benches/bench.py", 8 << 20 if session.small else 2 * GIB
    output = session.python("bench.py moves", script, "moves", "--json", "--bytes", size)
    session.figures |= output.report()
    output.check()


def predict(session: Session, shape: shapes.Shape) -> Json:
    config = session.folder / "config.json"
    config.write_text(json.dumps(shape.model.config()))
    output = session.shardlock("inspect", config, *shape.flags())
    output.check()
    return output.report()


def predict_floor(session: Session) -> list[int]:
    """The low and the high end, for a process with no NCCL."""
    output = session.shardlock("check", ROOT / "jobs/floor.toml")
    output.check()
    report = output.report()
    holders = report["phases"][0]["holders"]
    low = next(holder["bytes"] for holder in holders if holder["holder"] == "process floor")
    return [low, low + report["gpu_peak_high_bytes"] - report["gpu_peak_bytes"]]


def add_errors(measured: Json, prediction: Json) -> None:
    for kind in filter(measured.get, ["forward", "train"]):
        peaks = measured[kind]
        peaks["predicted_bytes"] = prediction[f"{kind}_peak_bytes"]
        peaks["error"] = peaks["predicted_bytes"] / peaks["allocated_bytes"] - 1


def memory(session: Session) -> None:
    session.figures["predicted_floor_bytes"] = predict_floor(session)
    predictions = {}
    rows = session.figures["shapes"] = []
    for shape in shapes.SMALL if session.small else shapes.FULL:
        prediction = predict(session, shape)
        needed, free = prediction["train_peak_bytes"], session.machine.get("gpu_free_bytes")
        # The allocator reserves more than it hands out.
        if free is not None and needed * 1.25 > free:
            rows.append({"shape": shape.name(), "skipped": f"it needs {needed / GIB:.1f} GiB"})
        else:
            predictions[shape.name()] = prediction
    if not predictions:
        raise Skipped("no shape fits in the GPU's free memory")

    rows += [{"shape": name, "failure": "it was not reached"} for name in predictions]
    outputs = []
    while predictions:
        output = session.python("steps.py", "-m", "bundle.steps", *predictions)
        outputs.append(output)
        records = output.records()
        session.figures |= records[0] if records else {}
        for record in records[1:]:
            add_errors(record, predictions.pop(record["shape"]))
            rows[[row["shape"] for row in rows].index(record["shape"])] = record
        if output.status is None or not records[1:]:
            break
    for output in outputs:
        output.check()
    if predictions:
        raise Failed("the training steps ended before their last shape")


def worker(session: Session) -> None:
    program = ROOT / "worker/shardlock-train"
    if not program.exists():
        raise Skipped("this bundle was built without the worker")
    if session.machine.get("driver_double"):
        raise Skipped("the driver double cannot run candle's kernels")
    if not (session.machine.get("torch_cuda") or "13.").startswith("13."):
        raise Skipped("it needs the libraries of a PyTorch for CUDA 13")
    output = session.python("smoke.py", ROOT / "worker/smoke.py", program)
    session.figures |= output.report()
    output.check()


@dataclass(frozen=True)
class Part:
    name: str
    seconds_max: float
    run: Callable[[Session], None]


# A part also gets the time that earlier ones left over, so the least certain comes last.
PARTS = [
    Part("machine", 35, machine),
    Part("doctor", 50, doctor),
    Part("main-job", 45, main_job),
    Part("memory", 65, memory),
    Part("python-moves", 25, python_moves),
    Part("benchmarks", 90, benchmarks),
    Part("python-tests", 65, python_tests),
    Part("worker", 25, worker),
    Part("7b-job", 120, large_job),
]
