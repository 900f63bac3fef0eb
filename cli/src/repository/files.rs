//! The files under some paths that may be launches or jobs.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use ignore::WalkBuilder;
use shardlock_job::text::read_text;
use shardlock_launch::read::is_launch;

use crate::output::BadInput;

const SCRIPTS: [&str; 4] = ["sh", "bash", "slurm", "sbatch"];
const OTHERS: [&str; 6] = ["py", "ipynb", "yaml", "yml", "json", "toml"];
/// Files with such an ending in one run.
const FILES_MAX: usize = 100_000;
/// A longer file is data.
const SEARCHED_BYTES_MAX: u64 = 16 << 20;

pub(super) struct Input {
    pub path: PathBuf,
    /// It was given by name, and not found in a folder.
    pub is_named: bool,
}

/// Each file once, in order. In a folder, hidden files and those that git ignores are left out.
pub(super) fn find(paths: &[PathBuf]) -> Result<Vec<Input>, BadInput> {
    let mut inputs = Vec::new();
    for path in paths {
        if path.is_file() {
            inputs.push(Input { path: path.clone(), is_named: true });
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
                inputs.push(Input { path, is_named: false });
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

pub(super) fn is_completed_by_scripts(path: &Path) -> bool {
    has_ending(path, &OTHERS)
}

/// Whether the text has a job file's tables, or names a framework. A file that cannot be opened may.
pub(super) fn may_be_ours(path: &Path) -> bool {
    let text = match read_text(path, SEARCHED_BYTES_MAX) {
        Ok(text) => text.unwrap_or_default().to_lowercase(),
        Err(_) => return true,
    };
    if is_job(path) {
        return ["[cluster", "[models", "cluster.gpus", "gpu_memory"]
            .iter()
            .any(|it| text.contains(it));
    }
    let signs = ["verl", "trl", "swift", "trinity", "easyr1", "grpo", "rlhf", "ppo", "shardlock"];
    text.split(|c: char| !c.is_ascii_alphanumeric()).any(|word| signs.contains(&word))
}
