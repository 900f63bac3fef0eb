//! The page's tables of phases and of transitions. A size is marked only if it is over its budget.

use shardlock_check::report::{View, step_name};
use shardlock_check::{Moment, Peak, PeakHolder, Severity};
use shardlock_core::{Bytes, Facts, Holder};

use super::html::escape;
use super::traffic;

const FAILS: &str = r#" class="fails""#;
const AT_RISK: &str = r#" class="at-risk""#;

pub(super) fn phases(view: &View<'_>) -> String {
    let mut rows =
        "<tr><th>Phase<th>Low end<th>High end<th>Largest holder at the high end\n".to_owned();
    for low in &view.report.low.phases {
        let high = view.high_peak(low);
        let capacity = view.spec.pools.get(low.pool.index()).and_then(|pool| pool.capacity);
        let mut phase = view.names.show(&low.phase).to_string();
        if let Some(pool) = view.pools.get(low.pool.index()).filter(|_| view.pools.len() > 1) {
            phase += &format!(", in pool {pool}");
        }
        let largest = high.shares.first().map_or(String::new(), |largest| {
            format!("{}, {}", largest.holder.name(view.names), largest.bytes)
        });
        let tone = if low.peak.bytes.fits(capacity) { AT_RISK } else { FAILS };
        rows += &format!(
            "<tr><td>{}{}{}<td>{}\n",
            escape(&phase),
            cell(low.peak.bytes, !low.peak.bytes.fits(capacity), tone),
            cell(high.bytes, !high.bytes.fits(capacity), tone),
            escape(&largest),
        );
    }
    format!(
        r#"<h2>Peak of each phase</h2><div class="wide"><table class="phases">{rows}</table></div>"#
    )
}

pub(super) fn transitions(view: &View<'_>, moments: &[Moment]) -> String {
    let first = view.diagnoses.first();
    let is_certain = first.is_some_and(|first| first.finding.severity == Severity::Error);
    let tone = if is_certain { FAILS } else { AT_RISK };
    let mut rows =
        "<tr><th>Step<th>Phase<th>Transition<th>GPU<th>Host<th>To GPU<th>To host\n".to_owned();
    for moment in moments {
        let findings = view.diagnoses.iter().flat_map(|it| it.earlier.iter().chain([&it.finding]));
        let here: Vec<_> = findings.filter(|finding| finding.mark == moment.mark).collect();
        // A recorded run goes on after a broken rule, so its transition can be here.
        let breaks_rule = here.iter().any(|it| !matches!(it.violation.facts, Facts::Budget { .. }));
        // The allocator's cache may be left from an overflow before, and then is no fault of this row.
        let needs =
            |peak: &Peak| if here.is_empty() { peak.bytes - cached(peak) } else { peak.bytes };
        let mut gpus = moment.gpus.iter().zip(view.spec.pools.iter());
        let overfull = gpus.find(|(peak, pool)| !needs(peak).fits(pool.capacity));
        let fullest = moment.gpus.iter().map(|peak| peak.bytes).max().unwrap_or_default();
        let gpu = overfull.map_or(fullest, |(peak, _)| peak.bytes);
        let is_host_over = !moment.host.bytes.fits(view.spec.host_capacity);

        let is_over = overfull.is_some() || is_host_over;
        let is_refused = breaks_rule || is_over && is_certain && !here.is_empty();
        let class = if is_refused { r#" class="refused""# } else { "" };
        let step = step_name(moment.mark.step);
        let phase = escape(&view.names.show(&moment.phase).to_string());
        let transition = escape(&view.names.show(&moment.mark.transition).to_string());
        rows += &format!("<tr{class}><td>{step}<td>{phase}<td><code>{transition}</code>");
        if moment.times > 1 {
            rows += &format!(" × {}", moment.times);
        }
        rows += &cell(gpu, overfull.is_some(), tone);
        rows += &cell(moment.host.bytes, is_host_over, tone);
        for bytes in [moment.traffic.up, moment.traffic.down] {
            rows += "<td>";
            if bytes > Bytes::ZERO {
                rows += &escape(&traffic(bytes));
            }
        }
        rows += "\n";
    }
    format!(r#"<h2>Transitions</h2><div class="wide"><table>{rows}</table></div>"#)
}

fn cached(peak: &Peak) -> Bytes {
    let cache = peak.shares.iter().find(|it| it.holder == PeakHolder::Lasting(Holder::Cache));
    cache.map_or(Bytes::ZERO, |cache| cache.bytes)
}

fn cell(bytes: Bytes, is_over: bool, tone: &str) -> String {
    match bytes {
        Bytes::ZERO => "<td>".to_owned(),
        _ if is_over => format!("<td{tone}>{bytes}"),
        _ => format!("<td>{bytes}"),
    }
}
