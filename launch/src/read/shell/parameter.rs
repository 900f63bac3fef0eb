//! `$name` and every form of `${…}`.

use brush_parser::word::{Parameter, ParameterExpr as Expr, ParameterTestType};
use brush_parser::word::{SpecialParameter as Special, SubstringMatchKind};

use super::expand::Piece;
use super::pattern::Pattern;
use super::state::{Field, Mark, Truth};
use super::{Result, Shell};
use crate::read::error::{Limit, Unknown};

/// Set in every shell, to values that differ from run to run.
const ALWAYS_SET: [&str; 6] = ["USER", "HOSTNAME", "RANDOM", "SECONDS", "PATH", "OSTYPE"];

/// The value of a parameter.
enum Held {
    /// Nothing, under this name.
    Unset(String),
    One(Field),
    Many(Vec<Field>),
}

impl Shell {
    pub(super) fn parameter(&mut self, expression: &Expr, quoted: bool) -> Result<Vec<Piece>> {
        let held = match expression {
            Expr::Parameter { parameter, indirect } => self.look_up(parameter, *indirect)?,
            Expr::IndicateErrorIfNullOrUnset { parameter, indirect, .. } => {
                self.look_up(parameter, *indirect)?
            }
            Expr::UseDefaultValues { parameter, indirect, test_type, default_value: word }
            | Expr::AssignDefaultValues { parameter, indirect, test_type, default_value: word }
            | Expr::UseAlternativeValue {
                parameter,
                indirect,
                test_type,
                alternative_value: word,
            } => {
                let held = self.look_up(parameter, *indirect)?;
                let word = word.as_deref().unwrap_or_default();
                match (expression, self.is_set(&held, test_type), parameter) {
                    (Expr::UseAlternativeValue { .. }, Truth::Yes, _)
                    | (Expr::UseDefaultValues { .. }, Truth::No, _) => {
                        return self.operand(word, quoted);
                    }
                    (Expr::UseAlternativeValue { .. }, Truth::No, _) => Held::One(self.field("")),
                    (Expr::UseAlternativeValue { .. }, Truth::Maybe(doubt), _) => {
                        Held::One(self.field(doubt.text()))
                    }
                    (_, Truth::No, Parameter::Named(name)) => {
                        let text = self.string(word)?;
                        self.set(name, text);
                        self.look_up(parameter, false)?
                    }
                    _ => held,
                }
            }
            Expr::MemberKeys { variable_name, .. } => {
                let items = self.state.variables.get(variable_name).map(|array| &array.items);
                Held::Many(items.into_iter().flatten().map(|(key, _)| self.field(key)).collect())
            }
            other => self.derive(other)?,
        };
        Ok(match held {
            Held::Unset(name) => {
                let text = self.mark(Unknown::unset(&name)).text();
                vec![Piece::Value { field: self.field(text), quoted }]
            }
            Held::One(field) => vec![Piece::Value { field, quoted }],
            Held::Many(fields) => {
                let items = fields.into_iter().map(|field| Piece::Value { field, quoted });
                items.flat_map(|item| [Piece::Gap, item]).skip(1).collect()
            }
        })
    }

    /// The word after `:-` or `:+`, whose bare text is split like any expansion.
    fn operand(&mut self, word: &str, quoted: bool) -> Result<Vec<Piece>> {
        let mut pieces = self.pieces(word, quoted)?;
        for piece in &mut pieces {
            if let Piece::Bare(text) = piece {
                *piece = Piece::Value { field: self.field(text.as_str()), quoted };
            }
        }
        Ok(pieces)
    }

    fn is_set(&mut self, held: &Held, test: &ParameterTestType) -> Truth {
        match (held, test) {
            (Held::Unset(name), _) => {
                self.trace.unset.insert(name.clone());
                Truth::No
            }
            (Held::Many(fields), _) => (!fields.is_empty()).into(),
            (Held::One(_), ParameterTestType::Unset) => Truth::Yes,
            (Held::One(field), ParameterTestType::UnsetOrNull) => self.is_filled(&field.text),
        }
    }

