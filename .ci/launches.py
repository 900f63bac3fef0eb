"""Runs the command over collections of real launches, and prints what docs/launches.md reports.

launches.py SHARDLOCK expected FOLDER     scripts, with their results in a README's table
launches.py SHARDLOCK known-good FILE     settings that are known to run
launches.py SHARDLOCK verl CHECKOUT VERSION [MODEL]
                                          verl's examples; MODEL stands in for those not at hand
"""

import collections
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

Report = dict[str, Any]
SHARDLOCK = str(Path(sys.argv[1]).resolve())


def run(command: str, arguments: list[str], folder: Path = Path()) -> tuple[int, Report]:
    done = subprocess.run(
        [SHARDLOCK, command, "--json", *arguments],
        cwd=folder,
        env={**os.environ, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode not in (0, 1, 2):
        sys.exit(f"{arguments}: {done.stderr}")
    return done.returncode, json.loads(done.stdout)


def require(holds: bool, what: object) -> None:
    if not holds:
        sys.exit(f"wrong: {what}")


def check_changes(arguments: list[str], report: Report, folder: Path = Path()) -> None:
    """The fix and the break-even length do what they say, and the plan does no harm."""
    order = ["ok", "at-risk", "fails"]

    def rank(more: list[str]) -> int:
        return order.index(run("check", arguments + more, folder)[1]["verdict"])

    fix, length = report["fix"], report["fits_up_to_tokens"]
    if fix and not fix["only_for"]:
        require(rank(fix["overrides"]) <= order.index(fix["verdict"]), (arguments, fix))
    require(not length or report["verdict"] == "at-risk", (arguments, length))
    plan = run("plan", arguments, folder)[1]
    planned = order.index(plan["verdict"])
    require(rank(plan["overrides"]) == planned, (arguments, plan["overrides"]))
    for item in [[argument] for argument in plan["advice"]] + plan["joint_advice"]:
        require(rank(plan["overrides"] + item) == 0, (arguments, item))
    require(planned <= order.index(report["verdict"]), (arguments, plan["overrides"]))


def expected(folder: Path) -> None:
    before = sorted(folder.iterdir())
    lines = (folder / "README.md").read_text().splitlines()
    rows = [[cell.strip(" `") for cell in line.split("|")] for line in lines if " `" in line]
    rows = [row[2:7] for row in rows if len(row) > 7]
    for command, status, verdict, rule, step in rows:
        code, report = run("check", shlex.split(command), folder)
        first = (report.get("findings") or [{}])[0]
        found = [code, report.get("verdict", "-"), first.get("rule", "-"), first.get("step", "-")]
        wanted = [status, verdict, rule, str(found[3]) if step == "any" else step]
        require([str(each) for each in found] == wanted, (command, found, report.get("error")))
        if code != 2:
            check_changes(shlex.split(command), report, folder)
    require(bool(rows) and sorted(folder.iterdir()) == before, "no rows, or a file appeared")
    print(f"{len(rows)} launches give their expected results")


def arguments_of(case: Report) -> list[str]:
    is_verl, card = case["framework"] == "verl", case["gpu"]
    version = "0.5" if case["framework_version"] == "v0.5.0" else "main"
    arguments = ["--from", f"{case['framework']}@{version}", "--gpus", str(card["count"])]
    arguments += ["--gpu-memory", f"{card['gib'] or 80}GiB"]
    arguments += ["--vllm", case["vllm_version"]] if "vllm_version" in case else []
    prefix = "" if is_verl else "--"
    return arguments + [f"{prefix}{key}={value}" for key, value in case["settings"].items()]


def known_good(path: Path) -> None:
    print("| Launch | Verdict | Peak, GiB | Fits up to, tokens | Stated |\n|---|---|---|---|---|")
    for case in json.loads(path.read_text())["cases"]:
        arguments = arguments_of(case)
        code, report = run("check", arguments)
        if code == 2:
            message = report["error"]["message"]
            require(message.startswith("not modelled"), (case["id"], message))
            print(f"| {case['id']} | {message.split(' (')[0]} | | | |")
            continue
        require(code == 0 or not case["gpu"]["gib"], (case["id"], report["findings"]))
        check_changes(arguments, report)
        low, high = (report[f"gpu_peak{end}_bytes"] / 2**30 for end in ("", "_high"))
        memory, batch = case["stated_measured_gib_per_gpu"], case.get("stated_max_batch")
        stated = f"{memory} GiB" if memory else f"largest batch {batch}" if batch else ""
        cells = [report["verdict"], f"{low:.1f} to {high:.1f}", report["fits_up_to_tokens"] or ""]
        print(f"| {case['id']} | {' | '.join(map(str, cells))} | {stated} |")
        if tried := case.get("stated_bisection_batch_per_gpu"):
            for outcome, size in ("passed", max(tried["passed"])), ("failed", min(tried["failed"])):
                keys = [key for key in case["settings"] if key.endswith("batch_size")]
                report = run(
                    "check", arguments + [f"{k}={size * case['gpu']['count']}" for k in keys]
                )[1]
                cells = [report["verdict"], "", report["fits_up_to_tokens"], f"{size} {outcome}"]
                print(f"| | {' | '.join(map(str, cells))} |")


def verl(checkout: Path, version: str, stand_in: list[str]) -> None:
    counts: collections.Counter[str] = collections.Counter()
    for script in sorted((checkout / "examples").rglob("*.sh")):
        if "main_ppo" not in script.read_text():
            continue
        arguments = [str(script.relative_to(checkout)), "--from", f"verl@{version}"]
        arguments += ["--gpu-memory", "80GiB"]
        report = run("check", arguments, checkout)[1]
        note = ""
        if stand_in and report.get("error", {}).get("message", "").startswith("cannot find"):
            arguments += ["--model", *stand_in]
            report, note = run("check", arguments, checkout)[1], " (stand-in model)"
        if "error" in report:
            detail = report["error"]["message"]
            outcome = detail.split(" (")[0] if detail.startswith("not modelled") else "other"
        else:
            check_changes(arguments, report, checkout)
            outcome = report["verdict"] + note
            detail = " ".join(finding["message"] for finding in report["findings"][:1])
        counts[outcome] += 1
        print(f"{arguments[0]}: {outcome}: {detail}", file=sys.stderr)
    for outcome, count in counts.most_common():
        print(f"{count:4} {outcome}")


if __name__ == "__main__":
    match sys.argv[2:]:
        case ["expected", folder]:
            expected(Path(folder))
        case ["known-good", path]:
            known_good(Path(path))
        case ["verl", checkout, version, *stand_in]:
            verl(Path(checkout), version, stand_in)
        case _:
            sys.exit(__doc__)
