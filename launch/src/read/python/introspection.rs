//! What a script learns by looking at classes: a dataclass's fields, and the keys that TRL takes.

use super::libraries::library_name;
use super::reader::Reader;
use super::values::{Entry, Value};

/// Stands for a library class's signature, its parameters, its fields, and any set of their names.
const PARAMETERS: &str = "inspect.parameters";

/// The types that a field's annotation is followed as.
const TYPES: [&str; 4] = ["bool", "int", "float", "str"];

pub(super) fn is_parameters(value: &Value) -> bool {
    matches!(value, Value::Imported(name) if name.starts_with(PARAMETERS))
}

pub(super) fn is_type(value: &Value) -> bool {
    let Value::Imported(name) = value.bare() else { return false };
    name.strip_prefix("builtins.").is_some_and(|name| TYPES.contains(&name))
}

impl Reader<'_> {
    /// Scripts drop the keys that the installed release lacks. Each is taken to be there, and the
    /// key table then judges it.
    pub(super) fn parameters_of_library(&mut self) -> Value {
        self.assume("the installed TRL has each key that the script looks for in it");
        Value::Imported(PARAMETERS.into())
    }

    /// `None` if the call is not followed.
    pub(super) fn introspect(&mut self, function: &str, given: &[Value]) -> Option<Value> {
        let is_library = |it| self.outside_base(it).is_some_and(|it| library_name(&it).is_some());
        let is_initialiser = |it: &Value| library_name(it) == Some("__init__");
        match (function, given) {
            (_, []) if function.starts_with(PARAMETERS) && function.ends_with(".keys") => {
                Some(self.parameters_of_library())
            }
            ("builtins.set" | "builtins.list" | "builtins.frozenset", [names]) => {
                Some(names.clone()).filter(is_parameters)
            }
            ("inspect.signature" | "dataclasses.fields", [class])
                if is_library(class) || is_initialiser(class) =>
            {
                Some(self.parameters_of_library())
            }
            ("dataclasses.fields", [class]) if self.outside_base(class).is_none() => {
                let fields = self.described_fields(class);
                Some(self.new_list(fields, None))
            }
            _ => None,
        }
    }

    fn described_fields(&mut self, class: &Value) -> Vec<Value> {
        let mut described = Vec::new();
        for field in self.fields(class) {
            let kind =
                Some(Value::Imported(format!("builtins.{}", field.annotation.text()).into()));
            let parts = [
                ("name", Some(Value::Text(field.name))),
                ("type", kind.filter(is_type)),
                ("default", field.default),
            ];
            let known =
                parts.into_iter().filter_map(|(name, it)| Some(Entry::new(name, it?, &field.at)));
            let entries = known.collect();
            described.push(self.new_namespace(entries, Some(self.span.cause())));
        }
        described
    }
}
