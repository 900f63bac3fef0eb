# GRPO on DeepSeek-V3 under verl and Megatron, with 16 pipeline stages on 512 GPUs.
# With SEQUENCES=4 it needs another layout.
ACTOR=actor_rollout_ref.actor
LAYERS=$ACTOR.megatron.override_transformer_config

python3 -m verl.trainer.main_ppo model_engine=megatron \
  algorithm.adv_estimator=grpo trainer.nnodes=64 trainer.n_gpus_per_node=8 \
  data.train_batch_size=512 data.max_prompt_length=2048 data.max_response_length=4096 \
  actor_rollout_ref.model.path=deepseek-ai/DeepSeek-V3 \
  $ACTOR.ppo_mini_batch_size=128 $ACTOR.use_kl_loss=true \
  $ACTOR.ppo_micro_batch_size_per_gpu="${SEQUENCES:-1}" \
  $ACTOR.megatron.pipeline_model_parallel_size=16 $ACTOR.megatron.expert_model_parallel_size=32 \
  $ACTOR.megatron.param_offload=true $ACTOR.megatron.optimizer_offload=true \
  +$LAYERS.num_layers_in_first_pipeline_stage=3 +$LAYERS.num_layers_in_last_pipeline_stage=2 \
  $LAYERS.recompute_granularity=full \
  $LAYERS.recompute_method=uniform $LAYERS.recompute_num_layers=1 \
  actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=1 \
  actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1 \
  actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=8 \
  actor_rollout_ref.rollout.tensor_model_parallel_size=32 \
  actor_rollout_ref.rollout.gpu_memory_utilization=0.7 actor_rollout_ref.rollout.max_model_len=6144 \
  "$@"
