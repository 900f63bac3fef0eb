//! How a rollout's samples become optimizer steps and micro-batches.

use shardlock_core::{ModelId, Rule};
use shardlock_job::file::Range;

use super::releases::Slime;
use crate::Refusal;
use crate::backends::megatron::Layout;
use crate::recipe::builder::JobBuilder;
use crate::recipe::lengths::{Balancing, Lengths, Tokens, job_count};
use crate::recipe::models::FoundModel;
use crate::recipe::translation::{StepSize, TokenBudget};
use crate::recipe::tunables::{ChangeKind, Override, divisors, token_budgets};

pub(super) const PROMPT: &str = "rollout_max_prompt_len";
pub(super) const CONTEXT: &str = "rollout_max_context_len";
pub(super) const PROMPTS: &str = "rollout_batch_size";
pub(super) const DYNAMIC: &str = "use_dynamic_batch_size";
const BUDGET: &str = "max_tokens_per_gpu";
const MICRO_BATCH: &str = "micro_batch_size";
const GLOBAL_BATCH: &str = "global_batch_size";

/// The longest prompt, where nothing bounds it.
const ASSUMED_PROMPT: u64 = 1024;
/// The samples of a rollout, where the launch is an excerpt. Most of slime's scripts have as many.
const ASSUMED_SAMPLES: u64 = 256;
/// The smallest budget that a fix tries.
const BUDGET_MIN: u64 = 1024;

/// The samples of one rollout.
pub(super) struct Batch {
    samples: u64,
    is_assumed: bool,
    pub lengths: Lengths,
}

/// The passes of one trainer over a rollout.
pub(super) struct Passes {
    pub optimizer_steps: u32,
    /// The key that sizes a micro-batch.
    pub key: &'static str,
    tokens: Tokens,
    /// In one optimizer step, on one rank.
    micro_batches: Range<u32>,
}

impl Batch {
    pub(super) fn read(job: &mut JobBuilder<'_>, model: &FoundModel) -> Result<Self, Refusal> {
        let keys = job.keys;
        let lengths = Lengths::new(longest(job, model)?, job.options);
        job.set_lengths(lengths);
        let is_assumed = !keys.is_set(PROMPTS);
        let samples = if is_assumed {
            let samples = keys.positive(GLOBAL_BATCH)?.map_or(ASSUMED_SAMPLES, u64::from);
            job.assume(format!(
                "slime needs --rollout-batch-size; without it a rollout is taken to have {samples} \
                 samples"
            ));
            samples
        } else {
            u64::from(keys.count(PROMPTS)?) * u64::from(keys.count("n_samples_per_prompt")?)
        };
        job.out.step_size = StepSize { sequences: samples, epochs: 1 };
        Ok(Self { samples, is_assumed, lengths })
    }

    /// Works out the passes under `layout`, with their faults and the sizes that a fix may try.
    pub(super) fn passes(
        &self,
        job: &mut JobBuilder<'_>,
        release: &Slime,
        layout: &Layout,
    ) -> Result<Passes, Refusal> {
        let keys = job.keys;
        let ranks = u64::from(layout.data_parallel.max(1));
        let micro_batch = u64::from(keys.count(MICRO_BATCH)?);
        let is_dynamic = keys.flag(DYNAMIC)?;
        // Megatron asserts this even where a budget of tokens replaces the micro-batch size.
        let mut unit = ranks * micro_batch;
        if layout.virtual_stages > 1 && !is_dynamic {
            unit = unit.saturating_mul(layout.pp.into());
        }
        let global = self.global_batch(job, unit)?;
        let round = ranks * u64::from(layout.pp);
        if layout.virtual_stages > 1 && is_dynamic && global < round {
            let message = format!(
                "a step's {global} samples cannot make the {round} micro-batches of one round of \
                 the interleaved pipeline"
            );
            job.add_fault(Rule::Indivisible, message, Override::new(GLOBAL_BATCH, round));
        }
        let on_rank = global.div_ceil(ranks);

        let (key, tokens, counts) = if is_dynamic {
            let per_gpu = u64::from(keys.count(BUDGET)?);
            job.offer(ChangeKind::Batch, BUDGET, token_budgets(BUDGET_MIN.min(per_gpu)));
            job.out.token_budget = Some(TokenBudget { key: BUDGET.into(), tokens: per_gpu });
            let budget = per_gpu * u64::from(layout.cp);
            let counts = [
                self.lengths.least_balanced_count(on_rank, budget),
                self.lengths.balanced_count(on_rank, budget),
            ];
            (BUDGET, self.budgeted(job, release, on_rank, budget)?, counts)
        } else {
            job.offer(ChangeKind::Batch, MICRO_BATCH, divisors(on_rank));
            (MICRO_BATCH, self.lengths.packed(micro_batch), [on_rank.div_ceil(micro_batch); 2])
        };
        let multiple = u64::from(keys.count("data_pad_size_multiplier")?) * u64::from(layout.tp);
        let padded = |tokens: u64| tokens.checked_next_multiple_of(multiple).unwrap_or(tokens);
        let [low, high] = counts.map(job_count);
        Ok(Passes {
            optimizer_steps: job_count((self.samples / global).max(1)),
            key,
            tokens: Tokens { low: padded(tokens.low), high: padded(tokens.high) },
            micro_batches: Range { low: low.min(high), high },
        })
    }

