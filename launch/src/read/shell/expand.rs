//! From a word as written to the arguments that it stands for.

use brush_parser::word::WordPiece;

use super::state::{Field, Mark};
use super::tools::has_leading_zero;
use super::{Result, Shell, parse, work};

/// A run of expanded text.
pub(super) enum Piece {
    /// Written without quotes: never split, but special in a pattern.
    Bare(String),
    Quoted(String),
    /// An expansion, which is split into words unless it is quoted.
    Value {
        field: Field,
        quoted: bool,
    },
    /// The gap between two items of `"$@"` or of an array.
    Gap,
}

impl Piece {
    pub(super) fn text(&self) -> &str {
        match self {
            Self::Bare(text)
            | Self::Quoted(text)
            | Self::Value { field: Field { text, .. }, .. } => text,
            Self::Gap => " ",
        }
    }
}

impl Shell {
    /// The value of a word where it is not split, as in an assignment.
    pub(super) fn string(&mut self, word: &str) -> Result<String> {
        Ok(self.pieces(word, false)?.iter().map(Piece::text).collect())
    }

    pub(super) fn here_document(&mut self, body: &str) -> Result<String> {
        self.string(&format!("\"{}\"", body.replace('"', "\\\"")))
    }

    pub(super) fn separators(&self) -> String {
        self.state.scalar("IFS").map_or(" \t\n", |field| &field.text).to_owned()
    }

    /// The arguments that a word stands for. One that begins with a variable's text keeps the
    /// place where that text was written.
    pub(super) fn fields(&mut self, word: &str) -> Result<Vec<Field>> {
        if let Some(items) = self.braced(word) {
            self.spend(items.len() * 16)?;
            return Ok(items.into_iter().map(|item| self.field(item)).collect());
        }
        let separators = self.separators();
        self.count_work(work::to_copy(&separators))?;
        let mut fields = Vec::new();
        let mut open = None::<Field>;
        let pieces = self.pieces(word, false)?;
        let is_followed = !has_brace_expansion(&pieces);
        for piece in pieces {
            match piece {
                Piece::Gap => fields.extend(open.take()),
                Piece::Bare(text) if text.is_empty() => {}
                Piece::Bare(text) | Piece::Quoted(text) => append(&mut open, self.field(text)),
                Piece::Value { field, quoted: true } => append(&mut open, field),
                Piece::Value { field, quoted: false } => {
                    self.count_work(field.text.len().saturating_mul(work::to_copy(&separators)))?;
                    split(&field, &separators, &mut open, &mut fields);
                }
            }
        }
        fields.extend(open);
        if !is_followed {
            let doubt = self.doubt(word);
            for field in &mut fields {
                field.text.push(doubt.0);
            }
        }
        self.spend(fields.len() * 16)?;
        Ok(fields)
    }

