//! Reports as typed data: what the command prints, and what Python's `check` and `plan` return.
//!
//! Serialised, each `...Report` is the object that `--json` prints, without its `format` field. The
//! manual's page on commands describes every field.
//!
//! ```
//! use shardlock_check::{Verdict, report::CheckedJob};
//! use shardlock_job::{Job, file::Document};
//!
//! let text = r#"
//!     cluster = { gpus = 8, gpu_memory = "80GiB" }
//!     models.actor.source = "Qwen/Qwen2.5-7B"
//!     schedule.init = ["load actor", "onload actor", "shard actor"]
//! "#;
//! let document = Document::new("job.toml".as_ref(), text);
//! let report = CheckedJob::new(Job::read(&document)?, Some(&document))?.to_report();
//! assert_eq!(report.verdict, Verdict::Fails);
//! assert_eq!(report.findings[0].rule, "unsharded-reload");
//! assert!(report.findings[0].fixed_schedule.is_some());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod advice;
mod checked_job;
mod diagnosis;
mod explore;
mod job;
mod measured;
mod open_fact;
mod overflow;
mod plan;
mod replay;
mod stages;
mod view;

pub use checked_job::CheckedJob;
pub use diagnosis::Diagnosis;
pub use explore::{CheapestReport, CounterexampleReport, ExploreReport};
pub use job::{AdjustmentReport, FindingReport, HolderReport, JobReport, LocationReport};
pub use job::{EarlierReport, MarkReport, PhaseReport, ScheduleReport, ShortfallReport};
pub use measured::{MeasuredPhase, MeasuredReport, MovesReport};
pub use open_fact::{Fact, OpenFact};
pub use plan::{LayoutReport, PlanReport};
pub use replay::{CheckedRun, DamageReport, DivergenceReport, JournalReport, RecordedRun};
pub use replay::{ReplayReport, SideReport};
pub use stages::{StagePhaseReport, StageReport};
#[doc(hidden)]
pub use {
    open_fact::{Doubt, Source, doubts, widest},
    overflow::Margin,
    view::{View, step_name},
};
