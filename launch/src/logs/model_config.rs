//! The model's `config.json`, which verl and ms-swift print once they have read it.

use std::sync::Arc;

use super::line::Line;

/// Counted with other processes' lines.
const LINES_MAX: usize = 5_000;
const BYTES_MAX: usize = 256 << 10;

/// A config that is being read: `Qwen2Config {`, indented lines of JSON, and `}`.
pub(super) struct ModelConfig {
    text: String,
    line: usize,
    process: String,
    lines_seen: usize,
    is_closed: bool,
}

impl ModelConfig {
    pub(super) fn begin(line: &Line<'_>) -> Option<Self> {
        line.text.trim_end().ends_with("Config {").then(|| Self {
            text: "{\n".to_owned(),
            line: line.number,
            process: line.process_and_body().0.to_owned(),
            lines_seen: 0,
            is_closed: false,
        })
    }

    pub(super) fn take(&mut self, line: &Line<'_>) {
        self.lines_seen += 1;
        let (process, body) = line.process_and_body();
        if process != self.process {
            return;
        }
        self.is_closed = body.trim_end() == "}";
        // A path is no part of the architecture, and may be a URL with a password.
        if self.is_closed || body.starts_with("  ") && !body.contains("_name_or_path") {
            self.text += body;
            self.text.push('\n');
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.is_closed || self.lines_seen > LINES_MAX || self.text.len() > BYTES_MAX
    }

    /// The text and its first line, if it is whole.
    pub(super) fn into_text(self) -> Option<(Arc<str>, usize)> {
        self.is_closed.then(|| (self.text.into(), self.line))
    }
}
