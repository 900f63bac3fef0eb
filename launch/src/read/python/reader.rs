//! The state of one reading of a script: its objects, its branches and its limits.
//!
//! A branch on an unknown is taken both ways, each from a copy of the heap, and the copies are then
//! joined. A path that returns or breaks early leaves its heap with the call or the loop, to be
//! joined where that ends.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::arguments::CommandLine;
use super::modules::Files;
use super::syntax::{Name, Span};
use super::trainers::Findings;
use super::values::{Entry, Heap, Id, Object, Shape, Value};
use crate::read::command::Invocation;
use crate::read::error::{LaunchError, Limit, Origin, Unknown};

/// What evaluating one statement or expression counts as.
const OPERATIONS_PER_STEP: usize = 40;
/// What copying or joining one object, entry or item counts as.
const OPERATIONS_PER_COPY: usize = 4;
/// What reading a configuration file counts as.
pub(super) const OPERATIONS_PER_FILE: usize = 300_000;

/// A loop of more rounds is not followed round by round, and what it changes is unknown.
pub(super) const UNROLLED_MAX: usize = 256;

/// The variables that the script sets.
pub(super) const ENVIRONMENT: Id = 0;
/// The modules that have been read, by their paths.
pub(super) const MODULES: Id = 1;

/// Why a path goes no further.
pub(super) enum Stop {
    /// It returns, breaks, raises or exits.
    Ended,
    Error(Box<LaunchError>),
}

impl From<LaunchError> for Stop {
    fn from(error: LaunchError) -> Self {
        Self::Error(error.into())
    }
}

pub(super) type Result<T> = std::result::Result<T, Stop>;

/// Where a path that ends early goes on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Exit {
    Return,
    Break,
    Continue,
    Raise,
}

/// A path that is waiting to be joined with others.
pub(super) struct Path {
    pub heap: Heap,
    pub value: Value,
    /// The condition on which it was taken.
    pub cause: Option<Unknown>,
}

pub(super) struct Reader<'a> {
    pub run: &'a Invocation,
    pub files: &'a Files,
    pub command_line: CommandLine<'a>,
    pub findings: Findings,
    pub heap: Heap,
    /// The scope of the running code.
    pub scope: Id,
    /// The statement or call that is being evaluated.
    pub span: Span,
    /// The functions that are running, by their addresses.
    pub calls: Vec<usize>,
    /// Every function that has run, and what that has cost.
    pub called: BTreeMap<usize, usize>,
    /// How many functions and classes have been defined. Each keeps its scope alive.
    pub definitions: usize,
    /// How many things have been done that could raise an exception.
    pub risks: usize,
    pub leavers: Vec<(Exit, Path)>,
    pub work: Cell<usize>,
    /// The innermost unknown condition.
    condition: Option<Unknown>,
    next_id: Id,
    depth: usize,
    text_bytes: usize,
}

impl<'a> Reader<'a> {
    pub(super) fn new(
        run: &'a Invocation,
        files: &'a Files,
        command_line: CommandLine<'a>,
        span: Span,
    ) -> Self {
        let mut heap = Heap::default();
        heap.insert(ENVIRONMENT, Object::new(Shape::Dict));
        heap.insert(MODULES, Object::new(Shape::Module { name: "".into(), folder: "".into() }));
        Self {
            run,
            files,
            command_line,
            findings: Findings::default(),
            heap,
            scope: MODULES,
            span,
            calls: Vec::new(),
            called: BTreeMap::new(),
            definitions: 0,
            risks: 0,
            leavers: Vec::new(),
            work: Cell::new(0),
            condition: None,
            next_id: MODULES + 1,
            depth: 0,
            text_bytes: 0,
        }
    }

    pub(super) fn at(&self) -> Origin {
        self.span.origin()
    }

    /// The limit is checked at the next step.
    pub(super) fn spend(&self, operations: usize) {
        self.work.set(self.work.get().saturating_add(operations));
    }

    /// Counts going through the alternatives of `value`.
    pub(super) fn spend_on(&self, value: &Value) {
        self.spend(value.alternatives().len().saturating_sub(1) * OPERATIONS_PER_STEP);
    }

    pub(super) fn check_work(&self) -> Result<()> {
        if self.work.get() > Limit::WORK.0 {
            return Err(Limit::WORK.exceeded(&self.at()).into());
        }
        Ok(())
    }

