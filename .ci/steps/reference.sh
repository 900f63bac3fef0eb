# Compares the model crate and the executor with a larger set of PyTorch's records, where one is at hand.
set -euo pipefail

reference=${SHARDLOCK_REFERENCE:-../shared/pytorch}
if [ ! -d "$reference" ]; then
  echo "no reference records; skipped"
  exit 0
fi

. .ci/python.sh
records=$(mktemp -d)
trap 'rm -rf "$records"' EXIT

"$PYTHON" - "$reference" "$records" <<'PYTHON'
import json
import sys
from pathlib import Path

reference, records = map(Path, sys.argv[1:])
configs = {p.parent.name: json.loads(p.read_text()) for p in reference.glob("models/*/config.json")}
renamed = {
    "world_size": "shards",
    "gradient_checkpointing": "checkpointing",
    "reshard_after_forward": "reshard",
}

with (records / "manifests.jsonl").open("w") as out:
    for name, config in sorted(configs.items()):
        expected = json.loads((reference / "models" / name / "expected.json").read_text())
        record = {
            "name": name,
            "config": config,
            "parameters": expected["total_parameters"],
            "tensors": expected["tensor_count"],
            "lora_32_parameters": expected["lora"]["parameters"],
            "lora_32_tensors": expected["lora"]["tensor_count"],
            "shard_bytes": {n: s["padded_bytes_per_rank"] for n, s in expected["fsdp2_fp32"].items()},
        }
        print(json.dumps(record), file=out)

with (records / "peaks.jsonl").open("w") as out:
    for entry in json.loads((reference / "memory.json").read_text())["cases"]:
        name = entry["case"].pop("model")
        record = {
            "name": name,
            "config": configs[name],
            "case": {renamed.get(key, key): value for key, value in entry["case"].items()},
            "forward": entry["result"]["logprob_forward"]["peak"]["total"],
            "train": entry["result"]["train_step"]["peak"]["total"],
        }
        print(json.dumps(record), file=out)


def flat(tensors):
    return tensors["weight"] + tensors["bias"]


numerics = json.loads((reference / "numerics.json").read_text())
for run in numerics["adamw"]:
    last = run["steps"][-1]
    run.update(initial=flat(run["initial"]), mean=flat(last["exp_avg"]), variance=flat(last["exp_avg_sq"]))
    for step in run["steps"]:
        step.update(grads=flat(step["grads"]), norm=step["total_norm"], params=flat(step["params"]))
cases = numerics["rounding"]
numerics["rounding"] = {key: [int(case[key], 16) for case in cases] for key in ("f32", "bf16", "f16")}
(records / "numerics.json").write_text(json.dumps(numerics))
PYTHON

SHARDLOCK_RECORDS=$records cargo test --quiet -p shardlock-model --test peer -- --nocapture
SHARDLOCK_NUMERICS=$records/numerics.json cargo test --quiet -p shardlock-tests --test executor pytorch::
