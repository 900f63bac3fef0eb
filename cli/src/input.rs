//! The job that a command works on, and the flags that change it.

use std::path::{Path, PathBuf};

use shardlock_job::file::{Document, Memory};
use shardlock_job::{Job, suggest};
use shardlock_launch::read;

use crate::output::BadInput;

/// A job file and its overrides.
#[derive(clap::Args)]
pub(crate) struct JobArgs {
    /// A job file, a run's log, or a launch: a script, a YAML file, or with --from its arguments
    #[arg(value_name = "INPUT")]
    pub(crate) path: PathBuf,
    /// Keys to override, such as cluster.gpus=4
    #[arg(value_name = "KEY=VALUE")]
    pub(crate) overrides: Vec<String>,
    #[command(flatten)]
    pub(crate) cluster: ClusterArgs,
}

/// What the job runs on, where that differs from what the input says.
#[derive(Clone, Default, clap::Args)]
pub(crate) struct ClusterArgs {
    /// The memory of one GPU, such as 80GiB
    #[arg(long, value_name = "SIZE", conflicts_with = "gpu")]
    gpu_memory: Option<Memory>,
    /// A common GPU, such as h100, for its usable memory
    #[arg(long, value_name = "NAME", value_parser = |name: &str| read::gpu_memory(name).map(Memory))]
    gpu: Option<Memory>,
    /// The memory of one node, such as 1TiB
    #[arg(long, value_name = "SIZE")]
    pub(crate) host_memory: Option<Memory>,
    /// The number of GPUs
    #[arg(long, value_name = "N")]
    pub(crate) gpus: Option<u32>,
    /// The folder, config.json or hub id of one model, or of all
    #[arg(long = "model", value_name = "[ROLE=]PATH")]
    pub(crate) models: Vec<String>,
}

impl ClusterArgs {
    pub(crate) fn gpu_memory(&self) -> Option<Memory> {
        self.gpu_memory.or(self.gpu)
    }

    /// Puts `later` flags over these.
    pub(crate) fn add(&mut self, later: &Self) {
        self.gpu_memory = later.gpu_memory().or(self.gpu_memory());
        self.host_memory = later.host_memory.or(self.host_memory);
        self.gpus = later.gpus.or(self.gpus);
        self.models.extend(later.models.iter().cloned());
    }
}

impl JobArgs {
    /// Words the help of a command that takes only job files.
    pub(crate) fn without_launches(arg: clap::Arg) -> clap::Arg {
        if arg.get_id() == "path" { arg.value_name("JOB").help("A job file") } else { arg }
    }

    pub(crate) fn read(&self) -> Result<(Document, Job), BadInput> {
        let mut document = Document::read(&self.path).map_err(|it| self.with_hint(it.into()))?;
        let cluster = &self.cluster;
        let flags = [
            ("gpu_memory", cluster.gpu_memory().map(|size| size.to_string())),
            ("host_memory", cluster.host_memory.map(|size| size.to_string())),
            ("gpus", cluster.gpus.map(|count| count.to_string())),
        ];
        for (key, value) in flags {
            if let Some(value) = value {
                document.set(format!("cluster.{key}={value}"));
            }
        }
        for assignment in &self.overrides {
            document.set(assignment);
        }
        for choice in &cluster.models {
            set_sources(&mut document, choice)?;
        }
        let job = Job::read(&document).map_err(|it| self.with_hint(it.into()))?;
        Ok((document, job))
    }

    /// A pipe cannot be read twice to tell what it holds, so it is taken for a job file.
    fn with_hint(&self, mut error: BadInput) -> BadInput {
        let is_pipe = self.path.exists() && !self.path.is_file() && !self.path.is_dir();
        if let Some(help) =
            error.help.as_mut().filter(|it| is_pipe && it.starts_with("a job file is"))
        {
            *help += "; if this pipe has a log, give it with --log";
        }
        error
    }
}

/// Splits a value of `--model`.
pub(crate) fn role_and_source(choice: &str) -> (Option<&str>, String) {
    let (role, path) = match choice.split_once('=').filter(|_| !Path::new(choice).exists()) {
        Some((role, path)) => (Some(role), path),
        None => (None, choice),
    };
    // A job file's own paths are relative to its folder, and this one is not.
    (role, std::fs::canonicalize(path).map_or(path.to_owned(), |path| path.display().to_string()))
}

fn set_sources(document: &mut Document, choice: &str) -> Result<(), BadInput> {
    let (role, path) = role_and_source(choice);

    let models = document.parse()?.models;
    let mut chosen = models
        .iter()
        .filter(|(name, table)| {
            role.is_none_or(|role| *name == role || table.role.as_deref() == Some(role))
        })
        .peekable();
    if let (Some(role), None) = (role, chosen.peek()) {
        let known = suggest(role, models.keys().map(String::as_str));
        return Err(BadInput::new(format!("--model names `{role}`, which the job does not have"))
            .help(known));
    }
    for (name, _) in chosen {
        document.set(format!("models.{name}.source={}", serde_json::Value::from(path.as_str())));
    }
    Ok(())
}
