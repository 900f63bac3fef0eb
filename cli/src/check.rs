//! `shardlock check`

use crate::input::JobArgs;
use crate::launch::LaunchArgs;
use crate::output::Outcome;
use crate::report::{Checked, ReportArgs};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    launch: LaunchArgs,
    #[command(flatten)]
    report: ReportArgs,
}

pub(crate) fn run(args: &Args) -> Outcome {
    if let Some(request) = args.launch.request(&args.job)? {
        return request.check(&args.report);
    }
    let (document, job) = args.job.read()?;
    Checked::new(job, Some(&document))?.answer(&args.report)
}
