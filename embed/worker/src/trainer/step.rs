//! One rank's loop: generate, judge, estimate advantages, update.

use std::time::Instant;

use shardlock_core::Role;

use super::log::resident_peak_bytes;
use super::prompts::{Prompt, Shuffle};
use super::{Response, Trainer};
use crate::config::Algorithm;
use crate::error::{Result, invalid};
use crate::objective::{gae, group_advantages, moments, whiten};
use crate::worker::uniform;
use crate::{Batch, Config, Metrics, PerToken, Sampling, Sequence, Worker};

/// Keeps the draws of training, evaluation and shuffling apart.
#[derive(Clone, Copy)]
enum Draws {
    Order,
    Training,
    Evaluation,
}

pub(super) struct Stepper<'a> {
    trainer: &'a Trainer,
    config: &'a Config,
    pub worker: &'a mut Worker,
    shuffle: Shuffle,
    metrics: Metrics,
}

fn seed(config: &Config, draws: Draws, step: u64) -> u64 {
    uniform(config.run.seed, [draws as usize, step as usize]).to_bits()
}

impl<'a> Stepper<'a> {
    pub(super) fn new(trainer: &'a Trainer, worker: &'a mut Worker) -> Self {
        let config = &trainer.plan.config;
        let shuffle = Shuffle::new(seed(config, Draws::Order, 0), trainer.train.len());
        Self { trainer, config, worker, shuffle, metrics: Metrics::new() }
    }

    /// The figures since the last call of this.
    pub(super) fn take_metrics(&mut self) -> Metrics {
        let usage = self.worker.take_usage();
        self.note("seconds/moves", usage.moving.as_secs_f64());
        self.note("seconds/gather_reduce", usage.exchanging.as_secs_f64());
        self.note("bytes/moved", usage.moved.0 as f64);
        self.note("bytes/card_peak", usage.card_peak.0 as f64);
        self.metrics.extend(resident_peak_bytes().map(|it| ("bytes/resident_peak".to_owned(), it)));
        std::mem::take(&mut self.metrics)
    }

    /// Trains on the batch that follows `done` others.
    pub(super) fn step(&mut self, done: u64) -> Result<()> {
        let start = Instant::now();
        let rollout = &self.config.rollout;
        let trainer = self.trainer;
        let drawn = (done as usize * rollout.prompts..).take(rollout.prompts);
        let prompts = Vec::from_iter(drawn.map(|it| &trainer.train[self.shuffle.nth(it)]));
        let (prompts, tokens) = repeated(prompts.into_iter(), rollout.samples);
        let seed = seed(self.config, Draws::Training, done);
        self.timed("sync", |it| it.worker.sync_weights())?;
        let sampling = Sampling { seed, stop: &trainer.chat.stop };
        let sequences = self.timed("generate", |it| it.worker.generate(&tokens, sampling))?;
        let rewards = self.timed("reward", |it| it.rewards(&prompts, &sequences))?;
        self.note_responses("", &sequences, &rewards);

        let batch = self.timed("estimate", |it| it.estimate(sequences, &rewards))?;
        if self.config.run.algorithm == Algorithm::Ppo {
            let figures = self.timed("update_critic", |it| it.worker.update_critic(&batch))?;
            self.metrics.extend(figures);
        }
        let figures = self.timed("update_actor", |it| it.worker.update_actor(&batch))?;
        self.metrics.extend(figures);
        self.note("seconds/step", start.elapsed().as_secs_f64());
        Ok(())
    }

    /// Scores the held-out prompts, with the same draws every time.
    pub(super) fn evaluate(&mut self) -> Result<()> {
        let trainer = self.trainer;
        let samples = self.config.rollout.held_out_samples;
        let (prompts, tokens) = repeated(trainer.held_out.iter(), samples);
        let sampling =
            Sampling { seed: seed(self.config, Draws::Evaluation, 0), stop: &trainer.chat.stop };
        self.timed("sync", |it| it.worker.sync_weights())?;
        let sequences = self.timed("evaluate", |it| it.worker.validate(&tokens, sampling))?;
        let rewards = self.rewards(&prompts, &sequences)?;
        self.note_responses("held_out/", &sequences, &rewards);
        Ok(())
    }

