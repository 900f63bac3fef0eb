//! `test`, `[` and `[[`.

use brush_parser::ast::{
    BinaryPredicate as Binary, ExtendedTestExpr as Test, UnaryPredicate as Unary,
};

use super::expand::Piece;
use super::state::{Mark, Truth};
use super::{Result, Shell};

impl Shell {
    pub(super) fn test(&mut self, words: &[&str]) -> Result<Truth> {
        for (operator, join) in [("-o", Truth::or as fn(_, _) -> _), ("-a", Truth::and)] {
            let position = words.iter().skip(1).position(|word| *word == operator);
            if let Some((left, [_, right @ ..])) = position.map(|index| words.split_at(index + 1)) {
                return self.nested(|shell| Ok(join(shell.test(left)?, shell.test(right)?)));
            }
        }
        Ok(match words {
            [] => Truth::No,
            [text] | ["-n", text] => self.is_filled(text),
            ["-z", text] => self.is_filled(text).not(),
            ["-v", name] => self.state.scalar(name).is_some().into(),
            [left, operator, right] if !["!", "("].contains(left) => {
                self.compare(left, operator, right)
            }
            ["!", rest @ ..] => self.nested(|shell| shell.test(rest))?.not(),
            ["(", inner @ .., ")"] => self.nested(|shell| shell.test(inner))?,
            [_, path] => self.exists(path),
            _ => Truth::Maybe(self.doubt(&format!("[ {} ]", words.join(" ")))),
        })
    }

    pub(super) fn extended_test(&mut self, test: &Test) -> Result<Truth> {
        self.nested(|shell| match test {
            Test::And(left, right) => {
                Ok(shell.extended_test(left)?.and(shell.extended_test(right)?))
            }
            Test::Or(left, right) => Ok(shell.extended_test(left)?.or(shell.extended_test(right)?)),
            Test::Not(inner) => Ok(shell.extended_test(inner)?.not()),
            Test::Parenthesized(inner) => shell.extended_test(inner),
            Test::UnaryTest(predicate, word) => {
                let operator = match predicate {
                    Unary::StringHasNonZeroLength => "-n",
                    Unary::StringHasZeroLength => "-z",
                    Unary::ShellVariableIsSetAndAssigned => "-v",
                    _ => "-e",
                };
                let text = shell.string(&word.value)?;
                shell.test(&[operator, &text])
            }
            Test::BinaryTest(predicate, left, right) => {
                let left = shell.string(&left.value)?;
                shell.extended_compare(&left, predicate, &right.value)
            }
        })
    }

    fn extended_compare(&mut self, left: &str, predicate: &Binary, word: &str) -> Result<Truth> {
        let operator = match predicate {
            Binary::StringExactlyMatchesPattern => return self.matches(left, word),
            Binary::StringDoesNotExactlyMatchPattern => return Ok(self.matches(left, word)?.not()),
            Binary::StringContainsSubstring => return self.matches(left, &format!("*{word}*")),
            Binary::StringMatchesRegex => return self.matches_regex(left, word),
            Binary::ArithmeticEqualTo => "==",
            Binary::ArithmeticNotEqualTo => "!=",
            Binary::ArithmeticLessThan => "<",
            Binary::ArithmeticLessThanOrEqualTo => "<=",
            Binary::ArithmeticGreaterThan => ">",
            Binary::ArithmeticGreaterThanOrEqualTo => ">=",
            _ => return Ok(Truth::Maybe(self.doubt(&format!("[[ {left} {predicate} {word} ]]")))),
        };
        let right = self.string(word)?;
        let [left, right] = [left, &right].map(|side| match self.settled(side) {
            empty if empty.is_empty() => "0".to_owned(),
            formula => formula,
        });
        let holds = self.calculate(&format!("({left}) {operator} ({right})"))?;
        Ok(holds.map_or_else(Truth::Maybe, |holds| (holds != 0).into()))
    }

    fn matches_regex(&mut self, subject: &str, word: &str) -> Result<Truth> {
        let piece = |piece: &Piece| match piece {
            Piece::Bare(_) | Piece::Value { quoted: false, .. } => piece.text().to_owned(),
            _ => regex_lite::escape(piece.text()),
        };
        let source: String = self.pieces(word, false)?.iter().map(piece).collect();
        let subject = self.settled(subject);
        self.spend(subject.len().saturating_mul(source.len()))?;
        let regex = regex_lite::RegexBuilder::new(&source).size_limit(1 << 16).build();
        let (holds, groups) = match (regex, Mark::first_in(&subject).or(Mark::first_in(&source))) {
            (Ok(regex), None) => {
                let found = regex.captures(&subject);
                let groups = found.iter().flat_map(|found| found.iter());
                let texts = groups.map(|group| group.map_or("", |group| group.as_str()).to_owned());
                (found.is_some().into(), texts.collect())
            }
            (_, doubt) => {
                let doubt =
                    doubt.unwrap_or_else(|| self.doubt(&format!("[[ {subject} =~ {word} ]]")));
                (Truth::Maybe(doubt), vec![doubt.text(); 10])
            }
        };
        self.state.variables.remove("BASH_REMATCH");
        for group in groups {
            self.spend(group.len())?;
            let field = self.field(group);
            self.state.variable("BASH_REMATCH").push(field);
        }
        Ok(holds)
    }

    pub(super) fn is_filled(&mut self, text: &str) -> Truth {
        let text = self.settled(text);
        match Mark::first_in(&text) {
            Some(doubt) if text.chars().all(|c| Mark::of(c).is_some()) => Truth::Maybe(doubt),
            _ => (!text.is_empty()).into(),
        }
    }

    fn compare(&mut self, left: &str, operator: &str, right: &str) -> Truth {
        let left = self.settled(left);
        let right = self.settled(right);
        if let Some(doubt) = Mark::first_in(&left).or(Mark::first_in(&right)) {
            return Truth::Maybe(doubt);
        }
        let numbers = left.trim().parse::<i64>().ok().zip(right.trim().parse::<i64>().ok());
        let numeric = |holds: fn(&i64, &i64) -> bool| numbers.is_some_and(|(a, b)| holds(&a, &b));
        Truth::from(match operator {
            "=" | "==" => left == right,
            "!=" => left != right,
            "-eq" => numeric(i64::eq),
            "-ne" => numeric(i64::ne),
            "-lt" => numeric(i64::lt),
            "-le" => numeric(i64::le),
            "-gt" => numeric(i64::gt),
            "-ge" => numeric(i64::ge),
            _ => return Truth::Maybe(self.doubt(&format!("[ {left} {operator} {right} ]"))),
        })
    }

    /// A file that is missing here may well be on the cluster.
    fn exists(&mut self, path: &str) -> Truth {
        let path = self.settled(path);
        match self.probe_device(&[&self.shown(&path)]) {
            Some(present) => present.into(),
            None if path.is_empty() => Truth::No,
            None if self.companions.has(&path) => Truth::Yes,
            None => Truth::Maybe(self.doubt(&format!("[ -e {path} ]"))),
        }
    }
}
