//! Text files, as people save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::Value;
use shardlock_job::source::{Source, SourceError, show_progress};
use shardlock_job::text::plain;

use crate::error::{Error, Result, in_file};

/// The longest text that is read. Data sets are held in memory.
const BYTES_MAX: u64 = 1 << 30;

/// Reads UTF-8, or UTF-16 with the byte-order mark that PowerShell writes, with every line ending as `\n`.
///
/// Unlike the reader of job files, it refuses a byte that is not valid: a replacement character in
/// a prompt would be trained on without a sign.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let file = File::open(path).map_err(|error| in_file(path, error))?;
    let mut bytes = Vec::new();
    let is_too_long = file.metadata().is_ok_and(|it| it.len() > BYTES_MAX)
        || file.take(BYTES_MAX + 1).read_to_end(&mut bytes).map_err(|it| in_file(path, it))? as u64
            > BYTES_MAX;
    if is_too_long {
        return Err(in_file(path, "it is larger than 1 GiB; use a part of it"));
    }
    let (text, _, has_invalid_bytes) = encoding_rs::UTF_8.decode(&bytes);
    let text = plain(&text);
    // UTF-16 with no byte-order mark is valid UTF-8, with a NUL beside each ASCII letter.
    let fault = text.find(|c| c == '\0' || has_invalid_bytes && c == char::REPLACEMENT_CHARACTER);
    if let Some(at) = fault {
        let line = Some(text[..at].split('\n').count());
        let problem = "this line is not UTF-8; save the file as UTF-8".to_owned();
        return Err(Error::File { path: path.to_owned(), line, problem });
    }
    Ok(text)
}

pub(crate) fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_str(&read_text(path)?).map_err(|error| in_file(path, error))
}

/// One of a model's files, downloaded if need be, unless the model has no such file.
pub(crate) fn optional(source: &Source, name: &str) -> Result<Option<std::path::PathBuf>> {
    match source.file(name, &mut show_progress()) {
        Err(SourceError::MissingFile { .. } | SourceError::Offline { .. }) => Ok(None),
        found => Ok(Some(found?)),
    }
}
