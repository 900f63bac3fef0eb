//! Python's own functions.

use super::calls::Arguments;
use super::operators::order;
use super::reader::{Reader, Result, UNROLLED_MAX};
use super::values::{Object, Shape, Value};

impl Reader<'_> {
    /// `None` if the call is not followed.
    pub(super) fn call_builtin(
        &mut self,
        name: &str,
        arguments: &Arguments,
    ) -> Result<Option<Value>> {
        let given = arguments.positional.as_slice();
        Ok(Some(match (name, given) {
            (
                "int" | "float" | "str" | "bool" | "len" | "abs" | "round" | "ceil" | "floor",
                [value],
            ) => self.each(value, &mut |reader, value| {
                let converted = reader.convert(name, value);
                let converted = converted.unwrap_or_else(|| reader.unknown([value]));
                Ok(value.origin().map_or(converted.clone(), |origin| converted.given(origin)))
            })?,
            ("min" | "max" | "sum" | "any" | "all", _) if arguments.named.is_empty() => {
                let items =
                    if let [only] = given { self.items(only) } else { Some(given.to_vec()) };
                let reduced = items.map(|items| self.reduce(name, &items)).transpose()?;
                reduced.flatten().unwrap_or_else(|| self.unknown(given))
            }
            ("list" | "set" | "tuple", []) => self.new_list(Vec::new(), None),
            ("list" | "set" | "tuple", [value]) => {
                let (items, open) = self.listed(value);
                self.new_list(items, open)
            }
            ("sorted" | "reversed", [value]) => {
                let (mut items, open) = self.listed(value);
                let is_plain =
                    items.iter().all(|it| it.as_text().is_some()) && arguments.named.is_empty();
                let unordered = (name == "sorted" && !is_plain).then(|| self.span.cause());
                items.reverse();
                self.spend(items.len() * 40);
                items.sort_by_key(|item| {
                    item.as_text().filter(|_| name == "sorted").map(String::from)
                });
                self.new_list(items, open.or(unordered))
            }
            // What takes items from an iterator leaves its source as it is.
            ("iter" | "cycle", [value]) => {
                let (items, _) = self.listed(value);
                self.new_list(items, Some(self.span.cause()))
            }
            ("next" | "choice", [value]) => self.any_item(value),
            ("range", _) => self.range(given),
            ("enumerate", [value]) if arguments.named.is_empty() => {
                let count = self.listed(value).0.len().try_into().unwrap_or(0);
                let numbers = self.range(&[Value::Int(count)]);
                self.zip(&numbers, value)
            }
            ("zip", [left, right]) => self.zip(left, right),
            ("dict" | "OrderedDict", [] | [_]) => {
                let dict = self.new_object(Shape::Dict, Vec::new(), None);
                self.call_method(&dict, "update", arguments)?;
                dict
            }
            ("vars", [value]) => value.clone(),
            ("getattr" | "hasattr", [object, key, rest @ ..]) => {
                self.each(key, &mut |reader, key| {
                    reader.each(object, &mut |reader, object| {
                        reader.named_attribute(object, key, rest.first(), name == "hasattr")
                    })
                })?
            }
            ("setattr", [object, key, value]) => {
                match key.as_text() {
                    Some(name) => self.set_attribute(object, name, value)?,
                    None => self.set_item(object, key, value)?,
                }
                Value::None
            }
            ("delattr", [object, key]) if key.as_text().is_some() => {
                self.set_attribute(object, key.as_text().unwrap_or_default(), &self.unknown([]))?;
                Value::None
            }
            ("isinstance", [value, classes]) => self.each(value, &mut |reader, value| {
                let classes = reader.items(classes).unwrap_or_else(|| vec![classes.clone()]);
                let mut verdicts = classes.iter().map(|class| reader.is_instance(value, class));
                let holds =
                    verdicts.try_fold(false, |holds, is| if holds { Some(true) } else { is });
                Ok(reader.known(holds, [value]))
            })?,
            ("super", _) => self.scope_with(self.scope, "super()").map_or(Value::None, |it| it.1),
            ("globals", []) => Value::Object(self.module()),
            ("locals" | "vars", []) => {
                let variables = self.object(self.scope).entries.clone();
                self.new_object(Shape::Dict, variables, None)
            }
            ("open", [path, ..]) => self.open(path, arguments.get(1, "mode")),
            ("exit" | "quit", _) => return Err(self.raise()),
            ("exec", _) => {
                let cause = self.span.cause();
                for scope in [self.scope, self.module()] {
                    for entry in &self.object(scope).entries {
                        if entry.value.printed().is_some() {
                            self.set(scope, entry.name(), Value::unknown(cause.clone()));
                        }
                        self.forget(&entry.value, &cause);
                    }
                }
                Value::None
            }
            _ => return Ok(None),
        }))
    }

    fn convert(&self, name: &str, value: &Value) -> Option<Value> {
        self.spend(value.as_text().map_or(0, str::len));
        let digits = value.as_text().map(|text| text.trim().replace('_', ""));
        let whole = |rounded: f64| (rounded.abs() < 1e15).then_some(Value::Int(rounded as i64));
        match (name, digits) {
            ("int", Some(digits)) => digits.parse().ok().map(Value::Int),
            ("float", Some(digits)) => digits.parse().ok().map(Value::Float),
            ("len", Some(_)) => value.as_text()?.chars().count().try_into().ok().map(Value::Int),
            ("len", None) => {
                self.truth(value)?;
                self.items(value)?.len().try_into().ok().map(Value::Int)
            }
            ("str", _) => {
                Some(value.printed().map_or(Value::unknown_text(self.cause([value])), Value::text))
            }
            ("bool", _) => self.truth(value).map(Value::Bool),
            ("float", None) => value.as_float().map(Value::Float),
            ("int", None) => whole(value.as_float()?.trunc()),
            ("round", None) => whole(value.as_float()?.round_ties_even()),
            ("ceil", None) => whole(value.as_float()?.ceil()),
            ("floor", None) => whole(value.as_float()?.floor()),
            ("abs", None) => match value.bare() {
                Value::Float(number) => Some(Value::Float(number.abs())),
                other => other.as_int()?.checked_abs().map(Value::Int),
            },
            _ => None,
        }
    }

    fn reduce(&mut self, name: &str, items: &[Value]) -> Result<Option<Value>> {
        if name == "sum" {
            let mut all = items.iter();
            return all.try_fold(Value::Int(0), |sum, item| self.binary(&sum, "+", item)).map(Some);
        }
        let truths: Vec<Option<bool>> = items.iter().map(|item| self.truth(item)).collect();
        let decisive = name == "any";
        Ok(match name {
            "any" | "all" if truths.contains(&Some(decisive)) => Some(Value::Bool(decisive)),
            "any" | "all" => (!truths.contains(&None)).then_some(Value::Bool(!decisive)),
            _ => items.split_first().and_then(|(first, rest)| {
                let better = |best: &Value, item: &Value| {
                    let order = order(item, best)?;
                    Some(if name == "min" { order.is_lt() } else { order.is_gt() })
                };
                let mut rest = rest.iter();
                rest.try_fold(first, |best, it| Some(if better(best, it)? { it } else { best }))
                    .cloned()
            }),
        })
    }

    fn range(&mut self, bounds: &[Value]) -> Value {
        let numbers: Option<Vec<i64>> = bounds.iter().map(Value::as_int).collect();
        let (start, end, step) = match numbers.as_deref() {
            Some(&[end]) => (0, end, 1),
            Some(&[start, end]) => (start, end, 1),
            Some(&[start, end, step]) if step > 0 => (start, end, step),
            _ => return self.unknown(bounds),
        };
        let numbers = (start..end).step_by(step.try_into().unwrap_or(usize::MAX));
        let items: Vec<Value> = numbers.take(UNROLLED_MAX + 1).map(Value::Int).collect();
        if items.len() > UNROLLED_MAX { self.unknown([]) } else { self.new_list(items, None) }
    }

    fn zip(&mut self, left: &Value, right: &Value) -> Value {
        match self.items(left).zip(self.items(right)) {
            Some((lefts, rights)) => {
                let pairs = lefts.into_iter().zip(rights).map(|(a, b)| self.new_tuple(vec![a, b]));
                let pairs = pairs.collect();
                self.new_list(pairs, None)
            }
            None => {
                let pair = self.new_tuple(vec![self.any_item(left), self.any_item(right)]);
                self.new_list(vec![pair], Some(self.cause([left, right])))
            }
        }
    }

    /// `getattr`, or `hasattr` if it `only_asks`.
    fn named_attribute(
        &mut self,
        object: &Value,
        key: &Value,
        default: Option<&Value>,
        only_asks: bool,
    ) -> Result<Value> {
        let Some(name) = key.as_text() else {
            let library = match object {
                Value::Imported(library) => Some(library.clone()),
                _ => None,
            };
            return Ok(Value::Unknown((self.cause([key]), library).into()));
        };
        Ok(match self.find_attribute(object, name)? {
            Some(found) if only_asks => {
                // Any name is taken for a method of a string or a list.
                let is_certain = found.cause().is_none() && !matches!(found, Value::Method(_));
                self.known(is_certain.then_some(true), [&found])
            }
            Some(found @ Value::Imported(_)) if found.as_dtype().is_some() => {
                key.origin().map_or(found.clone(), |origin| found.given(origin))
            }
            Some(found) => found,
            None if only_asks => Value::Bool(false),
            None => default.cloned().unwrap_or_else(|| self.unknown([])),
        })
    }

    fn is_instance(&self, value: &Value, class: &Value) -> Option<bool> {
        let object = self.object_of(value);
        let own = match (value.bare(), object.as_deref()) {
            (Value::None, _) => return Some(false).filter(|_| !matches!(class, Value::Unknown(_))),
            (Value::Bool(_), _) => "builtins.bool builtins.int",
            (Value::Int(_), _) => "builtins.int",
            (Value::Float(_), _) => "builtins.float",
            (Value::Text(_), _) => "builtins.str",
            _ if value.as_dtype().is_some() => "torch.dtype",
            (_, Some(Object { shape: Shape::Dict, .. })) => "builtins.dict",
            (_, Some(Object { shape: Shape::List, .. })) => "builtins.list",
            (_, Some(Object { shape: Shape::Tuple, .. })) => "builtins.tuple",
            (_, Some(_)) if self.lineage(value).iter().any(|it| it.is_same(class)) => {
                return Some(true);
            }
            (Value::Function(_) | Value::Object(_), _) => "",
            _ => return None,
        };
        let Value::Imported(name) = class else { return None };
        let is_plain = name.starts_with("builtins.") || &**name == "torch.dtype";
        is_plain.then(|| own.split(' ').any(|own| own == &**name))
    }
}
