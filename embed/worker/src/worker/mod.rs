//! One rank's worker. It names its work, and the scheduler and the executor do the rest.

mod cache;
mod engine;
mod stack;
mod times;
mod update;

use std::ops::Range;
use std::time::{Duration, Instant};

pub use engine::Sampling;
pub(crate) use engine::uniform;
use shardlock_core::{Bytes, Part, PoolId, Role, SaveMode, Transition};
use shardlock_gpu::ranks::Rank;
use shardlock_gpu::{Executor, Pass};
pub use update::Metrics;

use self::engine::Engine;
use self::stack::Stack;
use self::times::Times;
use crate::batch::micro_batches;
use crate::compute::Compute;
use crate::error::{Result, invalid};
use crate::network::head::{Reading, Slopes};
use crate::network::packing::{Packing, Reads};
use crate::network::ulysses::Ulysses;
use crate::plan::RoleBinding;
use crate::team::Team;
use crate::{PerToken, Plan, Sequence};

/// The roles of a [`Plan`] on one rank.
///
/// Every rank makes the same calls with the same whole batch, computes its share, and gets the
/// whole result. Models stay on meta until the first call, and each rank reads only its own rows.
pub struct Worker {
    plan: Plan,
    executor: Executor,
    compute: Compute,
    pub(crate) team: Team,
    ulysses: Ulysses,
    usage: Usage,
    times: Times,
    peak_flops: Option<f64>,
}

/// What placement has cost on one rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The time in the scheduler's moves: loads, offloads, onloads, sleeps and wakes.
    pub moving: Duration,
    /// The time spent gathering units and reducing their gradients. On CUDA, only in queuing that.
    pub exchanging: Duration,
    /// What crossed the host link.
    pub moved: Bytes,
    /// The most that the ledger charged to the GPU, candle's working memory included.
    pub card_peak: Bytes,
}

/// What a policy says of the tokens of each response.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LogProbs {
    /// How likely each was.
    pub log_probs: PerToken,
    /// The entropy of the distribution that it came from.
    pub entropies: PerToken,
}

impl Worker {
    /// Joins the other ranks, which call this together. [`Plan::run`] does it for threads.
    pub fn new(plan: &Plan, Rank { card, mut group }: Rank) -> Result<Self> {
        let compute = Compute::new(&card)?;
        let rank = group.rank();
        let sharing = plan.config.cluster.sequence_parallel;
        let team = Team(group.split((group.size() > 1).then_some(0))?);
        let ulysses =
            Ulysses::new(&compute, group.split((sharing > 1).then_some((rank / sharing) as u32))?);
        let executor = Executor::new(&plan.setup, card, group)?;
        let (plan, times) = (plan.clone(), Times::new(plan.cycle()));
        let usage = Usage::default();
        Ok(Self { plan, executor, compute, team, ulysses, usage, times, peak_flops: None })
    }

    /// This rank's index.
    pub fn rank(&self) -> usize {
        self.team.rank()
    }

    /// The executor, to look at.
    pub fn executor(&self) -> &Executor {
        &self.executor
    }

    /// What placement has cost since the last call of this.
    pub fn take_usage(&mut self) -> Usage {
        std::mem::take(&mut self.usage)
    }

    /// Gives the engine the actor's weights, or under LoRA its adapter.
    pub fn sync_weights(&mut self) -> Result<()> {
        self.plan
            .sync()
            .map_or_else(|| invalid("this worker has no rollout role"), |it| self.run(it))
    }

    /// A response to each prompt, as the batch that the following passes and updates work on.
    pub fn generate(
        &mut self,
        prompts: &[Vec<u32>],
        sampling: Sampling<'_>,
    ) -> Result<Vec<Sequence>> {
        self.respond(Transition::Generate, prompts, sampling)
    }

    /// A response to each prompt, for an evaluation that makes no batch.
    pub fn validate(
        &mut self,
        prompts: &[Vec<u32>],
        sampling: Sampling<'_>,
    ) -> Result<Vec<Sequence>> {
        self.respond(Transition::Validate, prompts, sampling)
    }

    /// The actor's log-probs and entropies, at the rollout's temperature.
    pub fn compute_log_prob(&mut self, batch: &[Sequence]) -> Result<LogProbs> {
        let readings = self.forward(Role::Actor, batch, Reads::Response)?;
        let log_probs = column(&readings, |it| it.value);
        let entropies = column(&readings, |it| it.entropy);
        Ok(LogProbs { log_probs, entropies })
    }

