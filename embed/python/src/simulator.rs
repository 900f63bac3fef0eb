//! The many-rank simulator, on the job of a job file.

use std::path::PathBuf;

use pyo3::exceptions::PyAssertionError;
use pyo3::prelude::*;
use shardlock_core::Transition;
use shardlock_job::file::Document;
use shardlock_job::{End, Job, suggest};
use shardlock_simulator::{self as simulator, Error, Faults};

use crate::{Refusal, bad_input, parse, refusal};

pyo3::import_exception!(shardlock.errors, Fault);

#[pyclass(module = "shardlock._native")]
pub(crate) struct Simulator(simulator::Simulator);

#[pymethods]
impl Simulator {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, overrides: Vec<String>, seed: u64) -> PyResult<Self> {
        let mut document = Document::read(&path).map_err(bad_input)?;
        for assignment in overrides {
            document.set(assignment);
        }
        let job = py.detach(|| Job::read(&document)).map_err(bad_input)?;
        let spec = job.spec(End::Low).clone();
        simulator::Simulator::new(spec, job.names, seed).map(Self).map_err(bad_input)
    }

    fn set_faults(&mut self, chances: Vec<(String, f64)>) -> PyResult<()> {
        let mut faults = Faults::NONE;
        for (name, chance) in chances {
            if !(0.0..=1.0).contains(&chance) {
                return Err(bad_input(format_args!("the chance of `{name}` must be from 0 to 1")));
            }
            faults = faults.with(fault(&name)?, chance);
        }
        self.0.set_faults(faults);
        Ok(())
    }

    fn inject(&mut self, name: &str, rank: u32) -> PyResult<()> {
        fault(name).map(|fault| self.0.inject(fault, rank))
    }

    fn run(&mut self, text: &str) -> PyResult<Option<Refusal>> {
        let outcome = self.0.run(parse(self.0.names(), text)?);
        self.translate(outcome)
    }

    fn run_each(&mut self, programs: Vec<Vec<String>>) -> PyResult<Option<Refusal>> {
        let read = |texts: &Vec<String>| texts.iter().map(|t| parse(self.0.names(), t)).collect();
        let programs: Vec<Vec<Transition>> = programs.iter().map(read).collect::<PyResult<_>>()?;
        let outcome =
            self.0.run_each(|rank| programs.get(rank as usize).cloned().unwrap_or_default());
        self.translate(outcome)
    }

    fn restart(&mut self) -> PyResult<()> {
        self.0.restart().map_err(bad_input)
    }

    fn ranks(&self) -> u32 {
        self.0.ranks()
    }

    fn holdings(&self) -> Vec<(String, u64)> {
        let machine = self.0.machine();
        let held = machine.spec().each_pool().flat_map(|(pool, _)| machine.gpu_holdings(pool));
        held.map(|held| (self.0.names().show(&held.holder).to_string(), held.bytes.0)).collect()
    }

    fn journal(&self, rank: u32) -> Option<&[u8]> {
        self.0.journal(rank)
    }
}

impl Simulator {
    fn translate(&self, outcome: Result<(), Error>) -> PyResult<Option<Refusal>> {
        match outcome {
            Ok(()) => Ok(None),
            Err(Error::Refused { violation, .. }) => Ok(Some(refusal(self.0.names(), violation))),
            Err(Error::Fault { rank, fault }) => Err(Fault::new_err((fault.name(), rank))),
            Err(Error::Absent { rank }) => Err(Fault::new_err(("absent-rank", rank))),
            Err(other) => Err(PyAssertionError::new_err(other.to_string())),
        }
    }
}

fn fault(name: &str) -> PyResult<simulator::Fault> {
    let known = || suggest(name, simulator::Fault::ALL.iter().map(|fault| fault.name()));
    let unknown = || bad_input(format_args!("`{name}` is not a fault; {}", known()));
    simulator::Fault::from_name(name).ok_or_else(unknown)
}
