//! YAML and JSON, flattened. JSON is read as the YAML that it is.

use std::collections::BTreeMap;

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

use super::error::{LaunchError, Limit, Origin};
use super::files::Text;
use super::secrets;
use super::settings::{Settings, Value};

/// Keys relative to a node, each empty or starting with a dot.
type Entries = Vec<(String, Value, Origin)>;

pub(super) fn parse(file: &Text) -> Result<Settings, LaunchError> {
    // YAML forbids tabs as indentation, and JSON is often indented with them.
    let is_json = file.content.trim_start().starts_with('{');
    let content = if is_json { file.content.replace('\t', " ") } else { file.content.clone() };
    let at = |line| Origin::at(&file.path, line);
    file.refuse_empty()?;
    secrets::remember(&content);
    let entries = Reader::new(&content, &at).document().map_err(|error| file.blame(error))?;
    let mut settings = Settings::default();
    for (key, value, origin) in entries {
        match key.strip_prefix('.') {
            Some(key) if key.starts_with("//") || key.starts_with("/*") => {
                return Err(LaunchError::malformed(
                    &origin,
                    "JSON has no comments; remove this one",
                ));
            }
            Some(key) => settings.set(key, value, &origin),
            None if value == Value::Null => {}
            None => return Err(LaunchError::malformed(&origin, "expected lines of `key: value`")),
        }
    }
    Ok(settings)
}

/// Sets `key` to a flag's value, which may be a list or a table in brackets.
pub(super) fn set_inline(settings: &mut Settings, key: &str, text: &str, origin: &Origin) {
    if !text.starts_with(['[', '{']) {
        return settings.set(key, Value::Text(text.into()), origin);
    }
    // A shell strips the quotes of `{"a":1}`, and YAML then needs a space.
    let spaced =
        if text.contains(['"', '\'', '$']) { text.into() } else { text.replace(':', ": ") };
    set_parsed(settings, key, &spaced, origin);
}

/// Sets `key` to `text` as YAML, or as it is if it is none.
pub(super) fn set_parsed(settings: &mut Settings, key: &str, text: &str, origin: &Origin) {
    let Ok(entries) = Reader::new(text, &|_| origin.clone()).document() else {
        return settings.set(key, Value::Text(text.into()), origin);
    };
    if entries.is_empty() || text.starts_with('[') {
        settings.set(key, Value::Null, origin);
    }
    for (inner, value, _) in entries {
        settings.set(&format!("{key}{inner}"), value, origin);
    }
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    origin: &'a dyn Fn(usize) -> Origin,
    anchors: BTreeMap<usize, Entries>,
    /// Entries made and bytes copied so far. Aliases can multiply both.
    spent: (usize, usize),
}

impl<'a> Reader<'a> {
    fn new(text: &'a str, origin: &'a dyn Fn(usize) -> Origin) -> Self {
        Self { parser: Parser::new_from_str(text), origin, anchors: BTreeMap::new(), spent: (0, 0) }
    }