    /// The reference's log-probs. Under LoRA, that is the actor with its adapter off.
    pub fn compute_ref_log_prob(&mut self, batch: &[Sequence]) -> Result<PerToken> {
        Ok(column(&self.forward(Role::Reference, batch, Reads::Response)?, |it| it.value))
    }

    /// The critic's value before each token of each response.
    pub fn compute_values(&mut self, batch: &[Sequence]) -> Result<PerToken> {
        Ok(column(&self.forward(Role::Critic, batch, Reads::Response)?, |it| it.value))
    }

    /// The score of the reward model or the reward adapter, at the end of each sequence.
    pub fn compute_scores(&mut self, batch: &[Sequence]) -> Result<Vec<f32>> {
        let reads = Reads::Last(self.plan.binding(Role::Reward)?.network.pad_token);
        Ok(column(&self.forward(Role::Reward, batch, reads)?, |it| it.value).concat())
    }

    /// Saves the trained parameters, the optimizers and the places in their schedules.
    pub fn save_checkpoint(&mut self) -> Result<()> {
        self.on_trained(|model| Transition::Save { model, mode: SaveMode::Blocking })
    }

    /// Goes back to the newest checkpoint, which any number of ranks may have written.
    pub fn load_checkpoint(&mut self) -> Result<()> {
        self.on_trained(Transition::Resume)?;
        [Role::Critic, Role::Actor].into_iter().try_for_each(|role| self.check_scale(role))
    }

    /// Forgets the optimizers' moments.
    pub fn clear_optimizer_state(&mut self) -> Result<()> {
        self.on_trained(Transition::ResetOptimizer)
    }

    /// The actor goes last, so that its checkpoint implies the critic's.
    fn on_trained(&mut self, work: fn(shardlock_core::ModelId) -> Transition) -> Result<()> {
        let bindings = [Role::Critic, Role::Actor].map(|role| self.plan.binding(role).ok());
        bindings.into_iter().flatten().try_for_each(|binding| self.run(work(binding.model)))
    }

    /// Makes the scheduler's moves for `work`.
    fn make_way(&mut self, work: Transition) -> Result<()> {
        let start = Instant::now();
        while let Some(next) = self.plan.scheduler.next_move(self.executor.machine(), work) {
            let mut after = self.executor.machine().clone();
            let following = after.apply(next).ok().and(self.plan.scheduler.next_move(&after, work));
            self.executor.run_before(next, following.unwrap_or(work))?;
            self.usage.moved += self.executor.last().traffic.total();
        }
        self.usage.moving += start.elapsed();
        let peak = self.executor.machine().check(work).map(|effects| effects.gpu_peak(PoolId(0)));
        self.usage.card_peak = self.usage.card_peak.max(peak.unwrap_or_default());
        self.times.begin();
        Ok(())
    }

    fn done(&mut self, work: Transition) -> Result<()> {
        self.plan.scheduler.done(work);
        self.usage.moved += self.executor.last().traffic.total();
        if let Some(scheduler) = self.times.end(work, self.executor.machine(), &mut self.team)? {
            self.plan.scheduler = scheduler;
        }
        Ok(())
    }

    fn run(&mut self, work: Transition) -> Result<()> {
        self.make_way(work)?;
        self.executor.run(work)?;
        self.done(work)
    }

    fn respond(
        &mut self,
        work: fn(shardlock_core::ModelId) -> Transition,
        prompts: &[Vec<u32>],
        sampling: Sampling<'_>,
    ) -> Result<Vec<Sequence>> {
        let binding = &self.plan.binding(Role::Rollout)?;
        let blank = |prompt: &Vec<u32>| Sequence::new(prompt.clone(), Vec::new());
        let mut batch = Vec::from_iter(prompts.iter().map(blank));
        let work = work(binding.model);
        check_sequences(binding, &batch, self.plan.config.data.max_prompt_tokens)?;
        self.make_way(work)?;
        let layout = &self.executor.layout(binding.model.part(Part::Weights))?.clone();
        let engine =
            Engine { config: &self.plan.config, binding, layout, compute: &self.compute, sampling };
        let ours = self.team.share_of(batch.len());
        self.compute.with_working_memory(|| {
            self.executor.work(work, |pass| engine.generate(pass, &mut batch, ours.clone()))
        })?;
        self.done(work)?;

        let tokens =
            ours.flat_map(|index| batch[index].response.iter().map(move |&it| [index as u32, it]));
        let tokens = self.team.join(&Vec::from_iter(tokens))?;
        for sequence in &mut batch {
            sequence.response.clear();
        }
        for [index, token] in tokens {
            batch[index as usize].response.push(token);
        }
        Ok(batch)
    }

