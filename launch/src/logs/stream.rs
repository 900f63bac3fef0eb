//! Finds the few lines of a log that matter, in constant memory.

use std::borrow::Cow;
use std::io::{self, Read};

use aho_corasick::AhoCorasick;
use memchr::{memchr, memchr_iter, memchr2, memmem, memrchr2};

/// A longer line is taken in pieces of this size.
const PIECE_BYTES: usize = 1 << 20;

/// The pieces of a line overlap by this much, so that a message which one cuts is whole in the next.
const OVERLAP_BYTES: usize = 64 << 10;

const NO_BREAK_SPACE: &str = "\u{a0}";

/// What takes a log's lines.
pub(super) trait Sink {
    /// Whether the next line is wanted even if it has none of the phrases.
    fn wants_every_line(&self) -> bool;

    /// Takes the text between two line feeds or carriage returns. `number` counts from 1.
    /// A line that `is_cut` has no end.
    fn take(&mut self, text: &[u8], number: usize, is_cut: bool);
}

/// Gives `sink` each line of `source` that has one of `phrases`.
pub(super) fn scan(
    mut source: impl Read,
    phrases: &AhoCorasick,
    sink: &mut impl Sink,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(PIECE_BYTES);
    let mut counter: Option<LineCounter> = None;
    loop {
        let room = PIECE_BYTES - buffer.len();
        let is_last = source.by_ref().take(room as u64).read_to_end(&mut buffer)? < room;
        let counter = counter.get_or_insert_with(|| LineCounter::for_text(&buffer));
        let (end, used) = match memrchr2(b'\n', b'\r', &buffer) {
            _ if is_last => (buffer.len(), buffer.len()),
            Some(last_break) => (last_break + 1, last_break + 1),
            None => (PIECE_BYTES, PIECE_BYTES - OVERLAP_BYTES),
        };
        scan_lines(&with_plain_spaces(&buffer[..end]), phrases, counter, sink);
        if is_last {
            return Ok(());
        }
        buffer.drain(..used);
    }
}

/// A log that was copied from a web page has spaces that do not break.
fn with_plain_spaces(text: &[u8]) -> Cow<'_, [u8]> {
    let mut plain = Vec::new();
    let mut copied = 0;
    for at in memmem::find_iter(text, NO_BREAK_SPACE) {
        plain.extend_from_slice(&text[copied..at]);
        plain.push(b' ');
        copied = at + NO_BREAK_SPACE.len();
    }
    if copied == 0 {
        return text.into();
    }
    plain.extend_from_slice(&text[copied..]);
    plain.into()
}

fn scan_lines(
    mut rest: &[u8],
    phrases: &AhoCorasick,
    counter: &mut LineCounter,
    sink: &mut impl Sink,
) {
    while !rest.is_empty() {
        let found = if sink.wants_every_line() {
            Some(0)
        } else {
            phrases.find(rest).map(|phrase| phrase.start())
        };
        let Some(found) = found else { break };
        let start = memrchr2(b'\n', b'\r', &rest[..found]).map_or(0, |before| before + 1);
        let end = memchr2(b'\n', b'\r', &rest[found..]).map_or(rest.len(), |after| found + after);
        counter.pass(&rest[..start]);
        sink.take(&rest[start..end], counter.number, end == rest.len());
        let next = rest.len().min(end + 1);
        counter.pass(&rest[end..next]);
        rest = &rest[next..];
    }
    counter.pass(rest);
}

/// Numbers lines as an editor does, to which a progress bar's carriage returns begin no line.
struct LineCounter {
    line_end: u8,
    number: usize,
}

impl LineCounter {
    fn for_text(beginning: &[u8]) -> Self {
        let has_only_returns = memchr(b'\n', beginning).is_none() && beginning.contains(&b'\r');
        Self { line_end: if has_only_returns { b'\r' } else { b'\n' }, number: 1 }
    }

    fn pass(&mut self, text: &[u8]) {
        self.number = self.number.saturating_add(memchr_iter(self.line_end, text).count());
    }
}
