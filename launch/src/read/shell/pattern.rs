//! The patterns of `case`, `[[ == ]]` and `${name#pattern}`.

use std::cell::Cell;

use super::expand::Piece;
use super::state::{Mark, Truth};
use super::{Result, Shell};
use crate::read::error::Limit;

enum Atom {
    Star,
    /// One character within these ranges or, if negated, outside them.
    Class {
        ranges: Vec<(char, char)>,
        negated: bool,
    },
}

pub(super) struct Pattern {
    atoms: Vec<Atom>,
    /// The characters that it is written with, each of which a character of text is compared with.
    length: usize,
    /// The comparisons so far. Past [`Limit::WORK`] it stops matching, and its caller must fail.
    operations: Cell<usize>,
}

impl Shell {
    /// The pattern that `word` spells, or why only a run could tell.
    pub(super) fn pattern(&mut self, word: &str) -> Result<std::result::Result<Pattern, Mark>> {
        let mut characters = Vec::new();
        for piece in self.pieces(word, false)? {
            let special = matches!(piece, Piece::Bare(_) | Piece::Value { quoted: false, .. });
            let text = self.settled(piece.text());
            if let Some(doubt) = Mark::first_in(&text) {
                return Ok(Err(doubt));
            }
            if special && (text.contains('(') || text.contains("[:")) {
                return Ok(Err(self.doubt(word)));
            }
            characters.extend(text.chars().map(|character| (character, special)));
        }
        Limit::FORMULA.check(characters.len(), &self.at)?;
        Ok(Ok(Pattern::new(&characters)))
    }

    pub(super) fn matches(&mut self, subject: &str, word: &str) -> Result<Truth> {
        let subject = self.settled(subject);
        self.spend(subject.len())?;
        Ok(match (self.pattern(word)?, Mark::first_in(&subject)) {
            (Ok(pattern), _) if matches!(pattern.atoms.as_slice(), [Atom::Star]) => Truth::Yes,
            (Err(doubt), _) | (_, Some(doubt)) => Truth::Maybe(doubt),
            (Ok(pattern), None) => {
                let matches = pattern.matches(&subject);
                self.count_work(pattern.operations())?;
                matches.into()
            }
        })
    }
}

impl Pattern {
    /// Each character comes with whether it may be special.
    fn new(mut characters: &[(char, bool)]) -> Self {
        let length = characters.len();
        let mut atoms = Vec::new();
        while let Some((&first, rest)) = characters.split_first() {
            let close = || rest.iter().skip(1).position(|&next| next == (']', true));
            characters = rest;
            atoms.push(match first {
                ('*', true) => Atom::Star,
                ('?', true) => Atom::Class { ranges: Vec::new(), negated: true },
                ('[', true) if close().is_some() => {
                    let (inside, after) = rest.split_at(close().unwrap_or(0) + 1);
                    characters = after.get(1..).unwrap_or_default();
                    class(inside)
                }
                (plain, _) => Atom::Class { ranges: vec![(plain, plain)], negated: false },
            });
        }
        Self { atoms, length, operations: Cell::new(0) }
    }

    pub(super) fn operations(&self) -> usize {
        self.operations.get()
    }

    /// The lengths of the beginnings of `text` that match, shortest first.
    fn prefixes(&self, text: &str) -> Vec<usize> {
        let mut lengths = Vec::new();
        // Which atoms the match can have reached, with one more entry for the end.
        let mut reached = vec![false; self.atoms.len() + 1];
        reached[0] = true;
        for (offset, character) in text.char_indices().chain([(text.len(), '\0')]) {
            self.operations.set(self.operations().saturating_add(self.length + 1));
            if self.operations() > Limit::WORK.0 {
                break;
            }
            let mut next = vec![false; reached.len()];
            for (index, atom) in self.atoms.iter().enumerate() {
                match atom {
                    _ if !reached[index] => {}
                    Atom::Star => {
                        reached[index + 1] = true;
                        next[index] = true;
                    }
                    Atom::Class { ranges, negated } => {
                        let within = ranges.iter().any(|&(a, z)| (a..=z).contains(&character));
                        next[index + 1] |= within != *negated;
                    }
                }
            }
            lengths.extend(reached[self.atoms.len()].then_some(offset));
            reached = next;
            if !reached.contains(&true) {
                break;
            }
        }
        lengths
    }

    fn matches(&self, text: &str) -> bool {
        self.prefixes(text).last() == Some(&text.len())
    }

    /// Where the ends of `text` that match begin, longest first.
    fn suffixes(&self, text: &str) -> Vec<usize> {
        let starts = text.char_indices().map(|(offset, _)| offset).chain([text.len()]);
        starts.filter(|&start| self.matches(&text[start..])).collect()
    }

    pub(super) fn starts(&self, text: &str) -> bool {
        !self.prefixes(text).is_empty()
    }

    pub(super) fn ends(&self, text: &str) -> bool {
        !self.suffixes(text).is_empty()
    }

    pub(super) fn trim_start<'a>(&self, text: &'a str, longest: bool) -> &'a str {
        let lengths = self.prefixes(text);
        let length = if longest { lengths.last() } else { lengths.first() };
        length.map_or(text, |&length| &text[length..])
    }

    pub(super) fn trim_end<'a>(&self, text: &'a str, longest: bool) -> &'a str {
        let starts = self.suffixes(text);
        let start = if longest { starts.first() } else { starts.last() };
        start.map_or(text, |&start| &text[..start])
    }

    pub(super) fn replace(&self, mut text: &str, with: &str, mut times: usize) -> String {
        let mut replaced = String::new();
        while let Some(first) = text.chars().next().filter(|_| times > 0) {
            let rest = self.trim_start(text, true);
            if rest.len() < text.len() {
                replaced += with;
                text = rest;
                times -= 1;
            } else {
                replaced.push(first);
                text = &text[first.len_utf8()..];
            }
        }
        replaced + text
    }
}

fn class(inside: &[(char, bool)]) -> Atom {
    let (negated, mut rest) = match inside {
        [('!' | '^', _), rest @ ..] => (true, rest),
        _ => (false, inside),
    };
    let mut ranges = Vec::new();
    loop {
        let (range, after) = match rest {
            [(first, _), ('-', _), (last, _), after @ ..] => ((*first, *last), after),
            [(only, _), after @ ..] => ((*only, *only), after),
            [] => return Atom::Class { ranges, negated },
        };
        ranges.push(range);
        rest = after;
    }
}
