//! `shardlock-train`: a run of PPO or GRPO from a TOML file.

use std::io::{Write, stderr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use clap::Parser;
use shardlock_worker::{Config, Error, Report, Start, Trainer};

const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;
const INTERRUPTED: u8 = 130;

/// `timeout` and job schedulers signal a process and then its group.
const SAME_REQUEST: Duration = Duration::from_secs(1);

static STOP: AtomicBool = AtomicBool::new(false);

/// Trains a language model with PPO or GRPO. Ctrl-C ends the step, saves and stops.
#[derive(Parser)]
#[command(name = "shardlock-train", version)]
struct Arguments {
    /// The run's settings, in TOML
    settings: PathBuf,
    /// Settings in place of the file's, such as run.steps=20
    #[arg(value_name = "TABLE.KEY=VALUE")]
    assignments: Vec<String>,
    /// Go on from the newest checkpoint in run.output, if there is one
    #[arg(long)]
    resume: bool,
    /// After the last step, write the policy to this new folder, for transformers or PEFT
    #[arg(long, value_name = "FOLDER")]
    export: Option<PathBuf>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = Config::read(&arguments.settings, &arguments.assignments).and_then(|config| {
        share_cores(config.cluster.ranks);
        train(&config, &arguments)
    });
    ExitCode::from(outcome.unwrap_or_else(|error| {
        say(&format!("error: {error}"));
        match error {
            Error::Settings(_) | Error::Source(_) | Error::File { .. } => BAD_INPUT,
            _ => FAILED,
        }
    }))
}

/// candle's thread pools serve the whole process, and only the environment sizes them. Its pool for
/// element-wise work spins while it waits, which takes the cores from matrix products.
#[expect(unsafe_code, reason = "candle has no other way to be told")]
fn share_cores(ranks: usize) {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let for_products = if cores > ranks { cores } else { 1 };
    for (name, threads) in [("RAYON_NUM_THREADS", for_products), ("CANDLE_NUM_THREADS", 1)] {
        if std::env::var_os(name).is_none() {
            // SAFETY: the process has no other thread yet.
            unsafe { std::env::set_var(name, threads.to_string()) };
        }
    }
}

#[expect(unsafe_code, reason = "ctrlc cannot leave one signal alone")]
fn stop_on_signals() -> Result<(), Error> {
    let mut first = None;
    let interrupt = move || match first.map(|first: Instant| first.elapsed()) {
        None => {
            first = Some(Instant::now());
            STOP.store(true, Ordering::Relaxed);
            say("stopping after this step, with a checkpoint; Ctrl-C again stops at once");
        }
        Some(since) if since > SAME_REQUEST => std::process::exit(INTERRUPTED.into()),
        Some(_) => {}
    };
    // SAFETY: ignoring a signal installs no code.
    let ignore_hangups = || unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
    let is_under_nohup = ignore_hangups() == libc::SIG_IGN;
    ctrlc::set_handler(interrupt).map_err(|error| Error::Invalid(error.to_string()))?;
    if is_under_nohup {
        ignore_hangups();
    }
    Ok(())
}

fn train(config: &Config, arguments: &Arguments) -> Result<u8, Error> {
    let (trainer, total) = (Trainer::new(config)?, config.run.steps);
    let is_taken = |to: &&PathBuf| to.read_dir().map_or(to.exists(), |mut it| it.next().is_some());
    if let Some(to) = arguments.export.as_ref().filter(is_taken) {
        say(&format!("error: {} is not empty; give --export a new folder", to.display()));
        return Ok(BAD_INPUT);
    }
    stop_on_signals()?;
    let (ranks, moved) = (config.cluster.ranks, trainer.plan().traffic().total());
    say(&format!("{total} steps on {ranks} rank(s); each offloads and onloads {moved} a step"));

    let first = OnceLock::new();
    let start = if arguments.resume { Start::Resume } else { Start::Fresh };
    let done = trainer.run(start, &STOP, |report| {
        let &(step, since) = first.get_or_init(|| (report.step, Instant::now()));
        let each = since.elapsed().as_secs_f64() / (report.step - step) as f64;
        let each = if report.step > step {
            Some(each)
        } else {
            report.metrics.get("seconds/step").copied()
        };
        say(&progress(report, total, each));
    })?;
    if let Some(folder) = trainer.plan().checkpoint()? {
        say(&format!("step {done} is saved in {}", folder.display()));
    }
    if done < total {
        say("to go on, run the same command with --resume");
        return Ok(INTERRUPTED);
    }
    arguments.export.iter().try_for_each(|to| trainer.plan().export(to)).map(|()| 0)
}

fn progress(
    Report { step, metrics, .. }: &Report,
    total: u64,
    seconds_each: Option<f64>,
) -> String {
    let shown = [
        ("reward", "reward"),
        ("response_tokens", "tokens"),
        ("actor/grad_norm", "norm"),
        ("critic/loss", "critic"),
        ("actor/kl", "KL"),
        ("seconds/step", "seconds"),
        ("held_out/reward", "held-out reward"),
    ];
    let figure = |(name, label)| Some(format!("  {label} {:.2}", metrics.get(name)?));
    let figures: String = shown.into_iter().filter_map(figure).collect();
    let left = seconds_each.filter(|_| *step < total).map(|each| each * (total - step) as f64);
    let eta = left.and_then(|left| Duration::try_from_secs_f64(left).ok()).map(|left| {
        let seconds = left.as_secs();
        format!("  ETA {}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
    });
    let width = total.to_string().len();
    format!("step {step:width$}/{total}{figures}{}", eta.unwrap_or_default())
}

/// A closed terminal is no reason to lose a run.
fn say(line: &str) {
    let _ = writeln!(stderr(), "{line}");
}
