"""Records the first rank of `swift rlhf --rlhf_type grpo`, with a colocated engine that holds nothing."""

import swift_commands  # isort: skip

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import meter
import stand_ins
import trainers
from swift.infer_engine import protocol
from swift.pipelines import rlhf_main
from swift.rlhf_trainers import GRPOTrainer, rollout_mixin

MOVES = [
    "_move_model_to_vllm",
    "offload_model",
    "load_model",
    "offload_optimizer",
    "load_optimizer",
]
TOKEN = 65
TEMPLATE_TOKENS = 30  # What the chat template adds to a prompt, at one token for each byte.


class Core(stand_ins.Engine):  # type: ignore[misc]
    model_config = None

    def generate(self) -> Any:
        tokens = [TOKEN] * self.completion_tokens
        message = protocol.ChatMessage("assistant", "a" * len(tokens))
        choice = protocol.ChatCompletionResponseChoice(0, message, "length", token_ids=tokens)
        return protocol.ChatCompletionResponse("model", [choice], protocol.UsageInfo(1, 1, 2))


class VllmEngine:
    """ms-swift's wrapper of an engine."""

    def __init__(self, completion_tokens: int) -> None:
        self.engine = self.inner_model = Core(completion_tokens)
        self.max_model_len = 2**20

    @property
    def inner_model_executor(self) -> SimpleNamespace:
        return SimpleNamespace(is_sleeping=self.engine.is_sleeping())

    def infer(self, requests: list[Any], *_: Any, **__: Any) -> list[Any]:
        return [self.engine.generate() for _ in requests]


def main(scratch: Path) -> None:
    options, flags = trainers.parse(__doc__)
    model = flags.index("--model") + 1
    flags[model] = stand_ins.model_folder(flags[model], scratch)
    stand_ins.join_as(0, options.gpus)
    stand_ins.install()

    prompt_tokens = max(options.mean_tokens // 4, TEMPLATE_TOKENS + 1)
    row = {"messages": [{"role": "user", "content": "a" * (prompt_tokens - TEMPLATE_TOKENS)}]}
    (scratch / "prompts.jsonl").write_text(f"{json.dumps(row)}\n" * 4096)
    (scratch / "letters.py").write_text(swift_commands.REWARD)
    flags += f"""
        --dataset {scratch}/prompts.jsonl --dataset_num_proc 1 --output_dir {scratch}/out
        --external_plugins {scratch}/letters.py --reward_funcs letters
        --model_type qwen2 --template qwen2_5 --system x --check_model false
    """.split()
    mixin = rollout_mixin.RolloutTrainerMixin
    mixin._prepare_vllm_engine = lambda _: VllmEngine(options.mean_tokens - prompt_tokens)
    rollout_mixin.patch_vllm_moe_model_weight_loader = lambda _: None

    starts = {
        "sync": (mixin, "_fast_infer"),
        "rollout": (mixin, "_infer_single_or_multi_turn"),
        "log-probs": (GRPOTrainer, "_score_completions"),
        "update": (GRPOTrainer, "compute_loss"),
    }
    trainers.mark_phases(meter.Meter(options), options.steps, starts)
    with trainers.under_guard(options, "ms-swift", flags, [(mixin, name) for name in MOVES]):
        trainers.train(lambda: rlhf_main(flags))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
