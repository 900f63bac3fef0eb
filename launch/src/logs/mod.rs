//! Reads a trainer's console log, as Ray, torchrun and progress bars leave it.
//!
//! A log is read once, as a stream. `stream` finds the lines that have one of a few phrases, and
//! `scanner` gives each to the file that reads that kind of line. What they find makes a
//! [`LoggedRun`]. No line is kept as it was written, since any may hold a credential.

mod commands;
mod dump;
mod failure;
mod hardware;
mod line;
mod literal;
mod metrics;
mod model_config;
mod run;
mod scanner;
mod settings;
mod stream;
mod tracebacks;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use encoding_rs_io::DecodeReaderBytesBuilder;

pub(crate) use self::failure::Failure;
pub use self::failure::FailureKind;
pub use self::run::LoggedRun;
use self::scanner::{PHRASES, Scanner};
pub(crate) use self::settings::{Account, sift};
use crate::read::{LaunchError, Origin};

/// How much of a file is read to tell whether it is a log. No launch or job file is longer.
const SAMPLE_BYTES: u64 = 4 << 20;

/// How the files of gzip, zstd, xz, bzip2 and zip begin.
const ARCHIVES: [&[u8]; 5] = [b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh", b"PK\x03\x04"];

/// Whether the file is a log. It goes by the ending, and without a telling one by the text.
pub fn is_log(path: &Path) -> bool {
    let ending = path.extension().map(|ending| ending.to_string_lossy().to_lowercase());
    match ending.as_deref() {
        Some("log" | "out" | "err" | "stdout" | "stderr") => true,
        Some("gz" | "zst" | "xz" | "bz2") => is_log(&path.with_extension("")),
        Some("toml" | "sh" | "bash" | "slurm" | "sbatch" | "yaml" | "yml" | "json") => false,
        Some("py" | "ipynb") => false,
        // Only a plain file can be read twice.
        _ => path.is_file() && reads_like_log(path).unwrap_or(false),
    }
}

fn reads_like_log(path: &Path) -> io::Result<bool> {
    let file = File::open(path)?;
    let is_long = file.metadata()?.len() > SAMPLE_BYTES;
    let mut source = BufReader::new(file);
    if source.fill_buf()?.starts_with(b"#!") {
        return Ok(false);
    }
    if is_long {
        return Ok(true);
    }
    let (run, runs) = scan(source, "".into(), None)?;
    Ok(runs > 1 || run.is_some_and(|run| run.is_telling()))
}

impl LoggedRun {
    /// Reads the run with the `number` from 1 in the log at `path`, or else its last run.
    pub fn read(path: &Path, number: Option<usize>) -> Result<Self, LaunchError> {
        let name: Arc<str> = path.to_string_lossy().into();
        match File::open(path) {
            Ok(file) => Self::from_reader(file, &name, number),
            Err(error) => Err(unreadable(&name, format!("cannot be read: {error}"))),
        }
    }

    /// The same for any stream, which reports call `name`.
    pub fn from_reader(
        mut source: impl Read,
        name: &str,
        number: Option<usize>,
    ) -> Result<Self, LaunchError> {
        let failed = |error: io::Error| unreadable(name, format!("cannot be read: {error}"));
        let mut beginning = Vec::new();
        source.by_ref().take(64).read_to_end(&mut beginning).map_err(failed)?;
        if beginning.is_empty() {
            return Err(unreadable(name, "the file is empty".into()));
        }
        if ARCHIVES.iter().any(|archive| beginning.starts_with(archive)) {
            let reason = "is compressed; unpack it, or give it as --log <(zcat FILE)";
            return Err(unreadable(name, reason.into()));
        }
        let is_wide = beginning.iter().filter(|byte| **byte == 0).count() > 16;
        match scan(beginning.as_slice().chain(source), name.into(), number).map_err(failed)? {
            (Some(run), _) if run.is_telling() || run.failure.is_some() => Ok(run),
            (Some(_), _) if is_wide => {
                let reason =
                    "is not a text file, or is UTF-16 with no byte-order mark; save it as UTF-8";
                Err(unreadable(name, reason.into()))
            }
            (Some(_), _) => {
                let reason = "has no settings, steps or memory errors of verl, ms-swift or TRL; give \
                              the trainer's whole output, with its standard error";
                Err(unreadable(name, reason.into()))
            }
            (None, runs) => Err(unreadable(name, format!("--run must be from 1 to {runs}"))),
        }
    }
}

fn scan(
    source: impl Read,
    name: Arc<str>,
    number: Option<usize>,
) -> io::Result<(Option<LoggedRun>, usize)> {
    let phrases = PHRASES.as_ref().map_err(io::Error::other)?;
    let mut scanner = Scanner::new(phrases, name, number);
    // UTF-16 with a byte-order mark becomes UTF-8, and any other bytes pass as they are.
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source);
    stream::scan(text, &phrases.searcher, &mut scanner)?;
    Ok(scanner.finish())
}

fn unreadable(name: &str, reason: String) -> LaunchError {
    LaunchError::Unreadable { at: Origin::File { path: name.into(), line: 0 }, reason }
}
