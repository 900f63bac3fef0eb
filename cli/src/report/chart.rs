//! A timeline of memory as SVG: one stacked column for each transition.

use shardlock_check::report::step_name;
use shardlock_check::{Moment, Peak, PeakHolder};
use shardlock_core::{Bytes, Holder, Names, PartId};
use shardlock_job::Term;

use super::html::escape;
use super::paint::Paint;

/// Each chart is drawn at both widths, and the style sheet shows the one that suits the screen.
const WIDTHS: [(&str, f64); 2] = [("roomy", 1000.0), ("narrow", 380.0)];
/// The margins, which hold the labels.
const LEFT: f64 = 72.0;
const TOP: f64 = 22.0;
const BOTTOM: f64 = 22.0;
/// A short timeline leaves the right of the chart empty, so that its columns are not too wide.
const COLUMNS_MIN: usize = 12;
/// About what one letter of a label takes.
const LETTER_WIDTH: f64 = 6.4;

#[derive(Clone)]
pub(super) struct Chart<'a> {
    names: &'a Names,
    moments: &'a [Moment],
    /// One for each moment.
    peaks: Vec<&'a Peak>,
    capacity: Option<Bytes>,
    /// The capacity, if it is drawn.
    line: Option<Bytes>,
    /// The bytes at the top of the chart.
    top: Bytes,
    width: f64,
    height: f64,
}

impl<'a> Chart<'a> {
    pub(super) fn new(
        names: &'a Names,
        moments: &'a [Moment],
        peaks: Vec<&'a Peak>,
        capacity: Option<Bytes>,
        height: f64,
    ) -> Self {
        let highest = peaks.iter().map(|peak| peak.bytes).max().unwrap_or_default();
        // A capacity far above the peak would flatten the chart.
        let line = capacity.filter(|&capacity| capacity <= highest * 4);
        let top = highest.max(line.unwrap_or_default()).max(Bytes(1));
        Self { names, moments, peaks, capacity, line, top, width: 0.0, height }
    }