    pub(super) fn pieces(&mut self, word: &str, quoted: bool) -> Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        for piece in parse::word(word, &self.at, &mut self.work)? {
            self.expand(&piece, quoted, &mut pieces)?;
        }
        Ok(pieces)
    }

    fn expand(&mut self, piece: &WordPiece, quoted: bool, into: &mut Vec<Piece>) -> Result<()> {
        let piece = match piece {
            WordPiece::Text(text) if quoted => Piece::Quoted(text.replace("\\\n", "")),
            WordPiece::Text(text) => Piece::Bare(text.clone()),
            WordPiece::SingleQuotedText(text) => Piece::Quoted(text.clone()),
            WordPiece::AnsiCQuotedText(text) => {
                Piece::Quoted(text.replace("\\n", "\n").replace("\\t", "\t"))
            }
            WordPiece::EscapeSequence(text) if text == "\\\n" => return Ok(()),
            WordPiece::EscapeSequence(text) => Piece::Quoted(text.chars().skip(1).collect()),
            WordPiece::TildePrefix(user) => Piece::Quoted(format!("~{user}")),
            WordPiece::DoubleQuotedSequence(inner)
            | WordPiece::GettextDoubleQuotedSequence(inner) => {
                into.extend(inner.is_empty().then(|| Piece::Quoted(String::new())));
                for piece in inner {
                    self.expand(&piece.piece, true, into)?;
                }
                return Ok(());
            }
            WordPiece::ParameterExpansion(expression) => {
                let pieces = self.nested(|shell| shell.parameter(expression, quoted))?;
                self.spend(pieces.iter().map(|piece| piece.text().len() + 8).sum())?;
                into.extend(pieces);
                return Ok(());
            }
            WordPiece::CommandSubstitution(text)
            | WordPiece::BackquotedCommandSubstitution(text) => {
                let output = self.substitute(text)?;
                Piece::Value { field: self.field(output), quoted }
            }
            WordPiece::ArithmeticExpression(formula) => {
                let formula = self.nested(|shell| shell.string(&formula.value))?;
                Piece::Quoted(self.calculate(&formula)?.map_or_else(Mark::text, |n| n.to_string()))
            }
        };
        self.spend(piece.text().len())?;
        into.push(piece);
        Ok(())
    }

    fn substitute(&mut self, command: &str) -> Result<String> {
        self.substitutions += 1;
        let known_before = self.causes.len();
        let output = self.subshell(|shell| shell.run_inline(command))?;
        let output = output.trim_end_matches('\n');
        // Name the whole substitution, not the last stage of its pipeline.
        let is_whole = |mark: &Mark| mark.index() >= known_before && mark.text() == output;
        Ok(match Mark::first_in(output).filter(is_whole).and_then(|mark| self.cause(mark)) {
            Some(cause) if !cause.unset => self.doubt(&format!("$({})", command.trim())).text(),
            _ => output.to_owned(),
        })
    }

    /// The items of a whole word such as `{1..4}` or `{4,8}`.
    fn braced(&mut self, word: &str) -> Option<Vec<String>> {
        let inside = word.strip_prefix('{')?.strip_suffix('}')?;
        let is_list = inside.contains(',') && !inside.contains(['$', '`', '\'', '"', '\\', '{']);
        if is_list {
            return Some(inside.split(',').map(String::from).collect());
        }
        let range: Vec<&str> = inside.split("..").collect();
        let (first, last, step) = match *range.as_slice() {
            [first, last] => (first, last, "1"),
            [first, last, step] => (first, last, step),
            _ => return None,
        };
        // Unlike `seq`, braces count down by themselves, and pad to the width of `01`.
        if has_leading_zero(first) || has_leading_zero(last) {
            return None;
        }
        self.sequence(&[first, step, last]).filter(|items| !items.is_empty())
    }
}

/// Whether the shell would make several words of these pieces, as it does of `a.{b,c}=1`.
fn has_brace_expansion(pieces: &[Piece]) -> bool {
    let bare = pieces.iter().map(|piece| match piece {
        Piece::Bare(text) => text.as_str(),
        _ => "_",
    });
    let bare: String = bare.collect();
    let inside = bare.split_once('{').and_then(|(_, rest)| rest.rsplit_once('}'));
    inside.is_some_and(|(inside, _)| inside.contains(',') || inside.contains(".."))
}

/// Splits `value` into the word that is `open` and those after it. Blanks run together, but each
/// other separator ends a word of its own, so `1,,3` has an empty one.
fn split(value: &Field, separators: &str, open: &mut Option<Field>, fields: &mut Vec<Field>) {
    let word = |text: &str| Field { text: text.into(), at: value.at.clone() };
    let is_separator = |c: char| separators.contains(c);
    let mut was_ended_by_blank = false;
    for run in value.text.split_inclusive(is_separator) {
        let text = run.trim_end_matches(is_separator);
        if !text.is_empty() {
            append(open, word(text));
        }
        let Some(separator) = run.chars().next_back().filter(|&c| is_separator(c)) else { break };
        if let Some(ended) = open.take() {
            fields.push(ended);
            was_ended_by_blank = separator.is_whitespace();
        } else if !separator.is_whitespace() {
            if !was_ended_by_blank {
                fields.push(word(""));
            }
            was_ended_by_blank = false;
        }
    }
}

fn append(open: &mut Option<Field>, field: Field) {
    match open {
        Some(open) => open.text += &field.text,
        None => *open = Some(field),
    }
}
