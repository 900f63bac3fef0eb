//! The script's command line, as `argparse` reads it.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::calls::Arguments;
use super::reader::{Reader, Result, Stop};
use super::values::{Entry, Id, Object, Shape, Value};
use super::{Flags, HasKey};
use crate::read::command::{Invocation, Word};
use crate::read::error::{LaunchError, Origin, Unknown};

/// The words after the script's name, and what has become of them.
pub(super) struct CommandLine<'a> {
    pub flags: Flags<'a>,
    pub has_key: HasKey<'a>,
    /// What the script is given.
    pub words: Vec<Word>,
    /// Each `key=value` of shardlock's own command line, as `--key=value`.
    pub settings: Vec<Word>,
    /// Whether the typed words follow a launch's name, and so are settings if no parser takes them.
    pub has_appended: bool,
    /// The flags that a parser has taken.
    pub taken: BTreeSet<String>,
    /// Of those, the ones that the script itself defines.
    pub own: BTreeSet<String>,
    /// The values that parsers have found.
    pub parsed: Vec<Entry>,
    pub is_read: bool,
    /// Whether `--model_name_or_path` is unknown if it is not given, so that `--model` can stand in.
    pub awaits_model: bool,
    /// Whether a parser fills a trainer's configuration.
    pub fills_config: bool,
    /// What the script has made `sys.argv`.
    pub replaced: Option<Value>,
    /// The text of each unknown word or string, whose known end may name a model.
    pub unknown_words: Vec<(Value, String)>,
}

impl<'a> CommandLine<'a> {
    pub(super) fn new(run: &Invocation, flags: Flags<'a>, has_key: HasKey<'a>) -> Self {
        let (mut words, mut settings) = (Vec::<Word>::new(), Vec::new());
        for word in &run.arguments {
            // A variable that is not set is asked for where it would be a flag's value.
            let awaits_value = |last: &Word| key(last).is_some() && !last.text.contains('=');
            if word.vanishes() && !words.last().is_some_and(awaits_value) {
                continue;
            }
            if word.origin == Origin::CommandLine && crate::read::is_override(&word.text) {
                settings.push(Word::typed(&format!("--{}", word.text)));
            } else {
                words.push(word.clone());
            }
        }
        Self {
            flags,
            has_key,
            words,
            settings,
            has_appended: run.appended > 0,
            taken: BTreeSet::new(),
            own: BTreeSet::new(),
            parsed: Vec::new(),
            is_read: false,
            awaits_model: false,
            fills_config: false,
            replaced: None,
            unknown_words: Vec::new(),
        }
    }

    /// Whether `word` may be meant for the trainer, and not for the script.
    pub(super) fn is_appended(&self, word: &Word) -> bool {
        self.has_appended && word.origin == Origin::CommandLine || self.settings.contains(word)
    }
}

/// The key of a word that is a flag, with `_` for `-`.
pub(super) fn key(word: &Word) -> Option<String> {
    let name = word.known().strip_prefix('-')?.split('=').next()?;
    let is_flag = name.starts_with(|c: char| c == '-' || c.is_alphabetic()) && !name.contains(' ');
    is_flag.then(|| name.trim_start_matches('-').replace('-', "_"))
}

/// Each flag with the words after it.
pub(super) fn groups(words: &[Word]) -> impl Iterator<Item = &[Word]> {
    words.chunk_by(|_, next| key(next).is_none())
}

#[derive(Clone, Debug, Default)]
pub(super) struct Parser {
    pub options: Vec<ParserOption>,
    /// Those of an `HfArgumentParser`.
    pub dataclasses: Vec<Value>,
}

#[derive(Clone, Debug)]
pub(super) struct ParserOption {
    /// Its flags' keys. It is positional if it has none.
    pub keys: Vec<String>,
    pub name: String,
    pub takes: Takes,
    /// What makes a value of a word.
    pub convert: Option<Value>,
    pub default: Value,
    pub at: Origin,
}

