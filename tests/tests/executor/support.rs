//! Small jobs, described in a line and driven by the text of transitions.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardlock_core::{Bytes, ModelId, PartId, Pool, Role, Traffic};
use shardlock_gpu::checkpoint::Checkpoints;
use shardlock_gpu::ranks::{Choice, Rank, Selection};
use shardlock_gpu::rehearsal::{Line, Rehearsal};
use shardlock_gpu::{Error, Initial, Setup, Source};
use shardlock_model::memory::{EngineSettings, Settings};
use shardlock_model::{Architecture, Dtype};
use tempfile::TempDir;

pub(crate) const CAPACITY: Bytes = Bytes::gib(1);
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);
pub(crate) const ACTOR: ModelId = ModelId(0);
pub(crate) const INIT: &str = "load actor; shard actor; build-optimizer actor";
pub(crate) const TRAIN: &str = "backward actor; clip actor; step actor";

/// No number of ranks from 2 to 5 divides its vocabulary or its MLP.
pub(crate) fn llama(layers: u32, tied: bool) -> Architecture {
    let config = format!(
        r#"{{ "model_type": "qwen2", "vocab_size": 101, "hidden_size": 16, "intermediate_size": 37,
              "num_hidden_layers": {layers}, "num_attention_heads": 4, "num_key_value_heads": 2,
              "tie_word_embeddings": {tied} }}"#
    );
    Architecture::from_config(&config).unwrap()
}

/// Buckets are so small that tensors straddle them.
pub(crate) fn sharded(shards: u32) -> Settings {
    Settings::default().with(|it| {
        it.shards = shards;
        it.sync_bucket = Bytes(1500);
        it.forward_tokens = 8;
        it.backward_tokens = 8;
    })
}

pub(crate) fn engine(tensor_parallel: u32) -> EngineSettings {
    EngineSettings::default().with(|it| {
        it.tensor_parallel = tensor_parallel;
        it.card = Bytes::mib(1);
        it.batched_tokens = 4;
        it.sync_bucket = Bytes(1000);
    })
}

/// An actor on `ranks` ranks, whose batches are supplied.
pub(crate) fn setup(ranks: u32, architecture: &Architecture, settings: &Settings) -> Setup {
    let mut setup = Setup::colocated(Pool::new(ranks, CAPACITY));
    setup.spec.supplied_batches = true;
    setup.add_model("actor", Role::Actor, architecture, settings, Remembered::new(1)).unwrap();
    setup.models[0].clip = Some(0.5);
    setup
}

pub(crate) fn with_engine(ranks: u32, settings: &Settings, tensor_parallel: u32) -> Setup {
    let mut setup = setup(ranks, &llama(2, true), settings);
    setup.add_engine("rollout", ACTOR, &engine(tensor_parallel)).unwrap();
    setup
}

/// An actor whose weights are about five chunks of `granule`, on each rank.
pub(crate) fn in_chunks(ranks: u32, granule: Bytes) -> Setup {
    let config = format!(
        r#"{{ "model_type": "qwen2", "vocab_size": {}, "hidden_size": 4, "intermediate_size": 3,
              "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2,
              "tie_word_embeddings": true }}"#,
        granule.0 * u64::from(ranks) * 17 / 64
    );
    let settings = sharded(ranks).with(|it| it.sync_bucket = granule * 4);
    let mut setup = setup(ranks, &Architecture::from_config(&config).unwrap(), &settings);
    setup.spec.pools[0].offload_chunk = granule;
    setup
}

/// The job with `ref`, which is as large as its actor and has other values.
pub(crate) fn with_reference(mut setup: Setup) -> Setup {
    let architecture = setup.models[0].architecture.clone();
    let pool = setup.spec.pools[0];
    let settings = sharded(pool.ranks).with(|it| it.sync_bucket = pool.offload_chunk * 4);
    setup.add_model("ref", Role::Reference, &architecture, &settings, Remembered::new(2)).unwrap();
    setup
}

pub(crate) fn saving_to(folder: &Path, keep: usize, mut setup: Setup) -> Setup {
    setup.checkpoints = Some(Checkpoints::new(folder, keep));
    setup
}

