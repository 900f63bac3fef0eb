//! `shardlock plan`

use serde_json::json;
use shardlock_core::Traffic;
use shardlock_job::{End, Job};
use shardlock_sim::Verdict;

use crate::input::JobArgs;
use crate::launch::{Headroom, LaunchArgs};
use crate::output::{BadInput, Outcome};
use crate::report::{BOLD, Checked, ReportArgs};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    launch: LaunchArgs,
    /// What to keep free on each card at the high end, as 4GiB or 5% [default: 5%]
    #[arg(long, value_name = "SIZE", help_heading = "For a launch")]
    headroom: Option<Headroom>,
    #[command(flatten)]
    report: ReportArgs,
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
        let rows = [("this plan", report.traffic_per_step())]
            .into_iter()
            .chain(others.iter().map(|other| (other.label, other.traffic)));
        let table = schedule.table(job.spec(End::Low), &job.names);
        answer.text = format!("{table}\n{}\n{}", comparison(job, rows), answer.text);
    }
    answer
        .extend(json!({ "schedule": checked.schedule_json(schedule), "exact": checked.is_exact }));
    answer.extend(others.iter().map(|other| (other.field, other.traffic.total().0)).collect());
    Ok(answer)
}

/// Another schedule for the same work.
struct Alternative {
    label: &'static str,
    field: &'static str,
    traffic: Traffic,
}

fn alternatives(job: &Job) -> Result<Vec<Alternative>, BadInput> {
    let written =
        job.schedule.as_ref().map(|schedule| shardlock_sim::check(job, schedule)).transpose()?;
    let written = written.filter(|report| report.verdict != Verdict::Fails);
    let eager = shardlock_sim::eager(job).ok().map(|plan| plan.report);
    let reports = [
        ("the job's own schedule", "written_moved_bytes_per_step", written),
        ("offloading after every use", "eager_moved_bytes_per_step", eager),
    ];
    let known = reports.into_iter().filter_map(|(label, field, report)| {
        Some(Alternative { label, field, traffic: report?.traffic_per_step() })
    });
    Ok(known.collect())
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
            shardlock_sim::seconds(job, traffic)
        )
    })
}
