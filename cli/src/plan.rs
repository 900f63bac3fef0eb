//! `shardlock plan`

use serde_json::json;
use shardlock_check::Verdict;
use shardlock_core::Traffic;
use shardlock_job::{End, Job};

use crate::input::JobArgs;
use crate::launch::{Headroom, LaunchArgs};
use crate::output::{BadInput, Outcome};
use crate::report::{BOLD, Checked, ReportArgs};

const EXAMPLES: &str = "\
Examples, from a checkout:
  shardlock plan examples/ppo-planned.toml
  shardlock plan examples/ppo-planned.toml --gpu-memory 32GiB    # fails, and says what would fit
  shardlock plan examples/grpo-verl.sh --gpu h100 --from verl@0.6 --headroom 2GiB";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    report: ReportArgs,
    // After the others, because its heading holds for all that follows.
    #[command(flatten)]
    launch: LaunchArgs,
    /// What to keep free on each card at the high end, as 4GiB or 5% [default: 5%]
    #[arg(long, value_name = "SIZE", help_heading = "For a launch")]
    headroom: Option<Headroom>,
}

pub(crate) fn run(args: &Args) -> Outcome {
    if let Some(request) = args.launch.request(&args.job)? {
        return request.plan(&args.report, args.headroom.unwrap_or_default());
    }
    if args.headroom.is_some() {
        return Err(BadInput::new("--headroom is for a launch")
            .help("raise `cluster.floor` in the job file instead"));
    }
    let (document, job) = args.job.read()?;
    let checked = Checked::planned(job, Some(&document))?;
    let mut answer = checked.answer(&args.report)?;
    let Checked { job, schedule, report, .. } = &checked;
    let others = alternatives(job)?;
    if report.verdict != Verdict::Fails {
        let known = others.iter().filter_map(|other| Some((other.label, other.traffic?)));
        let rows = [("this plan", report.traffic_per_step())].into_iter().chain(known);
        let table = schedule.table(job.spec(End::Low), &job.names);
        answer.text = format!("{table}\n{}\n{}", comparison(job, rows), answer.text);
    }
    answer
        .extend(json!({ "schedule": checked.schedule_json(schedule), "exact": checked.is_exact }));
    let moved = |other: &Alternative| (other.field, other.traffic.map(|it| it.total().0));
    answer.extend(others.iter().map(moved).collect());
    Ok(answer)
}

/// Another schedule for the same work.
struct Alternative {
    label: &'static str,
    field: &'static str,
    /// `None` if there is no such schedule that passes.
    traffic: Option<Traffic>,
}

fn alternatives(job: &Job) -> Result<[Alternative; 2], BadInput> {
    let written =
        job.schedule.as_ref().map(|schedule| shardlock_check::check(job, schedule)).transpose()?;
    let written = written.filter(|report| report.verdict != Verdict::Fails);
    let eager = shardlock_check::eager(job).ok().map(|plan| plan.report);
    let reports = [
        ("the job's own schedule", "written_moved_bytes_per_step", written),
        ("offloading after every use", "eager_moved_bytes_per_step", eager),
    ];
    Ok(reports.map(|(label, field, report)| Alternative {
        label,
        field,
        traffic: report.map(|report| report.traffic_per_step()),
    }))
}

fn comparison<'a>(job: &Job, rows: impl Iterator<Item = (&'a str, Traffic)>) -> String {
    let header = format!(
        "{BOLD}{:<30}{:>12}{:>12}{:>10}{BOLD:#}\n",
        "host link, per step and rank", "to card", "to host", "seconds"
    );
    rows.fold(header, |text, (label, traffic)| {
        let (up, down) = (traffic.up.to_string(), traffic.down.to_string());
        text + &format!(
            "  {label:<28}{up:>12}{down:>12}{:>10.2}\n",
            shardlock_check::seconds(job, traffic)
        )
    })
}
