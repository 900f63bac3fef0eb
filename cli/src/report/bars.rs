//! The peak of each phase as a stacked bar against the GPU's capacity.
//!
//! The glyph says which kind of part holds the memory, so the bars can be read without colour.
//! The colour says which model.

use anstyle::{AnsiColor, Style};
use shardlock_check::report::View;
use shardlock_check::{Peak, PeakHolder, Share};
use shardlock_core::{Bytes, Holder, ModelId, Part, Pool, PoolId};

use super::{BOLD, range, stages, traffic, traffic_and_time};
use crate::output::inert;

const WIDTH: usize = 40;
const DIM: Style = Style::new().dimmed();
const COLOURS: [AnsiColor; 6] = [
    AnsiColor::Blue,
    AnsiColor::Cyan,
    AnsiColor::Magenta,
    AnsiColor::Green,
    AnsiColor::Yellow,
    AnsiColor::Red,
];
/// In the order in which they are stacked.
const KINDS: [(char, &str); 6] = [
    ('█', "weights"),
    ('▓', "optimizer"),
    ('▒', "gradients"),
    ('░', "KV"),
    ('+', "buffers, activations"),
    ('=', "floors, cache"),
];

pub(crate) fn render(view: &View<'_>) -> String {
    let report = view.report;
    let mut text = String::new();
    for ((id, pool), name) in view.spec.each_pool().zip(&view.pools) {
        text += &table(view, id, pool, name);
    }
    if !text.is_empty() {
        text += &legend(view);
        if view.spec.each_pool().any(|(id, pool)| has_impossible_cache(view, id, pool)) {
            text += "  Work that overflows is drawn as if it had run, so later phases hold its cached blocks.\n";
        }
        text += &stages::text(view);
    }
    let host = range(report.low.host.bytes, report.high.host.bytes);
    let budget = match view.spec.host_capacity {
        Some(capacity) => format!("of {capacity} per node"),
        None => "per node, not judged without --host-memory".to_owned(),
    };
    text += &format!("{BOLD}host memory{BOLD:#}: {host} {budget}{}\n", whose(&report.low.host));
    text + &format!("{BOLD}host link{BOLD:#}: {}\n", traffic_and_time(view, " per step and rank"))
}

fn table(view: &View<'_>, id: PoolId, pool: &Pool, name: &str) -> String {
    let report = view.report;
    let high_peaks = report.high.phases.iter().filter(|high| high.pool == id);
    let Some(highest) = high_peaks.map(|high| high.peak.bytes).max() else { return String::new() };
    let scale =
        Scale { full: highest.max(pool.capacity.unwrap_or_default()), capacity: pool.capacity };
    let budget = pool.capacity.map_or("no budget".to_owned(), |capacity| capacity.to_string());
    let mut title = format!("peak per GPU: {} x {budget}", pool.ranks);
    if view.pools.len() > 1 {
        title += &format!(" in pool {}", inert(name));
    }
    let mut text = format!("{BOLD}{title:<0$}{1:>12}{BOLD:#}\n", WIDTH + 46, "moved");
    let capacity = pool.capacity.unwrap_or(Bytes::MAX);
    for low in report.low.phases.iter().filter(|low| low.pool == id) {
        let high = view.high_peak(low).bytes;
        let style = if low.peak.bytes > capacity {
            BOLD.fg_color(Some(AnsiColor::Red.into()))
        } else if high > capacity {
            BOLD.fg_color(Some(AnsiColor::Yellow.into()))
        } else {
            Style::new()
        };
        let phase = inert(&view.names.show(&low.phase).to_string());
        let bar = scale.bar(&low.peak, high);
        let figure = range(low.peak.bytes, high);
        let moved = match view.moved(low) {
            Bytes::ZERO => String::new(),
            bytes => traffic(bytes),
        };
        let row = format!(
            "  {phase:<20}{bar} {style}{figure:>22}{style:#} {moved:>11}{}",
            whose(&low.peak)
        );
        text += &format!("{}\n", row.trim_end());
    }
    text
}

