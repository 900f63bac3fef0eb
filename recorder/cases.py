"""The launches of cli/tests/runs/recordings.jsonl."""

from typing import NamedTuple

MODELS = "recorder/models"
ROLES = "actor_rollout_ref"
# TRL's engine, and ms-swift's.
COLOCATED = "--use_vllm true --vllm_mode colocate --vllm_gpu_memory_utilization 0.3"


class Case(NamedTuple):
    framework: str
    options: str  # The recorder's own.
    settings: str  # The framework's, which `shardlock check` is given too.


def verl(model: str, gpus: int, sequences_per_gpu: int, micro_batch: int, more: str = "") -> str:
    return f"""
        {ROLES}.model.path={MODELS}/{model} {ROLES}.rollout.name=vllm algorithm.adv_estimator=grpo
        trainer.n_gpus_per_node={gpus} data.max_prompt_length=1024 data.max_response_length=3072
        data.train_batch_size={gpus * sequences_per_gpu}
        {ROLES}.actor.ppo_mini_batch_size={gpus * sequences_per_gpu}
        {ROLES}.actor.ppo_micro_batch_size_per_gpu={micro_batch}
        {ROLES}.rollout.log_prob_micro_batch_size_per_gpu={micro_batch}
        {ROLES}.ref.log_prob_micro_batch_size_per_gpu={micro_batch} {more}
    """


def trl(model: str, more: str) -> str:
    return f"""
        --model_name_or_path {MODELS}/{model} {COLOCATED} --vllm_max_model_length 1024
        --max_completion_length 768 --per_device_train_batch_size 4 --num_generations 4 {more}
    """


def swift(model: str, more: str) -> str:
    return f"""
        --rlhf_type grpo --model {MODELS}/{model} {COLOCATED} --vllm_max_model_len 1024
        --max_length 256 --max_completion_length 768 --per_device_train_batch_size 4
        --num_generations 4 --torch_dtype bfloat16 {more}
    """


LORA = f"{ROLES}.model.lora_rank=32 {ROLES}.rollout.load_format=safetensors"
FSDP2 = f"{ROLES}.actor.strategy=fsdp2 {ROLES}.ref.strategy=fsdp2 {ROLES}.actor.use_kl_loss=True"
UNEVEN = "--mean-tokens 2048 --max-tokens 4096"
# Each is squeezed twice: with the expandable segments that verl turns on, and with fixed ones.
SQUEEZED = {
    "verl-0.5b": ("--mean-tokens 1024", verl("Qwen2.5-0.5B", 4, 4, 2)),
    "verl-1.5b-fsdp2": (UNEVEN, verl("Qwen2.5-1.5B", 4, 12, 4, FSDP2)),
    "verl-3b": (UNEVEN, verl("Qwen2.5-3B", 4, 6, 2)),
    "verl-7b-lora": (f"{UNEVEN} --rank 1", verl("Qwen2.5-7B", 4, 8, 4, LORA)),
}
START_UP = "--mean-tokens 1024 --steps 0 --rank 1"
ACCUMULATES = "--gradient_accumulation_steps 2"

CASES = {
    "verl-7b-start-up": Case("verl", START_UP, verl("Qwen2.5-7B", 8, 2, 2)),
    "verl-llama-8b-start-up": Case("verl", START_UP, verl("Llama-3.1-8B", 8, 2, 2)),
    "trl-0.5b": Case("trl", "--mean-tokens 1024", trl("Qwen2.5-0.5B", f"--beta 0.1 {ACCUMULATES}")),
    "trl-1.5b-lora": Case(
        "trl", "--mean-tokens 1024", trl("Qwen2.5-1.5B", "--use_peft true --dtype bfloat16")
    ),
    "swift-0.5b": Case(
        "swift", "--mean-tokens 1024", swift("Qwen2.5-0.5B", f"--tuner_type full {ACCUMULATES}")
    ),
    "swift-1.5b-lora": Case(
        "swift", "--mean-tokens 1024", swift("Qwen2.5-1.5B", "--tuner_type lora")
    ),
    "swift-1.5b-fsdp2": Case(
        "swift",
        "--mean-tokens 1024 --gpus 4",
        swift("Qwen2.5-1.5B", f"--tuner_type full --fsdp fsdp2 {ACCUMULATES}"),
    ),
}
for name, (options, settings) in SQUEEZED.items():
    CASES[name] = Case("verl", f"{options} --squeeze", settings)
    CASES[f"{name}-fixed"] = Case("verl", f"{options} --squeeze --fixed-segments", settings)
