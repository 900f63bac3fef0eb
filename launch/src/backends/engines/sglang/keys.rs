//! What each of SGLang's server arguments means for memory. They are the fields of `ServerArgs`,
//! from 0.4.6 to 0.5.12, and those of later versions that bear most on memory.

use std::sync::LazyLock;

use crate::recipe::table::{Row, Table, harmless, never, only, read, watched};

/// The flags whose names are not those of their fields, and the later names of fields.
pub(super) const ALIASES: [(&str, &str); 17] = [
    ("tensor_parallel_size", "tp_size"),
    ("tp", "tp_size"),
    ("data_parallel_size", "dp_size"),
    ("dp", "dp_size"),
    ("expert_parallel_size", "ep_size"),
    ("ep", "ep_size"),
    ("pipeline_parallel_size", "pp_size"),
    ("attention_context_parallel_size", "attn_cp_size"),
    ("moe_data_parallel_size", "moe_dp_size"),
    ("speculative_draft_model", "speculative_draft_model_path"),
    ("model", "model_path"),
    ("attn_dp_size", "dp_size"),
    ("cuda_graph_max_bs_decode", "cuda_graph_max_bs"),
    ("cuda_graph_bs_decode", "cuda_graph_bs"),
    ("disable_decode_cuda_graph", "disable_cuda_graph"),
    ("disable_prefill_cuda_graph", "disable_piecewise_cuda_graph"),
    ("cuda_graph_max_bs_prefill", "piecewise_cuda_graph_max_tokens"),
];

pub(super) static TABLE: LazyLock<Table> = LazyLock::new(|| Table::new(&[KEYS]));

