"""Train a tiny generated model on the GPU, and compare each run with one rank on the CPU.

Usage: python smoke.py SHARDLOCK_TRAIN [--backend host]

It needs no network and no Python package. CUDA's libraries are looked for on the usual paths, and
in the `nvidia` wheels of this Python. It prints one JSON object, and exits with 1 if a run fails or
differs.
"""

import argparse
import json
import math
import os
import random
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORDS = ["?", "<end>", *"abcdefghijklmn"]
HIDDEN, INNER, LAYERS, HEADS, KV_HEADS = 32, 48, 2, 4, 2
STEPS = 3
SETTINGS = f"""
run.steps = {STEPS}
cluster.gpu_memory = "256MiB"
data.train = "prompts.jsonl"
data.max_prompt_tokens = 8
rollout = {{ prompts = 2, samples = 16, max_tokens = 3 }}
reward = {{ rule = "contains", cut_off = 0.3 }}
actor = {{ source = "model", lr = 1e-2 }}
critic.lr = 1e-2
"""

# For each run, the settings that decide its result, and those that only place its work.
RUNS = {
    "grpo": ("", "batch.micro_batch_sequences=8"),
    "ppo": (
        "run.algorithm=ppo loss.kl=0.1",
        "cluster.ranks=2 cluster.sequence_parallel=2 batch.offload_activations=true",
    ),
    "lora": ("actor.lora_rank=4", "cluster.ranks=2 actor.streamed=true"),
}
COMPARED = ["reward", "response_tokens", "actor/entropy", "actor/grad_norm", "critic/grad_norm"]
# Sums are taken in another order, and AdamW magnifies that. A wrong tensor changes far more.
TOLERANCE = 1e-2
RUN_SECONDS_MAX = 120

Metrics = list[dict[str, float]]


class RunFailed(Exception):
    pass


def shapes() -> dict[str, list[int]]:
    kv = HIDDEN // HEADS * KV_HEADS
    layer = {
        "input_layernorm": [HIDDEN],
        "self_attn.q_proj": [HIDDEN, HIDDEN],
        "self_attn.k_proj": [kv, HIDDEN],
        "self_attn.v_proj": [kv, HIDDEN],
        "self_attn.o_proj": [HIDDEN, HIDDEN],
        "post_attention_layernorm": [HIDDEN],
        "mlp.gate_proj": [INNER, HIDDEN],
        "mlp.up_proj": [INNER, HIDDEN],
        "mlp.down_proj": [HIDDEN, INNER],
    }
    modules = {"embed_tokens": [len(WORDS), HIDDEN], "norm": [HIDDEN]}
    for index in range(LAYERS):
        modules |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"model.{name}.weight": shape for name, shape in modules.items()}


def safetensors() -> bytes:
    generator, header, data = random.Random(0), {}, b""
    for name, shape in shapes().items():
        mean = 1.0 if "norm" in name else 0.0
        values = [mean + generator.uniform(-0.2, 0.2) for _ in range(math.prod(shape))]
        start = len(data)
        data += struct.pack(f"<{len(values)}f", *values)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def write_job(folder: Path) -> None:
    config = {
        "model_type": "llama",
        "vocab_size": len(WORDS),
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "tie_word_embeddings": True,
    }
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = {
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    model = folder / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(config))
    (model / "model.safetensors").write_bytes(safetensors())
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    prompts = [{"prompt": "a b c", "answer": "f"}, {"prompt": "d", "answer": "h"}]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(it) + "\n" for it in prompts))
    (folder / "job.toml").write_text(SETTINGS)


def environment() -> dict[str, str]:
    """Ours, with the libraries of NVIDIA's wheels after any that the user has named."""
    wheels = [str(it) for root in sys.path for it in sorted(Path(root).glob("nvidia/*/lib"))]
    folders = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *wheels])
    return {**os.environ, "LD_LIBRARY_PATH": ":".join(folders), "HF_HUB_OFFLINE": "1"}


def train(binary: Path, folder: Path, settings: str) -> Metrics:
    """The compared metrics of each step."""
    with tempfile.TemporaryDirectory(dir=folder) as output:
        command = [str(binary), str(folder / "job.toml"), f"run.output={output}", *settings.split()]
        try:
            done = subprocess.run(
                command,
                check=False,
                env=environment(),
                capture_output=True,
                text=True,
                timeout=RUN_SECONDS_MAX,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise RunFailed(str(error)) from error
        if done.returncode != 0:
            raise RunFailed(f"exit status {done.returncode}: {done.stderr[:1500].strip()}")
        reports = map(json.loads, Path(output, "metrics.jsonl").read_text().splitlines())
    steps = [report for report in reports if report["step"] > 0]
    return [{name: step[name] for name in COMPARED if name in step} for step in steps]


def require_agreement(found: Metrics, expected: Metrics) -> None:
    if len(found) != STEPS or not all(step["actor/grad_norm"] for step in expected):
        raise RunFailed(f"it did not train for {STEPS} steps")
    for number, (ours, theirs) in enumerate(zip(found, expected), 1):
        for name, value in theirs.items():
            # The log has null for a figure that is not finite.
            if ours.get(name) is None or not math.isclose(ours[name], value, rel_tol=TOLERANCE):
                raise RunFailed(f"step {number} has {name} {ours.get(name)}, not the CPU's {value}")


def check(binary: Path, folder: Path, backend: str, name: str) -> dict[str, object]:
    algorithm, placement = RUNS[name]
    report: dict[str, object] = {"name": name, "passed": False}
    try:
        report["cpu_steps"] = expected = train(binary, folder, algorithm)
        start = time.monotonic()
        found = train(binary, folder, f"{algorithm} {placement} cluster.backend={backend}")
        report |= {"steps": found, "seconds": round(time.monotonic() - start, 2)}
        require_agreement(found, expected)
    except RunFailed as error:
        return report | {"error": str(error)}
    return report | {"passed": True}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("binary", type=Path, help="what build-cuda wrote")
    parser.add_argument("--backend", choices=["cuda", "host"], default="cuda")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_job(Path(folder))
        binary = arguments.binary.resolve()
        runs = [check(binary, Path(folder), arguments.backend, name) for name in RUNS]
    passed = all(run["passed"] for run in runs)
    print(json.dumps({"backend": arguments.backend, "passed": passed, "runs": runs}))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
