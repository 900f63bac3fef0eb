//! Defines and calls the script's own functions, and decides what any other call may change.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use super::reader::{Exit, Reader, Result};
use super::syntax::{Action, Expression, Form, Function, Name, Statement};
use super::values::{Closure, Entry, Role, Shape, Value};
use crate::read::error::{Limit, Unknown};

/// A function that has cost this much is at work on data, and further calls are not followed.
const FUNCTION_OPERATIONS_MAX: usize = 500_000;

/// Enough to merge nested configurations. A call that is deeper in itself is not followed.
const RECURSION_MAX: usize = 4;

/// Libraries that do not change the objects that they are given, apart from what we follow.
const READING_LIBRARIES: &str = "accelerate clearml comet_ml datasets datetime huggingface_hub \
    json logging loguru math mlflow numpy os pandas pathlib peft pickle pprint re rich shutil \
    swanlab sys tabulate time torch tqdm trackio transformers trl typing wandb warnings weave \
    yaml";

/// Functions and methods of any library that only show or test their arguments.
const READING_CALLS: &str = "callable critical debug dir display dump dumps error exception format \
    hash id info issubclass join log pformat pprint print repr success type warn warning write";

/// Decorators that leave a function's arguments and result as they are.
const PLAIN_DECORATORS: &str =
    "abstractmethod cache inference_mode lru_cache no_grad override record wraps";

pub(super) fn is_among(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|known| known == word)
}

/// The first and the last part of a dotted name.
pub(super) fn ends(name: &str) -> (&str, &str) {
    (name.split('.').next().unwrap_or(name), name.rsplit('.').next().unwrap_or(name))
}

/// Whether it is a variable or an argument, which is then the best cause of all that is made from it.
fn can_be_supplied(cause: &Unknown) -> bool {
    cause.unset || cause.variable.is_some()
}

#[derive(Clone, Debug, Default)]
pub(super) struct Arguments {
    pub positional: Vec<Value>,
    pub named: Vec<Entry>,
    /// Why there may be more.
    pub open: Option<Unknown>,
}

impl<const N: usize> From<[Value; N]> for Arguments {
    fn from(positional: [Value; N]) -> Self {
        Self { positional: positional.into(), ..Self::default() }
    }
}

impl Arguments {
    /// The argument that has this `position` or this `name`, if there may be one.
    pub(super) fn get(&self, position: usize, name: &str) -> Option<Value> {
        self.positional.get(position).cloned().or_else(|| self.keyword(name))
    }

    pub(super) fn keyword(&self, name: &str) -> Option<Value> {
        let known = self.named.iter().find(|entry| entry.name() == name);
        known.map(|entry| entry.value.clone()).or_else(|| self.open.clone().map(Value::unknown))
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &Value> {
        self.positional.iter().chain(self.named.iter().map(|entry| &entry.value))
    }

    fn after(&self, first: &Value) -> Self {
        let mut longer = self.clone();
        longer.positional.insert(0, first.clone());
        longer
    }
}

impl Reader<'_> {
    pub(super) fn define(
        &mut self,
        function: &Arc<Function>,
        decorators: &[Expression],
    ) -> Result<()> {
        let mut role = Role::Plain;
        let mut own = Vec::new();
        for decorator in decorators {
            role = match called_name(decorator) {
                "staticmethod" => Role::Static,
                "classmethod" => Role::OfClass,
                "property" | "cached_property" => Role::Property,
                "setter" | "deleter" => return Ok(()),
                name if is_among(PLAIN_DECORATORS, name) => role,
                _ if self.is_own_decorator(decorator) => {
                    own.push(decorator);
                    role
                }
                _ => Role::Wrapped(decorator.span.cause()),
            };
        }
        let mut closure = self.close_over(function, role)?;
        for decorator in own.into_iter().rev() {
            closure = match self.decorate(decorator, &closure)? {
                wrapper @ Value::Function(_) => wrapper,
                _ => self.close_over(function, Role::Wrapped(decorator.span.cause()))?,
            };
        }
        self.bind(&function.name, closure);
        Ok(())
    }

    /// Whether the script defines it. Such a decorator is followed, since it may fill a registry.
    pub(super) fn is_own_decorator(&self, decorator: &Expression) -> bool {
        let function = match &decorator.form {
            Form::Call(function, _) => function,
            _ => decorator,
        };
        root(function).is_some_and(|name| {
            matches!(self.look_up(&name), Value::Function(_) | Value::Bound(_) | Value::Object(_))
        })
    }

