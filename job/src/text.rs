//! Text as people save it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Reads a file of at most `bytes_max`, or gives `None` for a longer one.
///
/// It is UTF-8, unless a byte-order mark says that it is the UTF-16 that PowerShell and Notepad
/// write. No size or key is spelt outside ASCII, so a byte that is not valid becomes U+FFFD.
pub fn read_text(path: &Path, bytes_max: u64) -> io::Result<Option<String>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(bytes_max.saturating_add(1)).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > bytes_max {
        return Ok(None);
    }
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    Ok(Some(text.into_owned()))
}

/// `text` with Unix line ends, and without a byte-order mark or padding at its end.
pub fn plain(text: &str) -> String {
    let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\u{1a}', '\0']);
    text.replace("\r\n", "\n").replace('\r', "\n")
}
