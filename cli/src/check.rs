//! `shardlock check`

use shardlock_check::report::CheckedJob;

use crate::input::JobArgs;
use crate::launch::LaunchArgs;
use crate::output::Outcome;
use crate::report::{self, ReportArgs};

const EXAMPLES: &str = "\
Examples, from a checkout:
  shardlock check examples/adam-state.toml    # fails
  shardlock check examples/adam-state.toml models.rollout.memory_fraction=0.6
  shardlock check examples/adam-state-fixed.toml --gpus 8 --html report.html
  shardlock check examples/grpo-verl.sh --gpu h100 --from verl@0.6    # fails
  shardlock check examples/grpo-verl.sh --gpu h100 --env GPUS=8 --emit-job > job.toml
  shardlock check examples/out-of-memory.log    # fails, and says why the run died
  shardlock check --all examples --gpu h100    # fails";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    pub(crate) job: JobArgs,
    #[command(flatten)]
    pub(crate) report: ReportArgs,
    /// Check every launch and job in the given files and folders, with one line for each
    #[arg(long, conflicts_with_all = ["html", "emit_job", "log", "run", "journals"])]
    all: bool,
    /// With --all, also print annotations for GitHub Actions
    #[arg(long, requires = "all")]
    pub(crate) github: bool,
    // Last, because its heading holds for all that follows.
    #[command(flatten)]
    pub(crate) launch: LaunchArgs,
}

pub(crate) fn run(args: &Args) -> Outcome {
    if args.all {
        return crate::repository::run(args);
    }
    if let Some(request) = args.launch.request(&args.job)? {
        return request.check(&args.report);
    }
    let (document, job) = args.job.read()?;
    let checked = CheckedJob::new(job, Some(&document))?;
    report::answer(&checked, &checked.to_report(), &args.report)
}
