//! The keys that every trainer built on Transformers shares. A DeepSpeed file's are under
//! `deepspeed:`, and an Accelerate file's under `accelerate:`.

use crate::recipe::table::{Row, harmless, never, only, read, saves, watched};

/// The values of `optim` that `savings` reads.
const OPTIMIZERS: &str = "{adamw_torch,adamw_torch_fused,adamw_hf,adamw_apex_fused,\
    adamw_bnb_8bit,adamw_8bit,adamw_torch_4bit,adamw_torch_8bit,paged_adamw_8bit,paged_adamw_32bit,\
    lion_8bit,lion_32bit,paged_lion_8bit,paged_lion_32bit,rmsprop,rmsprop_bnb,rmsprop_bnb_8bit,\
    rmsprop_bnb_32bit,adafactor,adagrad,sgd}";

#[rustfmt::skip]
pub(crate) const KEYS: &[Row] = &[
    read("{deepspeed,fsdp,fsdp_config,generation_batch_size,steps_per_generation}", ""),
    read("{gradient_accumulation_steps,num_iterations,vllm_tensor_parallel_size}", "1"),
    read("{gradient_checkpointing,ds3_gather_for_generation}", "true"),
    read("{use_vllm,use_liger_kernel,use_liger_loss,vllm_enforce_eager}", "false"),
    read("optim", "adamw_torch_fused"),
    read("num_generations", "8"),
    read("{num_generations_eval,eval_strategy}", ""),
    read("max_completion_length", "512"),
    read("{activation_checkpointing,attn_impl,attn_implementation,lora_dtype,quant_method,quant_bits}", ""),
    read("{load_in_4bit,load_in_8bit,use_bnb_nested_quant,vllm_enable_expert_parallel}", "false"),
    read("bnb_4bit_use_double_quant", "true"),
    read("liger_kernel_config.{rms_norm,rope,swiglu,geglu}", "true"),
    read("{bf16,fp16,liger_kernel_config,bnb_4bit_quant_storage}", ""),
    read("lora_dropout", "0.05"),
    read("deepspeed:zero_optimization.stage", "0"),
    read("deepspeed:zero_optimization.{reduce_bucket_size,sub_group_size,overlap_comm,contiguous_gradients,offload_optimizer.ratio}", ""),
    read("deepspeed:zero_optimization.{,stage3_}{prefetch_bucket_size,max_live_parameters,max_reuse_distance,param_persistence_threshold,model_persistence_threshold}", ""),
    read("deepspeed:zero_optimization.offload_{optimizer,param}.device", "none"),

    read("accelerate:{num_processes,deepspeed_config.deepspeed_config_file}", ""),
    read("accelerate:distributed_type", "MULTI_GPU"),
    read("accelerate:{num_machines,fsdp_config.fsdp_version}", "1"),
    read("accelerate:deepspeed_config.zero_stage", "2"),
    read("accelerate:deepspeed_config.offload_{optimizer,param}_device", "none"),
    read("accelerate:fsdp_config.fsdp_{offload_params,activation_checkpointing}", "false"),
    read("accelerate:fsdp_config.fsdp_cpu_ram_efficient_loading", "true"),
    read("accelerate:fsdp_config.fsdp_reshard_after_forward", ""),
    read("accelerate:fsdp_config.fsdp_sharding_strategy", "FULL_SHARD"),

    only("accelerate:fsdp_config.fsdp_auto_wrap_policy", "transformer_based_wrap", "wrapping other than by layer"),
    only("accelerate:mixed_precision", "{no,bf16,fp16}", "computing in fp8"),
    never("accelerate:{use_cpu,parallelism_config*,megatron_lm_config*}", "training other than on data-parallel GPUs"),
    never("accelerate:fsdp_config.fsdp_ignored_modules*", "modules that FSDP leaves whole"),
    harmless("accelerate:deepspeed_config.deepspeed_{multinode_launcher,hostfile,exclusion_filter,inclusion_filter}"),
    harmless("accelerate:deepspeed_config.gradient_{clipping,accumulation_steps}"),
    harmless("accelerate:deepspeed_config.zero3_{init_flag,save_16bit_model}"),
    harmless("accelerate:deepspeed_config.offload_{optimizer,param}_nvme_path"),
    harmless("accelerate:fsdp_config.fsdp_{state_dict_type,sync_module_states,use_orig_params,transformer_layer_cls_to_wrap,min_num_params}"),
    // The pass is sized for one unit that is gathered ahead, and none of these gathers more.
    harmless("accelerate:fsdp_config.fsdp_{backward_prefetch,backward_prefetch_policy,forward_prefetch}"),

    only("optim", OPTIMIZERS, "this optimizer"),
    never("optim_args", "arguments of the optimizer, which can add to its state"),
    never("deepspeed:zero_optimization.cpu_offload{,_param,_params}", "DeepSpeed's older keys for offloading"),
    only("deepspeed:zero_optimization.memory_efficient_linear", "true", "linear layers that keep their gathered weights"),
    only("deepspeed:optimizer.type", "adam{,w}", "an optimizer other than AdamW"),
    only("attn_impl{,ementation}", "{*flash*,sdpa,flex*,eager}", "this kernel of attention"),
    only("*{hpz_partition_size,autotp_size,mics_shard_size}", "{0,1,-1}", "ZeRO over part of the ranks"),
    only("vllm_{pipeline,data}_parallel_size", "1", "pipeline or data parallelism in the engine"),
    only("quant_method", "bnb", "weights quantised other than by bitsandbytes"),
    only("bnb_4bit_compute_dtype", "{,torch.}{bfloat16,float16}", "4-bit weights that are dequantised to fp32"),
    never("{vllm_quantization,*zero_quantized_*}", "quantised weights"),
    never("use_cpu", "training other than on GPUs"),
    saves("{torch_compile,torch_compile_backend,torch_compile_mode}", "false", "a compiled model"),
    never("{*modules_to_save*,*target_parameters*,use_dora}", "training more than a plain adapter"),
    never("{device_map*,max_memory*,parallelism_config*}", "a model spread over GPUs by layer"),
    never("{use_galore,auto_find_batch_size,use_transformers_*}", "another way to train or generate"),
    read("{,lora_}target_modules.*", ""),
    saves("{,lora_}target_{modules,regex}", "all-linear", "an adapter on fewer modules"),
    saves("{activation_offloading,use_logits_to_keep}", "false", "offloaded or trimmed activations"),

    harmless("bnb_4bit_quant_type"),
    harmless("{lora_alpha,lora_bias,lora_task_type,lorap_*,use_rslora}"),
    harmless("vllm_{server_*,group_port,importance_*,structured_*,guided_*,model_impl,enable_prefix_caching}"),
    harmless("{dataloader_*,skip_memory_metrics,remove_unused_columns,label_names,length_column_name,train_sampling_strategy,ignore_data_skip}"),
    harmless("adam_{beta1,beta2,epsilon}"),
    harmless("lr_scheduler_{type,kwargs,kwargs.*}"),
    harmless("warmup_{steps,ratio}"),
    harmless("{learning_rate,weight_decay,max_grad_norm}"),
    harmless("{max_steps,num_train_epochs,seed,data_seed,full_determinism,tf32,average_tokens_across_devices,neftune_noise_alpha}"),
    harmless("logging_{dir,first_step,nan_inf_filter,steps,strategy}"),
    harmless("log_{level,level_replica,on_each_node}"),
    harmless("{disable_tqdm,debug,include_num_input_tokens_seen}"),
    harmless("{report_to,report_to.*,run_name,project,trackio_*,hub_*,push_to_hub,output_dir,local_rank,torch_empty_cache_steps}"),
    harmless("save_{on_each_node,only_model,steps,total_limit}"),
    harmless("{enable_jit_checkpoint,resume_from_checkpoint,restore_callback_states_from_checkpoint}"),
    harmless("do_{train,eval,predict}"),
    harmless("eval_{steps,delay,on_start,accumulation_steps,do_concat_batches,use_gather_object}"),
    harmless("{bf16,fp16}_full_eval"),
    harmless("{batch_eval_metrics,include_for_metrics,prediction_loss_only,metric_for_best_model,greater_is_better,load_best_model_at_end}"),
    // All of DDP's buckets together are as large as the gradients, whatever the size of one.
    harmless("ddp_{backend,broadcast_buffers,bucket_cap_mb,find_unused_parameters,static_graph,timeout}"),
    // These trainers compute their own loss, and turn the cache off in their passes.
    harmless("{label_smoothing_factor,use_cache,save_strategy}"),
    harmless("{gradient,activation}_checkpointing_kwargs{,.use_reentrant}"),
    harmless("accelerator_config{,.*}"),
    harmless("liger_kernel_config.*cross_entropy"),
    // Only optimizers that are refused read this.
    harmless("optim_target_modules"),
    // Stages 1 and 2 gather straight into the weights. The other sizes are those of NVMe's buffers.
    harmless("deepspeed:zero_optimization.offload_{optimizer,param}.{pin_memory,nvme_path,buffer_*,max_in_cpu,pipeline*,fast_init}"),
    harmless("deepspeed:zero_optimization.allgather_bucket_size"),
    harmless("deepspeed:zero_optimization.{allgather_partitions,reduce_scatter,round_robin_gradients,ignore_unused_parameters}"),
    harmless("deepspeed:zero_optimization.{,stage3_}gather_{16bit,fp16}_weights_on_model_save"),
    harmless("{deepspeed:zero_allow_untested_optimizer,deepspeed:zero_force_ds_cpu_optimizer,deepspeed:memory_breakdown}"),
    watched("{vllm_*,lora_*,fsdp_*,deepspeed_*,deepspeed:zero_*,*offload*,*_parallel*,*memory*,*quantiz*,sleep*}"),
    watched("accelerate:{deepspeed_config,fsdp_config}.*"),
    watched("deepspeed:{data_types.*,communication_data_type}"),
    watched("{bnb_*,load_in_*,quant_*}"),
    watched("{gradient,activation}_checkpointing_kwargs.*"),
    watched("liger_kernel_config.*"),
];
