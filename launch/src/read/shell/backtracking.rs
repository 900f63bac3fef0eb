//! Upper bounds on the work of the shell parser, worked out before it is called.
//!
//! The parser cannot be interrupted, and it backtracks: it may read what is inside a construct once
//! for each of its rules that begins that way. So each character costs the product of the rereads
//! of all constructs that are open around it. In `${a[$(b)]}`, for example, `b` costs
//! 2 x 32 x 2 = 128, and twenty such levels cost more than any limit.
//!
//! A construct counts as closed only where no reading of the quotes could leave it open. An odd
//! quote or bracket therefore makes the bound too high, and never too low.

use brush_parser::Token;

/// `${…}` and `$(…)` are tried as expansions, and then as text.
const EXPANSION_REREADS: usize = 2;
/// After other text inside double quotes, an expansion is first read as a look-ahead.
const LOOK_AHEAD_REREADS: usize = 2;
/// `(…)` is tried as a pattern, as a subshell and as text.
const PARENTHESIS_REREADS: usize = 3;
/// The index in `${name[…]}` is read again by each form of `${…}`.
const PARAMETER_INDEX_REREADS: usize = 32;
/// The index in `name[…]` is read again by each assignment operator.
const FORMULA_INDEX_REREADS: usize = 13;
/// An item of a `case` is tried with and without its `;;`.
const CASE_REREADS: usize = 2;

/// The constructs that are open, innermost last, and the work so far.
struct Nesting<T> {
    /// Each with the cost of a character inside it.
    open: Vec<(T, usize)>,
    work: usize,
}

impl<T: Copy + PartialEq> Nesting<T> {
    const fn new() -> Self {
        Self { open: Vec::new(), work: 0 }
    }

    fn cost(&self) -> usize {
        self.open.last().map_or(1, |(_, cost)| *cost)
    }

    fn open(&mut self, construct: T, rereads: usize) {
        self.open.push((construct, self.cost().saturating_mul(rereads)));
    }

    /// Closes the innermost construct, if it is this one.
    fn close(&mut self, construct: T) -> bool {
        self.open.pop_if(|(innermost, _)| *innermost == construct).is_some()
    }

    /// Closes `construct` if it is the innermost, and otherwise opens `other` at no cost.
    fn close_or_open(&mut self, construct: T, other: T) {
        if !self.close(construct) {
            self.open(other, 1);
        }
    }

    fn read(&mut self, characters: usize) {
        self.work = self.work.saturating_add(self.cost().saturating_mul(characters));
    }
}

/// The work of parsing one word, in characters read.
pub(super) fn word(text: &str) -> usize {
    /// Stands for a stray closer, which keeps everything around it open.
    const NEVER_CLOSED: char = '\0';
    let mut nesting = Nesting::new();
    let mut previous = ' ';
    let mut before_previous = ' ';
    let mut double_quotes_open = 0;
    // Whether the text since the last `${` could be a parameter's name.
    let mut in_name = false;
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        let in_expansion = nesting.cost() > 1;
        match character {
            '\\' => {
                let escaped = characters.next_if(|next| *next != '\'');
                // Whether a backslash escapes a single quote depends on the quotes around it.
                if escaped.is_none_or(|escaped| escaped == '\\') && characters.peek() == Some(&'\'')
                {
                    nesting.open(NEVER_CLOSED, 1);
                }
            }
            '(' | '{' if previous == '$' && double_quotes_open > 0 && before_previous != '"' => {
                nesting.open(character, EXPANSION_REREADS * LOOK_AHEAD_REREADS);
            }
            '(' | '{' if previous == '$' => nesting.open(character, EXPANSION_REREADS),
            '(' if in_expansion => nesting.open('(', PARENTHESIS_REREADS),
            '[' if in_name => nesting.open('[', PARAMETER_INDEX_REREADS),
            '(' | '{' | '[' => nesting.open(character, 1),
            ')' | '}' | ']' => nesting.close_or_open(opener(character), NEVER_CLOSED),
            '"' => {
                if nesting.close('"') {
                    double_quotes_open -= 1;
                } else {
                    nesting.open('"', 1);
                    double_quotes_open += 1;
                }
            }
            '\'' | '`' => nesting.close_or_open(character, character),
            _ => {}
        }
        in_name = match character {
            '{' => previous == '$',
            _ => in_name && (character.is_alphanumeric() || "_!#".contains(character)),
        };
        before_previous = previous;
        previous = character;
        nesting.read(1);
    }
    nesting.work
}

const fn opener(closer: char) -> char {
    match closer {
        ')' => '(',
        '}' => '{',
        _ => '[',
    }
}

/// The work of parsing a formula, in characters read. An operand that fails is tried again for
/// each operator before it.
pub(super) fn formula(text: &str) -> usize {
    let mut nesting = Nesting::new();
    // For each open construct, the operators that came before it.
    let mut outer_operators = Vec::new();
    let mut operators = 0;
    for character in text.chars() {
        match character {
            '(' | '[' | '?' => {
                let own = if character == '[' { FORMULA_INDEX_REREADS } else { 1 };
                nesting.open(character, own * (operators + 1));
                outer_operators.push(std::mem::take(&mut operators));
            }
            ')' | ']' => {
                while nesting.close('?') {
                    outer_operators.pop();
                }
                if nesting.close(opener(character)) {
                    operators = outer_operators.pop().unwrap_or(0);
                }
            }
            _ if character.is_ascii_punctuation() && character != '_' => operators += 1,
            _ => {}
        }
        nesting.read(1);
    }
    nesting.work
}

/// The work of parsing a script's tokens, in bytes read.
pub(super) fn program(tokens: &[Token]) -> usize {
    let mut nesting = Nesting::new();
    let text = |position: usize| tokens.get(position).map_or("", Token::to_str);
    for (position, token) in tokens.iter().enumerate() {
        match (token, token.to_str()) {
            (Token::Operator(..), "(") => nesting.open("(", PARENTHESIS_REREADS),
            // Inside a `case`, this ends a pattern and closes nothing.
            (Token::Operator(..), ")") => {
                nesting.close("(");
            }
            (_, "case") => {
                let mut after_subject = (position + 2..).map(text);
                if after_subject.find(|word| *word != "\n") == Some("in") {
                    nesting.open("case", CASE_REREADS);
                }
            }
            (_, "esac") => {
                let before = text(position.saturating_sub(1));
                let ends_command = ["\n", ";", ";;", ";&", ";;&", "&"].contains(&before);
                if ends_command && text(position + 1) != "|" {
                    nesting.close("case");
                }
            }
            _ => {}
        }
        nesting.read(token.to_str().len().max(1));
    }
    nesting.work
}
