//! The parts of a report for a terminal.

use annotate_snippets::{AnnotationKind, Group, Level};
use anstyle::AnsiColor;
use shardlock_check::report::{Diagnosis, OpenFact, View};
use shardlock_check::{Severity, Verdict};

use super::{BOLD, bars};
use crate::output::{inert, render, snippet};

/// The answer with its cause, and what would settle it. A broken rule that is no overflow has none,
/// since its finding opens with the same words.
pub(crate) fn lead(view: &View<'_>) -> String {
    let verdict = view.report.verdict;
    if verdict == Verdict::Fails
        && view.diagnoses.first().is_some_and(|it| it.message == view.headline)
    {
        return String::new();
    }
    let mut text = verdict_line(verdict, &view.headline);
    if let Some(fact) = &view.open_fact {
        text += &format!(
            "{BOLD}{}{BOLD:#}: {}\n  {}\n",
            settles(fact),
            inert(&fact.message),
            inert(&fact.supply)
        );
    }
    text + "\n"
}

/// What introduces `fact`.
pub(super) fn settles(fact: &OpenFact) -> &'static str {
    if fact.suffices { "what would settle it" } else { "what would do most to settle it" }
}

/// All that is between the lead and the closing verdict.
pub(crate) fn details(view: &View<'_>) -> String {
    details_with(view, "")
}

/// The same, with `more` after the peaks.
pub(crate) fn details_with(view: &View<'_>, more: &str) -> String {
    [&findings(view), &bars::render(view), more, &notes(view)].concat()
}

pub(crate) fn findings(view: &View<'_>) -> String {
    view.diagnoses.iter().map(|diagnosis| finding(diagnosis) + "\n\n").collect()
}

/// The notes, and then the warnings.
pub(crate) fn notes(view: &View<'_>) -> String {
    let mut text = String::new();
    for note in view.notes {
        text += &format!("{BOLD}note{BOLD:#}: {}\n", inert(note));
    }
    for warning in view.warnings() {
        text += &format!("{BOLD}warning{BOLD:#}: {}\n", inert(&warning));
    }
    text
}

pub(crate) fn verdict_line(verdict: Verdict, reason: &str) -> String {
    let colour = match verdict {
        Verdict::Ok => AnsiColor::Green,
        Verdict::AtRisk => AnsiColor::Yellow,
        Verdict::Fails => AnsiColor::Red,
    };
    let style = BOLD.fg_color(Some(colour.into()));
    format!("{style}{verdict}{style:#}: {}\n", inert(reason))
}

fn finding(diagnosis: &Diagnosis) -> String {
    let Diagnosis { finding, message, location, notes, help, .. } = diagnosis;
    let rule = finding.violation.rule;
    let level = if finding.severity == Severity::Error { Level::ERROR } else { Level::WARNING };
    let label = inert(&diagnosis.label);
    let group = Group::with_title(level.primary_title(inert(message)).id(rule.name()));
    let group = match location {
        Some(location) => {
            let mark = AnnotationKind::Primary.span(location.span.clone()).label(label);
            group.element(snippet(location).annotation(mark))
        }
        None => group.element(Level::NOTE.message(label)),
    };
    let more = format!("consequence: {}; see `shardlock explain {rule}`", rule.consequence());
    let notes = notes.iter().chain([&more]).map(|note| Level::NOTE.message(inert(note)));
    let help = help.iter().map(|help| Level::HELP.message(inert(help)));
    render(&[group.elements(notes).elements(help)])
}