#[rustfmt::skip]
const KEYS: &[Row] = &[
    read("{mem_fraction_static,max_running_requests,max_total_tokens,context_length,dtype}", ""),
    read("{chunked_prefill_size,max_prefill_tokens,tp_size,dp_size,ep_size,moe_dense_tp_size}", ""),
    read("enable_{dp_attention,dp_lm_head,ep_moe,deepep_moe,memory_saver,weights_cpu_backup}", ""),
    read("{disable_cuda_graph,disable_cuda_graph_padding,cuda_graph_max_bs,cuda_graph_bs}", ""),
    read("{enable,disable,enforce}_piecewise_cuda_graph", ""),
    read("{enable_deterministic_inference,attention_backend,deepep_mode}", ""),
    read("speculative_{num_steps,num_draft_tokens,eagle_topk}", ""),

    only("quantization", "{fp8,w8a8_fp8}", "this quantisation of SGLang's weights"),
    only("kv_cache_dtype", "{auto,bf16,bfloat16,fp8_e4m3,fp8_e5m2}", "this dtype of SGLang's KV cache"),
    only("moe_a2a_backend", "{none,deepep}", "this way for SGLang to reach its experts"),
    only("speculative_algorithm", "{eagle,nextn}", "speculative decoding, other than with the model's own MTP layer"),
    only("{pp_size,attn_cp_size,moe_dp_size}", "1", "pipeline, context or expert-data parallelism in SGLang"),
    only("{dcp_size,dwdp_size,*_dwdp_size,lm_head_vp_size,shared_experts_tp_size}", "{0,1}", "this kind of parallelism in SGLang"),
    never("{enable_prefill_cp,enable_dense_mlp_attn_tp,enable_shared_experts_attn_tp,enable_kv_cache_sharding}", "this kind of parallelism in SGLang"),
    never("{enable_paged_experts,enable_unified_memory,enable_flexkv,language_model_only}", "this mode of SGLang"),
    only("{cpu_offload_gb,offload_group_size}", "{0,-1}", "SGLang with weights on the host"),
    only("ep_num_redundant_experts", "0", "redundant experts in SGLang"),
    only("disaggregation_mode", "null", "separate SGLang servers for prefill and decoding"),
    only("load_format", "{auto,dummy*,pt,safetensors,fastsafetensors,npcache,sharded_state,remote*,runai*}", "this format of SGLang's weights"),
    only("device", "cuda", "SGLang on other devices than NVIDIA's"),
    never("{config,cuda_graph_config,cuda_graph_backend_*}", "SGLang's settings in a file, or its graphs by phase"),
    never("{speculative_draft_model_path,enable_multi_layer_eagle,speculative_adaptive}", "a draft model other than one MTP layer"),
    never("{enable_hierarchical_cache,enable_lmcache,enable_hisparse,disaggregation_decode_enable_offload_kvcache}", "a KV cache on the host"),
    never("{lora_paths,enable_lora,max_lora_rank}", "adapters that SGLang is given apart from the actor's"),
    never("{torchao_config,modelopt_quant,quantize_and_serve,rl_quant_profile,kt_weight_path,kt_amx_weight_path}", "this quantisation of SGLang's weights"),
    never("{enable_symm_mem,enable_torch_symm_mem,enable_mscclpp}", "SGLang's symmetric memory"),
    never("{enable_double_sparsity,enable_pdmux,dllm_algorithm,elastic_ep_backend,enable_elastic_expert_backup}", "this mode of SGLang"),
    never("{enable_prefill_context_parallel,enable_nsa_prefill_context_parallel}", "context parallelism in SGLang"),
    never("{is_embedding,encoder_only,language_only,prefill_only_disable_kv_cache}", "SGLang serving only a part of a model"),

    // These take memory that is not counted.
    watched("{enable_return_routed_experts,enable_return_indexer_topk,enable_return_hidden_states}"),
    watched("{json_model_override_args,enable_fp32_lm_head,enable_eplb,enable_two_batch_overlap,enable_nccl_nvls}"),
    watched("{enable_torch_compile,enable_draft_weights_cpu_backup,keep_mm_feature_on_device,mm_enable_dp_encoder}"),
    watched("{piecewise_cuda_graph_max_tokens,piecewise_cuda_graph_tokens,enable_breakable_cuda_graph}"),
    watched("{enable_prefix_mm_cache,enable_mm_global_cache,expert_distribution_recorder_mode}"),

    // These divide its pool, and leave the size of that as it is.
    harmless("{page_size,*mamba*,swa_full_tokens_ratio,hybrid_kvcache_ratio,disable_hybrid_swa_memory,*radix*}"),
    // These do nothing without an argument that is refused above.
    harmless("{hicache_*,*_hicache_*,hisparse_*,hierarchical_*,disaggregation_*,ds_*,kt_*,offload_*,modelopt_*,dllm_*,pdmux_*,pp_*}"),
    harmless("{*lora*,speculative_*,*eplb_*,elastic_ep_*,mooncake_*,encoder_*,*_cp_mode,sm_group_num,num_reserved_decode_tokens,max_micro_batch_size}"),
    // Kernels.
    harmless("{*_backend,*flashinfer*,triton_*,*_fusion,enable_fused_*,enable_triton_kernel_moe,disable_custom_all_reduce,enable_p2p_check,deepep_config}"),
    harmless("{*impl,nsa_decode,nsa_prefill,enable_beta_spec,torch_compile_max_bs,piecewise_cuda_graph_compiler,rl_on_policy_target,enable_cudagraph_gc,pre_warm_nccl,enable_quant_communications}"),
    harmless("{*_overlap*,tbo_*,enable_attn_tp_input_scattered,enable_deepep_waterfill,enable_precise_*,ep_dispatch_algorithm,init_expert_location,enable_mis}"),
    // Scheduling and sampling.
    harmless("{schedule*,*priority*,*prefill_delayer*,prefill_*,*stream*,load_balance_method,load_watch_interval,max_queued_requests,num_continuous_decode_steps}"),
    harmless("{enable_mixed_chunk,enable_dynamic_*,disable_chunked_prefix_cache,allow_auto_truncate,sleep_on_idle,random_seed,*sampling*,batch_notify_size}"),
    harmless("{*_parser,*_template*,constrained_*,*outlines*,tool_server,*thinking*,enable_custom_logit_processor,multi_item_*,enable_dp_attention_local_*}"),
    // Files, processes, the network and logs.
    harmless("{model_*,*tokenizer*,served_model_name,revision,trust_remote_code,*_dir,*_path,*_file,*_folder,*weight_loader*,weight_version,modelexpress_config}"),
    harmless("{host,port,*_port,*_url,*_addr,*_key,ssl_*,enable_ssl_refresh,enable_http2,grpc_*,nnodes,node_rank,base_gpu_id,gpu_id_step,numa_node,use_ray}"),
    harmless("{*timeout*,*warmup*,gc_*,custom_*,checkpoint_engine_*,delete_ckpt_after_loading,kv_events_config,forward_hooks,msprobe_*,expert_distribution_*}"),
    harmless("{*log*,*metric*,*bucket*,*trace*,*debug*,*nvtx*,*profile*,show_time_cost,collect_tokens_histogram,enable_cache_report,enable_nan_detection}"),
    harmless("{enable_multimodal,mm_*,limit_mm_*,enable_broadcast_mm_*,enable_adaptive_dispatch_to_encoder,disable_fast_image_processor}"),
    // slime's own.
    harmless("{router_*,server_concurrency}"),
];