    fn rewards(&mut self, prompts: &[&Prompt], sequences: &[Sequence]) -> Result<Vec<f32>> {
        let mut rewards = match &self.trainer.judge {
            Some(judge) => {
                let ours = self.worker.team.share_of(sequences.len()).map(|index| {
                    let record = &prompts[index].record;
                    let tokens = &sequences[index].response;
                    let text = &self.trainer.chat.decode(tokens)?;
                    let is_finished = self.is_finished(tokens);
                    Ok(judge(&Response { record, text, tokens, is_finished }))
                });
                let ours = ours.collect::<Result<Vec<f32>>>()?;
                self.worker.team.join(&ours)?
            }
            None => {
                // Held-out sequences need not divide among the ranks, so some are scored twice.
                let count = sequences.len().next_multiple_of(self.config.data_parallel());
                self.worker.compute_scores(&Vec::from_iter(
                    sequences.iter().cycle().take(count).cloned(),
                ))?
            }
        };
        rewards.truncate(sequences.len());
        match rewards.iter().position(|reward| !reward.is_finite()) {
            Some(at) => invalid(format!(
                "the reward for {} is {}",
                prompts[at].record["prompt"], rewards[at]
            )),
            None => Ok(rewards),
        }
    }

    fn estimate(&mut self, sequences: Vec<Sequence>, rewards: &[f32]) -> Result<Batch> {
        let config = self.config;
        let worker = &mut *self.worker;
        let is_reused = config.batch.epochs > 1 || config.mini() < sequences.len();
        let is_ppo = config.run.algorithm == Algorithm::Ppo;
        let has_reference = self.trainer.plan.has(Role::Reference);
        let old =
            (is_reused || is_ppo && has_reference).then(|| worker.compute_log_prob(&sequences));
        let old_log_probs = old.transpose()?.map(|it| it.log_probs);
        let ref_log_probs =
            has_reference.then(|| worker.compute_ref_log_prob(&sequences)).transpose()?;
        if !is_ppo {
            let each =
                group_advantages(rewards, config.rollout.samples).into_iter().zip(&sequences);
            let advantages = each.map(|(it, sequence)| vec![it; sequence.response.len()]).collect();
            return Ok(Batch { old_log_probs, ref_log_probs, ..Batch::new(sequences, advantages) });
        }

        let values = worker.compute_values(&sequences)?;
        let mut earned: PerToken = values.iter().map(|values| vec![0.0; values.len()]).collect();
        if let Some((old, reference)) = old_log_probs.as_ref().zip(ref_log_probs) {
            let gaps = Vec::from_iter(
                old.concat().into_iter().zip(reference.concat()).map(|(a, b)| a - b),
            );
            earned
                .iter_mut()
                .flatten()
                .zip(&gaps)
                .for_each(|(it, gap)| *it = -config.loss.kl as f32 * gap);
            self.note("actor/kl", moments(gaps.iter()).0);
        }
        earned
            .iter_mut()
            .filter_map(|it| it.last_mut())
            .zip(rewards)
            .for_each(|(last, it)| *last += it);
        let estimates =
            earned.iter().zip(&values).map(|(earned, values)| gae(&config.loss, earned, values));
        let (mut advantages, returns) = estimates.unzip();
        whiten(&mut advantages);
        Ok(Batch { sequences, advantages, old_log_probs, ref_log_probs: None, values, returns })
    }

    fn is_finished(&self, response: &[u32]) -> bool {
        response.last().is_some_and(|last| self.trainer.chat.stop.contains(last))
    }

    fn note_responses(&mut self, prefix: &str, sequences: &[Sequence], rewards: &[f32]) {
        let tokens: usize = sequences.iter().map(|it| it.response.len()).sum();
        let finished = sequences.iter().filter(|it| self.is_finished(&it.response)).count();
        self.note(&format!("{prefix}reward"), moments(rewards.iter()).0);
        self.note(&format!("{prefix}response_tokens"), tokens as f64 / sequences.len() as f64);
        self.note(&format!("{prefix}finished"), finished as f64 / sequences.len() as f64);
    }

    fn timed<T>(&mut self, name: &str, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let outcome = work(self);
        *self.metrics.entry(format!("seconds/{name}")).or_default() +=
            start.elapsed().as_secs_f64();
        outcome
    }

    fn note(&mut self, name: &str, figure: f64) {
        self.metrics.insert(name.to_owned(), figure);
    }
}

/// Each prompt so many times in a row, and the tokens of each of those.
fn repeated<'p>(
    prompts: impl Iterator<Item = &'p Prompt>,
    times: usize,
) -> (Vec<&'p Prompt>, Vec<Vec<u32>>) {
    let all = prompts.flat_map(|prompt| std::iter::repeat_n(prompt, times));
    all.map(|prompt| (prompt, prompt.tokens.clone())).unzip()
}
