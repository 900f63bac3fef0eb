//! `check` and `plan` for a launch: their flags, and what those ask for.

mod arguments;
mod facts;
mod inputs;
mod observed;
mod plan;
pub(crate) mod presets;
mod text;

use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::Serialize;
use shardlock_core::Bytes;
use shardlock_job::file::Memory;
use shardlock_launch::logs::{LoggedRun, is_log};
use shardlock_launch::observed::{Measured, Observation, Observed, Question, Study};
use shardlock_launch::read::Launch;
use shardlock_launch::report::{CheckedLaunch, LaunchReport};
use shardlock_launch::{Assessment, Options};
use tempfile::NamedTempFile;

use self::arguments::{is_argument, is_launch};
pub(crate) use self::arguments::{sorted_arguments, sorted_words};
use self::facts::FactArgs;
use self::inputs::Inputs;
use self::observed::WithObserved;
use self::presets::Repositories;
use crate::input::JobArgs;
use crate::output::{Answer, BadInput, Outcome};
use crate::report::ReportArgs;

/// What a launch does not say.
#[derive(clap::Args)]
#[command(next_help_heading = "For a launch")]
pub(crate) struct LaunchArgs {
    #[command(flatten)]
    pub(crate) facts: FactArgs,
    /// The console log of a run, for its settings, versions, GPU, lengths and any error
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Which run of a log that holds several, from 1 [default: the last]
    #[arg(long, value_name = "N")]
    run: Option<usize>,
    /// The journals of a guarded run, for its lengths and process floors
    #[arg(long, value_name = "FOLDER")]
    journals: Option<PathBuf>,
    /// Print the launch as a job file instead of the report
    #[arg(long, conflicts_with_all = ["html", "strict"])]
    emit_job: bool,
    /// Also list the defaults that were used, and each version that was tried
    #[arg(long)]
    pub(crate) verbose: bool,
}

/// What a plan keeps free on each GPU, for what no model foresees, such as fragmentation.
#[derive(Clone, Copy)]
pub(crate) enum Headroom {
    Size(Bytes),
    Fraction(f64),
}

impl Default for Headroom {
    fn default() -> Self {
        Self::Fraction(0.05)
    }
}

impl FromStr for Headroom {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, whole) = match text.strip_suffix('%') {
            Some(percent) => (percent, 100.0),
            None => (text, 1.0),
        };
        match number.trim().parse::<f64>() {
            Ok(number) if (0.0..whole).contains(&number) => Ok(Self::Fraction(number / whole)),
            Ok(_) => {
                Err("write a size such as 4GiB, or a part of the GPU such as 5% or 0.05".into())
            }
            Err(_) => {
                text.parse().map(|Memory(size)| Self::Size(size)).map_err(|error| error.to_string())
            }
        }
    }
}

/// A launch that has been read, with what the flags and a log add to it.
pub(crate) struct Request {
    subject: Subject,
    gpu_memory: Bytes,
    /// About the command line, for the report.
    warnings: Vec<String>,
    emit_job: bool,
    verbose: bool,
    /// The study names this file, so it has to last as long.
    _printed_model: Option<NamedTempFile>,
}

enum Subject {
    Launch(Box<(Launch, Options)>),
    Logged(Box<Study>),
}

impl LaunchArgs {
    /// `None` if the input is a job file.
    pub(crate) fn request(&self, job: &JobArgs) -> Result<Option<Request>, BadInput> {
        let mut inputs = Inputs::sort(job, self.log.as_deref(), self.journals.as_deref())?;
        // --from makes a launch of a file with any name, but no framework's launch is TOML.
        let is_job_file = |path: &Path| {
            let is_toml = path.extension().is_some_and(|end| end == "toml");
            !is_launch(path) && (is_toml || self.facts.from.is_none())
        };
        if inputs.launch.as_deref().is_some_and(is_job_file) {
            if self.has_any_flag() || inputs.log.is_some() || inputs.journals.is_some() {
                let message = "--from, --vllm, --sglang, --env, --emit-job, the token flags, logs and journals are for a launch";
                return Err(BadInput::new(message)
                    .help("set the job file's own keys, such as batch.tokens=4096"));
            }
            return Ok(None);
        }
        let log = inputs.log.as_deref().map(|path| LoggedRun::read(path, self.run)).transpose()?;
        if log.is_none() && self.run.is_some() {
            return Err(BadInput::new("--run chooses a run in a log").help("give the log too"));
        }
        if log.as_ref().is_some_and(LoggedRun::has_settings) {
            inputs.append_to_log();
        }
        // Without a prediction, the log still says how its run died.
        let shown = log.as_ref().map(|log| (log.explanation(), Observed::of(log)));
        let request = self.read(job, &inputs, log);
        request.map(Some).map_err(|error| observed::beside_error(error, shown))
    }

