//! What a recipe writes to: a job file, and what ties its parts to the launch's own keys.

use std::collections::HashMap;
use std::sync::Arc;

use crate::read::Invocation;
use shardlock_core::{Bytes, Rule};
use shardlock_job::Library;
use shardlock_job::file::{AllocatorName, JobFile, Memory, ModelTable, PoolTable, Range};
use shardlock_job::source::well_known;
use shardlock_model::memory::Floor;
use shardlock_model::{Architecture, Dtype, UnitKind};

use super::keys::{Keys, UsedSetting};
use super::lengths::{Lengths, SHORTEST, Tokens};
use super::steps::Steps;
use super::tunables::{Override, TunableKey};
use crate::{Options, Refusal, Version};
use shardlock_check::arithmetic::common_divisor;

/// The release in which vLLM stopped charging its neighbours' memory to its own fraction.
const VLLM_OWN_MEMORY_ONLY: Version = Version([0, 9, 1]);

/// A launch as one release would run it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Translation {
    pub file: JobFile,
    pub faults: Vec<Fault>,
    pub tunables: Vec<TunableKey>,
    /// Changes that are known to cure a breach of a rule.
    pub remedies: Vec<(Rule, Vec<Override>)>,
    /// The setting behind the transitions whose text begins in each way; the first match counts.
    /// `divide M` stands for any transition at which the heads or ranks of `M` do not divide.
    pub blames: Vec<(String, UsedSetting)>,
    pub used: Vec<UsedSetting>,
    pub assumptions: Vec<String>,
    pub warnings: Vec<String>,
    /// The longest sequence.
    pub longest: u64,
    /// Where every sequence is padded to the full width: the key of the response's part of that
    /// width, and the prompt's part.
    pub padding: Option<(&'static str, u64)>,
    /// The launch shows signs of being written for another release.
    pub foreign: bool,
}

/// Settings that the framework itself would stop at.
#[derive(Clone, Debug)]
pub struct Fault {
    /// The rule that they break.
    pub rule: Rule,
    /// How.
    pub message: String,
    /// The one to change.
    pub setting: UsedSetting,
    /// False if only long sequences bring it about.
    pub certain: bool,
    pub(crate) fix: Override,
}

/// A model that has been found.
#[derive(Clone)]
pub(crate) struct FoundModel {
    pub source: String,
    pub architecture: Arc<Architecture>,
}

/// How a vLLM engine is started.
pub(crate) struct Vllm {
    pub tensor_parallel: u32,
    pub fraction: f64,
    pub dtype: Option<Dtype>,
    pub eager: bool,
    /// Whether it has a CUDA context of its own.
    pub own_process: bool,
    pub max_length: u64,
    pub batched_tokens: u32,
    pub sequences: u32,
    /// The models whose weights are on the card when it starts.
    pub beside: Vec<&'static str>,
}

impl Vllm {
    /// vLLM's own defaults, inside the trainer's process.
    pub(crate) const fn usual() -> Self {
        Self {
            tensor_parallel: 1,
            fraction: 0.9,
            dtype: None,
            eager: false,
            own_process: false,
            max_length: 0,
            batched_tokens: 8192,
            sequences: 256,
            beside: Vec::new(),
        }
    }
}

pub(crate) struct JobBuilder<'a> {
    pub keys: &'a Keys<'a>,
    pub options: &'a Options,
    pub invocation: &'a Invocation,
    pub library: &'a Library,
    pub vllm: Version,
    /// Some setting may shrink activations by an amount that is not modelled.
    pub saves_activations: bool,
    /// Models by the name that the launch gives them.
    pub found: HashMap<String, FoundModel>,
    pub out: Translation,
}

