//! What a command has to say, and the one place that prints it.

use std::io::{self, Write};
use std::path::Path;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use serde::Serialize;
use serde_json::Value;
use shardlock_check::Verdict;
use shardlock_check::report::{FindingReport, LocationReport};
use shardlock_job::JobError;
use shardlock_job::file::Location;
use shardlock_launch::read::{LaunchError, Origin, masked};
use shardlock_launch::{Refusal, RefusalKind};

/// Every JSON object says this. It rises only if a field goes, or changes its type or meaning.
const FORMAT: u32 = 1;

/// A command's answer, in both forms.
pub(crate) struct Answer {
    /// For people. Its colours are dropped unless a terminal wants them.
    pub(crate) text: String,
    pub(crate) json: Value,
    /// The exit status.
    pub(crate) status: u8,
    /// For a caller that wants them as values.
    pub(crate) verdict: Option<Verdict>,
    pub(crate) findings: Vec<FindingReport>,
}

/// Input that is bad or not modelled. The exit status is 2.
#[derive(Debug)]
pub(crate) struct BadInput {
    pub(crate) kind: RefusalKind,
    /// The line that the message names, where it is not shown.
    origin: Option<Box<Origin>>,
    pub(crate) message: String,
    pub(crate) help: Option<String>,
    pub(crate) location: Option<Box<Location>>,
    /// One more field of the JSON, for what is known in spite of the error.
    pub(crate) beside: Option<Box<(&'static str, Value)>>,
}

pub(crate) type Outcome = Result<Answer, BadInput>;

/// The `error` field, which is all that is printed for [`BadInput`].
#[derive(Serialize)]
pub(crate) struct ErrorReport<'a> {
    kind: &'static str,
    message: &'a str,
    help: &'a [String],
    location: Option<LocationReport>,
}

impl Answer {
    pub(crate) fn new(text: String, report: &impl Serialize, failed: bool) -> Outcome {
        Ok(Self {
            text,
            json: serde_json::to_value(report)?,
            status: failed.into(),
            verdict: None,
            findings: Vec::new(),
        })
    }

    pub(crate) fn with_verdict(self, verdict: Verdict, findings: Vec<FindingReport>) -> Self {
        Self { verdict: Some(verdict), findings, ..self }
    }
}

impl BadInput {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self {
            kind: RefusalKind::Broken,
            origin: None,
            message: message.into(),
            help: None,
            location: None,
            beside: None,
        }
    }

    pub(crate) fn unwritable(path: &Path, error: &io::Error) -> Self {
        Self::new(format!("cannot write {}: {error}", path.display()))
    }

    pub(crate) fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    pub(crate) fn of_kind(self, kind: RefusalKind) -> Self {
        Self { kind, ..self }
    }

    /// The line at fault.
    pub(crate) fn place(&self) -> Option<LocationReport> {
        let named = || self.origin.as_ref()?.locate("");
        self.location.as_deref().cloned().or_else(named).as_ref().map(LocationReport::from)
    }

    pub(crate) fn to_report(&self) -> ErrorReport<'_> {
        ErrorReport {
            kind: self.kind.name(),
            message: &self.message,
            help: self.help.as_slice(),
            location: self.place(),
        }
    }

    fn json(&self) -> Value {
        let report = self.to_report();
        // Strings and numbers always convert.
        let error = ("error", serde_json::to_value(report).unwrap_or_default());
        [error].into_iter().chain(self.beside.as_deref().cloned()).collect()
    }

    pub(crate) fn render(&self) -> String {
        let mut group = Group::with_title(Level::ERROR.primary_title(inert(&self.message)));
        if let Some(location) = &self.location {
            group = group.element(
                snippet(location).annotation(AnnotationKind::Primary.span(location.span.clone())),
            );
        }
        let help = self.help.iter().map(|help| Level::HELP.message(inert(help)));
        render(&[group.elements(help)])
    }
}

impl<E: std::error::Error + 'static> From<E> for BadInput {
    fn from(error: E) -> Self {
        let cause: &dyn std::error::Error = &error;
        if let Some(error) = cause.downcast_ref::<JobError>() {
            return Self {
                help: error.advice().map(str::to_owned),
                location: error.location().cloned().map(Box::new),
                ..Self::new(error.message())
            };
        }
        let unread = cause.downcast_ref::<LaunchError>().cloned().map(Refusal::from);
        let bad = Self::new(error.to_string());
        match cause.downcast_ref::<Refusal>().or(unread.as_ref()) {
            Some(it) => Self { kind: it.kind(), origin: it.origin().cloned().map(Box::new), ..bad },
            None => bad,
        }
    }
}

pub(crate) fn finish(outcome: Outcome, json: bool) -> u8 {
    let (text, status) = match outcome {
        Ok(answer) if json => (encode(answer.json), answer.status),
        Ok(answer) => (printable(&answer.text), answer.status),
        Err(error) => {
            // There is nowhere left to report a failure to write this.
            let _ = writeln!(anstream::stderr(), "{}", error.render());
            (if json { encode(error.json()) } else { String::new() }, 2)
        }
    };
    match anstream::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            let _ = writeln!(io::stderr(), "error: cannot write the report: {error}");
            2
        }
        _ => status,
    }
}

/// The one object that `--json` prints.
pub(crate) fn encode(fields: Value) -> String {
    let mut object = Value::from_iter([("format", FORMAT)]);
    extend(&mut object, fields);
    mask_strings(&mut object);
    in_reading_order(&format!("{object:#}\n"))
}

fn mask_strings(value: &mut Value) {
    match value {
        Value::String(text) => *text = masked(text),
        Value::Array(items) => items.iter_mut().for_each(mask_strings),
        Value::Object(fields) => fields.values_mut().for_each(mask_strings),
        _ => {}
    }
}

fn extend(object: &mut Value, fields: Value) {
    if let (Value::Object(all), Value::Object(more)) = (object, fields) {
        all.extend(more);
    }
}

pub(crate) fn snippet<T: Clone>(location: &Location) -> Snippet<'_, T> {
    Snippet::source(masked(&location.text))
        .line_start(location.lines_before + 1)
        .path(inert(&location.origin))
}

/// Lays out a diagnostic as rustc does.
pub(crate) fn render(groups: &[Group<'_>]) -> String {
    printable(&Renderer::styled().term_width(100).render(groups))
}

/// Users' text, with nothing in it that a terminal would obey.
pub(crate) fn inert(text: &str) -> String {
    let is_obeyed = |c: char| c.is_control() && c != '\n' || reorders_text(c);
    text.replace(is_obeyed, "\u{fffd}")
}

/// Unicode's bidirectional controls, with which a name could make the rest of its line read backwards,
/// and its separators of lines.
fn reorders_text(c: char) -> bool {
    matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A whole text as it may be shown. Everything that is printed or written as a report comes through
/// here or through [`encode`], so that no credential in an input is ever shown.
pub(crate) fn printable(text: &str) -> String {
    in_reading_order(&masked(text))
}

/// A whole answer, with any such character written as the escape that JSON and TOML read it from.
fn in_reading_order(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if reorders_text(c) {
            escaped += &format!("\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}
