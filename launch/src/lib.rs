//! Checks and plans the launches of existing frameworks, without running any of them.
//!
//! 1. [`read`] finds the programs that a script would start, and their settings.
//! 2. The framework's recipe reads those settings through its key table. It writes an ordinary job
//!    file, with the framework's own order of moves as its schedule. Each move cites the upstream
//!    function that makes it, and names the setting behind it.
//! 3. The recipe also names the settings that a user could change. [`check`] and [`plan`] try those
//!    changes by running the recipe again.
//! 4. [`report`] puts what they find into words and typed data.
//!
//! [`logs`] reads a run's console log, and [`observed`] judges a launch by what that run showed.
//!
//! This crate serves shardlock's own command. Its API may change in any release.

#![forbid(unsafe_code)]

mod backends;
mod frameworks;
mod gauges;
pub mod logs;
pub mod observed;
mod options;
pub mod read;
mod recipe;
mod refusal;
pub mod report;
mod tune;
mod versions;

pub use frameworks::{has_sign_of_training, is_framework_name, selections, tools};
pub use gauges::Gauges;
pub use options::{Options, Selection, SelectionError, Version};
pub use recipe::keys::UsedSetting;
pub use recipe::translation::Fault;
pub use refusal::{Refusal, RefusalKind};
pub use tune::assessment::{Assessment, BreakEven, Change, LaunchFix, check, verdict};
pub use tune::fewest::plan_fewest_gpus;
pub use tune::plan::{FewestGpus, LaunchPlan, plan};
pub use tune::runs::require_a_run;
pub use tune::timing::StepTime;
