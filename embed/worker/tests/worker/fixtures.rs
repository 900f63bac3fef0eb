//! Tiny models, adapters and runs in a temporary folder. `vectors.py` builds the same in PyTorch.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{LazyLock, Mutex};

use candle_core::{Device, Tensor};
use serde_json::{Value, json};
use shardlock_model::Architecture;
use shardlock_worker::{Batch, Config, PerToken, Plan, Report, Result, Role, Sequence};
use shardlock_worker::{Start, Trainer, Worker};

pub(crate) static VECTORS: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../vectors.json")).unwrap());

/// The settings of `vectors.py`.
const SCORING: &str = r#"
data.max_prompt_tokens = 140
rollout = { prompts = 2, samples = 2, max_tokens = 5, temperature = 0.7 }
batch.mini_batch_sequences = 2
cluster.peak_tflops = 1.0
loss = { clip_low = 0.1, clip_high = 0.15, kl = 0.3, entropy = 0.1, value_clip = 0.1 }
actor = { source = "qwen2", lr = 3e-3, betas = [0.8, 0.9], weight_decay = 0.1, clip = 0.05 }
critic = { source = "critic", lr = 3e-3, betas = [0.8, 0.9], weight_decay = 0.1, clip = 0.05 }
"#;

/// A task that a tiny model can learn: one word for each of two questions, and then the end.
const LEARNING: &str = r#"
run.steps = 3
data = { train = "prompts.jsonl", held_out = "prompts.jsonl" }
rollout = { prompts = 2, samples = 16, held_out_samples = 32, max_tokens = 3 }
cluster = { ranks = 2, peak_tflops = 1.0 }
reward = { rule = "contains", cut_off = 0.3 }
actor = { source = "qwen2", lr = 1e-2 }
critic.lr = 1e-2
"#;

pub(crate) fn wave(name: &str, count: usize) -> Vec<f32> {
    let phase: f64 =
        (1..).zip(name.bytes()).map(|(at, byte)| f64::from(at) * f64::from(byte)).sum();
    let offset = f64::from(name.contains("norm"));
    let at = |index: f64| 0.3 * (phase + 0.37 * index * index).sin() + offset;
    (0..count).map(|index| at(index as f64) as f32).collect()
}

pub(crate) fn numbers(value: &Value) -> Vec<f32> {
    serde_json::from_value(value.clone()).unwrap()
}

#[track_caller]
pub(crate) fn assert_close(what: &str, found: &[f32], expected: &[f32], tolerance: f32) {
    let is_close = found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance);
    assert!(is_close && found.len() == expected.len(), "{what}:\n{found:?}, not\n{expected:?}");
}

pub(crate) fn sequences() -> Vec<Sequence> {
    let pairs: Vec<(_, _)> = serde_json::from_value(VECTORS["sequences"].clone()).unwrap();
    pairs.into_iter().map(|(prompt, response)| Sequence::new(prompt, response)).collect()
}

/// The made-up batch of `vectors.py`, around a model's first outputs.
pub(crate) fn batch_around(sequences: &[Sequence], start: &PerToken) -> Batch {
    let column = |name, share: f32| {
        let mut wave = wave(name, start.concat().len()).into_iter();
        let mut next = |start: &f32| share * start + wave.next().unwrap();
        Vec::from_iter(start.iter().map(|row| Vec::from_iter(row.iter().map(&mut next))))
    };
    let mut batch = Batch::new(sequences.to_vec(), column("advantages", 0.0));
    batch.old_log_probs = Some(column("old", 1.0));
    batch.ref_log_probs = Some(column("reference", 1.0));
    batch.values = column("old", 1.0);
    batch.returns = column("returns", 0.0);
    batch
}

pub(crate) struct Folder(tempfile::TempDir);

