//! What a launch does not say, as flags supply it.

use std::path::Path;

use shardlock_core::Role;
use shardlock_job::suggest;
use shardlock_launch::logs::LoggedRun;
use shardlock_launch::read::{Environment, Launch};
use shardlock_launch::{Options, RefusalKind, Selection, Version};

use super::arguments::is_argument;
use crate::input::{ClusterArgs, role_and_source};
use crate::output::BadInput;

/// The flags that only a launch takes, and that may be written down for it too.
#[derive(Clone, Default, clap::Args)]
pub(crate) struct FactArgs {
    /// The framework, in place of detection, such as verl@0.5, verl@main, ms-swift@4.4.2 or trl
    #[arg(long, value_name = "NAME[@VERSION]")]
    pub(super) from: Option<Selection>,
    /// The version of vLLM, such as 0.9.1
    #[arg(long, value_name = "VERSION")]
    vllm: Option<Version>,
    /// The version of SGLang, such as 0.5.12
    #[arg(long, value_name = "VERSION")]
    sglang: Option<Version>,
    /// A variable for the script; a bare NAME takes this shell's value
    #[arg(long = "env", value_name = "NAME=VALUE", value_parser = variable)]
    environment: Vec<(String, String)>,
    /// The mean tokens in a sequence, prompt and response together
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    mean_tokens: Option<u64>,
    /// The most tokens in a sequence
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    max_tokens: Option<u64>,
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

impl FactArgs {
    /// Whether any but `--from` is given.
    pub(super) fn has_any(&self) -> bool {
        let has_lengths = self.mean_tokens.is_some() || self.max_tokens.is_some();
        self.vllm.or(self.sglang).is_some() || !self.environment.is_empty() || has_lengths
    }
}

/// The flags for one launch, from wherever they were given.
#[derive(Default)]
pub(crate) struct Facts {
    cluster: ClusterArgs,
    given: FactArgs,
    /// The launch's own arguments that are written down for it.
    pub(super) arguments: Vec<String>,
    /// Which flags are not from the command line.
    pub(super) notes: Vec<String>,
}

impl Facts {
    /// Puts these flags over the earlier ones.
    pub(super) fn add(&mut self, cluster: &ClusterArgs, later: &FactArgs) {
        self.cluster.add(cluster);
        let given = &mut self.given;
        given.from = later.from.clone().or(given.from.take());
        given.vllm = later.vllm.or(given.vllm);
        given.sglang = later.sglang.or(given.sglang);
        given.environment.extend(later.environment.iter().cloned());
        given.mean_tokens = later.mean_tokens.or(given.mean_tokens);
        given.max_tokens = later.max_tokens.or(given.max_tokens);
    }

    pub(crate) fn framework(&self) -> Option<&Selection> {
        self.given.from.as_ref()
    }

    /// Reads the launch at `path`, or the one that begins with that word.
    pub(crate) fn read(&self, path: &Path, arguments: &[String]) -> Result<Launch, BadInput> {
        let environment: Environment = self.given.environment.iter().cloned().collect();
        let tools = shardlock_launch::tools();
        if is_argument(path) {
            let words = [&[path.to_string_lossy().into_owned()], arguments].concat();
            return Ok(Launch::from_arguments(&words, &environment, &tools));
        }
        Ok(Launch::read(path, &[&self.arguments, arguments].concat(), &environment, &tools)?)
    }

    pub(crate) fn options(&self, log: Option<&LoggedRun>) -> Result<Options, BadInput> {
        let Self { cluster, given, .. } = self;
        let size = cluster.gpu_memory().map(|size| size.0);
        let gpu_memory = size.or(log.and_then(LoggedRun::gpu_memory)).ok_or_else(|| {
            let message = match log {
                Some(_) => "this log does not say what GPUs its run had",
                None => "a launch does not say what GPUs it runs on",
            };
            BadInput::new(message)
                .help("add --gpu-memory 80GiB, or a GPU such as --gpu h100")
                .of_kind(RefusalKind::Incomplete)
        })?;
        if given.mean_tokens.zip(given.max_tokens).is_some_and(|(mean, most)| mean > most) {
            return Err(BadInput::new("--mean-tokens is above --max-tokens"));
        }
        if cluster.gpus == Some(0) {
            return Err(BadInput::new("--gpus must be at least 1"));
        }
        let mut options = Options::new(gpu_memory);
        options.host_memory = cluster.host_memory.map(|size| size.0);
        options.gpus = cluster.gpus;
        options.from.clone_from(&given.from);
        for (name, version) in [("vllm", given.vllm), ("sglang", given.sglang)] {
            options.engine_versions.extend(version.map(|version| (name.to_owned(), version)));
        }
        options.mean_tokens = given.mean_tokens;
        options.max_tokens = given.max_tokens;
        options.notes.clone_from(&self.notes);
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
