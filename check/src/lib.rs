//! Checks and plans whole jobs without moving a byte.
//!
//! ```
//! use shardlock_job::{Job, file::Document};
//! use shardlock_check::{Verdict, check, plan};
//!
//! let text = r#"
//!     cluster = { gpus = 8, gpu_memory = "80GiB" }
//!     models.actor.source = "Qwen/Qwen2.5-7B"
//!     models.rollout.tensor_parallel = 2
//! "#;
//! let job = Job::read(&Document::new("job.toml".as_ref(), text))?;
//! let mut schedule = plan(&job)?.schedule;
//! assert_eq!(check(&job, &schedule)?.verdict, Verdict::Ok);
//!
//! schedule.init.clear();
//! let report = check(&job, &schedule)?;
//! assert_eq!(report.verdict, Verdict::Fails);
//! println!("{}", job.names.show(&report.findings[0].violation));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`check`] judges a schedule, [`fix`] repairs one, [`plan`] writes one and [`explore`] tries its
//! neighbours. [`report`] puts what they find into words and data, and checks recorded runs.
//!
//! Only what is documented here is stable. Items that are hidden from this documentation serve
//! shardlock's own crates, and may change in any release.

#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod arithmetic;
mod check;
mod example;
mod explore;
mod loops;
mod plan;
mod repair;
mod replay;
pub mod report;
#[doc(hidden)]
pub mod tune;
mod walk;

pub use check::waited_seconds;
pub use check::{CheckError, Choice, Finding, Mark, Report, Severity, Verdict, Warning};
pub use check::{Moment, Peak, PeakHolder, PhasePeak, Share, Usage, check, seconds, timeline};
pub use explore::{Breach, Exploration, ExploreError, Order, Reach, Variation, explore};
pub use plan::{Plan, PlanError, Shortfall, eager, plan};
pub use repair::{Edit, Fix, fix};
pub use replay::Recording;
#[doc(hidden)]
pub use {
    example::{Example, ExampleRefusal, Side},
    tune::{Adjustment, adjustments},
};
