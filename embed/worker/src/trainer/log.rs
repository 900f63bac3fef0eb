//! The metrics of a run, as JSON Lines.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::Metrics;
use crate::error::{Result, in_file};

/// What one step did. Step 0 is the evaluation before any training.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// How many steps are done.
    pub step: u64,
    /// The figures of the last. `docs/training.md` describes each.
    #[serde(flatten)]
    pub metrics: Metrics,
}

pub(super) struct Log {
    path: PathBuf,
    file: File,
}

impl Log {
    /// Opens the log in `folder`. When a run resumes, the steps that it will do again are dropped.
    pub(super) fn open(folder: &Path, resumed_at: Option<u64>) -> Result<Self> {
        fs::create_dir_all(folder).map_err(|error| in_file(folder, error))?;
        let path = folder.join("metrics.jsonl");
        let is_kept = |line: &&str| {
            let step = serde_json::from_str(line)
                .ok()
                .and_then(|it: serde_json::Value| it["step"].as_u64());
            line.ends_with('\n') && step.is_some() && step <= resumed_at
        };
        let old = fs::read_to_string(&path).unwrap_or_default();
        let kept: usize = old.split_inclusive('\n').take_while(is_kept).map(str::len).sum();
        let file = OpenOptions::new().create(true).append(true).open(&path);
        let file = file.and_then(|file| file.set_len(kept as u64).map(|()| file));
        Ok(Self { file: file.map_err(|error| in_file(&path, error))?, path })
    }

    pub(super) fn append(&mut self, report: &Report) -> Result<()> {
        let line = serde_json::to_string(report).map_err(|error| in_file(&self.path, error))?;
        self.file.write_all((line + "\n").as_bytes()).map_err(|error| in_file(&self.path, error))
    }
}

/// The most RAM that this process has had, where the system says.
pub(super) fn resident_peak_bytes() -> Option<f64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(kib.trim().trim_end_matches(" kB").parse::<f64>().ok()? * 1024.0)
}
