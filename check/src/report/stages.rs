//! The classes of rank of a job side by side. Under Megatron they are its pipeline stages.

use std::cmp::Reverse;

use serde::Serialize;
use shardlock_core::Bytes;

use super::View;
use super::overflow::capacity;
use crate::{PhasePeak, Verdict};

/// The GPUs of one class of rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct StageReport {
    /// Its name, such as `stage 3`.
    pub name: String,
    /// `ok`, `at-risk` if only its high end overflows a GPU, or `fails`. No other rule counts.
    pub verdict: Verdict,
    /// The phase in which it is furthest over, or else fullest.
    pub worst_phase: String,
    /// How much it lacks there: at the low end if it fails, and otherwise at the high end.
    pub short_bytes: Option<Bytes>,
    /// Its peak in each phase. Every class has the same phases, in the same order.
    pub phases: Vec<StagePhaseReport>,
}

/// The peak of one phase on a GPU of one class.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct StagePhaseReport {
    /// The phase.
    pub phase: String,
    /// The pool.
    pub pool: String,
    /// The peak at the low end.
    pub gpu_peak_bytes: Bytes,
    /// The peak at the high end.
    pub gpu_peak_high_bytes: Bytes,
    /// Whether those fit.
    pub verdict: Verdict,
}

/// The peak of a class in the phase and pool of `like`, and the step and place where it first comes.
fn peak_in(class: &[PhasePeak], like: &PhasePeak) -> (Bytes, Option<(u64, usize)>) {
    let found = class.iter().find(|it| (it.phase, it.pool) == (like.phase, like.pool));
    found.map_or((Bytes::ZERO, None), |it| (it.peak.bytes, it.peak.mark.map(|it| (it.step, it.at))))
}

impl View<'_> {
    /// Each class of rank, on the pools in which they differ. There are none if all are alike.
    pub fn stages(&self) -> Vec<StageReport> {
        let (low, high) = (&self.report.low, &self.report.high);
        let differs = |phase: &PhasePeak| {
            [low, high].iter().any(|usage| {
                let mut pairs = usage.classes.iter().zip(usage.classes.iter().skip(1));
                pairs.any(|(one, next)| peak_in(one, phase).0 != peak_in(next, phase).0)
            })
        };
        let is_shown = |phase: &&PhasePeak| {
            low.phases.iter().any(|other| other.pool == phase.pool && differs(other))
        };
        let shown: Vec<&PhasePeak> = low.phases.iter().filter(is_shown).collect();
        let classes = self.classes.iter().zip(low.classes.iter().zip(&high.classes));
        let stages = classes.filter_map(|(name, (low, high))| self.stage(name, &shown, low, high));
        let mut stages: Vec<StageReport> = stages.collect();
        // Pipelines of different depths make runs of classes that are on the same stage of each.
        stages.dedup_by(|next, one| next == one);
        stages
    }

    fn stage(
        &self,
        name: &str,
        shown: &[&PhasePeak],
        lows: &[PhasePeak],
        highs: &[PhasePeak],
    ) -> Option<StageReport> {
        let mut phases = Vec::new();
        let mut worst = None;
        for (position, &like) in shown.iter().enumerate() {
            let room = capacity(self.spec, like.pool).unwrap_or(Bytes::MAX);
            let ((low, low_at), (high, high_at)) = (peak_in(lows, like), peak_in(highs, like));
            let (verdict, needed, at) = match (low > room, high > room) {
                (true, _) => (Verdict::Fails, low, low_at),
                (false, true) => (Verdict::AtRisk, high, high_at),
                (false, false) => (Verdict::Ok, high, high_at),
            };
            // A later phase can have the same peak only because the allocator's cache is still there.
            worst = worst.max(Some((verdict, needed - room, needed, Reverse((at, position)))));
            phases.push(StagePhaseReport {
                phase: self.names.show(&like.phase).to_string(),
                pool: self.pools.get(like.pool.index()).cloned().unwrap_or_default(),
                gpu_peak_bytes: low,
                gpu_peak_high_bytes: high,
                verdict,
            });
        }
        let (verdict, short, _, Reverse((_, position))) = worst?;
        Some(StageReport {
            name: name.to_owned(),
            verdict,
            worst_phase: phases.get(position)?.phase.clone(),
            short_bytes: (verdict != Verdict::Ok).then_some(short),
            phases,
        })
    }
}
