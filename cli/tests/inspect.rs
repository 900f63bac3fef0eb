//! `shardlock inspect`, run as users run it. The byte counts are PyTorch's memory tracker's.

#![cfg(test)]

use std::process::{Command, Output};

use serde_json::{Value, json};

fn inspect(config: &str, arguments: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardlock"));
    command.current_dir(&folder).env("HF_HUB_CACHE", folder.path()).env("HF_HUB_OFFLINE", "1");
    command.arg("inspect").args(arguments.split(' ')).output().unwrap()
}

fn fields(arguments: &str) -> Value {
    serde_json::from_slice(&inspect("", &format!("{arguments} --json")).stdout).unwrap()
}

#[test]
fn sizes_need_no_tokens() {
    let found = fields("Qwen/Qwen2.5-7B --shards 8 --lora-rank 32");
    let keys = ["parameters", "lora_parameters", "backbone", "shard_bytes", "train_peak_bytes"];
    let expected = json!([7_615_616_512_u64, 80_740_352, "model", 3_807_808_256_u64, null]);
    assert_eq!(json!(keys.map(|key| &found[key])), expected);
}

#[test]
fn each_flag_moves_the_peaks_as_it_does_in_pytorch() {
    for (flags, forward, train) in [
        ("", 8_167_867_648_u64, 20_668_342_612_u64),
        (" --no-checkpointing", 8_167_867_648, 42_376_521_812),
        (" --no-reshard", 20_780_291_328, 32_579_195_988),
        (" --lora-rank 32", 8_208_237_824, 9_794_736_936),
        (" --logprob log-softmax", 10_036_415_744, 20_668_342_612),
        (" --micro-batches 2", 8_167_867_648, 21_469_354_836),
    ] {
        let found = fields(&format!("Qwen/Qwen2.5-7B --shards 8 --tokens 4096{flags}"));
        for (pass, measured) in [("forward", forward), ("train", train)] {
            let peak = found[format!("{pass}_peak_bytes")].as_u64().unwrap();
            assert!(peak.abs_diff(measured) < measured / 1000, "{pass}{flags}: {peak}");
            let terms = found[format!("{pass}_terms")].as_object().unwrap();
            assert_eq!(terms.values().filter_map(Value::as_u64).sum::<u64>(), peak);
        }
    }
}

#[test]
fn chunked_log_probs_hold_less_than_all_the_logits() {
    let peak = |kind| {
        let found = fields(&format!("Qwen/Qwen2.5-7B --shards 8 --tokens 32768 --logprob {kind}"));
        found["forward_peak_bytes"].as_u64().unwrap()
    };
    assert!(peak("chunked") < peak("fused"));
}

#[test]
fn the_manual_shows_the_real_report() {
    let output = inspect("", "Qwen/Qwen2.5-7B --shards 8 --tokens 4096");
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(report.contains("total"));
    assert!(include_str!("../../docs/memory.md").contains(&report), "{report}");
}

#[test]
fn bad_input_exits_with_2_and_names_the_place() {
    for (config, arguments, expected) in [
        (
            r#"{"model_type": "llama", "num_attention_heads": 0}"#,
            ".",
            "config.json: `num_attention_heads` is 0",
        ),
        ("{", "config.json", "config.json: not valid JSON"),
        ("", "Qwen/Qwen2.5-7B --shards 0", "--shards"),
        ("", "Qwen/Qwen2.5-7b-instuct", "did you mean"),
    ] {
        let output = inspect(config, arguments);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && message.contains(expected), "{message}");
    }
}

#[test]
fn an_engine_is_sized_on_gpus_of_its_own() {
    let found = fields("Qwen/Qwen3-30B-A3B --engine sglang --tp 8 --dp 4 --ep 8 --fp8-kv");
    assert_eq!(found["kv_bytes_per_token"], 48 * 2 * 256);
    // It reserves 512 + 1.5 x 8,192 + 8 x 128 + 512 x (2 + 4 x 4.5) MiB.
    assert_eq!(found["fraction"], 0.706);
    assert_eq!(fields("Qwen/Qwen3-8B --engine vllm --fp8")["fraction"], 0.5);
    let short = fields("Qwen/Qwen3-30B-A3B --engine sglang --fraction 0.5");
    assert!(short["notes"][0].as_str().unwrap().contains("cannot start"));
    for wrong in
        ["--engine sglang --tp 8 --dp 3", "--engine vllm --dp 2", "--engine vllm --pp 2", "--fp8"]
    {
        assert_eq!(
            inspect("", &format!("Qwen/Qwen3-8B {wrong}")).status.code(),
            Some(2),
            "{wrong}"
        );
    }
}

/// The byte counts are megatron-core's.
#[test]
fn megatron_has_a_row_for_each_stage_and_takes_any_key_of_its_table() {
    let state = |arguments: &str, stage: usize| {
        let found = fields(&format!("Qwen/Qwen2.5-7B --strategy megatron --gpus 8 {arguments}"));
        ["weights", "gradients", "master", "moments"]
            .map(|it| found["stages"][stage][format!("{it}_bytes")].as_u64().unwrap())
    };
    let last = [3_807_913_984, 7_615_827_968, 3_807_913_984, 7_615_827_968];
    assert_eq!(state("--tp 2 --pp 2", 1), last);
    let whole = [7_615_820_800, 15_231_641_600, 15_231_641_600, 30_463_283_200];
    assert_eq!(state("--tp 2 --megatron distributed_optimizer=false", 0), whole);

    for (arguments, expected) in [
        ("--megatron gradient_dtyp=bf16", "gradient_dtype"),
        ("--megatron recompute", "does not set a key"),
        ("--tp 8", "28 attention heads"),
    ] {
        let output = inspect("", &format!("Qwen/Qwen2.5-7B --strategy megatron {arguments}"));
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(2) && said.contains(expected), "{said}");
    }
}
