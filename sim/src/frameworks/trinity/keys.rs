//! Trinity-RFT's keys, from `trinity/common/config.py`.

use crate::frameworks::table::{Row, harmless, never, only, read, watched};

#[rustfmt::skip]
pub(super) const KEYS: &[Row] = &[
    read("mode", "both"),
    read("cluster.{node_num,gpu_per_node}", ""),
    read("model.{model_path,max_model_len,max_prompt_tokens,max_response_tokens}", ""),
    read("model.critic_model_path", "${model.model_path}"),
    read("model.lora_configs.0.lora_rank", "32"),
    read("algorithm.algorithm_type", "ppo"),
    read("algorithm.repeat_times", "1"),
    read("algorithm.bypass_old_logprobs", "true"),
    read("buffer.batch_size", "1"),
    read("buffer.train_batch_size", "0"),
    read("synchronizer.sync_method", "nccl"),
    read("synchronizer.sync_interval", "1"),
    read("trainer.trainer_strategy", "fsdp2"),
    read("trainer.{param_offload,optimizer_offload,offload_policy}", "false"),
    read("trainer.use_dynamic_bsz", "true"),
    read("trainer.max_token_len_per_gpu", ""),
    read("trainer.ulysses_sequence_parallel_size", "1"),
    read("explorer.{rollout_model,auxiliary_models.*}.{engine_num,tensor_parallel_size,data_parallel_size}", "1"),
    read("explorer.{rollout_model,auxiliary_models.*}.gpu_memory_utilization", "0.9"),
    read("explorer.{rollout_model,auxiliary_models.*}.dtype", "bfloat16"),
    read("explorer.{rollout_model,auxiliary_models.*}.enforce_eager", "false"),
    read("explorer.auxiliary_models.*.{model_path,max_model_len}", ""),
    read("explorer.rollout_model.weight_sync_buffer_size", "1024"),

    only("trainer.trainer_strategy", "{fsdp,fsdp2}", "a training back end other than FSDP, such as Megatron"),
    only("trainer.trainer_type", "verl", "a trainer other than verl's"),
    only("trainer.use_remove_padding", "true", "padded batches"),
    only("algorithm.optimizer.optimizer_type", "adam{,w}", "an optimizer other than AdamW"),
    only("explorer.*.engine_type", "vllm{,_async}", "an engine other than vLLM, such as SGLang"),
    only("explorer.*.pipeline_parallel_size", "1", "pipeline parallelism in the engine"),
    never("explorer.*.enable_expert_parallel", "expert parallelism in the engine"),
    never("model.{tinker,external_model}.enable", "a remote model"),
    never("trainer.trainer_config_path", "verl's own settings inside Trinity-RFT's"),
    only("trainer.trainer_config.*.enable_gradient_checkpointing", "true", "verl's own settings inside Trinity-RFT's"),
    never("trainer.trainer_config.*_offload", "verl's own settings inside Trinity-RFT's"),
    never("stages.*", "a run in several stages; check each stage's settings alone"),

    harmless("trainer.trainer_config{,.trainer.*,.*.optim.*,.*.grad_clip,.*.clip_ratio*,.*.checkpoint.*}"),
    harmless("trainer.trainer_config.*.{cliprange_value,ppo_epochs,shuffle,loss_agg_mode,kl_ctrl.*}"),
    // Trinity-RFT sets these from its own keys, and ignores them here.
    harmless("trainer.trainer_config.*.{*max_token_len_per_gpu,*use_dynamic_bsz,use_remove_padding,ppo_mini_batch_size}"),
    harmless("trainer.trainer_config.*.{actor,ref,critic}.{strategy,ulysses_sequence_parallel_size,use_kl_loss}"),
    harmless("trainer.{name,save_*,enable_preview,total_steps,grad_*,balance_batch,critic_warmup,fix_*,max_checkpoints_to_keep}"),
    harmless("trainer.{trust_remote_code,megatron.*}"),
    harmless("explorer.*.{name,model_path,seed,use_v1,enable_*,temperature,top_*,logprobs,max_*,min_*,repetition_penalty}"),
    harmless("explorer.*.{ignore_eos,chat_template*,*_parser,base_port,api_key,trust_remote_code,rope_*,extra_engine_args}"),
    watched("{trainer,explorer.rollout_model,explorer.auxiliary_models}.*"),
];
