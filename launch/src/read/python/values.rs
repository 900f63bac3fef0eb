//! What a script's names stand for, and how the values of two branches are joined.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use super::arguments::Parser;
use super::syntax::{Function, Name, Span};
use crate::read::error::{Origin, Unknown};

/// Of more alternatives than this, only the objects are kept.
const ALTERNATIVES_MAX: usize = 6;

/// The maker of an unknown value that is no object.
const TEXT: &str = "str()";

/// An object's place in the [`Heap`].
pub(super) type Id = usize;

#[derive(Clone, Debug)]
pub(super) enum Value {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    /// A string or a path.
    Text(Name),
    /// A value as a command line or a configuration file gives it, and where.
    Given(Rc<(Value, Origin)>),
    Object(Id),
    /// Something from a module that is not read, by its dotted name.
    Imported(Name),
    Function(Rc<Closure>),
    /// A function with its first argument.
    Bound(Rc<(Value, Rc<Closure>)>),
    /// A method that Python or a library defines, with its object.
    Method(Rc<(Value, Name)>),
    /// `super()`: the object, and the class whose method is running.
    Super(Id, Id),
    /// One of several values, and what chooses among them.
    Either(Rc<(Vec<Value>, Unknown)>),
    /// With the library that made it, if one did.
    Unknown(Rc<(Unknown, Option<Name>)>),
}

#[derive(Clone, Debug)]
pub(super) struct Closure {
    pub function: Arc<Function>,
    pub scope: Id,
    /// The class that it is a method of.
    pub owner: Option<Id>,
    /// For each parameter.
    pub defaults: Vec<Option<Value>>,
    pub role: Role,
}

/// What a function's decorators make of it.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Role {
    Plain,
    Static,
    OfClass,
    Property,
    /// A decorator that is not followed may supply any argument.
    Wrapped(Unknown),
}

impl Value {
    pub(super) fn text(text: impl Into<Name>) -> Self {
        Self::Text(text.into())
    }

    pub(super) fn unknown(cause: Unknown) -> Self {
        Self::Unknown(Rc::new((cause, None)))
    }

    /// An argument or a variable, which can only be a string or a number.
    pub(super) fn unknown_text(cause: Unknown) -> Self {
        Self::Unknown(Rc::new((cause, Some(TEXT.into()))))
    }

    pub(super) fn is_unknown_text(&self) -> bool {
        matches!(self.bare(), Self::Unknown(unknown) if unknown.1.as_deref() == Some(TEXT))
    }

    pub(super) fn given(&self, origin: &Origin) -> Self {
        Self::Given(Rc::new((self.bare().clone(), origin.clone())))
    }

    /// Without the place where it was given.
    pub(super) fn bare(&self) -> &Self {
        match self {
            Self::Given(given) => &given.0,
            _ => self,
        }
    }

    pub(super) fn origin(&self) -> Option<&Origin> {
        match self {
            Self::Given(given) => Some(&given.1),
            _ => None,
        }
    }

