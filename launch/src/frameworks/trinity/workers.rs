//! Trinity-RFT's trainer, which sets up verl's workers from its own keys.

use shardlock_core::Rule;
use shardlock_job::file::{EntropyName, LogprobName};
use shardlock_model::Dtype;

use super::explorers::GpuSplit;
use super::{ENGINES, Trinity};
use crate::Refusal;
use crate::backends::savings;
use crate::backends::verl_worker::{
    ENGINE_WORKER, Worker, WorkerKeys, WorkerSetup, fusing_keeps_results, ulysses_sizes,
};
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::lengths::{Balancing, Lengths, Tokens, job_count};
use crate::recipe::translation::{StepSize, TokenBudget};
use crate::recipe::tunables::{ChangeKind, Override, token_budgets};

const ULYSSES: &str = "trainer.ulysses_sequence_parallel_size";
const BUDGET: &str = "trainer.max_token_len_per_gpu";
const STRATEGY: &str = "trainer.trainer_strategy";
const MODEL: &str = "model.model_path";

/// What all the trainer's models have in common.
pub(super) struct Trainer {
    verl_read_in: &'static str,
    gpus: u32,
    /// The key that decides how many GPUs the trainer has, if any does.
    gpus_key: Option<&'static str>,
    sequence_parallel: u32,
    /// The tokens of a micro-batch.
    tokens: Tokens,
    /// The most micro-batches in a pass. A batch is one optimizer step.
    micro_batches: u32,
}

impl Trainer {
    /// Reads the batch, whose sequences have at most `longest` tokens, and adds its faults and its
    /// other sizes to the job.
    pub(super) fn add(
        job: &mut JobBuilder<'_>,
        release: &Trinity,
        split: &GpuSplit,
        longest: u64,
    ) -> Result<Self, Refusal> {
        let sequence_parallel = job.keys.count(ULYSSES)?;
        let rows = check_rows(job, (split.trainer / sequence_parallel).max(1).into())?;
        let lengths = Lengths::new(longest, job.options);
        job.set_lengths(lengths);
        let (tokens, micro_batches) = if job.keys.flag("trainer.use_dynamic_bsz")? {
            let budget = check_budget(job, sequence_parallel.into(), longest, lengths)?;
            (lengths.balanced(rows, budget, Balancing::Work), lengths.balanced_count(rows, budget))
        } else {
            (lengths.packed(1), rows)
        };
        Ok(Self {
            verl_read_in: release.verl_read_in,
            gpus: split.trainer,
            gpus_key: (!split.is_colocated()).then_some(ENGINES),
            sequence_parallel,
            tokens,
            micro_batches: job_count(micro_batches),
        })
    }

    pub(super) fn add_actor(&self, job: &mut JobBuilder<'_>) -> Result<Worker, Refusal> {
        let keys = job.keys;
        let has_adapter = keys.settings.under("model.lora_configs").next().is_some();
        let lora_rank =
            if has_adapter { Some(keys.count("model.lora_configs.0.lora_rank")?) } else { None };
        let worker = self.add_trained(job, "actor", MODEL, lora_rank)?;
        let is_fused = describe_kernels(job, &worker)?;
        let entropy = if is_fused { EntropyName::Chunked } else { EntropyName::Whole };
        let table = job.table_mut(worker.id);
        table.forward_entropy = Some(entropy);
        table.backward_entropy = has_entropy_loss(keys)?.then_some(entropy);
        if worker.is_fsdp1() {
            job.offer(ChangeKind::Layout, STRATEGY, ["fsdp2"]);
        }
        self.offer_sequence_parallel(job, &worker)?;
        Ok(worker)
    }

    /// A budget that is set is for one GPU, and shrinks as the group grows.
    fn offer_sequence_parallel(
        &self,
        job: &mut JobBuilder<'_>,
        actor: &Worker,
    ) -> Result<(), Refusal> {
        let current = u64::from(self.sequence_parallel);
        let pooled = job.keys.positive(BUDGET)?.map(|each| u64::from(each) * current);
        let choices = ulysses_sizes(&actor.model, self.gpus).into_iter().map(|size| {
            let budget = pooled.map(|all| Override::new(BUDGET, all.div_ceil(size)));
            [Override::new(ULYSSES, size)].into_iter().chain(budget).collect()
        });
        job.offer_together(ChangeKind::Layout, choices);
        Ok(())
    }

    pub(super) fn add_critic(&self, job: &mut JobBuilder<'_>) -> Result<Worker, Refusal> {
        self.add_trained(job, "critic", "model.critic_model_path", None)
    }

    pub(super) fn add_reference(&self, job: &mut JobBuilder<'_>) -> Result<Worker, Refusal> {
        let setup = self.set_up(job, "ref", MODEL)?;
        let mut worker = Worker::add_frozen(job, setup)?;
        self.describe(job, &mut worker, MODEL);
        describe_kernels(job, &worker)?;
        job.table_mut(worker.id).forward_micro_batches = Some(self.micro_batches);
        Ok(worker)
    }

