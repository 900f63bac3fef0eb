//! What `rehearse --json` prints.

use serde::Serialize;
use serde_json::{Map, Value};
use shardlock_check::report::JobReport;
use shardlock_core::Bytes;
use shardlock_gpu::device::Backend;

/// The check of a job, and what its rehearsal measured.
#[derive(Serialize)]
pub(super) struct RehearsalReport {
    #[serde(flatten)]
    pub job: JobReport,
    #[serde(flatten)]
    pub run: RunReport,
}

/// The default is that of a job that was not run.
#[derive(Default, Serialize)]
pub(super) struct RunReport {
    pub backend: Option<Backend>,
    pub backend_reason: Option<String>,
    pub driver_double: bool,
    pub verified_bytes: Bytes,
    pub measured_gpu_peak_bytes: Option<Bytes>,
    pub reserved_bytes: Option<Bytes>,
    pub measured_moved_bytes_per_step: Option<Bytes>,
    pub measured_phases: Vec<MeasuredPhase>,
    /// A hash of each trained model's final weights, by its name.
    pub weights: Map<String, Value>,
    pub mismatch: Option<String>,
}

/// One phase of one step.
#[derive(Serialize)]
pub(super) struct MeasuredPhase {
    pub step: u64,
    pub phase: String,
    pub gpu_peak_bytes: Bytes,
    pub measured_gpu_peak_bytes: Bytes,
    pub reserved_bytes: Bytes,
    pub moved_bytes: Bytes,
    pub seconds: f64,
}