    /// Takes one step, one level further in.
    pub(super) fn step<T>(&mut self, take: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.spend(OPERATIONS_PER_STEP);
        self.check_work()?;
        if self.depth >= Limit::NESTING.0 * 2 {
            return Err(Limit::NESTING.exceeded(&self.at()).into());
        }
        self.depth += 1;
        let result = take(self);
        self.depth -= 1;
        result
    }

    /// Runs `body` with the variables of another scope.
    pub(super) fn within<T>(&mut self, scope: Id, body: impl FnOnce(&mut Self) -> T) -> T {
        let outer = (std::mem::replace(&mut self.scope, scope), self.span.clone());
        let result = body(self);
        (self.scope, self.span) = outer;
        result
    }

    /// Counts a string that is about to be made.
    pub(super) fn make_room(&mut self, bytes: usize) -> Result<()> {
        self.text_bytes = self.text_bytes.saturating_add(bytes);
        Ok(Limit::EXPANSION.check(self.text_bytes, &self.at())?)
    }

    pub(super) fn new_text(&mut self, text: &str) -> Result<Value> {
        self.make_room(text.len())?;
        Ok(Value::text(text))
    }

    pub(super) fn add(&mut self, object: Object) -> Id {
        self.spend(OPERATIONS_PER_STEP * (1 + object.size()));
        self.next_id += 1;
        self.heap.insert(self.next_id, object);
        self.next_id
    }

    pub(super) fn new_list(&mut self, items: Vec<Value>, open: Option<Unknown>) -> Value {
        Value::Object(self.add(Object { items, open, ..Object::new(Shape::List) }))
    }

    pub(super) fn new_tuple(&mut self, items: Vec<Value>) -> Value {
        Value::Object(self.add(Object { items, ..Object::new(Shape::Tuple) }))
    }

    pub(super) fn new_object(
        &mut self,
        shape: Shape,
        entries: Vec<Entry>,
        open: Option<Unknown>,
    ) -> Value {
        Value::Object(self.add(Object { entries, open, ..Object::new(shape) }))
    }

    /// Counts a search through its entries. One that only another branch has made is unknown.
    pub(super) fn object(&self, id: Id) -> Rc<Object> {
        let lost = || Object { open: Some(self.span.cause()), ..Object::new(Shape::Dict) };
        let object = self.heap.get(id).cloned().unwrap_or_else(|| Rc::new(lost()));
        self.spend(object.size());
        object
    }

    pub(super) fn object_of(&self, value: &Value) -> Option<Rc<Object>> {
        value.as_object().map(|id| self.object(id))
    }

    pub(super) fn change(&mut self, id: Id, change: impl FnOnce(&mut Object)) {
        let Some(object) = self.heap.get_mut(id) else { return };
        let each = if Rc::strong_count(object) > 1 { OPERATIONS_PER_COPY } else { 1 };
        let before = object.size();
        let object = Rc::make_mut(object);
        change(object);
        let added = object.size().saturating_sub(before);
        self.spend(before * each + added * OPERATIONS_PER_STEP);
    }

    pub(super) fn set(&mut self, id: Id, name: &str, value: Value) {
        let entry = Entry::new(name, value, &self.at());
        self.change(id, |object| object.set(entry));
    }