    /// The key that `index` selects in the array `name`.
    pub(super) fn key(&mut self, name: &str, index: &str) -> Result<String> {
        let text = self.string(index)?;
        self.count_access(name)?;
        let array = self.state.variables.get(name);
        if array.is_some_and(|array| array.associative) {
            return Ok(text);
        }
        // A negative index counts back from past the last item, whatever gaps the array has.
        let last = array.and_then(|array| array.items.last()?.0.parse::<i64>().ok());
        let end = last.map_or(0, |last| last.saturating_add(1));
        let from_start =
            |index: i64| if index < 0 { index.saturating_add(end) } else { index }.to_string();
        Ok(self.calculate(&text)?.map_or_else(Mark::text, from_start))
    }

    fn look_up(&mut self, parameter: &Parameter, indirect: bool) -> Result<Held> {
        let one = |field: Option<&Field>, name: &str| match field {
            Some(field) => Held::One(field.clone()),
            None => Held::Unset(name.to_owned()),
        };
        match parameter {
            Parameter::Named(name) | Parameter::NamedWithAllIndices { name, .. } => {
                self.count_access(name)?;
            }
            Parameter::Positional(_) | Parameter::Special(_) => self.count_arguments_copy()?,
            Parameter::NamedWithIndex { .. } => {}
        }
        let held = match parameter {
            Parameter::Positional(number) => {
                let index = (*number as usize).saturating_sub(1);
                let arguments = &self.state.arguments;
                let field =
                    arguments.get(index).or_else(|| self.of_unknown_length(arguments.iter()));
                one(field, &number.to_string())
            }
            Parameter::Special(special) => self.special(special),
            Parameter::Named(name) | Parameter::NamedWithIndex { name, .. }
                if name == "BASH_SOURCE" =>
            {
                Held::One(self.field(&*self.source.path))
            }
            Parameter::Named(name) => match self.state.scalar(name) {
                None if ALWAYS_SET.contains(&name.as_str()) => {
                    let text = self.mark(Unknown { unset: false, ..Unknown::unset(name) }).text();
                    Held::One(self.field(text))
                }
                field => one(field, name),
            },
            Parameter::NamedWithIndex { name, index } => match self.key(name, index)? {
                key if Mark::first_in(&key).is_some() => Held::One(self.field(key)),
                key => {
                    let field = self.state.variables.get(name).and_then(|array| {
                        let items = array.items.iter().map(|(_, field)| field);
                        array.get(&key).or_else(|| self.of_unknown_length(items))
                    });
                    one(field, name)
                }
            },
            Parameter::NamedWithAllIndices { name, concatenate } => {
                let fields = self.state.variables.get(name).map(|array| array.fields());
                self.all(fields.unwrap_or_default(), *concatenate)
            }
        };
        match held {
            Held::One(name) if indirect && Mark::first_in(&name.text).is_none() => {
                self.look_up(&Parameter::Named(name.text), false)
            }
            held => Ok(held),
        }
    }

