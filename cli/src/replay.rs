//! `shardlock replay`

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use shardlock_check::Recording;
use shardlock_check::report::RecordedRun;
use shardlock_core::{Bytes, DecodeError};

use crate::output::{Answer, BadInput, Outcome};
use crate::report::{ReportArgs, html, measured, text};

/// About forty million transitions.
const JOURNAL_BYTES_MAX: Bytes = Bytes::gib(1);

const EXAMPLES: &str = "\
Examples, from a checkout:
  shardlock rehearse examples/smollm2-ppo.toml --steps 1 --journals run
  shardlock replay run --html run.html
  shardlock replay run/rank-0.journal --json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// A rank's journal, several of one run, or a folder of them
    #[arg(value_name = "JOURNAL", required = true)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    report: ReportArgs,
}

pub(crate) fn run(args: &Args) -> Outcome {
    let mut paths = Vec::new();
    for path in &args.paths {
        paths.extend(journals_at(path)?);
    }
    let run = read_run(&paths)?;
    // One journal is read again, so that only one is in memory at a time.
    let shown = &paths[run.shown()];
    let bytes = read(shown)?;
    let checked = run.check(&bytes)?;
    let view = checked.view();
    let verdict = view.report.verdict;
    let summary = &checked.summary;
    let measurements = checked.measured.as_ref();
    let page = || {
        let table = measurements.map_or(String::new(), measured::html);
        let about = vec![("Journal", shown.display().to_string())];
        let extras = html::Extras { about, more: table, ..html::Extras::default() };
        Ok(html::page(&view, &checked.moments, "as the ledger has it", &extras))
    };
    args.report.write_page(page)?;
    let table = measurements.map_or(String::new(), measured::text);
    let lead = if view.open_fact.is_some() { text::lead(&view) } else { String::new() };
    let text = lead + &text::details_with(&view, &table) + &text::verdict_line(verdict, summary);
    let report = checked.to_report();
    let answer = Answer::new(text, &report, args.report.is_failure(verdict))?;
    Ok(answer.with_verdict(verdict, report.job.findings))
}

fn read_run(paths: &[PathBuf]) -> Result<RecordedRun, BadInput> {
    let mut journals: Vec<(String, Recording)> = Vec::new();
    for path in paths {
        let recording = read_recording(path)?;
        let path = path.display().to_string();
        if let Some((first_path, first)) = journals.first()
            && !first.is_of_same_job(&recording)
            && !(first.is_observed() && recording.is_observed())
        {
            let message = format!("{first_path} and {path} have different models or GPUs");
            return Err(BadInput::new(message).help("give the journals of one run"));
        }
        journals.push((path, recording));
    }
    RecordedRun::new(journals).ok_or_else(|| BadInput::new("no journal is given"))
}

fn read_recording(path: &Path) -> Result<Recording, BadInput> {
    let bytes = read(path)?;
    Recording::read(&bytes).map_err(|error| {
        let bad = BadInput::new(format!("{}: {error}", path.display()));
        match error {
            DecodeError::WrongKind { .. } if !bytes.is_empty() => {
                bad.help("`shardlock rehearse JOB --journals FOLDER` writes some")
            }
            DecodeError::UnknownVersion { .. } => bad,
            _ => bad.help("its opening is damaged, so none of it can be read; leave it out"),
        }
    })
}

/// A file, or a folder's journals with `rank-2` before `rank-10`.
fn journals_at(path: &Path) -> Result<Vec<PathBuf>, BadInput> {
    let Ok(entries) = fs::read_dir(path) else { return Ok(vec![path.to_owned()]) };
    let mut paths: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|end| end == "journal"));
    paths.sort_by_key(|path| (path.as_os_str().len(), path.clone()));
    if paths.is_empty() {
        let message = format!("{} holds no `.journal` file", path.display());
        return Err(BadInput::new(message).help("name the journals themselves"));
    }
    Ok(paths)
}

fn read(path: &Path) -> Result<Vec<u8>, BadInput> {
    let unreadable = |error| BadInput::new(format!("cannot read {}: {error}", path.display()));
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() || metadata.len() > JOURNAL_BYTES_MAX.0 {
        return Err(BadInput::new(format!(
            "{} is not a plain file of at most {JOURNAL_BYTES_MAX}",
            path.display()
        )));
    }
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(metadata.len()).read_to_end(&mut bytes))
        .map_err(unreadable)?;
    Ok(bytes)
}
