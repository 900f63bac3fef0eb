//! Reading configs: ordinary ones, ones saved in other ways, and absurd ones.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::{Value, json};
use shardlock_core::{Allocator, Bytes, Role};
use shardlock_model::layout::Partition;
use shardlock_model::memory::{EngineSettings, Settings, engine, footprint};
use shardlock_model::spec::{CostKind, SizedModel};
use shardlock_model::{Architecture, ConfigError, Dtype, Slice, Tensor, UnitKind};

fn small() -> Value {
    json!({
        "model_type": "qwen2", "vocab_size": 100, "hidden_size": 32, "intermediate_size": 48,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
    })
}

fn with(key: &str, value: Value) -> Result<Architecture, ConfigError> {
    let mut config = small();
    config[key] = value;
    Architecture::from_config(&config.to_string())
}

fn names(model: &Architecture, unit: usize) -> Vec<&str> {
    model.units[unit].tensors.iter().map(|tensor| tensor.name.as_str()).collect()
}

#[test]
fn units_are_the_embedding_the_layers_and_the_root() {
    let model = with("tie_word_embeddings", json!(false)).unwrap();
    let kinds: Vec<_> = model.units.iter().map(|unit| unit.kind).collect();
    assert_eq!(kinds, [UnitKind::Embedding, UnitKind::Layer, UnitKind::Layer, UnitKind::Root]);
    assert_eq!(names(&model, 3), ["model.norm.weight", "lm_head.weight"]);
    assert_eq!(model.tensor("model.layers.1.self_attn.k_proj.bias").unwrap().shape, [16]);
}

#[test]
fn a_tied_embedding_is_listed_once_in_the_root() {
    let model = with("tie_word_embeddings", json!(true)).unwrap();
    assert_eq!(names(&model, 2), ["model.embed_tokens.weight", "model.norm.weight"]);
    assert_eq!(model.tensor("lm_head.weight").unwrap().name, "model.embed_tokens.weight");
}

#[test]
fn a_value_head_replaces_the_logits_and_the_tie() {
    let critic = with("tie_word_embeddings", json!(true)).unwrap().with_value_head();
    assert_eq!(names(&critic, 2)[2..], ["score.weight", "score.bias"]);
    assert_eq!(critic.ties, []);
    assert_eq!(critic.with_value_head(), critic);

    let reward = with("architectures", json!(["Qwen2ForSequenceClassification"])).unwrap();
    assert_eq!(names(&reward, 3), ["model.norm.weight", "score.weight"]);
}

#[test]
fn adapters_have_the_names_that_peft_saves() {
    let adapter = with("vocab_size", json!(100)).unwrap().lora(8);
    let shape = |letter| {
        let name = format!("base_model.model.model.layers.0.mlp.down_proj.lora_{letter}.weight");
        adapter.tensor(&name).unwrap().shape.clone()
    };
    assert_eq!((shape('A'), shape('B')), (vec![8, 48], vec![32, 8]));
}

#[test]
fn the_backbone_is_found_however_deep_it_lies() {
    for (model_type, backbone) in [
        ("llama", "model"),
        ("gpt2", "transformer"),
        ("qwen3_5_moe", "model.language_model"),
        ("qwen2_5_omni", "thinker.model"),
    ] {
        let model = Architecture::from_config(&json!({ "model_type": model_type }).to_string());
        let model = model.unwrap();
        assert_eq!(model.backbone, backbone);
        let layers = model.units.iter().filter(|unit| unit.kind == UnitKind::Layer);
        let inside = layers.filter(|layer| layer.name.starts_with(backbone));
        assert_eq!(inside.count() as u64, model.dimensions.layers, "{model_type}");
    }
}

#[test]
fn shards_have_the_rows_that_fully_shard_gives() {
    for (rows, expected) in [
        (1, vec![0..1, 1..1, 1..1, 1..1]),
        (5, vec![0..2, 2..4, 4..5, 5..5]),
        (6, vec![0..2, 2..4, 4..6, 6..6]),
        (7, vec![0..3, 3..6, 6..7]),
        (9, vec![0..2, 2..4, 4..6, 6..8, 8..9, 9..9, 9..9, 9..9]),
    ] {
        let shards = expected.len() as u32;
        let tensor = Tensor::new("any", [rows]);
        let partition = Partition::Shards(shards);
        let found: Vec<_> = (0..shards).map(|rank| partition.slice(&tensor, rank).rows).collect();
        assert_eq!(found, expected);
    }
}

