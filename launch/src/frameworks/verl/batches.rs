//! How verl cuts a batch into micro-batches, and the sizes that it refuses.

use shardlock_core::Rule;
use shardlock_job::file::Range;

use super::{V0_6, V0_7, V0_8, V0_9};
use crate::Refusal;
use crate::recipe::builder::JobBuilder;
use crate::recipe::lengths::{Lengths, Tokens};
use crate::recipe::tunables::{ChangeKind, Override, budgets, divisors};

const PROMPTS: &str = "data.train_batch_size";

/// The sequences of one step.
#[derive(Clone, Copy)]
pub(super) struct StepBatch {
    pub gpus: u32,
    /// The longest prompt and the longest response together.
    pub width: u64,
    prompts: u64,
    samples: u64,
    lengths: Lengths,
    /// The actor is on the workers of before 0.8, which pad every sequence to the full width.
    pub legacy: bool,
}

/// A batch as one model sees it.
pub(super) struct Pass {
    batch: StepBatch,
    pub sequence_parallel: u32,
    pub packed: bool,
    /// Data-parallel groups.
    groups: u64,
}

pub(super) struct Update {
    pub tokens: Tokens,
    pub micro_batches: u32,
    pub steps: u32,
}

impl StepBatch {
    pub(super) fn read(job: &mut JobBuilder<'_>, gpus: u32) -> Result<Self, Refusal> {
        let keys = job.keys;
        let count = |key| keys.count(key).map(u64::from);
        let width = count("actor_rollout_ref.rollout.prompt_length")?
            + count("actor_rollout_ref.rollout.response_length")?;
        let (prompts, samples) = (count(PROMPTS)?, count("actor_rollout_ref.rollout.n")?);
        // Until 0.7 this switch left the actor as it was.
        let legacy = keys.release < V0_7
            || keys.release < V0_8 && keys.word("trainer.use_legacy_worker_impl")? != "disable";
        if keys.release < V0_6 || !keys.flag("actor_rollout_ref.actor.use_dynamic_bsz")? {
            job.divide(PROMPTS, samples, gpus.into(), |all| {
                format!("{prompts} prompts x {samples} samples are {all} sequences, which do not divide among {gpus} GPUs")
            })?;
            job.out.file.batch.sequences = u32::try_from(prompts * samples).ok();
        }
        Ok(Self { gpus, width, prompts, samples, lengths: job.lengths(width), legacy })
    }

    /// For the model whose own, FSDP and model settings are under these prefixes.
    pub(super) fn pass(
        &self,
        job: &mut JobBuilder<'_>,
        own: &str,
        fsdp: &str,
        model: &str,
    ) -> Result<Pass, Refusal> {
        let keys = job.keys;
        let [outer, inner] =
            [own, fsdp].map(|prefix| format!("{prefix}.ulysses_sequence_parallel_size"));
        let key = if self.legacy || keys.count(&outer)? > 1 || !keys.is_set(&inner) {
            outer
        } else {
            inner
        };
        let sequence_parallel = keys.count(&key)?;
        let name = own.rsplit('.').next().unwrap_or(own).trim_end_matches("_model");
        let is_ulysses = sequence_parallel > 1;
        job.blame(
            &format!("divide {name}"),
            &if is_ulysses { key.clone() } else { format!("{fsdp}.fsdp_size") },
        );
        let packing = format!("{model}.use_remove_padding");
        let packed = keys.flag(&packing)?;
        if is_ulysses {
            job.offer(
                ChangeKind::Layout,
                &key,
                divisors(self.gpus.into()).into_iter().filter(|size| *size <= 8).rev(),
            );
        }
        if !packed {
            job.offer(ChangeKind::Layout, &packing, [true]);
        }
        if is_ulysses && !packed && own != "reward_model" {
            job.conflict(
                "sequence parallelism needs the padding removed".into(),
                Override::new(&packing, true),
            );
        }
        Ok(Pass {
            batch: *self,
            sequence_parallel,
            packed,
            groups: (self.gpus / sequence_parallel).max(1).into(),
        })
    }
}

impl Pass {
    /// The micro-batches of the update of the model whose settings are under `own`.
    pub(super) fn update(
        &self,
        job: &mut JobBuilder<'_>,
        own: &str,
        budget: &str,
    ) -> Result<Update, Refusal> {
        let (StepBatch { prompts, samples, legacy, .. }, groups) = (self.batch, self.groups);
        let [mini_key, dynamic, size] =
            ["ppo_mini_batch_size", "use_dynamic_bsz", "ppo_micro_batch_size"]
                .map(|key| format!("{own}.{key}"));
        let mini = u64::from(job.keys.count(&mini_key)?);
        if mini > prompts && !job.keys.flag(&dynamic)? {
            let message =
                format!("a mini-batch of {mini} prompts is larger than the batch of {prompts}");
            job.fault(Rule::Indivisible, true, message, Override::new(&mini_key, prompts));
        }
        // The older workers round down, as long as something is left.
        if !legacy || mini * samples < groups {
            job.divide(&mini_key, samples, groups, |all| {
                format!("a mini-batch of {all} sequences does not divide among {groups} data-parallel ranks")
            })?;
        }
        let rows = (mini.min(prompts) * samples / groups).max(1);
        let name = own.rsplit('.').next().unwrap_or(own);
        let (tokens, micro_batches) =
            self.cut(job, &format!("backward {name}"), rows, [&dynamic, budget, &size])?;
        // Every step after the first holds what the second does.
        Ok(Update {
            tokens,
            micro_batches: micro_batches.min(2) as u32,
            steps: prompts.div_ceil(mini).min(2) as u32,
        })
    }

