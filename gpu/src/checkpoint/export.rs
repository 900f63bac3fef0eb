//! From a checkpoint to the folders that transformers and PEFT load.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use shardlock_core::Bytes;
use shardlock_model::layout::{Layout, Partition};
use shardlock_model::{Architecture, Dtype, Tensor, Unit, UnitKind};

use super::disk::{PARTIAL, sync_folder, sync_parent, with_suffix, write_durably};
use super::{CheckpointDir, MANIFEST, Manifest, SavedCheckpoint, TensorFile, TensorSet};
use crate::error::{Error, Result, at, invalid};
use crate::source::Source;

const CONFIG: &str = "config.json";
/// The kinds of file that make up a tokenizer, a chat template, a processor or a model's own code.
const COMPANIONS: [&str; 6] = ["jinja", "json", "model", "py", "tiktoken", "txt"];

/// How to export a checkpoint. It runs in one process, with a few MiB of memory and no GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Export<'a> {
    /// The model that training started from. A critic's value head is noticed.
    pub architecture: &'a Architecture,
    /// The folder with that model's `config.json`. Its tokenizer is copied too.
    pub base: &'a Path,
    /// What an adapter calls that model: by default the folder, or better its hub id.
    pub base_name: String,
    /// The dtype to write, if not that of the checkpoint.
    pub dtype: Option<Dtype>,
    /// The trainer multiplied the adapter by this over its rank. Only it knows, so there is no
    /// default.
    pub lora_alpha: Option<f64>,
    /// Weights are cut into files of at most this size, or of one tensor.
    pub file_bytes: Bytes,
}

/// What [`Export::write`] wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exported {
    /// The checkpoint that it came from.
    pub checkpoint: PathBuf,
    /// Whether it is a PEFT adapter rather than a whole model.
    pub is_adapter: bool,
    /// The type of its numbers.
    pub dtype: Dtype,
    /// The bytes of its tensors.
    pub bytes: Bytes,
}

impl<'a> Export<'a> {
    /// An export in the checkpoint's own dtype, in files of 5 GB.
    pub fn new(architecture: &'a Architecture, base: &'a Path) -> Self {
        let base_name = base.display().to_string();
        let file_bytes = Bytes(5_000_000_000);
        Self { architecture, base, base_name, dtype: None, lora_alpha: None, file_bytes }
    }

    /// Exports `checkpoint`, or the newest in that folder, to the new folder `to`, which appears
    /// whole or not at all.
    pub fn write(&self, checkpoint: &Path, to: &Path) -> Result<Exported> {
        let to: PathBuf = std::path::absolute(to).map_err(at(to))?.components().collect();
        if to.exists() && fs::read_dir(&to).map_err(at(&to))?.next().is_some() {
            return invalid(format!("{} is not empty; name a new folder", to.display()));
        }
        let checkpoint = newest_within(checkpoint)?;
        let manifest = Manifest::read(&checkpoint)?;
        let open = |model: &Architecture| open(&checkpoint, model, manifest.lora_rank);
        let critic = self.architecture.with_value_head();
        let (has_new_head, (layout, saved)) = match open(self.architecture) {
            Ok(opened) => (false, opened),
            Err(error) => (true, open(&critic).map_err(|_| error)?),
        };
        let layout = layout.typed(self.dtype.unwrap_or(manifest.dtype));
        let source = saved.source(TensorSet::Parameters);
        let is_adapter = manifest.lora_rank > 0;
        create_whole(&to, |folder| match (is_adapter, has_new_head) {
            (true, true) => invalid(
                "this adapter needs a value head that its base model lacks, so PEFT cannot load it",
            ),
            (true, false) => self.write_adapter(folder, manifest.lora_rank, &layout, source),
            (false, _) => {
                self.copy_companions(folder)?;
                write_json(&folder.join(CONFIG), &self.config(layout.dtype(), has_new_head)?)?;
                self.write_weights(folder, &layout, source)
            }
        })?;
        Ok(Exported { checkpoint, is_adapter, dtype: layout.dtype(), bytes: layout.bytes() })
    }

    fn write_adapter(
        &self,
        folder: &Path,
        rank: u32,
        layout: &Layout,
        source: &dyn Source,
    ) -> Result<()> {
        let Some(alpha) = self.lora_alpha.filter(|alpha| alpha.is_finite() && *alpha > 0.0) else {
            return invalid(format!(
                "this is an adapter of rank {rank}; give the LoRA alpha that it was trained with"
            ));
        };
        let config = json!({
            "peft_type": "LORA",
            "task_type": (!self.architecture.value_head).then_some("CAUSAL_LM"),
            "base_model_name_or_path": self.base_name,
            "r": rank,
            // Engines declare it as an integer.
            "lora_alpha": if alpha.fract() == 0.0 { json!(alpha as u64) } else { json!(alpha) },
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": "all-linear",
        });
        write_json(&folder.join("adapter_config.json"), &config)?;
        write_tensors(&folder.join("adapter_model.safetensors"), layout, source)
    }