    pub(super) fn as_text(&self) -> Option<&str> {
        match self.bare() {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    pub(super) fn as_int(&self) -> Option<i64> {
        match self.bare() {
            Self::Int(number) => Some(*number),
            Self::Bool(flag) => Some((*flag).into()),
            _ => None,
        }
    }

    pub(super) fn as_float(&self) -> Option<f64> {
        match self.bare() {
            Self::Float(number) => Some(*number),
            other => other.as_int().map(|number| number as f64),
        }
    }

    pub(super) fn as_object(&self) -> Option<Id> {
        match self.bare() {
            Self::Object(id) => Some(*id),
            _ => None,
        }
    }

    pub(super) fn is_none(&self) -> bool {
        matches!(self.bare(), Self::None)
    }

    /// The name of a PyTorch dtype.
    pub(super) fn as_dtype(&self) -> Option<&'static str> {
        let Self::Imported(name) = self.bare() else { return None };
        match name.strip_prefix("torch.")? {
            "bfloat16" => Some("bfloat16"),
            "float16" | "half" => Some("float16"),
            "float32" | "float" => Some("float32"),
            "uint8" => Some("uint8"),
            _ => None,
        }
    }

    /// Why only a run could tell it, if that is so.
    pub(super) fn cause(&self) -> Option<Unknown> {
        match self.bare() {
            Self::Either(either) => Some(either.1.clone()),
            Self::Unknown(unknown) => Some(unknown.0.clone()),
            Self::Imported(name) if self.as_dtype().is_none() => {
                let source = name.trim_start_matches("builtins.").to_owned();
                Some(Unknown { source, unset: false, variable: None })
            }
            _ => None,
        }
    }

    /// What `str` gives.
    pub(super) fn printed(&self) -> Option<String> {
        match self.bare() {
            Self::None => Some("None".into()),
            Self::Bool(flag) => Some(if *flag { "True" } else { "False" }.into()),
            Self::Int(number) => Some(number.to_string()),
            // Python spells exponents in another way.
            Self::Float(number) => Some(format!("{number:?}")).filter(|text| !text.contains('e')),
            Self::Text(text) => Some(text.to_string()),
            _ => self.as_dtype().map(|name| format!("torch.{name}")),
        }
    }

    pub(super) fn alternatives(&self) -> &[Self] {
        match self.bare() {
            Self::Either(either) => &either.0,
            _ => std::slice::from_ref(self),
        }
    }

    /// Whether nothing that follows could tell the two apart.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        match (self.bare(), other.bare()) {
            (Self::None, Self::None) | (Self::Unknown(_), Self::Unknown(_)) => true,
            (Self::Bool(a), Self::Bool(b)) => a == b,
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Float(a), Self::Float(b)) => a.to_bits() == b.to_bits(),
            (Self::Text(a), Self::Text(b)) | (Self::Imported(a), Self::Imported(b)) => a == b,
            (Self::Object(a), Self::Object(b)) => a == b,
            (Self::Function(a), Self::Function(b)) => Rc::ptr_eq(a, b),
            (Self::Bound(a), Self::Bound(b)) => Rc::ptr_eq(a, b),
            (Self::Method(a), Self::Method(b)) => Rc::ptr_eq(a, b),
            (Self::Super(a, _), Self::Super(b, _)) => a == b,
            (Self::Either(a), Self::Either(b)) => Rc::ptr_eq(a, b),
            _ => false,
        }
    }

    /// This value or the `other`, as `cause` decides.
    pub(super) fn or(&self, other: &Self, cause: &Unknown) -> Self {
        if self.is_same(other) {
            return self.clone();
        }
        let mut all = self.alternatives().to_vec();
        let mut objects: BTreeSet<Id> = all.iter().filter_map(Self::as_object).collect();
        for alternative in other.alternatives() {
            let is_new = match alternative.as_object() {
                Some(id) => objects.insert(id),
                None => !all.iter().any(|known| known.is_same(alternative)),
            };
            all.extend(is_new.then(|| alternative.clone()));
        }
        if all.len() > ALTERNATIVES_MAX {
            all.retain(|alternative| alternative.as_object().is_some());
            all.push(Self::unknown(cause.clone()));
        }
        Self::Either(Rc::new((all, cause.clone())))
    }

    /// This value, or any other.
    pub(super) fn or_unknown(&self, cause: &Unknown) -> Self {
        self.or(&Self::unknown(cause.clone()), cause)
    }

    fn may_be_anything(&self) -> bool {
        self.alternatives().iter().any(|it| matches!(it.bare(), Self::Unknown(_)))
    }
}

/// A variable, an attribute, an item or a keyword argument, and the line that sets it.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub key: Value,
    pub value: Value,
    pub at: Origin,
}

impl Entry {
    pub(super) fn new(name: &str, value: Value, at: &Origin) -> Self {
        Self { key: Value::text(name), value, at: at.clone() }
    }

    pub(super) fn name(&self) -> &str {
        self.key.as_text().unwrap_or_default()
    }

    /// The line to edit, to change its value.
    pub(super) fn origin(&self) -> &Origin {
        self.value.origin().unwrap_or(&self.at)
    }
}

#[derive(Clone, Debug)]
pub(super) enum Shape {
    List,
    Tuple,
    Dict,
    /// The variables of a call. Each `shared` name belongs to another scope.
    Scope {
        parent: Id,
        shared: Vec<(Name, Id)>,
    },
    /// With the folder that its relative imports start from.
    Module {
        name: Name,
        folder: PathBuf,
    },
    Class(Rc<Class>),
    /// Of a class of the script's, or of an imported one.
    Instance(Value),
    Parser(Rc<Parser>),
}

#[derive(Clone, Debug)]
pub(super) struct Class {
    pub name: Name,
    /// The scope in which it is defined.
    pub scope: Id,
    /// Its bases and theirs, nearest first.
    pub ancestors: Vec<Value>,
    /// The annotated names, which are a dataclass's fields.
    pub fields: Vec<(Name, Span)>,
    pub is_dataclass: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Object {
    pub shape: Shape,
    /// Of a list or a tuple.
    pub items: Vec<Value>,
    pub entries: Vec<Entry>,
    /// Why it may have entries besides these, or other items.
    pub open: Option<Unknown>,
}

impl Object {
    pub(super) fn new(shape: Shape) -> Self {
        Self { shape, items: Vec::new(), entries: Vec::new(), open: None }
    }

    pub(super) fn is_sequence(&self) -> bool {
        matches!(self.shape, Shape::List | Shape::Tuple)
    }

