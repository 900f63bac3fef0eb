//! `check` and `plan` for a launch: their flags, and what those ask for.

mod arguments;
mod text;

use std::str::FromStr;

use serde::Serialize;
use shardlock_core::{Bytes, Role};
use shardlock_job::file::Memory;
use shardlock_job::suggest;
use shardlock_launch::read::{Environment, Launch};
use shardlock_launch::report::{CheckedLaunch, LaunchReport};
use shardlock_launch::{Assessment, Options, Selection, Version};

use self::arguments::{is_argument, is_launch};
pub(crate) use self::arguments::{sorted_arguments, sorted_words};
use crate::input::{JobArgs, role_and_source};
use crate::output::{Answer, BadInput, Outcome};
use crate::report::ReportArgs;

/// What a launch does not say.
#[derive(clap::Args)]
#[command(next_help_heading = "For a launch")]
pub(crate) struct LaunchArgs {
    /// The framework, in place of detection, such as verl@0.5, verl@main, ms-swift@4.4.2 or trl
    #[arg(long, value_name = "NAME[@VERSION]")]
    from: Option<Selection>,
    /// The version of vLLM, such as 0.9.1
    #[arg(long, value_name = "VERSION")]
    vllm: Option<Version>,
    /// A variable for the script; a bare NAME takes this shell's value
    #[arg(long = "env", value_name = "NAME=VALUE", value_parser = variable)]
    environment: Vec<(String, String)>,
    /// The mean tokens in a sequence, prompt and response together
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    mean_tokens: Option<u64>,
    /// The most tokens in a sequence
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    max_tokens: Option<u64>,
    /// Print the launch as a job file instead of the report
    #[arg(long, conflicts_with_all = ["html", "strict"])]
    emit_job: bool,
    /// Also list the defaults that were used, and each version that was tried
    #[arg(long)]
    verbose: bool,
}

fn variable(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.into(), value.into())),
        None => match std::env::var(text) {
            Ok(value) => Ok((text.into(), value)),
            Err(_) => Err(format!("{text} is not set here; write {text}=VALUE")),
        },
    }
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

/// A launch that has been read, with what the flags add to it.
pub(crate) struct Request {
    launch: Launch,
    options: Options,
    emit_job: bool,
    verbose: bool,
}

impl LaunchArgs {
    /// `None` if the input is a job file.
    pub(crate) fn request(&self, job: &JobArgs) -> Result<Option<Request>, BadInput> {
        if self.from.is_none() && !is_launch(&job.path) {
            if self.has_any_flag() {
                let message = "--vllm, --env, --emit-job and the token flags are for a launch";
                return Err(BadInput::new(message)
                    .help("set the job file's own keys, such as batch.tokens=4096"));
            }
            return Ok(None);
        }
        let environment: Environment = self.environment.iter().cloned().collect();
        let tools = shardlock_launch::tools();
        let launch = if is_argument(&job.path) {
            let mut words = vec![job.path.to_string_lossy().into_owned()];
            words.extend_from_slice(&job.overrides);
            Launch::from_arguments(&words, &environment, &tools)
        } else {
            Launch::read(&job.path, &job.overrides, &environment, &tools)?
        };
        Ok(Some(Request {
            launch,
            options: self.options(job)?,
            emit_job: self.emit_job,
            verbose: self.verbose,
        }))
    }

    fn has_any_flag(&self) -> bool {
        let has_lengths = self.mean_tokens.is_some() || self.max_tokens.is_some();
        self.vllm.is_some() || !self.environment.is_empty() || has_lengths || self.emit_job
    }

    fn options(&self, job: &JobArgs) -> Result<Options, BadInput> {
        let cluster = &job.cluster;
        let gpu_memory = cluster.gpu_memory().ok_or_else(|| {
            BadInput::new("a launch does not say what GPUs it runs on")
                .help("add --gpu-memory 80GiB, or a GPU such as --gpu h100")
        })?;
        if self.mean_tokens.zip(self.max_tokens).is_some_and(|(mean, most)| mean > most) {
            return Err(BadInput::new("--mean-tokens is above --max-tokens"));
        }
        if cluster.gpus == Some(0) {
            return Err(BadInput::new("--gpus must be at least 1"));
        }
        let mut options = Options::new(gpu_memory.0);
        options.host_memory = cluster.host_memory.map(|size| size.0);
        options.gpus = cluster.gpus;
        options.from.clone_from(&self.from);
        options.engine_versions.extend(self.vllm.map(|version| ("vllm".to_owned(), version)));
        options.mean_tokens = self.mean_tokens;
        options.max_tokens = self.max_tokens;
        let roles =
            || Role::ALL.iter().filter(|role| **role != Role::Rollout).map(|role| role.name());
        for (role, source) in cluster.models.iter().map(|choice| role_and_source(choice)) {
            if let Some(role) = role.filter(|role| roles().all(|known| known != *role)) {
                return Err(BadInput::new(format!("--model names the role `{role}`"))
                    .help(suggest(role, roles())));
            }
            options.models.push((role.map(String::from), source));
        }
        Ok(options)
    }
}

impl Request {
    pub(crate) fn check(&self, args: &ReportArgs) -> Outcome {
        let assessment = shardlock_launch::check(&self.launch, &self.options)?;
        if self.emit_job {
            return emit(&assessment);
        }
        let checked = self.checked(assessment, args)?;
        let failed = args.is_failure(checked.assessment.verdict);
        let report = checked.to_report();
        Ok(with_verdict(
            Answer::new(text::report(&checked, None, self.verbose), &report, failed)?,
            report,
        ))
    }

    pub(crate) fn plan(&self, args: &ReportArgs, headroom: Headroom) -> Outcome {
        let headroom = match headroom {
            Headroom::Size(size) => size,
            Headroom::Fraction(fraction) => {
                Bytes((self.options.gpu_memory.0 as f64 * fraction) as u64)
            }
        };
        let plan = shardlock_launch::plan(&self.launch, &self.options, headroom)?;
        if self.emit_job {
            return emit(&plan.assessment);
        }
        let checked = self.checked(plan.assessment.clone(), args)?;
        let failed = args.is_failure(checked.assessment.verdict);
        let report = checked.to_plan_report(&plan);
        let answer =
            Answer::new(text::report(&checked, Some(&plan), self.verbose), &report, failed)?;
        Ok(with_verdict(answer, report.launch))
    }

    /// Puts `assessment` into words, and writes the page if one was asked for.
    fn checked(
        &self,
        mut assessment: Assessment,
        args: &ReportArgs,
    ) -> Result<CheckedLaunch, BadInput> {
        for name in self.launch.unset.iter().filter(|name| std::env::var_os(name).is_some()) {
            assessment.warnings.push(format!(
                "{name} is set in this shell, but is not used; pass it with --env {name}"
            ));
        }
        let checked = CheckedLaunch::new(assessment)?;
        args.write_page(|| text::page(&checked))?;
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