    fn forward(
        &mut self,
        role: Role,
        batch: &[Sequence],
        reads: Reads,
    ) -> Result<Vec<Vec<Reading>>> {
        let binding = self.plan.binding(role)?;
        self.check_batch(&binding, batch, self.plan.config.data_parallel())?;
        self.pass(&binding, batch, 0..batch.len(), reads, None)
    }

    /// Runs the `chosen` sequences forward, and given `slopes` backward too.
    fn pass(
        &mut self,
        binding: &RoleBinding,
        batch: &[Sequence],
        chosen: Range<usize>,
        reads: Reads,
        slopes: Option<Slopes<'_>>,
    ) -> Result<Vec<Vec<Reading>>> {
        let work = slopes.map_or(binding.forward(), |_| Transition::backward(binding.model));
        self.make_way(work)?;
        let Self { plan: Plan { config, .. }, executor, compute, team, ulysses, usage, .. } = self;
        let sharing = ulysses.ranks();
        let runs = micro_batches(config, batch, chosen.clone(), team.rank() / sharing).into_iter();
        let packings = Vec::from_iter(
            runs.map(|run| Packing::new(batch, run, reads, config.batch.packed, sharing)),
        );
        let mut ours = Vec::new();
        let run = |pass: &mut Pass<'_>| {
            let exchanging = &mut usage.exchanging;
            let results = Stack { pass, config, binding, compute, ulysses, exchanging }
                .run(&packings, slopes);
            ulysses.end_pass(results.is_err());
            results.map(|results| ours = results)
        };
        compute.with_working_memory(|| executor.work(work, run))?;
        self.done(work)?;

        let words = ours.iter().map(|(at, it)| {
            [at.place.0 as u32, at.place.1 as u32, it.value.to_bits(), it.entropy.to_bits()]
        });
        let count = |it: &Sequence| if reads == Reads::Response { it.response.len() } else { 1 };
        let blank = batch[chosen.clone()].iter().map(|it| vec![Reading::default(); count(it)]);
        let mut readings = Vec::from_iter(blank);
        for [sequence, token, value, entropy] in self.team.join(&Vec::from_iter(words))? {
            readings[sequence as usize - chosen.start][token as usize] =
                Reading { value: f32::from_bits(value), entropy: f32::from_bits(entropy) };
        }
        Ok(readings)
    }

    fn check_batch(
        &self,
        binding: &RoleBinding,
        batch: &[Sequence],
        multiple: usize,
    ) -> Result<()> {
        if batch.is_empty() || !batch.len().is_multiple_of(multiple) {
            return invalid(format!("{} sequences are no multiple of {multiple}", batch.len()));
        }
        if let Some(index) = batch.iter().position(|sequence| sequence.response.is_empty()) {
            return invalid(format!("sequence {index} has no response"));
        }
        check_sequences(binding, batch, self.plan.config.length_max())
    }
}

fn check_sequences(binding: &RoleBinding, batch: &[Sequence], longest: usize) -> Result<()> {
    batch.iter().enumerate().try_for_each(|(index, sequence)| {
        let mut tokens = sequence.prompt.iter().chain(&sequence.response);
        let problem = match tokens.find(|&&token| token as usize >= binding.network.vocabulary) {
            Some(token) => format!("has token {token}, which the model does not know"),
            None if sequence.prompt.is_empty() => "has no prompt".to_owned(),
            None if sequence.tokens() > longest => {
                format!("has {} tokens, and the plan has room for {longest}", sequence.tokens())
            }
            None => return Ok(()),
        };
        invalid(format!("sequence {index} {problem}"))
    })
}

fn column(readings: &[Vec<Reading>], field: fn(&Reading) -> f32) -> PerToken {
    readings.iter().map(|sequence| sequence.iter().map(field).collect()).collect()
}
