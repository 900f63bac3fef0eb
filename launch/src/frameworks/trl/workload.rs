//! The sequences that each trainer generates and trains on: how many at once, and how long.

use shardlock_core::Bytes;

use super::PROMPT_LIMIT;
use super::generation::Place;
use super::releases::{Grouping, Trl};
use super::trainers::Trainer;
use crate::Refusal;
use crate::backends::trainer::{Algorithm, Batches, Cadence, GROUP, MICRO_BATCH};
use crate::recipe::builder::JobBuilder;
use crate::recipe::images::Images;
use crate::recipe::keys::Keys;
use crate::recipe::lengths::{Lengths, Tokens};
use crate::recipe::models::FoundModel;
use crate::recipe::tunables::{ChangeKind, token_budgets};

/// What `pad_to_multiple_of` is by default on Hopper and Blackwell GPUs, for cuDNN's attention.
const CUDNN_MULTIPLE: u32 = 128;
/// None of those GPUs has less memory.
const CUDNN_GPU_MEMORY: Bytes = Bytes::gib(70);
const TOKEN_BUDGET: &str = "token_budget";
const EVALUATION_BATCH: &str = "per_device_eval_batch_size";
/// The limit on a whole sequence, in the trainers that have one.
pub(super) const SEQUENCE_LIMIT: &str = "max_length";

/// What every model of a run has in common.
pub(super) struct Workload {
    pub place: Place,
    pub batches: Batches,
    /// Of the sequences as they are generated.
    pub lengths: Lengths,
    /// The same as they are trained on, which may be cut shorter.
    pub trained_lengths: Lengths,
    /// The tokens of the longest prompt.
    pub prompt: u64,
    /// Those of the longest completion.
    pub completion: u64,
    /// The longest sequence that the launch lets through, whatever the user knows of its data.
    pub limit: u64,
    /// The sequences of the largest pass without gradients.
    pub forward_sequences: u64,
    /// That pass is an evaluation's, and larger than a micro-batch.
    pub evaluates_more: bool,
    /// The tokens that a micro-batch is packed up to, where it is not a count of sequences.
    budget: Option<u64>,
    /// The most tokens that rounding adds to a sequence.
    padding: u64,
}

impl Workload {
    pub(super) fn add(
        job: &mut JobBuilder<'_>,
        release: &Trl,
        trainer: Trainer,
        place: Place,
        model: &FoundModel,
        server_limit: Option<u64>,
    ) -> Result<Self, Refusal> {
        let keys = job.keys;
        let batches = add_batches(job, release, trainer)?;
        let completion = keys.positive(completion_key(keys, trainer, place))?.map(u64::from);
        let own = own_limit(keys, release, trainer, place)?;
        let limit = own.zip(completion).map(|(prompt, completion)| prompt + completion);
        let limit = limit.or(engine_limit(keys, trainer, place)?).or(server_limit);
        let limit = limit.unwrap_or(model.positions());
        if keys.is_set(PROMPT_LIMIT) && trainer.has_groups() && !release.bounds_prompts {
            job.warn(format!(
                "TRL from 0.26 ignores `{PROMPT_LIMIT}`, so it bounds nothing; --max-tokens gives \
                 the longest sequence, and --from trl@0.25 an older release"
            ));
        }
        let lengths = Lengths::new(limit, job.options);
        job.set_lengths(lengths);
        let completion = completion.unwrap_or(limit).min(lengths.longest);
        // Online DPO drops the start of a prompt that would not fit, but never a completion's.
        let cut = if trainer == Trainer::OnlineDpo { keys.positive(SEQUENCE_LIMIT)? } else { None };
        let cut = cut.map_or(limit, |cut| u64::from(cut).max(completion).min(limit));

        if trainer == Trainer::AsyncGrpo {
            // A longer sequence would be dropped.
            job.offer(ChangeKind::Batch, TOKEN_BUDGET, token_budgets(lengths.longest));
        }
        let trained = batches.micro_batch_sequences;
        let evaluated = evaluated_sequences(job, trainer, &batches)?;
        Ok(Self {
            place,
            batches,
            lengths,
            trained_lengths: Lengths::new(cut, job.options),
            prompt: own.unwrap_or(limit).min(lengths.longest),
            completion,
            limit,
            forward_sequences: trained.max(evaluated),
            evaluates_more: evaluated > trained,
            budget: if trainer == Trainer::AsyncGrpo { budget(keys, limit)? } else { None },
            padding: padding(job, release, trainer)?,
        })
    }

