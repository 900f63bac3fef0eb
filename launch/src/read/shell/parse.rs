//! The shell parser, behind the checks that keep it within its stack and its share of work.

use brush_parser::word::WordPiece;
use brush_parser::{ParseError, ParserOptions, SourceInfo, Token, TokenizerError, ast};

use super::backtracking;
use super::work::Work;
use crate::read::error::{LaunchError, Limit, Origin};

/// Parses `text`, whose first line is at `start`.
pub(super) fn program(
    text: &str,
    start: &Origin,
    work: &mut Work,
) -> Result<ast::Program, LaunchError> {
    let at = |line: usize| match start {
        Origin::File { path, line: first } => Origin::at(path, (first + line).saturating_sub(1)),
        other => other.clone(),
    };
    within_limits(text, &at)?;
    let options = ParserOptions::default();
    // The blank line ends a last command that trails off in a backslash, as the shell would.
    let text = with_here_strings(text) + "\n";
    let tokens = brush_parser::uncached_tokenize_str(&text, &options.tokenizer_options()).map_err(
        |error| match error {
            TokenizerError::UnterminatedSingleQuote(open)
            | TokenizerError::UnterminatedDoubleQuote(open)
            | TokenizerError::UnterminatedBackquote(open) => {
                LaunchError::malformed(&at(open.line), "a quote opened here is never closed")
            }
            other => LaunchError::malformed(start, other),
        },
    )?;
    if let Some(number) = oversized_descriptor(&tokens) {
        let reason = format!("`{}` is not a file descriptor", number.to_str());
        return Err(LaunchError::malformed(&at(number.location().start.line), reason));
    }
    let tokens = with_breaks(tokens);
    work.add(backtracking::program(&tokens), start)?;
    brush_parser::parse_tokens(&tokens, &options, &SourceInfo::default()).map_err(|error| {
        match error {
            ParseError::ParsingNearToken(token) => {
                let number = token.location().start.line;
                let line = text.lines().nth(number.saturating_sub(1)).unwrap_or_default();
                let reason = match placeholder(line) {
                    Some(name) => format!("`<{name}>` is a placeholder; write its value"),
                    None => format!("shell syntax error near `{}`", token.to_str().escape_debug()),
                };
                LaunchError::malformed(&at(number), reason)
            }
            _ => LaunchError::malformed(
                &at(text.trim_end().lines().count()),
                "the script ends inside a block; a `fi`, `done`, `esac` or bracket is missing",
            ),
        }
    })
}

fn placeholder(line: &str) -> Option<&str> {
    let (name, _) = line.split_once('<')?.1.split_once('>')?;
    name.starts_with(char::is_alphabetic).then_some(name)
}

pub(super) fn word(
    text: &str,
    at: &Origin,
    work: &mut Work,
) -> Result<Vec<WordPiece>, LaunchError> {
    if !text.contains(['$', '`', '\'', '"', '\\', '~']) {
        return Ok(vec![WordPiece::Text(text.to_owned())]);
    }
    within_limits(text, &|_| at.clone())?;
    work.add(backtracking::word(text), at)?;
    let pieces = brush_parser::word::parse(text, &ParserOptions::default())
        .map_err(|_| LaunchError::malformed(at, format!("`{text}` is not a shell word")))?;
    Ok(pieces.into_iter().map(|piece| piece.piece).collect())
}

/// `None` where the shell would report an error and carry on.
pub(super) fn formula(
    text: &str,
    at: &Origin,
    work: &mut Work,
) -> Result<Option<ast::ArithmeticExpr>, LaunchError> {
    Limit::FORMULA.check(text.len(), at)?;
    within_limits(text, &|_| at.clone())?;
    work.add(backtracking::formula(text), at)?;
    Ok(brush_parser::arithmetic::parse(text.trim()).ok())
}

/// The parser recurses once per construct, so their number and their depth are bounded.
/// Quotes can hide the depth from this scan, but not the count, which is what sizes the stack.
fn within_limits(text: &str, at: &dyn Fn(usize) -> Origin) -> Result<(), LaunchError> {
    let mut depth = 0_usize;
    let mut constructs = 0;
    for (line, number) in text.lines().zip(1..) {
        let here = at(number);
        let blocks = ["if", "for", "while", "until", "case"];
        constructs += line.matches(['(', '{', '[', '!']).count();
        constructs +=
            line.split(|c: char| !c.is_alphabetic()).filter(|w| blocks.contains(w)).count();
        Limit::CONSTRUCTS.check(constructs, &here)?;
        if line.trim_start().starts_with('#') {
            continue;
        }
        for character in line.chars() {
            match character {
                '(' | '{' => depth += 1,
                ')' | '}' => depth = depth.saturating_sub(1),
                _ => continue,
            }
            Limit::BRACKETS.check(depth, &here)?;
        }
    }
    Ok(())
}

/// The tokenizer loses its way in a here-document inside `$(…)`, so each becomes a here-string.
/// The lines after it keep their numbers.
fn with_here_strings(text: &str) -> String {
    let mut kept = String::new();
    let mut lines = text.lines();
    while let Some(line) = lines.next() {
        let Some((command, word, rest)) = embedded_document(line) else {
            kept.extend([line, "\n"]);
            continue;
        };
        let tag = word.trim_matches(['\'', '"']);
        let body =
            lines.by_ref().take_while(|line| line.trim() != tag).collect::<Vec<_>>().join("\n");
        let quoted = if tag == word {
            format!("\"{}\"", body.replace('"', "\\\""))
        } else {
            format!("'{}'", body.replace('\'', r#"'"'"'"#))
        };
        kept.extend([command, "<<<", &quoted, " ", rest, "\n\n\n"]);
    }
    kept
}

/// What comes before `<<`, the tag, and what follows, on a line that leaves a `$(` open.
fn embedded_document(line: &str) -> Option<(&str, &str, &str)> {
    let (command, rest) = line.split_once("<<")?;
    let rest = rest.trim_start_matches(['-', ' ']);
    let (word, rest) = rest.split_once(' ').unwrap_or((rest, ""));
    let is_open = command.contains("$(") && line.matches('(').count() > line.matches(')').count();
    let is_tag = word.trim_matches(['\'', '"']).starts_with(char::is_alphabetic);
    (is_open && is_tag && !line.trim_start().starts_with('#')).then_some((command, word, rest))
}

/// The parser takes `esac )` for a pattern and `( (` for arithmetic, so a line break parts them.
fn with_breaks(tokens: Vec<Token>) -> Vec<Token> {
    let mut parted: Vec<Token> = Vec::with_capacity(tokens.len());
    for token in tokens {
        let misleads = parted.last().is_some_and(|last| match (last.to_str(), token.to_str()) {
            ("esac", ")") => true,
            ("(", "(") => {
                last.location().end.index < token.location().start.index
                    && parted.iter().rev().nth(1).is_none_or(|before| before.to_str() != "(")
            }
            _ => false,
        });
        parted.extend(misleads.then(|| Token::Operator("\n".into(), token.location().clone())));
        parted.push(token);
    }
    parted
}

/// The parser panics on a number before `>` that does not fit its type.
fn oversized_descriptor(tokens: &[Token]) -> Option<&Token> {
    tokens.windows(2).find_map(|pair| match pair {
        [number @ Token::Word(digits, before), Token::Operator(operator, after)]
            if operator.starts_with(['<', '>'])
                && before.end.index == after.start.index
                && digits.bytes().all(|byte| byte.is_ascii_digit())
                && digits.parse::<i32>().is_err() =>
        {
            Some(number)
        }
        _ => None,
    })
}
