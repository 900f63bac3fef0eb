//! A checked job as one self-contained page. It has no script, and every name in it is escaped.

use shardlock_check::report::{CheckedJob, Diagnosis, View};
use shardlock_check::{Moment, Severity};
use shardlock_core::Rule;
use shardlock_job::file::Location;
use shardlock_job::{End, Job};

use super::chart::Chart;
use super::paint::TEXTURES;
use super::{range, stages, tables, text, traffic_and_time};
use crate::output::{BadInput, inert};

pub(super) const DOCTYPE: &str = "<!doctype html>";
const STYLE: &str = include_str!("page.css");
/// The optimizer's state appears in step 1, so step 2 is the first that is like the rest.
const STEPS_SHOWN: u64 = 2;
const STEPS_SHOWN_MAX: u64 = 12;
const GPU_CHART_HEIGHT: f64 = 300.0;
const HOST_CHART_HEIGHT: f64 = 170.0;

/// A finding as the page shows it.
pub(crate) struct Entry<'a> {
    pub(crate) rule: Rule,
    pub(crate) is_error: bool,
    pub(crate) message: &'a str,
    pub(crate) label: String,
    pub(crate) location: Option<Location>,
    pub(crate) notes: &'a [String],
    pub(crate) help: &'a [String],
}

/// What a launch or a recorded run adds to a page.
#[derive(Default)]
pub(crate) struct Extras<'a> {
    /// What the page is of, each with its label. The first is also in the title.
    pub(crate) about: Vec<(&'static str, String)>,
    /// Figures that follow the peak of a GPU, each with its label.
    pub(crate) figures: Vec<(&'static str, String)>,
    /// Findings that go ahead of the job's own, and those that go after them.
    pub(crate) faults: [Vec<Entry<'a>>; 2],
    pub(crate) warnings: &'a [String],
    pub(crate) notes: Vec<String>,
    /// HTML to go below the charts.
    pub(crate) more: String,
}

/// `view` is that of `checked`, perhaps with another headline.
pub(crate) fn job_page(
    checked: &CheckedJob,
    view: &View<'_>,
    mut extras: Extras<'_>,
) -> Result<String, BadInput> {
    let CheckedJob { job, schedule, .. } = checked;
    let first = view.diagnoses.first().map(|first| &first.finding);
    // The timeline is of the end that the first finding is of, so that it shows that finding's figures.
    let is_certain = first.is_some_and(|first| first.severity == Severity::Error);
    let end = if is_certain { End::Low } else { End::High };
    let steps = first.map_or(0, |first| first.mark.step).clamp(STEPS_SHOWN, STEPS_SHOWN_MAX);
    let moments = shardlock_check::timeline(job, end, schedule, steps)?;
    let which = match end {
        End::Low => "at the low end, with the fewest tokens and smallest floors",
        End::High => "at the high end, with the most tokens and largest floors",
    };
    if let Some(name) = &checked.file_name {
        extras.about.insert(0, ("Job file", name.clone()));
    }
    let after_name = extras.about.len().min(1);
    extras.about.splice(after_name..after_name, [("Model", models(job)), ("GPUs", gpus(view))]);
    Ok(page(view, &moments, &format!("{which}, and with no `maybe` block"), &extras))
}

/// Each source, with the models that name it. The others have their actor's.
fn models(job: &Job) -> String {
    let mut sources: Vec<(&String, Vec<&str>)> = Vec::new();
    for (name, table) in &job.file.models {
        let Some(source) = &table.source else { continue };
        match sources.iter_mut().find(|(known, _)| *known == source) {
            Some((_, names)) => names.push(name),
            None => sources.push((source, vec![name])),
        }
    }
    let each = sources.iter().map(|(source, names)| format!("{source} ({})", names.join(", ")));
    each.collect::<Vec<_>>().join("; ")
}

fn gpus(view: &View<'_>) -> String {
    let each = view.spec.pools.iter().map(|pool| match pool.capacity {
        Some(capacity) => format!("{} × {capacity}", pool.ranks),
        None => pool.ranks.to_string(),
    });
    each.collect::<Vec<_>>().join(" and ")
}

/// `which` ends the sentence that says what the timeline shows.
pub(crate) fn page(
    view: &View<'_>,
    moments: &[Moment],
    which: &str,
    extras: &Extras<'_>,
) -> String {
    let verdict = view.report.verdict;
    let of = extras.about.first().map_or(String::new(), |(_, name)| format!(" · {}", escape(name)));
    let mut notes = String::new();
    for note in view.notes.iter().chain(&extras.notes) {
        notes += &format!("<li>{}</li>", prose(note));
    }
    format!(
        r#"{DOCTYPE}
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>shardlock: {verdict}{of}</title>
<style>{STYLE}</style>
{TEXTURES}
<main>
<h1><span class="verdict {verdict}">{verdict}</span> {headline}</h1>
<dl class="about">{about}</dl>
{findings}
<dl>{figures}</dl>
{charts}
<p class="notes">Each column is the peak of one transition, {which}.</p>{more}
{phases}{stages}
{transitions}
<ul class="notes">{notes}</ul>
</main>
</html>
"#,
        headline = prose(&view.headline),
        about = definitions(&extras.about),
        findings = findings(view, extras),
        figures = figures(view, &extras.figures),
        charts = charts(view, moments),
        which = prose(which),
        more = extras.more,
        phases = tables::phases(view),
        stages = stages::html(view),
        transitions = tables::transitions(view, moments),
    )
}

/// What would settle the verdict, the findings, and then the warnings.
fn findings(view: &View<'_>, extras: &Extras<'_>) -> String {
    let aside = |label: &str, text: &str| {
        let text = prose(text);
        format!(r#"<section class="finding at-risk"><p><b>{label}:</b> {text}.</p></section>"#)
    };
    let mut html = String::new();
    if let Some(fact) = &view.open_fact {
        let label = text::settles(fact).replacen('w', "W", 1);
        html += &aside(&label, &format!("{}.\nTo supply it, {}", fact.message, fact.supply));
    }
    let [ahead, after] = &extras.faults;
    html.extend(ahead.iter().map(Entry::render));
    html.extend(view.diagnoses.iter().map(|diagnosis| Entry::of(diagnosis).render()));
    html.extend(after.iter().map(Entry::render));
    html.extend(view.warnings().iter().chain(extras.warnings).map(|it| aside("Warning", it)));
    html
}

fn figures(view: &View<'_>, more: &[(&'static str, String)]) -> String {
    let report = view.report;
    let mut figures =
        vec![("Needed per GPU", range(report.low.gpu_peak(), report.high.gpu_peak()))];
    figures.extend_from_slice(more);
    figures.push(("Needed per node", range(report.low.host.bytes, report.high.host.bytes)));
    figures.push(("Moved per step and rank", traffic_and_time(view, "")));
    definitions(&figures)
}

fn definitions(pairs: &[(&str, String)]) -> String {
    let one = |(name, value): &(&str, String)| {
        format!("<div><dt>{name}</dt><dd>{}</dd></div>", escape(value))
    };
    pairs.iter().map(one).collect()
}

/// One for each pool, and one for the host.
fn charts(view: &View<'_>, moments: &[Moment]) -> String {
    let mut html = String::new();
    for ((id, pool), name) in view.spec.each_pool().zip(&view.pools) {
        let of_pool = if view.pools.len() > 1 { format!(" of pool {name}") } else { String::new() };
        let peaks = moments.iter().filter_map(|moment| moment.gpus.get(id.index())).collect();
        let chart = Chart::new(view.names, moments, peaks, pool.capacity, GPU_CHART_HEIGHT);
        html += &chart.render(&format!("One GPU{of_pool}"));
    }
    let peaks = moments.iter().map(|moment| &moment.host).collect();
    let chart = Chart::new(view.names, moments, peaks, view.spec.host_capacity, HOST_CHART_HEIGHT);
    html + &chart.render("Host memory of one node")
}

impl<'a> Entry<'a> {
    fn of(Diagnosis { finding, message, label, location, notes, help, .. }: &'a Diagnosis) -> Self {
        Self {
            rule: finding.violation.rule,
            is_error: finding.severity == Severity::Error,
            message,
            label: label.clone(),
            location: location.clone(),
            notes,
            help,
        }
    }

    fn render(&self) -> String {
        let level = if self.is_error { "fails" } else { "at-risk" };
        let place = self.location.as_ref().map_or(String::new(), |location| {
            format!(", at {}:{}", location.origin, location.line_and_column().0)
        });
        // A note of several lines is a table of holders.
        let notes = self.notes.iter().map(|note| {
            if note.contains('\n') {
                format!("<pre>{}</pre>", escape(&note.replace('`', "")))
            } else {
                format!("<p><b>Note:</b> {}</p>", prose(note))
            }
        });
        let help = self.help.iter().map(|help| format!("<p><b>Help:</b> {}</p>", prose(help)));
        format!(
            r#"<section class="finding {level}"><h2><code>{}</code> {}</h2><p>{}{}.</p>{}</section>"#,
            self.rule,
            prose(self.message),
            prose(&self.label),
            escape(&place),
            notes.chain(help).collect::<String>(),
        )
    }
}

/// Escapes `text`, and sets what is between backticks as code.
fn prose(text: &str) -> String {
    let pieces = text.split('`').map(escape).enumerate();
    pieces
        .map(|(index, piece)| if index % 2 == 1 { format!("<code>{piece}</code>") } else { piece })
        .collect()
}

/// Every name and path on the page comes through here, so none brings markup or a control character.
pub(crate) fn escape(text: &str) -> String {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;"), ("'", "&#39;")];
    entities.iter().fold(inert(text), |text, (character, entity)| text.replace(character, entity))
}
