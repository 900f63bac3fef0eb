#!/usr/bin/env bash
# GRPO on verl with four GPUs. It starts, generates and trains once. Adam's state appears inside
# that first step, and then leaves no room for the engine to wake.
#
#     shardlock check examples/grpo-verl.sh --gpu h100 --from verl@0.6    # fails in step 2
#     shardlock plan  examples/grpo-verl.sh --gpu h100 --from verl@0.6    # what to append
set -euo pipefail

MODEL=${MODEL:-Qwen/Qwen2.5-14B-Instruct}
GPUS=${GPUS:-4}

actor=(
  actor_rollout_ref.model.path="$MODEL"
  actor_rollout_ref.model.use_remove_padding=True
  actor_rollout_ref.actor.strategy=fsdp2
  actor_rollout_ref.actor.ppo_mini_batch_size=$((GPUS * 8))
  actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4
)
rollout=(
  actor_rollout_ref.rollout.name=vllm
  actor_rollout_ref.rollout.n=8
  actor_rollout_ref.rollout.gpu_memory_utilization=0.6
  actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8
)

python3 -m verl.trainer.main_ppo \
  algorithm.adv_estimator=grpo \
  data.train_files="$HOME/data/gsm8k/train.parquet" \
  data.val_files="$HOME/data/gsm8k/test.parquet" \
  data.train_batch_size=128 \
  data.max_prompt_length=512 \
  data.max_response_length=1024 \
  trainer.n_gpus_per_node="$GPUS" \
  "${actor[@]}" "${rollout[@]}" "$@"
