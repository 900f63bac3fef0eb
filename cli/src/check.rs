//! `shardlock check`

use crate::input::JobArgs;
use crate::output::Outcome;
use crate::report::{Checked, ReportArgs};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    report: ReportArgs,
}

pub(crate) fn run(args: &Args) -> Outcome {
    let (document, job) = args.job.read()?;
    Checked::new(job, Some(&document))?.answer(&args.report)
}
