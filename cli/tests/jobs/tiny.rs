//! A model of a few hundred kilobytes, with weight files.

use std::fs;

use serde_json::{Map, json};
use shardlock_model::Architecture;

use crate::Job;

/// No count of ranks divides the vocabulary.
pub(crate) const CONFIG: &str = r#"{"model_type": "qwen2", "vocab_size": 1021, "hidden_size": 64,
    "intermediate_size": 172, "num_hidden_layers": 3, "num_attention_heads": 4,
    "num_key_value_heads": 2, "tie_word_embeddings": true}"#;

/// A job with the model in the folder `tiny` beside it.
pub(crate) fn job(text: &str) -> Job {
    let job = Job::new(text);
    fs::create_dir(job.path("tiny")).unwrap();
    fs::write(job.path("tiny/config.json"), CONFIG).unwrap();
    fs::write(job.path("tiny/model.safetensors"), safetensors()).unwrap();
    job
}

/// A job that has run and saved: in full to `run`, and with an adapter to `lora-run`.
pub(crate) fn trained() -> Job {
    let job = job(r#"cluster = { gpus = 2, gpu_memory = "6MiB" }
        batch.tokens = 16
        models.actor.source = "tiny"
        schedule.init = ["load actor", "shard actor", "build-optimizer actor"]
        schedule.step = ["backward actor", "step actor", "save actor"]"#);
    for flags in ["run", "lora-run models.actor.lora_rank=2"] {
        let report = job.json(&format!("rehearse --backend host --steps 1 --checkpoints {flags}"));
        assert_eq!(report["verdict"], "ok", "{report:#}");
    }
    job
}

fn safetensors() -> Vec<u8> {
    let mut header = Map::new();
    let mut data = Vec::new();
    for tensor in Architecture::from_config(CONFIG).unwrap().tensors() {
        let start = data.len();
        let values = (start..).take(tensor.elements() as usize).map(|i| (i as f32).sin() / 8.0);
        data.extend(values.flat_map(f32::to_le_bytes));
        let entry =
            json!({ "dtype": "F32", "shape": tensor.shape, "data_offsets": [start, data.len()] });
        header.insert(tensor.name.clone(), entry);
    }
    let header = serde_json::to_vec(&header).unwrap();
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}
