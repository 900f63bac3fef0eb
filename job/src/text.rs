//! Text as people save it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Reads UTF-8, or the UTF-16 that PowerShell and Notepad write; `None` past `bytes_max`.
///
/// No size or key is spelt outside ASCII, so stray bytes of another encoding are let through.
pub fn read_text(path: &Path, bytes_max: u64) -> io::Result<Option<String>> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(bytes_max + 1).read_to_end(&mut bytes)? as u64 > bytes_max {
        return Ok(None);
    }
    let unit: fn([u8; 2]) -> u16 = match bytes.first_chunk() {
        Some([0xff, 0xfe] | [1..=255, 0]) => u16::from_le_bytes,
        Some([0xfe, 0xff] | [0, 1..=255]) => u16::from_be_bytes,
        _ => return Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
    };
    let units: Vec<u16> = bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
    Ok(Some(String::from_utf16_lossy(&units)))
}

/// `text` with Unix line ends, and without a byte-order mark or padding at its end.
pub fn plain(text: &str) -> String {
    let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\u{1a}', '\0']);
    text.replace("\r\n", "\n").replace('\r', "\n")
}