#[test]
fn tensor_parallel_ranks_split_projections_and_share_scarce_kv_heads() {
    let model = with("vocab_size", json!(100)).unwrap();
    let slice = |name: &str, rank| {
        model.tensor(&format!("model.layers.0.{name}.weight")).unwrap().slice(4, rank)
    };
    assert_eq!(slice("self_attn.q_proj", 3), Slice { rows: 24..32, columns: 0..32 });
    assert_eq!(slice("mlp.down_proj", 1), Slice { rows: 0..32, columns: 12..24 });
    assert_eq!(slice("input_layernorm", 2), Slice { rows: 0..32, columns: 0..1 });
    assert_eq!(
        [0, 1, 2, 3].map(|rank| slice("self_attn.k_proj", rank).rows),
        [0..8, 0..8, 8..16, 8..16]
    );
}

#[test]
fn an_absurd_value_is_refused_with_its_key() {
    for (key, value, reason) in [
        ("num_attention_heads", json!(0), "from 1 to"),
        ("num_key_value_heads", json!(0), "from 1 to"),
        ("num_key_value_heads", json!(3), "divide `num_attention_heads` (4)"),
        ("num_hidden_layers", json!(1e12), "whole number"),
        ("num_hidden_layers", json!(1_000_000), "at most 2048"),
        ("hidden_size", json!(1 << 30), "trillion"),
        ("hidden_size", json!(u64::MAX), "whole number"),
        ("hidden_size", json!(-32), "whole number"),
        ("hidden_size", json!(32.5), "whole number"),
        ("hidden_size", json!("32"), "without quotes"),
        ("num_attention_heads", json!(64), "no elements"),
        ("tie_word_embeddings", json!("false"), "true or false"),
        ("model_type", json!("qwen-2"), "did you mean \"qwen2\""),
    ] {
        let message = with(key, value).unwrap_err().to_string();
        assert!(message.starts_with(&format!("`{key}`")) && message.contains(reason), "{message}");
    }
    let nested = json!({ "model_type": "qwen3_5", "text_config": { "layer_types": ["x"] } });
    let message = Architecture::from_config(&nested.to_string()).unwrap_err().to_string();
    assert!(message.starts_with("`text_config.layer_types` is a list of 1"), "{message}");
}

#[test]
fn an_absent_size_is_noted_and_a_misspelt_one_refused() {
    let text = small().to_string();
    assert_eq!(Architecture::from_config(&text).unwrap().defaulted, [""; 0]);
    let without = Architecture::from_config(&text.replace("vocab_size", "other")).unwrap();
    assert_eq!(without.defaulted, ["vocab_size"]);
    assert_eq!(without.dimensions.vocabulary, 151_936);
    for typed in ["hiden_size", "Hidden_Size", "hidden-size", " hidden_size "] {
        let error = Architecture::from_config(&text.replace("hidden_size", typed)).unwrap_err();
        assert!(error.to_string().ends_with("did you mean `hidden_size`?"), "{error}");
    }
}

