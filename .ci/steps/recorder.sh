#!/usr/bin/env bash
# The recorder still gives its fixture's figures. With it, TRL and ms-swift run under the guard over
# the driver double, where offloads really move tensors, and must move in their recipes' order.
set -euo pipefail
. .ci/trainers.sh

install_package "$(environment vllm)" "$(environment swift)"
scratch=$(mktemp -d)
trap 'wait; rm -rf "$scratch"' EXIT
export HF_DATASETS_CACHE=$scratch/datasets MODELSCOPE_CACHE=$scratch/modelscope

# quietly COMMAND...: prints all of its output only if it fails.
quietly() {
  local log
  log=$("$@" 2>&1) && tail -n 1 <<<"$log" || { echo "$log" && false; }
}

model=recorder/models/Qwen2.5-0.5B
grpo=(--order --mean-tokens 64 --max_completion_length 48 --use_vllm true --vllm_mode colocate
  --per_device_train_batch_size 2 --num_generations 2 --gradient_accumulation_steps 2 --beta 0.1)
swift=(recorder/record swift "${grpo[@]}" --rlhf_type grpo --model $model --tuner_type full
  --vllm_max_model_len 64 --sleep_level 1 --offload_model true --offload_optimizer true)

{ quietly "${swift[@]}" && quietly "${swift[@]}" --gpus 2 --fsdp fsdp2; } &
swift_job=$!
quietly "$PYTHON" recorder/fixture.py --check verl-0.5b
quietly recorder/record trl "${grpo[@]}" --model_name_or_path $model --vllm_max_model_length 64 \
  --vllm_enable_sleep_mode true
wait "$swift_job"