    fn add_trained(
        &self,
        job: &mut JobBuilder<'_>,
        name: &'static str,
        path_key: &str,
        lora_rank: Option<u32>,
    ) -> Result<Worker, Refusal> {
        let setup = self.set_up(job, name, path_key)?;
        let mut worker = Worker::add_trained(job, setup, "trainer", lora_rank)?;
        self.describe(job, &mut worker, path_key);
        let table = job.table_mut(worker.id);
        table.micro_batches = Some(self.micro_batches);
        table.forward_entropy = Some(EntropyName::Whole);
        table.compiled_entropy = Some(true);
        Ok(worker)
    }

    fn set_up(
        &self,
        job: &mut JobBuilder<'_>,
        name: &'static str,
        path_key: &str,
    ) -> Result<WorkerSetup<'static>, Refusal> {
        Ok(WorkerSetup {
            name,
            model: job.find_model(name, path_key)?,
            strategy_key: STRATEGY,
            shards: self.gpus,
            code: &ENGINE_WORKER,
            read_in: self.verl_read_in,
        })
    }

    fn describe(&self, job: &mut JobBuilder<'_>, worker: &mut Worker, path_key: &str) {
        worker.keys = WorkerKeys {
            load: Some(path_key.into()),
            shard: self.gpus_key.map(String::from),
            state: self.gpus_key.map(String::from),
            forward: Some(BUDGET.into()),
            backward: Some(BUDGET.into()),
        };
        job.set_parallel_key(worker.id, ULYSSES);
        let tokens = job.token_range(self.tokens);
        let table = job.table_mut(worker.id);
        table.dtype = Some(Dtype::F32);
        table.tokens = Some(tokens);
        table.sequence_parallel = Some(self.sequence_parallel);
    }
}

/// Reads verl's keys for Liger and fused kernels, and offers the latter. Returns whether those
/// are on.
fn describe_kernels(job: &mut JobBuilder<'_>, worker: &Worker) -> Result<bool, Refusal> {
    let keys = job.keys;
    // Trinity-RFT takes verl's table with its wrapper or without.
    let is_flat = keys.settings.under("trainer.trainer_config.model").next().is_some();
    let wrapper = if is_flat { "" } else { "actor_rollout_ref." };
    let key = |name| format!("trainer.trainer_config.{wrapper}model.{name}");
    let (fused_key, backend_key) =
        (key("use_fused_kernels"), key("fused_kernel_options.impl_backend"));
    let is_fused = keys.flag(&fused_key)?;
    let backend = Override::new(&backend_key, "torch");
    if is_fused && !["torch", "triton"].contains(&keys.word(&backend_key)?.as_str()) {
        if worker.name == "actor" {
            let message = "fused kernels need a back end, and Trinity-RFT has no default for it";
            job.add_conflict(message.into(), backend);
        }
    } else if !is_fused && fusing_keeps_results(&worker.model) {
        job.offer_together(ChangeKind::Placement, [vec![Override::new(&fused_key, true), backend]]);
    }
    let has_liger = keys.flag(&key("use_liger"))? && savings::fuses_layers(&worker.model);
    let table = job.table_mut(worker.id);
    table.logprob = is_fused.then_some(LogprobName::Chunked);
    table.fused_layers = has_liger.then_some(true);
    Ok(is_fused)
}

/// The sequences of each of `ranks` data-parallel ranks, among which a batch must divide.
fn check_rows(job: &mut JobBuilder<'_>, ranks: u64) -> Result<u64, Refusal> {
    let keys = job.keys;
    let (key, samples) = match keys.positive("buffer.train_batch_size")? {
        Some(_) => ("buffer.train_batch_size", 1),
        None => ("buffer.batch_size", keys.count("algorithm.repeat_times")?.into()),
    };
    job.require_multiple(key, samples, ranks, |all| {
        format!("a batch of {all} sequences does not divide among {ranks} data-parallel ranks")
    })?;
    let sequences = u64::from(keys.count(key)?) * samples;
    job.out.step_size = StepSize { sequences, epochs: 1 };
    Ok(sequences.div_ceil(ranks))
}

/// The tokens that the `ranks` of one Ulysses group may take together, which must hold a sequence.
fn check_budget(
    job: &mut JobBuilder<'_>,
    ranks: u64,
    max_model_len: u64,
    lengths: Lengths,
) -> Result<u64, Refusal> {
    let longest = lengths.longest;
    let least = longest.div_ceil(ranks);
    job.offer(ChangeKind::Batch, BUDGET, token_budgets(least));
    let each = job.keys.positive(BUDGET)?;
    let budget = each.map_or(2 * max_model_len, |each| u64::from(each) * ranks);
    job.out.token_budget = each.map(|_| TokenBudget { key: BUDGET.into(), tokens: budget });
    if budget < longest {
        let message =
            format!("a micro-batch of {budget} tokens cannot hold one sequence of {longest}");
        job.add_possible_fault(Rule::ModeConflict, message, Override::new(BUDGET, least));
    }
    Ok(budget)
}

/// Whether the loss goes through the entropy, which it does even with a coefficient of 0.
fn has_entropy_loss(keys: &Keys<'_>) -> Result<bool, Refusal> {
    let without = ["asymre", "raft", "sppo", "jsd", "on_policy_distill"];
    Ok(match keys.word("algorithm.entropy_loss_fn")?.as_str() {
        "" => !without.contains(&keys.word("algorithm.algorithm_type")?.as_str()),
        function => function != "none",
    })
}
