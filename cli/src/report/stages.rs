//! A pipeline's stages side by side, for a terminal and for the page.

use anstyle::{AnsiColor, Style};
use shardlock_check::Verdict;
use shardlock_check::report::{StagePhaseReport, StageReport, View};
use shardlock_core::Bytes;

use super::html::escape;
use super::{BOLD, range};
use crate::output::inert;

const TITLE: &str = "peak of each stage, in GiB";

/// The heading of each column. A pool is named where several are shown.
fn headings(stage: &StageReport) -> Vec<String> {
    let phases = &stage.phases;
    let has_pools =
        phases.iter().zip(phases.iter().skip(1)).any(|(one, next)| one.pool != next.pool);
    let heading = |it: &StagePhaseReport| {
        if has_pools { format!("{} ({})", it.phase, it.pool) } else { it.phase.clone() }
    };
    phases.iter().map(heading).collect()
}

/// What a stage lacks, if it overflows.
fn outcome(stage: &StageReport) -> String {
    let Some(short) = stage.short_bytes else { return String::new() };
    let doubt = if stage.verdict == Verdict::Fails { "" } else { "up to " };
    format!("{doubt}{short} short in {}", stage.worst_phase)
}

fn in_gib(phase: &StagePhaseReport) -> String {
    let [low, high] = [phase.gpu_peak_bytes, phase.gpu_peak_high_bytes]
        .map(|bytes| format!("{:.1}", bytes.0 as f64 / Bytes::gib(1).0 as f64));
    if low == high { low } else { format!("{low}-{high}") }
}

pub(super) fn text(view: &View<'_>) -> String {
    let stages = view.stages();
    let Some(first) = stages.first() else { return String::new() };
    let headings: Vec<String> = headings(first).iter().map(|it| inert(it)).collect();
    let mut widths: Vec<usize> = headings.iter().map(|it| it.chars().count()).collect();
    for stage in &stages {
        for (width, phase) in widths.iter_mut().zip(&stage.phases) {
            *width = (*width).max(in_gib(phase).len());
        }
    }
    let name_width = stages.iter().map(|it| it.name.chars().count()).max().unwrap_or(0);

    let mut text = format!("{BOLD}{TITLE}{BOLD:#}\n  {:name_width$}", "");
    for (heading, width) in headings.iter().zip(&widths) {
        text += &format!("  {heading:>width$}");
    }
    for stage in &stages {
        text += &format!("\n  {:name_width$}", inert(&stage.name));
        for (phase, width) in stage.phases.iter().zip(&widths) {
            let style = match phase.verdict {
                Verdict::Ok => Style::new(),
                Verdict::AtRisk => BOLD.fg_color(Some(AnsiColor::Yellow.into())),
                Verdict::Fails => BOLD.fg_color(Some(AnsiColor::Red.into())),
            };
            text += &format!("  {style}{:>width$}{style:#}", in_gib(phase));
        }
        if stage.verdict != Verdict::Ok {
            text += &format!("  <- {}", inert(&outcome(stage)));
        }
    }
    text + "\n\n"
}

pub(super) fn html(view: &View<'_>) -> String {
    let stages = view.stages();
    let Some(first) = stages.first() else { return String::new() };
    let mut rows = "<tr><th>Stage".to_owned();
    rows.extend(headings(first).iter().map(|heading| format!("<th>{}", escape(heading))));
    rows += "<th>Overflow\n";
    for stage in &stages {
        rows += &format!("<tr><td>{}", escape(&stage.name));
        for phase in &stage.phases {
            let figure = range(phase.gpu_peak_bytes, phase.gpu_peak_high_bytes);
            rows += &match phase.verdict {
                Verdict::Ok => format!("<td>{figure}"),
                verdict => format!(r#"<td class="{verdict}">{figure}"#),
            };
        }
        rows += &format!("<td>{}\n", escape(&outcome(stage)));
    }
    format!(
        r#"<h2>Peak of each stage</h2><div class="wide"><table class="phases">{rows}</table></div>"#
    )
}