    /// The tokens of a pass over `sequences`, which are padded to the longest among them.
    pub(super) fn tokens(&self, sequences: u64) -> Tokens {
        let Tokens { low, high } = self.trained_lengths.padded(sequences);
        Tokens { low, high: high.saturating_add(self.padding.saturating_mul(sequences)) }
    }

    /// The tokens of a training micro-batch.
    pub(super) fn micro_batch(&self) -> Tokens {
        match self.budget {
            Some(high) => Tokens { low: self.tokens(1).low.min(high), high },
            None => self.tokens(self.batches.micro_batch_sequences),
        }
    }

    /// TRL bounds no image, and trains the tower unless there is an adapter.
    pub(super) fn images(&self) -> Images {
        Images {
            prompt_tokens: Some(self.prompt),
            budgeted: self.budget.is_some(),
            ..Images::default()
        }
    }

    /// The most tokens that the completions among `sequences` have.
    pub(super) fn completion_tokens(&self, sequences: u64) -> u64 {
        sequences.saturating_mul(self.completion + self.padding / 2)
    }
}

/// The key of the longest completion. `generation_kwargs` wins, in the word of whatever generates.
pub(super) fn completion_key(keys: &Keys<'_>, trainer: Trainer, place: Place) -> &'static str {
    let given = match place {
        Place::Actor => "generation_kwargs.max_new_tokens",
        _ => "generation_kwargs.max_tokens",
    };
    if keys.is_set(given) { given } else { trainer.completion_key() }
}

pub(super) fn evaluates(keys: &Keys<'_>) -> Result<bool, Refusal> {
    // Transformers 4 also took a longer name.
    let key =
        if keys.is_set("evaluation_strategy") { "evaluation_strategy" } else { "eval_strategy" };
    Ok(!["", "no", "false"].contains(&keys.word(key)?.as_str()))
}

/// The sequences of an evaluation's batch, where that is counted, and otherwise 0.
fn evaluated_sequences(
    job: &mut JobBuilder<'_>,
    trainer: Trainer,
    batches: &Batches,
) -> Result<u64, Refusal> {
    let keys = job.keys;
    if !evaluates(keys)? {
        return Ok(0);
    }
    let sequences = u64::from(keys.count(EVALUATION_BATCH)?).saturating_mul(batches.rows);
    if trainer.has_groups() {
        return Ok(sequences);
    }
    if sequences > batches.micro_batch_sequences {
        let (class, setting) = (trainer.class(), keys.setting(EVALUATION_BATCH));
        job.warn(format!("the evaluation of {class} is not counted, and its batch is larger than a micro-batch ({setting})"));
    }
    Ok(0)
}

fn add_batches(
    job: &mut JobBuilder<'_>,
    release: &Trl,
    trainer: Trainer,
) -> Result<Batches, Refusal> {
    let keys = job.keys;
    let (rows, cadence, epochs) = match (trainer, release.grouping) {
        (Trainer::Grpo | Trainer::Rloo, Grouping::Generation)
        | (Trainer::Sdft | Trainer::Sdpo, _) => {
            return Batches::add(job, Algorithm::Grpo);
        }
        (Trainer::Grpo | Trainer::Rloo, Grouping::Prompts) => {
            (keys.count(GROUP)?, Cadence::MicroBatch, 1)
        }
        (Trainer::Grpo | Trainer::Rloo, Grouping::MicroBatch) => {
            let group = keys.count(GROUP)?;
            job.require_multiple(MICRO_BATCH, job.gpus().into(), group.into(), |all| {
                format!("a micro-batch of {all} sequences does not divide into groups of {group}")
            })?;
            (1, Cadence::MicroBatch, keys.count("num_iterations")?)
        }
        // These train on two completions of each prompt at once.
        (Trainer::OnlineDpo | Trainer::Xpo, _) => (2, Cadence::MicroBatch, 1),
        (Trainer::NashMd | Trainer::Gkd, _) => (1, Cadence::MicroBatch, 1),
        (Trainer::Ppo, _) => (1, Cadence::Step, keys.count("num_ppo_epochs")?),
        (Trainer::AsyncGrpo | Trainer::Gold | Trainer::Distillation, _) => (1, Cadence::Step, 1),
    };
    Batches::add_plain(job, rows, cadence, epochs)
}

/// The tokens that the trainer allows beside the longest completion, if it bounds them.
fn own_limit(
    keys: &Keys<'_>,
    release: &Trl,
    trainer: Trainer,
    place: Place,
) -> Result<Option<u64>, Refusal> {
    let key = match trainer {
        Trainer::Grpo | Trainer::Rloo if release.bounds_prompts => PROMPT_LIMIT,
        Trainer::Sdft | Trainer::Sdpo => PROMPT_LIMIT,
        // Its engine refuses anything longer.
        Trainer::OnlineDpo if place == Place::Colocated => SEQUENCE_LIMIT,
        // A prompt may take all of this, and what is generated comes on top.
        Trainer::Gkd | Trainer::Gold => SEQUENCE_LIMIT,
        Trainer::Distillation if release.chunks_distillation => return Ok(None),
        Trainer::Distillation if keys.is_set(PROMPT_LIMIT) => PROMPT_LIMIT,
        Trainer::Distillation => {
            let completion = keys.count(trainer.completion_key())?;
            let whole = keys.positive(SEQUENCE_LIMIT)?;
            return Ok(whole.map(|whole| whole.saturating_sub(completion).into()));
        }
        _ => return Ok(None),
    };
    Ok(keys.positive(key)?.map(u64::from))
}

/// The longest sequence that the launch tells its own engine to take.
pub(super) fn engine_limit(
    keys: &Keys<'_>,
    trainer: Trainer,
    place: Place,
) -> Result<Option<u64>, Refusal> {
    let key = place.length_key().filter(|_| trainer != Trainer::OnlineDpo);
    Ok(key.map(|key| keys.positive(key)).transpose()?.flatten().map(u64::from))
}

/// The asynchronous trainer packs up to its server's `limit`, unless it is told otherwise.
fn budget(keys: &Keys<'_>, limit: u64) -> Result<Option<u64>, Refusal> {
    let given = keys.positive(TOKEN_BUDGET)?.map(u64::from);
    Ok(if keys.is_set(TOKEN_BUDGET) { given } else { Some(limit) })
}

/// Prompts and completions are each rounded up to `pad_to_multiple_of`.
fn padding(job: &JobBuilder<'_>, release: &Trl, trainer: Trainer) -> Result<u64, Refusal> {
    let (keys, key) = (job.keys, "pad_to_multiple_of");
    let word = keys.word(key)?;
    let multiple = if word == "auto" || keys.origin(key).is_none() {
        let may_pad = release.pads_by_default
            && (trainer.has_groups() || trainer == Trainer::Distillation)
            && ["", "sdpa"].contains(&keys.word("attn_implementation")?.as_str())
            && job.options.gpu_memory >= CUDNN_GPU_MEMORY;
        may_pad.then_some(CUDNN_MULTIPLE)
    } else if ["null", "none"].contains(&word.as_str()) {
        None
    } else {
        keys.positive(key)?
    };
    Ok(multiple.map_or(0, |multiple| 2 * u64::from(multiple - 1)))
}
