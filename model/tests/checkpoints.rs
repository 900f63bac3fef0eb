//! Checking safetensors headers against an architecture.

use std::path::Path;

use serde_json::{Map, Value, json};
use shardlock_model::memory::{Settings, footprint};
use shardlock_model::{Architecture, Checkpoint, Dtype, Header, UnitKind};

type Shapes = Vec<(String, Vec<u64>)>;

const SIZES: &str = r#""vocab_size": 40, "hidden_size": 8, "intermediate_size": 12,
    "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1"#;

#[cfg(test)]
fn model(model_type: &str, more: &str) -> Architecture {
    Architecture::from_config(&format!(r#"{{"model_type": "{model_type}", {SIZES} {more}}}"#))
        .unwrap()
}

fn shapes(model: &Architecture) -> Shapes {
    model.tensors().map(|tensor| (tensor.name.clone(), tensor.shape.clone())).collect()
}

fn framed(header: &Value, data_bytes: u64) -> Vec<u8> {
    let header = header.to_string();
    let data = vec![0; data_bytes as usize];
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

fn file(shapes: &Shapes) -> Vec<u8> {
    let mut header = Map::new();
    let mut end = 0;
    header.insert("__metadata__".to_owned(), json!({ "format": "pt" }));
    for (name, shape) in shapes {
        let start = end;
        end += 2 * shape.iter().product::<u64>();
        let entry = json!({ "dtype": "BF16", "shape": shape, "data_offsets": [start, end] });
        header.insert(name.clone(), entry);
    }
    framed(&header.into(), end)
}

fn header(bytes: &[u8]) -> Result<Header, String> {
    Header::read(Path::new("m/w.safetensors"), bytes, bytes.len() as u64).map_err(|e| e.to_string())
}

fn check(model: &Architecture, shapes: &Shapes) -> Result<Checkpoint, String> {
    Checkpoint::new(model, Path::new("m"), &[header(&file(shapes))?]).map_err(|e| e.to_string())
}

#[test]
fn rows_are_found_at_their_offsets() {
    let llama = model("llama", "");
    let checkpoint = check(&llama, &shapes(&llama)).unwrap();
    let length = file(&shapes(&llama)).len();
    let head = checkpoint.get("lm_head.weight").unwrap();
    let runs = |elements| head.extents(elements).map(|e| (e.offset, e.bytes)).collect::<Vec<_>>();
    assert_eq!(head.dtype, Dtype::Bf16);
    assert_eq!(runs(38 * 8..u64::MAX), [(length as u64 - 32, 32)]);
    assert_eq!(runs(40 * 8..40 * 8), []);
}

#[test]
fn experts_saved_one_by_one_read_as_stacked() {
    let mixtral = model("mixtral", r#", "num_local_experts": 2"#);
    let mut saved = shapes(&mixtral);
    saved.retain(|(name, _)| !name.contains("experts"));
    for (name, _) in &mut saved {
        *name = name.replace(".mlp.", ".block_sparse_moe.");
    }
    for (layer, expert) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        for (matrix, shape) in [("w1", [12, 8]), ("w2", [8, 12]), ("w3", [12, 8])] {
            let name =
                format!("model.layers.{layer}.block_sparse_moe.experts.{expert}.{matrix}.weight");
            saved.push((name, shape.to_vec()));
        }
    }
    let checkpoint = check(&mixtral, &saved).unwrap();
    let end = file(&saved).len() as u64;
    let stacked = checkpoint.get("model.layers.1.mlp.experts.gate_up_proj").unwrap();
    let second_expert: Vec<_> =
        stacked.extents(192..384).map(|e| (end - e.offset, e.bytes)).collect();
    assert_eq!(second_expert, [(3 * 192, 192), (192, 192)]);
}

#[test]
fn a_tied_tensor_may_be_saved_under_either_name_or_without_the_backbone() {
    let tied = model("llama", r#", "tie_word_embeddings": true"#);
    for (from, to) in [("model.embed_tokens", "lm_head"), ("model.", "")] {
        let renamed =
            shapes(&tied).into_iter().map(|(name, shape)| (name.replace(from, to), shape));
        assert!(check(&tied, &renamed.collect()).unwrap().get(&tied.embedding).is_some());
    }
}

#[test]
fn a_critic_loads_from_a_language_model_without_its_value_head() {
    let llama = model("llama", "");
    let checkpoint = check(&llama.with_value_head(), &shapes(&llama)).unwrap();
    assert!(
        checkpoint.get("model.norm.weight").is_some() && checkpoint.get("score.weight").is_none()
    );
}

#[test]
fn weights_that_disagree_with_the_config_name_the_tensor_and_the_fix() {
    let tied = r#", "tie_word_embeddings": true"#;
    for (config, weights, expected) in [
        (
            r#", "intermediate_size": 16"#,
            "",
            "m/w.safetensors: \"model.layers.0.mlp.gate_proj.weight\" has shape [12, 8], but config.json implies [16, 8]",
        ),
        (r#", "num_hidden_layers": 3"#, "", "m: no weight file holds \"model.layers.2."),
        (r#", "num_hidden_layers": 1"#, "", "`num_hidden_layers` in config.json is 1"),
        ("", tied, "set `tie_word_embeddings` to true"),
    ] {
        let message =
            check(&model("llama", config), &shapes(&model("llama", weights))).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let whole = file(&shapes(&model("llama", "")));
    for length in (0..whole.len()).step_by(37).chain([whole.len() - 1]) {
        let message = header(&whole[..length]).unwrap_err();
        let expected = format!("m/w.safetensors: truncated: it ends at byte {length},");
        assert!(message.starts_with(&expected), "{message}");
    }
}

#[test]
fn a_malformed_header_is_refused_with_the_cause() {
    let entry = |shape: Value, offsets: Value| {
        framed(&json!({ "w": { "dtype": "F32", "shape": shape, "data_offsets": offsets } }), 8)
    };
    for (bytes, cause) in [
        (b"version https://git-lfs.github.com/spec/v1".to_vec(), "git lfs pull"),
        (b"PK\x03\x04 a pickle archive".to_vec(), "does not start with the length"),
        (framed(&json!([]), 0), "not JSON"),
        (entry(json!([2]), json!([8, 0])), "ends before it starts"),
        (entry(json!([3]), json!([0, 8])), "gives 8 bytes"),
        (entry(json!([u64::MAX, u64::MAX]), json!([0, u64::MAX])), "truncated"),
        (entry(json!([-2]), json!([0, 8])), "the entry for \"w\""),
    ] {
        let message = header(&bytes).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn quantised_and_duplicated_tensors_are_refused() {
    let llama = model("llama", "");
    let plain = file(&shapes(&llama));
    let at = plain.windows(4).position(|window| window == b"BF16").unwrap();
    let quantised = [&plain[..at], b"F8_E", &plain[at + 4..]].concat();
    for (files, cause) in [(vec![&quantised], "unquantised"), (vec![&plain, &plain], "is also in")]
    {
        let headers: Vec<_> = files.into_iter().map(|bytes| header(bytes).unwrap()).collect();
        let message = Checkpoint::new(&llama, Path::new("m"), &headers).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn an_index_names_only_files_beside_it() {
    let files = |name: &str| {
        let index = json!({ "weight_map": { "a": name, "b": "1.safetensors", "c": name } });
        Checkpoint::indexed_files(Path::new("index.json"), &index.to_string())
    };
    assert_eq!(files("2.safetensors").unwrap(), ["1.safetensors", "2.safetensors"]);
    assert!(files("../2.safetensors").unwrap_err().to_string().contains("not a plain file name"));
}

#[test]
fn an_unknown_architecture_is_read_from_its_headers() {
    let settings = Settings::default().with(|it| (it.shards, it.backward_tokens) = (3, 64));
    for tied in [true, false] {
        let known = model("llama", &format!(r#", "tie_word_embeddings": {tied}"#));
        let config = format!(r#"{{ "model_type": "novel", {SIZES} }}"#);
        let headers = [header(&file(&shapes(&known))).unwrap()];
        let found = Architecture::from_headers(&config, Path::new("m"), &headers).unwrap();
        let outline = |model: &Architecture| {
            let units: Vec<(UnitKind, u64)> =
                model.units.iter().map(|u| (u.kind, u.parameters())).collect();
            (units, model.ties.clone(), model.backbone.clone(), model.lora(4).parameters())
        };
        assert_eq!(outline(&found), outline(&known));
        let estimate = footprint(&found, &settings);
        let exact = footprint(&known, &settings);
        assert!(estimate.approximate);
        assert!(
            estimate.train().total().0.abs_diff(exact.train().total().0)
                < exact.train().total().0 / 100
        );
    }
}

#[test]
fn headers_that_show_no_language_model_still_give_sizes() {
    let read = |config: &str, shapes: &[(&str, &[u64])]| {
        let shapes = shapes.iter().map(|(name, shape)| ((*name).to_owned(), shape.to_vec()));
        let headers = [header(&file(&shapes.collect())).unwrap()];
        let model = Architecture::from_headers(config, Path::new("m"), &headers).ok()?;
        let settings = Settings::default().with(|it| (it.shards, it.backward_tokens) = (2, 8));
        Some((model.parameters(), footprint(&model, &settings).sizes.weights.shard.0 / 4))
    };
    assert_eq!(read("{}", &[("scale", &[]), ("bias", &[5]), ("none", &[0, 4])]), Some((6, 4)));
    assert_eq!(read("{}", &[("blocks.0.w", &[3, 4]), ("blocks.1.w", &[3, 4])]), Some((24, 16)));
    let twins: [(&str, &[u64]); 2] = [("embed.weight", &[6, 4]), ("lm_head.weight", &[6, 4])];
    assert_eq!(read(r#"{"tie_word_embeddings": true}"#, &twins), Some((24, 12)));
    assert_eq!(read("{}", &[]), None);
}
