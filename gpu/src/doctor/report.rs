//! What `doctor` found, as text to paste and as data.

use std::fmt;

use serde::{Deserialize, Serialize};
use shardlock_core::Bytes;

use crate::conformance::Outcome;
use crate::device::Backend;

pub(super) const PLAIN_UPLOAD: &str = "plain pinned copy to the card";
pub(super) const PLAIN_DOWNLOAD: &str = "plain pinned copy to the host";

/// The result of [`examine`](super::examine).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The version of shardlock.
    pub version: String,
    /// The backend that was examined.
    pub backend: Backend,
    /// Why that one.
    pub reason: String,
    /// The marker of the driver double. With it, no figure says anything about a GPU.
    pub double: Option<String>,
    /// The newest CUDA that the driver supports.
    pub cuda: Option<String>,
    /// NCCL's version, or why there is none.
    pub nccl: Option<String>,
    /// How much memory each timing worked on.
    pub sample_bytes: Bytes,
    /// Each GPU alone.
    pub cards: Vec<Section>,
    /// Ranks together.
    pub groups: Vec<Section>,
}

/// The checks and timings of one GPU or group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Section {
    /// What was examined.
    pub title: String,
    /// How each check went.
    pub checks: Vec<Outcome>,
    /// How fast each kind of work ran.
    pub rates: Vec<Rate>,
}

/// The median speed of one kind of work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rate {
    /// The work. Programs find a rate by this, so it keeps its released words, with "card" for GPU.
    pub name: String,
    /// Its speed.
    pub bytes_per_second: u64,
    /// That speed as a fraction of a plain copy's along the same path.
    pub of_plain_copy: Option<f64>,
}

impl Report {
    /// Whether every check passed.
    pub fn passed(&self) -> bool {
        self.sections().flat_map(|section| &section.checks).all(|check| check.failure.is_none())
    }

    /// Bytes per second to the GPU and to the host, on the slowest link. Only real GPUs have one.
    pub fn link(&self) -> Option<(u64, u64)> {
        let slowest = |name| {
            let rates = self.cards.iter().flat_map(|card| &card.rates);
            rates.filter(|rate| rate.name == name).map(|rate| rate.bytes_per_second).min()
        };
        let is_real = self.backend == Backend::Cuda && self.double.is_none();
        slowest(PLAIN_UPLOAD).zip(slowest(PLAIN_DOWNLOAD)).filter(|_| is_real)
    }

    fn sections(&self) -> impl Iterator<Item = &Section> {
        self.cards.iter().chain(&self.groups)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "shardlock {} doctor", self.version)?;
        match &self.cuda {
            Some(cuda) => writeln!(f, "backend  cuda, on a driver for CUDA {cuda}")?,
            None => writeln!(f, "backend  host: {}", self.reason)?,
        }
        if let Some(nccl) = &self.nccl {
            writeln!(f, "nccl     {nccl}")?;
        }
        if let Some(marker) = &self.double {
            writeln!(f, "note     {marker}")?;
        }
        writeln!(f, "timings  medians, on {}", self.sample_bytes)?;
        for section in self.sections() {
            write!(f, "\n{section}")?;
        }
        writeln!(f, "\n{}", if self.passed() { "all checks passed" } else { "SOME CHECKS FAILED" })
    }
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let passed = self.checks.iter().filter(|check| check.failure.is_none()).count();
        writeln!(f, "{}\n  {passed} of {} checks passed", self.title, self.checks.len())?;
        for Outcome { name, failure } in &self.checks {
            if let Some(failure) = failure {
                writeln!(f, "  FAILED {name}: {failure}")?;
            }
        }
        for Rate { name, bytes_per_second, of_plain_copy } in &self.rates {
            let name = name.replace("the card", "the GPU");
            write!(f, "  {name:<30}{:>8.1} GB/s", *bytes_per_second as f64 / 1e9)?;
            if let Some(it) = of_plain_copy {
                write!(f, "{:>5.0}% of plain", it * 100.0)?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
