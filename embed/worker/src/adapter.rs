//! LoRA adapters: new ones, and those of PEFT folders.
//!
//! The executor keeps a pair of matrices for every linear module. Where an adapter leaves a module
//! out, both start as zeros, so each has a gradient of zero and they stay that way.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use candle_core::{DType, Device};
use serde_json::Value;
use shardlock_gpu::{Initial, Source};
use shardlock_model::{Dtype, Tensor};

use crate::config::{Trained, refusal};
use crate::error::{Result, in_file};
use crate::files::read_json;
use crate::network::{Network, PEFT_PREFIX};
use crate::spans::shape_of;

/// Keys of `adapter_config.json` that change the arithmetic unless they are false or empty.
const VARIANTS: [&str; 7] = [
    "use_dora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "trainable_token_indices",
];

#[derive(Clone)]
pub(crate) struct Adapter {
    pub rank: u32,
    pub scale: f64,
    pub source: Arc<dyn Source>,
    /// A sequence classifier's `score.weight`, if the folder has one.
    pub score: Option<candle_core::Tensor>,
}

impl Adapter {
    /// The adapter that the `[table]` of these `settings` trains, if any.
    pub(crate) fn trained(
        network: &Network,
        (table, settings): (&str, &Trained),
        folder: &Path,
        seed: u64,
    ) -> Result<Option<Self>> {
        if let Some(path) = &settings.adapter {
            let adapter = Self::read(network, &folder.join(path))?;
            if adapter.score.is_some() {
                let problem =
                    "has a score head, which would be dropped; give it as `reward.adapter`";
                return Err(refusal(&format!("{table}.adapter"), problem).into());
            }
            return Ok(Some(adapter));
        }
        let rank = settings.lora_rank;
        let targets = settings.lora_targets.clone();
        let lora = network.architecture.lora(rank);
        if let Some(stray) = targets.iter().find(|it| !lora.tensors().any(|t| is_of(t, it))) {
            let problem = format!("has {stray:?}, which is no linear module; name one like q_proj");
            return Err(refusal(&format!("{table}.lora_targets"), problem).into());
        }
        Ok((rank > 0).then(|| Self {
            rank,
            scale: settings.lora_alpha.map_or(2.0, |alpha| alpha / f64::from(rank)),
            source: Arc::new(NewAdapter { initial: Initial(seed), targets }),
            score: None,
        }))
    }

    /// Reads a PEFT folder, and checks it against the model that it is for.
    pub(crate) fn read(network: &Network, folder: &Path) -> Result<Self> {
        let (rank, scale) = read_config(&folder.join("adapter_config.json"))?;
        let path = folder.join("adapter_model.safetensors");
        let loaded = candle_core::safetensors::load(&path, &Device::Cpu);
        let lora = network.architecture.lora(rank);
        let shapes: HashMap<_, _> = lora.tensors().map(|it| (&*it.name, shape_of(it))).collect();
        let mut matrices = HashMap::new();
        let mut score = None;
        for (name, tensor) in loaded.map_err(|error| in_file(&path, error))? {
            let tensor = tensor.to_dtype(DType::F32)?;
            if name == format!("{PEFT_PREFIX}score.weight") && tensor.dims() == [1, network.hidden]
            {
                score = Some(tensor);
            } else if shapes.get(&*name) == Some(tensor.shape()) {
                matrices.insert(name, tensor.flatten_all()?.to_vec1()?);
            } else {
                let shape = tensor.dims();
                let problem = format!("{name} of shape {shape:?} has no place on this model");
                return Err(in_file(&path, problem + "; is the adapter for another base?"));
            }
        }
        Ok(Self { rank, scale, source: Arc::new(LoadedAdapter(matrices)), score })
    }
}

fn read_config(path: &Path) -> Result<(u32, f64)> {
    let config = read_json(path)?;
    let is_on = |key: &&&str| match &config[**key] {
        Value::Null | Value::Bool(false) => false,
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    };
    if let Some(key) = VARIANTS.iter().find(is_on) {
        return Err(in_file(path, format!("the worker runs plain LoRA only, and `{key}` is set")));
    }
    let start = config["init_lora_weights"].as_str().unwrap_or_default();
    if ["pissa", "olora", "corda", "loftq"].iter().any(|it| start.to_lowercase().starts_with(it)) {
        let problem = format!("{start} changes the base too; have PEFT convert it to plain LoRA");
        return Err(in_file(path, problem));
    }
    let rank = config["r"].as_u64().filter(|rank| (1..=1 << 12).contains(rank));
    let (Some(rank), Some(alpha)) = (rank, config["lora_alpha"].as_f64()) else {
        return Err(in_file(path, "a LoRA adapter needs a `lora_alpha`, and an `r` up to 4096"));
    };
    let divisor = if config["use_rslora"] == true { (rank as f64).sqrt() } else { rank as f64 };
    Ok((rank as u32, alpha / divisor))
}

/// Whether `tensor` adapts a module whose path ends in `target`.
fn is_of(tensor: &Tensor, target: &str) -> bool {
    tensor.name.contains(&format!(".{target}.lora_"))
}

struct NewAdapter {
    initial: Initial,
    targets: Vec<String>,
}

impl Source for NewAdapter {
    fn read(
        &self,
        tensor: &Tensor,
        elements: Range<u64>,
        dtype: Dtype,
        into: &mut [u8],
    ) -> shardlock_gpu::Result<()> {
        into.fill(0);
        if self.targets.is_empty() || self.targets.iter().any(|it| is_of(tensor, it)) {
            self.initial.read(tensor, elements, dtype, into)
        } else {
            Ok(())
        }
    }
}

/// Matrices in f32, which is what the worker keeps everything in.
struct LoadedAdapter(HashMap<String, Vec<f32>>);

impl Source for LoadedAdapter {
    fn read(
        &self,
        it: &Tensor,
        at: Range<u64>,
        _: Dtype,
        to: &mut [u8],
    ) -> shardlock_gpu::Result<()> {
        match self.0.get(&it.name) {
            Some(all) => {
                to.copy_from_slice(bytemuck::cast_slice(&all[at.start as usize..at.end as usize]));
            }
            None => to.fill(0),
        }
        Ok(())
    }
}
