//! Arithmetic, comparisons and the joining of strings. What overflows or would raise is unknown.

use std::cmp::Ordering;

use super::introspection::{is_parameters, is_type};
use super::reader::{Reader, Result, UNROLLED_MAX};
use super::values::{Object, Shape, Value};

impl Reader<'_> {
    pub(super) fn binary(&mut self, left: &Value, operator: &str, right: &Value) -> Result<Value> {
        self.each(left, &mut |reader, left| {
            reader.each(right, &mut |reader, right| reader.apply(left, operator, right))
        })
    }

    fn apply(&mut self, left: &Value, operator: &str, right: &Value) -> Result<Value> {
        let whole =
            left.as_int().zip(right.as_int()).and_then(|(a, b)| on_integers(a, operator, b));
        let is_whole = left.as_int().is_some() && right.as_int().is_some_and(|it| it >= 0);
        let real = left.as_float().zip(right.as_float()).filter(|_| !is_whole || operator == "/");
        let number = whole
            .map(Value::Int)
            .or_else(|| real.and_then(|(a, b)| on_floats(a, operator, b)).map(Value::Float));
        if let Some(number) = number {
            return Ok(number);
        }
        let is_text = left.as_text().or(right.as_text()).is_some();
        let parts = [left.clone(), right.clone()];
        match operator {
            "+" if is_text => return self.concatenate(&parts, ""),
            "/" if is_text => return self.join_paths(&parts),
            _ => {}
        }
        let Some(object) = self.object_of(left) else { return Ok(self.unknown([left, right])) };
        let (copy, method) = match (&object.shape, operator) {
            (Shape::List | Shape::Tuple, "+") => (Object::clone(&object), "extend"),
            (Shape::Dict, "|") => (Object::clone(&object), "update"),
            (Shape::List | Shape::Tuple, "*") => {
                let count = right.as_int().and_then(|count| usize::try_from(count).ok());
                let total = count.and_then(|count| count.checked_mul(object.items.len()));
                let total = total.filter(|total| *total <= UNROLLED_MAX);
                let open = object.open.clone().or(total.is_none().then(|| self.cause([right])));
                let items = object.items.iter().cycle().take(total.unwrap_or(object.items.len()));
                return Ok(self.new_list(items.cloned().collect(), open));
            }
            _ => return Ok(self.unknown([left, right])),
        };
        let copy = Value::Object(self.add(copy));
        self.call_method(&copy, method, &[right.clone()].into())?;
        Ok(copy)
    }

    /// Each of `parts` as `str` prints it, with `separator` between them.
    pub(super) fn concatenate(&mut self, parts: &[Value], separator: &str) -> Result<Value> {
        let mut printed = Vec::new();
        for part in parts {
            let written = || self.written(part).map(String::from);
            let unknown = || format!("{{{}}}", self.cause([part]).source);
            let text = part.printed().or_else(written).unwrap_or_else(unknown);
            self.make_room(text.len() + separator.len())?;
            printed.push(text);
        }
        let text = printed.join(separator);
        if parts.iter().all(|part| part.printed().is_some()) {
            return Ok(Value::text(text));
        }
        Ok(self.unknown_word(&text, &self.cause(parts), &self.at()))
    }

    /// An absolute path replaces those before it.
    pub(super) fn join_paths(&mut self, parts: &[Value]) -> Result<Value> {
        let is_absolute = |part: &Value| part.as_text().is_some_and(|text| text.starts_with('/'));
        let mut parts =
            parts.get(parts.iter().rposition(is_absolute).unwrap_or(0)..).unwrap_or(parts);
        while let [first, rest @ ..] = parts
            && first.as_text() == Some("")
        {
            parts = rest;
        }
        self.concatenate(parts, "/")
    }

    pub(super) fn compare(&mut self, left: &Value, operator: &str, right: &Value) -> Result<Value> {
        self.each(left, &mut |reader, left| {
            reader.each(right, &mut |reader, right| {
                let holds = match operator {
                    "==" => reader.equals(left, right),
                    "!=" => reader.equals(left, right).map(|equal| !equal),
                    "is" => reader.is(left, right),
                    "is not" => reader.is(left, right).map(|same| !same),
                    "in" => reader.contains(right, left),
                    "not in" => reader.contains(right, left).map(|has| !has),
                    "<" => order(left, right).map(Ordering::is_lt),
                    "<=" => order(left, right).map(Ordering::is_le),
                    ">" => order(left, right).map(Ordering::is_gt),
                    ">=" => order(left, right).map(Ordering::is_ge),
                    _ => None,
                };
                Ok(reader.known(holds, [left, right]))
            })
        })
    }

    fn is(&self, left: &Value, right: &Value) -> Option<bool> {
        // A library's classes and functions are not `None`.
        let is_library = |it: &Value| super::libraries::library_name(it).is_some();
        if is_library(left) && right.is_none() {
            return Some(false);
        } else if is_type(left) && is_type(right) {
            return Some(left.is_same(right));
        }
        left.cause().or(right.cause()).is_none().then(|| left.is_same(right))
    }

    fn equals(&self, left: &Value, right: &Value) -> Option<bool> {
        if let Some((a, b)) = left.as_float().zip(right.as_float()) {
            return Some(a == b);
        } else if let Some((a, b)) = left.as_dtype().zip(right.as_dtype()) {
            return Some(a == b);
        } else if left.as_object().is_none() || right.as_object().is_none() {
            self.spend(left.as_text().map_or(0, str::len) / 16);
            return self.is(left, right);
        }
        let flat = |it: &Value| {
            let items =
                self.items(it).filter(|_| self.object_of(it).is_some_and(|it| it.is_sequence()));
            items.filter(|items| items.iter().all(|item| item.printed().is_some()))
        };
        let (a, b) = flat(left).zip(flat(right))?;
        Some(a.len() == b.len() && a.iter().zip(&b).all(|(a, b)| self.equals(a, b) == Some(true)))
    }

    fn contains(&self, container: &Value, item: &Value) -> Option<bool> {
        if let Some(text) = container.as_text() {
            self.spend(text.len());
            return Some(text.contains(item.as_text()?));
        } else if is_parameters(container) {
            return item.as_text().map(|_| true);
        } else if super::system::is_environment(container) {
            let value = self.variable(item.as_text()?);
            return value.map_or(Some(false), |value| value.cause().is_none().then_some(true));
        }
        let object = self.object_of(container)?;
        if object.is_sequence() {
            let mut verdicts = object.items.iter().map(|held| self.equals(held, item));
            let has = verdicts.try_fold(false, |has, equal| if has { Some(true) } else { equal });
            return has.filter(|_| object.open.is_none());
        }
        match object.find(item).filter(|_| item.cause().is_none()) {
            // Only one branch may have set it.
            Some(entry) => (!matches!(entry.value, Value::Either(_))).then_some(true),
            None => (object.open.is_none() && item.cause().is_none()).then_some(false),
        }
    }
}

