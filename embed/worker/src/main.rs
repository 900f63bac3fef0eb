//! `shardlock-train`: a run of PPO or GRPO from a TOML file.

use std::io::{self, Write, stderr};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use clap::Parser;
use shardlock_worker::{Config, Error, Report, Start, Trainer};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;
const INTERRUPTED: u8 = 130;

/// `timeout` and job schedulers signal a process and then its group.
const SAME_REQUEST: Duration = Duration::from_secs(1);

const EXAMPLES: &str = "\
Examples:
  shardlock-train examples/sums.toml
  shardlock-train examples/sums.toml run.algorithm=ppo run.output=runs/ppo
  shardlock-train examples/sums.toml --resume --export my-model";

static STOP: AtomicBool = AtomicBool::new(false);

/// Trains a language model with PPO or GRPO. Ctrl-C ends the step, saves and stops.
#[derive(Parser)]
#[command(name = "shardlock-train", version, after_help = EXAMPLES)]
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
    let read = || Config::read(&arguments.settings, &arguments.assignments);
    // This may start the program again, and a pipe can be read only once.
    let ahead = arguments.settings.is_file().then(read).and_then(Result::ok);
    share_cores(ahead.map_or(1, |config| config.cluster.ranks));
    let outcome = read().and_then(|config| train(&config, &arguments));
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
fn share_cores(ranks: usize) {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let for_products = if cores > ranks { cores } else { 1 };
    let sizes = [("RAYON_NUM_THREADS", for_products), ("CANDLE_NUM_THREADS", 1)];
    let unset = Vec::from_iter(sizes.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    if let (false, Ok(program)) = (unset.is_empty(), env::current_exe()) {
        // Starting again is the safe way to set them. If that fails, the run is only slower.
        let unset = unset.into_iter().map(|(name, threads)| (name, threads.to_string()));
        let _ = Command::new(program).args(env::args_os().skip(1)).envs(unset).exec();
    }
}

fn stop_on_signals() -> io::Result<()> {
    let hangups = (!ignores_hangups()).then_some(SIGHUP);
    let mut signals = Signals::new([SIGINT, SIGTERM].into_iter().chain(hangups))?;
    let listen = move || {
        let mut requests = signals.forever().map(|signal| (signal, Instant::now()));
        let Some((_, first)) = requests.next() else { return };
        STOP.store(true, Ordering::Relaxed);
        say("stopping after this step, with a checkpoint; Ctrl-C again stops at once");
        // Closing the terminal after Ctrl-C is no request to do without the checkpoint.
        if requests.any(|(signal, next)| signal != SIGHUP && next - first > SAME_REQUEST) {
            std::process::exit(INTERRUPTED.into());
        }
    };
    thread::Builder::new().spawn(listen).map(drop)
}

/// As it does under `nohup`. Where the system does not say, hangups are left as they are.
fn ignores_hangups() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_none_or(|mask| mask >> (SIGHUP - 1) & 1 == 1)
}

fn train(config: &Config, arguments: &Arguments) -> Result<u8, Error> {
    let trainer = Trainer::new(config)?;
    let total = config.run.steps;
    let is_taken = |to: &&PathBuf| to.read_dir().map_or(to.exists(), |mut it| it.next().is_some());
    if let Some(to) = arguments.export.as_ref().filter(is_taken) {
        say(&format!("error: {} is not empty; give --export a new folder", to.display()));
        return Ok(BAD_INPUT);
    }
    stop_on_signals().map_err(|error| Error::Invalid(error.to_string()))?;
    let ranks = config.cluster.ranks;
    let moved = trainer.plan().traffic().total();
    say(&format!("{total} steps on {ranks} rank(s); each offloads and onloads {moved} a step"));

    let first = OnceLock::new();
    let start = if arguments.resume { Start::Resume } else { Start::Fresh };
    let done = trainer.run(start, &STOP, |report| {
        let &(step, since) = first.get_or_init(|| (report.step, Instant::now()));
        let each = match report.step - step {
            0 => report.metrics.get("seconds/step").copied(),
            steps => Some(since.elapsed().as_secs_f64() / steps as f64),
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
