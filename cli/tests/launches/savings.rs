//! Settings that change what weights, optimizers and passes take.

use super::{Launch, assert_says};

const TRL: &str = "trl grpo --model_name_or_path Qwen/Qwen2.5-7B --dtype bfloat16 \
    --per_device_train_batch_size 8 --max_completion_length 256 \"$@\"";

const DEEPSPEED: &str = "torchrun --nproc_per_node 8 trl/scripts/grpo.py --deepspeed ds.json \
    --model_name_or_path Qwen/Qwen2.5-32B --dtype bfloat16 --use_vllm --vllm_mode colocate \
    --vllm_tensor_parallel_size 4 --vllm_max_model_length 2048 --max_completion_length 1024 \
    --per_device_train_batch_size 1";

fn trl(gpu: &str) -> Launch {
    Launch::new(&[("run.sh", TRL)], &format!("--gpus 1 --gpu-memory {gpu} --max-tokens 512"))
}

/// A launch with these keys in DeepSpeed's `zero_optimization`.
fn deepspeed(keys: &str) -> Launch {
    let file = format!(r#"{{"bf16": {{"enabled": true}}, "zero_optimization": {{{keys}}}}}"#);
    Launch::new(&[("run.sh", DEEPSPEED), ("ds.json", &file)], "--gpu h100")
}

fn offloaded(more: &str) -> Launch {
    deepspeed(&format!(r#""stage": 3, "offload_optimizer": {{"device": "cpu"}}{more}"#))
}

fn job(launch: &Launch, more: &str) -> String {
    launch.text("check", &format!("{more} --emit-job"))
}

#[test]
fn four_bits_fit_a_card_that_sixteen_do_not() {
    let launch = trl("14GiB");
    assert_says(&launch.outcome("--use_peft"), "fails gpu-over-budget");
    assert_eq!(launch.outcome("--use_peft --load_in_4bit"), "ok");
    assert_says(&job(&launch, "--use_peft --load_in_4bit --use_bnb_nested_quant"), "nf4-double");
    assert_says(&launch.outcome("--load_in_4bit --load_in_8bit"), "not in both");
}

#[test]
fn quantised_weights_train_only_through_an_adapter() {
    assert_says(&trl("140GiB").outcome("--load_in_4bit"), "fails mode-conflict");
}

#[test]
fn only_codes_that_pass_for_floats_are_sharded() {
    let launch = Launch::new(&[("run.sh", TRL)], "--gpus 8 --gpu h100 --max-tokens 512");
    let sharded = "--accelerate_config fsdp1 --use_peft --load_in_4bit";
    assert_says(&launch.outcome(sharded), "not modelled: sharding quantised weights");
    assert_eq!(launch.outcome(&format!("{sharded} --bnb_4bit_quant_storage bfloat16")), "ok");
}

#[test]
fn a_checkpoint_that_is_quantised_already_is_held_as_it_is() {
    let outcome = |skipped: &str| {
        let config = format!(
            r#"{{"model_type": "llama", "num_key_value_heads": 8, "quantization_config": {{
                "quant_method": "bitsandbytes", "load_in_4bit": true,
                "llm_int8_skip_modules": ["{skipped}"]}}}}"#
        );
        let flags = "--from trl@1.20 --gpus 1 --gpu-memory 9GiB --max-tokens 512 --use_peft --model config.json";
        Launch::new(&[("run.sh", TRL), ("config.json", &config)], flags).outcome("")
    };
    assert_eq!(outcome("model.layers.1.mlp"), "ok");
    assert_says(&outcome("mlp"), "fails gpu-over-budget");
}

#[test]
fn only_trl_casts_the_adapter_of_a_quantised_model() {
    let script = "swift rlhf --rlhf_type grpo --model Qwen/Qwen2.5-7B --quant_method bnb \
        --quant_bits 4 --per_device_train_batch_size 8";
    let fp32 = "adapter_dtype = \"fp32\"";
    assert_says(&job(&Launch::new(&[("run.sh", script)], "--gpu h100"), ""), fp32);
    let text = job(&trl("80GiB"), "--use_peft --load_in_4bit");
    assert!(text.contains("nf4") && !text.contains(fp32), "{text}");
}

