//! A checked job as one self-contained page. It has no script, and every name in it is escaped.

use shardlock_check::{Holder, Moment, Peak, Severity, Verdict};
use shardlock_core::{Bytes, Holder as Lasting, Part, Rule};
use shardlock_job::End;
use shardlock_job::file::Location;

use super::{Checked, Diagnosis, View, holder_name, range, step_name};
use crate::output::{BadInput, inert};

pub(super) const DOCTYPE: &str = "<!doctype html>";
const STYLE: &str = include_str!("page.css");
/// The optimizer's state appears in step 1, so step 2 is the first that is like the rest.
const STEPS_SHOWN: u64 = 2;
const STEPS_SHOWN_MAX: u64 = 12;

const WIDTH: f64 = 1000.0;
const LEFT: f64 = 72.0;
const TOP: f64 = 22.0;
const BOTTOM: f64 = 22.0;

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

impl Checked {
    /// `faults` are shown ahead of the job's own findings.
    pub(crate) fn page(&self, summary: &str, faults: &[Entry<'_>]) -> Result<String, BadInput> {
        let Self { job, report, schedule, diagnoses, .. } = self;
        let last_step = diagnoses.first().map_or(0, |first| first.finding.mark.step);
        let end = if report.verdict == Verdict::Fails { End::Low } else { End::High };
        let steps = last_step.clamp(STEPS_SHOWN, STEPS_SHOWN_MAX);
        let moments = shardlock_check::timeline(job, end, schedule, steps)?;
        let which = match end {
            End::Low => "with the fewest tokens and smallest floors, and skips `maybe` blocks",
            End::High => "with the most tokens and largest floors, and skips `maybe` blocks",
        };
        Ok(self.view().page(summary, faults, &moments, which))
    }
}

impl View<'_> {
    /// `which` ends the sentence that says what the timeline shows.
    pub(crate) fn page(
        &self,
        summary: &str,
        faults: &[Entry<'_>],
        moments: &[Moment],
        which: &str,
    ) -> String {
        let (page, View { spec, pools, report, diagnoses, .. }) =
            (Page { view: self, moments }, self);
        let findings = diagnoses.iter().map(|diagnosis| Entry::of(diagnosis).render());
        let findings: String = faults.iter().map(Entry::render).chain(findings).collect();
        let warning = |text: &String| {
            format!(
                r#"<section class="finding at-risk"><p><b>Warning:</b> {}.</p></section>"#,
                prose(text)
            )
        };
        let warnings: String = self.warnings().iter().map(warning).collect();
        let cards = spec.each_pool().zip(pools).map(|((id, pool), name)| {
            let title = if pools.len() > 1 {
                format!("One card of pool {name}")
            } else {
                "One card".to_owned()
            };
            page.chart(&title, 300.0, pool.capacity, |moment| moment.cards.get(id.index()))
        });
        let cards: String = cards.collect();
        let host = page.chart("Host memory of one node", 170.0, spec.host_capacity, |moment| {
            Some(&moment.host)
        });
        let notes = [format!("The timeline shows each transition's peak, {which}.")];
        let notes: String = notes
            .iter()
            .chain(self.notes)
            .map(|note| format!("<li>{}</li>", prose(note)))
            .collect();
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
{findings}{warnings}
{cards}
{host}
{transitions}
<ul class="notes">{notes}</ul>
</main>
</html>
"#,
            verdict = report.verdict,
            summary = prose(summary),
            figures = page.figures(),
            transitions = page.transitions(),
        )
    }
}

struct Page<'a> {
    view: &'a View<'a>,
    moments: &'a [Moment],
}

