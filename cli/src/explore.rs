//! `shardlock explore`

use std::fs;
use std::path::{Path, PathBuf};

use shardlock_check::report::{CheckedJob, CounterexampleReport, ExploreReport, step_name};
use shardlock_check::{Reach, Verdict};

use crate::input::JobArgs;
use crate::output::{Answer, BadInput, Outcome, inert};
use crate::report::{BOLD, text::verdict_line};

const EXAMPLES: &str = "\
Examples, from a checkout:
  shardlock explore examples/adam-state-fixed.toml --orders 500 --out found
  shardlock check found/stale-optimizer.toml    # fails";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_args(JobArgs::without_launches))]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArgs,
    /// The most moves that one order drops, shifts or inserts
    #[arg(long, value_name = "N", default_value_t = 3)]
    #[arg(value_parser = clap::value_parser!(u32).range(..=32))]
    changes: u32,
    /// The most orders to try
    #[arg(long, value_name = "N", default_value_t = 5_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    orders: u32,
    /// Chooses the orders, where there are too many for all to be tried
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Write each counterexample, and the cheapest order, as a job file in this folder
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
}

pub(crate) fn run(args: &Args) -> Outcome {
    let (document, job) = args.job.read()?;
    let given = CheckedJob::new(job, None)?;
    let reach = Reach { changes: args.changes, orders: args.orders as usize, seed: args.seed };
    let found = shardlock_check::explore(&given.job, &given.schedule, reach)?;
    let report = ExploreReport::new(&given, &found, document.folder());

    let mut text = counts(&report, reach);
    text.extend(report.counterexamples.iter().map(counterexample));
    text += &cheapest(&report, &given);
    match &args.out {
        Some(folder) => {
            let count = write(folder, files(&report), &args.job.path)?;
            text +=
                &format!("wrote {count} job files to {}\n", inert(&folder.display().to_string()));
        }
        None => text += "`--out FOLDER` writes each as a job file for `shardlock check`\n",
    }
    text += &verdict_line(report.verdict, &format!("as given, {}", given.summary()));
    let answer = Answer::new(text, &report, report.verdict == Verdict::Fails)?;
    Ok(answer.with_verdict(report.verdict, Vec::new()))
}

fn counts(report: &ExploreReport, reach: Reach) -> String {
    let ExploreReport { orders, exhaustive_changes, sampled, safe, at_risk, undecided, .. } =
        *report;
    let mut text = format!(
        "{BOLD}orders{BOLD:#}: {orders}, with all {} of those within {}",
        orders - sampled,
        changes(exhaustive_changes)
    );
    if sampled > 0 {
        let within = changes(reach.changes);
        text += &format!(" and {sampled} within {within} drawn by seed {}", reach.seed);
    }
    let percent = safe as f64 * 100.0 / orders as f64;
    text += &format!("\n{BOLD}safe{BOLD:#}: {safe} ({percent:.1}%)");
    for (count, what) in [(at_risk, "at risk"), (undecided, "too branching to check")] {
        if count > 0 {
            text += &format!(", and {count} {what}");
        }
    }
    text + "\n\n"
}

fn changes(count: u32) -> String {
    if count == 1 { "1 change".to_owned() } else { format!("{count} changes") }
}

fn counterexample(found: &CounterexampleReport) -> String {
    let CounterexampleReport { orders, rule, transition, step, message, .. } = found;
    let nearest = ExploreReport::order(&found.changes);
    let mut text = format!("{orders:>7}  {BOLD}{rule}{BOLD:#}, such as {nearest}\n");
    if let (Some(transition), Some(step), Some(message)) = (transition, step, message) {
        let step = step_name(*step);
        text += &format!("{:9}shrunk, it fails at `{transition}` in {step}: {message}\n", "");
    }
    text
}

fn cheapest(report: &ExploreReport, given: &CheckedJob) -> String {
    let Some(cheapest) = &report.cheapest else {
        return "\nnone is safe; `shardlock plan` writes the moves afresh\n\n".to_owned();
    };
    let mut text = format!(
        "\n{BOLD}cheapest{BOLD:#}: {}\n  it moves {} in {:.2} s per step and rank",
        ExploreReport::order(&cheapest.changes),
        cheapest.moved_bytes_per_step,
        cheapest.moved_seconds_per_step,
    );
    if !cheapest.changes.is_empty() && report.verdict == Verdict::Ok {
        let traffic = given.report.traffic_per_step();
        let seconds = shardlock_check::seconds(&given.job, traffic);
        text += &format!(", against {} in {seconds:.2} s", traffic.total());
    }
    text + "\n\n"
}

/// Each job file to write, with its name.
fn files(report: &ExploreReport) -> Vec<(String, &str)> {
    let mut files = Vec::new();
    for CounterexampleReport { rule, job, .. } in &report.counterexamples {
        if let Some(job) = job {
            files.push((format!("{rule}.toml"), job.as_str()));
        }
    }
    if let Some(cheapest) = &report.cheapest {
        files.push(("cheapest.toml".to_owned(), &cheapest.job));
    }
    files
}

/// Replaces no file but one that this command wrote.
fn write(folder: &Path, files: Vec<(String, &str)>, input: &Path) -> Result<usize, BadInput> {
    for path in files.iter().map(|(name, _)| folder.join(name)).filter(|path| path.exists()) {
        let is_input = fs::canonicalize(&path).ok() == fs::canonicalize(input).ok();
        let heading = ExploreReport::FILE_HEADING.as_bytes();
        if is_input || !fs::read(&path).is_ok_and(|old| old.starts_with(heading)) {
            return Err(BadInput::new(format!("{} would be overwritten", path.display()))
                .help("give --out another folder"));
        }
    }
    for (name, text) in &files {
        let path = folder.join(name);
        let written = fs::create_dir_all(folder).and_then(|()| fs::write(&path, text));
        written.map_err(|error| BadInput::unwritable(&path, &error))?;
    }
    Ok(files.len())
}
