//! A checked job as one self-contained page. It has no script, and every name in it is escaped.

use shardlock_check::report::{CheckedJob, Diagnosis, View, step_name};
use shardlock_check::{Moment, Severity, Verdict};
use shardlock_core::{Bytes, Rule};
use shardlock_job::End;
use shardlock_job::file::Location;

use super::chart::Chart;
use super::{range, traffic_and_time};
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

/// `faults` are shown ahead of the job's own findings.
pub(crate) fn job_page(
    checked: &CheckedJob,
    summary: &str,
    faults: &[Entry<'_>],
) -> Result<String, BadInput> {
    let CheckedJob { job, report, schedule, diagnoses, .. } = checked;
    let last_step = diagnoses.first().map_or(0, |first| first.finding.mark.step);
    let end = if report.verdict == Verdict::Fails { End::Low } else { End::High };
    let steps = last_step.clamp(STEPS_SHOWN, STEPS_SHOWN_MAX);
    let moments = shardlock_check::timeline(job, end, schedule, steps)?;
    let which = match end {
        End::Low => "with the fewest tokens and smallest floors, and skips `maybe` blocks",
        End::High => "with the most tokens and largest floors, and skips `maybe` blocks",
    };
    Ok(page(&checked.view(), summary, faults, &moments, which, ""))
}

/// `which` ends the sentence that says what the timeline shows. `more` is HTML to go below the charts.
pub(crate) fn page(
    view: &View<'_>,
    summary: &str,
    faults: &[Entry<'_>],
    moments: &[Moment],
    which: &str,
    more: &str,
) -> String {
    let mut findings: String = faults.iter().map(Entry::render).collect();
    for diagnosis in view.diagnoses {
        findings += &Entry::of(diagnosis).render();
    }
    for warning in view.warnings() {
        let warning = prose(&warning);
        findings += &format!(
            r#"<section class="finding at-risk"><p><b>Warning:</b> {warning}.</p></section>"#
        );
    }
    let about_timeline = format!("The timeline shows each transition's peak, {which}.");
    let mut notes = String::new();
    for note in [&about_timeline].into_iter().chain(view.notes) {
        notes += &format!("<li>{}</li>", prose(note));
    }
    format!(
        r#"{DOCTYPE}
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>shardlock: {verdict}</title>
<style>{STYLE}</style>
<main>
<h1><span class="verdict {verdict}">{verdict}</span> {summary}</h1>
{figures}
{findings}
{charts}{more}
{transitions}
<ul class="notes">{notes}</ul>
</main>
</html>
"#,
        verdict = view.report.verdict,
        summary = prose(summary),
        figures = figures(view),
        charts = charts(view, moments),
        transitions = transitions(view, moments),
    )
}

fn figures(view: &View<'_>) -> String {
    let report = view.report;
    let figures = [
        ("Peak per GPU", range(report.low.gpu_peak(), report.high.gpu_peak())),
        ("Peak per node", range(report.low.host.bytes, report.high.host.bytes)),
        ("Moved per step and rank", traffic_and_time(view, "")),
    ];
    let figures =
        figures.map(|(name, value)| format!("<div><dt>{name}</dt><dd>{value}</dd></div>"));
    format!("<dl>{}</dl>", figures.concat())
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

fn transitions(view: &View<'_>, moments: &[Moment]) -> String {
    let mut rows =
        "<tr><th>Step<th>Phase<th>Transition<th>GPU<th>Host<th>To GPU<th>To host\n".to_owned();
    for moment in moments {
        let is_refused = view.diagnoses.iter().any(|it| it.finding.mark == moment.mark);
        let class = if is_refused { r#" class="refused""# } else { "" };
        let step = step_name(moment.mark.step);
        let phase = escape(&view.names.show(&moment.phase).to_string());
        let transition = escape(&view.names.show(&moment.mark.transition).to_string());
        rows += &format!("<tr{class}><td>{step}<td>{phase}<td><code>{transition}</code>");
        if moment.times > 1 {
            rows += &format!(" × {}", moment.times);
        }
        let gpu = moment.gpus.iter().map(|peak| peak.bytes).max().unwrap_or_default();
        for bytes in [gpu, moment.host.bytes, moment.traffic.up, moment.traffic.down] {
            rows += "<td>";
            if bytes > Bytes::ZERO {
                rows += &bytes.to_string();
            }
        }
        rows += "\n";
    }
    format!(r#"<h2>Transitions</h2><div class="wide"><table>{rows}</table></div>"#)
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
        let notes = self.notes.iter().map(|note| format!("<pre>{}</pre>", escape(note)));
        let help = self.help.iter().map(|help| format!("<p><b>Fix:</b> {}</p>", prose(help)));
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
pub(super) fn escape(text: &str) -> String {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;"), ("'", "&#39;")];
    entities.iter().fold(inert(text), |text, (character, entity)| text.replace(character, entity))
}