impl JobBuilder<'_> {
    pub(crate) fn assume(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.out.assumptions.contains(&note) {
            self.out.assumptions.push(note);
        }
    }

    pub(crate) fn assume_deferred_reduction(&mut self) {
        self.assume(
            "gradients are reduced only after a step's last micro-batch, so at the high end every \
             rank holds all of them",
        );
    }

    /// Sets the size of the cluster from `--gpus`, or else from what `stated` finds in the launch:
    /// the nodes and the GPUs in each. Returns all GPUs.
    pub(crate) fn cluster(&mut self, stated: Result<(u32, u32), Refusal>) -> Result<u32, Refusal> {
        let stated = stated.map(|(nodes, each)| (nodes.saturating_mul(each), each));
        let (gpus, per_node) = match (self.options.gpus, stated) {
            (Some(given), Ok((gpus, each))) if gpus == given => (gpus, each),
            (Some(given), _) => {
                self.assume(format!(
                    "the job has {given} GPUs, from --gpus, and up to 8 in a node"
                ));
                (given.max(1), given.clamp(1, 8))
            }
            (None, stated) => stated?,
        };
        let cluster = &mut self.out.file.cluster;
        (cluster.gpus, cluster.gpus_per_node) = (gpus, Some(per_node));
        cluster.gpu_memory = Memory(self.options.gpu_memory);
        cluster.host_memory = self.options.host_memory.map(Memory);
        cluster.allocator = Some(AllocatorName::Torch);
        Ok(gpus)
    }

    /// Sets `gpus` of the cluster apart for the engine `name`.
    pub(crate) fn pool(&mut self, name: &str, gpus: u32) {
        let mut pool = PoolTable::default();
        pool.gpus = gpus;
        self.out.file.pools.insert(name.to_owned(), pool);
        self.table(name).pool = Some(name.to_owned());
    }

    pub(crate) fn table(&mut self, name: &str) -> &mut ModelTable {
        self.out.file.models.entry(name.to_owned()).or_default()
    }

    /// The model that `key` names, unless `--model` gives one for `role`.
    pub(crate) fn model(&mut self, role: &str, key: &str) -> Result<FoundModel, Refusal> {
        let written = self.keys.value(key)?.written().unwrap_or_default().to_owned();
        let given = |wanted: Option<&str>| {
            let mut models = self.options.models.iter().rev();
            models.find(|(role, _)| role.as_deref() == wanted).map(|(_, path)| path.clone())
        };
        // ms-swift's own `--model` arrives as ours, and then it does not name the other models.
        let is_for_all = written.is_empty() || !self.found.contains_key("");
        let source = match (
            given(Some(role)).or(given(None).filter(|_| is_for_all)),
            self.found.get(&written),
        ) {
            (Some(source), _) => source,
            (None, Some(found)) => return Ok(found.clone()),
            (None, None) => self.source(role, key, &written)?,
        };
        let unfound =
            |reason: String| Refusal::Model { key: key.into(), role: role.into(), reason };
        let (_, architecture) =
            self.library.find(&source).map_err(|error| unfound(error.to_string()))?;
        if let Some(method) = &architecture.quantization {
            return Err(self
                .keys
                .unmodelled(key, &format!("a model with quantised weights ({method})")));
        }
        if !architecture.defaulted.is_empty() {
            self.assume(format!(
                "{source} does not give {}, so Transformers' defaults count",
                architecture.defaulted.join(", ")
            ));
        }
        let found = FoundModel { source, architecture };
        self.found.entry(written).or_insert(found.clone());
        Ok(found)
    }

    fn source(&mut self, role: &str, key: &str, written: &str) -> Result<String, Refusal> {
        if let Some(path) = self.invocation.locate(written).filter(|_| !written.is_empty()) {
            return Ok(std::path::absolute(&path).unwrap_or(path).to_string_lossy().into_owned());
        }
        if let Some(id) = well_known(written) {
            if id != written {
                self.assume(format!("`{written}` is not on this machine, and is taken to be {id}"));
            }
            return Ok(id);
        }
        let unfound =
            |reason: String| Refusal::Model { key: key.into(), role: role.into(), reason };
        let stated = self.keys.optional(key).map_err(|unknown| unfound(unknown.to_string()))?;
        stated.ok_or_else(|| unfound("no model is named".into()))
    }

    /// What is known of the sequences, of which the launch allows none longer than `allowed`.
    pub(crate) fn lengths(&mut self, allowed: u64) -> Lengths {
        let lengths = Lengths::new(allowed, self.options);
        self.out.longest = lengths.longest;
        self.assume(match self.options.mean_tokens {
            Some(mean) => {
                format!("sequences average {mean} tokens and have at most {}", lengths.longest)
            }
            None => format!(
                "sequences have {} to {} tokens; --mean-tokens and --max-tokens narrow that",
                SHORTEST.min(lengths.longest),
                lengths.longest
            ),
        });
        lengths
    }

    pub(crate) fn tokens(&self, Tokens { low, high }: Tokens) -> Option<Range<u64>> {
        Some(Range { low: if self.saves_activations { 1 } else { low }, high })
    }

    /// Adds an engine. One with a `source` of its own scores or teaches, and is never synced.
    pub(crate) fn engine(&mut self, name: &str, source: Option<&FoundModel>, vllm: Vllm) {
        let process =
            if vllm.own_process { Floor::process(vllm.tensor_parallel) } else { Floor::default() };
        let floor = if vllm.eager { process } else { process + Floor::GRAPHS };
        let is_charged = self.vllm < VLLM_OWN_MEMORY_ONLY;
        let table = self.table(name);
        table.serves = Some("actor".into());
        table.source = source.map(|found| found.source.clone());
        table.dtype = vllm.dtype;
        table.tensor_parallel = Some(vllm.tensor_parallel);
        table.memory_fraction = Some(vllm.fraction);
        table.max_length = Some(vllm.max_length);
        table.batched_tokens = Some(vllm.batched_tokens.into());
        table.batched_sequences = Some(vllm.sequences.into());
        table.floor = Some(between(floor.low, floor.high));
        table.charged_for = is_charged.then(|| vllm.beside.into_iter().map(String::from).collect());
    }

    pub(crate) fn schedule(&mut self, init: Steps, step: Steps) {
        let schedule = &mut self.out.file.schedule;
        (schedule.init, schedule.step) = (Some(init.into_entries()), Some(step.into_entries()));
    }

    /// Names `key` as the setting behind transitions, whose beginnings are separated by commas.
    pub(crate) fn blame(&mut self, transitions: &str, key: &str) {
        let setting = self.keys.cite(key);
        self.out
            .blames
            .extend(transitions.split(", ").map(|text| (text.to_owned(), setting.clone())));
    }

    /// Records settings that cannot work together. The setting at fault is the one that `fix` edits.
    pub(crate) fn conflict(&mut self, message: String, fix: Override) {
        self.fault(Rule::ModeConflict, true, message, fix);
    }

    pub(crate) fn fault(&mut self, rule: Rule, certain: bool, message: String, fix: Override) {
        let setting = self.keys.cite(&fix.key);
        self.out.faults.push(Fault { rule, message, setting, certain, fix });
    }

    /// Requires that the count at `key`, times `factor`, divides by `among`.
    /// `describe` is given that product.
    pub(crate) fn divide(
        &mut self,
        key: &str,
        factor: u64,
        among: u64,
        describe: impl Fn(u64) -> String,
    ) -> Result<(), Refusal> {
        let count = u64::from(self.keys.count(key)?);
        let product = count.saturating_mul(factor);
        if !product.is_multiple_of(among) {
            let unit = (among / common_divisor(factor, among)).max(1);
            let nearest = (count / unit).max(1) * unit;
            self.fault(Rule::Indivisible, true, describe(product), Override::new(key, nearest));
        }
        Ok(())
    }
}

pub(crate) fn between(low: Bytes, high: Bytes) -> Range<Memory> {
    Range { low: Memory(low), high: Memory(high) }
}

/// The whole of the largest layer, and of everything outside the layers.
pub(crate) fn layers_bytes(architecture: &Architecture, dtype: Dtype) -> (Bytes, Bytes) {
    let whole = |in_layers: bool| {
        let units = architecture
            .units
            .iter()
            .filter(move |unit| (unit.kind == UnitKind::Layer) == in_layers);
        units.map(move |unit| unit.size(dtype, 1).whole)
    };
    (whole(true).max().unwrap_or_default(), whole(false).sum())
}