#[derive(Clone, Debug)]
pub(super) enum Takes {
    One,
    Many,
    /// No word. The flag stands for this.
    Nothing(Value),
    /// One word, or none for this value.
    Optional(Value),
    /// A truth, or no word for true. `--no_flag` is false.
    Truth,
    /// What it does with its words is not followed.
    Unknown,
}

pub(super) fn truth_of(word: &str) -> Option<bool> {
    match word.to_lowercase().as_str() {
        "yes" | "true" | "t" | "y" | "1" => Some(true),
        "no" | "false" | "f" | "n" | "0" => Some(false),
        _ => None,
    }
}

impl ParserOption {
    /// The option for a dataclass's field or a function's parameter, by its annotation.
    pub(super) fn annotated(name: &str, annotation: &str, default: Value, at: Origin) -> Self {
        let words: Vec<&str> = annotation.split(|c: char| !c.is_alphanumeric()).collect();
        let has = |word| words.contains(&word);
        let takes = match () {
            () if has("list") || has("List") => Takes::Many,
            () if has("bool") => Takes::Truth,
            () => Takes::One,
        };
        let number = ["float", "int"].into_iter().find(|kind| has(kind));
        let convert = number.map(|kind| Value::Imported(format!("builtins.{kind}").into()));
        Self { keys: vec![name.into()], name: name.into(), takes, convert, default, at }
    }

    fn is_negated_by(&self, key: &str) -> bool {
        let positive = key.strip_prefix("no_").filter(|_| matches!(self.takes, Takes::Truth));
        positive.is_some_and(|positive| self.keys.iter().any(|own| own == positive))
    }
}