impl Folder {
    pub(crate) fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for (name, config) in VECTORS["configs"].as_object().unwrap() {
            folder.add_model(name, config);
        }
        for (name, kind) in [("critic", "Token"), ("scorer", "Sequence")] {
            let mut config = VECTORS["configs"]["qwen2"].clone();
            config["architectures"] = json!([format!("Qwen2For{kind}Classification")]);
            config["num_labels"] = json!(1);
            folder.add_model(name, &config);
        }
        let thinker = json!({
            "text_config": VECTORS["configs"]["qwen2"],
            "audio_config": { "encoder_layers": 1 },
            "vision_config": { "depth": 1 },
        });
        folder.add_model("omni", &json!({ "model_type": "qwen2_5_omni", "thinker_config": thinker, "enable_audio_output": false }));
        for (name, config) in VECTORS["adapters"].as_object().unwrap() {
            folder.add_adapter(name, config);
        }
        folder.write("scoring.toml", SCORING);
        folder.write("learning.toml", LEARNING);
        let prompts =
            [json!({ "prompt": "a b", "answer": "e" }), json!({ "prompt": "c", "answer": "h" })];
        folder.write("prompts.jsonl", format!("{}\n{}\n", prompts[0], prompts[1]));
        folder
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub(crate) fn add_model(&self, name: &str, config: &Value) {
        self.write(&format!("{name}/config.json"), config.to_string());
        let model = Architecture::from_config(&config.to_string()).unwrap();
        let language = model.tensors().filter(|it| {
            it.name.starts_with(&model.backbone)
                || it.name.starts_with(model.head.trim_end_matches("weight"))
        });
        save(&self.path(name).join("model.safetensors"), language.cloned());

        let words = "? <end> user assistant a b c d e f g h i j k l".split(' ');
        let vocabulary: HashMap<_, _> = words.zip(0..).collect();
        let tokenizer = json!({
            "pre_tokenizer": { "type": "WhitespaceSplit" },
            "model": { "type": "WordLevel", "vocab": vocabulary, "unk_token": "?" },
        });
        self.write(&format!("{name}/tokenizer.json"), tokenizer.to_string());
        let template = "{% for it in messages %}{{ it.role }} {{ it['content'].strip() }} \
            {% endfor %}{% if add_generation_prompt %}assistant{% endif %}";
        let settings = json!({ "eos_token": { "content": "<end>" }, "chat_template": template });
        self.write(&format!("{name}/tokenizer_config.json"), settings.to_string());
    }

    fn add_adapter(&self, name: &str, config: &Value) {
        self.write(&format!("{name}/adapter_config.json"), config.to_string());
        let model = Architecture::from_config(&VECTORS["configs"]["qwen2"].to_string()).unwrap();
        let lora = model.lora(config["r"].as_u64().unwrap() as u32);
        let targets = config["target_modules"].as_array().unwrap();
        let adapted = lora
            .tensors()
            .filter(|it| targets.iter().any(|target| it.name.contains(target.as_str().unwrap())));
        let score = shardlock_model::Tensor::new("base_model.model.score.weight", [1, 16]);
        let tensors = adapted.cloned().chain((name == "judge").then_some(score));
        save(&self.path(name).join("adapter_model.safetensors"), tensors);
    }

    /// Leaves the tiny task's reward to a model or an adapter.
    pub(crate) fn remove_rule(&self) {
        self.write("learning.toml", LEARNING.replace(r#"rule = "contains", "#, ""));
    }

    /// The settings in `file`, with the assignments that `changes` lists between spaces.
    pub(crate) fn config(&self, file: &str, changes: &str) -> Result<Config> {
        let changes = Vec::from_iter(changes.split_whitespace().map(str::to_owned));
        let mut config = Config::read(&self.path(file), &changes)?;
        config.run.output = self.0.path().join(&config.run.output);
        Ok(config)
    }

    /// What `body` gives under the settings of `vectors.py`, which is the same on every rank.
    pub(crate) fn score<R: Send + PartialEq>(
        &self,
        changes: &str,
        roles: &[Role],
        body: impl Fn(&mut Worker) -> Result<R> + Sync,
    ) -> R {
        let plan = self.config("scoring.toml", changes).and_then(|it| Plan::new(&it, roles));
        let results = plan.and_then(|plan| plan.run(body));
        let mut results = results.unwrap_or_else(|error| panic!("{changes}: {error}"));
        assert!(results.iter().all(|it| *it == results[0]), "{changes}: the ranks disagree");
        results.remove(0)
    }

    /// The reports of a run on the tiny task.
    pub(crate) fn train(&self, changes: &str) -> Result<Vec<Report>> {
        let trainer = Trainer::new(&self.config("learning.toml", changes)?)?;
        let reports = Mutex::new(Vec::new());
        trainer.run(Start::Resume, &AtomicBool::new(false), |it| {
            reports.lock().unwrap().push(it.clone())
        })?;
        Ok(reports.into_inner().unwrap())
    }

    /// The bytes of the tensor files in the newest checkpoints of the run in `output`.
    pub(crate) fn saved(&self, output: &str) -> Vec<Vec<u8>> {
        let sorted = |folder: &Path| {
            let mut paths =
                Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
            paths.sort();
            paths
        };
        let models = sorted(&self.path(output).join("checkpoints"));
        let files = models.iter().flat_map(|model| sorted(&sorted(model).pop().unwrap()));
        let tensors = files.filter(|path| path.extension().is_some_and(|it| it == "safetensors"));
        let contents = Vec::from_iter(tensors.map(|path| fs::read(path).unwrap()));
        assert!(!contents.is_empty());
        contents
    }
}

fn save(path: &Path, tensors: impl Iterator<Item = shardlock_model::Tensor>) {
    let named = tensors.map(|tensor| {
        let name =
            tensor.name.trim_start_matches("base_model.model.").trim_start_matches("thinker.");
        let shape = Vec::from_iter(tensor.shape.iter().map(|&size| size as usize));
        let values = Tensor::from_vec(wave(name, tensor.elements() as usize), shape, &Device::Cpu);
        (tensor.name, values.unwrap())
    });
    candle_core::safetensors::save(&named.collect(), path).unwrap();
}