pub(super) fn order(left: &Value, right: &Value) -> Option<Ordering> {
    match left.as_text().zip(right.as_text()) {
        Some((a, b)) => Some(a.cmp(b)),
        None => left.as_float()?.partial_cmp(&right.as_float()?),
    }
}

fn on_integers(a: i64, operator: &str, b: i64) -> Option<i64> {
    // Python rounds a quotient down, and Rust towards zero.
    let quotient = || {
        let is_above = a.checked_rem(b)? != 0 && (a < 0) != (b < 0);
        a.checked_div(b)?.checked_sub(is_above.into())
    };
    let power_of_two = || 2_i64.checked_pow(b.try_into().ok()?);
    match operator {
        "+" => a.checked_add(b),
        "-" => a.checked_sub(b),
        "*" => a.checked_mul(b),
        "//" => quotient(),
        "%" => a.checked_sub(quotient()?.checked_mul(b)?),
        "**" => a.checked_pow(b.try_into().ok()?),
        "<<" => a.checked_mul(power_of_two()?),
        ">>" => a.checked_div_euclid(power_of_two()?),
        _ => None,
    }
}

fn on_floats(a: f64, operator: &str, b: f64) -> Option<f64> {
    let result = match operator {
        "+" => a + b,
        "-" => a - b,
        "*" => a * b,
        "/" => a / b,
        "//" => (a / b).floor(),
        "**" => a.powf(b),
        _ => return None,
    };
    Some(result).filter(|result| result.is_finite())
}
