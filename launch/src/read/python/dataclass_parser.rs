//! `HfArgumentParser` and `TrlParser`, which share a command line out among dataclasses.

use super::arguments::{Parser, ParserOption, key, truth_of};
use super::calls::Arguments;
use super::libraries::{self, library_name};
use super::reader::{ENVIRONMENT, OPERATIONS_PER_FILE, Reader, Result};
use super::values::{Entry, Object, Value};
use crate::read::command::{Invocation, Word};
use crate::read::error::{Origin, Unknown};

/// Which keys a dataclass takes, besides the fields that the script gives it.
#[derive(Clone, Copy)]
enum Inherited {
    Listed(libraries::Defaults),
    /// A trainer's configuration, or a class that we have not seen, takes what no other does.
    Rest,
}

impl Reader<'_> {
    /// `None` if `method` is not followed.
    pub(super) fn parse_dataclasses(
        &mut self,
        object: &Object,
        parser: &Parser,
        method: &str,
        arguments: &Arguments,
    ) -> Result<Option<Value>> {
        let is_on = |reader: &Self, name| {
            arguments.keyword(name).is_some_and(|it| reader.truth(&it) != Some(false))
        };
        let returns_rest = is_on(self, "return_remaining_strings");
        let allows_rest = returns_rest || is_on(self, "allow_extra_keys");
        let (given, open) = match (method, arguments.positional.first()) {
            ("parse_args_and_config" | "parse_args_into_dataclasses", _) => {
                match self.words(arguments.get(0, "args")) {
                    Ok(words) => (self.parse_words(parser, &words)?, None),
                    Err(cause) => (Vec::new(), Some(cause)),
                }
            }
            ("parse_yaml_file" | "parse_json_file" | "parse_dict", _) => {
                let source = arguments.values().next().cloned().unwrap_or(Value::None);
                self.command_line.is_read = true;
                let table = if method == "parse_dict" { source } else { self.load_table(&source)? };
                match self.object_of(&table) {
                    Some(table) => (table.entries.clone(), table.open.clone()),
                    None => (Vec::new(), Some(self.cause([&table]))),
                }
            }
            _ => return Ok(None),
        };
        let mut all =
            Object { entries: object.entries.clone(), ..Object::new(super::values::Shape::Dict) };
        for entry in given {
            all.set(entry);
        }
        let lenient = arguments
            .keyword("fail_with_unknown_args")
            .is_some_and(|it| self.truth(&it) != Some(true));
        let open = open.or(object.open.clone());
        let (mut results, rest) = self.share_out(parser, &all.entries, &open)?;
        for entry in rest.iter().filter(|entry| object.entry(entry.name()).is_none()) {
            let line = &mut self.command_line;
            line.taken.remove(entry.name());
            let is_flag = line.words.iter().any(|word| key(word).as_deref() == Some(entry.name()));
            let is_typed = entry.at == Origin::CommandLine;
            let is_excused = is_typed && (line.has_appended || !is_flag) || lenient && !is_flag;
            if !allows_rest && !is_excused && open.is_none() {
                return Err(self.not_taken(entry.name(), &entry.at));
            }
        }
        if returns_rest {
            let open = (!rest.is_empty()).then(|| self.span.cause());
            results.push(self.new_list(Vec::new(), open));
        }
        Ok(Some(self.new_tuple(results)))
    }

    /// The script's own fields are read by their annotations, and the rest as the trainer's flags.
    fn parse_words(&mut self, parser: &Parser, words: &[Word]) -> Result<Vec<Entry>> {
        let mut options = parser.options.clone();
        for field in parser.dataclasses.iter().flat_map(|class| self.fields(class)) {
            options.push(ParserOption::annotated(
                &field.name,
                field.annotation.text(),
                Value::None,
                field.at,
            ));
        }
        let (own, rest) = self.take_options(&options, words, false)?;
        self.command_line.taken.extend(rest.iter().filter_map(key));
        self.spend(OPERATIONS_PER_FILE);
        let run = Invocation { arguments: rest, appended: 0, ..self.run.clone() };
        let mut table = (self.command_line.flags)(&run)?;
        table.remove("config");
        let mut entries = self.entries_of(&table)?;
        if let Some(place) = entries.iter().position(|entry| entry.name() == "env") {
            let variables = entries.remove(place).value;
            self.merge_into(ENVIRONMENT, &variables)?;
        }
        for entry in &mut entries {
            let truth = entry.value.printed().as_deref().and_then(truth_of);
            if let Some(truth) = truth.filter(|_| libraries::is_flag(entry.name())) {
                entry.value = Value::Bool(truth).given(&entry.at);
            }
        }
        self.command_line.parsed.extend(entries.iter().cloned());
        Ok([entries, own].concat())
    }

    /// Makes each of the parser's results from `given`. Returns those, and what none of them takes.
    fn share_out(
        &mut self,
        parser: &Parser,
        given: &[Entry],
        open: &Option<Unknown>,
    ) -> Result<(Vec<Value>, Vec<Entry>)> {
        let mut takers = Vec::new();
        let mut claimed: Vec<String> = parser.options.iter().map(|it| it.name.clone()).collect();
        for class in &parser.dataclasses {
            let inherited = match self.outside_base(class) {
                None => Inherited::Listed(&[]),
                Some(base) => library_name(&base)
                    .and_then(libraries::listed_fields)
                    .map_or(Inherited::Rest, Inherited::Listed),
            };
            let mut names: Vec<String> =
                self.fields(class).iter().map(|it| it.name.to_string()).collect();
            if let Inherited::Listed(defaults) = inherited {
                names.extend(defaults.iter().map(|(name, _)| (*name).to_owned()));
            }
            claimed.extend(names.iter().cloned());
            takers.push((class, names, inherited));
        }
        self.spend(given.len() * claimed.len() * (1 + takers.len()));
        self.check_work()?;
        let mut rest: Vec<Entry> = given.to_vec();
        let mut results = Vec::new();
        for (class, names, inherited) in takers {
            let base = self.outside_base(class);
            let is_config = base.as_ref().and_then(library_name).is_some();
            let takes = |name: &str| {
                let is_claimed = claimed.iter().any(|it| it == name)
                    || is_config && libraries::is_model_field(name);
                names.iter().any(|it| it == name)
                    || matches!(inherited, Inherited::Rest) && !is_claimed
            };
            self.command_line.fills_config |= is_config && matches!(inherited, Inherited::Rest);
            let named = given.iter().filter(|entry| takes(entry.name())).cloned().collect();
            rest.retain(|entry| !takes(entry.name()));
            let arguments = Arguments { positional: Vec::new(), named, open: open.clone() };
            results.push(if class.as_object().is_none() && !is_config {
                // Its defaults were never seen.
                self.new_namespace(arguments.named, Some(self.cause([class])))
            } else {
                self.call(class, &arguments)?
            });
        }
        if !parser.options.is_empty() {
            let value = |option: &ParserOption| {
                let entry = given.iter().find(|entry| entry.name() == option.name).cloned();
                entry
                    .unwrap_or_else(|| Entry::new(&option.name, option.default.clone(), &option.at))
            };
            rest.retain(|entry| parser.options.iter().all(|option| option.name != entry.name()));
            results
                .push(self.new_namespace(parser.options.iter().map(value).collect(), open.clone()));
        }
        Ok((results, rest))
    }
}
