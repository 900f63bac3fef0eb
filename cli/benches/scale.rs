//! What ten times the usual input costs: `cargo bench -p shardlock --bench scale`.
//!
//! Each figure is the fastest of several runs, from the text of a job or a script to its verdict.

use std::error::Error;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use shardlock_check::{Verdict, adjustments, check, fix, plan};
use shardlock_core::Bytes;
use shardlock_job::file::Document;
use shardlock_job::{End, Job};
use shardlock_launch::read::{Environment, Launch};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const FOLDER: &str = env!("CARGO_TARGET_TMPDIR");
const SCRIPT: &str = include_str!("../../examples/grpo-verl.sh");
const LOG: &str = include_str!("../../examples/out-of-memory.log");
const RUNS: usize = 7;

/// A GRPO job whose trainer and engine take turns on the GPUs.
#[derive(Clone, Copy)]
struct Shape {
    /// Beside the actor and its engine.
    teachers: usize,
    layers: usize,
    gpus: usize,
    /// How many times a step's work and moves are written out.
    rounds: usize,
    /// Each round ends with a block that may or may not run.
    branches: bool,
}

const USUAL: Shape = Shape { teachers: 1, layers: 28, gpus: 8, rounds: 1, branches: false };

impl Shape {
    /// The model keeps its size as it gets deeper, so that the verdict stays the same.
    fn model(self) -> Outcome<PathBuf> {
        let layers = self.layers;
        let width = 4096 * USUAL.layers / self.layers / 64 * 64;
        let config = format!(
            r#"{{ "model_type": "qwen2", "vocab_size": 151936, "hidden_size": 2048,
                  "intermediate_size": {width}, "num_hidden_layers": {layers},
                  "num_attention_heads": 16, "num_key_value_heads": 2 }}"#
        );
        let path = Path::new(FOLDER).join(format!("scale-{layers}.json"));
        std::fs::write(&path, config)?;
        Ok(path)
    }

    fn text(self) -> Outcome<String> {
        let gpus = self.gpus;
        let source = self.model()?;
        let each = |text: &str| -> String {
            (0..self.teachers).map(|n| text.replace('M', &format!("teacher{n}"))).collect()
        };
        let tables = each("[models.M]\nrole = 'teacher'\nsource = @\n");
        let loads = each("'load M', 'shard M', 'offload M',");
        let passes = each("'onload M', 'forward M', 'offload M',");
        let branch = if self.branches { "{ maybe = ['save actor'] }," } else { "" };
        let step = format!(
            "'wake rollout.weights', 'sync actor rollout', 'offload actor', 'wake rollout.kv',
             'generate rollout', 'sleep rollout', {passes} 'onload actor', 'forward actor',
             'backward actor', 'onload actor.optimizer', 'step actor', 'offload actor.optimizer',
             {branch}"
        )
        .repeat(self.rounds);
        let text = format!(
            "cluster = {{ gpus = {gpus}, gpu_memory = '24GiB' }}
             [models.actor]\nsource = @\n[models.rollout]\nmemory_fraction = 0.8\n{tables}
             [schedule]
             init = ['start rollout', 'sleep rollout', {loads}
                     'load actor', 'shard actor', 'build-optimizer actor']
             step = [{step}]"
        );
        Ok(text.replace('@', &format!("{source:?}")))
    }
}

fn read(text: &str) -> Outcome<Job> {
    Ok(Job::read(&Document::new(Path::new("job.toml"), text))?)
}

/// A case that took another way than it is named for would measure nothing.
fn require(holds: bool, what: &str) -> Outcome {
    if holds { Ok(()) } else { Err(format!("this case should {what}").into()) }
}

fn passing(text: &str) -> Outcome {
    let job = read(text)?;
    let report = check(&job, job.schedule.as_ref().ok_or("no schedule")?)?;
    require(report.verdict == Verdict::Ok, "pass")
}

