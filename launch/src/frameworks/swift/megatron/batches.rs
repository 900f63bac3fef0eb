//! How `megatron rlhf` cuts a generation into optimizer steps and micro-batches.

use shardlock_check::arithmetic::common_divisor;
use shardlock_core::Rule;

use super::super::Method;
use crate::Refusal;
use crate::recipe::builder::JobBuilder;
use crate::recipe::translation::StepSize;
use crate::recipe::tunables::{ChangeKind, Override, divisors};

pub(super) const MICRO_BATCH: &str = "micro_batch_size";
const GLOBAL_BATCH: &str = "global_batch_size";
const GENERATION: &str = "generation_batch_size";
const STEPS: &str = "steps_per_generation";

/// Every size counts sequences.
pub(super) struct Batches {
    pub micro: u64,
    /// One optimizer step, over all ranks.
    global: u64,
    /// The optimizer steps of one generation.
    pub steps: u64,
    /// The sequences of one prompt.
    group: u64,
    data_parallel: u64,
}

impl Batches {
    /// Reads the batch, and adds its faults and its other sizes to the job. `ranks` share the
    /// generating, if there is any.
    pub(super) fn add(
        job: &mut JobBuilder<'_>,
        method: Method,
        data_parallel: u32,
        ranks: Option<u32>,
    ) -> Result<Self, Refusal> {
        let keys = job.keys;
        let global = u64::from(keys.count(GLOBAL_BATCH)?);
        let steps = match keys.positive(GENERATION)? {
            Some(all) if !keys.is_set(STEPS) => u64::from(all).div_ceil(global),
            _ if keys.is_set(STEPS) => keys.count(STEPS)?.into(),
            _ => 1,
        };
        let batches = Self {
            micro: keys.count(MICRO_BATCH)?.into(),
            global,
            steps,
            group: if method == Method::Grpo { keys.count("num_generations")?.into() } else { 1 },
            data_parallel: data_parallel.max(1).into(),
        };
        batches.check(job, ranks)?;
        job.out.step_size = StepSize { sequences: batches.generated(), epochs: 1 };
        let sizes = divisors(global / batches.data_parallel).into_iter();
        let prompts = batches.generated() / batches.group / batches.data_parallel;
        job.offer(ChangeKind::Batch, MICRO_BATCH, sizes.filter(|it| prompts.is_multiple_of(*it)));
        Ok(batches)
    }

    pub(super) fn generated(&self) -> u64 {
        self.global.saturating_mul(self.steps)
    }

    /// The micro-batches that one pipeline has of an optimizer step.
    pub(super) fn per_step(&self) -> u64 {
        self.global.div_ceil(self.micro.saturating_mul(self.data_parallel))
    }

    /// Those that it has of a generation.
    pub(super) fn per_generation(&self) -> u64 {
        self.per_step().saturating_mul(self.steps)
    }

    /// Only the first count that does not divide is reported, since its cure moves the others.
    fn check(&self, job: &mut JobBuilder<'_>, ranks: Option<u32>) -> Result<(), Refusal> {
        let Self { micro, global, steps, group, data_parallel } = *self;
        let all = self.generated();
        let given = job.keys.positive(GENERATION)?.map(u64::from);
        if let Some(given) = given.filter(|given| *given != all) {
            let message = format!("a generation of {given} is not {steps} steps of {global}");
            job.add_conflict(message, Override::new(GENERATION, all));
            return Ok(());
        }
        let round = micro.saturating_mul(data_parallel);
        let each = format!("micro-batches of {micro} on {data_parallel} data-parallel ranks");
        let faults = job.out.faults.len();
        job.require_multiple(GLOBAL_BATCH, 1, round, |global| {
            format!("a step of {global} sequences does not divide into {each}")
        })?;
        // The data loader deals out prompts, a micro-batch of them at a time.
        let dealt =
            (round.saturating_mul(group), format!("groups of {group}, and those into {each}"));
        let shared = ranks.map(|ranks| (ranks.into(), format!("equal parts for {ranks} GPUs")));
        for (unit, parts) in [dealt].into_iter().chain(shared) {
            if job.out.faults.len() == faults && !all.is_multiple_of(unit) {
                let message =
                    format!("a generation of {all} sequences does not divide into {parts}");
                job.add_fault(Rule::Indivisible, message, self.cure(given.is_some(), ranks));
            }
        }
        Ok(())
    }

    /// The next number of steps whose generation divides in every way. That leaves the optimizer's
    /// batch as it is.
    fn cure(&self, is_sized: bool, ranks: Option<u32>) -> Override {
        let multiple = |a: u64, b: u64| (a / common_divisor(a, b).max(1)).saturating_mul(b);
        let dealt = self.micro.saturating_mul(self.data_parallel).saturating_mul(self.group);
        let unit = multiple(multiple(dealt, ranks.unwrap_or(1).into()), self.global);
        let all = self.generated().div_ceil(unit.max(1)).saturating_mul(unit);
        if is_sized {
            Override::new(GENERATION, all)
        } else {
            Override::new(STEPS, all / self.global)
        }
    }
}
