//! What a log adds to a launch's report.

use annotate_snippets::{AnnotationKind, Group, Level};
use serde::Serialize;
use shardlock_check::Verdict;
use shardlock_launch::observed::{Death, Observation, Observed, Row};

use crate::output::{BadInput, inert, render, snippet};
use crate::report::BOLD;
use crate::report::html::{Entry, Extras, escape};

/// A launch's JSON, with `observed` if there is a log.
#[derive(Serialize)]
pub(super) struct WithObserved<'a, R> {
    #[serde(flatten)]
    pub report: &'a R,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed: Option<&'a Observed>,
}

/// Adds to `error` what the log has `shown` without any prediction: its run's death, and its figures.
pub(super) fn beside_error(
    mut error: BadInput,
    shown: Option<(Option<String>, Observed)>,
) -> BadInput {
    let Some((death, observed)) = shown else { return error };
    if let Some(death) = death {
        error.message += &format!("\n{death}");
    }
    error.beside = serde_json::to_value(observed).ok().map(|it| Box::new(("observed", it)));
    error
}

/// How the run died, its figures beside the predicted ones, and where the two disagree.
pub(super) fn text(observation: &Observation) -> String {
    let mut out = observation.death.as_ref().map_or(String::new(), |it| death(it) + "\n\n");
    let heading = format!("{:<32}{:>14}{:>26}", "the logged run", "observed", "predicted");
    out += &format!("{BOLD}{heading}{BOLD:#}\n");
    for Row { name, observed, predicted, .. } in &observation.rows {
        out += format!("  {name:<30}{observed:>14}{predicted:>26}").trim_end();
        out.push('\n');
    }
    for disagreement in &observation.observed.disagreements {
        out += &format!("{BOLD}disagreement{BOLD:#}: {}\n", inert(disagreement));
    }
    out + "\n"
}

/// The same for the page.
pub(super) fn add_to_page<'a>(observation: &'a Observation, extras: &mut Extras<'a>) {
    extras.about.push(("Log", observation.observed.log.clone()));
    if let Some(death) = &observation.death {
        let entry = Entry {
            rule: death.rule,
            is_error: death.verdict == Verdict::Fails,
            message: &death.message,
            label: death.label.clone(),
            location: death.location.clone(),
            notes: &death.notes,
            help: &death.help,
        };
        extras.faults[0].insert(0, entry);
    }
    let mut section = String::from(
        "<h2>The logged run</h2><table><tr><th></th><th>Observed</th><th>Predicted</th></tr>",
    );
    for Row { name, observed, predicted, .. } in &observation.rows {
        let [observed, predicted] = [observed, predicted].map(|cell| escape(cell));
        section += &format!("<tr><th>{name}</th><td>{observed}</td><td>{predicted}</td></tr>");
    }
    section += "</table>";
    for disagreement in &observation.observed.disagreements {
        section += &format!("<p><strong>Disagreement:</strong> {}</p>", escape(disagreement));
    }
    extras.more.insert_str(0, &section);
}

fn death(death: &Death) -> String {
    let level = match death.verdict {
        Verdict::Fails => Level::ERROR,
        Verdict::AtRisk => Level::WARNING,
        Verdict::Ok => Level::NOTE,
    };
    let mut group = Group::with_title(level.primary_title(&death.message).id(death.rule.name()));
    if let Some(at) = &death.location {
        let mark = AnnotationKind::Primary.span(at.span.clone()).label(&death.label);
        group = group.element(snippet(at).annotation(mark));
    }
    let notes = death.notes.iter().map(|note| Level::NOTE.message(inert(note)));
    let help = death.help.iter().map(|help| Level::HELP.message(inert(help)));
    render(&[group.elements(notes).elements(help)])
}