impl Page<'_> {
    fn figures(&self) -> String {
        let report = self.view.report;
        let traffic = report.traffic_per_step();
        let figures = [
            ("Peak per card", range(report.low.gpu_peak(), report.high.gpu_peak())),
            ("Peak per node", range(report.low.host.bytes, report.high.host.bytes)),
            ("Moved per step and rank", format!("{}{}", traffic.total(), self.view.link_time())),
        ];
        format!(
            "<dl>{}</dl>",
            figures
                .map(|(name, value)| format!("<div><dt>{name}</dt><dd>{value}</dd></div>"))
                .concat()
        )
    }

    /// One stacked column for each transition.
    fn chart(
        &self,
        title: &str,
        height: f64,
        capacity: Option<Bytes>,
        peak_of: impl Fn(&Moment) -> Option<&Peak>,
    ) -> String {
        let peaks: Vec<&Peak> = self.moments.iter().filter_map(peak_of).collect();
        let highest = peaks.iter().map(|peak| peak.bytes).max().unwrap_or_default();
        // A capacity far above the peak would flatten the chart.
        let line = capacity.filter(|&capacity| capacity <= highest * 4);
        let full = highest.max(line.unwrap_or_default()).max(Bytes(1));
        let y = |bytes: Bytes| {
            height - BOTTOM - (height - TOP - BOTTOM) * bytes.0 as f64 / full.0 as f64
        };
        let mut holders: Vec<Holder> =
            peaks.iter().flat_map(|peak| &peak.shares).map(|share| share.holder).collect();
        holders.sort_by_key(|&holder| (stacking(holder), holder_name(self.view.names, holder)));
        holders.dedup();

        let mut svg = String::new();
        for bytes in (0..=4).map(|quarter| Bytes(line.unwrap_or(full).0 / 4 * quarter)) {
            let y = y(bytes);
            svg += &format!(
                r#"<path class="grid" d="M{LEFT} {y:.1}H{WIDTH}"/><text x="{}" y="{:.1}" text-anchor="end">{bytes}</text>"#,
                LEFT - 8.0,
                y + 4.0
            );
        }
        for (index, (moment, peak)) in self.moments.iter().zip(&peaks).enumerate() {
            let mut below = Bytes::ZERO;
            for share in holders
                .iter()
                .flat_map(|&holder| peak.shares.iter().filter(move |s| s.holder == holder))
            {
                let (top, name) =
                    (y(below + share.bytes), escape(&holder_name(self.view.names, share.holder)));
                svg += &format!(
                    r#"<rect class="{}" x="{:.1}" y="{top:.1}" width="{:.1}" height="{:.1}"><title>{}: {name}, {}</title></rect>"#,
                    class(share.holder),
                    self.x(index),
                    self.column() * 0.92,
                    y(below) - top,
                    self.transition(moment),
                    share.bytes,
                );
                below += share.bytes;
            }
        }
        svg += &self.axis(height);
        if let Some(capacity) = line {
            svg += &format!(r#"<path class="capacity" d="M{LEFT} {:.1}H{WIDTH}"/>"#, y(capacity));
        }
        let keys = holders.iter().map(|&holder| {
            format!(
                r#"<li><i class="{}"></i>{}</li>"#,
                class(holder),
                escape(&holder_name(self.view.names, holder))
            )
        });
        let (title, keys): (_, String) = (escape(title), keys.collect());
        let of =
            capacity.map_or(String::new(), |capacity| format!(" <small>of {capacity}</small>"));
        format!(
            r#"<h2>{title}{of}</h2><svg viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{title}">{svg}</svg><ul class="legend">{keys}</ul>"#
        )
    }

    /// Steps above the chart, and below it the phases whose names have room.
    fn axis(&self, height: f64) -> String {
        let (mut svg, mut start) = (String::new(), 0);
        for step in self.moments.chunk_by(|a, b| a.mark.step == b.mark.step) {
            let (x, name) =
                (self.x(start), step.first().map_or(String::new(), |m| step_name(m.mark.step)));
            svg += &format!(
                r#"<path class="step" d="M{:.1} 2V{}"/><text x="{:.1}" y="13">{name}</text>"#,
                x - 0.5,
                height - BOTTOM,
                x + 4.0
            );
            for phase in step.chunk_by(|a, b| a.phase == b.phase) {
                let name = phase
                    .first()
                    .map_or(String::new(), |m| self.view.names.show(&m.phase).to_string());
                let (x, width) = (self.x(start), self.column() * phase.len() as f64);
                svg += &format!(
                    r#"<path class="phase" d="M{:.1} {}h{:.1}"/>"#,
                    x + 1.0,
                    height - BOTTOM + 4.0,
                    (width - 3.0).max(0.0)
                );
                let last_word = name.rsplit(' ').next().unwrap_or_default();
                let mut names = [name.as_str(), last_word].into_iter();
                if let Some(name) = names.find(|name| name.chars().count() as f64 * 5.6 < width) {
                    svg += &format!(
                        r#"<text x="{:.1}" y="{}" text-anchor="middle">{}</text>"#,
                        x + width / 2.0,
                        height - 4.0,
                        escape(name)
                    );
                }
                start += phase.len();
            }
        }
        svg
    }

    fn transitions(&self) -> String {
        let rows = self.moments.iter().map(|moment| {
            let is_refused = self.view.diagnoses.iter().any(|d| d.finding.mark == moment.mark);
            let card = moment.cards.iter().map(|peak| peak.bytes).max().unwrap_or_default();
            let figures = [card, moment.host.bytes, moment.traffic.up, moment.traffic.down];
            let figures = figures.map(|bytes| {
                if bytes == Bytes::ZERO { "<td>".to_owned() } else { format!("<td>{bytes}") }
            });
            let times =
                if moment.times > 1 { format!(" × {}", moment.times) } else { String::new() };
            format!(
                "<tr{}><td>{}<td>{}<td><code>{}</code>{times}{}\n",
                if is_refused { r#" class="refused""# } else { "" },
                step_name(moment.mark.step),
                escape(&self.view.names.show(&moment.phase).to_string()),
                self.transition(moment),
                figures.concat(),
            )
        });
        let head = "<tr><th>Step<th>Phase<th>Transition<th>Card<th>Host<th>To card<th>To host";
        format!(
            "<h2>Transitions</h2><div class=\"wide\"><table>{head}\n{}</table></div>",
            rows.collect::<String>()
        )
    }

    fn transition(&self, moment: &Moment) -> String {
        escape(&self.view.names.show(&moment.mark.transition).to_string())
    }

    fn column(&self) -> f64 {
        (WIDTH - LEFT) / self.moments.len().max(12) as f64
    }

    fn x(&self, index: usize) -> f64 {
        LEFT + self.column() * index as f64
    }
}

impl<'a> Entry<'a> {
    fn of(Diagnosis { finding, message, label, location, notes, help, .. }: &'a Diagnosis) -> Self {
        let (rule, is_error) = (finding.violation.rule, finding.severity == Severity::Error);
        Self {
            rule,
            is_error,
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

/// Floors at the bottom, then the models, then what comes and goes.
fn stacking(holder: Holder) -> (u8, Option<shardlock_core::PartId>) {
    match holder {
        Holder::Lasting(Lasting::Floor | Lasting::EngineFloor(_)) => (0, None),
        Holder::Lasting(Lasting::Part(id)) => (1, Some(id)),
        Holder::Buffers => (2, None),
        Holder::Working => (3, None),
        Holder::Lasting(_) => (4, None),
    }
}

/// The hue says which model, and the shade which part.
fn class(holder: Holder) -> String {
    match holder {
        Holder::Lasting(Lasting::Part(id)) => {
            let shade = match id.part {
                Part::Weights => "weights",
                Part::Optimizer | Part::Kv => "state",
                Part::Grads => "grads",
                _ => "adapter",
            };
            format!("m{} {shade}", id.model.index() % 6)
        }
        Holder::Buffers => "buffers".to_owned(),
        Holder::Working => "working".to_owned(),
        Holder::Lasting(_) => "other".to_owned(),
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
fn escape(text: &str) -> String {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;"), ("'", "&#39;")];
    entities.iter().fold(inert(text), |text, (character, entity)| text.replace(character, entity))
}
