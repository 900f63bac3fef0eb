//! The mathematics of PPO and GRPO. A loop of your own estimates its advantages with these.

use crate::PerToken;
use crate::config::Loss;

/// One token's loss.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Term {
    /// Its value.
    pub loss: f64,
    /// Its derivative in the token's log-probability or value.
    pub slope: f64,
    /// Whether clipping changed it.
    pub is_clipped: bool,
}

/// PPO's clipped surrogate, for a token whose log-probability has risen by `log_ratio`.
pub(crate) fn policy_loss(settings: &Loss, log_ratio: f64, advantage: f64) -> Term {
    let ratio = log_ratio.exp();
    let plain = -advantage * ratio;
    let clipped = -advantage * ratio.clamp(1.0 - settings.clip_low, 1.0 + settings.clip_high);
    Term::worse_of(plain, plain, clipped)
}

/// The unbiased, non-negative estimate of the KL to the reference that GRPO uses ("k3").
pub(crate) fn kl_loss(log_prob: f64, reference: f64) -> Term {
    let gap = reference - log_prob;
    Term { loss: gap.exp_m1() - gap, slope: -gap.exp_m1(), is_clipped: false }
}

/// Half the squared error of `value`, or of it clipped around `old` if that is larger.
pub(crate) fn value_loss(settings: &Loss, value: f64, old: f64, target: f64) -> Term {
    let held = value.max(old - settings.value_clip).min(old + settings.value_clip);
    let [plain, clipped] = [value, held].map(|value| (value - target).powi(2) / 2.0);
    Term::worse_of(plain, value - target, clipped)
}

impl Term {
    fn worse_of(plain: f64, slope: f64, clipped: f64) -> Self {
        if clipped > plain {
            Self { loss: clipped, slope: 0.0, is_clipped: true }
        } else {
            Self { loss: plain, slope, is_clipped: false }
        }
    }
}

/// GRPO's advantages: each reward in standard deviations from the mean of its group of `samples`.
pub fn group_advantages(rewards: &[f32], samples: usize) -> Vec<f32> {
    let groups = rewards.chunks(samples.max(1)).flat_map(|group| {
        let (mean, variance) = moments(group.iter());
        group.iter().map(move |&it| ((f64::from(it) - mean) / (variance.sqrt() + 1e-4)) as f32)
    });
    groups.collect()
}

/// Generalised advantage estimation over one response: the advantages, and the returns.
pub fn gae(settings: &Loss, rewards: &[f32], values: &[f32]) -> (Vec<f32>, Vec<f32>) {
    let mut next_value = 0.0;
    let mut advantage = 0.0;
    let backwards = rewards.iter().zip(values).rev().map(|(&reward, &value)| {
        let surprise = f64::from(reward) + settings.gamma * next_value - f64::from(value);
        advantage = surprise + settings.gamma * settings.lambda * advantage;
        next_value = f64::from(value);
        (advantage as f32, (advantage + next_value) as f32)
    });
    backwards.collect::<Vec<_>>().into_iter().rev().unzip()
}

/// Gives a whole batch's advantages a mean of zero and a variance of one.
pub fn whiten(advantages: &mut PerToken) {
    let (mean, variance) = moments(advantages.iter().flatten());
    for advantage in advantages.iter_mut().flatten() {
        *advantage = ((f64::from(*advantage) - mean) / (variance + 1e-8).sqrt()) as f32;
    }
}

/// The mean, and the unbiased variance.
pub(crate) fn moments<'a>(values: impl Iterator<Item = &'a f32> + Clone) -> (f64, f64) {
    let values = values.map(|&value| f64::from(value));
    let count = values.clone().count() as f64;
    let mean = values.clone().sum::<f64>() / count;
    (mean, values.map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0).max(1.0))
}