    /// An item that may stand for any number of them, so that none can be called missing.
    fn of_unknown_length<'a>(
        &self,
        mut items: impl Iterator<Item = &'a Field>,
    ) -> Option<&'a Field> {
        items.find(|item| {
            let whole = Mark::first_in(&item.text).filter(|mark| mark.text() == item.text);
            whole.and_then(|mark| self.cause(mark)).is_some_and(|cause| !cause.unset)
        })
    }

    fn all(&self, fields: Vec<Field>, concatenate: bool) -> Held {
        if !concatenate {
            return Held::Many(fields);
        }
        let separators = self.state.scalar("IFS").map_or(" ", |field| &field.text);
        let separator: String = separators.chars().take(1).collect();
        let texts: Vec<String> = fields.into_iter().map(|field| field.text).collect();
        Held::One(self.field(texts.join(&separator)))
    }

    fn special(&mut self, special: &Special) -> Held {
        let text = match special {
            Special::AllPositionalParameters { concatenate } => {
                return self.all(self.state.arguments.to_vec(), *concatenate);
            }
            Special::PositionalParameterCount => count_of(&self.state.arguments),
            Special::ShellName => self.script.to_string(),
            Special::LastExitStatus => match self.state.status {
                Truth::Yes => "0".into(),
                Truth::No => "1".into(),
                Truth::Maybe(doubt) => doubt.text(),
            },
            _ => self.doubt("a process id").text(),
        };
        Held::One(self.field(text))
    }

    /// The forms that compute a new value from the parameter's.
    fn derive(&mut self, expression: &Expr) -> Result<Held> {
        match expression {
            Expr::ParameterLength { parameter, indirect } => {
                let text = match self.look_up(parameter, *indirect)? {
                    Held::Unset(_) => "0".to_owned(),
                    Held::One(field) => known_or(&field.text, field.text.chars().count()),
                    Held::Many(all) => count_of(&all),
                };
                Ok(Held::One(self.field(text)))
            }
            Expr::Substring { parameter, indirect, offset, length } => {
                self.slice(parameter, *indirect, &offset.value, length.as_ref().map(|l| &*l.value))
            }
            Expr::RemoveSmallestPrefixPattern { parameter, indirect, pattern }
            | Expr::RemoveLargestPrefixPattern { parameter, indirect, pattern }
            | Expr::RemoveSmallestSuffixPattern { parameter, indirect, pattern }
            | Expr::RemoveLargestSuffixPattern { parameter, indirect, pattern } => {
                let pattern = self.pattern(pattern.as_deref().unwrap_or_default())?;
                self.rewrite_by(parameter, *indirect, pattern, |pattern, text| {
                    let rest = match expression {
                        Expr::RemoveSmallestPrefixPattern { .. } => pattern.trim_start(text, false),
                        Expr::RemoveLargestPrefixPattern { .. } => pattern.trim_start(text, true),
                        Expr::RemoveSmallestSuffixPattern { .. } => pattern.trim_end(text, false),
                        _ => pattern.trim_end(text, true),
                    };
                    rest.to_owned()
                })
            }
            Expr::ReplaceSubstring { parameter, indirect, pattern, replacement, match_kind } => {
                let pattern = self.pattern(pattern)?;
                let with = self.string(replacement.as_deref().unwrap_or_default())?;
                Limit::FORMULA.check(with.len(), &self.at)?;
                self.rewrite_by(parameter, *indirect, pattern, |pattern, text| {
                    replace(text, pattern, &with, match_kind)
                })
            }
            Expr::UppercasePattern { parameter, indirect, pattern } if is_blank(pattern) => {
                self.rewrite(parameter, *indirect, |text| Ok(text.to_uppercase()))
            }
            Expr::LowercasePattern { parameter, indirect, pattern } if is_blank(pattern) => {
                self.rewrite(parameter, *indirect, |text| Ok(text.to_lowercase()))
            }
            Expr::UppercaseFirstChar { parameter, indirect, pattern } if is_blank(pattern) => self
                .rewrite(parameter, *indirect, |text| {
                    let (first, rest) = text.split_at_checked(1).unwrap_or(("", text));
                    Ok(first.to_uppercase() + rest)
                }),
            _ => {
                let text = self.doubt("a rare form of ${…}").text();
                Ok(Held::One(self.field(text)))
            }
        }
    }

    /// Rewrites the parameter by a pattern, unless only a run could tell that pattern.
    fn rewrite_by(
        &mut self,
        parameter: &Parameter,
        indirect: bool,
        pattern: std::result::Result<Pattern, Mark>,
        change: impl Fn(&Pattern, &str) -> String,
    ) -> Result<Held> {
        let held = self.rewrite(parameter, indirect, |text| match &pattern {
            Ok(pattern) => Ok(change(pattern, text)),
            Err(doubt) => Err(*doubt),
        })?;
        self.count_work(pattern.map_or(0, |pattern| pattern.operations()))?;
        Ok(held)
    }

    fn rewrite(
        &mut self,
        parameter: &Parameter,
        indirect: bool,
        change: impl Fn(&str) -> std::result::Result<String, Mark>,
    ) -> Result<Held> {
        let mut held = self.look_up(parameter, indirect)?;
        let fields = match &mut held {
            Held::Unset(_) => &mut [],
            Held::One(field) => std::slice::from_mut(field),
            Held::Many(fields) => fields.as_mut_slice(),
        };
        for field in fields {
            // Matching is quadratic in the text.
            self.spend(field.text.len().saturating_pow(2) / 16)?;
            let changed = Mark::first_in(&field.text).map_or_else(|| change(&field.text), Err);
            field.text = changed.unwrap_or_else(Mark::text);
        }
        Ok(held)
    }

    fn slice(
        &mut self,
        parameter: &Parameter,
        indirect: bool,
        offset: &str,
        length: Option<&str>,
    ) -> Result<Held> {
        let mut number = |formula| self.string(formula).and_then(|text| self.calculate(&text));
        let (offset, length) = match (number(offset)?, length.map(number).transpose()?.transpose())
        {
            (Ok(offset), Ok(length)) => (offset, length),
            (Err(doubt), _) | (_, Err(doubt)) => return Ok(Held::One(self.field(doubt.text()))),
        };
        // `${@:1}` is every argument, because `$0` comes before them.
        let is_arguments = matches!(parameter, Parameter::Special(_));
        let offset = if is_arguments && offset > 0 { offset - 1 } else { offset };
        match self.look_up(parameter, indirect)? {
            Held::Many(fields) => Ok(Held::Many(window(fields, offset, length))),
            _ => self.rewrite(parameter, indirect, |text| {
                Ok(window(text.chars().collect(), offset, length).into_iter().collect())
            }),
        }
    }
}

