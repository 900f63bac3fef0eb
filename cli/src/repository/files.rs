//! The files under some paths that may be launches or jobs.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use ignore::WalkBuilder;
use shardlock_job::text::read_text;
use shardlock_launch::read::is_launch;
use shardlock_launch::{has_sign_of_training, is_framework_name};

use crate::output::BadInput;

const SCRIPTS: [&str; 4] = ["sh", "bash", "slurm", "sbatch"];
const OTHERS: [&str; 6] = ["py", "ipynb", "yaml", "yml", "json", "toml"];
/// Files with such an ending in one run.
const FILES_MAX: usize = 100_000;
/// A longer file is data.
const SEARCHED_BYTES_MAX: u64 = 16 << 20;

/// What a launch may have in place of a framework's name.
const TRAINING_WORDS: [&str; 5] = ["grpo", "rlhf", "ppo", "rloo", "shardlock"];
/// Commands that start the trainer of any framework.
const LAUNCHERS: [&str; 4] = ["accelerate launch", "torchrun", "deepspeed ", "ray job submit"];
/// Parts of the name of a script that trains.
const TRAINER_NAMES: [&str; 8] = ["train", "grpo", "ppo", "dapo", "rloo", "rlhf", "main", "run_rl"];

pub(super) struct Input {
    pub path: PathBuf,
    /// It was given by name, and not found in a folder.
    pub is_named: bool,
    /// It has a `# shardlock:` comment, so it is meant as a launch of its own.
    pub has_comment: bool,
}

/// Each file once, in order. In a folder, hidden files and those that git ignores are left out.
pub(super) fn find(paths: &[PathBuf]) -> Result<Vec<Input>, BadInput> {
    let mut inputs = Vec::new();
    for path in paths {
        if path.is_file() {
            inputs.push(Input { path: path.clone(), is_named: true, has_comment: false });
            continue;
        }
        if !path.is_dir() {
            return Err(BadInput::new(format!("{} is no file or folder", path.display())).help(
                "--all takes paths; give a launch's own settings in a `# shardlock:` comment",
            ));
        }
        let is_environment = |folder: &Path| {
            ["pyvenv.cfg", "conda-meta"].iter().any(|sign| folder.join(sign).exists())
        };
        let mut walk = WalkBuilder::new(path);
        walk.require_git(false).git_global(false).sort_by_file_name(Ord::cmp);
        for entry in walk.filter_entry(move |entry| !is_environment(entry.path())).build() {
            let found = entry?.into_path();
            if (has_ending(&found, &SCRIPTS) || has_ending(&found, &OTHERS)) && found.is_file() {
                let path = found.strip_prefix(".").unwrap_or(&found).to_owned();
                inputs.push(Input { path, is_named: false, has_comment: false });
            }
            if inputs.len() > FILES_MAX {
                let message = format!(
                    "{} is past the limit of {FILES_MAX} scripts and configs",
                    path.display()
                );
                return Err(BadInput::new(message).help("name the folders that have the launches"));
            }
        }
    }
    let mut seen = HashSet::new();
    inputs.retain(|input| seen.insert(input.path.canonicalize().unwrap_or(input.path.clone())));
    Ok(inputs)
}

fn has_ending(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|end| endings.iter().any(|it| end.eq_ignore_ascii_case(it)))
}

pub(super) fn is_job(path: &Path) -> bool {
    !is_launch(path)
}

pub(super) fn is_config(path: &Path) -> bool {
    has_ending(path, &["yaml", "yml", "json"])
}

/// Whether the text has a job file's tables, or names a framework. A file that cannot be opened may.
pub(super) fn may_be_ours(path: &Path) -> bool {
    let text = match read_text(path, SEARCHED_BYTES_MAX) {
        Ok(text) => text.unwrap_or_default().to_lowercase(),
        Err(_) => return true,
    };
    if is_job(path) {
        // Other tools have a `[cluster]` or `[models]` too, but hardly two of these.
        let text = text.replace([' ', '\t'], "");
        let signs = ["[cluster]", "gpus=", "gpu_memory=", "[models.actor", "[schedule]", "source="];
        return signs.iter().filter(|sign| text.contains(**sign)).count() >= 2;
    }
    words(&text).any(|word| is_framework_name(word) || TRAINING_WORDS.contains(&word))
}

/// Whether a file that was not followed to a trainer may have reached one. A shell script that
/// evaluates, installs or submits names frameworks too, but has no line that starts training.
pub(super) fn may_start_training(path: &Path) -> bool {
    let Ok(text) = read_text(path, SEARCHED_BYTES_MAX) else { return true };
    let text = text.unwrap_or_default().to_lowercase();
    let is_inert = |line: &&str| ["#", "echo ", "pip "].iter().any(|it| line.starts_with(it));
    let mut lines = text.lines().map(str::trim_start).filter(|line| !is_inert(line));
    has_ending(path, &OTHERS) || lines.any(starts_training)
}

fn starts_training(line: &str) -> bool {
    let is_trainer = |name: &str| {
        let file = name.rsplit('/').next().unwrap_or(name);
        let is_script = [".py", ".sh", ".slurm", ".sbatch"].iter().any(|end| file.ends_with(end));
        is_script && TRAINER_NAMES.iter().any(|part| file.contains(part))
    };
    let mut names = line.split(|c: char| c.is_whitespace() || "\"'=;".contains(c));
    has_sign_of_training(line)
        || LAUNCHERS.iter().any(|command| line.contains(command))
        || names.any(is_trainer)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric())
}

/// `file` as GitHub knows it: from the root of its repository.
pub(super) fn from_root(file: &str) -> String {
    let below_root = || {
        let real = Path::new(file).canonicalize().ok()?;
        let here = std::env::current_dir().ok()?;
        let root = real.ancestors().find(|above| above.join(".git").exists()).unwrap_or(&here);
        Some(real.strip_prefix(root).ok()?.display().to_string())
    };
    below_root().unwrap_or_else(|| file.to_owned())
}