#[test]
fn verl_takes_no_quantised_checkpoint() {
    let config = r#"{"model_type": "llama",
        "quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": true}}"#;
    let script = "python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \
        actor_rollout_ref.model.path=config.json";
    let launch = Launch::new(&[("run.sh", script), ("config.json", config)], "--gpu h100");
    assert_says(&launch.outcome(""), "a model with quantised weights (bitsandbytes)");
}

#[test]
fn eight_bit_moments_fit_and_paged_ones_may() {
    let launch = trl("56GiB");
    assert_says(&launch.outcome(""), "fails gpu-over-budget");
    assert_eq!(launch.outcome("--optim adamw_8bit"), "ok");
    assert_says(&launch.outcome("--optim paged_adamw_32bit"), "at-risk");
    assert_says(&launch.outcome("--optim galore_adamw"), "this optimizer");
}

#[test]
fn eager_attention_holds_the_scores_of_each_row() {
    let launch = Launch::new(&[("run.sh", TRL)], "--from trl@1.20 --gpus 1 --gpu h100 --use_peft");
    let long = "--max_completion_length 4000 --mean-tokens 4096 --max-tokens 4096";
    assert_eq!(launch.outcome(long), "ok");
    let eager = "--attn_implementation eager";
    assert_says(&launch.outcome(&format!("{long} {eager}")), "gpu-over-budget");
    assert_eq!(launch.outcome(&format!("--max-tokens 512 {eager}")), "ok");
}

#[test]
fn ligers_loss_saves_nothing_in_a_pass_without_gradients() {
    let text = job(&trl("80GiB"), "--from trl@1.9 --use_peft --use_liger_kernel");
    for line in ["liger_loss = true", "fused_layers = true", "logprob = \"log-softmax\""] {
        assert_says(&text, line);
    }
}

#[test]
fn a_ratio_leaves_the_rest_of_the_optimizer_on_the_gpu() {
    assert_eq!(offloaded("").outcome(""), "ok");
    let partly = |stage| {
        deepspeed(&format!(
            r#""stage": {stage}, "offload_optimizer": {{"device": "cpu", "ratio": 0.1}}"#
        ))
    };
    assert_says(&partly(3).outcome(""), "fails gpu-over-budget");
    assert_says(&partly(3).text("check", ""), "the largest holder is optimizer state");
    assert_says(&partly(2).outcome(""), "only at stage 3");
}

#[test]
fn deepspeeds_buckets_and_thresholds_count() {
    for (keys, verdict) in [
        (r#""reduce_bucket_size": 3e10"#, "fails"),
        (r#""stage3_param_persistence_threshold": 1e9"#, "fails"),
        (r#""param_persistence_threshold": 1e9, "model_persistence_threshold": 1e6"#, "ok"),
        (r#""stage3_max_reuse_distance": 1e11"#, "at-risk"),
        (r#""stage3_prefetch_bucket_size": 3e10"#, "ok"),
        (r#""stage3_prefetch_bucket_size": 3e10, "stage3_max_live_parameters": 3e10"#, "at-risk"),
        (r#""reduce_bucket_size": "auto", "allgather_bucket_size": 3e10"#, "ok"),
    ] {
        let outcome = offloaded(&format!(", {keys}")).outcome("");
        assert!(outcome.starts_with(verdict), "{keys}: {outcome}");
    }
    let outcome = offloaded(r#", "sub_group_size": "large""#).outcome("");
    assert_says(&outcome, "expected a number of elements");
}

#[test]
fn an_engine_without_a_slot_holds_an_eighth_of_the_weights_and_no_adapter() {
    let script = "torchrun --nnodes 16 --nproc_per_node 8 swift/cli/rlhf.py --rlhf_type grpo \
        --model Qwen/Qwen3-235B-A22B --use_vllm true --vllm_mode colocate --deepspeed zero3 \
        --train_type lora --lora_rank 128 --vllm_gpu_memory_utilization 0.7 --sleep_level 1 \
        --vllm_max_model_len 10240 --vllm_tensor_parallel_size 8 --vllm_enable_expert_parallel true";
    let text = Launch::new(&[("run.sh", script)], "--gpu h20").text("check", "");
    assert_says(&text, "54.9 GiB  rollout.weights");
}