    fn read(
        &self,
        job: &JobArgs,
        inputs: &Inputs,
        log: Option<LoggedRun>,
    ) -> Result<Request, BadInput> {
        let file = inputs.launch.as_deref().filter(|path| !is_argument(path));
        let presets = file.map(|path| Repositories::default().presets(path)).transpose()?;
        let facts = presets.unwrap_or_default().under(&job.cluster, &self.facts);
        let launch = inputs.launch.as_deref().map(|path| facts.read(path, &inputs.arguments));
        let launch = launch.transpose()?;
        let mut options = facts.options(log.as_ref())?;
        if let Some(journals) = &inputs.journals {
            Measured::read(journals)?.supply(&mut options);
        }
        let gpu_memory = options.gpu_memory;
        let warnings = warnings(launch.as_ref(), &inputs.arguments);
        // A job file must not name a file that is gone once this command ends.
        let printed_model = log.as_ref().filter(|_| !self.emit_job).and_then(inputs::printed_model);
        let subject = match (launch, log) {
            (launch, Some(log)) => {
                let printed_model = printed_model.as_ref().map(NamedTempFile::path);
                let question =
                    Question { launch, arguments: &inputs.arguments, options, printed_model };
                Subject::Logged(Box::new(Study::new(log, question)?))
            }
            (Some(launch), None) => Subject::Launch(Box::new((launch, options))),
            (None, None) => {
                return Err(BadInput::new("journals have no launch's settings").help(
                    "give the launch with them, or check the run itself with `shardlock replay`",
                ));
            }
        };
        Ok(Request {
            subject,
            gpu_memory,
            warnings,
            emit_job: self.emit_job,
            verbose: self.verbose,
            _printed_model: printed_model,
        })
    }

    fn has_any_flag(&self) -> bool {
        self.facts.from.is_some() || self.facts.has_any() || self.run.is_some() || self.emit_job
    }
}

/// What the user may have meant to be used, and is not.
fn warnings(launch: Option<&Launch>, arguments: &[String]) -> Vec<String> {
    let unset = launch.iter().flat_map(|launch| &launch.unset);
    let unused = unset.filter(|name| std::env::var_os(name).is_some()).map(|name| {
        format!("{name} is set in this shell, but is not used; pass it with --env {name}")
    });
    let is_missing_log = |word: &&String| {
        !word.contains('=') && is_log(Path::new(word)) && !Path::new(word).exists()
    };
    let missing = arguments
        .iter()
        .take_while(|word| !word.starts_with('-'))
        .filter(is_missing_log)
        .map(|word| {
            format!("there is no log {word}, so that word is taken as an argument of the launch")
        });
    unused.chain(missing).collect()
}

impl Request {
    pub(crate) fn check(&self, args: &ReportArgs) -> Outcome {
        let (assessment, observation) = match &self.subject {
            Subject::Launch(launch) => (shardlock_launch::check(&launch.0, &launch.1)?, None),
            Subject::Logged(study) => study.check().map(|(it, seen)| (it, Some(seen)))?,
        };
        if self.emit_job {
            return emit(&assessment);
        }
        let observation = observation.as_ref();
        let checked = self.checked(assessment, observation, args)?;
        let failed =
            args.is_launch_failure(checked.assessment.verdict, &checked.assessment.unknown_keys);
        let mut report = checked.to_report();
        let observed = observation.map(|it| it.add_to(&mut report));
        let text = text::report(&checked, None, observation, self.verbose);
        let answer = Answer::new(text, &WithObserved { report: &report, observed }, failed)?;
        Ok(with_verdict(answer, report))
    }

    pub(crate) fn plan(&self, args: &ReportArgs, headroom: Headroom, fewest_gpus: bool) -> Outcome {
        let headroom = match headroom {
            Headroom::Size(size) => size,
            Headroom::Fraction(fraction) => Bytes((self.gpu_memory.0 as f64 * fraction) as u64),
        };
        let (plan, observation) = match &self.subject {
            Subject::Launch(launch) if fewest_gpus => {
                (shardlock_launch::plan_fewest_gpus(&launch.0, &launch.1, headroom)?, None)
            }
            Subject::Logged(_) if fewest_gpus => {
                return Err(BadInput::new("a log tells only of the GPUs that its run had")
                    .help("give the launch alone, with the log's lengths as --mean-tokens and --max-tokens"));
            }
            Subject::Launch(launch) => {
                (shardlock_launch::plan(&launch.0, &launch.1, headroom)?, None)
            }
            Subject::Logged(study) => study.plan(headroom).map(|(it, seen)| (it, Some(seen)))?,
        };
        if self.emit_job {
            return emit(&plan.assessment);
        }
        let observation = observation.as_ref();
        let checked = self.checked(plan.assessment.clone(), observation, args)?;
        let failed =
            args.is_launch_failure(checked.assessment.verdict, &checked.assessment.unknown_keys);
        let mut report = checked.to_plan_report(&plan);
        let observed = observation.map(|it| it.add_to(&mut report.launch));
        let text = text::report(&checked, Some(&plan), observation, self.verbose);
        let answer = Answer::new(text, &WithObserved { report: &report, observed }, failed)?;
        Ok(with_verdict(answer, report.launch))
    }

    /// Puts `assessment` into words, and writes the page if one was asked for.
    fn checked(
        &self,
        mut assessment: Assessment,
        observation: Option<&Observation>,
        args: &ReportArgs,
    ) -> Result<CheckedLaunch, BadInput> {
        assessment.warnings.extend(self.warnings.iter().cloned());
        let mut checked = CheckedLaunch::new(assessment)?;
        if let Some(observation) = observation {
            observation.amend(&mut checked);
        }
        args.write_page(|| text::page(&checked, observation))?;
        Ok(checked)
    }
}

/// What `--emit-job` prints with `--json`.
#[derive(Serialize)]
struct EmittedJob<'a> {
    job: &'a str,
}

fn emit(assessment: &Assessment) -> Outcome {
    let job = &assessment.job_file;
    Answer::new(job.clone(), &EmittedJob { job }, false)
}

fn with_verdict(answer: Answer, report: LaunchReport) -> Answer {
    let findings = report.job.findings.into_iter().map(|it| it.finding).collect();
    answer.with_verdict(report.job.verdict, findings)
}