    pub(super) fn render(&self, title: &str) -> String {
        let shares = self.peaks.iter().flat_map(|peak| &peak.shares);
        let mut holders: Vec<PeakHolder> = shares.map(|share| share.holder).collect();
        holders.sort_by_cached_key(|&holder| (stacking(holder), holder.name(self.names)));
        holders.dedup();

        let paints = Paint::for_each(&holders);
        let title = escape(title);
        let mut drawings = String::new();
        for (class, width) in WIDTHS {
            let svg = Self { width, ..self.clone() }.draw(&holders, &paints);
            drawings += &format!(
                r#"<svg class="chart {class}" viewBox="0 0 {width} {}" role="img" aria-label="{title}">{svg}</svg>"#,
                self.height
            );
        }
        let mut legend = String::new();
        if self.line.is_some() {
            legend += r#"<li><svg viewBox="0 0 14 14"><path class="capacity" d="M0 7H14"/></svg>capacity</li>"#;
        }
        for (holder, paint) in holders.iter().zip(&paints) {
            let name = escape(&holder.name(self.names));
            legend += &format!(
                r#"<li><svg viewBox="0 0 14 14">{}</svg>{name}</li>"#,
                paint.rect(r#"width="14" height="14""#, "")
            );
        }
        let of = self
            .capacity
            .map_or(String::new(), |capacity| format!(" <small>of {capacity}</small>"));
        format!(r#"<h2>{title}{of}</h2>{drawings}<ul class="legend">{legend}</ul>"#)
    }

    fn draw(&self, holders: &[PeakHolder], paints: &[Paint]) -> String {
        let mut svg = [self.grid(), self.columns(holders, paints), self.axis()].concat();
        if let Some(capacity) = self.line {
            let y = self.y(capacity);
            svg += &format!(r#"<path class="capacity" d="M{LEFT} {y:.1}H{}"/>"#, self.width);
        }
        svg
    }

    fn grid(&self) -> String {
        let mut svg = String::new();
        // Quarters of a capacity far below the peak would crowd their labels together.
        let whole = self.line.filter(|&line| self.top <= line * 2).unwrap_or(self.top);
        for quarters in 0..=4 {
            let bytes = Bytes(whole.0 / 4 * quarters);
            let y = self.y(bytes);
            svg += &format!(r#"<path class="grid" d="M{LEFT} {y:.1}H{}"/>"#, self.width);
            svg += &format!(
                r#"<text x="{}" y="{:.1}" text-anchor="end">{bytes}</text>"#,
                LEFT - 8.0,
                y + 4.0
            );
        }
        svg
    }

    /// `holders` are stacked from the bottom up.
    fn columns(&self, holders: &[PeakHolder], paints: &[Paint]) -> String {
        let width = self.column_width() * 0.92;
        let mut svg = String::new();
        for (index, (moment, peak)) in self.moments.iter().zip(&self.peaks).enumerate() {
            let x = self.x(index);
            let transition = escape(&self.names.show(&moment.mark.transition).to_string());
            let mut below = Bytes::ZERO;
            for (holder, paint) in holders.iter().zip(paints) {
                let bytes: Bytes =
                    peak.shares.iter().filter(|it| it.holder == *holder).map(|it| it.bytes).sum();
                if bytes == Bytes::ZERO {
                    continue;
                }
                let y = self.y(below + bytes);
                let height = self.y(below) - y;
                let name = escape(&holder.name(self.names));
                let place =
                    format!(r#"x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}""#);
                svg +=
                    &paint.rect(&place, &format!("<title>{transition}: {name}, {bytes}</title>"));
                below += bytes;
            }
        }
        svg
    }

    /// Steps above the chart, and phases below it.
    fn axis(&self) -> String {
        let mut svg = String::new();
        let mut column = 0;
        for step in self.moments.chunk_by(|a, b| a.mark.step == b.mark.step) {
            let x = self.x(column);
            svg +=
                &format!(r#"<path class="step" d="M{:.1} 2V{}"/>"#, x - 0.5, self.height - BOTTOM);
            let name = step_name(step[0].mark.step);
            if name.len() as f64 * LETTER_WIDTH < self.column_width() * step.len() as f64 {
                svg += &format!(r#"<text x="{:.1}" y="13">{name}</text>"#, x + 4.0);
            }
            for phase in step.chunk_by(|a, b| a.phase == b.phase) {
                let name = self.names.show(&phase[0].phase).to_string();
                svg += &self.phase_label(&name, column, phase.len());
                column += phase.len();
            }
        }
        svg
    }

    /// A line under a phase's columns, and as much of its name as has room.
    fn phase_label(&self, name: &str, first_column: usize, columns: usize) -> String {
        let x = self.x(first_column);
        let width = self.column_width() * columns as f64;
        let mut svg = format!(
            r#"<path class="phase" d="M{:.1} {}h{:.1}"/>"#,
            x + 1.0,
            self.height - BOTTOM + 4.0,
            (width - 3.0).max(0.0)
        );
        let last_word = name.rsplit(' ').next().unwrap_or_default();
        let has_room = |name: &&str| name.chars().count() as f64 * LETTER_WIDTH < width;
        if let Some(name) = [name, last_word].into_iter().find(has_room) {
            svg += &format!(
                r#"<text x="{:.1}" y="{}" text-anchor="middle">{}</text>"#,
                x + width / 2.0,
                self.height - 4.0,
                escape(name)
            );
        }
        svg
    }

    fn column_width(&self) -> f64 {
        (self.width - LEFT) / self.moments.len().max(COLUMNS_MIN) as f64
    }

    fn x(&self, column: usize) -> f64 {
        LEFT + self.column_width() * column as f64
    }

    fn y(&self, bytes: Bytes) -> f64 {
        self.height - BOTTOM - (self.height - TOP - BOTTOM) * bytes.0 as f64 / self.top.0 as f64
    }
}

/// Floors at the bottom, then the models, then what comes and goes.
fn stacking(holder: PeakHolder) -> (u8, Option<PartId>) {
    match holder {
        PeakHolder::Lasting(Holder::Floor | Holder::EngineFloor(_)) => (0, None),
        PeakHolder::Buffers(Term::PinnedSegments | Term::GatheredRoot) => (1, None),
        PeakHolder::Lasting(Holder::Part(id)) => (1, Some(id)),
        PeakHolder::Buffers(_) => (2, None),
        PeakHolder::Working | PeakHolder::Lasting(Holder::Generation(_)) => (3, None),
        _ => (4, None),
    }
}