    pub(super) fn size(&self) -> usize {
        self.items.len() + self.entries.len()
    }

    /// Its size, with each alternative of a value counted.
    pub(super) fn weight(&self) -> usize {
        let values = self.items.iter().chain(self.entries.iter().map(|entry| &entry.value));
        values.map(|value| value.alternatives().len()).sum()
    }

    pub(super) fn find(&self, key: &Value) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.key.is_same(key))
    }

    pub(super) fn entry(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.key.as_text() == Some(name))
    }

    /// `None` only if it certainly has no such entry.
    pub(super) fn get(&self, name: &str) -> Option<Value> {
        let known = self.entry(name).map(|entry| entry.value.clone());
        known.or_else(|| self.open.clone().map(Value::unknown))
    }

    pub(super) fn set(&mut self, entry: Entry) {
        match self.entries.iter_mut().find(|known| known.key.is_same(&entry.key)) {
            Some(known) => *known = entry,
            None => self.entries.push(entry),
        }
    }

    /// Notes that any entry may have been set or removed, and any item moved.
    pub(super) fn unsettle(&mut self, cause: &Unknown) {
        for entry in &mut self.entries {
            entry.value = entry.value.or_unknown(cause);
        }
        self.open = Some(cause.clone());
    }

    /// Joins what another branch made of this object. Returns whether that left less known.
    fn join(&mut self, other: &Self, cause: &Unknown, widens: bool) -> bool {
        let mut has_lost = self.open.is_none() && other.open.is_some();
        let mut join = |ours: &mut Value, theirs: &Value| {
            if !ours.is_same(theirs) {
                has_lost |= !ours.may_be_anything();
                let either = ours.or(theirs, cause);
                *ours = if widens { either.or_unknown(cause) } else { either };
            }
        };
        // A variable that one branch does not set cannot be used after it.
        let are_variables = matches!(self.shape, Shape::Scope { .. } | Shape::Module { .. });
        let absent = Value::unknown(cause.clone());
        for (index, ours) in self.entries.iter_mut().enumerate() {
            let beside = other.entries.get(index).filter(|it| it.key.is_same(&ours.key));
            match beside.or_else(|| other.find(&ours.key)) {
                Some(theirs) => join(&mut ours.value, &theirs.value),
                None if are_variables => {}
                None => join(&mut ours.value, &absent),
            }
        }
        for (index, theirs) in other.entries.iter().enumerate() {
            let beside = self.entries.get(index).filter(|it| it.key.is_same(&theirs.key));
            if beside.or_else(|| self.find(&theirs.key)).is_none() {
                let mut added = theirs.clone();
                if !are_variables {
                    join(&mut added.value, &absent);
                }
                self.entries.push(added);
            }
        }
        for (ours, theirs) in self.items.iter_mut().zip(&other.items) {
            join(ours, theirs);
        }
        let parsers_differ = matches!((&self.shape, &other.shape),
            (Shape::Parser(a), Shape::Parser(b)) if !Rc::ptr_eq(a, b));
        if self.items.len() != other.items.len() || parsers_differ {
            has_lost |= self.open.is_none();
            self.items.extend(other.items.iter().skip(self.items.len()).cloned());
            self.open = Some(cause.clone());
        }
        self.open = self.open.take().or(other.open.clone());
        has_lost
    }
}

/// Every object, scopes included. A copy shares them until either side changes one.
#[derive(Clone, Debug, Default)]
pub(super) struct Heap(BTreeMap<Id, Rc<Object>>);

impl Heap {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn insert(&mut self, id: Id, object: Object) {
        self.0.insert(id, Rc::new(object));
    }

    pub(super) fn remove(&mut self, id: Id) {
        self.0.remove(&id);
    }

    pub(super) fn get(&self, id: Id) -> Option<&Rc<Object>> {
        self.0.get(&id)
    }

    pub(super) fn get_mut(&mut self, id: Id) -> Option<&mut Rc<Object>> {
        self.0.get_mut(&id)
    }

    /// Joins the heap of another branch. With `widens`, a value that differs may be any at all, as
    /// after a loop. Returns the entries and items compared, and whether less is now known.
    pub(super) fn join(&mut self, other: Self, cause: &Unknown, widens: bool) -> (usize, bool) {
        let (mut compared, mut has_lost) = (other.len(), false);
        for (id, theirs) in other.0 {
            let ours = self.0.entry(id).or_insert_with(|| Rc::clone(&theirs));
            if !Rc::ptr_eq(ours, &theirs) {
                compared += ours.weight() + theirs.weight();
                has_lost |= Rc::make_mut(ours).join(&theirs, cause, widens);
            }
        }
        (compared, has_lost)
    }
}
