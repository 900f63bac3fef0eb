//! What each of Megatron's settings means for memory. Read in megatron-core 0.18.0.

use crate::recipe::table::{Row, harmless, never, only, read};

/// The fields of `TransformerConfig`, `OptimizerConfig` and `DistributedDataParallelConfig`.
pub(crate) const FIELDS: &[Row] = &[
    read("{tensor,pipeline,virtual_pipeline,expert}_model_parallel_size", ""),
    read("{context_parallel_size, expert_tensor_parallel_size, sequence_parallel}", ""),
    read("num_layers_in_{first,last}_pipeline_stage", ""),
    read("{pipeline_model_parallel_layout, mtp_num_layers}", ""),
    read("account_for_{embedding,loss}_in_pipeline_split", ""),
    read("recompute_{granularity,method,num_layers,modules,modules.*}", ""),
    read(
        "moe_{layer_recompute, expert_capacity_factor, pad_expert_input_to_capacity,
            token_dispatcher_type, enable_deepep}",
        "",
    ),
    read("{use_distributed_optimizer, grad_reduce_in_fp32, use_precision_aware_optimizer}", ""),
    read("optimizer_{cpu_offload,offload_fraction}", ""),
    read("{exp_avg_dtype, exp_avg_sq_dtype, main_grads_dtype}", ""),
    read("{num_layers, hidden_size, num_attention_heads, num_moe_experts, moe_router_topk}", ""),
    never("{fp8, fp8_param, fp8_param_gather}", "training in FP8"),
    never("{fp4, fp4_param, fp4_param_gather}", "training in FP4"),
    never(
        "{use_kitchen, use_kitchen_attention, quant_recipe, activation_func_fp8_input_store}",
        "quantised training",
    ),
    never("{enable_cuda_graph, external_cuda_graph, optimizer_cuda_graph}", CUDA_GRAPHS),
    only("cuda_graph_impl", "none", CUDA_GRAPHS),
    never(
        "{cpu_offloading, fine_grained_activation_offloading, moe_paged_stash}",
        "offloading activations under Megatron",
    ),
    only("cpu_offloading_num_layers", "0", "offloading activations under Megatron"),
    never("{use_megatron_fsdp, use_custom_fsdp}", "Megatron-FSDP"),
    only("optimizer", "{adam,adamw}", "an optimizer other than Adam under Megatron"),
    never("use_layer_wise_distributed_optimizer", "the layer-wise distributed optimizer"),
    only("num_distributed_optimizer_instances", "1", "several distributed optimizers"),
    only("main_params_dtype", "{fp32,float32,torch.float32}", "master weights below fp32"),
    only("store_param_remainders", "true", "whole masters under the precision-aware optimizer"),
    only(
        "attention_backend",
        "{,attnbackend.}{auto,flash,fused}",
        "attention that keeps its scores, under Megatron",
    ),
    only("transformer_impl", "transformer_engine", "layers that are not Transformer Engine's"),
    only("hidden_dropout", "0", "dropout's masks under Megatron"),
    only("mlp_chunks_for_training", "1", "an MLP that is run in chunks"),
    never("fp32_residual_connection", "a residual stream in fp32"),
    never("distribute_saved_activations", "saved activations that are spread over ranks"),
    never("num_microbatches_with_partial_activation_checkpoints", "recomputation by micro-batch"),
    never("microbatch_group_size_per_vp_stage", "another order of an interleaved pipeline"),
    never("{tp_comm_overlap, nccl_ub, symmetric_ar_type}", "buffers registered for collectives"),
    never(
        "{overlap_moe_expert_parallel_comm, delay_wgrad_compute, defer_embedding_wgrad_compute,
            overlap_dispatch_backward_with_experts_wgrad}",
        "a schedule that delays part of backward",
    ),
    never(
        "{hybrid_context_parallel, dynamic_context_parallel, sequence_packing_scheduler}",
        "context parallelism that changes with the batch",
    ),
    never(
        "{reduce_scatter_with_fp32_accumulation, param_name_patterns_for_fp32_local_accumulation}",
        "gradients in two dtypes",
    ),
    never("{mtp_use_repeated_layer, mtp_standalone}", "this kind of multi-token prediction"),
    never("{moe_latent_size, moe_expert_rank_capacity_factor}", "this kind of expert layer"),
    never(
        "{is_hybrid_model, heterogeneous_block_specs, mtp_hybrid_override_pattern}",
        "Mamba's layers, or layers of different shapes",
    ),
    only("experimental_attention_variant", "gated_delta_net", "this kind of attention"),
    only("moe_flex_dispatcher_backend", "deepep", "the HybridEP dispatcher"),
    only("cp_comm_type", "{p2p,a2a}", "context parallelism that gathers keys and values"),
    // The checkpoint would not load with another shape, so the model's config gives these.
    harmless(
        "{num_query_groups, ffn_hidden_size, kv_channels, add_bias_linear, add_qkv_bias,
            gated_linear_unit, activation_func, normalization, qk_layernorm, qk_l2_norm,
            attention_output_gate, multi_latent_attention, q_lora_rank, kv_lora_rank, qk_head_dim,
            qk_pos_emb_head_dim, v_head_dim, moe_layer_freq, moe_ffn_hidden_size, softmax_type,
            moe_shared_expert_intermediate_size, moe_shared_expert_gate, window_size,
            window_attn_skip_freq, no_rope_freq, mrope_section, rope_type, beta_fast, beta_slow,
            mscale, mscale_all_dim, original_max_position_embeddings, softmax_scale,
            glu_linear_offset, activation_func_clamp_value,
            apply_residual_connection_post_layernorm, rotary_*, layernorm_*, linear_*, mamba_*,
            dsa_indexer_*, swiglu, moe_layer_freq.*, window_size.*, use_gated_attention}",
    ),
    // The two ends of a job's range have every fusion on and every fusion off.
    harmless(
        "{bias_activation_fusion, masked_softmax_fusion, bias_dropout_fusion, apply_rope_fusion,
            persist_layer_norm, memory_efficient_layer_norm, gradient_accumulation_fusion,
            cross_entropy_loss_fusion, cross_entropy_fusion_impl, fused_single_qkv_rope,
            fused_residual_rmsnorm, use_te_activation_func,
            use_transformer_engine_op_fuser, mla_down_proj_fusion, moe_permute_fusion,
            moe_router_fusion, moe_grouped_gemm, moe_use_legacy_grouped_gemm,
            moe_single_grouped_weight, moe_single_grouped_bias, use_grouped_gemm_for_dense_mlp,
            moe_mlp_glu_interleave_size, gradient_reduce_div_fusion, use_flash_attn, use_fused_*,
            apply_dsa_kernel_fusion, use_*_gdn, use_naive_l2norm,
            deallocate_pipeline_outputs, clone_scatter_output_in_embedding}",
    ),
    // These change routing within the range of the experts' load, or only its arithmetic.
    harmless(
        "moe_{router_load_balancing_type, router_topk_limited_devices, router_num_groups,
            router_group_topk, router_pre_softmax, router_topk_scaling_factor, router_dtype,
            router_score_function, router_enable_expert_bias, router_bias_update_rate,
            router_force_load_balancing, router_force_biased, router_padding_for_*, aux_loss_coeff,
            z_loss_coeff, input_jitter_eps, token_dropping, token_drop_policy, per_layer_logging,
            apply_probs_on_input, shared_expert_overlap, enable_routing_replay, deepep_num_sms}",
    ),
    // Buckets are views of the one buffer, so when they are sent changes nothing.
    harmless(
        "{overlap_grad_reduce, overlap_param_gather, overlap_param_gather_with_optimizer_step,
            align_param_gather, bucket_size, num_buckets, pad_buckets_for_high_nccl_busbw,
            average_in_collective, overlap_p2p_comm, overlap_p2p_comm_warmup_flush, batch_p2p_comm,
            batch_p2p_sync, use_ring_exchange_p2p, pipeline_model_parallel_comm_backend,
            context_parallel_algo, cp_partition_mode, use_arbitrary_attention_mask,
            hierarchical_context_parallel_sizes, high_priority_a2a_comm_stream,
            variable_seq_lengths, overlap_cpu_optimizer_d2h_h2d, pin_cpu_grads, pin_cpu_params,
            use_torch_optimizer_for_cpu_offload}",
    ),
    harmless(
        "{lr, min_lr, decoupled_lr, decoupled_min_lr, weight_decay, decoupled_weight_decay,
            apply_wd_to_qk_layernorm, loss_scale, initial_loss_scale, min_loss_scale,
            loss_scale_window, hysteresis, adam_beta1, adam_beta2, adam_eps, clip_grad,
            grad_norm_skip_threshold, log_num_zeros_in_grad, check_for_nan_in_grad,
            check_for_large_grads, mtp_loss_scaling_factor, attention_dropout, qk_clip,
            qk_clip_alpha, qk_clip_threshold, log_max_attention_logit, calculate_per_token_loss,
            apply_query_key_layer_scaling, attention_softmax_in_fp32, deterministic_mode,
            batch_invariant_mode, disable_bf16_reduced_precision_matmul, use_te_rng_tracker,
            perform_initialization, use_cpu_initialization, init_model_with_meta_device,
            init_method_std, embedding_init_method_std, use_mup, mup_*, config_logger_dir,
            barrier_with_L1_time, hetereogenous_dist_checkpoint, test_mode}",
    ),
    // These do nothing without a setting that is refused above, or only in Megatron's own inference.
    harmless(
        "{fp8_*, fp4_*, tp_only_amax_red, first_last_layers_bf16, num_layers_at_*_in_bf16,
            reuse_grad_buf_for_mxfp8_param_ag, disable_parameter_transpose_cache,
            kitchen_attention_backend, cuda_graph_*, cpu_offloading_*, offload_modules,
            min_offloaded_tensor_size, fine_grained_offloading_*, moe_paged_stash_*, moe_hybridep_*,
            moe_permute_fusion_into_hybridep, tp_comm_*, wgrad_deferral_limit,
            ep_overlap_early_attn_memory_release, max_seqlen_per_dp_cp_rank, sgd_momentum, muon_*,
            lion_*, soap_*, adaptive_muon_*, data_parallel_sharding_strategy, fsdp_*,
            outer_dp_sharding_strategy, megatron_fsdp_*, keep_fp8_transpose_cache,
            suggested_communication_unit_size, disable_symmetric_registration, inference_*,
            flash_decode, cache_mla_latents, mlp_chunks_for_prefill, nccl_all_reduce_for_prefill,
            moe_pad_experts_for_cuda_graph_inference}",
    ),
];

