"""Runs the command over collections of real launches, and prints what docs/launches.md reports.

launches.py SHARDLOCK expected FOLDER     scripts, with their results in a README's table
launches.py SHARDLOCK known-good FILE     settings that are known to run
launches.py SHARDLOCK corpus NAME CHECKOUT [FLAG...]
                                          the RL launches of a public repository
"""

import collections
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

Report = dict[str, Any]
SHARDLOCK = str(Path(sys.argv[1]).resolve())
OTHER_VENDORS = r"npu|ascend|mindspeed|amd|rocm|xpu"
# The stand-ins for a model that is not on this machine.
DENSE, SPARSE = "meta-llama/Llama-3.1-8B", "Qwen/Qwen3-30B-A3B"
# Where each repository keeps its launches, and what tells those of RL from its other files.
CORPORA = {
    "verl": (["examples/**/*.sh", "verl/experimental/**/*.sh"], r"main_ppo|async_main"),
    "slime": (["scripts/**/*.sh", "examples/**/*.sh"], r"--advantage-estimator"),
    "OpenRLHF": (["examples/**/*.sh"], r"train_ppo"),
    "verl-recipe": (["**/*.sh"], r"actor_rollout_ref|main_dapo"),
    "Search-R1": (["**/*.sh"], r"actor_rollout_ref"),
    "EasyR1": (["examples/**/*.sh"], r"verl\.trainer\.main"),
    "open-r1": (["recipes/*/grpo/*.yaml"], r"num_generations"),
    "trl": (
        ["examples/**/*.py", "examples/**/*.ipynb"],
        r"(GRPO|RLOO|OnlineDPO|NashMD|XPO|PPO|GKD|GOLD|Distillation|SDFT|SDPO)Trainer\(",
    ),
    "ms-swift": (["examples/**/*.sh", "examples/**/*.yaml"], r"rlhf_type[ :=]+\"?(grpo|ppo|gkd)"),
}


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
    # Skywork's reward model is a fine-tuned Llama.
    if "Skywork-Reward-Llama" in case["settings"].get("reward_model", ""):
        arguments += [f"--model=reward={DENSE}"]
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


def with_stand_ins(arguments: list[str], checkout: Path, model: str) -> tuple[list[str], Report]:
    """Supplies the model, the variables and the GPUs that the command asks for, and nothing else."""
    while True:
        report = run("check", arguments, checkout)[1]
        message = report.get("error", {}).get("message", "")
        if role := re.search(r"--model (\w+)=PATH", message):
            more = f"--model={role[1]}={model}"
        elif name := re.search(r"(?:asks for|--env) (\w+(?==VALUE)|[A-Z_0-9]+)", message):
            more = f"--env={name[1]}={8 if 'GPU' in name[1] or 'PROC' in name[1] else 1}"
        elif "--gpus" in message:
            more = "--gpus=8"
        else:
            return arguments, report
        if more in arguments:
            return arguments, report
        arguments = [*arguments, more]


def corpus(name: str, checkout: Path, flags: list[str]) -> None:
    patterns, sign = CORPORA[name]
    # TRL's examples name no launcher, so they run on one GPU.
    model = "Qwen/Qwen2.5-0.5B" if name == "trl" else DENSE
    counts: collections.Counter[str] = collections.Counter()
    for path in sorted(path for pattern in patterns for path in checkout.glob(pattern)):
        file = str(path.relative_to(checkout))
        text = path.read_text(errors="replace") if path.is_file() else ""
        if not re.search(sign, text):
            continue
        if any(re.fullmatch(OTHER_VENDORS, word) for word in re.split(r"[^a-z]+", file.lower())):
            counts["left out: not for NVIDIA's GPUs"] += 1
            continue
        given = [file, *([] if "--gpu" in flags else ["--gpu", "h100"]), *flags]
        arguments, report = with_stand_ins(given, checkout, model)
        if "needs a model with routed experts" in json.dumps(report):
            arguments, report = with_stand_ins(given, checkout, SPARSE)
        detail = report.get("headline") or report["error"]["message"]
        outcome = report.get("verdict", "no verdict")
        if "CHECK_CHANGES" in os.environ and "error" not in report:
            check_changes(arguments, report, checkout)
        counts[outcome] += 1
        print(f"{outcome}: {shlex.join(arguments)}: {detail}", file=sys.stderr)
    print(f"{name}: {', '.join(f'{count} {outcome}' for outcome, count in counts.most_common())}")


if __name__ == "__main__":
    match sys.argv[2:]:
        case ["expected", folder]:
            expected(Path(folder))
        case ["known-good", path]:
            known_good(Path(path))
        case ["corpus", name, checkout, *flags] if name in CORPORA:
            corpus(name, Path(checkout), flags)
        case _:
            sys.exit(__doc__)