    fn next(&mut self) -> Result<(Event<'a>, Origin), LaunchError> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, (self.origin)(span.start.line()))),
            // The parser looks ahead through brackets, and meets its own limit before we meet ours.
            Some(Err(error)) if error.info().contains("recursion limit") => {
                Err(Limit::DEPTH.exceeded(&(self.origin)(error.marker().line())))
            }
            Some(Err(error)) => Err(LaunchError::malformed(
                &(self.origin)(error.marker().line()),
                format!("not valid YAML or JSON: {}", error.info()),
            )),
            None => Ok((Event::StreamEnd, (self.origin)(0))),
        }
    }

    fn document(mut self) -> Result<Entries, LaunchError> {
        let mut found = Entries::new();
        loop {
            match self.next()? {
                (Event::StreamEnd, _) => return Ok(found),
                (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
                (event, at) => {
                    let mut entries = self.node(event, &at, 0)?;
                    entries.retain(|(key, value, _)| !key.is_empty() || *value != Value::Null);
                    if !found.is_empty() && !entries.is_empty() {
                        return Err(LaunchError::malformed(
                            &at,
                            "a second document; keep one per file",
                        ));
                    }
                    found.extend(entries);
                }
            }
        }
    }

    fn node(
        &mut self,
        event: Event<'a>,
        at: &Origin,
        depth: usize,
    ) -> Result<Entries, LaunchError> {
        Limit::DEPTH.check(depth, at)?;
        let (mut entries, anchor) = match event {
            Event::Alias(anchor) => (self.anchors.get(&anchor).cloned().unwrap_or_default(), 0),
            // It was meant for a key and its value, and would be read as one value.
            Event::Scalar(text, ScalarStyle::Plain, ..) if text.contains(":\u{a0}") => {
                return Err(LaunchError::malformed(
                    at,
                    "a no-break space follows a colon; retype it",
                ));
            }
            Event::Scalar(text, style, anchor, _) => {
                // OmegaConf writes `???` for a value that has not been given.
                let is_null = style == ScalarStyle::Plain
                    && ["", "~", "null", "Null", "NULL", "???"].contains(&&*text);
                let value = if is_null { Value::Null } else { Value::Text(text.into_owned()) };
                (vec![(String::new(), value, at.clone())], anchor)
            }
            Event::SequenceStart(anchor, _) => (self.sequence(depth)?, anchor),
            Event::MappingStart(anchor, _) => (self.mapping(depth)?, anchor),
            _ => return Err(LaunchError::malformed(at, "the file ends inside a value")),
        };
        if entries.is_empty() {
            entries.push((String::new(), Value::Null, at.clone()));
        }
        let size = |(key, value, _): &(String, Value, Origin)| match value {
            Value::Text(text) => key.len() + text.len(),
            _ => key.len(),
        };
        self.spent =
            (self.spent.0 + entries.len(), self.spent.1 + entries.iter().map(size).sum::<usize>());
        Limit::NODES.check(self.spent.0, at)?;
        Limit::EXPANSION.check(self.spent.1, at)?;
        if anchor != 0 {
            self.anchors.insert(anchor, entries.clone());
        }
        Ok(entries)
    }

    fn sequence(&mut self, depth: usize) -> Result<Entries, LaunchError> {
        let mut entries = Entries::new();
        for index in 0.. {
            let (event, at) = self.next()?;
            if event == Event::SequenceEnd {
                break;
            }
            let item = self.node(event, &at, depth + 1)?.into_iter();
            entries.extend(item.map(|(key, value, at)| (format!(".{index}{key}"), value, at)));
        }
        Ok(entries)
    }

    fn mapping(&mut self, depth: usize) -> Result<Entries, LaunchError> {
        let mut merged = Entries::new();
        let mut entries = Entries::new();
        let mut seen = BTreeMap::new();
        loop {
            let (name, at) = match self.next()? {
                (Event::MappingEnd, _) => break,
                (Event::Scalar(name, ..), at) => (name.into_owned(), at),
                (_, at) => return Err(LaunchError::malformed(&at, "a key must be plain text")),
            };
            Limit::FORMULA.check(name.len(), &at)?;
            if name.contains(['\u{a0}', '“', '”']) {
                return Err(LaunchError::malformed(
                    &at,
                    format!("`{name}` holds a no-break space or curly quotes; retype it"),
                ));
            }
            if let Some(first) = seen.insert(name.clone(), at.clone()) {
                return Err(LaunchError::malformed(
                    &at,
                    format!("`{name}` is already set at {first}"),
                ));
            }
            let (event, start) = self.next()?;
            let is_list = matches!(event, Event::SequenceStart(..));
            for (key, value, inner_at) in self.node(event, &start, depth + 1)? {
                if name != "<<" {
                    let at = if key.is_empty() { at.clone() } else { inner_at };
                    entries.push((format!(".{name}{key}"), value, at));
                } else if let Some((start, _)) = key.match_indices('.').nth(is_list.into()) {
                    merged.push((key[start..].to_owned(), value, inner_at));
                }
            }
        }
        // A merge is shallow, and its first source wins, so that goes last.
        merged
            .retain(|(key, ..)| !key.split('.').nth(1).is_some_and(|name| seen.contains_key(name)));
        Ok(merged.into_iter().rev().chain(entries).collect())
    }
}
