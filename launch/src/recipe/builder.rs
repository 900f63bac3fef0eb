//! What a recipe writes its job with.

use std::collections::HashMap;

use shardlock_check::arithmetic::common_divisor;
use shardlock_core::{ModelId, Names, Role, Rule};
use shardlock_job::file::{AllocatorName, Memory, ModelTable, PoolTable, Range};
use shardlock_job::{JobError, Library};

use super::keys::Keys;
use super::lengths::{Lengths, SHORTEST, Tokens};
use super::models::FoundModel;
use super::steps::Steps;
use super::translation::{Fault, Translation};
use super::tunables::Override;
use crate::backends::engines::{EngineArguments, EngineVersion};
use crate::read::Invocation;
use crate::{Options, Refusal};

/// The nodes of a job, as its launch states them.
#[derive(Clone, Copy)]
pub(crate) struct Nodes {
    pub count: u32,
    pub gpus_each: u32,
}

/// What a recipe is given.
#[derive(Clone, Copy)]
pub(crate) struct RecipeInput<'a> {
    pub keys: &'a Keys<'a>,
    pub options: &'a Options,
    pub invocation: &'a Invocation,
    pub others: &'a [Invocation],
    pub library: &'a Library,
    pub engine: EngineVersion,
    /// Some setting may shrink activations by an amount that is not modelled.
    pub may_save_activations: bool,
}

/// Builds one [`Translation`]. Reading goes through [`Keys`] and methods that take `&self`, and
/// changes nothing in the job.
pub(crate) struct JobBuilder<'a> {
    pub keys: &'a Keys<'a>,
    pub options: &'a Options,
    pub invocation: &'a Invocation,
    /// Every program that the launch starts, in order, with `invocation` among them.
    pub others: &'a [Invocation],
    pub(super) library: &'a Library,
    pub engine: EngineVersion,
    may_save_activations: bool,
    /// Models by the path that the launch gives for them.
    pub(super) found: HashMap<String, FoundModel>,
    /// The framework turns PyTorch's expandable segments on for its passes.
    pub expands_segments: bool,
    /// The framework changes the variable that asks for them before it starts an engine.
    pub hides_segments_from_engine: bool,
    /// The framework turns them off, whatever the launch's variable asks for.
    pub overrides_segments: bool,
    /// The trainer has unquantised weights of its own, whatever the checkpoint holds.
    pub unpacks_checkpoints: bool,
    /// The trainer's last rank, and not its first, sends weights to a server.
    pub sends_from_last_rank: bool,
    names: Names,
    pub out: Translation,
}

impl<'a> JobBuilder<'a> {
    pub(crate) fn new(input: RecipeInput<'a>) -> Self {
        Self {
            keys: input.keys,
            options: input.options,
            invocation: input.invocation,
            others: input.others,
            library: input.library,
            engine: input.engine,
            may_save_activations: input.may_save_activations,
            found: HashMap::new(),
            expands_segments: false,
            hides_segments_from_engine: false,
            overrides_segments: false,
            unpacks_checkpoints: false,
            sends_from_last_rank: false,
            names: Names::default(),
            out: Translation::default(),
        }
    }

    pub(crate) fn finish(mut self) -> Translation {
        let parallel_keys = self.out.parallel_keys.iter().map(|(_, key)| key);
        for key in self.out.steps().filter_map(|step| step.key.as_ref()).chain(parallel_keys) {
            self.keys.mark_used(key);
        }
        self.describe_segments();
        // A server's settings come from another command, and are there already.
        let own = self.keys.used().into_iter().filter(|it| !it.key.starts_with("server:"));
        self.out.used.extend(own);
        self.out
    }

    pub(crate) fn assume(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.out.assumptions.contains(&note) {
            self.out.assumptions.push(note);
        }
    }

    pub(crate) fn assume_deferred_reduction(&mut self) {
        self.assume(
            "gradients may be reduced only after a step's last micro-batch, so at the high end every \
             rank holds all of them",
        );
    }

    pub(crate) fn warn(&mut self, warning: impl Into<String>) {
        self.out.warnings.push(warning.into());
    }

    /// Sets the size of the cluster from `--gpus`, or else from what the launch has `stated`.
    pub(crate) fn set_cluster(&mut self, stated: Result<Nodes, Refusal>) -> Result<(), Refusal> {
        let stated = stated.map(|nodes| (nodes.count.saturating_mul(nodes.gpus_each), nodes));
        let (gpus, per_node) = match (self.options.gpus, stated) {
            (Some(given), Ok((gpus, nodes))) if gpus == given => (gpus, nodes.gpus_each),
            (Some(given), _) => {
                self.assume(format!(
                    "the job has {given} GPUs, from --gpus, and up to 8 in a node"
                ));
                (given.max(1), given.clamp(1, 8))
            }
            (None, Ok((gpus, nodes))) => (gpus, nodes.gpus_each),
            (None, Err(refusal)) => return Err(refusal),
        };
        let cluster = &mut self.out.file.cluster;
        cluster.gpus = gpus;
        cluster.gpus_per_node = Some(per_node);
        cluster.gpu_memory = Memory(self.options.gpu_memory);
        cluster.host_memory = self.options.host_memory.map(Memory);
        cluster.allocator = Some(AllocatorName::Torch);
        Ok(())
    }

    /// The GPUs of the whole cluster.
    pub(crate) fn gpus(&self) -> u32 {
        self.out.file.cluster.gpus
    }

