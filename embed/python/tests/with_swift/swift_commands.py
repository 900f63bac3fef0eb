"""The arguments of `swift rlhf` for a tiny model, and the files that they name.

Import it before ms-swift.
"""

import json
import os

import tiny

# ms-swift then asks nothing of ModelScope, and vLLM leaves out ms-swift's plug-in for other chips.
os.environ.update(USE_HF="1", LOG_LEVEL="ERROR", VLLM_PLUGINS="")
COLOCATED = "--use_vllm true --vllm_mode colocate --vllm_max_model_len 64"

REWARD = """
from swift.rewards import ORM, orms


class Letters(ORM):
    def __call__(self, completions, **_):
        return [float(sum(map(ord, completion)) % 7) for completion in completions]


orms["letters"] = Letters
"""


def prepare(folder, output):
    model = tiny.save_model(folder / "model")
    reward_model = tiny.save_model(folder / "reward", labels=1)
    (folder / "letters.py").write_text(REWARD)
    prompts = [[{"role": "user", "content": "a" * length}] for length in range(1, 17)]
    chats = [[*prompt, {"role": "assistant", "content": "yes"}] for prompt in prompts]
    for name, rows in (("prompts", prompts), ("chats", chats)):
        lines = (json.dumps({"messages": messages}) + "\n" for messages in rows)
        (folder / f"{name}.jsonl").write_text("".join(lines))

    common = f"""
        --model {model} --model_type qwen2 --template qwen2_5 --system x --check_model false
        --torch_dtype float32 --tuner_type full --max_length 60 --max_completion_length 3
        --max_steps 3 --per_device_train_batch_size 2 --gradient_accumulation_steps 1
        --learning_rate 1e-2 --dataloader_num_workers 0 --dataset_num_proc 1
        --output_dir {output} --logging_steps 1 --report_to none --disable_tqdm true
    """
    reward = f"--reward_model {reward_model} --reward_model_type qwen2 --reward_template qwen2_5"
    return {
        "reward": reward,
        "grpo": f"""{common} --rlhf_type grpo --dataset {folder}/prompts.jsonl --num_generations 2
            --external_plugins {folder}/letters.py --reward_funcs letters""",
        "gkd": f"""{common} --rlhf_type gkd --dataset {folder}/chats.jsonl --lmbda 0.5 --max_steps 6
            --teacher_model {model} --teacher_model_type qwen2""",
        "ppo": f"""{common} {reward} --rlhf_type ppo --dataset {folder}/prompts.jsonl
            --per_device_train_batch_size 4 --num_train_epochs 1 --num_ppo_epochs 2
            --num_sample_generations 0""",
    }
