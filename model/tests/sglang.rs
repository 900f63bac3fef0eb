//! SGLang's sizes, against its own code and against sums over the tensors.

#![cfg(test)]

use serde::Deserialize;
use shardlock_core::Bytes;
use shardlock_model::Architecture;
use shardlock_model::memory::{EngineKind, EngineSettings, Quantization, QuantizedFormat, engine};

const QWEN3_8B: &str = r#"{"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288,
    "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    "vocab_size": 151936, "max_position_embeddings": 40960}"#;
/// Transformers' defaults are the sizes of DeepSeek-V3.
const DEEPSEEK: &str = r#"{"model_type": "deepseek_v3"}"#;

fn model(config: &str) -> Architecture {
    Architecture::from_config(config).unwrap()
}

fn sglang(change: impl FnOnce(&mut EngineSettings)) -> EngineSettings {
    let usual = EngineSettings::default().with(|it| {
        it.kind = EngineKind::Sglang;
        it.card = Bytes::gib(80);
        it.batched_tokens = 0;
        it.cuda_graphs = true;
    });
    usual.with(change)
}

/// A line of `fixtures/sglang.jsonl`, which `fixtures/sglang_defaults.py` writes.
#[derive(Debug, Deserialize)]
struct Record {
    version: [u32; 3],
    card_mib: u64,
    tp_size: u32,
    dp_size: u32,
    chunked_prefill_size: Option<i64>,
    cuda_graph_max_bs: Option<u64>,
    drafts: bool,
    latent: bool,
    fraction: f64,
}

#[test]
fn its_own_fraction_is_what_its_code_chooses() {
    let models = [model(QWEN3_8B), model(DEEPSEEK)];
    let lines: Vec<&str> = include_str!("fixtures/sglang.jsonl").lines().collect();
    assert_eq!(lines.len(), 360);
    for line in lines {
        let record: Record = serde_json::from_str(line).unwrap();
        let settings = sglang(|it| {
            it.version = Some(record.version);
            it.card = Bytes::mib(record.card_mib);
            it.tensor_parallel = record.tp_size;
            it.batched_tokens = record.chunked_prefill_size.unwrap_or(0).try_into().unwrap_or(0);
            it.draft_tokens = record.drafts.then_some(4);
            it.sglang.attention_groups = record.dp_size;
            it.sglang.chunked_prefill = record.chunked_prefill_size != Some(-1);
            it.sglang.graph_batch = record.cuda_graph_max_bs;
        });
        let [ours, _] = settings.sglang_fractions(&models[usize::from(record.latent)]);
        assert!((ours - record.fraction.max(0.0)).abs() < 1e-9, "{ours} for {record:?}");
    }
}

#[test]
fn its_fraction_is_of_free_memory_and_its_activations_lie_outside() {
    let sized = engine(&model(QWEN3_8B), &sglang(|it| it.charged = Bytes::gib(20)));
    assert_eq!(sized.sizes.weights.shard + sized.sizes.kv, Bytes::gib(30));
    assert!(sized.costs.generate.working > Bytes::gib(1));

    let capped = engine(&model(QWEN3_8B), &sglang(|it| it.sglang.pool_tokens = Some(1000)));
    assert_eq!(capped.sizes.kv, Bytes(1000 * 36 * 8 * 256 * 2));
}

#[test]
fn fp8_halves_the_matrices_and_the_cache_of_both_engines() {
    for kind in [EngineKind::Vllm, EngineKind::Sglang] {
        let settings = sglang(|it| {
            it.kind = kind;
            it.quantization = Some(Quantization::new(QuantizedFormat::Fp8));
            it.fp8_kv = true;
        });
        let sized = engine(&model(QWEN3_8B), &settings);
        let matrices = 36 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288);
        let rest = 2 * 151_936 * 4096 + 36 * (2 * 4096 + 2 * 128) + 4096;
        assert_eq!(sized.sizes.weights.shard.0, matrices + matrices / 4096 + 2 * rest);
        assert_eq!(sized.kv_per_token.0, 36 * 8 * 256);
    }
}

#[test]
fn groups_of_attention_ranks_each_hold_all_heads() {
    let sized = |config, groups| {
        let settings = sglang(|it| (it.tensor_parallel, it.sglang.attention_groups) = (8, groups));
        engine(&model(config), &settings)
    };
    let (one, four) = (sized(QWEN3_8B, 1), sized(QWEN3_8B, 4));
    assert_eq!(four.kv_per_token, one.kv_per_token * 4);
    // Attention and the embedding go from an eighth to a half.
    let regrouped = 36 * 4096 * (2 * 4096 + 2 * 1024) + 151_936 * 4096;
    assert_eq!((four.sizes.weights.shard - one.sizes.weights.shard).0, 2 * regrouped * 3 / 8);
    // Every rank has the whole latent vector in any case.
    assert_eq!(sized(DEEPSEEK, 1).kv_per_token.0, 61 * 576 * 2);
    assert_eq!(sized(DEEPSEEK, 8).kv_per_token.0, 61 * 576 * 2);
}

#[test]
fn expert_parallelism_changes_only_what_is_replicated() {
    let weights = |change: fn(&mut EngineSettings)| {
        let settings = sglang(|it| it.tensor_parallel = 32).with(change);
        engine(&model(DEEPSEEK), &settings).sizes.weights.shard.0
    };
    let sliced = weights(|_| {});
    assert_eq!(weights(|it| it.sglang.expert_groups = 32), sliced);
    let rest_of = |elements: u64| 2 * elements * 31 / 32;
    let dense = weights(|it| it.sglang.whole_dense_mlps = true);
    assert_eq!(dense - sliced, rest_of(3 * 3 * 7168 * 18432));
    let shared = weights(|it| it.sglang.deepep_tokens = Some(128));
    assert_eq!(shared - sliced, rest_of(58 * 3 * 7168 * 2048));
}

#[test]
fn a_checkpoints_ignored_modules_keep_their_dtype() {
    let config = r#"{"model_type": "deepseek_v3", "quantization_config": {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 4}}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*",
                   "re:.*mlp\\.(gate|up|gate_up|down)_proj$"]}}"#;
    let quantised = model(config);
    assert_eq!(quantised.engine_format(), Some(QuantizedFormat::Int4));
    let whole = |format: Option<QuantizedFormat>| {
        let settings = sglang(|it| it.quantization = format.map(Quantization::new));
        engine(&quantised, &settings).sizes.weights.whole.0
    };
    let experts: u64 = 58 * 256 * 3 * 7168 * 2048;
    assert_eq!(whole(None) - whole(Some(QuantizedFormat::Int4)), 2 * experts - experts * 9 / 16);
}
