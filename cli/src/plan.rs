//! `shardlock plan`

use shardlock_check::Verdict;
use shardlock_check::report::{CheckedJob, PlanReport};
use shardlock_check::tune::layout;
use shardlock_core::{Bytes, Traffic};
use shardlock_job::file::Document;
use shardlock_job::{End, Job};

use crate::input::JobArgs;
use crate::launch::{Headroom, LaunchArgs};
use crate::output::{BadInput, Outcome, inert};
use crate::report::{self, BOLD, ReportArgs};

const EXAMPLES: &str = "\
Examples, from a checkout:
  shardlock plan examples/ppo-planned.toml
  shardlock plan examples/ppo-planned.toml --gpu-memory 32GiB    # fails, and says what would fit
  shardlock plan examples/deepseek-v3-megatron.toml models.actor.megatron.recompute=none
  shardlock plan examples/grpo-verl.sh --gpu h100 --from verl@0.6 --headroom 2GiB
  shardlock plan examples/grpo-verl.sh --gpu h100 --from verl@main --fewest-gpus";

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
    /// What to keep free on each GPU at the high end, as 4GiB or 5% [default: 5%]
    #[arg(long, value_name = "SIZE", help_heading = "For a launch")]
    headroom: Option<Headroom>,
    /// Find the fewest GPUs on which a launch, or a job under Megatron, can be made to fit
    #[arg(long, help_heading = "For a launch")]
    fewest_gpus: bool,
}

pub(crate) fn run(args: &Args) -> Outcome {
    if let Some(request) = args.launch.request(&args.job)? {
        return request.plan(&args.report, args.headroom.unwrap_or_default(), args.fewest_gpus);
    }
    if args.headroom.is_some() {
        return Err(BadInput::new("--headroom is for a launch")
            .help("raise `cluster.floor` in the job file instead"));
    }
    let (document, job) = args.job.read()?;
    let planned = if args.fewest_gpus {
        on_fewest_gpus(&job, &document)?
    } else {
        CheckedJob::laid_out(job, Some(&document))?
    };
    let report = PlanReport::new(&planned)?;
    let mut answer = report::answer(&planned, &report, &args.report)?;
    if report.job.verdict != Verdict::Fails {
        let table = planned.schedule.table(planned.job.spec(End::Low), &planned.job.names);
        let changes = changes(&planned, &report, args.fewest_gpus);
        answer.text =
            format!("{changes}{table}\n{}\n{}", comparison(&planned, &report), answer.text);
    }
    Ok(answer)
}

fn on_fewest_gpus(job: &Job, document: &Document) -> Result<CheckedJob, BadInput> {
    if !layout::is_searched(job) {
        return Err(BadInput::new("--fewest-gpus is for a launch, or for a job under Megatron")
            .help("plan the job file with `--gpus 1`, and the report says how many it needs"));
    }
    CheckedJob::on_fewest_gpus(job, Some(document)).ok_or_else(|| {
        BadInput::new("no number of GPUs that was tried makes this job fit")
            .help("`shardlock check` says what stops it")
    })
}

/// The changes to the job that the schedule is for, in words.
fn changes(planned: &CheckedJob, report: &PlanReport, is_fewest: bool) -> String {
    let mut text = String::new();
    if is_fewest {
        text += &format!("{BOLD}fewest GPUs{BOLD:#}: {}", planned.job.file.cluster.gpus);
        if report.job.verdict != Verdict::Ok {
            text += ", at the low end; no number of them holds the high end";
        }
        text.push('\n');
    }
    let Some(layout) = &report.layout else { return text };
    text += &format!("{BOLD}layout{BOLD:#}: the schedule below is for the job with\n");
    for assignment in &layout.overrides {
        let is_plain = !assignment.contains(['"', '{', '[', ' ']);
        let quote = if is_plain { "" } else { "'" };
        text += &format!("  {quote}{}{quote}\n", inert(assignment));
    }
    let ratio = layout.relative_time;
    text + &format!("Its passes and its update then take about {ratio:.2} times as long.\n\n")
}

/// That of the plan without `offload_chunk` and `[seconds]`, if the job has either.
fn plain_traffic(job: &Job) -> Option<Traffic> {
    if job.file.cluster.offload_chunk.is_none() && job.file.seconds.is_empty() {
        return None;
    }
    let plain = job.with(|file| {
        file.cluster.offload_chunk = None;
        file.seconds.clear();
    });
    let report = shardlock_check::plan(&plain.ok()?).ok()?.report;
    (report.verdict != Verdict::Fails).then(|| report.traffic_per_step())
}

/// The plan's traffic, beside that of other schedules for the same work.
pub(crate) fn comparison(planned: &CheckedJob, report: &PlanReport) -> String {
    let mut text = format!(
        "{BOLD}{:<30}{:>12}{:>12}{:>10}{:>10}{BOLD:#}\n",
        "host link, per step and rank", "to GPU", "to host", "seconds", "waited"
    );
    for (label, traffic, waited) in [
        ("this plan", Some(planned.report.traffic_per_step()), Some(report.waited)),
        ("whole parts, none hidden", plain_traffic(&planned.job), None),
        ("the job's own schedule", report.written_traffic, report.written_waited),
        ("offloading after every use", report.eager_traffic, None),
    ] {
        let Some(traffic) = traffic else { continue };
        let up = report::traffic(traffic.up);
        let down = report::traffic(traffic.down);
        let seconds = shardlock_check::seconds(&planned.job, traffic);
        let more = if traffic.total() == Bytes::MAX { "> " } else { "" };
        let waited = format!("{more}{:.2}", waited.unwrap_or(seconds));
        let seconds = format!("{more}{seconds:.2}");
        text += &format!("  {label:<28} {up:>11} {down:>11} {seconds:>9} {waited:>9}\n");
    }
    text
}
