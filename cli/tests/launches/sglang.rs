//! SGLang in launches: its own server arguments, and a server that a script starts.

use crate::{Launch, assert_says, words};

#[test]
fn a_judge_on_the_trainers_gpus_puts_the_launch_at_risk() {
    let launch = |gpus: &str, flags: &str| {
        let script = format!(
            "CUDA_VISIBLE_DEVICES={gpus} python -m sglang.launch_server --model-path judge {flags} &
             CUDA_VISIBLE_DEVICES=1 trl grpo --model_name_or_path Qwen/Qwen2.5-0.5B"
        );
        Launch::new(&[("run.sh", &script)], "--gpu h100")
    };
    let apart = launch("0,1", "--tp 1");
    assert_eq!(apart.outcome(""), "ok");
    assert_says(&words(&apart.json("check", "")["warnings"]), "launch_server");
    assert_says(&launch("0,1", "--tp 2").outcome(""), "at-risk");
    assert_says(&launch("0,1", "--dp-size 2").outcome(""), "at-risk");
}

#[test]
fn a_vllm_server_holds_fp8() {
    let script = "CUDA_VISIBLE_DEVICES=0 vllm serve Qwen/Qwen2.5-0.5B --quantization fp8 --kv-cache-dtype fp8 &
                  CUDA_VISIBLE_DEVICES=1 trl grpo --model_name_or_path Qwen/Qwen2.5-0.5B --use_vllm --vllm_mode server";
    let job = Launch::new(&[("run.sh", script)], "--gpu h100").text("check", "--emit-job");
    assert_says(&job, "quantization = \"fp8-rows\"");
    assert_says(&job, "fp8_kv = true");
}
