//! The whole configuration, which a framework prints as it starts.

use super::line::Line;
use super::literal::{Literal, Token, clipped, tokens};

/// A configuration that has not ended after this many lines, other processes' included, is cut short.
const LINES_MAX: usize = 20_000;

/// A printed configuration, as far as it has been read.
#[derive(Clone)]
pub(super) struct Dump {
    pub literal: Literal,
    /// Its first line.
    pub line: usize,
    /// The process that prints it. Other processes' lines come in between.
    process: String,
    layout: Layout,
    lines_seen: usize,
}

#[derive(Clone, Copy)]
enum Layout {
    /// A dictionary, by `pprint`.
    Indented,
    /// Transformers' arguments: a `key=value,` on each line, with no quotes around a string.
    Arguments,
}

impl Dump {
    /// Begins a dictionary at `text`, which is one of its keys.
    pub(super) fn of_dictionary(line: &Line<'_>, text: &str) -> Self {
        Self::new(line, text, Layout::Indented)
    }

    /// Begins arguments at `text`, which follows their class's bracket. It may hold all of them.
    pub(super) fn of_arguments(line: &Line<'_>, text: &str) -> Self {
        Self::new(line, text, Layout::Arguments)
    }

    fn new(line: &Line<'_>, text: &str, layout: Layout) -> Self {
        let mut literal = Literal::new();
        literal.feed(tokens(text), line.number);
        let process = line.process_and_body().0.to_owned();
        Self { literal, line: line.number, process, layout, lines_seen: 0 }
    }

    pub(super) fn is_being_read(&self) -> bool {
        !self.literal.is_closed() && self.lines_seen < LINES_MAX
    }

    /// Reads no more of it.
    pub(super) fn stop(&mut self) {
        self.lines_seen = LINES_MAX;
    }

    /// Takes `line` if it is a part of the configuration, and says whether it is.
    pub(super) fn take(&mut self, line: &Line<'_>) -> bool {
        self.lines_seen += 1;
        let (process, body) = line.process_and_body();
        let tokens = match self.layout {
            _ if process != self.process => None,
            Layout::Indented => indented_line(body),
            Layout::Arguments => argument_line(body),
        };
        let Some(tokens) = tokens else { return false };
        self.literal.feed(tokens, line.number);
        true
    }
}

/// The tokens of a line that has nothing but literals, unlike a warning of the same process.
fn indented_line(text: &str) -> Option<Vec<Token>> {
    let is_literal = |token: &Token| match token {
        Token::Bare(word) => {
            ["None", "True", "False"].contains(&word.as_str()) || word.parse::<f64>().is_ok()
        }
        _ => true,
    };
    let tokens = text.starts_with([' ', '\'']).then(|| tokens(text))?;
    (!tokens.is_empty() && tokens.iter().all(is_literal)).then_some(tokens)
}

fn argument_line(text: &str) -> Option<Vec<Token>> {
    if text.trim_end() == ")" {
        return Some(vec![Token::Close]);
    }
    let (key, value) = text.trim_end().strip_suffix(',')?.split_once('=')?;
    if !key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        return None;
    }
    let nested = Some(tokens(value)).filter(|tokens| is_bracketed(tokens));
    let mut line = vec![Token::Bare(clipped(key)), Token::Assign];
    line.extend(nested.unwrap_or_else(|| vec![Token::Bare(clipped(value))]));
    line.push(Token::Comma);
    Some(line)
}

/// Whether `tokens` are one list or dictionary, and not a prompt that has brackets in it.
fn is_bracketed(tokens: &[Token]) -> bool {
    let mut depth = 0_usize;
    for (position, token) in tokens.iter().enumerate() {
        match token {
            Token::Open => depth += 1,
            Token::Close => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth == 0 {
            return position > 0 && position + 1 == tokens.len();
        }
    }
    false
}