impl Reader<'_> {
    pub(super) fn argv(&mut self) -> Value {
        if self.command_line.replaced.is_none() {
            let mut items = vec![Value::Text(self.files.path.clone())];
            for word in self.command_line.words.clone() {
                items.push(self.word_value(&word, &word.text));
            }
            self.command_line.replaced = Some(self.new_list(items, None));
        }
        self.command_line.replaced.clone().unwrap_or(Value::None)
    }

    /// The words that a parser reads: those `given`, or else the command line's.
    pub(super) fn words(
        &mut self,
        given: Option<Value>,
    ) -> std::result::Result<Vec<Word>, Unknown> {
        self.command_line.is_read = true;
        let given = given.filter(|given| !given.is_none());
        let program = usize::from(given.is_none());
        let list = given.unwrap_or_else(|| self.argv());
        let items = self.items(&list).ok_or_else(|| self.cause([&list]))?;
        let mut words = Vec::new();
        for item in items.iter().skip(program) {
            let origin = item.origin().cloned().unwrap_or_else(|| self.at());
            let text = item.printed().or(self.written(item).map(String::from)).unwrap_or_default();
            let same =
                self.command_line.words.iter().find(|it| it.text == text && it.origin == origin);
            let unknown = item.printed().is_none().then(|| (0, self.cause([item])));
            words.push(same.cloned().unwrap_or(Word { text, unknown, origin }));
            self.spend(self.command_line.words.len() + 400);
        }
        Ok([words, self.command_line.settings.clone()].concat())
    }

    fn word_value(&mut self, word: &Word, text: &str) -> Value {
        match &word.unknown {
            Some((_, cause)) => self.unknown_word(text, cause, &word.origin),
            None => Value::text(text).given(&word.origin),
        }
    }

    pub(super) fn unknown_word(&mut self, text: &str, cause: &Unknown, origin: &Origin) -> Value {
        let value = Value::unknown_text(cause.clone());
        self.command_line.unknown_words.push((value.clone(), text.into()));
        value.given(origin)
    }

    /// The word that an unknown `value` is, as it was written.
    pub(super) fn written(&self, value: &Value) -> Option<&str> {
        let Value::Unknown(unknown) = value.bare() else { return None };
        self.spend(self.command_line.unknown_words.len());
        let is_it =
            |word: &Value| matches!(word, Value::Unknown(other) if Rc::ptr_eq(unknown, other));
        self.command_line.unknown_words.iter().find(|(word, _)| is_it(word)).map(|it| it.1.as_str())
    }

    pub(super) fn new_parser(&mut self, dataclasses: Vec<Value>, arguments: &Arguments) -> Value {
        let unfollowed = ["parents", "fromfile_prefix_chars", "argument_default", "prefix_chars"];
        let open =
            unfollowed.iter().find_map(|name| arguments.keyword(name)).map(|_| self.span.cause());
        let parser = Parser { options: Vec::new(), dataclasses };
        self.new_object(Shape::Parser(Rc::new(parser)), Vec::new(), open)
    }

    pub(super) fn parser_method(
        &mut self,
        id: Id,
        name: &str,
        arguments: &Arguments,
    ) -> Result<Option<Value>> {
        let object = self.object(id);
        let Shape::Parser(parser) = &object.shape else { return Ok(None) };
        Ok(Some(match name {
            "add_argument" => {
                let Some(option) = self.option(arguments) else { return Ok(None) };
                self.spend(parser.options.len() * 40);
                // Its own default wins over an earlier `set_defaults`.
                let replaced = arguments.keyword("default").map(|_| option.name.clone());
                let mut longer = Parser::clone(parser);
                longer.options.push(option);
                self.change(id, |object| {
                    object.entries.retain(|entry| Some(entry.name()) != replaced.as_deref());
                    object.shape = Shape::Parser(Rc::new(longer));
                });
                self.unknown([])
            }
            "add_argument_group" | "add_mutually_exclusive_group" => Value::Object(id),
            "set_defaults" => return self.dict_method(id, "update", arguments),
            "print_help" | "print_usage" => Value::None,
            "error" | "exit" => return Err(self.raise()),
            "parse_args" | "parse_known_args" if parser.dataclasses.is_empty() => {
                let (namespace, rest) = self.parse_namespace(&object, parser, arguments)?;
                if name == "parse_args" {
                    self.refuse_leftovers(&rest)?;
                    return Ok(Some(namespace));
                }
                let rest = rest.iter().filter(|word| !self.command_line.settings.contains(word));
                let rest = rest.cloned().collect::<Vec<_>>();
                let rest = rest.iter().map(|word| self.word_value(word, &word.text)).collect();
                let rest = self.new_list(rest, object.open.clone());
                self.new_tuple(vec![namespace, rest])
            }
            _ => return self.parse_dataclasses(&object, parser, name, arguments),
        }))
    }

    fn option(&self, arguments: &Arguments) -> Option<ParserOption> {
        let names: Vec<&str> =
            arguments.positional.iter().map(Value::as_text).collect::<Option<_>>()?;
        let keys: Vec<String> = names.iter().filter_map(|name| key(&Word::typed(name))).collect();
        let longest = names.iter().find(|name| name.starts_with("--")).or(names.first())?;
        let name = match arguments.keyword("dest") {
            Some(name) => name.as_text()?.to_owned(),
            None => longest.trim_start_matches('-').replace('-', "_"),
        };
        let constant = arguments.keyword("const").unwrap_or(Value::None);
        let count = arguments.keyword("nargs").filter(|count| !count.is_none());
        let action = arguments.keyword("action").unwrap_or(Value::text("store"));
        let (takes, default) = match (action.as_text(), count.as_ref().map(Value::as_text)) {
            (Some("store_true"), _) => (Takes::Nothing(Value::Bool(true)), Value::Bool(false)),
            (Some("store_false"), _) => (Takes::Nothing(Value::Bool(false)), Value::Bool(true)),
            (Some("store_const"), _) => (Takes::Nothing(constant), Value::None),
            (Some("store"), None) => (Takes::One, Value::None),
            (Some("store"), Some(Some("?"))) => (Takes::Optional(constant), Value::None),
            (Some("store"), Some(_)) => (Takes::Many, Value::None),
            _ if action.is_same(&Value::Imported("argparse.BooleanOptionalAction".into())) => {
                (Takes::Truth, Value::None)
            }
            _ => (Takes::Unknown, Value::None),
        };
        let is_required =
            arguments.keyword("required").is_some_and(|it| self.truth(&it) != Some(false))
                || keys.is_empty() && count.is_none();
        let missing = Unknown { source: (*longest).into(), unset: true, variable: None };
        let default = if is_required {
            Value::unknown_text(missing)
        } else {
            arguments.keyword("default").unwrap_or(default)
        };
        Some(ParserOption {
            keys,
            name,
            takes,
            convert: arguments.keyword("type"),
            default,
            at: self.at(),
        })
    }

    fn parse_namespace(
        &mut self,
        object: &Object,
        parser: &Parser,
        arguments: &Arguments,
    ) -> Result<(Value, Vec<Word>)> {
        let words = self.words(arguments.get(0, "args"));
        let unfollowed = arguments.get(1, "namespace").map(|_| self.span.cause());
        let open = object.open.clone().or(unfollowed).or(words.clone().err());
        let (given, rest) = self.take_options(&parser.options, &words.unwrap_or_default(), true)?;
        let mut namespace = Object { open: open.clone(), ..Object::new(Shape::Dict) };
        for option in parser.options.iter().rev() {
            let default = match &option.convert {
                Some(convert) if option.default.as_text().is_some() => {
                    self.call(convert, &[option.default.clone()].into())?
                }
                _ => option.default.clone(),
            };
            namespace.set(Entry::new(&option.name, default.given(&option.at), &option.at));
        }
        for entry in &object.entries {
            namespace.set(entry.clone());
        }
        if let Some(cause) = &open {
            namespace.unsettle(cause);
        }
        for entry in given {
            namespace.set(entry);
        }
        // An option that we have not seen may take what is left.
        let rest = if open.is_some() { Vec::new() } else { rest };
        Ok((self.new_namespace(namespace.entries, open), rest))
    }

    /// The values that `words` give to `options`, and the words that are left.
    pub(super) fn take_options(
        &mut self,
        options: &[ParserOption],
        words: &[Word],
        takes_prefixes: bool,
    ) -> Result<(Vec<Entry>, Vec<Word>)> {
        let (mut given, mut rest) = (Vec::new(), Vec::new());
        let mut positional = options.iter().filter(|option| option.keys.is_empty());
        for group in groups(words) {
            self.spend(options.len() * 4);
            self.check_work()?;
            let Some((first, after)) = group.split_first() else { continue };
            let mut spare = group;
            if let Some(key) = key(first) {
                let is_setting = self.command_line.settings.contains(first);
                let Some(option) = find_option(options, &key, takes_prefixes && !is_setting) else {
                    rest.extend_from_slice(group);
                    continue;
                };
                let (value, used) = self.option_value(option, &key, first, after)?;
                given.push(Entry::new(&option.name, value.given(&first.origin), &first.origin));
                self.command_line.taken.insert(key.clone());
                self.command_line.own.insert(key);
                let is_unset = used == 0 && after.first().is_some_and(Word::vanishes);
                spare = after.get(used + usize::from(is_unset)..).unwrap_or_default();
            }
            while let Some((first, after)) = spare.split_first() {
                // An unknown word may just as well be flags.
                let Some(option) = positional.next().filter(|_| first.unknown.is_none()) else {
                    rest.extend_from_slice(spare);
                    break;
                };
                let (value, used) = self.option_value(option, "", &Word::typed(""), spare)?;
                given.push(Entry::new(&option.name, value, &first.origin));
                spare = spare.get(used.max(1)..).unwrap_or(after);
            }
        }
        self.command_line.parsed.extend(given.iter().cloned());
        Ok((given, rest))
    }

    /// The value of `option`, and how many of the words `after` its `flag` that takes.
    fn option_value(
        &mut self,
        option: &ParserOption,
        key: &str,
        flag: &Word,
        after: &[Word],
    ) -> Result<(Value, usize)> {
        let attached = flag.known().find('=').and_then(|place| flag.text.get(place + 1..));
        let most = match option.takes {
            _ if attached.is_some() => 0,
            Takes::Nothing(_) => 0,
            Takes::One | Takes::Optional(_) | Takes::Truth => 1,
            // An unknown word after the first may just as well be flags.
            Takes::Many | Takes::Unknown => {
                1 + after.iter().skip(1).take_while(|it| it.unknown.is_none()).count()
            }
        };
        let words = after.iter().take(most).map(|word| (word, word.text.as_str()));
        let mut values = Vec::new();
        for (word, text) in attached.map(|text| (flag, text)).into_iter().chain(words) {
            let value = self.word_value(word, text);
            values.push(match &option.convert {
                Some(convert) if word.unknown.is_none() => self.call(convert, &[value].into())?,
                _ => value,
            });
        }
        let truth = |value: &Value| value.printed().as_deref().and_then(truth_of);
        let value = match (&option.takes, values.first()) {
            (Takes::Truth, None) => Value::Bool(!option.is_negated_by(key)),
            (Takes::Nothing(value) | Takes::Optional(value), None) => value.clone(),
            (Takes::Nothing(_) | Takes::Truth, Some(value)) => self.known(truth(value), [value]),
            (Takes::One | Takes::Optional(_), Some(value)) => value.clone(),
            (Takes::One, None) => {
                return Err(LaunchError::malformed(
                    &flag.origin,
                    format!("`{}` needs a value", flag.text),
                )
                .into());
            }
            (Takes::Many, _) => self.new_list(values, None),
            (Takes::Unknown, _) => {
                Value::unknown(Unknown { source: format!("--{key}"), ..self.span.cause() })
            }
        };
        Ok((value, most.min(after.len())))
    }

    /// The script's parser would stop at these words.
    pub(super) fn refuse_leftovers(&self, rest: &[Word]) -> Result<()> {
        match rest.iter().find(|word| !self.command_line.is_appended(word)) {
            Some(word) if key(word).is_none() => {
                Err(word.stray("an argument that the script takes").into())
            }
            Some(word) => {
                Err(self.not_taken(word.text.split('=').next().unwrap_or_default(), &word.origin))
            }
            None => Ok(()),
        }
    }

    pub(super) fn not_taken(&self, name: &str, origin: &Origin) -> Stop {
        let reason = format!(
            "the parser at {} does not take `{name}`, so the script would stop; remove it",
            self.at()
        );
        LaunchError::malformed(origin, reason).into()
    }

    /// Calls `function` as Fire and Typer do, with a flag for each of its parameters.
    pub(super) fn call_with_flags(&mut self, function: &Value) -> Result<Option<Value>> {
        let Value::Function(closure) = function else { return Ok(None) };
        let (mut options, mut arguments) = (Vec::new(), Arguments::default());
        for (parameter, default) in closure.function.parameters.iter().zip(&closure.defaults) {
            let annotation = match (&parameter.annotation, default) {
                _ if parameter.stars > 0 => return Ok(None),
                (Some(annotation), _) => annotation.text(),
                (None, Some(Value::Bool(_))) => "bool",
                (None, Some(Value::Int(_))) => "int",
                (None, Some(Value::Float(_))) => "float",
                (None, _) => "",
            };
            options.push(ParserOption::annotated(
                &parameter.name,
                annotation,
                Value::None,
                self.at(),
            ));
        }
        let Ok(words) = self.words(None) else { return Ok(None) };
        let (mut given, rest) = self.take_options(&options, &words, false)?;
        if rest.iter().any(|word| !self.command_line.is_appended(word)) {
            arguments.open = Some(self.span.cause());
        }
        given.reverse();
        arguments.named = given;
        self.call(function, &arguments).map(Some)
    }
}

fn find_option<'o>(
    options: &'o [ParserOption],
    key: &str,
    takes_prefixes: bool,
) -> Option<&'o ParserOption> {
    let exact = options.iter().find(|it| it.keys.iter().any(|own| own == key));
    let mut longer = options.iter().filter(|it| it.keys.iter().any(|own| own.starts_with(key)));
    let only_longer = longer.next().filter(|_| takes_prefixes && longer.next().is_none());
    exact.or(options.iter().find(|option| option.is_negated_by(key))).or(only_longer)
}