    /// The result of what is being evaluated, which is not followed. Its cause is that of the first
    /// of `inputs` to have one.
    pub(super) fn unknown<'v>(&self, inputs: impl IntoIterator<Item = &'v Value>) -> Value {
        Value::unknown(self.cause(inputs))
    }

    pub(super) fn cause<'v>(&self, inputs: impl IntoIterator<Item = &'v Value>) -> Unknown {
        inputs.into_iter().find_map(Value::cause).unwrap_or_else(|| self.span.cause())
    }

    pub(super) fn snapshot(&self) -> Heap {
        self.spend(self.heap.len() * OPERATIONS_PER_COPY);
        self.heap.clone()
    }

    /// This path as it stands.
    pub(super) fn path(&self, value: Value) -> Path {
        Path { heap: self.snapshot(), value, cause: self.condition.clone() }
    }

    /// Ends this path, which goes on where `exit` leads.
    pub(super) fn leave(&mut self, exit: Exit, value: Value) -> Stop {
        // No copy is needed, since whatever goes on next brings its own heap.
        let heap = std::mem::take(&mut self.heap);
        self.leavers.push((exit, Path { heap, value, cause: self.condition.clone() }));
        Stop::Ended
    }

    /// Runs `body`, and returns its path if that goes on.
    pub(super) fn attempt(
        &mut self,
        body: impl FnOnce(&mut Self) -> Result<Value>,
    ) -> Result<Option<Path>> {
        match body(self) {
            Ok(value) => {
                Ok(Some(Path { heap: std::mem::take(&mut self.heap), value, cause: None }))
            }
            Err(Stop::Ended) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The paths that have left by `exit` since there were `count` leavers.
    pub(super) fn take_leavers(&mut self, exit: Exit, count: usize) -> Vec<Path> {
        let recent = self.leavers.split_off(count.min(self.leavers.len()));
        self.spend(recent.len());
        let (taken, others): (Vec<_>, Vec<_>) = recent.into_iter().partition(|it| it.0 == exit);
        self.leavers.extend(others);
        taken.into_iter().map(|(_, path)| path).collect()
    }

    /// Runs `body`, and goes on from its end and from each place where it leaves by `exit`.
    pub(super) fn catching(
        &mut self,
        exit: Exit,
        body: impl FnOnce(&mut Self) -> Result<Value>,
    ) -> Result<Value> {
        let count = self.leavers.len();
        let end = self.attempt(body)?;
        let mut paths = self.take_leavers(exit, count);
        paths.extend(end);
        self.join(paths)
    }

    /// Goes on from all of `paths` at once.
    pub(super) fn join(&mut self, paths: Vec<Path>) -> Result<Value> {
        let cause = paths.iter().find_map(|path| path.cause.clone());
        let mut paths = paths.into_iter();
        let Path { heap, mut value, .. } = paths.next().ok_or(Stop::Ended)?;
        self.heap = heap;
        for path in paths {
            let cause = cause.clone().unwrap_or_else(|| self.span.cause());
            self.join_heap(path.heap, &cause, false)?;
            self.spend_on(&value);
            self.spend_on(&path.value);
            value = value.or(&path.value, &cause);
        }
        Ok(value)
    }

    /// Returns whether less is known for it.
    pub(super) fn join_heap(&mut self, other: Heap, cause: &Unknown, widens: bool) -> Result<bool> {
        let (compared, has_lost) = self.heap.join(other, cause, widens);
        self.spend(compared * OPERATIONS_PER_COPY);
        self.check_work()?;
        Ok(has_lost)
    }

    /// Takes each of `count` branches, among which `cause` chooses.
    pub(super) fn fork(
        &mut self,
        cause: &Unknown,
        count: usize,
        branch: &mut dyn FnMut(&mut Self, usize) -> Result<Value>,
    ) -> Result<Value> {
        let outer = self.condition.replace(cause.clone());
        let start = std::mem::take(&mut self.heap);
        let mut paths = Vec::new();
        for index in 0..count {
            self.heap = start.clone();
            self.spend(start.len() * OPERATIONS_PER_COPY);
            let path = self.attempt(|reader| reader.step(|reader| branch(reader, index)))?;
            paths.extend(path.map(|path| Path { cause: Some(cause.clone()), ..path }));
        }
        self.condition = outer;
        self.join(paths)
    }

    /// Takes the branch that `condition` chooses, or both.
    pub(super) fn branch(
        &mut self,
        condition: &Value,
        branch: &mut dyn FnMut(&mut Self, bool) -> Result<Value>,
    ) -> Result<Value> {
        match self.truth(condition) {
            Some(holds) => branch(self, holds),
            None => {
                let cause = self.cause([condition]);
                self.fork(&cause, 2, &mut |reader, index| branch(reader, index == 0))
            }
        }
    }

    /// Applies `action` to whichever of its alternatives `value` is.
    pub(super) fn each(
        &mut self,
        value: &Value,
        action: &mut dyn FnMut(&mut Self, &Value) -> Result<Value>,
    ) -> Result<Value> {
        let Value::Either(either) = value.bare() else { return action(self, value) };
        let (alternatives, cause) = &**either;
        self.fork(cause, alternatives.len(), &mut |reader, index| {
            alternatives.get(index).map_or(Err(Stop::Ended), |it| action(reader, it))
        })
    }

    /// Whether `value` counts as true, if that is known.
    pub(super) fn truth(&self, value: &Value) -> Option<bool> {
        match value.bare() {
            Value::None => Some(false),
            Value::Text(text) => Some(!text.is_empty()),
            Value::Object(id) => {
                let object = self.object(*id);
                let is_container = object.is_sequence() || matches!(object.shape, Shape::Dict);
                let is_certain = |entry: &Entry| !matches!(entry.value, Value::Either(_));
                let is_settled = object.open.is_none() && object.entries.iter().all(is_certain);
                if is_container { is_settled.then(|| object.size() > 0) } else { Some(true) }
            }
            Value::Either(either) => {
                let mut truths = either.0.iter().map(|it| self.truth(it));
                let first = truths.next()??;
                truths.all(|truth| truth == Some(first)).then_some(first)
            }
            other if other.cause().is_some() => None,
            other => Some(other.as_float() != Some(0.0)),
        }
    }

    /// Forgets all that is known of `value` and of what it holds, because code that is not followed
    /// may change it.
    pub(super) fn forget(&mut self, value: &Value, cause: &Unknown) {
        let mut waiting = vec![value.clone()];
        let mut seen = BTreeSet::new();
        let mut functions = BTreeSet::new();
        while let Some(value) = waiting.pop().filter(|_| self.check_work().is_ok()) {
            match value.bare() {
                Value::Either(either) => waiting.extend(either.0.iter().cloned()),
                Value::Method(method) => waiting.push(method.0.clone()),
                Value::Bound(bound) => waiting.push(bound.0.clone()),
                Value::Function(closure) if functions.insert(Rc::as_ptr(closure)) => {
                    waiting.extend(self.forget_writes(closure, cause));
                }
                Value::Object(id) if seen.insert(*id) => {
                    let object = self.object(*id);
                    if matches!(object.shape, Shape::Module { .. } | Shape::Class(_)) {
                        continue;
                    }
                    self.spend(object.weight() * OPERATIONS_PER_STEP);
                    waiting.extend(object.items.iter().cloned());
                    waiting.extend(object.entries.iter().map(|entry| entry.value.clone()));
                    if !matches!(object.shape, Shape::Tuple) {
                        self.change(*id, |object| object.unsettle(cause));
                    }
                }
                _ => {}
            }
        }
    }

    /// The scope, from `scope` outwards, that has the variable.
    pub(super) fn scope_with(&self, mut scope: Id, name: &str) -> Option<(Id, Value)> {
        let mut is_innermost = true;
        loop {
            let object = self.object(scope);
            // A class's body is not in scope in its methods.
            let is_visible = is_innermost || !matches!(object.shape, Shape::Class(_));
            if let Some(value) = object.get(name).filter(|_| is_visible) {
                return Some((scope, value));
            }
            is_innermost = false;
            scope = match &object.shape {
                Shape::Scope { parent, shared } => owner(shared, name).unwrap_or(*parent),
                Shape::Class(class) => class.scope,
                _ => return None,
            };
        }
    }

    pub(super) fn look_up(&self, name: &str) -> Value {
        let builtin = || Value::Imported(format!("builtins.{name}").into());
        self.scope_with(self.scope, name).map_or_else(builtin, |(_, value)| value)
    }

    pub(super) fn bind(&mut self, name: &str, value: Value) {
        let scope = match &self.object(self.scope).shape {
            Shape::Scope { shared, .. } => owner(shared, name).unwrap_or(self.scope),
            _ => self.scope,
        };
        self.set(scope, name, value);
    }

    /// The module that the running code belongs to.
    pub(super) fn module(&self) -> Id {
        let mut scope = self.scope;
        loop {
            scope = match &self.object(scope).shape {
                Shape::Scope { parent, .. } => *parent,
                Shape::Class(class) => class.scope,
                _ => return scope,
            };
        }
    }

    pub(super) fn new_scope(&mut self, parent: Id) -> Id {
        self.add(Object::new(Shape::Scope { parent, shared: Vec::new() }))
    }
}

fn owner(shared: &[(Name, Id)], name: &str) -> Option<Id> {
    shared.iter().find(|(known, _)| **known == *name).map(|(_, scope)| *scope)
}
