//! The methods of strings, lists and dicts.

use super::calls::Arguments;
use super::reader::{Reader, Result};
use super::values::{Id, Shape, Value};

impl Reader<'_> {
    pub(super) fn call_method(
        &mut self,
        object: &Value,
        name: &str,
        arguments: &Arguments,
    ) -> Result<Value> {
        if let Some(text) = object.as_text() {
            let result = self.text_method(text, name, arguments)?;
            return Ok(result.unwrap_or_else(|| self.unknown(arguments.values())));
        }
        let Some(id) = object.as_object() else { return Ok(self.pass_on("", arguments)) };
        let result = match self.object(id).shape {
            Shape::List | Shape::Tuple => self.list_method(id, name, arguments),
            Shape::Parser(_) => self.parser_method(id, name, arguments)?,
            _ => match self.dict_method(id, name, arguments)? {
                None => self.library_method(id, name, arguments)?,
                result => result,
            },
        };
        Ok(result.unwrap_or_else(|| {
            self.forget(object, &self.span.cause());
            self.pass_on("", arguments)
        }))
    }

    fn text_method(
        &mut self,
        text: &str,
        name: &str,
        arguments: &Arguments,
    ) -> Result<Option<Value>> {
        self.make_room(text.len())?;
        let given = arguments.positional.as_slice();
        let first = given.first().and_then(Value::as_text);
        let result = match (name, first, given) {
            ("lower", _, []) => text.to_lowercase(),
            ("upper", _, []) => text.to_uppercase(),
            ("strip", _, []) => text.trim().into(),
            ("rstrip", Some(set), [_]) if set.len() < 16 => {
                text.trim_end_matches(|c| set.contains(c)).into()
            }
            ("resolve" | "absolute" | "expanduser" | "as_posix", _, []) => text.into(),
            ("replace", Some(old), [_, new]) => {
                let Some(new) = new.as_text() else { return Ok(None) };
                self.make_room(text.matches(old).count().saturating_mul(new.len()))?;
                text.replace(old, new)
            }
            ("startswith", Some(start), [_]) => {
                return Ok(Some(Value::Bool(text.starts_with(start))));
            }
            ("endswith", Some(end), [_]) => return Ok(Some(Value::Bool(text.ends_with(end)))),
            ("split", _, [] | [_])
                if arguments.named.is_empty() && first.is_some() != given.is_empty() =>
            {
                self.spend(text.len());
                let parts: Vec<&str> = match first {
                    Some(separator) => text.split(separator).collect(),
                    None => text.split_whitespace().collect(),
                };
                self.make_room(parts.len().saturating_mul(64))?;
                return Ok(Some(self.new_list(parts.into_iter().map(Value::text).collect(), None)));
            }
            ("join", _, [items]) => {
                return self.items(items).map(|items| self.concatenate(&items, text)).transpose();
            }
            ("format", ..) => return self.format(text, arguments),
            ("exists" | "is_file", _, []) => return Ok(Some(self.exists(&Value::text(text)))),
            ("open", ..) => {
                return Ok(Some(self.open(&Value::text(text), arguments.get(0, "mode"))));
            }
            ("read_text", ..) => return Ok(Some(self.open(&Value::text(text), None))),
            ("write_text", ..) => {
                return Ok(Some(self.open(&Value::text(text), Some(Value::text("w")))));
            }
            ("joinpath", ..) => {
                return self.join_paths(&[&[Value::text(text)], given].concat()).map(Some);
            }
            // A trainer's `model` is still the name that it was given.
            ("half" | "float" | "bfloat16", _, []) if !self.findings.has_trained() => {
                self.warn("this cast of the trainer's model is not counted; give `dtype=`");
                return Ok(None);
            }
            _ => return Ok(None),
        };
        Ok(Some(Value::text(result)))
    }

    /// Only `{}` and `{name}` are followed.
    fn format(&mut self, mut template: &str, arguments: &Arguments) -> Result<Option<Value>> {
        let mut positional = arguments.positional.iter().cloned();
        let mut parts = Vec::new();
        while let Some((before, rest)) = template.split_once('{') {
            let Some((name, after)) = rest.split_once('}') else { return Ok(None) };
            let value = if name.is_empty() { positional.next() } else { arguments.keyword(name) };
            let Some(value) = value else { return Ok(None) };
            self.spend(40 + arguments.named.len());
            self.check_work()?;
            parts.extend([Value::text(before), value]);
            template = after;
        }
        parts.push(Value::text(template));
        self.concatenate(&parts, "").map(Some)
    }

    fn list_method(&mut self, id: Id, name: &str, arguments: &Arguments) -> Option<Value> {
        match (name, arguments.positional.as_slice()) {
            ("append" | "add", [item]) => self.change(id, |list| list.items.push(item.clone())),
            ("extend" | "update", [more]) => {
                let (items, open) = self.listed(more);
                self.change(id, |list| {
                    list.items.extend(items);
                    list.open = list.open.take().or(open);
                });
            }
            ("copy", []) => return Some(self.copied(&Value::Object(id), 1)),
            ("index" | "count", _) => return Some(self.unknown([])),
            _ => return None,
        }
        Some(Value::None)
    }

    /// These serve an instance too, which stands for its own `__dict__`.
    pub(super) fn dict_method(
        &mut self,
        id: Id,
        name: &str,
        arguments: &Arguments,
    ) -> Result<Option<Value>> {
        let (dict, object) = (Value::Object(id), self.object(id));
        Ok(Some(match (name, arguments.positional.as_slice()) {
            ("get" | "pop" | "setdefault", [key, rest @ ..]) => {
                self.each(key, &mut |reader, key| {
                    let default = rest.first().cloned().unwrap_or(Value::None);
                    let is_absent = key.cause().is_none()
                        && object.open.is_none()
                        && object.find(key).is_none();
                    let found = if is_absent { None } else { reader.find_item(&dict, key) };
                    if name == "setdefault" && object.find(key).is_none() {
                        reader.set_item(&dict, key, found.as_ref().unwrap_or(&default))?;
                    } else if name == "pop" {
                        reader.change(id, |dict| match key.cause() {
                            Some(cause) => dict.unsettle(&cause),
                            None => dict.entries.retain(|entry| !entry.key.is_same(key)),
                        });
                    }
                    Ok(found.unwrap_or(default))
                })?
            }
            ("update", sources) => {
                for source in sources {
                    self.merge_into(id, source)?;
                }
                let named =
                    self.new_object(Shape::Dict, arguments.named.clone(), arguments.open.clone());
                self.merge_into(id, &named)?;
                Value::None
            }
            ("items" | "keys" | "values", []) => {
                let mut items = Vec::new();
                for entry in &object.entries {
                    items.push(match name {
                        "keys" => entry.key.clone(),
                        "values" => entry.value.clone(),
                        _ => self
                            .new_tuple(vec![entry.key.clone(), entry.value.given(entry.origin())]),
                    });
                }
                self.new_list(items, object.open.clone())
            }
            ("copy" | "to_dict" | "_asdict" | "model_dump", []) => {
                self.new_object(Shape::Dict, object.entries.clone(), object.open.clone())
            }
            _ => return Ok(None),
        }))
    }
}
