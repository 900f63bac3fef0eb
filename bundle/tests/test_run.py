"""What a whole run reports."""
# mypy: allow-untyped-decorators

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest

from bundle import shapes, targets
from bundle.parts import PARTS
from bundle.processes import EXIT_SECONDS_MAX
from bundle.session import Json
from bundle.tests.conftest import Bundle


def test_the_limits_add_up_to_under_nine_minutes() -> None:
    assert sum(part.seconds_max for part in PARTS) + EXIT_SECONDS_MAX < 9 * 60


def test_every_part_passes_but_the_worker(result: Json) -> None:
    statuses = {name: part["status"] for name, part in result["parts"].items()}
    assert statuses == {part.name: "passed" for part in PARTS} | {"worker": "skipped"}
    assert result["finished"] and len(result["bundle"]["commit"]) >= 12


@pytest.mark.parametrize("job", ["smollm2-ppo.toml", "qwen2.5-7b-grpo.toml"])
def test_the_jobs_that_small_runs_replace_pass_a_check_with_no_network(
    bundle: Bundle, tmp_path: Path, job: str
) -> None:
    command = [f"{bundle.folder}/bin/shardlock", "check", f"{bundle.folder}/jobs/{job}", "--json"]
    offline = {"HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    report = json.loads(subprocess.check_output(command, env=offline))
    # More than this would be skipped on an 80 GB GPU.
    assert report["verdict"] == "ok" and report["gpu_peak_high_bytes"] < 75 << 30


def test_ranks_share_the_gpu_of_a_machine_that_has_one(
    bundle: Bundle, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    status, result = bundle.run(tmp_path / "result.json", "doctor", "main-job")
    assert status == 0 and len(result["parts"]["machine"]["figures"]["gpus"]) == 1


def test_each_part_has_its_figures(result: Json) -> None:
    figures = {name: part["figures"] for name, part in result["parts"].items()}
    assert figures["machine"]["driver_double"] and figures["machine"]["torch_cuda"]
    assert figures["doctor"]["passed"] and figures["doctor"]["cards"][0]["rates"]
    cuda, host = figures["main-job"]["cuda"], figures["main-job"]["host"]
    assert cuda["driver_double"] and cuda["weights"] == host["weights"] != {}
    assert figures["7b-job"]["cuda"]["measured_moved_bytes_per_step"] > 0
    assert figures["benchmarks"].keys() == {"moves", "casts", "adamw", "save"}
    assert figures["python-tests"]["passed"] > 0 == figures["python-tests"]["failed"]
    assert figures["python-moves"]["clock"] == "virtual"


def test_predictions_match_the_caching_allocator(result: Json) -> None:
    figures = result["parts"]["memory"]["figures"]
    assert figures["model_code"] == "plain PyTorch"
    assert len(figures["shapes"]) == len(shapes.SMALL)
    for shape in figures["shapes"]:
        for peaks in shape["forward"], shape["train"]:
            # At these sizes, cuBLAS's workspace and rounding would hide any error.
            tensors = peaks["requested_bytes"] - shape["workspace_bytes"]
            assert peaks["predicted_bytes"] == pytest.approx(tensors, rel=0.005), shape
            assert peaks["reserved_bytes"] >= peaks["allocated_bytes"] >= peaks["requested_bytes"]


def test_the_plain_model_allocates_what_transformers_does(result: Json) -> None:
    plain = result["parts"]["memory"]["figures"]["shapes"]
    command = [sys.executable, "-m", "bundle.steps", "--model", "transformers"]
    printed = subprocess.check_output(command + [shape["shape"] for shape in plain])
    heading, *theirs = map(json.loads, printed.splitlines())
    assert heading["model_code"].startswith("transformers")
    for ours, expected in zip(plain, theirs, strict=True):
        for kind in "forward", "train":
            found = ours[kind]["requested_bytes"]
            assert found == pytest.approx(expected[kind]["requested_bytes"], rel=5e-4), ours


def on_a_gpu(result: Json, speed: float, error: float) -> Json:
    """A copy that claims a real GPU and full sizes, with every comparison set to these figures."""
    result = copy.deepcopy(result) | {"small": False}
    figures = {name: part["figures"] for name, part in result["parts"].items()}
    figures["machine"]["driver_double"] = False
    for kind in figures["benchmarks"].values():
        for row in kind["rows"]:
            row |= {"seconds": 1, "peer_seconds": speed}
    for move in figures["python-moves"]["moves"].values():
        move["ratio"] = speed
    for shape in figures["memory"]["shapes"]:
        shape["forward"]["error"], shape["train"]["error"] = 0, error
    return result


def verdicts(result: Json) -> list[str]:
    return [target["verdict"] for target in targets.judge(result)]


@pytest.mark.parametrize(
    ("speed", "error", "expected"),
    [
        (1.0, 0.02, "met met met met met met met"),
        (0.95, -0.021, "met met met met missed missed missed"),
        (0.9, 0.021, "missed met missed met missed missed missed"),
        (0.89, -0.02, "missed missed missed missed missed missed met"),
    ],
)
def test_targets_are_judged_at_their_bounds(
    result: Json, speed: float, error: float, expected: str
) -> None:
    assert verdicts(on_a_gpu(result, speed, error)) == expected.split()


def test_no_target_is_met_over_the_double_at_small_sizes_or_without_a_gpu(result: Json) -> None:
    assert {target["verdict"] for target in result["targets"]} == {"not judged"}
    doubled, small, unknown = (on_a_gpu(result, 2, 0) for _ in range(3))
    doubled["parts"]["machine"]["figures"]["driver_double"] = True
    small["small"] = True
    unknown["parts"]["machine"]["figures"] = {}
    assert set(verdicts(doubled) + verdicts(small) + verdicts(unknown)) == {"not judged"}


def test_a_target_that_was_measured_in_part_is_not_met(result: Json) -> None:
    result = on_a_gpu(result, 2, 0)
    result["parts"]["benchmarks"]["figures"]["casts"]["rows"].pop()
    del result["parts"]["benchmarks"]["figures"]["adamw"]
    del result["parts"]["memory"]["figures"]["shapes"][-1]["train"]
    assert verdicts(result) == ["met"] * 4 + ["not judged"] * 3


def test_the_tables_come_from_the_file(result: Json, tmp_path: Path) -> None:
    path = tmp_path / "result.json"
    path.write_text(json.dumps(result))
    text = subprocess.check_output([sys.executable, "-m", "bundle.table", path], text=True)
    assert text.startswith("**The driver double: no GPU was used.**")
    digest = result["parts"]["main-job"]["figures"]["host"]["weights"]["actor"]
    for expected in digest, "| both ways |", "| AdamW |", shapes.SMALL[-1].name(), "CUDA tests":
        assert expected in text
