"""Prints a result of the GPU bundle as the Markdown tables that the manual shows."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path

from bundle.session import Json

GIB, MIB = 1 << 30, 1 << 20


def table(heads: list[str], rows: Iterable[list[object]]) -> str:
    def line(cells: Iterable[object]) -> str:
        texts = (" ".join(str(cell).replace("|", "\\|").split()) for cell in cells)
        return "| " + " | ".join(texts) + " |"

    body = [line(row) for row in rows]
    return "\n".join([line(heads), "|---" * len(heads) + "|", *body]) if body else ""


def figures(result: Json, part: str) -> Json:
    found: Json = result["parts"].get(part, {}).get("figures", {})
    return found


def heading(result: Json) -> str:
    machine = figures(result, "machine")
    gpus = machine.get("gpus")
    if machine.get("driver_double"):
        hardware = "**The driver double: no GPU was used.**"
    elif gpus:
        driver = f"driver {machine['driver'] or 'unknown'} (CUDA {machine['driver_cuda']})"
        hardware = f"{len(gpus)} × {gpus[0]}, {driver}."
    else:
        hardware = "**No GPU was found.**"
    host = f"{machine.get('cpu')}, {machine.get('cores')} cores. PyTorch {machine.get('torch')}."
    text = f"{hardware} {host}\nCommit {result['bundle']['commit']}, run on {result['date']}."
    if result["small"]:
        text += " The sizes were small."
    if not result["finished"]:
        text += " The run did not finish."
    return text


def parts(result: Json) -> str:
    rows = (
        [f"`{name}`", part["status"], part.get("seconds", ""), part.get("reason") or ""]
        for name, part in result["parts"].items()
    )
    return table(["Part", "Status", "Seconds", "Why"], rows)


def targets(result: Json) -> str:
    rows: list[list[object]] = []
    for target in result["targets"]:
        key = "at_most" if "at_most" in target else "at_least"
        bound = f"{key.replace('_', ' ')} {target[key]:.0%}"
        worst = "" if target["worst"] is None else f"{target['worst']:.1%}"
        verdict = ": ".join(filter(None, [target["verdict"], target["reason"]]))
        rows.append([target["target"], bound, worst, verdict])
    return table(["Target", "Bound", "Worst", "Verdict"], rows)


def rates(result: Json) -> str:
    doctor = figures(result, "doctor")
    rows: list[list[object]] = []
    for section in doctor.get("cards", [])[:1] + doctor.get("groups", []):
        for rate in section["rates"]:
            share = "" if rate["of_plain_copy"] is None else f"{rate['of_plain_copy']:.0%}"
            rows.append(
                [rate["name"], section["title"], f"{rate['bytes_per_second'] / 1e9:.1f}", share]
            )
    return table(["`doctor`", "On", "GB/s", "Of a plain copy"], rows)


def rehearsals(result: Json) -> str:
    rows: list[list[object]] = []
    for part, backend in ("main-job", "cuda"), ("main-job", "host"), ("7b-job", "cuda"):
        report = figures(result, part).get(backend, {})
        if report.get("weights"):
            phases = report["measured_phases"]
            last = sum(it["seconds"] for it in phases if it["step"] == phases[-1]["step"])
            keys = "gpu_peak_bytes", "measured_gpu_peak_bytes", "measured_moved_bytes_per_step"
            sizes = [f"{report[key] / GIB:.2f}" for key in keys]
            weights = ", ".join(f"{name} {digest}" for name, digest in report["weights"].items())
            rows.append([f"`{part}`", backend, *sizes, f"{last:.2f}", weights])
    sizes = ["Predicted peak, GiB", "Measured", "Moved in a step"]
    return table(["Rehearsal", "Backend", *sizes, "Last step, s", "Final weights"], rows)


def benchmarks(result: Json) -> str:
    rows: list[list[object]] = []
    for kind in figures(result, "benchmarks").values():
        for row in kind["rows"]:
            ours, theirs = row["seconds"], row["peer_seconds"]
            times = [
                f"{ours * 1e3:.2f}",
                row["peer"],
                f"{theirs * 1e3:.2f}",
                f"{theirs / ours:.0%}",
            ]
            rows.append([row["work"], f"{kind['parameters'] / 1e6:,.1f}M", *times])
    return table(["Work", "Parameters", "Ours, ms", "Peer", "Its ms", "Our speed"], rows)


def python_moves(result: Json) -> str:
    rows: list[list[object]] = []
    for name, move in figures(result, "python-moves").get("moves", {}).items():
        rates = [f"{move[key] / 1e9:.1f}" for key in ("bytes_per_second", "plain_bytes_per_second")]
        rows.append([name, *rates, f"{move['ratio']:.0%}"])
    return table(["`Placement`", "GB/s", "Plain pinned copies", "Our speed"], rows)


def hand_overs(result: Json) -> str:
    times = figures(result, "python-moves").get("hand_over_seconds", {})
    rows: list[list[object]] = [[way, f"{seconds * 1e3:.1f}"] for way, seconds in times.items()]
    return table(["One model out and another in", "ms"], rows)


def memory(result: Json) -> str:
    found = figures(result, "memory")
    rows: list[list[object]] = []
    floors = []
    for shape in found.get("shapes", []):
        for kind in filter(shape.get, ["forward", "train"]):
            peaks = shape[kind]
            predicted, allocated, reserved = (
                f"{peaks[f'{key}_bytes'] / GIB:.2f}"
                for key in ("predicted", "allocated", "reserved")
            )
            rows.append(
                [shape["shape"], kind, predicted, allocated, f"{peaks['error']:+.2%}", reserved]
            )
            floors.append(peaks["floor_bytes"])
    if not rows:
        return ""
    heads = ["Shape", "Pass", "Predicted, GiB", "Allocated", "Error", "Reserved"]
    low, high = (size // MIB for size in found["predicted_floor_bytes"])
    return (
        f"{table(heads, rows)}\n\nThe model's code was {found['model_code']}. "
        f"The process floor was {min(floors) // MIB} to {max(floors) // MIB} MiB, "
        f"and {low} to {high} MiB were predicted."
    )


def python_tests(result: Json) -> str:
    counts = figures(result, "python-tests")
    text = "Of the Python package's CUDA tests, {passed} passed, {failed} failed and {skipped} were skipped."
    return text.format(**counts) if counts else ""


def summary(result: Json) -> str:
    return "\n\n".join(section(result) for section in (heading, parts, targets))


def markdown(result: Json) -> str:
    sections = (
        summary,
        rates,
        rehearsals,
        benchmarks,
        python_moves,
        hand_overs,
        memory,
        python_tests,
    )
    return "\n\n".join(filter(None, (section(result) for section in sections)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="the JSON file that a run wrote")
    path = parser.parse_args().result
    try:
        print(markdown(json.loads(path.read_text())))
    except OSError as error:
        parser.error(f"cannot read {path}: {error.strerror}")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        parser.error(f"{path} is not a result of the bundle: {error!r}")


if __name__ == "__main__":
    main()
