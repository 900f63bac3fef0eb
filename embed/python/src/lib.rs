//! The native half of the `shardlock` Python package.
//!
//! It passes text and byte counts to the Rust crates and knows nothing of PyTorch.
//! `shardlock/_native.pyi` declares what is here.

mod job;
mod kept;
mod machine;
mod report;
mod simulator;

use std::fmt::Display;

use pyo3::prelude::*;
use shardlock_core::{Names, Transition, Violation};

pyo3::import_exception!(shardlock.errors, InputError);

/// A rule, its message and its advice.
type Refusal = (&'static str, String, &'static str);

fn bad_input(error: impl Display) -> PyErr {
    InputError::new_err(error.to_string())
}

fn parse(names: &Names, text: &str) -> PyResult<Transition> {
    names.parse(text).map_err(|error| bad_input(format_args!("`{text}`: {error}")))
}

fn refusal(names: &Names, violation: Violation) -> Refusal {
    (violation.rule.name(), names.show(&violation).to_string(), violation.rule.advice())
}

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;
    use shardlock_core::Bytes;
    use shardlock_core::journal::{Record, Replay};
    use shardlock_job::file::Memory;
    use shardlock_model::memory::Floor;

    use super::bad_input;
    #[pymodule_export]
    use super::kept::{Gpu, Memory as KeptMemory};
    #[pymodule_export]
    use super::report::{Finding, Report, check, explore, plan, replay};
    #[pymodule_export]
    use super::{machine::Machine, simulator::Simulator};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const LAG_MAX: u8 = shardlock_core::limits::LAG_MAX;

    #[pyfunction]
    fn run(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| shardlock::run(arguments))
    }

    /// The transitions that a guard has witnessed, from the bytes of its journal.
    #[pyfunction]
    fn witnessed(journal: &[u8]) -> PyResult<Vec<String>> {
        let mut replay = Replay::new(journal).map_err(bad_input)?;
        let mut transitions = Vec::new();
        while let Some(replayed) = replay.next() {
            if let Record::Witness(transition) = replayed.map_err(bad_input)?.record {
                transitions.push(replay.names().show(&transition).to_string());
            }
        }
        Ok(transitions)
    }

    #[pyfunction]
    fn parse_size(text: &str) -> PyResult<u64> {
        Ok(text.parse::<Memory>().map_err(bad_input)?.0.0)
    }

    #[pyfunction]
    fn show_size(bytes: u64) -> String {
        Bytes(bytes).to_string()
    }

    #[pyfunction]
    fn process_floor(ranks: u32) -> u64 {
        Floor::process(ranks).high.0
    }
}