    pub(super) fn decorate(&mut self, decorator: &Expression, defined: &Value) -> Result<Value> {
        let decorator = self.evaluate(decorator)?;
        self.call(&decorator, &[defined.clone()].into())
    }

    pub(super) fn close_over(&mut self, function: &Arc<Function>, role: Role) -> Result<Value> {
        self.spend(function.parameters.len());
        self.definitions += 1;
        let mut defaults = Vec::new();
        for parameter in &function.parameters {
            defaults.push(parameter.default.as_ref().map(|it| self.evaluate(it)).transpose()?);
        }
        let owner = matches!(self.object(self.scope).shape, Shape::Class(_)).then_some(self.scope);
        let function = Arc::clone(function);
        Ok(Value::Function(Rc::new(Closure { function, scope: self.scope, owner, defaults, role })))
    }

    pub(super) fn call(&mut self, callee: &Value, arguments: &Arguments) -> Result<Value> {
        self.spend(arguments.positional.len() + arguments.named.len().saturating_pow(2));
        let call = &mut |reader: &mut Self, callee: &Value| match callee.bare() {
            Value::Function(closure) => reader.call_function(closure, arguments),
            Value::Bound(bound) => reader.call_function(&bound.1, &arguments.after(&bound.0)),
            Value::Method(method) => reader.call_method(&method.0, &method.1, arguments),
            Value::Imported(name) => reader.call_imported(name, arguments),
            Value::Object(id) => reader.call_object(*id, arguments),
            // Whichever of its classes Transformers is asked for, this loads the same checkpoint.
            Value::Unknown(unknown)
                if unknown.1.as_deref() == Some("transformers.from_pretrained") =>
            {
                Ok(reader.load_model(arguments))
            }
            Value::Unknown(unknown) => {
                let result = reader.pass_on(unknown.1.as_deref().unwrap_or_default(), arguments);
                Ok(if can_be_supplied(&unknown.0) { callee.clone() } else { result })
            }
            _ => Ok(reader.pass_on("", arguments)),
        };
        self.step(|reader| reader.each(callee, call))
    }

    /// A call of `name` that is not followed. It may change whatever it is given.
    pub(super) fn pass_on(&mut self, name: &str, arguments: &Arguments) -> Value {
        self.risks += 1;
        self.note_call(name, arguments);
        let (library, function) = ends(name);
        let only_reads = is_among(READING_LIBRARIES, library) || is_among(READING_CALLS, function);
        let cause = self.span.cause();
        for argument in arguments.values() {
            if !only_reads || matches!(argument, Value::Function(_)) {
                self.forget(argument, &cause);
                self.review_trainer(argument);
            }
        }
        let variable = arguments.values().filter_map(Value::cause).find(can_be_supplied);
        Value::Unknown(Rc::new((variable.unwrap_or(cause), Some(library.into()))))
    }

    fn call_function(&mut self, closure: &Rc<Closure>, arguments: &Arguments) -> Result<Value> {
        let function = &closure.function;
        let identity = Arc::as_ptr(function) as usize;
        let cost = *self.called.entry(identity).or_default();
        let is_costly = cost > FUNCTION_OPERATIONS_MAX && !function.span.text().contains("Trainer");
        let running = self.calls.iter().filter(|call| **call == identity).count();
        if is_costly || running >= RECURSION_MAX || self.calls.len() >= Limit::DEPTH.0 {
            self.forget(&Value::Function(Rc::clone(closure)), &self.span.cause());
            return Ok(self.pass_on("", arguments));
        }
        let (start, definitions) = (self.work.get(), self.definitions);
        let scope = self.new_scope(closure.scope);
        let variables = self.parameters(closure, arguments);
        self.change(scope, |scope| scope.entries = variables);
        if let Some((owner, first)) = closure.owner.zip(arguments.positional.first()) {
            let parent = first.as_object().map(|object| Value::Super(object, owner));
            self.set(scope, "super()", parent.unwrap_or(Value::None));
        }
        self.calls.push(identity);
        let result = self.within(scope, |reader| {
            reader.catching(Exit::Return, |reader| reader.block(&function.body))
        });
        self.calls.pop();
        self.called.insert(identity, cost + (self.work.get() - start));
        if self.definitions == definitions {
            self.heap.remove(scope);
        }
        // A generator's result is not what it returns.
        Ok(if function.span.text().contains("yield ") {
            result?.or_unknown(&self.span.cause())
        } else {
            result?
        })
    }

