//! What a run measured, beside what was predicted, as text and as part of a page.

use shardlock_check::report::{MeasuredPhase, MeasuredReport, MovesReport};
use shardlock_core::Bytes;

use super::BOLD;
use super::html::escape;
use crate::output::inert;

pub(crate) fn text(measured: &MeasuredReport) -> String {
    let mut text = String::from("\n");
    for (index, (phase, cells)) in rows(measured).into_iter().enumerate() {
        let cells: String = cells.iter().map(|cell| format!("{cell:>12}")).collect();
        text += &match index {
            0 => format!("{BOLD}{phase:<22}{cells}{BOLD:#}\n"),
            _ => format!("  {:<20}{cells}\n", inert(&phase)),
        };
    }
    if let Some(moves) = &measured.moves {
        text += &format!("{BOLD}moves{BOLD:#}: {}\n", cost(moves));
    }
    text + "\n"
}

pub(crate) fn html(measured: &MeasuredReport) -> String {
    let mut table = String::new();
    for (index, (phase, cells)) in rows(measured).into_iter().enumerate() {
        let tag = if index == 0 { "<th>" } else { "<td>" };
        table += &format!("<tr>{tag}{}{tag}{}\n", escape(&phase), cells.join(tag));
    }
    let moves = measured.moves.as_ref().map(|moves| format!("<p>Moves: {}.</p>", cost(moves)));
    let moves = moves.unwrap_or_default();
    format!(r#"<h2>Measured</h2><div class="wide"><table>{table}</table></div>{moves}"#)
}

/// A heading, and then each phase. A run with no GPU has only times.
fn rows(measured: &MeasuredReport) -> Vec<(String, Vec<String>)> {
    let has_peaks = measured.phases.iter().any(|phase| phase.gpu_used_bytes.is_some());
    let headings = ["time", "predicted", "whole GPU", "reserved", "allocated"];
    let columns = if has_peaks { headings.len() } else { 1 };
    let mut rows = vec![("measured".to_owned(), headings.map(str::to_owned).to_vec())];
    rows.extend(measured.phases.iter().map(|phase| (phase.phase.clone(), cells(phase))));
    for (_, cells) in &mut rows {
        cells.truncate(columns);
    }
    rows
}

fn cells(phase: &MeasuredPhase) -> Vec<String> {
    let sizes =
        [phase.predicted_bytes, phase.gpu_used_bytes, phase.reserved_bytes, phase.allocated_bytes];
    let mut cells = vec![format!("{:.2} s", phase.seconds)];
    cells.extend(sizes.map(|size| size.map_or(String::new(), |size| size.to_string())));
    cells
}

fn cost(moves: &MovesReport) -> String {
    if moves.moved_bytes == Bytes::ZERO {
        return "the last whole step copied nothing".to_owned();
    }
    let took = moves.seconds.map_or(String::new(), |seconds| format!(" in {seconds:.2} s"));
    let planned = match (moves.planned_bytes, moves.saved_seconds) {
        (None, _) => "no plan is known to fit this GPU".to_owned(),
        (Some(planned), _) if planned >= moves.moved_bytes => "a plan copies no less".to_owned(),
        (Some(planned), None) => format!("a plan copies {planned}"),
        (Some(planned), Some(saved)) => format!("a plan copies {planned}, and saves {saved:.2} s"),
    };
    format!("the last whole step copied {}{took}; {planned}", moves.moved_bytes)
}
