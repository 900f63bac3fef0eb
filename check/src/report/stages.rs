//! The classes of rank of a job side by side. Under Megatron they are its pipeline stages.

use std::cmp::Reverse;

use serde::Serialize;
use shardlock_core::Bytes;

use super::View;
use super::overflow::capacity;
use crate::{PhasePeak, Verdict};

/// The GPUs of one class of rank.
#[derive(Clone, Debug, Serialize)]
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
#[derive(Clone, Debug, Serialize)]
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

fn peak_in(class: &[PhasePeak], like: &PhasePeak) -> Bytes {
    let found = class.iter().find(|it| (it.phase, it.pool) == (like.phase, like.pool));
    found.map_or(Bytes::ZERO, |it| it.peak.bytes)
}

impl View<'_> {
    /// Each class of rank, on the pools in which they differ. There are none if all are alike.
    pub fn stages(&self) -> Vec<StageReport> {
        let (low, high) = (&self.report.low, &self.report.high);
        let differs = |phase: &PhasePeak| {
            [low, high].iter().any(|usage| {
                let mut pairs = usage.classes.iter().zip(usage.classes.iter().skip(1));
                pairs.any(|(one, next)| peak_in(one, phase) != peak_in(next, phase))
            })
        };
        let is_shown = |phase: &&PhasePeak| {
            low.phases.iter().any(|other| other.pool == phase.pool && differs(other))
        };
        let shown: Vec<&PhasePeak> = low.phases.iter().filter(is_shown).collect();
        let classes = self.classes.iter().zip(low.classes.iter().zip(&high.classes));
        classes.filter_map(|(name, (low, high))| self.stage(name, &shown, low, high)).collect()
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
            let (low, high) = (peak_in(lows, like), peak_in(highs, like));
            let (verdict, needed) = match (low > room, high > room) {
                (true, _) => (Verdict::Fails, low),
                (false, true) => (Verdict::AtRisk, high),
                (false, false) => (Verdict::Ok, high),
            };
            // A later phase can have the same peak only because the allocator's cache is still there.
            worst = worst.max(Some((verdict, needed - room, needed, Reverse(position))));
            phases.push(StagePhaseReport {
                phase: self.names.show(&like.phase).to_string(),
                pool: self.pools.get(like.pool.index()).cloned().unwrap_or_default(),
                gpu_peak_bytes: low,
                gpu_peak_high_bytes: high,
                verdict,
            });
        }
        let (verdict, short, _, Reverse(position)) = worst?;
        Some(StageReport {
            name: name.to_owned(),
            verdict,
            worst_phase: phases.get(position)?.phase.clone(),
            short_bytes: (verdict != Verdict::Ok).then_some(short),
            phases,
        })
    }
}
