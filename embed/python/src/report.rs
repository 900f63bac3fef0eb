//! Verdicts on job files, launches and journals, from the reports that the command prints.

use std::ffi::OsString;

use pyo3::prelude::*;
use shardlock::embedded::{self, Reply};

use crate::bad_input;

#[pyclass(module = "shardlock._native", frozen, get_all)]
pub(crate) struct Report {
    verdict: String,
    findings: Vec<Finding>,
    text: String,
    json: String,
}

#[pyclass(module = "shardlock._native", frozen, get_all)]
#[derive(Clone)]
pub(crate) struct Finding {
    rule: &'static str,
    message: String,
    transition: String,
    step: u64,
}

impl From<Reply> for Report {
    fn from(Reply { verdict, findings, text, json }: Reply) -> Self {
        let findings = findings.into_iter().map(|finding| Finding {
            rule: finding.rule,
            message: finding.message,
            transition: finding.transition,
            step: finding.step,
        });
        Self { verdict: verdict.to_string(), findings: findings.collect(), text, json }
    }
}

#[pyfunction]
pub(crate) fn check(py: Python<'_>, input: OsString, flags: Vec<OsString>) -> PyResult<Report> {
    py.detach(|| embedded::check(input, flags)).map(Report::from).map_err(bad_input)
}

#[pyfunction]
pub(crate) fn plan(py: Python<'_>, input: OsString, flags: Vec<OsString>) -> PyResult<Report> {
    py.detach(|| embedded::plan(input, flags)).map(Report::from).map_err(bad_input)
}

#[pyfunction]
pub(crate) fn replay(py: Python<'_>, input: OsString, flags: Vec<OsString>) -> PyResult<Report> {
    py.detach(|| embedded::replay(input, flags)).map(Report::from).map_err(bad_input)
}

#[pyfunction]
pub(crate) fn explore(py: Python<'_>, input: OsString, flags: Vec<OsString>) -> PyResult<Report> {
    py.detach(|| embedded::explore(input, flags)).map(Report::from).map_err(bad_input)
}
