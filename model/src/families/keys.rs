//! Reading a config's keys into a family's scope.

use serde_json::{Map, Value};

use super::expression::{Binding, Number, Scope};
use crate::ConfigError;
use crate::spelling::{Tolerance, nearest};

/// The largest value of one key. The largest real ones, context lengths, are near 10 million.
const VALUE_MAX: u64 = 1 << 30;

/// One object of a config. A section that is absent gives every key its default.
#[derive(Clone, Debug)]
pub(super) struct ConfigSection<'a> {
    path: String,
    keys: Option<&'a Map<String, Value>>,
}

impl<'a> ConfigSection<'a> {
    pub(super) fn top(keys: &'a Map<String, Value>) -> Self {
        Self { path: String::new(), keys: Some(keys) }
    }

    /// The object under `name`. With `or_flat`, this one stands in when there is none.
    pub(super) fn enter(&self, name: &str, or_flat: bool) -> Result<Self, ConfigError> {
        let keys = match self.get(name) {
            Some(Value::Object(keys)) => Some(keys),
            None | Some(Value::Null) if or_flat => return Ok(self.clone()),
            None | Some(Value::Null) => None,
            Some(other) => {
                return Err(ConfigError::key(&self.key(name), other, "it must be an object"));
            }
        };
        Ok(Self { path: self.key(name) + ".", keys })
    }

    /// Binds one `name=default` of a `size`, `optional`, `count`, `flag`, `list` or `marks` line.
    /// `name` may be followed by other spellings, as `name,alias`.
    pub(super) fn bind(
        &self,
        kind: &str,
        declaration: &'static str,
        scope: &mut Scope,
    ) -> Result<(), ConfigError> {
        let faulty = || ConfigError::Blueprint(declaration.to_owned());
        let (names, default) = declaration.split_once('=').ok_or_else(faulty)?;
        let name = names.split(',').next().ok_or_else(faulty)?;
        let found = names.rsplit(',').find_map(|name| Some((name, self.get(name)?)));
        let key = self.key(found.map_or(name, |(spelling, _)| spelling));
        let given = found.map(|(_, value)| value);
        if given.is_none() {
            self.refuse_misspelling(name)?;
        }
        let binding = if matches!(kind, "list" | "marks") {
            let items = list(kind, &key, given.filter(|value| !value.is_null()), default)?;
            Binding::List { key, items }
        } else {
            Binding::Number(number(kind, key, given, scope.evaluate(default)?)?)
        };
        scope.0.push((name, binding));
        Ok(())
    }

    /// A slip in editing would otherwise give the default, and a confident wrong answer.
    fn refuse_misspelling(&self, name: &str) -> Result<(), ConfigError> {
        let slips = |typed: &&String| {
            nearest(&typed.replace('-', "_"), [name], Tolerance::ConfigKey).is_some()
        };
        match self.keys.into_iter().flat_map(Map::keys).find(slips) {
            Some(typed) => {
                Err(ConfigError::Misspelt { key: self.key(typed), meant: name.to_owned() })
            }
            None => Ok(()),
        }
    }

    fn get(&self, name: &str) -> Option<&'a Value> {
        self.keys?.get(name)
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.path)
    }
}

fn number(
    kind: &str,
    key: String,
    given: Option<&Value>,
    default: Number,
) -> Result<Number, ConfigError> {
    let value = match (kind, given) {
        ("optional" | "flag", Some(Value::Null)) => 0,
        (_, None | Some(Value::Null)) => {
            return Ok(Number::from_default(key, default.value));
        }
        ("flag", Some(Value::Bool(set))) => u64::from(*set),
        ("flag", Some(Value::Number(number))) => u64::from(number.as_f64() != Some(0.0)),
        ("flag", Some(other)) => {
            return Err(ConfigError::key(&key, other, "it must be true or false, without quotes"));
        }
        (_, Some(value)) => whole(&key, value, u64::from(kind != "count"))?,
    };
    Ok(Number::from_key(key, value))
}

fn list(
    kind: &str,
    key: &str,
    given: Option<&Value>,
    default: &str,
) -> Result<Vec<u64>, ConfigError> {
    match given {
        None if kind == "marks" => Ok(Vec::new()),
        None => Ok(default.split(',').filter_map(|item| item.parse().ok()).collect()),
        Some(Value::Array(items)) if kind == "marks" => {
            Ok(items.iter().map(|item| u64::from(item == default)).collect())
        }
        Some(Value::Array(items)) => items.iter().map(|item| whole(key, item, 0)).collect(),
        Some(other) => Err(ConfigError::key(key, other, "it must be a list")),
    }
}

fn whole(key: &str, value: &Value, least: u64) -> Result<u64, ConfigError> {
    let range = least as f64..=VALUE_MAX as f64;
    match value.as_f64() {
        Some(number) if number.fract() == 0.0 && range.contains(&number) => Ok(number as u64),
        _ => {
            let quotes = if value.is_string() { ", without quotes" } else { "" };
            let need = format!("it must be a whole number from {least} to {VALUE_MAX}{quotes}");
            Err(ConfigError::key(key, value, need))
        }
    }
}
