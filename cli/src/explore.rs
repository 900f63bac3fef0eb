//! `shardlock explore`

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use shardlock_check::{Breach, Exploration, Order, Reach, Variation, Verdict};
use shardlock_core::{Block, Op, Traffic};
use shardlock_job::{End, Job, Schedule};

use crate::input::JobArgs;
use crate::output::{Answer, BadInput, Outcome, inert};
use crate::report::{BOLD, Checked, step_name};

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
    let given = Checked::new(job, None)?;
    let reach = Reach { changes: args.changes, orders: args.orders as usize, seed: args.seed };
    let found = shardlock_check::explore(&given.job, &given.schedule, reach)?;
    let explored = Explored { given: &given, found: &found, reach, folder: document.folder() };

    let mut text = explored.text();
    match &args.out {
        Some(folder) => {
            let count = write(folder, explored.files(), &args.job.path)?;
            text +=
                &format!("wrote {count} job files to {}\n", inert(&folder.display().to_string()));
        }
        None => text += "`--out FOLDER` writes each as a job file for `shardlock check`\n",
    }
    text += &given.view().verdict_line(&format!("as given, {}", given.summary()));
    Ok(Answer { text, json: explored.json(), failed: given.report.verdict == Verdict::Fails })
}

struct Explored<'a> {
    given: &'a Checked,
    found: &'a Exploration,
    reach: Reach,
    /// Where the job file is.
    folder: &'a Path,
}

impl Explored<'_> {
    fn text(&self) -> String {
        let Exploration { orders, exhaustive_changes, sampled, safe, at_risk, undecided, .. } =
            *self.found;
        let mut text = format!(
            "{BOLD}orders{BOLD:#}: {orders}, with all {} of those within {}",
            orders - sampled,
            changes(exhaustive_changes)
        );
        if sampled > 0 {
            let Reach { changes: most, seed, .. } = self.reach;
            text += &format!(" and {sampled} within {} drawn by seed {seed}", changes(most));
        }
        text +=
            &format!("\n{BOLD}safe{BOLD:#}: {safe} ({:.1}%)", safe as f64 * 100.0 / orders as f64);
        for (count, what) in [(at_risk, "at risk"), (undecided, "too branching to check")] {
            text += &if count > 0 { format!(", and {count} {what}") } else { String::new() };
        }
        text += "\n\n";
        for breach in &self.found.breaches {
            text += &format!(
                "{:>7}  {BOLD}{}{BOLD:#}, such as {}\n",
                breach.orders,
                breach.rule,
                self.way_to(&breach.nearest)
            );
            if let Some((job, finding)) = &breach.counterexample {
                let (transition, step) =
                    (job.names.show(&finding.mark.transition), step_name(finding.mark.step));
                text += &format!(
                    "{:9}shrunk, it fails at `{transition}` in {step}: {}\n",
                    "",
                    job.names.show(&finding.violation)
                );
            }
        }
        if let Some((order, traffic)) = &self.found.cheapest {
            text += &format!(
                "\n{BOLD}cheapest{BOLD:#}: {}\n  it moves {} per step and rank",
                self.way_to(order),
                self.cost(*traffic)
            );
            if !order.variations.is_empty() && self.given.report.verdict == Verdict::Ok {
                text += &format!(", against {}", self.cost(self.given.report.traffic_per_step()));
            }
            text += "\n";
        } else {
            text += "\nnone is safe; `shardlock plan` writes the moves afresh\n";
        }
        text + "\n"
    }

    fn json(&self) -> Value {
        let Self { given, found, .. } = *self;
        let cheapest = found.cheapest.as_ref().map(|(order, traffic)| {
            json!({
                "changes": self.steps_to(order),
                "moved_bytes_per_step": traffic.total().0,
                "schedule": given.schedule_json(&order.schedule),
            })
        });
        let counterexample = |breach: &Breach| {
            let shrunk = breach.counterexample.as_ref();
            json!({
                "rule": breach.rule.name(),
                "orders": breach.orders,
                "changes": self.steps_to(&breach.nearest),
                "transition": shrunk.map(|(job, finding)| job.names.show(&finding.mark.transition).to_string()),
                "step": shrunk.map(|(_, finding)| finding.mark.step),
                "job": self.counterexample(breach),
            })
        };
        json!({
            "verdict": given.report.verdict.to_string(),
            "orders": found.orders,
            "exhaustive_changes": found.exhaustive_changes,
            "sampled": found.sampled,
            "safe": found.safe,
            "at_risk": found.at_risk,
            "undecided": found.undecided,
            "cheapest": cheapest,
            "counterexamples": found.breaches.iter().map(counterexample).collect::<Vec<_>>(),
        })
    }

    /// Each job file to write, with its name.
    fn files(&self) -> Vec<(String, String)> {
        let failing = self.found.breaches.iter().filter_map(|breach| {
            Some((format!("{}.toml", breach.rule), self.counterexample(breach)?))
        });
        let cheapest = self.found.cheapest.iter().map(|(order, _)| {
            let heading = format!("The cheapest safe order that was found: {}", self.way_to(order));
            ("cheapest.toml".to_owned(), self.job_file(&heading, &order.schedule))
        });
        failing.chain(cheapest).collect()
    }

    fn counterexample(&self, breach: &Breach) -> Option<String> {
        let heading =
            format!("Breaks {}. Shrunk from {}", breach.rule, self.way_to(&breach.nearest));
        Some(self.job_file(&heading, breach.counterexample.as_ref()?.0.schedule.as_ref()?))
    }

    /// The job with another schedule, as a file that reads the same from any folder.
    fn job_file(&self, heading: &str, schedule: &Schedule) -> String {
        let job = &self.given.job;
        let mut file = job.file.clone();
        file.schedule = schedule.table(job.spec(End::Low), &job.names);
        file.schedule.tolerate.clone_from(&job.file.schedule.tolerate);
        for source in file.models.values_mut().filter_map(|model| model.source.as_mut()) {
            let places = [self.folder.join(source.trim()), source.trim().into()];
            if let Some(path) = places.iter().find_map(|path| fs::canonicalize(path).ok()) {
                *source = path.display().to_string();
            }
        }
        format!("{MARK}\n# {heading}.\n\n{file}")
    }

    fn way_to(&self, order: &Order) -> String {
        match self.steps_to(order).join(", then ") {
            steps if steps.is_empty() => "the order as given".to_owned(),
            steps => format!("the order where you {steps}"),
        }
    }

    fn steps_to(&self, order: &Order) -> Vec<String> {
        let mut schedule = self.given.schedule.clone();
        let step = |&variation: &Variation| {
            let before = schedule.clone();
            variation.apply(&mut schedule);
            describe(&self.given.job, variation, &before, &schedule)
        };
        order.variations.iter().map(step).collect()
    }

    fn cost(&self, traffic: Traffic) -> String {
        format!(
            "{} in {:.2} s",
            traffic.total(),
            shardlock_check::seconds(&self.given.job, traffic)
        )
    }
}

