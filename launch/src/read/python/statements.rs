//! Follows statements: assignments, branches, loops and exceptions.

use super::reader::{Exit, Path, Reader, Result, Stop, UNROLLED_MAX};
use super::syntax::{Action, Block, Case, Expression, Form, Pattern, Statement};
use super::values::{Shape, Value};
use crate::read::error::Unknown;

/// After a loop has cost this much, what its further rounds change is unknown.
const UNROLLED_OPERATIONS_MAX: usize = 1_000_000;

impl Reader<'_> {
    /// Its value is always `None`, so that a block can be a branch.
    pub(super) fn block(&mut self, block: &[Statement]) -> Result<Value> {
        for statement in block {
            self.span = statement.span.clone();
            self.step(|reader| reader.act(&statement.action))?;
        }
        Ok(Value::None)
    }

    fn act(&mut self, action: &Action) -> Result<()> {
        match action {
            Action::Evaluate(expression) => drop(self.evaluate(expression)?),
            Action::Assign { targets, value: Some(value), .. } => {
                let value = self.evaluate(value)?;
                for target in targets {
                    self.assign(target, value.clone())?;
                }
            }
            Action::Assign { value: None, .. } | Action::Pass => {}
            Action::Update { target, operator, value } => self.update(target, operator, value)?,
            Action::Delete(targets) => self.delete(targets)?,
            Action::Import { module, alias } => self.import(module, alias.as_deref())?,
            Action::ImportFrom { module, names } => self.import_from(module, names)?,
            Action::If { arms, otherwise } => drop(self.choose(arms, otherwise)?),
            Action::For { target, items, body, otherwise } => {
                let items = self.evaluate(items)?;
                self.catching(Exit::Break, |reader| {
                    reader.for_each(&items, target, &mut |reader| reader.round(body))?;
                    reader.block(otherwise)
                })?;
            }
            Action::While { condition, body, otherwise } => {
                self.catching(Exit::Break, |reader| {
                    reader.repeat_while(condition, body)?;
                    reader.block(otherwise)
                })?;
            }
            Action::Try { body, handlers, otherwise, finally } => {
                self.try_block(body, handlers, otherwise)?;
                self.block(finally)?;
            }
            Action::With { items, body } => {
                for (item, target) in items {
                    let value = self.evaluate(item)?;
                    target.iter().try_for_each(|target| self.assign(target, value.clone()))?;
                }
                self.block(body)?;
            }
            Action::Match { subject, cases } => {
                let subject = self.evaluate(subject)?;
                self.match_cases(&subject, cases)?;
            }
            Action::Define { function, decorators } => self.define(function, decorators)?,
            Action::Class { name, bases, body, decorators } => {
                self.define_class(name, bases, body, decorators)?;
            }
            Action::Return(value) => {
                let value = value.as_ref().map_or(Ok(Value::None), |it| self.evaluate(it))?;
                return Err(self.leave(Exit::Return, value));
            }
            Action::Share(is_global, names) => {
                for name in names {
                    let enclosing = self.scope_with(self.scope, name).filter(|_| !is_global);
                    let owner = enclosing.map_or_else(|| self.module(), |(scope, _)| scope);
                    let is_own = owner == self.scope;
                    self.change(self.scope, |scope| match &mut scope.shape {
                        Shape::Scope { shared, .. } if !is_own => {
                            shared.retain(|(known, _)| known != name);
                            shared.push((name.clone(), owner));
                        }
                        _ => {}
                    });
                }
            }
            Action::Assert(condition) => {
                let condition = self.test(condition)?;
                match self.truth(&condition) {
                    Some(false) => return Err(self.raise()),
                    holds => self.risks += usize::from(holds.is_none()),
                }
            }
            Action::Raise => return Err(self.raise()),
            Action::Break => return Err(self.leave(Exit::Break, Value::None)),
            Action::Continue => return Err(self.leave(Exit::Continue, Value::None)),
        }
        Ok(())
    }

    pub(super) fn raise(&mut self) -> Stop {
        self.findings.last_stop = Some(self.at());
        self.leave(Exit::Raise, Value::None)
    }

    pub(super) fn assign(&mut self, target: &Expression, value: Value) -> Result<()> {
        match &target.form {
            Form::Name(name) => self.bind(name, value),
            Form::Attribute(object, name) => {
                let object = self.evaluate(object)?;
                self.set_attribute(&object, name, &value)?;
            }
            Form::Index(container, key) => {
                let (container, key) = (self.evaluate(container)?, self.evaluate(key)?);
                self.set_item(&container, &key, &value)?;
            }
            Form::List(targets) | Form::Tuple(targets) => {
                let unpack = &mut |reader: &mut Self, value: &Value| reader.unpack(targets, value);
                self.step(|reader| reader.each(&value, unpack))?;
            }
            _ => self.forget_parts(target)?,
        }
        Ok(())
    }

    /// Forgets what a target that is not followed may change.
    fn forget_parts(&mut self, target: &Expression) -> Result<()> {
        let parts = match &target.form {
            Form::Slice(container, ..) => std::slice::from_ref(&**container),
            Form::Other(parts) => parts.as_slice(),
            _ => &[],
        };
        for part in parts {
            let value = self.evaluate(part)?;
            self.forget(&value, &self.span.cause());
        }
        Ok(())
    }

    fn unpack(&mut self, targets: &[Expression], value: &Value) -> Result<Value> {
        let has_star = targets.iter().any(|target| matches!(target.form, Form::Star(_)));
        let fits = |count: usize| count == targets.len() || has_star && count + 1 >= targets.len();
        let items = self.items(value).filter(|items| fits(items.len()));
        let spare = items.as_ref().map_or(0, |items| items.len() + 1 - targets.len());
        let any = if items.is_some() { Value::None } else { self.any_item(value) };
        let (is_known, mut items) = (items.is_some(), items.unwrap_or_default().into_iter());
        for target in targets {
            match &target.form {
                Form::Star(rest) if is_known => {
                    let list = self.new_list(items.by_ref().take(spare).collect(), None);
                    self.assign(rest, list)?;
                }
                Form::Star(rest) => {
                    let list = self.new_list(vec![any.clone()], Some(self.cause([&any])));
                    self.assign(rest, list)?;
                }
                _ => self.assign(target, items.next().unwrap_or_else(|| any.clone()))?,
            }
        }
        Ok(Value::None)
    }

    fn update(&mut self, target: &Expression, operator: &str, value: &Expression) -> Result<()> {
        let (old, operand) = (self.evaluate(target)?, self.evaluate(value)?);
        let new = self.each(&old, &mut |reader, old| {
            // Lists and dicts change in place, where other names see it.
            let method = match (reader.object_of(old).as_ref().map(|it| &it.shape), operator) {
                (Some(Shape::List), "+" | "|") => "extend",
                (Some(Shape::Dict), "|") => "update",
                (Some(Shape::List | Shape::Dict), _) => operator,
                _ => return reader.binary(old, operator, &operand),
            };
            reader.call_method(old, method, &[operand.clone()].into())?;
            Ok(old.clone())
        })?;
        self.assign(target, new)
    }

    fn delete(&mut self, targets: &[Expression]) -> Result<()> {
        for target in targets {
            match &target.form {
                Form::Tuple(targets) | Form::List(targets) => self.delete(targets)?,
                Form::Index(container, key) => {
                    let (container, key) = (self.evaluate(container)?, self.evaluate(key)?);
                    let pop = self.attribute(&container, "pop")?;
                    self.call(&pop, &[key].into())?;
                }
                _ => self.assign(target, self.unknown([]))?,
            }
        }
        Ok(())
    }

    fn choose(&mut self, mut arms: &[(Expression, Block)], otherwise: &Block) -> Result<Value> {
        while let Some(((condition, block), rest)) = arms.split_first() {
            let condition = self.test(condition)?;
            if self.truth(&condition) != Some(false) {
                return self.branch(&condition, &mut |reader, holds| {
                    if holds { reader.block(block) } else { reader.choose(rest, otherwise) }
                });
            }
            arms = rest;
        }
        self.block(otherwise)
    }

    fn match_cases(&mut self, subject: &Value, cases: &[Case]) -> Result<Value> {
        let Some((Case { pattern, body }, rest)) = cases.split_first() else {
            return Ok(Value::None);
        };
        let matches = match pattern {
            Pattern::Any => Value::Bool(true),
            Pattern::Literals(literals) => {
                let literals = self.sequence(literals, Shape::Tuple)?;
                self.compare(subject, "in", &literals)?
            }
            Pattern::Other(_) => self.unknown([subject]),
        };
        self.branch(&matches, &mut |reader, holds| {
            if !holds {
                return reader.step(|reader| reader.match_cases(subject, rest));
            }
            if let Pattern::Other(names) = pattern {
                for name in names.iter().filter(|name| !name.starts_with(char::is_uppercase)) {
                    reader.bind(name, subject.or_unknown(&reader.cause([subject])));
                }
            }
            reader.block(body)
        })
    }

    fn round(&mut self, body: &Block) -> Result<Value> {
        self.catching(Exit::Continue, |reader| reader.block(body))
    }

    /// Takes a `round` for each of `items`. Those that are unknown or too many are taken as any.
    pub(super) fn for_each(
        &mut self,
        items: &Value,
        target: &Expression,
        round: &mut dyn FnMut(&mut Self) -> Result<Value>,
    ) -> Result<()> {
        let start = self.work.get();
        if let Some(items) = self.items(items).filter(|items| items.len() <= UNROLLED_MAX) {
            let mut items = items.into_iter().peekable();
            while let Some(item) = items.next_if(|_| self.may_unroll(start)) {
                self.assign(target, item)?;
                round(self)?;
            }
            if items.peek().is_none() {
                return Ok(());
            }
        }
        let (any, cause) = (self.any_item(items), self.cause([items]));
        self.repeat_unknown(&cause, &mut |reader| {
            reader.assign(target, any.clone())?;
            round(reader)
        })
    }

    /// Whether a loop that began at `start` is still cheap. One that makes a data set is not.
    fn may_unroll(&self, start: usize) -> bool {
        self.work.get().saturating_sub(start) < UNROLLED_OPERATIONS_MAX
    }

    fn repeat_while(&mut self, condition: &Expression, body: &Block) -> Result<()> {
        let mut holds = self.evaluate(condition)?;
        let start = self.work.get();
        for _ in 0..UNROLLED_MAX {
            match self.truth(&holds) {
                Some(true) if self.may_unroll(start) => self.round(body)?,
                Some(false) => return Ok(()),
                _ => break,
            };
            holds = self.evaluate(condition)?;
        }
        self.repeat_unknown(&self.cause([&holds]), &mut |reader| {
            reader.round(body)?;
            reader.evaluate(condition)
        })
    }

    /// Takes a `round` any number of times, until one more would make nothing more unknown.
    fn repeat_unknown(
        &mut self,
        cause: &Unknown,
        round: &mut dyn FnMut(&mut Self) -> Result<Value>,
    ) -> Result<()> {
        loop {
            let before = self.snapshot();
            let after =
                self.attempt(|reader| reader.fork(cause, 1, &mut |reader, _| round(reader)))?;
            self.heap = before;
            if !after.map_or(Ok(false), |after| self.join_heap(after.heap, cause, true))? {
                return Ok(());
            }
        }
    }

    /// Which exceptions a handler takes is not followed, so any may run if the body can raise one.
    fn try_block(&mut self, body: &Block, handlers: &[Block], otherwise: &Block) -> Result<()> {
        if handlers.is_empty() {
            return self.block(body).map(drop);
        }
        let (count, risks) = (self.leavers.len(), self.risks);
        let mut raised: Vec<Path> = Vec::new();
        let end = self.attempt(|reader| {
            for statement in body {
                let (before, risks) = (reader.path(Value::None), reader.risks);
                let result = reader.block(std::slice::from_ref(statement));
                if reader.risks > risks {
                    raised.push(Path { cause: Some(statement.span.cause()), ..before });
                }
                result?;
            }
            Ok(Value::None)
        })?;
        // What a statement changed before it raised may stay changed.
        if let Some(end) = end.as_ref().filter(|_| self.risks > risks) {
            raised.push(Path { heap: end.heap.clone(), value: Value::None, cause: None });
        }
        raised.extend(self.take_leavers(Exit::Raise, count));
        let cause = raised.iter().find_map(|it| it.cause.clone()).unwrap_or(self.span.cause());
        let passed = self.attempt(|reader| {
            reader.join(end.into_iter().collect())?;
            reader.block(otherwise)
        })?;
        let handled = self.attempt(|reader| {
            reader.join(raised)?;
            reader.fork(&cause, handlers.len(), &mut |reader, index| {
                reader.block(handlers.get(index).map_or(&[], Vec::as_slice))
            })
        })?;
        let handled = handled.map(|path| Path { cause: Some(cause), ..path });
        self.join(passed.into_iter().chain(handled).collect()).map(drop)
    }
}