/// The flags of Megatron-LM that are not called as a field is.
pub(crate) const ARGUMENTS: &[Row] = &[
    read("decoder_{first,last}_pipeline_num_layers", ""),
    read("{num_layers_per_virtual_pipeline_stage, num_virtual_stages_per_pipeline_rank}", ""),
    read("{accumulate_allreduce_grads_in_fp32, grad_reduce_in_bf16, fp16}", ""),
    read("{recompute_activations, make_vocab_size_divisible_by, num_experts}", ""),
    never("fp8_format", "training in FP8"),
    never("fp4_format", "training in FP4"),
    never("use_torch_fsdp2", "FSDP2 under Megatron"),
    harmless(
        "{vocab_size, padded_vocab_size, disable_bias_linear, norm_epsilon,
            group_query_attention, untie_embeddings_and_output_weights, position_embedding_type,
            use_rotary_position_embeddings, no_position_embedding, max_position_embeddings,
            use_rope_scaling, rope_scaling_factor, apply_layernorm_1p, seq_length, bf16,
            no_rope_fusion, no_masked_softmax_fusion, no_bias_swiglu_fusion, no_bias_gelu_fusion,
            no_bias_dropout_fusion, no_gradient_accumulation_fusion, no_persist_layer_norm,
            no_overlap_p2p_communication, no_check_for_nan_in_loss_and_grad, ddp_bucket_size,
            ddp_num_buckets, ddp_average_in_collective, no_pin_cpu_grads, no_pin_cpu_params,
            enable_experimental}",
    ),
];

const CUDA_GRAPHS: &str = "CUDA graphs in Megatron's trainer";

/// The config class that a setting is a field of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Transformer,
    Optimizer,
    Ddp,
}

impl Class {
    /// Whether it has `name`, which is a field that is read.
    pub(super) fn has(self, name: &str) -> bool {
        match name {
            "use_distributed_optimizer" => self != Self::Transformer,
            "grad_reduce_in_fp32" => self == Self::Ddp,
            _ if name.contains("optimizer") || name.ends_with("_dtype") => self == Self::Optimizer,
            _ => self == Self::Transformer,
        }
    }
}

/// What Megatron-LM's command line calls the field `name`, if not that.
pub(super) fn flag_for(name: &str) -> Option<&'static str> {
    Some(match name {
        "num_layers_in_first_pipeline_stage" => "decoder_first_pipeline_num_layers",
        "num_layers_in_last_pipeline_stage" => "decoder_last_pipeline_num_layers",
        "virtual_pipeline_model_parallel_size" => "num_virtual_stages_per_pipeline_rank",
        "num_moe_experts" => "num_experts",
        _ => return None,
    })
}
