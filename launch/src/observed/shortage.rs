//! What a run that died was short of, and whether a change makes up for that.
//!
//! The prediction may be wrong about a run's level, as it is when it says `ok` of a run that died.
//! It is trusted only for differences: a change must free what the log shows to have been missing.
//!
//! Take an update that asked for 10 GiB with 6 GiB free, on a GPU of 80 GiB. It lacked 4 GiB, and
//! would have asked for more after that, so 5% of the GPU is added. A change that frees less than
//! 4 GiB in that phase still fails, and one that frees 8 GiB is as good as its own prediction.

use shardlock_check::{Peak, Report, Usage, Verdict};
use shardlock_core::{Bytes, Phase};
use shardlock_job::{End, Job};

use super::Prediction;
use crate::logs::{Failure, FailureKind};

/// The part of a GPU or a node that a fix frees beyond what was missing.
const MARGIN_DIVISOR: u64 = 20;

/// Bytes at the low and at the high end, which may be negative.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Room {
    pub low: i128,
    pub high: i128,
}

pub(crate) struct Shortage {
    kind: FailureKind,
    phase: Option<Phase>,
    /// The least that was missing.
    missing: Bytes,
    margin: Bytes,
    /// The room that is predicted for the run as it was, under each version.
    before: Vec<(String, Room)>,
}

impl Shortage {
    /// `predictions` are of the run as it was.
    pub(super) fn new(failure: &Failure, predictions: &[Prediction]) -> Option<Self> {
        let Prediction { job, report, .. } = predictions.first()?;
        let whole = match failure.kind {
            FailureKind::Killed => return None,
            FailureKind::HostMemory => failure.capacity.unwrap_or(report.high.host.bytes),
            _ => job.file.cluster.gpu_memory.0,
        };
        let mut shortage = Self {
            kind: failure.kind,
            phase: failure.phase,
            missing: failure.shortfall().unwrap_or(Bytes(1)),
            margin: Bytes(whole.0 / MARGIN_DIVISOR),
            before: Vec::new(),
        };
        let room = |it: &Prediction| (it.version.clone(), shortage.room(&it.job, &it.report));
        shortage.before = predictions.iter().map(room).collect();
        Some(shortage)
    }

    pub(crate) fn starves_engine(&self) -> bool {
        self.kind == FailureKind::EngineKv
    }

    /// What a plan is to keep free, for the part of the need that the prediction missed.
    pub(super) fn unexplained(&self) -> Bytes {
        let is_on_gpu = !matches!(self.kind, FailureKind::HostMemory | FailureKind::EngineKv);
        let most = self.before.iter().map(|(_, room)| room.high).max().filter(|_| is_on_gpu);
        most.map_or(Bytes::ZERO, |room| clamped(room + i128::from(self.missing.0)))
    }

    /// The predicted peak of what ran out, where it ran out.
    pub(super) fn peak<'a>(&self, usage: &'a Usage) -> Option<&'a Peak> {
        if self.kind == FailureKind::HostMemory {
            return Some(&usage.host);
        }
        // A log seldom says whether it was the weights or the KV pool that could not wake.
        let phases = match (self.kind, self.phase) {
            (FailureKind::EngineWake, _) => [Some(Phase::WeightSync), Some(Phase::Rollout)],
            (_, phase) => [phase; 2],
        };
        let all = || usage.phases.iter();
        let of_phase =
            all().filter(|it| phases.contains(&Some(it.phase))).max_by_key(|it| it.peak.bytes);
        Some(&of_phase.or_else(|| all().max_by_key(|it| it.peak.bytes))?.peak)
    }

    fn room(&self, job: &Job, report: &Report) -> Room {
        let cluster = &job.file.cluster;
        let at = |end: End, usage: &Usage| {
            let (capacity, needed) = match self.kind {
                FailureKind::EngineKv => engine_share_and_weights(job, end).unwrap_or_default(),
                FailureKind::HostMemory => {
                    (cluster.host_memory.map_or(Bytes::ZERO, |it| it.0), usage.host.bytes)
                }
                _ => (cluster.gpu_memory.0, self.peak(usage).map_or(Bytes::ZERO, |it| it.bytes)),
            };
            i128::from(capacity.0) - i128::from(needed.0)
        };
        Room { low: at(End::Low, &report.low), high: at(End::High, &report.high) }
    }

    /// How much more room a changed launch has under `version` than the run had.
    pub(crate) fn gain(&self, version: &str, job: &Job, report: &Report) -> Room {
        // The run may not have been checked under a version that the change calls for.
        let same = self.before.iter().find(|(known, _)| known == version);
        let before = same.or(self.before.first()).map(|(_, room)| *room).unwrap_or_default();
        let now = self.room(job, report);
        Room { low: now.low - before.low, high: now.high - before.high }
    }

    fn wanted(&self) -> i128 {
        i128::from((self.missing + self.margin).0)
    }

    /// The best that can be said of a launch with this `gain`.
    pub(super) fn verdict(&self, gain: Room) -> Verdict {
        if gain.low.max(gain.high) < i128::from(self.missing.0) {
            Verdict::Fails
        } else if gain.high < self.wanted() {
            Verdict::AtRisk
        } else {
            Verdict::Ok
        }
    }

    /// The same for a change that is to be offered as a fix, which must do more than scrape by.
    pub(crate) fn verdict_of_fix(&self, gain: Room) -> Verdict {
        let middle = (gain.low + gain.high) / 2;
        if middle < self.wanted() { Verdict::Fails } else { self.verdict(gain) }
    }
}

pub(super) fn clamped(bytes: i128) -> Bytes {
    Bytes(bytes.clamp(0, u64::MAX.into()) as u64)
}

/// The rollout engine's fraction of a GPU, and the weights that it has to hold in that.
fn engine_share_and_weights(job: &Job, end: End) -> Option<(Bytes, Bytes)> {
    let fraction = job.file.models.values().find(|it| it.serves.is_some())?.memory_fraction?;
    let share = Bytes((job.file.cluster.gpu_memory.0.0 as f64 * fraction) as u64);
    Some((share, super::rollout_engine(job, end)?.sizes.weights.shard))
}
