"""GRPO with a LoRA adapter on one GPU."""

import argparse

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

GROUP = 8


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model-id", default="Qwen/Qwen2.5-1.5B-Instruct")
    parser.add_argument("--rank", type=int, default=16)
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model_id, dtype=torch.bfloat16)
    config = GRPOConfig(
        output_dir="out",
        per_device_train_batch_size=GROUP * 2,
        num_generations=GROUP,
        max_completion_length=1024,
    )
    GRPOTrainer(
        model=model,
        reward_funcs=lambda completions, **_: [-float(len(text)) for text in completions],
        args=config,
        train_dataset=load_dataset("trl-lib/tldr", split="train"),
        peft_config=LoraConfig(r=args.rank, target_modules="all-linear"),
    ).train()


if __name__ == "__main__":
    main()
