//! OmegaConf's `${…}`: references to other keys, and to the environment.

use super::error::{LaunchError, Limit, Origin, Unknown};
use super::settings::{Settings, Value};

/// Resolves the references in values.
pub struct Interpolation<'a> {
    /// The value of a key, as written or by default.
    pub look_up: &'a dyn Fn(&str) -> Option<Value>,
    /// The variables for `oc.env`.
    pub environment: &'a Settings,
}

impl Interpolation<'_> {
    /// `value`, which was written for `key` at `origin`, with its references followed.
    pub fn resolve(&self, key: &str, value: &Value, origin: &Origin) -> Result<Value, LaunchError> {
        match value {
            Value::Text(text) => self.text(key, text, origin, &mut 0),
            other => Ok(other.clone()),
        }
    }

    fn text(
        &self,
        key: &str,
        text: &str,
        at: &Origin,
        followed: &mut usize,
    ) -> Result<Value, LaunchError> {
        let mut resolved = String::new();
        let mut rest = text;
        let mut cause = None;
        while let Some((before, inside, after)) = first_reference(rest) {
            *followed += 1;
            Limit::DEPTH.check(*followed, at)?;
            resolved += before;
            match self.reference(key, inside.trim(), at, followed)? {
                Value::Null if resolved.is_empty() && after.is_empty() => return Ok(Value::Null),
                Value::Null => resolved += "None",
                Value::Text(text) => resolved += &text,
                Value::Unknown { text, unknown } => {
                    resolved += &text;
                    cause = cause.or(Some(unknown));
                }
            }
            Limit::EXPANSION.check(resolved.len(), at)?;
            rest = after;
        }
        resolved += rest;
        Ok(match cause {
            Some(unknown) => Value::Unknown { text: resolved, unknown },
            None => Value::Text(resolved),
        })
    }

    fn reference(
        &self,
        key: &str,
        inside: &str,
        at: &Origin,
        followed: &mut usize,
    ) -> Result<Value, LaunchError> {
        let unknown = |unknown: Unknown| Value::Unknown { text: unknown.source.clone(), unknown };
        let opaque =
            || unknown(Unknown { source: format!("${{{inside}}}"), unset: false, variable: None });
        let (resolver, arguments) = inside.split_once(':').unwrap_or(("", inside));
        let (name, default) =
            arguments.split_once(',').map_or((arguments, None), |(n, d)| (n, Some(d.trim())));
        let name = name.trim();
        let (found, missing) = match resolver.trim() {
            "oc.decode" => return self.text(key, unquoted(arguments.trim()), at, followed),
            "oc.env" => {
                let found = self.environment.get(name).map(|variable| variable.value.clone());
                (found, unknown(Unknown::unset(name)))
            }
            "" | "oc.select" => {
                let target = absolute(key, name);
                let found = match (self.look_up)(&target) {
                    Some(Value::Text(text)) => Some(self.text(&target, &text, at, followed)?),
                    other => other,
                };
                (found, opaque())
            }
            _ => return Ok(opaque()),
        };
        match (found, default) {
            (Some(value), _) => Ok(value),
            (None, Some("null")) => Ok(Value::Null),
            (None, Some(default)) => self.text(key, unquoted(default), at, followed),
            (None, None) => Ok(missing),
        }
    }
}

fn unquoted(text: &str) -> &str {
    text.trim_matches(['"', '\''])
}

/// The text before, inside and after the first `${…}`.
fn first_reference(text: &str) -> Option<(&str, &str, &str)> {
    let (before, rest) = text.split_once("${")?;
    let mut depth = 1;
    let end = rest.find(|character| {
        depth += i32::from(character == '{') - i32::from(character == '}');
        depth == 0
    })?;
    Some((before, &rest[..end], &rest[end + 1..]))
}

/// Each leading dot of `name` climbs one level from `key`.
fn absolute(key: &str, name: &str) -> String {
    let tail = name.trim_start_matches('.').replace('[', ".").replace(']', "");
    let climbs = name.len() - name.trim_start_matches('.').len();
    match key.rsplitn(climbs + 1, '.').nth(climbs).filter(|_| climbs > 0) {
        Some(parent) => format!("{parent}.{tail}"),
        None => tail,
    }
}
