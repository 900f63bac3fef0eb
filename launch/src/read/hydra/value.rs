//! What follows the `=` of an override, in Hydra's own grammar.

use crate::read::command::Word;
use crate::read::error::Limit;
use crate::read::settings::Value;

/// A value as a tree.
pub(super) enum Node {
    Plain(Value),
    List(Vec<Node>),
    Table(Vec<(String, Node)>),
}

/// Why Hydra would not take a value.
type Reason = &'static str;

const NEEDS_QUOTES: Reason = "Hydra cannot parse this value; put it in quotes that the shell keeps";

/// Reads `text`, which is the end of `word`.
pub(super) fn parse(word: &Word, text: &str) -> Result<Node, Reason> {
    let unknown_bytes = word.text.len() - word.known().len();
    let mut reader = Reader { word, rest: text.trim_start(), unknown_bytes };
    if reader.rest.is_empty() {
        return Ok(Node::Plain(word.value("")));
    }
    let node = reader.node(0)?;
    match reader.rest.chars().next() {
        None => Ok(node),
        Some(',') => Err("Hydra takes a comma for a sweep; write a list in brackets"),
        Some(_) => Err(NEEDS_QUOTES),
    }
}

struct Reader<'a> {
    word: &'a Word,
    rest: &'a str,
    /// How much of the word's end follows its first unknown part.
    unknown_bytes: usize,
}

impl Reader<'_> {
    /// Takes `sign` and the blanks after it, if it is next.
    fn takes(&mut self, sign: char) -> bool {
        let Some(rest) = self.rest.strip_prefix(sign) else { return false };
        self.rest = rest.trim_start();
        true
    }

    /// Brackets in the source of an unknown part, such as `[ -d /data ]`, make no list.
    fn node(&mut self, depth: usize) -> Result<Node, Reason> {
        let start = self.rest;
        let node = self.written_node(depth)?;
        if start.len() > self.unknown_bytes || matches!(node, Node::Plain(_)) {
            return Ok(node);
        }
        Ok(Node::Plain(self.word.value(start[..start.len() - self.rest.len()].trim_end())))
    }

    fn written_node(&mut self, depth: usize) -> Result<Node, Reason> {
        if depth > Limit::DEPTH.0 {
            return Err("its brackets are nested past the limit");
        }
        if self.takes('[') {
            return Ok(Node::List(self.items(']', |reader| reader.node(depth + 1))?));
        }
        if self.takes('{') {
            let entry = |reader: &mut Self| {
                let (name, _) = reader.text(true)?;
                if !reader.takes(':') {
                    return Err(NEEDS_QUOTES);
                }
                Ok((name, reader.node(depth + 1)?))
            };
            return Ok(Node::Table(self.items('}', entry)?));
        }
        let (text, is_quoted) = self.text(false)?;
        Ok(Node::Plain(match text {
            text if self.rest.len() < self.unknown_bytes => self.word.value(&text),
            text if !is_quoted && text.eq_ignore_ascii_case("null") => Value::Null,
            text => Value::Text(text),
        }))
    }

    fn items<T>(
        &mut self,
        close: char,
        item: impl Fn(&mut Self) -> Result<T, Reason>,
    ) -> Result<Vec<T>, Reason> {
        let mut items = Vec::new();
        while !self.takes(close) {
            if !items.is_empty() && !self.takes(',') {
                return Err(NEEDS_QUOTES);
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// A key or a plain value, and whether it was in quotes.
    fn text(&mut self, is_key: bool) -> Result<(String, bool), Reason> {
        let quote = self.rest.chars().next().filter(|first| ['"', '\''].contains(first));
        let text = match quote {
            Some(quote) => self.quoted(quote)?,
            None => self.bare(is_key)?,
        };
        self.rest = self.rest.trim_start();
        Ok((text, quote.is_some()))
    }

    /// Backslashes escape only before the quote, where each pair of them is one.
    fn quoted(&mut self, quote: char) -> Result<String, Reason> {
        let mut text = String::new();
        self.rest = &self.rest[1..];
        loop {
            let (run, rest) = self.rest.split_once(quote).ok_or("a quote is never closed")?;
            self.rest = rest;
            let backslashes = run.len() - run.trim_end_matches('\\').len();
            text += &run[..run.len() - backslashes.div_ceil(2)];
            if backslashes % 2 == 0 {
                return Ok(text);
            }
            text.push(quote);
        }
    }

    fn bare(&mut self, is_key: bool) -> Result<String, Reason> {
        let is_special = |c: char| "()[]{}=,'\"".contains(c) || c == ':' && is_key;
        let mut text = String::new();
        // The length without blanks at the end, which count only if they are escaped.
        let mut kept = 0;
        while let Some(first) = self.rest.chars().next().filter(|first| !is_special(*first)) {
            let second = self.rest.chars().nth(1);
            let (start, end) = match (first, second) {
                ('\\', Some(escaped)) if "\\()[]{}:=, \t".contains(escaped) => (1, 2),
                ('$', Some('{')) => (0, reference_length(self.rest).ok_or(NEEDS_QUOTES)?),
                _ => (0, first.len_utf8()),
            };
            text += &self.rest[start..end];
            self.rest = &self.rest[end..];
            if !first.is_whitespace() {
                kept = text.len();
            }
        }
        text.truncate(kept);
        match text.as_str() {
            "int" | "float" | "str" | "bool" | "range" | "choice" if self.rest.starts_with('(') => {
                Err("Hydra's functions are not followed; write the value out")
            }
            "" => Err(NEEDS_QUOTES),
            _ => Ok(text),
        }
    }
}

/// The length of the `${…}` that `text` begins with.
fn reference_length(text: &str) -> Option<usize> {
    let mut depth = 0_usize;
    let is_end = |c: char| {
        depth = (depth + usize::from(c == '{')).saturating_sub(usize::from(c == '}'));
        c == '}' && depth == 0
    };
    Some(text.find(is_end)? + 1)
}
