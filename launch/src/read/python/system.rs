//! The standard library and its usual companions: variables, configuration files and dataclasses.

use super::calls::{Arguments, ends};
use super::classes::PARTIAL;
use super::reader::{ENVIRONMENT, OPERATIONS_PER_FILE, Reader, Result};
use super::values::{Entry, Object, Shape, Value};
use crate::read::error::{Origin, Unknown};
use crate::read::settings::{self, Settings};

/// A launcher gives each process these.
const LAUNCHER_VARIABLES: [&str; 5] =
    ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK"];
/// A script stops without its credentials, which nobody should have to give us.
const CREDENTIALS: [&str; 4] = ["TOKEN", "KEY", "SECRET", "PASSWORD"];
/// How deep a copy goes, which is deeper than any setting.
const COPY_DEPTH: usize = 8;

pub(super) fn is_environment(value: &Value) -> bool {
    matches!(value, Value::Imported(name) if &**name == "os.environ")
}

impl Reader<'_> {
    /// What a dotted name from a module that is not read stands for.
    pub(super) fn imported(&mut self, name: &str) -> Value {
        match name {
            "sys.argv" => self.argv(),
            "typing.TYPE_CHECKING" => Value::Bool(false),
            _ if name.starts_with("trl.") && name.ends_with(".__dataclass_fields__") => {
                self.parameters_of_library()
            }
            _ => Value::Imported(name.into()),
        }
    }

    pub(super) fn call_imported(&mut self, name: &str, arguments: &Arguments) -> Result<Value> {
        if let Some(found) = self.introspect(name, &arguments.positional) {
            return Ok(found);
        }
        let mut result = match ends(name) {
            ("builtins" | "math" | "collections" | "itertools" | "random", function) => {
                self.call_builtin(function, arguments)?
            }
            _ => self.call_standard(name, arguments)?,
        };
        if result.is_none() {
            result = self.call_library(name, arguments)?;
        }
        Ok(result.unwrap_or_else(|| self.pass_on(name, arguments)))
    }

    fn call_standard(&mut self, name: &str, arguments: &Arguments) -> Result<Option<Value>> {
        let given = arguments.positional.as_slice();
        let environment = Value::Imported("os.environ".into());
        Ok(Some(match (name, given) {
            ("os.getenv" | "os.environ.get" | "os.environ.setdefault", [key, ..]) => {
                let default = arguments.get(1, "default").unwrap_or(Value::None);
                let found = self.find_item(&environment, key);
                if found.is_none() && name.ends_with("setdefault") {
                    self.set_item(&environment, key, &default)?;
                }
                found.unwrap_or(default)
            }
            ("os.environ.update", _) => return self.dict_method(ENVIRONMENT, "update", arguments),
            ("os.environ.pop", [key, ..]) => {
                self.set_item(&environment, key, &Value::None)?;
                self.unknown([])
            }
            ("dotenv.load_dotenv", _) => {
                if !given.is_empty()
                    || !arguments.named.is_empty()
                    || self.run.companions.has(".env")
                {
                    let cause = self.span.cause();
                    self.change(ENVIRONMENT, |variables| variables.open = Some(cause));
                }
                self.unknown([])
            }
            ("sys.exit" | "os._exit", _) => return Err(self.raise()),
            ("importlib.import_module", [name]) => match name.as_text() {
                Some(name) => self.find_module(name)?,
                None => return Ok(None),
            },
            ("asyncio.run" | "textwrap.dedent" | "typing.cast", [.., same]) => same.clone(),
            (PARTIAL, [_, ..]) => {
                let Arguments { positional: items, named: entries, open } = arguments.clone();
                let shape = Shape::Instance(Value::Imported(PARTIAL.into()));
                Value::Object(self.add(Object { shape, items, entries, open }))
            }
            // The folder that it returns stands for the same model.
            ("huggingface_hub.snapshot_download" | "modelscope.snapshot_download", _) => {
                let name = arguments.get(0, "repo_id").or(arguments.keyword("model_id"));
                name.unwrap_or_else(|| self.unknown([]))
            }
            ("copy.copy", [value]) => self.copied(value, 1),
            ("copy.deepcopy", [value]) => self.copied(value, COPY_DEPTH),
            ("dataclasses.asdict" | "omegaconf.OmegaConf.to_container", [value]) => {
                let copy = self.copied(value, COPY_DEPTH);
                return self.call_builtin("dict", &[copy].into());
            }
            ("dataclasses.replace", [value]) => self.each(value, &mut |reader, value| {
                let copy = reader.copied(value, 1);
                let changes = Arguments { positional: Vec::new(), ..arguments.clone() };
                copy.as_object()
                    .map(|id| reader.dict_method(id, "update", &changes))
                    .transpose()?;
                Ok(copy)
            })?,
            ("dataclasses.field" | "pydantic.Field", _) => {
                match (arguments.get(0, "default"), arguments.keyword("default_factory")) {
                    (Some(default), _) => default,
                    (None, Some(factory)) => self.call(&factory, &[].into())?,
                    (None, None) => self.unknown([]),
                }
            }
            ("argparse.Namespace" | "types.SimpleNamespace", []) => {
                self.new_namespace(arguments.named.clone(), arguments.open.clone())
            }
            ("argparse.ArgumentParser", _) => self.new_parser(Vec::new(), arguments),
            ("fire.Fire" | "typer.run", [function]) => return self.call_with_flags(function),
            (
                "yaml.safe_load" | "yaml.load" | "yaml.full_load" | "json.load" | "json.loads",
                [file, ..],
            ) => match self.path_of(file) {
                Some(path) => self.load_table(&path)?,
                None => return Ok(None),
            },
            ("json.dump" | "yaml.dump" | "yaml.safe_dump", [table, file, ..]) => {
                if let Some(path) = self.path_of(file) {
                    let copy = self.copied(table, COPY_DEPTH);
                    self.write_file(&path, copy);
                }
                Value::None
            }
            ("omegaconf.OmegaConf.load", [path]) => self.load_table(path)?,
            _ => return self.call_on_paths(name, given),
        }))
    }

    pub(super) fn new_namespace(&mut self, entries: Vec<Entry>, open: Option<Unknown>) -> Value {
        self.new_object(
            Shape::Instance(Value::Imported("argparse.Namespace".into())),
            entries,
            open,
        )
    }

    /// An environment variable, unless it is not set.
    pub(super) fn variable(&self, name: &str) -> Option<Value> {
        let own = self.object(ENVIRONMENT);
        if let Some(entry) = own.entry(name) {
            return Some(entry.value.clone()).filter(|value| !value.is_none());
        } else if let Some(setting) = self.run.environment.get(name) {
            return Some(match &setting.value {
                settings::Value::Unknown { unknown, .. } => Value::unknown_text(unknown.clone()),
                known => Value::text(known.written().unwrap_or_default()),
            });
        }
        let may_be_set = own.open.is_some()
            || LAUNCHER_VARIABLES.contains(&name)
            || name.starts_with("SLURM_")
            || name.split('_').any(|word| CREDENTIALS.contains(&word));
        may_be_set.then(|| Value::unknown_text(Unknown { unset: false, ..Unknown::unset(name) }))
    }

    /// What a YAML or JSON file holds. One that is not here, or that is no table, is unknown.
    pub(super) fn load_table(&mut self, path: &Value) -> Result<Value> {
        if let Some(written) = self.written_file(path) {
            return Ok(self.copied(&written, COPY_DEPTH));
        }
        self.spend(OPERATIONS_PER_FILE);
        self.check_work()?;
        let table = path.as_text().and_then(|path| self.run.companion(path, &self.at()).ok());
        let Some(table) = table else {
            self.risks += 1;
            let named =
                path.as_text().map(|path| Unknown { source: path.into(), ..self.span.cause() });
            return Ok(named.map_or_else(|| self.unknown([path]), Value::unknown));
        };
        let entries = self.entries_of(&table)?;
        Ok(self.new_object(Shape::Dict, entries, None))
    }

    /// Flattened settings as Python's values.
    pub(super) fn entries_of(&mut self, table: &Settings) -> Result<Vec<Entry>> {
        let mut flat: Vec<_> =
            table.iter().map(|(key, setting)| (key.split('.').collect(), setting)).collect();
        flat.sort_by(|a: &(Vec<&str>, _), b| a.0.cmp(&b.0));
        self.nest(&flat, 0)
    }

    fn nest(
        &mut self,
        flat: &[(Vec<&str>, &settings::Setting)],
        level: usize,
    ) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for group in flat.chunk_by(|a, b| a.0.get(level) == b.0.get(level)) {
            let Some((path, first)) = group.first() else { continue };
            let value = if path.len() <= level + 1 {
                self.typed(&first.value, &first.origin)
            } else {
                let mut inner = self.step(|reader| reader.nest(group, level + 1))?;
                let index = |entry: &Entry| entry.name().parse::<usize>().ok();
                inner.sort_by_key(index);
                if inner.iter().enumerate().all(|(place, entry)| index(entry) == Some(place)) {
                    self.new_list(inner.into_iter().map(|entry| entry.value).collect(), None)
                } else {
                    self.new_object(Shape::Dict, inner, None)
                }
            };
            entries.push(Entry::new(
                path.get(level).copied().unwrap_or_default(),
                value,
                &first.origin,
            ));
        }
        Ok(entries)
    }

    /// A setting has no type, so its spelling decides.
    fn typed(&mut self, value: &settings::Value, origin: &Origin) -> Value {
        let text = match value {
            settings::Value::Null => return Value::None.given(origin),
            settings::Value::Unknown { text, unknown } => {
                return self.unknown_word(text, unknown, origin);
            }
            settings::Value::Text(text) => text,
        };
        let number = text.parse().ok().filter(|number: &f64| number.is_finite());
        let value = match (text.to_lowercase().as_str(), text.parse(), number) {
            ("true", ..) => Value::Bool(true),
            ("false", ..) => Value::Bool(false),
            (_, Ok(whole), _) => Value::Int(whole),
            (_, _, Some(number)) => Value::Float(number),
            // OmegaConf's references are not followed here.
            _ if text.contains("${") => {
                Value::unknown(Unknown { source: text.clone(), ..self.span.cause() })
            }
            _ => Value::text(text.as_str()),
        };
        value.given(origin)
    }
}
