//! A checked job as text for a terminal, and as a page.

pub(crate) mod bars;
mod chart;
mod destination;
pub(crate) mod html;
pub(crate) mod measured;
mod paint;
mod stages;
mod tables;
pub(crate) mod text;

use anstyle::Style;
use serde::Serialize;
use shardlock_check::report::{CheckedJob, View};
use shardlock_core::Bytes;

pub(crate) use destination::ReportArgs;

use crate::output::{Answer, Outcome};

pub(crate) const BOLD: Style = Style::new().bold();

/// Writes the page, if one was asked for, and gives the answer. `report` is its JSON.
pub(crate) fn answer(checked: &CheckedJob, report: &impl Serialize, args: &ReportArgs) -> Outcome {
    let verdict = checked.report.verdict;
    let view = checked.view();
    args.write_page(|| html::job_page(checked, &view, html::Extras::default()))?;
    let text = text::lead(&view)
        + &text::details(&view)
        + &text::verdict_line(verdict, &checked.summary());
    let answer = Answer::new(text, report, args.is_failure(verdict))?;
    Ok(answer.with_verdict(verdict, checked.to_report().findings))
}

/// `12.0 GiB`, or `12.0 GiB to 14.5 GiB`.
pub(crate) fn range(low: Bytes, high: Bytes) -> String {
    let low = low.to_string();
    let high = high.to_string();
    if low == high { low } else { format!("{low} to {high}") }
}

/// An amount of traffic. The count stops at its largest value, which is then only a lower bound.
pub(crate) fn traffic(bytes: Bytes) -> String {
    if bytes == Bytes::MAX { format!("> {bytes}") } else { bytes.to_string() }
}

/// A step's traffic, with its time if that is known.
fn traffic_and_time(view: &View<'_>, unit: &str) -> String {
    let bytes = view.report.traffic_per_step().total();
    match view.link_seconds {
        _ if bytes == Bytes::MAX => format!("more than {bytes}{unit}"),
        Some(seconds) => format!("{bytes}{unit}, about {seconds:.2} s"),
        None => format!("{bytes}{unit}"),
    }
}
