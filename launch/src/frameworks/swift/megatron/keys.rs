//! The keys of `megatron rlhf`, from `swift/megatron/arguments/`.
//!
//! Megatron's own fields are named here too, since ms-swift has only some of them, with defaults of
//! its own.

use super::super::releases::V4_0;
use crate::recipe::table::{Row, harmless, never, only, read, saves, watched};

const CUDA_GRAPHS: &str = "CUDA graphs in Megatron's trainer";

#[rustfmt::skip]
pub(super) const KEYS: &[Row] = &[
    read("swift:{megatron,ray}", ""),
    never("{use_ray,device_groups*}", "Ray, other than by `megatron rlhf --use_ray true --config FILE`"),
    // What stays in the roles' tables of the Ray pipeline.
    read("{train,rollout,teacher}.gpus", "").since(V4_0),
    read("{colocate_groups,colocate_groups.*,teacher.model,teacher.vllm_max_model_len}", "").since(V4_0),
    read("teacher.vllm_tensor_parallel_size", "1").since(V4_0),
    read("teacher.vllm_gpu_memory_utilization", "0.9").since(V4_0),
    read("teacher.vllm_max_num_seqs", "256").since(V4_0),
    read("teacher.vllm_enforce_eager", "false").since(V4_0),
    only("{rollout,teacher}.vllm_data_parallel_size", "1", "data parallelism inside an engine of the Ray pipeline"),
    only("{rollout,teacher}.dtype", "auto", "an engine of the Ray pipeline with a dtype of its own"),
    never("rollout.model", "an engine with another model than the trainer's"),
    harmless("{rollout,teacher}.{load_format,trust_remote_code}"),
    harmless("teacher.vllm_{enable_prefix_caching,engine_kwargs.max_logprobs}"),
    read("{model,teacher_model,reward_model,reward_model.*,torch_dtype,bf16,fp16}", ""),
    read("{max_length,max_model_len,rope_scaling,rope_scaling.*}", ""),
    read("train_type", "full"),
    read("tuner_type", "${train_type}").since(V4_0),
    read("{mcore_adapter,mcore_ref_adapter}", "").since(V4_0),
    read("{target_modules.*,gkd_logits_topk}", ""),
    read("sft_alpha", "0"),
    read("{seq_kd,sync_ref_model,log_entropy,language_model_only,group_by_length,async_save}", "false"),
    read("{delta,off_policy_sequence_mask_delta,truncation_strategy,soft_cache_length,save_total_limit}", ""),
    read("router_replay_mode", "disabled"),

    read("{micro_batch_size,num_iterations,vllm_tensor_parallel_size}", "1"),
    read("global_batch_size", "16"),
    read("{generation_batch_size,steps_per_generation}", ""),
    read("num_generations", "8"),
    read("max_completion_length", "512"),
    read("{padding_free,use_vllm,use_distributed_optimizer}", "true"),
    read("vllm_enforce_eager", "false"),
    read("{vllm_max_model_len,vllm_max_num_seqs,vllm_engine_kwargs.max_num_batched_tokens}", ""),

    read("{tensor,pipeline,expert}_model_parallel_size", "1"),
    read("{context_parallel_size,expert_tensor_parallel_size}", "1"),
    read("virtual_pipeline_model_parallel_size", "").since(V4_0),
    read("{decoder_first_pipeline_num_layers,decoder_last_pipeline_num_layers,pipeline_model_parallel_layout}", ""),
    read("account_for_{embedding,loss}_in_pipeline_split", "false"),
    read("{sequence_parallel,optimizer_cpu_offload,use_precision_aware_optimizer}", "false"),
    read("accumulate_allreduce_grads_in_fp32", "false").since(V4_0),
    read("optimizer_offload_fraction", "1"),
    read("{main_grads_dtype,exp_avg_dtype,exp_avg_sq_dtype}", "fp32"),
    read("recompute_granularity", "selective"),
    read("recompute_{method,num_layers,modules,modules.*}", ""),
    read("moe_token_dispatcher_type", "alltoall"),
    read("moe_{layer_recompute,pad_expert_input_to_capacity,enable_deepep}", "false"),
    read("{moe_expert_capacity_factor,mtp_num_layers,megatron_extra_kwargs}", ""),
    // The reader of Megatron's settings goes through these.
    harmless("megatron_extra_kwargs.*"),

    only("optimizer", "adam", "an optimizer other than Adam under Megatron"),
    only("main_params_dtype", "{fp32,float32,torch.float32}", "master weights below fp32"),
    only("attention_backend", "{,attnbackend.}{auto,flash,flash_*,fused}", "attention that keeps its scores, under Megatron"),
    only("cp_comm_type", "{p2p,a2a}", "context parallelism that gathers keys and values"),
    never("{fp8_format,fp8_param_gather}", "training in FP8"),
    never("{fp4_format,fp4_param_gather}", "training in FP4"),
    never("optimizer_cuda_graph", CUDA_GRAPHS),
    never("use_megatron_fsdp", "Megatron-FSDP"),
    never("tp_comm_overlap", "buffers registered for collectives"),
    never("microbatch_group_size_per_vp_stage", "another order of an interleaved pipeline"),
    never("sequence_packing_scheduler", "context parallelism that changes with the batch"),
    never("mtp_shared_weights", "this kind of multi-token prediction"),
    never("packing", "packed rows in online training under Megatron"),
    never("{quant_method,quant_bits}", "quantised weights under Megatron"),
    never("{device_map*,max_memory*}", "a model spread over GPUs by layer"),
    never("modules_to_save*", "training more than a plain adapter"),
    only("lora_dtype", "{,torch.}{bfloat16,float16}", "an adapter in fp32 under Megatron"),
    saves("target_{modules,regex}", "all-linear", "an adapter on fewer modules"),
    saves("mlp_padding_free", "false", "an MLP that skips padding"),

    // ms-swift 3 passed its flags on to Megatron-LM.
    read("{num_layers_per_virtual_pipeline_stage,num_virtual_stages_per_pipeline_rank}", "").before(V4_0),
    read("{num_layers,hidden_size,num_attention_heads,num_experts,moe_router_topk}", "").before(V4_0),
    read("{adapter_load,ref_adapter_load}", "").before(V4_0),
    never("microbatch_group_size_per_virtual_pipeline_stage", "another order of an interleaved pipeline").before(V4_0),
    only("transformer_impl", "transformer_engine", "layers that are not Transformer Engine's").before(V4_0),
    only("hidden_dropout", "0", "dropout's masks under Megatron").before(V4_0),
    harmless(
        "{load, save, ref_load, load_safetensors, save_interval, save_retain_interval, ckpt_dir,
            ckpt_format, auto_detect_ckpt_format, exit_on_missing_checkpoint, no_initialization,
            ckpt_fully_parallel_load, ckpt_assume_constant_structure, initialize_embedding,
            max_epochs, eval_interval, log_interval, log_params_norm, log_throughput, logging_level,
            tensorboard_log_interval, log_timers_to_tensorboard, log_memory_to_tensorboard,
            no_log_learning_rate_to_tensorboard, log_validation_ppl_to_tensorboard, wandb_save_dir,
            num_workers, dataloader_type, no_data_sharding, seq_length, deterministic_mode,
            distributed_backend, distributed_timeout_minutes, manual_gc_interval, use_flash_attn,
            no_rope_fusion, no_bias_swiglu_fusion, attention_dropout, padded_vocab_size,
            max_position_embeddings, moe_router_bias_update_rate}",
    ).before(V4_0),
    // These were keys, and are now the negations of keys.
    harmless("no_{masked_softmax,bias_dropout,gradient_accumulation}_fusion"),

    // The two ends of a job's range have every fusion on and every fusion off.
    harmless(
        "{masked_softmax_fusion, bias_dropout_fusion, bias_activation_fusion, apply_rope_fusion,
            gradient_accumulation_fusion, cross_entropy_loss_fusion, cross_entropy_fusion_impl,
            moe_grouped_gemm, moe_permute_fusion, apply_dsa_kernel_fusion, use_fused_mhc,
            linear_decoupled_in_proj}",
    ),
    // These change routing within the range of the experts' load, or only its arithmetic.
    harmless("moe_{router_load_balancing_type,aux_loss_coeff}{,.*}"),
    harmless("moe_{router_dtype,z_loss_coeff,shared_expert_overlap,token_drop_policy}"),
    // Buckets are views of the one buffer, and the communicators are counted from the start.
    harmless(
        "{overlap_grad_reduce, overlap_param_gather, overlap_param_gather_with_optimizer_step,
            align_grad_reduce, align_param_gather, overlap_p2p_comm, batch_p2p_comm,
            cp_partition_mode, nccl_comm_warmup, ddp_backend, ddp_timeout, local_rank}",
    ),
    // Either bridge gathers one layer's tensors on the GPU, wherever it then puts them.
    read("bridge_backend", "mcore-bridge"),
    harmless("offload_bridge"),
    // This trainer ignores them.
    harmless(
        "{move_model_batches, sequence_parallel_size, max_new_tokens, attn_impl, experts_impl,
            skip_megatron_init, _teacher_use_disable_adapter, ray_exp_name}",
    ),
    // The options of what is refused above, and of models that have no description.
    harmless(
        "{fp8_recipe, fp8_amax_*, fp4_recipe, muon_*, sgd_momentum, data_parallel_sharding_strategy,
            strict_fsdp_dtensor_load, bnb_4bit_*, hqq_axis, packing_length, csa_dense_mode,
            mhc_recompute_layer_num, engram_tokenizer_map, dsa_indexer_*}",
    ),
    harmless(
        "{lr, min_lr, lr_*, weight_decay, weight_decay_incr_style, start_weight_decay,
            end_weight_decay, apply_wd_to_qk_layernorm, clip_grad, adam_beta1, adam_beta2, adam_eps,
            train_iters, num_train_epochs, calculate_per_token_loss, apply_query_key_layer_scaling,
            attention_softmax_in_fp32, mtp_loss_scaling_factor, mtp_decoder_input_detach,
            advantage_estimator, importance_sampling_level, lora_alpha, lora_dropout, lora_bias,
            use_rslora, calculate_KL, reference_free, f_divergence_type}",
    ),
    // An evaluation has the micro-batches of training.
    harmless("{eval_iters,eval_steps,num_generations_eval,metric_for_best_model,greater_is_better}"),
    harmless(
        "{output_dir, save_steps, save_strategy, save_safetensors, save_missing_weights, merge_lora,
            no_save_optim, no_save_rng, no_load_optim, no_load_rng, finetune, hub_token,
            use_persistent_ckpt_worker, dist_ckpt_*, distrib_optim_fully_reshardable_mem_efficient,
            perform_initialization, use_cpu_initialization}",
    ),
    harmless("{mcore_model,mcore_ref_model}").since(V4_0),
    harmless(
        "{seed, data_seed, te_rng_tracker, data_parallel_random_init, data_sharding, dataloader_*,
            remove_unused_columns, manual_gc, manual_gc_eval, manual_gc_steps, logging_steps,
            report_to, report_to.*, tensorboard_dir, tensorboard_queue_size, wandb_project,
            wandb_exp_name, callbacks, callbacks.*}",
    ),
    harmless("vllm_{server_*,enable_prefix_caching}"),
    harmless("{vit_attn_impl,vit_gradient_checkpointing_kwargs*,gradient_checkpointing_kwargs*}"),
];

#[rustfmt::skip]
pub(super) const OTHERS: &[Row] = &[
    harmless("{config,ENV.*,NPROC_PER_NODE,NNODES,CUDA_VISIBLE_DEVICES,nproc_per_node,nnodes,num_gpus,num_nodes}"),
    watched("*"),
];