/// Whether one phase overflows by itself, and another with cached blocks that this may have left.
fn has_impossible_cache(view: &View<'_>, id: PoolId, pool: &Pool) -> bool {
    let phases = view.report.high.phases.iter();
    let over = phases.filter(|it| it.pool == id && !it.peak.bytes.fits(pool.capacity));
    let cache = PeakHolder::Lasting(Holder::Cache);
    let (with, without): (Vec<_>, Vec<_>) =
        over.partition(|it| it.peak.shares.iter().any(|share| share.holder == cache));
    !with.is_empty() && !without.is_empty()
}

/// Names the group of ranks that has a peak, where there are several.
fn whose(peak: &Peak) -> String {
    peak.group.as_ref().map_or(String::new(), |group| format!(" ({})", inert(group)))
}

struct Scale {
    full: Bytes,
    capacity: Option<Bytes>,
}

impl Scale {
    fn cells(&self, bytes: Bytes) -> usize {
        (bytes.0 as f64 / self.full.0.max(1) as f64 * WIDTH as f64).round() as usize
    }

    fn bar(&self, low: &Peak, high: Bytes) -> String {
        let mut shares: Vec<(usize, Option<ModelId>, Bytes)> =
            low.shares.iter().map(classify).collect();
        shares.sort_by_key(|&(kind, model, _)| (model.is_none(), model, kind));
        let mut cells = Vec::new();
        let mut total = Bytes::ZERO;
        for (kind, model, bytes) in shares {
            // Rounding the running total keeps the bar's length true.
            total += bytes;
            let glyph = KINDS.get(kind).map_or(' ', |&(glyph, _)| glyph);
            cells.resize(
                self.cells(total).max(cells.len()),
                (glyph, model.map_or(Style::new(), colour)),
            );
        }
        cells.resize(self.cells(high).max(cells.len()), ('·', DIM));
        cells.resize(WIDTH, (' ', Style::new()));
        match self.capacity {
            Some(capacity) => cells.insert(self.cells(capacity).min(WIDTH), ('│', BOLD)),
            None => cells.push((' ', Style::new())),
        }
        let mut text = String::new();
        for run in cells.chunk_by(|(_, a), (_, b)| a == b) {
            let (_, style) = run[0];
            let glyphs: String = run.iter().map(|&(glyph, _)| glyph).collect();
            text += &format!("{style}{glyphs}{style:#}");
        }
        text
    }
}

/// The position in [`KINDS`], and the model if there is one.
fn classify(share: &Share) -> (usize, Option<ModelId>, Bytes) {
    match share.holder {
        PeakHolder::Lasting(Holder::Part(id)) => {
            let kind = match id.part {
                Part::Optimizer => 1,
                Part::Grads => 2,
                Part::Kv => 3,
                _ => 0,
            };
            (kind, Some(id.model), share.bytes)
        }
        PeakHolder::Buffers(_)
        | PeakHolder::Working
        | PeakHolder::Lasting(Holder::Generation(_)) => (4, None, share.bytes),
        _ => (5, None, share.bytes),
    }
}

fn colour(model: ModelId) -> Style {
    Style::new().fg_color(COLOURS.iter().cycle().nth(model.index()).map(|&colour| colour.into()))
}

fn legend(view: &View<'_>) -> String {
    let kinds = KINDS.map(|(glyph, name)| format!("{glyph} {name}")).join("  ");
    let mut text = format!("  {kinds}  {DIM}·{DIM:#} high end  │ capacity\n");
    if anstream::AutoStream::choice(&std::io::stdout()) != anstream::ColorChoice::Never {
        for (id, name) in (0..=u8::MAX).map(ModelId).zip(view.names.models()) {
            text += &format!("  {0}█{0:#} {name}", colour(id));
        }
        text.push('\n');
    }
    text + "\n"
}
