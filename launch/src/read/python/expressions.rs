//! Follows expressions.

use super::calls::{Arguments, called_name};
use super::introspection::is_parameters;
use super::reader::{Reader, Result};
use super::syntax::{Clause, Expression, Form};
use super::values::{Entry, Id, Object, Role, Shape, Value};

impl Reader<'_> {
    pub(super) fn evaluate(&mut self, expression: &Expression) -> Result<Value> {
        let outer = std::mem::replace(&mut self.span, expression.span.clone());
        let value = self.step(|reader| reader.form(&expression.form));
        self.span = outer;
        value.inspect(|value| self.spend_on(value))
    }

    fn form(&mut self, form: &Form) -> Result<Value> {
        match form {
            Form::None => Ok(Value::None),
            Form::Bool(flag) => Ok(Value::Bool(*flag)),
            Form::Int(number) => Ok(Value::Int(*number)),
            Form::Float(number) => Ok(Value::Float(*number)),
            Form::Text(text) => Ok(Value::Text(text.clone())),
            Form::Joined(parts) => {
                let parts = self.all(parts)?;
                self.concatenate(&parts, "")
            }
            Form::Name(name) => Ok(self.look_up(name)),
            Form::Attribute(object, name) => {
                let object = self.evaluate(object)?;
                self.attribute(&object, name)
            }
            Form::Index(container, key) => {
                let (container, key) = (self.evaluate(container)?, self.evaluate(key)?);
                self.item(&container, &key)
            }
            Form::Slice(value, start, end) => {
                let value = self.evaluate(value)?;
                let mut bound = |it: &Option<Box<Expression>>| {
                    it.as_ref().map_or(Ok(Value::None), |it| self.evaluate(it))
                };
                let (start, end) = (bound(start)?, bound(end)?);
                self.slice(&value, &start, &end)
            }
            Form::Call(function, arguments) => {
                let function = self.evaluate(function)?;
                let arguments = self.arguments(arguments)?;
                self.call(&function, &arguments)
            }
            Form::List(items) => self.sequence(items, Shape::List),
            Form::Tuple(items) => self.sequence(items, Shape::Tuple),
            Form::Dict(pairs) => {
                let id = self.add(Object::new(Shape::Dict));
                pairs.iter().try_for_each(|pair| self.add_element(id, pair))?;
                Ok(Value::Object(id))
            }
            Form::Comprehension(element, clauses) => {
                if let Some(names) = self.names_of_fields(element, clauses)? {
                    return Ok(names);
                }
                let is_dict = matches!(element.form, Form::Pair(..));
                let id = self.add(Object::new(if is_dict { Shape::Dict } else { Shape::List }));
                let scope = self.new_scope(self.scope);
                self.within(scope, |reader| reader.comprehend(id, element, clauses))?;
                Ok(Value::Object(id))
            }
            Form::Not(operand) => {
                let operand = self.evaluate(operand)?;
                Ok(self.known(self.truth(&operand).map(|holds| !holds), [&operand]))
            }
            Form::Negative(operand) => {
                let operand = self.evaluate(operand)?;
                self.binary(&Value::Int(0), "-", &operand)
            }
            Form::Binary(left, operator, right) => {
                let (left, right) = (self.evaluate(left)?, self.evaluate(right)?);
                self.binary(&left, operator, &right)
            }
            Form::And(left, right) => self.short_circuit(left, false, right),
            Form::Or(left, right) => self.short_circuit(left, true, right),
            Form::Compare(first, rest) => self.chain(first, rest),
            Form::Choice(parts) => {
                let [condition, then, otherwise] = &**parts;
                let condition = self.test(condition)?;
                self.branch(&condition, &mut |reader, holds| {
                    reader.evaluate(if holds { then } else { otherwise })
                })
            }
            Form::Binding(name, value) => {
                let value = self.evaluate(value)?;
                self.bind(name, value.clone());
                Ok(value)
            }
            Form::Lambda(function) => self.close_over(function, Role::Plain),
            Form::Other(parts) => {
                let parts = self.all(parts)?;
                let cause = self.cause(&parts);
                let all = self.new_list(parts, Some(cause));
                Ok(self.any_item(&all))
            }
            Form::Keyword(_, inner)
            | Form::Pair(_, inner)
            | Form::Star(inner)
            | Form::DoubleStar(inner) => {
                let inner = self.evaluate(inner)?;
                Ok(self.unknown([&inner]))
            }
        }
    }

    /// A truth that may be unknown because of `inputs`.
    pub(super) fn known<'v>(
        &self,
        truth: Option<bool>,
        inputs: impl IntoIterator<Item = &'v Value>,
    ) -> Value {
        truth.map_or_else(|| self.unknown(inputs), Value::Bool)
    }

    fn all(&mut self, expressions: &[Expression]) -> Result<Vec<Value>> {
        expressions.iter().map(|expression| self.evaluate(expression)).collect()
    }

    /// `left or right` if it stops at a value that is true, and otherwise `left and right`.
    fn short_circuit(
        &mut self,
        left: &Expression,
        stops_at: bool,
        right: &Expression,
    ) -> Result<Value> {
        let left = self.evaluate(left)?;
        self.each(&left, &mut |reader, left| {
            reader.branch(left, &mut |reader, holds| {
                if holds == stops_at { Ok(left.clone()) } else { reader.evaluate(right) }
            })
        })
    }

    /// A value with the truth of `condition`. That of `unknown and False` is known, unlike its value.
    pub(super) fn test(&mut self, condition: &Expression) -> Result<Value> {
        let (left, stops_at, right) = match &condition.form {
            Form::And(left, right) => (left, false, right),
            Form::Or(left, right) => (left, true, right),
            _ => return self.evaluate(condition),
        };
        let left = self.step(|reader| reader.test(left))?;
        self.branch(&left, &mut |reader, holds| {
            if holds == stops_at { Ok(Value::Bool(holds)) } else { reader.test(right) }
        })
    }

    fn chain(&mut self, first: &Expression, rest: &[(&str, Expression)]) -> Result<Value> {
        let mut left = self.evaluate(first)?;
        let mut all = Value::Bool(true);
        for (operator, right) in rest {
            let right = self.evaluate(right)?;
            let holds = self.compare(&left, operator, &right)?;
            match self.truth(&holds) {
                Some(true) => {}
                Some(false) => return Ok(Value::Bool(false)),
                None => all = holds,
            }
            left = right;
        }
        Ok(all)
    }

    pub(super) fn sequence(&mut self, items: &[Expression], shape: Shape) -> Result<Value> {
        let mut sequence = Object::new(shape);
        for item in items {
            if let Form::Star(inner) = &item.form {
                let inner = self.evaluate(inner)?;
                let (items, open) = self.listed(&inner);
                sequence.items.extend(items);
                sequence.open = sequence.open.or(open);
            } else {
                sequence.items.push(self.evaluate(item)?);
            }
        }
        Ok(Value::Object(self.add(sequence)))
    }

    /// Adds an item to a list, or a pair or another's pairs to a dict.
    fn add_element(&mut self, id: Id, element: &Expression) -> Result<()> {
        let container = Value::Object(id);
        match &element.form {
            Form::Pair(key, value) => {
                let (key, value) = (self.evaluate(key)?, self.evaluate(value)?);
                self.within(self.scope, |reader| {
                    reader.span = element.span.clone();
                    reader.set_item(&container, &key, &value)
                })?;
            }
            Form::DoubleStar(other) => {
                let other = self.evaluate(other)?;
                self.merge_into(id, &other)?;
            }
            _ => {
                let item = self.evaluate(element)?;
                self.change(id, |list| list.items.push(item));
            }
        }
        Ok(())
    }

    /// The value of `field.name for field in fields(CLASS)`, if that is a library's class.
    fn names_of_fields(
        &mut self,
        element: &Expression,
        clauses: &[Clause],
    ) -> Result<Option<Value>> {
        let (Form::Attribute(_, name), [Clause::For { items, .. }]) = (&element.form, clauses)
        else {
            return Ok(None);
        };
        if &**name != "name" || called_name(items) != "fields" {
            return Ok(None);
        }
        Ok(Some(self.evaluate(items)?).filter(is_parameters))
    }

    fn comprehend(&mut self, id: Id, element: &Expression, clauses: &[Clause]) -> Result<Value> {
        let rest = clauses.get(1..).unwrap_or_default();
        let mut go_on = |reader: &mut Self| reader.step(|it| it.comprehend(id, element, rest));
        match clauses.first() {
            None => self.add_element(id, element)?,
            Some(Clause::If(condition)) => {
                let condition = self.test(condition)?;
                self.branch(&condition, &mut |reader, holds| {
                    if holds { go_on(reader) } else { Ok(Value::None) }
                })?;
            }
            Some(Clause::For { target, items }) => {
                let items = self.evaluate(items)?;
                self.for_each(&items, target, &mut go_on)?;
            }
        }
        Ok(Value::None)
    }

    fn arguments(&mut self, written: &[Expression]) -> Result<Arguments> {
        let mut arguments = Arguments::default();
        for argument in written {
            match &argument.form {
                Form::Keyword(name, value) => {
                    let value = self.evaluate(value)?;
                    let at = argument.span.origin();
                    arguments.named.push(Entry { key: Value::Text(name.clone()), value, at });
                }
                Form::Star(inner) => {
                    let inner = self.evaluate(inner)?;
                    match self.items(&inner) {
                        Some(items) => arguments.positional.extend(items),
                        None => {
                            let cause = self.cause([&inner]);
                            self.forget(&inner, &cause);
                            arguments.open = Some(cause);
                        }
                    }
                }
                Form::DoubleStar(inner) => {
                    let inner = self.evaluate(inner)?;
                    let copy = self.add(Object::new(Shape::Dict));
                    self.merge_into(copy, &inner)?;
                    let copy = self.object(copy);
                    arguments.named.extend(copy.entries.iter().cloned());
                    arguments.open = arguments.open.or(copy.open.clone());
                }
                _ => arguments.positional.push(self.evaluate(argument)?),
            }
        }
        Ok(arguments)
    }

    /// What a loop over `value` would get, if all of that is known.
    pub(super) fn items(&self, value: &Value) -> Option<Vec<Value>> {
        let object = self.object_of(value).filter(|object| object.open.is_none())?;
        self.spend(object.size() * 4);
        match object.shape {
            Shape::List | Shape::Tuple => Some(object.items.clone()),
            Shape::Dict => Some(object.entries.iter().map(|entry| entry.key.clone()).collect()),
            _ => None,
        }
    }

    /// Any one item of `value`. It may be each of the objects in it, so that a change reaches them.
    pub(super) fn any_item(&self, value: &Value) -> Value {
        let objects: Vec<_> =
            value.alternatives().iter().filter_map(|it| self.object_of(it)).collect();
        let open = objects.iter().find_map(|object| object.open.clone());
        let cause = open.unwrap_or_else(|| self.cause([value]));
        let held = objects.iter().flat_map(|object| {
            object.items.iter().chain(object.entries.iter().map(|entry| &entry.value))
        });
        let mut ids: Vec<Id> =
            held.flat_map(Value::alternatives).filter_map(Value::as_object).collect();
        self.spend(ids.len() * 4);
        ids.sort_unstable();
        ids.dedup();
        let unknown = Value::unknown(cause.clone());
        if ids.is_empty() {
            return unknown;
        }
        Value::Either((ids.into_iter().map(Value::Object).chain([unknown]).collect(), cause).into())
    }
}
