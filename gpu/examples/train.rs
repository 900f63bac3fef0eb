//! A whole trainer, with a toy loss: it resumes, takes three steps, and saves.
//!
//! ```text
//! train MODEL CHECKPOINTS [critic | LORA_RANK]
//! torchrun --nproc-per-node 8 --no-python train MODEL CHECKPOINTS
//! ```
//!
//! `MODEL` is a folder with `config.json` and `model.safetensors`.

use std::error::Error;
use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use shardlock_core::{Bytes, Pool, Role, Transition};
use shardlock_gpu::checkpoint::Checkpoints;
use shardlock_gpu::device::Span;
use shardlock_gpu::ranks::{Choice, Place, Rank, Selection, TIMEOUT};
use shardlock_gpu::{Executor, Pass, Setup};
use shardlock_model::memory::Settings;
use shardlock_model::{Architecture, Checkpoint, Dtype, Header};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const BUDGET: Bytes = Bytes::gib(16);

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, folder, kind @ ..] = &arguments[..] else {
        return Err("usage: train MODEL CHECKPOINTS [critic | LORA_RANK]".into());
    };
    let (mut architecture, weights) = read_model(Path::new(model))?;
    let Rank { card, group } = match Place::from_env()? {
        Some(place) => Rank::launched(&place, BUDGET, TIMEOUT)?,
        None => Selection::new(Choice::Auto, 1, BUDGET)?.open(BUDGET, TIMEOUT)?.remove(0),
    };
    let rank = group.rank();
    let ranks = group.size() as u32;
    let mut settings = Settings::default().with(|it| (it.shards, it.compute) = (ranks, Dtype::F32));
    let mut role = Role::Actor;
    match kind.first().map(String::as_str) {
        Some("critic") => (architecture, role) = (architecture.with_value_head(), Role::Critic),
        Some(lora_rank) => settings.lora_rank = lora_rank.parse()?,
        None => {}
    }

    let checkpoints = Checkpoints::new(folder, 2);
    let mut setup = Setup::colocated(Pool::new(ranks, BUDGET));
    setup.spec.supplied_batches = true;
    setup.checkpoints = Some(checkpoints.clone());
    let id = setup.add_model("model", role, &architecture, &settings, Arc::new(weights))?;
    setup.models[id.index()].clip = Some(1.0);

    let mut executor = Executor::new(&setup, card, group)?;
    run(&mut executor, &["load model by=shard", "onload model", "build-optimizer model"])?;
    match checkpoints.newest("model") {
        Ok(_) => run(&mut executor, &["resume model"])?,
        Err(shardlock_gpu::Error::Checkpoint { .. }) => {} // There is none yet.
        Err(unreadable) => return Err(unreadable.into()),
    }
    for _ in 0..3 {
        let progress = executor.training(id)?.progress();
        let step = progress.steps + 1;
        progress.hyperparameters.lr = 0.01 / step as f64;
        executor.work(Transition::backward(id), backward)?;
        run(&mut executor, &["clip model", "step model", "save model staged"])?;
        let norm = executor.training(id)?.norm().unwrap_or_default();
        println!("rank {rank} of {ranks}: step {step}, gradient norm {norm:.4}");
    }
    run(&mut executor, &["wait"])
}

/// The loss is half the squared distance of every trained number from one.
fn backward(pass: &mut Pass<'_>) -> Result<()> {
    for unit in 0..pass.units() {
        let sizes = pass.tensors(unit).into_iter().map(|tensor| tensor.elements() as usize);
        let mut values: Vec<_> = sizes.map(|size| vec![0_f32; size]).collect();
        pass.gather_into(unit, &Vec::from_iter(values.iter_mut().map(|it| Span::of_mut(it))))?;

        let mut gradients = values.split_off(values.len() - pass.trained_tensors(unit).len());
        gradients.iter_mut().flatten().for_each(|value| *value -= 1.0);
        let gradients: Vec<_> = gradients.iter().map(|it| Span::of(it)).collect();
        pass.reduce_from(unit, Dtype::F32, &gradients)?;
    }
    Ok(())
}

fn run(executor: &mut Executor, lines: &[&str]) -> Result<()> {
    lines.iter().try_for_each(|line| {
        let transition = executor.names().parse(line).map_err(|error| error.to_string())?;
        Ok(executor.run(transition)?)
    })
}

fn read_model(folder: &Path) -> Result<(Architecture, Checkpoint)> {
    let architecture = Architecture::from_config(&fs::read_to_string(folder.join("config.json"))?)?;
    let path = folder.join("model.safetensors");
    let header = Header::read(&path, File::open(&path)?, path.metadata()?.len())?;
    let weights = Checkpoint::new(&architecture, folder, &[header])?;
    Ok((architecture, weights))
}
