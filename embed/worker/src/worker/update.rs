//! The updates of the actor and the critic.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use candle_core::{DType, Tensor};
use shardlock_core::{Role, Transition};

use super::Worker;
use crate::config::refusal;
use crate::error::{Result, invalid};
use crate::network::cost::training_flops;
use crate::network::head::Reading;
use crate::network::packing::Reads;
use crate::objective::{Term, kl_loss, policy_loss, value_loss};
use crate::plan::RoleBinding;
use crate::{Batch, PerToken, Sequence};

/// Figures by name, such as `actor/loss`.
pub type Metrics = BTreeMap<String, f64>;

/// One token's part in an update: the slopes of its loss, and the figures whose means are reported.
type TokenLoss = (Reading, Vec<(&'static str, f64)>);

impl Worker {
    /// Trains the actor on `batch` for all its epochs, with an optimizer step for each mini-batch.
    /// The loss is the mean over the mini-batch's response tokens, whichever ranks have them.
    pub fn update_actor(&mut self, batch: &Batch) -> Result<Metrics> {
        let Batch { sequences, advantages, old_log_probs: old, ref_log_probs: reference, .. } =
            batch;
        check_shape("advantages", advantages, sequences)?;
        for it in old.iter().chain(reference) {
            check_shape("log-probs", it, sequences)?;
        }
        let config = &self.plan.config;
        if old.is_none() && (config.batch.epochs > 1 || sequences.len() > config.mini()) {
            return invalid("a batch that serves several steps needs its old log-probs");
        }
        let loss = config.loss.clone();
        self.update(Role::Actor, sequences, |(sequence, token), Reading { value, entropy }| {
            let at = |column: &PerToken| f64::from(column[sequence][token]);
            let log_prob = f64::from(value);
            let entropy = f64::from(entropy);
            let log_ratio = old.as_ref().map_or(0.0, |old| log_prob - at(old));
            let policy = policy_loss(&loss, log_ratio, at(advantages));
            let kl = reference.as_ref().map(|reference| kl_loss(log_prob, at(reference)));
            let Term { loss: divergence, slope, .. } = kl.unwrap_or_default();
            let mut figures = vec![
                ("loss", policy.loss + loss.kl * divergence - loss.entropy * entropy),
                ("entropy", entropy),
                ("clip_fraction", policy.is_clipped.into()),
                ("old_kl", -log_ratio),
            ];
            figures.extend(kl.map(|kl| ("kl", kl.loss)));
            let value = (policy.slope + loss.kl * slope) as f32;
            (Reading { value, entropy: -loss.entropy as f32 }, figures)
        })
    }

    /// Trains the critic in the same way, towards the batch's returns.
    pub fn update_critic(&mut self, batch: &Batch) -> Result<Metrics> {
        let Batch { sequences, values, returns, .. } = batch;
        check_shape("values", values, sequences)?;
        check_shape("returns", returns, sequences)?;
        let settings = self.plan.config.loss.clone();
        self.update(Role::Critic, sequences, |(sequence, token), Reading { value, .. }| {
            let [old, target] = [values, returns].map(|column| f64::from(column[sequence][token]));
            let Term { loss, slope, is_clipped } = value_loss(&settings, value.into(), old, target);
            let figures =
                [("loss", loss), ("value", value.into()), ("clip_fraction", is_clipped.into())];
            (Reading { value: slope as f32, entropy: 0.0 }, figures.into())
        })
    }

    /// How many batches the actor or the critic has been trained on, before a resume included.
    pub fn updates(&mut self, role: Role) -> Result<u64> {
        let model = self.plan.binding(role)?.model;
        let notes = &self.executor.training(model)?.progress().notes;
        Ok(notes.split(' ').next().and_then(|count| count.parse().ok()).unwrap_or(0))
    }

    /// An adapter's scale is no tensor, so a checkpoint has it in its notes, after the updates.
    pub(super) fn check_scale(&mut self, role: Role) -> Result<()> {
        let Ok(RoleBinding { model, adapter: Some(adapter), .. }) = self.plan.binding(role) else {
            return Ok(());
        };
        let notes = &self.executor.training(model)?.progress().notes;
        match notes.split_once(' ').and_then(|(_, scale)| scale.parse::<f64>().ok()) {
            Some(saved) if saved != adapter.scale => {
                let alpha = saved * f64::from(adapter.rank);
                let problem =
                    format!("was {alpha} when this checkpoint was trained; set it so again");
                Err(refusal(&format!("{}.lora_alpha", role.name()), problem).into())
            }
            _ => Ok(()),
        }
    }

    fn update(
        &mut self,
        role: Role,
        batch: &[Sequence],
        judge: impl Fn((usize, usize), Reading) -> TokenLoss,
    ) -> Result<Metrics> {
        let binding = self.plan.binding(role)?;
        let config = self.plan.config.clone();
        self.check_batch(&binding, batch, config.mini())?;
        let peak_flops = self.peak_flops()?;
        let done = self.updates(role)?;
        let start = Instant::now();
        let settings = if role == Role::Actor { &config.actor } else { &config.critic };
        let lr = settings.learning_rate(done, config.run.steps);
        let model = binding.model;
        let adamw = &mut self.executor.training(model)?.progress().hyperparameters;
        adamw.lr = lr;
        adamw.betas = settings.betas;
        adamw.weight_decay = settings.weight_decay;

        let ranks = config.cluster.ranks as f64;
        let epochs = config.batch.epochs;
        let steps = (epochs * batch.len() / config.mini()) as f64;
        let mut means = BTreeMap::from([("lr", lr)]);
        for first in (0..epochs).flat_map(|_| (0..batch.len()).step_by(config.mini())) {
            let chosen = first..first + config.mini();
            let tokens =
                batch[chosen.clone()].iter().map(|it| it.response.len()).sum::<usize>() as f64;
            // The executor takes the mean over ranks, and the loss is a sum of their shares.
            let weight = (ranks / tokens) as f32;
            let slopes = |place, reading| {
                let (Reading { value, entropy }, _) = judge(place, reading);
                Reading { value: value * weight, entropy: entropy * weight }
            };
            let readings =
                self.pass(&binding, batch, chosen.clone(), Reads::Response, Some(&slopes))?;
            self.run(Transition::Clip(model))?;
            let norm = self.executor.training(model)?.norm().unwrap_or(f64::NAN);
            self.run(Transition::Step(model))?;

            *means.entry("grad_norm").or_default() += norm / steps;
            for (sequence, readings) in chosen.zip(readings) {
                let judged =
                    (0..).zip(readings).flat_map(|(token, it)| judge((sequence, token), it).1);
                judged
                    .for_each(|(name, it)| *means.entry(name).or_default() += it / tokens / steps);
            }
        }
        let progress = self.executor.training(model)?.progress();
        let scale = binding.adapter.as_ref().map_or(1.0, |adapter| adapter.scale);
        progress.notes = format!("{} {scale}", done + 1);
        let flops =
            epochs as f64 * training_flops(&binding.network, batch.iter().map(Sequence::tokens));
        means.insert("mfu", flops / start.elapsed().as_secs_f64() / (peak_flops * ranks));
        means.insert("skipped_steps", progress.skipped as f64);
        Ok(means.into_iter().map(|(name, it)| (format!("{}/{name}", role.name()), it)).collect())
    }

    /// The rate that MFU is a share of: the configured one, or else the best of three products.
    fn peak_flops(&mut self) -> Result<f64> {
        let configured = self.plan.config.cluster.peak_tflops.map(|rate| rate * 1e12);
        if let Some(rate) = self.peak_flops.or(configured) {
            return Ok(rate);
        }
        let device = &self.compute.device;
        let side: usize = if device.is_cpu() { 768 } else { 2048 };
        let best = self.compute.with_working_memory(|| {
            let square = Tensor::ones((side, side), DType::F32, device)?;
            let mut best = Duration::MAX;
            for _ in 0..3 {
                let start = Instant::now();
                square.matmul(&square)?.device().synchronize()?;
                best = best.min(start.elapsed());
            }
            Ok(best)
        })?;
        Ok(*self.peak_flops.insert(2.0 * side.pow(3) as f64 / best.as_secs_f64()))
    }
}

fn check_shape(name: &str, column: &PerToken, batch: &[Sequence]) -> Result<()> {
    if column.iter().map(Vec::len).eq(batch.iter().map(|it| it.response.len())) {
        Ok(())
    } else {
        invalid(format!("the batch's {name} need one number for each response token"))
    }
}
