//! The flags that say what becomes of a verdict: its exit status, and its page.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;

use clap::builder::{PathBufValueParser, TypedValueParser};
use shardlock_check::Verdict;

use super::html::DOCTYPE;
use crate::output::{BadInput, printable};

#[derive(clap::Args)]
pub(crate) struct ReportArgs {
    /// Exit with 1 when the verdict is at-risk
    #[arg(long)]
    strict: bool,
    /// Also write the report as one self-contained page
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(page_path))]
    html: Option<PathBuf>,
}

impl ReportArgs {
    pub(crate) fn is_failure(&self, verdict: Verdict) -> bool {
        verdict > if self.strict { Verdict::Ok } else { Verdict::AtRisk }
    }

    /// Unknown keys leave as much open as a verdict of `at-risk` does.
    pub(crate) fn is_launch_failure(&self, verdict: Verdict, unknown_keys: &[String]) -> bool {
        self.is_failure(verdict) || self.strict && !unknown_keys.is_empty()
    }

    pub(crate) fn is_strict(&self) -> bool {
        self.strict
    }

    /// Makes and writes the page, if one was asked for.
    pub(crate) fn write_page(
        &self,
        page: impl FnOnce() -> Result<String, BadInput>,
    ) -> Result<(), BadInput> {
        let Some(path) = &self.html else { return Ok(()) };
        fs::write(path, printable(&page()?)).map_err(|error| {
            BadInput::unwritable(path, &error).help("give --html a file in a folder that exists")
        })
    }
}

/// `--html job.toml` is a slip that would overwrite the input, so a page replaces only a page.
fn page_path(path: PathBuf) -> Result<PathBuf, &'static str> {
    let has_contents = fs::metadata(&path).is_ok_and(|it| it.is_file() && it.len() > 0);
    let is_page = || {
        let mut opening = [0; DOCTYPE.len()];
        let read = File::open(&path).and_then(|mut file| file.read_exact(&mut opening));
        read.is_ok() && opening == DOCTYPE.as_bytes()
            || path.extension().is_some_and(|end| end.eq_ignore_ascii_case("html"))
    };
    if has_contents && !is_page() {
        return Err("this file would be overwritten; name one for the page, such as report.html");
    }
    Ok(path)
}