#[test]
fn a_config_reads_the_same_however_python_or_an_editor_saved_it() {
    let text = serde_json::to_string_pretty(&small()).unwrap();
    for variant in [
        format!("\u{feff}{text}"),
        text.replace('\n', "\r\n"),
        text.replace("48", "48.0"),
        text.replace('{', r#"{"limit": [-Infinity, Infinity, NaN], "head_dim": null,"#),
    ] {
        assert_eq!(Architecture::from_config(&variant), Architecture::from_config(&text));
    }
}

#[test]
fn text_that_is_not_a_config_is_refused_with_the_cause() {
    for (text, cause) in [
        ("", "empty"),
        ("{\"model_type\": \"llama\"", "cut short"),
        ("{\"model_type\": \"llama\",}", "trailing comma"),
        ("{\n// small\n}", "line 2 column 1: JSON has no comments"),
        ("{'model_type': 'llama'}", "double quotes"),
        ("{\"tied\": True}", "true, false and null"),
        ("<!DOCTYPE html>", "web page"),
        ("```json\n{}\n```", "Markdown fence"),
        ("[]", "not a JSON object"),
        ("{\"peft_type\": \"LORA\"}", "base model"),
        (&"[".repeat(100_000), "recursion limit"),
    ] {
        let message = Architecture::from_config(text).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

fn odd_config() -> impl Strategy<Value = Value> {
    let types = ["llama", "gpt2", "gemma2", "mixtral", "qwen3_moe", "deepseek_v3", "qwen3_5_text"];
    let keys = [
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "head_dim",
        "num_key_value_heads",
        "num_experts",
        "num_experts_per_tok",
        "moe_intermediate_size",
        "q_lora_rank",
        "v_head_dim",
        "decoder_sparse_step",
        "linear_num_key_heads",
        "layer_types",
    ];
    let value = prop_oneof![
        (0..33_u32).prop_map(|bits| json!(1_u64 << bits)),
        (-1..9).prop_map(|small| json!(small)),
        Just(Value::Null),
        Just(json!([])),
    ];
    let changes = prop::collection::vec((prop::sample::select(keys.to_vec()), value), 0..5);
    (prop::sample::select(types.to_vec()), changes).prop_map(|(model_type, changes)| {
        let mut config = json!({ "model_type": model_type, "num_hidden_layers": 4 });
        for (key, value) in changes {
            config[key] = value;
        }
        config
    })
}

fn extreme() -> impl Strategy<Value = u64> {
    prop_oneof![0..4_u64, Just(u64::MAX), (0..64_u32).prop_map(|bits| 1 << bits)]
}

#[test]
fn any_config_is_costed_under_any_settings_or_refused_by_key() {
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 600,
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let cases = (odd_config(), [extreme(), extreme(), extreme(), extreme()]);
    let costed = Cell::new(0);
    let outcome = TestRunner::new(config).run(&cases, |(config, extremes)| {
        match Architecture::from_config(&config.to_string()) {
            Ok(model) => {
                costs_are_consistent(&model, extremes)?;
                costed.set(costed.get() + 1);
            }
            Err(error) => prop_assert!(matches!(error, ConfigError::Key { .. }), "{error}"),
        }
        Ok(())
    });
    outcome.unwrap();
    assert!(costed.get() >= 300, "only {} configs were valid", costed.get());
}

fn costs_are_consistent(
    model: &Architecture,
    [shards, tokens, lora_rank, parallel]: [u64; 4],
) -> Result<(), TestCaseError> {
    let [shards, lora_rank, parallel] = [shards, lora_rank, parallel].map(|count| count as u32);
    let settings = Settings::default().with(|it| {
        it.shards = shards;
        it.lora_rank = lora_rank;
        it.sequence_parallel = parallel;
        it.forward_tokens = tokens;
        it.backward_tokens = tokens;
    });
    let trainer = footprint(model, &settings);
    prop_assert_eq!(trainer.sizes.weights, model.size(Dtype::F32, shards));
    prop_assert_eq!(trainer.adapter, model.lora(lora_rank).size(Dtype::F32, shards));
    prop_assert!(trainer.train().total() >= trainer.sizes.weights.shard + trainer.sizes.optimizer);

    let mut high = SizedModel::trainer(Role::Actor, model, &settings, Allocator::Caching, &[])?;
    high.allow_for_estimates(model, &settings, Allocator::Caching);
    let named = high.buffer_terms(CostKind::Backward).into_iter().map(|(_, bytes)| bytes);
    prop_assert_eq!(named.sum::<Bytes>(), high.spec.costs.backward.buffers);

    let served = EngineSettings::default().with(|it| {
        it.tensor_parallel = parallel;
        it.batched_tokens = tokens;
        it.lora_rank = lora_rank;
    });
    let weights = engine(model, &served).sizes.weights;
    prop_assert!(weights.shard <= weights.whole);
    Ok(())
}
