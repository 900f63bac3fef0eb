//! Finding models in folders, in the hub's cache and on a hub that runs on the loopback interface.

#![cfg(test)]

#[cfg(feature = "hub")]
mod busy;
mod folders;
#[cfg(feature = "hub")]
mod hub;
#[cfg(feature = "hub")]
mod server;
#[cfg(feature = "hub")]
mod sharing;

use serde_json::{Map, json};
use shardlock_model::{Architecture, Tensor};

const CONFIG: &str = r#"{ "model_type": "llama", "vocab_size": 40, "hidden_size": 8,
    "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2 }"#;

fn architecture() -> Architecture {
    Architecture::from_config(CONFIG).unwrap()
}

/// A safetensors file with the tensors of [`CONFIG`] that `keep` accepts.
fn weights(keep: impl Fn(&Tensor) -> bool) -> Vec<u8> {
    let mut header = Map::new();
    let mut end = 0;
    for tensor in architecture().tensors().filter(|tensor| keep(tensor)) {
        let offsets = [end, end + 4 * tensor.elements()];
        end = offsets[1];
        let entry = json!({ "dtype": "F32", "shape": tensor.shape, "data_offsets": offsets });
        header.insert(tensor.name.clone(), entry);
    }
    let header = serde_json::to_vec(&header).unwrap();
    let data: Vec<u8> = (0..end).map(|index| (index % 251) as u8).collect();
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}

/// The same in two files, and their index.
fn indexed_weights() -> [(&'static str, Vec<u8>); 3] {
    let index = json!({ "weight_map": { "a": "1.safetensors", "b": "2.safetensors" } });
    [
        ("model.safetensors.index.json", index.to_string().into_bytes()),
        ("1.safetensors", weights(|tensor| tensor.name.contains("layers"))),
        ("2.safetensors", weights(|tensor| !tensor.name.contains("layers"))),
    ]
}