/// A temporary folder for the checkpoints of a job that names none.
pub(crate) fn provide_folder(setup: &mut Setup) -> Option<TempDir> {
    let folder = setup.checkpoints.is_none().then(|| TempDir::new().unwrap())?;
    setup.checkpoints = Some(Checkpoints::new(folder.path(), 2));
    Some(folder)
}

/// The names in a folder, sorted.
pub(crate) fn listing(folder: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// The transitions in `text`, which `;` separates.
pub(crate) fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split(';').map(str::trim).filter(|line| !line.is_empty())
}

pub(crate) fn open(choice: Choice, setup: &Setup) -> Vec<Rank> {
    let ranks = setup.spec.pools.iter().map(|pool| pool.ranks as usize).sum();
    Selection::new(choice, ranks, Bytes::ZERO).unwrap().open(CAPACITY, TIMEOUT).unwrap()
}

pub(crate) struct Job {
    pub(crate) rehearsal: Rehearsal,
    pub(crate) setup: Setup,
    /// Predicted and measured traffic since nothing was last in flight.
    moved: [Traffic; 2],
    _folder: Option<TempDir>,
}

impl Job {
    pub(crate) fn new(setup: Setup) -> Self {
        Self::on(open(Choice::Host, &setup), setup)
    }

    pub(crate) fn on(ranks: Vec<Rank>, mut setup: Setup) -> Self {
        let folder = provide_folder(&mut setup);
        let rehearsal = Rehearsal::new(&setup, ranks).unwrap();
        Self { rehearsal, setup, moved: Default::default(), _folder: folder }
    }

    /// Runs the [`lines`] of `text`. Each must take exactly what was predicted.
    pub(crate) fn run(&mut self, text: &str) -> &mut Self {
        for text in lines(text) {
            let line = self.attempt(text).unwrap_or_else(|error| panic!("{text}: {error}"));
            assert_eq!(line.measured_peak, line.predicted_peak, "the peak of {text}");
            self.moved[0] += line.effects.traffic();
            self.moved[1] += line.moved;
            let machine = self.rehearsal.machine();
            if machine.spec().parts().all(|part| machine.part(part).pending.is_none()) {
                let [predicted, measured] = std::mem::take(&mut self.moved);
                assert_eq!(measured, predicted, "the traffic of {text}");
            }
        }
        self
    }

    pub(crate) fn attempt(&mut self, text: &str) -> Result<Line, Error> {
        self.rehearsal.transition(self.setup.names.parse(text).unwrap())
    }

    pub(crate) fn part(&self, name: &str) -> PartId {
        let target = self.setup.names.parse_target(name).unwrap();
        target.model.part(target.part.unwrap())
    }

    pub(crate) fn digest(&mut self) -> u64 {
        self.rehearsal.digest(ACTOR).unwrap().unwrap()
    }

    /// Every number of an fp32 part, without padding.
    pub(crate) fn values(&mut self, name: &str) -> Vec<f32> {
        let part = self.part(name);
        let layout = self.rehearsal.executors().next().unwrap().layout(part).unwrap().clone();
        assert_eq!(layout.dtype(), Dtype::F32);
        let bytes = (0..layout.tensors().len())
            .flat_map(|index| self.rehearsal.tensor(part, index).unwrap());
        bytes
            .collect::<Vec<_>>()
            .as_chunks()
            .0
            .iter()
            .map(|&value| f32::from_le_bytes(value))
            .collect()
    }
}

/// Generated weights, each made once. A sweep of faults loads the same megabytes hundreds of times.
struct Remembered(Initial, Mutex<HashMap<String, Vec<u8>>>);

impl Remembered {
    fn new(seed: u64) -> Arc<Self> {
        Arc::new(Self(Initial(seed), Mutex::default()))
    }
}

impl Source for Remembered {
    fn read(
        &self,
        tensor: &shardlock_model::Tensor,
        elements: Range<u64>,
        dtype: shardlock_model::Dtype,
        into: &mut [u8],
    ) -> shardlock_gpu::Result<()> {
        let key = format!("{} {elements:?} {dtype:?}", tensor.name);
        let mut known = self.1.lock().unwrap();
        if let Some(bytes) = known.get(&key) {
            into.copy_from_slice(bytes);
        } else {
            self.0.read(tensor, elements, dtype, into)?;
            known.insert(key, into.to_vec());
        }
        Ok(())
    }
}
