//! Reading and setting the attributes and items of objects.

use std::rc::Rc;

use super::libraries;
use super::reader::{ENVIRONMENT, Reader, Result};
use super::system::is_environment;
use super::values::{Entry, Id, Object, Role, Shape, Value};
use crate::read::error::{Limit, Unknown};

const DICT_METHODS: [&str; 8] =
    ["items", "keys", "values", "get", "update", "pop", "copy", "setdefault"];

fn method(object: &Value, name: &str) -> Value {
    Value::Method(Rc::new((object.clone(), name.into())))
}

/// The place of `index`, which counts from the end if it is negative.
fn position(index: &Value, length: usize) -> Option<usize> {
    let index = index.as_int()?;
    let distance = usize::try_from(index.unsigned_abs()).ok()?;
    if index < 0 { length.checked_sub(distance) } else { Some(distance) }
}

impl Reader<'_> {
    pub(super) fn attribute(&mut self, object: &Value, name: &str) -> Result<Value> {
        self.each(object, &mut |reader, object| {
            let found = reader.find_attribute(object, name)?;
            reader.risks += usize::from(found.is_none());
            Ok(found.unwrap_or_else(|| reader.unknown([object])))
        })
    }

    /// `None` if the object certainly has no such attribute.
    pub(super) fn find_attribute(&mut self, object: &Value, name: &str) -> Result<Option<Value>> {
        Ok(Some(match object.bare() {
            Value::None => return Ok(None),
            Value::Imported(path) if path.len() > Limit::FORMULA.0 => self.unknown([]),
            Value::Imported(path) => self.imported(&format!("{path}.{name}")),
            Value::Text(path) if name == "parent" => self.parent_folder(path)?,
            Value::Text(path) if name == "parents" => self.parent_folders(path)?,
            Value::Text(path) if ["name", "stem", "suffix"].contains(&name) => {
                self.path_part(path, name)?
            }
            Value::Text(_) => method(object, name),
            Value::Object(id) => return self.object_attribute(*id, name),
            Value::Super(id, class) => {
                let object = Value::Object(*id);
                let ancestors = self.lineage(&object);
                let after = ancestors.iter().skip_while(|it| it.as_object() != Some(*class));
                let inherited = self.inherited(&after.skip(1).cloned().collect::<Vec<_>>(), name);
                return match inherited {
                    Some(value) => self.as_member(value, &object).map(Some),
                    None => Ok(Some(method(&object, name))),
                };
            }
            // The name tells what a call of it may do.
            Value::Unknown(unknown) => {
                let maker = unknown.1.as_deref().unwrap_or_default();
                let library = maker.split('.').next().unwrap_or_default();
                Value::Unknown(Rc::new((
                    unknown.0.clone(),
                    Some(format!("{library}.{name}").into()),
                )))
            }
            _ => self.unknown([object]),
        }))
    }

    fn object_attribute(&mut self, id: Id, name: &str) -> Result<Option<Value>> {
        let (value, object) = (Value::Object(id), self.object(id));
        let own = object.entry(name).map(|entry| entry.value.clone());
        match &object.shape {
            Shape::Module { .. } => return self.module_attribute(id, name).map(Some),
            // Configuration libraries give the keys of a file as attributes.
            Shape::Dict if !DICT_METHODS.contains(&name) && name != "clear" => {
                return Ok(object.get(name));
            }
            Shape::Class(_) | Shape::Instance(_) if own.is_some() => {
                let is_class = matches!(object.shape, Shape::Class(_));
                return own
                    .map(|it| if is_class { self.as_member(it, &value) } else { Ok(it) })
                    .transpose();
            }
            Shape::Class(_) | Shape::Instance(_) => {}
            _ => return Ok(Some(method(&value, name))),
        }
        let lineage = self.lineage(&value);
        if let Some(member) = self.inherited(&lineage, name) {
            let is_code = matches!(member, Value::Function(_));
            return match &object.open {
                Some(cause) if !is_code => Ok(Some(member.or_unknown(cause))),
                _ => self.as_member(member, &value).map(Some),
            };
        }
        if name == "from_pretrained" {
            self.warn("the script's own class of model is taken to use memory as its base does");
        }
        let base = lineage.iter().find(|class| class.as_object().is_none());
        Ok(Some(match (name, base) {
            ("__dict__", _) => value,
            _ if DICT_METHODS.contains(&name) => method(&value, name),
            (_, Some(base)) => match libraries::attribute(base, &object, name) {
                libraries::Member::Method => method(&value, name),
                libraries::Member::Value(known) => known,
                libraries::Member::Absent => return Ok(object.get(name)),
                libraries::Member::Foreign => {
                    self.unknown([]).or(&method(&value, name), &self.span.cause())
                }
                libraries::Member::Unknown => {
                    let cause = object.open.clone().unwrap_or_else(|| self.span.cause());
                    Value::Unknown(Rc::new((cause, Some(format!("transformers.{name}").into()))))
                }
            },
            (_, None) => return Ok(object.get(name)),
        }))
    }

    /// The class of an instance, or a class itself, and then its ancestors.
    pub(super) fn lineage(&self, value: &Value) -> Vec<Value> {
        let class = match self.object_of(value).as_ref().map(|object| &object.shape) {
            Some(Shape::Instance(class)) => class.clone(),
            _ => value.clone(),
        };
        let mut lineage = vec![class.clone()];
        if let Some(Shape::Class(class)) = self.object_of(&class).as_ref().map(|it| &it.shape) {
            lineage.extend(class.ancestors.iter().cloned());
        }
        lineage
    }

    /// What the first of `classes` to define `name` has under it.
    pub(super) fn inherited(&self, classes: &[Value], name: &str) -> Option<Value> {
        let mut own = classes.iter().filter_map(|class| self.object_of(class));
        own.find_map(|class| class.entry(name).map(|entry| entry.value.clone()))
    }

    /// A class's `member`, as seen through `holder`.
    fn as_member(&mut self, member: Value, holder: &Value) -> Result<Value> {
        let Value::Function(closure) = &member else { return Ok(member) };
        let class = self.lineage(holder).into_iter().next().unwrap_or(Value::None);
        let bound = |first: &Value| Value::Bound(Rc::new((first.clone(), Rc::clone(closure))));
        match closure.role {
            Role::OfClass => Ok(bound(&class)),
            Role::Static => Ok(member),
            _ if class.is_same(holder) => Ok(member),
            Role::Property => self.call(&bound(holder), &[].into()),
            _ => Ok(bound(holder)),
        }
    }

    pub(super) fn set_attribute(
        &mut self,
        object: &Value,
        name: &str,
        value: &Value,
    ) -> Result<()> {
        self.note_assignment(object, name, value);
        let set = &mut |reader: &mut Self, object: &Value| {
            match object.bare() {
                // A model's entries are how it was loaded, which no attribute changes.
                Value::Object(_) if reader.is_model(object) => reader.note_patched_model(name),
                Value::Object(id) => {
                    let value = reader.set_after_construction(*id, name, value);
                    reader.set(*id, name, value);
                }
                Value::Imported(module) if &**module == "sys" && name == "argv" => {
                    reader.command_line.replaced = Some(value.clone());
                }
                _ => {}
            }
            Ok(Value::None)
        };
        self.each(object, set).map(drop)
    }

    pub(super) fn item(&mut self, container: &Value, key: &Value) -> Result<Value> {
        self.each(container, &mut |reader, container| {
            reader.each(key, &mut |reader, key| {
                let found = reader.find_item(container, key);
                reader.risks += usize::from(found.is_none());
                Ok(found.unwrap_or_else(|| match (is_environment(container), key.as_text()) {
                    (true, Some(name)) => Value::unknown_text(Unknown::unset(name)),
                    _ => reader.unknown([container, key]),
                }))
            })
        })
    }

    /// `None` if the container certainly has no such item.
    pub(super) fn find_item(&mut self, container: &Value, key: &Value) -> Option<Value> {
        if let Some(name) = key.as_text().filter(|_| is_environment(container)) {
            let value = self.variable(name);
            self.findings.unset.extend(value.is_none().then(|| name.to_owned()));
            return value;
        }
        let Some(object) = self.object_of(container) else {
            return Some(self.unknown([container, key]));
        };
        if key.cause().is_some() || object.is_sequence() && object.open.is_some() {
            let any = self.any_item(container);
            return Some(if any.alternatives().len() > 1 {
                any
            } else {
                self.unknown([key, &any])
            });
        } else if object.is_sequence() {
            return object.items.get(position(key, object.items.len())?).cloned();
        }
        let known = object.find(key).map(|entry| entry.value.clone());
        let is_dict = matches!(object.shape, Shape::Dict);
        known.or_else(|| {
            object.open.clone().or((!is_dict).then(|| self.span.cause())).map(Value::unknown)
        })
    }

    pub(super) fn set_item(&mut self, container: &Value, key: &Value, value: &Value) -> Result<()> {
        let set = &mut |reader: &mut Self, container: &Value| {
            let environment = is_environment(container).then_some(ENVIRONMENT);
            let Some(id) = container.as_object().or(environment) else { return Ok(Value::None) };
            let entry = Entry { key: key.bare().clone(), value: value.clone(), at: reader.at() };
            let cause = reader.cause([key]);
            reader.change(id, |object| {
                let place = position(key, object.items.len()).filter(|_| object.open.is_none());
                if let Some(item) = place.and_then(|place| object.items.get_mut(place)) {
                    *item = entry.value;
                } else if object.is_sequence() {
                    object.items.push(entry.value);
                    object.open = Some(cause);
                } else if key.cause().is_some() {
                    object.unsettle(&cause);
                } else {
                    object.set(entry);
                }
            });
            Ok(Value::None)
        };
        self.each(container, set).map(drop)
    }

    pub(super) fn slice(&mut self, value: &Value, start: &Value, end: &Value) -> Result<Value> {
        let range = |length: usize| {
            let bound = |it: &Value, default| match it.as_int() {
                Some(_) => Some(position(it, length).unwrap_or(0).min(length)),
                None => it.is_none().then_some(default),
            };
            let start = bound(start, 0)?;
            Some(start..bound(end, length)?.max(start))
        };
        if let Some(text) = value.as_text().filter(|text| text.is_ascii())
            && let Some(part) = range(text.len()).and_then(|range| text.get(range))
        {
            return self.new_text(part);
        } else if value.as_object().is_none() {
            return Ok(self.unknown([value, start, end]));
        }
        let (items, open) = self.listed(value);
        Ok(match range(items.len()).and_then(|range| items.get(range)).filter(|_| open.is_none()) {
            Some(part) => self.new_list(part.to_vec(), None),
            None => self.new_list(items, Some(open.unwrap_or_else(|| self.cause([start, end])))),
        })
    }

    /// The items that `value` has or may have, and why those may not be all.
    pub(super) fn listed(&self, value: &Value) -> (Vec<Value>, Option<Unknown>) {
        if let Some(items) = self.items(value) {
            return (items, None);
        }
        let objects: Vec<Rc<Object>> =
            value.alternatives().iter().filter_map(|it| self.object_of(it)).collect();
        let open = objects.iter().find_map(|object| object.open.clone());
        let items = objects.iter().flat_map(|object| object.items.iter().cloned()).collect();
        (items, Some(open.unwrap_or_else(|| self.cause([value]))))
    }

    /// Sets every entry of `other` in the object `id`.
    pub(super) fn merge_into(&mut self, id: Id, other: &Value) -> Result<()> {
        let merge = &mut |reader: &mut Self, other: &Value| {
            let source = reader.object_of(other).filter(|source| !source.is_sequence());
            let open =
                source.as_ref().map_or_else(|| Some(reader.cause([other])), |it| it.open.clone());
            let entries = source.as_ref().map_or(&[][..], |source| &source.entries);
            reader.spend(entries.len() * (entries.len() + reader.object(id).size()));
            reader.check_work()?;
            reader.change(id, |target| {
                if let Some(cause) = &open {
                    target.unsettle(cause);
                }
                for entry in entries {
                    target.set(entry.clone());
                }
            });
            Ok(Value::None)
        };
        self.each(other, merge).map(drop)
    }
}