    fn parameters(&mut self, closure: &Closure, arguments: &Arguments) -> Vec<Entry> {
        let mut positional = arguments.positional.iter().cloned();
        let mut named = arguments.named.clone();
        let mut variables = Vec::new();
        let wrapper = match &closure.role {
            Role::Wrapped(cause) => Some(cause.clone()),
            _ => None,
        };
        for (parameter, default) in closure.function.parameters.iter().zip(&closure.defaults) {
            self.spend(named.len() + 40);
            let open = || arguments.open.clone().or(wrapper.clone());
            let value = if parameter.stars == 1 {
                self.new_list(positional.by_ref().collect(), arguments.open.clone())
            } else if parameter.stars == 2 {
                self.new_object(Shape::Dict, std::mem::take(&mut named), open())
            } else if let Some(place) = named.iter().position(|it| *it.name() == *parameter.name) {
                named.remove(place).value
            } else {
                let given = if parameter.is_keyword_only { None } else { positional.next() };
                let known = given.or_else(|| open().map(Value::unknown)).or(default.clone());
                known.unwrap_or_else(|| self.unknown([]))
            };
            variables.push(Entry::new(&parameter.name, value, &self.at()));
        }
        variables
    }

    /// Forgets the outer variables that `closure` sets, since it may be called at any time. Returns
    /// the outer objects that it changes, and the functions that it may call.
    pub(super) fn forget_writes(&mut self, closure: &Closure, cause: &Unknown) -> Vec<Value> {
        let function = &closure.function;
        self.spend(function.span.bytes.len());
        let mut writes = Writes::default();
        writes.add_block(&function.body);
        for name in &writes.shared {
            if let Some((scope, value)) = self.scope_with(closure.scope, name) {
                self.set(scope, name, value.or_unknown(cause));
            }
        }
        let is_parameter = |name: &&Name| function.parameters.iter().any(|it| it.name == **name);
        let outer = writes.changed.iter().filter(|name| !is_parameter(name));
        let value = |name: &str| Some(self.scope_with(closure.scope, name)?.1);
        let words = function.span.text().split(|c: char| !c.is_alphanumeric() && c != '_');
        let mentioned = words.collect::<BTreeSet<_>>().into_iter().filter_map(value);
        let functions = mentioned.filter(|it| matches!(it, Value::Function(_)));
        outer.filter_map(|name| value(name)).chain(functions).collect()
    }
}

/// The last name of a function, or of the function that is called.
pub(super) fn called_name(function: &Expression) -> &str {
    match &function.form {
        Form::Call(function, _) => called_name(function),
        Form::Name(name) | Form::Attribute(_, name) => name,
        _ => "",
    }
}

/// The names through which a function's own statements change what is outside it.
#[derive(Default)]
struct Writes {
    /// Declared `global` or `nonlocal`.
    shared: Vec<Name>,
    /// An attribute or an item is set in them.
    changed: Vec<Name>,
}

impl Writes {
    fn add_block(&mut self, block: &[Statement]) {
        for statement in block {
            match &statement.action {
                Action::Share(_, names) => self.shared.extend(names.iter().cloned()),
                Action::Assign { targets, .. } => {
                    self.changed.extend(targets.iter().filter_map(container));
                }
                Action::Update { target, .. } => self.changed.extend(container(target)),
                Action::Evaluate(Expression { form: Form::Call(function, arguments), .. }) => {
                    let changed = match called_name(function) {
                        "setattr" => arguments.first().and_then(root),
                        "update" | "append" | "extend" | "pop" | "setdefault" => root(function),
                        _ => None,
                    };
                    self.changed.extend(changed);
                }
                Action::If { arms, otherwise } => {
                    for block in arms.iter().map(|(_, block)| block).chain([otherwise]) {
                        self.add_block(block);
                    }
                }
                Action::For { body, otherwise, .. } | Action::While { body, otherwise, .. } => {
                    self.add_block(body);
                    self.add_block(otherwise);
                }
                Action::Try { body, handlers, otherwise, finally } => {
                    for block in handlers.iter().chain([body, otherwise, finally]) {
                        self.add_block(block);
                    }
                }
                Action::With { body, .. } => self.add_block(body),
                Action::Match { cases, .. } => {
                    for case in cases {
                        self.add_block(&case.body);
                    }
                }
                _ => {}
            }
        }
    }
}

/// The variable whose object an assignment to `target` changes.
fn container(target: &Expression) -> Option<Name> {
    root(target).filter(|_| !matches!(target.form, Form::Name(_)))
}

fn root(expression: &Expression) -> Option<Name> {
    match &expression.form {
        Form::Name(name) => Some(name.clone()),
        Form::Attribute(inner, _) | Form::Index(inner, _) => root(inner),
        _ => None,
    }
}