    /// The tokens of a log-prob pass whose settings are under `prefix`.
    pub(super) fn log_probs(
        &self,
        job: &mut JobBuilder<'_>,
        name: &str,
        prefix: &str,
    ) -> Result<Option<Range<u64>>, Refusal> {
        let keys = ["use_dynamic_bsz", "max_token_len_per_gpu", "micro_batch_size"]
            .map(|key| format!("{prefix}.log_prob_{key}"));
        self.forward(job, name, keys.each_ref().map(String::as_str))
    }

    pub(super) fn forward(
        &self,
        job: &mut JobBuilder<'_>,
        name: &str,
        keys: [&str; 3],
    ) -> Result<Option<Range<u64>>, Refusal> {
        let rows = (self.batch.prompts * self.batch.samples / self.groups).max(1);
        let (tokens, _) = self.cut(job, &format!("forward {name}"), rows, keys)?;
        Ok(job.tokens(tokens))
    }

    /// Cuts one rank's `rows` by the keys that say whether to go by tokens, how many tokens, and how
    /// many sequences. Returns the tokens of a micro-batch, and the most micro-batches.
    fn cut(
        &self,
        job: &mut JobBuilder<'_>,
        work: &str,
        rows: u64,
        [dynamic, budget, size]: [&str; 3],
    ) -> Result<(Tokens, u64), Refusal> {
        let StepBatch { lengths, width, legacy, .. } = self.batch;
        if job.keys.flag(dynamic)? {
            let tokens = self.budget(job, work, budget)?;
            let cut = match self.packed {
                true => lengths.balanced(rows, tokens),
                // The budget counts real tokens, so short sequences bring the most padding.
                false => Tokens {
                    low: lengths.balanced(rows, tokens).low,
                    high: lengths.padded_to(width, rows, tokens),
                },
            };
            return Ok((cut, rows.saturating_mul(lengths.longest).div_ceil(tokens)));
        }
        let sequences = self.sequences(job, work, rows, size)?.min(rows);
        let tokens = match (self.packed, legacy) {
            (true, _) => lengths.packed(sequences),
            (false, false) => lengths.padded(sequences),
            (false, true) => {
                job.out.padding = Some((
                    "data.max_response_length",
                    job.keys.count("data.max_prompt_length")?.into(),
                ));
                job.assume(format!(
                    "without `use_remove_padding`, every sequence is padded to {width} tokens"
                ));
                Tokens::exactly(width.saturating_mul(sequences))
            }
        };
        Ok((tokens, rows.div_ceil(sequences)))
    }

    /// The tokens that the ranks of one Ulysses group may take together.
    fn budget(&self, job: &mut JobBuilder<'_>, work: &str, key: &str) -> Result<u64, Refusal> {
        let StepBatch { lengths, width, legacy, .. } = self.batch;
        let ranks = u64::from(self.sequence_parallel);
        let (budget, longest) =
            (u64::from(job.keys.count(key)?) * ranks, if legacy { width } else { lengths.longest });
        let least = longest.div_ceil(ranks);
        // No file lists the critic's inference budget, so Hydra must be told to add it.
        let edit = |tokens| Override { added: key.contains("infer"), ..Override::new(key, tokens) };
        if budget < longest {
            let message =
                format!("a micro-batch of {budget} tokens cannot hold one sequence of {longest}");
            job.fault(Rule::ModeConflict, legacy, message, edit(least));
        }
        job.offer_together(
            ChangeKind::Batch,
            budgets(least).into_iter().map(|tokens| vec![edit(tokens)]),
        );
        job.blame(work, key);
        Ok(budget)
    }

    /// The sequences in one rank's micro-batch, from `key` or from its `_per_gpu` form.
    fn sequences(
        &self,
        job: &mut JobBuilder<'_>,
        work: &str,
        rows: u64,
        key: &str,
    ) -> Result<u64, Refusal> {
        let (keys, per_gpu) = (job.keys, format!("{key}_per_gpu"));
        let (key, unit) = match (keys.positive(key)?, keys.positive(&per_gpu)?) {
            (Some(_), None) if self.batch.legacy => (key, self.groups),
            (Some(_), Some(_)) if keys.is_set(key) && keys.is_set(&per_gpu) => {
                let message = format!("verl takes `{per_gpu}` or the older `{key}`, and not both");
                job.conflict(message, Override::new(key, "null"));
                (&*per_gpu, 1)
            }
            (_, None) => return Err(keys.missing(&per_gpu)),
            _ => (&*per_gpu, 1),
        };
        let sequences = u64::from(keys.count(key)?) / unit;
        // The older workers split a pass without gradients unevenly, and 0.9 pads the batch.
        let is_exact = work.starts_with("backward") || !self.batch.legacy && keys.release < V0_9;
        if sequences == 0 || is_exact && !rows.is_multiple_of(sequences) {
            let message = format!(
                "{rows} sequences on each rank do not divide into micro-batches of {sequences}"
            );
            let nearest = divisors(rows).into_iter().find(|size| *size <= sequences).unwrap_or(1);
            job.fault(Rule::Indivisible, true, message, Override::new(key, nearest * unit));
        }
        job.offer(ChangeKind::Batch, key, divisors(rows).into_iter().map(|size| size * unit));
        job.blame(work, key);
        Ok(sequences.max(1))
    }
}