fn is_blank(pattern: &Option<String>) -> bool {
    pattern.as_deref().is_none_or(str::is_empty)
}

fn known_or(text: &str, count: usize) -> String {
    Mark::first_in(text).map_or_else(|| count.to_string(), Mark::text)
}

/// How many fields there are. Unknown text may stand for any number of them.
fn count_of(fields: &[Field]) -> String {
    let unknown = fields.iter().find_map(|field| Mark::first_in(&field.text));
    unknown.map_or_else(|| fields.len().to_string(), Mark::text)
}

/// Negative numbers count from the end.
fn window<T>(items: Vec<T>, offset: i64, length: Option<i64>) -> Vec<T> {
    let count = items.len();
    let size = |number: i64| usize::try_from(number.unsigned_abs()).unwrap_or(usize::MAX);
    let start = if offset < 0 { count.saturating_sub(size(offset)) } else { size(offset) };
    let end = match length {
        Some(length) if length < 0 => count.saturating_sub(size(length)),
        Some(length) => start.saturating_add(size(length)),
        None => count,
    };
    items.into_iter().take(end).skip(start).collect()
}

fn replace(text: &str, pattern: &Pattern, with: &str, kind: &SubstringMatchKind) -> String {
    match kind {
        SubstringMatchKind::Prefix if pattern.starts(text) => {
            format!("{with}{}", pattern.trim_start(text, true))
        }
        SubstringMatchKind::Suffix if pattern.ends(text) => {
            format!("{}{with}", pattern.trim_end(text, true))
        }
        SubstringMatchKind::Prefix | SubstringMatchKind::Suffix => text.to_owned(),
        SubstringMatchKind::FirstOccurrence => pattern.replace(text, with, 1),
        SubstringMatchKind::Anywhere => pattern.replace(text, with, usize::MAX),
    }
}
