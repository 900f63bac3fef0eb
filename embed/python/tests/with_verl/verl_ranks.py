"""python verl_ranks.py MODELS OUT: one rank of verl's FSDP2 engines in PPO's order.

Each case runs with no guard, and then with `external_lib=shardlock.verl`.
"""

import json
import os
import sys
import warnings
from pathlib import Path

import tiny

A = "actor_rollout_ref"
LORA = [f"{A}.model.lora_rank=2", f"{A}.model.target_modules=[q_proj]"]
OFFLOADS = [
    f"{section}.{part}_offload=True"
    for section in (f"{A}.actor.fsdp_config", "critic.fsdp")
    for part in ("param", "optimizer")
]
# The model, verl's settings, and whether there is a critic.
CASES = {
    "critic": ("tied", OFFLOADS, True),
    "untied": ("untied", [], True),  # All but the first rank start on meta.
    "resumed": ("tied", [f"{A}.rollout.free_cache_engine=False"], False),
    "offload-policy": ("untied", [f"{A}.actor.fsdp_config.offload_policy=True"], False),
    "lora": ("untied", LORA, False),
    "merged-lora": ("tied", [*LORA, f"{A}.model.lora.merge=True"], False),
    "replicated": ("tied", [f"{A}.actor.fsdp_config.fsdp_size=1"], False),
}


def run(case, models, out, *more):
    from verl_job import Job

    model, settings, critic = CASES[case]
    with Job(models / model, *settings, *more, critic=critic) as job:
        job.step()
        if case == "resumed":
            checkpoint = str(out / f"checkpoint{len(more)}")
            job.worker.save_checkpoint(checkpoint)
            job.step()
            job.worker.load_checkpoint(checkpoint)
        job.step()
        result = {"losses": job.losses, "transitions": job.guard and job.guard.transitions}
        if job.guard:
            result["journals"] = str(job.guard._judge._journal.parent)
        return result


def main(models, out):
    import shardlock

    warnings.simplefilter("error", shardlock.ViolationWarning)
    rank = tiny.join()
    os.environ["SHARDLOCK_JOURNAL"] = str(out / "journals")
    plain = {case: run(case, models, out) for case in CASES}
    switch = f"{A}.model.external_lib=shardlock.verl"
    # As verl's driver does, before it starts any worker.
    from verl.utils.config import omega_conf_to_dataclass
    from verl_job import compose, settings_for

    omega_conf_to_dataclass(compose(*settings_for(models / "tied"), switch)[A].model)
    guarded = {case: run(case, models, out, switch) for case in CASES}
    (out / f"rank{rank}.json").write_text(json.dumps({"plain": plain, "guarded": guarded}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
