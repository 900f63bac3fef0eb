//! How far a download has come, and a bar that shows it.

use std::io::{self, IsTerminal, Write};

use shardlock_core::Bytes;

/// How far one file's download has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The file's name.
    pub file: &'a str,
    /// What is on disk.
    pub done: Bytes,
    /// Its whole size.
    pub total: Bytes,
}

/// Draws a bar on standard error, or one line per file where that is not a terminal.
pub fn show_progress() -> impl FnMut(Progress<'_>) {
    const WIDTH: u64 = 30;
    let terminal = io::stderr().is_terminal();
    let mut shown = (String::new(), 0);
    move |Progress { file, done, total }| {
        let thousandths = (done * 1000).0.checked_div(total.0).unwrap_or(1000).min(1000);
        let now = (file.to_owned(), if terminal { thousandths } else { 0 });
        if std::mem::replace(&mut shown, now) == shown {
            return;
        }
        let line = if terminal {
            let bar = "=".repeat((thousandths * WIDTH / 1000) as usize);
            let end = if done >= total { "\n" } else { "" };
            format!("\r\x1b[K{file} [{bar:<0$}] {done} of {total}{end}", WIDTH as usize)
        } else {
            format!("downloading {file} ({total})\n")
        };
        // A closed standard error is no reason to stop the download.
        let _ = io::stderr().write_all(line.as_bytes());
    }
}