    /// The samples of one optimizer step, which must be a multiple of `unit`.
    fn global_batch(&self, job: &mut JobBuilder<'_>, unit: u64) -> Result<u64, Refusal> {
        const STEPS: &str = "num_steps_per_rollout";
        let keys = job.keys;
        let samples = self.samples;
        let stated = keys.positive(GLOBAL_BATCH)?.map(u64::from);
        let by_steps = keys.positive(STEPS)?.filter(|_| !self.is_assumed);
        let by_steps = by_steps.map(|steps| (samples / u64::from(steps)).max(1));
        let Some(global) = stated.or(by_steps) else {
            return Ok(if self.is_assumed { samples } else { unit });
        };
        if let Some(needed) = by_steps.filter(|needed| *needed != global) {
            let message = format!(
                "--num-steps-per-rollout makes steps of {needed} samples, and the global batch \
                 has {global}"
            );
            job.add_conflict(message, Override::new(GLOBAL_BATCH, needed));
        } else if global > samples {
            let message = format!("a rollout of {samples} samples cannot fill a step of {global}");
            job.add_conflict(message, Override::new(GLOBAL_BATCH, samples));
        } else if !global.is_multiple_of(unit) {
            let message = format!(
                "a step's {global} samples are not a multiple of {unit}, the micro-batches that \
                 the data-parallel ranks take together"
            );
            let fix = match by_steps {
                Some(_) => Override::new(PROMPTS, next_prompts(job, unit)?),
                None => Override::new(GLOBAL_BATCH, (global / unit).max(1) * unit),
            };
            job.add_fault(Rule::Indivisible, message, fix);
        }
        Ok(global)
    }

    /// A sample that is longer than the budget gets a micro-batch of its own.
    fn budgeted(
        &self,
        job: &JobBuilder<'_>,
        release: &Slime,
        sequences: u64,
        budget: u64,
    ) -> Result<Tokens, Refusal> {
        let balancing = if job.keys.flag("balance_by_flops")? {
            Balancing::Work
        } else if release.packs_first_fit {
            Balancing::Strict
        } else {
            Balancing::Tokens
        };
        let filled = self.lengths.balanced(sequences, budget, balancing);
        let alone = self.lengths.padded(1);
        Ok(Tokens { low: filled.low.max(alone.low), high: filled.high.max(alone.high) })
    }
}

/// The next number of prompts whose steps are whole multiples of `unit`.
fn next_prompts(job: &JobBuilder<'_>, unit: u64) -> Result<u64, Refusal> {
    let keys = job.keys;
    let each = u64::from(keys.count("n_samples_per_prompt")?);
    let whole = unit.saturating_mul(keys.count("num_steps_per_rollout")?.into());
    let step = (whole / shardlock_check::arithmetic::common_divisor(each, whole)).max(1);
    Ok(u64::from(keys.count(PROMPTS)?).div_ceil(step).saturating_mul(step))
}

impl Passes {
    pub(super) fn describe(&self, job: &mut JobBuilder<'_>, model: ModelId) {
        let tokens = job.token_range(self.tokens);
        let table = job.table_mut(model);
        table.tokens = Some(tokens);
        table.micro_batches = Some(self.micro_batches.high);
        table.forward_micro_batches =
            Some(self.micro_batches.high.saturating_mul(self.optimizer_steps));
        table.megatron.get_or_insert_default().micro_batches = Some(self.micro_batches);
    }
}

/// The tokens of the longest sample that the launch lets through.
fn longest(job: &mut JobBuilder<'_>, model: &FoundModel) -> Result<u64, Refusal> {
    const RESPONSE: &str = "rollout_max_response_len";
    let keys = job.keys;
    let length = |key| Ok::<_, Refusal>(keys.positive(key)?.map(u64::from));
    let (context, prompt, response) = (length(CONTEXT)?, length(PROMPT)?, length(RESPONSE)?);
    // A function of the user's may generate many turns, each within the limit on a response.
    let has_turns = keys.is_set("custom_generate_function_path");
    let both = prompt.zip(response).map(|(prompt, response)| prompt + response);
    // Such a function is taken to stop at the context. slime's own bounds only its prompt by that.
    let is_own = !has_turns && !keys.is_set("rollout_function_path");
    let positions = length("sglang_context_length")?.unwrap_or(model.positions());
    let bound = match context.zip(response).filter(|_| is_own) {
        Some((context, response)) => {
            Some((prompt.unwrap_or(context - 1) + response).min(positions.max(context)))
        }
        None => context.into_iter().chain(both.filter(|_| !has_turns)).min(),
    };
    if let Some(longest) = bound.or(job.options.max_tokens) {
        return Ok(longest);
    }
    if has_turns {
        job.assume("all the turns of a sample are together within --rollout-max-response-len");
    }
    let Some(response) = response else {
        return Some(positions).filter(|tokens| *tokens > 0).ok_or_else(|| {
            Refusal::Incomplete("nothing bounds a response; give --max-tokens".into())
        });
    };
    if prompt.is_none() {
        job.assume(format!(
            "nothing bounds a prompt, so it is taken to have at most {ASSUMED_PROMPT} tokens; \
             --max-tokens gives the longest sample"
        ));
    }
    Ok(prompt.unwrap_or(ASSUMED_PROMPT) + response)
}
