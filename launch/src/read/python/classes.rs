//! The script's own classes and dataclasses.

use std::rc::Rc;

use super::calls::{Arguments, called_name, ends};
use super::libraries::library_name;
use super::reader::{Reader, Result};
use super::syntax::{Action, Block, Expression, Form, Name, Span};
use super::values::{Class, Entry, Id, Object, Shape, Value};
use crate::read::error::{Limit, Origin};

/// Bases that make a class's annotated names its fields, as `@dataclass` does.
const RECORD_BASES: [&str; 2] = ["BaseModel", "NamedTuple"];
/// Bases that add nothing.
const EMPTY_BASES: [&str; 3] = ["object", "ABC", "Protocol"];

pub(super) const PARTIAL: &str = "functools.partial";

/// A field of one of the script's dataclasses.
pub(super) struct Field {
    pub name: Name,
    pub annotation: Span,
    pub default: Option<Value>,
    pub at: Origin,
}

impl Reader<'_> {
    pub(super) fn define_class(
        &mut self,
        name: &Name,
        bases: &[Expression],
        body: &Block,
        decorators: &[Expression],
    ) -> Result<()> {
        let mut is_dataclass =
            decorators.iter().any(|it| ["dataclass", "define"].contains(&called_name(it)));
        let mut ancestors: Vec<Value> = Vec::new();
        for base in bases.iter().filter(|base| !matches!(base.form, Form::Keyword(..))) {
            let base = self.evaluate(base)?;
            match &base {
                Value::Imported(name) if RECORD_BASES.contains(&ends(name).1) => {
                    is_dataclass = true
                }
                Value::Imported(name) if EMPTY_BASES.contains(&ends(name).1) => {}
                _ => {
                    // A base that two share comes after both.
                    let lineage = self.lineage(&base);
                    ancestors.retain(|known| !lineage.iter().any(|it| it.is_same(known)));
                    ancestors.extend(lineage);
                    Limit::DEPTH.check(ancestors.len(), &self.at())?;
                }
            }
        }
        let mut fields = Vec::new();
        for statement in body {
            if let Action::Assign { targets, annotation: Some(annotation), .. } = &statement.action
                && let [Expression { form: Form::Name(name), .. }] = targets.as_slice()
                && !annotation.text().contains("ClassVar")
            {
                fields.push((name.clone(), annotation.clone()));
            }
        }
        self.spend(body.len());
        self.definitions += 1;
        let class =
            Class { name: name.clone(), scope: self.scope, ancestors, fields, is_dataclass };
        let id = self.add(Object::new(Shape::Class(Rc::new(class))));
        self.within(id, |reader| reader.block(body))?;
        for decorator in decorators.iter().rev() {
            if self.is_own_decorator(decorator) {
                self.decorate(decorator, &Value::Object(id))?;
            }
        }
        self.bind(name, Value::Object(id));
        Ok(())
    }

    pub(super) fn class(&self, value: &Value) -> Option<Rc<Class>> {
        match &self.object_of(value)?.shape {
            Shape::Class(class) => Some(Rc::clone(class)),
            _ => None,
        }
    }

    /// The first ancestor of a class or an instance that the script does not define.
    pub(super) fn outside_base(&self, value: &Value) -> Option<Value> {
        let outside = self.lineage(value).into_iter().filter(|class| class.as_object().is_none());
        outside.min_by_key(|class| library_name(class).is_none())
    }

    /// The fields that the script's own dataclasses give `class`, a base's first.
    pub(super) fn fields(&self, class: &Value) -> Vec<Field> {
        let mut fields: Vec<Field> = Vec::new();
        for ancestor in self.lineage(class).iter().rev() {
            let Some(class) = self.class(ancestor).filter(|class| class.is_dataclass) else {
                continue;
            };
            for (name, annotation) in &class.fields {
                self.spend(fields.len());
                if self.check_work().is_err() {
                    return fields;
                }
                let default = self.inherited(&self.lineage(ancestor), name);
                let (annotation, at) = (annotation.clone(), annotation.origin());
                let field = Field { name: name.clone(), annotation, default, at };
                match fields.iter_mut().find(|known| known.name == *name) {
                    Some(known) => *known = field,
                    None => fields.push(field),
                }
            }
        }
        fields
    }

    /// Calls a class, or an instance that can be called.
    pub(super) fn call_object(&mut self, id: Id, arguments: &Arguments) -> Result<Value> {
        let class = Value::Object(id);
        let lineage = self.lineage(&class);
        if lineage.first().is_some_and(|it| it.is_same(&Value::Imported(PARTIAL.into()))) {
            return self.call_partial(id, arguments);
        } else if self.class(&class).is_none() {
            if self.inherited(&lineage, "__call__").is_none() {
                return Ok(self.pass_on("", arguments));
            }
            let function = self.attribute(&class, "__call__")?;
            return self.call(&function, arguments);
        }
        let id = self.add(Object::new(Shape::Instance(class.clone())));
        let instance = Value::Object(id);
        let is_dataclass = |it: &Value| self.class(it).is_some_and(|class| class.is_dataclass);
        let has_own = |it: &Value| self.inherited(std::slice::from_ref(it), "__init__").is_some();
        if lineage.iter().find(|it| is_dataclass(it) || has_own(it)).is_some_and(has_own) {
            let initialise = self.attribute(&instance, "__init__")?;
            self.call(&initialise, arguments)?;
        } else {
            self.initialise(id, arguments)?;
        }
        Ok(instance)
    }

    /// The items of a `partial` are its function and that function's first arguments.
    fn call_partial(&mut self, id: Id, arguments: &Arguments) -> Result<Value> {
        let mut all = Object::clone(&self.object(id));
        all.items.extend(arguments.positional.iter().cloned());
        for entry in &arguments.named {
            all.set(entry.clone());
        }
        let function = if all.items.is_empty() { Value::None } else { all.items.remove(0) };
        let open = all.open.or(arguments.open.clone());
        self.call(&function, &Arguments { positional: all.items, named: all.entries, open })
    }

    /// What an instance's `__init__` does, if the script has not written it.
    pub(super) fn initialise(&mut self, id: Id, arguments: &Arguments) -> Result<()> {
        let instance = Value::Object(id);
        let base = self.outside_base(&instance);
        let fields = self.fields(&instance);
        let mut arguments = arguments.clone();
        if base.is_none() {
            let positional = fields.iter().zip(std::mem::take(&mut arguments.positional));
            let at = self.at();
            arguments.named.extend(positional.map(|(it, value)| Entry::new(&it.name, value, &at)));
        }
        match base.as_ref().map(|base| (base, library_name(base))) {
            Some((_, Some(name))) => self.initialise_library(id, name, &arguments)?,
            Some((base, None)) => {
                self.initialise_record(id, &arguments);
                let cause = self.cause([base]);
                self.change(id, |object| object.open = Some(cause));
            }
            None => self.initialise_record(id, &arguments),
        }
        for Field { name, default, at, .. } in fields {
            if !arguments.named.iter().any(|entry| *entry.name() == *name) {
                let default = arguments.keyword(&name).or(default);
                let value = self.copied(&default.unwrap_or_else(|| self.unknown([])), 1);
                self.change(id, |object| object.set(Entry::new(&name, value, &at)));
            }
        }
        if self.inherited(&self.lineage(&instance), "__post_init__").is_some() {
            // The base's own runs inside this one, so nothing is set too late for it.
            let outer = self.findings.unfinished.replace(id);
            let finish = self.attribute(&instance, "__post_init__")?;
            let finished = self.call(&finish, &[].into());
            self.findings.unfinished = outer;
            finished?;
        }
        Ok(())
    }

    /// Makes each keyword argument an attribute.
    pub(super) fn initialise_record(&mut self, id: Id, arguments: &Arguments) {
        self.change(id, |object| {
            for entry in &arguments.named {
                object.set(entry.clone());
            }
            object.open = object.open.take().or(arguments.open.clone());
        });
    }

    /// A copy of `value`, and of what it holds down to `depth` levels.
    pub(super) fn copied(&mut self, value: &Value, depth: usize) -> Value {
        let is_data = |it: &Rc<Object>| !matches!(it.shape, Shape::Module { .. } | Shape::Class(_));
        let has_room = depth > 0 && self.check_work().is_ok();
        if let Value::Either(either) = value.bare()
            && has_room
        {
            let copies = either.0.iter().map(|it| self.copied(it, depth)).collect();
            return Value::Either(Rc::new((copies, either.1.clone())));
        }
        let Some(object) = self.object_of(value).filter(is_data).filter(|_| has_room) else {
            return value.clone();
        };
        let mut copy = Object::clone(&object);
        for held in copy.items.iter_mut().chain(copy.entries.iter_mut().map(|it| &mut it.value)) {
            *held = self.copied(held, depth - 1);
        }
        Value::Object(self.add(copy))
    }
}
