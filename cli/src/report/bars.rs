//! The peak of each phase as a stacked bar against the card's capacity.
//!
//! The glyph says which kind of part holds the memory, so the bars can be read without colour.
//! The colour says which model.

use anstyle::{AnsiColor, Style};
use shardlock_check::{Holder, Peak, PhasePeak, Share};
use shardlock_core::{Bytes, Holder as Lasting, ModelId, Part, PoolId};

use super::{BOLD, View, range};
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

pub(super) fn render(view: &View<'_>) -> String {
    let report = view.report;
    let pools = view.spec.each_pool().zip(&view.pools);
    let mut text: String =
        pools.map(|((id, pool), name)| table(view, id, pool.ranks, name)).collect();
    if !text.is_empty() {
        text += &legend(view);
    }
    let host = range(report.low.host.bytes, report.high.host.bytes);
    text += &match view.spec.host_capacity {
        Some(capacity) => format!("{BOLD}host memory{BOLD:#}: {host} of {capacity} per node\n"),
        None => format!(
            "{BOLD}host memory{BOLD:#}: {host} per node, not judged without `host_memory`\n"
        ),
    };
    let traffic = report.traffic_per_step();
    text + &format!(
        "{BOLD}host link{BOLD:#}: {} per step and rank{}\n",
        traffic.total(),
        view.link_time()
    )
}

fn table(view: &View<'_>, pool: PoolId, ranks: u32, name: &str) -> String {
    let report = view.report;
    let capacity = view.spec.pools.get(pool.index()).and_then(|pool| pool.capacity);
    let highest = report
        .high
        .phases
        .iter()
        .filter(|high| high.pool == pool)
        .map(|high| high.peak.bytes)
        .max();
    let Some(highest) = highest else { return String::new() };
    let scale = Scale { full: highest.max(capacity.unwrap_or_default()), capacity };
    let of_pool =
        if view.pools.len() > 1 { format!(" in pool {}", inert(name)) } else { String::new() };
    let card = capacity.map_or("no budget".to_owned(), |capacity| capacity.to_string());
    let title = format!("peak per card: {ranks} x {card}{of_pool}");
    let capacity = capacity.unwrap_or(Bytes::MAX);
    let mut text = format!("{BOLD}{title:<0$}{1:>12}{BOLD:#}\n", WIDTH + 46, "moved");
    for low @ PhasePeak { phase, peak, .. } in
        report.low.phases.iter().filter(|low| low.pool == pool)
    {
        let high = view.high_peak(low);
        let moved = view.moved(low).map_or(String::new(), |bytes| bytes.to_string());
        let style = match (peak.bytes > capacity, high > capacity) {
            (true, _) => BOLD.fg_color(Some(AnsiColor::Red.into())),
            (false, true) => BOLD.fg_color(Some(AnsiColor::Yellow.into())),
            (false, false) => Style::new(),
        };
        let (phase, figure) = (view.names.show(phase).to_string(), range(peak.bytes, high));
        let row = format!(
            "  {phase:<20}{} {style}{figure:>22}{style:#}{moved:>12}",
            scale.bar(peak, high)
        );
        text += &format!("{}\n", row.trim_end());
    }
    text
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
        let (mut cells, mut total) = (Vec::new(), Bytes::ZERO);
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
        let runs = cells.chunk_by(|a, b| a.1 == b.1);
        runs.map(|run| {
            let (glyphs, style): (String, _) = (
                run.iter().map(|cell| cell.0).collect(),
                run.first().map(|cell| cell.1).unwrap_or_default(),
            );
            format!("{style}{glyphs}{style:#}")
        })
        .collect()
    }
}

/// The position in [`KINDS`], and the model if there is one.
fn classify(share: &Share) -> (usize, Option<ModelId>, Bytes) {
    match share.holder {
        Holder::Lasting(Lasting::Part(id)) => {
            let kind = match id.part {
                Part::Optimizer => 1,
                Part::Grads => 2,
                Part::Kv => 3,
                _ => 0,
            };
            (kind, Some(id.model), share.bytes)
        }
        Holder::Buffers | Holder::Working => (4, None, share.bytes),
        Holder::Lasting(_) => (5, None, share.bytes),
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
