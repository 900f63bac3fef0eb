//! What a run measured, beside what its ledger predicted.

use serde::Serialize;
use shardlock_core::{Bytes, Phase};

use crate::Usage;
use crate::replay::{MoveCosts, Peaks, Recording};

/// The times and peaks in one rank's journal.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MeasuredReport {
    /// How much memory the GPU has.
    pub gpu_memory_bytes: Option<Bytes>,
    /// In the order of first appearance.
    pub phases: Vec<MeasuredPhase>,
    /// The moves of the last whole training step, if there is one.
    pub moves: Option<MovesReport>,
}

/// One phase over the whole run. Memory is measured only on CUDA.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MeasuredPhase {
    /// The phase.
    pub phase: String,
    /// Its time, with the moves that lead up to it, over all steps together.
    pub seconds: f64,
    /// The ledger's peak, from what was known when each transition began.
    pub predicted_bytes: Option<Bytes>,
    /// The peak of PyTorch's live tensors.
    pub allocated_bytes: Option<Bytes>,
    /// The peak of what PyTorch's allocator held.
    pub reserved_bytes: Option<Bytes>,
    /// The peak of the whole GPU.
    pub gpu_used_bytes: Option<Bytes>,
}

/// What one training step's moves cost.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MovesReport {
    /// What they copied.
    pub moved_bytes: Bytes,
    /// How long that took, if any move of the run was timed.
    pub seconds: Option<f64>,
    /// What `plan` would copy for the same work, if the GPU's size is known and a plan fits it.
    pub planned_bytes: Option<Bytes>,
    /// The time that it would save.
    pub saved_seconds: Option<f64>,
}

impl MeasuredReport {
    /// `None` if the journal has no measurement.
    pub(super) fn of(
        recording: &Recording,
        predicted: &Usage,
        moves: Option<MoveCosts>,
    ) -> Option<Self> {
        let mut totals: Vec<(Phase, f64, Option<Peaks>)> = Vec::new();
        for (call, phase) in recording.calls.iter().zip(recording.phases()) {
            if call.microseconds.is_none() && call.peaks.is_none() {
                continue;
            }
            let seconds = call.seconds().unwrap_or(0.0);
            match totals.iter_mut().find(|(known, ..)| *known == phase) {
                Some((_, so_far, peaks)) => {
                    *so_far += seconds;
                    *peaks = peaks.iter().copied().chain(call.peaks).reduce(Peaks::max);
                }
                None => totals.push((phase, seconds, call.peaks)),
            }
        }
        let phases = totals.into_iter().map(|(phase, seconds, peaks)| {
            let predictions = predicted.phases.iter().filter(|peak| peak.phase == phase);
            MeasuredPhase {
                phase: recording.names.show(&phase).to_string(),
                seconds,
                predicted_bytes: predictions.map(|it| it.peak.bytes).max(),
                allocated_bytes: peaks.map(|peaks| peaks.allocated),
                reserved_bytes: peaks.map(|peaks| peaks.reserved),
                gpu_used_bytes: peaks.map(|peaks| peaks.used),
            }
        });
        let phases: Vec<_> = phases.collect();
        let moves = moves.map(|costs| MovesReport {
            moved_bytes: costs.moved,
            seconds: costs.seconds,
            planned_bytes: costs.planned,
            saved_seconds: costs.saved_seconds(),
        });
        let gpu_memory_bytes = recording.seen.gpu_size;
        (!phases.is_empty()).then_some(Self { gpu_memory_bytes, phases, moves })
    }
}