fn planned(text: &str) -> Outcome {
    require(plan(&read(text)?)?.report.verdict == Verdict::Ok, "have a plan")
}

/// The last round forgets a move, and the edit that mends it is searched for.
fn repaired(text: &str) -> Outcome {
    let (before, after) = text.rsplit_once("'onload actor',").ok_or("no such move")?;
    let job = read(&format!("{before}{after}"))?;
    let schedule = job.schedule.as_ref().ok_or("no schedule")?;
    require(check(&job, schedule)?.verdict == Verdict::Fails, "fail")?;
    require(fix(&job, End::Low, schedule).is_some(), "have a fix")
}

/// No order fits so many tokens, and the settings that would are searched for.
fn adjusted(text: &str) -> Outcome {
    let job = read(&format!("batch.tokens = 200000\n{text}"))?;
    let schedule = job.schedule.as_ref().ok_or("no schedule")?;
    let verdict = check(&job, schedule)?.verdict;
    require(!adjustments(&job, verdict, |job| check(job, schedule).ok()).is_empty(), "have advice")
}

/// verl's example, which fails, after `sections` of the lines that scripts begin with.
fn script(sections: usize) -> String {
    let section = "NAME_@=${NAME_@:-run}\nexport LOG_@=$(dirname logs/$NAME_@/out)\n\
                   if [ -d \"$LOG_@\" ]; then echo resuming; else mkdir -p \"$LOG_@\"; fi\n\
                   notify \"$NAME_@\"\nextra+=(+custom.path_@=$LOG_@)\n";
    let sections: String = (0..sections).map(|n| section.replace('@', &n.to_string())).collect();
    sections + &SCRIPT.replace(r#""$@""#, r#""${extra[@]}" "$@""#)
}

fn launch(text: &str) -> Outcome<(Launch, shardlock_launch::Options)> {
    let path = Path::new(FOLDER).join("scale.sh");
    std::fs::write(&path, text)?;
    let mut options = shardlock_launch::Options::new(Bytes::gib(79));
    options.from = Some("verl@0.6".parse()?);
    Ok((Launch::read(&path, &[], &Environment::new(), &shardlock_launch::tools())?, options))
}

fn launch_checked(text: &str) -> Outcome {
    let (launch, options) = launch(text)?;
    require(shardlock_launch::check(&launch, &options)?.fix.is_some(), "have a fix")
}

fn launch_planned(text: &str) -> Outcome {
    let (launch, options) = launch(text)?;
    require(
        !shardlock_launch::plan(&launch, &options, Bytes::ZERO)?.changes.is_empty(),
        "have a plan",
    )
}

/// Under Megatron, with 8 GPUs in each of so many pipeline `stages`.
fn pipeline(stages: usize) -> Outcome<String> {
    let text = Shape { layers: 280, gpus: 8 * stages, ..USUAL }.text()?;
    let strategy = format!("strategy = 'megatron'\nmegatron.pipeline_parallel = {stages}");
    let text = text.replace("cluster = {", "cluster = { allocator = 'torch',");
    let text = text.replace("'wake", "'discard actor.grads', 'trim', 'wake");
    let text = text.replace("'24GiB'", "'80GiB'");
    Ok(text.replace("[models.actor]", &format!("[models.actor]\n{strategy}")))
}

/// A folder of so many different launches.
fn repository(files: usize) -> Outcome<String> {
    let folder = format!("{FOLDER}/scale-{files}-files");
    std::fs::create_dir_all(&folder)?;
    for length in 1000..1000 + files {
        let text = SCRIPT.replace("=1024", &format!("={length}"));
        std::fs::write(format!("{folder}/{length}.sh"), text)?;
    }
    Ok(folder)
}

/// The example log, with so many `megabytes` of steps and samples before its error.
fn log(megabytes: usize) -> Outcome<String> {
    let (start, end) = LOG.split_at(LOG.find("Traceback").ok_or("no traceback")?);
    let lines = "step:2 - actor/entropy:0.1 - response_length/mean:1388.0\n".to_owned()
        + &"[response] Let us think step by step: 12 + 30 is 42.\n".repeat(20);
    let path = format!("{FOLDER}/scale-{megabytes}.log");
    std::fs::write(
        &path,
        [start, &lines.repeat(megabytes * 1_000_000 / lines.len()), end].concat(),
    )?;
    Ok(path)
}

fn command_fails(arguments: &[&str]) -> Outcome {
    let output = Command::new(env!("CARGO_BIN_EXE_shardlock")).args(arguments).output()?;
    require(output.status.code() == Some(1), "find a failure")
}

fn compare(label: &str, work: fn(&str) -> Outcome, texts: &[String; 2]) -> Outcome {
    let mut fastest = [Duration::MAX; 2];
    for _ in 0..RUNS {
        for (text, fastest) in texts.iter().zip(&mut fastest) {
            let start = Instant::now();
            work(black_box(text)).map_err(|error| format!("{label}: {error}"))?;
            *fastest = start.elapsed().min(*fastest);
        }
    }
    let [small, large] = fastest.map(|time| time.as_secs_f64() * 1e3);
    println!("{label:<52}{small:>9.2} ms{large:>9.2} ms{:>7.1} times", large / small);
    Ok(())
}

fn main() -> Outcome {
    let long = Shape { rounds: 10, ..USUAL };
    let branching = Shape { branches: true, ..USUAL };
    let twelve = Shape { teachers: 10, ..USUAL };
    // The scheduler takes 64 pieces of work, which ten rounds just fit in.
    for (growth, small, large, is_planned) in [
        ("3 to 12 models", USUAL, twelve, true),
        ("28 to 280 layers", USUAL, Shape { layers: 280, ..USUAL }, true),
        ("8 to 80 GPUs", USUAL, Shape { gpus: 80, ..USUAL }, true),
        (
            "1,024 to 10,240 GPUs",
            Shape { gpus: 1024, ..USUAL },
            Shape { gpus: 10_240, ..USUAL },
            true,
        ),
        ("15 to 150 transitions", USUAL, long, true),
        ("150 to 1,500 transitions", long, Shape { rounds: 100, ..USUAL }, false),
        ("1 to 10 `maybe` blocks", branching, Shape { rounds: 10, ..branching }, true),
        (
            "10 to 100 `maybe` blocks",
            Shape { rounds: 10, ..branching },
            Shape { rounds: 100, ..branching },
            false,
        ),
    ] {
        let texts = [small.text()?, large.text()?];
        compare(&format!("{growth}: check"), passing, &texts)?;
        compare(&format!("{growth}: search for an edit"), repaired, &texts)?;
        compare(&format!("{growth}: search for settings"), adjusted, &texts)?;
        if is_planned {
            compare(&format!("{growth}: plan"), planned, &texts)?;
        }
    }
    let texts = [pipeline(4)?, pipeline(40)?];
    compare("4 to 40 pipeline stages: check", passing, &texts)?;
    compare("4 to 40 pipeline stages: search for an edit", repaired, &texts)?;
    compare("4 to 40 pipeline stages: search for settings", adjusted, &texts)?;
    compare("4 to 40 pipeline stages: plan", planned, &texts)?;
    let all = |folder: &str| command_fails(&["check", "--all", folder, "--gpu=h100", "--strict"]);
    compare("50 to 500 files: check --all", all, &[repository(50)?, repository(500)?])?;
    compare(
        "10 to 100 MB of log: check",
        |log| command_fails(&["check", log]),
        &[log(10)?, log(100)?],
    )?;
    let texts = [script(20), script(200)];
    compare("100 to 1,000 more lines of script: check", launch_checked, &texts)?;
    compare("100 to 1,000 more lines of script: plan", launch_planned, &texts)
}
