//! Whole-number expressions over a config's keys.

use std::rc::Rc;

use crate::ConfigError;

/// A number that remembers the key most to blame for it, so that an error can name one.
#[derive(Clone, Debug, Default)]
pub(super) struct Number {
    pub(super) value: u64,
    origin: Option<Rc<Origin>>,
}

#[derive(Debug)]
struct Origin {
    key: String,
    value: u64,
    absent: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Binding {
    Number(Number),
    List { key: String, items: Vec<u64> },
}

/// The names in force. A later one hides an earlier one.
#[derive(Debug, Default)]
pub(super) struct Scope(pub(super) Vec<(&'static str, Binding)>);

/// From the loosest binding to the tightest.
const OPERATORS: [&[&str]; 5] = [&["|"], &["&"], &["<"], &["+", "-"], &["*", "/", "%", ">>"]];

impl Number {
    pub(super) fn plain(value: u64) -> Self {
        Self { value, origin: None }
    }

    pub(super) fn from_key(key: String, value: u64) -> Self {
        Self { value, origin: Some(Rc::new(Origin { key, value, absent: false })) }
    }

    /// The default of a key that the config lacks.
    pub(super) fn from_default(key: String, value: u64) -> Self {
        Self { value, origin: Some(Rc::new(Origin { key, value, absent: true })) }
    }

    /// The key behind this number, if the config lacks it.
    pub(super) fn absent_key(&self) -> Option<String> {
        self.origin.as_ref().filter(|origin| origin.absent).map(|origin| origin.key.clone())
    }

    /// The key behind this number and its value, as an error would quote them.
    pub(super) fn quote(&self) -> String {
        match self.origin.as_deref() {
            Some(Origin { key, value, .. }) => format!("`{key}` ({value})"),
            None => self.value.to_string(),
        }
    }

    pub(super) fn refuse(&self, need: impl Into<String>) -> ConfigError {
        match self.origin.as_deref() {
            Some(Origin { key, value, absent: true }) => {
                ConfigError::key(key, format!("absent, which means {value}"), need)
            }
            Some(Origin { key, value, .. }) => ConfigError::key(key, value, need),
            None => ConfigError::key("a size", self.value, need),
        }
    }

    fn apply(self, operator: &str, right: Self) -> Self {
        let a = self.value;
        let b = right.value;
        let value = match operator {
            "|" => return if a == 0 { right } else { self },
            "&" => return if a == 0 { self } else { right },
            "<" => u64::from(a < b),
            "+" => a.saturating_add(b),
            "-" => a.saturating_sub(b),
            "*" => a.saturating_mul(b),
            "/" => a.checked_div(b).unwrap_or(0),
            "%" => a.checked_rem(b).unwrap_or(0),
            _ => u32::try_from(b).ok().and_then(|bits| a.checked_shr(bits)).unwrap_or(0),
        };
        let (larger, smaller) = if a >= b { (self, right) } else { (right, self) };
        Self { value, origin: larger.origin.or(smaller.origin) }
    }
}

impl Scope {
    pub(super) fn bind(&mut self, name: &'static str, number: Number) {
        self.0.push((name, Binding::Number(number)));
    }

    pub(super) fn evaluate(&self, text: &str) -> Result<Number, ConfigError> {
        let mut parser = Parser { scope: self, text, rest: text };
        let number = parser.binary(0)?;
        if parser.rest.is_empty() { Ok(number) } else { Err(parser.faulty()) }
    }

    pub(super) fn value(&self, text: &str) -> Result<u64, ConfigError> {
        Ok(self.evaluate(text)?.value)
    }

    fn get(&self, name: &str) -> Option<&Binding> {
        self.0.iter().rev().find(|(bound, _)| *bound == name).map(|(_, binding)| binding)
    }
}

struct Parser<'a> {
    scope: &'a Scope,
    text: &'a str,
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn faulty(&self) -> ConfigError {
        ConfigError::Blueprint(self.text.to_owned())
    }

    fn take(&mut self, token: &str) -> bool {
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn binary(&mut self, level: usize) -> Result<Number, ConfigError> {
        let Some(operators) = OPERATORS.get(level) else { return self.atom() };
        let mut left = self.binary(level + 1)?;
        while let Some(operator) = operators.iter().find(|operator| self.take(operator)) {
            left = left.apply(operator, self.binary(level + 1)?);
        }
        Ok(left)
    }

    fn until(&mut self, closer: &str) -> Result<Number, ConfigError> {
        let inner = self.binary(0)?;
        if self.take(closer) { Ok(inner) } else { Err(self.faulty()) }
    }

    fn atom(&mut self) -> Result<Number, ConfigError> {
        if self.take("!") {
            return Ok(Number::plain(u64::from(self.atom()?.value == 0)));
        }
        if self.take("(") {
            return self.until(")");
        }
        let end = self.rest.find(|c: char| c != '_' && !c.is_ascii_alphanumeric());
        let (word, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        self.rest = rest;
        if let Ok(value) = word.parse() {
            return Ok(Number::plain(value));
        }
        match self.scope.get(word) {
            Some(Binding::Number(number)) => Ok(number.clone()),
            Some(Binding::List { key, items }) => self.list(key, items),
            None => Err(self.faulty()),
        }
    }

    fn list(&mut self, key: &'a str, items: &'a [u64]) -> Result<Number, ConfigError> {
        if self.take(".len") {
            return Ok(Number::from_key(format!("{key}.length"), items.len() as u64));
        }
        if self.take(".has(") {
            return Ok(Number::plain(u64::from(items.contains(&self.until(")")?.value))));
        }
        if !self.take("[") {
            return Err(self.faulty());
        }
        let index = self.until("]")?.value;
        let item = usize::try_from(index).ok().and_then(|index| items.get(index));
        item.map(|&item| Number::from_key(format!("{key}[{index}]"), item)).ok_or_else(|| {
            let found = format!("a list of {}", items.len());
            ConfigError::key(key, found, format!("it needs more than {index} entries"))
        })
    }
}