    pub(crate) fn gpus_per_node(&self) -> u32 {
        self.out.file.cluster.gpus_per_node.unwrap_or(1)
    }

    /// Adds an empty table for a model or an engine.
    pub(crate) fn add_model(&mut self, name: &str) -> Result<ModelId, Refusal> {
        let refused = |error| JobError::new(format!("cannot add the model `{name}`: {error}"));
        let id = self.names.add_model(name).map_err(refused)?;
        self.out.file.models.insert(name.to_owned(), ModelTable::default());
        Ok(id)
    }

    fn name(&self, model: ModelId) -> String {
        self.names.show(&model).to_string()
    }

    pub(crate) fn table_mut(&mut self, model: ModelId) -> &mut ModelTable {
        let name = self.name(model);
        self.out.file.models.entry(name).or_default()
    }

    /// Sets `gpus` of the cluster apart for one engine.
    pub(crate) fn add_pool(&mut self, engine: ModelId, gpus: u32) {
        let name = self.name(engine);
        let mut pool = PoolTable::default();
        pool.gpus = gpus;
        self.out.file.pools.insert(name.clone(), pool);
        self.table_mut(engine).pool = Some(name);
    }

    /// Makes `model` the engine that generates for the actor.
    pub(crate) fn set_rollout_engine(&mut self, model: ModelId, arguments: &EngineArguments) {
        self.set_engine(model, arguments);
        self.table_mut(model).serves = Some("actor".into());
    }

    /// Makes `model` an engine that scores or teaches with weights of its own, and is never synced.
    pub(crate) fn set_server(
        &mut self,
        model: ModelId,
        role: Role,
        weights: &FoundModel,
        arguments: &EngineArguments,
    ) {
        self.set_engine(model, arguments);
        let table = self.table_mut(model);
        table.role = Some(role.name().into());
        table.source = Some(weights.source.clone());
    }

    fn set_engine(&mut self, model: ModelId, arguments: &EngineArguments) {
        let EngineVersion { engine, version } = self.engine;
        let neighbours = arguments.neighbours.iter().map(|other| self.name(*other)).collect();
        let keys = self.keys;
        let variable = |name: &str| keys.variable(name).map(str::to_owned);
        engine.describe(version, arguments, neighbours, &variable, self.table_mut(model));
    }

    /// Records what is known of the sequences, and says so in the report.
    pub(crate) fn set_lengths(&mut self, lengths: Lengths) {
        let longest = lengths.longest;
        self.out.longest = longest;
        self.assume(match self.options.mean_tokens {
            Some(mean) => format!("sequences average {mean} tokens and have at most {longest}"),
            None => format!(
                "sequences have {} to {longest} tokens; --mean-tokens and --max-tokens narrow that",
                SHORTEST.min(longest),
            ),
        });
    }

    /// The tokens to write for a micro-batch. A saving that is not modelled empties the low end.
    pub(crate) fn token_range(&self, tokens: Tokens) -> Range<u64> {
        let low = if self.may_save_activations { 1 } else { tokens.low };
        Range { low, high: tokens.high }
    }

    pub(crate) fn set_schedule(&mut self, init: Steps, step: Steps) {
        self.out.file.schedule.init = Some(init.entries(&self.names));
        self.out.file.schedule.step = Some(step.entries(&self.names));
        self.out.init = init;
        self.out.step = step;
    }

    /// Names the key to point at when the heads or ranks of `model` do not divide.
    pub(crate) fn set_parallel_key(&mut self, model: ModelId, key: &str) {
        self.out.parallel_keys.push((model, key.to_owned()));
    }

    /// Records settings that cannot work together. The setting at fault is the one that `fix` sets.
    pub(crate) fn add_conflict(&mut self, message: String, fix: Override) {
        self.add_fault(Rule::ModeConflict, message, fix);
    }

    /// Records settings that the framework stops at.
    pub(crate) fn add_fault(&mut self, rule: Rule, message: String, fix: Override) {
        self.push_fault(rule, true, message, fix);
    }

    /// Records settings that the framework may stop at, such as when a sequence is long.
    pub(crate) fn add_possible_fault(&mut self, rule: Rule, message: String, fix: Override) {
        self.push_fault(rule, false, message, fix);
    }

    fn push_fault(&mut self, rule: Rule, certain: bool, message: String, fix: Override) {
        self.keys.mark_used(&fix.key);
        let setting = self.keys.setting(&fix.key);
        // Several models may have the same fault.
        if !self.out.faults.iter().any(|it| it.message == message && it.setting == setting) {
            self.out.faults.push(Fault { rule, message, setting, certain, fix: Some(fix) });
        }
    }

    /// Records a fault unless the count at `key`, times `factor`, is a multiple of `divisor`.
    /// `describe` is given that product.
    pub(crate) fn require_multiple(
        &mut self,
        key: &str,
        factor: u64,
        divisor: u64,
        describe: impl Fn(u64) -> String,
    ) -> Result<(), Refusal> {
        let count = u64::from(self.keys.count(key)?);
        let product = count.saturating_mul(factor);
        if !product.is_multiple_of(divisor) {
            let unit = (divisor / common_divisor(factor, divisor)).max(1);
            let nearest = (count / unit).max(1) * unit;
            self.add_fault(Rule::Indivisible, describe(product), Override::new(key, nearest));
        }
        Ok(())
    }
}