fn changes(count: u32) -> String {
    if count == 1 { "1 change".to_owned() } else { format!("{count} changes") }
}

fn describe(job: &Job, variation: Variation, before: &Schedule, after: &Schedule) -> String {
    let item = |op: &Op| match op {
        Op::Do(transition) => format!("`{}`", job.names.show(transition)),
        Op::Begin(Block::Maybe) => "a `maybe` block".to_owned(),
        Op::Begin(_) => "a block".to_owned(),
        Op::End => "the end of a block".to_owned(),
    };
    let (verb, section, at, ops) = match variation {
        Variation::Drop { section, at } => ("drop", section, at, before.ops(section)),
        Variation::Shift { section, to, .. } => ("move", section, to, after.ops(section)),
        Variation::Insert { section, at, .. } => ("insert", section, at, after.ops(section)),
    };
    let last = if verb == "move" { "to the end of" } else { "at the end of" };
    let place = ops.get(at + 1).map_or(last.to_owned(), |next| format!("before {} in", item(next)));
    format!("{verb} {} {place} {}", ops.get(at).map(item).unwrap_or_default(), section.name())
}

/// The first line of every file that this command writes. It replaces no others.
const MARK: &str = "# Written by `shardlock explore`.";

fn write(folder: &Path, files: Vec<(String, String)>, input: &Path) -> Result<usize, BadInput> {
    for path in files.iter().map(|(name, _)| folder.join(name)).filter(|path| path.exists()) {
        let is_input = fs::canonicalize(&path).ok() == fs::canonicalize(input).ok();
        if is_input || !fs::read(&path).is_ok_and(|old| old.starts_with(MARK.as_bytes())) {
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
