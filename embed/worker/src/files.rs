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

/// Reads UTF-8, or the UTF-16 that PowerShell writes, with every line ending as `\n`.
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
    let wide = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
        String::from_utf16(&units).map_err(|_| in_file(path, "it is damaged; save it as UTF-8"))
    };
    let text = match bytes.first_chunk() {
        Some([0xff, 0xfe] | [1..=255, 0]) => wide(u16::from_le_bytes)?,
        Some([0xfe, 0xff] | [0, 1..=255]) => wide(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = Some(valid.split(|&byte| byte == b'\n').count());
            let problem = "this line is not UTF-8; save the file as UTF-8".to_owned();
            Error::File { path: path.to_owned(), line, problem }
        })?,
    };
    Ok(plain(&text))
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