    fn write_weights(&self, folder: &Path, layout: &Layout, source: &dyn Source) -> Result<()> {
        let files = self.cut(layout);
        if files.len() <= 1 {
            return write_tensors(&folder.join("model.safetensors"), layout, source);
        }
        let mut places = Map::new();
        for (number, tensors) in (1..).zip(&files) {
            let name = format!("model-{number:05}-of-{:05}.safetensors", files.len());
            places.extend(tensors.iter().map(|tensor| (tensor.name.clone(), json!(name))));
            let mut part = Architecture::default();
            part.units.push(Unit::new("", UnitKind::Root, tensors.clone()));
            let part = Layout::new([&part], Partition::Shards(1), layout.dtype());
            write_tensors(&folder.join(name), &part, source)?;
        }
        let index = json!({ "metadata": { "total_size": layout.bytes().0 }, "weight_map": places });
        write_json(&folder.join("model.safetensors.index.json"), &index)
    }

    /// The tensors of each file.
    fn cut(&self, layout: &Layout) -> Vec<Vec<Tensor>> {
        let mut files = Vec::<Vec<Tensor>>::new();
        let mut filled = Bytes::ZERO;
        for tensor in layout.tensors() {
            let bytes = layout.dtype().bytes(tensor.elements());
            filled += bytes;
            match files.last_mut() {
                Some(file) if filled <= self.file_bytes => file.push(tensor.clone()),
                _ => {
                    files.push(vec![tensor.clone()]);
                    filled = bytes;
                }
            }
        }
        files
    }

    /// The base model's config, corrected for what is written.
    fn config(&self, dtype: Dtype, has_new_head: bool) -> Result<Value> {
        let path = self.base.join(CONFIG);
        let text = fs::read_to_string(&path).map_err(at(&path))?;
        let mut config: Map<_, _> = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| at(&path)(error.into()))?;
        config.insert("dtype".to_owned(), Value::Null);
        set_dtype(&mut config, dtype);
        let mut config = Value::Object(config);
        if has_new_head {
            let class = config["architectures"][0].as_str().and_then(|it| it.split_once("For"));
            let class = class.map(|(family, _)| [format!("{family}ForTokenClassification")]);
            config["architectures"] = json!(class);
            config["id2label"] = json!({ "0": "LABEL_0" });
            config["label2id"] = json!({ "LABEL_0": 0 });
        }
        Ok(config)
    }

    fn copy_companions(&self, folder: &Path) -> Result<()> {
        for entry in fs::read_dir(self.base).map_err(at(self.base))? {
            let entry = entry.map_err(at(self.base))?;
            let path = entry.path();
            let name = entry.file_name();
            let is_kind = COMPANIONS.iter().any(|&kind| path.extension() == Some(kind.as_ref()));
            // These would have the base model's weights, or another adapter, looked for.
            let is_stale =
                name.to_string_lossy().ends_with(".index.json") || name == "adapter_config.json";
            if is_kind && !is_stale && path.is_file() {
                write_durably(&folder.join(name), &fs::read(&path).map_err(at(&path))?)?;
            }
        }
        Ok(())
    }
}

fn newest_within(folder: &Path) -> Result<PathBuf> {
    if folder.join(MANIFEST).exists() {
        return Ok(folder.to_owned());
    }
    let directory = CheckpointDir::new(folder.to_owned(), usize::MAX);
    directory.newest().map(|number| directory.published(number)).map_err(|_| Error::Checkpoint {
        path: folder.to_owned(),
        problem: "there is no checkpoint here; name one model's folder, such as FOLDER/actor, \
                  or a numbered one in it"
            .to_owned(),
    })
}

fn open(
    checkpoint: &Path,
    model: &Architecture,
    lora_rank: u32,
) -> Result<(Layout, SavedCheckpoint)> {
    let adapter = (lora_rank > 0).then(|| model.lora(lora_rank));
    let layout = Layout::new([adapter.as_ref().unwrap_or(model)], Partition::Shards(1), Dtype::F32);
    let saved = SavedCheckpoint::open(checkpoint, &layout)?;
    saved.verify_parameters().map(|()| (layout, saved))
}

/// Fills a folder beside `to`, and then gives it that name.
fn create_whole(to: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let draft = with_suffix(to, &format!(".{}{PARTIAL}", std::process::id()));
    to.parent().map_or(Ok(()), fs::create_dir_all).map_err(at(to))?;
    fs::create_dir(&draft).map_err(at(&draft))?;
    let publish = |()| sync_folder(&draft).and_then(|()| fs::rename(&draft, to)).map_err(at(to));
    fill(&draft).and_then(publish).inspect_err(|_| drop(fs::remove_dir_all(&draft)))?;
    sync_parent(to)
}

fn write_tensors(path: &Path, layout: &Layout, source: &dyn Source) -> Result<()> {
    let mut file = TensorFile::create(path, layout, 0)?;
    file.append_all(source)?;
    file.finish().map(drop)
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    write_durably(path, format!("{value:#}\n").as_bytes())
}

/// Transformers has called it both `dtype` and `torch_dtype`, and nests the configs of towers.
fn set_dtype(config: &mut Map<String, Value>, dtype: Dtype) {
    for (key, value) in config {
        match value {
            Value::Object(inner) if key.ends_with("_config") => set_dtype(inner, dtype),
            _ if key == "dtype" || key == "torch_dtype" => *value = json!(dtype.in_torch()),
            _ => {}
        }
    }
}
