//! Python's `repr` and `pprint` of nested values, flattened to dotted keys a line at a time.

/// Far above any configuration. What lies beyond these is left out.
const ENTRIES_MAX: usize = 10_000;
const TEXT_BYTES_MAX: usize = 1_024;
const DEPTH_MAX: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Token {
    /// A bracket, or a class's name with its bracket.
    Open,
    Close,
    Comma,
    /// `:` or `=`
    Assign,
    Quoted(String),
    /// `None`, a number or a name.
    Bare(String),
}

/// One value.
#[derive(Clone)]
pub(super) struct Entry {
    pub key: String,
    /// `None` for Python's `None`, and for an empty list or dictionary.
    pub value: Option<String>,
    pub line: usize,
}

/// The tokens of `text`, up to a string that does not end.
pub(super) fn tokens(mut text: &str) -> Vec<Token> {
    let mut tokens = Vec::new();
    while tokens.len() < 4 * ENTRIES_MAX
        && let Some((token, rest)) = first_token(text.trim_start())
    {
        tokens.push(token);
        text = rest;
    }
    tokens
}

fn first_token(text: &str) -> Option<(Token, &str)> {
    let mut characters = text.chars();
    let first = characters.next()?;
    let rest = characters.as_str();
    Some(match first {
        '{' | '[' | '(' => (Token::Open, rest),
        '}' | ']' | ')' => (Token::Close, rest),
        ',' => (Token::Comma, rest),
        ':' | '=' => (Token::Assign, rest),
        '\'' | '"' => quoted(rest, first)?,
        // An enum is written as `<Name.MEMBER: 'value'>`.
        '<' => {
            let (inside, rest) = rest.split_once('>')?;
            (Token::Quoted(clipped(inside.split('\'').nth(1).unwrap_or(inside))), rest)
        }
        _ => {
            let end = text.find(|c: char| c.is_whitespace() || "{[()]},:='\"".contains(c));
            let (word, rest) = text.split_at(end.unwrap_or(text.len()));
            match rest.strip_prefix('(') {
                Some(inside) => (Token::Open, inside),
                None => (Token::Bare(clipped(word)), rest),
            }
        }
    })
}

fn quoted(text: &str, quote: char) -> Option<(Token, &str)> {
    let mut content = String::new();
    let mut characters = text.chars();
    loop {
        match characters.next()? {
            '\\' => content.push(characters.next()?),
            end if end == quote => {
                return Some((Token::Quoted(clipped(&content)), characters.as_str()));
            }
            other => content.push(other),
        }
    }
}

pub(super) fn clipped(text: &str) -> String {
    text.chars().take(TEXT_BYTES_MAX).collect()
}

/// A value that is being read. Its outermost bracket is taken to be open from the start.
#[derive(Clone)]
pub(super) struct Literal {
    /// The open brackets, outermost first.
    open: Vec<Bracket>,
    /// A value that no comma or bracket has ended yet. In a log that is cut there, it is not whole.
    pending: Option<Token>,
    pub entries: Vec<Entry>,
}

#[derive(Clone, Default)]
struct Bracket {
    /// The key of the bracket itself, with a dot.
    prefix: String,
    /// The key and the line of the item that is being read.
    key: Option<(String, usize)>,
    items: usize,
}

impl Bracket {
    /// Begins the next item. One that has no key goes by its position.
    fn next_item(&mut self, line: usize) -> (String, usize) {
        let (key, line) = self.key.take().unwrap_or_else(|| (self.items.to_string(), line));
        self.items += 1;
        (clipped(&format!("{}{key}", self.prefix)), line)
    }
}

impl Literal {
    pub(super) fn new() -> Self {
        Self { open: vec![Bracket::default()], pending: None, entries: Vec::new() }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.open.is_empty()
    }

    /// Reads on, and ignores whatever follows the outermost bracket's end.
    pub(super) fn feed(&mut self, tokens: Vec<Token>, line: usize) {
        for token in tokens {
            let depth = self.open.len();
            let Some(bracket) = self.open.last_mut().filter(|_| depth <= DEPTH_MAX) else { return };
            match (token, self.pending.take()) {
                (Token::Open, _) => {
                    let (key, _) = bracket.next_item(line);
                    self.open.push(Bracket { prefix: key + ".", ..Bracket::default() });
                }
                (Token::Assign, Some(Token::Quoted(key) | Token::Bare(key))) => {
                    bracket.key = Some((key, line));
                }
                (Token::Assign, _) => {}
                (Token::Comma, value) => self.end_item(value, line),
                (Token::Close, value) => {
                    self.end_item(value, line);
                    if let Some(empty) = self.open.pop().filter(|closed| closed.items == 0) {
                        self.add(empty.prefix.trim_end_matches('.').to_owned(), None, line);
                    }
                }
                // pprint breaks a long string into several.
                (Token::Quoted(more), Some(Token::Quoted(begun))) => {
                    self.pending = Some(Token::Quoted(clipped(&(begun + &more))));
                }
                (value, _) => self.pending = Some(value),
            }
        }
    }

    fn end_item(&mut self, value: Option<Token>, line: usize) {
        let value = match value {
            Some(Token::Bare(word)) if word == "None" => None,
            Some(Token::Bare(text) | Token::Quoted(text)) => Some(text),
            _ => return,
        };
        if let Some((key, line)) = self.open.last_mut().map(|bracket| bracket.next_item(line)) {
            self.add(key, value, line);
        }
    }

    fn add(&mut self, key: String, value: Option<String>, line: usize) {
        if self.entries.len() < ENTRIES_MAX && !key.is_empty() {
            self.entries.push(Entry { key, value, line });
        }
    }
}
